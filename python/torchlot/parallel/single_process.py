"""The identity strategy, for training outside a process group."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from torch import Tensor

from torchlot._core import GradientShard, LossFunction, Parameters, WeightUpdater, set_gradients
from torchlot.parallel.base import ParallelStrategy, RunContext, SumFunction
from torchlot.parallel.coordinator import SyncPoint


class SingleProcess(ParallelStrategy):
    rank = None
    is_update_in_progress = False

    def synchronize_on_exit(self, label: str) -> AbstractContextManager[SyncPoint]:
        return nullcontext(SyncPoint())

    def prepare_model(self, context: RunContext, loss_fn: LossFunction) -> LossFunction:
        return loss_fn

    def start_run(self, run_id: str) -> str:
        return run_id

    def broadcast_model_state(self) -> None:
        pass

    def begin_step(self, step: int, select_parameters: Callable[[], Parameters]) -> Parameters:
        self._parameters = select_parameters()
        return self._parameters

    def reduce_gradients(self, compute_sums: SumFunction) -> GradientShard:
        return GradientShard([compute_sums(None)])

    def gather_gradients(self, noisy_buckets: Iterator[list[Tensor]]) -> None:
        (gradients,) = noisy_buckets
        set_gradients(self._parameters.values(), gradients)

    def apply_gradients(self, updater: WeightUpdater) -> None:
        updater.step_optimizer(self._parameters.values())
        updater.finish_update()

    def gather_optimizer_state(self, updater: WeightUpdater) -> Any:
        return updater.get_optimizer_state()

    def abort_communication(self) -> None:
        pass

    def can_save_collectively(self, error: BaseException) -> bool:
        return True

    def can_save_locally(self) -> bool:
        return True

    def describe_strategy(self) -> list[str]:
        return []
