"""Reading users' text, YAML and JSON within stated limits, and writing files that survive a crash."""

import gc
import json
import os
import re
import stat
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import Any

import yaml

from shuffledet.errors import InputError
from shuffledet.structures import Finding

MEGABYTE = 2**20
MAX_TEXT_BYTES = 256 * MEGABYTE
MAX_JSON_BYTES = 2048 * MEGABYTE
MAX_YAML_BYTES = MEGABYTE // 2
MAX_YAML_DEPTH = 32
MAX_YAML_VALUES = 50_000  # with every alias written out


class FileError(InputError):
    """A fault in one file, which a caller can collect as a finding instead of stopping."""

    def __init__(self, file: str | Path, message: str, line: int | None = None) -> None:
        super().__init__(file, message, line)
        self.finding = Finding("error", str(file), message, line)

    def __str__(self) -> str:
        return str(self.finding)


def user_path(path: str | Path) -> Path:
    """A path as typed, with `~` expanded even where no shell has done it."""
    return Path(os.path.expanduser(path))  # noqa: PTH111 (Path's own method raises on `~name`)


def read_bytes(path: str | Path, limit: int = MAX_TEXT_BYTES) -> bytes:
    try:
        check_file(path, limit)
        with FileIO(path) as stream:
            return stream.readall()
    except OSError as error:
        raise FileError(path, f"cannot be read: {error.strerror}") from None


def read_start(path: Path, count: int = 1024) -> bytes:
    """Enough of a file to tell its kind; nothing if it cannot be read."""
    with suppress(OSError, FileError):
        check_file(path, MAX_JSON_BYTES)
        with path.open("rb", buffering=0) as stream:
            return stream.read(count)
    return b""


def check_file(path: str | Path, limit: int) -> int:
    """The size of an ordinary file. Reading a pipe or a device might never end."""
    status = os.stat(path)  # noqa: PTH116 (building a Path costs more than reading a label file)
    if not stat.S_ISREG(status.st_mode):
        raise FileError(path, "is not a file")
    if status.st_size > limit:
        raise FileError(path, f"holds {status.st_size:,} bytes; the limit is {limit / MEGABYTE:g} MB")
    return status.st_size


def read_text(path: str | Path, limit: int = MAX_TEXT_BYTES) -> str:
    advice = "is not UTF-8 text; save it again with the encoding UTF-8"
    try:
        text = read_bytes(path, limit).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise FileError(path, advice, error.object.count(b"\n", 0, error.start) + 1) from None
    if "\0" in text:
        raise FileError(path, advice)
    return text


class _Loader(yaml.SafeLoader):
    """As people mean it: 010 is ten, not octal eight, and 1:30 and 2027-01-02 are text."""


_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda _, node: node.value)
_Loader.add_constructor(
    "tag:yaml.org,2002:int",
    lambda _, node: int(node.value) if re.fullmatch(r"[-+]?[\d_]+", node.value) else node.value,
)


def read_yaml(path: str | Path, *, as_text: bool = False) -> dict[Any, Any]:
    """A YAML mapping. With `as_text`, every scalar stays as typed, so that `no` is not False."""
    text = read_text(path, MAX_YAML_BYTES)
    try:
        _check_yaml(path, text)
        content = yaml.load(text, yaml.BaseLoader if as_text else _Loader)
    except yaml.MarkedYAMLError as error:
        cause = ", ".join(part for part in (error.context, error.problem) if part)
        if "'\\t'" in cause:
            cause = "YAML allows no tabs here; use spaces"
        elif "escape" in cause:
            cause += "; put a path with backslashes in single quotes"
        line = None
        if mark := error.problem_mark:
            line = mark.line + 1
            cause += _near(text, mark.index)
        raise FileError(path, f"is not valid YAML: {cause}", line) from None
    except FileError:
        raise
    except (yaml.YAMLError, ValueError, LookupError, AttributeError) as error:  # such as `!!int x`
        raise FileError(path, f"is not valid YAML: {str(error).splitlines()[0]}") from None
    if not isinstance(content, dict):
        raise FileError(path, "should hold 'key: value' lines" if content else "is empty")
    return content


def _near(text: str, index: int) -> str:
    """The text round a fault, with characters that cannot be seen spelled out."""
    return f", near {text[max(0, index - 24) : index + 12]!r}" if text else ", as the file is empty"


def _check_yaml(path: str | Path, text: str) -> None:
    """Refuse deep nesting, alias bombs and repeated keys from the parser's events, before any is built."""
    values = 0
    anchor_sizes: dict[str | None, int] = {}
    # For each open collection: its first event, the count of values before it, and its children so far.
    stack: list[tuple[yaml.CollectionStartEvent, int, list[Any]]] = []
    key_lines: dict[tuple[int, str], int] = {}
    for event in yaml.parse(text, yaml.SafeLoader):
        line = event.start_mark.line + 1 if event.start_mark else 0
        if isinstance(event, yaml.CollectionEndEvent):
            start, before, _ = stack.pop()
            anchor_sizes[start.anchor] = values - before
        if not isinstance(event, yaml.NodeEvent):
            continue
        if stack:
            parent, before, children = stack[-1]
            is_key = isinstance(parent, yaml.MappingStartEvent) and len(children) % 2 == 0
            if is_key and isinstance(event, yaml.ScalarEvent):
                if first := key_lines.get((before, event.value)):
                    raise FileError(path, f"'{event.value}' is given twice, here and on line {first}", line)
                key_lines[before, event.value] = line
            children.append(event)
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append((event, values, []))
            anchor_sizes[event.anchor] = MAX_YAML_VALUES  # an alias inside its own anchor never ends
        values += anchor_sizes.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        if len(stack) > MAX_YAML_DEPTH:
            raise FileError(path, f"is nested deeper than the limit of {MAX_YAML_DEPTH} levels", line)
        if values > MAX_YAML_VALUES:
            raise FileError(path, f"passes the limit of {MAX_YAML_VALUES:,} values, counting aliases", line)


def read_json(path: str | Path, *, object_hook: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """`object_hook` sees each object as it is parsed, and can shrink it before the next is read."""
    text = read_text(path, MAX_JSON_BYTES)
    try:
        return json.loads(text, object_hook=object_hook)
    except json.JSONDecodeError as error:
        message = f"is not valid JSON: {error.msg.removesuffix(' at')}{_near(text, error.pos)}"
        raise FileError(path, message, error.lineno) from None
    except RecursionError:
        raise FileError(path, "is nested too deeply to be read as JSON") from None
    except ValueError as error:  # a number with thousands of digits
        raise FileError(path, f"is not valid JSON: {error}") from None


@contextmanager
def collector_paused() -> Iterator[None]:
    """Parsed files have no cycles, and searching a million new objects for some takes seconds."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def atomic_write(path: str | Path) -> Iterator[Path]:
    """Yield a temporary path to write. `path` then holds either the old file or all of the new one."""
    path = Path(path)
    # One fixed name, so that the next write reuses whatever a killed process left behind.
    temporary = path.with_name(f".{path.stem}.partial{path.suffix}")
    try:
        yield temporary
        with temporary.open("rb+") as stream:
            os.fsync(stream.fileno())
        _replace(temporary, path)
    except OSError as error:
        if error.errno and error.filename in (None, str(temporary)):  # a full disk names no file
            error.filename = str(path)
        raise
    finally:
        temporary.unlink(missing_ok=True)


def _replace(new: Path, old: Path) -> None:
    """Windows refuses while another program has either file open, as a virus scanner briefly does."""
    for _ in range(20 if sys.platform == "win32" else 0):
        with suppress(PermissionError):
            new.replace(old)
            return
        time.sleep(0.05)
    new.replace(old)


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as temporary:
        temporary.write_text(text, encoding="utf-8")


def csv_text(value: object) -> str:
    """A CSV cell that a spreadsheet shows as text instead of running it as a formula."""
    is_formula = isinstance(value, str) and re.match(r"\s*[=+\-@]|[\t\r]", value)
    return f"'{value}" if is_formula else str(value)
