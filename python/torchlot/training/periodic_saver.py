"""The checkpoint file that `fit` resumes from and saves to."""

import contextlib
import time
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torchlot._core import PrivacyError, get_rng_states
from torchlot.engine import PrivacyEngine, read_ledger
from torchlot.parallel import ControlFlag, ParallelStrategy
from torchlot.training.checkpoint_files import (
    get_journal_path,
    read_checkpoint,
    remove_temporary_files,
)
from torchlot.training.checkpoint_format import validate_header
from torchlot.training.checkpoint_manager import CheckpointManager
from torchlot.training.journal import JournalWriter, read_journal

# By default a crash loses at most this fraction of the elapsed time, and at most these seconds,
_MAX_LOST_FRACTION = 0.1
_MAX_LOST_SECONDS = 300
# unless saving would then take more than this fraction of the time.
_MAX_SAVING_FRACTION = 0.05


class PeriodicSaver:
    """Every rank makes the same calls and reads the file. Only rank 0 writes it."""

    def __init__(
        self,
        engine: PrivacyEngine,
        strategy: ParallelStrategy,
        checkpoints: CheckpointManager,
        path: Path,
        step_interval: int | None,
    ) -> None:
        self._engine = engine
        self._strategy = strategy
        self._checkpoints = checkpoints
        self._path = path
        self._step_interval = step_interval
        self._is_writer = engine.loader.sampler.rank == 0
        self._journal = JournalWriter(path, engine)
        self._journal_step_count = 0  # of an earlier run's journal, which a seeded run replays
        self._saved_step_count = 0
        self._start_time = self._next_save_time = time.monotonic()

    def resume_training(self) -> tuple[bool, int]:
        """Loads the file and its journal, unless the engine's ledger has all of their steps.

        Returns whether it loaded the file, and the number of steps that only the journal had.
        """
        engine, source = self._engine, str(self._path)
        with self._strategy.synchronize_on_exit("reading fit()'s checkpoint") as sync_point:
            if self._is_writer:
                remove_temporary_files(self._path)
            needs_load = exists = self._path.exists()
            if exists:
                state = read_checkpoint(self._path)
                validate_header(state, source)
                saved_steps = read_ledger(state, source).steps
                self._saved_step_count = saved_steps.total()
                is_ahead = engine.steps_taken > 0 and saved_steps <= engine.ledger.steps
                needs_load = not is_ahead or self._strategy.is_update_in_progress
                if engine.has_overwritten_weights:
                    sync_point.flags |= ControlFlag.LOAD
            sync_point.fingerprint = {
                "the checkpoint": f"at step {self._saved_step_count}" if exists else "absent",
                "the need to load the checkpoint": f"{needs_load}",
            }
        if record := read_journal(self._path, engine, self._strategy):
            self._journal_step_count = record.ledger.steps.total()
        if needs_load := needs_load or ControlFlag.LOAD in sync_point.flags:
            self._checkpoints.load_state(lambda: state, source)
        step_count = engine.steps_taken
        if record and not record.is_replayable and record.ledger.steps - engine.ledger.steps:
            source = str(get_journal_path(self._path))
            with self._strategy.synchronize_on_exit("reading fit()'s journal"):
                parsed = engine.parse_state(record.merge_into(engine.state_dict(), source), source)
            engine.restore_state(parsed)
        with self._strategy.synchronize_on_exit("testing fit()'s checkpoint"):
            if self._is_writer and engine.steps_taken < engine.planned_steps:
                self._checkpoints.validate_saving(self._path)
        return needs_load, engine.steps_taken - step_count

    def record_next_step(self) -> None:
        """The ranks must synchronize after this call. A kill then loses no step from the ledger."""
        engine = self._engine
        if (
            self._is_writer
            and self._journal_step_count <= engine.steps_taken < engine.planned_steps
        ):
            self._journal.record_next_step()

    def close_journal(self) -> None:
        """Deletes the journal if the checkpoint has every step."""
        self._journal.close_file()
        step_count = max(self._journal_step_count, self._engine.steps_taken)
        if self._is_writer and step_count <= self._saved_step_count:
            # A journal that remains adds no step, as on a read-only file system.
            with contextlib.suppress(OSError):
                get_journal_path(self._path).unlink()

    def is_save_due(self) -> bool:
        if self._step_interval is None:
            return time.monotonic() >= self._next_save_time
        return self._engine.steps_taken % self._step_interval == 0

    def save_checkpoint(
        self,
        overrides: Mapping[str, Any] | None = None,
        *,
        collectively: bool = True,
        omitted_count: int = 0,
    ) -> None:
        """Does nothing if the file has every step. Unless `collectively`, no rank waits.

        `omitted_count` is the number of steps that the ledger in `overrides` lacks.
        """
        step_count = self._engine.steps_taken - omitted_count
        if step_count == self._saved_step_count:
            return
        start = time.monotonic()
        with (
            self._strategy.synchronize_on_exit("saving fit()'s checkpoint")
            if collectively
            else contextlib.nullcontext()
        ):
            self._checkpoints.save_file(self._path if self._is_writer else None, overrides)
        self._saved_step_count = step_count
        now = time.monotonic()
        interval = min(_MAX_LOST_FRACTION * (now - self._start_time), _MAX_LOST_SECONDS)
        self._next_save_time = now + max(interval, (now - start) / _MAX_SAVING_FRACTION)

    def save_on_error(self, function: Callable[[], None]) -> None:
        """Calls `function`. If it raises and the state is intact, saves the last weights.

        A seeded run saves the state from before the failed step, and repeats it when resumed.
        """
        engine, sampler = self._engine, self._engine.loader.sampler
        sampler.skip_consumed_steps()
        update_count, position = self._checkpoints.update_count, sampler.position
        failed_count = engine.failed_step_count
        rng_states = get_rng_states(engine.device)
        try:
            function()
        except BaseException as error:
            can_save = partial(self._checkpoints.can_save_after, error, update_count)
            collectively = can_save(collectively=True)
            if collectively or (self._is_writer and can_save(collectively=False)):
                overrides: dict[str, Any] = dict(rng_states)
                failed_count = engine.failed_step_count - failed_count
                omitted_count = failed_count if engine.is_reproducible else 0
                if omitted_count:
                    ledger = engine.ledger.add_steps(engine.run_id, -omitted_count)
                    overrides["ledger"] = ledger.to_state()
                if omitted_count == failed_count:
                    overrides["loader"] = engine.loader.state_dict() | {"step": position}
                with contextlib.suppress(PrivacyError):  # a rank has overwritten weights
                    self.save_checkpoint(
                        overrides, collectively=collectively, omitted_count=omitted_count
                    )
            raise
