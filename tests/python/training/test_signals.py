"""`fit(checkpoint=...)` saves before SIGTERM ends it, and after a loader worker is killed."""

import multiprocessing
import os
import signal
from unittest import mock

import pytest
import torch

from ranks import run_in_process, run_on_ranks
from reference import are_tensors_equal, classification_loss, clone_weights
from resumable import call_at_step, make_raiser, make_random_trainer, read_step_counts, run_fit


def train_until_signal(rank, path, signal_number, signalled_rank):
    def loss_fn(model, data):
        if (rank, trainer.steps_taken) == (signalled_rank, 6):
            signal.raise_signal(signal_number)
        return classification_loss(model, data)

    signal.signal(signal_number, signal.SIG_DFL)  # as it is without nohup
    trainer = make_random_trainer(loss_fn=loss_fn, update="sharded")
    run_fit(trainer, checkpoint=path, checkpoint_every=1000)
    raise AssertionError("fit() returned")


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, signal.SIGHUP])
def test_a_termination_signal_saves_the_step_and_then_terminates(tmp_path, signal_number):
    path = tmp_path / "run.pt"
    assert run_in_process(train_until_signal, 0, path, signal_number, 0) == -signal_number
    assert read_step_counts(path) == (7, 7)
    resumed = run_fit(make_random_trainer(), checkpoint=path)
    uninterrupted = run_fit(make_random_trainer())
    assert are_tensors_equal(clone_weights(resumed.model), clone_weights(uninterrupted.model))
    assert signal.getsignal(signal.SIGTERM) is signal.SIG_DFL


def test_sigterm_to_one_rank_saves_and_terminates_all(tmp_path):
    path = tmp_path / "run.pt"
    run_on_ranks(2, train_until_signal, path, signal.SIGTERM, 1, terminated_ranks=[0, 1])
    assert read_step_counts(path) == (7, 7)


def test_a_sigterm_handler_of_the_user_is_not_replaced(tmp_path):
    handler, callback = mock.Mock(), lambda _: signal.raise_signal(signal.SIGTERM)
    previous_handler = signal.signal(signal.SIGTERM, handler)
    try:
        run_fit(make_random_trainer(), callback, checkpoint=tmp_path / "run.pt")
    finally:
        assert signal.signal(signal.SIGTERM, previous_handler) is handler
    assert handler.call_count == 12


def test_sigterm_terminates_a_child_that_a_callback_forked(tmp_path):
    def fork_child(_):
        context = multiprocessing.get_context("fork")
        child = context.Process(target=signal.raise_signal, args=(signal.SIGTERM,))
        child.start()
        child.join()
        exit_codes.append(child.exitcode)

    exit_codes = []
    run_fit(make_random_trainer(), call_at_step(1, fork_child), checkpoint=tmp_path / "run.pt")
    assert exit_codes == [-signal.SIGTERM]


@pytest.mark.parametrize("stage", ["update", "periodic save", "save after an error"])
def test_a_killed_worker_never_prevents_the_save(tmp_path, stage):
    def kill_worker(current_stage):
        if stage.endswith(current_stage) and trainer.steps_taken == 3 and not killed:
            killed.extend(set(multiprocessing.active_children()) - existing_children)
            os.kill(killed[0].pid, signal.SIGKILL)
            os.waitid(os.P_PID, killed[0].pid, os.WEXITED | os.WNOWAIT)
            signal.raise_signal(signal.SIGCHLD)

    def kill_and_save(state, file, save=torch.save):
        kill_worker("error" if has_error else "save")
        save(state, file)

    existing_children, killed = set(multiprocessing.active_children()), []
    trainer, path = make_random_trainer(workers=1), tmp_path / "run.pt"
    trainer.optimizer.register_step_pre_hook(lambda *_: kill_worker("update"))
    has_error = stage == "save after an error"
    callback = call_at_step(3, make_raiser(RuntimeError("injected"))) if has_error else None
    with (
        mock.patch("torch.save", kill_and_save),
        pytest.raises(RuntimeError, match="injected" if has_error else "killed by signal"),
    ):
        run_fit(trainer, callback, checkpoint=path, checkpoint_every=3)
    assert killed
    assert read_step_counts(path) == ((4, 4) if stage == "periodic save" else (3, 3))
