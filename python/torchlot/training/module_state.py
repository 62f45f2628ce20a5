"""Loads a module's state, also where `load_state_dict` rejects the module's own `state_dict`."""

from collections import OrderedDict
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from torchlot._core import compare_trees

_COMPILED_ATTRIBUTE = "_orig_mod"  # `torch.compile` nests a module under this name


def load_module_state(module: nn.Module, saved_state: Mapping[str, Any]) -> None:
    current_state = module.state_dict()
    state = _rename_keys(saved_state, current_state)
    if (metadata := getattr(saved_state, "_metadata", None)) is not None:
        vars(state)["_metadata"] = _rename_keys(metadata, getattr(current_state, "_metadata", {}))
    try:
        module.load_state_dict(state)
        return
    except RuntimeError:
        if state.keys() != current_state.keys():
            raise
    # A layer may save keys that it does not load, such as the scales of a 4-bit weight.
    unloaded_keys = module.load_state_dict(state, strict=False).unexpected_keys
    for key in _find_differences(module, state, unloaded_keys):
        target, values = current_state[key], state[key]
        if isinstance(target, Tensor) and target.shape == values.shape:
            with torch.no_grad():
                target.copy_(values)
    if keys := _find_differences(module, state, unloaded_keys):
        raise ValueError(
            f"its {keys[0]!r} differs from the model's, and cannot be loaded: create the model "
            "from the same weights, with the same quantization settings"
        )


def _rename_keys(entries: Mapping[str, Any], expected_keys: Iterable[str]) -> OrderedDict[str, Any]:
    """Either side may have been compiled, as a whole or in any submodule."""
    keys = {_strip_compiled_names(key): key for key in expected_keys}
    return OrderedDict(
        (keys.get(_strip_compiled_names(key), key), value) for key, value in entries.items()
    )


def _strip_compiled_names(key: str) -> str:
    return ".".join(name for name in key.split(".") if name != _COMPILED_ATTRIBUTE)


def _find_differences(module: nn.Module, state: Mapping[str, Any], keys: list[str]) -> list[str]:
    def move_to_cpu(value: Any) -> Any:
        return value.cpu() if isinstance(value, Tensor) else value

    current = module.state_dict()
    return [k for k in keys if any(compare_trees(move_to_cpu(current[k]), move_to_cpu(state[k])))]
