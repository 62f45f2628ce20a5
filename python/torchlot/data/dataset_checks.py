"""Validates that a dataset can be indexed, and that its indices mean what the sampler assumes."""

import bisect
import reprlib
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence, Sized
from itertools import accumulate, pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import ConcatDataset, IterableDataset, Subset, TensorDataset

from torchlot._core import PrivacyError
from torchlot.data.datasets import get_subset_indices, has_indexing_of, iterate_sources
from torchlot.data.streams import Stream


def validate_indexable(dataset: Any) -> None:
    has_getter = hasattr(dataset, "__getitem__") or hasattr(dataset, "__getitems__")
    if isinstance(dataset, IterableDataset) or not (has_getter and isinstance(dataset, Sized)):
        raise ValueError(
            f"dataset is of type {type(dataset).__name__}, which cannot be read by index as a "
            "sampler requires: use a map-style dataset, with __len__ and __getitem__"
        )
    _validate_indexes_records(dataset)


def _validate_indexes_records(dataset: Any, indices: Iterable[Any] | None = None) -> None:
    """Rejects containers whose `[]` selects a column or a label, and not the record at an index."""
    dataset_type = type(dataset)
    is_pandas = hasattr(dataset_type, "iloc")
    if has_indexing_of(dataset, Subset):
        _validate_indexes_records(dataset.dataset, dataset.indices)
    elif has_indexing_of(dataset, ConcatDataset):
        for part in dataset.datasets:
            _validate_indexes_records(part)
    elif (is_pandas and dataset.ndim == 2) or hasattr(dataset_type, "itercolumns"):  # or pyarrow
        conversion = "to_dict('records')" if is_pandas else "to_pylist()"
        raise ValueError(
            f"dataset is or contains a {dataset_type.__name__}, whose [] selects columns and not "
            f"rows: pass its {conversion}, or a TensorDataset of its columns"
        )
    elif is_pandas or isinstance(dataset, Mapping):
        keys = set(dataset.keys())
        expected_keys = range(len(dataset)) if indices is None else indices
        if (key := next((key for key in expected_keys if key not in keys), None)) is None:
            return
        try:
            dataset[key]  # some mappings, such as TensorDict, also accept row indices
        except KeyError:
            fix = "its tolist()" if is_pandas else "a list of records, or a TensorDataset"
            raise ValueError(
                f"dataset is or contains a {dataset_type.__name__} whose keys are not the indices "
                f"0 to len - 1: pass {fix}"
            ) from None


def validate_stream_boundaries(dataset: Any, streams: Sequence[Stream]) -> None:
    """Rejects streams that are misaligned with the parts of a `ConcatDataset`.

    Records would be sampled at another stream's rate, and `epsilon(stream)` would not cover them.
    A stream may lie within one part, or consist of several entire parts.
    """
    stream_sizes = [stream.size for stream in streams if stream.size]
    if len(stream_sizes) == 1:
        return
    boundaries = _find_part_boundaries(dataset)
    part_sizes = [end - start for start, end in pairwise(boundaries)]
    # Streams in the wrong order can be aligned by coincidence.
    layouts = [part_sizes]
    if isinstance(dataset, ConcatDataset):
        layouts.append([size for size in np.diff([0, *dataset.cumulative_sizes]).tolist() if size])
    is_reordered = any(
        sizes != stream_sizes and sorted(sizes) == sorted(stream_sizes) for sizes in layouts
    )

    def is_aligned(start: int, end: int) -> bool:
        first = bisect.bisect_right(boundaries, start) - 1
        last = bisect.bisect_left(boundaries, end)
        return last - first == 1 or (boundaries[first], boundaries[last]) == (start, end)

    stream_ranges = pairwise(accumulate(stream_sizes, initial=0))
    if is_reordered or not all(is_aligned(start, end) for start, end in stream_ranges):
        raise ValueError(
            f"the sampler's streams have sizes {reprlib.repr(stream_sizes)}, which do not align "
            f"with the ConcatDataset's parts of sizes {reprlib.repr(part_sizes)}: pass a "
            "Stream(len(part)) for each part, in the same order"
        )


def _find_part_boundaries(dataset: Any) -> list[int]:
    """The increasing offsets at which the concatenated parts start, followed by `len(dataset)`."""
    boundaries = [0, len(dataset)]
    if isinstance(dataset, ConcatDataset):
        for offset, part in zip([0, *dataset.cumulative_sizes], dataset.datasets, strict=False):
            boundaries += [offset + boundary for boundary in _find_part_boundaries(part)]
    elif isinstance(dataset, Subset) and isinstance(dataset.dataset, Sized):
        parent_boundaries = _find_part_boundaries(dataset.dataset)
        if len(parent_boundaries) > 2:
            indices = get_subset_indices(dataset).numpy()
            part_changes = np.diff(np.searchsorted(parent_boundaries, indices, "right"))
            # A subset that interleaves the parts has a layout of its own.
            if (part_changes >= 0).all():
                boundaries += (part_changes.nonzero()[0] + 1).tolist()
    return sorted(set(boundaries))


def validate_no_duplicates(dataset: Any) -> None:
    """A record at two indices is sampled twice as often, and can contribute twice the clip norm."""
    selections_by_source: dict[Hashable, list[Tensor | None]] = defaultdict(list)
    for source, indices in iterate_sources(dataset):
        if len(source if indices is None else indices) > 0:
            selections_by_source[_get_source_key(source)].append(indices)
    if any(map(_has_duplicates, selections_by_source.values())):
        raise PrivacyError(
            "The dataset contains duplicates: through ConcatDataset or Subset, one record is at "
            "several indices, and the guarantee covers one index. List each record once. To sample "
            "a source more often, use Stream(size, repeat=...), which is accounted for."
        )


def _has_duplicates(selections: list[Tensor | None]) -> bool:
    subsets = [indices for indices in selections if indices is not None]
    if len(subsets) < len(selections):  # one of them selects every record
        return len(selections) > 1
    sorted_indices = np.sort(torch.cat(subsets).numpy())  # several times as fast as torch.sort
    return bool((sorted_indices[1:] == sorted_indices[:-1]).any())


def _get_source_key(source: Any) -> Hashable:
    if type(source) is TensorDataset:
        return tuple(
            (tensor.data_ptr(), tensor.shape, tensor.stride()) for tensor in source.tensors
        )
    return id(source)
