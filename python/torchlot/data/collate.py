"""Support for empty batches in `torch.utils.data.DataLoader`."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

import numpy as np
from torch import Tensor
from torch.utils.data import Dataset, default_collate


class EmptySafeCollate:
    """A `collate_fn` that collates an empty list to a batch of the usual structure with zero rows.

    It infers the structure from `dataset[0]`, and returns none of that record's values. Other
    batches go to `collate_fn`, whose first dimension must be the batch dimension.
    """

    def __init__(
        self, dataset: Dataset[Any], collate_fn: Callable[[list[Any]], Any] = default_collate
    ) -> None:
        self._dataset = dataset
        self._collate_fn = collate_fn

    def __call__(self, records: list[Any]) -> Any:
        if len(records) > 0:
            return self._collate_fn(records)
        record = self._dataset[0]
        return _remove_rows(self._collate_fn([record]), self._collate_fn([record, record]))


def _remove_rows(single: Any, double: Any) -> Any:
    """Given batches of one and of two records, empties each field whose lengths differ."""
    if isinstance(single, Tensor | np.ndarray) and single.ndim > 0 and len(single) != len(double):
        return (
            single.new_empty((0, *single.shape[1:]))
            if isinstance(single, Tensor)
            else single[:0].copy()
        )
    if isinstance(single, Mapping):
        fields = {key: _remove_rows(single[key], double[key]) for key in single}
        if not isinstance(single, MutableMapping):
            return fields
        empty_mapping = copy.copy(single)
        empty_mapping.update(fields)
        return empty_mapping
    if isinstance(single, list | tuple):
        items = list(map(_remove_rows, single, double)) if len(single) == len(double) else []
        return type(single)(*items) if hasattr(single, "_fields") else type(single)(items)
    if dataclasses.is_dataclass(single) and not isinstance(single, type):
        return dataclasses.replace(single, **_remove_rows(vars(single), vars(double)))
    if single is None:
        return None
    raise TypeError(
        f"Cannot create an empty batch: collate_fn returns a {type(single).__name__} that has no "
        "rows to remove. Use torchlot.DataLoader, which pads an empty batch instead."
    )
