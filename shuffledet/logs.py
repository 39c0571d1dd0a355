"""What the library has to say goes to this logger. The command line prints it; nothing else does."""

import logging
import re
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path

from shuffledet.structures import Finding

log = logging.getLogger("shuffledet")
_SHOWN = 8
_CONTROL_CODES = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def plain(text: object) -> str:
    """With its control codes spelled out, so that a terminal shows them and does not obey them."""
    return _CONTROL_CODES.sub(lambda code: ascii(code[0])[1:-1], str(text))


def message_of(record: logging.LogRecord) -> str:
    return "warning: " * (record.levelno >= logging.WARNING) + record.getMessage()


@contextmanager
def only_from(level: str) -> Iterator[None]:
    """Let through only the messages from `level` up, and each only once."""
    said: set[str] = set()

    def is_news(record: logging.LogRecord) -> bool:
        new = record.getMessage() not in said
        said.add(record.getMessage())
        return new and record.levelno >= logging.getLevelName(level)

    log.addFilter(is_news)
    try:
        yield
    finally:
        log.removeFilter(is_news)


def report_findings(findings: Sequence[Finding]) -> None:
    for finding in findings[:_SHOWN]:
        log.log(logging.INFO if finding.severity == "note" else logging.WARNING, str(finding))
    if len(findings) > _SHOWN:
        log.warning(f"and {len(findings) - _SHOWN:,} more; `shuffledet check` lists them all")


class Transcript:
    """Messages with their times, kept until there is a file for them."""

    def __init__(self) -> None:
        self._waiting: list[str] = []
        self._file: Path | None = None

    def add(self, text: str) -> None:
        indented = plain(text).replace("\n", "\n    ")  # so that no user's text can pass for an entry
        self._waiting.append(f"{time.strftime('%Y-%m-%d %H:%M:%S')}  {indented}\n")
        if self._file:
            # A log is not worth a run. What cannot be written now is tried again with the next message.
            with suppress(OSError):
                with self._file.open("a", encoding="utf-8", errors="backslashreplace") as stream:
                    stream.writelines(self._waiting)
                self._waiting.clear()

    @contextmanager
    def written_to(self, file: Path) -> Iterator[None]:
        """Append to `file`, ending with the error if there is one."""
        self._file = file
        try:
            yield
        except (Exception, KeyboardInterrupt) as error:
            self.add("interrupted" if isinstance(error, KeyboardInterrupt) else f"error: {error}")
            raise
        finally:
            self._file = None


_transcript: ContextVar[Transcript | None] = ContextVar("transcript", default=None)


@contextmanager
def transcribed() -> Iterator[Transcript]:
    """All that is logged inside it, from INFO up, whatever the caller has chosen to be shown. It may be nested."""
    if outer := _transcript.get():
        yield outer
        return
    transcript, level, shown = Transcript(), log.level, log.getEffectiveLevel()

    def keep(record: logging.LogRecord) -> bool:
        transcript.add(message_of(record))
        return record.levelno >= shown

    # Not a handler, since Python prints warnings only while a logger has none.
    log.filters.insert(0, keep)
    log.setLevel(min(shown, logging.INFO))
    token = _transcript.set(transcript)
    try:
        yield transcript
    finally:
        _transcript.reset(token)
        log.setLevel(level)
        log.removeFilter(keep)
