"""Decides from tensor shapes whether a model could carry a NaN from one example to another.

Injecting a NaN would be more direct, but can trigger a device-side assertion in a valid model, and
does not cover values that become non-finite inside it.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from torchlot.data import DataLoader, clone_record, fetch_records

# These can read any row of their first argument, and have no argument that names the dimension.
_LOOKUP_OPERATORS = {
    *("index", "_unsafe_index", "take", "embedding", "roll"),
    *("_embedding_bag", "_embedding_bag_forward_only"),
}
# These name a dimension, but do not combine or shift the elements along it.
_LAYOUT_OPERATORS = {"transpose", "permute", "unsqueeze", "squeeze"}


class _Call(NamedTuple):
    name: str
    dims: list[int]
    inputs: list[Tensor]  # on the meta device
    outputs: list[Tensor]


def may_couple_rows(
    loader: DataLoader,
    compute_losses: Callable[[Any, int], Tensor],
    fork_rng: Callable[[], AbstractContextManager[None]],
) -> bool:
    """Compares the operator calls of a batch of two records with those of the batch repeated.

    It is true if an operator acts along a dimension that grows with the batch, if a tensor grows
    faster than the batch, as a one-hot matrix does, or if the calls differ, as in a loop over rows.
    """
    with fork_rng():
        records = fetch_records(loader.dataset, [0, len(loader.dataset) - 1])
    traces = []
    for rows in (records, records * 2):
        clones = [*map(clone_record, rows)]
        with fork_rng(), _CallRecorder() as recorder:
            compute_losses(loader.collate_fn(clones), len(rows))
        torch.clear_autocast_cache()  # a cached cast would be missing from the next trace
        traces.append(recorder.calls)
    return len(traces[0]) != len(traces[1]) or any(map(_couples_rows, *traces))


def _couples_rows(small: _Call, large: _Call) -> bool:
    if small.name != large.name:
        return True
    pairs = [*zip(small.inputs, large.inputs, strict=False)]
    output_pairs = [*zip(small.outputs, large.outputs, strict=False)]
    if any(b.numel() > 2 * a.numel() for a, b in pairs + output_pairs):
        return True
    if not any(_get_growing_dims(*pair) for pair in pairs):
        return False
    if not any(_get_growing_dims(*pair) for pair in output_pairs):
        return any(output.is_floating_point() for output in large.outputs)  # a reduction
    if not (growing_dims := _get_growing_dims(*pairs[0])) or small.name in _LAYOUT_OPERATORS:
        return False
    if small.name == "convolution":
        return growing_dims != {0}
    if small.name == "slice" and large.inputs[0].shape == large.outputs[0].shape:
        return False
    rank = large.inputs[0].dim()
    return small.name in _LOOKUP_OPERATORS or any(dim % rank in growing_dims for dim in large.dims)


def _get_growing_dims(small: Tensor, large: Tensor) -> set[int]:
    """It is empty for integer tensors, which cannot hold a NaN."""
    sizes = zip(small.shape, large.shape, strict=False) if large.is_floating_point() else ()
    return {dim for dim, (a, b) in enumerate(sizes) if a != b}


class _CallRecorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.calls: list[_Call] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        parameters = func._schema.arguments
        values = {each.name: each.default_value for each in parameters}
        values |= dict(zip(values, args, strict=False)) | (kwargs or {})
        dims = tree_leaves([values.get("dim"), values.get("dims")])
        # Concatenating along the batch, as collation does, moves whole records.
        if (name := func.overloadpacket.__name__) not in ("stack", "cat"):
            integer_dims = [dim for dim in dims if isinstance(dim, int)]
            shapes = _copy_shapes(list(values.values())), _copy_shapes(result)
            self.calls.append(_Call(name, integer_dims, *shapes))
        return result


def _copy_shapes(values: Any) -> list[Tensor]:
    return [
        torch.empty(
            [leaf.numel()] if leaf.is_nested else leaf.shape, dtype=leaf.dtype, device="meta"
        )
        for leaf in tree_leaves(values)
        if isinstance(leaf, Tensor)
    ]
