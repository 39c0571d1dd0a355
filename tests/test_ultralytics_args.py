"""An Ultralytics args.yaml as --cfg."""

import logging
from pathlib import Path

import pytest
import yaml

import shuffledet
from shuffledet import InputError
from shuffledet.settings.config import gather_settings

JOB = {"model": "yolo11n.pt", "data": "data.yaml", "epochs": 50, "imgsz": 320}
UNTOUCHED = {"task": "detect", "mode": "train", "batch": 16, "optimizer": "auto", "lr0": 0.01, "time": None}
UNTOUCHED |= {"momentum": 0.937, "fliplr": 0.5, "scale": 0.5, "cls": 0.5, "close_mosaic": 10, "patience": 100}
UNTOUCHED |= {"format": "torchscript", "plots": True, "mixup": 0.0}
PLACE = {"device": "0", "project": "old", "name": "first", "workers": 8, "save_dir": "old/first"}


@pytest.fixture
def write(tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    caplog.set_level(logging.INFO, "shuffledet")

    def write(**changes):
        file = tmp_path / "work/runs/detect/train/args.yaml"
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(yaml.safe_dump(JOB | UNTOUCHED | PLACE | changes))
        return file

    return write


def chosen(file, **flags):
    return gather_settings(file, flags).model_dump(exclude_unset=True)


def test_their_defaults_and_their_machine_are_passed_over_aloud(write, caplog):
    assert chosen(write()) == JOB
    assert "our recipe decides: batch" in caplog.text and "machine: device" in caplog.text
    assert "WARNING" not in caplog.text


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({"fliplr": 0.0, "flipud": 0.5, "batch": 4}, {"mirror": 0, "flipud": 0.5, "batch": 4}),
        ({"scale": 0.2, "cls": 2.0}, {"zoom": 0.2, "class_gain": 2}),
        ({"close_mosaic": 5, "warmup_epochs": 1}, {"close_mosaic": 0.1, "warmup": 0.02}),
        ({"optimizer": "AdamW", "lr0": 0.002}, {"optimizer": "adamw", "lr": 0.002}),
        ({"freeze": [0, 1, 2], "amp": False}, {"freeze": "3", "precision": "fp32"}),
        ({"classes": [0, 2]}, {"classes": "#0,#2"}),
        ({"classes": [0, 2], "single_cls": True}, {"classes": "item=#0+#2"}),
    ],
)
def test_what_the_author_chose_is_translated(write, theirs, ours):
    assert chosen(write(**theirs)) == JOB | ours


@pytest.mark.parametrize(
    "theirs",
    [{"optimizer": "SGD", "lr0": 0.02}, {"patience": 5}, {"mixup": 0.1}, {"batch": -1}, {"of_a_fork": 1}],
)
def test_what_is_not_used_gets_a_warning(write, caplog, theirs):
    assert chosen(write(**theirs)) == JOB
    warnings = " ".join(record.message for record in caplog.records if record.levelno == logging.WARNING)
    assert all(f"{key}={value}" in warnings for key, value in theirs.items())


def test_hours_replace_epochs_and_flags_replace_both(write, caplog):
    file = write(time=0.5)
    settings = gather_settings(file, {})
    assert (settings.time, settings.epochs) == ("30m", None)
    caplog.clear()
    assert chosen(file, epochs=3, batch=16) == JOB | {"epochs": 3, "batch": 16}
    assert "30m" not in caplog.text


def test_paths_are_found_where_the_run_was_started(write, tmp_path):
    file = write(data="sets\\a.yaml")
    (tmp_path / "work/sets").mkdir()
    (tmp_path / "work/sets/a.yaml").touch()
    assert Path(chosen(file)["data"]) == tmp_path / "work/sets/a.yaml"


def test_a_file_that_a_person_wrote_keeps_its_place_and_refuses_a_slip(write):
    file = write()
    file.write_text("{task: detect, mode: train, device: cpu, project: mine, name: '007'}")
    assert chosen(file) == {"device": "cpu", "out": str(Path("mine/007"))}
    file.write_text("{task: detect, mode: train, flipr: 0}")
    with pytest.raises(InputError, match=r"args.yaml: unknown setting 'flipr'; did you mean 'fliplr'"):
        chosen(file)


@pytest.mark.parametrize(
    ("key", "advice"), [("fliplr", "'mirror'"), ("project", "'out'"), ("patience", "--epochs or --time")]
)
def test_one_of_their_keys_in_a_file_of_ours_is_an_error_with_our_word(tmp_path, key, advice):
    (tmp_path / "run.yaml").write_text(f"epochs: 3\n{key}: 1")
    with pytest.raises(InputError, match=advice):
        chosen(tmp_path / "run.yaml")


@pytest.mark.parametrize(("theirs", "cause"), [({"task": "pose"}, "pose"), ({"freeze": [3]}, "first rows")])
def test_what_cannot_be_done_is_refused(write, theirs, cause):
    with pytest.raises(InputError, match=f"args.yaml: .*{cause}"):
        chosen(write(**theirs))


@pytest.mark.parametrize("theirs", [{"plugin": "code.py"}, {"model": "code.py:build"}])
def test_the_file_runs_no_code(write, blobs, tmp_path, theirs):
    file = write(data=str(blobs), **theirs)
    for folder in (tmp_path, file.parent):
        (folder / "code.py").write_text("open('ran', 'w').close()")
    with pytest.raises(InputError, match="--plugin"):
        shuffledet.train(cfg=file)
    assert not (tmp_path / "ran").exists()
