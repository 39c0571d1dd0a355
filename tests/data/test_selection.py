"""Keeping and merging classes."""

import numpy as np
import pytest

import shuffledet
from shuffledet import InputError
from shuffledet.data.dataset import load_dataset
from shuffledet.data.selection import choose_groups, regroup
from shuffledet.settings.schema import make_settings
from tests import toys

NAMES = ["car", "truck", "0", "c++"]


@pytest.mark.parametrize(
    ("choice", "groups"),
    [
        ("truck, car", {"truck": ["truck"], "car": ["car"]}),
        ("0,1", {"0": ["0"], "truck": ["truck"]}),
        ([0, {"other": ["truck", "0"]}], {"car": ["car"], "other": ["truck", "0"]}),
        ("vehicle=car+truck,*", {"vehicle": ["car", "truck"], "0": ["0"], "c++": ["c++"]}),
        ("c++,rest=*", {"c++": ["c++"], "rest": ["car", "truck", "0"]}),
    ],
)
def test_a_choice_is_read_in_its_order(choice, groups):
    found = choose_groups(make_settings({"classes": choice}).classes, NAMES)
    assert list(found.items()) == list(groups.items())


@pytest.mark.parametrize(
    ("choice", "cause"),
    [("cars", "did you mean 'car'"), ("4", "end at 3"), ("car,a=car+truck", "twice"), ("car=truck,*", "two")],
)
def test_a_wrong_choice_is_refused(choice, cause):
    with pytest.raises(InputError, match=cause):
        choose_groups(choice, NAMES)


def test_a_kept_class_keeps_its_boxes_and_masks_and_every_image_stays(blobs):
    whole = load_dataset(blobs, masks=True)
    green = regroup(whole, {"green": ["green"]})
    assert green.category_ids == [1]
    for before, after in zip(whole.splits["train"], green.splits["train"], strict=True):
        rows = np.flatnonzero(before.classes == 1)
        assert np.array_equal(after.boxes, before.boxes[rows]) and after.classes.tolist() == [0] * len(rows)
        assert all(np.array_equal(after.outlines[n], before.outlines[row]) for n, row in enumerate(rows))


@pytest.mark.parametrize(("choice", "names"), [("green", ["green"]), ("red=red+green", ["red"])])
def test_val_scores_weights_on_the_classes_that_they_learnt(quick, blobs, choice, names):
    run = toys.run(quick | {"classes": choice, "epochs": 6})
    scores = shuffledet.val(run.best, blobs)
    assert shuffledet.load(run.best).names == names and run.box.map > 0
    assert (scores.objects, scores.box.map) == (run.objects, pytest.approx(run.box.map))
    assert (scores.objects == 10) == ("+" in choice)
    assert shuffledet.train(resume=run.out).box.map == pytest.approx(run.box.map)


def test_a_hand_that_is_kept_alone_is_not_mirrored(quick, tmp_path):
    quick["data"] = toys.write_blobs(tmp_path / "hands", (8, 4), ("left hand", "right hand"))
    choices = "mine=left hand", "hand=*"
    assert [toys.loop(quick | {"classes": choice}).job.settings.mirror for choice in choices] == [0, 0.5]
