"""Ultralytics' way of typing a command, `detect train data=data.yaml epochs=3`, rewritten as our flags."""

import glob
import os
import re
from collections.abc import Container, Mapping
from typing import Any

from typer.core import TyperGroup

from shuffledet.arguments import listed
from shuffledet.cli.options import Command
from shuffledet.errors import InputError
from shuffledet.logs import transcribed
from shuffledet.settings import vocabulary


class Group(TyperGroup):
    """Finds the command in `detect train ...`, and in `task=detect mode=train ...`."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if args and args[0] in (*vocabulary.TASKS, *vocabulary.OTHER_TASKS):
            args = [*args[1:2], f"task={args[0]}", *args[2:]]
        if args and "=" in args[0] and not args[0].startswith("-"):
            if not (
                mode := next((arg for arg in args if arg.startswith("mode=") or arg in self.commands), None)
            ):
                raise InputError("name the command first, as in: shuffledet train data=data.yaml")
            args = [mode.removeprefix("mode="), *(arg for arg in args if arg != mode)]
        return super().parse_args(ctx, args)


class PairsCommand(Command):
    """Takes key=value words, and Ultralytics' keys as flags, beside its own flags."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if self.name == "train":
            ctx.with_resource(transcribed())  # what is said here belongs in the run's log too
        options = {flag: one for one in self.get_params(ctx) for flag in (*one.opts, *one.secondary_opts)}
        options = {flag: one for flag, one in options.items() if flag.startswith("-")}
        arguments = [one.name for one in self.params if one not in options.values()]
        flags, positional, pairs = _sort_out(args, options, arguments)
        if not pairs or "--help" in flags:
            return super().parse_args(ctx, args)

        from shuffledet.settings.config import parse_pairs
        from shuffledet.settings.schema import Settings
        from shuffledet.settings.ultralytics.commands import RULES
        from shuffledet.settings.ultralytics.translation import Translation

        given = self.make_parser(ctx).parse_args(list(flags))[0]
        given = {key: value for key, value in given.items() if isinstance(value, str | list)}
        translation = Translation(pairs, parse_pairs(given.pop("pairs", [])) | _with_numbers(given))
        RULES[str(self.name)](translation)
        own = {*arguments, *(flag[2:].replace("-", "_") for flag in options)} - {"set", "help"}
        translation.finish(own | (Settings.model_fields.keys() if "--set" in options else set()))
        ours = dict(translation.ours)
        if arguments:
            positional = [*listed(ours.pop("weights", None)), *positional]
        if arguments and not (positional or "predictions" in {*ours, *given}):
            raise InputError(f"{self.name} needs the weights, as in model=best.pt")
        positional += listed(ours.pop("source", None))
        flags += [word for key, value in ours.items() for word in _as_flag(key, value, options)]
        rest = super().parse_args(ctx, [*flags, "--", *map(str, positional)])
        translation.report()
        return rest


def _with_numbers(flags: Mapping[str, Any]) -> dict[str, Any]:
    return {key: int(value) if str(value).isdecimal() else value for key, value in flags.items()}


def _sort_out(
    args: list[str], options: Mapping[str, Any], arguments: Container[object]
) -> tuple[list[str], list[str], dict[str, str]]:
    """Our flags with their values, the other words, and the pairs."""
    flags: list[str] = []
    positional: list[str] = []
    pairs: dict[str, str] = {}
    waiting = list(args)
    while waiting:
        word = waiting.pop(0)
        head, equals, value = word.partition("=")
        key = head.removeprefix("--").replace("-", "_")
        if word == "--":
            return flags, positional + waiting, pairs
        if head in options:
            has_value = waiting and not (equals or options[head].is_flag)
            flags += [word, waiting.pop(0)] if has_value else [word]
            continue
        is_their_flag = word.startswith("--") and (key in vocabulary.KEYS or key in arguments)
        is_bare_switch = vocabulary.is_switch(word) and "weights" not in arguments  # as in `train resume`
        if not (is_their_flag or is_bare_switch or _is_pair(word)):
            (flags if word.startswith("-") else positional).append(word)
            continue
        if not equals:
            follows = waiting[0] if waiting else "--"
            if vocabulary.is_switch(key) and follows.lower() not in ("true", "false"):
                value = "True"
            elif follows.startswith("--"):
                raise InputError(f"{word} needs a value")
            else:
                value = waiting.pop(0)
        while value.startswith("[") and value.endswith(",") and waiting:  # the shell has cut up [0, 2]
            value += waiting.pop(0)
        if key in pairs:
            raise InputError(f"{key} is given twice, as {pairs[key]} and as {value}")
        pairs[key] = value
    return flags, positional, pairs


def _is_pair(word: str) -> bool:
    """A file may have such a name too, as `day=1/a.jpg` has."""
    if not re.match(r"[A-Za-z][\w-]*=", word) or os.path.lexists(word):
        return False
    return not any(glob.iglob(word, recursive=True))  # noqa: PTH207 (the pattern is the user's)


def _as_flag(key: str, value: Any, options: Mapping[str, Any]) -> list[str]:
    flag = f"--{key.replace('_', '-')}"
    if flag not in options:
        return [f"--set={key}={value}"]
    if not options[flag].is_flag:
        return [f"{flag}={one}" for one in (listed(value) if options[flag].multiple else [value])]
    if (switch := str(value).lower()) not in ("true", "false", "1", "0"):
        raise InputError(f"{key} is {value!r}, but it should be True or False")
    return [flag] if switch in ("true", "1") else list(options[flag].secondary_opts)
