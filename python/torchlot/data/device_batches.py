"""Delivers the batches of an in-memory dataset on a GPU, with one host-to-device copy per step."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchlot._core import _C
from torchlot.data.batches import Batch, BatchPrefetcher, BatchSource, LogicalBatch

# Below this size, a thread and a second stream cost the host more time than the gather itself.
MIN_PREFETCH_BYTES = 2 << 20
# Above this size, microbatches are uploaded one at a time, to limit the use of device memory.
MAX_STAGED_BYTES = 256 << 20


class AsyncUpload:
    """A copy from pinned memory on a side stream, which overlaps with the kernels in the queue."""

    def __init__(self, buffer: Tensor, device: torch.device) -> None:
        stream = _get_copy_stream(device)
        with torch.cuda.stream(stream):
            self._buffer = buffer.to(device, non_blocking=True)
        self._copy_event = stream.record_event()

    def get_buffer(self) -> Tensor:
        """Orders the current stream after the copy. It does not block the host."""
        stream = torch.cuda.current_stream(self._buffer.device)
        stream.wait_event(self._copy_event)
        # Otherwise the allocator could reuse the memory for an upload while kernels still read it.
        self._buffer.record_stream(stream)
        return self._buffer


@functools.cache
def _get_copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


class _StagedStep(NamedTuple):
    indices: Tensor
    streams: list[Tensor]
    rows: _C.StagedBatch


class _DeviceBatchIterator(Iterator[LogicalBatch]):
    """With `prefetches`, `next` also starts to gather the following batch on other threads."""

    def __init__(
        self,
        source: BatchSource,
        table: _C.TensorTable,
        first_step: int,
        device: torch.device,
        *,
        prefetches: bool,
    ) -> None:
        self._source, self._table, self._device = source, table, device
        self._step = first_step
        self._prefetches = prefetches
        self._gathering: _StagedStep | None = None
        self._uploaded: tuple[_StagedStep, AsyncUpload] | None = None

    def __next__(self) -> LogicalBatch:
        uploaded, self._uploaded, self._gathering = self._uploaded, None, None
        if uploaded and uploaded[0].rows.is_current():
            staged, buffer = uploaded[0], uploaded[1].get_buffer()
        else:
            staged = self._stage_step(in_background=False)
            buffer = staged.rows.take_buffer().to(self._device, non_blocking=True)
        self._step += 1
        if self._prefetches:
            # After a failure, the next step gathers its own batch, and raises if that fails too.
            with contextlib.suppress(Exception):
                self._gathering = self._stage_step(in_background=True)
        microbatches = zip(staged.rows.unpack_buffer(buffer), staged.streams, strict=True)
        return LogicalBatch(
            staged.indices, [Batch(data, mask, stream) for (*data, mask), stream in microbatches]
        )

    def upload_next_batch(self) -> None:
        staged, self._gathering = self._gathering, None
        if staged:
            with contextlib.suppress(Exception):
                self._uploaded = staged, AsyncUpload(staged.rows.take_buffer(), self._device)

    def _stage_step(self, *, in_background: bool) -> _StagedStep:
        indices, parts = self._source.sample_microbatches(self._step)
        rows = _C.StagedBatch(self._table, parts, self._device.type == "cuda", in_background)
        return _StagedStep(indices, [stream for _, _, stream in parts], rows)


class DevicePrefetcher(BatchPrefetcher):
    """Returns data and masks on `device` if they can be gathered without running user code.

    Other batches are returned in host memory. A large batch is gathered during the previous step,
    and is discarded if a tensor of the dataset has a new version by its own step.
    """

    def __init__(self, source: BatchSource, device: torch.device) -> None:
        super().__init__(source)
        self._device = device

    def upload_next_batch(self) -> None:
        if isinstance(self._batches, _DeviceBatchIterator):
            self._batches.upload_next_batch()

    def _iterate_batches(self, first_step: int) -> Iterator[LogicalBatch]:
        table, sampler = self._source.create_table(), self._source.sampler
        if table and (row_bytes := table.get_packed_row_bytes()):
            batch_bytes = row_bytes * sampler.expected_batch_size / sampler.world_size
            if batch_bytes <= MAX_STAGED_BYTES:
                prefetches = batch_bytes >= MIN_PREFETCH_BYTES and table.has_version_counters()
                return _DeviceBatchIterator(
                    self._source, table, first_step, self._device, prefetches=prefetches
                )
        return super()._iterate_batches(first_step)
