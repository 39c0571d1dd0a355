"""Loading a dataset: find its files, read the labels, look at the images, and apply the rules."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from shuffledet.data import coco, pairing
from shuffledet.data.labels import Entry, make_sample
from shuffledet.data.layout import Layout, find_layout
from shuffledet.data.names import category_ids, class_names, mirror_pairs
from shuffledet.data.paths import SPLIT_WORDS, absolute
from shuffledet.data.shapes import shapes_folder
from shuffledet.data.split import draw_split, read_saved_split, save_split
from shuffledet.data.survey import Picture, group_copies, is_small, survey
from shuffledet.errors import InputError
from shuffledet.files import FileError
from shuffledet.structures import Dataset, Finding

__all__ = ["load_dataset", "mirror_pairs", "read_dataset", "save_split"]

MOST_ERRORS_SHOWN = 30
SPLIT_ORDER = ("train", "val", "test")


def load_dataset(
    data: str | Path, splits: Sequence[str] | None = None, *, pixels: bool = True, masks: bool = False
) -> Dataset:
    """The splits asked for, or all that exist. Raises one InputError that lists every error.

    Without `pixels`, an image need not exist if its labels record its size. With `masks`, every object that
    is trained on needs an outline. The split `all` is every image of the dataset.
    """
    dataset = read_dataset(data, splits, pixels=pixels, masks=masks)
    errors = [str(finding) for finding in dataset.findings if finding.severity == "error"]
    if len(errors) == 1:
        raise InputError(errors[0])
    if errors:
        lines = [f"{data} has {len(errors):,} errors:", *errors[:MOST_ERRORS_SHOWN]]
        if len(errors) > MOST_ERRORS_SHOWN:
            lines.append(
                f"and {len(errors) - MOST_ERRORS_SHOWN:,} more; `shuffledet check --json` lists them"
            )
        raise InputError("\n  ".join(lines))
    return dataset


def read_dataset(
    data: str | Path,
    splits: Sequence[str] | None = None,
    *,
    pixels: bool = True,
    masks: bool = False,
    decode_all: bool = False,
) -> Dataset:
    """As `load_dataset`, but errors are among the findings, beside whatever could be read."""
    is_builtin = str(data) == "shapes"
    path = shapes_folder() if is_builtin else absolute(data)
    dataset = Dataset("shapes" if is_builtin else str(path), [], [], {})
    asked = {name: SPLIT_WORDS.get(name.lower(), name) for name in splits or ()}
    try:
        saved = read_saved_split(path)
        if saved:
            path, dataset.source = saved[0], str(saved[0])
        whole_as = next(iter(asked.values())) if len(asked) == 1 and not saved else None
        layout = find_layout(path, dataset.findings, whole_as)
        can_draw = (
            "train" in layout.splits
            and "val" not in layout.splits | layout.missing
            and not (whole_as and path.suffix.lower() == ".json")
        )
        needed = _needed(layout, set(asked.values()), can_draw or bool(saved), dataset.findings)
        entries = _read_labels(dataset, layout, needed, pixels)
        pictures = _make_samples(dataset, entries, pixels, decode_all)
        if masks:
            dataset.findings += _box_only(entries)
        if "train" in entries and saved:
            _apply_saved_split(dataset, absolute(data), saved[1])
        elif "train" in entries and can_draw and whole_as != "all":
            _draw(dataset, pictures, required=bool(asked))
        if pixels:
            dataset.findings += _shared_pictures(dataset, pictures)
    except FileError as error:
        dataset.findings.append(error.finding)
    dataset.findings = list(dict.fromkeys(dataset.findings))  # splits may share files
    found = {name: dataset.splits[name] for name in SPLIT_ORDER if name in dataset.splits}
    found.setdefault("all", dataset.splits.get("all") or [s for split in found.values() for s in split])
    keys = asked or {name: name for name in found if name != "all"}
    dataset.splits = {key: found.get(name, []) for key, name in keys.items()}
    return dataset


def _needed(layout: Layout, asked: set[str], val_is_drawn: bool, findings: list[Finding]) -> list[str]:
    """The splits on disk that must be read to give those asked for."""
    if not asked or "all" in asked:
        for name, error in layout.missing.items():
            # Exports often name a test split that they do not hold.
            severity: Literal["error", "warning"] = "warning" if name == "test" else "error"
            findings.append(Finding(severity, error.finding.file, error.finding.message))
        return list(layout.splits)
    if val_is_drawn and "val" in asked:
        asked = asked - {"val"} | {"train"}
    for name in sorted(asked - layout.splits.keys()):
        known = ", ".join(layout.splits) or "none"
        error = layout.missing.get(name) or FileError(layout.file, f"has no '{name}' split; it has {known}")
        findings.append(error.finding)
    return [name for name in layout.splits if name in asked]


def _read_labels(dataset: Dataset, layout: Layout, needed: list[str], pixels: bool) -> dict[str, list[Entry]]:
    """The entries of each needed split. Also settles the dataset's classes."""
    entries: dict[str, list[Entry]] = {}
    categories: list[dict[int, str]] = []
    # A split that is not needed still has a say in the classes, unless they are declared. It goes first
    # so that the ids of a needed one prevail, and its faults are not this caller's concern.
    for name in sorted(layout.splits, key=lambda name: (name in needed, name == "val")):
        findings = dataset.findings if name in needed else []
        coco_files = [place for place in layout.splits[name] if place.suffix.lower() == ".json"]
        others = [place for place in layout.splits[name] if place not in coco_files]
        entries[name] = []
        try:
            for file in coco_files:
                if name in needed:
                    found, names = coco.read(file, findings, pixels=pixels)
                    entries[name] += found
                    categories.append(names)
                elif layout.names is None:
                    categories.append(coco.peek_names(file))
            if others and (name in needed or layout.names is None):
                entries[name] += pairing.read(others, layout.root, findings, has_names=bool(layout.names))
            findings += _split_findings(name, layout.splits[name][0], entries[name], findings)
        except FileError as error:
            findings.append(error.finding)
    everything = (entry for split in entries.values() for entry in split)
    dataset.names = class_names(layout, categories, everything, dataset.findings)
    dataset.category_ids = category_ids(dataset.names, categories)
    return {name: entries[name] for name in needed}


def _split_findings(name: str, place: Path, entries: list[Entry], earlier: list[Finding]) -> list[Finding]:
    findings = []
    if bare := [entry.image.name for entry in entries if entry.file is None]:
        examples = ", ".join(bare[:3]) + (", ..." if len(bare) > 3 else "")
        message = (
            f"{len(bare):,} of {len(entries):,} images have no label file and count as background: {examples}"
        )
        findings.append(Finding("warning", str(place), message))
    if len({entry.id for entry in entries}) < len(entries):
        findings.append(Finding("error", str(place), f"the files of the {name} split repeat image ids"))
    if not any(entry.labels for entry in entries) and not any(f.severity == "error" for f in earlier):
        sought = next((Path(entry.file).parent for entry in entries if entry.file), place)
        message = f"no image of the {name} split has a labelled object; the labels were read from {sought}"
        findings.append(Finding("warning" if name == "test" else "error", str(place), message))
    return findings


def _make_samples(
    dataset: Dataset, entries: dict[str, list[Entry]], pixels: bool, decode_all: bool
) -> dict[Path, Picture]:
    classes: dict[int | str, int] = {name: index for index, name in enumerate(dataset.names)}
    classes |= {index: index for index in range(len(dataset.names))}
    pictures = {}
    for name, split in entries.items():
        files = [entry.image for entry in split]
        dataset.splits[name] = samples = []
        for entry, picture in zip(split, survey(files, decode=decode_all or is_small(files)), strict=True):
            if isinstance(picture, Picture):
                pictures[entry.image] = picture
                samples.append(
                    make_sample(entry, picture.size, picture.orientation, classes, dataset.findings)
                )
            elif entry.size and not pixels:
                samples.append(make_sample(entry, entry.size, 1, classes, dataset.findings))
            else:
                dataset.findings.append(picture)
    return pictures


def _box_only(entries: dict[str, list[Entry]]) -> list[Finding]:
    pairs = [
        (e, label) for split in entries.values() for e in split for label in e.labels if not label.ignored
    ]
    bare = [(entry, label) for entry, label in pairs if label.outline is None]
    if len(bare) == len(pairs) > 1:
        message = f"this object and all {len(bare) - 1:,} others have only a box; use a model without -seg"
        return [bare[0][0].finding("error", bare[0][1].place, message)]
    message = "this object has only a box, but a segmentation model needs its polygon or mask"
    return [entry.finding("error", label.place, message) for entry, label in bare]


def _draw(dataset: Dataset, pictures: dict[Path, Picture], *, required: bool) -> None:
    samples = dataset.splits["train"]
    if len(samples) < 2:
        if required and not any(finding.severity == "error" for finding in dataset.findings):
            raise FileError(dataset.source, "has no val split, and too few images to draw one")
        return
    files = [sample.file for sample in samples]
    groups = list(range(len(samples)))
    if all(file in pictures for file in files):
        # Not "whenever there are thumbnails": `check` must draw the split that `train` does.
        copies = group_copies([pictures[file] for file in files], by_look=is_small(files))
        groups = copies if len(set(copies)) > 1 else groups
    dataset.splits |= draw_split(samples, groups)
    dataset.drawn_split = True
    message = f"has no val split, so {len(dataset.splits['val']):,} of its {len(samples):,} images were drawn as one"
    dataset.findings.append(Finding("note", dataset.source, message))


def _apply_saved_split(dataset: Dataset, file: Path, ids: dict[str, list[int | str]]) -> None:
    by_id = {sample.id: sample for sample in dataset.splits["train"]}
    for name, keys in ids.items():
        if gone := [key for key in keys if key not in by_id]:
            message = f"{len(gone):,} {name} images, such as '{gone[0]}', are no longer in {dataset.source}"
            dataset.findings.append(Finding("error", str(file), message))
        dataset.splits[name] = [by_id.pop(key) for key in dict.fromkeys(keys) if key in by_id]
    if by_id:
        message = f"{len(by_id):,} images were added to {dataset.source} since this split was drawn; not used"
        dataset.findings.append(Finding("warning", str(file), message))
    dataset.drawn_split = True


def _shared_pictures(dataset: Dataset, pictures: dict[Path, Picture]) -> list[Finding]:
    """A warning for each picture that an earlier split has too: scores on it measure memory."""
    names = [name for name in SPLIT_ORDER if name in dataset.splits]
    if len(names) < 2:
        return []
    places = [(name, pictures[sample.file]) for name in names for sample in dataset.splits[name]]
    by_look = all(picture.thumbnail is not None for _, picture in places)
    groups = group_copies([picture for _, picture in places], by_look=by_look)
    findings, same_files = [], Counter[tuple[str, str]]()
    split_of_file: dict[Path, str] = {}
    first: dict[int, tuple[str, Picture]] = {}
    for group, (name, picture) in zip(groups, places, strict=True):
        other_name, other = first.setdefault(group, (name, picture))
        if (earlier := split_of_file.setdefault(picture.file, name)) != name:
            same_files[earlier, name] += 1
        elif other_name != name:
            message = f"this {name} picture is also in {other_name}, as {other.file}"
            findings.append(Finding("warning", str(picture.file), message))
    for (earlier, name), count in same_files.items():
        message = f"{count:,} image files are in both {earlier} and {name}, so {name} scores will be too high"
        findings.append(Finding("warning", dataset.source, message))
    return findings
