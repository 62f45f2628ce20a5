"""Sums of clipped per-example gradients."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointError

from torchlot._core import _C, PrivacyError
from torchlot.clipping.non_finite import (
    is_non_finite_error,
    start_loss_check,
    validate_losses,
    watch_slow_path,
)
from torchlot.clipping.saved_tensors import SavedTensorGuard

# Receives a parameter's index and its final clipped sum.
GradientCallback = Callable[[int, Tensor], None]


def clipped_grad(
    losses: Tensor,
    params: Tensor | Iterable[Tensor | tuple[str, Tensor]],
    max_norm: float,
    mask: Tensor | None = None,
    *,
    retain_graph: bool = False,
) -> list[Tensor]:
    """Sums per-example gradients, each clipped to a joint norm of `max_norm` over `params`.

    `losses` has shape `[B]`. An example contributes exactly zero if its `mask` entry is false or
    its gradient is not finite. The sums are float32 or wider, and zero for an unused or frozen
    parameter. Pass `model.named_parameters()` to get parameter names in error messages.

    Adding or removing an example changes the result by at most `max_norm`, provided that each loss
    depends only on its own example. Cross-example dependence raises `PrivacyError` if it is visible
    in the autograd graph. Otherwise it is not detected here: `PrivacyEngine` tests for it.

    `PrivacyError` is also raised if the graph cannot separate the examples of this batch, as with a
    NaN on the slow path. Its message then says to pass one example at a time.
    """
    entries = [params] if isinstance(params, Tensor) else params
    total = ClippedSum(
        (("", entry) if isinstance(entry, Tensor) else entry for entry in entries), max_norm
    )
    total.add(losses, mask, retain_graph=retain_graph)
    return total.take()


class ClippedSum:
    """Accumulates the result of `clipped_grad` over any number of batches."""

    def __init__(self, named_parameters: Iterable[tuple[str, Tensor]], max_norm: float) -> None:
        names: list[str] = []
        parameters: list[Tensor] = []
        for name, parameter in named_parameters:
            # C++ cannot distinguish an active Python hook from a removed one.
            if parameter._backward_hooks:
                raise PrivacyError(
                    f"Cannot clip parameter {name or len(parameters)!r}: it has a hook from "
                    "register_hook(), which clipping would bypass. Remove the hook. To mask or "
                    "modify the private gradient, use optimizer.register_step_pre_hook()."
                )
            names.append(name)
            parameters.append(parameter)
        self._sum = _C.ClippedGradSum(parameters, max_norm, names)
        self.take, self.is_reached = self._sum.take, self._sum.is_reached
        self.has_batch_methods = False  # whether the last `add_with_retry` clipped a whole batch
        self._device = parameters[0].device
        self._parameters = parameters

    @property
    def methods(self) -> list[str]:
        """For each parameter, a description of how the last batch was clipped."""
        return self._sum.methods

    def add(
        self,
        losses: Tensor,
        mask: Tensor | None = None,
        *,
        retain_graph: bool = False,
        on_gradient: GradientCallback | None = None,
        after_backward: Callable[[], None] | None = None,
    ) -> int:
        """Adds one batch, and returns the signature of its autograd graph.

        `on_gradient` marks the last batch and replaces `take`: it receives each sum once, in
        parameter order. `after_backward` is called after the model's code has run, and before the
        sums are computed.
        """
        guard = SavedTensorGuard(detects_writes=isinstance(losses, Tensor) and losses.numel() > 1)

        def finish_backward() -> None:
            guard.validate_no_writes()
            if after_backward is not None:
                after_backward()

        try:
            return self._sum.add(
                losses, mask, retain_graph, on_gradient, finish_backward, guard.protect_node
            )
        except RuntimeError as error:
            if len(losses) == 1 or not is_recomputation_error(error):
                raise
            raise _C.InseparableError(
                "Selective activation checkpointing can recompute a region only once, but clipping "
                "this model needs several backward passes. Call checkpoint() without context_fn, "
                "or pass one example at a time, as DPTrainer does."
            ) from error
        finally:
            guard.restore_nodes()

    def add_if_finite(self, losses: Tensor, mask: Tensor | None = None) -> int:
        """Like `add`, but raises `InseparableError` if a non-finite row may affect the others."""
        validate_losses(losses)
        return self._add_checked(losses, mask, checks_losses=False, watched=self._parameters)

    def add_with_retry(
        self,
        losses: Tensor,
        mask: Tensor,
        example_losses: Iterable[Tensor],
        *,
        on_gradient: GradientCallback | None = None,
        after_backward: Callable[[], None] | None = None,
        checks_losses: bool = False,
        watched: Sequence[Tensor] = (),
        isolate_records: Callable[[], dict[int, Tensor]] | None = None,
    ) -> dict[int, Tensor]:
        """Calls `add`, and retries one example at a time if the graph cannot separate the batch.

        `example_losses` is consumed only by the retry. It must recompute the loss of each unmasked
        example in a batch of one. Losses that do not require a gradient add zero. Returns the
        losses of each distinct graph, by its signature.

        If non-finite values are the cause, `isolate_records` replaces the retry: it adds the batch
        and returns its graphs. So is any non-finite loss with `checks_losses`, and any non-finite
        gradient of a `watched` parameter on the slow path.
        """
        self.has_batch_methods = False
        graphs = {0: losses}
        if losses.requires_grad:
            try:
                signature = self._add_checked(
                    losses, mask, checks_losses, watched, on_gradient, after_backward
                )
                self.has_batch_methods = True
                return {signature: losses}
            except _C.InseparableError as error:
                isolate_records = isolate_records if is_non_finite_error(error) else None
            del losses, graphs  # frees the activations before the batch runs again
            if isolate_records:
                graphs = isolate_records()
            else:
                graphs = {self.add(loss): loss for loss in example_losses if loss.requires_grad}
        if after_backward is not None:
            after_backward()
        self.add(torch.empty(0, device=self._device), on_gradient=on_gradient)
        return graphs

    def _add_checked(
        self,
        losses: Tensor,
        mask: Tensor | None,
        checks_losses: bool,
        watched: Sequence[Tensor],
        on_gradient: GradientCallback | None = None,
        after_backward: Callable[[], None] | None = None,
    ) -> int:
        finish_loss_check = start_loss_check(losses) if checks_losses else None
        with watch_slow_path(losses, watched if len(losses) > 1 else ()) as check_gradients:

            def finish_backward() -> None:
                for hook in filter(None, (finish_loss_check, check_gradients, after_backward)):
                    hook()

            return self.add(losses, mask, on_gradient=on_gradient, after_backward=finish_backward)


def is_recomputation_error(error: RuntimeError) -> bool:
    """Whether `error` comes from recomputing a selectively checkpointed region twice.

    The graph does not mark such regions. torch raises a plain `RuntimeError`, or in version 2.11
    returns the wrong tensors and then raises `CheckpointError`.
    """
    return isinstance(error, CheckpointError) or (
        "under selective activation checkpoint" in str(error)
    )
