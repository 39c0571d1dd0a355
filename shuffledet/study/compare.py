"""`compare`: the verdicts and the report, from runs that have finished."""

from collections.abc import Sequence
from pathlib import Path

from shuffledet.errors import InputError
from shuffledet.hardware import pick_device
from shuffledet.model.registry import load_plugins
from shuffledet.runs import new_folder
from shuffledet.study.analysis import Comparison, analyse
from shuffledet.study.folder import StudyFolder
from shuffledet.study.gather import gather
from shuffledet.study.request import DEFAULT_MARGIN, check_margin


def compare(
    *folders: str | Path | Sequence[str | Path],
    out: str | Path | None = None,
    margin: float | None = None,
    data: str | Path | None = None,
    device: str = "auto",
    plugin: Sequence[str | Path] = (),
) -> Comparison:
    """Each folder is a run, a study, or a folder of those. The first run is the baseline's.

    One study's report is written into its own folder. `data` says where the dataset is, if it has moved.
    """
    paths = [
        Path(path) for entry in folders for path in ([entry] if isinstance(entry, str | Path) else entry)
    ]
    if not paths:
        raise InputError("give the folders of the runs or studies to compare")
    margin, chosen = check_margin(margin), pick_device(device)
    load_plugins(plugin)
    evidence = gather(paths)
    one_study = len(paths) == 1 and StudyFolder(paths[0]).plan.is_file()
    out = Path(out or (paths[0] if one_study else new_folder("compare")))
    margin = margin or (evidence.studies[0].margin if evidence.studies else DEFAULT_MARGIN)
    comparison = analyse(evidence, margin, chosen, out)
    return comparison
