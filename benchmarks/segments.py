"""segment_reduce against torch, forward and backward, by reduction, width and segment length."""

import argparse
import itertools
import statistics
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

import torchlot
from timing import Action, format_duration, print_table, time_interleaved

BENCHMARKS = ["segment_reduce"]
ELEMENT_COUNT = 2**25
REDUCTIONS = ["sum", "mean", "prod", "min", "max", "norm", "logsumexp", "argmin", "argmax"]
WIDTHS = [1, 3, 48, 64, 1000]
CPU_WIDTHS = sorted([*WIDTHS, 8])
# An integer is the mean of an exponential distribution.
LENGTH_DISTRIBUTIONS: list[int | str] = [2, 8, 64, 4096, "heavy-tailed", "one segment"]


def create_offsets(row_count: int, distribution: int | str) -> Tensor:
    if distribution == "one segment":
        lengths = torch.ones(1)
    elif distribution == "heavy-tailed":
        lengths = torch.rand(max(row_count // 64, 1), dtype=torch.float64) ** (-1 / 1.1)
    else:
        lengths = torch.empty(max(row_count // distribution, 1), dtype=torch.float64).exponential_()
    ends = lengths.cumsum(0)
    boundaries = (ends[:-1] * (row_count / ends[-1])).long()
    return torch.cat([torch.tensor([0]), boundaries, torch.tensor([row_count])])


def reduce_with_torch(data: Tensor, offsets: Tensor, reduce: str) -> Tensor:
    """torch.segment_reduce, with the shortest composition for the reductions that it lacks."""

    def reduce_segments(values: Tensor, name: str) -> Tensor:
        return torch.segment_reduce(values, name, offsets=offsets, unsafe=True)

    if reduce == "norm":
        return reduce_segments(data.square(), "sum").sqrt()
    if reduce not in ("logsumexp", "argmin", "argmax"):
        return reduce_segments(data, reduce)
    extrema = reduce_segments(data.detach(), "min" if reduce == "argmin" else "max")
    row_extrema = extrema.repeat_interleave(offsets.diff(), 0, output_size=len(data))
    if reduce == "logsumexp":
        return reduce_segments((data - row_extrema).exp(), "sum").log() + extrema
    indices = torch.arange(len(data), dtype=torch.float64, device=data.device)
    indices = indices.view(-1, *[1] * (data.dim() - 1))
    return reduce_segments(torch.where(data == row_extrema, indices, torch.inf), "min")


def create_backward_action(result: Tensor, data: Tensor) -> Action:
    grad = torch.ones_like(result)
    return lambda: torch.autograd.grad(result, data, grad, retain_graph=True)


def create_data(width: int, element_count: int = ELEMENT_COUNT) -> Tensor:
    # Near 1, so that long products neither overflow nor become subnormal.
    return 1 + torch.randn(element_count // width, width).squeeze(1) / 1000


def time_case(
    data: Tensor, offsets: Tensor, reduce: str, *, backward: bool = False
) -> dict[str, float]:
    """Returns the seconds for torchlot, for torch, and for one read of the data."""
    actions: dict[str, Action] = {}
    for name, function in (("torchlot", torchlot.segment_reduce), ("torch", reduce_with_torch)):
        if backward:
            leaf = data.detach().requires_grad_()
            actions[name] = create_backward_action(function(leaf, offsets, reduce), leaf)
        else:
            actions[name] = lambda f=function: f(data, offsets, reduce)
    # In a virtual machine, the first calls can fault in huge pages slowly. The median skips them.
    round_count = 9 if backward else 5
    return time_interleaved(
        actions | {"read": data.sum}, seconds=0, warmup_count=0, min_round_count=round_count
    )


def measure_shape_rows() -> Iterator[list[str]]:
    for width in (1, 64):
        data = create_data(width)
        for distribution in LENGTH_DISTRIBUTIONS:
            offsets = create_offsets(len(data), distribution)
            forward, backward = (
                time_case(data, offsets, "sum", backward=is_backward)
                for is_backward in (False, True)
            )
            yield [
                str(width),
                str(distribution),
                format_duration(forward["torchlot"]),
                f"{forward['torch'] / forward['torchlot']:.1f}x",
                f"{forward['torchlot'] / forward['read']:.1f}",
                format_duration(backward["torchlot"]),
                f"{backward['torch'] / backward['torchlot']:.1f}x",
            ]


def measure_summary_rows(reductions: Sequence[str] = REDUCTIONS) -> Iterator[list[str]]:
    # Each reduction runs at every width and length distribution, but not in every combination.
    data = {width: create_data(width) for width in CPU_WIDTHS}
    for reduce in reductions:
        widths = itertools.islice(itertools.cycle(CPU_WIDTHS), REDUCTIONS.index(reduce), None)
        cases = [
            (data[width], create_offsets(len(data[width]), distribution))
            for distribution, width in zip(LENGTH_DISTRIBUTIONS, widths, strict=False)
        ]
        forward = [time_case(*case, reduce) for case in cases]
        backward = (
            [] if "arg" in reduce else [time_case(*case, reduce, backward=True) for case in cases]
        )
        yield [reduce, format_speedups(forward), format_speedups(backward)]


def measure_read_ratio(data: Tensor, offsets: Tensor, reduce: str) -> float:
    action = partial(torchlot.segment_reduce, data, offsets, reduce)
    times = time_interleaved(
        {"torchlot": action, "read": data.detach().sum}, seconds=0, min_round_count=9
    )
    return times["torchlot"] / times["read"]


def measure_read_rows() -> Iterator[list[str]]:
    data = [create_data(width) for width in CPU_WIDTHS]
    offsets_by_width = [
        [
            create_offsets(len(values), distribution)
            for distribution in LENGTH_DISTRIBUTIONS[LENGTH_DISTRIBUTIONS.index(64) :]
        ]
        for values in data
    ]
    # These reductions save extra state for the backward pass when the data requires a gradient.
    cases_with_grad = [(reduce, True) for reduce in ("prod", "min", "max")]
    for reduce, requires_grad in [(reduce, False) for reduce in REDUCTIONS] + cases_with_grad:
        max_ratios = [
            max(
                measure_read_ratio(values.requires_grad_(requires_grad), offsets, reduce)
                for offsets in offset_cases
            )
            for values, offset_cases in zip(data, offsets_by_width, strict=True)
        ]
        yield [
            reduce + ", for a gradient" * requires_grad,
            *(f"{ratio:.1f}" for ratio in max_ratios),
        ]


def format_speedups(cases: list[dict[str, float]]) -> str:
    ratios = [times["torch"] / times["torchlot"] for times in cases]
    return f"{statistics.geometric_mean(ratios):.1f}x, minimum {min(ratios):.1f}x" if ratios else ""


def print_report(_names: list[str]) -> None:
    print_table(
        "segment_reduce: the sum of 2^25 floats",
        ["Columns", "Mean length", "Forward", "Over torch", "In reads", "Backward", "Over torch"],
        measure_shape_rows(),
    )
    print_table(
        f"segment_reduce: every reduction, over those lengths and widths {CPU_WIDTHS}",
        ["Reduction", "Forward over torch", "Backward over torch"],
        measure_summary_rows(),
    )
    print_table(
        "segment_reduce: the forward pass in reads, at worst from mean length 64 up, by width",
        ["Reduction", *map(str, CPU_WIDTHS)],
        measure_read_rows(),
    )


def plot_throughput(path: Path) -> None:
    from matplotlib import pyplot

    lengths = [2**exponent for exponent in (0, 1, 2, 3, 4, 5, 6, 8, 10, 12, 15, 19)]
    figure, axes = pyplot.subplots(1, 2, figsize=(9, 3.4), sharey=True, layout="constrained")
    for axis, width in zip(axes, (1, 64), strict=True):
        data = create_data(width)
        times = [time_case(data, create_offsets(len(data), length), "sum") for length in lengths]
        for name, label, style in (
            ("torchlot", "torchlot", "o-"),
            ("torch", "torch.segment_reduce", "s-"),
            ("read", "one read (torch.sum)", "k:"),
        ):
            axis.plot(
                lengths, [data.nbytes / case[name] / 1e9 for case in times], style, label=label
            )
        axis.set(
            xscale="log",
            xlabel="Mean segment length",
            title=f"Sum of $2^{{25}}$ floats, width {width}",
        )
    axes[0].set(ylabel="Input read, GB/s", ylim=(0, None))
    figure.legend(
        *axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=3, frameon=False
    )
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Plots speed against segment length.")
    parser.add_argument("file", type=Path)
    plot_throughput(parser.parse_args().file)
