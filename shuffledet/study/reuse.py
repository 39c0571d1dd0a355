"""`--reuse`: a baseline that another study or `train` has finished is copied, and not trained again."""

import shutil

from shuffledet.errors import InputError, counted
from shuffledet.files import user_path
from shuffledet.logs import log
from shuffledet.model.plugins import load_plugins
from shuffledet.study.folder import Study, StudyFolder
from shuffledet.study.gather import Evidence, Run, find_groups
from shuffledet.study.plan import experiment
from shuffledet.study.scoring import Scorer


def reusable_runs(source: str, study: Study) -> tuple[list[Run], list[str]]:
    """The runs under `source` that are this study's baseline, and the machines that are known to have trained them."""
    evidence, baseline = Evidence(), study.arms[0]
    groups = find_groups(user_path(source), evidence, load_plugins(study.settings["plugin"]), Scorer())
    runs = [
        run
        for group in groups
        if group.identity["starting weights"] or not group.start  # weights that have gone could be any
        for run in group.runs
        if experiment(group.identity, baseline.settings | run.settings)
        == experiment(baseline.identity, baseline.settings)
        and run.data == study.data
        and run.seed in study.seeds
    ]
    if not runs:
        raise InputError(
            f"--reuse {source}: no run there has this baseline's data, network and settings, and one of its seeds"
        )
    return runs, [machine for other in evidence.studies for machine in other.machines]


def copy_runs(runs: list[Run], study: Study, folder: StudyFolder) -> None:
    copied = 0
    for run in runs:
        if not (target := folder.run(study.arms[0], run.seed)).result.exists():
            partial = target.path.with_name(f".{target.path.name}")  # a run is there whole, or not at all
            for stale in (target.path, partial):
                shutil.rmtree(stale, ignore_errors=True)
            shutil.copytree(run.folder.path, partial).rename(target.path)
            copied += 1
    log.info(f"{counted(copied, 'run')} of the baseline copied")
