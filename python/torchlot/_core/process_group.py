"""The default process group, for code that also runs without one."""

from typing import TypeVar

import torch.distributed as dist

_T = TypeVar("_T")


def get_rank_and_world_size() -> tuple[int, int]:
    """Returns (0, 1) outside a process group."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def broadcast_from_rank_0(value: _T) -> _T:
    """Returns rank 0's `value`. Every rank must call it."""
    values = [value]
    if get_rank_and_world_size()[1] > 1:
        dist.broadcast_object_list(values, src=0)
    return values[0]
