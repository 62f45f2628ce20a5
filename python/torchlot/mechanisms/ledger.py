"""The record of every private step that has contributed to a model."""

import secrets
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

from torchlot._core import validate_integer, validate_positive
from torchlot.accounting import SampledGaussianEvent, find_worst_stream


def create_run_id() -> str:
    return secrets.token_hex(8)


@dataclass
class Ledger:
    """Step counts and per-stream privacy events, by run. A run is one engine in one process.

    A run's count only increases. Two ledgers therefore merge by taking each run's larger count,
    and no step is lost or counted twice, in whatever order checkpoints are loaded.
    """

    events: dict[str, list[SampledGaussianEvent]] = field(default_factory=dict)
    steps: Counter[str] = field(default_factory=Counter)

    def merge_with(self, other: "Ledger") -> "Ledger":
        """Returns a new ledger."""
        return Ledger(other.events | self.events, self.steps | other.steps)

    def add_steps(self, run_id: str, step_count: int) -> "Ledger":
        """Returns a new ledger."""
        return Ledger(self.events, self.steps + Counter({run_id: step_count}))

    def compute_epsilon(self, stream_indices: list[int], delta: float) -> float:
        """Returns the largest epsilon among these streams."""
        if not self.steps:
            return 0.0
        groups = self._group_runs()
        by_group = [map(events.__getitem__, stream_indices) for events, _ in groups]
        step_counts = [sum(runs.values()) for _, runs in groups]
        return find_worst_stream(zip(*by_group, strict=True), step_counts, delta)[0]

    def to_state(self) -> list[dict[str, Any]]:
        """Runs with equal events share an entry. Its `runs` then divides its `steps` among them."""
        return [
            {
                "run": next(iter(runs)),
                "steps": sum(runs.values()),
                "streams": [event._asdict() for event in events],
                **({"runs": runs} if len(runs) > 1 else {}),
            }
            for events, runs in self._group_runs()
        ]

    @staticmethod
    def from_state(state: list[dict[str, Any]], stream_count: int) -> "Ledger":
        """Rejects entries that would understate epsilon."""
        ledger = Ledger()
        for entry in state:
            runs = entry.get("runs", {entry["run"]: entry["steps"]})
            events = [SampledGaussianEvent(**fields) for fields in entry["streams"]]
            if runs.keys() & ledger.steps.keys() or len(events) != stream_count:
                raise ValueError(
                    f"the ledger's run {entry['run']!r} is duplicated, or lacks {stream_count} "
                    "streams"
                )
            for event in events:
                for name in ("rate", "noise_multiplier"):
                    validate_positive(f"the ledger's {name}", getattr(event, name), allow_zero=True)
            for run_id, count in runs.items():
                ledger.events[run_id] = events
                ledger.steps[run_id] = validate_integer("the ledger's steps", count, minimum=0)
            if sum(runs.values()) != entry["steps"]:
                raise ValueError(f"the ledger's steps is {entry['steps']}, but its runs are {runs}")
        return ledger

    def _group_runs(self) -> list[tuple[list[SampledGaussianEvent], dict[str, int]]]:
        """Returns each distinct list of events, with the step counts of its runs."""
        groups: list[tuple[list[SampledGaussianEvent], dict[str, int]]] = []
        for run_id, count in self.steps.items():
            events = self.events[run_id]
            runs = next((runs for other, runs in groups if other == events), {})
            if not runs:
                groups.append((events, runs))
            runs[run_id] = count
        return groups
