"""`compare`: the verdicts and the report, from runs that have finished."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from shuffledet.arguments import listed
from shuffledet.errors import InputError
from shuffledet.files import user_path
from shuffledet.hardware import pick_device
from shuffledet.logs import log
from shuffledet.model.plugins import load_plugins
from shuffledet.runs import output_folder
from shuffledet.study.analysis import Comparison, Comparisons, analyse, has_matches
from shuffledet.study.examples import find_examples, validation_data
from shuffledet.study.folder import Metric, Split, StudyFolder
from shuffledet.study.gather import first_study, gather, is_one_study
from shuffledet.study.report import write_overview, write_report
from shuffledet.study.request import Options
from shuffledet.study.scoring import Scorer


def compare(
    *folders: str | Path | Sequence[str | Path],
    out: str | Path | None = None,
    margin: float | None = None,
    metric: Metric | None = None,
    split: Split | None = None,
    data: str | Path | None = None,
    device: str = "auto",
    plugin: Sequence[str | Path] = (),
) -> Comparison | Comparisons:
    """Each folder is a run, a study, or a folder of those. The first run is the baseline's.

    One study's report is written into its own folder. `data` says where the dataset is, if it has moved.
    """
    paths = [user_path(path) for path in listed(folders)]
    if not paths:
        raise InputError("give the folders of the runs or studies to compare")
    chosen = Options(margin=margin, metric=metric, split=split).judging(first_study(paths))
    scorer = Scorer(chosen["split"], str(data) if data else None, device, plugin)
    report = partial(_compare, margin=chosen["margin"], metric=chosen["metric"], scorer=scorer)
    if paths[1:] or not (parts := StudyFolder(paths[0]).parts()):
        return report(paths, out or (paths[0] if is_one_study(paths) else None))
    if data:
        raise InputError(
            f"{paths[0]} has several datasets; give --data with the folder of one, such as {parts[0].path}"
        )
    home = user_path(out or paths[0])
    results = [report([part.path], home / part.path.name) for part in parts]
    if len({result.dataset for result in results}) < len(results):  # their folders' names always differ
        results = [replace(result, dataset=result.out.name) for result in results]
    whole = Comparisons(results, home)
    write_overview(whole, [study for part in parts if (study := part.read())])
    return whole


def _compare(
    paths: list[Path], out: str | Path | None, margin: float, metric: Metric, scorer: Scorer
) -> Comparison:
    device, evidence = pick_device(scorer.device), gather(paths, load_plugins(scorer.plugin), scorer)
    groups, dataset = evidence.groups, None
    try:
        dataset = validation_data(scorer.data or str(groups[0].settings.get("data")), groups[0])
    except InputError:
        if scorer.data:
            raise
        log.warning("the dataset is not where it was, so the report shows no images; --data can point to it")
    with output_folder(out, "compare") as folder:
        comparison = analyse(evidence, margin, metric, device, folder)
        examples = find_examples(groups, dataset, device) if dataset and has_matches(groups) else []
        write_report(comparison, evidence, paths, examples)
    return comparison
