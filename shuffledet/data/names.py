"""The list of classes, the same whichever splits are read, and what the names say about mirroring."""

import itertools
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence

from shuffledet.data.labels import ANY_CLASS, Entry
from shuffledet.data.locating.layout import Layout
from shuffledet.structures import Finding

OPPOSITES = {"left": "right", "l": "r", "lh": "rh", "cw": "ccw", "clockwise": "counterclockwise", "左": "右"}
SPELLED = re.compile(
    "zero|one|two|three|four|five|six|seven|eight|nine|plus|minus|slash|backslash|(less|greater)( than)?"
)
PREFIXED = re.compile(r"(letter|digit|char|character|number|num|sign|symbol) (\w)|(\w) (letter|digit|sign)")
POINTING = {"arrow", "turn", "keep", "curve", "bend", "go", "转"}


def class_names(
    layout: Layout, categories: Sequence[dict[int, str]], entries: Iterable[Entry], findings: list[Finding]
) -> list[str]:
    """The declared names; else COCO's by id, then those in the labels, sorted; else YOLO's numbers."""
    if layout.names is not None:
        return _distinct(layout, findings)
    listed = sorted({pair for file in categories for pair in file.items()})
    names = list(dict.fromkeys(name for _, name in listed))
    used = {label.name for entry in entries for label in entry.labels} - {ANY_CLASS}
    names += sorted({name for name in used if isinstance(name, str)}.difference(names))
    findings += [Finding("warning", str(layout.file), text) for text in _likely_typos(names, categories)]
    if numbers := [name for name in used if isinstance(name, int)]:
        if names:
            message = "mixes numbered YOLO labels with named ones; list the 'names' in a data.yaml"
            findings.append(Finding("error", str(layout.file), message))
            return names
        message = "names no classes, so their numbers are used; add 'names' to a data.yaml, or a classes.txt"
        findings.append(Finding("warning", str(layout.file), message))
        return [str(index) for index in range(max(numbers) + 1)]
    return names


def _likely_typos(names: list[str], categories: Sequence[dict[int, str]]) -> Iterator[str]:
    spellings: dict[str, str] = {}
    for name in names:
        first = spellings.setdefault(re.sub(r"[\s_.-]", "", name.casefold()), name)
        if first != name and len(name) > 1:  # single letters may well differ by case alone
            yield f"'{first}' and '{name}' are spelled differently, so they are separate classes"
    for one, other in itertools.combinations(categories, 2):
        for key in sorted(one.keys() & other.keys()):
            if one[key] != other[key] and one[key] not in other.values() and other[key] not in one.values():
                yield f"category {key} is '{one[key]}' in one file and '{other[key]}' in another: two classes"


def _distinct(layout: Layout, findings: list[Finding]) -> list[str]:
    """Scores and weights find a class by its name, so no two may share one."""
    first: dict[str, int] = {}  # by the name that is shown
    for index, name in enumerate(layout.names or ()):
        own = name
        while first.setdefault(own, index) != index:
            own += f" (id {index})"
        if own != name:
            message = f"classes {first[name]} and {index} are both '{name}'; the second is shown as '{own}'"
            findings.append(Finding("warning", str(layout.file), message))
    return list(first)


def category_ids(names: Sequence[str], categories: Sequence[dict[int, str]]) -> list[int]:
    """Each class's id in the last COCO file that has it; the class index for a dataset without ids."""
    if not categories:
        return list(range(len(names)))
    ids: dict[str, int] = {}
    for file in reversed(categories):
        taken = set(ids.values())
        ids |= {name: key for key, name in file.items() if name not in ids and key not in taken}
    spare = max(ids.values(), default=0) + 1
    return [ids.get(name, spare + index) for index, name in enumerate(names)]


def numbered_class(word: str, names: Sequence[str]) -> int | None:
    """The class that `2` or `#2` means. Look for a name first, since one may look like a number."""
    number = word.removeprefix("#")
    return int(number) if number.isdecimal() and int(number) < len(names) else None


def sided_classes(names: Sequence[str]) -> list[str]:
    """The classes that a mirror would falsify: left_hand and right_hand, b, 3, or a left arrow."""
    sides = OPPOSITES | {right: left for left, right in OPPOSITES.items()}
    words = [_words(name) for name in names]
    known = set(words)
    mirrored = [tuple(sides.get(word, word) for word in name) for name in words]
    spelled = {own for own in words if SPELLED.fullmatch(" ".join(own))}
    return [
        name
        for name, own, mirror in zip(names, words, mirrored, strict=True)
        if (mirror != own and (mirror in known or POINTING.intersection(own)))
        or (own in spelled and len(spelled) > 1)
        or PREFIXED.fullmatch(" ".join(own))
        or (_is_glyph(name) and list(names) != ["0"])  # a lone 0 only stands in for a name
    ]


def _words(name: str) -> tuple[str, ...]:
    words = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])|\d+|[^\W_]", name)
    # Written as one word, as in "lefthand", only the full words are safe to look for.
    return tuple(part for word in words for part in re.split("(left|right)", word.lower()) if part)


def _is_glyph(name: str) -> bool:
    """Whether a name is one letter, digit or sign. One Chinese or Korean character, or an emoji, is a word."""
    if len(name) != 1:
        return False
    title = unicodedata.name(name, "")
    is_word = title.startswith(("CJK", "HANGUL SYLLABLE")) or unicodedata.category(name) == "So"
    return "ARROW" in title or not is_word
