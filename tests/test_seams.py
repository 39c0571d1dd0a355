"""Each seam holds when somebody else's code stands on its other side."""

import csv
import json
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import shuffledet
from shuffledet import InputError, fast
from shuffledet.data.dataset import load_dataset
from shuffledet.engines.pytorch import TorchEngine
from shuffledet.fast import fuse, nms
from shuffledet.metrics.matching import match
from shuffledet.model.network import Network
from shuffledet.model.plugins import load_plugins
from shuffledet.model.registry import BLOCKS
from shuffledet.model.spec import read_spec
from shuffledet.objective.terms import Objective
from shuffledet.report import plots
from shuffledet.settings.schema import Resolved, Role, Settings, keys
from shuffledet.structures import Detections
from shuffledet.weights.checkpoint import Model
from shuffledet.weights.loading import load_weights
from tests import toys

CPU = torch.device("cpu")
OWN_PARTS = """
import torch
from torch import nn
from shuffledet.model.blocks import Conv
from shuffledet.model.heads.detect import Detect

class Negated(Conv):
    def forward(self, x):
        return -super().forward(x)

class Swapped(Detect):
    def forward(self, maps):
        output = super().forward([x.flip(1) for x in maps])
        return output._replace(class_logits=output.class_logits.flip(2))

class Pyramid(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = Conv(32, 16, 3, 2)

    def forward(self, x):
        return [x, self.down.norm(self.down.conv(x))]
"""


@pytest.fixture
def parts(tmp_path):
    (tmp_path / "parts.py").write_text(OWN_PARTS)
    return tmp_path / "parts.py"


def test_a_fifth_loss_is_logged_plotted_and_resumed(quick, toy_seg, tmp_path, monkeypatch):
    four, panel, panels = Objective.forward, plots._panel, []

    def fifth(self, output, *rest):
        return four(self, output, *rest) | {"calm_loss": output.class_logits.float().var()}

    monkeypatch.setattr(Objective, "forward", fifth)
    monkeypatch.setattr(plots, "_panel", lambda *args: panels.append(panel(*args)) or panels[-1])
    quick["model"] = toy_seg
    whole = toys.run(quick | {"out": tmp_path / "whole"})
    with pytest.raises(KeyboardInterrupt):
        toys.run(quick, on_progress=lambda now: now.epoch == 2 and signal.raise_signal(signal.SIGINT))
    resumed = shuffledet.train(resume=quick["out"])
    logged = [
        [row["calm_loss"] for row in csv.DictReader((run.out / "metrics.csv").read_text().splitlines())]
        for run in (whole, resumed)
    ]
    assert logged[0] == logged[1] and float(logged[0][1]) > 0
    assert toys.same_tensors(load_file(whole.last), load_file(resumed.last))
    assert [line.get_label() for line in panels[1].lines] == ["box", "class", "dfl", "mask", "calm"]


def test_a_head_and_a_conv_with_their_own_forward_are_scored_as_they_were_trained(quick, parts, tmp_path):
    content = toys.model_content(["Swapped", ["nc"]])
    content["backbone"][2][2] = "Negated"
    (tmp_path / "own.yaml").write_text(json.dumps(content))
    run = toys.run(quick | {"model": tmp_path / "own.yaml", "plugin": parts, "epochs": 30})
    assert run.box.map50 > 0.9
    model, images = load_weights(run.best, load_plugins(parts)), torch.rand(2, 3, 64, 64)
    scores = TorchEngine(model, CPU).propose(images, -1).scores
    torch.testing.assert_close(scores, model.network.eval()(images).class_logits.sigmoid().flatten(0, 1))
    exported = shuffledet.export(run.best, plugin=parts).file
    assert shuffledet.val(exported, quick["data"]).box.map == pytest.approx(run.box.map, abs=1e-3)
    assert shuffledet.summary(run.best, plugin=parts).layers[-1].gflops > 0


def test_a_row_may_give_several_maps(quick, parts, tmp_path):
    head = [
        [-1, 1, "Pyramid", []],
        [-1, 1, "Index", [0]],
        [3, 1, "Index", [1]],
        [[4, 5], 1, "Detect", ["nc"]],
    ]
    (tmp_path / "own.yaml").write_text(json.dumps({"nc": 2, "backbone": toys.BACKBONE[:3], "head": head}))
    weights = toys.run(quick | {"model": tmp_path / "own.yaml", "plugin": parts, "attention": "se@p4"}).best
    layers = shuffledet.summary(weights, plugin=parts).layers
    assert [layer.shape for layer in layers if layer.block == "Index"] == [[32, 8, 8], [16, 4, 4]]


def test_a_plug_in_lasts_for_one_call(toy, parts):
    before = dict(BLOCKS)
    (gate := parts.with_name("gate.py")).write_text("import torch\nclass Mine(torch.nn.Identity): pass")
    shuffledet.summary(toy, attention="Mine", plugin=[gate, parts])
    with pytest.raises(InputError, match="unknown attention"):
        shuffledet.summary(toy, attention="Mine")
    assert before == BLOCKS


@pytest.mark.parametrize(("key", "depthwise"), [("", True), ("depthwise: false", False)])
def test_replacing_every_c3k2_leaves_the_class_branch_alone(tmp_path, key, depthwise):
    text = (shuffledet.model.spec._BUILTIN / "yolo11.yaml").read_text()
    (file := tmp_path / "mine.yaml").write_text(text.replace("C3k2", "C2f").replace(", 0.25]]", "]]") + key)
    heads = [Network(read_spec(model, "n")).head.state_dict().keys() for model in (file, "yolo11n")]
    assert (heads[0] == heads[1]) == depthwise


def test_a_private_operation_that_has_gone_means_the_plain_path(monkeypatch, quick):
    network, images = toys.disturbed(toys.network(["Segment", ["nc", 8, 16]])), torch.rand(1, 3, 64, 64)
    before = TorchEngine(Model(network, ["a", "b"]), CPU).propose(images, -1)
    monkeypatch.setattr(torch.ops, "mkldnn", object())
    monkeypatch.setattr(torch.ops, "load_library", lambda _: open("gone"))  # noqa: PTH123, SIM115
    monkeypatch.delattr(torch, "_foreach_copy_")
    engine = TorchEngine(Model(network, ["a", "b"]), CPU)
    assert not any(isinstance(module, fuse.PackedConv) for module in engine.network.modules())
    torch.testing.assert_close(engine.propose(images, -1), before, atol=1e-4, rtol=1e-4)
    assert toys.run(quick).epochs == 2


def test_nms_survives_operators_that_have_moved(monkeypatch):
    import torchvision

    monkeypatch.setattr(nms.Path, "glob", lambda *_: [])
    assert nms.nms_operator.__wrapped__() is torchvision.ops.nms


def test_scores_and_gradients_are_the_same_without_shortcuts(trained, blobs, quick, toy_seg, monkeypatch):
    results = []
    for switch in "10":
        monkeypatch.setenv("SHUFFLEDET_FAST", switch)
        scores, loop = (
            shuffledet.val(trained.best, blobs),
            toys.loop(quick | {"model": toy_seg, "precision": "fp32"}),
        )
        loop.take_step(0, *loop.plan_step(0))
        results.append([scores.box.map, scores.mask.map, loop.step.optimizer.gradient])
    assert not fast.enabled()
    torch.testing.assert_close(*results, atol=1e-3, rtol=1e-3)


def test_library_calls_leave_the_process_as_they_found_it(quick):
    program = f"""
import gc, os, signal, sys, warnings, logging, numpy, torch, scipy.stats, matplotlib.figure
def state():
    return (
        gc.isenabled(), gc.get_threshold(), signal.getsignal(2), signal.getsignal(15), dict(os.environ), os.getcwd(),
        torch.get_num_threads(), torch.get_rng_state().tolist(), torch.is_grad_enabled(),
        dict.copy(matplotlib.rcParams),
        [f for f in warnings.filters if "PIL" in f[2].__module__], logging.root.handlers[:],
    )
before = state()
import shuffledet
run = shuffledet.train(**{ {key: str(value) for key, value in quick.items()}!r})
shuffledet.val(run.best, {str(quick["data"])!r})
shuffledet.bench(run.best, runs=1)
assert state() == before, [new for old, new in zip(before, state()) if old != new]
import psutil
held = psutil.Process().memory_info().rss
numpy.ones(2**26)
assert psutil.Process().memory_info().rss < held + 2**27, "freed memory is still kept"
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_every_open_setting_of_the_recipe_is_resolved(quick):
    settings = toys.loop(quick).job.settings
    open_ones = {key for key, value in settings if value is None}
    assert isinstance(settings, Resolved) and open_ones == {
        "weights",
        "backbone",
        "teacher",
        "unlabelled",
        "time",
        "nwd_size",
        "encoder",
        "wordings",
        "scale",
        "nc",
        "classes",
        "cache",
    }
    assert (
        keys(Role.MACHINE)
        == {"data", "out", "plugin", "device", "workers", "cache", "tensorboard"}
        < Settings.model_fields.keys()
    )


def test_matches_keep_each_detections_object_and_iou(blobs):
    sample = load_dataset(blobs).splits["val"][1]
    x1, y1, x2, y2 = sample.boxes[1]
    boxes = np.array([[x1, y1, x2, y1 + 0.8 * (y2 - y1)], sample.boxes[1], sample.boxes[0]])
    matches = match(
        [sample], [Detections(boxes, np.array([0.9, 0.8, 0.7]), sample.classes[[1, 1, 0]])], 2, 100
    )
    order = np.argsort(-matches.scores)
    assert matches.taken[order].tolist() == [1, -1, 0] and matches.ious[order] == pytest.approx([0.8, 0, 1])
