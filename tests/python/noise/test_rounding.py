"""The set of values that a noisy sum can take does not depend on the sum."""

import math

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.data import TensorDataset

import torchlot
from ranks import run_on_ranks
from reference import make_trainer

DTYPES = [torch.float64, torch.float32, torch.float16, torch.bfloat16]


def assert_on_grid(values, spacing):
    """Every value is a multiple of `spacing`, and not every one of twice that."""
    multiples = values.double() / spacing
    assert torch.equal(multiples, multiples.round())
    assert (multiples % 2 == 1).any()
    assert not values[values == 0].signbit().any()


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("std", "spacing"), [(1.0, 2**-4), (1.99, 2**-4), (0.01, 2**-11)])
def test_sums_are_on_the_grid_of_std(device, dtype, std, spacing):
    values = (torch.randn(20_000, device=device) * std / 100).to(dtype)
    values[::3] = -0.0
    torchlot.GaussianNoise().add_(values, std, scale=0.5)
    assert_on_grid(values, spacing / 2)


@pytest.mark.parametrize("std", [2.0**-130, 2.0**-100, 2.0**110])
def test_an_extreme_std_is_rounded_too(device, std):
    values = (torch.randn(2000, dtype=torch.float64, device=device) * std).float()
    torchlot.GaussianNoise().add_(values, std)
    assert_on_grid(values, std / 16)
    assert (values.double() / std).std().item() == pytest.approx(math.sqrt(2), rel=0.1)


def test_the_operator_and_its_trace_round():
    def add_noise(x):
        y = x * 2
        torchlot.add_noise_(y, 1.0)
        return y

    x = torch.randn(1000)
    for function in (add_noise, make_fx(add_noise)(x)):
        assert_on_grid(function(x), 1 / 16)


@pytest.mark.parametrize("exponent", [10, 17, 18, 19, 21, 100])
def test_a_large_sum_gets_the_noise_of_its_offset_from_the_grid(device, exponent):
    sums = (torch.rand(50_000, device=device) + 1) * 2.0**exponent
    grid_points = (sums.double() * 16).round() / 16
    offsets = (sums.double() - grid_points).float()
    for tensor in (sums, offsets):
        torchlot.GaussianNoise(seed=1).add_(tensor, 1.0)
    assert torch.equal(sums, (grid_points + offsets).float())


@pytest.mark.parametrize("dtype", DTYPES)
def test_zero_std_rounds_nothing(device, dtype):
    values = torch.randn(1000, dtype=dtype, device=device)
    expected = values * 0.5
    torchlot.GaussianNoise().add_(values, 0.0, scale=0.5)
    assert torch.equal(values, expected)


@pytest.mark.parametrize("std", [0.0, 1.0])
def test_non_finite_values_are_preserved(device, std):
    values = torch.tensor([math.inf, -math.inf, math.nan], device=device)
    torchlot.GaussianNoise().add_(values, std)
    assert values[:2].tolist() == [math.inf, -math.inf]
    assert values[2].isnan()


def train_one_step(rank=None, seed=None):
    model = nn.Linear(4096, 1, bias=False)
    nn.init.zeros_(model.weight)
    records = TensorDataset(torch.randn(4, 4096, generator=torch.Generator().manual_seed(0)))
    make_trainer(
        model,
        records,
        lambda model, data: model(data[0])[:, 0],
        batch_size=4,
        noise_multiplier=4.0,
        seed=seed,
    ).step()
    return model.weight.detach()


def train_with_and_without_seed(rank):
    return [train_one_step(rank, seed) for seed in (None, 0)]


def test_the_low_bits_of_an_update_are_zero_in_one_process_and_on_ranks():
    for weights in (train_one_step(), *run_on_ranks(2, train_with_and_without_seed)[0]):
        assert_on_grid(weights.abs(), 1 / 16)
