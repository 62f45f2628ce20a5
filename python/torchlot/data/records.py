"""Operations on records and batches of any structure."""

import copy
import dataclasses
import math
from collections import UserDict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map


def count_elements(data: Any) -> int:
    """The number of scalar values in a record or a batch."""
    if isinstance(data, Tensor | np.ndarray):
        return math.prod(data.shape)
    if isinstance(data, str | bytes):
        return len(data)
    if isinstance(data, Mapping):
        return sum(map(count_elements, data.values()))
    if isinstance(data, Sequence):
        return sum(map(count_elements, data))
    fields = getattr(data, "__dict__", {}).values()
    return 1 + sum(
        count_elements(field)
        for field in fields
        if isinstance(field, Tensor | np.ndarray | str | list)
    )


class _CloneTensors(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[0].clone() if func is Tensor.__deepcopy__ else func(*args, **kwargs or {})


def clone_record(data: Any) -> Any:
    """A deep copy, in which a tensor view copies only its own elements and not its storage."""
    with _CloneTensors():
        return copy.deepcopy(data)


def move_to_device(data: Any, device: torch.device) -> Any:
    def move_leaf(leaf: Any) -> Any:
        if _is_pinnable(leaf) and device.type == "cuda":
            # Only a copy from pinned memory avoids a synchronization. The batch's own buffer is
            # unsafe, since the next batch could overwrite it before the GPU has read this one.
            pinned = torch.empty_like(leaf, pin_memory=True).copy_(leaf)
            return pinned.to(device, non_blocking=True)
        if isinstance(leaf, UserDict):  # such as the BatchEncoding of transformers
            leaf = copy.copy(leaf)
            leaf.data = move_to_device(leaf.data, device)
        if hasattr(leaf, "to"):
            return leaf.to(device)
        if dataclasses.is_dataclass(leaf) and not isinstance(leaf, type):
            return dataclasses.replace(leaf, **move_to_device(vars(leaf), device))
        return leaf

    return tree_map(move_leaf, data)


def _is_pinnable(leaf: Any) -> bool:
    is_dense_tensor = type(leaf) is Tensor and not (leaf.is_nested or leaf.is_quantized)
    return is_dense_tensor and leaf.is_cpu and leaf.layout == torch.strided
