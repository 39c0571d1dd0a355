"""Reads checkpoints saved by Ultralytics. Classes are known by name alone, so their module paths do not matter."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from shuffledet.errors import InputError
from shuffledet.model import blocks, heads, text_head
from shuffledet.model.attention.shuffle import ShuffleAttention
from shuffledet.model.network import Network
from shuffledet.model.spec import ModelSpec, parse_spec
from shuffledet.weights.checkpoint import Model, load_state
from shuffledet.weights.unpickle import Record, read_pickle

# Our name for a part → theirs. A class also has the entries of its bases, unless it gives its own.
_THEIR_NAMES: dict[type, dict[str, str]] = {
    Network: {"rows": "model"},
    blocks.Conv: {"norm": "bn"},
    blocks.Bottleneck: {"entry": "cv1", "exit": "cv2"},
    blocks.C2f: {"entry": "cv1", "blocks": "m", "exit": "cv2"},
    blocks.C3: {"entry": "cv1", "blocks": "m", "bypass": "cv2", "exit": "cv3"},
    blocks.SPPF: {"entry": "cv1", "exit": "cv2"},
    blocks.SelfAttention: {"position": "pe", "exit": "proj"},
    blocks.PSABlock: {"attention": "attn", "feedforward": "ffn"},
    blocks.C2PSA: {"entry": "cv1", "blocks": "m", "exit": "cv2"},
    heads.Detect: {"box_branches": "cv2", "class_branches": "cv3", "bins": "dfl.conv.weight"},
    heads.Segment: {"coefficient_branches": "cv4", "prototypes": "proto"},
    heads.Prototypes: {"entry": "cv1", "refine": "cv2", "exit": "cv3"},
    text_head.YOLOEDetect: {"matchers": "cv4", "adapter": "reprta.m", "embeddings": ""},
    text_head.TextAdapter: {"entry": "w12", "exit": "w3"},
    ShuffleAttention: {
        "channel_weight": "cweight",
        "channel_bias": "cbias",
        "spatial_weight": "sweight",
        "spatial_bias": "sbias",
        "norm_weight": "gn.weight",
        "norm_bias": "gn.bias",
        "order": "",  # ours alone
        "gain": "",
    },
}


def import_checkpoint(path: Path) -> Model:
    content = read_pickle(path)
    # In the middle of training, the average is the model that was scored.
    saved = (content.get("ema") or content.get("model")) if isinstance(content, dict) else content
    if not isinstance(saved, Record) or not isinstance(saved.get("yaml"), dict):
        raise InputError(f"{path}: not an Ultralytics checkpoint: it holds no model with its description")
    try:
        spec = _spec(saved, path)
        network = Network(spec)
        load_state(network, _translate(network, saved.tensors()))
        _check_behaviour(network, saved)
        names = saved.get("names") or range(spec.classes)
        settings = (content.get("train_args") if isinstance(content, dict) else None) or {}
        imgsz = settings.get("imgsz", 640)
        return Model(
            network,
            [str(names[i]) for i in range(spec.classes)],
            max(imgsz) if isinstance(imgsz, list) else imgsz,
        )
    except InputError as error:
        raise InputError(f"{path}: {str(error).removeprefix(f'{path.stem}: ')}") from error
    except (LookupError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path}: its model is damaged ({error!r})") from error


def _spec(saved: Record, path: Path) -> ModelSpec:
    description: dict[str, Any] = {
        key: value for key, value in saved.get("yaml").items() if key != "yaml_file"
    }
    # When a file's name gave no scale, Ultralytics built the first.
    spec = parse_spec(
        description, path.stem, path.stem, named_scale=next(iter(description.get("scales") or []), None)
    )
    rows = list(spec.rows)
    for number, module in enumerate(saved.children()["model"].children().values()):
        stack = list(module.children().values()) if module.kind == "Sequential" else [module]
        # Users paste ShuffleAttention in under many names, and each reads its arguments in its own way.
        if "cweight" in stack[0].get("_parameters", {}):
            groups = stack[0].get("G") or stack[0].get("groups") or 8
            rows[number] = replace(
                rows[number], repeats=len(stack), block="ShuffleAttention", args=[0, 16, groups]
            )
    return replace(spec, rows=rows)


def _check_behaviour(network: Network, saved: Record) -> None:
    """Refuse a patched Conv: its tensors would load, and give wrong results."""
    for name, block in network.named_modules():
        if not isinstance(block, blocks.Conv):
            continue
        parts = saved.children()
        for part in _their_name(network, name).split("."):
            parts = parts[part].children()
        if "act" in parts and parts["act"].kind != ("SiLU" if block.activate else "Identity"):
            raise InputError(
                f"{name} was patched: the activation {parts['act'].kind} is not implemented there"
            )
        for part, own, keys in (
            ("conv", block.conv, ("stride", "padding", "dilation")),
            ("bn", block.norm, ("eps",)),
        ):
            for key in keys:
                if parts[part].get(key, getattr(own, key)) != getattr(own, key):
                    raise InputError(
                        f"{name} was patched: its {key} is {parts[part].get(key)}, not {getattr(own, key)}"
                    )


def _translate(network: Network, theirs: dict[str, Tensor]) -> dict[str, Tensor]:
    ours = {}
    for name, tensor in network.state_dict().items():
        their_name = _their_name(network, name)
        if not their_name:
            ours[name] = tensor
        elif their_name not in theirs:
            raise InputError(f"it lacks the tensor {their_name}, so it is not the network that it describes")
        else:
            found = theirs.pop(their_name)
            ours[name] = found.flatten() if tensor.ndim == 1 else found
    # `savpe` serves YOLOE's visual prompts alone.
    if left := [name for name in theirs if ".savpe." not in name]:
        raise InputError(f"the part that holds {left[0]} is not implemented")
    return ours


def _their_name(module: nn.Module, name: str) -> str:
    parts = []
    for part in name.split("."):
        tables = (_THEIR_NAMES.get(kind, {}) for kind in type(module).__mro__)
        parts.append(next((table[part] for table in tables if part in table), part))
        module = getattr(module, part)
    return ".".join(parts) if all(parts) else ""
