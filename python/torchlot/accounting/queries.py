"""Epsilon from noise, and noise from epsilon, by `dp-accounting`'s privacy loss distributions.

Every epsilon is an upper bound, for adding or removing one example. Rates come from the sampler.
"""

import reprlib
from collections.abc import Iterable
from typing import Any

from torchlot._core import PrivacyError, validate_delta, validate_integer, validate_positive
from torchlot.accounting.accountant import SampledGaussianEvent
from torchlot.accounting.calibration import calibrate_noise_multiplier
from torchlot.accounting.worst_stream import find_worst_stream
from torchlot.data import PoissonSampler

__all__ = ["epsilon", "noise_multiplier"]

MAX_STEPS = 10**8


def epsilon(
    sampler: PoissonSampler,
    noise_multiplier: float,
    steps: int,
    delta: float,
    *,
    stream: int | str | None = None,
) -> float:
    """Epsilon after `steps` steps for the examples of `stream`, by default the worst stream."""
    events = get_privacy_events(
        sampler, validate_positive("noise_multiplier", noise_multiplier, allow_zero=True)
    )
    steps = validate_integer("steps", steps, 0, MAX_STEPS)
    selected_events = ((events[index],) for index in resolve_stream_indices(sampler, stream))
    return find_worst_stream(selected_events, [steps], validate_delta(delta))[0]


def noise_multiplier(sampler: PoissonSampler, epsilon: float, steps: int, delta: float) -> float:
    """The smallest multiplier, to 1 part in 10,000, that keeps every stream within `epsilon`.

    With more than 16 distinct truncated streams, it is the smallest to 1 part in 1,000.
    """
    budget = validate_positive("epsilon", epsilon)
    steps = validate_integer("steps", steps, 1, MAX_STEPS)
    return calibrate_noise_multiplier(
        get_privacy_events(sampler, 0), budget, steps, validate_delta(delta)
    )


def resolve_noise_multiplier(
    sampler: PoissonSampler, budget: Any, multiplier: Any, steps: int, delta: float
) -> float:
    """Validates `multiplier`, or calibrates one for `budget`. Exactly one must be given."""
    if (budget is None) == (multiplier is None):
        raise ValueError(
            f"epsilon is {budget} and noise_multiplier is {multiplier}: give exactly one"
        )
    if multiplier is None:
        return noise_multiplier(sampler, budget, steps, delta)
    return validate_positive("noise_multiplier", multiplier, allow_zero=True)


def get_privacy_events(
    sampler: PoissonSampler, noise_multiplier: float
) -> list[SampledGaussianEvent]:
    """Returns one step's event for each of the sampler's streams."""
    if type(sampler) is not PoissonSampler:
        raise PrivacyError(
            f"sampler is a {type(sampler).__name__}, whose batches cannot be accounted for: the "
            "guarantee requires secret, independent sampling of each example, which shuffled or "
            "stratified batches lack. Use torchlot.PoissonSampler itself, which takes the "
            "same streams and keeps their proportions on average."
        )
    caps: Iterable[int | None] = sampler.caps or [None] * len(sampler.streams)
    return [
        SampledGaussianEvent(stream.size, rate, cap, noise_multiplier)
        for stream, rate, cap in zip(sampler.streams, sampler.rates, caps, strict=True)
    ]


def resolve_stream_indices(sampler: PoissonSampler, stream: int | str | None) -> list[int]:
    """The index of the stream with this name or index, or all indices for None."""
    names = [each.name for each in sampler.streams]
    indices = [index for index, name in enumerate(names) if stream in (None, index, name)]
    if not indices:
        valid_names = [name for name in names if name]
        raise ValueError(
            f"stream is {stream!r}: omit it for the worst stream, or use an index below "
            f"{len(names)}"
            + (f" or one of the names {reprlib.repr(valid_names)}" if valid_names else "")
        )
    return indices
