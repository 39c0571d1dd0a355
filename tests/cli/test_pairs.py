"""Commands typed as for Ultralytics."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests import toys

# The command, ending where it would call the library.
REHEARSAL = """
import json, sys, shuffledet, shuffledet.cli
def stop(**given):
    print(json.dumps(given, default=str))
    sys.exit()
shuffledet.train = shuffledet.val = shuffledet.export = stop
shuffledet.cli.main()
"""


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("segment train data=d.yaml", {"model": "yolo11n-seg", "data": "d.yaml"}),
        ("task=detect mode=train batch=16 --epochs 20 close_mosaic=5", {"batch": 16, "close_mosaic": 0.25}),
        ("train --fliplr 0 --name 007", {"mirror": 0, "out": str(Path("runs/007"))}),
        ("train classes=[0, 2] imgsz=[96,128]", {"classes": "#0,#2", "imgsz": 128}),
        ("train resume model=run/last.safetensors", {"resume": "run", "model": None}),
        ("train --data a=b.yaml --set mosaic=0", {"data": "a=b.yaml", "mosaic": 0}),
        ("val model=a.pt data=d split=test conf=0.001", {"weights": "a.pt", "split": "test", "conf": None}),
        ("export model=a.pt dynamic=False nms=True", {"weights": "a.pt", "fixed": True, "nms": True}),
    ],
)
def test_words_mean_our_flags(typed, meant, tmp_path):
    arguments = [sys.executable, "-c", REHEARSAL, *typed.split()]
    done = subprocess.run(arguments, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert {key: json.loads(done.stdout).get(key) for key in meant} == meant


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("train epoch=3", "did you mean 'epochs'"),
        ("train epochs=3 --epochs 4", "given twice"),
        ("train fliplr=0 mirror=1", "given already"),
        ("pose train data=d.yaml", "task=pose is not implemented"),
        ("train resume model=last.pt", "--weights last.pt"),
        ("predict source=a.jpg", "model=best.pt"),
    ],
)
def test_bad_words_are_one_line_and_status_2(typed, cause, tmp_path):
    done = toys.command(*typed.split(), cwd=tmp_path)
    assert (done.returncode, done.stderr.count("\n")) == (2, 1) and cause in done.stderr


def test_a_run_says_and_logs_what_became_of_each_word(toy, blobs, tmp_path):
    (tmp_path / "p/n").mkdir(parents=True)
    (tmp_path / "p/n/taken.txt").touch()
    words = "epochs=1", "imgsz=64", "fliplr=0.25", "patience=5", "project=p", "name=n", "--json"
    done = toys.command("detect", "train", f"model={toy}", f"data={blobs}", *words, cwd=tmp_path)
    assert Path(json.loads(done.stdout)["out"]) == Path("p/n-2")
    assert yaml.safe_load((tmp_path / "p/n-2/config.yaml").read_text())["mirror"] == 0.25
    for said in (done.stderr, (tmp_path / "p/n-2/train.log").read_text()):
        assert said.count("fliplr=0.25 as mirror=0.25") == said.count("warning: not used: patience=5") == 1


def test_predict_takes_a_source_flag_beside_a_file_that_looks_like_a_pair(trained, blobs, tmp_path):
    image = blobs.parent / "images/val/val1.png"
    (tmp_path / "day=1.png").write_bytes(image.read_bytes())
    words = "day=1.png", f"model={trained.best}", "--source", image, "save=False", "name=found", "--json"
    done = toys.command("predict", *words, cwd=tmp_path)
    assert [Path(one["file"]).name for one in json.loads(done.stdout)["images"]] == ["day=1.png", "val1.png"]
    assert [file.name for file in sorted((tmp_path / "runs/found").glob("*.j*"))] == ["predictions.json"]
