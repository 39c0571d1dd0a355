"""Our weights file: safetensors, with the model's description as metadata. Nothing in it is code."""

import json
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import safetensors
import safetensors.numpy
from pydantic import TypeAdapter
from torch import Tensor

from shuffledet.data.batches.letterbox import GREY
from shuffledet.data.images import PIXEL_RULE, PIXEL_RULES
from shuffledet.errors import InputError
from shuffledet.files import atomic_write
from shuffledet.hardware import to_host
from shuffledet.model.network import Network
from shuffledet.model.plugins import is_core
from shuffledet.model.registry import BLOCKS, Block, Blocks
from shuffledet.model.spec import ModelSpec
from shuffledet.structures import Groups

FORMAT = 2
_TRAINING = "training/"  # the prefix of tensors that only a resumed run reads


@dataclass
class Model:
    """A network, and what it takes to use it."""

    network: Network
    names: list[str]
    imgsz: int = 640
    pixels: str = PIXEL_RULE
    photo_side: int | None = None  # the usual long side of its training images, before they were resized
    groups: Groups | None = None  # if it was trained with --classes

    @property
    def preprocessing(self) -> dict[str, Any]:
        return {
            "channels": "RGB",
            "range": [0, 1],
            "resize": "letterbox",
            "padding": GREY,
            "pixels": self.pixels,
        }


def save_checkpoint(
    path: Path, model: Model, progress: Any = None, training: Mapping[str, Tensor] | None = None
) -> None:
    tensors = model.network.state_dict() | {
        _TRAINING + name: tensor for name, tensor in (training or {}).items()
    }
    description = {
        "format": FORMAT,
        "spec": model.network.spec.to_json(),
        "plugins": plugin_blocks(model.network),
        "names": model.names,
        "groups": model.groups,
        "imgsz": model.imgsz,
        "photo_side": model.photo_side,
        "preprocessing": model.preprocessing,
        "progress": progress,
    }
    # Through numpy, which takes views of one vector as they are, and is quick with a thousand small tensors.
    copies = to_host([tensor.detach() for tensor in tensors.values()])
    arrays = {name: copy.contiguous().numpy() for name, copy in zip(tensors, copies, strict=True)}
    content = safetensors.numpy.save(arrays, metadata={"shuffledet": json.dumps(description)})
    with atomic_write(path) as temporary:
        temporary.write_bytes(content)


def read_checkpoint(path: Path, blocks: Blocks = BLOCKS) -> tuple[Model, Any, dict[str, Tensor]]:
    """The model, and the `progress` and `training` that were saved with it."""
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            # Copies, since Windows cannot replace a file that is still mapped.
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError) as error:
        raise InputError(f"{path}: not a whole weights file; it may be truncated ({error})") from error
    if "shuffledet" not in metadata:
        raise InputError(
            f"{path}: these tensors were not saved by shuffledet, and do not say what model they fit"
        )
    training = {n.removeprefix(_TRAINING): tensors.pop(n) for n in list(tensors) if n.startswith(_TRAINING)}
    try:
        description = json.loads(metadata["shuffledet"])
        if description["format"] > FORMAT:
            raise InputError(f"it has format {description['format']}, which needs a newer shuffledet")
        if description["format"] == 1:
            _upgrade(description, training)
        spec = replace(ModelSpec.from_json(description["spec"]), classes=len(description["names"]))
        pixels = pixel_rule(description["preprocessing"])
        # A user's SimAM or CBAM need not be ours, though its tensors may fit.
        own = set(description.get("plugins", []))
        blocks = {**blocks, **{name: block for name, block in BLOCKS.items() if name not in own}}
        model = Model(Network(spec, blocks=blocks), description["names"], description["imgsz"], pixels)
        model.photo_side = int(description.get("photo_side") or 0) or None
        model.groups = _groups(description)
        for name in own & BLOCKS.keys() & (_names(model.network).keys() - plugin_blocks(model.network)):
            raise InputError(
                f"its {name} is not the built-in one; give --plugin with the file that defines it"
            )
        load_state(model.network, tensors)
        return model, description["progress"], training
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{path}: its description is damaged ({error!r})") from error


def read_groups(path: Path) -> Groups | None:
    """A file's `Model.groups`, without building its network. Any other kind of file has none."""
    faults = safetensors.SafetensorError, OSError, ValueError, LookupError, TypeError, AttributeError
    with suppress(*faults), safetensors.safe_open(path, "pt") as file:
        return _groups(json.loads(file.metadata()["shuffledet"]))
    return None


def _groups(description: Mapping[str, Any]) -> Groups | None:
    return TypeAdapter(Groups).validate_python(groups) if (groups := description.get("groups")) else None


def _upgrade(description: dict[str, Any], training: dict[str, Tensor]) -> None:
    """Format 1 told the class branch by the rows' names, took every plug-in's row for attention, listed a
    plug-in's helpers too, and knew the losses by their places."""
    spec = description["spec"]
    description["plugins"] = [name for name in description.get("plugins", []) if not is_core(name)]
    spec["undeclared_kind"] = "attention" if description["plugins"] else None
    spec["depthwise"] = any(row["block"] == "C3k2" for row in spec["rows"])
    if "counter/totals" in training:
        totals = zip(
            ("box_loss", "class_loss", "dfl_loss", "mask_loss", "steps"),
            training.pop("counter/totals"),
            strict=True,
        )
        has_masks = spec["rows"][-1]["block"] == "Segment"
        training |= {f"total/{name}": total for name, total in totals if has_masks or name != "mask_loss"}


def pixel_rule(preprocessing: Mapping[str, Any]) -> str:
    if preprocessing["pixels"] not in PIXEL_RULES:
        raise InputError(f"its pixel rule, {preprocessing['pixels']!r:.40}, needs a newer shuffledet")
    return preprocessing["pixels"]


def plugin_blocks(network: Network) -> list[str]:
    return sorted(name for name, block in _names(network).items() if block.files)


def _names(network: Network) -> dict[str, Block]:
    return {
        (network.placed[number] if added else network.spec.rows[number]).block: call.block
        for (number, added), call in network.calls.items()
    }


def load_state(network: Network, tensors: Mapping[str, Tensor]) -> None:
    """Load every tensor, or say which does not fit."""
    wanted = network.state_dict()
    for name in sorted(wanted.keys() | tensors.keys()):
        given, needed = (tuple(side[name].shape) if name in side else "absent" for side in (tensors, wanted))
        if given != needed:
            raise InputError(f"the tensor {name} is {given} in the file, but {needed} in the model")
        wanted[name].copy_(tensors[name])
