from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools import mask as coco_mask

from shuffledet.data.labels import bounds
from shuffledet.data.masks import box_bitmaps, decode, decode_tight, encode, to_rle
from shuffledet.structures import Sample


def bitmap(outline, box, size):
    one = np.zeros(1)
    return box_bitmaps(Sample(Path(), 0, 0, 0, np.array([box], float), one, one, one, one, [outline]), size)[
        0
    ]


def test_polygons_give_the_mask_of_pycocotools():
    parts = list(np.random.default_rng(0).uniform(-5, 60, (2, 5, 2)))
    expected = coco_mask.merge(coco_mask.frPyObjects([part.ravel().tolist() for part in parts], 40, 50))
    assert to_rle(parts, 50, 40) == {"size": [40, 50], "counts": expected["counts"].decode()}


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.999, 1])
def test_decode_undoes_encode(share):
    mask = np.random.default_rng(0).random((200, 300)) < share
    assert np.array_equal(decode(encode(mask)), mask)


def test_a_box_alone_and_a_rectangle_fill_their_bitmaps():
    box = (10.3, 20.7, 13.1, 900.2)
    rectangle = np.array(box)[[0, 1, 2, 1, 2, 3, 0, 3]].reshape(4, 2)
    assert (bitmap(None, box, 8) == 255).all() and (bitmap([rectangle], box, 8) == 255).all()


def test_polygon_bitmaps_are_unbiased():
    errors = []
    for triangle in np.random.default_rng(0).uniform(0, 5, (100, 3, 2)):
        box = np.array(bounds(triangle))
        unit = (triangle - box[:2]) / (box[2:] - box[:2])
        cover, centres = bitmap([triangle], box, 16) / 255, (np.arange(16) + 0.5) / 16
        if (area := abs(np.linalg.det(unit[1:] - unit[0])) / 2) > 0.1:
            centroid = np.array([cover.sum(axis=0), cover.sum(axis=1)]) @ centres / cover.sum()
            errors.append([cover.mean() - area, *(centroid - unit.mean(axis=0))])
    assert np.abs(errors).max() < 0.02 and np.abs(np.mean(errors, axis=0)).max() < 0.002


def test_rle_bitmaps_keep_holes_and_parts_of_pixels():
    mask = np.ones((6, 8), bool)
    mask[2:4, 2:4] = False
    assert bitmap(encode(mask), (0, 0, 6, 6), 3).tolist() == [[255] * 3, [255, 0, 255], [255] * 3]
    assert bitmap(encode(mask), (1.75, 2, 3.75, 4), 2).tolist() == [[64, 0], [64, 0]]


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 10**6), st.integers(1, 9), st.integers(1, 9), st.sampled_from([0, 0.1, 0.6, 1]))
def test_a_tight_mask_is_the_whole_one_cropped(seed, height, width, share):
    mask = np.random.default_rng(seed).random((height, width)) < share
    left, top, inside = decode_tight(encode(mask))
    rows, columns = mask.nonzero()
    assert inside.sum() == mask.sum()
    if mask.any():
        assert (left, top) == (columns.min(), rows.min())
        assert np.array_equal(inside, mask[top : rows.max() + 1, left : columns.max() + 1])
