import copy
from contextlib import contextmanager

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional as F

from shuffledet.fast import avx2, prototypes
from shuffledet.model.backbones import Backbone
from shuffledet.model.blocks import C2PSA, C3, SPPF, C2f, C3k2

some = settings(max_examples=30, deadline=None, derandomize=True)
sizes = st.sampled_from([(1, 1), (3, 4), (7, 9), (40, 33), (3, 300)])
counts = st.integers(1, 3)


@contextmanager
def using(threads):
    torch.set_num_threads(threads)
    try:
        yield
    finally:
        torch.set_num_threads(1)


def check(quick, plain, tensors, threads, kind):
    """Against PyTorch in fp64."""
    ours, exact = (
        [x.detach().to(dtype).requires_grad_() for x in tensors] for dtype in (torch.float32, torch.float64)
    )
    wanted = plain(*exact)
    dy = torch.randn(wanted.shape)
    with using(threads):
        y = quick(*ours)
        found = [y, *torch.autograd.grad(y, ours, dy)]
    assert kind in type(y.grad_fn).__name__
    for one, other in zip(found, [wanted, *torch.autograd.grad(wanted, exact, dy.double())], strict=True):
        assert one.shape == other.shape and (one - other).abs().max() <= 2e-5 * other.abs().max()


def noise(*shapes):
    torch.manual_seed(0)
    return [torch.randn(shape).contiguous(memory_format=torch.channels_last) for shape in shapes]


@some
@given(
    st.integers(1, 7),
    st.sampled_from([16, 48]),
    st.sampled_from([(1, 1, 0), (1, 2, 0), (1, 1, 1), (2, 2, 1), (3, 1, 1), (3, 2, 1), (3, 3, 1), (6, 2, 3)]),
    sizes,
    counts,
    counts,
)
def test_a_direct_convolution_is_pytorchs(inputs, outputs, geometry, size, images, threads):
    kernel, *steps = geometry
    tensors = noise((images, inputs, *size), (outputs, inputs, kernel, kernel))
    check(
        lambda x, w: avx2.convolve(x, w, *steps),
        lambda x, w: F.conv2d(x, w, None, *steps),
        tensors,
        threads,
        "Direct",
    )


@some
@given(st.sampled_from([8, 16, 40]), st.sampled_from([8, 24, 32]), sizes, counts, counts)
def test_winograds_is_pytorchs(inputs, outputs, size, images, threads):
    tensors = noise((images, inputs, *size), (outputs, inputs, 3, 3))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(avx2, "LEAST_PIXELS", 1)
        check(
            lambda x, w: avx2.convolve(x, w, 1, 1),
            lambda x, w: F.conv2d(x, w, padding=1),
            tensors,
            threads,
            "Winograd",
        )


@some
@given(
    st.lists(st.sampled_from([16, 32]), min_size=1, max_size=3),
    st.sampled_from([16, 48]),
    sizes,
    counts,
    counts,
)
def test_maps_are_convolved_side_by_side_in_any_layout(widths, outputs, size, images, threads):
    layouts = lambda x: x[:, 16:], lambda x: x[:, 16:].contiguous(), lambda x: x[:, 16:].mT.contiguous().mT
    tensors = noise((outputs, sum(widths), 1, 1), *((images, 16 + width, *size) for width in widths))

    def laid(maps):
        return [layout(x) for layout, x in zip(layouts, maps, strict=False)]

    check(
        lambda w, *maps: avx2.convolve(laid(maps), w),
        lambda w, *maps: F.conv2d(torch.cat(laid(maps), 1), w),
        tensors,
        threads,
        "Pointwise",
    )


@some
@given(st.sampled_from([16, 32]), st.integers(1, 20), sizes, counts, counts)
def test_prototypes_are_enlarged_as_by_pytorch(inputs, outputs, size, images, threads):
    tensors = noise((images, inputs, *size), (inputs + 1, outputs, 4, 4))
    check(avx2.enlarge, prototypes.enlarge, tensors, threads, "Enlarging")


@pytest.mark.parametrize("width", [24, 128])
@pytest.mark.parametrize("kind", [C2f, C3k2, C3, SPPF, C2PSA])
def test_a_block_gives_the_same_without_joining_its_maps(kind, width):
    width = max(width, 128 * (kind is C2PSA))
    (x,), plain = noise((2, width, 5, 6)), kind(width, width).to(memory_format=torch.channels_last)
    avx2.speed_up_convolutions(quick := copy.deepcopy(plain))
    assert quick.concat([x, x]) == [x, x]
    found, wanted = (
        [y := block(x), *torch.autograd.grad(y.sin().sum(), block.parameters())] for block in (quick, plain)
    )
    torch.testing.assert_close(found, wanted, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("name", ["resnet10t", "mobilenetv4"])
def test_a_pretrained_backbone_gives_the_same(name):
    (x,), plain = noise((4, 3, 64, 64)), Backbone(name).to(memory_format=torch.channels_last).eval()
    avx2.speed_up_convolutions(quick := copy.deepcopy(plain))
    assert sum("forward" in vars(module) for module in quick.modules()) > 10
    found, wanted = (
        [y := body(x)[1], torch.autograd.grad(y.sum(), next(body.parameters()))[0]] for body in (quick, plain)
    )
    for one, other in zip(found, wanted, strict=True):
        assert (one - other).norm() < 1e-3 * other.norm()


@pytest.mark.parametrize("kernel", [1, 3])
@pytest.mark.parametrize(
    "spoil", [torch.Tensor.half, lambda x: x[:, :16], lambda x: x[:1], lambda x: x[..., :9]]
)
def test_a_map_that_does_not_fit_is_refused_by_pytorch(kernel, spoil):
    x, weight = noise((2, 32, 32, 32), (16, 64, kernel, kernel))
    with pytest.raises(RuntimeError):
        avx2.convolve([x.half() if spoil is torch.Tensor.half else x, spoil(x)], weight, 1, kernel // 2)
