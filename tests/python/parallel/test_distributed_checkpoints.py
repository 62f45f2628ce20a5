"""Checkpoints of several ranks, resumed in new processes."""

import pytest
import torch

from ranks import assert_identical, make_adam_trainer, run_on_ranks, take_steps
from reference import (
    are_tensors_equal,
    assert_close,
    classification_loss,
    clone_weights,
    make_classification_dataset,
    measure_update,
)
from torchlot.parallel import UPDATE_MODES


def resume_and_save(rank, path, steps, options):
    """Loads `path` if it exists, takes steps, and saves there."""
    trainer = make_adam_trainer(**options)
    if path.exists():
        trainer.load(path)
    take_steps(trainer, steps).save(path)
    return clone_weights(trainer.model)


def test_a_checkpoint_loads_under_any_world_size_and_strategy(tmp_path):
    path = tmp_path / "run.pt"
    resume_and_save(0, path, 1, {})
    run_on_ranks(2, resume_and_save, path, 2, {"update": "sharded"})
    run_on_ranks(5, resume_and_save, path, 2, {"update": "sharded", "block_bytes": 32})
    run_on_ranks(3, resume_and_save, path, 2, {"update": "replicated"})
    resumed, uninterrupted = make_adam_trainer(), take_steps(make_adam_trainer(), 8)
    resumed.load(path)
    assert_close(clone_weights(take_steps(resumed, 1).model), clone_weights(uninterrupted.model))
    assert (resumed.steps_taken, resumed.epsilon()) == (8, uninterrupted.epsilon())
    assert list(tmp_path.iterdir()) == [path]


def train_across_epoch_boundary(rank, directory, is_resuming):
    results = []
    for update in UPDATE_MODES:
        seeds = []

        def loss_fn(model, data, seeds=seeds):
            seeds.append(torch.initial_seed())
            return classification_loss(model, data)

        torch.manual_seed(0)
        options = {"dataset": make_classification_dataset(24), "batch_size": 3, "block_bytes": None}
        trainer = make_adam_trainer(dropout=0.5, update=update, loss_fn=loss_fn, **options)
        torch.manual_seed(10 * is_resuming + rank)
        if is_resuming:
            trainer.load(directory / update)
        else:
            take_steps(trainer, 10).save(directory / update)
        step_seeds = set()
        for _ in range(6):
            seeds.clear()
            trainer.step()
            step_seeds.add(seeds[0])  # later forward passes are validation's
        results.append((clone_weights(trainer.model), step_seeds))
    return results


def test_each_rank_resumes_exactly_with_its_own_dropout_stream(tmp_path):
    runs = [
        run_on_ranks(2, train_across_epoch_boundary, tmp_path, is_resuming)
        for is_resuming in (False, True)
    ]
    for first, second, *resumed in zip(*runs[0], *runs[1], strict=True):
        assert_identical([weights for weights, _ in (first, second, *resumed)])
        assert len(first[1] | second[1]) == 12


def load_earlier_state(rank, path, update):
    trainer = take_steps(make_adam_trainer(update=update, optimizer=torch.optim.Adagrad), 2)
    if rank == 0 or update == "sharded":
        trainer.save(path)
    saved, third_update = clone_weights(trainer.model), measure_update(trainer)
    trainer.load(path)
    assert are_tensors_equal(clone_weights(trainer.model), saved)
    assert not are_tensors_equal(measure_update(trainer), third_update)
    assert trainer.steps_taken == trainer.loader.state_dict()["step"] == 4

    invalid_state = trainer.state_dict()
    take_steps(trainer, 1)
    if rank == 1:
        del invalid_state["model"]["3.bias"]
    with pytest.raises(RuntimeError, match=r"(?s)On rank 1: .*3\.bias"):
        trainer.load_state_dict(invalid_state)
    return clone_weights(take_steps(trainer, 1).model)


@pytest.mark.parametrize("update", UPDATE_MODES)
def test_an_earlier_state_keeps_the_ledger_and_a_failed_load_changes_nothing(tmp_path, update):
    actual = run_on_ranks(2, load_earlier_state, tmp_path / "ranks.pt", update)
    assert_identical(actual)

    single_process = take_steps(make_adam_trainer(optimizer=torch.optim.Adagrad), 2)
    state = single_process.state_dict()
    take_steps(single_process, 1).load_state_dict(state)
    assert_close(actual[0], clone_weights(take_steps(single_process, 3).model))
