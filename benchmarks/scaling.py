"""Private training of the gpt workload on several ranks, each with one thread, over gloo."""

import argparse
import os
import statistics
import time
from collections.abc import Iterator, Sequence

from process_groups import GPT, RunConfig, StepTiming, WorkerGroup, start_worker_group
from timing import format_duration, format_status, print_table
from torchlot.parallel import UPDATE_MODES
from torchlot.parallel.network import NetworkProfile

SEQUENCE_LENGTH = 64
CORE_COUNT = len(os.sched_getaffinity(0))
METHODS = (*UPDATE_MODES, "DDP", "Opacus")
SYNC_POINTS_PER_STEP = 4
COLUMNS = ["Method", "Step", "Tokens/s", "Tokens/s per core", "Communication", "Update"]

Entry = tuple[WorkerGroup, RunConfig]


def time_entries(entries: Sequence[Entry], seconds: float, step_count: int = 1) -> list[StepTiming]:
    """Returns each entry's median over at least five interleaved rounds of `step_count` steps."""
    for group, config in entries:
        group.time_steps(config, 2)
    samples: list[list[StepTiming]] = []
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or len(samples) < 5:
        samples.append([group.time_steps(config, step_count) for group, config in entries])
    return [
        StepTiming(*map(statistics.median, zip(*entry_samples, strict=True)))
        for entry_samples in zip(*samples, strict=True)
    ]


def format_world_size(world_size: int) -> str:
    return f"{world_size} (on {CORE_COUNT} cores)" if world_size > CORE_COUNT else f"{world_size}"


def measure_method_rows(label: str, world_size: int, rows_per_rank: int) -> Iterator[list[str]]:
    with start_worker_group(world_size) as group:
        # One rank has nothing to shard.
        methods = [method for method in METHODS if world_size > 1 or method != "sharded"]
        timings = time_entries(
            [(group, RunConfig(method, rows_per_rank)) for method in methods], 12
        )
    for method, timing in zip(methods, timings, strict=True):
        rate = world_size * rows_per_rank * SEQUENCE_LENGTH / timing.total
        yield [
            label,
            method,
            format_duration(timing.total),
            f"{rate:,.0f}",
            f"{rate / min(world_size, CORE_COUNT):,.0f}",
            format_duration(timing.communication),
            format_duration(timing.update),
        ]


def print_world_size_table(world_sizes: Sequence[int] = (1, 2, 3, 5)) -> None:
    rows = (
        row
        for world_size in world_sizes
        for row in measure_method_rows(format_world_size(world_size), world_size, 8)
    )
    print_table("By ranks, with AdamW and 8 examples per rank", ["Ranks", *COLUMNS], rows)


def print_batch_size_table(sizes: Sequence[int] = (8, 32, 64)) -> None:
    rows = (row for size in sizes for row in measure_method_rows(f"{size}", 2, size // 2))
    print_table("By batch size, with AdamW on two ranks", ["Batch", *COLUMNS], rows)


def print_weak_scaling_table(world_sizes: Sequence[int] = (2,)) -> None:
    def measure_row(world_size: int) -> list[str]:
        config = RunConfig("replicated", GPT.batch_size, "SGD")
        with start_worker_group(1) as single_rank, start_worker_group(world_size) as group:
            baseline, distributed = time_entries([(single_rank, config), (group, config)], 45)
        efficiency = baseline.total / distributed.total
        return [
            format_world_size(world_size),
            format_duration(baseline.total),
            format_duration(distributed.total),
            f"{efficiency:.1%}",
            f"90%, {format_status(efficiency >= 0.9)}",
        ]

    header = ["Ranks", "One rank's step", "Distributed step", "Efficiency", "Target"]
    print_table(
        "Weak scaling, with SGD and 32 examples per rank", header, map(measure_row, world_sizes)
    )


def create_minimal_config(update: str, optimizer: str, block_bytes: int | None = None) -> RunConfig:
    """Minimizes computation, so that communication and the update dominate the step."""
    return RunConfig(update, 2, optimizer, block_bytes, fixed_batch=True)


def print_strategy_table(world_sizes: Sequence[int] = (2, 3, 5)) -> None:
    def measure_row(world_size: int) -> list[str]:
        configs = [
            create_minimal_config(update, name)
            for name in ("SGD", "AdamW")
            for update in UPDATE_MODES
        ]
        with start_worker_group(world_size) as group:
            timings = time_entries([(group, config) for config in configs], 15, step_count=2)
        return [
            format_world_size(world_size),
            *(format_duration(timing.total) for timing in timings),
        ]

    header = [
        "Ranks",
        *(f"{name}, {update}" for name in ("SGD", "AdamW") for update in UPDATE_MODES),
    ]
    print_table("The strategies, with 2 examples per rank", header, map(measure_row, world_sizes))


def print_block_size_table(world_sizes: Sequence[int] = (2, 3, 5)) -> None:
    sizes = [2**exponent for exponent in range(16, 25)]

    def measure_row(world_size: int) -> list[str]:
        configs = [create_minimal_config("replicated", "SGD", size) for size in (None, *sizes)]
        with start_worker_group(world_size) as group:
            automatic, *fixed = time_entries([(group, config) for config in configs], 30)
            _, block_bytes, _ = group.call_all("get_bucket_settings", configs[0])[0]
        best = min(timing.total for timing in fixed)
        return [
            format_world_size(world_size),
            *(f"{timing.total / best:.2f}" for timing in fixed),
            f"{block_bytes / 2**20:.2f} MiB",
            f"{automatic.total / best:.2f}, {format_status(automatic.total <= 1.1 * best)}",
        ]

    names = [f"{size >> 20} MiB" if size >> 20 else f"{size >> 10} KiB" for size in sizes]
    header = ["Ranks", *names, "Automatic size", "Automatic time"]
    print_table(
        "A step by block size, over the best; within 1.10 is met",
        header,
        map(measure_row, world_sizes),
    )


def predict_communication_seconds(
    network: NetworkProfile, total_bytes: float, bucket_count: float
) -> float:
    round_trip_count = bucket_count + SYNC_POINTS_PER_STEP / 2
    return round_trip_count * network.latency + total_bytes / network.bandwidth


def print_cost_model_table(world_sizes: Sequence[int] = (2, 3, 5)) -> None:
    def measure_rows(world_size: int) -> Iterator[list[str]]:
        configs = [RunConfig("replicated", size, fixed_batch=True) for size in (2, 8)]
        with start_worker_group(1) as single_rank, start_worker_group(world_size) as group:
            timings = time_entries(
                [(workers, config) for config in configs for workers in (single_rank, group)], 15
            )
            bucket_settings = [
                group.call_all("get_bucket_settings", config)[0] for config in configs
            ]
        for config, baseline, distributed, (network, block_bytes, bucket_count) in zip(
            configs, timings[::2], timings[1::2], bucket_settings, strict=True
        ):
            # Every core is busy computing, so communication does not overlap with it.
            communication = predict_communication_seconds(
                network, block_bytes * world_size * bucket_count, bucket_count
            )
            predicted = baseline.total * max(world_size / CORE_COUNT, 1) + communication
            yield [
                format_world_size(world_size),
                f"{config.rows_per_rank}",
                format_duration(network.latency),
                f"{network.bandwidth / 1e9:.2f} GB/s",
                format_duration(baseline.total),
                format_duration(predicted),
                format_duration(distributed.total),
                f"{predicted / distributed.total - 1:+.0%}",
            ]

    header = [
        "Ranks",
        "Examples per rank",
        "Latency",
        "Bandwidth",
        "One rank",
        "Model",
        "Run",
        "Error",
    ]
    print_table(
        "The cost model against runs",
        header,
        (row for world_size in world_sizes for row in measure_rows(world_size)),
    )


def print_projection_table(gpu_counts: Sequence[int] = (8, 16, 32, 64, 128, 256)) -> None:
    """GPT-2 small on assumed hardware. Nothing here is measured."""
    parameter_count, flops, hop_latency = 124e6, 300e12, 5e-6
    total_bytes = 4 * parameter_count

    def predict_row(gpu_count: int) -> list[str]:
        link_bandwidth = 300e9 if gpu_count <= 8 else 40e9
        network = NetworkProfile(
            2 * (gpu_count - 1) * hop_latency, link_bandwidth * gpu_count / (2 * (gpu_count - 1))
        )
        block_bytes = network.get_block_bytes(int(total_bytes), gpu_count)
        communication = predict_communication_seconds(
            network, total_bytes, total_bytes / (block_bytes * gpu_count)
        )
        cells = [f"{gpu_count}", f"{block_bytes / 2**20:.1f} MiB", format_duration(communication)]
        for token_count in (2**14, 2**17):
            compute = 6 * parameter_count * token_count / flops
            total = compute + communication
            cells.append(f"{format_duration(total)}, {compute / total:.0%}")
        return cells

    header = ["GPUs", "Block", "Communication", "16,384 tokens per GPU", "131,072 tokens per GPU"]
    print_table(
        "Projected step and efficiency, without overlap", header, map(predict_row, gpu_counts)
    )


TABLES = {
    "ranks": print_world_size_table,
    "batch": print_batch_size_table,
    "weak": print_weak_scaling_table,
    "strategies": print_strategy_table,
    "blocks": print_block_size_table,
    "model": print_cost_model_table,
    "projection": print_projection_table,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", nargs="?", choices=TABLES, help="by default, all")
    parser.add_argument("values", nargs="*", type=int, help="values of the table's first column")
    arguments = parser.parse_args()
    if arguments.table is None:
        for table in TABLES.values():
            table()
    elif arguments.values:
        TABLES[arguments.table](arguments.values)
    else:
        TABLES[arguments.table]()


if __name__ == "__main__":
    main()
