"""Every setting of a training run: its type, its limits and its default."""

import re
from collections.abc import Mapping
from enum import Flag, auto
from functools import cache
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from shuffledet.arguments import listed
from shuffledet.errors import InputError
from shuffledet.settings.vocabulary import suggest_setting


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


def _with_unit(value: object) -> object:
    """A bare number could be seconds, minutes or, as in Ultralytics, hours."""
    if not re.fullmatch(r"(\d*\.?\d+ ?(h|m|min|s) ?)+", text := str(value).strip().lower()):
        raise ValueError("it should have a unit, as 90s, 10m and 1h30m have")
    return text


def classes_text(value: object) -> str:
    """A list or a mapping of classes, as `--classes` spells it. A number is a class's place, and never its name."""

    def word(item: object) -> str:
        if isinstance(item, Mapping):
            return ",".join(f"{name}={'+'.join(map(word, listed(own)))}" for name, own in item.items())
        return f"#{item}" if type(item) is int else str(item)

    return ",".join(map(word, listed(value)))


def seconds(duration: str) -> float:
    units = {"h": 3600, "m": 60, "s": 1}
    return sum(float(amount) * units[unit] for amount, unit in re.findall(r"([\d.]+) ?([hms])", duration))


Duration = Annotated[str, BeforeValidator(_with_unit)]
Text = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)]
Whole = Annotated[int, BeforeValidator(_not_boolean), Field(ge=0, lt=2**32)]
Count = Annotated[Whole, Field(ge=1, le=4096)]
Amount = Annotated[float, BeforeValidator(_not_boolean), Field(ge=0, le=1000)]
Fraction = Annotated[float, BeforeValidator(_not_boolean), Field(ge=0, le=1)]


class Role(Flag):
    """What a setting is to a run or a study, besides a value."""

    CIRCUMSTANCE = auto()  # where and how a run is computed, which is not part of the experiment
    COMMON = auto()  # to all arms of a study: the pairing, or the meaning of a difference, depends on it
    PATH = auto()
    CONTENT = auto()  # a study goes by what it stands for, since files may move
    FLAG = auto()  # it has a flag of its own
    MACHINE = CIRCUMSTANCE | COMMON


class Settings(BaseModel):
    """None means "choose from the data and the hardware". A run's config.yaml has what was chosen."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    model: Annotated[Text | None, Role.PATH | Role.CONTENT | Role.FLAG] = None
    data: Annotated[Text | None, Role.PATH | Role.MACHINE | Role.FLAG] = None
    weights: Annotated[Text | None, Role.PATH | Role.CONTENT | Role.FLAG] = None
    out: Annotated[Text | None, Role.MACHINE] = None
    attention: Annotated[str | None, Role.CONTENT] = None
    backbone: Annotated[Text | None, Role.PATH | Role.CONTENT | Role.FLAG] = None
    teacher: Annotated[Text | None, Role.PATH | Role.FLAG] = None
    unlabelled: Annotated[Text | None, Role.PATH | Role.FLAG] = None
    plugin: Annotated[list[Text], BeforeValidator(listed), Role.MACHINE] = []
    encoder: Annotated[Text | None, Role.PATH] = None
    wordings: Annotated[Text | None, Role.PATH] = None
    scale: Annotated[str | None, Role.CONTENT | Role.FLAG] = None
    class_branch: Literal["auto", "by-rows"] = "auto"
    plugin_rows: Literal["auto", "attention"] = "auto"
    nc: Annotated[Whole | None, Role.COMMON] = None
    classes: Annotated[Annotated[str, BeforeValidator(classes_text)] | None, Role.COMMON] = None
    imgsz: Annotated[Whole | None, Role.FLAG] = None
    batch: Annotated[Count | None, Role.FLAG] = None
    epochs: Annotated[Annotated[Whole, Field(le=100_000)] | None, Role.FLAG] = None
    time: Annotated[Duration | None, Role.FLAG] = None
    seed: Annotated[Whole, Role.COMMON | Role.FLAG] = 0
    freeze: Annotated[str, Role.FLAG] = "none"
    freeze_norms: bool | None = None
    val_every: Annotated[Annotated[Whole, Field(ge=1)] | None, Role.COMMON] = None

    device: Annotated[str, Role.MACHINE] = "auto"
    precision: Annotated[Literal["auto", "fp32", "bf16", "fp16"], Role.CIRCUMSTANCE | Role.FLAG] = "auto"
    workers: Annotated[Annotated[Whole, Field(le=256)] | None, Role.MACHINE] = None
    cache: Annotated[bool | None, Role.MACHINE] = None
    tensorboard: Annotated[bool, Role.MACHINE] = False
    compile: Annotated[bool, Role.CIRCUMSTANCE] = False
    graph: Annotated[bool, Role.CIRCUMSTANCE] = False

    optimizer: Literal["muon", "adamw"] = "muon"
    accumulate: Count = 1
    lr: Annotated[Annotated[Amount, Field(gt=0)] | None, Role.FLAG] = None
    fresh_lr_factor: Annotated[Amount, Field(gt=0)] | None = None
    momentum: Annotated[Fraction, Field(gt=0, lt=1)] | None = None
    weight_decay: Fraction | None = None
    muon_rows: Annotated[Whole, Field(ge=1)] = 64
    warmup: Fraction = 0.03
    warmup_steps: Whole | None = None
    decay: Fraction = 0.8
    average: Fraction = 0.04

    box_loss: str = "ciou"
    nwd_size: Annotated[Amount, Field(gt=0)] | None = None
    box_gain: Amount = 7.5
    class_gain: Amount | None = None
    dfl_gain: Amount = 1.5
    mask_gain: Amount = 7.5
    teacher_gain: Amount = 8.0
    skip_ignored: bool = True

    pixels: Literal["robust", "min-max"] = "robust"
    start_size: Annotated[Fraction, Field(gt=0)] | None = None
    grow: Fraction = 0.75
    mosaic: Fraction = 1.0
    close_mosaic: Fraction = 0.2
    focus: Fraction = 1.0
    zoom: Annotated[Fraction, Field(lt=1)] = 0.4
    shift: Fraction = 0.1
    mirror: Fraction | None = None
    flipud: Fraction = 0.0
    hue: Fraction = 0.015
    saturation: Fraction = 0.4
    brightness: Fraction = 0.3


class Resolved(Settings):
    """With the recipe's open settings chosen."""

    batch: int
    epochs: int
    val_every: int
    workers: int
    lr: float
    fresh_lr_factor: float
    momentum: float
    weight_decay: float
    warmup_steps: int
    class_gain: float
    start_size: float
    mirror: float


@cache
def keys(role: Role) -> frozenset[str]:
    fields = Settings.model_fields.items()
    return frozenset(
        k for k, field in fields if any(isinstance(m, Role) and role in m for m in field.metadata)
    )


def replaced_by(flags: Mapping[str, Any]) -> set[str]:
    """The keys of a file that these flags override. Either length of a run overrides both."""
    lengths = {"epochs", "time"}
    return {*flags, *(lengths if flags.keys() & lengths else ())}


def make_settings(values: Mapping[str, Any], source: str = "") -> Settings:
    """Check `values`. Errors begin with `source`."""
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            key = problem["loc"][0]
            if key not in Settings.model_fields:
                problems.append(f"unknown setting '{key}'; {suggest_setting(key, Settings.model_fields)}")
            else:
                cause = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
                problems.append(f"{key} is {problem['input']!r}, but {cause}")
        raise InputError("\n".join(f"{source}: {text}" if source else text for text in problems)) from None
