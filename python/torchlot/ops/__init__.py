"""Tensor operators, and their support for tracing."""

from torchlot.ops.operators import (
    add_noise_,
    clipped_sum,
    example_norms,
    pad_to_multiple,
    segment_reduce,
)
from torchlot.ops.tracing import add_noise_in_graph, validate_noise_tracing

__all__ = [
    "add_noise_",
    "add_noise_in_graph",
    "clipped_sum",
    "example_norms",
    "pad_to_multiple",
    "segment_reduce",
    "validate_noise_tracing",
]
