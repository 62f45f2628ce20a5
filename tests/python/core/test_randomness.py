"""The random numbers of dropout and augmentation."""

import random

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import get_worker_info

from ranks import run_on_ranks, take_steps
from reference import Lambda, are_tensors_equal, make_classification_dataset, make_trainer
from resumable import make_raiser
from torchlot._core.rng import RngManager


class RandomNumberDataset(torch.utils.data.Dataset):
    """A record holds one number from each generator, and the seed of the worker that read it."""

    def __len__(self):
        return 16

    def __getitem__(self, index):
        worker = get_worker_info()
        worker_values = (
            [random.random(), np.random.random(), worker.seed / 2**63] if worker else [0] * 3
        )
        return torch.tensor(
            [torch.rand((), dtype=torch.float64), *worker_values], dtype=torch.float64
        )


def set_public_seed(_):
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)


def record_random_numbers(device="cpu", **options):
    """For two steps: a record's four numbers, and one from each of forward and backward."""
    recorded_values, steps = {}, []

    def record_value(name, value):
        recorded_values[name] = float(value)

    def loss_fn(model, data):
        recorded_values.update(
            zip(("torch", "Python", "NumPy", "base seed"), data[0].tolist(), strict=True)
        )
        record_value("forward", torch.rand((), dtype=torch.float64, device=device))
        losses = model(data)[:, 0]
        losses.register_hook(
            lambda _: record_value("backward", torch.rand((), dtype=torch.float64))
        )
        return losses

    torch.manual_seed(0)
    model = nn.Linear(4, 1).double()
    trainer = make_trainer(model, RandomNumberDataset(), loss_fn, **options)
    model.to(device)  # the trainer must use the new device
    trainer.step()
    for _ in range(2):
        trainer.step()
        steps.append(dict(recorded_values))
    return steps


def test_a_public_seed_does_not_affect_an_unseeded_step(device):
    steps = record_random_numbers(device=device) + record_random_numbers(device=device)
    for name in ("torch", "forward", "backward"):
        assert len({step[name] for step in steps}) == 4


def test_a_public_seed_does_not_affect_workers():
    def record_with_worker():
        public = {"generator": torch.Generator().manual_seed(0), "worker_init_fn": set_public_seed}
        return record_random_numbers(loader_options={"num_workers": 1, **public})

    steps = record_with_worker() + record_with_worker()
    for name in ("torch", "Python", "NumPy"):
        assert len({step[name] for step in steps}) == 4
    assert len({step["base seed"] for step in steps}) == 2


@pytest.mark.parametrize("value", [3.0, -1.0], ids=["batched", "per-example retry"])
def test_a_dataset_that_seeds_torch_does_not_affect_the_forward_pass(value):
    class SeedingDataset(list):
        def __getitem__(self, index):
            torch.manual_seed(7)
            return super().__getitem__(index)

    def loss_fn(model, x):
        seeds.append(torch.initial_seed())
        return torch.where(x > 0, x**model.power, 0).sum(1)

    seeds, model = [], Lambda(None, power=torch.tensor(0.5))
    take_steps(
        make_trainer(
            model, SeedingDataset([torch.tensor([2.0, value])] * 8), loss_fn, batch_size=8
        ),
        4,
    )
    assert seeds
    assert 7 not in seeds


def record_two_runs(rank):
    return record_random_numbers() + record_random_numbers()


def test_a_public_seed_does_not_affect_any_rank():
    steps = [step for actual in run_on_ranks(2, record_two_runs) for step in actual]
    for name in ("torch", "forward", "backward"):
        assert len({step[name] for step in steps}) == 8


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("options", [{"seed": 1}, {"noise_multiplier": 0}])
def test_torch_seed_applies_with_a_seed_or_without_noise(options, workers):
    options = {**options, "loader_options": {"num_workers": workers}}
    first, second = record_random_numbers(**options)
    assert [first, second] == record_random_numbers(**options)
    assert first["torch"] != second["torch"]


def test_generator_states_are_restored_even_after_an_error(device):
    def get_rng_states():
        return [torch.get_rng_state(), *torch.cuda.get_rng_state_all()]

    model = nn.Sequential(nn.Dropout(), nn.Linear(4, 3)).to(device)
    trainer, failing = make_trainer(model), make_trainer(model, loss_fn=make_raiser(OSError))
    before = get_rng_states()
    take_steps(trainer, 3)
    with pytest.raises(OSError):  # noqa: PT011
        failing.step()
    assert are_tensors_equal(get_rng_states(), before)
    assert torch.equal(trainer.state_dict()["torch_rng"], before[0])


def test_the_entire_cpu_generator_state_is_secret():
    rng_manager, words = RngManager(torch.device("cpu"), is_secret=True, rank=None), []
    for _ in range(100):
        with rng_manager.fork_rng_for_step(0):
            reported = torch.Generator().manual_seed(torch.initial_seed())
            words.append(torch.rand(624))
        assert not torch.equal(words[-1], torch.rand(624, generator=reported))
    assert torch.stack(words).std(0).min() > 0.2


def test_a_worker_can_be_spawned():
    def record_with_start_method(method):
        options = {"num_workers": 1, "multiprocessing_context": method}
        return record_random_numbers(seed=1, loader_options=options)

    assert record_with_start_method("spawn") == record_with_start_method("fork")


@pytest.mark.parametrize("normal_count", [0, 1], ids=["no cached normal", "cached normal"])
def test_numpy_and_python_are_secret_in_a_step_and_restored_after_it(normal_count):
    def sample_numbers():
        return [np.random.randn(), np.random.rand(), random.gauss(), random.random()]

    def reset_generators():
        set_public_seed(None)
        for _ in range(normal_count):
            np.random.randn()
            random.gauss()

    class SamplingDataset(list):
        def __getitem__(self, index):
            samples.append(sample_numbers())
            return super().__getitem__(index)

    samples, first_samples = [], []
    trainer = take_steps(make_trainer(dataset=SamplingDataset(make_classification_dataset())), 1)
    reset_generators()
    expected = sample_numbers()
    for _ in range(2):
        reset_generators()
        samples.clear()
        trainer.step()
        first_samples += samples[0]
        assert sample_numbers() == expected
    assert len({*first_samples, *expected}) == 12
