"""Faults that show only across a whole split or dataset."""

from collections import Counter
from pathlib import Path

from shuffledet.data.labels import Entry
from shuffledet.data.survey import Picture, group_copies
from shuffledet.structures import Dataset, Finding


def split_findings(name: str, place: Path, entries: list[Entry], *, read_well: bool) -> list[Finding]:
    findings = []
    if bare := [entry.image.name for entry in entries if entry.file is None]:
        examples = ", ".join(bare[:3]) + (", ..." if len(bare) > 3 else "")
        message = f"{len(bare):,} of {len(entries):,} images have no label file and are background"
        findings.append(Finding("warning", str(place), f"{message}: {examples}"))
    if repeated := [key for key, count in Counter(entry.id for entry in entries).items() if count > 1]:
        message = f"more than one file of the {name} split has the image id {repeated[0]!r}"
        findings.append(Finding("error", str(place), message))
    if read_well and not any(entry.labels for entry in entries):
        sought = next((Path(entry.file).parent for entry in entries if entry.file), place)
        message = f"no image of the {name} split has a labelled object; the labels were read from {sought}"
        findings.append(Finding("warning" if name == "test" else "error", str(place), message))
    return findings


def box_only(entries: list[Entry]) -> list[Finding]:
    """An error for each object that a segmentation model could not learn from."""
    objects = [(entry, label) for entry in entries for label in entry.labels if not label.ignored]
    bare = [(entry, label) for entry, label in objects if label.outline is None]
    message = "this object has only a box, but a segmentation model needs its polygon or mask"
    if len(bare) == len(objects) > 1:
        message = f"this object has only a box, and so have all {len(bare):,}; use a model without -seg"
        bare = bare[:1]
    return [entry.finding("error", label.place, message) for entry, label in bare]


def shared_pictures(dataset: Dataset, pictures: dict[Path, Picture]) -> list[Finding]:
    """A warning for each picture that an earlier split has too, since a score on it measures memory."""
    if len(dataset.splits) < 2:
        return []
    places = [(name, pictures[sample.file]) for name, split in dataset.splits.items() for sample in split]
    by_look = all(picture.thumbnail is not None for _, picture in places)
    if not by_look:  # only files that end alike can be identical, and only those need reading
        splits_with = Counter(tail for _, tail in {(name, picture.tail) for name, picture in places})
        places = [(name, picture) for name, picture in places if splits_with[picture.tail] > 1]
    groups = group_copies([picture for _, picture in places], by_look=by_look)
    findings = []
    same_files: Counter[tuple[str, str]] = Counter()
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
