"""The collectives that training needs, each in the form that is fastest on the group's backend."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

_FAILURE_MESSAGE = (
    "Communication with another rank failed: it has exited, or has not made the same call within "
    "the process group's timeout. No update is partly applied. Restart the job from its last "
    "checkpoint."
)
# Written to the end of each row of a collective's output, since NCCL reports an error late and
# leaves the output unwritten. As a float32 it is a NaN that no arithmetic produces.
_UNWRITTEN_MARKER = 0x7FD5A3C1


class PendingCollective(NamedTuple):
    """An asynchronous collective, and the local work that follows its completion."""

    work: Any
    markers: Tensor  # a view of the output
    on_completion: Callable[[], object] = lambda: None


class Communicator:
    """Every rank must make the same calls in the same order. After one fails, all later ones do."""

    def __init__(self, device: torch.device) -> None:
        self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
        self._backends = dict(pair.split(":") for pair in dist.get_backend_config().split(","))
        # The host reads small messages, so they stay on the CPU if the group has a backend for it.
        device_type = "cpu" if "cpu" in self._backends else next(iter(self._backends))
        self.message_device = device if device.type == device_type else torch.device(device_type)
        self.has_failed = False
        self._completed_markers: list[Tensor] = []

    def validate_device(self, device: torch.device) -> None:
        if device.type not in self._backends:
            raise ValueError(
                f"model is on {device.type}, and the process group has only "
                f"{dist.get_backend_config()}: move the model, or initialize the group with gloo"
            )

    def start_reduce(self, bucket: Tensor, output: Tensor) -> PendingCollective:
        """Sets `output` to the sum over the ranks of `bucket[self.rank]`."""
        with self._translate_errors():
            if not self._uses_all_to_all(bucket):
                markers = _mark_unwritten(output)
                work = dist.reduce_scatter_tensor(output, bucket.view(-1), async_op=True)
                return PendingCollective(work, markers)
            received = torch.empty_like(bucket)
            markers = _mark_unwritten(received)
            work = dist.all_to_all_single(received, bucket, async_op=True)
        return PendingCollective(work, markers, lambda: _sum_rows(received, output))

    def start_gather(self, block: Tensor, bucket: Tensor) -> PendingCollective:
        """Sets `bucket[rank]` to the `block` of each rank."""
        markers = _mark_unwritten(bucket)
        with self._translate_errors():
            if self._uses_all_to_all(block):
                copies = block.expand_as(bucket).contiguous()
                work = dist.all_to_all_single(bucket, copies, async_op=True)
            else:
                work = dist.all_gather_into_tensor(bucket.view(-1), block, async_op=True)
        return PendingCollective(work, markers)

    def wait_for(self, collective: PendingCollective) -> None:
        with self._translate_errors():
            collective.work.wait()
        self._completed_markers.append(collective.markers.clone())
        collective.on_completion()

    def gather_integers(self, values: list[int]) -> list[list[int]]:
        """Raises on every rank if, on any, a collective since the last call left no output."""
        markers = self._completed_markers
        has_unwritten_output = any(_UNWRITTEN_MARKER in each.tolist() for each in markers)
        message = [*values, has_unwritten_output]
        local = torch.tensor(message, dtype=torch.int64, device=self.message_device)
        gathered = local.new_ones(self.world_size, len(message))
        self.wait_for(self.start_gather(local, gathered))
        markers.clear()
        rows = gathered.tolist()
        if any(row[-1] for row in rows):
            self.has_failed = True
            raise RuntimeError(f"{_FAILURE_MESSAGE} A collective did not write its output.")
        return [row[:-1] for row in rows]

    def gather_objects(self, value: Any) -> list[Any]:
        gathered = [None] * self.world_size
        with self._translate_errors(), torch.accelerator.device_index(self.message_device.index):
            dist.all_gather_object(gathered, value)
        return gathered

    def broadcast_if_different(self, tensor: Tensor) -> Tensor | None:
        """Returns rank 0's values of `tensor`, or None if they equal this rank's bitwise."""
        device = tensor.device if tensor.device.type in self._backends else self.message_device
        local = copy_as_bytes(tensor).to(device)
        received = local.clone()
        with self._translate_errors():
            dist.broadcast(received, src=0)
        if torch.equal(received, local):
            return None
        return received.view(tensor.dtype).view(tensor.shape)

    def _uses_all_to_all(self, tensor: Tensor) -> bool:
        """Gloo's all-to-all is two to three times as fast as its reduce-scatter and all-gather."""
        return bool(self._backends[tensor.device.type] == "gloo")

    @contextlib.contextmanager
    def _translate_errors(self) -> Iterator[None]:
        if self.has_failed:
            raise RuntimeError(_FAILURE_MESSAGE)
        try:
            yield
        except RuntimeError as error:
            self.has_failed = True
            raise RuntimeError(f"{_FAILURE_MESSAGE} torch.distributed raised: {error}") from error


def copy_as_bytes(tensor: Tensor) -> Tensor:
    return tensor.detach().clone(memory_format=torch.contiguous_format).flatten().view(torch.uint8)


def _mark_unwritten(output: Tensor) -> Tensor:
    """Returns a vector view of the markers. It is empty if elements are too narrow to hold one."""
    if output.element_size() < 4 or output.numel() == 0:
        return output.new_empty(0)
    return output.view(-1, output.shape[-1]).view(torch.int32)[:, -1].fill_(_UNWRITTEN_MARKER)


def _sum_rows(rows: Tensor, output: Tensor) -> None:
    """Adds in rank order, so that rounding does not depend on the block size."""
    partial_sum = rows[0]
    for row in rows[1:]:
        partial_sum = torch.add(partial_sum, row, out=output)
    output.copy_(partial_sum)
