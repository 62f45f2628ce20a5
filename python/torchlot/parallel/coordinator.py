"""Keeps the ranks synchronized: either all continue, or all raise the same error."""

import builtins
import contextlib
import enum
import functools
import hashlib
import operator
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from torchlot._core import PrivacyError
from torchlot.parallel.communicator import Communicator

# Named values that must be equal on all ranks. An error message shows str values only, because
# bytes values are digests of secrets or of data.
Fingerprint = dict[str, str | bytes]

_MAX_REPORTED_DIFFERENCES = 6
_PRESERVED_ERROR_TYPES = (
    "ValueError",
    "TypeError",
    "RuntimeError",
    "FileNotFoundError",
    "KeyboardInterrupt",
)


class ControlFlag(enum.Flag):
    NONE = 0
    SAVE = enum.auto()
    LOAD = enum.auto()
    STOP = enum.auto()
    INTERRUPT = enum.auto()
    TERMINATE = enum.auto()
    CALLBACK = enum.auto()


@dataclass
class SyncPoint:
    fingerprint: Fingerprint = field(default_factory=dict)
    flags: ControlFlag = ControlFlag.NONE  # after synchronization, the union over all ranks
    checksum: int = 0  # may differ between ranks without an error
    checksums_differ: bool = False  # set by synchronization


class _RankStatus(NamedTuple):
    label: str
    fingerprint: Fingerprint
    failure: tuple[str, str] | None  # the error's type name and message


class RankCoordinator:
    """Every sync point is the same collective, so ranks that reach different ones detect it."""

    def __init__(self, communicator: Communicator) -> None:
        self._communicator = communicator
        self._shared_error: BaseException | None = None
        self._is_synchronized = True

    def is_raised_on_all_ranks(self, error: BaseException) -> bool:
        """Whether every rank has raised `error`, from the same call."""
        return error is self._shared_error and self._is_synchronized

    @contextlib.contextmanager
    def synchronize_on_exit(self, label: str) -> Iterator[SyncPoint]:
        sync_point = SyncPoint()
        try:
            yield sync_point
        except (Exception, KeyboardInterrupt) as error:
            # If a nested sync point raised, the other ranks have raised too and skip this one.
            if error is self._shared_error or self._communicator.has_failed:
                raise
            self.synchronize_ranks(label, sync_point, error)
        else:
            self.synchronize_ranks(label, sync_point)

    def synchronize_ranks(
        self, label: str, sync_point: SyncPoint | None = None, error: BaseException | None = None
    ) -> None:
        """Raises on every rank if any has an `error`, or if labels or fingerprints differ."""
        sync_point, self._shared_error = sync_point or SyncPoint(), None
        digest = hashlib.sha256(repr((label, sync_point.fingerprint)).encode()).digest()
        message = [
            int.from_bytes(digest[:7]),
            error is not None,
            sync_point.flags.value,
            sync_point.checksum,
        ]
        gathered = self._communicator.gather_integers(message)
        digests, has_errors, flags, checksums = zip(*gathered, strict=True)
        sync_point.flags = ControlFlag(functools.reduce(operator.or_, flags))
        sync_point.checksums_differ = len(set(checksums)) > 1
        if len(set(digests)) == 1 and not any(has_errors):
            return
        failure = None if error is None else (type(error).__name__, str(error))
        details = self._communicator.gather_objects((label, sync_point.fingerprint, failure))
        statuses = [_RankStatus(*fields) for fields in details]
        self._is_synchronized = all(status.label == label for status in statuses)
        if error is not None and all(status.failure == failure for status in statuses):
            self._shared_error = error
            raise error
        self._shared_error = _recreate_first_failure(statuses) or _create_mismatch_error(statuses)
        raise self._shared_error from error


def _recreate_first_failure(statuses: list[_RankStatus]) -> BaseException | None:
    for rank, status in enumerate(statuses):
        if status.failure is not None:
            type_name, message = status.failure
            if type_name == PrivacyError.__name__:
                return PrivacyError(f"On rank {rank}: {message}")
            if type_name in _PRESERVED_ERROR_TYPES:
                error_type: type[BaseException] = getattr(builtins, type_name)
                return error_type(f"On rank {rank}: {message}")
            return RuntimeError(f"On rank {rank}: {type_name}: {message}")
    return None


def _create_mismatch_error(statuses: list[_RankStatus]) -> Exception:
    for rank, status in enumerate(statuses):
        if status.label != statuses[0].label:
            return RuntimeError(
                f"The ranks are not synchronized: rank 0 is at {statuses[0].label}, and rank "
                f"{rank} at {status.label}. Make the same calls on every rank."
            )
    differences = []
    for name in dict.fromkeys(name for status in statuses for name in status.fingerprint):
        values = [status.fingerprint.get(name, "absent") for status in statuses]
        if rank := next((rank for rank, value in enumerate(values) if value != values[0]), 0):
            differences.append(
                f"- {name} differs between ranks 0 and {rank}"
                if isinstance(values[0], bytes) or isinstance(values[rank], bytes)
                else f"- {name} is {values[0]!s} on rank 0, and {values[rank]!s} on rank {rank}"
            )
    omitted_count = len(differences) - _MAX_REPORTED_DIFFERENCES
    lines = [
        "The ranks disagree:",
        *(differences[:_MAX_REPORTED_DIFFERENCES] or ["- the order of the parameters differs"]),
        *([f"- and {omitted_count} more"] if omitted_count > 0 else []),
        "Give every rank the same model, settings and checkpoint, and the complete dataset in the "
        "same order. Seed any random_split.",
    ]
    return PrivacyError("\n".join(lines))
