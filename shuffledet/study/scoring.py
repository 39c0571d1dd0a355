"""A finished run's scores on the split that a study goes by."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from shuffledet.data.dataset import load_dataset
from shuffledet.data.splits.saved import saved_with
from shuffledet.errors import InputError
from shuffledet.files import read_json, read_yaml, write_text
from shuffledet.infer.val import val
from shuffledet.logs import only_from
from shuffledet.settings.config import read_config
from shuffledet.settings.schema import make_settings
from shuffledet.study.folder import Split
from shuffledet.training.folder import RunFolder
from shuffledet.training.prepare import fingerprint, read_data


@dataclass
class Scorer:
    """Training scores the validation split. The test split is scored here, once, and kept in the run's folder."""

    split: Split = "val"
    data: str | None = None  # if it is not where the runs found it
    device: str = "auto"
    plugin: Sequence[str | Path] = ()
    _results: dict[tuple[Path, Split], Any] = field(default_factory=dict)
    _checked: set[str] = field(default_factory=set)
    _digests: dict[str, str] = field(default_factory=dict)

    def result(self, run: RunFolder) -> Any:
        """`data` is a fingerprint of all that it was trained and scored on, and `final` has the scores."""
        if (key := (run.path, self.split)) not in self._results:
            trained = read_json(run.result)
            self._results[key] = trained if self.split == "val" else self._tested(run, trained["data"])
        return self._results[key]

    def matches(self, run: RunFolder) -> Path:
        return run.matches if self.split == "val" else run.path / "test-matches.npz"

    def _tested(self, run: RunFolder, trained_on: str) -> Any:
        file, data = run.path / "test.json", self.data or read_yaml(run.config)["data"]
        if self.data and trained_on not in self._checked:
            self._check_moved(run, trained_on)
            self._checked.add(trained_on)
        kept = read_json(file) if file.is_file() else None
        try:
            digest = f"{trained_on}+{self._digest(data)}"
        except InputError:
            if kept and not self.data:  # the dataset has gone
                return kept
            raise
        if not kept or kept["data"] != digest:
            with only_from("ERROR"):
                scores = val(run.last, data, split="test", device=self.device, plugin=self.plugin)
            (scores.mask or scores.box).matches.save(self.matches(run))
            write_text(file, json.dumps(kept := {"data": digest, "final": scores.to_json()}, indent=1))
        return kept

    def _check_moved(self, run: RunFolder, trained_on: str) -> None:
        """`data` may say where the run's dataset is now, but may not be another."""
        settings = make_settings(read_config(run.config))
        if self.data != settings.data:
            masks, there = (
                "mask" in read_json(run.result)["final"],
                settings.model_copy(update={"data": self.data}),
            )
            if fingerprint(read_data(there, masks, saved_with(run.path))) != trained_on:
                raise InputError(f"{self.data}: this is not the dataset that {run.path} was trained on")

    def _digest(self, data: str) -> str:
        if data not in self._digests:
            dataset = load_dataset(data, ["test"])
            splits = dict.fromkeys(("train", "val"), dataset.splits["test"])
            self._digests[data] = fingerprint(replace(dataset, splits=splits))
        return self._digests[data]


def scored_kind(finals: Sequence[dict[str, Any]]) -> str:
    return "mask" if all("mask" in final for final in finals) else "box"
