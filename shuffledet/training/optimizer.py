"""Muon (Jordan et al., 2024) for the hidden convolutions and AdamW for the rest, on one flat vector.

A network has hundreds of small tensors. Laid end to end, they are updated, averaged, checked and sent to other
ranks in a handful of operations.
"""

from collections.abc import Collection, Mapping
from itertools import groupby

import torch
from torch import Tensor, nn

ADAM_RATE = 0.5  # of Muon's
MOMENTUM, VARIANCE_MEMORY = 0.9, 0.99
MAX_GRADIENT_NORM = 10.0


class Layout:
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
            name: vector.as_strided(tensor.shape, tensor.stride(), vector.storage_offset() + self.starts[name])
            for name, tensor in self.tensors.items()
        }

    def adopt(self, network: nn.Module, vector: Tensor) -> Tensor:
        """Move the network's tensors into `vector`, so that changing it changes them."""
        tensors = network.state_dict(keep_vars=True)
        for name, view in self.views(vector).items():
            tensors[name].data = view.copy_(tensors[name].detach())
        return vector


def orthogonalise(matrices: Tensor, steps: int = 5) -> Tensor:
    """Bring every singular value of (count, rows, columns) matrices near 1, by Newton-Schulz iteration.

    Each step multiplies X by a polynomial of X·Xᵀ. A convolution's matrix is up to nine times as wide as it
    is tall, so the steps are gathered in a small square factor, and X itself is touched only twice.
    """
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT, steps).mT
    matrices = matrices / (torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True) + 1e-12)
    gram = matrices @ matrices.mT
    for step in range(steps):
        polynomial = torch.baddbmm(gram, gram, gram, beta=-4.7750, alpha=2.0315)
        polynomial.diagonal(dim1=1, dim2=2).add_(3.4445)
        factor: Tensor = polynomial @ factor if step else polynomial  # noqa: F821
        if step < steps - 1:
            gram = polynomial @ gram @ polynomial
    return factor @ matrices


class Optimizer:
    def __init__(
        self,
        network: nn.Module,
        muon: bool,
        weight_decay: float,
        boosted: Collection[str] = (),
        boost: float = 1.0,
    ) -> None:
        """The parameters named in `boosted` learn `boost` times as fast."""
        parameters = {name: p for name, p in network.named_parameters() if p.requires_grad}
        hidden = [
            f"{name}.weight"
            for name, module in network.named_modules()
            if isinstance(module, nn.Conv2d) and module.bias is None and module.groups == 1
        ]

        def matrix_shape(name: str) -> tuple[int, int]:
            return len(parameters[name]), parameters[name][0].numel()

        matrices = sorted((name for name in hidden if muon and name in parameters), key=matrix_shape)
        self.layout = Layout({name: parameters[name] for name in matrices} | parameters)
        self.parameters = list(self.layout.tensors.values())
        self.weights = self.layout.adopt(network, self.parameters[0].new_zeros(self.layout.length))
        self.gradient, self.momentum, self.variance, self.update, self.rates = (
            torch.zeros_like(self.weights) for _ in range(5)
        )
        self.gradients = list(self.layout.views(self.gradient).values())
        self.steps = self.weights.new_zeros(())
        self.weight_decay = weight_decay
        self.muon = slice(0, sum(Layout.room(parameters[name]) for name in matrices))
        self.adam = slice(self.muon.stop, None)
        self.decayed = torch.zeros_like(self.weights[self.adam])

        for name, rate in self.layout.views(self.rates).items():
            if name in matrices:
                rows, columns = matrix_shape(name)
                rate.fill_(max(1, rows / columns) ** 0.5)
            else:
                rate.fill_(ADAM_RATE if muon else 1.0)
                self.decayed.narrow(0, self.layout.starts[name] - self.muon.stop, rate.numel()).fill_(rate.ndim > 1)
            rate.mul_(boost if name in boosted else 1.0)

        self.stacks = []  # matrices of one shape lie side by side, and are orthogonalised together
        for (rows, columns), group in groupby(matrices, matrix_shape):
            names = list(group)
            room, start = Layout.room(parameters[names[0]]), self.layout.starts[names[0]]
            self.stacks.append(self.update.as_strided((len(names), rows, columns), (room, columns, 1), start))

    @torch.no_grad()
    def step(self, lr: Tensor) -> Tensor:
        """Follow `self.gradient`, unless it is not finite. Returns whether it was."""
        norm = torch.linalg.vector_norm(self.gradient)
        finite = norm.isfinite()
        clip = torch.where(finite, (MAX_GRADIENT_NORM / norm).clamp(max=1), 0)
        gradient = self.gradient.nan_to_num_(0, 0, 0).mul_(clip)
        self.steps += 1
        self.momentum.lerp_(gradient, 1 - MOMENTUM)

        muon, adam = self.muon, self.adam
        torch.lerp(gradient[muon], self.momentum[muon], MOMENTUM, out=self.update[muon])  # Nesterov's look ahead
        for stack in self.stacks:
            stack.copy_(orthogonalise(stack))
        self.update[muon].add_(self.weights[muon], alpha=self.weight_decay)

        variance = self.variance[adam].lerp_(gradient[adam].square(), 1 - VARIANCE_MEMORY)
        spread = (variance / (1 - VARIANCE_MEMORY**self.steps)).sqrt_().add_(1e-8)
        torch.div(self.momentum[adam] / (1 - MOMENTUM**self.steps), spread, out=self.update[adam])
        self.update[adam].addcmul_(self.weights[adam], self.decayed, value=self.weight_decay)

        self.weights.addcmul_(self.update.mul_(lr * finite), self.rates, value=-1)
        return finite
