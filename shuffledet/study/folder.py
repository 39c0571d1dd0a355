"""The study folder: study.json, and a run folder for each arm and seed."""

import re
from collections.abc import Container, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

from shuffledet.data.splits.saved import SavedSplit, saved_with
from shuffledet.errors import InputError
from shuffledet.files import read_json, user_path, write_text
from shuffledet.runs import numbered
from shuffledet.settings.config import dump_settings
from shuffledet.settings.migrations import FORMAT, upgraded
from shuffledet.study.statistics import Design
from shuffledet.training.folder import RunFolder

Metric = Literal["precision", "recall", "map50", "map", "map_small"]
Split = Literal["val", "test"]
Name = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9-]*$")]
_WINDOWS_DEVICE = re.compile(r"con|prn|aux|nul|(com|lpt)\d")
Saved = TypeVar("Saved", bound=BaseModel)


class Arm(BaseModel):
    """The baseline or a variant."""

    name: str
    folder: Name
    changes: dict[str, Any]  # to the study's settings, as they were asked for
    settings: dict[str, Any]  # with nothing left open
    identity: dict[str, str]
    steps: list[str] = []  # the names of the changes that add up to it


class Stage(BaseModel):
    """A study as it stood when its plan was changed, by someone who could have seen the scores."""

    seeds: int
    finished_seeds: int
    variants: int
    margin: float
    auto: bool = False
    metric: Metric = "map"
    split: Split = "val"
    datasets: int = 1


class Study(BaseModel):
    format: int = FORMAT
    data: str  # the dataset's fingerprint
    settings: dict[str, Any]
    seeds: list[int] = Field(min_length=1)
    margin: float
    arms: list[Arm] = Field(min_length=2)  # the baseline first
    earlier: list[Stage] = []
    machines: list[str] = []  # the software and hardware that have trained its runs
    # The defaults are what a study of format 1 did.
    paired: bool = True
    auto: bool = False  # whether a decided variant stops; `seeds` are then the most that it may have
    metric: Metric = "map"
    split: Split = "val"
    datasets: int = 1  # in the study that this is a part of
    jobs: int = 1

    @property
    def design(self) -> Design:
        count = len(comparisons([arm.steps for arm in self.arms])) * self.datasets
        return Design(self.margin, count, self.paired, len(self.seeds) if self.auto else None)

    def stage(self, finished_seeds: int) -> Stage:
        counts = {"seeds": len(self.seeds), "variants": len(self.arms) - 1, "finished_seeds": finished_seeds}
        return Stage.model_validate(dict(self) | counts)

    def steps(self) -> list[tuple[str, dict[str, Any]]]:
        """Each step's name, and what it changes in the one before."""
        steps: list[tuple[str, dict[str, Any]]] = []
        before: dict[str, Any] = {}
        for arm in (arm for arm in self.arms if arm.steps):
            own = {key: value for key, value in arm.changes.items() if (key, value) not in before.items()}
            if "attention" in own and "attention" in before:
                own["attention"] = own["attention"].removeprefix(f"{before['attention']}+")
            steps.append((arm.steps[-1], own))
            before = arm.changes
        return steps

    def config(self) -> dict[str, Any]:
        """What --cfg takes to repeat the study."""
        seeds = {"seeds": "auto", "max_seeds": len(self.seeds)} if self.auto else {"seeds": len(self.seeds)}
        own = {"margin": self.margin, "metric": self.metric, "split": self.split} | {
            "steps": [{"name": name} | changes for name, changes in self.steps()],
            "variants": [{"name": arm.name} | arm.changes for arm in self.arms[1:] if not arm.steps],
        }
        return seeds | own | {key: value for key, value in self.settings.items() if value is not None}


def comparisons(steps: Sequence[list[str]]) -> list[tuple[int, int]]:
    """From each arm's steps, the numbers of an arm and of one that it is judged against: the baseline, and then
    the step before."""
    later = [(arm, steps.index(own[:-1])) for arm, own in enumerate(steps) if own[1:] and own[:-1] in steps]
    return [(arm, 0) for arm in range(1, len(steps))] + later


class Index(BaseModel):
    format: int = FORMAT
    folders: list[Name] = Field(min_length=2)


class StudyFolder:
    def __init__(self, path: str | Path) -> None:
        self.path = user_path(path)
        self.plan = self.path / "study.json"
        self.config = self.path / "study.yaml"
        self.index = self.path / "datasets.json"  # in place of a plan, if there are several

    def parts(self) -> list["StudyFolder"]:
        """The folder of each dataset, if there are several."""
        if not self.index.is_file():
            return []
        return [StudyFolder(self.path / name) for name in _read(self.index, Index).folders]

    def write_parts(self, parts: Sequence[tuple["StudyFolder", Study]]) -> None:
        write_text(self.index, Index(folders=[part.path.name for part, _ in parts]).model_dump_json(indent=1))
        data = [study.settings["data"] for _, study in parts]
        write_text(self.config, dump_settings(parts[0][1].config() | {"data": data}))

    def run(self, arm: Arm, seed: int) -> RunFolder:
        return RunFolder(self.path / "runs" / arm.folder / f"seed-{seed}")

    def drawn_split(self) -> SavedSplit | None:
        """The one that its runs have used so far."""
        runs = (weights.parent for weights in sorted(self.path.glob("runs/*/*/last.safetensors")))
        return next(map(saved_with, runs), None)

    def has_begun(self, arm: Arm, seeds: list[int]) -> bool:
        return any(self.run(arm, seed).last.exists() or self.run(arm, seed).result.exists() for seed in seeds)

    def finished_seeds(self, study: Study) -> list[int]:
        """Those that every arm has finished."""
        return [s for s in study.seeds if all(self.run(arm, s).result.exists() for arm in study.arms)]

    def read(self) -> Study | None:
        if not self.plan.is_file():
            return None
        study = _read(self.plan, Study)
        for arm in study.arms:
            arm.settings = upgraded({"format": study.format} | arm.settings)
        study.settings, study.format = upgraded({"format": study.format} | study.settings), FORMAT
        return study

    def write(self, study: Study) -> None:
        write_text(self.plan, study.model_dump_json(indent=1))
        write_text(self.config, dump_settings(study.config()))


def folder_name(name: str, taken: Container[str]) -> str:
    """For the folder of an arm or a dataset."""
    stem = "-".join(re.findall(r"[a-z0-9]+", name.lower()))[:60] or "variant"
    names = map(str, numbered(Path(stem)))
    return next(name for name in names if name not in taken and not _WINDOWS_DEVICE.fullmatch(name))


def dataset_name(data: str) -> str:
    """A dataset's YAML is usually called data.yaml, and its folder has the real name."""
    path = Path(data)
    return path.parent.name if path.stem in ("data", "dataset") and path.suffix else path.stem


def _read(file: Path, kind: type[Saved]) -> Saved:
    content = read_json(file)
    if isinstance(content, dict):
        upgraded({"format": content.setdefault("format", 1)}, file)  # a later one is not damaged
    try:
        return kind.model_validate(content)
    except ValidationError as error:
        problem = error.errors()[0]
        place = ".".join(map(str, problem["loc"]))
        raise InputError(f"{file}: it is damaged ({place}: {problem['msg']})") from None
