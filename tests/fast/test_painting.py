import pytest
import torch

from shuffledet.data.batches import augment
from shuffledet.fast import painting
from tests import toys


@pytest.mark.parametrize("setting", [{}, {"mosaic": 0, "flipud": 1}, {"cache": False, "batch": 1}])
def test_the_loop_paints_what_the_tensors_do(quick, setting):
    loop = toys.loop(quick | setting)
    for number in range(8):
        plan, shape = loop.plan_step(number)
        found, wanted = painting.paint(plan, shape), augment.paint(plan, shape)
        torch.testing.assert_close(found, wanted, atol=1e-6, rtol=0, check_stride=len(found) > 1)
