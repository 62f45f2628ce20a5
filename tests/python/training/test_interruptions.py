"""A trainer's state after an exception, SIGINT or a fork."""

import multiprocessing
import os
import signal
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch.utils.data import TensorDataset

from forks import run_in_fork
from ranks import make_adam_trainer, take_steps
from reference import (
    are_tensors_equal,
    classification_loss,
    clone_weights,
    make_trainer,
    measure_update,
)
from resumable import AugmentedDataset, make_raiser, make_random_trainer, read_step_counts
from torchlot import PoissonSampler, PrivacyError


def send_sigint(count=1):
    for _ in range(count):
        signal.raise_signal(signal.SIGINT)


def make_hooked_trainer(stage, action):
    """After two steps, calls `action()` once, at that stage of the third."""
    pending_actions = []

    def enter_stage(current_stage):
        if current_stage == stage and pending_actions:
            pending_actions.pop()()

    class HookedDataset(TensorDataset):
        def __getitem__(self, index):
            enter_stage("loading")
            return super().__getitem__(index)

    def loss_fn(model, data):
        losses = classification_loss(model, data)
        enter_stage("forward")
        losses.register_hook(lambda _: enter_stage("backward"))
        return losses

    dataset = HookedDataset(torch.linspace(-1, 1, 256).view(64, 4), torch.arange(64) % 3)
    trainer = make_adam_trainer(dataset=dataset, loss_fn=loss_fn)
    trainer.optimizer.register_step_pre_hook(lambda *_: enter_stage("before the update"))
    trainer.optimizer.register_step_post_hook(lambda *_: enter_stage("after the update"))
    take_steps(trainer, 2)
    pending_actions.append(action)
    return trainer


def get_step_counts(trainer):
    return trainer.steps_taken, int(trainer.optimizer.state_dict()["state"][0]["step"])


# The steps in the ledger and in the optimizer, after an error at each stage of the third step.
STEP_COUNTS_BY_STAGE = {
    "loading": (3, 2),
    "forward": (3, 2),
    "backward": (3, 2),
    "before the update": (3, 2),
    "after the update": (3, 3),
}


@pytest.mark.parametrize("error", [MemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("stage", STEP_COUNTS_BY_STAGE)
def test_an_error_consumes_its_batch_and_is_recorded(stage, error):
    trainer = make_hooked_trainer(stage, make_raiser(error))
    before = clone_weights(trainer.model)
    with pytest.raises(error):
        trainer.step()
    recorded, applied = get_step_counts(trainer)
    assert (recorded, applied) == STEP_COUNTS_BY_STAGE[stage]
    assert are_tensors_equal(clone_weights(trainer.model), before) == (applied == 2)
    assert get_step_counts(take_steps(trainer, 1)) == (recorded + 1, applied + 1)
    assert trainer.loader.state_dict()["step"] == 4


@pytest.mark.parametrize(
    ("stage", "signal_count"),
    [*((stage, 1) for stage in STEP_COUNTS_BY_STAGE), ("before the update", 3)],
)
def test_sigint_is_deferred_to_the_end_of_the_step(stage, signal_count):
    uninterrupted = take_steps(make_hooked_trainer(None, None), 2)
    trainer = make_hooked_trainer(stage, lambda: send_sigint(signal_count))
    with pytest.raises(KeyboardInterrupt):
        trainer.step()
    assert get_step_counts(trainer) == (3, 3)
    assert are_tensors_equal(
        clone_weights(take_steps(trainer, 1).model), clone_weights(uninterrupted.model)
    )
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_a_second_sigint_is_not_deferred():
    trainer = make_hooked_trainer("forward", lambda: send_sigint(2))
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(progress=False)
    assert get_step_counts(trainer) == (3, 2)
    trainer.fit(progress=False)
    assert get_step_counts(trainer) == (4, 3)


def test_no_handler_is_installed_over_a_user_handler_or_in_another_thread():
    trainer, handler_steps = make_hooked_trainer("forward", send_sigint), []
    previous_handler = signal.signal(
        signal.SIGINT, lambda *_: handler_steps.append(trainer.steps_taken)
    )
    try:
        trainer.step()
    finally:
        signal.signal(signal.SIGINT, previous_handler)
    assert handler_steps == [2]
    with ThreadPoolExecutor(1) as pool:
        pool.submit(trainer.step).result()
    assert trainer.steps_taken == 4


@pytest.mark.parametrize("stage", STEP_COUNTS_BY_STAGE)
def test_a_save_during_a_step_is_deferred(tmp_path, stage):
    def handle_signal():
        trainer.save(tmp_path / "run.pt")
        for call in (trainer.state_dict, trainer.step, lambda: trainer.load_state_dict(before)):
            with pytest.raises(RuntimeError, match="in the middle of a step"):
                call()

    trainer = make_hooked_trainer(stage, handle_signal)
    before = trainer.state_dict()
    trainer.step()
    assert read_step_counts(tmp_path / "run.pt") == (3, 3)


def test_a_handler_that_saves_and_exits_writes_no_secret_or_partial_update(tmp_path):
    def handle_signal():
        trainer.save(path)
        raise SystemExit

    path = tmp_path / "run.pt"
    trainer = make_hooked_trainer("before the update", handle_signal)
    with pytest.warns(UserWarning, match="was not written"), pytest.raises(SystemExit):
        trainer.step()
    assert not path.exists()

    trainer = make_trainer(loss_fn=lambda *_: handle_signal())
    with pytest.raises(SystemExit):
        trainer.step()
    assert torch.equal(torch.load(path)["torch_rng"], torch.get_rng_state())


def test_a_fork_cannot_use_a_seeded_sampler_of_its_parent():
    trainer = take_steps(make_trainer(), 1)
    with pytest.raises(PrivacyError, match="made before a fork"):
        run_in_fork(trainer.step)


def test_workers_ignore_sigint():
    existing_children = set(multiprocessing.active_children())
    trainer = take_steps(make_random_trainer(workers=1), 1)
    (worker,) = set(multiprocessing.active_children()) - existing_children
    os.kill(worker.pid, signal.SIGINT)
    assert take_steps(trainer, 5).steps_taken == 6


def test_an_optimizer_recovers_from_failed_state_initialization():
    def fail_during_initialization():
        trainer.optimizer.state[trainer.model[0].weight]["step"] = torch.zeros(())
        raise MemoryError

    trainer = make_adam_trainer()
    with (
        mock.patch.object(trainer.optimizer, "step", fail_during_initialization),
        pytest.raises(MemoryError),
    ):
        trainer.step()
    assert get_step_counts(take_steps(trainer, 1)) == (2, 1)


def step_in_parent_and_child(path, seed):
    torch.set_num_threads(1)
    trainer = make_trainer(
        dataset=AugmentedDataset(torch.zeros(64, 4), torch.zeros(64, dtype=torch.int64)),
        loss_fn=lambda model, data: 0 * classification_loss(model, data),
        sampler=PoissonSampler(64, 16),
        loader_options={"num_workers": 1, "multiprocessing_context": "fork"},
        seed=seed,
    )
    take_steps(trainer, 1)
    child = multiprocessing.get_context("fork").Process(
        target=lambda: take_steps(trainer, 1).save(path)
    )
    child.start()
    child.join()
    noise, weights = measure_update(trainer), clone_weights(trainer.model)
    assert all(part.any() for part in noise)
    take_steps(trainer, 4)  # more than its worker had prefetched
    trainer.load(path)
    assert all((a != b).any() for a, b in zip(weights, clone_weights(trainer.model), strict=True))
    assert trainer.steps_taken == 7


@pytest.mark.parametrize("seed", [None, 3])
def test_a_fork_has_its_own_noise_workers_and_ledger_entry(tmp_path, seed):
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        pool.submit(step_in_parent_and_child, tmp_path / "child.pt", seed).result()
