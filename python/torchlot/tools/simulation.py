"""Runs a sampler without data, and reports the mixture of its batches."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from torchlot._core import _C, validate_integer
from torchlot.data import StratifiedSampler, StreamSampler
from torchlot.tools.reports import Report, format_stream_label, format_table

MAX_WORK = 2_000_000_000  # of steps * (batch size + streams)
_WORK_BETWEEN_INTERRUPTS = 1_000_000


@dataclass(frozen=True)
class StreamOutcome:
    name: str | None
    size: int
    target_share: float
    share_by_tenth: list[float]
    drawn: int
    repeats: int  # occurrences of an example after its first
    never_seen: int
    shuffle_quality: float | None


@dataclass(frozen=True)
class WorstBatch:
    """The largest deviation of a stream's row count from its share of a batch."""

    step: int
    stream: int
    rows: int
    expected_rows: float


@dataclass(frozen=True)
class Simulation(Report):
    """A run's statistics over all ranks. A run of under ten steps has one "tenth" per step.

    Shuffle quality is the mean distance in storage between the examples of a stream's consecutive
    batches, divided by that of random pairs: about 1 for a full shuffle, and near 0 for reading
    in order. It is None where there is nothing to compare.
    """

    sampler: str
    batch_size: float
    steps: int
    world_size: int
    streams: list[StreamOutcome]
    worst_batch: WorstBatch
    worst_rank_batch: WorstBatch
    largest_drift: float  # of a stream's cumulative count from exact, in examples
    shuffle_quality_by_tenth: list[float | None]
    padding_multiple: int
    padding_waste: float  # the fraction of all rows that is padding
    shapes: list[int]

    def __str__(self) -> str:
        ranks = "1 rank" if self.world_size == 1 else f"{self.world_size:,} ranks"
        heading = f"{self.sampler}: {self.steps:,} steps of {self.batch_size:,.10g}, on {ranks}"
        return "\n\n".join(
            [
                heading,
                format_table(self._format_share_rows()),
                format_table(self._format_count_rows()),
                self._format_summary(),
            ]
        )

    def _label_streams(self) -> Iterator[tuple[str, StreamOutcome]]:
        return (
            (format_stream_label(stream.name, index), stream)
            for index, stream in enumerate(self.streams)
        )

    def _format_share_rows(self) -> Iterator[list[str]]:
        qualities = self.shuffle_quality_by_tenth
        part = "tenth" if len(qualities) == 10 else "step"
        yield [f"% by {part}", "target", *(str(index + 1) for index in range(len(qualities)))]
        for name, stream in self._label_streams():
            yield [name, *map(_format_percent, [stream.target_share, *stream.share_by_tenth])]
        yield ["(shuffle)", "1.00", *map(_format_quality, qualities)]

    def _format_count_rows(self) -> Iterator[list[str]]:
        yield ["examples", "size", "drawn", "repeats", "never seen", "shuffle"]
        for name, stream in self._label_streams():
            counts = stream.size, stream.drawn, stream.repeats, stream.never_seen
            yield [
                name,
                *(f"{count:,}" for count in counts),
                _format_quality(stream.shuffle_quality),
            ]

    def _format_summary(self) -> str:
        lines = {"worst batch": self._format_deviation(self.worst_batch)}
        if self.world_size > 1:
            lines["worst on a rank"] = self._format_deviation(self.worst_rank_batch)
        lines |= {
            "largest drift": f"{self.largest_drift:,.2f} examples from a stream's exact total",
            "padding waste": f"{self.padding_waste:.2%} of rows, at a multiple of "
            f"{self.padding_multiple:,}",
            "shapes": f"{len(self.shapes):,}, of {self.shapes[0]:,}"
            + (f" to {self.shapes[-1]:,} rows" if len(self.shapes) > 1 else " rows"),
            "shuffle": "1 is a full shuffle, and 0 is storage order",
        }
        return "\n".join(f"{name:<15}  {text}" for name, text in lines.items())

    def _format_deviation(self, deviation: WorstBatch) -> str:
        name = format_stream_label(self.streams[deviation.stream].name, deviation.stream)
        return (
            f"{name} has {deviation.rows:,} rows for a share of {deviation.expected_rows:,.2f}, "
            f"at step {deviation.step:,}"
        )


def simulate(
    sampler: StreamSampler,
    steps: int | None = None,
    *,
    padding_multiple: int | None = None,
    plot: str | os.PathLike[str] | None = None,
) -> Simulation:
    """Runs `sampler` from step 0 on all ranks, for `steps` or one epoch. Its position is unchanged.

    `plot` is the path for a plot of the mixture over time, beside a uniform shuffle. An unseeded
    `PoissonSampler` is simulated with another key, so that its own batches stay secret.
    """
    if not isinstance(sampler, StreamSampler):
        raise ValueError(
            f"sampler is a {type(sampler).__name__}: use a torchlot.StratifiedSampler or "
            "torchlot.PoissonSampler"
        )
    steps = len(sampler) if steps is None else validate_integer("steps", steps)
    padding_multiple = sampler.resolve_padding_multiple(padding_multiple)
    step_work = sampler.expected_batch_size + len(sampler.streams)
    if steps * step_work > MAX_WORK:
        max_steps = int(MAX_WORK // step_work)
        raise ValueError(
            f"{steps:,} steps are too many to simulate, since steps * (batch size + streams) is "
            f"limited to {MAX_WORK:,}: "
            + (f"set steps to {max_steps:,} or fewer" if max_steps else "use a smaller batch")
        )
    generator = sampler.create_simulation_generator()
    statistics = _C.SamplerStatistics(generator, steps, sampler.world_size, padding_multiple)
    method = sampler.method if isinstance(sampler, StratifiedSampler) else "poisson"
    if plot is not None:
        from torchlot.tools.plot import plot_mixture

        # This comes first, so that an invalid path does not waste a simulation.
        plot_mixture(sampler, generator, method, steps, plot)

    snapshots = _run_deciles(statistics, steps, int(_WORK_BETWEEN_INTERRUPTS // step_work) + 1)
    totals = statistics.get_totals()
    sampled_count = sum(counts.sampled_count for counts in snapshots[-1])
    return Simulation(
        sampler=method,
        batch_size=sampler.expected_batch_size,
        steps=steps,
        world_size=sampler.world_size,
        streams=list(_summarize_streams(sampler, snapshots, statistics.count_distinct())),
        worst_batch=_convert_deviation(totals.global_deviation),
        worst_rank_batch=_convert_deviation(totals.rank_deviation),
        largest_drift=totals.max_drift,
        shuffle_quality_by_tenth=[_compute_shuffle_quality(*pair) for pair in pairwise(snapshots)],
        padding_multiple=padding_multiple,
        padding_waste=totals.padding_row_count / (totals.padding_row_count + sampled_count),
        shapes=sorted(totals.padded_lengths),
    )


def _run_deciles(
    statistics: _C.SamplerStatistics, steps: int, chunk_steps: int
) -> list[list[_C.StreamCounts]]:
    """Returns the streams' counts at the start, and after each tenth of the steps."""
    part_count = min(steps, 10)
    snapshots = [statistics.get_totals().streams]
    for begin, end in pairwise(steps * part // part_count for part in range(part_count + 1)):
        for step in range(begin, end, chunk_steps):
            statistics.advance_to(min(step + chunk_steps, end))
        snapshots.append(statistics.get_totals().streams)
    return snapshots


def _summarize_streams(
    sampler: StreamSampler, snapshots: list[list[_C.StreamCounts]], distinct_counts: list[int]
) -> Iterator[StreamOutcome]:
    row_counts = [sum(counts.sampled_count for counts in snapshot) for snapshot in snapshots]
    decile_row_counts = [max(after - before, 1) for before, after in pairwise(row_counts)]
    for stream, share, counts, distinct_count in zip(
        sampler.streams, sampler.shares, zip(*snapshots, strict=True), distinct_counts, strict=True
    ):
        yield StreamOutcome(
            name=stream.name,
            size=stream.size,
            target_share=share,
            share_by_tenth=[
                (after.sampled_count - before.sampled_count) / total
                for (before, after), total in zip(pairwise(counts), decile_row_counts, strict=True)
            ],
            drawn=counts[-1].sampled_count,
            repeats=counts[-1].sampled_count - distinct_count,
            never_seen=stream.size - distinct_count,
            shuffle_quality=_compute_shuffle_quality(counts[:1], counts[-1:]),
        )


def _compute_shuffle_quality(
    before: Sequence[_C.StreamCounts], after: Sequence[_C.StreamCounts]
) -> float | None:
    pairs = list(zip(before, after, strict=True))
    pair_count = sum(end.pair_count - start.pair_count for start, end in pairs)
    distance_sum = sum(end.distance_sum - start.distance_sum for start, end in pairs)
    return distance_sum / pair_count if pair_count else None


def _convert_deviation(deviation: _C.MaxDeviation) -> WorstBatch:
    return WorstBatch(
        deviation.step, deviation.stream, deviation.row_count, deviation.expected_row_count
    )


def _format_percent(share: float) -> str:
    return f"{100 * share:.1g}" if 0 < share < 1e-4 else f"{100 * share:.2f}"


def _format_quality(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}"
