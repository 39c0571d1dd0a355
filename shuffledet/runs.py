"""Where results go when no folder is named."""

import itertools
from pathlib import Path


def new_folder(name: str) -> Path:
    """The first free one of runs/NAME, runs/NAME-2 and so on."""
    paths = (Path("runs") / (name if number == 1 else f"{name}-{number}") for number in itertools.count(1))
    return next(path for path in paths if not path.exists())
