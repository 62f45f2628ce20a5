"""Prefetches a sampler's batches, split into padded microbatches."""

import functools
import itertools
import os
import signal
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import default_collate

from torchlot._core import _C, RngManager, seed_worker
from torchlot.data.datasets import create_tensor_table, enable_batched_reads
from torchlot.data.stream_sampler import StreamSampler

# A forked process keeps its parent's iterators alive, since freeing one stops the parent's workers.
_inherited_iterators: list[object] = []


class Batch(NamedTuple):
    """The collated rows, a mask that is false for padding rows, and each row's stream index."""

    data: Any
    mask: Tensor
    stream: Tensor


class LogicalBatch(NamedTuple):
    """One step's sampled indices, and their rows in one or more microbatches."""

    indices: Tensor
    microbatches: list[Batch]


class _MicrobatchRequest(NamedTuple):
    padded_indices: Tensor
    mask: Tensor
    stream: Tensor
    step: int
    microbatch_index: int
    batch_indices: Tensor | None  # the logical batch's, set only on its last microbatch


class _SeededIndices(list[int]):
    """Indices that seed the worker that unpickles them.

    A batch's augmentation then depends neither on which worker loads it, nor on that worker's
    earlier batches. A wrapper around the dataset would hide it from `get_worker_info()`.
    """

    seed: int | None

    def __reduce__(self) -> tuple[Any, ...]:
        return _receive_indices, (list(self), self.seed)


def _receive_indices(indices: list[int], seed: int | None) -> list[int]:
    seed_worker(seed)
    return indices


def _initialize_worker(user_init_fn: Callable[[int], None] | None, worker_id: int) -> None:
    # A terminal sends SIGINT to the workers too, but the trainer needs them to finish its step.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if user_init_fn is not None:
        user_init_fn(worker_id)


class _RequestSampler:
    """A batch sampler that queues its requests, so that loaded data can be matched to them."""

    def __init__(
        self, requests: Iterator[_MicrobatchRequest], rng_manager: RngManager | None
    ) -> None:
        self._requests = requests
        self._rng_manager = rng_manager
        self.pending: deque[_MicrobatchRequest] = deque()

    def __iter__(self) -> Iterator[list[int]]:
        for request in self._requests:
            self.pending.append(request)
            indices = request.padded_indices.tolist()
            if self._rng_manager:
                indices = _SeededIndices(indices)
                indices.seed = self._rng_manager.get_batch_seed(
                    request.step, request.microbatch_index
                )
            yield indices


@dataclass(frozen=True)
class BatchSource:
    """A loader's settings. The position is the sampler's."""

    dataset: Any
    sampler: StreamSampler
    padding_multiple: int
    options: dict[str, Any]
    microbatch_size: int | None = None
    rng_manager: RngManager | None = None  # set for private steps

    def validate_length(self) -> None:
        if len(self.dataset) != self.sampler.total_size:
            raise ValueError(
                f"dataset has {len(self.dataset)} examples, but the sampler was made for "
                f"{self.sampler.total_size}: pass len(dataset) to the sampler"
            )

    def create_torch_loader(
        self, batch_sampler: Iterable[list[int]], first_step: int
    ) -> torch.utils.data.DataLoader[Any]:
        # By default it seeds its workers from torch's global generator, so a resumed run would
        # diverge from an uninterrupted one.
        seed = hash((torch.initial_seed(), self.sampler.rank, first_step))
        options: dict[str, Any] = {"generator": torch.Generator().manual_seed(seed)} | self.options
        if self.rng_manager:
            user_init_fn = options.get("worker_init_fn")
            options["worker_init_fn"] = functools.partial(_initialize_worker, user_init_fn)
            if self.rng_manager.is_secret:
                del options["generator"]  # the global generator is secret during a step
        return torch.utils.data.DataLoader(
            enable_batched_reads(self.dataset), batch_sampler=batch_sampler, **options
        )

    def create_table(self) -> _C.TensorTable | None:
        """Returns None if loading must run user code, or if the records are not in tensors."""
        has_collate_fn = self.options.get("collate_fn", default_collate) is not default_collate
        has_user_code = has_collate_fn or "worker_init_fn" in self.options
        return None if has_user_code else create_tensor_table(self.dataset)

    def sample_microbatches(self, step: int) -> tuple[Tensor, list[tuple[Tensor, Tensor, Tensor]]]:
        """Returns the sampled indices, and each microbatch's padded indices, mask and streams."""
        indices = self.sampler.batch(step)
        return indices, self.split_microbatches(indices)

    def split_microbatches(self, indices: Tensor) -> list[tuple[Tensor, Tensor, Tensor]]:
        parts = self.sampler.split_and_pad(indices, self.padding_multiple, self.microbatch_size)
        if self.rng_manager and len(parts[-1][0]) == 1:
            # Models that call squeeze() lose the batch axis of a single row.
            parts[-1:] = self.sampler.split_and_pad(indices[-1:], 2, self.microbatch_size)
        return parts

    def iterate_batches(self, first_step: int) -> Iterator[LogicalBatch]:
        microbatches = []
        for request, data in self._fetch_data(self._iterate_requests(first_step), first_step):
            microbatches.append(Batch(data, *self._pin_tensors([request.mask, request.stream])))
            if request.batch_indices is not None:
                yield LogicalBatch(request.batch_indices, microbatches)
                microbatches = []

    def _iterate_requests(self, first_step: int) -> Iterator[_MicrobatchRequest]:
        for step in itertools.count(first_step):
            indices, parts = self.sample_microbatches(step)
            for index, part in enumerate(parts):
                yield _MicrobatchRequest(*part, step, index, indices if part is parts[-1] else None)

    def _fetch_data(
        self, requests: Iterator[_MicrobatchRequest], first_step: int
    ) -> Iterator[tuple[_MicrobatchRequest, Any]]:
        # A gather is faster than a round trip to a worker, so workers start only to run user code.
        if table := self.create_table():
            return (
                (request, self._pin_tensors(table.gather(request.padded_indices)))
                for request in requests
            )
        batch_sampler = _RequestSampler(requests, self.rng_manager)
        torch_loader = self.create_torch_loader(batch_sampler, first_step)
        return ((batch_sampler.pending.popleft(), data) for data in torch_loader)

    def _pin_tensors(self, tensors: list[Tensor]) -> list[Tensor]:
        if self.options.get("pin_memory") and torch.accelerator.is_available():
            return [tensor.pin_memory() for tensor in tensors]
        return tensors


class BatchPrefetcher:
    """Returns the batch at the sampler's position, while workers load the following ones.

    Prefetched batches are discarded after a fork, or if anything else moves the sampler.
    """

    def __init__(self, source: BatchSource) -> None:
        self._source = source
        self._batches: Iterator[LogicalBatch] = iter(())
        self._next_step: int | None = None  # of `_batches`
        self._process_id = os.getpid()

    def get_next_batch(self) -> LogicalBatch:
        self._source.validate_length()
        sampler = self._source.sampler
        if self._next_step != sampler.position or self._process_id != os.getpid():
            self.shutdown_workers()
            self._batches = self._iterate_batches(sampler.position)
        self._next_step = None  # a generator that raises cannot be resumed
        batch = next(self._batches)
        self._next_step = sampler.advance_position() + 1
        return batch

    def upload_next_batch(self) -> None:
        """Called after a step has queued its kernels. Batches in host memory need no upload."""

    def shutdown_workers(self) -> None:
        """The next call of `get_next_batch` starts new workers."""
        if self._process_id != os.getpid():
            _inherited_iterators.append(self._batches)
            self._process_id = os.getpid()
        self._batches = iter(())
        self._next_step = None

    def __reduce__(self) -> tuple[Any, ...]:
        return BatchPrefetcher, (self._source,)

    def _iterate_batches(self, first_step: int) -> Iterator[LogicalBatch]:
        return self._source.iterate_batches(first_step)
