"""The commands that repeat a comparison."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from shuffledet.settings.schema import Role, Settings, keys
from shuffledet.study.folder import Study
from shuffledet.study.gather import Evidence, is_one_study
from shuffledet.study.request import DEFAULT_CAP, USUAL_JUDGING, setting_text


def commands(evidence: Evidence, paths: Sequence[Path]) -> list[str]:
    if is_one_study(paths):
        return [ablate_command(evidence.studies[0])]
    runs = [run.folder.config for group in evidence.groups for run in group.runs]
    trainings = [shlex.join(["shuffledet", "train", "--cfg", short(config)]) for config in runs]
    return [*trainings, shlex.join(["shuffledet", "compare", *map(short, paths)])]


def short(value: Any) -> str:
    """A path as seen from here, if that is shorter. Anything else as it is."""
    text = str(value)
    on_this_drive = Path(text).is_absolute() and Path(text).anchor == Path.cwd().anchor
    return min(text, os.path.relpath(text), key=len) if on_this_drive else text


def ablate_command(study: Study, *on_other_datasets: Study) -> str:
    defaults, flags = Settings().model_dump(), []
    for key, value in study.settings.items():
        if key not in keys(Role.MACHINE) - {"data"} and value != defaults.get(key):
            has_flag = key in keys(Role.FLAG)
            flags.append([f"--{key}", short(value)] if has_flag else ["--set", f"{key}={value}"])
    flags += [["--plugin", short(file)] for file in study.settings["plugin"]]
    flags += [["--data", short(other.settings["data"])] for other in on_other_datasets]
    flags += [["--step", _variant_text(*step)] for step in study.steps()]
    for arm in (arm for arm in study.arms[1:] if not arm.steps):
        is_attention = arm.changes == {"attention": arm.name}
        flags.append(
            ["--attention", arm.name] if is_attention else ["--variant", _variant_text(arm.name, arm.changes)]
        )
    usual = USUAL_JUDGING | {"max_seeds": DEFAULT_CAP, "seeds": None}
    chosen = {key: value for key, value in study.config().items() if key in usual and value != usual[key]}
    flags += [[f"--{key.replace('_', '-')}", str(value)] for key, value in chosen.items()]
    return " \\\n  ".join(["shuffledet ablate", *map(shlex.join, flags)])


def _variant_text(name: str, changes: dict[str, Any]) -> str:
    pairs = [f"{key}={short(value)}" for key, value in changes.items()]
    usual_name = ", ".join(setting_text(*change) for change in changes.items())
    return ",".join(pairs if name == usual_name else [*pairs, f"name={name}"])
