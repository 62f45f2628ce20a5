"""Times a private CPU step, from sampling the batch to the update, over a plain step."""

import time
import warnings
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import torchlot
from memory import measure_peak_bytes
from timing import Action, Row, format_duration, format_status, print_table, time_interleaved
from untuned_workloads import LIBRARY_WORKLOADS, UNTUNED_WORKLOADS
from workloads import (
    BATCHES_PER_DATASET,
    WORKLOADS,
    Workload,
    compute_losses,
    create_optimizer_step,
    create_trainer,
    make_private_with_opacus,
)

BENCHMARKS = WORKLOADS | UNTUNED_WORKLOADS | LIBRARY_WORKLOADS
LEARNING_RATE = 1e-3
# Opacus's default mode materializes every per-example gradient.
MAX_EXAMPLE_GRADIENT_ELEMENTS = 2**28


def load_random_batch(dataset: TensorDataset, batch_size: int) -> list[Tensor]:
    indices = torch.randint(len(dataset), (batch_size,))
    return [tensor.index_select(0, indices) for tensor in dataset.tensors]


def create_model_and_optimizer(workload: Workload) -> tuple[nn.Module, torch.optim.Optimizer]:
    model = workload.create_model()
    return model, workload.optimizer_class(model.parameters(), LEARNING_RATE)


def create_fixed_batch_step(
    dataset: TensorDataset,
    batch_size: int,
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    reduce_losses: Callable[[Tensor], Tensor] = torch.mean,
) -> Action:
    return create_optimizer_step(
        optimizer,
        lambda: reduce_losses(compute_losses(model, load_random_batch(dataset, batch_size))),
    )


def create_plain_step(workload: Workload, dataset: TensorDataset) -> Action:
    model, optimizer = create_model_and_optimizer(workload)
    return create_fixed_batch_step(dataset, workload.batch_size, model, optimizer)


def create_private_step(workload: Workload, dataset: TensorDataset) -> Action:
    model, optimizer = create_model_and_optimizer(workload)
    sampler = torchlot.PoissonSampler(len(dataset), workload.batch_size)
    return create_trainer(model, optimizer, compute_losses, dataset, sampler).step


def create_opacus_step(workload: Workload, dataset: TensorDataset, mode: str) -> Action:
    model, optimizer = create_model_and_optimizer(workload)
    wrapped = make_private_with_opacus(model, optimizer, dataset, workload.batch_size, mode)
    return create_fixed_batch_step(dataset, workload.batch_size, *wrapped)


def create_opacus_steps(workload: Workload, dataset: TensorDataset) -> dict[str, Action]:
    parameter_count = sum(p.numel() for p in workload.create_model().parameters())
    fits_in_memory = workload.batch_size * parameter_count <= MAX_EXAMPLE_GRADIENT_ELEMENTS
    modes = ["ghost", "hooks"] if fits_in_memory else ["ghost"]
    return {mode: create_opacus_step(workload, dataset, mode) for mode in modes}


def measure_memory_cells(workload: Workload) -> Row:
    dataset = TensorDataset(*workload.create_data(workload.batch_size))
    _, plain = measure_peak_bytes(partial(create_plain_step, workload, dataset))
    first, steady = measure_peak_bytes(partial(create_private_step, workload, dataset))
    return [f"{steady / plain:.2f}", f"{first / plain:.2f}"]


def measure_row(name: str) -> Row:
    """Untuned workloads sample at rate 1, because too few steps are timed to average the sizes."""
    workload, is_tuned = BENCHMARKS[name], name in WORKLOADS
    batch_count = BATCHES_PER_DATASET if is_tuned else 1
    dataset = TensorDataset(*workload.create_data(batch_count * workload.batch_size))
    steps = {
        "plain": create_plain_step(workload, dataset),
        "torchlot": create_private_step(workload, dataset),
    }
    start = time.perf_counter()
    steps["torchlot"]()
    first_step_seconds = time.perf_counter() - start
    peers = {} if name in LIBRARY_WORKLOADS else create_opacus_steps(workload, dataset)
    if is_tuned:
        times = time_interleaved(steps | peers, seconds=20, warmup_count=4, calls_per_round=8)
    else:
        times = time_interleaved(steps | peers, seconds=5, warmup_count=1)
    ratio = times["torchlot"] / times["plain"]
    return [
        name,
        format_duration(times["plain"]),
        f"{min(times[mode] for mode in peers) / times['plain']:.2f}" if peers else "",
        f"{ratio:.2f}",
        f"{workload.target:.2f}, {format_status(ratio <= workload.target)}",
        f"{first_step_seconds / times['plain']:.0f}",
        *measure_memory_cells(workload),
    ]


def print_report(names: list[str]) -> None:
    warnings.simplefilter("ignore")  # Opacus warns about its hooks and its insecure noise
    header = ["Workload", "Plain step", "Opacus", "torchlot", "Target", "First step"]
    print_table(
        "A private step, in plain steps",
        [*header, "Peak memory", "In the first step"],
        map(measure_row, names),
    )
