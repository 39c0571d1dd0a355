"""The run folder. Every file in it is written whole or not at all."""

import csv
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from shuffledet.errors import InputError
from shuffledet.files import atomic_write, user_path, write_text
from shuffledet.logs import log

SCORES = ("box_map", "box_map50", "mask_map", "mask_map50")


@contextmanager
def locked(path: Path) -> Iterator[None]:
    """Make the folder, and keep other runs out of it. The system drops the lock if we are killed."""
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(path / ".lock").acquire(blocking=False)
    except Timeout as error:
        raise InputError(f"{path}: another run is using this folder") from error
    except (FileExistsError, NotADirectoryError, PermissionError) as error:
        raise InputError(f"{path}: cannot be used as a folder: {error.strerror}") from error
    with lock:
        yield


def resume_advice(command: str, folder: Path, plugins: Sequence[str]) -> str:
    flags = [("--resume", str(folder)), *(("--plugin", file) for file in plugins)]
    words = (f'{flag} "{path}"' if " " in path else f"{flag} {path}" for flag, path in flags)
    return f"stopped; continue with: shuffledet {command} {' '.join(words)}"


class RunFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = user_path(path)
        self.config = self.path / "config.yaml"
        self.best = self.path / "best.safetensors"
        self.last = self.path / "last.safetensors"
        self.metrics = self.path / "metrics.csv"
        self.log = self.path / "train.log"
        self.events = self.path / "tensorboard"
        self.matches = self.path / "matches.npz"
        self.result = self.path / "result.json"  # written last, so it marks a finished run

    def holds_a_run(self) -> bool:
        return any(file.exists() for file in (self.config, self.best, self.last, self.metrics))

    def write_metrics(self, history: Sequence[Mapping[str, Any]]) -> None:
        losses = [key for row in history for key in row if key not in SCORES]
        columns = list(dict.fromkeys(["epoch", "seconds", "lr", *losses, *SCORES]))
        try:
            with atomic_write(self.metrics) as temporary, temporary.open("w", newline="") as file:
                writer = csv.DictWriter(file, columns)
                writer.writeheader()
                writer.writerows(history)
        except PermissionError:  # the rows are in the checkpoint too, so nothing is lost
            log.warning(f"{self.metrics} could not be updated; is it open in a spreadsheet?")

    def write_result(self, result: Mapping[str, Any]) -> None:
        write_text(self.result, json.dumps(result, indent=1))
