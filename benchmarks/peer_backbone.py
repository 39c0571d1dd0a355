"""The network of `--backbone NAME` as a checkpoint of the peer's, so that both tools start from the same tensors."""

import json
from pathlib import Path

from common import SCRATCH, peer

from shuffledet.model.backbones import pretrained_config
from shuffledet.weights.loading import open_model

NAMES = ["resnet18", "resnet50"]  # whose tensors have the same names in timm and in torchvision
FIRST_MAP = 4  # the peer lists the image and each layer's map, where timm begins after the stem's activation


def write_start(model: str, name: str) -> Path:
    network = open_model(model, backbone=name).network
    spec, maps = network.spec, network.outputs[0]
    rows = [[-1, 1, "TorchVision", [maps[-1].width, name, None, True, 2, True]]]
    for row in spec.rows[1:]:
        args = [maps[row.args[0]].width, FIRST_MAP + row.args[0]] if row.block == "Index" else row.args
        rows.append([row.sources if row.sources[1:] else row.sources[0], row.repeats, row.block, args])
    scales = {"n": [1, spec.width, spec.max_channels]}  # the rows have their repeats already
    file, config = SCRATCH / f"{model}-{name}.yaml", pretrained_config(name)
    SCRATCH.mkdir(parents=True, exist_ok=True)
    file.write_text(json.dumps({"nc": 80, "scales": scales, "backbone": rows, "head": []}))
    size = peer(f"""
import torchvision
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

source = torchvision.models.get_model({name!r})
source.load_state_dict(load_file(hf_hub_download({config.hf_hub_id!r}, "model.safetensors")))
# The peer gives pixels from 0 to 1, so the first layer takes the normalisation.
source.conv1.weight.data /= torch.tensor({config.std})[:, None, None]
source.bn1.running_mean += source.conv1.weight.data.sum((2, 3)) @ torch.tensor({config.mean})
model = YOLO({str(file)!r})
for theirs, ours in zip(model.model.model[0].state_dict().values(), source.state_dict().values()):
    assert theirs.shape == ours.shape
    theirs.copy_(ours)
model.save({str(file.with_suffix(".pt"))!r})
print(sum(p.numel() for p in model.model.parameters()))
""").answer
    assert size == sum(p.numel() for p in network.parameters()), "the two networks differ"
    return file.with_suffix(".pt")
