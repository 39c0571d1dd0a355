"""Files that release 0.3.0 saved open, resume and extend, with that release's results. See make.py."""

import csv
import json
import tarfile

import numpy as np
import pytest
from numpy.testing import assert_allclose

import shuffledet
from tests.format_1.make import ARCHIVE, PHOTOS, PLACEHOLDER, TEXT_SUFFIXES, detections, losses, scores

# Relative. Processors differ by about 1e-5, and one more step of warm-up moves a loss by 2e-2.
LOSS_TOLERANCE = 2e-3
SCORE_TOLERANCE = 0.03  # on four images, mAP jumps when one detection crosses an IoU threshold


@pytest.fixture
def saved(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        for entry in archive:
            file, content = tmp_path / entry.name, archive.extractfile(entry).read()
            if file.suffix in TEXT_SUFFIXES:
                content = content.replace(PLACEHOLDER.encode(), tmp_path.as_posix().encode())
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)
    return tmp_path


@pytest.fixture
def expected(saved):
    return json.loads((saved / "expected.json").read_text())


def held_out(run):
    return json.loads((run / "split-ids.json").read_text())["val"]


def assert_same_detections(found, expected):
    found, expected = np.array(found), np.array(expected)
    assert_allclose(found[:, :2], expected[:, :2], rtol=2e-3)
    assert_allclose(found[:, 2:], expected[:, 2:], atol=0.05)


@pytest.mark.parametrize("name", ["weights.safetensors", "weights.onnx"])
def test_weights_keep_their_scores_and_their_pixel_rule(saved, expected, name):
    result = shuffledet.val(saved / name, saved / "data", split="all")
    assert_allclose(scores(result), expected[name]["scores"], atol=0.005)
    for photo in PHOTOS:
        assert_same_detections(detections(saved / name, saved / photo), expected[name][photo])


def test_weights_that_are_exported_today_keep_their_pixel_rule(saved, expected):
    (saved / "weights.onnx").unlink()
    shuffledet.export(saved / "weights.safetensors")
    for photo in PHOTOS:
        found = detections(saved / "weights.onnx", saved / photo)
        assert_same_detections(found, expected["weights.safetensors"][photo])


def test_a_run_is_scored_on_the_images_that_it_held_out(saved, expected):
    for data in ("data", "finished/split.yaml"):
        result = shuffledet.val(saved / "finished", saved / data)
        assert_allclose(scores(result), expected["finished"]["scores"], atol=0.005)
    # Today's own draw is another, or no test here could tell whether a saved split is kept.
    assert shuffledet.val(saved / "weights.safetensors", saved / "data").images != result.images


def test_a_run_stopped_within_an_epoch_resumes_with_its_own_split_and_recipe(saved, expected):
    result, ending = shuffledet.train(resume=saved / "stopped"), expected["stopped"]
    assert_allclose(losses(result.out), ending["losses"], rtol=LOSS_TOLERANCE)
    assert_allclose(scores(result), ending["scores"], atol=SCORE_TOLERANCE)
    assert_same_detections(detections(result.last, saved / "transparent.png"), ending["transparent.png"])


def test_a_finished_run_repeats_from_its_config(saved, expected):
    result = shuffledet.train(cfg=saved / "finished/config.yaml", out=saved / "again")
    assert held_out(result.out) == held_out(saved / "finished")
    # From scratch, rounding grows with each step: by the third epoch, processors differ by 0.4%.
    assert_allclose(losses(result.out)[0], expected["finished"]["losses"][0], rtol=LOSS_TOLERANCE)
    assert result.box.map50 > 0.7


def test_a_finished_run_is_fine_tuned_on_its_own_split(saved, expected):
    start = {"weights": saved / "finished", "data": saved / "data", "precision": "fp32", "device": "cpu"}
    result = shuffledet.train(**start, epochs=1, pixels="min-max", attention="se@p3", out=saved / "tuned")
    assert held_out(result.out) == held_out(saved / "finished")
    first, _ = csv.DictReader((result.out / "metrics.csv").read_text().splitlines())
    found = [float(first[key]) for key in ("box_map", "box_map50", "mask_map", "mask_map50")]
    assert_allclose(found, expected["finished"]["scores"], atol=0.005)


def test_old_runs_are_compared_with_new_ones(saved, expected):
    old = [saved / "study/runs" / arm / "seed-0" for arm in ("baseline", "shuffle-1")]
    new = [shuffledet.train(cfg=run / "config.yaml", seed=1, out=saved / run.parent.name).out for run in old]
    baseline, variant = shuffledet.compare([*old, *new], out=saved / "report").variants
    assert (baseline.seeds, variant.seeds, variant.paired) == ([0, 1], [0, 1], False)
    assert variant.name == "shuffle@1"
    assert_allclose(losses(new[0]), expected["study"]["baseline/seed-1"], rtol=LOSS_TOLERANCE)


def test_a_half_done_study_continues_and_extends_with_its_own_split_and_recipe(saved, expected):
    study = saved / "study"
    done = {file: file.read_bytes() for file in study.glob("runs/*/seed-0/*.*")}
    continued = shuffledet.ablate(resume=study)
    assert [variant.seeds for variant in continued.variants] == [[0, 1]] * 2
    assert continued.variants[1].paired

    extended = shuffledet.ablate(resume=study, seeds=3, attention=["se@p3"])
    assert [variant.name for variant in extended.variants] == ["baseline", "shuffle@1", "se@p3"]
    assert extended.variants[2].changes == {"attention": "se@p3"}
    assert all(file.read_bytes() == content for file, content in done.items())
    for name, rows in expected["study"].items():
        assert_allclose(losses(study / "runs" / name), rows, rtol=LOSS_TOLERANCE, err_msg=name)
        assert held_out(study / "runs" / name) == held_out(saved / "finished")


def test_a_study_repeats_from_its_config(saved, expected):
    shuffledet.ablate(cfg=saved / "study/study.yaml", out=saved / "again")
    run = saved / "again/runs/shuffle-1/seed-1"
    assert held_out(run) == held_out(saved / "finished")
    assert_allclose(losses(run), expected["study"]["shuffle-1/seed-1"], rtol=LOSS_TOLERANCE)
