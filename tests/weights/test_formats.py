"""Saved weights must open in every later release. If one of these fails, write a migration; do not edit it."""

import hashlib
import json

import pytest
from safetensors.torch import save_file

from shuffledet.model.network import Network
from shuffledet.model.spec import ModelSpec, read_spec
from shuffledet.weights.loading import load_weights

FORMAT_1 = """{
 "format": 1, "plugins": [], "names": ["a", "b"], "imgsz": 96, "progress": null,
 "preprocessing": {"channels": "RGB", "range": [0, 1], "resize": "letterbox", "padding": 114, "pixels": "min-max"},
 "spec": {"name": "old", "backbone_rows": 1, "classes": 2, "scale": "", "width": 1.0, "max_channels": null,
  "attention": "shuffle@p3", "class_width": 24, "encoder": null, "wordings": 1,
  "rows": [{"sources": [-1], "repeats": 1, "block": "Conv", "args": [16, 9, 8]},
           {"sources": [0], "repeats": 1, "block": "Detect", "args": ["nc"]}]}
}"""


def layout(network):
    tensors = sorted((name, list(tensor.shape)) for name, tensor in network.state_dict().items())
    return hashlib.sha256(json.dumps(tensors).encode()).hexdigest()[:12]


def test_a_format_1_description_opens(tmp_path):
    network = Network(ModelSpec.from_json(json.loads(FORMAT_1)["spec"]))
    tensors = {name: tensor.contiguous() for name, tensor in network.state_dict().items()}
    save_file(tensors, tmp_path / "old.safetensors", {"shuffledet": FORMAT_1})
    model = load_weights(tmp_path / "old.safetensors")
    assert (model.names, model.imgsz, layout(model.network)) == (["a", "b"], 96, "96289d39e48d")


@pytest.mark.parametrize(
    ("model", "digest"), [("yolo11n-seg", "92b3f3597560"), ("yoloe-v8n", "2192b8fc82da")]
)
def test_tensors_keep_their_format_1_names_and_shapes(model, digest):
    assert layout(Network(read_spec(model))) == digest
