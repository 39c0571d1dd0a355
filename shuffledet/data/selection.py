"""`--classes`: keeping some of a dataset's classes, and merging others into one."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from shuffledet.data.names import numbered_class, sided_classes
from shuffledet.errors import InputError, shortened, suggest
from shuffledet.logs import log
from shuffledet.structures import Dataset, Groups, Sample

REST = "*"


def choose_groups(choice: str, names: Sequence[str]) -> Groups:
    """Read text such as `person,vehicle=car+truck`. A `*` is all the classes that it does not mention."""
    entries = [_read_entry(entry.strip(), names) for entry in choice.split(",")]
    named = [member for _, members in entries for member in members]
    if twice := [member for member in named if named.count(member) > 1]:
        raise InputError(f"--classes: '{REST if twice[0] is None else twice[0]}' is given twice")
    rest, pairs = [name for name in names if name not in named], []
    for title, members in entries:
        found = [name for member in members for name in (rest if member is None else [member])]
        is_bare_rest = members == [None] and not title
        pairs += [(name, [name]) for name in found] if is_bare_rest else [(title or "+".join(found), found)]
    titles = [title for title, _ in pairs]
    if twice := [title for title in titles if titles.count(title) > 1]:
        raise InputError(
            f"--classes: two classes would be called '{twice[0]}'; to merge them, write NAME=A+B"
        )
    return {title: members for title, members in pairs if members}


def _read_entry(entry: str, names: Sequence[str]) -> tuple[str, list[str | None]]:
    """Its new name, if it has one, and its classes. None stands for the rest."""
    title, _, members = ("", "", entry) if entry in names or "=" not in entry else entry.partition("=")
    words = [members] if members in names else members.split("+")
    return title.strip(), [_find(word.strip(), names) for word in words]


def _find(word: str, names: Sequence[str]) -> str | None:
    if word in names:
        return word
    if (number := numbered_class(word, names)) is not None:
        return names[number]
    if word != REST:
        is_number = word.removeprefix("#").isdecimal()
        advice = f"its numbers end at {len(names) - 1}" if is_number else suggest(word, names)
        raise InputError(f"--classes: the dataset has no class '{word}'; {advice}")
    return None


def recall_groups(saved: Mapping[str, Sequence[str]], names: Sequence[str]) -> Groups:
    """The groups that weights learnt, in a dataset that may lack some classes or have them merged already."""
    members = {title: [name for name in group if name in names] for title, group in saved.items()}
    free = set(names).difference(*members.values())
    return {title: group or [title] for title, group in members.items() if group or title in free}


def regroup(dataset: Dataset, groups: Groups) -> Dataset:
    """With a class for each group. Other objects become background, and every image stays."""
    if not groups or list(groups.items()) == [(name, [name]) for name in dataset.names]:
        return dataset
    place = {name: index for index, name in enumerate(dataset.names)}
    numbers = np.full(len(dataset.names), -1)
    for number, members in enumerate(groups.values()):
        numbers[[place[name] for name in members]] = number
    parts = [title if own == [title] else f"{title} ({shortened(own)})" for title, own in groups.items()]
    dropped = [name for name in dataset.names if numbers[place[name]] < 0]
    log.info(f"the classes are {shortened(parts)}" + f"; left out: {shortened(dropped)}" * bool(dropped))
    return replace(
        dataset,
        names=list(groups),
        category_ids=[dataset.category_ids[place[members[0]]] for members in groups.values()],
        splits={name: [_relabel(s, numbers) for s in samples] for name, samples in dataset.splits.items()},
        groups=groups,
        whole=dataset,
    )


def with_classes(dataset: Dataset, choice: str | None) -> Dataset:
    return dataset if choice is None else regroup(dataset, choose_groups(choice, dataset.names))


def _relabel(sample: Sample, numbers: np.ndarray) -> Sample:
    classes, rows = numbers[sample.classes], []
    first: dict[tuple[object, ...], int] = {}  # one box that is labelled as two merged classes is one object
    for row in np.flatnonzero(classes >= 0).tolist():
        key = classes[row], sample.ignored[row], sample.boxes[row].tobytes()
        if first.setdefault(key, sample.classes[row]) == sample.classes[row]:
            rows.append(row)
    outlines = [sample.outlines[row] for row in rows] if sample.outlines else []
    return replace(
        sample,
        **{column: getattr(sample, column)[rows] for column in ("boxes", "areas", "ignored", "crowd")},
        classes=classes[rows],
        outlines=outlines if any(outlines) else None,
        region_rows=sum(row >= len(classes) - sample.region_rows for row in rows),
    )


def parted_from_mirror_image(dataset: Dataset) -> list[str]:
    """Classes that a mirror falsifies, though their groups' names may not show it: left_hand without right_hand."""
    sided = set(sided_classes(dataset.whole.names)) if dataset.whole else set()
    return [
        name
        for members in (dataset.groups or {}).values()
        for name in members
        if name in sided and (len(members) == 1 or name not in sided_classes(members))
    ]
