"""The gradient of a convolution's weights, as loops that Numba compiles. With AVX2 alone, oneDNN's takes two to
seven times as long on a large map, since it goes over the whole map for every few weights.

A weight's gradient is a sum over the output's pixels: the gradient there, times the input that the weight read.
The pixels are taken in bands that stay in the cache.
"""

import torch
from numpy import ndarray
from torch import Tensor

from shuffledet.fast.kernels import compiled, kept_on_disk, threaded
from shuffledet.fast.threads import share_out
from shuffledet.fast.vectors import COLUMNS, address, copy, multiply, start_of

BAND = 256  # pixels of the output, or one row if that is more


def weight_gradient(x: Tensor, dy: Tensor, kernel: int, stride: int, padding: int) -> Tensor:
    """For channels-last maps in fp32, with a multiple of COLUMNS outputs."""
    (images, inputs, _, width), (_, outputs, rows, columns) = x.shape, dy.shape
    height = min(max(BAND // columns, 1), rows)
    threads = min(torch.get_num_threads(), images * -(-rows // height))
    sums = torch.zeros(threads, outputs // COLUMNS, kernel, kernel * inputs, COLUMNS)
    bands = torch.zeros(threads, (height - 1) * stride + kernel, (width + 2 * padding) * inputs)
    gradients = torch.empty(threads, height * columns, COLUMNS)
    maps = (address(x), *x.shape), (address(dy), *dy.shape)
    _share(threads, *maps, (height, stride, padding), bands.numpy(), gradients.numpy(), sums.numpy())
    return sums.sum(0).movedim(3, 1).reshape(outputs, kernel, kernel, inputs).permute(0, 3, 1, 2)


@kept_on_disk
@compiled
def _share(threads: int, *arguments: object) -> None:
    share_out(_add_bands, threads, arguments)


@threaded
def _add_bands(
    thread: int,
    threads: int,
    x: tuple,
    dy: tuple,
    geometry: tuple,
    bands: ndarray,
    gradients: ndarray,
    sums: ndarray,
) -> None:
    (source, images, inputs, lines, width), (slopes, _, outputs, rows, columns) = x, dy
    (height, stride, padding), (_, groups, kernel, taps, _) = geometry, sums.shape
    band, gradient, pitch = start_of(bands[thread]), start_of(gradients[thread]), bands.shape[2]
    per_image = -(-rows // height)
    for number in range(thread, images * per_image, threads):
        image, top = number // per_image, number % per_image * height
        count = min(height, rows - top)
        for line in range(bands.shape[1]):  # the input under these rows, with its padding
            row, target = top * stride - padding + line, band + line * pitch + padding * inputs
            if 0 <= row < lines:
                copy(source + (image * lines + row) * width * inputs, target, width * inputs)
            else:
                for index in range(pitch):
                    bands[thread, line, index] = 0
        for group in range(groups):
            first = slopes + (image * rows + top) * columns * outputs + group * COLUMNS
            for pixel in range(count * columns):
                copy(first + pixel * outputs, gradient + pixel * COLUMNS, COLUMNS)
            for line in range(kernel):
                patches = band + line * pitch, 1, stride * inputs, stride * pitch
                own = start_of(sums[thread, group, line]), COLUMNS, 0, True
                multiply(patches, (gradient, COLUMNS, 0), own, (taps, 1, count, columns))
