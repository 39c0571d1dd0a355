"""One training step, from a plan to the updated average. It never reads a value back from the device."""

import copy
import sys
from collections.abc import Collection, Mapping, Sequence

import torch
from torch import Tensor

from shuffledet.config import Settings
from shuffledet.data.augment import Batch, render
from shuffledet.data.plan import Plan
from shuffledet.hardware import autocast
from shuffledet.model.network import Network
from shuffledet.training.loss import compute_losses
from shuffledet.training.optimizer import Layout, Optimizer
from shuffledet.training.ranks import ALONE, Ranks


class Step:
    def __init__(
        self, network: Network, settings: Settings, fresh: Collection[str] = (), ranks: Ranks = ALONE
    ) -> None:
        """`fresh` names the parameters that start untrained."""
        self.network, self.precision, self.ranks = network, settings.precision, ranks
        self.average = copy.deepcopy(network).eval().requires_grad_(False)
        self.forward = torch.compile(network) if settings.compile else network
        self.optimizer = Optimizer(network, settings, set(fresh))
        weights = self.optimizer.weights
        if weights.device.type == "cpu" and sys.platform == "linux" and not settings.compile:
            from shuffledet.training.fused_norm import fuse_norms  # Numba is slow to import

            fuse_norms(network)
        self.average_weights = self.optimizer.layout.adopt(self.average, torch.zeros_like(weights))

        state = network.state_dict()
        self.layout = Layout(  # of the norm statistics, which change without a gradient
            {name: b for name, b in network.named_buffers() if name in state and b.dtype == torch.float32}
        )
        self.statistics = self.layout.adopt(network, weights.new_zeros(self.layout.length))
        self.average_statistics = self.layout.adopt(self.average, torch.zeros_like(self.statistics))

        self.gains = weights.new_tensor(
            [settings.box_gain, settings.class_gain, settings.dfl_gain, settings.mask_gain]
        )
        # The four losses summed over this epoch's good steps, and their count.
        self.totals = weights.new_zeros(5)
        self.held = torch.zeros_like(weights) if settings.accumulate > 1 else None  # since the last update
        self.failures = weights.new_zeros(())  # non-finite steps in a row
        # Small gradients vanish in fp16, so there the loss is scaled up as far as it can be without overflow.
        self.loss_scale = weights.new_tensor(256.0 if self.precision == "fp16" else 1.0)

    def __call__(
        self, plan: Plan, shape: Sequence[int], lr: Tensor, uptake: Tensor, due: bool = True
    ) -> None:
        """`uptake` is the share of the average that the new weights replace. Unless an update is `due`, the
        gradient is held for the next one."""
        before = self.statistics.clone()
        losses = self.find_gradient(render(plan, shape))
        with torch.no_grad():
            # Ranks agree on their mean change, so that any of them holds the whole state.
            change = self.ranks.sum(self.statistics - before) / self.ranks.count
            # A NaN in either spoils the step.
            self.optimizer.gradient[:1] += 0 * (change.sum() + losses.sum())
            finite = self._update(lr, due)
            self.statistics.copy_(torch.where(finite, before + change, before))
            self.average_weights.lerp_(self.optimizer.weights, uptake)
            self.average_statistics.lerp_(self.statistics, uptake)
            self.totals[:4] += torch.where(finite, losses, 0)
            self.totals[4:] += finite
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

    def find_gradient(self, batch: Batch) -> Tensor:
        """Leave the whole batch's gradient with the optimizer, and return its losses."""
        with autocast(batch.images.device, self.precision):
            output = self.forward(batch.images)
        losses = self.gains * compute_losses(output, batch, self.network.head.strides, self.ranks)
        gradients = torch.autograd.grad(
            losses.sum() * self.loss_scale, self.optimizer.parameters, materialize_grads=True
        )
        torch._foreach_copy_(self.optimizer.gradients, gradients)
        self.ranks.sum(self.optimizer.gradient).div_(self.loss_scale)
        return self.ranks.sum(losses.detach().clone())

    def state(self) -> dict[str, Tensor]:
        """Live views of all that a resumed run needs besides the average."""
        optimizer = self.optimizer
        variances = optimizer.layout.views(optimizer.variance)
        groups = {
            "live": self.network.state_dict(),
            "momentum": optimizer.layout.views(optimizer.momentum),
            "speed": dict(zip(optimizer.layout.tensors, optimizer.speeds, strict=True)),
            "variance": {
                n: v for n, v in variances.items() if optimizer.layout.starts[n] >= optimizer.adam.start
            },
            "counter": {
                "steps": optimizer.steps,
                "totals": self.totals,
                "failures": self.failures,
                "loss_scale": self.loss_scale,
            },
        }
        if self.held is not None:
            groups["held"] = optimizer.layout.views(self.held)
        return {
            f"{group}/{name}": tensor for group, tensors in groups.items() for name, tensor in tensors.items()
        }

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(state[name])
        self.optimizer.rates = self.optimizer.layout.spread(self.optimizer.speeds)
