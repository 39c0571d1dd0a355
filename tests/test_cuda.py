"""CUDA's branches. They run on a GPU if there is one, and else on a simulated one."""

import re

import numpy as np
import pytest
import torch
from torch import nn

import shuffledet
from shuffledet.data.batches.augment import render
from shuffledet.training.folder import RunFolder
from tests import toys
from tests.simulated_cuda import simulated_cuda

HAS_GPU = torch.cuda.is_available()
pytestmark = pytest.mark.skipif(not torch.version.cuda, reason="needs a build of torch with CUDA")
needs_a_card = pytest.mark.skipif(not HAS_GPU, reason="needs a CUDA GPU")
only_simulated = pytest.mark.skipif(HAS_GPU, reason="the simulated GPU cannot stand beside a real one")


@pytest.fixture
def simulated():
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
    quick |= {
        "model": toy_seg,
        "device": "cuda",
        "precision": "fp32",
        "epochs": 10,
        "lr": 0.001,
        "batch": 2,
    } | setting
    quick |= {"teacher": trained.best} if "teacher" in setting else {}
    loops = toys.loop(quick), toys.loop(quick | {"graph": True})
    eager, captured = (take_steps(loop, 16) for loop in loops)
    assert loops[1]._captured._graphs._graphs
    torch.testing.assert_close(captured.totals, eager.totals, rtol=0.02 if HAS_GPU else 1e-4, atol=0)
    likeness = torch.cosine_similarity(captured.optimizer.momentum, eager.optimizer.momentum, dim=0)
    assert likeness > (0.9 if HAS_GPU else 0.999)


@needs_a_card
@pytest.mark.parametrize("setting", [{}, {"precision": "fp16"}, {"graph": True}, {"cache": False}])
def test_training_learns_and_scores_the_same_on_the_cpu(quick, toy_seg, blobs, setting):
    result = toys.run(quick | {"model": toy_seg, "device": "cuda", "epochs": 40} | setting)
    assert result.mask.map50 > 0.9
    assert shuffledet.val(result.best, blobs, device="cpu").mask.map == pytest.approx(
        result.mask.map, abs=0.02
    )


def test_a_recorded_network_finds_what_the_cpu_does(trained, gpu, blobs):
    files = sorted((blobs.parent / "images/val").iterdir())
    here, there = (
        shuffledet.load(trained.best, device=d, precision="fp32", graph=d == "cuda") for d in ("cpu", "cuda")
    )
    for file in files:
        wanted, found = (detector.predict(file).detections for detector in (here, there))
        assert len(found) == len(wanted) > 0
        for ours, theirs in zip(found, wanted, strict=True):
            np.testing.assert_allclose(ours.box, theirs.box, atol=0.2)
            assert (ours.mask != theirs.mask).mean() < 0.005
    assert there.engine._captured._graphs._graphs


@only_simulated
def test_a_step_launches_few_kernels_and_never_waits(simulated, quick):
    loop = toys.loop(quick | {"model": "yolo11n", "device": "cuda", "batch": 2})
    take_steps(loop, 1)
    plan = loop.plan_step(1)
    simulated.reset_counts()
    loop.take_step(1, *plan)
    assert simulated.kernels.total() <= 1300 and not simulated.waits


@only_simulated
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


def test_every_command_runs_there(trained, gpu, quick, blobs, tmp_path, monkeypatch):
    monkeypatch.setattr("shuffledet.study.analysis.LATENCY_CALLS", 1)
    monkeypatch.setattr("shuffledet.study.compare.write_report", lambda *_: None)
    image, on_the_cpu = blobs.parent / "images/val/val1.png", trained.mask.map
    assert shuffledet.val(trained.best, blobs).mask.map == pytest.approx(on_the_cpu, abs=0.01)
    assert len(shuffledet.predict(trained.best, image, out=tmp_path / "predict").images[0].detections) == 2
    assert list(shuffledet.explain(trained.best, source=image, out=tmp_path / "explain").out.glob("*.*"))
    assert shuffledet.bench(trained.best, runs=2, layers=True).device == "cuda:0"
    assert shuffledet.bench(quick["model"], mode="train", data=blobs, imgsz=64, runs=1).device == "cuda:0"
    study = shuffledet.ablate(**quick | {"epochs": 1, "batch": 32}, seeds=2, jobs=1)
    assert study.hardware.startswith("cuda:0") and len(study.variants[1].scores) == 2


def test_an_exported_file_is_timed_on_the_cpu(trained, tmp_path, request):
    file = shuffledet.export(trained.best, out=tmp_path / "model.onnx").file
    request.getfixturevalue("gpu")
    assert shuffledet.bench(file, runs=1).device == "cpu"


@only_simulated
def test_a_full_card_is_one_plain_message(trained, blobs):
    with simulated_cuda(memory=2 * 10**6), pytest.raises(shuffledet.RunError, match="or --device cpu"):
        shuffledet.load(trained.best).predict(blobs.parent / "images/val/val1.png", imgsz=1024)


@only_simulated
def test_a_run_resumed_on_an_older_card_takes_its_precision(quick):
    def stop(now):
        if now.epoch == 2:
            raise SystemExit

    quick |= {"batch": 32}
    with simulated_cuda((8, 0)), pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        patch.setattr("shuffledet.training.loop.GPU_SAVE_GAP", 0)
        toys.run(quick, on_progress=stop)
    with simulated_cuda((7, 5)):
        assert shuffledet.train(resume=quick["out"]).epochs == 2
    assert re.findall(r" in (\w+16)", RunFolder(quick["out"]).log.read_text()) == ["bf16", "fp16"]


@only_simulated
def test_a_card_without_tensor_cores_trains_channels_first_to_the_same_gradient(quick):
    here, layouts = take_steps(toys.loop(quick | {"device": "cpu", "precision": "fp32"}), 1), set()
    with simulated_cuda((6, 1)):
        loop = toys.loop(quick)
        for norm in (module for module in loop.step.network.modules() if isinstance(module, nn.BatchNorm2d)):
            norm.register_forward_hook(lambda _, inputs, __: layouts.add(inputs[0].is_contiguous()))
        there = [gradient.cpu() for gradient in take_steps(loop, 1).optimizer.gradients]
    assert layouts == {True}
    torch.testing.assert_close(there, here.optimizer.gradients, atol=2e-3, rtol=0.01)


@needs_a_card
def test_bench_names_the_gpu_and_its_stages_add_up():
    benchmark = shuffledet.bench("yolo11s", device="cuda", batch=16, runs=20)
    (result,) = benchmark.results
    assert torch.cuda.get_device_name() in benchmark.hardware
    assert result.preprocess_ms + result.network_ms + result.postprocess_ms == pytest.approx(
        result.median_ms, rel=0.2
    )
