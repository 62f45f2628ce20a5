"""The documented size limits, and memory use over a long run."""

import ctypes
import gc
import sys

import pytest

from ranks import make_adam_trainer
from reference import make_trainer
from resumable import LONG_TEST
from torchlot import PoissonSampler, PrivacyError, StratifiedSampler, Stream, accounting


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: PoissonSampler([Stream(1)] * (10**6 + 1), 1), "limit of 1,000,000"),
        (lambda: PoissonSampler(2**62 + 1, 1), r"limit of 2\^62"),
        (lambda: PoissonSampler(2**40, 2**30 + 1), "expected_batch_size"),
        (lambda: PoissonSampler(2**40, 1, max_batch_size=2**30 + 1), "max_batch_size"),
        (lambda: StratifiedSampler(2**40, 2**30 + 1), "batch_size"),
        (lambda: make_trainer(epochs=10**8 / 4 + 1), "at most 100,000,000 steps"),
        (lambda: make_trainer(epochs=1e308), "at most 100,000,000 steps"),
        (lambda: make_trainer(max_grad_norm=1e-21), "max_grad_norm is 1e-21"),
        (lambda: make_trainer(epsilon=1, delta=1e-30), "unattainable"),
    ],
)
def test_value_above_a_limit_is_rejected_at_construction(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_the_limits_themselves_are_accepted():
    assert len(PoissonSampler([Stream(1)] * 10**6, 10).rates) == 10**6
    assert PoissonSampler(2**62, 2**30).rates == [2**-32]
    trainer = make_trainer(epochs=10**8 / 4, max_grad_norm=1e-20)
    trainer.step()
    assert (trainer.planned_steps, trainer.steps_taken) == (10**8, 1)


def test_full_ledger_rejects_further_steps():
    trainer = make_trainer()
    trainer.step()
    state = trainer.state_dict()
    state["ledger"][0]["steps"] = accounting.MAX_STEPS - 1
    trainer.load_state_dict(state)
    trainer.step()
    with pytest.raises(PrivacyError, match="limit of 100,000,000 steps"):
        trainer.step()


class MallocInfo(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _fields_ = [("counts", ctypes.c_size_t * 10)]


def measure_memory():
    """Python's blocks, and the bytes from malloc, which has the tensors and the C++ objects."""
    gc.collect()
    sys._clear_type_cache()  # it keeps up to 4,096 attribute names alive
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = MallocInfo
    counts = mallinfo().counts
    mapped, allocated = counts[4], counts[7]
    return sys.getallocatedblocks(), mapped + allocated


@pytest.mark.parametrize("steps", [1000, pytest.param(100_000, marks=LONG_TEST)])
def test_memory_is_flat(tmp_path, set_threads, steps):
    set_threads(1)
    warmup_steps, measurements = 300, []

    def record_memory(trainer):
        if trainer.steps_taken in (warmup_steps, warmup_steps + steps):
            measurements.append(measure_memory())

    trainer = make_adam_trainer(seed=None, dropout=0.5, epochs=(warmup_steps + steps) / 4)
    trainer.fit(record_memory, progress=False, checkpoint=tmp_path / "run.pt", checkpoint_every=100)
    blocks, size = (after - before for before, after in zip(*measurements, strict=True))
    print(f"{steps:,} steps added {blocks} of Python's blocks, and {size:,} bytes from malloc")
    assert blocks < 100
    assert size < 100_000
