"""Saves and loads a trainer's state, and decides when that state is safe to save."""

import copy
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

from torchlot._core import ReentrancyGuard, add_error_context
from torchlot.engine import PrivacyEngine
from torchlot.parallel import ParallelStrategy
from torchlot.training.checkpoint_files import read_checkpoint, save_atomically, validate_saving
from torchlot.training.checkpoint_format import CHECKPOINT_HEADER, TrainingState, validate_header
from torchlot.training.interrupts import InterruptHandler
from torchlot.training.journal import read_journal


class CheckpointManager:
    def __init__(
        self,
        engine: PrivacyEngine,
        training_state: TrainingState,
        strategy: ParallelStrategy,
        interrupts: InterruptHandler,
    ) -> None:
        self._engine = engine
        self._training_state = training_state
        self._strategy = strategy
        self._interrupts = interrupts
        self._guard = ReentrancyGuard()
        self._deferred_paths: list[Path] = []

    @property
    def update_count(self) -> int:
        """Changes as soon as a step may modify the weights."""
        return self._engine.steps_taken - self._engine.failed_step_count

    def guard_mutation(self, call_name: str, function: Callable[..., None], *args: Any) -> None:
        """Runs a step, a save or a load, and then the saves that were requested during it."""
        self._guard.validate_idle(call_name)
        update_count, can_save = self.update_count, True
        try:
            self._guard.run_exclusively(call_name, function, *args)
        except BaseException as error:
            can_save = self.can_save_after(error, update_count, collectively=False)
            raise
        finally:
            if self._deferred_paths:
                paths, self._deferred_paths = self._deferred_paths, []
                for path in dict.fromkeys(paths):
                    if can_save:
                        self.save_file(path)
                    else:
                        warnings.warn(f"{path} was not written: {call_name} failed", stacklevel=1)

    def can_save_after(
        self, error: BaseException, update_count: int, *, collectively: bool
    ) -> bool:
        """Whether the state at `update_count` is intact, and can be saved despite `error`.

        With `collectively`, all ranks take part in the save. Otherwise only this rank does.
        """
        strategy = self._strategy
        return (
            self.update_count == update_count
            # All ranks must agree on a collective save. One with overwritten weights raises in it.
            and (collectively or not self._engine.has_overwritten_weights)
            and not self._interrupts.was_forced
            and (
                strategy.can_save_collectively(error)
                if collectively
                else strategy.can_save_locally()
            )
        )

    def copy_state(self) -> dict[str, Any]:
        self._guard.validate_idle("state_dict()")
        return copy.deepcopy(self._gather_state())

    def request_save(self, path: Path) -> None:
        """Saves now, or else when the current step, save or load has ended."""
        if self._guard.is_active:
            self._deferred_paths.append(path.absolute())
        else:
            self.save_file(path)

    def save_file(self, path: Path | None, overrides: Mapping[str, Any] | None = None) -> None:
        """A rank whose `path` is None only contributes its shard of the optimizer's state."""

        def write_state() -> None:
            state = self._gather_state()
            if path:
                save_atomically({**state, **(overrides or {})}, path)

        # The tensors are not copied, so a step during the write would put them ahead of the ledger.
        self.guard_mutation("save()", write_state)

    def validate_saving(self, path: Path) -> None:
        validate_saving(self._training_state.get_entries(), path)

    def load_file(self, path: Path) -> None:
        self._load_with_journal(partial(read_checkpoint, path), path)

    def load_copy(self, state: Mapping[str, Any]) -> None:
        def copy_optimizer_state() -> Mapping[str, Any]:
            validate_header(state, "state")
            keys = state.keys() & {"optimizer", "scheduler", "extra_state"}
            return {**state, **{key: copy.deepcopy(state[key]) for key in keys}}

        self._load_with_journal(copy_optimizer_state, None)

    def load_state(self, read_state: Callable[[], Mapping[str, Any]], source: str) -> None:
        """Loads completely or not at all. Training modifies the tensors from `read_state`."""
        self.guard_mutation("load()", self._load_state, read_state, source)

    def _load_with_journal(self, read_state: Callable[[], Any], path: Path | None) -> None:
        """A rank that loads from memory joins the collective too: another may load a file."""
        source = str(path or "state")

        def read_with_journal() -> Any:
            record = read_journal(path, self._engine, self._strategy)
            state = read_state()
            if record is None or record.is_replayable:
                return state
            validate_header(state, source)
            return record.merge_into(state, source)

        self.load_state(read_with_journal, source)

    def _gather_state(self) -> dict[str, Any]:
        # The collective comes first: if the engine raised before it, the other ranks would hang.
        optimizer_state = self._strategy.gather_optimizer_state(self._training_state.updater)
        engine_state = self._engine.state_dict()
        return engine_state | CHECKPOINT_HEADER | self._training_state.get_entries(optimizer_state)

    def _load_state(self, read_state: Callable[[], Mapping[str, Any]], source: str) -> None:
        with self._strategy.synchronize_on_exit("load()"):
            pass  # another rank may still be writing the file
        with self._strategy.synchronize_on_exit("load()"):
            state = read_state()
            validate_header(state, source)
            with add_error_context(source):
                self._training_state.validate_entries(state)
            parsed = self._engine.parse_state(state, source)
            previous = copy.deepcopy(self._training_state.get_entries())
        load, revert = (partial(self._training_state.load_entries, s) for s in (state, previous))
        self._interrupts.block_interrupts(lambda: self._engine.restore_state(parsed, load, revert))
