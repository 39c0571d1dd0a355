"""An Ultralytics args.yaml as --cfg. It spells out every setting, of which its author chose only a few."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shuffledet.errors import InputError
from shuffledet.files import user_path
from shuffledet.logs import log
from shuffledet.settings import vocabulary
from shuffledet.settings.schema import Settings, replaced_by
from shuffledet.settings.ultralytics import commands
from shuffledet.settings.ultralytics.translation import Translation

_TELLING_KEYS = 5  # more of their keys than a slip in a file of ours would explain
_LEVELS = 5  # of folders that are searched: from runs/detect/PROJECT/NAME up to where it was started


def is_theirs(values: Mapping[str, Any]) -> bool:
    foreign = (values.keys() & vocabulary.KEYS) - Settings.model_fields.keys()
    return foreign >= {"task", "mode"} or len(foreign) >= _TELLING_KEYS


def translate_file(file: Path, values: Mapping[str, Any], flags: Mapping[str, Any] | None) -> dict[str, Any]:
    """As `read_config`."""
    t = Translation(values, {key: value for key, value in (flags or {}).items() if value is not None})
    t.overridden = replaced_by(t.flags)
    is_record = "save_dir" in values  # a run wrote it, and a person did not
    t.pass_over(*(key for key in values if key in vocabulary.IDLE), heading="no effect on training")
    defaults = [key for key, value in t.left.items() if vocabulary.is_default(key, value)]
    t.pass_over(*defaults, heading="at Ultralytics' defaults, so our recipe decides")
    if is_record:
        t.pass_over(
            *(key for key in values if key in vocabulary.PLACE), heading="left with that run's machine"
        )
        t.drop("resume", why="this is a new run")
        unknown = [key for key in t.left if key not in {*vocabulary.KEYS, *Settings.model_fields}]
        t.drop(*unknown, why="unknown here, and perhaps from a fork or a later release")
    for key in ("model", "data", "pretrained"):
        if isinstance(t.left.get(key), str):
            t.left[key] = _found(file, t.left[key])
    try:
        commands.train(t)
        t.finish(Settings.model_fields)
    except InputError as error:
        raise InputError(f"{file}: {error}") from None
    if flags is not None:
        log.info(f"{file} has Ultralytics' settings")
        t.report()
    return t.ours


def _found(file: Path, name: str) -> str:
    """Their paths start from the folder that the command was run in, which the file does not record."""
    path = user_path(name.replace("\\", "/"))
    if not path.suffix or "://" in name:  # a folder called yolo11n or shapes is not what is meant
        return name
    places = [Path(), *list(file.absolute().parents)[:_LEVELS]]
    return next((str(place / path) for place in places if os.path.exists(place / path)), name)  # noqa: PTH110 (it never raises)
