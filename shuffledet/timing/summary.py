"""`summary`: the layer table."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from shuffledet.data.letterbox import usable_imgsz
from shuffledet.model.network import Network
from shuffledet.model.registry import find_block, load_plugins
from shuffledet.timing.diagram import draw_diagram
from shuffledet.timing.flops import count_flops
from shuffledet.weights.loading import open_model


@dataclass(frozen=True)
class Layer:
    row: int
    sources: list[int]
    block: str
    repeats: int
    shape: list[int]  # channels, height, width; for the head, values per cell and cells
    parameters: int
    gflops: float
    attention: bool
    added: bool  # put after its row by --attention


@dataclass(frozen=True)
class Summary:
    model: str
    imgsz: int
    classes: int
    backbone_rows: int
    parameters: int
    trainable: int
    gflops: float
    attention_parameters: int
    attention_gflops: float
    layers: list[Layer]

    def to_json(self) -> dict[str, Any]:
        return asdict(self)


def summary(
    model: str | Path,
    *,
    attention: str | None = None,
    scale: str | None = None,
    nc: int | None = None,
    imgsz: int | None = None,
    plugin: Sequence[str | Path] = (),
    diagram: str | Path | None = None,
) -> Summary:
    """Shapes, parameters and FLOPs, layer by layer. `diagram` names an SVG file to draw them in."""
    load_plugins(plugin)
    opened = open_model(model, scale, nc, attention)
    result = summarise(opened.network, opened.imgsz if imgsz is None else imgsz)
    if diagram:
        draw_diagram(result, diagram)
    return result


def summarise(network: Network, imgsz: int) -> Summary:
    spec, imgsz = network.spec, usable_imgsz(imgsz, network.stride)
    network.eval()
    layers = []
    for number, added, module in network.stages():
        row = spec.rows[number]
        sources = [number] if added else row.sources
        levels = [network.levels[source] for source in sources]
        shapes = [(level.width, imgsz // level.stride, imgsz // level.stride) for level in levels]
        kind = "attention" if added else find_block(row.block).kind
        output, flops = count_flops(module, shapes, reads_a_list=kind in ("join", "head"))
        if kind == "head":
            shape = [sum(x.shape[2] for x in output[:3] if x is not None), output.side_logits.shape[1]]
            flops += 2 * output.side_logits.shape[1:].numel()  # the mean over each side's bins
        else:
            shape = list(output.shape[1:])
        block, repeats = (type(module).__name__, 1) if added else (row.block, row.repeats)
        size = sum(p.numel() for p in module.parameters())
        layers.append(
            Layer(number, sources, block, repeats, shape, size, flops / 1e9, kind == "attention", added)
        )
    return Summary(
        model=spec.title,
        imgsz=imgsz,
        classes=spec.classes,
        backbone_rows=spec.backbone_rows,
        parameters=sum(layer.parameters for layer in layers),
        trainable=sum(p.numel() for p in network.parameters() if p.requires_grad),
        gflops=sum(layer.gflops for layer in layers),
        attention_parameters=sum(layer.parameters for layer in layers if layer.attention),
        attention_gflops=sum(layer.gflops for layer in layers if layer.attention),
        layers=layers,
    )
