import json
import os
import subprocess
import sys

import pytest
import torch

from tests import toys


def test_help_imports_nothing_heavy():
    code = "import sys, shuffledet.cli.commands; print({'torch', 'scipy', 'matplotlib'} & sys.modules.keys())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
    assert "summary" in toys.command("--help").stdout


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["summary", "yolo11q"], "did you mean"),
        (["train", "--set", "mosiac=1"], "did you mean 'mosaic'"),
        (["train", "--cfg", "nowhere.yaml"], "nowhere.yaml"),
        (["val", "--data", "shapes"], "either WEIGHTS or --predictions"),
        (["train", "--attention", "se", "--attention=cbam"], "--attention is given twice"),
        (["val", "a.pt", "--data", "a", "--data", "b"], "--data is given twice"),
        (["predict", "a.pt", "b", "--pictures", "--no-pictures"], "--pictures is given twice"),
        (["ablate", "--variant", "attention=se,attention=cbam"], "attention is given twice"),
        (["ablate", "--variant", "yolo11s,model=yolo11m"], "model is given twice"),
        (["bench", "--device", f"cuda:{torch.cuda.device_count()}"], "GPU"),
    ],
)
def test_bad_input_is_one_line_and_status_2(arguments, cause):
    done = toys.command(*arguments, "--json")
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1) and cause in done.stderr


def test_a_file_that_a_plug_in_leaves_open_is_not_lost(toy, tmp_path):
    (tmp_path / "chatty.py").write_text(
        "import torch\nlog = open('log.txt', 'w')\nlog.write('kept')\nclass Chatty(torch.nn.Identity): pass\n"
    )
    assert toys.command("summary", toy, "--plugin", "chatty.py", cwd=tmp_path).returncode == 0
    assert (tmp_path / "log.txt").read_text() == "kept"


def test_json_is_alone_on_stdout(trained, blobs, tmp_path):
    scores = json.loads(toys.command("val", trained.best, "--data", blobs, "--json").stdout)
    assert (scores["images"], scores["mask"]["map"]) == (7, pytest.approx(trained.mask.map))
    found = toys.command("predict", trained.best, blobs.parent / "images/val", "--json", cwd=tmp_path)
    assert {"name", "score", "box", "segmentation"} <= json.loads(found.stdout)["images"][0]["detections"][
        0
    ].keys()
    assert (tmp_path / "runs/predict/val0.jpg").exists()


def test_names_stay_text_even_in_an_ascii_locale(quick, tmp_path):
    quick["data"] = toys.write_blobs(tmp_path / "数据", (8, 4), ("[red]$x$ :smile:", "\x1b[2J缺陷"))
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    done = toys.command("train", *toys.flags(quick), env=ascii_only)
    assert done.returncode == 0, done.stderr
    assert "[red]$x$ :smile:" in done.stdout and r"\x1b[2J\u7f3a" in done.stdout and "\x1b" not in done.stdout


def test_ctrl_c_is_status_130_and_says_how_to_go_on(quick):
    program = f"""
import os, signal, threading, time
from shuffledet.cli import program
def press():  # from inside, since Windows can send Ctrl-C only to a whole console
    while not os.path.exists({str(quick["out"] / "metrics.csv")!r}):
        time.sleep(0.05)
    signal.raise_signal(signal.SIGINT)
threading.Thread(target=press, daemon=True).start()
program()
"""
    arguments = [sys.executable, "-c", program, "train", *toys.flags(quick | {"epochs": 1000})]
    done = subprocess.run(arguments, capture_output=True, text=True, timeout=200)
    assert done.returncode == 130 and f"--resume {quick['out']}" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.skipif(sys.platform != "win32", reason="PyTorch's x86 builds have mimalloc only on Windows")
def test_the_command_is_in_time_to_tune_mimalloc():
    done = toys.command("summary", "yolo11n", env=os.environ | {"MIMALLOC_VERBOSE": "1"})
    assert "'purge_delay': 10000" in done.stdout + done.stderr


def test_check_reports_and_exits_2_on_errors(tmp_path):
    data = toys.write_blobs(tmp_path / "data", (3, 2))
    (tmp_path / "data/labels/val/val0.txt").write_text("7 .5 .5 .2 .2")
    done = toys.command("check", data, "--json", cwd=tmp_path)
    errors = [finding for finding in json.loads(done.stdout)["findings"] if finding["severity"] == "error"]
    assert done.returncode == 2 and [finding["line"] for finding in errors] == [1]
