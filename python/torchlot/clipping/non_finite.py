"""Detects non-finite values that may have spread between the rows of a batch.

A model that multiplies other examples' rows by zero is independent for finite values only, because
0 * NaN and 0 * inf are NaN.
"""

import contextlib
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial

import torch
from torch import Tensor

from torchlot._core import _C
from torchlot.clipping.graphs import iterate_upstream_nodes

# Clipping retries an example that overflows float16 down to this loss scale.
_MIN_FLOAT16_LOSS_SCALE = 2**-24
_NON_FINITE_MESSAGE = "The batch may have non-finite values that affect several examples."


@contextlib.contextmanager
def watch_slow_path(losses: Tensor, parameters: Iterable[Tensor]) -> Iterator[Callable[[], None]]:
    """Yields a check for after the backward passes, which raises if a gradient is not finite.

    One non-finite gradient makes the probe fail, and the slow path then rounds every other example
    differently. Only the slow path runs a parameter's hooks, and it retains the graph.
    """
    reached: dict[int, Tensor] = {}

    def record_parameter(parameter: Tensor, _: Tensor) -> None:
        reached[id(parameter)] = parameter

    handles = [each.register_hook(partial(record_parameter, each)) for each in parameters]
    try:
        yield lambda: validate_gradients(losses, list(reached.values()))
    finally:
        for handle in handles:
            handle.remove()


def start_loss_check(losses: Tensor) -> Callable[[], None] | None:
    """Calls `validate_losses`, or on a GPU returns a check for after the backward pass.

    That check may raise spuriously. It synchronizes only with the forward pass, while the backward
    pass is in the queue.
    """
    if not losses.is_cuda:
        validate_losses(losses)
        return None
    host_losses = losses.detach().to("cpu", non_blocking=True)
    copy_event = torch.cuda.current_stream(losses.device).record_event()

    def finish_check() -> None:
        copy_event.synchronize()
        _validate_spread(host_losses, lambda: True)  # the saved tensors have been freed

    return finish_check


def validate_losses(losses: Tensor) -> None:
    """Raises `InseparableError` if a NaN or infinity may have spread in the forward pass."""
    _validate_spread(losses, lambda: _has_saved_nan(losses))


def validate_gradients(losses: Tensor, parameters: list[Tensor]) -> None:
    """Raises `InseparableError` if the summed gradient is not finite. It retains the graph."""
    if not parameters:
        return
    metadata = (each for node in iterate_upstream_nodes(losses) for each in node._input_metadata)
    uses_float16 = any(each.dtype == torch.float16 for each in metadata)
    weights = torch.full_like(losses, _MIN_FLOAT16_LOSS_SCALE if uses_float16 else 1)
    grads = torch.autograd.grad(losses, parameters, weights, retain_graph=True, allow_unused=True)
    if not all(grad is None or grad.to_dense().isfinite().all() for grad in grads):
        raise _C.InseparableError(_NON_FINITE_MESSAGE)


def is_non_finite_error(error: _C.InseparableError) -> bool:
    """Whether the batch's values caused `error`, and not the structure of its graph."""
    return "non-finite" in str(error)


def _validate_spread(losses: Tensor, has_saved_nan: Callable[[], bool]) -> None:
    minimum, maximum = torch.aminmax(losses.detach())
    spread = maximum.item() - minimum.item()
    # A loss that replaces NaN with a constant is equal in every row that the NaN has reached.
    if not math.isfinite(spread) or (spread == 0 and has_saved_nan()):
        raise _C.InseparableError(_NON_FINITE_MESSAGE)


def _has_saved_nan(losses: Tensor) -> bool:
    """Skips tensors with hooks, since unpacking one can recompute a checkpointed region."""
    for node in iterate_upstream_nodes(losses):
        for name in dir(node):
            slots = getattr(node, name) if name.startswith("_raw_saved_") else ()
            for slot in slots if isinstance(slots, tuple) else [slots]:
                tensor = slot.data if slot is not None and slot.unpack_hook is None else None
                if tensor is None or type(tensor) is not Tensor or tensor.is_nested:
                    continue
                if tensor.layout == torch.strided and tensor.isnan().any():
                    return True
    return False
