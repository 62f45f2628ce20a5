"""The loop of `fit`: a step, the callback, and then any save or stop that a rank has requested."""

import contextlib
import operator
import os
import signal
from collections.abc import Callable
from functools import partial
from pathlib import Path

from torchlot._core import WeightUpdater, validate_integer
from torchlot.engine import PrivacyEngine
from torchlot.parallel import ControlFlag, ParallelStrategy
from torchlot.training.checkpoint_manager import CheckpointManager
from torchlot.training.interrupts import InterruptHandler
from torchlot.training.notices import describe_resume, get_optimizer_settings, print_notice
from torchlot.training.periodic_saver import PeriodicSaver
from torchlot.training.progress import ProgressBar
from torchlot.training.signals import DeferredSignals

_EXIT_FLAGS = ControlFlag.STOP | ControlFlag.INTERRUPT | ControlFlag.TERMINATE


class FitLoop:
    def __init__(
        self,
        engine: PrivacyEngine,
        updater: WeightUpdater,
        strategy: ParallelStrategy,
        checkpoints: CheckpointManager,
        interrupts: InterruptHandler,
    ) -> None:
        self._engine = engine
        self._updater = updater
        self._strategy = strategy
        self._checkpoints = checkpoints
        self._interrupts = interrupts
        self._flags = ControlFlag.NONE
        self._has_callback = False  # on any rank
        self._signals = DeferredSignals()
        self.is_stop_requested = False

    def run_planned_steps(
        self,
        take_step: Callable[[], None],
        callback: Callable[..., object] | None,
        callback_argument: object,
        *,
        progress: bool,
        checkpoint: str | os.PathLike[str] | None,
        checkpoint_every: int | None,
    ) -> None:
        def run() -> None:
            with self._strategy.synchronize_on_exit("fit()") as sync_point:
                _validate_callback(callback)
                saver = self._create_saver(checkpoint, checkpoint_every)
                name = None if checkpoint is None else Path(checkpoint).name
                sync_point.fingerprint = {"the checkpoint's name": f"{name}"}
                if callback is not None:
                    sync_point.flags |= ControlFlag.CALLBACK
            self._has_callback = ControlFlag.CALLBACK in sync_point.flags
            if saver:
                self._resume_training(saver, f"{checkpoint}")
            bound_callback = None if callback is None else partial(callback, callback_argument)
            with contextlib.ExitStack() as exit_stack:
                if saver:
                    has_workers = self._engine.loader.num_workers > 0
                    exit_stack.enter_context(
                        self._signals.install_handlers(has_workers=has_workers)
                    )
                    exit_stack.callback(saver.close_journal)
                exit_stack.callback(self._engine.shutdown_workers)
                self._run_steps(take_step, bound_callback, saver, progress)

        self.is_stop_requested, self._signals = False, DeferredSignals()
        self._interrupts.defer_interrupt(run)

    def _resume_training(self, saver: PeriodicSaver, source: str) -> None:
        settings = get_optimizer_settings(self._updater)
        was_loaded, lost_step_count = saver.resume_training()
        if was_loaded:
            loaded_settings = get_optimizer_settings(self._updater)
            step = self._engine.steps_taken - lost_step_count
            print_notice(
                self._engine, describe_resume(self._engine, source, step, settings, loaded_settings)
            )
        if lost_step_count:
            print_notice(
                self._engine,
                f"The updates of {lost_step_count} steps were lost. A callback saw them, so they "
                f"count in steps_taken and epsilon, as {source}.ledger records.",
            )

    def _create_saver(
        self, checkpoint: str | os.PathLike[str] | None, step_interval: int | None
    ) -> PeriodicSaver | None:
        if step_interval is not None:
            step_interval = validate_integer("checkpoint_every", step_interval)
            if checkpoint is None:
                raise ValueError("checkpoint_every needs a file: give checkpoint=path too")
        if checkpoint is None:
            return None
        path = Path(checkpoint).absolute()
        return PeriodicSaver(self._engine, self._strategy, self._checkpoints, path, step_interval)

    def _run_steps(
        self,
        take_step: Callable[[], None],
        callback: Callable[[], object] | None,
        saver: PeriodicSaver | None,
        progress: bool,
    ) -> None:
        engine, self._flags = self._engine, ControlFlag.NONE
        is_finished = engine.steps_taken >= engine.planned_steps
        if is_finished:
            print_notice(
                engine,
                f"No steps are left: {engine.steps_taken} of {engine.planned_steps} planned steps "
                "are taken. For a new run, create a new trainer and choose another checkpoint.",
            )
        is_visible = progress and not is_finished and engine.loader.sampler.rank == 0
        bar = ProgressBar(
            engine.steps_taken, engine.planned_steps, engine.epsilon, is_visible=is_visible
        )
        call: Callable[[Callable[[], None]], None] = saver.save_on_error if saver else operator.call
        finish_step = partial(self._finish_step, callback, saver)
        with contextlib.closing(bar):
            if saver and self._has_callback:
                with self._strategy.synchronize_on_exit("writing fit()'s journal"):
                    saver.record_next_step()
            while engine.steps_taken < engine.planned_steps and not self._flags & _EXIT_FLAGS:
                if self._signals.worker_error:  # reading a dead worker's pipe can block forever
                    engine.shutdown_workers()
                call(take_step)
                bar.advance_to(engine.steps_taken)
                call(finish_step)
                # This follows the callback, so that a resumed run has the callback's changes.
                if saver and ControlFlag.SAVE in self._flags:
                    saver.save_checkpoint()
            if saver:
                saver.save_checkpoint()
        if ControlFlag.INTERRUPT in self._flags:
            self._interrupts.is_pending = False
            raise KeyboardInterrupt

    def _finish_step(
        self, callback: Callable[[], object] | None, saver: PeriodicSaver | None
    ) -> None:
        with self._strategy.synchronize_on_exit("the end of fit()'s callback") as sync_point:
            if callback is not None:
                callback()
            if self._signals.termination_signal is not None:
                sync_point.flags |= ControlFlag.TERMINATE
            elif self._signals.worker_error is not None:
                raise self._signals.worker_error
            if self.is_stop_requested:
                sync_point.flags |= ControlFlag.STOP
            if self._interrupts.is_pending:
                sync_point.flags |= ControlFlag.INTERRUPT
            if saver and saver.is_save_due():
                sync_point.flags |= ControlFlag.SAVE
            if saver and self._has_callback and not sync_point.flags & _EXIT_FLAGS:
                saver.record_next_step()
        self._flags = sync_point.flags
        if ControlFlag.TERMINATE in self._flags and self._signals.termination_signal is None:
            self._signals.termination_signal = signal.SIGTERM  # another rank has received one


def _validate_callback(callback: object) -> None:
    if callback is not None and not callable(callback):
        raise ValueError(
            f"callback is {callback!r}: use a function of the trainer. Set the length of the run "
            "with DPTrainer's epochs=, and the checkpoint file with fit's checkpoint=."
        )
