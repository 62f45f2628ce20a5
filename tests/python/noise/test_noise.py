import copy
import hashlib
import math

import numpy as np
import pytest
import torch
from scipy import stats

import torchlot
from deployed import assert_all_distinct
from forks import run_in_fork


def sample_noise(noise, count=1000, dtype=torch.float32):
    values = torch.zeros(count, dtype=dtype)
    noise.add_([values], 1.0)
    return values


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_is_standard_normal_and_uncorrelated(dtype):
    values = sample_noise(torchlot.GaussianNoise(seed=0), 1 << 22, dtype).double()
    # The grid spacing is 1/16, and the outermost cells hold the tails.
    counts = (16 * values).clamp(-64, 64).long().add(64).bincount()
    edges = [-math.inf, *((index + 0.5) / 16 for index in range(-64, 64)), math.inf]
    assert stats.chisquare(counts, len(values) * np.diff(stats.norm.cdf(edges))).pvalue > 0.01
    for threshold in (3, 4):
        tail_count = int((values.abs() > threshold).sum())
        probability = 2 * stats.norm.sf(threshold + 1 / 32)
        assert stats.binomtest(tail_count, len(values), probability).pvalue > 0.001
    # These lags pair values of one vector, one Box-Muller pair, one block, and nearby tiles.
    for series in (values, values.square()):
        for lag in (1, 16, 32, 128, 160, 10_240):
            correlation = torch.corrcoef(torch.stack([series[:-lag], series[lag:]]))[0, 1]
            assert abs(correlation) < 4 / math.sqrt(len(values))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_rounds_to_the_grid_then_scales_then_rounds_to_the_dtype(dtype):
    values = torch.randn(1000).to(dtype)
    sums = values.float().clone()
    torchlot.GaussianNoise(seed=5).add_([sums], 3.0)
    torchlot.GaussianNoise(seed=5).add_([values], 3.0, scale=0.3)
    assert torch.equal(values, (sums * 0.3).to(dtype))


def test_modifies_only_the_elements_of_a_strided_view():
    base = torch.zeros(9, 8)
    torchlot.GaussianNoise().add_(base[:, ::2], 1.0)
    assert base[:, ::2].count_nonzero() > 27
    assert not base[:, 1::2].any()


def test_no_two_tensors_or_calls_share_noise():
    noise = torchlot.GaussianNoise(seed=0)
    tensors = [torch.zeros(12_000, dtype=torch.float64) for _ in range(4)]
    noise.add_(tensors[:2], 1.0)
    noise.add_(tensors[2:], 1.0)
    assert_all_distinct(tensors)


def test_a_seed_fixes_the_noise_for_any_thread_count(set_threads):
    set_threads(1)
    first = sample_noise(torchlot.GaussianNoise(seed=3), 100_000)
    set_threads(3)
    assert torch.equal(sample_noise(torchlot.GaussianNoise(seed=3), 100_000), first)
    assert not torch.equal(sample_noise(torchlot.GaussianNoise(seed=3 + 2**200), 100_000), first)


@pytest.mark.parametrize(
    ("dtype", "digest"),
    [
        (torch.float64, "04276e7f3346dfee"),
        (torch.float32, "63be1d9baf821655"),
        (torch.float16, "1c0638592db2e7a7"),
        (torch.bfloat16, "84b522e1deea9f88"),
    ],
)
def test_seeded_noise_matches_its_digest(dtype, digest):
    noise = torchlot.GaussianNoise(seed=7)
    tensors = [torch.zeros(count, dtype=dtype) for count in (1, 161, 25_001)]
    for _ in range(2):
        noise.add_(tensors, 1.5, scale=0.3)
    assert hashlib.sha256(torch.cat(tensors).view(torch.uint8).numpy()).hexdigest()[:16] == digest


def test_noise_is_independent_of_the_torch_generator():
    state = torch.get_rng_state()
    first = sample_noise(torchlot.GaussianNoise())
    assert torch.equal(torch.get_rng_state(), state)
    assert not torch.equal(sample_noise(torchlot.GaussianNoise()), first)


@pytest.mark.parametrize("seed", [None, 0])
def test_a_fork_does_not_repeat_its_parent(seed):
    noise = torchlot.GaussianNoise(seed)
    assert run_in_fork(lambda: sample_noise(noise, 8).tolist()) != sample_noise(noise, 8).tolist()


def test_a_copy_does_not_repeat_the_original():
    noise = torchlot.GaussianNoise()
    assert not torch.equal(sample_noise(copy.deepcopy(noise)), sample_noise(noise))
    with pytest.raises(torchlot.PrivacyError, match="repeat its noise"):
        copy.copy(torchlot.GaussianNoise(seed=0))


@pytest.mark.parametrize(
    ("make_other_tensors", "std", "message"),
    [
        (lambda t: [], -1.0, "std is -1"),
        (lambda t: [], math.nan, "std is nan"),
        (lambda t: [], 1e-300, "std is 1e-300"),
        (lambda t: [], 1e38, r"overflow tensors\[0\]"),
        (lambda t: [torch.zeros(2, dtype=torch.float16)], 1e4, r"overflow tensors\[1\]"),
        (lambda t: [torch.zeros(2, dtype=torch.long)], 1.0, r"tensors\[1\] has type Long"),
        (lambda t: [torch.zeros(1).expand(3)], 1.0, "share noise"),
        (lambda t: [t[1:]], 1.0, "share memory"),
    ],
)
def test_invalid_arguments_change_nothing(make_other_tensors, std, message):
    values = torch.zeros(3)
    with pytest.raises(ValueError, match=message):
        torchlot.GaussianNoise().add_([values, *make_other_tensors(values)], std)
    assert not values.any()


def test_view_with_the_negative_bit_gets_the_same_noise():
    dense, view = torch.tensor([-2.0]), torch.tensor([1 + 2j]).conj().imag
    for tensor in (dense, view):
        torchlot.GaussianNoise(seed=1).add_(tensor, 1.0)
    assert view.item() == dense.item() != -2
