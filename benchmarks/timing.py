"""Interleaved timing, and Markdown tables."""

import statistics
import time
from collections.abc import Callable, Iterable, Sequence

Action = Callable[[], object]
Row = list[str]


def time_interleaved(
    actions: dict[str, Action],
    seconds: float = 3,
    warmup_count: int = 2,
    calls_per_round: int = 1,
    min_round_count: int = 5,
) -> dict[str, float]:
    """Returns each action's median seconds per call.

    The actions alternate, so that a drift in the machine's speed affects all of them equally. A
    `calls_per_round` above 1 averages over batches of different sizes.
    """
    for action in actions.values():
        for _ in range(warmup_count):
            action()
    samples: dict[str, list[float]] = {name: [] for name in actions}
    deadline = time.perf_counter() + seconds
    while time.perf_counter() < deadline or min(map(len, samples.values())) < min_round_count:
        for name, action in actions.items():
            start = time.perf_counter()
            for _ in range(calls_per_round):
                action()
            samples[name].append((time.perf_counter() - start) / calls_per_round)
    return {name: statistics.median(times) for name, times in samples.items()}


def time_action(action: Action, seconds: float, calls_per_round: int = 1) -> float:
    return time_interleaved({"action": action}, seconds, calls_per_round=calls_per_round)["action"]


def format_duration(seconds: float) -> str:
    if seconds >= 2:
        return f"{seconds:.1f} s"
    return f"{seconds * 1e6:.1f} µs" if seconds < 1e-3 else f"{seconds * 1e3:.1f} ms"


def format_status(is_target_met: bool) -> str:
    return "met" if is_target_met else "missed"


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints each row as soon as `rows` yields it."""
    print(f"\n{title}\n")
    for row in (header, ["---"] * len(header)):
        print("|", " | ".join(row), "|")
    for row in rows:
        print("|", " | ".join(row), "|", flush=True)
