"""What is done to a traced ONNX file: int8 convolutions, and NMS at its end."""

import logging
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

# output0 becomes (1, detections, 6 + coefficients): corners, score and class, the most confident first.
# `conf` and `iou` are inputs with defaults, so a caller may give others.
_NMS = """
<ir_version: 8, opset_import: ["" : {opset}]>
nms (float[1, channels, cells] raw, float[1] conf = {{{conf:f}}}, float[1] iou = {{{iou:f}}})
    => (float[1, detections, {width}] output0)
<int64[4] sizes = {{2, 2, {classes}, {rest}}}, float half = {{0.5}}, int64[1] all = {{2147483647}},
 int64 two = {{2}}, int64[1] second = {{1}}, int64[{classes}] numbers = {{{numbers}}}>
{{
    centres, sides, scores, coefficients = Split <axis = 1> (raw, sizes)
    reach = Mul (sides, half)
    near = Sub (centres, reach)
    far = Add (centres, reach)
    best = ReduceMax (scores, second)
    class_index = ArgMax <axis = 1> (scores)
    class_number = Cast <to = 1> (class_index)
    corner_columns = Concat <axis = 1> (near, far)
    columns = Concat <axis = 1> (corner_columns, best, class_number, coefficients)
    rows = Transpose <perm = [0, 2, 1]> (columns)
    corners = Transpose <perm = [0, 2, 1]> (corner_columns)

    each_class = Unsqueeze (numbers, second)
    is_best = Equal (class_index, each_class)
    mask = Cast <to = 1> (is_best)
    best_scores = Mul (scores, mask)
    picked = NonMaxSuppression (corners, best_scores, all, iou, conf)
    cell = Gather <axis = 1> (picked, two)

    kept = Gather <axis = 1> (rows, cell)
    kept_best = Gather <axis = 2> (best, cell)
    flat = Constant <value = int64[2] {{0, 1}}> ()
    kept_scores = Squeeze (kept_best, flat)
    count = Shape (cell)
    sorted_scores, order = TopK (kept_scores, count)
    output0 = Gather <axis = 1> (kept, order)
}}
"""


def add_nms(model: Any, classes: int, conf: float, iou: float) -> None:
    import onnx.parser

    graph, rest = model.graph, model.graph.output[0].type.tensor_type.shape.dim[1].dim_value - 4 - classes
    sizes = {
        "classes": classes,
        "rest": rest,
        "width": 6 + rest,
        "numbers": ", ".join(map(str, range(classes))),
    }
    text = _NMS.format(opset=model.opset_import[0].version, conf=conf, iou=iou, **sizes)
    tail = onnx.parser.parse_model(text).graph
    next(node for node in graph.node if "output0" in node.output).output[0] = "raw"
    graph.node.extend(tail.node)
    graph.initializer.extend(tail.initializer)
    graph.input.extend(tail.input[1:])
    graph.output[0].CopyFrom(tail.output[0])
    for tensor in (graph.input[0], *graph.output):
        tensor.type.tensor_type.shape.dim[0].dim_value = 1


def quantise(path: Path, batches: Iterable[Tensor], in_place_of_floats: bool) -> None:
    """Convolutions alone, with a scale for each channel. Boxes and scores share one tensor, which no one scale suits.

    ONNX Runtime has integer kernels only where the output is quantised too. Other runtimes are more exact without.
    """
    import onnx
    from onnxruntime import quantization

    # Without VNNI, an x86 processor's sums overflow unless the weights keep to seven bits.
    has = torch.cpu.get_capabilities()
    overflows = bool(has.get("avx2")) and not (has.get("avx_vnni") or has.get("avx512_vnni"))
    feeds = ({"images": batch.contiguous().numpy()} for batch in batches)
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)  # it advises on the root logger
    try:
        quantization.quantize_static(
            path,
            path,
            SimpleNamespace(get_next=lambda: next(feeds, None)),
            op_types_to_quantize=["Conv"],
            per_channel=True,
            reduce_range=overflows,
            activation_type=quantization.QuantType.QUInt8,
            nodes_to_exclude=_last_convolutions(onnx.load(path).graph),
            extra_options={"OpTypesToExcludeOutputQuantization": [] if in_place_of_floats else ["Conv"]},
        )
    finally:
        logging.disable(disabled)


def _last_convolutions(graph: Any) -> list[str]:
    """Those whose results no other convolution reads. They give the logits, which need their digits."""
    last, read = [], set[str]()
    for node in reversed(graph.node):
        feeds_one = node.op_type != "Shape" and not read.isdisjoint(node.output)
        if node.op_type == "Conv" and not feeds_one:
            last.append(node.name)
        if node.op_type == "Conv" or feeds_one:
            read.update(node.input)
    return last
