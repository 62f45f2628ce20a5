"""The training loops that gpu_steps.py compares: plain, torchlot and Opacus."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import torchlot
from gpu_workloads import GpuWorkload
from timing import Action
from workloads import (
    BATCHES_PER_DATASET,
    create_optimizer_step,
    create_trainer,
    make_private_with_opacus,
)

DEVICE = "cuda"
MAX_DATASET_BYTES = 640 * 2**20
# Opacus's default mode materializes every per-example gradient.
MAX_EXAMPLE_GRADIENT_ELEMENTS = 2**32

T = TypeVar("T")


def create_model(workload: GpuWorkload) -> nn.Module:
    with torch.device(DEVICE):
        return workload.create_model().train()


def create_optimizer(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], 1e-5, fused=True)


def create_dataset(workload: GpuWorkload) -> TensorDataset:
    """In pageable host memory. The values are generated on the device, which is faster."""
    row_bytes = sum(tensor.nbytes for tensor in workload.create_data(1))
    row_count = min(BATCHES_PER_DATASET * workload.batch_size, MAX_DATASET_BYTES // row_bytes)
    with torch.device(DEVICE):
        tensors = workload.create_data(row_count)
    return TensorDataset(*(tensor.cpu() for tensor in tensors))


def load_random_batch(dataset: TensorDataset, batch_size: int) -> list[Tensor]:
    """Gathers random rows into pinned memory, and uploads them without blocking."""
    indices = torch.randint(len(dataset), (batch_size,))
    batch = []
    for tensor in dataset.tensors:
        pinned = torch.empty(batch_size, *tensor.shape[1:], dtype=tensor.dtype, pin_memory=True)
        torch.index_select(tensor, 0, indices, out=pinned)
        batch.append(pinned.to(DEVICE, non_blocking=True))
    return batch


def create_plain_step(
    workload: GpuWorkload,
    dataset: TensorDataset,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    reduce_losses: Callable[[Tensor], Tensor] = torch.mean,
) -> Action:
    def compute_loss() -> Tensor:
        batch = load_random_batch(dataset, workload.batch_size)
        return reduce_losses(workload.compute_losses(model, batch))

    return create_optimizer_step(optimizer, compute_loss)


class PrivateLoop:
    """A `DPTrainer` over Poisson batches, and a record of the forward passes that it has run."""

    def __init__(
        self,
        workload: GpuWorkload,
        dataset: TensorDataset,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
    ) -> None:
        self._workload = workload
        self._sampler = torchlot.PoissonSampler(len(dataset), workload.batch_size, seed=0)
        self.forward_row_counts = row_counts = []

        def compute_losses(model: nn.Module, data: list[Tensor]) -> Tensor:
            row_counts.append(len(data[0]))
            return workload.compute_losses(model, data)

        self.trainer = create_trainer(
            model,
            optimizer,
            compute_losses,
            dataset,
            self._sampler,
            microbatch_size=workload.microbatch_size,
        )

    def get_next_batch_sizes(self, step_count: int) -> list[int]:
        """Padding rows are not counted."""
        position = self._sampler.state_dict()["step"]
        return [len(self._sampler.batch(position + offset)) for offset in range(step_count)]

    def count_microbatches(self, batch_sizes: list[int]) -> int:
        limit = self._workload.microbatch_size
        return sum(max(-(-size // limit), 1) if limit else 1 for size in batch_sizes)

    def measure_typical_step(self, measure: Callable[[Action], T]) -> T:
        """Applies `measure` to a step that has the expected batch size and runs no validation."""
        for _ in range(4):
            while self.get_next_batch_sizes(2)[1] != self._workload.batch_size:
                next(iter(self._sampler))
            self.trainer.step()  # moving the sampler has discarded any prefetched batch
            forward_count = len(self.forward_row_counts)
            result = measure(self.trainer.step)
            if len(self.forward_row_counts) == forward_count + 1:
                return result
        raise RuntimeError("The trainer called loss_fn more than once in each of 4 measured steps")


def create_opacus_step(workload: GpuWorkload, dataset: TensorDataset, mode: str) -> Action:
    from opacus.validators import ModuleValidator

    model = create_model(workload)
    element_count = sum(p.numel() for p in model.parameters() if p.requires_grad)
    if mode == "hooks" and workload.batch_size * element_count > MAX_EXAMPLE_GRADIENT_ELEMENTS:
        raise MemoryError(f"{workload.batch_size} gradients of {element_count} elements")
    if not ModuleValidator.is_valid(model):
        model = ModuleValidator.fix(model).to(DEVICE)  # replaces nn.LSTM
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            module.register_forward_pre_hook(partial(_expand_ids, workload.batch_size))
    wrapped = make_private_with_opacus(
        model, create_optimizer(model), dataset, workload.batch_size, mode
    )
    return create_plain_step(workload, dataset, *wrapped)


def _expand_ids(batch_size: int, _: nn.Module, inputs: tuple[Tensor]) -> Tensor:
    """Opacus cannot compute per-example gradients from position ids that are broadcast."""
    return inputs[0].expand(batch_size, -1).contiguous()
