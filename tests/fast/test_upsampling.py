import copy

import pytest
import torch

from shuffledet.fast.upsampling import fold_upsampling
from shuffledet.weights.loading import open_model


@pytest.mark.parametrize(
    ("model", "attention", "folded"),
    [("yolo11n", "none", 2), ("yolov8n", "se@10", 1), ("yolov5n", "none", 0)],
)
def test_outputs_and_gradients_stay_the_same(model, attention, folded):
    plain = open_model(model, attention=attention).network.double().train()
    fold_upsampling(quick := copy.deepcopy(plain))
    assert sum("forward" in vars(row) for row in quick.rows) == 2 * folded
    images, results = torch.rand(2, 3, 64, 96, dtype=torch.float64), []
    for network in (plain, quick):
        maps = network.features(images)
        first = next(network.parameters())
        weights = [first, *(row.entry.conv.weight for row in network.rows if hasattr(row, "entry"))]
        results.append([maps, torch.autograd.grad(sum(x.sin().sum() for x in maps), weights)])
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-5)
