"""Seeds that are added until a verdict, steps, several datasets, the test split, and runs side by side."""

import csv
import json
import shlex
import shutil
import subprocess
import time

import numpy as np
import psutil
import pytest
import yaml

import shuffledet
from shuffledet import InputError, RunError
from shuffledet.data.batches.cache import ImageCache
from shuffledet.study import agenda, repeat, workers
from shuffledet.study.folder import StudyFolder
from shuffledet.study.plan import make_plan
from shuffledet.study.request import read_request
from shuffledet.training.folder import RunFolder
from tests import toys
from tests.study.tiny import NAMES

STEPS = ["attention=se@p3", "mosaic=0,name=No <mosaic>", "attention=eca@1"]


@pytest.fixture
def scripted(finished, monkeypatch):
    """Runs are copied and not trained. Each scores 0.5, a little noise, and what `gains` gives its name."""
    gains, trained = {}, []

    def copy(task, _):
        seed, run = task.settings["seed"], RunFolder(task.settings["out"])
        trained.append((task.name, seed))
        shutil.copytree(finished.out / "runs/baseline/seed-0", run.path)
        run.config.write_text(yaml.safe_dump({"format": 2} | task.settings | {"out": None}))
        result = json.loads(run.result.read_text())
        noise = np.random.default_rng([seed, len(task.name)]).normal(0, 0.01)
        result["final"]["box"] |= {"map": 0.5 + gains.get(task.name, 0) + noise, "map50": 0.8 + noise}
        run.write_result(result)

    monkeypatch.setattr(workers, "_train", copy)
    return gains, trained


def test_a_decided_variant_stops_and_its_verdict_stays(scripted, no_report, flags, tmp_path):
    gains, trained = scripted
    gains["lr=0.1"] = 0.3
    flags = flags | {"variant": ["lr=0.1", "mosaic=0"], "seeds": "auto", "max_seeds": 6}
    result = shuffledet.ablate(**flags, out=tmp_path)
    assert [len(one.seeds) for one in result.variants] == [6, 3, 6] and len(trained) == 15
    baseline, clear, level = result.variants
    assert (clear.verdict, level.verdict, result.extended) == ("better", "inconclusive", False)
    assert clear.delta == pytest.approx(clear.mean - np.mean(baseline.scores[:3]))

    folder = StudyFolder(tmp_path)  # a run that another job had begun before the verdict changes nothing
    arm = folder.read().arms[1]
    shutil.copytree(folder.run(arm, 0).path, folder.run(arm, 3).path)
    assert shuffledet.ablate(resume=tmp_path).variants[1].interval == clear.interval and len(trained) == 15


def test_no_seed_begins_that_would_pass_the_time(scripted, no_report, flags, tmp_path, monkeypatch):
    _, trained = scripted
    began = time.monotonic()
    monkeypatch.setattr(agenda, "time", type("Clock", (), {"monotonic": lambda: began + 100 * len(trained)}))
    result = shuffledet.ablate(**flags | {"seeds": "auto"}, max_seeds=9, time="1000s", out=tmp_path)
    assert len(trained) == 8 and "is undecided" in result.notes[0]

    shuffledet.ablate(
        resume=tmp_path, time="1s", device="cpu"
    )  # the finished runs tell that no seed would fit
    assert len(list(tmp_path.glob("runs/*/seed-*"))) == 8


@pytest.mark.parametrize(("given", "epochs", "cap"), [({"epochs": None}, 7, 5), ({"epochs": 3}, 3, 12)])
def test_a_time_sizes_the_runs_and_the_cap(
    scripted, no_report, flags, tmp_path, monkeypatch, given, epochs, cap
):
    monkeypatch.setattr("shuffledet.study.ablate.epoch_seconds", lambda *_: 85)
    shuffledet.ablate(**flags | given | {"seeds": "auto"}, time="3h", out=tmp_path)
    study = StudyFolder(tmp_path).read()
    assert ({arm.settings["epochs"] for arm in study.arms}, len(study.seeds)) == ({epochs}, cap)


def test_steps_add_up_and_are_judged_twice(scripted, flags, tmp_path):
    gains, _ = scripted
    names = ["se@p3", "se@p3 + No <mosaic>", "se@p3 + No <mosaic> + eca@1"]
    gains |= dict(zip(names, (0.2, 0.4, 0.2), strict=True))
    result = shuffledet.ablate(**flags | {"variant": None, "seeds": 4}, step=STEPS, out=tmp_path)
    _, *steps = result.variants
    assert [one.name for one in steps] == names and result.comparisons == 5
    assert steps[2].changes == {"attention": "se@p3+eca@1", "mosaic": 0}
    assert [one.verdict for one in steps] == ["better"] * 3
    assert [one.previous and one.previous.verdict for one in steps] == [None, "better", "worse"]
    assert "| step 2 | ✓ | ✓ |  |" in (tmp_path / "report.md").read_text(encoding="utf-8")
    assert "<mosaic>" not in (tmp_path / "report.html").read_text(encoding="utf-8")

    folder = StudyFolder(tmp_path)
    words = shlex.split(repeat.ablate_command(folder.read()).replace("\\\n", ""))
    typed = [value for flag, value in zip(words[2::2], words[3::2], strict=True) if flag == "--step"]
    wanted = read_request(None, {"step": STEPS}).variants
    assert read_request(None, {"step": typed}).variants == read_request(folder.config, {}).variants == wanted
    with pytest.raises(InputError, match="one series of steps"):
        make_plan(read_request(None, {"step": "lr=0.1"}), folder)


def test_the_verdict_goes_by_the_metric_of_the_plan(scripted, no_report, flags, tmp_path):
    scripted[0]["lr=0.1"] = 0.3
    result = shuffledet.ablate(**flags | {"variant": "lr=0.1", "seeds": 4}, metric="map50", out=tmp_path)
    variant = result.variants[1]
    assert variant.verdict == "inconclusive" and variant.metrics["map50"].mean == variant.mean
    assert not any("after the runs" in note for note in result.notes)
    later = shuffledet.compare(tmp_path, metric="map")
    assert (
        later.variants[1].verdict == "better"
        and "The metric, map, was chosen after the runs" in later.notes[0]
    )


def test_two_datasets_share_one_table_and_the_test_split_is_scored(flags, tmp_path):
    data = [toys.write_blobs(tmp_path / name, (8, count), NAMES) for name, count in (("one", 3), ("two", 4))]
    with pytest.raises(InputError, match="test"):
        shuffledet.ablate(**flags | {"data": data}, split="test", out=tmp_path / "study")
    for file in data:
        file.write_text(json.dumps(json.loads(file.read_text()) | {"test": "images/train"}))
    result = shuffledet.ablate(**flags | {"data": data}, split="test", out=tmp_path / "study")
    assert [(part.dataset, part.images, part.confidence) for part in result.datasets] == [
        ("one", 8, 0.975),
        ("two", 8, 0.975),
    ]
    last = result.out / "two/runs/baseline/seed-1/last.safetensors"
    assert result.datasets[1].variants[0].scores[1] == shuffledet.val(last, data[1], split="test").box.map > 0
    rows = csv.DictReader((result.out / "results.csv").read_text(encoding="utf-8").splitlines())
    assert [row["dataset"] for row in rows] == ["one", "one", "two", "two"]
    assert 'href="two/report.html"' in result.report.read_text(encoding="utf-8")
    assert read_request(result.out / "study.yaml", {}).datasets == list(map(str, data))
    with pytest.raises(InputError, match="not the dataset that"):
        shuffledet.compare(result.out / "two", data=data[0])
    with pytest.raises(InputError, match="has 2 datasets"):
        shuffledet.ablate(resume=result.out, data=data[0])


def test_a_baseline_is_reused_and_images_are_decoded_once(finished, no_report, flags, tmp_path, monkeypatch):
    decoded, decode, trained = [], ImageCache._decode, set()
    monkeypatch.setattr(
        ImageCache, "_decode", lambda self, image: decoded.append(image) or decode(self, image)
    )
    flags = flags | {"variant": "mosaic=0", "reuse": finished.out}
    result = shuffledet.ablate(**flags, out=tmp_path / "a", on_progress=lambda now: trained.add(now.name))
    assert trained == {"mosaic=0"} and sorted(decoded) == list(range(8))
    assert result.variants[0].scores == finished.variants[0].scores
    with pytest.raises(InputError, match="no run there has this baseline's"):
        shuffledet.ablate(**flags | {"epochs": 4}, out=tmp_path / "b")


def test_jobs_killed_and_continued_give_the_scores_of_one_process(finished, no_report, flags, tmp_path):
    files = {key: str(flags[key]) for key in ("model", "data")}
    (cfg := tmp_path / "cfg.yaml").write_text(yaml.safe_dump(flags | files | {"jobs": 2, "out": "study"}))
    with subprocess.Popen([*toys.COMMAND, "ablate", "--cfg", cfg], stderr=subprocess.DEVNULL) as process:
        while process.poll() is None and not list(tmp_path.glob("study/runs/*/*/last.safetensors")):
            time.sleep(0.02)
        children = psutil.Process(process.pid).children()
        process.kill()
    assert len(children) == 2 and len(list(tmp_path.glob("study/runs/*/*/result.json"))) < 4
    deadline = time.monotonic() + 120
    while any(child.is_running() and child.status() != psutil.STATUS_ZOMBIE for child in children):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    result = shuffledet.ablate(resume=tmp_path / "study")
    assert [one.scores for one in result.variants] == [one.scores for one in finished.variants]


def test_a_jobs_failure_names_its_run(flags, tmp_path):
    (plugin := tmp_path / "mine.py").write_text(
        "from torch import nn\n"
        "class Mine(nn.Module):\n"
        "    def forward(self, x):\n"
        "        print('chatter')\n"
        "        return x * float('nan') if self.training and x.shape[3] == 8 else x\n"
    )
    with pytest.raises(RunError, match=r"mine@p3, seed \d: .* not finite"):
        shuffledet.ablate(
            **flags | {"variant": None}, attention="mine@p3", plugin=plugin, jobs=2, out=tmp_path / "a"
        )


@pytest.mark.parametrize(
    ("cores", "gigabytes", "runs", "jobs"),
    [(2, 20, 10, 2), (8, 20, 10, 5), (8, 6, 10, 2), (8, 1, 10, 1), (8, 20, 0, 1)],
)
def test_the_default_number_of_jobs(monkeypatch, cores, gigabytes, runs, jobs):
    monkeypatch.setattr(workers.torch, "get_num_threads", lambda: cores)
    monkeypatch.setattr(workers, "free_memory", lambda _: gigabytes * 10**9)
    assert workers.default_jobs(workers.torch.device("cpu"), 10**9, runs) == jobs
