"""Runs the user's optimizer on this rank's blocks, so that it holds only their state."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, optim
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks

from torchlot._core import WeightUpdater, set_gradients
from torchlot.parallel.buckets import BucketLayout, gather_buckets
from torchlot.parallel.communicator import Communicator

# These update each element from that element's history only. A subclass might not.
ELEMENTWISE_OPTIMIZERS = (
    optim.SGD,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Adadelta,
    optim.Adagrad,
    optim.ASGD,
    optim.Rprop,
)
# Their other state tensors have one value per element.
_SCALAR_STATE_KEYS = ("step", "mu_product", "eta", "mu")


def supports_sharding(optimizer: optim.Optimizer) -> bool:
    return (
        type(optimizer) in ELEMENTWISE_OPTIMIZERS
        and not _runs_user_code(optimizer)
        and not _has_overlap([p for group in optimizer.param_groups for p in group["params"]])
    )


def _runs_user_code(optimizer: optim.Optimizer) -> bool:
    """A hook, or a wrapper around `step`, expects complete parameters and gradients."""
    step: Any = optimizer.step
    while step is not None:
        # Schedulers and torch.compile wrap it too. `functools.wraps` copies `__module__`.
        if not getattr(step, "__globals__", {}).get("__name__", "").startswith("torch."):
            return True
        step = getattr(step, "__wrapped__", None)
    return bool(
        optimizer._optimizer_step_pre_hooks
        or optimizer._optimizer_step_post_hooks
        or _global_optimizer_pre_hooks
        or _global_optimizer_post_hooks
    )


def _has_overlap(parameters: list[Tensor]) -> bool:
    """Memory that two parameters share gets both updates, and sharding would keep only the last."""
    ranges = sorted(_get_address_range(p) for p in parameters if p.requires_grad and p.numel())
    return any(start < end for (_, end), (start, _) in itertools.pairwise(ranges))


def _get_address_range(tensor: Tensor) -> tuple[int, int]:
    dimensions = zip(tensor.shape, tensor.stride(), strict=True)
    last_offset = sum((size - 1) * stride for size, stride in dimensions)
    return tensor.data_ptr(), tensor.data_ptr() + (last_offset + 1) * tensor.itemsize


class OptimizerShard:
    def __init__(
        self, optimizer: optim.Optimizer, parameters: Sequence[Tensor], layout: BucketLayout
    ) -> None:
        self.optimizer = optimizer
        self._parameters = parameters
        self._layout = layout

    def compute_updated_weights(self, updater: WeightUpdater, gradients: Tensor) -> Tensor:
        """Maps the local shard of the gradients to the local shard of the next weights.

        The model is not modified, so it stays consistent if another rank's shard never arrives.
        """
        self._shard_state()
        weights = self._layout.select_local_shard(self._parameters)
        views = self._layout.split_local_shard(weights)
        originals = [parameter.data for parameter in self._parameters]
        try:
            for parameter, view in zip(self._parameters, views, strict=True):
                parameter.data = view.to(parameter.dtype)
            set_gradients(self._parameters, self._layout.split_local_shard(gradients))
            updater.step_optimizer(self._parameters)
            for parameter, view in zip(self._parameters, views, strict=True):
                if parameter.dtype != view.dtype:
                    view.copy_(parameter.data)
        finally:
            for parameter, original in zip(self._parameters, originals, strict=True):
                parameter.grad, parameter.data = None, original
        return weights

    def gather_state(self, communicator: Communicator) -> dict[Tensor, dict[str, Any]]:
        """Returns `optimizer.state` as a single process would have it. Every rank must call it."""
        self._shard_state()
        full_state = {parameter: dict(state) for parameter, state in self.optimizer.state.items()}
        states = [_select_elementwise(full_state.get(p, {})) for p in self._parameters]
        for key in sorted({key for state in states for key in state}):
            shard = self._layout.allocate_local_shard().zero_()
            for view, state in zip(self._layout.split_local_shard(shard), states, strict=True):
                if key in state:
                    view.copy_(state[key])
            gathered = gather_buckets(communicator, self._layout, shard)
            for parameter, state, values in zip(self._parameters, states, gathered, strict=True):
                if key in state:
                    full_state[parameter][key] = torch.empty_like(parameter).copy_(values)
        return full_state

    def _shard_state(self) -> None:
        """State is unsharded after a load, and if the optimizer's constructor initializes it."""
        for index, parameter in enumerate(self._parameters):
            # A vector that this rank owns entirely is sliced again at each call, with no effect.
            state = self.optimizer.state.get(parameter, {})
            for key, values in _select_elementwise(state).items():
                if values.shape == parameter.shape:
                    state[key] = torch.cat(self._layout.get_local_slices(index, values))


def _select_elementwise(state: dict[str, Any]) -> dict[str, Tensor]:
    return {k: v for k, v in state.items() if isinstance(v, Tensor) and k not in _SCALAR_STATE_KEYS}
