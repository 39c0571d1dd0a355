"""The gradient of a convolution's weights, as loops that Numba compiles. With AVX2 alone, oneDNN's takes two to
seven times as long on a large map, since it goes over the whole map for every few weights.

A weight's gradient is a sum over the output's pixels: the gradient there, times the input that the weight read.
The pixels are taken in bands that stay in the cache, and the weights in tiles that stay in registers.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import float32, ndarray
from torch import Tensor

from shuffledet.fast.kernels import compiled, kept_on_disk, threaded
from shuffledet.fast.threads import share_out

TAPS, OUTPUTS = 6, 16  # of a tile, which takes 12 of AVX2's 16 registers. A tap is one value of a patch
BAND = 256  # pixels of the output, or one row if that is more
_intrinsic: Any = intrinsic  # its callers leave out the first argument, which its type does not say


def weight_gradient(x: Tensor, dy: Tensor, kernel: int, stride: int, padding: int) -> Tensor:
    """For channels-last maps in fp32, with a multiple of OUTPUTS outputs."""
    inputs = x.shape[1]
    arrays = (np.ascontiguousarray(x.detach().permute(0, 2, 3, 1).numpy()) for x in (x, dy))
    sums = torch.from_numpy(_sums(*arrays, kernel, stride, padding, torch.get_num_threads()))
    by_output = sums.mT.flatten(0, 1)[:, : kernel**2 * inputs]
    return by_output.unflatten(1, (kernel, kernel, inputs)).permute(0, 3, 1, 2)


@kept_on_disk
@compiled
def _sums(x: ndarray, dy: ndarray, kernel: int, stride: int, padding: int, threads: int) -> ndarray:
    """(groups of outputs, taps, OUTPUTS), with the taps padded to whole tiles."""
    (_, _, width, inputs), (images, rows, columns, outputs) = x.shape, dy.shape
    height, pitch = min(max(BAND // columns, 1), rows), (width + 2 * padding) * inputs
    offsets = np.zeros(
        -(-(kernel**2) * inputs // TAPS) * TAPS, np.int64
    )  # of each tap, from a patch's corner
    for tap in range(kernel**2 * inputs):
        offsets[tap] = tap // (kernel * inputs) * pitch + tap % (kernel * inputs)
    threads = min(threads, images * -(-rows // height))
    sums = np.zeros((threads, outputs // OUTPUTS, len(offsets), OUTPUTS), float32)
    bands = np.zeros((threads, (height - 1) * stride + kernel, pitch), float32)
    gradients = np.zeros((threads, height * columns, OUTPUTS), float32)
    lines, pixels = x.reshape(images, -1, width * inputs), dy.reshape(images, -1, outputs)
    geometry = rows, columns, height, inputs, stride, padding
    share_out(_add_bands, threads, (lines, pixels, geometry, offsets, bands, gradients, sums))
    for thread in range(1, threads):
        sums[0] += sums[thread]
    return sums[0]


@threaded
def _add_bands(
    thread: int,
    threads: int,
    x: ndarray,
    dy: ndarray,
    geometry: tuple,
    offsets: ndarray,
    bands: ndarray,
    gradients: ndarray,
    sums: ndarray,
) -> None:
    rows, columns, height, inputs, stride, padding = geometry
    band, gradient, per_image = bands[thread], gradients[thread], -(-rows // height)
    for number in range(thread, len(x) * per_image, threads):
        image, top = number // per_image, number % per_image * height
        count = min(height, rows - top)
        for line in range(len(band)):  # the input under these rows, with its padding
            row = top * stride - padding + line
            if 0 <= row < x.shape[1]:
                _copy(x[image, row], 0, band[line], padding * inputs, x.shape[2])
            else:
                band[line] = 0
        for group in range(sums.shape[1]):
            source = dy[image, top * columns :]
            for pixel in range(count * columns):
                _copy(source, pixel * dy.shape[2] + group * OUTPUTS, gradient, pixel * OUTPUTS, OUTPUTS)
            for tap in range(0, len(offsets), TAPS):
                arrays = band, offsets[tap:], gradient, sums[thread, group, tap:]
                _add_tile(arrays, (count, columns, stride * band.shape[1], stride * inputs))


@_intrinsic
def _copy(
    _: Any, source: Any, start: Any, target: Any, place: Any, count: Any
) -> tuple[Any, Callable[..., None]]:
    """`count` values of contiguous arrays. Numba's own assignment would copy them one by one."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        first, second = (
            builder.gep(context.make_array(kind)(context, builder, values[n]).data, [values[n + 1]])
            for n, kind in ((0, source), (2, target))
        )
        cgutils.raw_memcpy(builder, second, first, values[4], 4)

    return types.none(source, types.intp, target, types.intp, types.intp), generate


@_intrinsic
def _add_tile(_: Any, arrays: Any, sizes: Any) -> tuple[Any, Callable[..., None]]:
    """sums[tap] += band[row × down + column × across + offsets[tap]] × gradient[pixel], for every pixel and for
    TAPS taps. It is spelled in LLVM's vectors, since Numba would not keep the sums in registers."""

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        given = zip(arrays, cgutils.unpack_tuple(builder, values[0]), strict=True)
        band, offsets, gradient, sums = (
            context.make_array(kind)(context, builder, own).data for kind, own in given
        )
        rows, columns, down, across = cgutils.unpack_tuple(builder, values[1])
        vector, number = ir.VectorType(ir.FloatType(), OUTPUTS), cgutils.intp_t
        gradient, sums = (builder.bitcast(pointer, vector.as_pointer()) for pointer in (gradient, sums))
        places = [builder.gep(sums, [number(tap)]) for tap in range(TAPS)]
        totals = [cgutils.alloca_once_value(builder, builder.load(place, align=4)) for place in places]
        taps = [builder.gep(band, [builder.load(builder.gep(offsets, [number(tap)]))]) for tap in range(TAPS)]
        with cgutils.for_range(builder, rows) as row, cgutils.for_range(builder, columns) as column:
            pixel = builder.add(builder.mul(row.index, columns), column.index)
            corner = builder.add(builder.mul(row.index, down), builder.mul(column.index, across))
            slopes = builder.load(builder.gep(gradient, [pixel]), align=4)
            for tap, total in zip(taps, totals, strict=True):
                one = builder.insert_element(
                    vector(None), builder.load(builder.gep(tap, [corner])), number(0)
                )
                spread = builder.shuffle_vector(one, one, ir.VectorType(cgutils.int32_t, OUTPUTS)(None))
                product = builder.fmul(spread, slopes, flags=["contract"])
                builder.store(builder.fadd(builder.load(total), product, flags=["contract"]), total)
        for total, place in zip(totals, places, strict=True):
            builder.store(builder.load(total), place, align=4)

    return types.none(arrays, sizes), generate
