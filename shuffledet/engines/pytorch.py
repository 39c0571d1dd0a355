"""Runs a network in PyTorch."""

import threading

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from shuffledet import fast
from shuffledet.data.batches.letterbox import round_up, to_input
from shuffledet.engines import SCORING
from shuffledet.errors import InputError
from shuffledet.fast import sparse
from shuffledet.fast.exact import is_ours
from shuffledet.fast.fuse import fuse
from shuffledet.fast.graph import CapturedCall, is_watched
from shuffledet.fast.heads import run_head
from shuffledet.hardware import PRECISIONS, autocast, current, pick_precision
from shuffledet.model.heads.detect import last_layers
from shuffledet.model.heads.outputs import Dense, Proposals
from shuffledet.model.heads.yoloe import YOLOEDetect
from shuffledet.model.network import Network
from shuffledet.weights.checkpoint import Model


class TorchEngine:
    iou: float | None = None

    def __init__(
        self, model: Model, device: torch.device, precision: str | None = SCORING, graph: bool = False
    ) -> None:
        if graph and device.type != "cuda":
            raise InputError("--graph records CUDA's kernels, so it needs a CUDA device")
        if precision == SCORING:
            precision = None if model.network.has_vit else "fp32"
        precision = pick_precision(precision, device)
        self.network = for_inference(model.network, device, PRECISIONS[precision])
        self._sparse = device.type == "cpu" and sparse.suits(self.network.head)
        self._captured = CapturedCall[Dense]() if graph and fast.enabled() else None
        self._turn = threading.Lock()  # a graph has one place for its input and one for its result
        self.names, self.imgsz, self.device, self.precision = model.names, model.imgsz, device, precision
        self.photo_side = model.photo_side
        self.stride, self.has_masks, self.pixels = self.network.stride, self.network.has_masks, model.pixels

    def canvas(self, rows: int, columns: int) -> tuple[int, int]:
        return round_up(rows, self.stride), round_up(columns, self.stride)

    def prepare(self, canvas: Tensor) -> Tensor:
        return to_input(canvas.to(self.device, non_blocking=True))

    @torch.inference_mode()
    def propose(self, images: Tensor, confidence: float) -> Proposals:
        if self._sparse:
            with autocast(self.device, self.precision):
                return sparse.propose(
                    self.network.head, self.network.features(images), images.shape[2:], confidence
                )
        if self._captured and not is_watched(self.network):
            with self._turn, current(self.device):
                found = self._captured(self._dense, images).above(confidence)
                return (
                    found if found.prototypes is None else found._replace(prototypes=found.prototypes.clone())
                )
        return self._dense(images).above(confidence)

    def _dense(self, images: Tensor) -> Dense:
        with autocast(self.device, self.precision):
            output = run_head(self.network.head, self.network.features(images))
        return self.network.head.decode(output, images.shape[2:])


class ExactScores(nn.Module):
    """A class branch's last layer, kept in fp32: with fewer digits, two classes would often tie."""

    def __init__(self, layer: nn.Conv2d) -> None:
        super().__init__()
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, enabled=False):
            cells = x.permute(0, 2, 3, 1).float()
            return F.linear(cells, self.weight.flatten(1), self.bias).permute(0, 3, 1, 2)


@torch.no_grad()
def for_inference(
    network: Network, device: torch.device | None = None, dtype: torch.dtype = torch.float32
) -> Network:
    """A copy that will learn no more. Without a `device` it keeps to operations that can be exported."""
    network = fuse(network, device, dtype)
    if type(network.head) is YOLOEDetect:
        network.rows[-1] = network.head.folded()
    if dtype != torch.float32 and is_ours(network.head):
        branches = network.head.class_branches
        for branch, layer in zip(branches, last_layers(branches), strict=True):
            branch.add_module("2", ExactScores(layer))
    return network.eval().requires_grad_(False).to(device)
