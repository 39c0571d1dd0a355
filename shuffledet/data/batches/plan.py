"""The host's half of augmentation: what each step shows, as a pure function of the seed and the step.

That is what makes a resumed run exact, the number of workers irrelevant, and the arms of a study paired.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from shuffledet.data.batches.cache import BITMAP, ImageCache
from shuffledet.data.batches.letterbox import fitted_shape, round_up
from shuffledet.structures import Sample

_LUMA = np.array([0.299, 0.587, 0.114])
_CORNERS = np.array([[0, 0], [1, 0], [0, 1], [1, 1]], dtype=bool)  # is a tile right of, and below, the seam?


@dataclass(frozen=True)
class Augmentation:
    """How one step's images are made."""

    shape: tuple[int, int]  # the canvas's rows and columns
    longest: float  # an image's long side on it, before the random zoom
    mosaic: float = 0.0  # the chance that a canvas shows four images and not one
    focus: float = 0.0  # the chance that each of the three added images is chosen for an object, and shows it
    zoom: float = 0.0
    shift: float = 0.0
    mirror: float = 0.0
    hue: float = 0.0
    saturation: float = 0.0
    brightness: float = 0.0
    flipud: float = 0.0


class Plan(NamedTuple):
    """Canvases of four tiles each, and their objects in one list, padded to a round length.

    A frame is where the top-left and the bottom-right corner of something land: mirrored, x1 > x2, and
    upside down, y1 > y2.
    """

    pixels: Tensor  # the cache's vector
    images: Tensor  # (batch, 4) the number of each tile's image
    starts: Tensor  # (batch, 4) of that image in the vector
    sizes: Tensor  # (batch, 4, 2) width and height of that image
    tile_frames: Tensor  # (batch, 4, 4)
    seams: Tensor  # (batch, 2) the point where the tiles meet
    colours: Tensor  # (batch, 3, 3)
    owners: Tensor  # (objects,) canvas of each object
    classes: Tensor  # (objects,)
    boxes: Tensor  # (objects, 4) the part that is visible
    valid: Tensor  # (objects,) false for padding
    frames: Tensor  # (objects, 4) of the whole object
    bitmaps: Tensor  # (objects, BITMAP, BITMAP), or (objects, 0, 0) when masks are not wanted
    ignored: Tensor  # (regions, 6): the canvas, class and visible box of each crowd or difficult object


def canvas_shape(samples: Sequence[Sample], imgsz: int, stride: int) -> tuple[int, int]:
    """The shape of the typical image, since a square would spend time on padding."""
    shapes = np.array([fitted_shape(sample.width, sample.height, imgsz) for sample in samples])
    short = round_up(max(int(np.median(shapes.min(axis=1))), imgsz // 2), stride)
    return (imgsz, short) if np.mean(shapes[:, 0] > shapes[:, 1]) > 0.5 else (short, imgsz)


@lru_cache(maxsize=2)
def _epoch_order(seed: int, epoch: int, images: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch, 0]).permutation(images)


class Planner:
    def __init__(
        self,
        cache: ImageCache,
        batch: int,
        seed: int,
        masks: bool,
        share: slice = slice(None),
        ignore: bool = True,
    ) -> None:
        """`share` picks this process's canvases out of each batch. Without `ignore`, ignored objects are background."""
        self.cache, self.batch, self.seed, self.masks, self.share = cache, batch, seed, masks, share
        self.steady = False  # whether a list, once padded to a length, is never padded to a shorter one
        self._lengths = {"objects": 0, "regions": 0}
        samples = cache.samples
        self.steps_per_epoch = math.ceil(len(samples) / batch)
        self.counts = np.array([np.count_nonzero(~s.ignored) for s in samples])
        self.firsts = self.counts.cumsum() - self.counts
        self.classes = np.concatenate([s.classes[~s.ignored] for s in samples])
        self.corners = np.concatenate(
            [s.boxes[~s.ignored].reshape(-1, 2, 2) / (s.width, s.height) for s in samples]
        )
        self.has_ignored = ignore and any(sample.ignored.any() for sample in samples)
        self.has_outlines = any(sample.outlines for sample in samples)
        # A rare class counts as much in mAP as a common one, so its objects are chosen more often.
        self.owners = np.repeat(np.arange(len(samples)), self.counts)
        chances = 1 / self.counts[self.owners]
        self.cumulative_chances = np.cumsum(chances / np.bincount(self.classes, chances)[self.classes] ** 0.5)

    def images(self, step: int, augmentation: Augmentation) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """(batch, 4) images for the tiles; (batch, 4, 2) the point of each to show, from 0 to 1, or NaN for
        any; and (batch,) whether a canvas uses more than the first."""
        epoch, position = divmod(step, self.steps_per_epoch)
        total = len(self.cache.samples)
        rng = np.random.default_rng([self.seed, step, 1])
        images = rng.integers(total, size=(self.batch, 4))
        # Every image leads a canvas once an epoch. The last batch keeps random ones, so it is never short.
        leaders = _epoch_order(self.seed, epoch, total)[position * self.batch :][: self.batch]
        images[: len(leaders), 0] = leaders
        mosaic = rng.random(self.batch) < augmentation.mosaic
        focused = rng.random(images.shape) < (0, augmentation.focus, augmentation.focus, augmentation.focus)
        objects = self.cumulative_chances.searchsorted(
            rng.random(focused.sum()) * self.cumulative_chances[-1]
        )
        aims = np.full((*images.shape, 2), np.nan)
        images[focused], aims[focused] = self.owners[objects], self.corners[objects].mean(axis=1)
        images = np.where(mosaic[:, None], images, images[:, :1])
        return images[self.share], aims[self.share], mosaic[self.share]

    def plan(self, step: int, augmentation: Augmentation) -> Plan:
        rng = np.random.default_rng([self.seed, step, 2])

        def spread(*shape: int) -> np.ndarray:
            return rng.uniform(-1, 1, (self.batch, *shape))[self.share]

        images, aims, mosaic = self.images(step, augmentation)
        pixels, starts = self.cache.fetch(images)
        canvas = np.array(augmentation.shape[::-1], dtype=float)
        seams = np.where(mosaic[:, None], np.round(canvas * (0.5 + 0.35 * spread(2))), canvas)
        low = np.where(_CORNERS, seams[:, None], 0)  # (batch, 4, 2): each tile's window on the canvas
        high = np.where(_CORNERS, canvas, seams[:, None])

        sizes = self.cache.shapes[images][..., ::-1]
        extent = (
            sizes
            / sizes.max(axis=2, keepdims=True)
            * augmentation.longest
            * (1 + augmentation.zoom * spread(4, 1))
        )
        # An image slides as far as it can while it covers its window, or stays inside it, and a little more.
        slack = np.abs(high - low - extent) / 2 + augmentation.shift * (high - low)
        anywhere = spread(4, 2)
        extent[..., 0] *= np.where((spread(4) + 1) / 2 < augmentation.mirror, -1, 1)
        # A generator of its own, so that this setting moves none of the other draws.
        flips = np.random.default_rng([self.seed, step, 3]).random((self.batch, 4))[self.share]
        extent[..., 1] *= np.where(flips < augmentation.flipud, -1, 1)
        aimed = ((0.5 - aims) * extent + 0.3 * (high - low) * anywhere).clip(-slack, slack)
        centre = (low + high) / 2 + np.where(np.isnan(aims), slack * anywhere, aimed)
        tile_frames = np.concatenate([centre - extent / 2, centre + extent / 2], axis=2)

        colours = colour_matrices(
            *(spread(3) * (augmentation.hue, augmentation.saturation, augmentation.brightness)).T
        )
        tiles = images.ravel(), tile_frames.reshape(-1, 2, 2), low.reshape(-1, 2), high.reshape(-1, 2)
        arrays = (
            images,
            starts,
            sizes,
            tile_frames,
            seams,
            colours,
            *self._objects(*tiles),
            self._ignored(*tiles),
        )
        return Plan(pixels, *(_to_tensor(array, pixels.device) for array in arrays))

    def _objects(
        self, images: np.ndarray, tile_frames: np.ndarray, low: np.ndarray, high: np.ndarray
    ) -> list[np.ndarray]:
        """A plan's fields from `owners` to `bitmaps`, from one row per tile."""
        counts = np.where((high > low).all(axis=1), self.counts[images], 0)
        tiles = np.repeat(np.arange(len(images)), counts)
        labels = np.repeat(self.firsts[images] - (counts.cumsum() - counts), counts) + np.arange(counts.sum())

        origin, extent = tile_frames[tiles, :1], np.diff(tile_frames[tiles], axis=1)
        frames = origin + self.corners[labels] * extent  # (objects, 2 corners, 2)
        whole = np.sort(frames, axis=1)
        boxes = whole.clip(low[tiles, None], high[tiles, None])
        cut = (boxes != whole).any(axis=(1, 2))
        kept = np.diff(boxes, axis=1).prod(axis=(1, 2)) > 0.15 * np.diff(whole, axis=1).prod(axis=(1, 2))

        bitmaps = np.zeros((len(labels), 0, 0), np.uint8)
        if self.has_outlines and len(labels):
            outlined = np.concatenate([self._bitmaps(image) for image in images[counts > 0]])
            boxes[cut & kept] = refit(boxes[cut & kept], frames[cut & kept], outlined[cut & kept])
            bitmaps = outlined if self.masks else bitmaps
        elif self.masks:
            bitmaps = np.zeros((0, BITMAP, BITMAP), np.uint8)
        kept &= ~cut | (np.diff(boxes, axis=1).min(axis=(1, 2)) >= 2)

        length = self._padded_length("objects", int(kept.sum()))

        def padded(field: np.ndarray, filler: object = 0) -> np.ndarray:
            full = np.full((length, *field.shape[1:]), filler, field.dtype)
            full[: kept.sum()] = field[kept]
            return full

        dummy = (0, 0, 1, 1)  # a masked 0/0 would still poison the gradient
        return [
            padded(tiles // 4),
            padded(self.classes[labels].astype(np.int64)),
            padded(boxes.reshape(-1, 4), dummy),
            padded(kept),
            padded(frames.reshape(-1, 4), dummy),
            padded(bitmaps),
        ]

    def _ignored(
        self, images: np.ndarray, tile_frames: np.ndarray, low: np.ndarray, high: np.ndarray
    ) -> np.ndarray:
        if not self.has_ignored:
            return np.zeros((0, 6))
        rows = []
        for tile, (image, (first, last)) in enumerate(zip(images, tile_frames, strict=True)):
            sample = self.cache.samples[image]
            corners = sample.boxes[sample.ignored].reshape(-1, 2, 2) / (sample.width, sample.height)
            boxes = np.sort(first + corners * (last - first), axis=1).clip(low[tile], high[tile])
            own = np.c_[np.full(len(boxes), tile // 4), sample.classes[sample.ignored], boxes.reshape(-1, 4)]
            rows.append(own[(boxes[:, 1] > boxes[:, 0]).all(axis=1)])
        regions = np.concatenate(rows)
        off_canvas = (0, 0, -99, -99, -99, -99)
        return np.r_[
            regions, np.full((self._padded_length("regions", len(regions)) - len(regions), 6), off_canvas)
        ]

    def _padded_length(self, kind: str, count: int) -> int:
        self._lengths[kind] = max(capacity(count), self._lengths[kind] * self.steady)
        return self._lengths[kind]

    def _bitmaps(self, image: int) -> np.ndarray:
        bitmaps = self.cache.bitmaps[image]
        return np.full((self.counts[image], BITMAP, BITMAP), 255, np.uint8) if bitmaps is None else bitmaps


def capacity(objects: int) -> int:
    """The next of 16, 24, 32, 48, 64 and so on: few enough shapes for a step to be captured for each."""
    power = 1 << max(objects - 1, 15).bit_length()
    return power * 3 // 4 if power > 16 and objects <= power * 3 // 4 else power


def refit(boxes: np.ndarray, frames: np.ndarray, bitmaps: np.ndarray) -> np.ndarray:
    """Shrink cut (objects, 2, 2) boxes to the part of each mask that is still inside them."""
    edges = frames[:, :1] + np.linspace(0, 1, BITMAP + 1)[:, None] * np.diff(frames, axis=1)
    low = np.maximum(np.minimum(edges[:, :-1], edges[:, 1:]), boxes[:, :1])  # (objects, BITMAP, 2)
    high = np.minimum(np.maximum(edges[:, :-1], edges[:, 1:]), boxes[:, 1:])
    inside = high > low
    seen = (bitmaps > 32) & inside[:, None, :, 0] & inside[:, :, None, 1]
    used = np.stack([seen.any(axis=1), seen.any(axis=2)], axis=2)
    return np.stack(
        [np.where(used, low, boxes[:, 1:]).min(1), np.where(used, high, boxes[:, :1]).max(1)], axis=1
    )


def colour_matrices(hue: np.ndarray, saturation: np.ndarray, brightness: np.ndarray) -> np.ndarray:
    """(batch, 3, 3): a turn about the grey axis, a stretch away from it, and a gain, as one matrix on RGB."""
    angle, stretch, gain = (x[:, None, None] for x in (2 * np.pi * hue, 1 + saturation, 1 + brightness))
    grey = np.tile(_LUMA, (3, 1))
    quarter_turn = np.cross(np.eye(3), np.full(3, 3**-0.5))
    turn = np.cos(angle) * np.eye(3) + np.sin(angle) * quarter_turn
    return gain * (grey + stretch * (np.eye(3) - grey) @ turn)


def _to_tensor(array: np.ndarray, device: torch.device) -> Tensor:
    tensor = torch.from_numpy(np.ascontiguousarray(array, np.float32 if array.dtype == float else None))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)
