"""Where results go when no folder is named."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from shuffledet.files import user_path

RUNS = Path("runs")


def numbered(path: Path) -> Iterator[Path]:
    yield path
    yield from (Path(f"{path}-{number}") for number in itertools.count(2))


def free_name(folder: Path) -> Path:
    """The first of FOLDER, FOLDER-2 and so on that is absent or empty. It is not made."""
    return next(
        path for path in numbered(folder) if not path.exists() or (path.is_dir() and not any(path.iterdir()))
    )


def new_folder(name: str) -> Path:
    """Make the first free one of runs/NAME, runs/NAME-2 and so on. Only one process can succeed with each."""
    for path in numbered(RUNS / name):
        RUNS.mkdir(exist_ok=True)
        # It is taken, or a failed command has just removed runs/.
        with suppress(FileExistsError, FileNotFoundError):
            path.mkdir()
            break
    return path


@contextmanager
def output_folder(out: str | Path | None, name: str) -> Iterator[Path]:
    """`out`, or else a new folder, which is removed again if nothing was written into it."""
    if out:
        yield user_path(out)
        return
    had_runs, path = RUNS.exists(), new_folder(name)
    try:
        yield path
    finally:
        with suppress(OSError):  # not empty
            path.rmdir()
            if not had_runs:
                RUNS.rmdir()
