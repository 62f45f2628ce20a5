"""Reruns a microbatch without the records that make it non-finite."""

import contextlib
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchlot._core import _C, Parameters
from torchlot.clipping import (
    ClippedSum,
    find_non_finite_records,
    is_non_finite_error,
)
from torchlot.data import BatchSource, clone_record, fetch_records


@dataclass
class RecordIsolator:
    """Adds each non-finite record to `total` alone, and all other records as one batch.

    That batch is the one that `source` would have loaded without the non-finite records, so they do
    not change even its rounding. `compute_losses(data, row_count)` evaluates the user's loss.
    """

    total: ClippedSum
    parameters: Parameters
    source: BatchSource
    collate_fn: Callable[[list[Any]], Any]
    compute_losses: Callable[[Any, int], Tensor]
    fork_rng: Callable[[list[int]], AbstractContextManager[None]]
    _graphs: dict[int, Tensor] = field(default_factory=dict)
    _records: dict[int, Any] = field(default_factory=dict)

    def add_records(self, indices: list[int]) -> dict[int, Tensor]:
        """Adds the records at the dataset's `indices`. Returns their losses, by graph signature."""
        while indices:
            candidates = indices
            found = find_non_finite_records(candidates, self._run_rows, self.parameters)
            indices = [index for row, index in enumerate(candidates) if row not in found]
            for row in sorted(found):
                self._add_alone(candidates[row])
            try:
                self.total.has_batch_methods = bool(indices) and self._add_batch(indices)
                return self._graphs
            except _C.InseparableError as error:
                if not found or not is_non_finite_error(error):
                    break
        for index in indices:
            self._add_alone(index)
        return self._graphs

    def _add_batch(self, indices: list[int]) -> bool:
        ((rows, mask, _),) = self.source.split_microbatches(torch.tensor(indices))
        losses = self._run_rows(rows.tolist())
        if losses.requires_grad:
            self._graphs[self.total.add_if_finite(losses, mask)] = losses
        return losses.requires_grad

    def _add_alone(self, index: int) -> None:
        """Clipping makes the record add zero if its gradient is not finite."""
        try:
            losses = self._run_rows([index])
        except (IndexError, RuntimeError, ValueError):
            # A model that calls squeeze() needs a second row. Any other error recurs here.
            with contextlib.suppress(_C.InseparableError):
                self._add_losses(self._run_rows([index, index]), torch.tensor([True, False]))
        else:
            self._add_losses(losses, None)

    def _add_losses(self, losses: Tensor, mask: Tensor | None) -> None:
        if losses.requires_grad:
            self._graphs[self.total.add(losses, mask)] = losses

    def _run_rows(self, indices: list[int]) -> Tensor:
        with self.fork_rng(indices):
            # Each record is fetched once, so that every trial sees the same augmentation.
            if missing := [index for index in dict.fromkeys(indices) if index not in self._records]:
                records = fetch_records(self.source.dataset, missing)
                self._records.update(zip(missing, records, strict=True))
            data = self.collate_fn([clone_record(self._records[index]) for index in indices])
        return self.compute_losses(data, len(indices))
