"""Runs a compiled loop on PyTorch's own threads.

Numba's `prange` would start threads of its own. On Windows they would fight PyTorch's for the cores, and on macOS a
second OpenMP library can crash the process. `torch_parallel_for` is in PyTorch's stable C interface on every system.
"""

import ctypes
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from llvmlite import binding, ir
from numba import extending, types
from numba.core import cgutils

_NAME = "torch_parallel_for"
_FILE = {"win32": "torch_cpu.dll", "darwin": "libtorch_cpu.dylib"}.get(sys.platform, "libtorch_cpu.so")
_LIBRARY = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / _FILE))
# Compiled code calls it by name, since Numba keeps no code on disk that holds an address.
binding.add_symbol(_NAME, ctypes.cast(_LIBRARY[_NAME], ctypes.c_void_p).value)
# The callers of an intrinsic leave out its first argument, which its type does not say.
intrinsic: Any = extending.intrinsic


@intrinsic
def share_out(_: Any, loop: Any, count: Any, arguments: Any) -> tuple[Any, Callable[..., None]]:
    """In compiled code, call `loop(index, count, *arguments)` for every index below `count`, and wait for them.

    An error in `loop` would be lost, so it must raise none."""
    compiled = loop.dispatcher.get_compile_result(types.none(types.int64, types.int64, *arguments))

    def generate(context: Any, builder: Any, _: Any, values: Any) -> None:
        context.add_linking_libs([compiled.library])
        packed = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, values[1:]))
        task = _task(context, builder.module, compiled, packed.type)
        begin, end, grain = cgutils.intp_t(0), values[1], cgutils.intp_t(1)
        given = [begin, end, grain, task, builder.bitcast(packed, cgutils.voidptr_t)]
        kind = ir.FunctionType(cgutils.int32_t, [value.type for value in given])
        builder.call(cgutils.get_or_insert_function(builder.module, kind, _NAME), given)

    return types.none(loop, types.int64, arguments), generate


def _task(context: Any, module: Any, compiled: Any, pointer: Any) -> Any:
    """The C function that each thread calls, with its range of indices and a pointer to the rest."""
    kind = ir.FunctionType(ir.VoidType(), [cgutils.intp_t, cgutils.intp_t, cgutils.voidptr_t])
    task = ir.Function(module, kind, module.get_unique_name("task"))
    task.linkage = "internal"
    builder, (begin, end, packed) = ir.IRBuilder(task.append_basic_block()), task.args
    count, arguments = cgutils.unpack_tuple(builder, builder.load(builder.bitcast(packed, pointer)))
    with cgutils.for_range(builder, end, start=begin) as turn:
        given = [turn.index, count, *cgutils.unpack_tuple(builder, arguments)]
        context.call_internal_no_propagate(builder, compiled.fndesc, compiled.signature, given)
    builder.ret_void()
    return task
