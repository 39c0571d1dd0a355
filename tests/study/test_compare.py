import json
import shutil

import pytest
from scipy import stats

import shuffledet
from shuffledet import InputError
from shuffledet.study.folder import StudyFolder
from shuffledet.study.gather import gather
from shuffledet.study.statistics import resampled_scores

pytestmark = pytest.mark.usefixtures("no_report")


@pytest.fixture
def runs(copy):
    """The baseline's folder of runs and the variant's, as `train` might have left them."""
    folder = StudyFolder(copy)
    return [folder.run(arm, 0).path.parent for arm in folder.read().arms]


def edit(file, old, new):
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))


def test_loose_runs_give_what_their_study_did(finished, copy):
    baseline, variant = shuffledet.compare(copy / "runs", device="cpu").variants
    assert (baseline.name, variant.name, variant.paired) == ("baseline", "se@p3", False)
    assert variant.interval == finished.variants[1].interval
    assert variant.image_interval == finished.variants[1].image_interval


def test_a_saved_study_keeps_its_paired_interval(finished, copy):
    plan = json.loads((copy / "study.json").read_text())
    del plan["paired"]
    (copy / "study.json").write_text(json.dumps(plan))
    baseline, variant = shuffledet.ablate(resume=copy, seeds=3).variants
    assert variant.paired and not finished.variants[1].paired
    assert variant.interval == pytest.approx(
        stats.ttest_rel(variant.scores, baseline.scores).confidence_interval()
    )


def test_a_second_change_is_named(runs):
    edit(runs[1] / "seed-0/config.yaml", "mosaic: 1.0", "mosaic: 0.5")
    result = shuffledet.compare(runs, device="cpu")
    assert [one.name for one in result.variants] == ["baseline", "se@p3, mosaic=0.5", "se@p3"]
    assert [one.interval for one in result.variants[1:]] == [None, None]
    assert any("differs from the baseline in attention, mosaic" in note for note in result.notes)


@pytest.mark.parametrize("still_there", [True, False])
def test_other_starting_weights_are_another_variant(runs, flags, tmp_path, still_there):
    starts = [shutil.copytree(runs[0] / f"seed-{n}", tmp_path / name) for n, name in enumerate("ab")]
    other = shutil.copytree(runs[0], tmp_path / "other")
    for folder, start in zip((runs[0], other), starts, strict=True):
        for config in folder.glob("*/config.yaml"):
            edit(config, str(flags["model"]), str(start / "last.safetensors"))
        if not still_there:
            shutil.rmtree(start)
    groups = gather([runs[0], other]).groups
    assert [(g.name, g.seeds) for g in groups] == [("baseline", [0, 1]), ("b/last.safetensors", [0, 1])]


def test_one_start_under_two_names_is_one_variant(runs, tmp_path):
    for seed in (0, 1):
        start = shutil.copy(runs[0] / "seed-0/last.safetensors", tmp_path / f"{seed}.safetensors")
        edit(runs[0] / f"seed-{seed}/config.yaml", "weights: null", f"weights: {start}")
    assert [group.seeds for group in gather(runs).groups] == [[0, 1], [0, 1]]


def test_a_run_given_twice_counts_once(runs):
    evidence = gather([*runs, runs[0] / "seed-0"])
    assert [group.seeds for group in evidence.groups] == [[0, 1], [0, 1]]
    assert "no new evidence" in evidence.notes[0]


def test_what_cannot_be_compared(runs, tmp_path):
    with pytest.raises(InputError, match="differ only in their seeds"):
        gather(runs[:1])
    with pytest.raises(InputError, match="no such folder"):
        gather([runs[0], tmp_path / "absent"])
    edit(runs[1] / "seed-0/result.json", '"data": "', '"data": "other')
    with pytest.raises(InputError, match="different data"):
        gather(runs)


def test_the_bootstrap_draws_the_same_images_for_every_arm(finished):
    matches = [run.matches for run in gather([finished.out]).groups[0].runs]
    together = resampled_scores(matches)
    assert together[1] == pytest.approx(resampled_scores(matches[1:])[0]) and together[1].std() > 0
    assert (resampled_scores(matches, at_50=True) >= together).all()
