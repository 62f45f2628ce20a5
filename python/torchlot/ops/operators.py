"""The operators. Each is also `torch.ops.torchlot.NAME`.

The overhead of `torch.ops` exceeds the run time of a small call, so each first tries a direct
binding in `_C`, which returns None unless its arguments have exact types. TorchScript and Dynamo
cannot trace a direct binding.
"""
# mypy: no-warn-return-any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.jit import is_scripting  # type: ignore[attr-defined]

from torchlot._core import _C
from torchlot.ops.tracing import validate_noise_tracing


def segment_reduce(
    data: Tensor,
    offsets: Tensor,
    reduce: str = "sum",
    *,
    empty: float | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Reduces rows `offsets[i]:offsets[i + 1]` of `data`, for each `i`.

    `reduce` is sum, mean, prod, min, max, norm, logsumexp, argmin or argmax. `empty` replaces the
    result for a segment with no rows. Result types, NaN and tied gradients follow torch's own
    reductions, and the result is bitwise deterministic.
    """
    if not is_dynamo_compiling():
        result = _C.segment_reduce(data, offsets, reduce, empty, dtype)
        if result is not None:
            return result
    return _scriptable_segment_reduce(data, offsets, reduce, empty, dtype)


def _scriptable_segment_reduce(
    data: Tensor,
    offsets: Tensor,
    reduce: str = "sum",
    empty: int | float | None = None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    return torch.ops.torchlot.segment_reduce(data, offsets, reduce, empty=empty, dtype=dtype)


# TorchScript has no keyword-only defaults, and would reject an integer for `float`.
vars(segment_reduce)["__prepare_scriptable__"] = lambda: _scriptable_segment_reduce


def example_norms(grads: list[Tensor], mask: Tensor | None = None) -> Tensor:
    """Each example's norm over all of `grads`, which are each `[B, ...]`. A masked row's is 0."""
    if not is_scripting() and not is_dynamo_compiling():
        norms = _C.example_norms(grads, mask)
        if norms is not None:
            return norms
    return torch.ops.torchlot.example_norms(grads, mask)


def clipped_sum(grads: list[Tensor], max_norm: float, mask: Tensor | None = None) -> list[Tensor]:
    """The sum of per-example `grads`, each clipped to `max_norm` over all the tensors together.

    A row that is masked out, or holds a NaN or an infinity, adds exactly zero.
    """
    if not is_scripting() and not is_dynamo_compiling():
        sums = _C.clipped_sum(grads, max_norm, mask)
        if sums is not None:
            return sums
    return torch.ops.torchlot.clipped_sum(grads, max_norm, mask)


def pad_to_multiple(indices: Tensor, multiple: int = 32) -> tuple[Tensor, Tensor]:
    """`indices` padded with copies of the first, and a mask that is false for the padding.

    Empty `indices` are padded to `multiple` zeros.
    """
    if not is_scripting() and not is_dynamo_compiling():
        padded_and_mask = _C.pad_to_multiple(indices, multiple)
        if padded_and_mask is not None:
            return padded_and_mask
    padded, mask = torch.ops.torchlot.pad_to_multiple(indices, multiple)
    return padded, mask


def add_noise_(tensor: Tensor, std: float, scale: float = 1.0) -> None:
    """Sets each element x to `(x + std * z) * scale`, as an unseeded `GaussianNoise` does."""
    if not is_scripting() and not is_dynamo_compiling():
        validate_noise_tracing([tensor])
        if _C.add_noise_(tensor, std, scale):
            return
    torch.ops.torchlot.add_noise_(tensor, std, scale)
