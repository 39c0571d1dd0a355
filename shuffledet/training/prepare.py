"""Before the first step: the data is read, the model is built, and every open setting is chosen."""

import hashlib
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import torch
from torch import nn

from shuffledet.data.batches.letterbox import usable_imgsz
from shuffledet.data.checks.sizes import size_findings
from shuffledet.data.dataset import load_dataset
from shuffledet.data.names import sided_classes
from shuffledet.data.selection import parted_from_mirror_image, with_classes
from shuffledet.data.splits.saved import SavedSplit, saved_with
from shuffledet.errors import InputError
from shuffledet.hardware import pick_device, pick_precision
from shuffledet.logs import log, report_findings
from shuffledet.model.backbones import Pretrained
from shuffledet.model.graft import graft
from shuffledet.model.heads.outputs import BINS
from shuffledet.model.heads.predictions import Predictions
from shuffledet.model.heads.segment import Segment
from shuffledet.model.heads.yoloe import YOLOEDetect
from shuffledet.model.network import Network
from shuffledet.model.own import initialise_own_biases, loaded_parameters
from shuffledet.model.registry import BLOCKS, Blocks
from shuffledet.model.spec import ModelSpec, read_spec
from shuffledet.objective.box_losses import own_loss
from shuffledet.settings.paths import anchored
from shuffledet.settings.schema import Resolved, Settings
from shuffledet.structures import Dataset
from shuffledet.training.defaults import Start, choose_defaults, usual_size
from shuffledet.training.reuse import reused
from shuffledet.training.teacher import Teacher, open_teacher
from shuffledet.weights.checkpoint import Model
from shuffledet.weights.loading import check_scale, is_weights, load_weights, vary
from shuffledet.weights.pretrained import load_pretrained
from shuffledet.weights.text import DEFAULT_ENCODER, class_embeddings
from shuffledet.weights.transfer import Transfer


@dataclass
class Job:
    settings: Resolved
    dataset: Dataset
    model: Model
    device: torch.device
    fresh: list[str]  # the parameters that start untrained
    start: Start = "scratch"
    knows_a_class: bool = False  # whether the starting weights are worth scoring
    teacher: Teacher | None = None
    blocks: Blocks = field(default_factory=BLOCKS.copy)


def prepare(settings: Settings, blocks: Blocks = BLOCKS, drawn: SavedSplit | None = None) -> Job:
    """`drawn` is a split to keep to. Else the starting weights' own is extended, so that val stays unseen."""
    if settings.data is None:
        raise InputError(
            "--data is missing: give a dataset's YAML, folder or COCO JSON, or `shapes` to try things out"
        )
    device = pick_device(settings.device)
    source, spec = _starting_point(settings, blocks)
    start = source and (settings.weights or settings.model)
    kept = drawn or next(filter(None, (saved_with(run) for run in (start, settings.teacher) if run)), None)
    dataset = read_data(settings, has_head(spec, blocks, Segment), kept, extend=not drawn)
    if settings.nc not in (None, len(dataset.names)):
        raise InputError(f"--nc {settings.nc} was given, but the dataset has {len(dataset.names)} classes")

    spec = vary(spec, len(dataset.names), settings.attention, settings.backbone, blocks)
    network = _build(spec, settings, dataset.names, source, blocks)
    imgsz = settings.imgsz if settings.imgsz is not None else source.imgsz if source else 640
    model = Model(network, dataset.names, usable_imgsz(imgsz, network.stride), settings.pixels)
    model.groups = dataset.groups
    samples, strides = dataset.splits["train"], network.head.strides
    model.photo_side = int(np.median([max(sample.width, sample.height) for sample in samples]))
    report_findings(size_findings(samples, model.imgsz, 2 * (BINS - 1) * max(strides)))

    own_loss(settings.box_loss, blocks)  # refused now, if it is unknown
    fresh, start_kind, knows_a_class = _fill(model, source, dataset, settings, blocks)
    teacher = open_teacher(settings, dataset, model, blocks)
    resolved = settle(settings, dataset, model, start_kind, teacher)
    return Job(resolved, dataset, model, device, fresh, start_kind, knows_a_class, teacher, blocks)


def _fill(
    model: Model, source: Model | None, dataset: Dataset, settings: Settings, blocks: Blocks
) -> tuple[list[str], Start, bool]:
    """Give the network its starting values. Returns the parameters that stay untrained, what kind of start that
    is, and whether the network knows any of the classes."""
    network, samples, names = model.network, dataset.splits["train"], dataset.names
    objects = np.bincount(np.concatenate([s.classes[~s.ignored] for s in samples]), minlength=len(names))
    cells = len(samples) * sum((model.imgsz // stride) ** 2 for stride in network.head.strides)
    share = torch.from_numpy(2 * (objects + 1) / cells).clamp(max=0.1)
    network.head.initialise_biases(share)
    if by_code := loaded_parameters(network, settings.seed, blocks):
        log.info(f"{network.spec.name} comes with trained weights, so it is fine-tuned")
    if has_own_head := isinstance(network.head, Predictions):
        initialise_own_biases(network, share, keep=by_code)

    fresh = [name for name, _ in network.named_parameters()]
    if source:
        transfer = Transfer(source, model)
        log.info(f"{settings.weights or settings.model}: {transfer}")
        fresh = sorted(transfer.fresh)
    pretrained = _load_backbones(network, settings.backbone, fresh) | by_code
    fresh = [name for name in fresh if name not in pretrained]

    # A head of the user's own knows its classes by their places alone.
    if source:
        known = source.names == names if has_own_head else np.mean([name in source.names for name in names])
        refining = known > 0.5 and source.network.spec.rows == network.spec.rows
        return fresh, "refining" if refining else "weights", bool(known)
    if pretrained and has_own_head:
        return fresh, "weights", _trainable(network) <= by_code
    return fresh, "scratch" if not pretrained else "vit" if network.has_vit else "backbone", False


def _trainable(network: Network) -> set[str]:
    return {name for name, parameter in network.named_parameters() if parameter.requires_grad}


def _load_backbones(network: Network, backbone: str | None, fresh: list[str]) -> set[str]:
    """Fill those that no starting weights have filled. Returns the names of their parameters."""
    loaded: set[str] = set()
    for prefix, block in network.named_modules():
        if isinstance(block, Pretrained):
            parameters = dict(block.named_parameters(prefix))
            if parameters.keys() & fresh:
                load_pretrained(block, backbone)
                loaded |= parameters.keys()
    return loaded


def _starting_point(settings: Settings, blocks: Blocks) -> tuple[Model | None, ModelSpec]:
    """The weights to start from, if any, and the network to train."""
    source = load_weights(settings.weights, blocks) if settings.weights else None
    if settings.model and is_weights(settings.model):
        named = load_weights(settings.model, blocks)
        check_scale(named, settings.scale)
        return source or named, named.network.spec
    if source and not settings.model:
        check_scale(source, settings.scale)
        return source, source.network.spec
    spec = read_spec(settings.model or "yolo11n", settings.scale)
    if settings.class_branch == "by-rows":
        spec = replace(spec, depthwise=has_c3k2(spec))
    if settings.plugin_rows == "attention" and any(
        blocks.get(row.block, BLOCKS["Conv"]).files for row in spec.rows
    ):
        spec = replace(spec, undeclared_kind="attention")
    if source and (own := source.network.spec.backbone) and not settings.backbone:
        spec = graft(spec, own, blocks)
    if source and source.network.spec.rows[:-1] == spec.rows[:-1]:  # then its attention has the same places
        spec = replace(spec, attention=source.network.spec.attention)
    return source, spec


def has_c3k2(spec: ModelSpec) -> bool:
    return any(row.block == "C3k2" for row in spec.rows)


def has_head(spec: ModelSpec, blocks: Blocks, kind: type) -> bool:
    head = blocks[spec.rows[-1].block].module if spec.rows[-1].block in blocks else None
    return isinstance(head, type) and issubclass(head, kind)


def _build(
    spec: ModelSpec, settings: Settings, names: list[str], source: Model | None, blocks: Blocks
) -> Network:
    head = spec.rows[-1]
    reads_text = has_head(spec, blocks, YOLOEDetect)
    if source:
        # The class branch's width follows the class count, but what it knows can only be kept at its own width.
        kept = reads_text or set(source.names) & set(names)
        spec = replace(spec, class_width=source.network.head.class_width if kept else None)
        trained = source.network.spec  # whatever --model says, the weights need the forms that they learnt in
        spec = replace(spec, sppf_activation=trained.sppf_activation)
        if trained.depthwise != has_c3k2(trained):
            spec = replace(spec, depthwise=trained.depthwise)
    if not reads_text:
        if settings.encoder or settings.wordings:
            raise InputError(
                "--encoder and --wordings need a model with a YOLOEDetect head, such as yoloe-11n"
            )
        return Network(spec, settings.seed, blocks)

    encoder = anchored(settings.encoder) or (source and source.network.spec.encoder) or DEFAULT_ENCODER
    embeddings = class_embeddings(names, settings.wordings, encoder, source)
    _, wordings, width = embeddings.shape
    rows = [*spec.rows[:-1], replace(head, args=["nc", width, *head.args[2:]])]
    network = Network(replace(spec, rows=rows, encoder=encoder, wordings=wordings), settings.seed, blocks)
    network.head.get_buffer("embeddings").copy_(embeddings)
    return network


def read_data(settings: Settings, masks: bool, drawn: SavedSplit | None, extend: bool = False) -> Dataset:
    load = partial(
        load_dataset, str(settings.data), ["train", "val"], masks=masks, drawn=drawn, extend=extend
    )
    whole = reused("dataset", (load.args, load.keywords), load)
    report_findings(whole.findings)
    dataset = with_classes(whole, settings.classes)
    if dataset is not whole and all(sample.ignored.all() for sample in dataset.splits["train"]):
        raise InputError(f"--classes {settings.classes} leaves no object in the training images")
    return dataset


def settle(
    settings: Settings, dataset: Dataset, model: Model, start: Start, teacher: Teacher | None
) -> Resolved:
    facts: dict[str, object] = {
        "model": settings.model or (None if settings.weights else "yolo11n"),
        "attention": model.network.spec.attention,
        "encoder": model.network.spec.encoder,
        "imgsz": model.imgsz,
        "precision": pick_precision(settings.precision, pick_device(settings.device)),
    }
    if settings.box_loss.lower() == "nwd" and not settings.nwd_size:
        facts["nwd_size"] = usual_size(dataset, model.imgsz)
    if settings.mirror is None and parted_from_mirror_image(dataset) and not sided_classes(dataset.names):
        log.info(
            "mirroring is off, since it would falsify a class that is kept; --set mirror=0.5 turns it on"
        )
        facts["mirror"] = 0.0
    return Resolved.model_validate(
        dict(settings)
        | choose_defaults(
            settings, dataset, start, model.network.has_vit, len(teacher.files) if teacher else 0
        )
        | facts
    )


def freeze(job: Job) -> None:
    """Hold the first rows still: their weights, and their norm statistics too. Fresh attention still learns."""
    network, rows = job.model.network, job.settings.freeze.lower()
    named = {"none": 0, "backbone": network.spec.backbone_rows}
    count = int(rows) if rows.isdecimal() else named.get(rows, -1)
    if not 0 <= count < len(network.rows):
        raise InputError(
            f"--freeze {rows}: give `backbone`, or a number of rows up to {len(network.rows) - 1}"
        )
    fresh = set(map(network.get_parameter, job.fresh))
    for number, added, module in network.stages():
        is_attention = added or network.kinds[number] == "attention"
        if number < count and not (is_attention and fresh.intersection(module.parameters())):
            module.eval().requires_grad_(False)
    if not _trainable(network):
        raise InputError(f"--freeze {rows} leaves nothing of {network.spec.name} to train")
    for module in network.modules() if job.settings.freeze_norms else ():
        if isinstance(module, nn.BatchNorm2d) and module.weight not in fresh:
            module.eval()


def fingerprint(dataset: Dataset) -> str:
    """Changes when the classes, the splits or any label does, but not when the dataset moves."""
    digest = hashlib.sha256(repr(dataset.names).encode())
    for samples in (dataset.splits["train"], dataset.splits["val"]):
        digest.update(
            repr([(s.id, s.width, s.height, len(s.boxes), s.file.stat().st_size) for s in samples]).encode()
        )
        for part in ("boxes", "classes", "areas", "ignored"):
            digest.update(np.concatenate([getattr(s, part) for s in samples], dtype=float).round(2).tobytes())
    return digest.hexdigest()[:16]
