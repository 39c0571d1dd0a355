from dataclasses import fields, replace

import numpy as np
import pytest

from shuffledet.errors import InputError
from shuffledet.metrics import curves
from shuffledet.metrics.curves import image_quality, weighted_map
from shuffledet.metrics.matching import Matches
from shuffledet.metrics.scores import score
from tests.metrics.scenes import NAMES, found, random_scene, sample

A, B = [0, 0, 20, 20], [50, 50, 90, 90]


@pytest.mark.parametrize("seed", range(12))
def test_weights_equal_really_duplicating_images(seed):
    samples, detections = random_scene(seed, tied_scores=False)
    matches = score(samples, detections, NAMES).box.matches
    draws = np.random.default_rng(seed).integers(0, len(samples), (4, len(samples)))
    expected = [
        score(
            [replace(samples[i], id=id) for id, i in enumerate(draw)], [detections[i] for i in draw], NAMES
        ).box.map
        for draw in draws
    ]
    weights = [np.bincount(draw, minlength=len(samples)) for draw in draws]
    np.testing.assert_allclose(
        weighted_map(matches, np.array(weights)), np.array(expected, float), atol=1e-12
    )


def test_weights_of_one_give_the_plain_score_in_any_batch_size(monkeypatch):
    samples, detections = random_scene(0)
    box = score(samples, detections, NAMES).box
    ones = np.ones(len(samples), int)
    assert float(weighted_map(box.matches, ones)) == pytest.approx(box.map)
    monkeypatch.setattr(curves, "_BATCH_CELLS", 1)
    assert weighted_map(box.matches, np.array([ones, 0 * ones, 2 * ones]))[:2] == pytest.approx(
        [box.map, np.nan], nan_ok=True
    )


def test_image_quality():
    samples = [sample(boxes, id=id) for id, boxes in enumerate([[A], [A, B], [], [], [A]])]
    detections = [found([A, B], [0.9, 0.1]), found([A]), found([]), found([A]), found([[0, 0, 20, 14.5]])]
    matches = score(samples, detections, ["a"]).box.matches
    assert image_quality(matches) == pytest.approx([1, 2 / 3, 1, 0, 0.5])
    assert image_quality(matches, 0.0)[0] == pytest.approx(2 / 3)


def test_a_record_survives_saving(tmp_path):
    matches = score(*random_scene(0), NAMES).box.matches
    matches.save(tmp_path / "matches.npz")
    loaded = Matches.load(tmp_path / "matches.npz")
    for field in fields(Matches):
        np.testing.assert_array_equal(getattr(loaded, field.name), getattr(matches, field.name), strict=True)


def test_a_broken_record_is_named(tmp_path):
    score(*random_scene(0), NAMES).box.matches.save(tmp_path / "cut.npz")
    (tmp_path / "cut.npz").write_bytes((tmp_path / "cut.npz").read_bytes()[:500])
    np.savez(tmp_path / "other.npz", a=[1])
    np.savez(tmp_path / "pickled.npz", image_ids=np.array([{}], object))
    for name in "cut.npz", "other.npz", "pickled.npz", "missing.npz":
        with pytest.raises(InputError, match=name):
            Matches.load(tmp_path / name)
