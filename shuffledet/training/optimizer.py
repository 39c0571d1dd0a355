"""Muon (Jordan et al., 2024) for the hidden convolutions and AdamW for the rest, on one flat vector.

A network has hundreds of small tensors. Laid end to end, they are updated, averaged, checked and sent to other
ranks in a handful of operations.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from functools import partial
from itertools import chain, groupby

import torch
from torch import Tensor, nn

from shuffledet.fast.streams import side_by_side
from shuffledet.settings.schema import Resolved

ADAM_RATE = 0.5  # of Muon's
BETA2 = 0.99  # Adam's; `momentum` is its beta1
MAX_GRADIENT_NORM = 10.0
FRESH_ROW_NORM = 3**-0.5  # as PyTorch starts a convolution
# a·σ + b·σ³ + c·σ⁵, each the closest to 1 on the range that the one before leaves. Together they take
# every σ from 0.01 to 1 to within 0.28 of 1.
_POLYNOMIALS = ((8.0172, -22.941, 16.6113), (3.6119, -2.6521, 0.5123), (2.661, -1.9451, 0.4357))


class FlatLayout:
    """Where each named tensor lies in a flat vector."""

    def __init__(self, tensors: Mapping[str, Tensor]) -> None:
        self.tensors = dict(tensors)
        self.starts: dict[str, int] = {}
        self.length = 0
        for name, tensor in tensors.items():
            self.starts[name] = self.length
            self.length += self.room(tensor)

    @staticmethod
    def room(tensor: Tensor) -> int:
        return -(-tensor.numel() // 16) * 16  # fast kernels want aligned memory

    def views(self, vector: Tensor) -> dict[str, Tensor]:
        return {
            name: vector.as_strided(
                tensor.shape, tensor.stride(), vector.storage_offset() + self.starts[name]
            )
            for name, tensor in self.tensors.items()
        }

    def spread(self, values: Tensor) -> Tensor:
        """A vector that holds each tensor's one value in all of its places."""
        rooms = torch.tensor([self.room(tensor) for tensor in self.tensors.values()], device=values.device)
        return values.repeat_interleave(rooms, output_size=self.length)

    def adopt(self, network: nn.Module, vector: Tensor) -> Tensor:
        """Move the network's tensors into `vector`, so that changing it changes them."""
        tensors = network.state_dict(keep_vars=True)
        for name, view in self.views(vector).items():
            tensors[name].data = view.copy_(tensors[name].detach())
        return vector


def orthogonalise(stacks: Sequence[Tensor]) -> None:
    """Bring the singular values of (..., rows, columns) matrices near 1, in place, by Newton-Schulz iteration.

    Each step multiplies X by a polynomial of X·Xᵀ. A convolution's matrix is up to nine times as wide as it
    is tall, so the steps are gathered in a small square factor, and X itself is touched only twice.
    """
    together = partial(side_by_side, device=stacks[0].device)
    wide = sorted((x.mT if x.shape[-2] > x.shape[-1] else x for x in stacks), key=lambda x: x.shape[-2])
    grams = together([partial(torch.matmul, x, x.mT) for x in wide])
    equal_sides = [list(group) for _, group in groupby(grams, lambda gram: gram.shape[-1])]
    factors = chain(*together([partial(_factors, group) for group in equal_sides]))
    together([partial(_multiply, *pair) for pair in zip(factors, wide, strict=True)])


def _multiply(factor: Tensor, x: Tensor) -> None:
    x.copy_(factor @ x)


def _factors(grams: Sequence[Tensor]) -> list[Tensor]:
    """For stacks of X·Xᵀ with one side, all in one batch."""
    gram = torch.cat([stack.flatten(0, -3) for stack in grams])
    bound = torch.linalg.vector_norm(gram, dim=(1, 2), keepdim=True) + 1e-20  # on its largest eigenvalue
    gram, factor = gram / bound, None
    for step, (a, b, c) in enumerate(_POLYNOMIALS, start=1):
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        polynomial.diagonal(dim1=1, dim2=2).add_(a)
        factor = polynomial * bound.rsqrt() if factor is None else polynomial @ factor
        if step < len(_POLYNOMIALS):
            gram = polynomial @ gram @ polynomial
    parts = factor.split([stack.shape[:-2].numel() for stack in grams])  # type: ignore[union-attr]
    return [part.view_as(stack) for part, stack in zip(parts, grams, strict=True)]


def bands(weight: Tensor, max_rows: int) -> tuple[int, int, int]:
    """A convolution's weight as (count, rows, columns) matrices. Their cost is cubic, so tall ones are cut up."""
    count = next(n for n in range(1, len(weight) + 1) if len(weight) % n == 0 and len(weight) <= n * max_rows)
    return count, len(weight) // count, weight[0].numel()


class Optimizer:
    def __init__(self, network: nn.Module, settings: Resolved, fresh: Collection[str] = ()) -> None:
        """The parameters named in `fresh` are untrained, and learn `fresh_lr_factor` times as fast."""
        muon, boost = settings.optimizer == "muon", settings.fresh_lr_factor
        parameters = {name: p for name, p in network.named_parameters() if p.requires_grad}
        hidden = [
            f"{name}.weight"
            for name, module in network.named_modules()
            if isinstance(module, nn.Conv2d) and module.bias is None and module.groups == 1
        ]
        shapes = {
            name: bands(parameters[name], settings.muon_rows)
            for name in hidden
            if muon and name in parameters
        }
        matrices = sorted(shapes, key=shapes.__getitem__)
        self.layout = FlatLayout({name: parameters[name] for name in matrices} | parameters)
        self.parameters = list(self.layout.tensors.values())
        self.weights = self.layout.adopt(network, self.parameters[0].new_zeros(self.layout.length))
        self.gradient, self.momentum, self.variance, self.update = (
            torch.zeros_like(self.weights) for _ in range(4)
        )
        self.gradients = list(self.layout.views(self.gradient).values())
        self.steps = self.weights.new_zeros(())
        self.beta1, self.weight_decay = settings.momentum, settings.weight_decay
        self.muon = slice(0, sum(FlatLayout.room(parameters[name]) for name in matrices))
        self.adam = slice(self.muon.stop, None)

        def speed(name: str, weight: Tensor) -> Tensor:
            if name not in shapes:
                return weight.new_tensor((ADAM_RATE if muon else 1.0) * (boost if name in fresh else 1.0))
            _, rows, columns = shapes[name]
            # The norm after a convolution undoes its size, so a step counts only in proportion to that size,
            # and trained weights come in any.
            size = (
                weight.new_tensor(boost)
                if name in fresh
                else weight.norm() / len(weight) ** 0.5 / FRESH_ROW_NORM
            )
            return max(1, rows / columns) ** 0.5 * size

        # Each parameter's multiple of the learning rate.
        self.speeds = torch.stack([speed(name, p.detach()) for name, p in self.layout.tensors.items()])
        self.rates = self.layout.spread(self.speeds)
        self.decayed = self.layout.spread(self.weights.new_tensor([p.ndim > 1 for p in self.parameters]))[
            self.adam
        ]

        self.stacks = []  # matrices of one shape lie side by side, and are orthogonalised together
        for (count, rows, columns), group in groupby(matrices, shapes.__getitem__):
            names = list(group)
            room, start = FlatLayout.room(parameters[names[0]]), self.layout.starts[names[0]]
            strides = (room, rows * columns, columns, 1)
            self.stacks.append(self.update.as_strided((len(names), count, rows, columns), strides, start))

    @torch.no_grad()
    def step(self, lr: Tensor) -> Tensor:
        """Follow `self.gradient`, unless it is not finite. Returns whether it was."""
        norm = torch.linalg.vector_norm(self.gradient)
        finite = norm.isfinite()
        clip = torch.where(finite, (MAX_GRADIENT_NORM / norm).clamp(max=1), 0)
        gradient = self.gradient.nan_to_num_(0, 0, 0).mul_(clip)
        self.steps += 1
        self.momentum.lerp_(gradient, 1 - self.beta1)

        muon, adam = self.muon, self.adam
        # Nesterov's look ahead
        torch.lerp(gradient[muon], self.momentum[muon], self.beta1, out=self.update[muon])
        if self.stacks:
            orthogonalise(self.stacks)
        self.update[muon].add_(self.weights[muon], alpha=self.weight_decay)

        variance = self.variance[adam].lerp_(gradient[adam].square(), 1 - BETA2)
        spread = (variance / self._bias_correction(BETA2)).sqrt_().add_(1e-8)
        torch.div(self.momentum[adam] / self._bias_correction(self.beta1), spread, out=self.update[adam])
        self.update[adam].addcmul_(self.weights[adam], self.decayed, value=self.weight_decay)

        self.weights.addcmul_(self.update.mul_(lr * finite), self.rates, value=-1)
        return finite

    def _bias_correction(self, beta: float) -> Tensor:
        """How much of a running mean that began at zero is real by now."""
        return 1 - (self.steps * math.log(beta)).exp()
