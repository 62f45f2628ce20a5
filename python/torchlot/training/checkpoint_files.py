"""Reads and writes checkpoint files."""

import contextlib
import errno
import glob
import os
import secrets
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO

import torch
from torch.utils.serialization import config as serialization_config

_SUFFIX_LENGTH = 8
_ZIP_DIRECTORY_ATTRIBUTE = 0x10


def get_journal_path(path: Path) -> Path:
    path = path.resolve()
    return path.with_name(f"{path.name}.ledger")


@contextlib.contextmanager
def open_atomically(path: Path) -> Iterator[BinaryIO]:
    """After a crash, `path` holds either its complete old contents or its complete new ones."""
    path = path.resolve()  # otherwise a symbolic link would itself be replaced
    with _open_temporary_file(path) as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
        Path(file.name).replace(path)
    # The rename survives a power failure only once the directory is synced.
    directory_fd = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(directory_fd)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot sync a directory
            raise
    finally:
        os.close(directory_fd)


def save_atomically(state: dict[str, Any], path: Path) -> None:
    with open_atomically(path) as file:
        _write_state(state, file, path)


def validate_saving(state: dict[str, Any], path: Path) -> None:
    """Raises what `save_atomically` would, without writing `path` or any tensor's values."""
    try:
        # The journal has the longer name.
        with _open_temporary_file(get_journal_path(path)) as file, torch.serialization.skip_data():
            _write_state(state, file, path)
    except OSError as error:
        message = f"{error.strerror}: the checkpoint cannot be written. Choose another path than"
        raise OSError(error.errno, message, str(path)) from error


def remove_temporary_files(path: Path) -> None:
    """No save may be in progress."""
    for target in (path.resolve(), get_journal_path(path)):
        pattern = f".{glob.escape(target.name)}.{'[0-9a-f]' * _SUFFIX_LENGTH}"
        for temporary_path in target.parent.glob(pattern):
            temporary_path.unlink()


def read_checkpoint(path: Path) -> Any:
    with path.open("rb") as file:
        try:
            _validate_checksums(file)
            file.seek(0)
            return torch.load(file, map_location="cpu", weights_only=True)
        except MemoryError:
            raise
        except Exception as error:  # arbitrary bytes make the unpickler raise errors of any type
            raise ValueError(
                f"{path} is corrupt or truncated, or is not a torchlot checkpoint that "
                "weights_only=True loads"
            ) from error


@contextlib.contextmanager
def _open_temporary_file(path: Path) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(_SUFFIX_LENGTH // 2)}")
    with temporary_path.open("xb") as file:
        try:
            yield file
        finally:
            temporary_path.unlink(missing_ok=True)


def _write_state(state: dict[str, Any], file: BinaryIO, path: Path) -> None:
    with serialization_config.patch("save.compute_crc32", True):  # type: ignore[attr-defined]
        torch.save(state, file)
    file.flush()
    if unsafe_names := torch.serialization.get_unsafe_globals_in_checkpoint(file.name):
        raise ValueError(
            f"{path} was not written: the state holds {', '.join(sorted(unsafe_names))}, which "
            "weights_only=True would not load. Use only tensors and built-in types in the model's "
            "extra state, the optimizer, the scheduler and extra_state, or allow other types with "
            "torch.serialization.add_safe_globals."
        )


def _validate_checksums(file: BinaryIO) -> None:
    """`torch.save` writes a zip archive with a CRC-32 per record, which `torch.load` ignores."""
    if file.read(2) != b"PK":
        return  # torch's legacy format has no checksums, and `torch.load` rejects other files
    with zipfile.ZipFile(file) as archive:
        records = archive.infolist()
        # torch reads a record that is marked as a directory as uninitialized memory.
        if any(record.external_attr & _ZIP_DIRECTORY_ATTRIBUTE for record in records):
            raise zipfile.BadZipFile("a record is marked as a directory")
        # All are zero if `torch.serialization.set_crc32_options(False)` was in effect.
        if any(record.CRC for record in records) and (name := archive.testzip()):
            raise zipfile.BadZipFile(f"the record {name!r} does not match its checksum")
