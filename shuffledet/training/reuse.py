"""The runs of a study read the same images, so a process keeps them from one run to the next."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

T = TypeVar("T")
_KEPT: ContextVar[dict[str, tuple[object, Any]] | None] = ContextVar("kept", default=None)


@contextmanager
def reusing() -> Iterator[None]:
    token = _KEPT.set({})
    try:
        yield
    finally:
        _KEPT.reset(token)


def reused(kind: str, key: object, make: Callable[[], T]) -> T:
    """Inside `reusing`, the last thing of this kind, if it was made for an equal key."""
    if (kept := _KEPT.get()) is None:
        return make()
    if kind not in kept or kept[kind][0] != key:
        kept.pop(kind, None)  # so that its memory is free for the new one
        kept[kind] = key, make()
    return kept[kind][1]
