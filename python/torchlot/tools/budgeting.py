"""Converts between a privacy budget and a noise multiplier, and reports each stream's epsilon."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

from torchlot import accounting
from torchlot._core import validate_delta, validate_integer
from torchlot.data import PoissonSampler
from torchlot.tools.reports import Report, format_stream_label, format_table

# Each takes the accountant up to a second or two.
MAX_DISTINCT_STREAMS = 100


@dataclass(frozen=True)
class StreamBudget:
    name: str | None
    size: int
    rate: float
    cap: int | None
    epsilon: float


@dataclass(frozen=True)
class Budget(Report):
    """A run's noise multiplier and privacy cost. `epsilon` is that of the worst stream."""

    epsilon: float
    delta: float
    noise_multiplier: float
    steps: int
    worst_stream: int
    streams: list[StreamBudget]

    def __str__(self) -> str:
        worst_label = format_stream_label(self.streams[self.worst_stream].name, self.worst_stream)
        return (
            f"noise multiplier {self.noise_multiplier:.5g} over {self.steps:,} steps gives epsilon "
            f"{self.epsilon:.4g} at delta {self.delta:g}, set by {worst_label}\n\n"
            + format_table(self._format_rows())
        )

    def _format_rows(self) -> Iterator[list[str]]:
        yield ["stream", "size", "rate", "cap", "epsilon"]
        for index, stream in enumerate(self.streams):
            yield [
                format_stream_label(stream.name, index),
                f"{stream.size:,}",
                f"{stream.rate:.4g}",
                "-" if stream.cap is None else f"{stream.cap:,}",
                f"{stream.epsilon:.4g}",
            ]


def budget(
    sampler: PoissonSampler,
    *,
    delta: float,
    epsilon: float | None = None,
    noise_multiplier: float | None = None,
    steps: int | None = None,
) -> Budget:
    """Each stream's epsilon after `steps` or one epoch, given `epsilon` or `noise_multiplier`."""
    events = accounting.get_privacy_events(sampler, 0)
    delta = validate_delta(delta)
    steps = validate_integer(
        "steps", len(sampler) if steps is None else steps, 1, accounting.MAX_STEPS
    )
    normalized_events = [event.normalize_event() for event in events]
    distinct_events = set(normalized_events)
    if len(distinct_events) > MAX_DISTINCT_STREAMS:
        raise ValueError(
            f"the sampler has {len(distinct_events):,} streams that differ in rate or cap, and the "
            f"report is limited to {MAX_DISTINCT_STREAMS}: merge some, or call "
            "torchlot.accounting.epsilon for single streams"
        )

    multiplier = accounting.resolve_noise_multiplier(
        sampler, epsilon, noise_multiplier, steps, delta
    )
    compute_epsilon = functools.partial(accounting.epsilon, sampler, multiplier, steps, delta)
    # The overall bound holds for every stream, and rounding could put a stream's own above it.
    max_epsilon = compute_epsilon()
    epsilons = {
        normalized: min(compute_epsilon(stream=normalized_events.index(normalized)), max_epsilon)
        for normalized in distinct_events
    }
    streams = [
        StreamBudget(stream.name, stream.size, event.rate, event.cap, epsilons[normalized])
        for stream, event, normalized in zip(
            sampler.streams, events, normalized_events, strict=True
        )
    ]
    worst_index = max(range(len(streams)), key=lambda index: streams[index].epsilon)
    return Budget(streams[worst_index].epsilon, delta, multiplier, steps, worst_index, streams)
