"""From pictures to detections: the three stages that `predict`, `val` and `bench` all run."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from itertools import groupby, islice
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from threadpoolctl import ThreadpoolController
from torch import Tensor

from shuffledet.data.batches.letterbox import (
    Picture,
    Source,
    as_rgb,
    letterbox,
    load_picture,
    margins,
    usable_imgsz,
)
from shuffledet.data.names import numbered_class
from shuffledet.engines import Engine, format_module
from shuffledet.engines.pytorch import TorchEngine
from shuffledet.errors import InputError, shortened, suggest
from shuffledet.fast.allocator import keep_freed_memory
from shuffledet.hardware import memory_advice, pick_device, to_host
from shuffledet.infer.masks import encode_masks
from shuffledet.infer.nms import Filter, select
from shuffledet.infer.prediction import Prediction
from shuffledet.infer.tiles import check_tile, cut, join, place_tiles
from shuffledet.logs import log
from shuffledet.model.heads.outputs import Proposals
from shuffledet.model.plugins import load_plugins
from shuffledet.structures import Detections
from shuffledet.weights.loading import exported_format, load_weights, locate
from shuffledet.weights.text import prompted

BATCH = 4  # of a list's images, or of an image's tiles


def announce_capped(max_det: int | None, files: Iterable[object]) -> None:
    log.warning(
        f"the cap of --max-det {max_det} was reached, so objects may be missing, in {shortened(files)}"
    )


class Detector:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self._mentioned_tiles = False
        # Beside another runtime, torch keeps to one thread, or its others would spin on that runtime's cores.
        self._quiet: Callable[[], AbstractContextManager] = nullcontext
        if not isinstance(engine, TorchEngine):
            self._quiet = partial(ThreadpoolController().select(user_api="openmp").limit, limits=1)

    @property
    def names(self) -> list[str]:
        return self.engine.names

    def predict(
        self,
        image: Source | Sequence[Source],
        imgsz: int | None = None,
        *,
        conf: float = Filter.conf,
        iou: float | None = None,
        classes: Iterable[str | int] | None = None,
        max_det: int | None = None,
        tile: int | None = None,
        bgr: bool = False,
    ) -> Any:
        """The `Prediction` for a path, a Pillow image or an array; or a list of them, for a list or a 4-D array.

        An array's colours are RGB, unless `bgr` says that they are in OpenCV's order.
        """
        keep, imgsz = (
            Filter(conf, self.pick_iou(iou), max_det, self.pick_classes(classes)),
            self.pick_imgsz(imgsz),
        )
        is_batch = isinstance(image, list | tuple) or (isinstance(image, np.ndarray) and image.ndim == 4)
        sources = (as_rgb(one, self.engine.pixels, bgr) for one in (image if is_batch else [image]))  # type: ignore[union-attr]
        found = []
        while chunk := list(islice(sources, 1 if tile else BATCH)):
            pictures = [self.read(source, imgsz, tile) for source in chunk]
            for source, prediction in zip(chunk, self.find(pictures, keep, imgsz, tile), strict=True):
                found.append(
                    replace(prediction, file=str(source))
                    if isinstance(source, str | Path)
                    else replace(prediction, pixels=source)
                )
        if capped := [one.file or "the image" for one in found if len(one.detections) == max_det]:
            announce_capped(max_det, capped)
        return found if is_batch else found[0]

    def read(self, source: Source, imgsz: int, tile: int | None = None) -> Picture:
        """Fitted to `imgsz`; or as large as it is, if it is to be cut into tiles."""
        check_tile(tile)
        with self._quiet():
            return load_picture(source, None if tile else imgsz, self.engine.pixels)

    def find(
        self, pictures: Sequence[Picture], keep: Filter, imgsz: int, tile: int | None
    ) -> list[Prediction]:
        if tile:
            found = [self.detect_in_tiles(picture, keep, imgsz, tile) for picture in pictures]
        else:
            self.mention_tiles(max(max(picture.width, picture.height) for picture in pictures), imgsz)
            found = [
                one for _, same in groupby(pictures, self.canvas) for one in self.detect(list(same), keep)
            ]
        sizes = [(picture.width, picture.height) for picture in pictures]
        return [Prediction.of(one, self.names, None, *size) for one, size in zip(found, sizes, strict=True)]

    def detect_in_tiles(self, whole: Picture, keep: Filter, imgsz: int, tile: Any) -> Detections:
        places, parts = place_tiles(whole.width, whole.height, tile), []
        tiles = cut(whole, places, imgsz)
        while batch := list(islice(tiles, BATCH)):
            parts += self.detect(batch, keep if keep.multi_label else replace(keep, max_det=None))
        return join(parts, places, keep)

    def mention_tiles(self, side: float, imgsz: int | None) -> None:
        """Objects in a far larger image than those that it learnt from may shrink to nothing."""
        known, own = self.engine.photo_side, self.engine.imgsz
        if side * own / (imgsz or own) > (2.5 * known if known else 4 * own) and not self._mentioned_tiles:
            self._mentioned_tiles = True
            trained = f"on images of {known:,} px" if known else f"at {own:,} px"
            log.warning(
                f"an image is {side:,.0f} px long, and the weights were trained {trained}; "
                f"if its objects are small, give --tile {known or own}"
            )

    def pick_iou(self, iou: float | None) -> float:
        own = self.engine.iou
        if own is not None and iou is not None and iou > own:
            raise InputError(f"--iou {iou} cannot bring back what the file's own NMS, at {own}, has dropped")
        return iou if iou is not None else Filter.iou if own is None else own

    def pick_imgsz(self, imgsz: int | None) -> int:
        return usable_imgsz(self.engine.imgsz if imgsz is None else imgsz, self.engine.stride)

    def pick_classes(self, classes: Iterable[str | int] | None) -> list[int] | None:
        """Class indices for names or indices. A name comes first, since it may look like a number."""
        if classes is None:
            return None
        chosen = []
        for wanted in [classes] if isinstance(classes, str | Integral) else classes:
            named = [index for index, name in enumerate(self.names) if name == wanted]
            if not named and "," in str(wanted):
                named = self.pick_classes(part.strip() for part in str(wanted).split(",")) or []
            if not named and (number := numbered_class(str(wanted), self.names)) is not None:
                named = [number]
            if not named:
                raise InputError(
                    f"--classes: the model has no class '{wanted}'; {suggest(wanted, self.names)}"
                )
            chosen += named
        return chosen

    def canvas(self, picture: Picture) -> tuple[int, int]:
        return self.engine.canvas(*picture.pixels.shape[:2])

    @keep_freed_memory()
    def detect(self, pictures: Sequence[Picture], keep: Filter) -> list[Detections]:
        """Detections for pictures that share one canvas."""
        with self._quiet(), memory_advice():
            proposals = self.engine.propose(self.preprocess(pictures), keep.conf)
            return list(self.postprocess(proposals, pictures, keep))

    def preprocess(self, pictures: Sequence[Picture]) -> Tensor:
        return self.engine.prepare(letterbox(pictures, self.canvas(pictures[0])))

    def postprocess(
        self, proposals: Proposals, pictures: Sequence[Picture], keep: Filter
    ) -> Iterator[Detections]:
        """In NumPy, whose small operations are quicker."""
        owners, scores, boxes, *for_masks = (
            x.numpy() for x in to_host([x for x in proposals if x is not None])
        )
        passing = (scores > keep.conf) & np.isfinite(boxes).all(axis=1, keepdims=True)
        if not keep.multi_label:
            passing &= scores == scores.max(axis=1, keepdims=True)
        if keep.classes is not None:
            passing &= np.isin(np.arange(scores.shape[1]), keep.classes)

        for slot, picture in enumerate(pictures):
            (own,) = (owners == slot).nonzero()
            cells, classes = passing[own].nonzero()
            cells = own[cells]
            kept = select(boxes[cells], scores[cells, classes], classes, keep)
            cells, classes = cells[kept], classes[kept]
            found = Detections(boxes[cells], scores[cells, classes].astype(float), classes)
            parts = (for_masks[0][cells], for_masks[1][slot]) if len(for_masks) == 2 else ()
            yield self._to_image(found, picture, *parts)

    def _to_image(
        self,
        found: Detections,
        picture: Picture,
        coefficients: np.ndarray | None = None,
        prototypes: np.ndarray | None = None,
    ) -> Detections:
        """Undo the letterbox, and make the masks."""
        canvas, size = self.canvas(picture), (picture.width, picture.height)
        margin = np.array(margins(picture, canvas)[::-1])
        zoom = np.array(picture.pixels.shape[1::-1]) / size
        corners = found.boxes.reshape(-1, 2, 2)
        boxes = (((corners - margin) / zoom).clip(0, size) + picture.corner).reshape(-1, 4)
        if prototypes is None or coefficients is None:
            return replace(found, boxes=boxes, masks=[] if self.engine.has_masks else None)
        prototypes = np.ascontiguousarray(prototypes.transpose(1, 2, 0))
        shrink = len(prototypes) / canvas[0]
        offset = (margin - zoom * picture.corner) * shrink
        masks = encode_masks(coefficients, prototypes, boxes, picture.within or size, zoom * shrink, offset)
        return replace(found, boxes=boxes, masks=masks)


def load(
    weights: str | Path,
    *,
    device: str = "auto",
    precision: str | None = None,
    prompt: str | Sequence[str] = (),
    encoder: str | None = None,
    plugin: Sequence[str | Path] = (),
    graph: bool = False,
) -> Detector:
    """Open our weights, an Ultralytics checkpoint or an exported file, ready to predict."""
    blocks, chosen, path = load_plugins(plugin), pick_device(device), locate(weights)
    if not (exported := exported_format(path)):
        model = prompted(load_weights(path, blocks), prompt, encoder)
        with memory_advice():
            return Detector(TorchEngine(model, chosen, precision, graph))
    if graph:
        raise InputError(f"{weights}: --graph is for weights, and not for an exported file")
    if prompt or encoder:
        raise InputError(f"{weights}: an exported file's classes are fixed; give --prompt to export instead")
    return Detector(format_module(exported).open_engine(path, device, precision))
