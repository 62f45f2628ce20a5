"""Times the CUDA operators against CUB, torch and a copy. `make gpu-check` runs this."""

import ctypes
import math
import sys
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

import torchlot
from clipping_shapes import CLIPPING_SHAPES, compute_reference_clipped_sum
from segments import (
    LENGTH_DISTRIBUTIONS,
    REDUCTIONS,
    WIDTHS,
    create_backward_action,
    create_data,
    create_offsets,
    reduce_with_torch,
)
from timing import Action, format_duration, print_table, time_interleaved

ELEMENT_COUNT = 2**26
SECONDS_PER_SYNCHRONIZATION = 0.01


def time_on_gpu(actions: dict[str, Action]) -> dict[str, float]:
    """Returns seconds per call, with launches. Fast calls are batched between synchronizations."""

    def time_repeated(call_counts: dict[str, int], round_count: int) -> dict[str, float]:
        def run_and_synchronize(action: Action, call_count: int) -> None:
            for _ in range(call_count):
                action()
            torch.cuda.synchronize()

        rounds = {
            name: partial(run_and_synchronize, actions[name], call_counts[name])
            for name in call_counts
        }
        times = time_interleaved(rounds, seconds=0, warmup_count=1, min_round_count=round_count)
        return {name: times[name] / call_counts[name] for name in call_counts}

    estimates = time_repeated(dict.fromkeys(actions, 1), round_count=1)
    return time_repeated(
        {name: math.ceil(SECONDS_PER_SYNCHRONIZATION / estimates[name]) for name in estimates},
        round_count=3,
    )


def measure_copy_bandwidth() -> float:
    source, destination = torch.empty(2, ELEMENT_COUNT, device="cuda")
    return 2 * source.nbytes / time_on_gpu({"copy": lambda: destination.copy_(source)})["copy"]


def create_cub_action(library: ctypes.CDLL, data: Tensor, offsets: Tensor) -> Action:
    sums, size = data.new_empty(len(offsets) - 1), ctypes.c_size_t()

    def call_cub(scratch: int) -> None:
        pointer = ctypes.c_void_p
        status = library.cub_segment_sum(
            pointer(scratch),
            ctypes.byref(size),
            pointer(data.data_ptr()),
            pointer(sums.data_ptr()),
            ctypes.c_int64(len(sums)),
            pointer(offsets.data_ptr()),
            pointer(torch.cuda.current_stream().cuda_stream),
        )
        if status != 0:
            raise RuntimeError(f"CUB failed with CUDA error {status}")

    call_cub(0)
    scratch = torch.empty(size.value, dtype=torch.uint8, device="cuda")
    return lambda: call_cub(scratch.data_ptr())


def measure_row(
    name: str, moved_bytes: int, actions: dict[str, Action], bandwidth: float
) -> list[str]:
    times = time_on_gpu(actions)
    speedups = [
        f"{times[peer] / times['torchlot']:.1f}x" if peer in times else ""
        for peer in ("cub", "torch")
    ]
    return [
        name,
        format_duration(times["torchlot"]),
        f"{moved_bytes / times['torchlot'] / bandwidth:.0%}",
        *speedups,
    ]


def measure_segment_rows(
    library: ctypes.CDLL, data: Tensor, distribution: int | str, reduce: str, bandwidth: float
) -> Iterator[list[str]]:
    with data.device:
        offsets = create_offsets(len(data), distribution)
    leaf = data.detach().requires_grad_()
    result = torchlot.segment_reduce(leaf, offsets, reduce)
    name = f"{reduce}, {list(data.shape)}, length {distribution}"
    moved_bytes = data.nbytes + offsets.nbytes + result.nbytes
    actions: dict[str, Action] = {
        "torchlot": lambda: torchlot.segment_reduce(data, offsets, reduce)
    }
    # torch assigns one thread per segment and column, which takes seconds on a single segment.
    if distribution != "one segment" or data.dim() == 1:
        actions["torch"] = lambda: reduce_with_torch(data, offsets, reduce)
    if reduce == "sum" and data.dim() == 1:
        actions["cub"] = create_cub_action(library, data, offsets)
    yield measure_row(name, moved_bytes, actions, bandwidth)
    if result.requires_grad:
        moved_bytes += 0 if reduce in ("sum", "mean") else data.nbytes + result.nbytes
        moved_bytes += result.nbytes if reduce in ("prod", "min", "max") else 0
        yield measure_row(
            f"{name}, backward",
            moved_bytes,
            {"torchlot": create_backward_action(result, leaf)},
            bandwidth,
        )


def measure_rows(library: ctypes.CDLL, bandwidth: float) -> Iterator[list[str]]:
    for width in WIDTHS:
        with torch.device("cuda"):
            data = create_data(width, ELEMENT_COUNT)
        for distribution in LENGTH_DISTRIBUTIONS:
            yield from measure_segment_rows(library, data, distribution, "sum", bandwidth)
        for reduce in REDUCTIONS[1:] if width in (1, 64) else []:
            yield from measure_segment_rows(library, data, 64, reduce, bandwidth)
    for example_count, widths in CLIPPING_SHAPES:
        grads = [torch.randn(example_count, width, device="cuda") for width in widths]
        size = sum(grad.nbytes for grad in grads)
        actions = {
            "torchlot": lambda g=grads: torchlot.clipped_sum(g, 1.0),
            "torch": lambda g=grads: compute_reference_clipped_sum(g),
        }
        yield measure_row(
            f"clipped_sum, {size >> 20} MiB in {len(grads)}", 2 * size, actions, bandwidth
        )
    values, noise = torch.zeros(ELEMENT_COUNT, device="cuda"), torchlot.GaussianNoise()
    actions = {
        "torchlot": lambda: noise.add_([values], 1.0),
        "torch": lambda: values.add_(torch.randn_like(values)),
    }
    yield measure_row("noise on 2^26 floats", 2 * values.nbytes, actions, bandwidth)


if __name__ == "__main__":
    bandwidth = measure_copy_bandwidth()
    print_table(
        f"{torch.cuda.get_device_name()}, which copies at {bandwidth / 1e9:.0f} GB/s",
        ["Case", "torchlot", "Of copy bandwidth", "Over CUB", "Over torch"],
        measure_rows(ctypes.CDLL(sys.argv[1]), bandwidth),
    )
