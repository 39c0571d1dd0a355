"""Turns mask logits into run lengths at the image's own size, touching only the pixels inside each box."""

from collections.abc import Sequence
from functools import cache

import numpy as np
import pycocotools.mask
from threadpoolctl import ThreadpoolController

from shuffledet.structures import Rle


@cache
def _blas() -> ThreadpoolController:
    return ThreadpoolController().select(internal_api="openblas")


def encode_masks(
    coefficients: np.ndarray,
    prototypes: np.ndarray,
    boxes: np.ndarray,
    size: tuple[int, int],
    zoom: Sequence[float],
    offset: Sequence[float],
) -> list[Rle]:
    """Masks for (N, K) coefficients, (rows, columns, K) prototypes and (N, 4) boxes in an image of `size`.

    Pairs are x, y. The point p of the image lies at p × zoom + offset on the prototypes.
    """
    width, height = size
    across = _Stretch(width, prototypes.shape[1], zoom[0], offset[0])
    down = _Stretch(height, prototypes.shape[0], zoom[1], offset[1])
    runs = []
    inner = np.concatenate(
        [np.ceil(boxes[:, :2]), np.floor(boxes[:, 2:])], axis=1
    )  # the pixels wholly inside
    # These products are small, and numpy's threads would go on spinning on the cores that the network needs.
    with _blas().limit(limits=1):
        for weights, (left, top, right, bottom) in zip(coefficients, inner.astype(int).tolist(), strict=True):
            counts = [width * height]
            if right > left and bottom > top:
                (columns, widen), (rows, heighten) = across.part(left, right), down.part(top, bottom)
                # Run lengths go column by column, so the logits are made transposed.
                logits = widen @ (prototypes[rows, columns] @ weights).T @ heighten.T
                counts = _run_lengths(logits, left, top, width, height)
            runs.append({"size": [height, width], "counts": counts})
    encoded = pycocotools.mask.frPyObjects(runs, height, width) if runs else []
    return [Rle(size=[height, width], counts=rle["counts"].decode()) for rle in encoded]


class _Stretch:
    """Bilinear resizing along one axis, as a (pixels, cells) matrix."""

    def __init__(self, pixels: int, cells: int, zoom: float, offset: float) -> None:
        position = ((np.arange(pixels) + 0.5) * zoom + offset - 0.5).clip(0, cells - 1).astype(np.float32)
        self.nearer = position.astype(int).tolist()
        self.matrix = np.maximum(1 - np.abs(position[:, None] - np.arange(cells, dtype=np.float32)), 0)

    def part(self, start: int, stop: int) -> tuple[slice, np.ndarray]:
        """The cells that these pixels read, and their weights."""
        cells = slice(self.nearer[start], self.nearer[stop - 1] + 2)
        return cells, self.matrix[start:stop, cells]


def _run_lengths(logits: np.ndarray, left: int, top: int, width: int, height: int) -> list[int]:
    """COCO's counts for an image that is empty but for these (columns, rows) logits at (left, top)."""
    inside = np.zeros((len(logits), logits.shape[1] + 2), bool)
    np.greater(logits, 0, out=inside[:, 1:-1])
    flat = inside.ravel()
    column, row = np.divmod(np.flatnonzero(flat[1:] != flat[:-1]), inside.shape[1])
    edges = (left + column) * height + top + row
    if logits.shape[1] == height:  # a run may go on into the next column
        edges, times = np.unique(edges, return_counts=True)
        edges = edges[times == 1]
    bounds = np.concatenate(([0], edges, [width * height]))
    counts = (bounds[1:] - bounds[:-1]).tolist()
    return counts if counts[-1] else counts[:-1]
