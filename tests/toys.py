"""A network and a dataset small enough to train in seconds."""

import json
import subprocess
import sys

import numpy as np
import torch
from PIL import Image, ImageDraw
from safetensors.torch import save_file

from shuffledet.model.network import Network
from shuffledet.model.plugins import load_plugins
from shuffledet.model.spec import parse_spec
from shuffledet.settings.schema import make_settings
from shuffledet.training import train

COMMAND = [sys.executable, "-c", "from shuffledet.cli import program; program()"]
COLOURS = {"red": (220, 40, 40), "green": (40, 200, 60)}
BACKBONE = [
    [-1, 1, "Conv", [8, 3, 2]],
    [-1, 1, "Conv", [16, 3, 2]],
    [-1, 1, "Conv", [32, 3, 2]],
    [-1, 1, "Conv", [32, 3, 2]],
    [-1, 1, "Conv", [32, 3, 2]],
]
NECK = [[3, 1, "nn.Upsample", ["None", 2, "nearest"]], [[-1, 2], 1, "Concat", [1]], [-1, 1, "C3k2", [32]]]


def model_content(head=("Detect", ["nc"]), extra=(), inputs=(7, 3, 4)):
    return json.loads(
        json.dumps({"nc": 2, "backbone": BACKBONE, "head": [*NECK, *extra, [inputs, 1, *head]]})
    )


def write_model(path, *args, **kwargs):
    path.write_text(json.dumps(model_content(*args, **kwargs)))
    return path


def network(*args, seed=0, **kwargs):
    return Network(parse_spec(model_content(*args, **kwargs), "toy", "toy.yaml"), seed)


@torch.no_grad()
def disturbed(module, seed=0):
    """As if trained: no tensor is at its starting value."""
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in module.state_dict().items():
        if tensor.is_floating_point() and not name.endswith(("bins", "gain")):
            noise = torch.randn(tensor.shape, generator=generator)
            tensor.add_(0.1 * noise.abs() if name.endswith("running_var") else 0.1 * noise)
    return module.eval()


def write_blobs(root, counts=(32, 7), names=tuple(COLOURS), size=(80, 64)):
    """Red and green diamonds on grey, with polygons."""
    rng = np.random.default_rng(0)
    for split, count in zip(("train", "val"), counts, strict=True):
        for kind in ("images", "labels"):
            (root / kind / split).mkdir(parents=True)
        for number in range(count):
            image, lines = Image.fromarray(rng.integers(90, 130, (*size[::-1], 3), np.uint8)), []
            for x in (20, 60)[: 1 + number % 2]:
                centre, reach = (x, 32) + rng.uniform(-1, 1, 2) * (3, 12), rng.uniform(11, 16, 2)
                points, index = centre + reach * [[0, -1], [1, 0], [0, 1], [-1, 0]], rng.integers(2)
                ImageDraw.Draw(image).polygon(
                    (points - 0.5).round().ravel().tolist(), list(COLOURS.values())[index]
                )
                lines.append(" ".join(map(str, [index, *(points / size).ravel()])))
            image.save(root / "images" / split / f"{split}{number}.png")
            (root / "labels" / split / f"{split}{number}.txt").write_text("\n".join(lines))
    (root / "data.yaml").write_text(
        json.dumps({"train": "images/train", "val": "images/val", "names": names})
    )
    return root / "data.yaml"


def run(values, **options):
    """`train` without its pictures, which would take longer than these runs."""
    return train.run(make_settings(values), pictures=False, **options)


def loop(values):
    return train._new_loop(make_settings(values), load_plugins(values.get("plugin", ())), train.ALONE)


def flags(values):
    return [str(word) for key, value in values.items() for word in (f"--{key}", value)]


def command(*arguments, **options):
    return subprocess.run(
        [*COMMAND, *map(str, arguments)], capture_output=True, text=True, timeout=200, **options
    )


def same_tensors(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def in_format_1(settings):
    newer = ("format", "warmup_steps", "freeze_norms", "skip_ignored", "pixels", "class_branch")
    newer += ("flipud", "classes", "tensorboard")
    return {key: value for key, value in settings.items() if key not in newer}


def publish(folder, name):
    """A folder as timm publishes it, with random weights."""
    import timm

    torch.manual_seed(0)
    model = disturbed(timm.create_model(name))
    folder.mkdir()
    save_file(model.state_dict(), folder / "model.safetensors")
    timm.models._hub.save_config_for_hf(model, folder / "config.json")
    return model
