import json
from pathlib import Path

import pytest
import yaml

import shuffledet
from shuffledet import InputError
from shuffledet.cli.launch import _saved_device
from shuffledet.settings.config import read_config
from shuffledet.training.folder import locked
from tests import toys

pytestmark = pytest.mark.usefixtures("no_report")


def results(variants):
    return [(one["scores"], list(one["interval"]), one["verdict"]) for one in variants]


def test_the_score_is_that_of_the_final_weights(finished, flags):
    last = finished.out / "runs/baseline/seed-1/last.safetensors"
    score = shuffledet.val(last, data=flags["data"], device="cpu").box.map
    assert finished.variants[0].scores[1] == pytest.approx(score, abs=1e-6)
    assert score > 0


def test_a_study_that_dies_midway_ends_the_same(finished, flags, tmp_path):
    def die_at(place):
        def watch(now):
            if (now.number, now.run.epoch) == place:
                raise SystemExit  # nothing is saved on the way out

        return watch

    for place in [(2, 1), (2, 3)]:  # before a run's first checkpoint, and then after one
        with pytest.raises(SystemExit):
            shuffledet.ablate(**flags, out=tmp_path, on_progress=die_at(place))
    partial = shuffledet.compare(tmp_path, device="cpu")
    assert "1 of its 2 seeds are used" in partial.notes[0]

    continued = shuffledet.ablate(resume=tmp_path)
    assert results(continued.to_json()["variants"]) == results(finished.to_json()["variants"])
    assert not continued.extended


def test_a_study_of_format_1_gives_its_recipe_to_new_runs(copy):
    study = json.loads((copy / "study.json").read_text())
    for owner in (study, *study["arms"]):
        owner["settings"] = toys.in_format_1(owner["settings"])
    (copy / "study.json").write_text(json.dumps(study | {"format": 1}))
    for config in copy.glob("runs/*/*/config.yaml"):
        config.write_text(yaml.safe_dump(toys.in_format_1(yaml.safe_load(config.read_text()))))
    config = copy / "study.yaml"
    assert read_config(config)["pixels"] == "robust"
    config.write_text(yaml.safe_dump(toys.in_format_1(yaml.safe_load(config.read_text()))))
    assert [read_config(config)[key] for key in ("pixels", "skip_ignored")] == ["min-max", False]
    assert len(shuffledet.ablate(out=copy, attention="eca@p3").variants) == 3
    saved = yaml.safe_load((copy / "runs/eca-p3/seed-0/config.yaml").read_text())
    assert (saved["pixels"], saved["skip_ignored"]) == ("min-max", False)


def test_more_seeds_and_variants_repeat_no_run_and_are_put_on_record(finished, copy):
    trained = {}
    result = shuffledet.ablate(
        out=copy,
        seeds=3,
        plugin=Path(__file__).parents[2] / "configs/spatial_gate.py",
        attention="SpatialGate@p3",
        on_progress=lambda now: trained.update({(now.seed, now.name): now.seconds_left}),
    )
    baseline, old, new = (one.name for one in result.variants)
    assert list(trained) == [(0, new), (1, new), (2, baseline), (2, old), (2, new)]
    assert trained[0, new] > trained[2, new] == 0
    assert result.variants[1].scores[:2] == finished.variants[1].scores
    assert result.variants[2].parameters - result.variants[0].parameters == 16 * 9 + 1
    assert (result.extended, result.confidence) == (True, 0.975)
    assert "seeds from 2 to 3; variants from 1 to 2" in result.notes[0]


def test_two_studies_cannot_share_a_folder(copy):
    with locked(copy), pytest.raises(InputError, match="another run is using this folder"):
        shuffledet.ablate(out=copy)


def test_two_ranks_write_the_report_that_one_process_would(finished, flags, tmp_path):
    files = {key: str(flags[key]) for key in ("model", "data")}
    (tmp_path / "cfg.yaml").write_text(yaml.safe_dump(flags | files))
    done = toys.command("ablate", "--cfg", "cfg.yaml", "--device", "cpu,cpu", "--json", cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    printed = json.loads(done.stdout)
    assert results(printed["variants"]) == results(finished.to_json()["variants"])
    assert [path.name for path in (tmp_path / "runs").iterdir()] == ["ablate"]
    assert (tmp_path / printed["report"]).is_file()
    assert "run 2/2" in done.stderr
    assert _saved_device(str(tmp_path / "runs/ablate")) == "cpu,cpu"  # which --resume then takes
