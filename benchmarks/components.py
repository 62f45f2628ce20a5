"""The components of a step, each compared with the fastest alternative."""

import itertools
from collections.abc import Iterator

import numpy as np
import opacus
import torch
from torch.utils.data import TensorDataset

import torchlot
from clipping_shapes import CLIPPING_SHAPES, compute_reference_clipped_sum
from timing import Action, Row, format_duration, format_status, print_table, time_interleaved


def measure_comparison(
    label: str,
    action: Action,
    peer_name: str,
    peer_action: Action,
    target: float | None,
    calls_per_round: int = 1,
) -> Row:
    times = time_interleaved(
        {"torchlot": action, "peer": peer_action}, seconds=1.5, calls_per_round=calls_per_round
    )
    speedup = times["peer"] / times["torchlot"]
    target_cell = "" if target is None else f"{target:g}x, {format_status(speedup >= target)}"
    return [
        label,
        format_duration(times["torchlot"]),
        peer_name,
        format_duration(times["peer"]),
        f"{speedup:.1f}x",
        target_cell,
    ]


def create_poisson_action(dataset_size: int, batch_size: int) -> Action:
    sampler, steps = torchlot.PoissonSampler(dataset_size, batch_size), itertools.count()
    return lambda: sampler.batch(next(steps))


def create_numpy_action(dataset_size: int, batch_size: int) -> Action:
    rng = np.random.default_rng()
    return lambda: torch.from_numpy(
        rng.choice(
            dataset_size,
            rng.binomial(dataset_size, batch_size / dataset_size),
            replace=False,
            shuffle=False,
        )
    )


def measure_sampling() -> Iterator[Row]:
    for dataset_size, batch_size in (
        (60_000, 256),
        (10**6, 1024),
        (10**8, 1024),
        (10**8, 4096),
        (10**12, 65_536),
    ):
        yield measure_comparison(
            f"Poisson batch, {batch_size:,} of {dataset_size:.0e}",
            create_poisson_action(dataset_size, batch_size),
            "NumPy",
            create_numpy_action(dataset_size, batch_size),
            2 if batch_size >= 1024 else None,
            calls_per_round=100,
        )
    peer_sampler = opacus.utils.uniform_sampler.UniformWithReplacementSampler(
        num_samples=60_000, sample_rate=256 / 60_000
    )
    yield measure_comparison(
        "Poisson batch, 256 of 6e+04",
        create_poisson_action(60_000, 256),
        "Opacus",
        lambda: next(iter(peer_sampler)),
        None,
        calls_per_round=100,
    )
    yield measure_comparison(
        "Poisson batch, 4,096 of 1e+12",
        create_poisson_action(10**12, 4096),
        "itself at 1e+06",
        create_poisson_action(10**6, 4096),
        0.95,
        calls_per_round=100,
    )


def measure_loading() -> Iterator[Row]:
    data = TensorDataset(torch.randn(60_000, 784), torch.randint(10, (60_000,)))
    loader = torchlot.DataLoader(data, torchlot.PoissonSampler(len(data), 256))
    peer_loader = opacus.data_loader.DPDataLoader(data, sample_rate=256 / len(data))
    yield measure_comparison(
        "Epoch over 60,000 x 784 tensors",
        lambda: sum(1 for _ in loader),
        "Opacus",
        lambda: sum(1 for _ in peer_loader),
        5,
    )


def measure_noise() -> Iterator[Row]:
    generator = torchlot.GaussianNoise()
    for exponent, target in ((24, 2), (14, None)):
        values = torch.zeros(2**exponent)
        yield measure_comparison(
            f"Noise on 2^{exponent} floats",
            lambda v=values: generator.add_([v], 1.0),
            "torch.normal",
            lambda v=values: v.add_(torch.normal(0.0, 1.0, v.shape)),
            target,
        )


def measure_clipped_sum() -> Iterator[Row]:
    for row_count, widths in CLIPPING_SHAPES:
        grads = [torch.randn(row_count, width) for width in widths]
        mebibytes = sum(grad.nbytes for grad in grads) >> 20
        yield measure_comparison(
            f"clipped_sum, {row_count:,} rows, {mebibytes} MiB in {len(grads)}",
            lambda g=grads: torchlot.clipped_sum(g, 1.0),
            "norm and einsum",
            lambda g=grads: compute_reference_clipped_sum(g),
            2,
        )


BENCHMARKS = {
    "poisson": measure_sampling,
    "loader": measure_loading,
    "noise": measure_noise,
    "clipped_sum": measure_clipped_sum,
}


def print_report(names: list[str]) -> None:
    rows = (row for name in names for row in BENCHMARKS[name]())
    print_table(
        "Components", ["Component", "torchlot", "Peer", "Peer time", "Speedup", "Target"], rows
    )
