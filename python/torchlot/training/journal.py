"""A write-ahead log of the steps that callbacks have seen, which a kill would otherwise lose.

The file is a line of JSON, its CRC-32, and one byte for each step that the JSON reserves. It is
synced to disk once per reservation. Each step then marks its byte through a memory map, which
survives a kill but not a failure of the machine. So a reader omits the unmarked steps only if the
machine has not restarted.
"""

import contextlib
import functools
import json
import math
import mmap
import operator
import secrets
import time
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from torchlot._core import add_error_context, validate_state_format
from torchlot.engine import PrivacyEngine, read_ledger
from torchlot.mechanisms import Ledger
from torchlot.parallel import ParallelStrategy
from torchlot.training.checkpoint_files import get_journal_path, open_atomically

_HEADER: dict[str, Any] = {"kind": "torchlot journal", "format": 1}
# A reservation lasts long enough that writing it takes this fraction of the time.
_RESERVATION_TIME_FRACTION = 0.002
# A restart loses the entire reservation, so one slow write must not reserve the rest of the run.
_MAX_RESERVATION_SECONDS = 60
_TAKEN, _UNUSED = b".", b"-"
_get_position = operator.itemgetter("step")


class JournalRecord(NamedTuple):
    ledger: Ledger
    loader_state: dict[str, Any]
    # The engine has the writer's seeds and settings. It repeats these steps, which costs nothing.
    is_replayable: bool

    def merge_into(self, state: Mapping[str, Any], source: str) -> Mapping[str, Any]:
        """Returns `state` with these steps in its ledger, and with their batches consumed."""
        ledger = read_ledger(state, source).merge_with(self.ledger)
        with add_error_context(source):
            loader = max(state["loader"], self.loader_state, key=_get_position)
        return {**state, "ledger": ledger.to_state(), "loader": loader}


def read_journal(
    checkpoint_path: Path | None, engine: PrivacyEngine, strategy: ParallelStrategy
) -> JournalRecord | None:
    """Every rank must call it, and gets the steps that any rank has read.

    The ranks' counts differ if only some have the file, or are on the machine that wrote it.
    `checkpoint_path` is None on a rank that loads from memory.
    """
    with strategy.synchronize_on_exit("load(), before the checkpoint is read") as sync_point:
        record = _read_local_journal(checkpoint_path, engine) if checkpoint_path else None
        sync_point.checksum = record.ledger.steps.total() if record else 0
    if not sync_point.checksums_differ:
        return record
    gathered = [record] * engine.loader.sampler.world_size
    with torch.accelerator.device_index(engine.device.index):
        torch.distributed.all_gather_object(gathered, record)
    ledgers, loader_states, replay_flags = zip(*filter(None, gathered), strict=True)
    return JournalRecord(
        functools.reduce(Ledger.merge_with, ledgers),
        max(loader_states, key=_get_position),
        all(replay_flags),
    )


def _read_local_journal(checkpoint_path: Path, engine: PrivacyEngine) -> JournalRecord | None:
    path = get_journal_path(checkpoint_path)
    if not path.exists():
        return None
    header, _, remainder = path.read_bytes().partition(b"\n")
    checksum, _, step_marks = remainder.partition(b"\n")
    if checksum != b"%d" % zlib.crc32(header):
        raise ValueError(
            f"{path} is corrupt. It counts the steps that {checkpoint_path.name} lacks: if you "
            "delete it, epsilon will not cover what callbacks released after the last save."
        )
    state = json.loads(header)
    validate_state_format(str(path), state, _HEADER["kind"], _HEADER["format"])
    with add_error_context(str(path)):
        engine.loader.sampler.validate_state(state["loader"])
    unused_count = step_marks.count(_UNUSED) if state["boot_id"] == _read_boot_id() else 0
    step_count = state["reserved_steps"] - unused_count
    run_id, digest = state["run"], state["replay_digest"]
    return JournalRecord(
        read_ledger(state, str(path)).add_steps(run_id, -unused_count),
        state["loader"] | {"step": state["loader"]["step"] + step_count},
        digest is not None and digest == engine.compute_replay_digest(run_id),
    )


class JournalWriter:
    def __init__(self, checkpoint_path: Path, engine: PrivacyEngine) -> None:
        self._path = get_journal_path(checkpoint_path)
        self._engine = engine
        self._map: mmap.mmap | None = None
        self._expected_progress: tuple[str, int, int] | None = None
        self._reserved_count = self._used_count = 0
        self._reservation_time = time.monotonic()
        self._write_seconds = 0.0

    def record_next_step(self) -> None:
        """Returns once the file covers the engine's steps, and the one that it takes next."""
        engine = self._engine
        run_id, step_count, position = (
            engine.run_id,
            engine.steps_taken,
            engine.loader.sampler.position,
        )
        is_consecutive = (run_id, step_count, position) == self._expected_progress
        if is_consecutive and self._used_count < self._reserved_count:
            if self._map is not None:
                self._map[self._used_count - self._reserved_count] = _TAKEN[0]
            self._used_count += 1
        else:
            self._reserve_steps()
        self._expected_progress = run_id, step_count + 1, position + 1

    def close_file(self) -> None:
        if self._map is not None:
            self._map.close()
        self._map = self._expected_progress = None

    def _reserve_steps(self) -> None:
        engine, start = self._engine, time.monotonic()
        step_seconds = max(start - self._reservation_time, 1e-9) / max(self._used_count, 1)
        seconds = min(self._write_seconds / _RESERVATION_TIME_FRACTION, _MAX_RESERVATION_SECONDS)
        step_count = math.floor(seconds / step_seconds)
        step_count = min(step_count + 1, engine.planned_steps - engine.steps_taken)
        state = _HEADER | {
            # Without the reserved steps, a new run would have no entry for its privacy events.
            "ledger": engine.ledger.add_steps(engine.run_id, step_count).to_state(),
            "loader": engine.loader.state_dict(),
            "run": engine.run_id,
            "reserved_steps": step_count,
            "boot_id": _read_boot_id(),
            "replay_digest": engine.compute_replay_digest(engine.run_id),
        }
        header = json.dumps(state).encode()
        self.close_file()
        with open_atomically(self._path) as file:
            file.write(b"%s\n%d\n%s" % (header, zlib.crc32(header), _TAKEN * step_count))
            file.flush()
            # This precedes the rename, after which a kill would count every marked step. If the
            # file system has no memory maps, every reserved step stays marked.
            with contextlib.suppress(OSError), Path(file.name).open("r+b") as mapped_file:
                self._map = mmap.mmap(mapped_file.fileno(), 0)
                self._map[-step_count:] = _TAKEN.ljust(step_count, _UNUSED)
        self._reserved_count, self._used_count = step_count, 1
        self._reservation_time = time.monotonic()
        self._write_seconds = self._reservation_time - start


@functools.cache
def _read_boot_id() -> str:
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    except OSError:
        return secrets.token_hex()  # matches no other process's
