"""A translation in progress. Every key leaves it by a way that is reported, so none is dropped in silence."""

import ast
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from shuffledet.errors import InputError, shortened, suggest
from shuffledet.files import user_path
from shuffledet.logs import log
from shuffledet.runs import RUNS, free_name
from shuffledet.settings import vocabulary

_TEXTS = {"model", "data", "source", "project", "name", "cfg"}  # name=007 is not 7
_CONSTANTS = {"true": True, "false": False, "none": None, "null": None, "": None}


def literal(key: str, value: Any) -> Any:
    """Typed text as the number, switch or list that it spells. Nothing is evaluated."""
    if not isinstance(value, str) or key not in vocabulary.KEYS:  # ours are read by their own rules
        return value
    if key in _TEXTS:
        return None if value in ("", "None") else value
    if value.lower() in _CONSTANTS:
        return _CONSTANTS[value.lower()]
    for read in (int, float):
        with suppress(ValueError):
            return read(value)
    if value[0] + value[-1] not in ("[]", "()"):
        return value
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return list(ast.literal_eval(f"[{value[1:-1]}]"))
    return [item.strip() for item in value[1:-1].split(",")]  # the shell has eaten the quotes


class Translation:
    def __init__(self, theirs: Mapping[str, Any], flags: Mapping[str, Any]) -> None:
        """`flags` are ours, and were given beside `theirs`."""
        parsed = {key: literal(key, value) for key, value in theirs.items()}
        self.theirs = {key: value for key, value in parsed.items() if value is not None}
        self.left, self.flags = dict(self.theirs), flags
        self.ours: dict[str, Any] = {}
        self.overridden: Collection[str] = ()  # our keys that will be replaced, and so are not reported
        self._lines: dict[str, list[str]] = {"taken": [], "translated": []}
        self._unused: dict[str, list[str]] = {}  # by the reason

    def shown(self, *keys: str) -> str:
        return " ".join(f"{key}={self.theirs[key]}" for key in keys if key in self.theirs)

    def give(self, *keys: str, **ours: Any) -> None:
        """Those of `keys` that are there mean `ours`; without any, they ask for what is done anyway."""
        if not (shown := self.shown(*self._remove(keys))):
            return
        if twice := ours.keys() & self.ours.keys():
            raise InputError(f"{shown} sets {min(twice)}, which is given already")
        self.ours |= ours
        text = " ".join(f"{key}={value}" for key, value in ours.items())
        if not any(key in self.overridden for key in ours):
            is_same = text in ("", shown) or (keys, [*ours]) == (("model",), ["weights"])
            heading, item = ("taken", shown) if is_same else ("translated", f"{shown} as {text}")
            self._lines[heading].append(item)

    def rename(self, names: Mapping[str, str]) -> None:
        for key, name in names.items():
            self.give(key, **{name: self.left.get(key)})

    def drop(self, *keys: str, why: str = "") -> None:
        """They asked for something that is not done, which earns a warning."""
        for key in self._remove(keys):
            self._unused.setdefault(why, []).append(self.shown(key))

    def pass_over(self, *keys: str, heading: str) -> None:
        if names := self._remove(keys):
            self._lines[heading] = [shortened(names, 6)]

    def _remove(self, keys: Collection[str]) -> list[str]:
        return [key for key in keys if self.left.pop(key, None) is not None]

    def number(self, key: str) -> float | None:
        """Its value, if it is there and is a number."""
        value = self.left.get(key)
        return value if type(value) in (int, float) else None

    def finish(self, own: Collection[str]) -> None:
        """Take the keys that are our `own` as they are, and account for the rest."""
        for key, value in list(self.left.items()):
            if key in own:
                self.give(key, **{key: value})
            elif key not in vocabulary.KEYS:
                raise InputError(f"unknown setting '{key}'; {suggest(key, {*own, *vocabulary.KEYS})}")
            elif not value and (key in vocabulary.SWITCHES or vocabulary.is_default(key, value)):
                self.give(key)  # it switches off what is not there
            else:
                self.drop(key, why=vocabulary.ADVICE.get(key, ""))

    def report(self) -> None:
        for heading, items in self._lines.items():
            if items:
                log.info(f"{heading}: {', '.join(items)}")
        for why, items in self._unused.items():
            log.warning(f"{'not used' if why else 'no meaning here'}: {', '.join(items)}{why and '; '}{why}")


def translate_common(t: Translation, command: str) -> None:
    """What is read alike for every command."""
    if (task := t.left.get("task", "detect")) not in vocabulary.TASKS:
        raise InputError(f"task={task} is not implemented; shuffledet has {' and '.join(vocabulary.TASKS)}")
    if (mode := t.left.get("mode", command)) != command:
        raise InputError(f"mode={mode} was given, but the command is {command}")
    t.give("mode")
    t.pass_over("task", heading="left to the model")
    if isinstance(sides := t.left.get("imgsz"), list) and {type(side) for side in sides} == {int}:
        t.give("imgsz", imgsz=max(sides))
    if isinstance(devices := t.left.get("device") if command != "export" else None, list):
        t.give("device", device=",".join(map(str, devices)))
    elif devices == -1:
        t.give("device", device="auto")
    if (batch := t.number("batch")) is not None and (batch == -1 or 0 < batch < 1):
        t.drop("batch", why="the default batch is used, whatever memory is free")


def output_folder(t: Translation, command: str) -> Path:
    """PROJECT/NAME, with a number added if it is in use."""
    folder = user_path(str(t.theirs.get("project", RUNS))) / str(t.theirs.get("name", command))
    return folder if t.theirs.get("exist_ok") is True else free_name(folder)


def translate_folder(t: Translation, command: str) -> None:
    if t.left.keys() & {"project", "name"}:
        t.give("project", "name", "exist_ok", out=str(output_folder(t, command)))
    t.drop("exist_ok", "save_dir", why="the folder is --out, or project and name")
