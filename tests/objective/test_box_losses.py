import math
import signal

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import shuffledet
from shuffledet.errors import InputError
from shuffledet.objective.box_losses import LOSSES
from tests import toys

EXTRA = {"wiou": {"usual": torch.tensor(0.4)}, "nwd": {"size": 12.8}}
boxes = st.tuples(*[st.integers(0, 60)] * 2, *[st.integers(1, 50)] * 2)  # centre and size


def corners(box):
    x, y, w, h = box
    return torch.tensor([x - w / 2, y - h / 2, x + w / 2, y + h / 2], dtype=torch.float64)


def from_the_papers(a, b):
    (x, y, w, h), (gx, gy, gw, gh) = a, b
    left, top, right, bottom = zip(corners(a).tolist(), corners(b).tolist(), strict=True)
    shared = max(min(right) - max(left), 0) * max(min(bottom) - max(top), 0)
    union, cw, ch = w * h + gw * gh - shared, max(right) - min(left), max(bottom) - min(top)
    iou, sigma = shared / union, math.hypot(x - gx, y - gy)
    centres = sigma**2 / (cw**2 + ch**2)
    v = 4 / math.pi**2 * (math.atan(gw / gh) - math.atan(w / h)) ** 2
    angle = 1 - 2 * math.sin(math.asin(abs(y - gy) / sigma) - math.pi / 4) ** 2 if sigma else 0
    distance = sum(1 - math.exp(-(2 - angle) * rho**2) for rho in ((gx - x) / cw, (gy - y) / ch))
    shape = sum((1 - math.exp(-abs(p - q) / max(p, q))) ** 4 for p, q in ((w, gw), (h, gh)))
    beta = (1 - iou) / 0.4
    return {
        "giou": 1 - iou + (cw * ch - union) / (cw * ch),
        "diou": 1 - iou + centres,
        "ciou": 1 - iou + centres + (v * v / (1 - iou + v) if v else 0),
        "eiou": 1 - iou + centres + (w - gw) ** 2 / cw**2 + (h - gh) ** 2 / ch**2,
        "siou": 1 - iou + (distance + shape) / 2,
        "wiou": beta / (3 * 1.9 ** (beta - 3)) * math.exp(centres) * (1 - iou),
        "nwd": 1 - math.exp(-math.dist((x, y, w / 2, h / 2), (gx, gy, gw / 2, gh / 2)) / 12.8),
    }


@settings(derandomize=True, deadline=None, max_examples=150)
@given(boxes, boxes)
def test_each_loss_follows_its_paper(a, b):
    found = {
        name: float(loss(corners(a), corners(b), **EXTRA.get(name, {}))) for name, loss in LOSSES.items()
    }
    assert found == pytest.approx(from_the_papers(a, b), abs=1e-4)


@pytest.mark.parametrize("name", LOSSES)
def test_gradients_are_finite_for_empty_and_identical_boxes(name):
    odd = torch.tensor([[0.0, 0, 0, 0], [600, 600, 600, 600], [5, 5, 5, 9], [5, 5, 9, 5], [1, 2, 300, 400]])
    predicted = odd[:, None].repeat(1, len(odd), 1).requires_grad_()
    losses = LOSSES[name](predicted, odd[None], **EXTRA.get(name, {}))
    assert losses.isfinite().all() and torch.autograd.grad(losses.sum(), predicted)[0].isfinite().all()


@pytest.mark.parametrize("name", [*list(LOSSES)[1:], "corners"])
def test_each_loss_alone_teaches_boxes(quick, tmp_path, name):
    (tmp_path / "own.py").write_text(
        "def corners(a, b): return ((a - b).abs() / (b[:, 2:3] - b[:, :1])).mean(1)"
    )
    run = toys.run(
        quick
        | {"box_loss": name, "dfl_gain": 0, "epochs": 25, "val_every": 25, "plugin": tmp_path / "own.py"}
    )
    assert run.box.map > 0.5


def test_wious_running_mean_is_resumed(quick, tmp_path):
    quick |= {"box_loss": "wiou", "epochs": 3}
    whole = toys.run(quick | {"out": tmp_path / "whole"})
    with pytest.raises(KeyboardInterrupt):
        toys.run(quick, on_progress=lambda now: now.epoch == 2 and signal.raise_signal(signal.SIGINT))
    assert 0 < load_file(quick["out"] / "last.safetensors")["training/box_loss/usual"] < 0.95
    assert toys.same_tensors(load_file(whole.last), load_file(shuffledet.train(resume=quick["out"]).last))


def test_nwd_measures_in_the_size_of_the_datasets_objects(quick):
    assert toys.loop(quick | {"box_loss": "nwd"}).job.settings.nwd_size == pytest.approx(
        27 * 64 / 80, rel=0.05
    )


@pytest.mark.parametrize(
    ("name", "cause"),
    [("gio", "did you mean 'giou'"), ("total", "one loss for each"), ("overlap", "highest for the best")],
)
def test_a_wrong_loss_is_refused_before_a_folder_is_made(quick, tmp_path, name, cause):
    text = "def total(a, b): return (a - b).abs().sum()\ndef overlap(a, b): return -(a - b).abs().sum(1)"
    (tmp_path / "own.py").write_text(text)
    with pytest.raises(InputError, match=cause):
        toys.run(quick | {"box_loss": name, "plugin": tmp_path / "own.py"})
    assert not quick["out"].exists()
