"""One training step, from a plan to the updated EMA (the moving average of the weights). It never reads the device."""

import copy
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from shuffledet.data.batches.augment import Batch, render
from shuffledet.data.batches.plan import Plan
from shuffledet.fast.heads import run_head
from shuffledet.fast.training import copy_all, speed_up
from shuffledet.hardware import PRECISIONS, autocast, suits_channels_last
from shuffledet.model.heads.outputs import HeadOutput
from shuffledet.model.network import Network
from shuffledet.objective.box_losses import BoxLoss
from shuffledet.objective.distillation import Distillation
from shuffledet.objective.terms import Objective
from shuffledet.settings.schema import Resolved
from shuffledet.training.optimizer import FlatLayout, Optimizer
from shuffledet.training.ranks import ALONE, Ranks

FIRST_LOSS_SCALE = 256.0


def _forward(network: Network, images: Tensor) -> tuple[list[Tensor], HeadOutput]:
    maps = network.features(images)
    return maps, run_head(network.head, maps)


def _put_channels_first(network: Network) -> None:
    for module in network.to(memory_format=torch.contiguous_format).modules():
        if isinstance(module, nn.Conv2d | nn.BatchNorm2d):
            module.register_forward_pre_hook(lambda _, inputs: tuple(x.contiguous() for x in inputs))


class Step:
    def __init__(
        self,
        network: Network,
        settings: Resolved,
        fresh: Collection[str] = (),
        ranks: Ranks = ALONE,
        teacher_maps: Tensor | None = None,
        box_loss: BoxLoss | None = None,
    ) -> None:
        """`fresh` names the parameters that start untrained."""
        self.network, self.precision, self.ranks = network, settings.precision, ranks
        self.ema = copy.deepcopy(network).eval().requires_grad_(False)
        self.forward = partial(_forward, network)
        if not suits_channels_last(next(network.parameters()).device):
            _put_channels_first(network)
        self.optimizer = Optimizer(network, settings, set(fresh))
        weights = self.optimizer.weights
        widths = [
            level.width for source in network.spec.rows[-1].sources for level in network.outputs[source]
        ]
        distillation = None if teacher_maps is None else Distillation(teacher_maps, widths)
        self.objective = Objective(settings, network.head.strides, ranks.sum, distillation, box_loss)
        self._shortcuts = speed_up(
            network, weights, PRECISIONS[self.precision], settings.compile, settings.graph
        )
        self.render = partial(render, painter=self._shortcuts.painter)
        self.ema_weights = self.optimizer.layout.adopt(self.ema, torch.zeros_like(weights))

        state = network.state_dict()
        self.layout = FlatLayout(  # of the norm statistics, which change without a gradient
            {name: b for name, b in network.named_buffers() if name in state and b.dtype == torch.float32}
        )
        self.statistics = self.layout.adopt(network, weights.new_zeros(self.layout.length))
        self.ema_statistics = self.layout.adopt(self.ema, torch.zeros_like(self.statistics))

        # Each loss summed over this epoch's good steps, and their count as "steps".
        self.totals: dict[str, Tensor] = defaultdict(lambda: weights.new_zeros(()))
        self.held = torch.zeros_like(weights) if settings.accumulate > 1 else None  # since the last update
        self.failures = weights.new_zeros(())  # non-finite steps in a row
        # Small gradients vanish in fp16, so there the loss is scaled up as far as it can be without overflow.
        self.loss_scale = weights.new_tensor(FIRST_LOSS_SCALE if self.precision == "fp16" else 1.0)

    def compile(self) -> None:
        self.forward = partial(torch.compile(_forward), self.network)

    def __call__(
        self, plan: Plan, shape: Sequence[int], lr: Tensor, ema_weight: Tensor, due: bool = True
    ) -> None:
        """`ema_weight` is the share of the EMA that the new weights replace. Unless an update is `due`, the
        gradient is held for the next one."""
        before = self.statistics.clone()
        names, losses = self.find_gradient(self.render(plan, shape))
        with torch.no_grad():
            # Ranks agree on their mean change, so that any of them holds the whole state.
            change = self.ranks.sum(self.statistics - before) / self.ranks.count
            # A NaN in either spoils the step.
            self.optimizer.gradient[:1].add_(0 * (change.sum() + losses.sum()))
            finite = self._update(lr, due)
            torch.where(finite, before + change, before, out=self.statistics)
            self.ema_weights.lerp_(self.optimizer.weights, ema_weight)
            self.ema_statistics.lerp_(self.statistics, ema_weight)
            for name, loss in zip([*names, "steps"], [*torch.where(finite, losses, 0), finite], strict=True):
                self.totals[name].add_(loss)
            self.failures.add_(1).mul_(~finite)
            if self.precision == "fp16":
                self.loss_scale.mul_(torch.where(finite, 1.001, 0.5))

    def _update(self, lr: Tensor, due: bool) -> Tensor:
        """Returns whether the batch's gradient was finite."""
        if self.held is None:
            return self.optimizer.step(lr)
        gradient = self.optimizer.gradient
        finite = gradient.isfinite().all()
        self.held += torch.where(finite, gradient, 0)
        if due:
            gradient.copy_(self.held)
            self.held.zero_()
            finite &= self.optimizer.step(lr * gradient.any())  # a group with no good batch moves nothing
        return finite

    def find_gradient(self, batch: Batch) -> tuple[list[str], Tensor]:
        """Leave the whole batch's gradient with the optimizer, and return its losses' names and values."""
        with self._shortcuts.context():
            with autocast(batch.images.device, self.precision):
                maps, output = self.forward(batch.images)
            named = self.objective(output, batch, maps)
            losses = torch.stack(list(named.values()))
            parameters = [self._shortcuts.stand_ins.get(p, p) for p in self.optimizer.parameters]
            gradients = torch.autograd.grad(
                losses.sum() * self.loss_scale, parameters, materialize_grads=True
            )
        copy_all(self.optimizer.gradients, gradients)
        self.ranks.sum(self.optimizer.gradient).div_(self.loss_scale)
        return list(named), self.ranks.sum(losses.detach().clone())

    def state(self) -> dict[str, Tensor]:
        """Live views of all that a resumed run needs besides the EMA."""
        optimizer = self.optimizer
        frozen = {name for name, parameter in self.network.named_parameters() if not parameter.requires_grad}
        variances = optimizer.layout.views(optimizer.variance)
        groups = {
            "live": {
                name: tensor for name, tensor in self.network.state_dict().items() if name not in frozen
            },
            "momentum": optimizer.layout.views(optimizer.momentum),
            "speed": dict(zip(optimizer.layout.tensors, optimizer.speeds, strict=True)),
            "variance": {
                n: v for n, v in variances.items() if optimizer.layout.starts[n] >= optimizer.adam.start
            },
            "total": self.totals,
            "box_loss": self.objective.box_loss.state,
            "counter": {"steps": optimizer.steps, "failures": self.failures, "loss_scale": self.loss_scale},
        }
        if self.objective.distillation:
            groups["adapter"] = self.objective.distillation.state
        if self.held is not None:
            groups["held"] = optimizer.layout.views(self.held)
        return {
            f"{group}/{name}": tensor for group, tensors in groups.items() for name, tensor in tensors.items()
        }

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for name in state:
            if name.startswith("total/"):
                self.totals[name.removeprefix("total/")].zero_()
        for name, tensor in self.state().items():
            tensor.copy_(state[name])
        if self.precision == "fp16" and self.loss_scale == 1:  # the run began in another precision
            self.loss_scale.fill_(FIRST_LOSS_SCALE)
        self.optimizer.rates = self.optimizer.layout.spread(self.optimizer.speeds)
