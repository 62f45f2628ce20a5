import copy
import fractions
import random
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import nn

from ranks import take_steps
from reference import (
    are_tensors_equal,
    clone_weights,
    make_classification_dataset,
    make_trainer,
    measure_update,
)
from resumable import read_step_counts
from torchlot import PoissonSampler, PrivacyError, accounting

OPTIONAL_KEYS = {"cuda_rng", "model_seed"}


def make_stateful_trainer(**options):
    """Has every type of state: dropout, momentum and a schedule."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 3))
    optimizer = torch.optim.Adam(model.parameters(), 0.1)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    return make_trainer(
        model,
        make_classification_dataset(100),
        batch_size=10,
        optimizer=optimizer,
        scheduler=scheduler,
        **options,
    )


@pytest.mark.parametrize("workers", [0, 1])
def test_a_seeded_resume_equals_an_uninterrupted_run(tmp_path, workers):
    options = {"seed": 4, "loader_options": {"num_workers": workers}}
    uninterrupted = take_steps(make_stateful_trainer(**options), 10)
    take_steps(make_stateful_trainer(**options), 5).save(tmp_path / "run.pt")
    resumed = make_stateful_trainer(**options)
    resumed.load(tmp_path / "run.pt")
    take_steps(resumed, 5)
    assert are_tensors_equal(clone_weights(resumed.model), clone_weights(uninterrupted.model))
    assert resumed.epsilon() == accounting.epsilon(PoissonSampler(100, 10), 1.0, 10, 1e-5)
    assert [path.name for path in tmp_path.iterdir()] == ["run.pt"]


def test_unseeded_resumes_differ():
    state = take_steps(make_stateful_trainer(), 2).state_dict()
    runs = [make_stateful_trainer(), make_stateful_trainer()]
    for trainer in runs:
        trainer.load_state_dict(state)
        trainer.step()
    assert not are_tensors_equal(*(clone_weights(trainer.model) for trainer in runs))


def test_loading_an_earlier_state_keeps_epsilon_and_repeats_nothing():
    trainer = take_steps(make_trainer(seed=0), 2)
    state, weights = trainer.state_dict(), clone_weights(trainer.model)
    third_update = measure_update(trainer)
    epsilon = trainer.epsilon()
    trainer.load_state_dict(state)
    assert are_tensors_equal(clone_weights(trainer.model), weights)
    assert (trainer.steps_taken, trainer.epsilon()) == (3, epsilon)
    assert not are_tensors_equal(measure_update(trainer), third_update)
    assert trainer.loader.state_dict()["step"] == 4


def test_other_settings_are_composed_or_rejected():
    state = take_steps(make_trainer(noise_multiplier=0.7), 3).state_dict()
    resumed = make_trainer(noise_multiplier=2.0)
    resumed.load_state_dict(state)
    sampler = resumed.loader.sampler
    low, high = (accounting.epsilon(sampler, 0.7, steps, 1e-5) for steps in (3, 6))
    assert low < take_steps(resumed, 3).epsilon() < high

    with pytest.raises(PrivacyError, match="past the budget of 1"):
        make_trainer(epsilon=1, epochs=2).load_state_dict(state)


def test_a_finished_run_over_the_budget_is_rejected():
    state = take_steps(make_trainer(noise_multiplier=0.7), 4).state_dict()
    with pytest.raises(PrivacyError, match="past the budget of 1"):
        make_trainer(epsilon=1).load_state_dict(state)


@pytest.mark.parametrize("change", [{"expected_batch_size": 32}, {"max_batch_size": 18}])
def test_the_ledger_keeps_the_sampling_parameters_of_each_run(change):
    larger_sampler = PoissonSampler(64, **{"expected_batch_size": 16} | change)
    resumed = make_trainer()
    resumed.load_state_dict(take_steps(make_trainer(sampler=larger_sampler), 3).state_dict())
    assert resumed.epsilon() == accounting.epsilon(larger_sampler, 1.0, 3, 1e-5)
    smaller_epsilon = accounting.epsilon(resumed.loader.sampler, 1.0, 4, 1e-5)
    assert (
        smaller_epsilon
        < take_steps(resumed, 1).epsilon()
        < accounting.epsilon(larger_sampler, 1.0, 4, 1e-5)
    )


@pytest.mark.parametrize("seed", [None, 4])
def test_a_resumed_trainer_keeps_epsilon_and_uses_new_noise(tmp_path, seed):
    def make_test_trainer():
        return make_trainer(
            dataset=make_classification_dataset(100),
            loss_fn=lambda model, data: 0 * model(data[0])[:, 0],
            batch_size=10,
            seed=seed,
        )

    first, second = make_test_trainer(), make_test_trainer()
    noise = [measure_update(first)[0] for _ in range(5)]
    first.save(tmp_path / "new directory" / "run.pt")
    second.load(tmp_path / "new directory" / "run.pt")
    noise += [measure_update(second)[0] for _ in range(5)]
    assert torch.pdist(torch.stack(noise).flatten(1)).min() > 0.05
    assert second.epsilon() == take_steps(first, 5).epsilon()


def test_an_invalid_file_is_named_and_changes_nothing(tmp_path):
    state = take_steps(make_stateful_trainer(), 2).state_dict()
    torch.save(state, tmp_path / "valid.pt")
    file_bytes, (run,) = (tmp_path / "valid.pt").read_bytes(), state["ledger"]
    invalid_contents = [
        *(file_bytes[:size] for size in (*range(0, len(file_bytes), 500), len(file_bytes) - 30)),
        *(random.Random(seed).randbytes(50) for seed in range(100)),
        state["model"],
        torch.ones(3),
        nn.Linear(2, 2),
        state | {"format": 2},
        state | {"needs a full unpickler": fractions.Fraction(1, 2)},
        *({k: v for k, v in state.items() if k != key} for key in state.keys() - OPTIONAL_KEYS),
        state | {"ledger": [run | {"steps": -2}]},
        state | {"ledger": [run | {"streams": []}]},
        state | {"ledger": [run, run | {"steps": 1}]},
        state | {"loader": PoissonSampler(99, 10).state_dict()},
        state | {"scheduler": None},
        state
        | {"optimizer": torch.optim.SGD(make_stateful_trainer().model.parameters()).state_dict()},
    ]
    trainer, path = take_steps(make_stateful_trainer(), 1), tmp_path / "bad.pt"
    before = trainer.state_dict()
    for content in invalid_contents:
        path.write_bytes(content) if isinstance(content, bytes) else torch.save(content, path)
        with pytest.raises(ValueError, match=r"bad\.pt"):
            trainer.load(path)
    del state["model"]["2.bias"]
    torch.save(state, path)
    with pytest.raises(RuntimeError, match=r"(?s)bad\.pt.*2\.bias"):
        trainer.load(path)

    after = trainer.state_dict()
    for key in ("model", "torch_rng"):
        torch.testing.assert_close(after.pop(key), before.pop(key), rtol=0, atol=0)
    torch.testing.assert_close(after["optimizer"].pop("state"), before["optimizer"].pop("state"))
    assert after == before


def test_a_failed_save_preserves_the_old_file(tmp_path):
    trainer, path = make_stateful_trainer(), tmp_path / "run.pt"
    trainer.save(path)
    before = path.read_bytes()
    trainer.step()
    with mock.patch("os.fsync", side_effect=OSError("full")), pytest.raises(OSError, match="full"):
        trainer.save(path)
    trainer.scheduler.gamma = fractions.Fraction(1, 2)
    with pytest.raises(ValueError, match=r"run\.pt was not written.*Fraction"):
        trainer.save(path)
    assert (path.read_bytes(), list(tmp_path.iterdir())) == (before, [path])


def test_a_save_copies_no_tensor_and_blocks_steps(tmp_path):
    def check_and_save(state, file, save=torch.save):
        moments = trainer.optimizer.state[trainer.model[0].weight]["exp_avg"]
        assert state["model"]["0.weight"].data_ptr() == trainer.model[0].weight.data_ptr()
        assert state["optimizer"]["state"][0]["exp_avg"] is moments
        with pytest.raises(RuntimeError, match="in the middle of"):
            trainer.step()
        save(state, file)

    trainer = take_steps(make_stateful_trainer(), 1)
    with mock.patch("torch.save", check_and_save):
        trainer.save(tmp_path / "run.pt")
    assert read_step_counts(tmp_path / "run.pt") == (1, 1)


def test_training_does_not_modify_a_returned_or_loaded_state():
    trainer = take_steps(make_stateful_trainer(), 1)
    state = trainer.state_dict()
    tensors = [state["model"], state["optimizer"]["state"]]
    before = copy.deepcopy(tensors)
    take_steps(trainer, 1).load_state_dict(state)
    take_steps(trainer, 1)
    torch.testing.assert_close(tensors, before, rtol=0, atol=0)


def test_a_schedule_written_with_numpy_loads(tmp_path):
    def make_test_trainer():
        model = nn.Linear(4, 3)
        optimizer = torch.optim.SGD(model.parameters(), 1.0)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: np.cos(step / 9))
        return make_trainer(model, optimizer=optimizer, scheduler=scheduler)

    take_steps(make_test_trainer(), 2).save(tmp_path / "run.pt")
    resumed = make_test_trainer()
    resumed.load(tmp_path / "run.pt")
    assert resumed.optimizer.param_groups[0]["lr"] == np.cos(2 / 9)


def test_a_format_1_checkpoint_loads():
    trainer = make_stateful_trainer()
    trainer.load(Path(__file__).parent / "checkpoint_format_1.pt")
    assert trainer.optimizer.param_groups[0]["lr"] == pytest.approx(0.01)
    assert trainer.loader.state_dict()["step"] == trainer.steps_taken == 5
    assert take_steps(trainer, 5).epsilon() == accounting.epsilon(
        PoissonSampler(100, 10), 1.0, 10, 1e-5
    )


def test_a_trainer_cannot_be_copied():
    with pytest.raises(PrivacyError, match="budget"):
        copy.deepcopy(make_trainer())


def test_a_view_buffer_is_saved_without_the_records_in_its_storage(tmp_path):
    rows, model = torch.randn(66, 4), torch.nn.Linear(4, 3)
    model.register_buffer("public", rows[:2])
    dataset = torch.utils.data.TensorDataset(rows[2:], torch.randint(3, (64,)))
    trainer = make_trainer(model, dataset)
    trainer.save(tmp_path / "run.pt")
    for state in (trainer.state_dict(), torch.load(tmp_path / "run.pt")):
        assert torch.equal(state["model"]["public"], rows[:2])
        assert state["model"]["public"].untyped_storage().nbytes() == rows[:2].nbytes


def test_a_sparse_buffer_is_saved_without_the_records_in_its_storage(tmp_path):
    rows, model = torch.randn(66, 4), torch.nn.Linear(4, 3)
    sparse = torch.sparse_coo_tensor([[0, 1]], rows[0, :2], (4,), check_invariants=True)
    model.register_buffer("public", sparse)
    make_trainer(model).save(tmp_path / "run.pt")
    assert rows[1].numpy().tobytes() not in (tmp_path / "run.pt").read_bytes()
