"""Privacy accounting: epsilon from a noise multiplier, and the reverse."""

from torchlot.accounting.accountant import SampledGaussianEvent
from torchlot.accounting.queries import (
    MAX_STEPS,
    epsilon,
    get_privacy_events,
    noise_multiplier,
    resolve_noise_multiplier,
    resolve_stream_indices,
)
from torchlot.accounting.worst_stream import find_worst_stream

__all__ = [
    "MAX_STEPS",
    "SampledGaussianEvent",
    "epsilon",
    "find_worst_stream",
    "get_privacy_events",
    "noise_multiplier",
    "resolve_noise_multiplier",
    "resolve_stream_indices",
]
