"""The innermost loops of the convolutions, spelled in LLVM's vectors: Numba would not keep their sums in registers.

They take addresses, which count in fp32 values and not in bytes.
"""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from torch import Tensor

from shuffledet.fast.kernels import threaded
from shuffledet.fast.threads import intrinsic

LANES = 8  # of a register
ROWS, COLUMNS = 6, 16  # of a panel of sums, which takes 12 of AVX2's 16 registers
_FUSED = ["contract"]


def address(x: Tensor) -> int:
    assert x.is_cpu and x.element_size() == 4  # or the loops would leave its memory
    return x.data_ptr() // 4


@threaded
def start_of(array: np.ndarray) -> int:
    return np.intp(array.ctypes.data) // 4  # type: ignore[return-value]


class _Writer:
    """Writes instructions for vectors of one length."""

    def __init__(self, builder: Any, lanes: int) -> None:
        self.builder, self.vector = builder, ir.VectorType(ir.FloatType(), lanes)

    def pointer(self, start: Any, *offsets: Sequence[Any]) -> Any:
        """From an address or a pointer. Each offset is a product of factors."""
        if isinstance(start.type, ir.IntType):
            start = self.builder.inttoptr(self.builder.shl(start, start.type(2)), ir.FloatType().as_pointer())
        for factors in offsets:
            start = self.builder.gep(start, [reduce(self.builder.mul, factors)])
        return start

    def load(self, pointer: Any) -> Any:
        return self.builder.load(self.builder.bitcast(pointer, self.vector.as_pointer()), align=4)

    def store(self, vector: Any, pointer: Any) -> None:
        self.builder.store(vector, self.builder.bitcast(pointer, self.vector.as_pointer()), align=4)

    def spread(self, pointer: Any) -> Any:
        """One value in every lane."""
        one = self.builder.insert_element(self.vector(None), self.builder.load(pointer), cgutils.intp_t(0))
        return self.builder.shuffle_vector(one, one, ir.VectorType(cgutils.int32_t, self.vector.count)(None))

    def add_product(self, total: Any, first: Any, second: Any) -> Any:
        return self.builder.fadd(total, self.builder.fmul(first, second, flags=_FUSED), flags=_FUSED)

    def mix(self, matrix: np.ndarray, vectors: Sequence[Any]) -> list[Any]:
        """`matrix @ vectors`. LLVM drops each product with 1, and each sum with −0."""
        mixed = []
        for row in matrix:
            total = self.vector(-0.0)
            for index in sorted(np.flatnonzero(row).tolist(), key=lambda index: row[index] != 1):
                total = self.add_product(total, vectors[index], self.vector(float(row[index])))
            mixed.append(total)
        return mixed


@intrinsic
def multiply(_: Any, left: Any, right: Any, sums: Any, shape: Any) -> tuple[Any, Callable[..., None]]:
    """A matrix product, in panels of ROWS × COLUMNS. Its columns come in groups of COLUMNS, and its depth in runs.

    - `left` is (address, step to the next row, step in depth, step to the next run)
    - `right` is (address, step in depth, step to the next group)
    - `sums` is (address, step to the next row, step to the next group, whether to add to them)
    - `shape` is (rows, groups, runs, depth of a run)
    """

    def generate(_: Any, builder: Any, __: Any, values: Any) -> None:
        (first, down, step, leap), (second, stride, onward), (third, pitch, across, adds), sizes = (
            cgutils.unpack_tuple(builder, value) for value in values
        )
        write, number, (rows, groups, runs, depth) = _Writer(builder, COLUMNS), cgutils.intp_t, sizes
        totals = [cgutils.alloca_once(builder, write.vector) for _ in range(ROWS)]
        with (
            cgutils.for_range(builder, groups) as group,
            cgutils.for_range_slice(builder, number(0), rows, number(ROWS)) as (top, _),
        ):
            # The last panel does its last row again, in place of those that it lacks.
            own = [builder.add(top, number(row)) for row in range(ROWS)]
            last = builder.sub(rows, number(1))
            own = [builder.select(builder.icmp_signed("<", row, last), row, last) for row in own]
            lines = [write.pointer(first, (row, down)) for row in own]
            columns = write.pointer(second, (group.index, onward))
            places = [write.pointer(third, (row, pitch), (group.index, across)) for row in own]
            for total in totals:
                builder.store(write.vector(None), total)
            with builder.if_then(adds):
                for place, total in zip(places, totals, strict=True):
                    builder.store(write.load(place), total)
            with cgutils.for_range(builder, runs) as run, cgutils.for_range(builder, depth) as turn:
                index = builder.add(builder.mul(run.index, depth), turn.index)
                factors = write.load(write.pointer(columns, (index, stride)))
                for line, total in zip(lines, totals, strict=True):
                    value = write.spread(write.pointer(line, (run.index, leap), (turn.index, step)))
                    builder.store(write.add_product(builder.load(total), value, factors), total)
            for place, total in zip(places, totals, strict=True):
                write.store(builder.load(total), place)

    return types.none(left, right, sums, shape), generate


@intrinsic
def copy(_: Any, source: Any, target: Any, count: Any) -> tuple[Any, Callable[..., None]]:
    """Numba's own assignment would copy the values one by one."""

    def generate(_: Any, builder: Any, __: Any, values: Any) -> None:
        first, second = (_Writer(builder, 1).pointer(value) for value in values[:2])
        cgutils.raw_memcpy(builder, second, first, values[2], 4)

    return types.none(types.intp, types.intp, types.intp), generate


def transforms(matrices: Sequence[np.ndarray]) -> Any:
    """Makes `transform(number, sources, targets, channels)`. It reads a square of pixels, applies that one of the
    `matrices` down it and across it, and writes the result. A square is an address, and each pixel's offset."""

    def transform(_: Any, number: Any, sources: Any, targets: Any, channels: Any) -> tuple[Any, Any]:
        def apply(context: Any, builder: Any, matrix: np.ndarray, values: Any, channel: Any) -> None:
            write, (after, before) = _Writer(builder, LANES), matrix.shape

            source, target = (cgutils.unpack_tuple(builder, own) for own in values[1:3])

            def pixel(square: Any, index: int) -> Any:
                offsets = context.make_array(sources[1])(context, builder, square[1]).data
                offset = builder.load(builder.gep(offsets, [cgutils.intp_t(index)]))
                return write.pointer(square[0], [channel], [offset])

            columns = [
                write.mix(matrix, [write.load(pixel(source, y * before + x)) for y in range(before)])
                for x in range(before)
            ]
            for y, row in enumerate(zip(*columns, strict=True)):
                for x, vector in enumerate(write.mix(matrix, row)):
                    write.store(vector, pixel(target, y * after + x))

        def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
            span = cgutils.intp_t(0), values[3], cgutils.intp_t(LANES)
            for index, matrix in enumerate(matrices):
                is_chosen = builder.icmp_signed("==", values[0], cgutils.intp_t(index))
                with builder.if_then(is_chosen), cgutils.for_range_slice(builder, *span) as (channel, _):
                    apply(context, builder, matrix, values, channel)

        return types.none(types.intp, sources, targets, types.intp), generate

    return intrinsic(transform)
