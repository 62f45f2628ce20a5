"""Makes glibc retain the memory that one step frees, for reuse by the next."""

import ctypes
import os
import weakref

# From glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
# Setting any of these disables glibc's dynamic thresholds, which cannot be enabled again.
_SETTINGS = ("trim_threshold", "mmap_threshold", "top_pad", "mmap_max")
_MAX_DYNAMIC_MMAP_THRESHOLD = 32 << 20

_libc = ctypes.CDLL(None)
_active_tokens: set[object] = set()


class MemoryRetention:
    """While any instance is active, the heap retains up to 1 GiB of free memory.

    By default glibc retains at most 64 MiB and returns a step's activations to the operating
    system. The resulting page faults take a sixth of a convolutional network's step.
    """

    def __init__(self, *, is_enabled: bool) -> None:
        self._is_enabled = is_enabled and hasattr(_libc, "malloc_trim") and not _has_user_settings()
        self._token = object()
        weakref.finalize(self, _release_token, self._token)

    def retain_memory(self) -> None:
        if self._is_enabled and self._token not in _active_tokens:
            _active_tokens.add(self._token)
            _libc.mallopt(_M_TRIM_THRESHOLD, 1 << 30)
            _libc.mallopt(_M_MMAP_THRESHOLD, _MAX_DYNAMIC_MMAP_THRESHOLD)

    def release_memory(self) -> None:
        _release_token(self._token)


def _release_token(token: object) -> None:
    if token in _active_tokens:
        _active_tokens.remove(token)
        if not _active_tokens:
            _libc.mallopt(_M_TRIM_THRESHOLD, 2 * _MAX_DYNAMIC_MMAP_THRESHOLD)  # as glibc would
        _libc.malloc_trim(ctypes.c_size_t(0))


def _has_user_settings() -> bool:
    tunables = os.environ.get("GLIBC_TUNABLES", "")
    return any(
        f"MALLOC_{name.upper()}_" in os.environ or f"glibc.malloc.{name}=" in tunables
        for name in _SETTINGS
    )
