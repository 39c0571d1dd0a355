"""Numba fails in many ways: a newer NumPy, a blocked library, a full disk, a damaged cache. None may end a run."""

from collections.abc import Callable, Hashable
from functools import cache

from shuffledet.logs import log


@cache
def succeeds(trial: Callable[..., object], *arguments: Hashable) -> bool:
    """Make a call that loads or compiles something, once in a process."""
    try:
        trial(*arguments)
    except Exception as error:
        cause = str(error).strip().partition("\n")[0]
        log.info(f"Numba cannot be used, so training is slower ({type(error).__name__}: {cause})")
        return False
    return True
