"""The heap retains freed memory only during training."""

import ctypes
import gc
import os
from pathlib import Path
from unittest import mock

import pytest

from ranks import run_in_process, take_steps
from reference import make_trainer
from resumable import run_fit

MEBIBYTE = 1 << 20


def get_resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def allocate_and_free(*_):
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    blocks = [libc.malloc(16 * MEBIBYTE) for _ in range(10)]
    for block in blocks:
        ctypes.memset(block, 1, 16 * MEBIBYTE)
    for block in blocks:
        libc.free(ctypes.c_void_p(block))


def check_retention():
    def is_retained():
        return get_resident_bytes() - baseline > 100 * MEBIBYTE

    run_fit(make_trainer())
    baseline = get_resident_bytes()
    trainer = take_steps(make_trainer(), 1)
    allocate_and_free()
    assert is_retained()
    take_steps(trainer, 3)  # the last planned step
    assert not is_retained()

    allocate_and_free(take_steps(trainer, 1))
    assert is_retained()
    del trainer
    gc.collect()
    assert not is_retained()

    trainer = make_trainer()
    run_fit(trainer, lambda _: allocate_and_free(trainer.stop()))
    assert not is_retained()
    allocate_and_free()
    assert not is_retained()


def test_memory_is_released_when_training_ends():
    assert run_in_process(check_retention) == 0


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("MALLOC_TRIM_THRESHOLD_", "65536"),
        ("MALLOC_MMAP_THRESHOLD_", "65536"),
        ("GLIBC_TUNABLES", "glibc.malloc.arena_max=2:glibc.malloc.trim_threshold=65536"),
    ],
)
def test_settings_of_the_user_are_not_overridden(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with mock.patch("torchlot.training.malloc._libc") as libc:
        run_fit(make_trainer())
    assert mock.call(-1, 1 << 30) not in libc.mallopt.call_args_list
