import copy

import pytest
import torch
from torch import nn

from shuffledet.data.batches.augment import render
from shuffledet.data.batches.plan import Plan
from shuffledet.settings.schema import Settings
from shuffledet.training.optimizer import Optimizer, orthogonalise
from shuffledet.training.schedule import Schedule
from shuffledet.training.step import Step
from tests import toys


def test_orthogonalise_matches_the_svd():
    torch.manual_seed(0)
    stacks = [1e-4 * torch.randn(shape) for shape in [(3, 16, 144), (2, 64, 24), (1, 8, 27), (2, 2, 48, 16)]]
    results, zeros = [stack.clone() for stack in stacks], torch.zeros(2, 16, 20)
    orthogonalise([*results, zeros])
    for stack, result in zip(stacks, results, strict=True):
        u, _, vt = torch.linalg.svd(stack, full_matrices=False)
        assert torch.linalg.matrix_norm(result - u @ vt, ord=2).max() < 0.3
    assert not zeros.any()


def test_adamw_matches_torch():
    torch.manual_seed(0)
    ours = nn.Sequential(nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5)).to(memory_format=torch.channels_last)
    theirs = copy.deepcopy(ours)
    optimizer = Optimizer(
        ours, Settings(optimizer="adamw", fresh_lr_factor=1, momentum=0.8, weight_decay=0.1)
    )
    weight, *others = theirs.parameters()
    groups = [{"params": [weight], "weight_decay": 0.1}, {"params": others, "weight_decay": 0}]
    reference = torch.optim.AdamW(groups, lr=0.01, betas=(0.8, 0.99))
    for _ in range(5):
        for slot, parameter in zip(optimizer.gradients, theirs.parameters(), strict=True):
            parameter.grad = slot.copy_(0.1 * torch.randn_like(slot)).clone()
        optimizer.step(torch.tensor(0.01))
        reference.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_muon_moves_each_convolution_against_its_own_orthogonalised_gradient():
    torch.manual_seed(0)
    network = nn.Sequential(*(nn.Conv2d(3, n, 3, bias=False) for n in (6, 9, 6))).to(
        memory_format=torch.channels_last
    )
    before = copy.deepcopy(network.state_dict())
    optimizer = Optimizer(network, Settings(fresh_lr_factor=1, momentum=0.9, weight_decay=0), {"0.weight"})
    gradients = {n: g.normal_(0, 0.1).clone() for n, g in optimizer.layout.views(optimizer.gradient).items()}
    optimizer.step(torch.tensor(0.1))
    for name, weight in network.state_dict().items():
        # A trained weight moves in proportion to its size, and a fresh one's counts as 1.
        size = 1 if name == "0.weight" else (3 * before[name].square().sum() / len(weight)) ** 0.5
        orthogonalise([direction := gradients[name].flatten(1)[None]])
        wanted = -0.1 * size * direction[0]
        torch.testing.assert_close((weight - before[name]).flatten(1), wanted, atol=1e-4, rtol=0)


def test_the_step_never_reads_the_device(quick, toy_seg):
    """On the meta device, `.item()`, `nonzero` and boolean indexing all raise."""
    loop = toys.loop(quick | {"model": toy_seg, "attention": "shuffle", "precision": "fp32"})
    plan, shape = loop.plan_step(0)
    step = Step(loop.step.ema.train().requires_grad_().to("meta"), loop.job.settings)
    step(Plan(*(field.to("meta") for field in plan)), shape, *torch.zeros(2, device="meta"))
    assert step.totals["mask_loss"].is_meta and step.optimizer.weights.is_meta


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_follows_fp32(quick, precision):
    loops = [toys.loop(quick | {"precision": p, "batch": 4}) for p in ("fp32", precision)]
    for loop in loops:
        loop.take_step(0, *loop.plan_step(0))
    exact, rough = (loop.step for loop in loops)
    torch.testing.assert_close(rough.totals, exact.totals, rtol=0.1, atol=0)
    assert torch.cosine_similarity(rough.optimizer.gradient, exact.optimizer.gradient, dim=0) > 0.8


@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_non_finite_step_changes_nothing(quick, accumulate):
    loop = toys.loop(quick | {"accumulate": accumulate})
    loop.take_step(1, *loop.plan_step(0))  # odd steps update, with either setting
    step, (plan, shape) = loop.step, loop.plan_step(1)
    before = step.optimizer.weights.clone(), step.statistics.clone()
    loop.take_step(3, plan._replace(colours=plan.colours * torch.nan), shape)
    assert all(map(torch.equal, before, (step.optimizer.weights, step.statistics))) and step.failures == 1
    loop.take_step(5, plan, shape)
    assert step.failures == 0 and not torch.equal(before[0], step.optimizer.weights)
    assert all(t.isfinite().all() for t in [*step.state().values(), *step.ema.state_dict().values()])


def test_accumulating_makes_one_update_from_the_good_batches_summed(quick):
    loop, plain = toys.loop(quick | {"accumulate": 3}), toys.loop(quick).step
    total = torch.zeros_like(plain.optimizer.gradient)
    for number in range(3):
        assert torch.equal(loop.step.optimizer.weights, plain.optimizer.weights)
        plan, shape = loop.plan_step(number)
        if number == 1:
            plan = plan._replace(colours=plan.colours * torch.nan)
        else:
            plain.find_gradient(render(plan, shape))
            total += plain.optimizer.gradient
        loop.take_step(number, plan, shape)
    plain.optimizer.gradient.copy_(total)
    plain.optimizer.step(torch.tensor(loop.schedule.lr(2)))
    torch.testing.assert_close(loop.step.optimizer.weights, plain.optimizer.weights)
    assert [loop.schedule.due(number) for number in range(3, 8)] == [False, False, True, False, True]


def test_the_schedule():
    settings = Settings(
        lr=1, warmup_steps=10, mirror=0, warmup=0.02, decay=0.5, start_size=0.5, grow=0.5, close_mosaic=0.2
    )
    schedule = Schedule(settings, 1000, (256, 320), 32)
    assert [schedule.lr(step) for step in (0, 19, 500, 750, 999)] == [0.05, 1, 1, 0.5, 0.002]
    assert [schedule.augmentation(step).shape for step in (0, 500)] == [(128, 160), (256, 320)]
    assert [schedule.augmentation(step).mosaic for step in (799, 800)] == [1, 0]
    assert schedule.work(500) < 0.4 and schedule.work(1000) == 1
