"""Finding the data."""

import os
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from PIL import Image

from shuffledet.data.dataset import load_dataset, read_dataset
from shuffledet.data.names import sided_classes
from shuffledet.data.splits.saved import save_split
from tests.data import writers as w
from tests.data.writers import SCENES, picture, refusal, said, scenes_of, write

NAMES = "names: [cat, dog]\n"
SPLITS = "train: train/images\nval: val/images\n"
BOX = "0 .5 .5 .2 .2\n"


@pytest.fixture
def data(tmp_path):
    return w.yolo(tmp_path / "set")


@pytest.fixture
def flat(tmp_path):
    for index in range(20):
        picture(tmp_path / "flat" / f"{index}.jpg")
        write(tmp_path / "flat" / f"{index}.json", w.labelme_json([("cat", (1, 1, 9, 9))]))
    return tmp_path / "flat"


def files(dataset, split):
    return [sample.file.name for sample in dataset.splits[split]]


@pytest.mark.parametrize(
    "splits",
    [
        "train: ../train/images\nval: ../val/images\ntest: ../test/images\n",
        "train: .\\train\\images\\\nvalid: val\\images\n",
        "train: [train/images]\nval: val\ntest:\n",
        "path: ../set\n" + SPLITS,
        "train: C:\\Users\\me\\set\\train\\images\nval: /content/set/val/images\n",
        "train: train/images\n",
        "",
    ],
)
def test_ways_to_name_the_splits(data, splits):
    assert scenes_of(load_dataset(write(data, splits + NAMES))) == SCENES


def test_a_roboflow_path_prefers_its_own_export_to_one_a_level_up(data):
    w.yolo(data.parent.parent, {"train": {"other": SCENES["val"]["c"]}})
    write(data.with_name("README.roboflow.txt"), "exported")
    assert scenes_of(load_dataset(write(data, "train: ../train/images\n" + NAMES))) == SCENES


def test_a_path_from_another_machine_is_replaced_and_that_is_said(data):
    dataset = load_dataset(write(data, "path: /content/drive/set\n" + SPLITS + NAMES))
    assert scenes_of(dataset) == SCENES and "the YAML's own folder is used" in said(dataset)


def test_another_working_folder_and_a_move(data, tmp_path, monkeypatch):
    data.parent.rename(tmp_path / "moved")
    monkeypatch.chdir(tmp_path / "moved" / "val")
    for name in ("../data.yaml", ".."):
        dataset = load_dataset(name)
        assert scenes_of(dataset) == SCENES and Path(dataset.source).is_absolute()


def test_a_failure_lists_the_paths_tried(data):
    message = refusal(write(data, "train: ../gone/images\nval: val/images\n" + NAMES))
    assert str(data.parent / "gone/images") in message and str(data.parent.parent / "gone/images") in message


def test_an_absent_or_unlabelled_test_split_is_an_error_only_if_asked_for(data):
    write(data, SPLITS + "test: test/images\n" + NAMES)
    assert "test/images" in refusal(data, ["test"])
    picture(data.parent / "test/images/t.jpg")
    assert "no image has a label" in said(load_dataset(data))
    assert "no image has a label" in refusal(data, ["test"])
    assert "no 'nope' split; it has train, val, test" in refusal(data, ["nope"])


@pytest.mark.parametrize(
    "names", ["names: [no, 1, 缺陷]", "names: {2: 缺陷, 0: no, 1: 1}", "names: classes.txt", ""]
)
def test_names_stay_as_typed(data, names):
    write(data.with_name("classes.txt"), "\ufeffno\r\n1\r\n缺陷\r\n\r\n")
    assert load_dataset(write(data, SPLITS + names)).names == ["no", "1", "缺陷"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("nc: 3\n" + NAMES, "'nc' is 3, but 'names' holds 2"),
        ("nc: many\n" + NAMES, "'nc' is 'many'"),
        ("names: {1: cat, 2: dog}", "none numbered 0"),
        ("names: cat, dog", "should be a list"),
        ("names: [cat, {a: b}]", "is not one name"),
        ("kpt_shape: [17, 3]\n" + NAMES, "keypoints"),
        ("valid: val/images\n" + NAMES, "val split twice"),
    ],
)
def test_bad_descriptions(data, text, cause):
    assert cause in refusal(write(data, SPLITS + text))


def test_a_misspelt_key_is_reported(data):
    assert "did you mean 'names'" in said(load_dataset(write(data, SPLITS + "name: [cat, dog]")))


def test_without_names_the_numbers_serve(data):
    data.unlink()
    assert load_dataset(data.parent, ["val"]).names == ["0", "1"]


def test_a_list_of_folders_and_a_file_of_paths(data):
    listing = "./train/images/a.jpg\r\n\r\nC:\\old\\train\\images\\b.jpg\r\n"
    write(data.with_name("list.txt"), listing)
    write(data, "train: list.txt\nval: [val/images, train/images]\n" + NAMES)
    dataset = load_dataset(data, ["train", "valid"])
    assert files(dataset, "train") == ["a.jpg", "b.jpg"]
    assert files(dataset, "valid") == ["c.jpg", "a.jpg", "b.jpg"]
    assert "2 image files are in both train and val" in said(dataset)

    write(data.with_name("list.txt"), listing + "train/images/gone.jpg")
    assert "list.txt, line 4: train/images/gone.jpg was not found; tried" in refusal(data)


def test_images_then_split_under_a_parent_that_is_also_called_images(tmp_path):
    root = tmp_path / "images" / "set"
    for split in ("train", "val"):
        picture(root / "images" / split / "x.v2.png")
        write(root / "labels" / split / "x.v2.txt", BOX)
    write(root / "labels/train/classes.txt", "cat")
    dataset = load_dataset(root)
    assert dataset.names == ["cat"] and not dataset.findings and len(dataset.splits["val"][0].boxes) == 1


def test_linked_folders_are_followed_once(data, tmp_path):
    (data.parent / "train/images").rename(tmp_path / "elsewhere")
    for link in (data.parent / "train/images", tmp_path / "elsewhere/loop"):
        with suppress(OSError):
            link.symlink_to(tmp_path / "elsewhere", target_is_directory=True)
        if not link.is_symlink():
            pytest.skip("Wine makes no symbolic links, and Windows makes them only in developer mode")
    assert scenes_of(load_dataset(data)) == SCENES


def test_any_script_in_paths_under_an_ascii_locale(tmp_path):
    picture(tmp_path / "数据 集/图1.JPG")
    write(tmp_path / "数据 集/图1.txt", "\ufeff" + BOX)
    data = write(tmp_path / "data.yaml", "\ufeff# 🙂\r\ntrain: 数据 集\r\nval: 数据 集\r\nnames: [缺陷]\r\n")
    script = (
        "import sys; from shuffledet.report.check import check; report = check(sys.argv[1], out=sys.argv[2]);"
        "assert report.splits['val'].objects == 1 and not report.errors and 'torch' not in sys.modules"
    )
    locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    subprocess.run(
        [sys.executable, "-c", script, data, tmp_path / "out"], env=os.environ | locale, check=True
    )


def test_junk_is_ignored(data):
    for name in (
        ".DS_Store",
        "._a.jpg",
        "._a.txt",
        "Thumbs.db",
        "labels.cache",
        "__MACOSX/a.jpg",
        ".cache/a.jpg",
    ):
        for folder in ("train/images", "train/labels", "."):
            write(data.parent / folder / name, b"\0\5junk")
    dataset = load_dataset(data.parent)
    assert scenes_of(dataset) == SCENES and not dataset.findings


def test_nothing_is_run_and_nothing_is_written(data):
    write(data, f"{SPLITS}{NAMES}download: |\n  open({str(data.with_name('ran'))!r}, 'w')\n")
    before = {path: path.stat().st_mtime_ns for path in data.parent.rglob("*")}
    assert "never run" in said(load_dataset(data))
    assert before == {path: path.stat().st_mtime_ns for path in data.parent.rglob("*")}


@pytest.mark.parametrize("writer", [w.voc, w.labelme, w.coco])
def test_classes_do_not_depend_on_the_splits_asked_for(tmp_path, writer):
    root = writer(tmp_path, {"train": SCENES["val"], "val": {"b": SCENES["train"]["b"]}})
    for splits in (["val"], ["train"], None):
        assert load_dataset(root, splits).names == ["cat", "dog"]


def test_a_fault_in_a_split_that_is_not_asked_for_does_not_matter(tmp_path):
    write(w.voc(tmp_path) / "Annotations/a.xml", "<broken")
    assert files(load_dataset(tmp_path, ["val"]), "val") == ["c.jpg"]


def test_equal_stems_get_separate_ids(tmp_path):
    for name in ("a/1.jpg", "b/1.jpg", "b/2.jpg", "b/2.png", "b/3.jpg"):
        write(picture(tmp_path / name).with_suffix(".txt"), BOX)
    Image.open(tmp_path / "b/2.jpg").save(tmp_path / "b/2.png")
    ids = [sample.id for sample in load_dataset(tmp_path, ["all"]).splits["all"]]
    assert ids == ["a/1", "b/1", "b/2.jpg", "b/2.png", "3"]


def test_a_drawn_split_is_fixed_and_keeps_copies_together(flat):
    for index in range(20):
        Image.open(flat / f"{index}.jpg").save(flat / f"copy{index}.webp", quality=90)
        shutil.copy(flat / f"{index}.json", flat / f"copy{index}.json")
    dataset = load_dataset(flat, ["train", "val"])
    assert dataset.drawn_split and len(dataset.splits["val"]) == 8 and len(dataset.splits["train"]) == 32
    assert len({sample.file.stem.removeprefix("copy") for sample in dataset.splits["val"]}) == 4
    for again in (load_dataset(flat, ["val"]), read_dataset(flat, decode_all=True)):
        assert files(again, "val") == files(dataset, "val")


def test_a_saved_split_survives_new_images_and_names_lost_ones(flat, tmp_path):
    dataset = load_dataset(flat, ["train", "val"])
    saved = save_split(dataset, tmp_path)
    picture(flat / "new.jpg")
    again = load_dataset(saved, ["train", "val"])
    assert scenes_of(again) == scenes_of(dataset) and "1 images were added" in said(again)
    dataset.splits["val"][0].file.unlink()
    assert "no longer in" in refusal(saved, ["val"])


def test_a_folder_named_as_the_split_is_all_of_it(flat):
    assert len(load_dataset(flat.rename(flat.with_name("valid")), ["val"]).splits["val"]) == 20


def test_one_image_cannot_be_split(tmp_path):
    write(picture(tmp_path / "a.jpg").with_suffix(".txt"), BOX)
    assert "too few images" in refusal(tmp_path, ["train", "val"])


@pytest.mark.parametrize(
    ("writer", "file"),
    [(w.coco, "annotations/instances_train2017.json"), (w.roboflow_coco, "train/_annotations.coco.json")],
)
def test_a_coco_file_is_one_split_or_finds_its_sibling(tmp_path, writer, file):
    file = writer(tmp_path) / file
    assert scenes_of(load_dataset(file, ["train", "val"])) == SCENES
    assert scenes_of(load_dataset(file, ["val"])) == {"val": SCENES["train"]}


def test_a_lone_coco_file_gets_a_drawn_split(tmp_path):
    scenes = {str(index): SCENES["val"]["c"] for index in range(5)}
    file = write(tmp_path / "result.json", w.coco_json(scenes))
    assert f"tried {tmp_path}" in refusal(file)
    for stem in scenes:
        picture(tmp_path / "images" / f"{stem}.jpg")
    dataset = load_dataset(file, ["train", "val"])
    assert dataset.drawn_split and len(dataset.splits["val"]) == 1
    assert files(load_dataset(save_split(dataset, tmp_path), ["val"]), "val") == files(dataset, "val")


@pytest.mark.parametrize("name", ["coco", "voc", "bccd"])
def test_the_shipped_descriptions_work_once_the_files_are_there(tmp_path, name):
    data = Path(shutil.copy(Path(__file__).parents[2] / "datasets" / f"{name}.yaml", tmp_path))
    assert "was not found; tried" in refusal(data, ["train", "val"])
    scenes = SCENES["train"], SCENES["val"]
    if name == "coco":
        w.coco(tmp_path / "coco")
    elif name == "voc":
        w.voc(tmp_path / "VOCdevkit/VOC2007", {"trainval": {"a": scenes[0]["a"]}, "test": scenes[1]})
        w.voc(tmp_path / "VOCdevkit/VOC2012", {"trainval": {"b": scenes[0]["b"]}})
    else:
        w.voc(tmp_path / "BCCD_Dataset/BCCD")
        write(data, data.read_text().replace("RBC, WBC", "cat, dog"))
    dataset = load_dataset(data, ["train", "val"])
    assert scenes_of(dataset) == SCENES and len(dataset.names) == {"coco": 80, "voc": 20, "bccd": 3}[name]


def test_what_is_not_a_dataset(tmp_path):
    assert "no such file or folder" in refusal(tmp_path / "gone")
    assert "holds no image" in refusal(tmp_path)
    assert "is not a dataset" in refusal(write(tmp_path / "set.zip", "PK"))
    assert "is not a dataset description" in refusal(write(tmp_path / "model.yaml", "nc: 80\nbackbone: [1]"))
    assert "is not a COCO dataset" in refusal(write(tmp_path / "results.json", [{"image_id": 1}]))


@pytest.mark.parametrize(
    "pair",
    [
        ("left_hand", "right_hand"),
        ("TurnLeft", "TurnRight"),
        ("L eye", "R eye"),
        ("lefthand", "righthand"),
        ("左手", "右手"),
        ("b", "d"),
        ("2", "5", "<", "ж", "←"),
        ("letter_b", "digit 3"),
        ("left arrow", "keepRight"),
    ],
)
def test_mirror_pairs(pair):
    assert sided_classes(["copyright", *pair, "right whale", "猫", "🙂", "one"]) == list(pair)


def test_spelled_digits_are_not_mirrored_but_a_lone_placeholder_is():
    assert sided_classes(["two", "cat", "Five"]) == ["two", "Five"] and not sided_classes(["0"])


def test_shapes_is_generated_once_and_always_alike(tmp_path, monkeypatch):
    datasets = []
    for cache in ("first", "first", "second"):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / cache))
        write(tmp_path / cache / "shuffledet/shapes.partial/left-by-a-kill", "")
        datasets.append(load_dataset("shapes", ["val"], masks=True))
    assert datasets[0].names == ["circle", "square", "triangle"] and len(datasets[0].splits["val"]) == 48
    assert scenes_of(datasets[0]) == scenes_of(datasets[2]) and not datasets[0].findings
    assert (tmp_path / "first/shuffledet/shapes.partial").exists()  # the second call made nothing
