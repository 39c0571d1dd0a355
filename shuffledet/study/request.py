"""What the user asks of a study: flags and a --cfg file, read and checked."""

import re
from collections.abc import Container, Mapping
from dataclasses import dataclass, field, fields
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal, get_args

from shuffledet.arguments import listed
from shuffledet.data.splits.saved import SavedSplit
from shuffledet.errors import InputError, suggest
from shuffledet.settings.config import read_config, require_plugins
from shuffledet.settings.paths import beside, with_code
from shuffledet.settings.schema import Role, Settings, keys, make_settings, seconds
from shuffledet.settings.vocabulary import suggest_setting
from shuffledet.study.folder import Metric, Split, Study, StudyFolder
from shuffledet.study.sequential import FIRST_LOOK

DEFAULT_SEEDS, DEFAULT_CAP, MOST_SEEDS = 5, 30, 1000
MOST_CAP, MOST_JOBS = 200, 256
USUAL_JUDGING = {"margin": 0.005, "metric": "map", "split": "val"}
_LISTS = ("data", "attention", "variant", "step")


@dataclass(frozen=True)
class Variant:
    name: str
    changes: dict[str, Any]  # to the baseline's settings
    steps: list[str] = field(default_factory=list)  # the names of the changes that add up to it


@dataclass(frozen=True)
class Options:
    """What a study has besides its runs' settings."""

    seeds: int | Literal["auto"] | None = None
    max_seeds: int | None = None
    margin: float | None = None
    metric: Metric | None = None
    split: Split | None = None
    jobs: int | None = None
    reuse: str | None = None

    def __post_init__(self) -> None:
        if self.seeds != "auto" and not _is_count(self.seeds, 2, MOST_SEEDS):
            raise InputError(
                f"--seeds must be auto or a count from 2 to {MOST_SEEDS:,}, not {self.seeds!r}: "
                "one run cannot show its own noise"
            )
        for flag, value, low, high in (
            ("--max-seeds", self.max_seeds, FIRST_LOOK, MOST_CAP),
            ("--jobs", self.jobs, 1, MOST_JOBS),
        ):
            if not _is_count(value, low, high):
                raise InputError(f"{flag} must be a count from {low} to {high}, not {value!r}")
        if self.margin is not None and (not isinstance(self.margin, float) or not 0 < self.margin <= 0.2):
            raise InputError(
                f"--margin must be above 0 and at most 0.2, not {self.margin!r}: it is a fraction, so one point is 0.01"
            )
        for name, word, choices in (("metric", self.metric, Metric), ("split", self.split, Split)):
            if word not in (None, *get_args(choices)):
                raise InputError(f"unknown --{name} '{word}'; {suggest(word, get_args(choices))}")

    def judging(self, saved: Study | None) -> dict[str, Any]:
        """What a verdict goes by: as asked, else as saved, else by default."""
        return {key: getattr(self, key) or getattr(saved, key, usual) for key, usual in USUAL_JUDGING.items()}


@dataclass(frozen=True)
class Request:
    """Only what was given, so that a saved study can supply the rest."""

    settings: dict[str, Any]  # with the first of the datasets
    variants: list[Variant]
    options: Options
    datasets: list[str]
    seconds: float | None = None  # that this command may take
    drawn: SavedSplit | None = None  # of the study that is repeated


def read_request(cfg: str | Path | None, flags: Mapping[str, Any]) -> Request:
    """Flags override the file."""
    given = {key: value for key, value in flags.items() if value is not None}
    from_file = read_config(cfg, given) if cfg else {}
    for key in ("variant", "step"):
        if f"{key}s" in from_file:
            if key in from_file:
                raise InputError(f"{cfg}: it has both '{key}' and '{key}s'; put them in one list")
            from_file[key] = from_file.pop(f"{key}s")
    if from_file.get("reuse"):
        from_file["reuse"] = beside(Path(str(cfg)), "reuse", from_file["reuse"])
    if given.get("seeds", "auto") != "auto":
        from_file.pop("max_seeds", None)
    values = {key: value for key, value in (from_file | given).items() if value is not None}
    own = [item.name for item in fields(Options)]
    known = [*_LISTS, *own, *Settings.model_fields]
    for key in without(values, known):
        source = "" if key in given else f"{cfg}: "
        raise InputError(f"{source}unknown setting '{key}'; {suggest_setting(key, known)}")

    options = Options(**{key: values.pop(key) for key in own if key in values})
    data, attention, others, steps = (listed(values.pop(key, None)) for key in _LISTS)
    make_settings(without(values, given), str(cfg))
    datasets = [_checked({"data": one})["data"] for one in data]
    file = Path(cfg) if cfg else None
    variants, typed = [], [given.get("model")]
    for key, entries in (("step", steps), ("variant", others)):
        read = [_read_variant(entry, None if key in given else file) for entry in entries]
        typed += [variant.changes.get("model") for variant in read if key in given]
        if key == "step":
            read = [*accumulate(read, _added_up, initial=Variant("", {}))][1:]
            read += [Variant(str(flag), {"attention": str(flag)}) for flag in attention]
        variants += read
    plugins = with_code(given.get("plugin"), typed)
    require_plugins(cfg, from_file.get("plugin"), plugins)
    settings = _checked(
        values | ({"plugin": plugins} if plugins else {}) | ({"data": data[0]} if data else {})
    )
    limit = settings.pop("time", None)  # the whole study's: its runs must be equally long
    drawn = StudyFolder(file.parent).drawn_split() if file and file.name == "study.yaml" else None
    return Request(settings, variants, options, datasets, seconds(limit) if limit else None, drawn)


def _added_up(before: Variant, step: Variant) -> Variant:
    """Attention modules add to each other. Any other setting replaces its earlier value."""
    changes, steps = before.changes | step.changes, [*before.steps, step.name]
    if "attention" in before.changes and "attention" in step.changes:
        changes["attention"] = f"{before.changes['attention']}+{step.changes['attention']}"
    return Variant(" + ".join(steps), changes, steps)


def _is_count(value: object, low: int, high: int) -> bool:
    return value is None or (type(value) is int and low <= value <= high)


def without(settings: Mapping[str, Any], names: Container[str]) -> dict[str, Any]:
    return {key: value for key, value in settings.items() if key not in names}


def _checked(values: Mapping[str, Any], source: str = "") -> dict[str, Any]:
    return make_settings(values, source).model_dump(exclude_unset=True)


def _read_variant(entry: Any, file: Path | None) -> Variant:
    """A mapping of settings, or text such as `mine.yaml`, `mosaic=0` or `mine.yaml,scale=s,name=Mine`."""
    if isinstance(entry, Mapping):
        pairs: list[Any] = list(entry.items())
    else:  # a comma ends a value only if a key follows, so attention=shuffle@p3,p4 stays whole
        parts = re.split(r"[,\s]+(?=[\w-]+=)", str(entry).strip())
        pairs = [part.split("=", 1) if re.match(r"[\w-]+=", part) else ("model", part) for part in parts]
    changes: dict[str, Any] = {}
    for key, value in ((str(key).replace("-", "_"), value) for key, value in pairs):
        if key in changes:
            raise InputError(f"variant '{entry}': {key} is given twice; give it once, or make two variants")
        changes[key] = value
    name = str(changes.pop("name", "")) or ", ".join(setting_text(*change) for change in changes.items())
    if not changes or "" in changes.values():
        raise InputError(f"variant '{entry}' should be a model or key=value, such as mosaic=0")
    if fixed := sorted(changes.keys() & keys(Role.COMMON)):
        raise InputError(f"variant '{name}': {fixed[0]} is the same for all of a study, and cannot be varied")
    if "time" in changes:
        raise InputError(f"variant '{name}': a variant takes epochs, and no time")
    if file:
        changes |= {key: beside(file, key, changes[key]) for key in keys(Role.PATH) if key in changes}
    return Variant(name, _checked(changes, f"variant '{name}'"))


def setting_text(key: str, value: Any) -> str:
    """A setting in a variant's name."""
    if value is not None and key in keys(Role.PATH):
        value = Path(str(value)).name.removesuffix(".yaml")
    return str(value) if key in ("model", "attention") else f"{key}={value}"
