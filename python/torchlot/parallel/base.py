"""The interface of a parallel strategy."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from torchlot._core import (
    GradientShard,
    GradientSink,
    LossFunction,
    Parameters,
    RngManager,
    WeightUpdater,
)
from torchlot.data import DataLoader
from torchlot.parallel.coordinator import Fingerprint, SyncPoint

# Passes the local clipped sums to its argument, or returns them if that is None.
SumFunction = Callable[[GradientSink | None], list[Tensor]]


class RunContext(NamedTuple):
    """The parts of an engine that a strategy reads."""

    loader: DataLoader
    rng_manager: RngManager
    device: torch.device
    block_bytes: int | None
    is_seeded: bool
    get_fingerprint: Callable[[], Fingerprint]


class ParallelStrategy(Protocol):
    """Every rank must call the same methods in the same order, except where noted."""

    rank: int | None  # None in a single process
    is_update_in_progress: bool

    def synchronize_on_exit(self, label: str) -> AbstractContextManager[SyncPoint]:
        """The ranks synchronize when the block ends. An exception on one is raised on all."""

    def prepare_model(self, context: RunContext, loss_fn: LossFunction) -> LossFunction:
        """Validates the model without any collective, and returns the loss function to run."""

    def start_run(self, run_id: str) -> str:
        """Gives every rank the RNG seed of rank 0, and returns the `run_id` of rank 0."""

    def broadcast_model_state(self) -> None:
        """Compares the ranks' settings, and gives every rank the weights of rank 0."""

    def begin_step(self, step: int, select_parameters: Callable[[], Parameters]) -> Parameters:
        """Returns `select_parameters()`, once the ranks are known to hold the same state."""

    def reduce_gradients(self, compute_sums: SumFunction) -> GradientShard:
        """Sums the ranks' clipped sums. If `compute_sums` raises on any rank, every rank raises."""

    def gather_gradients(self, noisy_buckets: Iterator[list[Tensor]]) -> None:
        """Sets the parameters' `.grad`, or retains the buckets for a sharded `apply_gradients`."""

    def apply_gradients(self, updater: WeightUpdater) -> None:
        """Steps the optimizer and the scheduler."""

    def gather_optimizer_state(self, updater: WeightUpdater) -> Any:
        """Returns the optimizer's `state_dict()` as a single process would have it."""

    # These issue no collective.

    def abort_communication(self) -> None:
        """Fails all later collectives, after this rank has left a call that others are still in."""

    def can_save_collectively(self, error: BaseException) -> bool:
        """Whether every rank has raised `error` from the same call, with no update in progress."""

    def can_save_locally(self) -> bool:
        """Whether this rank holds a complete and consistent optimizer state."""

    def describe_strategy(self) -> list[str]:
        """Returns the lines that `explain()` adds."""
