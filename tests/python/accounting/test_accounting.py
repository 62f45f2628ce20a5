import math

import pytest
from dp_accounting.pld import privacy_loss_distribution as pld
from opacus.accountants import PRVAccountant
from scipy import fft, optimize, stats

from torchlot import PoissonSampler, PrivacyError, Stream, accounting
from torchlot.accounting import accountant


@pytest.mark.parametrize(
    ("max_batch_size", "expected"), [(None, 1.83), (352, 1.83), (320, 1.92), (288, 5.26)]
)
def test_reference_epsilons(max_batch_size, expected):
    sampler = PoissonSampler(25_600, 256, max_batch_size=max_batch_size)
    assert accounting.epsilon(sampler, 1.0, 1000, 1e-5) == pytest.approx(expected, abs=0.006)


def compute_exact_gaussian_epsilon(sigma, steps, delta):
    shift = math.sqrt(steps) / sigma

    def compute_excess_delta(e):
        log_subtrahend = e + stats.norm.logsf(e / shift + shift / 2)
        return stats.norm.sf(e / shift - shift / 2) - math.exp(log_subtrahend) - delta

    return optimize.brentq(compute_excess_delta, 0, shift * (shift + 20), xtol=1e-14)


@pytest.mark.parametrize(("sigma", "steps"), [(0.3, 1), (1, 1), (5, 100), (300, 10)])
def test_is_a_tight_upper_bound_on_the_exact_gaussian(sigma, steps):
    exact = compute_exact_gaussian_epsilon(sigma, steps, 1e-5)
    assert exact <= accounting.epsilon(PoissonSampler(10, 10), sigma, steps, 1e-5) <= 1.002 * exact


@pytest.mark.parametrize(
    ("sigma", "steps", "delta"),
    [
        (2000, 10**6, 1e-11),
        (2000, 10**6, 1e-8),
        (200, 10**6, 1e-12),
        (200, 10**4, 1e-10),
        (200, 10**4, 1e-14),
        (1, 1, 1e-18),
    ],
)
def test_is_an_upper_bound_where_delta_is_near_the_rounding_error(sigma, steps, delta):
    exact = compute_exact_gaussian_epsilon(sigma, steps, delta)
    assert exact <= accounting.epsilon(PoissonSampler(10, 10), sigma, steps, delta) <= 1.08 * exact


def test_a_truncated_step_matches_dp_accounting():
    expected = pld.from_truncated_subsampled_gaussian_mechanism(1001, 0.02, 27, 2.0, 1e-3)
    actual = accounting.epsilon(PoissonSampler(1000, 20, max_batch_size=27), 2.0, 50, 1e-5)
    assert actual == pytest.approx(expected.self_compose(50).get_epsilon_for_delta(1e-5), rel=1e-3)


@pytest.mark.filterwarnings("ignore:Optimal order")
@pytest.mark.parametrize(("rate", "sigma", "steps"), [(0.1, 2, 50), (0.001, 0.7, 3000)])
def test_agrees_with_opacus(rate, sigma, steps):
    opacus_accountant = PRVAccountant()
    opacus_accountant.history = [(sigma, rate, steps)]
    actual = accounting.epsilon(PoissonSampler(10_000, rate * 10_000), sigma, steps, 1e-5)
    assert actual == pytest.approx(
        opacus_accountant.get_epsilon(1e-5), abs=0.02
    )  # Opacus adds 0.01


@pytest.mark.parametrize(("budget", "steps"), [(0.05, 10), (3, 10_000), (1000, 100)])
def test_calibration_is_just_within_the_budget(budget, steps):
    sampler = PoissonSampler(10_000, 100)
    sigma = accounting.noise_multiplier(sampler, budget, steps, 1e-5)
    assert 0.999 * budget < accounting.epsilon(sampler, sigma, steps, 1e-5) <= budget


def test_each_stream_has_its_own_epsilon():
    sampler = PoissonSampler([Stream(900), Stream(100, repeat=3, name="rare")], 12)
    rare = accounting.epsilon(PoissonSampler(100, 3), 1, 50, 1e-5)
    assert accounting.epsilon(sampler, 1, 50, 1e-5, stream="rare") == pytest.approx(rare)
    assert accounting.epsilon(sampler, 1, 50, 1e-5) == pytest.approx(rare)
    assert accounting.epsilon(sampler, 1, 50, 1e-5, stream=0) < rare / 2


@pytest.fixture
def used_grid_scales(monkeypatch):
    """The grid scale of each epsilon that the search for the worst stream computes."""
    grid_scales, compute_epsilon = [], accountant.compute_epsilon
    monkeypatch.setattr(
        accountant,
        "compute_epsilon",
        lambda *args: grid_scales.append(args[-1]) or compute_epsilon(*args),
    )
    return grid_scales


def test_untruncated_streams_are_dominated_by_the_highest_rate(used_grid_scales):
    sampler = PoissonSampler([Stream(100 + n, proportion=1) for n in range(300)][::-1], 3000)
    worst = accounting.epsilon(sampler, 2, 10, 1e-5)
    assert used_grid_scales == [1]
    assert worst == accounting.epsilon(sampler, 2, 10, 1e-5, stream=299)
    assert worst > accounting.epsilon(sampler, 2, 10, 1e-5, stream=298)


def test_truncated_streams_are_refined_only_while_they_could_be_the_worst(used_grid_scales):
    streams = [Stream(10, repeat=1.1), Stream(5000), Stream(300, repeat=0.1)]
    sampler = PoissonSampler(streams, 100, max_batch_size=105)
    worst = accounting.epsilon(sampler, 4, 10, 1e-5)
    assert used_grid_scales.count(1) == 1
    epsilons = [accounting.epsilon(sampler, 4, 10, 1e-5, stream=index) for index in range(3)]
    assert worst == max(epsilons) > epsilons[0]


@pytest.mark.parametrize("max_batch_size", [40_000, 90_000])
def test_a_thousand_truncated_streams_take_few_evaluations(used_grid_scales, max_batch_size):
    streams = [Stream(1000 + 7 * index) for index in range(1000)]
    sampler = PoissonSampler(streams, 20_000, max_batch_size=max_batch_size)
    worst = accounting.epsilon(sampler, 3, 100, 1e-5)
    assert len(used_grid_scales) < 100
    for stream in (0, 1, 500, 999):
        assert accounting.epsilon(sampler, 3, 100, 1e-5, stream=stream) <= worst * (1 + 1e-4)


def test_dominance_must_hold_in_every_run():
    def make_events(*rates):
        return tuple(accountant.SampledGaussianEvent(100, rate, None, 2.0) for rate in rates)

    early, late = make_events(0.2, 0.1), make_events(0.1, 0.3)
    actual = accounting.find_worst_stream([early, late], [5, 5], 1e-5)
    assert actual == accounting.find_worst_stream([late], [5, 5], 1e-5)


def test_epsilon_is_zero_without_steps_and_infinite_without_noise():
    assert accounting.epsilon(PoissonSampler(100, 10), 0, 0, 1e-5) == 0
    assert accounting.epsilon(PoissonSampler(100, 10), 0, 1, 1e-5) == math.inf


@pytest.mark.parametrize(
    ("size", "batch", "sigma", "steps", "lower_bound"),
    [
        (10**9, 10, 1, 10**6, 0),
        (100, 100, 1, 10**8, 5e7),
        (100, 100, 0.05, 10**8, 2e10),
        (100, 1, 1e200, 10, 0),
    ],
)
def test_extreme_settings_take_little_memory(monkeypatch, size, batch, sigma, steps, lower_bound):
    transform = fft.fft

    def bounded_transform(values, points):
        assert points < 2**23
        return transform(values, points)

    monkeypatch.setattr(fft, "fft", bounded_transform)
    actual = accounting.epsilon(PoissonSampler(size, batch), sigma, steps, 1e-5)
    assert actual >= lower_bound if lower_bound else actual < 0.01


def test_only_the_poisson_sampler_itself_is_accounted_for():
    class Sorted(PoissonSampler):
        pass

    with pytest.raises(PrivacyError, match="Sorted"):
        accounting.epsilon(Sorted(100, 10), 1, 1, 1e-5)


@pytest.mark.parametrize(
    ("function", "arguments", "message"),
    [
        (accounting.epsilon, (-1, 1, 1e-5), "noise_multiplier is -1"),
        (accounting.epsilon, (1, -1, 1e-5), "steps is -1"),
        (accounting.epsilon, (1, 10**9, 1e-5), "at most 100,000,000"),
        (accounting.epsilon, (1, 1, 0), "delta is 0"),
        (accounting.noise_multiplier, (math.nan, 1, 1e-5), "epsilon is nan"),
        (accounting.noise_multiplier, (1, 10, 1e-30), "unattainable"),
    ],
)
def test_invalid_arguments_are_rejected(function, arguments, message):
    with pytest.raises(ValueError, match=message):
        function(PoissonSampler(100, 10), *arguments)
