"""Stratified sampling, and loading from a dataset mixture."""

import itertools
import subprocess
import sys
from collections.abc import Iterator

import opacus
import torch
from torch.utils.data import ConcatDataset, TensorDataset, random_split

import torchlot
from components import measure_comparison
from timing import Row, format_duration, format_status, print_table, time_action

_PEAK_MEMORY_PROGRAM = """
import sys, torchlot
sampler = torchlot.StratifiedSampler([torchlot.Stream(int(sys.argv[1]) // 10)] * 10, 1000)
for step in range(5000):
    sampler.batch(step)
print(*(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
"""


def create_streams(stream_count: int, example_count: int) -> list[torchlot.Stream]:
    """The mixture weights are unequal, so that no stream's share of a batch is an integer."""
    return [
        torchlot.Stream(example_count // stream_count, proportion=1 / (n + 1))
        for n in range(stream_count)
    ]


def format_throughput(rate: float, has_target: bool) -> Row:
    return [
        f"{rate / 1e6:.0f} million",
        f"25 million, {format_status(rate >= 25e6)}" if has_target else "",
    ]


def measure_throughput(
    stream_count: int, example_count: int, batch_size: int, *, has_target: bool = False, **options
) -> Row:
    sampler = torchlot.StratifiedSampler(
        create_streams(stream_count, example_count), batch_size, **options
    )
    steps = itertools.count()
    seconds = time_action(lambda: sampler.batch(next(steps)), 0.5, calls_per_round=100)
    case = f"{batch_size:,} of {example_count:.0e}, {stream_count:,} streams"
    return [
        ", ".join([case, *(f"{name}={value}" for name, value in options.items())]),
        format_duration(seconds),
        *format_throughput(batch_size / sampler.world_size / seconds, has_target),
    ]


def measure_stratified_rows() -> Iterator[Row]:
    for example_count, batch_size in ((10**3, 256), (10**6, 256), (10**6, 4096), (10**12, 4096)):
        yield measure_throughput(10, example_count, batch_size, has_target=True)
    yield measure_throughput(10, 10**9, 1024, has_target=True, shuffle_block_size=4096)
    yield measure_throughput(10, 10**9, 1024, has_target=True, method="per_stream")
    yield measure_throughput(10, 10**9, 4096, has_target=True, world_size=8)
    yield measure_throughput(10, 10**6, 32)
    yield measure_throughput(1000, 10**9, 4096)

    index_lists = iter(torchlot.StratifiedSampler(create_streams(10, 10**12), 1024))
    seconds = time_action(lambda: next(index_lists), 0.5, calls_per_round=100)
    yield [
        "1,024 of 1e+12, 10 streams, as a list",
        format_duration(seconds),
        *format_throughput(1024 / seconds, True),
    ]

    large_streams = create_streams(10, 10**12)
    first_batch_seconds = time_action(
        lambda: next(iter(torchlot.StratifiedSampler(large_streams, 1024))), 0.5
    )
    yield [
        "A new sampler and its first 1,024 of 1e+12",
        format_duration(first_batch_seconds),
        "",
        f"1 ms, {format_status(first_batch_seconds < 1e-3)}",
    ]


def print_stratified_table() -> None:
    header = ["Batch", "Time", "Indices per second", "Target"]
    print_table("Stratified batches, on one core", header, measure_stratified_rows())
    small_mib, large_mib = (
        int(subprocess.check_output([sys.executable, "-c", _PEAK_MEMORY_PROGRAM, str(size)])) / 1024
        for size in (10**3, 10**12)
    )
    print(f"\nPeak RSS: {small_mib:.1f} MiB at 1e+03 examples, {large_mib:.1f} at 1e+12")


def measure_loader_rows() -> Iterator[Row]:
    for sizes, width, batch_size in (([40_000, 15_000, 5000], 784, 256), ([2000] * 10, 12, 64)):
        sources = [TensorDataset(torch.randn(n, width), torch.randint(10, (n,))) for n in sizes]
        data = ConcatDataset(random_split(source, [1.0])[0] for source in sources)
        streams = list(map(torchlot.Stream, sizes))
        for sampler_class, peer_name, peer_loader, target in (
            (
                torchlot.PoissonSampler,
                "Opacus",
                opacus.data_loader.DPDataLoader(data, sample_rate=batch_size / len(data)),
                5,
            ),
            (
                torchlot.StratifiedSampler,
                "torch",
                torch.utils.data.DataLoader(data, batch_size, shuffle=True),
                None,
            ),
        ):
            torchlot_loader = torchlot.DataLoader(data, sampler_class(streams, batch_size))
            yield measure_comparison(
                f"{sampler_class.__name__}, {len(data):,} x {width} in {len(sizes)} Subsets, "
                f"batch {batch_size}",
                lambda loader=torchlot_loader: sum(1 for _ in loader),
                peer_name,
                lambda loader=peer_loader: sum(1 for _ in loader),
                target,
            )


def print_loader_table() -> None:
    header = ["Epoch", "torchlot", "Peer", "Peer time", "Speedup", "Target"]
    print_table("Loading a dataset mixture", header, measure_loader_rows())


BENCHMARKS = {"stratified": print_stratified_table, "mixed_loader": print_loader_table}


def print_report(names: list[str]) -> None:
    for name in names:
        BENCHMARKS[name]()
