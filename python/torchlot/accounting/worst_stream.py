"""Finds the stream with the largest epsilon by branch and bound, without accounting for each."""

import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from torchlot.accounting import accountant
from torchlot.accounting.accountant import (
    GRID_SCALES,
    SampledGaussianEvent,
    StepBound,
    build_history,
    get_step_bound,
)

# Among more than this many distinct streams, near ties are not resolved: the result may exceed
# the worst stream's epsilon by this factor.
MAX_EXACT_STREAM_COUNT = 16
TIE_FACTOR = 1.001
# Roughly how strongly epsilon depends on the logarithm of each field of a `StepBound`. These
# weights affect only the speed of the search.
_SPLIT_WEIGHTS = StepBound(rate=20, noise_multiplier=0, truncation=0.3, truncated_rate=3)

# One stream's bound in each run.
_Stream = tuple[StepBound, ...]


class _Group(NamedTuple):
    streams: list[_Stream]
    envelope: _Stream  # dominates all of `streams`


def find_worst_stream(
    streams: Iterable[tuple[SampledGaussianEvent, ...]],
    steps: Sequence[int],
    delta: float,
    grid_scales: Sequence[int] = GRID_SCALES,
) -> tuple[float, tuple[SampledGaussianEvent, ...]]:
    """Returns an epsilon that holds for all `streams`, and the stream that attains it.

    Each stream has one event per run, and `steps` has each run's number of steps.
    """
    events = {tuple(map(get_step_bound, stream)): stream for stream in dict.fromkeys(streams)}

    @functools.cache
    def compute_bound(stream: _Stream, grid_scale: int) -> float:
        return accountant.compute_epsilon(build_history(stream, steps), delta, grid_scale)

    def split_worse_first(group: _Group) -> list[_Group]:
        return sorted(_split_group(group), key=lambda half: -compute_bound(half.envelope, coarsest))

    coarsest, finest = grid_scales[0], grid_scales[-1]
    tie_factor = TIE_FACTOR if len(events) > MAX_EXACT_STREAM_COUNT else 1
    root = group = _create_group(list(events))
    while group.envelope not in events:
        group = split_worse_first(group)[0]
    worst = group.envelope
    epsilon = compute_bound(worst, finest)
    stack = [root]
    while stack:
        group = stack.pop()
        if (envelope := group.envelope) == worst:
            continue
        # A finer grid can exclude a group only if the group is no worse on the coarsest grid.
        if envelope in events or (
            compute_bound(envelope, coarsest) <= compute_bound(worst, coarsest) * tie_factor
        ):
            limit = compute_bound(worst, finest) * tie_factor
            for grid_scale in grid_scales:
                if (bound := compute_bound(envelope, grid_scale)) <= limit:
                    break
            if bound <= limit or envelope in events:
                worst = worst if bound <= limit else envelope
                epsilon = max(epsilon, bound)
                continue
        stack += reversed(split_worse_first(group))
    return epsilon, events[worst]


def _create_group(streams: list[_Stream]) -> _Group:
    return _Group(streams, _compute_envelope(streams))


def _compute_envelope(group: list[_Stream]) -> _Stream:
    """Returns a bound for each run that dominates those of all the streams in `group`."""
    if len(group) == 1:
        return group[0]
    envelope = []
    for run in zip(*group, strict=True):
        rates, multipliers, truncations, truncated_rates = zip(*run, strict=True)
        truncation = max(truncations)
        # A higher truncation probability is pessimistic only if a truncated step dominates an
        # untruncated one, which holds if its rate is at least as high.
        truncated_rate = max(*truncated_rates, *rates) if truncation else 0.0
        envelope.append(StepBound(max(rates), min(multipliers), truncation, truncated_rate))
    return tuple(envelope)


def _split_group(group: _Group) -> list[_Group]:
    """Splits at the median of the field with the largest weighted range."""
    streams = group.streams
    fields = (np.log(np.array(streams) + 1e-20) * _SPLIT_WEIGHTS).reshape(len(streams), -1)
    order = fields[:, np.ptp(fields, axis=0).argmax()].argsort(kind="stable")
    return [_create_group([streams[index] for index in half]) for half in np.array_split(order, 2)]
