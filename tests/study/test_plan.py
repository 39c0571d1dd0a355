import shutil
from pathlib import Path

import pytest

import shuffledet
from shuffledet import InputError
from shuffledet.study.folder import StudyFolder
from shuffledet.study.plan import make_plan
from shuffledet.study.request import Variant, read_request
from tests.study.tiny import MODEL, ODD_NAME, write_model

CONFIGS = Path(__file__).parents[2] / "configs"
PLUGIN = """
from torch import nn

class Scale(nn.Module):
    def forward(self, x):
        return x * 2

class Mine(nn.Module):
    def forward(self, x):
        return Scale()(x)
"""


def plan(folder, cfg=None, **flags):
    return make_plan(read_request(cfg, flags), StudyFolder(folder)).study


@pytest.mark.parametrize(
    ("text", "name", "changes"),
    [
        ("models/mine.yaml", "mine", {"model": "models/mine.yaml"}),
        ("mosaic=0", "mosaic=0", {"mosaic": 0}),
        ("attention=se@p3,p4,lr=0.1", "se@p3,p4, lr=0.1", {"attention": "se@p3,p4", "lr": 0.1}),
        ("yolo11s,name=A larger one", "A larger one", {"model": "yolo11s"}),
    ],
)
def test_a_variant_as_typed(text, name, changes):
    assert read_request(None, {"variant": text}).variants == [Variant(name, changes)]


def test_the_example_study_reads_with_paths_beside_it_and_flags_on_top():
    plugin = CONFIGS / "spatial_gate.py"
    request = read_request(CONFIGS / "study.yaml", {"seeds": 3, "attention": ["eca"], "plugin": plugin})
    assert [variant.name for variant in request.variants] == ["eca", "ours", "no mosaic"]
    assert (request.options.seeds, request.settings["plugin"]) == (3, [str(CONFIGS / "spatial_gate.py")])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"seeds": 1}, "one run cannot show its own noise"),
        ({"seeds": "many"}, "must be auto or a count"),
        ({"max_seeds": 9}, "goes with --seeds auto"),
        ({"jobs": 0}, "--jobs must be a count"),
        ({"metric": "mAP_50"}, "did you mean 'map50'"),
        ({"step": ["lr=0.1", "lr=0.1"]}, "the step 'lr=0.1' makes the same experiment"),
        ({"margin": 0.5}, "one point is 0.01"),
        ({"margn": 0.01}, "did you mean 'margin'"),
        ({"variant": "mosiac=0"}, "did you mean 'mosaic'"),
        ({"variant": "seed=3"}, "cannot be varied"),
        ({"variant": "freeze=99"}, "variant 'freeze=99': --freeze"),
        ({"attention": "shufle@p3"}, "variant 'shufle@p3': unknown attention"),
        ({"variant": "attention=none"}, "no variant differs"),
        ({"variant": ["lr=0.1,name=a", "lr=0.2,name=a"]}, "two different variants are called 'a'"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(flags, tmp_path, change, message):
    with pytest.raises(InputError, match=message):
        shuffledet.ablate(**flags | change, out=tmp_path / "study")
    assert not (tmp_path / "study").exists()


def test_a_module_that_fails_only_in_training_is_caught_at_once(flags, tmp_path):
    (tmp_path / "mine.py").write_text(
        PLUGIN.replace("x * 2", "x.transpose(2, 3) * x if x.requires_grad else x")
    )
    with pytest.raises(InputError, match="variant 'mine@p3': a trial training step failed"):
        plan(tmp_path / "study", **flags, plugin=tmp_path / "mine.py", attention="mine@p3")


def test_one_experiment_under_two_names_is_one_arm(flags, tmp_path):
    study = plan(tmp_path, **flags, attention=["none", "se@2"])
    assert [arm.name for arm in study.arms] == ["baseline", "se@2"]


def test_another_model_file_starts_from_the_baselines_weights(finished, flags, tmp_path):
    weights = finished.out / "runs/baseline/seed-0/last.safetensors"
    deeper = write_model(tmp_path, MODEL.replace("head:\n  - [[2]", "head:\n  - [-1, 1, SE, [16]]\n  - [[3]"))
    baseline, variant = plan(tmp_path / "study", **flags | {"model": weights, "variant": deeper}).arms
    assert variant.identity["starting weights"] == baseline.identity["starting weights"] != ""
    assert variant.settings["lr"] == baseline.settings["lr"]


def test_its_own_study_file_repeats_a_study(finished, tmp_path):
    saved = StudyFolder(finished.out)
    assert plan(tmp_path, saved.config).arms == saved.read().arms


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"epochs": 4}, "its epochs is 5, not 4"),
        ({"precision": "bf16"}, "its precision is fp32, not bf16"),
        ({"seed": 7}, "its seed is 0, not 7"),
        ({"variant": [{"name": ODD_NAME, "attention": "eca@p3"}]}, "the network of .* changed"),
        ({"variant": [{"name": ODD_NAME, "attention": "se@p3", "lr": 0.1}]}, "two different variants"),
    ],
)
def test_other_settings_are_not_mixed_in(finished, change, message):
    with pytest.raises(InputError, match=message):
        plan(finished.out, **change)


def test_files_may_move_but_not_change(finished, flags, tmp_path):
    data, model = shutil.copytree(flags["data"].parent, tmp_path / "moved"), write_model(tmp_path)
    assert plan(finished.out, data=data, model=model, workers=0).earlier == []
    write_model(tmp_path, MODEL.replace("[8, 3, 2]", "[16, 3, 2]"))
    with pytest.raises(InputError, match="the network of 'baseline' changed"):
        plan(finished.out, model=model)
    (data / "labels/val/val0.txt").write_text("0 .5 .5 .2 .2")
    with pytest.raises(InputError, match=r"the dataset .* is not as it was"):
        plan(finished.out, data=data)


def test_a_plugin_may_gain_comments_and_classes_but_its_code_is_held(copy, tmp_path):
    folder, file = StudyFolder(copy), tmp_path / "mine.py"
    file.write_text(PLUGIN)
    folder.write(study := plan(copy, plugin=file, attention="mine@p3"))
    file.write_text(PLUGIN.replace("x * 2", "x * 30"))
    assert plan(copy, plugin=file).arms[2].identity != study.arms[2].identity  # none of it is trained yet

    shutil.copytree(folder.run(study.arms[0], 0).path, folder.run(study.arms[2], 0).path)
    with pytest.raises(InputError, match="the plug-in of 'mine@p3' changed"):
        plan(copy, plugin=file)
    file.write_text(f"# a remark\n{PLUGIN}\nclass Next(nn.Identity): pass\n")
    assert [arm.name for arm in plan(copy, plugin=file, attention="next@p3").arms[2:]] == [
        "mine@p3",
        "next@p3",
    ]


def test_finished_seeds_cannot_be_dropped(copy):
    folder = StudyFolder(copy)
    folder.write(study := plan(copy, seeds=3))
    shutil.copytree(folder.run(study.arms[1], 0).path, folder.run(study.arms[1], 2).path)
    with pytest.raises(InputError, match="give --seeds 3 or more"):
        plan(copy, seeds=2)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("thesis.tex", "", "holds other files"),
        ("study.json", '{"format": 3}', "needs a newer shuffledet"),
        ("study.json", "[]", "damaged"),
    ],
)
def test_a_folder_that_is_not_ours(flags, tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(InputError, match=message):
        plan(tmp_path, **flags)
