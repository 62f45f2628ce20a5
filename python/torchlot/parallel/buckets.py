"""A flat gradient buffer in buckets, with its reduce-scatter and all-gather."""

import itertools
from collections import deque
from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from torchlot._core import get_sum_dtype
from torchlot.parallel.communicator import Communicator, PendingCollective

# In elements. Vector loads need each block to be aligned to 16 bytes.
_ALIGNMENT = 4


class BucketLayout:
    """Concatenates the parameters, and assigns equal blocks of the result to ranks round-robin.

    A bucket is one block per rank, and is sent by one collective. The full buffer has shape
    [bucket_count, world_size, block_size], and a local shard [bucket_count, block_size]. The last
    bucket is padded with zeros.
    """

    def __init__(
        self, parameters: Sequence[Tensor], block_bytes: int, rank: int, world_size: int
    ) -> None:
        self._shapes = [parameter.shape for parameter in parameters]
        self._offsets = [0, *itertools.accumulate(parameter.numel() for parameter in parameters)]
        self._rank = rank
        self._world_size = world_size
        self._device = parameters[0].device
        self._dtype = get_sum_dtype(parameters)
        element_count = max(self._offsets[-1], 1)
        max_block_size = max(block_bytes // self._dtype.itemsize // _ALIGNMENT, 1) * _ALIGNMENT
        self.bucket_count = _ceil_div(element_count, world_size * max_block_size)
        block_count = world_size * self.bucket_count
        self._block_size = _ceil_div(element_count, block_count * _ALIGNMENT) * _ALIGNMENT
        self.block_bytes = self._block_size * self._dtype.itemsize

    def allocate_bucket(self) -> Tensor:
        return self._allocate(self._world_size)

    def allocate_local_shard(self) -> Tensor:
        return self._allocate(self.bucket_count)

    def allocate_full_buffer(self) -> Tensor:
        return self._allocate(self.bucket_count, self._world_size)

    def split_full_buffer(self, full_buffer: Tensor) -> list[Tensor]:
        """Returns a view for each parameter, in that parameter's shape."""
        flat = full_buffer.view(-1)
        ranges = zip(itertools.pairwise(self._offsets), self._shapes, strict=True)
        return [flat[start:end].view(shape) for (start, end), shape in ranges]

    def split_local_shard(self, local_shard: Tensor) -> list[Tensor]:
        """Returns a flat, possibly empty view for each parameter, of this rank's elements."""
        flat = local_shard.view(-1)
        offsets = map(self._get_local_offset, self._offsets)
        return [flat[start:end] for start, end in itertools.pairwise(offsets)]

    def get_local_slices(self, parameter_index: int, tensor: Tensor) -> list[Tensor]:
        """Returns this rank's slices of `tensor`, which has that parameter's shape."""
        start, end = self._offsets[parameter_index : parameter_index + 2]
        flat, stride = tensor.detach().reshape(-1), self._world_size * self._block_size
        first_offset = start // stride * stride + self._rank * self._block_size - start
        return [
            flat[max(offset, 0) : max(offset + self._block_size, 0)]
            for offset in range(first_offset, end - start, stride)
        ] or [flat[:0]]

    def select_local_shard(self, tensors: Iterable[Tensor]) -> Tensor:
        """Copies this rank's elements of `tensors`, which has one tensor per parameter."""
        local_shard = self.allocate_local_shard().zero_()
        views = self.split_local_shard(local_shard)
        for index, (view, tensor) in enumerate(zip(views, tensors, strict=True)):
            torch.cat(self.get_local_slices(index, tensor), out=view)
        return local_shard

    def expand_local_shard(self, blocks: Iterable[Tensor]) -> list[Tensor]:
        """The inverse of `select_local_shard`, with zeros for the elements of other ranks."""
        full_buffer = self.allocate_full_buffer().zero_()
        for bucket, block in zip(full_buffer, blocks, strict=True):
            bucket[self._rank] = block
        return self.split_full_buffer(full_buffer)

    def _get_local_offset(self, global_offset: int) -> int:
        block_size = self._block_size
        bucket_index, remainder = divmod(global_offset, self._world_size * block_size)
        within_block = min(max(remainder - self._rank * block_size, 0), block_size)
        return bucket_index * block_size + within_block

    def _allocate(self, *leading_sizes: int) -> Tensor:
        return torch.empty(*leading_sizes, self._block_size, dtype=self._dtype, device=self._device)


class GradientReducer:
    """Reduce-scatters one step's clipped sums. Each bucket is sent as soon as it is full.

    The buffers hold sums without noise, so none is reused in another step or exposed to the user.
    """

    def __init__(self, communicator: Communicator, layout: BucketLayout) -> None:
        self._communicator = communicator
        self._layout = layout
        self._local_shard = layout.allocate_local_shard()
        self._bucket = layout.allocate_bucket()
        self._filled_size = 0
        self._sent_count = 0
        self._pending_work: deque[PendingCollective] = deque()

    def add_gradient(self, gradient: Tensor) -> None:
        """Appends the next parameter's clipped sum."""
        remaining, capacity = gradient.reshape(-1), self._bucket.numel()
        while count := min(len(remaining), capacity - self._filled_size):
            part, remaining = remaining[:count], remaining[count:]
            if count == capacity and part.dtype == self._bucket.dtype:
                self._send_bucket(part.view_as(self._bucket))
                continue
            self._bucket.view(-1)[self._filled_size : self._filled_size + count] = part
            self._filled_size += count
            if self._filled_size == capacity:
                self._flush_bucket()

    def finish_reduction(self) -> Tensor:
        """Returns the local shard. Missing sums are sent as zeros, so that collectives match."""
        while self._sent_count < self._layout.bucket_count:
            self._bucket.view(-1)[self._filled_size :] = 0
            self._flush_bucket()
        while self._pending_work:
            self._communicator.wait_for(self._pending_work.popleft())
        return self._local_shard

    def _flush_bucket(self) -> None:
        self._send_bucket(self._bucket)
        self._bucket, self._filled_size = self._layout.allocate_bucket(), 0

    def _send_bucket(self, bucket: Tensor) -> None:
        # This frees the buffers of completed collectives.
        while self._pending_work and self._pending_work[0].work.is_completed():
            self._communicator.wait_for(self._pending_work.popleft())
        output = self._local_shard[self._sent_count]
        self._pending_work.append(self._communicator.start_reduce(bucket, output))
        self._sent_count += 1


def gather_buckets(
    communicator: Communicator, layout: BucketLayout, local_blocks: Iterable[Tensor]
) -> list[Tensor]:
    """All-gathers the local shards into one tensor per parameter.

    Each block is sent before the next is requested, so a lazy `local_blocks` overlaps the transfer.
    """
    full_buffer = layout.allocate_full_buffer()
    pending_work = [
        communicator.start_gather(block, bucket)
        for block, bucket in zip(local_blocks, full_buffer, strict=True)
    ]
    for collective in pending_work:
        communicator.wait_for(collective)
    return layout.split_full_buffer(full_buffer)


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
