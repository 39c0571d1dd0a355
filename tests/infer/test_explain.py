import numpy as np
import pytest
import torch
from PIL import Image

import shuffledet
from shuffledet import InputError
from shuffledet.infer.explain import Explainer
from shuffledet.weights.checkpoint import save_checkpoint
from shuffledet.weights.loading import open_model
from tests.study.tiny import write_model


@pytest.fixture
@torch.no_grad()
def model(tmp_path):
    """Wired by hand: class 0 is anything bright, and class 1 is never found."""
    model = open_model(write_model(tmp_path))
    model.imgsz = 128
    for module in model.network.modules():
        if isinstance(module, torch.nn.Conv2d):
            module.weight.fill_(1.5 / module.weight[0].numel())
    model.network.head.class_branches[0][-1].bias.copy_(torch.tensor([-2.5, -1e4]))
    return model


@pytest.fixture
def picture(tmp_path):
    pixels = np.zeros((100, 256, 3), np.uint8)
    pixels[10:60, 180:230] = 255
    Image.fromarray(pixels).save(tmp_path / "wide.png")
    return tmp_path / "wide.png"


@pytest.mark.parametrize("site", [None, "1"])
def test_the_heat_lies_on_the_object(model, picture, site):
    heat = Explainer(model, torch.device("cpu"), site).heatmap(picture)
    assert (heat.shape, heat.max()) == ((50, 128), 1)
    assert np.argwhere(heat > 0.5).mean(axis=0) == pytest.approx((17.5, 102.5), abs=6)
    assert heat[:, :64].max() == 0


def test_a_class_that_is_not_found_leaves_no_heat(model, picture):
    assert not Explainer(model, torch.device("cpu"), classes=["1"]).heatmap(picture).any()


def test_models_stand_side_by_side_and_nothing_is_overwritten(model, picture, tmp_path):
    files = [tmp_path / "a.safetensors", tmp_path / "b.safetensors"]
    for file in files:
        save_checkpoint(file, model)
    result = shuffledet.explain(*files, source=picture, out=tmp_path / "out", device="cpu")
    assert result.models == ["a", "b"]
    assert Image.open(result.images[picture]).width // 480 == 3
    with pytest.raises(InputError, match="already exists"):
        shuffledet.explain(files, source=picture, out=tmp_path / "out")
    with pytest.raises(InputError, match=r"--site p9: tiny has no site 'p9'; choose from p3"):
        shuffledet.explain(files, source=picture, out=tmp_path / "other", site="p9")
