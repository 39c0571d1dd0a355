"""A look at every image file: its size, whether it is whole, and which others show the same picture."""

import hashlib
import os
import zlib
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from shuffledet.data.images import open_image, orientation, upright_rgb, upright_size
from shuffledet.data.paths import exists
from shuffledet.files import MEGABYTE, FileError, read_bytes
from shuffledet.structures import Finding

# Up to both of these, decoding every image takes about a second.
SMALL_SET_IMAGES, SMALL_SET_BYTES = 2000, 64 * MEGABYTE
ENDINGS = {"JPEG": b"\xff\xd9", "MPO": b"\xff\xd9", "PNG": b"IEND\xaeB`\x82"}
TAIL_BYTES = 1024
THUMBNAIL = 16
COPY_TOLERANCE = 0.04  # how far the thumbnails of copies may differ, as a share of their contrast


@dataclass(slots=True)
class Picture:
    file: Path
    size: tuple[int, int]  # upright
    orientation: int
    tail: tuple[int, int]  # the file's length and a checksum of its end: equal for identical files
    thumbnail: np.ndarray | None  # if the pixels were decoded


def is_small(files: Sequence[Path]) -> bool:
    if len(files) > SMALL_SET_IMAGES:
        return False
    return sum(file.stat().st_size for file in files if exists(file)) <= SMALL_SET_BYTES


def survey(files: Sequence[Path], *, decode: bool) -> list[Picture | Finding]:
    """What each file holds, or what is wrong with it."""
    look = partial(_look, decode=decode)
    if not decode:  # reading headers is Python's work, which threads would only slow
        return list(map(look, files))
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 8))
    try:
        return list(pool.map(look, files))
    finally:
        pool.shutdown(cancel_futures=True)  # so that Ctrl-C does not wait for the rest


def _look(file: Path, *, decode: bool) -> Picture | Finding:
    try:
        with open_image(file) as image:
            size, turn = upright_size(image), orientation(image)
            with file.open("rb", buffering=0) as stream:
                length = stream.seek(0, os.SEEK_END)
                stream.seek(max(0, length - TAIL_BYTES))
                tail = stream.read()
            thumbnail = None
            # A file without its format's ending is probably cut short, and decoding it settles that.
            if decode or not tail.endswith(ENDINGS.get(image.format or "", b"")):
                image.draft(None, (3 * THUMBNAIL, 3 * THUMBNAIL))
                small = upright_rgb(image).resize((THUMBNAIL, THUMBNAIL), Image.Resampling.BILINEAR)
                thumbnail = np.asarray(small).ravel()
            return Picture(file, size, turn, (length, zlib.crc32(tail)), thumbnail)
    except FileError as error:
        return error.finding


def group_copies(pictures: Sequence[Picture], *, by_look: bool) -> list[int]:
    """For each picture, the index of one that stands for all its copies.

    Identical files are copies. With `by_look`, so are pictures that were resized or saved again.
    """
    return _group_by_look(pictures) if by_look and pictures else _group_by_bytes(pictures)


def _group_by_bytes(pictures: Sequence[Picture]) -> list[int]:
    groups = list(range(len(pictures)))
    suspects: dict[tuple[int, int], list[int]] = {}
    for index, picture in enumerate(pictures):
        suspects.setdefault(picture.tail, []).append(index)
    first: dict[bytes, int] = {}
    for indices in suspects.values():
        for index in indices if len(indices) > 1 else ():
            content = read_bytes(pictures[index].file, pictures[index].tail[0])
            groups[index] = first.setdefault(hashlib.sha256(content).digest(), index)
    return groups


def _group_by_look(pictures: Sequence[Picture]) -> list[int]:
    thumbnails = np.stack([picture.thumbnail for picture in pictures if picture.thumbnail is not None])
    # Only pictures that are about as bright, in each quarter too, are compared in full.
    quarters = thumbnails.reshape(len(pictures), 4, -1).mean(axis=2, dtype=np.float32)
    order = quarters.mean(axis=1).argsort(kind="stable")
    quarters = quarters[order]
    brightness = quarters.mean(axis=1)
    ends = brightness.searchsorted(brightness + 2)
    groups = np.arange(len(pictures))
    for rank, index in enumerate(order):
        if groups[index] != index:
            continue
        window = slice(rank + 1, ends[rank])
        near = order[window][np.abs(quarters[window] - quarters[rank]).max(axis=1) < 3]
        if len(near):
            own = thumbnails[index].astype(np.float32)
            contrast = np.sqrt(own.reshape(-1, 3).var(axis=0).mean())
            distance = np.sqrt(np.square(thumbnails[near] - own).mean(axis=1))
            groups[near[distance <= COPY_TOLERANCE * contrast]] = index
    return groups.tolist()
