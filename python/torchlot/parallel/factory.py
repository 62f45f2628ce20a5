"""Selects the parallel strategy."""

from torch import nn

from torchlot._core import WeightUpdater, get_rank_and_world_size
from torchlot.parallel.base import ParallelStrategy
from torchlot.parallel.replicated import Replicated
from torchlot.parallel.sharded_optimizer import ShardedOptimizer
from torchlot.parallel.single_process import SingleProcess

UPDATE_MODES = ("replicated", "sharded")


def create_strategy(
    model: nn.Module, updater: WeightUpdater | None = None, update: str = "replicated"
) -> ParallelStrategy:
    """Validates nothing: the caller does that under `synchronize_on_exit`, so all ranks raise."""
    if not _is_distributed():
        return SingleProcess()
    if updater is not None and update == "sharded":
        return ShardedOptimizer(model, updater)
    return Replicated(model, updater)


def _is_distributed() -> bool:
    return get_rank_and_world_size()[1] > 1
