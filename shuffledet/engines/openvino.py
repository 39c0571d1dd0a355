"""Writes OpenVINO's pair of files, an .xml and a .bin, and runs them on a CPU."""

import json
import sys
import threading
from collections.abc import Sequence
from functools import cache, lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import Tensor

from shuffledet import fast
from shuffledet.engines import SCORING, onnx
from shuffledet.engines.deployed import LOGITS, Options
from shuffledet.engines.exported import ExportedEngine, Found, describe
from shuffledet.errors import InputError, needs_extra
from shuffledet.fast.sparse import kept_grid
from shuffledet.hardware import pick_device, pick_precision
from shuffledet.model.heads.outputs import decode_boxes
from shuffledet.weights.checkpoint import Model

_TELEMETRY = "openvino_telemetry"
_SHAPES = 16  # that stay compiled


def _openvino() -> Any:
    """Importing it reports to Intel, unless its telemetry package cannot be imported."""
    before, sys.modules[_TELEMETRY] = sys.modules.get(_TELEMETRY), None  # type: ignore[assignment]
    try:
        with needs_extra("openvino"):
            import openvino
    finally:
        del sys.modules[_TELEMETRY]
        sys.modules.update({_TELEMETRY: before} if before else {})
    return openvino


@cache
def _core() -> Any:
    """Only ever one. Each swaps the thread's signal stack, so two that end out of order make Ctrl-C a crash."""
    core = _openvino().Core()
    core.set_property({"ENABLE_MMAP": False})  # Windows can neither delete nor replace a mapped file
    return core


def write(model: Model, path: Path, options: Options) -> None:
    openvino = _openvino()
    with TemporaryDirectory() as folder:
        onnx.write(model, source := Path(folder) / "model.onnx", options, to_convert=True)
        graph = _core().read_model(source.read_bytes())
    graph.set_rt_info(json.dumps(describe(model, options)), "shuffledet")
    openvino.save_model(graph, path, compress_to_fp16=False)


def run(path: Path, images: Tensor) -> Sequence[Any]:
    compiled = _core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return compiled(images.numpy()).to_tuple()


class OpenVinoEngine(ExportedEngine):
    def __init__(self, path: Path, device: str, precision: str | None) -> None:
        if device != "auto" and pick_device(device).type != "cpu":
            raise InputError(f"--device {device}: an OpenVINO file runs on the CPU here")
        precision = pick_precision("fp32" if precision == SCORING else precision, self.device)
        if precision == "fp16":
            raise InputError("--precision fp16: an OpenVINO file runs in fp32 or bf16")
        self.threads = torch.get_num_threads()
        self.openvino, self.hint = _openvino(), precision.replace("fp", "f")
        try:
            self.graph = _core().read_model(path, path.with_suffix(".bin"))
            metadata = json.loads(self.graph.get_rt_info("shuffledet").astype(str))
        except (RuntimeError, ValueError) as error:
            raise InputError(
                f"{path}: not an OpenVINO model that `export` wrote, or its .bin file is missing or truncated"
            ) from error
        shape = [side.get_length() if side.is_static else None for side in self.graph.input(0).partial_shape]
        super().__init__(path, metadata, [1, *shape[1:]])
        # Decoding every cell takes a tenth of the time, so the graph is cut off before that, if it can be.
        tensors = {
            name: port for node in self.graph.get_ops() for port in node.outputs() for name in port.names
        }
        self.strides = json.loads(metadata["strides"]) if fast.enabled() and LOGITS[0] in tensors else None
        if self.strides:
            wanted = [tensors[name] for name in (*LOGITS, "output1") if name in tensors]
            self.graph = self.openvino.Model(wanted, self.graph.get_parameters())
        self._request, self._lock = lru_cache(_SHAPES)(self._compile), threading.Lock()

    def _compile(self, rows: int, columns: int, confidence: float | None) -> Any:
        """For one shape, which is quicker, and taking bytes."""
        openvino, graph = self.openvino, self.graph.clone()
        graph.reshape([1, 3, rows, columns])
        for node in graph.get_ops() if confidence is not None else ():
            if node.get_type_name() == "NonMaxSuppression":
                node.input(4).replace_source_output(
                    openvino.op.Constant(np.array(confidence, np.float32)).output(0)
                )
        steps = openvino.preprocess.PrePostProcessor(graph)
        steps.input().tensor().set_element_type(openvino.Type.u8).set_layout(openvino.Layout("NHWC"))
        steps.input().preprocess().convert_element_type(openvino.Type.f32).scale(255.0)
        steps.input().model().set_layout(openvino.Layout("NCHW"))
        settings = {"INFERENCE_PRECISION_HINT": self.hint, "INFERENCE_NUM_THREADS": self.threads}
        settings |= {"PERFORMANCE_HINT": "LATENCY", "ENABLE_CPU_PINNING": False}
        return _core().compile_model(steps.build(), "CPU", settings).create_infer_request()

    def run(self, images: np.ndarray, confidence: float) -> Sequence[np.ndarray]:
        with self._lock:
            request = self._request(*images.shape[1:3], max(confidence, 0) if self.has_nms else None)
            return request.infer([images], share_inputs=True).to_tuple()

    def confident(self, outputs: Sequence[np.ndarray], size: Sequence[int], confidence: float) -> list[Found]:
        if not self.strides:
            return super().confident(outputs, size, confidence)
        sides, logits, *rest = (output[0] for output in outputs)
        least = float(torch.tensor(float(confidence)).clamp(0, 1).logit()) - 1e-3
        cells = np.unique(np.flatnonzero(logits >= least) // logits.shape[1])
        grid = kept_grid(size, tuple(self.strides), self.device)[cells]
        boxes = decode_boxes(torch.from_numpy(sides[cells]), grid).numpy()
        return [
            (
                boxes,
                torch.from_numpy(logits[cells]).sigmoid().numpy(),
                rest[0][cells] if rest else boxes[:, :0],
            )
        ]


open_engine = OpenVinoEngine
