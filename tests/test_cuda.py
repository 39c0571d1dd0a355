"""CUDA's branches. They run on a GPU if there is one, and else on a simulated one."""

import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F

import shuffledet
from shuffledet.data.batches.augment import render
from shuffledet.training.folder import RunFolder
from tests import toys
from tests.simulated_cuda import simulated_cuda

HAS_GPU = torch.cuda.is_available()
pytestmark = pytest.mark.skipif(not torch.version.cuda, reason="needs a build of torch with CUDA")
needs_a_card = pytest.mark.skipif(not HAS_GPU, reason="needs a CUDA GPU")


@pytest.fixture
def simulated():
    if HAS_GPU:
        pytest.skip("the simulated GPU cannot stand beside a real one")
    with simulated_cuda() as device:
        yield device


@pytest.fixture
def gpu(request):
    return None if HAS_GPU else request.getfixturevalue("simulated")


def take_steps(loop, count):
    for number in range(count):
        loop.take_step(number, *loop.plan_step(number))
    return loop.step


def test_the_gpu_makes_the_same_batches(gpu, quick):
    here, there = (render(*toys.loop(quick | {"device": device}).plan_step(3)) for device in ("cpu", "cuda"))
    torch.testing.assert_close([x.cpu() for x in there[:5]], here[:5], atol=0.02, rtol=0)


def test_the_gpu_finds_the_cpus_gradient(gpu, quick, toy_seg):
    quick |= {"model": toy_seg, "precision": "fp32", "attention": "shuffle"}
    with torch.backends.cudnn.flags(torch.backends.cudnn.enabled, allow_tf32=False):
        here, there = (take_steps(toys.loop(quick | {"device": device}), 1) for device in ("cpu", "cuda"))
    torch.testing.assert_close(there.optimizer.gradient.cpu(), here.optimizer.gradient, atol=2e-3, rtol=0.01)
    torch.testing.assert_close(there.statistics.cpu(), here.statistics, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("setting", [{}, {"accumulate": 2}, {"teacher": True}])
def test_the_captured_step_follows_the_eager_one(trained, gpu, quick, toy_seg, setting):
    quick |= {"model": toy_seg, "device": "cuda", "precision": "fp32", "epochs": 10, "lr": 0.001} | setting
    quick |= {"teacher": trained.best} if "teacher" in setting else {}
    loops = toys.loop(quick | {"graph": False}), toys.loop(quick)
    eager, captured = (take_steps(loop, 16) for loop in loops)
    assert loops[1]._captured._graphs._graphs
    torch.testing.assert_close(captured.totals, eager.totals, rtol=0.02 if HAS_GPU else 1e-4, atol=0)
    likeness = torch.cosine_similarity(captured.optimizer.momentum, eager.optimizer.momentum, dim=0)
    assert likeness > (0.9 if HAS_GPU else 0.999)


def test_a_users_module_is_recorded_only_if_they_ask(gpu, quick):
    quick |= {"device": "cuda", "plugin": ["configs/spatial_gate.py"], "attention": "SpatialGate"}
    assert not toys.loop(quick)._captured and toys.loop(quick | {"graph": True})._captured


@needs_a_card
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(2, 8, 1, 1), (3, 40, 7, 9), (16, 16, 160, 120), (4, 256, 20, 15)])
def test_the_fused_norm_equals_pytorchs(shape, dtype):
    gpu_norm = pytest.importorskip("shuffledet.fast.gpu_norm")
    torch.manual_seed(0)
    norm = toys.disturbed(nn.BatchNorm2d(shape[1], eps=1e-3)).train().cuda()
    exact = copy.deepcopy(norm).double()
    x = (5 + torch.randn(shape, device="cuda")).to(dtype, memory_format=torch.channels_last).requires_grad_()
    wide = torch.randn_like(x.repeat(1, 3, 1, 1), memory_format=torch.channels_last)
    dy = wide[:, shape[1] : 2 * shape[1]]
    results = []
    for y, module in ((gpu_norm.norm_and_silu(norm, x), norm), (F.silu(exact(x.double())), exact)):
        gradients = torch.autograd.grad(y, [x, *module.parameters()], dy.to(y.dtype))
        results.append([y, *gradients, module.running_mean, module.running_var])
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).norm() < max(2 * torch.finfo(dtype).eps, 1e-3) * theirs.norm()


@needs_a_card
@pytest.mark.parametrize("setting", [{}, {"precision": "fp16"}, {"graph": False}, {"cache": False}])
def test_training_learns_and_scores_the_same_on_the_cpu(quick, toy_seg, blobs, setting):
    result = toys.run(quick | {"model": toy_seg, "device": "cuda", "epochs": 40} | setting)
    assert result.mask.map50 > 0.9
    assert shuffledet.val(result.best, blobs, device="cpu").mask.map == pytest.approx(
        result.mask.map, abs=0.02
    )


def test_a_recorded_network_finds_what_the_cpu_does(trained, gpu, blobs):
    files = sorted((blobs.parent / "images/val").iterdir())
    here, there = (shuffledet.load(trained.best, device=d, precision="fp32") for d in ("cpu", "cuda"))
    for file in files:
        wanted, found = (detector.predict(file).detections for detector in (here, there))
        assert len(found) == len(wanted) > 0
        for ours, theirs in zip(found, wanted, strict=True):
            np.testing.assert_allclose(ours.box, theirs.box, atol=0.2)
            assert (ours.mask != theirs.mask).mean() < 0.005
    assert there.engine._captured._graphs._graphs


def test_a_step_launches_few_kernels_and_never_waits(simulated, quick):
    loop = toys.loop(quick | {"model": "yolo11n", "device": "cuda", "batch": 2})
    take_steps(loop, 1)
    plan = loop.plan_step(1)
    simulated.reset_counts()
    loop.take_step(1, *plan)
    assert simulated.kernels.total() <= 1300 and not simulated.waits


def test_a_checkpoint_and_a_batch_seldom_wait(trained, simulated, quick, blobs):
    loop = toys.loop(quick | {"device": "cuda"})
    take_steps(loop, 1)
    quick["out"].mkdir()
    simulated.reset_counts()
    loop.save(RunFolder(quick["out"]))
    assert 0 < simulated.waits.total() <= 5

    detector = shuffledet.load(trained.best, device="cuda")
    simulated.reset_counts()
    assert all(found.detections for found in detector.predict(sorted(blobs.parent.glob("images/val/*"))[:4]))
    assert simulated.waits.total() <= 2


@needs_a_card
def test_bench_names_the_gpu_and_its_stages_add_up():
    benchmark = shuffledet.bench("yolo11s", device="cuda", batch=16, runs=20)
    (result,) = benchmark.results
    assert torch.cuda.get_device_name() in benchmark.hardware
    assert result.preprocess_ms + result.network_ms + result.postprocess_ms == pytest.approx(
        result.median_ms, rel=0.2
    )
