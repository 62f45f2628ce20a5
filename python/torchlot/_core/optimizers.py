"""Applies private gradients with the user's optimizer and scheduler."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from torchlot._core.native import PrivacyError


@dataclass
class WeightUpdater:
    """A trainer's optimizer and scheduler. Each may be a list, and be replaced between steps."""

    optimizer: Optimizer | Sequence[Optimizer]
    scheduler: Any

    @property
    def optimizers(self) -> Sequence[Optimizer]:
        return wrap_in_list(self.optimizer)

    @property
    def schedulers(self) -> Sequence[Any]:
        return wrap_in_list(self.scheduler)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self.optimizers for group in optimizer.param_groups]

    def validate_arguments(self) -> None:
        owned_ids: set[int] = set()
        for index, optimizer in enumerate(self.optimizers or [self.optimizer]):
            parameter_ids = set(map(id, _list_parameters(_validate_optimizer(optimizer))))
            if parameter_ids & owned_ids:
                raise ValueError(
                    f"optimizer[{index}] shares a parameter with an earlier optimizer, so it would "
                    "be updated twice: give each parameter to one optimizer"
                )
            owned_ids |= parameter_ids
        for scheduler in self.schedulers:
            if not hasattr(scheduler, "step"):
                raise ValueError(
                    f"scheduler is {scheduler!r}: use one from torch.optim.lr_scheduler"
                )
            if isinstance(scheduler, torch.optim.lr_scheduler.ReduceLROnPlateau):
                raise ValueError(
                    "scheduler is ReduceLROnPlateau, which needs a metric: omit it here, and step "
                    "it in fit()'s callback with a metric of public data"
                )
            if hasattr(scheduler, "optimizer") and scheduler.optimizer not in self.optimizers:
                raise ValueError("scheduler belongs to another optimizer: create it from this one")

    def get_parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def get_optimizer_state(self) -> Any:
        """A list of optimizers gives a list of states."""
        return get_state_dicts(self.optimizer)

    def step_optimizer(self, trained_parameters: Iterable[Tensor]) -> None:
        """Applies the `.grad` of `trained_parameters`, and of no other parameter."""
        trained_ids = set(map(id, trained_parameters))
        for optimizer in self.optimizers:
            needs_sparse = isinstance(optimizer, torch.optim.SparseAdam)
            for parameter in _list_parameters(optimizer):
                if id(parameter) not in trained_ids:
                    parameter.grad = None  # a stale gradient is not private
                elif needs_sparse and parameter.grad is not None:
                    parameter.grad = parameter.grad.to_sparse(1)
            state_count = len(optimizer.state)
            try:
                optimizer.step()
            except BaseException:
                # Partly initialized state, as after running out of memory, would fail every step.
                for parameter in list(optimizer.state)[state_count:]:
                    del optimizer.state[parameter]
                raise

    def finish_update(self) -> None:
        torch.clear_autocast_cache()  # it holds casts of the previous weights
        for scheduler in self.schedulers:
            scheduler.step()


def wrap_in_list(value: Any) -> Sequence[Any]:
    """Takes None, one item, or a list or tuple of items."""
    if isinstance(value, list | tuple):
        return value
    return [] if value is None else [value]


def get_state_dicts(value: Any) -> Any:
    """Replaces each item of `wrap_in_list(value)` with its `state_dict()`, keeping the nesting."""
    if isinstance(value, list | tuple):
        return [item.state_dict() for item in value]
    return None if value is None else value.state_dict()


def _list_parameters(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def _validate_optimizer(optimizer: Any) -> Any:
    if not hasattr(optimizer, "param_groups"):
        raise ValueError(
            f"optimizer is {optimizer!r}: use one such as torch.optim.SGD(model.parameters()), or "
            "a list of them"
        )
    if isinstance(optimizer, torch.optim.LBFGS):
        raise PrivacyError(
            "optimizer is LBFGS, which reads the loss and requests several gradients per step. "
            "The loss is not private: use a first-order optimizer, such as SGD or Adam."
        )
    return optimizer
