"""Where a study stands: the runs that count, and those that it still wants."""

from itertools import takewhile
from typing import NamedTuple

from shuffledet.study.folder import Arm, Study, StudyFolder, comparisons
from shuffledet.study.scoring import Scorer, scored_kind


class Standing(NamedTuple):
    seeds: list[list[int]]  # that count, for each arm
    wanted: list[tuple[Arm, int]]  # seed by seed, so that a study stopped at any point can be reported


def standing(study: Study, folder: StudyFolder, scorer: Scorer) -> Standing:
    """It follows from the scores alone, and not from the order in which the runs happened to end."""
    missing = [(arm, s) for s in study.seeds for arm in study.arms if not folder.run(arm, s).result.exists()]
    if not study.auto:
        return Standing([folder.finished_seeds(study)] * len(study.arms), missing)
    runs = ([folder.run(arm, seed) for seed in study.seeds] for arm in study.arms)
    finals = [
        [scorer.result(run)["final"] for run in takewhile(lambda r: r.result.exists(), own)] for own in runs
    ]
    if not all(finals):
        return Standing([[]] * len(study.arms), missing)
    kind = scored_kind([own[0] for own in finals])
    scores = [[final[kind][study.metric] for final in own] for own in finals]
    counts, undecided = [0] * len(study.arms), set()
    for arm, other in comparisons([arm.steps for arm in study.arms]):
        difference = study.design.judge(scores[other], scores[arm])
        for index in (arm, other):
            counts[index] = max(counts[index], difference.seeds)
            if difference.verdict == "inconclusive":
                undecided.add(study.arms[index].name)
    return Standing(
        [study.seeds[:count] for count in counts], [run for run in missing if run[0].name in undecided]
    )
