"""The entries that a trainer's checkpoint adds to the engine's state."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from torchlot._core import WeightUpdater, get_state_dicts, validate_state_format, wrap_in_list
from torchlot.training.module_state import load_module_state

CHECKPOINT_HEADER: dict[str, Any] = {"kind": "torchlot trainer", "format": 1}


def validate_header(state: Any, source: str) -> None:
    validate_state_format(source, state, CHECKPOINT_HEADER["kind"], CHECKPOINT_HEADER["format"])


@dataclass(frozen=True)
class TrainingState:
    """The user's objects whose states a checkpoint holds."""

    model: nn.Module
    updater: WeightUpdater
    extra_objects: Mapping[str, Any]

    def get_entries(self, optimizer_state: Any = None) -> dict[str, Any]:
        """The result aliases the objects' tensors. The default is this rank's optimizer state."""
        if optimizer_state is None:
            optimizer_state = self.updater.get_optimizer_state()
        entries = {
            "model": _clone_views(self.model.state_dict()),
            "optimizer": _convert_numpy_scalars(optimizer_state),
            "scheduler": _convert_numpy_scalars(get_state_dicts(self.updater.scheduler)),
        }
        if self.extra_objects:
            entries["extra_state"] = {
                name: _clone_views(item.state_dict())
                if isinstance(item, nn.Module)
                else _clone_views({name: _convert_numpy_scalars(item.state_dict())})[name]
                for name, item in self.extra_objects.items()
            }
        return entries

    def validate_entries(self, state: Mapping[str, Any]) -> None:
        updater = self.updater
        for key, objects in (("optimizer", updater.optimizers), ("scheduler", updater.schedulers)):
            if (count := len(wrap_in_list(state[key]))) != len(objects):
                raise ValueError(
                    f"it has {count} {key}(s), and the trainer has {len(objects)}: resume with "
                    f"the same {key}"
                )
        if (names := sorted(state.get("extra_state", {}))) != sorted(self.extra_objects):
            raise ValueError(
                f"its extra_state has {names}, and the trainer's has "
                f"{sorted(self.extra_objects)}: resume with the same extra_state"
            )

    def load_entries(self, state: Mapping[str, Any]) -> None:
        """Every object but a module may keep references to the tensors of `state`."""
        updater = self.updater
        load_module_state(self.model, state["model"])
        for pair in zip(updater.optimizers, wrap_in_list(state["optimizer"]), strict=True):
            _load_optimizer_state(*pair)
        for item, values in zip(updater.schedulers, wrap_in_list(state["scheduler"]), strict=True):
            item.load_state_dict(values)
        for name, item in self.extra_objects.items():
            if isinstance(item, nn.Module):
                load_module_state(item, state["extra_state"][name])
            else:
                item.load_state_dict(state["extra_state"][name])


def validate_extra_state(extra_state: Any) -> dict[str, Any]:
    if not isinstance(extra_state, Mapping):
        raise ValueError(
            f'extra_state is a {type(extra_state).__name__}: use a dict, such as {{"ema": ema}}'
        )
    for name, item in extra_state.items():
        has_methods = hasattr(item, "state_dict") and hasattr(item, "load_state_dict")
        if not (isinstance(name, str) and has_methods):
            raise ValueError(
                f"extra_state[{name!r}] is a {type(item).__name__}: use str keys, and objects with "
                "state_dict() and load_state_dict()"
            )
    return dict(extra_state)


def _load_optimizer_state(optimizer: torch.optim.Optimizer, state: dict[str, Any]) -> None:
    required_keys = set(optimizer.defaults).intersection(*optimizer.param_groups)
    optimizer.load_state_dict(state)
    # An optimizer accepts the state of another type, and fails only at its next step.
    if missing_keys := required_keys - required_keys.intersection(*optimizer.param_groups):
        raise ValueError(
            f"its optimizer has no {min(missing_keys)!r}, so it is not {type(optimizer).__name__}: "
            "resume with the same type of optimizer"
        )


def _clone_views(state: dict[str, Any]) -> dict[str, Any]:
    """A view is saved with its entire storage, which may also hold the dataset's records."""
    for name, value in state.items():
        if any(map(_may_be_view, tree_leaves(value))):
            state[name] = tree_map_only(torch.Tensor, lambda view: view.detach().clone(), value)
    return state


def _may_be_view(value: object) -> bool:
    if not isinstance(value, torch.Tensor) or type(value) not in (torch.Tensor, nn.Parameter):
        return False
    if value.layout != torch.strided:
        return True
    return value.untyped_storage().nbytes() != value.nbytes or 0 in value.stride()


def _convert_numpy_scalars(state: Any) -> Any:
    """A schedule that uses NumPy stores NumPy scalars, which `weights_only=True` rejects."""
    return tree_map_only(np.generic, lambda scalar: scalar.item(), state)
