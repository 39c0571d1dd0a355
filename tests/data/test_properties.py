"""Any dataset reads back the same from every format, and no damage to a file ends in a traceback."""

import copy
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shuffledet.data.dataset import load_dataset, read_dataset
from shuffledet.data.masks import box_bitmaps, to_rle
from tests.data import writers as w


def seeded(examples):
    return settings(max_examples=examples, derandomize=True, deadline=None, database=None)


def span(side):
    """Two different coordinates, in quarters of a pixel."""
    ends = st.lists(st.integers(0, 4 * side), min_size=2, max_size=2, unique=True)
    return ends.map(lambda pair: sorted(end / 4 for end in pair))


NAMES = ["no", "1", "缺陷", "a & <b>"]
boxes = st.tuples(span(w.WIDTH), span(w.HEIGHT)).map(lambda s: (s[0][0], s[1][0], s[0][1], s[1][1]))
scenes = st.lists(st.tuples(st.sampled_from(NAMES), boxes), min_size=1, max_size=4, unique=True)
datasets = st.fixed_dictionaries(
    {
        "train": st.fixed_dictionaries({"a": scenes, "图 1": st.just([]) | scenes}),
        "val": st.fixed_dictionaries({"c": scenes}),
    }
)


@seeded(15)
@given(splits=datasets, polygons=st.booleans())
def test_every_format_reads_back_the_same(tmp_path_factory, splits, polygons):
    root = tmp_path_factory.mktemp("formats")
    for data in (
        w.yolo(root / "yolo", splits, NAMES, polygons),
        w.coco(root / "coco", splits, NAMES, polygons),
        w.roboflow_coco(root / "roboflow", splits, NAMES, polygons),
        w.labelme(root / "labelme", splits, polygons),
        w.voc(root / "voc", splits),
    ):
        dataset = load_dataset(data, masks=polygons and data.name != "voc")
        assert w.scenes_of(dataset) == splits and not dataset.findings
        for sample in dataset.splits["train"]:
            assert sample.areas == pytest.approx((sample.boxes[:, 2:] - sample.boxes[:, :2]).prod(axis=1))
            assert (box_bitmaps(sample, 4) == 255).all()


TARGETS = {
    "yaml": (w.yolo, "data.yaml"),
    "yolo": (lambda root: w.yolo(root, polygons=True), "train/labels/a.txt"),
    "voc": (w.voc, "Annotations/a.xml"),
    "list": (w.voc, "ImageSets/Main/train.txt"),
    "labelme": (lambda root: w.labelme(root, polygons=True), "train/a.json"),
    "coco": (lambda root: w.coco(root, polygons=True), "annotations/instances_train2017.json"),
    "image": (w.yolo, "train/images/a.jpg"),
}
WORDS = [
    b"",
    b"-",
    b"nan",
    b"1e999",
    b"1e300",
    b"9" * 400,
    b"null",
    b"[]",
    b"{}",
    b'""',
    b"\0",
    b"\xff",
    b"\n",
    b"/",
    b".",
]
VALUES = [
    None,
    True,
    -1,
    0,
    0.5,
    1e300,
    10**400,
    float("nan"),
    "",
    "7",
    "/",
    "\ud800",
    "\0",
    [],
    {},
    [[]],
    [[1]],
    [None],
]
VALUES += [[1, 2], [[1, 2]], ["a"] * 4, {"size": [40, 80], "counts": "0"}, {"size": [1, 1], "counts": [1]}]


def use(root):
    """Read a dataset, and do to whatever was accepted what training does."""
    for samples in read_dataset(root).splits.values():
        for sample in samples:
            assert (sample.boxes[:, :2] < sample.boxes[:, 2:]).all() and (sample.boxes >= 0).all()
            box_bitmaps(sample, 4)
            for outline in filter(None, sample.outlines or ()):
                to_rle(outline, sample.width, sample.height)


@pytest.mark.parametrize("target", TARGETS)
def test_damaged_bytes(tmp_path, target):
    writer, name = TARGETS[target]
    writer(tmp_path)
    tokens = re.findall(rb"[\w.]+|[^\w.]", (tmp_path / name).read_bytes())
    replacements = st.sampled_from(WORDS) | st.sampled_from(tokens)

    @seeded(50)
    @given(st.dictionaries(st.integers(0, len(tokens) - 1), replacements, min_size=1, max_size=3))
    def run(changes):
        w.write(tmp_path / name, b"".join(changes.get(index, token) for index, token in enumerate(tokens)))
        use(tmp_path)

    run()


def slots(value):
    """Each (container, key) inside parsed JSON."""
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from slots(value[key])


@pytest.mark.parametrize("target", ["labelme", "coco"])
def test_wrong_values(tmp_path, target):
    writer, name = TARGETS[target]
    writer(tmp_path)
    original = json.loads((tmp_path / name).read_text())

    @seeded(150)
    @given(st.integers(0, len(list(slots(original))) - 1), st.sampled_from(VALUES))
    def run(index, value):
        content = copy.deepcopy(original)
        container, key = list(slots(content))[index]
        container[key] = value
        w.write(tmp_path / name, content)
        use(tmp_path)

    run()
