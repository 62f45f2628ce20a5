"""Data parallelism with ZeRO-1: each rank holds the optimizer state of its own blocks only."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from torchlot._core import WeightUpdater
from torchlot.parallel.optimizer_shard import OptimizerShard, supports_sharding
from torchlot.parallel.replicated import Replicated


class ShardedOptimizer(Replicated):
    """All-gathers updated weights instead of gradients.

    It falls back to the replicated update at any step where the optimizer cannot be sharded.
    """

    _updater: WeightUpdater

    def __init__(self, model: nn.Module, updater: WeightUpdater) -> None:
        super().__init__(model, updater)
        self._shard: OptimizerShard | None = None
        self._noisy_buckets: Iterator[list[Tensor]] = iter(())

    def gather_gradients(self, noisy_buckets: Iterator[list[Tensor]]) -> None:
        if self._shard is None:
            super().gather_gradients(noisy_buckets)
        else:
            self.is_update_in_progress = True
            self._noisy_buckets = noisy_buckets

    def apply_gradients(self, updater: WeightUpdater) -> None:
        if self._shard is None:
            super().apply_gradients(updater)
            return
        with self._fork_update_rng(), self.synchronize_on_exit("the optimizer's step"):
            gradients = torch.stack([block for (block,) in self._noisy_buckets])
            local_weights = self._shard.compute_updated_weights(updater, gradients)
            updater.finish_update()
        weights = self._gather_tensors(local_weights)
        self._coordinator.synchronize_ranks("gathering weights")
        for parameter, values in zip(self._parameters, weights, strict=True):
            parameter.detach().copy_(values)
        self.is_update_in_progress = False

    def gather_optimizer_state(self, updater: WeightUpdater) -> Any:
        if self._shard is None or self._shard.optimizer is not self._get_only_optimizer():
            return updater.get_optimizer_state()
        optimizer = self._shard.optimizer
        with self.synchronize_on_exit("state_dict() or save(), which every sharded rank must call"):
            self._validate_update_completed()
        local_state = optimizer.state
        optimizer.state = defaultdict(dict, self._shard.gather_state(self._communicator))
        try:
            return updater.get_optimizer_state()
        finally:
            optimizer.state = local_state

    def can_save_locally(self) -> bool:
        return self._shard is None and super().can_save_locally()

    def _describe_update(self) -> str:
        if self._get_update_mode() == "sharded":
            return "its own blocks"
        return "every parameter, since it cannot be sharded"

    def _get_update_mode(self) -> str:
        optimizer = self._get_only_optimizer()
        return "sharded" if optimizer and supports_sharding(optimizer) else "replicated"

    def _get_only_optimizer(self) -> torch.optim.Optimizer | None:
        optimizers = self._updater.optimizers
        return optimizers[0] if len(optimizers) == 1 else None

    def _build_buckets(self, parameters: list[Tensor]) -> None:
        if self._shard is not None:
            self._shard.optimizer.state.update(self._shard.gather_state(self._communicator))
        super()._build_buckets(parameters)
        assert self.layout is not None
        self._shard = (
            OptimizerShard(self._updater.optimizers[0], parameters, self.layout)
            if self._get_update_mode() == "sharded"
            else None
        )
