import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from shuffledet.fast.avx2 import speed_up_convolutions
from shuffledet.model.blocks import Conv

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")


@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    inputs=st.integers(1, 20),
    outputs=st.sampled_from([16, 48]),
    geometry=st.sampled_from(
        [(1, 1, 0), (1, 2, 0), (1, 1, 1), (2, 2, 0), (3, 1, 1), (3, 2, 1), (3, 3, 0), (6, 2, 2)]
    ),
    size=st.sampled_from([(3, 4), (7, 9), (40, 33), (3, 300)]),
    images=st.integers(1, 3),
    threads=st.integers(1, 3),
)
def test_the_gradients_are_pytorchs(inputs, outputs, geometry, size, images, threads):
    torch.manual_seed(0)
    block = Conv(inputs, outputs, *geometry).to(memory_format=torch.channels_last)
    x = torch.randn(images, inputs, *size, requires_grad=True)
    plain = block.conv(x)
    dy = torch.randn_like(plain)
    speed_up_convolutions(block)
    torch.set_num_threads(threads)
    try:
        quick = block.conv(x)
        found, wanted = ([y, *torch.autograd.grad(y, [x, block.conv.weight], dy)] for y in (quick, plain))
    finally:
        torch.set_num_threads(1)
    assert type(quick.grad_fn) is not type(plain.grad_fn)
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-4)
