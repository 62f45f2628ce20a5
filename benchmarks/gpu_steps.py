"""Times a private step over a plain step on a GPU, by the wall clock and per real example.

Both use fused AdamW and load their batches from one dataset in host memory. Private batches are
Poisson samples, and plain batches have a fixed size. Peak memory includes weights, optimizer state,
gradients and activations, at the expected batch size.
"""

import argparse
import gc
import multiprocessing
import statistics
import sys
import time
import traceback
import warnings
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from torch.utils.data import TensorDataset

import gpu_loops
from gpu_loops import PrivateLoop
from gpu_profiles import profile_steps
from gpu_workloads import GPU_WORKLOADS, UNTUNED_GPU_WORKLOADS, GpuWorkload
from timing import Action, format_status, print_table

ALL_WORKLOADS = GPU_WORKLOADS | UNTUNED_GPU_WORKLOADS
ROUND_SECONDS = 0.15
MIN_STEPS_PER_ROUND = 2
MIN_ROUND_COUNT = 3
# From this step on, the trainer validates at its steady rate of one step in 128.
STEADY_STATE_STEP = 65
HEADER = [
    "Workload",
    "Batch",
    "Precision",
    "Plain ms",
    "Opacus",
    "torchlot",
    "Target",
    "Plain GiB",
    "Peak memory",
]


class Result(NamedTuple):
    plain_seconds: float
    time_ratio: float
    opacus_ratio: float | None
    plain_bytes: int
    private_bytes: int


def time_steps(step: Action, step_count: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(step_count):
        step()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def measure_peak_bytes(step: Action) -> int:
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    step()
    return torch.cuda.max_memory_allocated()


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def time_both_loops(
    plain_step: Action, loop: PrivateLoop, steps_per_round: int, seconds: float
) -> tuple[float, float]:
    """Returns the seconds per plain step and the seconds per real private example.

    Before `STEADY_STATE_STEP`, a round counts as warm-up if it runs validation or is the first to
    use a batch size, which cuDNN plans for. A long run pays those costs only at its start.
    """
    plain_seconds = private_seconds = 0.0
    round_count = example_count = 0
    while round_count < MIN_ROUND_COUNT or plain_seconds + private_seconds < seconds:
        is_steady = loop.trainer.steps_taken >= STEADY_STATE_STEP
        batch_sizes = loop.get_next_batch_sizes(steps_per_round)
        earlier_row_counts = loop.forward_row_counts.copy()
        elapsed = time_steps(loop.trainer.step, steps_per_round)
        row_counts = loop.forward_row_counts[len(earlier_row_counts) :]
        has_validated = len(row_counts) > loop.count_microbatches(batch_sizes)
        if is_steady or (not has_validated and set(row_counts) <= set(earlier_row_counts)):
            private_seconds += elapsed
            example_count += sum(batch_sizes)
            plain_seconds += time_steps(plain_step, steps_per_round)
            round_count += 1
    return plain_seconds / (round_count * steps_per_round), private_seconds / example_count


def time_opacus(workload: GpuWorkload, dataset: TensorDataset, step_count: int) -> float | None:
    """Returns the seconds per step of its faster mode, or None if neither mode runs."""
    times = []
    for mode in ("ghost", "hooks"):
        try:
            step = gpu_loops.create_opacus_step(workload, dataset, mode)
            time_steps(step, 2)
            times.append(min(time_steps(step, step_count) for _ in range(2)) / step_count)
        except Exception as error:
            print(f"Opacus, {mode} mode: {error!r:.150}", file=sys.stderr)
        step = None
        release_memory()
    return min(times, default=None)


def measure_workload(name: str, options: argparse.Namespace) -> Result:
    warnings.simplefilter("ignore")  # Opacus warns about its hooks and its insecure noise
    workload = ALL_WORKLOADS[name]
    release_memory()
    torch.backends.cuda.matmul.allow_tf32 = workload.precision == "tf32"
    dataset = gpu_loops.create_dataset(workload)
    # The loops share the model and the optimizer, since two copies of the largest do not fit.
    model = gpu_loops.create_model(workload)
    optimizer = gpu_loops.create_optimizer(model)
    plain_step = gpu_loops.create_plain_step(workload, dataset, model, optimizer)
    time_steps(plain_step, 2)
    plain_bytes = measure_peak_bytes(plain_step)  # before the trainer has allocated anything
    steps_per_round = max(round(ROUND_SECONDS / time_steps(plain_step, 1)), MIN_STEPS_PER_ROUND)

    loop = PrivateLoop(workload, dataset, model, optimizer)
    loop.trainer.step()
    gc.freeze()  # a full collection over the imported libraries takes longer than a round
    plain_seconds, example_seconds = time_both_loops(
        plain_step, loop, steps_per_round, options.seconds
    )
    gc.unfreeze()
    time_ratio = example_seconds * workload.batch_size / plain_seconds
    private_bytes = loop.measure_typical_step(measure_peak_bytes)
    if options.profile:
        with (options.profile / "profiles.txt").open("a") as file:
            print(f"=== {name}: {plain_seconds * 1000:.2f} ms, ratio {time_ratio:.2f}\n", file=file)
            print(profile_steps(plain_step, loop), end="\n\n", file=file)

    opacus_ratio = None
    if options.opacus:
        del model, optimizer, plain_step, loop
        release_memory()
        opacus_seconds = time_opacus(workload, dataset, steps_per_round)
        opacus_ratio = opacus_seconds and opacus_seconds / plain_seconds
    return Result(plain_seconds, time_ratio, opacus_ratio, plain_bytes, private_bytes)


def format_result(result: Result, target: float) -> list[str]:
    return [
        f"{result.plain_seconds * 1000:.1f}",
        f"{result.opacus_ratio:.2f}" if result.opacus_ratio else "-",
        f"{result.time_ratio:.2f}",
        f"{target:.2f}, {format_status(result.time_ratio <= target)}",
        f"{result.plain_bytes / 2**30:.2f}",
        f"{result.private_bytes / result.plain_bytes:.2f}",
    ]


def create_worker() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def generate_rows(
    names: list[str], options: argparse.Namespace, results: dict[str, Result]
) -> Iterator[list[str]]:
    """Measures in a worker process, which is replaced on failure: a CUDA error is sticky."""
    worker = create_worker()
    for name in names:
        workload, start = ALL_WORKLOADS[name], time.perf_counter()
        try:
            results[name] = worker.submit(measure_workload, name, options).result()
            cells = format_result(results[name], workload.target)
        except Exception as error:
            traceback.print_exc()
            cells = ["-", "-", type(error).__name__, f"{workload.target:.2f}", "-", "-"]
            worker.shutdown()
            worker = create_worker()
        if options.verbose:
            print(f"{name} took {time.perf_counter() - start:.1f} s", file=sys.stderr)
        yield [workload.description, f"{workload.batch_size:,}", workload.precision, *cells]
    worker.shutdown()
    if results:
        ratio = statistics.geometric_mean(result.time_ratio for result in results.values())
        target = statistics.geometric_mean(ALL_WORKLOADS[name].target for name in results)
        label = f"Geometric mean of {len(results)}"
        yield [label, "", "", "", "", f"{ratio:.2f}", f"{target:.2f}", "", ""]


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=", ".join(ALL_WORKLOADS))
    parser.add_argument("--untuned", action="store_true", help="run the untuned workloads")
    parser.add_argument("--seconds", type=float, default=1.5, help="timed seconds per workload")
    parser.add_argument("--opacus", action="store_true", help="also time Opacus")
    parser.add_argument("--verbose", action="store_true", help="print each workload's duration")
    parser.add_argument(
        "--profile",
        type=Path,
        metavar="DIRECTORY",
        help="append kernel and Python profiles to DIRECTORY/profiles.txt; the profiler slows the "
        "launches of later workloads, so report times from a run without it",
    )
    options = parser.parse_args()
    if unknown := set(options.names) - set(ALL_WORKLOADS):
        parser.error(f"unknown workloads {sorted(unknown)}: choose from {list(ALL_WORKLOADS)}")
    return options


def main() -> None:
    options = parse_options()
    names = [*options.names, *(UNTUNED_GPU_WORKLOADS if options.untuned else [])]
    names = list(dict.fromkeys(names or GPU_WORKLOADS))
    if options.profile:
        options.profile.mkdir(parents=True, exist_ok=True)
    results: dict[str, Result] = {}
    hardware = f"{torch.cuda.get_device_name()}, torch {torch.__version__}"
    print_table(
        f"A private step, in plain steps: {hardware}",
        HEADER,
        generate_rows(names, options, results),
    )
    sys.exit(len(results) < len(names))


if __name__ == "__main__":
    main()
