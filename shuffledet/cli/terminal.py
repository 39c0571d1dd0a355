"""Printing. Users' text is never read as markup, and cannot send control codes to the terminal."""

import io
import json
import logging
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from shuffledet.logs import log, message_of
from shuffledet.logs import plain as plain

# Under torchrun, one rank speaks for all.
SPEAKS = os.environ.get("RANK", "0") == "0" or "WORLD_SIZE" not in os.environ


def _console(stream: Any, stderr: bool) -> Console:
    if isinstance(stream, io.TextIOWrapper):
        stream.reconfigure(errors="backslashreplace")
    width = None if stream.isatty() else 160
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False, quiet=not SPEAKS)


out, err = _console(sys.stdout, stderr=False), _console(sys.stderr, stderr=True)


def say(text: str, style: str = "") -> None:
    err.print(plain(text), style=style, soft_wrap=True)


def complain(message: str) -> None:
    err.quiet = False  # the failure may be this rank's alone
    say(f"error: {message}", "red")


class _LogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(message_of(record), "yellow" if record.levelno >= logging.WARNING else "")


log.addHandler(_LogHandler())
log.setLevel(logging.INFO)
log.propagate = False


def finish(result: Any, as_json: bool, show: Callable[[Any], None]) -> None:
    if not as_json:
        show(result)
    elif SPEAKS:
        print(json.dumps(result.to_json()))


def table(words: Iterable[str], numbers: Iterable[str], title: str | None = None) -> Table:
    """Columns of `words` are set left, and those of `numbers` right."""
    grid = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    if title:
        grid.title, grid.title_justify, grid.title_style = plain(title), "left", "bold"
    for header in words:
        grid.add_column(header, overflow="fold")
    for header in numbers:
        grid.add_column(header, justify="right", no_wrap=True)
    return grid


def figure(value: float | None, digits: int = 3) -> str:
    return "n/a" if value is None else f"{value:.{digits}f}"


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    if hours:
        return f"{hours} h {minutes:02} min"
    return f"{minutes} min {seconds:02} s" if minutes else f"{seconds} s"


@contextmanager
def progress_bar() -> Iterator[Callable[[str, float | None, str], None]]:
    """Yields a function that shows a label, the share done and a remark. It is silent unless on a terminal."""
    from rich.progress import BarColumn, Progress, TextColumn

    label = TextColumn("{task.description}", markup=False)
    remark = TextColumn("{task.fields[remark]}", markup=False)
    options: dict[str, Any] = {"transient": True, "redirect_stdout": False, "refresh_per_second": 4}
    with Progress(label, BarColumn(24), remark, console=err, disable=not err.is_terminal, **options) as bar:
        task = bar.add_task("starting", total=None, remark="")

        def show(text: str, done: float | None, note: str) -> None:
            total = None if done is None else 1
            bar.update(task, description=plain(text), total=total, completed=done, remark=note)

        yield show
