"""Parallel strategies, which issue every collective of a private step."""

from torchlot.parallel.base import ParallelStrategy, RunContext
from torchlot.parallel.coordinator import ControlFlag, Fingerprint
from torchlot.parallel.factory import UPDATE_MODES, create_strategy
from torchlot.parallel.fingerprints import compute_digest, get_sampler_fingerprint

__all__ = [
    "UPDATE_MODES",
    "ControlFlag",
    "Fingerprint",
    "ParallelStrategy",
    "RunContext",
    "compute_digest",
    "create_strategy",
    "get_sampler_fingerprint",
]
