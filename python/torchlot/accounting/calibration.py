"""Searches for the smallest noise multiplier that keeps every stream within a budget."""

import functools
import math
from collections.abc import Callable

from torchlot.accounting.accountant import (
    GRID_SCALES,
    MAX_NOISE_MULTIPLIER,
    MIN_NOISE_MULTIPLIER,
    SampledGaussianEvent,
    build_history,
    compute_epsilon,
    get_step_bound,
)
from torchlot.accounting.worst_stream import MAX_EXACT_STREAM_COUNT, TIE_FACTOR, find_worst_stream

# Epsilon is close to a power of the multiplier, so the search runs on the logarithms of both.
# Its target is _MARGIN below the budget, and it stops within _TOLERANCE of the target.
_MARGIN = 5e-5
_TOLERANCE = 4e-5
_MAX_LOG_MULTIPLIER = math.log(MAX_NOISE_MULTIPLIER)


def calibrate_noise_multiplier(
    events: list[SampledGaussianEvent], budget: float, steps: int, delta: float
) -> float:
    def get_streams(multiplier: float) -> list[tuple[SampledGaussianEvent]]:
        return [(event._replace(noise_multiplier=multiplier),) for event in dict.fromkeys(events)]

    # The highest rate determines epsilon, unless another stream's truncation costs more.
    worst_event, multiplier = max(events, key=lambda event: event.rate), MIN_NOISE_MULTIPLIER
    target = budget
    if len({event for event in events if event.cap is not None}) > MAX_EXACT_STREAM_COUNT:
        # The bound on all streams may be this far above the worst one's epsilon.
        target /= TIE_FACTOR
        _, (worst_event,) = find_worst_stream(get_streams(1), [steps], delta, GRID_SCALES[:1])
    while True:
        multiplier = _find_min_multiplier(multiplier, worst_event, target, steps, delta)
        epsilon, (worst_event,) = find_worst_stream(get_streams(multiplier), [steps], delta)
        if epsilon <= budget:
            return multiplier


def _find_min_multiplier(
    min_multiplier: float, event: SampledGaussianEvent, budget: float, steps: int, delta: float
) -> float:
    """Each grid starts from the previous root, so the finest needs two or three evaluations."""
    feasible_multipliers = []

    def compute_log_excess(grid_scale: int, log_multiplier: float) -> float:
        multiplier = math.exp(log_multiplier)
        history = build_history(
            [get_step_bound(event._replace(noise_multiplier=multiplier))], [steps]
        )
        epsilon = compute_epsilon(history, delta, grid_scale)
        if epsilon <= budget and grid_scale == 1:
            feasible_multipliers.append(multiplier)
        return math.log(min(max(epsilon / budget, 1e-6), 1e6)) + _MARGIN

    lower_bound = math.log(min_multiplier) + _MARGIN
    log_multiplier, slope = max(lower_bound, 0.0), 1.0
    for grid_scale in GRID_SCALES:
        objective = functools.partial(compute_log_excess, grid_scale)
        log_multiplier = _find_root(objective, log_multiplier, slope, lower_bound)
        if grid_scale == GRID_SCALES[0]:
            decrease = objective(log_multiplier) - objective(log_multiplier + 0.01)
            slope = min(max(decrease / 0.01, 1), 20)
    if not feasible_multipliers:
        raise ValueError(
            f"epsilon={budget:.3g} is unattainable at delta={delta} over {steps} steps, even with "
            f"a noise multiplier of {MAX_NOISE_MULTIPLIER:g}: increase epsilon or delta"
        )
    return min(feasible_multipliers)


def _find_root(
    decreasing_function: Callable[[float], float], start: float, slope: float, lower_bound: float
) -> float:
    """An approximate root of `decreasing_function`, or else the nearer end of the range."""
    from scipy.optimize import brentq

    def evaluate(log_multiplier: float) -> float:
        value = decreasing_function(log_multiplier)
        return 0.0 if abs(value) <= _TOLERANCE else value

    current, step_scale = start, 1 / slope
    while value := evaluate(current):
        # Small multipliers are slow to account for, so steps towards them are limited.
        step = min(max(step_scale * value, -0.5), 1)
        candidate = min(max(current + step, lower_bound), _MAX_LOG_MULTIPLIER)
        if candidate == current:
            break
        if value * evaluate(candidate) < 0:
            return float(brentq(evaluate, current, candidate, xtol=_TOLERANCE))
        current, step_scale = candidate, 1.5 * step_scale
    return current
