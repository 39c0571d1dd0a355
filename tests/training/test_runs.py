import csv
import errno
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file

import shuffledet
from shuffledet import InputError, RunError
from shuffledet.model.plugins import load_plugins
from shuffledet.settings.config import gather_settings
from shuffledet.training.folder import locked
from shuffledet.training.step import Step
from shuffledet.weights.checkpoint import read_checkpoint
from tests import toys

PLUGINS = """
import torch
from torch import nn

class Bare(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.shift = nn.Parameter(torch.zeros(1, channels, 1, 1))
        self.heat = nn.Parameter(torch.tensor(1.0))
        self.norm = nn.BatchNorm2d(channels)
        self.drop = nn.Dropout(0.3)

    def forward(self, x):
        return self.drop(x) * torch.sigmoid(self.heat * self.norm(x.mean((2, 3), keepdim=True))) + self.shift

class Viewer(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.mix = nn.Conv2d(channels, channels, 3, padding=1, bias=False)

    def forward(self, x):
        return self.mix(x).view(x.size(0) * 2, -1, *x.shape[2:]).softmax(1).view(x.shape) * x

class Fuse(nn.Module):
    steps = 0

    def forward(self, x):
        self.steps += self.training
        return x * torch.nan if self.steps > 8 else x
"""


@pytest.fixture
def plugin(tmp_path):
    (file := tmp_path / "mine.py").write_text(PLUGINS)
    return file


def test_it_learns_and_writes_the_run_folder(trained):
    assert trained.box.map50 > 0.9 and trained.mask.map50 > 0.9
    pictures = {"curves.png", "pr_curves.png", "confusion_matrix.png", "train_batch.jpg", "predictions.jpg"}
    assert pictures | {"config.yaml", "best.safetensors", "last.safetensors"} <= {
        f.name for f in trained.out.iterdir()
    }
    with (trained.out / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [int(row["epoch"]) for row in rows] == list(range(1, 41))
    assert float(rows[trained.best_epoch - 1]["mask_map"]) == trained.mask.map
    assert float(rows[-1]["box_loss"]) < float(rows[0]["box_loss"]) / 2


@pytest.mark.parametrize("batch", [1, 3, 8])
def test_val_gives_the_logged_score_at_any_batch(trained, blobs, batch):
    scores = shuffledet.val(trained.best, blobs, batch=batch)
    assert (scores.box.map, scores.mask.map) == pytest.approx((trained.box.map, trained.mask.map), abs=1e-6)


def test_the_saved_configuration_repeats_the_run(quick, tmp_path):
    first = toys.run(quick | {"seed": 5, "zoom": 0.1})
    saved = yaml.safe_load((first.out / "config.yaml").read_text())
    assert (saved["zoom"], saved["batch"], saved["mirror"], saved["attention"]) == (0.1, 8, 0.5, "none")
    again = shuffledet.train(cfg=first.out / "config.yaml", out=tmp_path / "again", workers=0, cache=False)
    assert toys.same_tensors(load_file(first.last), load_file(again.last))


@pytest.mark.parametrize(("stop", "kind"), [(2, signal.SIGINT), (4, signal.SIGTERM), (7, signal.SIGINT)])
def test_an_interrupted_run_resumes_bit_for_bit(quick, tmp_path, plugin, stop, kind):
    quick |= {"attention": "bare@p4", "plugin": plugin}
    whole, steps = toys.run(quick | {"out": tmp_path / "whole"}), []
    blocks = load_plugins(plugin)

    def interrupt(progress):
        steps.append(progress)
        if len(steps) == stop:
            signal.raise_signal(kind)

    with pytest.raises(KeyboardInterrupt):
        toys.run(quick, on_progress=interrupt)
    assert read_checkpoint(quick["out"] / "last.safetensors", blocks)[1]["step"] == stop
    with pytest.raises(InputError, match=r"add: --plugin .*mine\.py"):
        shuffledet.train(resume=quick["out"])
    resumed = shuffledet.train(resume=quick["out"], plugin=plugin)
    assert toys.same_tensors(load_file(whole.last), load_file(resumed.last))
    losses = [
        [row["box_loss"] for row in read_checkpoint(run.last, blocks)[1]["history"]]
        for run in (whole, resumed)
    ]
    assert losses[0] == losses[1]


@pytest.mark.parametrize("accumulate", [1, 3])
def test_fine_tuning_resumes_bit_for_bit(quick, tmp_path, accumulate):
    quick |= {"weights": toys.run(quick | {"out": tmp_path / "start"}).last, "attention": "se"}
    quick |= {"accumulate": accumulate}
    whole = toys.run(quick | {"out": tmp_path / "whole"})
    with pytest.raises(KeyboardInterrupt):
        toys.run(quick, on_progress=lambda now: now.row and now.epoch and signal.raise_signal(signal.SIGINT))
    assert toys.same_tensors(load_file(whole.last), load_file(shuffledet.train(resume=quick["out"]).last))


def test_a_run_of_format_1_resumes_and_repeats_with_its_own_recipe(quick, tmp_path):
    quick |= {
        "weights": toys.run(quick | {"out": tmp_path / "start"}).last,
        "freeze_norms": False,
        "warmup_steps": 10,
    }
    whole = load_file(toys.run(quick | {"out": tmp_path / "whole"}).last)
    with pytest.raises(KeyboardInterrupt):
        toys.run(quick, on_progress=lambda now: now.row and now.epoch and signal.raise_signal(signal.SIGINT))
    config = quick["out"] / "config.yaml"
    config.write_text(yaml.safe_dump(toys.in_format_1(yaml.safe_load(config.read_text()))))
    assert toys.same_tensors(whole, load_file(shuffledet.train(resume=quick["out"]).last))
    assert toys.same_tensors(whole, load_file(shuffledet.train(cfg=config, out=tmp_path / "again").last))


def test_the_peers_recipe_file_trains(quick):
    result = shuffledet.train(cfg=Path(__file__).parents[2] / "configs/ultralytics.yaml", **quick)
    saved = yaml.safe_load((result.out / "config.yaml").read_text())
    assert (saved["optimizer"], saved["batch"] * saved["accumulate"], saved["start_size"]) == ("adamw", 64, 1)
    assert not toys.same_tensors(
        load_file(result.last), load_file(toys.run(quick | {"epochs": 0, "out": result.out / "start"}).last)
    )


def test_resume_refuses_other_settings_and_changed_labels(quick, blobs, tmp_path):
    data = shutil.copytree(blobs.parent, tmp_path / "data")
    toys.run(quick | {"data": data})
    with pytest.raises(InputError, match="its epochs is 2, not 3"):
        shuffledet.train(resume=quick["out"], epochs=3)
    (data / "labels/train/train0.txt").write_text("")
    with pytest.raises(InputError, match="the dataset has changed"):
        shuffledet.train(resume=quick["out"], epochs=2)


def test_a_run_is_never_overwritten_or_shared(quick):
    with locked(quick["out"]), pytest.raises(InputError, match="another run"):
        toys.run(quick)
    before = toys.run(quick).last.read_bytes()
    with pytest.raises(InputError, match="already holds a run"):
        toys.run(quick | {"seed": 1})
    assert (quick["out"] / "last.safetensors").read_bytes() == before


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ({"epocs": 1}, "did you mean 'epochs'"),
        ({"batch": 0}, "batch is 0"),
        ({"lr": "nan"}, "lr is 'nan'"),
        ({"epochs": True}, "should be a number"),
        ({"nc": 5}, "dataset has 2 classes"),
        ({"freeze": "neck"}, "--freeze neck"),
        ({"attention": "shufle"}, "did you mean 'shuffle'"),
        ({"attention": "shuffle@p9"}, "no site 'p9'"),
        ({"graph": True, "device": "cpu"}, "needs one CUDA device"),
        ({"device": "gpu"}, "--device gpu"),
    ],
)
def test_bad_settings_leave_no_folder(quick, setting, message):
    with pytest.raises(InputError, match=message):
        toys.run(quick | setting)
    assert not quick["out"].exists()


def test_paths_in_a_configuration_are_relative_to_it(toy, blobs, tmp_path, monkeypatch, caplog):
    (tmp_path / "configs").mkdir()
    paths = {
        key: os.path.relpath(path, tmp_path / "configs")
        for key, path in {"model": toy, "data": blobs}.items()
    }
    text = yaml.safe_dump(paths | {"out": "run", "epochs": 9, "imgsz": 50}) + "lr: 1e-3\n"
    (tmp_path / "configs/run.yaml").write_text(text)
    monkeypatch.chdir(tmp_path)
    result = shuffledet.train(cfg="configs/run.yaml", epochs=0)
    saved = yaml.safe_load((tmp_path / "configs/run/config.yaml").read_text())
    assert (result.epochs, saved["lr"], saved["imgsz"]) == (0, 0.001, 64)
    assert "using 64" in caplog.text


def test_a_frozen_backbone_does_not_move(trained, blobs, tmp_path):
    result = toys.run(
        {"weights": trained.last, "data": blobs, "epochs": 1, "freeze": "backbone", "out": tmp_path}
    )
    before, after = load_file(trained.last), load_file(result.last)
    moved = {int(name.split(".")[1]) for name in before if not torch.equal(before[name], after[name])}
    assert moved == {7, 8}


def test_every_parameter_of_a_plug_in_learns_on_nine_images(quick, plugin, tmp_path):
    quick |= {"data": toys.write_blobs(tmp_path / "nine", (9, 2)), "attention": "Bare@p4", "plugin": plugin}
    start, end = (load_file(toys.run(quick | {"epochs": n, "out": tmp_path / str(n)}).last) for n in (0, 2))
    assert all(
        not torch.equal(start[f"attention.3.{n}"], end[f"attention.3.{n}"])
        for n in ("shift", "heat", "norm.bias")
    )
    assert (
        shuffledet.summary(quick["model"], attention="Bare", plugin=plugin).attention_parameters == 3 * 32 + 1
    )


def test_a_plug_in_that_cannot_take_channels_last_still_trains_and_exports(quick, plugin):
    weights = toys.run(quick | {"attention": "viewer@p3", "plugin": plugin}).best
    assert shuffledet.export(weights, plugin=plugin).error < 1e-4


def test_a_run_of_non_finite_steps_ends_with_the_last_good_checkpoint(quick, plugin):
    with pytest.raises(RunError, match="10 steps in a row were not finite"):
        toys.run(quick | {"attention": "fuse", "plugin": plugin, "epochs": 10})
    last = quick["out"] / "last.safetensors"
    assert read_checkpoint(last, load_plugins(plugin))[1]["step"] == 8
    assert all(tensor.isfinite().all() for tensor in load_file(last).values())


def test_a_full_disk_leaves_earlier_checkpoints_whole(quick, monkeypatch):
    write = Path.write_bytes

    def half_write(path, content):
        write(path, content[: len(content) // 2])
        raise OSError(errno.ENOSPC, "No space left on device")

    def fill_the_disk(progress):
        if progress.epoch == 2:
            monkeypatch.setattr(Path, "write_bytes", half_write)

    with pytest.raises(OSError, match=r"No space left.*safetensors"):
        toys.run(quick, on_progress=fill_the_disk)
    assert read_checkpoint(quick["out"] / "last.safetensors")[1]["step"] == 4
    assert not list(quick["out"].glob("*partial*"))


def test_lack_of_memory_names_a_batch_size(quick, monkeypatch):
    monkeypatch.setattr(Step, "find_gradient", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(RunError, match="at --batch 8; try --batch 4"):
        toys.run(quick)


def test_sided_classes_are_not_mirrored_unless_asked(quick, tmp_path, caplog):
    caplog.set_level("INFO", "shuffledet")
    quick["data"] = toys.write_blobs(tmp_path / "hands", (4, 2), ("left_hand", "right_hand"))
    assert toys.loop(quick).schedule.augmentation(0).mirror == 0 and "mirroring is off" in caplog.text
    assert toys.loop(quick | {"mirror": 0.3}).schedule.augmentation(0).mirror == 0.3


def test_freezing_holds_trained_attention_and_frees_fresh_attention(quick, tmp_path):
    first = toys.run(quick | {"attention": "shuffle@2"}).last
    again = {"weights": first, "attention": "shuffle@2,3", "freeze": "backbone", "out": tmp_path / "again"}
    before, after = load_file(first), load_file(toys.run(quick | again).last)
    assert torch.equal(before["attention.2.channel_bias"], after["attention.2.channel_bias"])
    assert (after["attention.3.channel_bias"] != 1).all()


def test_naming_the_model_keeps_the_weights_attention(quick, caplog):
    weights = toys.run(quick | {"attention": "shuffle@p4", "epochs": 0}).out
    assert toys.loop(quick | {"weights": weights}).job.settings.attention == "shuffle@p4"
    toys.loop(quick | {"model": weights, "attention": "none"})
    assert "ShuffleAttention after row 3 is left out" in caplog.text


def test_a_plug_in_with_a_built_in_name_is_not_confused_with_it(quick, tmp_path):
    (plugin := tmp_path / "pasted.py").write_text(
        "import torch\nclass SimAM(torch.nn.Module):\n"
        "    def __init__(self, c1, c2): super().__init__(); assert c1 == c2 == 32\n"
        "    def forward(self, x): return -x\n"
    )
    weights = toys.run(quick | {"attention": "simam", "plugin": plugin, "epochs": 0}).best
    with pytest.raises(InputError, match="SimAM is not the built-in one; give --plugin"):
        shuffledet.load(weights)


def test_a_batch_too_small_for_a_norm_is_bad_input(quick):
    with pytest.raises(InputError, match="larger --batch"):
        toys.run(quick | {"batch": 1, "imgsz": 32})


def test_home_folders_and_folders_named_like_a_model(quick, tmp_path, monkeypatch):
    monkeypatch.setenv("USERPROFILE" if os.name == "nt" else "HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    toys.run(quick | {"model": "yolo11n", "out": "~/yolo11n", "epochs": 0})
    assert gather_settings("~/yolo11n/config.yaml", {}).model == "yolo11n"


def test_odd_images_and_a_crowded_one_train(quick, tmp_path):
    data = toys.write_blobs(tmp_path / "odd", (4, 2))
    for number, size in enumerate([(16, 16), (4000, 30), (8000, 6000)]):
        (tmp_path / f"odd/images/train/train{number}.png").unlink()
        Image.new("RGB", size, "red").save(tmp_path / f"odd/images/train/train{number}.jpg")
    crowd = "".join(f"0 {(x + 0.5) / 50} {(y + 0.5) / 40} 0.02 0.025\n" for x in range(50) for y in range(40))
    for split in ("train/train3", "val/val0"):
        (tmp_path / f"odd/labels/{split}.txt").write_text(crowd)
    result = toys.run(quick | {"data": data})
    assert (result.objects, result.max_det) == (2002, 2000)
    assert all(row["box_loss"] > 0 for row in read_checkpoint(result.last)[1]["history"])


def test_a_drawn_split_is_saved_with_the_run(quick, blobs, tmp_path):
    for kind in ("images", "labels"):
        shutil.copytree(blobs.parent / kind / "train", tmp_path / "flat", dirs_exist_ok=True)
    (tmp_path / "flat/classes.txt").write_text("red\ngreen")
    result = toys.run(quick | {"data": tmp_path / "flat"})
    again = shuffledet.val(result.best, result.out / "split.yaml")
    assert 0 < again.images == result.images < 16 and again.box.map == pytest.approx(result.box.map)
