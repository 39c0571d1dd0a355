"""Settings that an earlier release saved, as that release meant them."""

from collections.abc import Mapping
from typing import Any

from shuffledet.errors import InputError

FORMAT = 2  # of saved settings
# What a run of format 1 did, where a setting now decides.
_IN_FORMAT_1 = {"warmup_steps": 10, "freeze_norms": False, "skip_ignored": False, "pixels": "min-max"}
_IN_FORMAT_1 |= {"class_branch": "by-rows", "plugin_rows": "attention"}
# Runs are compared by their saved settings, so one that lacks these must equal one that has their defaults.
_OFF_UNLESS_SAVED = {"flipud": 0.0, "box_loss": "ciou", "teacher_gain": 8.0}
_SPELLED_OUT_IN_FORMAT_1 = {"plugin", "compile", "graph", "muon_rows", "grow", "focus", "brightness"}


def upgraded(saved: Mapping[str, Any], source: object = "") -> dict[str, Any]:
    """Saved settings, with any that are newer than them as their release had them."""
    values = dict(saved)
    number = values.pop("format", 1)
    if number not in range(1, FORMAT + 1):
        raise InputError(f"{source}: it has format {number!r:.20}, which needs a newer shuffledet")
    return _OFF_UNLESS_SAVED | (_IN_FORMAT_1 if number == 1 else {}) | values


def is_saved(values: Mapping[str, Any]) -> bool:
    """Format 1 has no number, but unlike a typed file it spells out every setting."""
    return "format" in values or values.keys() >= _SPELLED_OUT_IN_FORMAT_1
