"""Locates the cross-example dependence that the independence test has detected."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as hooks
from torch.utils._pytree import tree_leaves

# Maps a location and its call index to the tensors there, in execution order.
Trace = dict[tuple[str, int], list[Tensor]]


def locate_dependence(
    modules: Mapping[str, nn.Module],
    compute_losses: Callable[[list[Any]], object],
    records: list[Any],
    tolerance: float,
) -> str:
    """Describes the first module boundary where the values of `records[0]` depend on its batch.

    The two traced batches differ in size, which identifies the batch dimension of each tensor.
    """
    traces = []
    for batch in (records, records[:1] * 2):
        with _trace_modules(modules) as trace:
            compute_losses(batch)
        traces.append(trace)
    for key, tensors in traces[0].items():
        for pair in zip(tensors, traces[1].get(key, []), strict=False):
            if _is_first_row_different(*pair, len(records), tolerance):
                return f"The dependence first appears {key[0]}."
    return "No module output is affected, so check the code after the last module, and padding."


@contextlib.contextmanager
def _trace_modules(modules: Mapping[str, nn.Module]) -> Iterator[Trace]:
    labels = {
        id(module): f"{type(module).__name__} '{name}'" if name else "the model"
        for name, module in modules.items()
    }
    trace: Trace = {}

    def record_values(template: str, module: nn.Module, values: Any) -> None:
        if id(module) in labels:
            location = template.format(labels[id(module)])
            call_index = sum(previous == location for previous, _ in trace)
            trace[location, call_index] = [
                leaf.detach().clone() for leaf in tree_leaves(values) if isinstance(leaf, Tensor)
            ]

    with (
        hooks.register_module_forward_pre_hook(
            lambda module, inputs: record_values("in the code before {} is called", module, inputs)
        ),
        hooks.register_module_forward_hook(
            lambda module, _, output: record_values("in the output of {}", module, output)
        ),
    ):
        yield trace


def _is_first_row_different(full: Tensor, pair: Tensor, row_count: int, tolerance: float) -> bool:
    """`full` is from the batch of `row_count` records, and `pair` from the batch of two."""
    sizes = zip(full.shape, pair.shape, strict=False)
    unequal_dims = [dim for dim, (first, second) in enumerate(sizes) if first != second]
    if full.dim() != pair.dim() or len(unequal_dims) != 1:
        return False
    (dim,) = unequal_dims
    if (full.size(dim), pair.size(dim)) != (row_count, 2):
        return False
    first, second = (tensor.select(dim, 0).double().nan_to_num(0, 0, 0) for tensor in (full, pair))
    return bool(torch.dist(first, second) > tolerance * torch.linalg.vector_norm(second))
