"""What the library has to say goes to this logger. The command line prints it; nothing else does."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from shuffledet.structures import Finding

log = logging.getLogger("shuffledet")
_SHOWN = 8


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
