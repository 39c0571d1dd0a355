"""Reads finished runs, from studies or from `train`, and sorts them into arms."""

import csv
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from shuffledet.data.locating.listing import image_ids
from shuffledet.errors import InputError
from shuffledet.files import read_text, read_yaml
from shuffledet.metrics.matching import Matches
from shuffledet.model.registry import BLOCKS, Blocks
from shuffledet.settings.migrations import upgraded
from shuffledet.settings.schema import Role, keys
from shuffledet.study.folder import Study, StudyFolder
from shuffledet.study.identity import network_digest, starting_weights, weights_digest
from shuffledet.study.request import setting_text, without
from shuffledet.study.scoring import Scorer
from shuffledet.study.standing import standing
from shuffledet.training.folder import RunFolder
from shuffledet.weights.checkpoint import Model, read_checkpoint

# Runs that differ only in these are repeats of one experiment. The network and the start are told by digests.
_ASIDE = keys(Role.COMMON) | {"model", "scale", "attention", "weights"}
_DEEPEST = 4  # folders searched below the one given


class Run:
    """A finished run. Its scores are those of the final averaged weights."""

    def __init__(self, folder: RunFolder, blocks: Blocks, scorer: Scorer) -> None:
        self.folder, self.blocks, self.scorer = folder, blocks, scorer
        self.settings = upgraded(read_yaml(folder.config))
        try:
            result = scorer.result(folder)
            self.seed: int = self.settings["seed"]
            self.data: str = result["data"]
            self.final: dict[str, Any] = result["final"]
            if self.final["box"]["map"] is None:
                raise InputError(
                    f"{folder.path}: its {scorer.split} images hold no objects, so it has no score"
                )
        except (LookupError, TypeError) as error:
            raise InputError(f"{folder.path}: its result.json is damaged ({error!r})") from error

    @cached_property
    def matches(self) -> Matches:
        return Matches.load(self.scorer.matches(self.folder))

    def model(self) -> Model:
        return read_checkpoint(self.folder.last, self.blocks)[0]

    def curve(self, column: str) -> dict[int, float]:
        """Epoch → a column of metrics.csv, where it has a value."""
        rows = csv.DictReader(read_text(self.folder.metrics).splitlines())
        return {int(row["epoch"]): float(row[column]) for row in rows if row.get(column)}


@dataclass
class Group:
    """The runs of one arm, by seed."""

    name: str
    identity: dict[str, str]  # its digests. Outside a study, those that cannot be had are empty
    runs: list[Run]
    steps: list[str] = field(default_factory=list)

    @property
    def settings(self) -> dict[str, Any]:
        return self.runs[0].settings

    @property
    def seeds(self) -> list[int]:
        return [run.seed for run in self.runs]

    @property
    def start(self) -> str | None:
        return starting_weights(self.settings.get("model"), self.settings.get("weights"))

    def curves(self, column: str) -> tuple[list[int], np.ndarray]:
        """The epochs at which all of its runs were validated, and their (runs, epochs) scores."""
        curves = [run.curve(column) for run in self.runs]
        epochs = sorted(set.intersection(*map(set, curves)))
        return epochs, np.array([[curve[epoch] for epoch in epochs] for curve in curves])

    def repeats(self, other: "Group") -> bool:
        def same(subject: str, if_unknown: bool) -> bool:
            digests = self.identity[subject], other.identity[subject]
            return digests[0] == digests[1] if all(digests) else if_unknown

        same_start = same("starting weights", if_unknown=self.start == other.start)
        same_code = same("network", if_unknown=False) and same("plug-in", if_unknown=True)
        return same_start and same_code and self.changes(other).keys() <= _ASIDE

    def changes(self, other: "Group") -> dict[str, Any]:
        """Its settings that differ from the other's."""
        own = without(self.settings, keys(Role.COMMON) | {"plugin_rows"})  # its effect shows in the network
        return {key: value for key, value in own.items() if value != other.settings.get(key)}


@dataclass
class Evidence:
    groups: list[Group] = field(default_factory=list)  # the baseline first
    studies: list[Study] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    sources: int = 0  # studies and loose runs


def find_groups(path: Path, evidence: Evidence, blocks: Blocks, scorer: Scorer) -> list[Group]:
    if not path.is_dir():
        raise InputError(f"{path}: no such folder")
    found = [group for place in _places(path) for group in _read(place, evidence, blocks, scorer)]
    if not found:
        raise InputError(f"{path}: no finished run is here, and no study with a whole seed")
    return found


def first_study(paths: Sequence[Path]) -> Study | None:
    return next(filter(None, (StudyFolder(place).read() for path in paths for place in _places(path))), None)


def gather(paths: Sequence[Path], blocks: Blocks = BLOCKS, scorer: Scorer | None = None) -> Evidence:
    evidence, scorer = Evidence(), scorer or Scorer()
    for path in dict.fromkeys(paths):
        found = find_groups(path, evidence, blocks, scorer)
        if not evidence.studies:  # in a folder of runs, the plain network is the baseline
            found.sort(key=lambda group: group.settings.get("attention") != "none")
        for group in found:
            _add(group, evidence)
    if len(evidence.groups) < 2:
        raise InputError("these runs differ only in their seeds; give the runs of a variant too")

    baseline, names = evidence.groups[0], set[str]()
    for group in evidence.groups:
        group.runs.sort(key=lambda run: run.seed)
        changes = _changes_text(group, evidence.groups)
        group.name = group.name or ("baseline" if group is baseline else changes or "edited model")
        while group.name in names:
            group.name += " (another)"
        names.add(group.name)
    return evidence


def _changes_text(group: Group, groups: Sequence[Group]) -> str:
    """What sets it apart from the baseline. Weights are often all called `best`, so their folders may be added."""
    starts = list(dict.fromkeys(Path(other.start) for other in groups if other.start))
    names = dict(zip(starts, image_ids(starts), strict=True))
    words = []
    for key, value in group.changes(groups[0]).items():
        text = setting_text(key, value)
        if group.start and value == group.start:
            start = Path(group.start)
            text = text.removesuffix(start.name) + names[start].removesuffix(start.suffix) + start.suffix
        if value is not None or key != "model":
            words.append(text)
    return ", ".join(words)


def is_one_study(paths: Sequence[Path]) -> bool:
    return len(paths) == 1 and StudyFolder(paths[0]).plan.is_file()


def _places(path: Path, depth: int = 0) -> Iterator[Path]:
    """The studies and runs at or under `path`."""
    if StudyFolder(path).plan.is_file() or RunFolder(path).config.is_file():
        yield path
    elif path.is_dir() and depth < _DEEPEST:
        for child in sorted(path.iterdir()):
            yield from _places(child, depth + 1)


def _read(path: Path, evidence: Evidence, blocks: Blocks, scorer: Scorer) -> list[Group]:
    folder = StudyFolder(path)
    evidence.sources += 1
    if study := folder.read():
        seeds, wanted = standing(study, folder, replace(scorer, split=study.split))
        if wanted and not study.auto:
            evidence.notes.append(
                f"The study {path.name} is unfinished: {len(seeds[0])} of its {len(study.seeds)} seeds are used. "
                "Stopping because of what they show would make a false verdict more likely."
            )
        elif wanted:
            evidence.notes.append(
                f"The study {path.name} is undecided, and may go on to {len(study.seeds)} seeds."
            )
        evidence.studies.append(study)
        return [
            Group(
                arm.name,
                arm.identity,
                [Run(folder.run(arm, seed), blocks, scorer) for seed in own],
                arm.steps,
            )
            for arm, own in zip(study.arms, seeds, strict=True)
            if own
        ]
    if not RunFolder(path).result.is_file():
        evidence.notes.append(f"The run {path} is unfinished, and is left out.")
        return []
    run = Run(RunFolder(path), blocks, scorer)
    identity = {"network": network_digest(run.model().network), "starting weights": "", "plug-in": ""}
    group = Group("", identity, [run])
    if group.start and not group.start.startswith("hf://"):  # nothing is fetched for this
        with suppress(InputError):
            identity["starting weights"] = weights_digest(group.start)
    return [group]


def _add(group: Group, evidence: Evidence) -> None:
    first = (evidence.groups or [group])[0].runs[0]
    if stranger := next((run for run in group.runs if run.data != first.data), None):
        raise InputError(
            f"{stranger.folder.path} and {first.folder.path} were trained or scored on different data, "
            "so their scores cannot be compared"
        )
    same = next((other for other in evidence.groups if other.repeats(group)), None)
    if same is None:
        evidence.groups.append(group)
        return
    if twice := [str(seed) for seed in group.seeds if seed in same.seeds]:
        evidence.notes.append(
            f"{group.runs[0].folder.path} repeats an earlier run with the same seed ({', '.join(twice)}). "
            "A repeat is no new evidence, so only the first counts."
        )
    same.runs += [run for run in group.runs if run.seed not in same.seeds]
