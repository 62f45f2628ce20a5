"""Steps that are lost in a kill, or that fail, still count in the ledger."""

import os
import shutil
import signal
from unittest import mock

import pytest
import torch

from ranks import run_in_process, run_on_ranks, take_steps
from reference import (
    are_tensors_equal,
    classification_loss,
    clone_weights,
    make_classification_dataset,
    make_trainer,
)
from resumable import call_at_step, make_random_trainer, read_step_counts, run_fit
from torchlot import DPTrainer, PoissonSampler, Stream, accounting
from torchlot.training.journal import JournalWriter


def train_until_killed(rank, path, step_count, options):
    def kill_at_last_step(trainer):
        observed.append(trainer.steps_taken)
        if len(observed) == step_count:
            os.kill(os.getpid(), signal.SIGKILL)

    observed, trainer = [], make_random_trainer(epochs=10, **options)
    # Only the last rank has a callback, and only rank 0 writes.
    is_last_rank = rank == trainer.loader.sampler.world_size - 1
    with pytest.raises(RuntimeError, match="Communication with"):
        run_fit(
            trainer,
            kill_at_last_step if is_last_rank else None,
            checkpoint=path,
            checkpoint_every=100,
        )


def copy_files_at_step(directory, step, **options):
    """Returns the path of a copy of the files that a kill in that step's callback would leave."""

    def copy_and_stop(trainer):
        shutil.copytree(directory / "original", directory / "copy")
        trainer.stop()

    run_fit(
        make_random_trainer(**{"epochs": 10} | options),
        call_at_step(step, copy_and_stop),
        checkpoint=directory / "original" / "run.pt",
        checkpoint_every=4,
    )
    return directory / "copy" / "run.pt"


def reserve_all_steps():
    return mock.patch.multiple(
        "torchlot.training.journal", _RESERVATION_TIME_FRACTION=1e-9, _MAX_RESERVATION_SECONDS=1e9
    )


def load_trainer(path, **options):
    trainer = make_random_trainer(**{"epochs": 10} | options)
    trainer.load(path)
    return trainer


def test_every_step_that_a_callback_saw_survives_repeated_kills(tmp_path, capsys):
    path, observed = tmp_path / "run.pt", []
    for _ in range(3):
        assert run_in_process(train_until_killed, 0, path, 10, {"seed": None}) == -signal.SIGKILL
    trainer = make_random_trainer(seed=None, epochs=10)
    run_fit(trainer, lambda _: observed.append(trainer.loader.sampler.position), checkpoint=path)
    assert observed == list(range(31, 41))
    assert trainer.epsilon() == accounting.epsilon(trainer.loader.sampler, 1.0, 40, 1e-5)
    assert (read_step_counts(path), list(tmp_path.iterdir())) == ((40, 10), [path])
    assert "updates of 30 steps were lost" in capsys.readouterr().err


def count_remaining_steps(rank, path):
    observed, trainer = [], make_random_trainer(seed=None, epochs=3, update="sharded")
    run_fit(trainer, lambda _: observed.append(trainer.steps_taken), checkpoint=path)
    return observed


def test_ranks_count_the_steps_that_any_callback_saw(tmp_path):
    path, options = tmp_path / "run.pt", {"seed": None, "update": "sharded"}
    run_on_ranks(2, train_until_killed, path, 9, options, terminated_ranks=[1])
    # Rank 0 has no callback, so it records the tenth step while rank 1 is in its ninth callback.
    assert run_on_ranks(2, count_remaining_steps, path) == [[11, 12]] * 2


def test_a_kill_in_the_first_step_of_a_run_resumes(tmp_path):
    path = copy_files_at_step(tmp_path, 1, seed=None)
    resumed = run_fit(make_random_trainer(seed=None, epochs=1), checkpoint=path)
    assert read_step_counts(path) == (4, 3)
    assert resumed.epsilon() == accounting.epsilon(resumed.loader.sampler, 1.0, 4, 1e-5)


def test_a_load_includes_the_journal_once(tmp_path):
    path = copy_files_at_step(tmp_path, 7, seed=None)
    trainer = load_trainer(path, seed=None)
    trainer.load(path)
    assert read_step_counts(path) == (4, 4)
    assert (trainer.steps_taken, trainer.loader.sampler.position) == (7, 7)


def test_reserved_steps_count_after_a_restart_of_the_machine(tmp_path):
    with reserve_all_steps():
        path = copy_files_at_step(tmp_path, 7, seed=None)
    assert load_trainer(path, seed=None).steps_taken == 7
    with mock.patch("torchlot.training.journal._read_boot_id", return_value="another"):
        assert load_trainer(path, seed=None).steps_taken == 40


def resume_on_separate_machines(rank, scenarios):
    positions = []
    with mock.patch("torchlot.training.journal._read_boot_id", return_value=f"machine {rank}"):
        for paths in scenarios:
            loaded = load_trainer(paths[rank], seed=None)
            resumed = run_fit(make_random_trainer(seed=None, epochs=1), checkpoint=paths[rank])
            positions += [(t.steps_taken, t.loader.sampler.position) for t in (loaded, resumed)]
    return positions


def test_ranks_count_every_step_of_any_machines_journal(tmp_path):
    with (
        reserve_all_steps(),
        mock.patch("torchlot.training.journal._read_boot_id", return_value="machine 0"),
    ):
        source = copy_files_at_step(tmp_path, 7, seed=None).parent

    def copy_files(name, pattern="run.pt*"):
        (tmp_path / name).mkdir()
        for path in source.glob(pattern):
            shutil.copy(path, tmp_path / name)
        return tmp_path / name / "run.pt"

    scenarios = [
        [copy_files("shared")] * 2,
        [copy_files("rank 0 with journal"), copy_files("rank 1", "run.pt")],
        [copy_files("rank 0", "run.pt"), copy_files("rank 1 with journal")],
    ]
    expected = [(40, 40)] * 2 + [(7, 7)] * 2 + [(40, 40)] * 2
    assert run_on_ranks(2, resume_on_separate_machines, scenarios) == [expected] * 2


def test_a_kill_during_a_reservation_counts_one_more_step(tmp_path):
    def read_step_count(_):
        step_counts.append(load_trainer(path, seed=None).steps_taken)

    trainer, path, step_counts = make_random_trainer(seed=None, epochs=10), tmp_path / "run.pt", []
    trainer.save(path)
    writer = JournalWriter(path, trainer.engine)
    writer.record_next_step()
    trainer.step()
    # The file is synced before its rename, and the directory after it.
    with reserve_all_steps(), mock.patch("os.fsync", side_effect=read_step_count):
        writer.record_next_step()
    writer.close_file()
    assert step_counts == [1, 2]


def test_a_slow_write_reserves_a_bounded_time(tmp_path):
    def advance_clock(seconds):
        clock.monotonic.return_value += seconds

    trainer, path = make_random_trainer(seed=None, epochs=1000), tmp_path / "run.pt"
    with (
        mock.patch("torchlot.training.journal.time") as clock,
        mock.patch("os.fsync", side_effect=lambda _: advance_clock(2)),
        mock.patch("mmap.mmap", side_effect=OSError),
    ):
        clock.monotonic.return_value = 0
        writer = JournalWriter(path, trainer.engine)
        for _ in range(2):
            writer.record_next_step()
            trainer.step()
            advance_clock(10)
    trainer.save(path)
    assert load_trainer(path, seed=None).steps_taken == 2 + 60 // 10


def test_reserved_steps_count_on_a_file_system_without_memory_maps(tmp_path):
    with reserve_all_steps(), mock.patch("mmap.mmap", side_effect=OSError):
        path = copy_files_at_step(tmp_path, 7, seed=None)
    assert load_trainer(path, seed=None).steps_taken == 40


def test_a_seeded_run_replays_lost_steps_bitwise(tmp_path):
    path = copy_files_at_step(tmp_path, 7, epochs=3)
    resumed = run_fit(make_random_trainer(), checkpoint=path)
    uninterrupted = run_fit(make_random_trainer())
    assert are_tensors_equal(clone_weights(resumed.model), clone_weights(uninterrupted.model))
    assert (read_step_counts(path), list(path.parent.iterdir())) == ((12, 12), [path])


@pytest.mark.parametrize(
    "change",
    [
        {"seed": None},
        {"seed": 6},
        {"max_grad_norm": 2},
        {"noise_multiplier": 2},
        {"sampler": PoissonSampler(64, 16, seed=2)},
    ],
)
def test_lost_steps_of_a_seeded_run_count_if_they_cannot_be_replayed(tmp_path, change):
    path = copy_files_at_step(tmp_path, 7)
    run_fit(make_random_trainer(), call_at_step(5, DPTrainer.stop), checkpoint=path)
    assert load_trainer(path).steps_taken == 5
    assert load_trainer(path, **change).steps_taken >= 7


def test_a_corrupt_journal_is_named(tmp_path):
    path = copy_files_at_step(tmp_path, 7, seed=None)
    journal_path = path.with_name("run.pt.ledger")
    journal_path.write_bytes(journal_path.read_bytes().replace(b"0.25", b"0.15"))
    with pytest.raises(ValueError, match=r"run\.pt\.ledger is corrupt"):
        load_trainer(path)


def retry_failed_steps(rank, path):
    dataset = make_classification_dataset()

    def loss_fn(model, data):
        if (data[0] == dataset[5][0]).all(1).any():
            raise ArithmeticError("injected")
        return classification_loss(model, data)

    failure_count = 0
    for _ in range(17):
        trainer = make_trainer(dataset=dataset, loss_fn=loss_fn, epochs=4)
        try:
            run_fit(trainer, checkpoint=path)
            break
        except (ArithmeticError, RuntimeError) as error:
            assert "injected" in str(error)  # noqa: PT017
            failure_count += 1
        state = torch.load(path)
        assert state["ledger"][0]["steps"] == state["loader"]["step"] == trainer.steps_taken
    assert failure_count > 0
    assert trainer.steps_taken == trainer.loader.sampler.position == 16


def test_a_step_that_fails_on_a_record_is_recorded(tmp_path):
    retry_failed_steps(0, tmp_path / "single.pt")
    run_on_ranks(2, retry_failed_steps, tmp_path / "ranks.pt")


def test_equal_runs_share_an_entry_and_still_merge_by_run(tmp_path):
    def make_test_trainer(**options):
        sampler = PoissonSampler([Stream(1)] * 1000, 16)
        return make_trainer(dataset=make_classification_dataset(1000), sampler=sampler, **options)

    path, sizes, first = tmp_path / "run.pt", [], take_steps(make_test_trainer(), 1)
    first.save(path)
    for _ in range(5):
        trainer = make_test_trainer()
        trainer.load(path)
        take_steps(trainer, 1).save(path)
        sizes.append(path.stat().st_size)
    assert sizes[-1] - sizes[0] < 500
    assert [entry["steps"] for entry in torch.load(path)["ledger"]] == [6]
    take_steps(first, 2).load(path)
    assert first.steps_taken == 8

    other = take_steps(make_test_trainer(noise_multiplier=2), 1)
    other.load(path)
    state = other.state_dict()
    assert [entry["steps"] for entry in state["ledger"]] == [1, 6]
    state["ledger"][1]["runs"].popitem()
    with pytest.raises(ValueError, match="steps is 6, but its runs"):
        other.load_state_dict(state)
