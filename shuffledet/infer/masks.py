"""Turns mask logits into run lengths at the image's own size, without ever making a map of that size.

Resized bilinearly, a column's logits are a straight line from each cell to the next. So where that line crosses
zero, which is where a run ends, follows from the two cells alone.
"""

from collections.abc import Sequence
from functools import cache

import numpy as np
import pycocotools.mask
from threadpoolctl import ThreadpoolController

from shuffledet.structures import Rle

MAX_LOGIT = 1e6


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
    if not len(boxes):
        return []
    (width, height), (rows, columns, _) = size, prototypes.shape
    across, down = _Axis(width, columns, zoom[0], offset[0]), _Axis(height, rows, zoom[1], offset[1])
    widen = np.maximum(1 - np.abs(across.positions[:, None] - np.arange(columns, dtype=np.float32)), 0)
    inner = np.hstack([np.ceil(boxes[:, :2]), np.floor(boxes[:, 2:])]).astype(int)  # the pixels wholly inside
    edges = []
    # These products are small, and numpy's threads would go on spinning on the cores that the network needs.
    with _blas().limit(limits=1):
        maps = (coefficients @ prototypes.reshape(rows * columns, -1).T).reshape(-1, rows, columns)
        for logits, (left, top, right, bottom) in zip(maps, inner.tolist(), strict=True):
            if right <= left or bottom <= top:
                edges.append(np.zeros(0, int))
                continue
            ys, xs = down.cells(top, bottom), across.cells(left, right)
            finite = np.fmin(np.fmax(logits[ys, xs], -MAX_LOGIT), MAX_LOGIT)  # a NaN counts as outside
            column, position = _crossings(widen[left:right, xs] @ finite.T)
            row = np.minimum(np.maximum(down.first_pixel_past(position + ys.start), top), bottom)
            edges.append((left + column) * height + row)  # COCO numbers pixels column by column
    runs = [{"size": [height, width], "counts": counts} for counts in _run_lengths(edges, width * height)]
    encoded = pycocotools.mask.frPyObjects(runs, height, width)
    return [Rle(size=[height, width], counts=rle["counts"].decode()) for rle in encoded]


class _Axis:
    """Where the image's pixels lie among the prototypes' cells, along one axis."""

    def __init__(self, pixels: int, cells: int, zoom: float, offset: float) -> None:
        self.zoom, self.origin = float(zoom), float(zoom / 2 + offset - 0.5)
        self.positions = (np.arange(pixels) * zoom + self.origin).clip(0, cells - 1).astype(np.float32)
        self._nearer = self.positions.astype(int).tolist()

    def cells(self, start: int, stop: int) -> slice:
        """The cells that these pixels read."""
        return slice(self._nearer[start], self._nearer[stop - 1] + 2)

    def first_pixel_past(self, positions: np.ndarray) -> np.ndarray:
        return np.ceil((positions - self.origin) / self.zoom).astype(int)


def _crossings(lines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The line, and the position along it, of each change of sign in (lines, cells) logits."""
    # Padded, so that every line starts and ends outside.
    padded = np.zeros((len(lines), lines.shape[1] + 2), np.float32)
    padded[:, 1:-1] = lines
    logits = padded.ravel()
    inside = logits > 0
    (places,) = (inside[1:] != inside[:-1]).nonzero()
    line, cell = np.divmod(places, padded.shape[1])
    before = logits[places]
    return line, cell + (before / (before - logits[places + 1]) - 1)


def _run_lengths(edges: Sequence[np.ndarray], pixels: int) -> list[np.ndarray]:
    """COCO's counts for each mask, from the rising numbers of the pixels at which it switches on or off."""
    starts = np.arange(len(edges)) * (pixels + 1)  # the masks are laid end to end, and handled together
    switches = np.concatenate([own + start for own, start in zip(edges, starts, strict=True)])
    # Two switches at one pixel cancel: of equal neighbours the last stays, if their number is odd.
    (lasts,) = np.diff(switches, append=-1).astype(bool).nonzero()
    switches = switches[lasts[(np.diff(lasts, prepend=-1) & 1).astype(bool)]]
    # One after the last pixel changes nothing.
    firsts, stops = switches.searchsorted([starts, starts + pixels]).tolist()
    runs = []
    for start, first, stop in zip(starts.tolist(), firsts, stops, strict=True):
        bounds = np.concatenate([[start], switches[first:stop], [start + pixels]])
        runs.append(bounds[1:] - bounds[:-1])
    return runs
