"""`fit(checkpoint=...)`, in one process and on several ranks."""

import multiprocessing
import os
import random
import signal
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch

from ranks import assert_identical, run_on_ranks, take_steps
from reference import are_tensors_equal, classification_loss, clone_weights
from resumable import (
    LONG_TEST,
    call_at_step,
    make_raiser,
    make_random_trainer,
    read_step_counts,
    run_fit,
)
from torchlot import DPTrainer, PrivacyError
from torchlot.parallel import UPDATE_MODES


@pytest.mark.parametrize("options", [{}, {"workers": 2, "microbatch_size": 10}])
def test_a_seeded_run_resumes_bitwise(tmp_path, options):
    path = tmp_path / "new directory" / "run.pt"
    uninterrupted = run_fit(make_random_trainer(**options))
    run_fit(make_random_trainer(**options), call_at_step(5, DPTrainer.stop), checkpoint=path)
    resumed, observed = make_random_trainer(**options), []
    torch.manual_seed(1)
    run_fit(resumed, lambda trainer: observed.append(trainer.steps_taken), checkpoint=str(path))
    assert observed == list(range(6, 13))
    assert are_tensors_equal(clone_weights(resumed.model), clone_weights(uninterrupted.model))
    assert resumed.epsilon() == uninterrupted.epsilon()

    finished = run_fit(make_random_trainer(**options), make_raiser(AssertionError), checkpoint=path)
    assert are_tensors_equal(clone_weights(finished.model), clone_weights(uninterrupted.model))
    assert list(path.parent.iterdir()) == [path]


def test_fit_saves_at_the_given_interval_and_at_the_end(tmp_path):
    path, saved = tmp_path / "run.pt", []

    def record_saved_steps(_):
        saved.append(read_step_counts(path)[0] if path.exists() else 0)

    run_fit(make_random_trainer(), record_saved_steps, checkpoint=path, checkpoint_every=5)
    assert saved == [0] * 5 + [5] * 5 + [10] * 2
    assert read_step_counts(path) == (12, 12)


@pytest.mark.parametrize(
    ("step_seconds", "save_seconds", "expected"),
    [(1000, 1, range(1, 13)), (1, 0.19, [1, 5, 9, 12]), (1, 100, [1, 12])],
)
def test_the_default_interval_depends_on_step_and_save_times(
    tmp_path, step_seconds, save_seconds, expected
):
    trainer, saved = make_random_trainer(), []
    with (
        mock.patch("torchlot.training.periodic_saver.time") as clock,
        mock.patch("torchlot.training.checkpoint_manager.save_atomically") as save,
    ):
        save.side_effect = lambda *_: saved.append(trainer.steps_taken)
        clock.monotonic = lambda: trainer.steps_taken * step_seconds + len(saved) * save_seconds
        run_fit(trainer, checkpoint=tmp_path / "run.pt")
    assert saved == list(expected)


def test_a_trainer_ahead_of_its_checkpoint_does_not_load_it(tmp_path):
    path = tmp_path / "run.pt"
    trainer = run_fit(make_random_trainer(), call_at_step(3, DPTrainer.stop), checkpoint=path)
    run_fit(take_steps(trainer, 2), checkpoint=path)
    assert read_step_counts(path) == (12, 12)


def test_steps_of_another_run_are_added_to_the_ledger(tmp_path):
    path = tmp_path / "run.pt"
    run_fit(make_random_trainer(), call_at_step(3, DPTrainer.stop), checkpoint=path)
    run_fit(take_steps(make_random_trainer(), 5), checkpoint=path)
    assert read_step_counts(path) == (12, 7)


def test_a_file_that_cannot_be_resumed_is_not_overwritten(tmp_path):
    (tmp_path / "notes.txt").write_text("not a checkpoint")
    run_fit(make_random_trainer(), checkpoint=tmp_path / "spent.pt")
    for name, error in (("notes.txt", ValueError), ("spent.pt", PrivacyError)):
        trainer, before = make_random_trainer(epsilon=1), (tmp_path / name).read_bytes()
        with pytest.raises(error, match=name):
            run_fit(trainer, checkpoint=tmp_path / name)
        assert (trainer.steps_taken, (tmp_path / name).read_bytes()) == (0, before)


def test_invalid_intervals_are_rejected(tmp_path):
    with pytest.raises(ValueError, match="checkpoint_every is 0"):
        run_fit(make_random_trainer(), checkpoint=tmp_path / "run.pt", checkpoint_every=0)
    with pytest.raises(ValueError, match="give checkpoint=path"):
        run_fit(make_random_trainer(), checkpoint_every=1)


def interrupt_and_resume(rank, directory, failing_rank, update="replicated", scenario_count=None):
    """`failing_rank` interrupts a run after six steps, of which the checkpoint has four."""
    uninterrupted = clone_weights(run_fit(make_random_trainer(update=update)).model)

    def send_sigint():
        signal.raise_signal(signal.SIGINT)

    scenarios = [
        ("loss", make_raiser(ValueError("injected")), ValueError, 6),
        ("loss", send_sigint, KeyboardInterrupt, 7),
        ("loss", make_raiser(KeyboardInterrupt()), KeyboardInterrupt, 6),
        ("loss", make_raiser(PrivacyError("injected")), PrivacyError, 6),
        ("callback", make_raiser(ValueError("injected")), ValueError, 6),
        ("scheduler", make_raiser(ValueError("injected")), ValueError, 4),
    ]

    def run_scenario(path, stage, action, error, saved):
        def enter_stage(current_stage, steps):
            if (rank, current_stage, trainer.steps_taken) == (failing_rank, stage, steps):
                action()

        def loss_fn(model, data):
            losses = classification_loss(model, data)
            enter_stage("loss", 6)
            return losses

        def step_scheduler(scheduler, original=torch.optim.lr_scheduler.StepLR.step):
            enter_stage("scheduler", 7)
            original(scheduler)

        trainer = make_random_trainer(update=update, loss_fn=loss_fn)
        with (
            mock.patch.object(type(trainer.scheduler), "step", step_scheduler),
            pytest.raises(error),
        ):
            run_fit(
                trainer, lambda _: enter_stage("callback", 6), checkpoint=path, checkpoint_every=4
            )
        assert read_step_counts(path) == (saved, saved)
        resumed = run_fit(make_random_trainer(update=update), checkpoint=path)
        assert are_tensors_equal(clone_weights(resumed.model), uninterrupted)

    for index, scenario in enumerate(scenarios[:scenario_count]):
        run_scenario(directory / f"{update}{index}.pt", *scenario)
    return uninterrupted


def test_an_error_or_sigint_saves_the_last_completed_step(tmp_path):
    interrupt_and_resume(0, tmp_path, 0)


@pytest.mark.parametrize(("update", "scenario_count"), [("sharded", 6), ("replicated", 2)])
def test_an_error_or_sigint_on_one_rank_saves_the_last_completed_step(
    tmp_path, update, scenario_count
):
    assert_identical(run_on_ranks(2, interrupt_and_resume, tmp_path, 1, update, scenario_count))


@mock.patch("torchlot._core.snapshots._MAX_COPIED_BYTES", 0)
def overwrite_a_weight(rank, path, failing_rank):
    def loss_fn(model, data):
        if rank == failing_rank and is_writing and trainer.steps_taken == 2:
            model[0].weight.detach()[0] = data[0][0]
        return classification_loss(model, data)

    is_writing, trainer = True, make_random_trainer(loss_fn=loss_fn, epochs=1)
    trainer.model.share_memory()  # with neither a lazy nor an eager copy, a write is permanent
    with pytest.raises(PrivacyError, match="writes into its own state"):
        run_fit(trainer, checkpoint=path, checkpoint_every=2)
    is_writing = False
    calls = [trainer.state_dict, lambda: trainer.save(path)]
    for call in [trainer.step, *(calls if rank == failing_rank else [])]:
        with pytest.raises(PrivacyError, match=r"'0\.weight', which could not be restored"):
            call()
    observed = []
    trainer.optimizer.register_step_pre_hook(
        lambda *_: observed.append(clone_weights(trainer.model))
    )
    saved = torch.load(path)["model"].values()
    run_fit(trainer, checkpoint=path)
    assert are_tensors_equal(observed[0], saved)


def test_an_overwritten_weight_is_neither_saved_nor_trained_until_a_load(tmp_path):
    overwrite_a_weight(0, tmp_path / "single.pt", 0)
    run_on_ranks(2, overwrite_a_weight, tmp_path / "ranks.pt", 1)


def test_a_save_after_an_error_does_not_rewind_to_consumed_batches(tmp_path):
    def loss_fn(model, data):
        return classification_loss(model, data) if trainer.steps_taken < 3 else 1 / 0

    trainer = make_random_trainer(loss_fn=loss_fn)
    start = trainer.loader.state_dict()
    with pytest.raises(ZeroDivisionError):
        run_fit(
            trainer,
            lambda _: trainer.loader.load_state_dict(start),
            checkpoint=tmp_path / "run.pt",
            checkpoint_every=100,
        )
    assert torch.load(tmp_path / "run.pt")["loader"]["step"] == 3


def test_a_save_follows_a_symbolic_link(tmp_path):
    link, target = tmp_path / "link.pt", tmp_path / "durable" / "run.pt"
    link.symlink_to(target)
    run_fit(make_random_trainer(epochs=1), checkpoint=link).save(link)
    assert link.is_symlink()
    assert read_step_counts(target) == (4, 4)


def exit_in_the_callback(rank, directory):
    options = {"checkpoint_every": 100}
    exit_callback = call_at_step(2, make_raiser(SystemExit))
    kill_callback = call_at_step(3, lambda _: rank and os.kill(os.getpid(), signal.SIGKILL))
    with pytest.raises(SystemExit):
        run_fit(make_random_trainer(), exit_callback, checkpoint=directory / "exit.pt", **options)
    with pytest.raises(RuntimeError, match="Communication with"):
        run_fit(make_random_trainer(), kill_callback, checkpoint=directory / "kill.pt", **options)


def test_a_replicated_rank_0_saves_without_the_others(tmp_path):
    run_on_ranks(2, exit_in_the_callback, tmp_path, terminated_ranks=[1])
    assert [read_step_counts(tmp_path / name) for name in ("exit.pt", "kill.pt")] == [
        (2, 2),
        (3, 3),
    ]


def resume_with_workers(rank, path):
    options = {"workers": 1, "update": "sharded", "epochs": 1}
    run_fit(make_random_trainer(**options), call_at_step(2, DPTrainer.stop), checkpoint=path)
    compare_resume_with_uninterrupted_run(rank, path, options)


def test_ranks_resume_bitwise_with_workers(tmp_path):
    run_on_ranks(2, resume_with_workers, tmp_path / "run.pt")


def use_different_checkpoint_files(rank, directory):
    trainer = make_random_trainer()
    with pytest.raises(PrivacyError, match=r"name is 0\.pt on rank 0, and 1\.pt on rank 1"):
        run_fit(trainer, checkpoint=directory / f"{rank}.pt")
    path = directory / f"machine {rank}" / "run.pt"
    run_fit(trainer, call_at_step(2, DPTrainer.stop), checkpoint=path)
    with pytest.raises(PrivacyError, match="at step 2 on rank 0, and absent on rank 1"):
        run_fit(make_random_trainer(), checkpoint=path)


def test_ranks_must_read_the_same_checkpoint(tmp_path):
    run_on_ranks(2, use_different_checkpoint_files, tmp_path)


def kill_during_save(rank, path, update):
    def save_truncated(state, file, save=torch.save):
        save(state, file)
        if trainer.steps_taken == 6:
            file.truncate(1000)
            os.kill(os.getpid(), signal.SIGKILL)

    trainer = make_random_trainer(update=update)
    with (
        mock.patch("torch.save", save_truncated),
        pytest.raises(RuntimeError, match="Communication with"),
    ):
        run_fit(trainer, checkpoint=path, checkpoint_every=3)


def compare_resume_with_uninterrupted_run(rank, path, options):
    uninterrupted = run_fit(make_random_trainer(**options))
    resumed = run_fit(make_random_trainer(**options), checkpoint=path)
    assert are_tensors_equal(clone_weights(resumed.model), clone_weights(uninterrupted.model))


@pytest.mark.parametrize("update", UPDATE_MODES)
def test_ranks_resume_after_the_writer_is_killed(tmp_path, update):
    path = tmp_path / "run.pt"
    run_on_ranks(2, kill_during_save, path, update, terminated_ranks=[0])
    assert (read_step_counts(path), len(list(tmp_path.iterdir()))) == ((3, 3), 2)
    run_on_ranks(2, compare_resume_with_uninterrupted_run, path, {"update": update})
    assert (read_step_counts(path), list(tmp_path.iterdir())) == ((12, 12), [path])


def kill_rank_after_delay(rank, path, update, killed_rank, delay):
    def start_kill_timer(trainer):
        observed.append(trainer.steps_taken)
        if rank == killed_rank and len(observed) == 2:
            threading.Timer(delay, os.kill, (os.getpid(), signal.SIGKILL)).start()

    observed, trainer = [], make_random_trainer(update=update, epochs=10**6)
    with pytest.raises(RuntimeError, match="Communication with"):
        run_fit(trainer, start_kill_timer, checkpoint=path, checkpoint_every=1)
    return observed[0]


@LONG_TEST
@pytest.mark.parametrize("update", UPDATE_MODES)
def test_ranks_killed_at_random_always_resume(tmp_path, update):
    path, rng, steps = tmp_path / "run.pt", random.Random(0), 0
    for _ in range(50):
        killed_rank, delay = rng.randrange(2), rng.uniform(0, 0.05)
        assert run_on_ranks(
            2,
            kill_rank_after_delay,
            path,
            update,
            killed_rank,
            delay,
            terminated_ranks=[killed_rank],
        ) == [steps + 1]
        recorded, applied = read_step_counts(path)
        assert recorded == applied > steps
        steps = recorded
    run_on_ranks(
        2, compare_resume_with_uninterrupted_run, path, {"update": update, "epochs": steps / 4 + 1}
    )


def train_until_killed(path, seed, step_semaphore):
    trainer = make_random_trainer(seed=seed, epochs=10**6)
    run_fit(trainer, lambda _: step_semaphore.release(), checkpoint=path, checkpoint_every=1)


def kill_at_random_times(path, seed, kill_count):
    """Forks from a process that has already trained, so that a run starts in milliseconds."""
    torch.set_num_threads(1)
    take_steps(make_random_trainer(), 1).save(path.with_name("warm.pt"))
    make_random_trainer().load(path.with_name("warm.pt"))
    context, rng, steps = multiprocessing.get_context("fork"), random.Random(0), 0
    for kill_index in range(kill_count):
        step_semaphore = context.Semaphore(0)
        run = context.Process(target=train_until_killed, args=(path, seed, step_semaphore))
        run.start()
        # Some are killed during the load. The others have saved a step by their second callback.
        callback_count = 0 if kill_index % 3 == 2 else 2
        resumed = all(step_semaphore.acquire(timeout=60) for _ in range(callback_count))
        time.sleep(rng.uniform(0, 0.02))
        run.kill()
        run.join()
        assert resumed
        assert run.exitcode == -signal.SIGKILL
        recorded, applied = read_step_counts(path)
        assert applied >= steps + callback_count // 2
        # Only a seeded run repeats the steps that a kill has lost.
        assert recorded >= applied if seed is None else recorded == applied
        steps = applied

    resumed = make_random_trainer(seed=seed)
    resumed.load(path)
    epochs = (resumed.steps_taken + 2) / 4
    last = run_fit(make_random_trainer(seed=seed, epochs=epochs), checkpoint=path)
    uninterrupted = run_fit(make_random_trainer(seed=seed, epochs=epochs))
    assert read_step_counts(path) == (resumed.steps_taken + 2, steps + 2)
    return are_tensors_equal(clone_weights(last.model), clone_weights(uninterrupted.model))


@pytest.mark.parametrize(("seed", "kill_count"), [(5, 50), (None, 5)])
def test_a_run_killed_at_random_always_resumes(tmp_path, seed, kill_count):
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        is_unchanged = pool.submit(
            kill_at_random_times, tmp_path / "run.pt", seed, kill_count
        ).result()
    assert is_unchanged == (seed is not None)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run.pt", "warm.pt"]
