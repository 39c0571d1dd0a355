"""Every setting of a training run: its type, its limits and its default."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal

import yaml
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from shuffledet.errors import InputError, suggest
from shuffledet.files import read_yaml, user_path
from shuffledet.notes import log


def listed(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("it should be a number")
    return value


Text = Annotated[str, BeforeValidator(lambda value: str(value) if isinstance(value, Path) else value)]
Whole = Annotated[int, BeforeValidator(_not_boolean), Field(ge=0, lt=2**32)]
Amount = Annotated[float, BeforeValidator(_not_boolean), Field(ge=0, le=1000)]
Fraction = Annotated[float, BeforeValidator(_not_boolean), Field(ge=0, le=1)]


PATH_SETTINGS = ("model", "data", "weights", "encoder", "wordings")
_FIXED_IN_0_1 = {"accumulate": 1, "momentum": 0.9, "muon_rows": 128}


class Settings(BaseModel):
    """None means "choose from the data and the hardware". A run's config.yaml has what was chosen."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    model: Text | None = None
    data: Text | None = None
    weights: Text | None = None
    out: Text | None = None
    attention: str | None = None
    plugin: Annotated[list[Text], BeforeValidator(listed)] = []
    encoder: Text | None = None
    wordings: Text | None = None
    scale: str | None = None
    nc: Whole | None = None
    imgsz: Whole | None = None
    batch: Annotated[Whole, Field(ge=1, le=4096)] | None = None
    epochs: Annotated[Whole, Field(le=100_000)] | None = None
    seed: Whole = 0
    freeze: str = "none"
    val_every: Annotated[Whole, Field(ge=1)] | None = None

    device: str = "auto"
    precision: Literal["auto", "fp32", "bf16", "fp16"] = "auto"
    workers: Annotated[Whole, Field(le=256)] | None = None
    cache: bool | None = None
    compile: bool = False
    graph: bool = False

    optimizer: Literal["muon", "adamw"] = "muon"
    accumulate: Annotated[Whole, Field(ge=1, le=4096)] = 1
    lr: Annotated[Amount, Field(gt=0)] | None = None
    fresh_lr_factor: Annotated[Amount, Field(gt=0)] | None = None
    momentum: Annotated[Fraction, Field(gt=0, lt=1)] | None = None
    weight_decay: Fraction | None = None
    muon_rows: Annotated[Whole, Field(ge=1)] = 64
    warmup: Fraction = 0.03
    decay: Fraction = 0.8
    average: Fraction = 0.04

    box_gain: Amount = 7.5
    class_gain: Amount = 1.0
    dfl_gain: Amount = 1.5
    mask_gain: Amount = 7.5

    start_size: Annotated[Fraction, Field(gt=0)] | None = None
    grow: Fraction = 0.75
    mosaic: Fraction = 1.0
    close_mosaic: Fraction = 0.2
    focus: Fraction = 1.0
    zoom: Annotated[Fraction, Field(lt=1)] = 0.4
    shift: Fraction = 0.1
    mirror: Fraction | None = None
    hue: Fraction = 0.015
    saturation: Fraction = 0.4
    brightness: Fraction = 0.3


def upgraded(saved: Mapping[str, Any]) -> dict[str, Any]:
    """A saved run's or study's settings, with any that are newer than it as its release had them."""
    return _FIXED_IN_0_1 | dict(saved)


def make_settings(values: Mapping[str, Any], source: str = "") -> Settings:
    """Check `values`. Errors begin with `source`."""
    try:
        return Settings.model_validate(values)
    except ValidationError as error:
        problems = []
        for problem in error.errors():
            key = problem["loc"][0]
            if key not in Settings.model_fields:
                problems.append(f"unknown setting '{key}'; {suggest(key, Settings.model_fields)}")
            else:
                cause = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
                problems.append(f"{key} is {problem['input']!r}, but {cause}")
        raise InputError("\n".join(f"{source}: {text}" if source else text for text in problems)) from None


def read_config(file: str | Path) -> dict[str, Any]:
    """What a --cfg file sets, unchecked, with its paths made relative to it."""
    file = user_path(file)
    values = {str(key).replace("-", "_"): value for key, value in read_yaml(file).items()}
    if "backbone" in values:
        return {"model": str(file)}
    for key in values.keys() & {*PATH_SETTINGS, "out", "plugin"}:
        values[key] = beside(file, key, values[key])
    # A saved run or study spells out every setting that has a fixed default, so what it lacks is newer than it.
    fixed = {key for key, field in Settings.model_fields.items() if field.default is not None}
    return upgraded(values) if fixed - values.keys() == fixed & _FIXED_IN_0_1.keys() else values


def beside(file: Path, key: str, value: Any) -> Any:
    """`value` as a path from the folder of `file`, unless it is a built-in name or an address."""
    if isinstance(value, list):
        return [beside(file, key, item) for item in value]
    if not isinstance(value, str) or "://" in value or (key, value) == ("data", "shapes"):
        return value
    path = file.parent / user_path(value.replace("\\", "/"))
    on_the_hub = key == "encoder" and path.suffix != ".json" and not path.exists()
    return value if on_the_hub or (key == "model" and _is_model_name(value, path)) else str(path)


def gather_settings(cfg: str | Path | None, flags: Mapping[str, Any]) -> Settings:
    """Flags override the file, which overrides the defaults."""
    from_file = read_config(cfg) if cfg else {}
    given = {key: value for key, value in flags.items() if value is not None}
    kept = make_settings({key: value for key, value in from_file.items() if key not in given}, str(cfg))
    if kept.plugin:
        log.info(f"{cfg} names Python code, which will be run: {', '.join(kept.plugin)}")
    return make_settings(from_file | given)


def anchored(name: str | None, key: str = "") -> str | None:
    """A file's absolute path. A built-in name or an address is left as it is."""
    if not name or name == "shapes" or not user_path(name).exists():
        return name
    if key == "model" and _is_model_name(name, user_path(name)):
        return name
    return os.path.abspath(user_path(name))  # noqa: PTH100 (a link's target may have lost the suffix)


def _is_model_name(name: str, path: Path) -> bool:
    """`yolo11n` is the built-in model even if a folder, such as a run's, has that name."""
    return re.fullmatch(r"yolo[\w-]+(\.yaml)?", name, re.IGNORECASE) is not None and not path.is_file()


def dump_settings(settings: Settings) -> str:
    """YAML that repeats the run from any folder. It names no `out`, since a run is never overwritten."""
    values = settings.model_dump(exclude={"out"})
    values |= {key: anchored(values[key], key) for key in PATH_SETTINGS}
    values["plugin"] = [anchored(file) for file in settings.plugin]
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True)


def parse_pairs(pairs: Iterable[str]) -> dict[str, Any]:
    """Settings typed as key=value."""
    values = {}
    for pair in pairs:
        key, equals, value = (part.strip() for part in pair.partition("="))
        if not (key and equals):
            raise InputError(f"'{pair}' should be key=value, such as mosaic=0.5")
        values[key.replace("-", "_")] = value
    checked = make_settings(values)
    return {key: getattr(checked, key) for key in values}
