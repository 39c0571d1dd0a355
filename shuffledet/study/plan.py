"""Turns a request into a study, or adds it to a saved one. Every arm is tried before any is trained."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import saved_tensors_hooks

from shuffledet.data.dataset import load_dataset
from shuffledet.data.selection import with_classes
from shuffledet.data.splits.saved import SavedSplit
from shuffledet.errors import InputError
from shuffledet.hardware import autocast
from shuffledet.logs import log
from shuffledet.metrics.matching import AREA_RANGES, SMALL
from shuffledet.model.plugins import load_plugins
from shuffledet.settings.config import require_plugins
from shuffledet.settings.paths import portable
from shuffledet.settings.schema import Role, keys, make_settings
from shuffledet.study.folder import Arm, Study, StudyFolder, folder_name
from shuffledet.study.identity import identify
from shuffledet.study.request import (
    DEFAULT_CAP,
    DEFAULT_SEEDS,
    Options,
    Request,
    Variant,
    without,
)
from shuffledet.training.prepare import Job, fingerprint, freeze, prepare
from shuffledet.weights.loading import is_weights

BASELINE = Variant("baseline", {})
DEFAULT_VARIANT = Variant("shuffle", {"attention": "shuffle"})
# A lone run may change its number format midway. In a study that would be taken for a variant's effect.
FREE = keys(Role.CIRCUMSTANCE) - {"precision"}
MOVABLE = FREE | keys(Role.CONTENT)  # these may read differently when a study is continued
CURVE_POINTS = 8  # at least, where a run has as many epochs


class Trial(NamedTuple):
    arm: Arm
    job: Job
    memory: int  # the bytes that a run of it needs, roughly


class Plan(NamedTuple):
    study: Study
    memory: int  # of its largest run


def make_plan(request: Request, folder: StudyFolder, datasets: int = 1) -> Plan:
    """`datasets` is the number in the whole study, of which this is one."""
    saved = folder.read()
    if saved is None and folder.path.is_dir() and any(folder.path.glob("[!.]*")):
        raise InputError(f"{folder.path} holds other files, and no study; choose another --out")
    # An arm with nothing trained yet may still be corrected, or left out.
    begun = [arm for arm in saved.arms if folder.has_begun(arm, saved.seeds)] if saved else []
    if saved:
        require_plugins(folder.plan, saved.settings["plugin"], request.settings.get("plugin"))
    settings = _shared_settings(request, saved)
    if saved and begun:
        settings = _keep_settings(settings, saved, folder)

    arms: list[Arm] = []
    choices = _choices(request.options, saved, settings["seed"], datasets)
    drawn, first_data, memory = folder.drawn_split() or request.drawn, "", 0
    for variant in _variants(request, begun if request.variants or not saved else saved.arms):
        old = next((arm for arm in begun if arm.name == variant.name), None)
        arm, job, needed = _try_arm(variant, settings, old, [*arms, *begun], drawn)
        if not arms:
            _check_scorable(job, choices["metric"], choices["split"])
        data, memory = fingerprint(job.dataset), max(memory, needed)
        if data != (first_data := first_data or data):
            raise InputError(f"the weights of '{arm.name}' were trained on another split than the baseline's")
        if saved and begun and data != saved.data:
            raise _refusal(folder, f"the dataset {settings['data']} is not as it was")
        _admit(arm, arms)
        for subject, digest in old.identity.items() if old else ():
            if arm.identity.get(subject) != digest:
                raise _refusal(folder, f"the {subject} of '{arm.name}' changed")
        if settings["precision"] == "auto":  # so that it stays the same on another machine
            settings["precision"] = arm.settings["precision"]
    if len(arms) < 2:
        raise InputError("no variant differs from the baseline; give an --attention or a --variant")

    study = Study(data=data, settings=settings, arms=arms, **choices)
    return Plan(_continued(study, saved, begun, folder) if saved else study, memory)


def _choices(asked: Options, saved: Study | None, first_seed: int, datasets: int) -> dict[str, Any]:
    """How it is judged: as asked, else as saved, else by default. A saved study keeps its kind of interval."""
    auto = asked.seeds == "auto" if asked.seeds else bool(saved and saved.auto)
    if asked.max_seeds and not auto:
        raise InputError("--max-seeds goes with --seeds auto")
    before = len(saved.seeds) if saved and saved.auto == auto else None
    count = asked.max_seeds or before or DEFAULT_CAP if auto else asked.seeds or before or DEFAULT_SEEDS
    seeds = list(range(first_seed, first_seed + int(count)))
    make_settings({"seed": seeds[-1]})
    chosen = asked.judging(saved)
    datasets = max(datasets, saved.datasets if saved else 1)
    return chosen | {
        "seeds": seeds,
        "auto": auto,
        "paired": bool(saved and saved.paired),
        "datasets": datasets,
    }


def _check_scorable(job: Job, metric: str, split: str) -> None:
    """Now, and not after hours of training."""
    data = str(job.settings.data)
    dataset = (
        job.dataset if split == "val" else with_classes(load_dataset(data, [split]), job.settings.classes)
    )
    samples = dataset.splits[split]
    if all(sample.ignored.all() for sample in samples):
        raise InputError(f"--split {split}: the {split} images of {data} have no labelled object to score")
    largest = AREA_RANGES[SMALL, 1]
    if metric == "map_small" and not any((s.areas[~s.ignored] <= largest).any() for s in samples):
        raise InputError(f"--metric map_small: no object in the {split} split of {data} is under 32 × 32 px")


def _anchored(values: Mapping[str, Any]) -> dict[str, Any]:
    return portable(make_settings(values))


def _shared_settings(request: Request, saved: Study | None) -> dict[str, Any]:
    if saved is None:
        return _anchored(request.settings)
    settings = _anchored(saved.settings | request.settings)
    if "," in settings["device"] and "device" not in request.settings:
        settings["device"] = "auto"  # only a typed --device 0,1 starts a process for each
    return settings


def _keep_settings(settings: dict[str, Any], saved: Study, folder: StudyFolder) -> dict[str, Any]:
    """The saved settings, in today's circumstances."""
    kept = without(_anchored(saved.settings), MOVABLE)
    for key, before in kept.items():
        chosen = saved.arms[0].settings.get(key, before)
        if settings[key] not in (before, chosen, "auto"):
            raise _refusal(folder, f"its {key} is {chosen}, not {settings[key]}")
    return settings | kept


def _variants(request: Request, kept: Sequence[Arm]) -> list[Variant]:
    """The baseline, the arms that stay, and then the new ones."""

    def essence(variant: Variant) -> tuple[str, dict[str, Any]]:
        return variant.name, without(variant.changes, keys(Role.CONTENT))

    asked = request.variants or ([] if kept else [DEFAULT_VARIANT])
    variants = [BASELINE]
    for old in (Variant(arm.name, arm.changes, arm.steps) for arm in kept if arm.changes):
        # One that is asked for again is taken as it is given now, since its files may have moved.
        variants.append(next((variant for variant in asked if essence(variant) == essence(old)), old))
    variants += [variant for variant in asked if variant not in variants]
    chain = [variant.steps for variant in variants if variant.steps]
    if any(steps != chain[-1][:count] for count, steps in enumerate(chain, start=1)):
        raise InputError(
            "a study has one series of steps; to add to it, give its steps again, and then the new ones"
        )
    return variants


def _admit(arm: Arm, arms: list[Arm]) -> None:
    own = experiment(arm.identity, arm.settings)
    if twin := next((other for other in arms if experiment(other.identity, other.settings) == own), None):
        if arm.steps:
            raise InputError(f"the step '{arm.steps[-1]}' makes the same experiment as '{twin.name}'")
        log.info(f"'{arm.name}' is the same experiment as '{twin.name}', so it is not trained twice")
    elif any(other.name == arm.name for other in arms):
        raise InputError(f"two different variants are called '{arm.name}'; give one a name=NAME")
    else:
        arms.append(arm)


def _try_arm(
    variant: Variant,
    settings: Mapping[str, Any],
    old: Arm | None,
    others: Sequence[Arm],
    drawn: SavedSplit | None,
) -> Trial:
    anchored = _anchored(variant.changes)
    changes = {key: anchored[key] for key in variant.changes}
    values = dict(settings)
    if old:  # what was once chosen for it stays chosen
        values |= without(old.settings, MOVABLE)
    else:
        values["plugin_rows"] = "auto"
    if "model" in changes and not is_weights(changes["model"] or "") and is_weights(settings["model"] or ""):
        values["weights"] = settings["weights"] or settings["model"]  # or it alone would start untrained
    try:
        job = prepare(make_settings(values | changes), load_plugins(values["plugin"]), drawn)
        freeze(job)
        memory = _rehearse(job)
    except InputError as error:
        raise InputError(f"variant '{variant.name}': {error}" if changes else str(error)) from error
    chosen = job.settings.model_dump()
    if values["val_every"] is None:
        chosen["val_every"] = min(job.settings.val_every, max(job.settings.epochs // CURVE_POINTS, 1))
    arm = Arm(
        name=variant.name,
        folder=old.folder if old else folder_name(variant.name, [other.folder for other in others]),
        changes=changes,
        settings=_anchored(chosen),
        steps=variant.steps,
        identity=identify(job.settings, job.model.network, job.blocks),
    )
    return Trial(arm, job, memory)


def _rehearse(job: Job) -> int:
    """A module that builds may still fail on a batch, on a map that is not square, or going backward.
    Returns the bytes of a run's maps and images."""
    network, saved = job.model.network.to(job.device), {}
    images = torch.zeros(2, 3, 2 * network.stride, 3 * network.stride, device=job.device)

    def weigh(x: torch.Tensor) -> torch.Tensor:
        saved[x.data_ptr()] = x.nbytes if x.shape[:1] == images.shape[:1] else 0
        return x.detach()

    try:
        with autocast(job.device, job.settings.precision), saved_tensors_hooks(weigh, lambda x: x):
            output = network(images.contiguous(memory_format=torch.channels_last))
        output.class_logits.sum().backward()
    except Exception as error:  # the user's own code may raise anything
        cause = str(error).partition("\n")[0]
        raise InputError(f"a trial training step failed: {type(error).__name__}: {cause}") from error
    maps = (
        2 * job.settings.batch * sum(saved.values()) // images[:, 0].numel()
    )  # and as much for their gradients
    weights = 12 * sum(parameter.nbytes for parameter in network.parameters())
    return weights + job.model.imgsz**2 * (maps + 4 * sum(map(len, job.dataset.splits.values())))


def experiment(identity: Mapping[str, str], settings: Mapping[str, Any]) -> tuple[object, ...]:
    """Equal for runs that differ only in their seed and their circumstances."""
    return identity, without(settings, keys(Role.COMMON) | keys(Role.CONTENT))


def _continued(study: Study, saved: Study, begun: Sequence[Arm], folder: StudyFolder) -> Study:
    """Finished seeds are never dropped, and a change of plan is put on record."""
    finished = [s for s in saved.seeds if any(folder.run(arm, s).result.exists() for arm in begun[1:])]
    if finished and finished[-1] not in study.seeds:
        raise InputError(
            f"{folder.path} has finished runs of {len(finished)} seeds, and leaving some out would be "
            f"picking; give --seeds {len(finished)} or more"
        )
    study.earlier, study.machines, study.jobs = list(saved.earlier), list(saved.machines), saved.jobs
    if finished and (before := saved.stage(len(finished))) != study.stage(len(finished)):
        study.earlier.append(before)
    return study


def _refusal(folder: StudyFolder, cause: str) -> InputError:
    return InputError(
        f"{folder.path} holds a study that this one cannot be mixed with: {cause}. "
        "Put that back, or choose another --out"
    )
