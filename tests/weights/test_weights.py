import json
import os
import pickle
import sys
import types
from dataclasses import replace

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file
from torch import nn

import shuffledet
from shuffledet import InputError
from shuffledet.model import registry
from shuffledet.model.network import Network
from shuffledet.model.spec import read_spec
from shuffledet.weights.checkpoint import Model, save_checkpoint
from shuffledet.weights.loading import load_weights
from shuffledet.weights.transfer import Transfer
from tests import toys

IMAGES = torch.rand(2, 3, 64, 64, generator=torch.Generator().manual_seed(0))
NAMES = ["cat", "dog"]
SEGMENT = ["Segment", ["nc", 8, 16]]
SHUFFLE_ROW = {"extra": [[4, 2, "ShuffleAttention", [32]]], "inputs": (7, 3, 8)}

# The toy network's tensors, as the published format names them.
RENAMES = [
    *(
        ("rows.", "model."),
        (".norm.", ".bn."),
        ("blocks.", "m."),
        ("entry", "cv1"),
        ("prototypes.exit", "proto.cv3"),
    ),
    *(
        ("exit", "cv2"),
        ("refine", "cv2"),
        ("prototypes", "proto"),
        ("box_branches", "cv2"),
        ("class_branches", "cv3"),
    ),
    *(
        ("coefficient_branches", "cv4"),
        ("bins", "dfl.conv.weight"),
        ("norm_", "gn."),
        ("channel_", "c"),
        ("spatial_", "s"),
    ),
]


def foreign_checkpoint(path, network, content, home, key="model", act=nn.SiLU):
    """Pickles modules whose classes live in `home`, which is gone by the time the file is read."""
    kinds = {name: type(name, (nn.Module,), {"__module__": home}) for name in ("Part", "DetectionModel")}
    root = kinds["DetectionModel"]()
    root.yaml, root.names = content, dict(enumerate(NAMES))
    root.model = nn.Sequential(
        *(nn.Sequential() if row.repeats > 1 else kinds["Part"]() for row in network.spec.rows)
    )
    for name, tensor in network.state_dict().items():
        if name.endswith(("order", "gain")):
            continue
        for ours, theirs in RENAMES:
            name = name.replace(ours, theirs)
        *parents, leaf = name.split(".")
        module = root
        for parent in parents:
            if not hasattr(module, parent):
                module.add_module(parent, kinds["Part"]())
            module = getattr(module, parent)
        shaped = tensor.view(1, -1, 1, 1) if leaf[1:] in ("weight", "bias") or "dfl" in name else tensor
        module.register_parameter(leaf, nn.Parameter(shaped.half(), requires_grad=False))
    root.model[0].act = act()
    with pytest.MonkeyPatch.context() as patch:
        for depth in range(home.count(".") + 1):
            patch.setitem(sys.modules, home.rsplit(".", depth)[0], types.SimpleNamespace(**kinds))
        torch.save(
            {"model": None, "ema": None, key: root, "train_args": {"imgsz": 96, "project": path.parent}}, path
        )
    return path


@pytest.mark.parametrize(
    ("home", "key", "options"),
    [
        ("ultralytics.nn.modules.conv", "model", {}),
        ("ultralytics.nn.modules", "ema", {"head": SEGMENT}),
        ("ultralytics.yolo.nn", "model", SHUFFLE_ROW),
    ],
)
def test_foreign_checkpoints_load(tmp_path, home, key, options):
    network = toys.disturbed(toys.network(**options)).half().float()
    model = load_weights(
        foreign_checkpoint(tmp_path / "a.pt", network, toys.model_content(**options), home, key)
    )
    assert (model.names, model.imgsz) == (NAMES, 96)
    assert toys.same_tensors(model.network.state_dict(), network.state_dict())


def test_a_patched_or_mismatched_checkpoint_is_refused(tmp_path):
    content = toys.model_content()
    with pytest.raises(InputError, match="ReLU is not implemented"):
        load_weights(foreign_checkpoint(tmp_path / "a.pt", toys.network(), content, "far", act=nn.ReLU))
    with pytest.raises(InputError, match=r"cv4.* is not implemented"):
        load_weights(foreign_checkpoint(tmp_path / "a.pt", toys.network(SEGMENT), content, "far"))


@pytest.mark.parametrize("save", [torch.save, lambda content, path: path.write_bytes(pickle.dumps(content))])
@pytest.mark.parametrize("call", ["system", "eval", "open"])
def test_a_pickle_that_would_run_code_is_refused(tmp_path, call, save):
    witness = str(tmp_path / "witness")
    calls = {"system": (os.system, (f"touch {witness}",)), "eval": (eval, (f"open({witness!r}, 'w')",))}

    class Trap:
        def __reduce__(self):
            return calls.get(call, (open, (witness, "w")))

    save({"model": Trap()}, tmp_path / "trap.pt")
    with pytest.raises(InputError, match=r"(?i)nothing was run"):
        load_weights(tmp_path / "trap.pt")
    assert not (tmp_path / "witness").exists()


def test_our_format_round_trips(tmp_path):
    network = toys.disturbed(Network(replace(toys.network(SEGMENT).spec, attention="shuffle@p3")))
    save_checkpoint(tmp_path / "a.safetensors", Model(network, ["缺陷", "no"], 96))
    model = load_weights(tmp_path / "a.safetensors")
    assert (model.names, model.imgsz, model.network.spec) == (["缺陷", "no"], 96, network.spec)
    assert toys.same_tensors(model.network.state_dict(), network.state_dict())


@pytest.mark.parametrize("suffix", [".pt", ".safetensors", ".onnx"])
@pytest.mark.parametrize("share", [0, 0.6])
def test_truncated_weights_get_one_line(tmp_path, suffix, share):
    save_checkpoint(file := tmp_path / f"a{suffix}", Model(toys.network(), NAMES))
    if suffix == ".pt":
        foreign_checkpoint(file, toys.network(), toys.model_content(), "far")
    file.write_bytes(file.read_bytes()[: int(share * file.stat().st_size)])
    with pytest.raises(InputError, match=r"\A[^\n]*truncated[^\n]*\Z"):
        shuffledet.load(file)


def test_a_newer_format_and_a_missing_plug_in_are_named(tmp_path, monkeypatch):
    save_checkpoint(file := tmp_path / "a.safetensors", Model(toys.network(**SHUFFLE_ROW), NAMES))
    with safe_open(file, "pt") as opened:
        description = json.loads(opened.metadata()["shuffledet"]) | {"format": 99}
    save_file({}, newer := tmp_path / "b.safetensors", {"shuffledet": json.dumps(description)})
    with pytest.raises(InputError, match="needs a newer shuffledet"):
        load_weights(newer)
    monkeypatch.delitem(registry.BLOCKS, "ShuffleAttention")
    with pytest.raises(InputError, match=r"ShuffleAttention.*--plugin"):
        load_weights(file)


def test_a_run_that_stopped_before_its_first_validation_names_its_last_weights(tmp_path):
    (tmp_path / "last.safetensors").touch()
    with pytest.raises(InputError, match=r"no best weights yet; resume it, or name .*last\.safetensors"):
        load_weights(tmp_path)


def test_the_hub_is_asked_only_by_name(trained, monkeypatch):
    asked = []
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda *place: asked.append(place) or trained.best)
    with pytest.raises(InputError, match="nothing is downloaded"):
        load_weights("yolo11n.pt")
    assert load_weights("hf://owner/repo/deep/a.safetensors").names == list(toys.COLOURS)
    assert asked == [("owner/repo", "deep/a.safetensors")]


def moved(source, target, names=NAMES, source_names=NAMES):
    return Transfer(Model(source, source_names), Model(target.eval(), names))


@pytest.mark.parametrize("attention", ["shuffle", "shuffle@p3,p4,p5", "shuffle@4", "shuffle@backbone.p5"])
def test_inserted_attention_keeps_the_function_and_still_learns(attention):
    spec = replace(read_spec("yolo11n"), classes=2)
    source, target = Network(spec, 1), Network(replace(spec, attention=attention))
    for _ in range(30):  # so that the signal reaches the head
        source(IMAGES)
    transfer = moved(source.eval(), target)
    output = target(IMAGES)
    torch.testing.assert_close(output[:2], source(IMAGES)[:2], atol=1e-3, rtol=1e-3)
    assert transfer.fresh == {name for name, _ in target.attention.named_parameters("attention")}
    output.class_logits.square().sum().backward()
    assert all(m.channel_weight.grad.any() and m.spatial_weight.grad.any() for m in target.attention.values())


def test_weights_cross_inserted_and_removed_rows():
    source, target = toys.disturbed(toys.network()), toys.network(**SHUFFLE_ROW)
    assert "ShuffleAttention after row 4, as an identity" in str(moved(source, target))
    torch.testing.assert_close(target(IMAGES)[:2], source(IMAGES)[:2])
    back = toys.network(seed=4)
    moved(target, back)
    assert toys.same_tensors(back.state_dict(), source.state_dict())

    longer = toys.network(extra=[[4, 1, "SPPF", [32]]], inputs=(7, 3, 8))
    assert str(moved(source, longer)).endswith("fresh: row 8")
    assert toys.same_tensors(longer.head.state_dict(), source.head.state_dict())


def test_attention_moves_between_a_row_and_the_flag():
    source = toys.disturbed(toys.network(extra=[[4, 1, "ShuffleAttention", [32]]], inputs=(7, 3, 8)))
    target = Network(replace(toys.network().spec, attention="shuffle"))
    assert not moved(source, target).fresh
    torch.testing.assert_close(target(IMAGES)[:2], source(IMAGES)[:2])


def test_classes_go_by_name_and_detect_becomes_segment():
    source, target = toys.disturbed(toys.network()), Network(replace(toys.network(SEGMENT).spec, classes=3))
    said = str(moved(source, target, ["dog", "bird", "cat"]))
    torch.testing.assert_close(target(IMAGES).class_logits[..., [2, 0]], source(IMAGES).class_logits)
    assert "prototypes" in said and "1 of 3 classes" in said


def test_known_classes_survive_a_class_count_that_would_narrow_the_branch(quick, tmp_path):
    source = toys.disturbed(Network(replace(toys.network().spec, classes=80)))
    save_checkpoint(
        file := tmp_path / "many.safetensors", Model(source, [*map(str, range(78)), "green", "red"], 64)
    )
    target = toys.loop(quick | {"model": None, "weights": file}).step.ema
    torch.testing.assert_close(target(IMAGES).class_logits, source(IMAGES).class_logits[..., [79, 78]])


def test_weights_of_another_family_are_refused():
    with pytest.raises(InputError, match="no layer of yolov8s fits toy"):
        moved(Network(read_spec("yolov8s")), toys.network())


def test_fine_tuning_keeps_accuracy(trained, blobs, tmp_path):
    start = {"weights": trained.best, "data": blobs, "attention": "shuffle@p3,p4,p5"}
    assert toys.run(start | {"epochs": 0, "out": tmp_path / "0"}).mask.map == pytest.approx(
        trained.mask.map, abs=1e-3
    )
    assert toys.run(start | {"epochs": 4, "out": tmp_path / "4"}).mask.map > trained.mask.map - 0.05


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("yolo11s-seg.pt", "give hf://Ultralytics/YOLO11/yolo11s-seg.pt "),
        ("C:\\Users\\me\\yolov8n.pt", "give hf://Ultralytics/YOLOv8/yolov8n.pt "),
        ("best.pt", "no such weights file .nothing"),
    ],
)
def test_missing_official_weights_give_their_address(name, advice, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=advice):
        shuffledet.load(name)
