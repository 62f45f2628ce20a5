"""`DPTrainer`: a `PrivacyEngine` with an optimizer, a fit loop and checkpoints."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from torch import nn
from torch.optim import Optimizer

from torchlot._core import LossFunction, WeightUpdater
from torchlot.data import DataLoader
from torchlot.engine import PrivacyEngine, validate_argument_types
from torchlot.parallel import UPDATE_MODES, create_strategy
from torchlot.training.checkpoint_format import TrainingState, validate_extra_state
from torchlot.training.checkpoint_manager import CheckpointManager
from torchlot.training.fit_loop import FitLoop
from torchlot.training.interrupts import InterruptHandler
from torchlot.training.malloc import MemoryRetention


class DPTrainer:
    """Trains `model` with DP-SGD. Neither the model nor the optimizer is wrapped.

    It trains the optimizer's parameters that require a gradient. `PrivacyEngine` documents the
    guarantee and the privacy arguments. `optimizer` and `scheduler` may be lists. `extra_state`
    names other objects with `state_dict()` and `load_state_dict()`, which checkpoints include.

    In a process group, every rank creates the same trainer and makes the same calls, and together
    they compute the update of a single process. With `update="sharded"`, each rank holds only its
    shard of the optimizer's state.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        loss_fn: LossFunction,
        loader: DataLoader,
        *,
        max_grad_norm: float,
        delta: float,
        epsilon: float | None = None,
        noise_multiplier: float | None = None,
        epochs: float = 1,
        microbatch_size: int | None = None,
        scheduler: Any = None,
        seed: int | None = None,
        update: str = "replicated",
        block_bytes: int | None = None,
        extra_state: Mapping[str, Any] | None = None,
    ) -> None:
        self._updater = updater = WeightUpdater(optimizer, scheduler)
        self._strategy = strategy = create_strategy(model, updater, update)
        with strategy.synchronize_on_exit("DPTrainer()"):
            validate_argument_types(model, loss_fn, loader)
            updater.validate_arguments()
            extra_objects = {} if extra_state is None else validate_extra_state(extra_state)
            if update not in UPDATE_MODES:
                raise ValueError(f"update is {update!r}: use one of {UPDATE_MODES}")
        self._engine = engine = PrivacyEngine(
            model,
            loss_fn,
            loader,
            max_grad_norm=max_grad_norm,
            delta=delta,
            epsilon=epsilon,
            noise_multiplier=noise_multiplier,
            epochs=epochs,
            microbatch_size=microbatch_size,
            parameters=updater.get_parameters,
            seed=seed,
            block_bytes=block_bytes,
            strategy=strategy,
        )
        self._interrupts = InterruptHandler(strategy.abort_communication)
        training_state = TrainingState(model, updater, extra_objects)
        self._checkpoints = CheckpointManager(engine, training_state, strategy, self._interrupts)
        self._fit_loop = FitLoop(engine, updater, strategy, self._checkpoints, self._interrupts)
        self._retention = MemoryRetention(is_enabled=engine.device.type == "cpu")

    @property
    def engine(self) -> PrivacyEngine:
        return self._engine

    @property
    def model(self) -> nn.Module:
        return self._engine.model

    @property
    def optimizer(self) -> Any:
        """The optimizer, or the list of optimizers, as it was given."""
        return self._updater.optimizer

    @optimizer.setter
    def optimizer(self, optimizer: Optimizer | Sequence[Optimizer]) -> None:
        self._updater.optimizer = optimizer

    @property
    def scheduler(self) -> Any:
        return self._updater.scheduler

    @scheduler.setter
    def scheduler(self, scheduler: Any) -> None:
        self._updater.scheduler = scheduler

    @property
    def loader(self) -> DataLoader:
        return self._engine.loader

    @property
    def max_grad_norm(self) -> float:
        return self._engine.max_grad_norm

    @property
    def noise_multiplier(self) -> float:
        return self._engine.noise_multiplier

    @property
    def steps_taken(self) -> int:
        """The steps in the ledger. Loading an earlier checkpoint does not lower it."""
        return self._engine.steps_taken

    @property
    def planned_steps(self) -> int:
        return self._engine.planned_steps

    def step(self) -> None:
        """Samples a batch, and gives the optimizer (clipped sum + noise) / expected batch size."""
        step_count = self._engine.steps_taken
        self._retention.retain_memory()
        # Once the ledger has recorded the step, no SIGINT may prevent its update.
        self._interrupts.defer_interrupt(
            lambda: self._checkpoints.guard_mutation("step()", self._run_step),
            is_blocked=lambda: self._engine.steps_taken != step_count,
        )
        if step_count + 1 == self._engine.planned_steps:
            self._retention.release_memory()

    def fit(
        self,
        callback: Callable[["DPTrainer"], object] | None = None,
        *,
        progress: bool = True,
        checkpoint: str | os.PathLike[str] | None = None,
        checkpoint_every: int | None = None,
    ) -> None:
        """Runs the remaining planned steps, and calls `callback(trainer)` after each.

        To end early, the callback calls `trainer.stop()`. It should read public data only.

        It resumes from the file `checkpoint` if that exists. It saves there at the end, and every
        `checkpoint_every` steps, or by default as often as saving takes under 5% of the time.
        SIGTERM ends the process after the current step is saved. Steps that the callback has seen
        count in epsilon even after a kill, through the file `checkpoint` + ".ledger".
        """
        try:
            self._fit_loop.run_planned_steps(
                self.step,
                callback,
                self,
                progress=progress,
                checkpoint=checkpoint,
                checkpoint_every=checkpoint_every,
            )
        finally:
            self._retention.release_memory()

    def stop(self) -> None:
        """Makes `fit` return after the current step, on every rank."""
        self._fit_loop.is_stop_requested = True

    def epsilon(self, stream: int | str | None = None) -> float:
        """The epsilon spent so far by one stream's examples, or by default the largest of any."""
        return self._engine.epsilon(stream)

    def explain(self) -> str:
        """Describes how each parameter is clipped, and what the guarantee covers."""
        return self._engine.explain()

    def state_dict(self) -> dict[str, Any]:
        """A copy of everything needed to resume, with the ledger and without any key."""
        return self._checkpoints.copy_state()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Loads `state`, and merges its ledger into this one. No batch and no noise is repeated."""
        self._checkpoints.load_copy(state)

    def save(self, path: str | os.PathLike[str]) -> None:
        """If called during a step, as by a signal handler, it writes when the step has ended."""
        self._checkpoints.request_save(Path(path))

    def load(self, path: str | os.PathLike[str]) -> None:
        self._checkpoints.load_file(Path(path))

    def __reduce__(self) -> tuple[Any, ...]:
        return self._engine.__reduce__()  # raises

    def _run_step(self) -> None:
        self._engine.compute_private_gradients()
        self._strategy.apply_gradients(self._updater)
