"""An error on one rank, or a mismatch between ranks, is raised on all of them."""

import datetime
import os
import re
import signal
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import ConcatDataset, Subset

from ranks import assert_identical, make_adam_trainer, run_on_ranks, take_steps
from reference import (
    are_tensors_equal,
    assert_close,
    classification_loss,
    clone_weights,
    make_classification_dataset,
    make_trainer,
)
from torchlot import PoissonSampler, Stream
from torchlot.parallel import UPDATE_MODES
from torchlot.parallel.communicator import Communicator


def capture_error(function, *args):
    try:
        function(*args)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


def step_with_options(**options):
    """Returns a case in which rank 1 has these options at the first step."""
    return lambda is_rank_1: make_adam_trainer(**options if is_rank_1 else {}).step()


def step_after_change(change):
    """Returns a case in which only rank 1 calls `change(trainer)` before the second step."""

    def run(is_rank_1):
        trainer = take_steps(make_adam_trainer(), 1)
        if is_rank_1:
            change(trainer)
        trainer.step()

    return run


def step_with_dataset(make_data):
    return lambda is_rank_1: make_trainer(dataset=make_data(is_rank_1)).step()


def step_with_sampler(make_sampler):
    return lambda is_rank_1: make_adam_trainer(sampler=make_sampler(is_rank_1)).step()


def load_other_steps(is_rank_1):
    trainer = make_adam_trainer()
    states = [take_steps(trainer, 1).state_dict() for _ in range(2)]
    make_adam_trainer().load_state_dict(states[is_rank_1])


def load_other_runs(is_rank_1):
    states = [take_steps(make_adam_trainer(), 1).state_dict() for _ in range(2)]
    make_adam_trainer().load_state_dict(states[is_rank_1])


def load_a_missing_file(is_rank_1):
    trainer = make_adam_trainer()
    trainer.load("absent.pt") if is_rank_1 else trainer.load_state_dict(trainer.state_dict())


def save_shards_on_one_rank(is_rank_1):
    make_adam_trainer(update="sharded").fit(
        lambda item: is_rank_1 and item.state_dict(), progress=False
    )


def add_dependence_on_one_rank(is_rank_1):
    def loss_fn(model, data):
        return classification_loss(model, data) * (data[0].std() if is_rank_1 else 1)

    make_adam_trainer(loss_fn=loss_fn).step()


def call_collective_in_loss(is_rank_1):
    def loss_fn(model, data):
        if is_rank_1:
            dist.all_reduce(torch.ones(()))
        return classification_loss(model, data)

    make_adam_trainer(loss_fn=loss_fn).step()


def step_past_the_budget(_):
    with mock.patch("torchlot.accounting.queries.noise_multiplier", return_value=1.0):
        take_steps(make_adam_trainer(epsilon=5), 5)


ERROR_CASES = [
    (step_with_options(max_grad_norm=2), "max_grad_norm is 1.0 on rank 0, and 2.0 on rank 1"),
    (step_with_options(noise_multiplier=0), "noise_multiplier is 1.0 on rank 0, and 0.0 on rank 1"),
    (step_with_options(delta=1e-6, epochs=2), "- delta is 1e-05 .*\n- epochs"),
    (step_with_options(batch_size=8), "expected_batch_size is 16.0 on rank 0, and 8.0"),
    (step_with_options(seed=6), "- seed differs between ranks 0 and 1"),
    (step_with_options(block_bytes=32), "block_bytes is 16 on rank 0"),
    (step_with_options(update="sharded"), "update is replicated on rank 0, and sharded on rank 1"),
    (step_with_options(optimizer=torch.optim.AdamW), "the optimizer is Adam on rank 0, and AdamW"),
    (
        step_with_options(optimizer=lambda params, lr: torch.optim.Adam(list(params)[::-1], lr)),
        "the order of the optimizer's trained parameters differs",
    ),
    (step_with_options(update="zero"), "^ValueError: On rank 1: update is 'zero'"),
    (step_with_options(scheduler=None), "the scheduler is StepLR on rank 0"),
    (step_with_options(max_grad_norm=-1), "^ValueError: On rank 1: max_grad_norm is -1"),
    (
        step_with_sampler(lambda is_rank_1: PoissonSampler(64, 16, seed=int(is_rank_1))),
        "sampling key .* differs",
    ),
    (
        step_with_sampler(lambda is_rank_1: PoissonSampler(64, 0.02, seed=int(is_rank_1))),
        "sampling key",
    ),
    (
        step_with_sampler(lambda is_rank_1: [PoissonSampler(64, 16) for _ in "ab"][is_rank_1]),
        "sampling key",
    ),
    (
        step_with_sampler(
            lambda is_rank_1: PoissonSampler([Stream(32)] * 2 if is_rank_1 else 64, 16)
        ),
        "stream 1 is",
    ),
    (
        step_with_sampler(lambda _: PoissonSampler(64, 16, seed=1, rank=0)),
        "^PrivacyError: On rank 1: The sampler is for rank 0",
    ),
    (
        step_with_dataset(
            lambda is_rank_1: [make_classification_dataset() for _ in "ab"][is_rank_1]
        ),
        "the dataset differs",
    ),
    (
        step_with_dataset(
            lambda is_rank_1: Subset(
                list(make_classification_dataset()), range(is_rank_1, 60 + is_rank_1)
            )
        ),
        "the dataset differs",
    ),
    (
        step_with_dataset(
            lambda is_rank_1: ConcatDataset([make_classification_dataset()] * (1 + is_rank_1))
        ),
        "On rank 1: The dataset contains duplicates",
    ),
    (
        lambda is_rank_1: make_trainer(nn.Linear(4, 3 + is_rank_1)).step(),
        r"'weight' is .*\[3, 4\] on rank 0",
    ),
    (
        step_after_change(lambda t: t.model[0].bias.requires_grad_(False)),
        "'0.bias' .* absent on rank 1",
    ),
    (
        step_after_change(lambda t: t.optimizer.param_groups[0].update(lr=1)),
        "lr of optimizer group 0",
    ),
    (
        step_after_change(lambda t: next(iter(t.loader))),
        "sampler's step is 1 on rank 0, and 5 on rank 1",  # an iterator starts a new epoch
    ),
    (
        step_after_change(lambda t: t.load_state_dict(t.state_dict())),
        r"0 is at step\(\), .* 1 at load",
    ),
    (load_other_steps, "steps_taken is 1 on rank 0, and 2 on rank 1"),
    (load_other_runs, "the ledger differs"),
    (load_a_missing_file, "^FileNotFoundError: On rank 1: .*absent.pt"),
    (save_shards_on_one_rank, "not synchronized: .* every sharded rank must call"),
    (add_dependence_on_one_rank, "^PrivacyError: On rank 1: .* cross-example dependence"),
    (call_collective_in_loss, "^PrivacyError: On rank 1: .* calls the collective c10d.allreduce"),
    (
        lambda is_rank_1: make_adam_trainer().fit(lambda _: 1 / (not is_rank_1), progress=False),
        "On rank 1: ZeroDivisionError",
    ),
    (step_past_the_budget, "^PrivacyError: The budget of epsilon=5 is spent"),
    (
        lambda _: make_trainer(DistributedDataParallel(nn.Linear(4, 3))),
        r"^PrivacyError: model is a DistributedDataParallel.* pass its \.module",
    ),
    (
        lambda _: make_trainer(nn.Sequential(DistributedDataParallel(nn.Linear(4, 3)))),
        "Module '0' is a DistributedDataParallel",
    ),
]


def run_error_cases(rank):
    return [capture_error(case, rank == 1) for case, _ in ERROR_CASES]


@pytest.fixture(scope="module")
def error_messages():
    return list(zip(*run_on_ranks(3, run_error_cases), strict=True))


@pytest.mark.parametrize(("index", "pattern"), list(enumerate(p for _, p in ERROR_CASES)))
def test_every_rank_raises_the_same_error(error_messages, index, pattern):
    (message,) = set(error_messages[index])
    assert re.search(pattern, message), message


def construct_before_process_group(rank, store):
    dist.destroy_process_group()
    sampler, trainer = PoissonSampler(64, 16), make_adam_trainer()
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    return capture_error(trainer.step), capture_error(lambda: make_adam_trainer(sampler=sampler))


def test_a_sampler_created_before_the_process_group_is_rejected(tmp_path):
    for messages in run_on_ranks(2, construct_before_process_group, tmp_path / "store"):
        assert all(re.match("PrivacyError.* create the sampler after", item) for item in messages)


def train_wrapped_module(rank):
    model = nn.Linear(4, 3)
    wrapper = DistributedDataParallel(model) if dist.is_initialized() else None
    trainer = make_trainer(wrapper.module if wrapper else model, seed=1)
    return clone_weights(take_steps(trainer, 2).model)


def test_the_module_inside_a_ddp_wrapper_trains():
    assert_close(run_on_ranks(2, train_wrapped_module)[1], train_wrapped_module(0))


def fail_once(rank, update, stage):
    def fail():
        if rank == 1 and is_failing:
            raise OSError("injected")

    class FailingDataset(list):
        def __getitem__(self, index):
            if stage == "loading":
                fail()
            return super().__getitem__(index)

    def loss_fn(model, data):
        if stage == "forward":
            fail()
        if stage == "after sending" and rank == 1 and is_failing:
            model.count += 1
        return classification_loss(model, data)

    is_failing = False
    data = FailingDataset(make_classification_dataset())
    trainer = make_adam_trainer(dataset=data, loss_fn=loss_fn, update=update)
    trainer.model.register_buffer("count", torch.zeros(()))
    before = take_steps(trainer, 1).state_dict()
    is_failing = True
    assert re.search("On rank 1: .*(injected|writes into its own)", capture_error(trainer.step))
    assert all(param.grad is None for param in trainer.model.parameters())
    after = trainer.state_dict()
    torch.testing.assert_close(after["model"], before["model"], rtol=0, atol=0)
    torch.testing.assert_close(after["optimizer"]["state"], before["optimizer"]["state"])
    is_rejected = stage == "after sending"
    assert (trainer.steps_taken, after["loader"]["step"]) == (1 if is_rejected else 2, 2)
    is_failing = False
    return clone_weights(take_steps(trainer, 1).model)


def fail_at_every_stage(rank):
    stages = ("loading", "forward", "after sending")
    return [fail_once(rank, update, stage) for update in UPDATE_MODES for stage in stages]


def test_a_failure_before_the_noise_changes_no_weight():
    for weights in zip(*run_on_ranks(3, fail_at_every_stage), strict=True):
        assert_identical(weights)


def fail_in_the_optimizer(rank, update):
    trainer = take_steps(make_adam_trainer(update=update), 1)
    state = trainer.state_dict()
    failure = MemoryError if rank else None
    with mock.patch.object(trainer.optimizer, "_init_group", side_effect=failure):
        assert "On rank 1: MemoryError" in capture_error(trainer.step)
    assert [p.shape for p in trainer.model.parameters()] == [
        t.shape for t in state["model"].values()
    ]
    assert "load a checkpoint" in capture_error(trainer.step)
    trainer.load_state_dict(state)
    assert trainer.steps_taken == 2
    return clone_weights(take_steps(trainer, 1).model)


@pytest.mark.parametrize("update", UPDATE_MODES)
def test_a_failed_update_is_recorded_and_requires_a_load(update):
    assert_identical(run_on_ranks(2, fail_in_the_optimizer, update))


def signal_last_rank(rank, update, method, call_count, signal_number):
    """The last rank gets `signal_number` at call `call_count` of `method` in a step."""
    trainer = take_steps(make_adam_trainer(update=update), 1)
    before = clone_weights(trainer.model)
    if signal_number == signal.SIGSTOP:
        dist.group.WORLD.set_timeout(datetime.timedelta(seconds=2))
    original, float_calls = getattr(Communicator, method), []

    def call_or_signal(self, first, second):
        float_calls.extend([first] if first.is_floating_point() else [])
        if len(float_calls) == call_count and rank == dist.get_world_size() - 1:
            os.kill(os.getpid(), signal_number)
        return original(self, first, second)

    with mock.patch.object(Communicator, method, call_or_signal):
        assert "Communication with" in capture_error(trainer.step)
    assert are_tensors_equal(clone_weights(trainer.model), before)
    assert all(param.grad is None for param in trainer.model.parameters())
    assert "Communication with" in capture_error(trainer.step)
    if update == "sharded":
        assert "Communication with" in capture_error(trainer.state_dict)
    else:
        assert trainer.state_dict()["ledger"][0]["steps"] == trainer.steps_taken
    return trainer.steps_taken


@pytest.mark.parametrize(
    ("world_size", "update", "method"),
    [
        (2, "replicated", "start_reduce"),
        (3, "replicated", "start_gather"),
        (3, "sharded", "start_reduce"),
        (5, "sharded", "start_gather"),
    ],
)
def test_a_killed_rank_makes_the_others_raise_with_consistent_weights(world_size, update, method):
    actual = run_on_ranks(
        world_size,
        signal_last_rank,
        update,
        method,
        3,
        signal.SIGKILL,
        terminated_ranks=[world_size - 1],
    )
    assert actual == [2] * (world_size - 1)


def test_a_hung_rank_makes_the_others_raise_with_consistent_weights():
    case = ("replicated", "start_gather", 3, signal.SIGSTOP)
    assert run_on_ranks(2, signal_last_rank, *case, terminated_ranks=[1]) == [2]


def step_with_unwritten_output(update, is_faulty, dtype, valid_count):
    """After `valid_count` collectives of `dtype`, a faulty rank's write to a scratch tensor."""
    trainer = take_steps(make_adam_trainer(update=update, block_bytes=2**20), 1)
    before, original, calls = clone_weights(trainer.model), dist.all_to_all_single, []

    def run_collective(output, values, **options):
        calls.append(output.dtype)
        is_unwritten = is_faulty and output.dtype == dtype and calls.count(dtype) > valid_count
        return original(output.clone() if is_unwritten else output, values, **options)

    with mock.patch.object(dist, "all_to_all_single", run_collective):
        error = capture_error(trainer.step)
    return error, are_tensors_equal(clone_weights(trainer.model), before)


def step_with_unwritten_outputs(rank):
    # The comparison of ranks, the reduction, and the gather.
    cases = [(True, torch.int64, 0), (rank == 1, torch.float32, 0), (rank == 1, torch.float32, 1)]
    updates = ("replicated", "sharded")
    return [step_with_unwritten_output(update, *case) for update in updates for case in cases]


def test_an_unwritten_collective_output_raises_on_every_rank_before_the_update():
    for results in run_on_ranks(2, step_with_unwritten_outputs):
        for error, are_weights_unchanged in results:
            assert "did not write its output" in error
            assert are_weights_unchanged
