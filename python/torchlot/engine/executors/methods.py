"""Determines how each parameter is clipped, without reading any value from the dataset.

A real batch would reveal whether it holds a record that is not finite, or uses a rare parameter.
"""

import contextlib
from collections.abc import Callable, Mapping, MutableMapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchlot._core import Parameters
from torchlot.clipping import ClippedSum
from torchlot.data import DataLoader, clone_record, fetch_records
from torchlot.validation import ModelStateGuard


def determine_methods(
    compute_losses: Callable[[Any, int], Tensor],
    state_guard: ModelStateGuard,
    parameters: Parameters,
    loader: DataLoader,
    row_count: int,
) -> dict[str, str]:
    """Clips a synthetic batch. The result is empty if the model accepts no such batch."""
    methods: dict[str, str] = {}

    def clip_batch(integer: int) -> bool:
        (record,) = fetch_records(loader.dataset, [0])
        data = loader.collate_fn([clone_record(record) for _ in range(row_count)])
        total = ClippedSum(parameters.items(), 1.0)
        total.add(compute_losses(_synthesize_values(data, integer), row_count))
        methods.update(zip(parameters, total.methods, strict=True))
        return any(gradient.any() for gradient in total.take())

    # 0 is a valid index, offset and label. Lengths and attention masks need 1.
    for integer in (0, 1):
        with contextlib.suppress(Exception):  # the user's code may reject it with any error
            if state_guard.run_idempotent(partial(clip_batch, integer)):
                break
    return methods


def _synthesize_values(value: Any, integer: int) -> Any:
    """Keeps types and shapes. Floats are between 0.25 and 0.75. It may modify `value`."""
    if isinstance(value, Tensor):
        if value.is_floating_point() or value.is_complex():
            return torch.rand(value.shape, device=value.device).div(2).add(0.25).to(value.dtype)
        return torch.full_like(value, integer)
    if isinstance(value, np.ndarray | np.number | np.bool_):
        return _synthesize_values(torch.tensor(value), integer).numpy()[()]
    if isinstance(value, float | int | str):
        return type(value)(0.5 if isinstance(value, float) else integer)
    if isinstance(value, list | tuple):
        items = [_synthesize_values(item, integer) for item in value]
        return getattr(type(value), "_make", type(value))(items)
    if isinstance(value, Mapping) and not isinstance(value, MutableMapping):
        value = dict(value)
    if value is not None:
        members = value if isinstance(value, MutableMapping) else vars(value)
        members.update({key: _synthesize_values(item, integer) for key, item in members.items()})
    return value
