"""Reads datasets through torch's `ConcatDataset` and `Subset` wrappers."""

import bisect
import copy
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from torchlot._core import _C, PrivacyError


def create_tensor_table(dataset: Any) -> _C.TensorTable | None:
    """For in-memory tensors, returns a table that collates a batch with one gather per field."""
    if has_indexing_of(dataset, TensorDataset):
        if all(type(tensor) in (Tensor, torch.nn.Parameter) for tensor in dataset.tensors):
            return _C.TensorTable.from_tensors(dataset.tensors)
    elif has_indexing_of(dataset, ConcatDataset):
        return _C.TensorTable.concatenate(list(map(create_tensor_table, dataset.datasets)))
    elif has_indexing_of(dataset, Subset) and (parent := create_tensor_table(dataset.dataset)):
        return _C.TensorTable.select_subset(parent, get_subset_indices(dataset))
    return None


def enable_batched_reads(dataset: Any) -> Any:
    """Wraps `dataset` so that each part with a `__getitems__` receives one call per batch.

    torch's `ConcatDataset` fetches row by row. A dataset that needs no wrapper is returned
    unchanged, since workers can access it through `get_worker_info()`.
    """
    if has_indexing_of(dataset, ConcatDataset):
        parts = list(map(enable_batched_reads, dataset.datasets))
        if any(map(_has_batched_reads, parts)):
            return _BatchedConcatDataset(dataset, parts)
    elif has_indexing_of(dataset, Subset):
        parent = enable_batched_reads(dataset.dataset)
        if parent is not dataset.dataset:
            dataset = copy.copy(dataset)
            dataset.dataset = parent
    return dataset


class _BatchedConcatDataset(ConcatDataset[Any]):
    def __init__(self, original: ConcatDataset[Any], parts: list[Any]) -> None:
        vars(self).update(vars(original), datasets=parts)

    def __getitems__(self, indices: list[int]) -> list[Any]:
        offsets = [0, *self.cumulative_sizes]
        # For each part, maps a row of the batch to an index within that part.
        requests: dict[int, dict[int, int]] = defaultdict(dict)
        for row, index in enumerate(map(int, indices)):
            if index < 0:
                index += len(self)
            part_index = bisect.bisect_right(self.cumulative_sizes, index)
            requests[part_index][row] = index - offsets[part_index]
        records: dict[int, Any] = {}
        for part_index, request in requests.items():
            part = self.datasets[part_index]
            part_records = fetch_records(part, [*request.values()], allow_collated=True)
            records.update(zip(request, part_records, strict=True))
        return [records[row] for row in range(len(indices))]


def fetch_records(dataset: Any, indices: list[int], *, allow_collated: bool = False) -> list[Any]:
    """Returns one record per index, through `__getitems__` if `dataset` has it.

    Some datasets return a collated batch from `__getitems__`. That raises `PrivacyError`, unless
    `allow_collated` is true, in which case the records are read through `__getitem__`.
    """
    if _has_batched_reads(dataset):
        records = dataset.__getitems__(indices)
        if isinstance(records, list) and len(records) == len(indices):
            return records
        if not allow_collated:
            raise PrivacyError(
                "dataset.__getitems__ must return a list with one record per index, so that "
                "examples can be validated separately. Move the batching to collate_fn."
            )
    return [dataset[index] for index in indices]


def _has_batched_reads(dataset: Any) -> bool:
    if has_indexing_of(dataset, Subset):
        return _has_batched_reads(dataset.dataset)
    return callable(getattr(dataset, "__getitems__", None))


def has_indexing_of(dataset: Any, base_class: type) -> bool:
    """Whether `dataset` is an instance of `base_class` that overrides no indexing method."""
    return isinstance(dataset, base_class) and all(
        getattr(type(dataset), name, None) is getattr(base_class, name, None)
        for name in ("__getitem__", "__getitems__", "__len__")
    )


def iterate_sources(
    dataset: Any, indices: Tensor | None = None
) -> Iterator[tuple[Any, Tensor | None]]:
    """Yields each dataset inside the wrappers, with its selected indices, or None for all."""
    if isinstance(dataset, Subset):
        selected = get_subset_indices(dataset)
        yield from iterate_sources(
            dataset.dataset, selected if indices is None else selected[indices]
        )
    elif isinstance(dataset, ConcatDataset):
        for part, part_indices in zip(
            dataset.datasets, _split_indices(dataset, indices), strict=True
        ):
            yield from iterate_sources(part, part_indices)
    else:
        yield dataset, indices


def _split_indices(dataset: ConcatDataset[Any], indices: Tensor | None) -> Sequence[Tensor | None]:
    """Groups `indices` by part, in their original order, and makes them relative to that part."""
    if indices is None:
        return [None] * len(dataset.datasets)
    offsets = torch.tensor([0, *dataset.cumulative_sizes], device="cpu")
    indices = indices[(indices >= 0) & (indices < len(dataset))]
    part_indices = torch.bucketize(indices, offsets, right=True) - 1
    grouped = (indices - offsets[part_indices])[part_indices.argsort(stable=True)]
    return list(grouped.split(part_indices.bincount(minlength=len(offsets) - 1).tolist()))


def get_subset_indices(subset: Subset[Any]) -> Tensor:
    """Returns `subset.indices` as a tensor, with negative indices resolved."""
    if isinstance(values := subset.indices, range):
        indices = torch.from_numpy(np.arange(values.start, values.stop, values.step))
    elif isinstance(values, list):
        indices = torch.from_numpy(np.array(values, np.int64))  # faster than torch.tensor
    else:
        indices = torch.as_tensor(values, dtype=torch.int64, device="cpu")
    if indices.numel() and indices.min() < 0:
        return torch.where(indices < 0, indices + len(subset.dataset), indices)  # type: ignore[arg-type]
    return indices
