"""An allocator hands big blocks back to the system, and then every step pays to fault the same pages in again."""

import ctypes
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

from shuffledet import fast

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3
_users: list[None] = []


@contextmanager
def keep_freed_memory() -> Iterator[None]:
    _delay_purges()
    _users.append(None)
    _set_thresholds(2**30, 2**30)
    try:
        yield
    finally:
        _users.pop()
        if not _users:
            _set_thresholds(2**26, 2**25)  # as far as glibc raises them by itself


def _delay_purges() -> None:
    """PyTorch's Windows build has mimalloc, which reads this as it loads. So only the command comes in time."""
    if fast.enabled() and sys.platform == "win32" and "torch" not in sys.modules:
        os.environ.setdefault("MIMALLOC_PURGE_DELAY", "10000")  # ms; the default, 10, is far less than a step


def _set_thresholds(trim: int, mmap: int) -> None:
    if fast.enabled() and (libc := _glibc()):
        libc.mallopt(_TRIM_THRESHOLD, trim)
        libc.mallopt(_MMAP_THRESHOLD, mmap)


@cache
def _glibc() -> ctypes.CDLL | None:
    tuned = os.environ.keys() & {"MALLOC_TRIM_THRESHOLD_", "MALLOC_MMAP_THRESHOLD_"}
    return (
        ctypes.CDLL(None)
        if sys.platform == "linux" and platform.libc_ver()[0] == "glibc" and not tuned
        else None
    )
