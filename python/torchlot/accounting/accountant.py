"""Computes epsilon with `dp-accounting`, on adaptive grids and allowing for rounding error."""

import functools
import math
from collections import Counter
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

# Below this multiplier the accountant's exponentials overflow, so epsilon is reported as infinite.
MIN_NOISE_MULTIPLIER = 0.05
MAX_NOISE_MULTIPLIER = 1e6
# Rounding error dominates on a finer grid, and a coarser one overflows.
_MIN_GRID_INTERVAL = 1e-6
_MAX_GRID_INTERVAL = 100
# The ratio of two subnormal tail probabilities can be 0, which `dp-accounting` rejects.
_MIN_TRUNCATED_RATE = 1e-12
# `dp-accounting` does not resolve a step's tail beyond this mass.
_MIN_TAIL_MASS = math.exp(-50)
# Multiples of the default grid interval. Each gives an upper bound, and a coarser grid is faster.
GRID_SCALES = (16, 4, 1)
# Composition raises a Fourier transform to the power of the step count, which multiplies its
# rounding error. This is the allowance in delta for each step: five times the largest error seen.
_DELTA_ERROR_PER_STEP = 2**-48


class SampledGaussianEvent(NamedTuple):
    """The accounting parameters of one private step, for the examples of one stream."""

    size: int
    rate: float
    cap: int | None
    noise_multiplier: float

    def normalize_event(self) -> "SampledGaussianEvent":
        """The canonical form. Without a cap, `size` does not affect epsilon."""
        return self._replace(size=0) if self.cap is None else self


class StepBound(NamedTuple):
    """A step whose privacy loss dominates that of one or more events.

    With probability `truncation` the batch is truncated, and the example then replaces another
    with probability `truncated_rate`. Both are 0 without a cap.
    """

    rate: float
    noise_multiplier: float
    truncation: float
    truncated_rate: float


# One stream's number of steps with each bound.
History = frozenset[tuple[StepBound, int]]


def get_step_bound(event: SampledGaussianEvent) -> StepBound:
    size, rate, cap, noise_multiplier = event
    truncation = (0.0, 0.0) if cap is None else _compute_truncation(size, rate, cap)
    return StepBound(rate, noise_multiplier, *truncation)


def build_history(bounds: Iterable[StepBound], steps: Iterable[int]) -> History:
    counts: Counter[StepBound] = Counter()
    for bound, count in zip(bounds, steps, strict=True):
        if count and bound.rate:
            counts[bound] += count
    return frozenset(counts.items())


@functools.lru_cache(maxsize=256)
def compute_epsilon(history: History, delta: float, grid_scale: int) -> float:
    if not history:
        return 0.0
    if any(bound.noise_multiplier < MIN_NOISE_MULTIPLIER for bound, _ in history):
        return math.inf
    interval = grid_scale * _select_grid_interval(history)
    if interval > _MAX_GRID_INTERVAL:
        return math.inf
    runs = [(_build_step_distribution(bound, interval), steps) for bound, steps in history]
    delta_error = _DELTA_ERROR_PER_STEP * sum(steps + 1 for _, steps in runs)
    epsilon = math.inf
    if delta_error < delta:
        distributions = (step.self_compose(steps) for step, steps in runs)
        composition = functools.reduce(lambda first, second: first.compose(second), distributions)
        epsilon = float(composition.get_epsilon_for_delta(delta - delta_error))
    if delta_error > delta / 2:
        moment_bounds = (
            _compute_moment_bound([(getattr(step, name), steps) for step, steps in runs], delta)
            for name in ("_pmf_remove", "_pmf_add")
        )
        epsilon = min(epsilon, max(moment_bounds))
    return epsilon


def _compute_moment_bound(runs: list[tuple[Any, int]], delta: float) -> float:
    """The Renyi bound on epsilon for (dense privacy loss mass function, step count) pairs.

    It is looser than composition, but its sums have no cancellation, so it holds at any `delta`.
    """
    from scipy.optimize import minimize_scalar
    from scipy.special import logsumexp

    terms = []
    for pmf, steps in runs:
        fields = vars(pmf)
        delta -= steps * max(fields["_infinity_mass"], _MIN_TAIL_MASS)
        (indices,) = np.nonzero(fields["_probs"] > 0)
        losses = (fields["_lower_loss"] + indices) * fields["_discretization"]
        terms.append((np.log(fields["_probs"][indices]), losses, steps))
    if delta <= 0:
        return math.inf

    def compute_bound(log_order: float) -> float:
        order = math.exp(log_order)
        log_moment = sum(
            steps * logsumexp(log_masses + order * losses) for log_masses, losses, steps in terms
        )
        log_ratio = log_moment - math.log(delta) - math.log1p(order)
        return float(log_ratio / order - math.log1p(1 / order))

    return max(float(minimize_scalar(compute_bound, bounds=(-20, 20)).fun), 0.0)


@functools.lru_cache(maxsize=2**16)
def _compute_truncation(size: int, rate: float, cap: int) -> tuple[float, float]:
    """Returns `truncation` and `truncated_rate`, as in `dp-accounting`'s truncated Gaussian.

    They are for a dataset of `size + 1` examples, since `size` may be the smaller neighbour.
    """
    from scipy.stats import binom

    truncation = float(binom.sf(cap - 1, size, rate))
    if truncation == 0:
        return 0.0, 0.0
    return truncation, float(binom.sf(cap, size + 1, rate) / truncation * cap / (size + 1))


def _select_grid_interval(history: History) -> float:
    """The interval to which privacy losses are rounded up. Any interval gives a valid bound.

    A fixed interval is loose at small rates or takes minutes at small multipliers, so it scales
    with the standard deviation of one step's loss, up to a limit on the number of grid points.
    """
    stddevs, ranges, variance = [], [], 0.0
    for (rate, sigma, truncation, _), steps in history:
        # A truncated step has twice the sensitivity.
        shift = (2 if truncation else 1) / min(sigma, MAX_NOISE_MULTIPLIER)
        max_loss = shift * (10 + shift / 2)
        ranges.append(2 * (max_loss if max_loss > 100 else math.log1p(rate * math.expm1(max_loss))))
        stddevs.append(min(rate * math.sqrt(math.expm1(sigma**-2)), math.sqrt(rate) * max_loss))
        variance += steps * stddevs[-1] ** 2
    max_range = max(*ranges, _MIN_GRID_INTERVAL)
    accurate_interval = min(min(stddevs) / 20, max_range / 10_000)
    composed_range = 20 * math.sqrt(variance) + variance / max_range
    return max(accurate_interval, max_range / 400_000, composed_range / 500_000, _MIN_GRID_INTERVAL)


@functools.lru_cache(maxsize=16)
def _build_step_distribution(bound: StepBound, interval: float) -> Any:
    # Imported lazily, since it takes about as long to import as torch.
    from dp_accounting import NeighboringRelation
    from dp_accounting.pld import pld_pmf
    from dp_accounting.pld import privacy_loss_distribution as pld

    sigma = min(bound.noise_multiplier, MAX_NOISE_MULTIPLIER)
    step = pld.from_gaussian_mechanism(
        sigma, sampling_prob=bound.rate, value_discretization_interval=interval
    )
    if bound.truncation:
        truncated_step = pld.from_gaussian_mechanism(
            sigma / 2,
            sampling_prob=min(max(bound.truncated_rate, _MIN_TRUNCATED_RATE), 1),
            value_discretization_interval=interval,
            neighboring_relation=NeighboringRelation.REPLACE_ONE,
        )
        step = truncated_step.compute_mixture(step, bound.truncation)
    # A short distribution is kept sparse, and takes minutes to compose with itself a million times.
    # Composing it with a dense distribution of zero loss makes it dense.
    identity_pmf = pld_pmf.DensePLDPmf(interval, 0, np.ones(1), 0, True)
    return step.compose(pld.PrivacyLossDistribution(identity_pmf), tail_mass_truncation=0)
