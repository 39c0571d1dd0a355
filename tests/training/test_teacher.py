import shutil
import signal

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file
from torch.nn import functional as F

import shuffledet
from shuffledet import InputError
from shuffledet.data.batches.augment import render
from shuffledet.data.dataset import load_dataset
from shuffledet.objective.distillation import RIDGE, Adapter, warp_maps
from shuffledet.training.ranks import ALONE
from tests import toys


@pytest.fixture
def more(tmp_path):
    """Images that the dataset does not have, and their true labels."""
    data = toys.write_blobs(tmp_path / "more", (32, 12), size=(80, 62))
    return load_dataset(data).splits["val"], data.parent / "images/val"


@pytest.mark.parametrize("flipud", [0, 0.5])
def test_kept_maps_follow_the_pixels(quick, flipud):
    loop = toys.loop(quick | {"hue": 0, "saturation": 0, "brightness": 0, "start_size": 1, "flipud": flipud})
    pictures = [Image.open(sample.file).resize((64, 64)) for sample in loop.planner.cache.samples]
    kept = torch.stack(
        [torch.tensor(list(p.tobytes())).view(64, 64, 3).movedim(2, 0) / 255 for p in pictures]
    )
    plan, shape = loop.plan_step(0)
    assert (plan.tile_frames[..., 1] > plan.tile_frames[..., 3]).any() == bool(flipud)
    targets, shown = warp_maps(kept[plan.images].transpose(1, 2).flatten(2, 3), plan, shape, shape)
    pixels = render(plan, shape).images.permute(0, 2, 3, 1).flatten(0, 2)
    errors = (targets - pixels).abs().amax(dim=1)
    assert 0.5 < shown.mean() < 1 and (errors[shown > 0] > 0.15).float().mean() < 0.005
    assert (pixels[shown == 0] - 114 / 255).abs().median() < 0.01


def test_the_adapter_is_the_least_squares_fit_on_what_is_shown():
    torch.manual_seed(0)
    cells, shown = torch.randn(500, 6), (torch.rand(500) < 0.7).float()
    targets = cells @ torch.randn(6, 3) + 5 + 0.1 * torch.randn(500, 3) + 100 * (1 - shown[:, None])
    with_ones = F.pad(cells, (0, 1), value=1)
    wanted = with_ones @ torch.linalg.lstsq(with_ones[shown > 0], targets[shown > 0]).solution
    adapter = Adapter(6, torch.zeros(1, 3))
    assert adapter(cells, targets, shown, ALONE.sum).std(dim=0).max() == 0  # it has seen no earlier batch
    fitted = adapter(cells, targets, shown, ALONE.sum)
    torch.testing.assert_close((fitted - 5) * (1 + RIDGE), wanted - 5, atol=0.3, rtol=0.05)


def test_a_teacher_labels_new_images_and_never_the_datasets(quick, toy_seg, trained, blobs, more):
    truth, folder = more
    shutil.copy(blobs.parent / "images/val/val0.png", folder / "renamed.png")
    samples = toys.loop(
        quick | {"model": toy_seg, "teacher": trained.out, "unlabelled": folder}
    ).planner.cache.samples
    assert [sample.file for sample in samples[32:]] == [sample.file for sample in truth]
    for taught, wanted in zip(samples[32:], truth, strict=True):
        order = taught.boxes[~taught.ignored, 0].argsort()
        assert taught.classes[order].tolist() == wanted.classes.tolist()
        assert taught.boxes[order] == pytest.approx(wanted.boxes, abs=4) and taught.outlines


def test_a_student_learns_resumes_and_keeps_no_trace(quick, toy_seg, trained, more, tmp_path):
    plain = load_file(toys.run(quick | {"model": toy_seg, "epochs": 0, "out": tmp_path / "plain"}).last)
    quick |= {"model": toy_seg, "teacher": trained.out, "unlabelled": more[1], "epochs": 4}
    rows = []
    whole = toys.run(
        quick | {"out": tmp_path / "whole"}, on_progress=lambda now: now.row and rows.append(now.row)
    )
    assert (
        rows[-1]["teacher_loss"] < 0.9 * rows[0]["teacher_loss"]
        and load_file(whole.last).keys() == plain.keys()
    )
    with pytest.raises(KeyboardInterrupt):
        toys.run(quick, on_progress=lambda now: now.epoch == 2 and signal.raise_signal(signal.SIGINT))
    (more[1] / "val0.png").rename(tmp_path / "val0.png")
    with pytest.raises(InputError, match="unlabelled images have changed"):
        shuffledet.train(resume=quick["out"])
    (tmp_path / "val0.png").rename(more[1] / "val0.png")
    assert toys.same_tensors(load_file(whole.last), load_file(shuffledet.train(resume=quick["out"]).last))


@pytest.mark.parametrize("model", ["toy", "toy_seg"])
def test_a_transformers_unlabelled_images_are_not_taught_as_background(quick, more, tmp_path, request, model):
    toys.publish(tmp_path / "vit", "test_vit.r160_in1k")
    quick |= {"model": request.getfixturevalue(model), "teacher": tmp_path / "vit", "unlabelled": more[1]}
    last = toys.loop(quick).planner.cache.samples[-1]
    assert (
        last.ignored.all() and last.classes.tolist() == [0, 1] and last.boxes.tolist() == [[0, 0, 80, 62]] * 2
    )
    assert toys.run(quick).epochs == 2


def test_what_cannot_teach_is_refused(quick, toy_seg, more, tmp_path):
    detector = toys.run(quick | {"epochs": 0, "out": tmp_path / "boxes"}).out
    for settings, cause in [
        ({"unlabelled": more[1]}, "needs a --teacher"),
        ({"teacher": "mobilenetv4"}, "neither weights nor a vision transformer"),
        ({"teacher": detector, "unlabelled": tmp_path / "nowhere"}, "not a folder with images"),
        ({"teacher": detector, "unlabelled": more[1], "model": toy_seg}, "finds no masks"),
    ]:
        with pytest.raises(InputError, match=cause):
            toys.run(quick | settings)
