"""From a YAML file, a folder or a COCO file to the class names and the place of each split."""

import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from shuffledet.data.images import list_folder
from shuffledet.data.labels import MAX_CLASSES
from shuffledet.data.paths import (
    SPLIT_WORDS,
    candidates,
    exists,
    is_foreign,
    split_of,
    subfolders,
    written_path,
)
from shuffledet.errors import suggest
from shuffledet.files import MAX_JSON_BYTES, FileError, read_bytes, read_text, read_yaml
from shuffledet.structures import Finding

YAML_SUFFIXES = (".yaml", ".yml")
NAME_FILES = ("classes.txt", "classes.names", "obj.names", "_darknet.labels")
NOTHING = ("", "null", "~", None)  # how YAML read as text says "no value"
MOST_COCO_FILES = 24  # a folder with more JSON files than this has one for each image


@dataclass
class Layout:
    file: Path  # what the user named, or the YAML found in it
    root: Path
    splits: dict[str, list[Path]]  # each a folder of images, a text file that lists them, or a COCO file
    names: list[str] | None = None  # None if only the labels can tell
    missing: dict[str, FileError] = field(default_factory=dict)  # a fault only if that split is wanted


def find_layout(path: Path, findings: list[Finding], whole_as: str | None = None) -> Layout:
    """With `whole_as`, a COCO file is that split and no other is sought."""
    if not exists(path):
        raise FileError(
            path, "no such file or folder; DATA is a YAML file, a folder, a COCO file or 'shapes'"
        )
    if path.is_dir():
        if description := _find_yaml(path):
            return _from_yaml(description, findings)
        splits = _discover(path) or {"train": [_image_folder(path)]}
        return Layout(path, path, splits, _find_names(path, splits))
    if path.suffix.lower() in YAML_SUFFIXES:
        return _from_yaml(path, findings)
    if path.suffix.lower() == ".json":
        return Layout(path, path.parent, {whole_as: [path]} if whole_as else _with_siblings(path, findings))
    raise FileError(path, "is not a dataset; DATA is a YAML file, a folder, a COCO JSON file or 'shapes'")


def _files(folder: Path, *suffixes: str) -> list[Path]:
    return [folder / entry.name for entry in list_folder(folder) if entry.name.lower().endswith(suffixes)]


def _find_yaml(folder: Path) -> Path | None:
    files = _files(folder, *YAML_SUFFIXES)
    usual = [file for file in files if file.stem.lower() in ("data", "dataset")]
    described = usual[:1] or [file for file in files if re.search(rb"(?m)^\W*names\W*:", read_bytes(file))]
    if len(described) > 1:
        raise FileError(folder, f"holds {' and '.join(file.name for file in described)}; name the one to use")
    return described[0] if described else None


def _from_yaml(file: Path, findings: list[Finding]) -> Layout:
    content = read_yaml(file, as_text=True)
    content = {key: value for key, value in content.items() if value not in NOTHING}
    if "kpt_shape" in content:
        raise FileError(file, "describes keypoints (kpt_shape); only boxes and polygons can be read")
    if "download" in content:
        findings.append(Finding("note", str(file), "its 'download' entry is never run"))
    layout = Layout(file, _root(file, content.get("path"), findings), {})
    for key, value in content.items():
        if (split := SPLIT_WORDS.get(key.lower())) is None:
            continue
        if split in layout.splits or split in layout.missing:
            raise FileError(file, f"gives the {split} split twice, the second time as '{key}'")
        try:
            places = value if isinstance(value, list) else [value]
            layout.splits[split] = [_place(layout, key, place, findings) for place in places]
        except FileError as error:
            layout.missing[split] = error
    if layout.splits or layout.missing:
        # Exports often leave out a split that lies beside the others.
        kinds = {place.suffix for places in layout.splits.values() for place in places}
        for split, places in _discover(layout.root, coco=".json" in kinds).items():
            if split != "train" and split not in layout.splits and split not in layout.missing:
                layout.splits[split] = places
                findings.append(Finding("note", str(file), f"names no {split} split; found {places[0]}"))
    elif "names" in content and (unknown := [key for key in content if key not in ("names", "nc", "path")]):
        raise FileError(file, f"has no 'train' or 'val' entry, only '{unknown[0]}'")
    elif "names" in content:
        layout.splits = _discover(layout.root) or {"train": [_image_folder(layout.root)]}
    else:
        raise FileError(file, "is not a dataset description: it has no 'train', 'val' or 'names'")
    for key in content.keys() - SPLIT_WORDS.keys() - {"names", "path", "nc"}:
        if (hint := suggest(key, ("train", "val", "names", "path"))).startswith("did"):
            findings.append(Finding("warning", str(file), f"'{key}' is not read; {hint}"))
    layout.names = _yaml_names(layout, content, findings)
    return layout


def _root(file: Path, written: Any, findings: list[Finding]) -> Path:
    if written is None:
        return file.parent
    if not isinstance(written, str):
        raise FileError(file, "'path' should be one folder")
    path = written_path(written)
    literal = candidates(path, [file.parent])[-1 if path.startswith("..") else 0]
    if exists(literal):
        return literal
    message = f"'path' is {written}, which is not on this machine; the YAML's own folder is used"
    findings.append(Finding("note", str(file), message))
    return file.parent


def _place(layout: Layout, key: str, written: Any, findings: list[Finding]) -> Path:
    if not isinstance(written, str):
        raise FileError(layout.file, f"'{key}' should be a path or a list of paths")
    path = written_path(written)
    tried = candidates(path, [layout.root])
    found = next(filter(exists, tried), None)
    if found is None:
        raise FileError(
            layout.file, f"'{key}' is {written}, which was not found; tried {', '.join(map(str, tried))}"
        )
    if is_foreign(path) and found != tried[0]:
        message = f"'{key}' is {written}, which is not on this machine; {found} is used"
        findings.append(Finding("note", str(layout.file), message))
    return _coco_or_folder(found) if found.is_dir() else found


def _yaml_names(layout: Layout, content: dict[str, Any], findings: list[Finding]) -> list[str] | None:
    file, names, count = layout.file, content.get("names"), content.get("nc")
    if count is not None and not (
        re.fullmatch(r"[0-9]{1,5}(\.0)?", str(count)) and 0 < float(count) <= MAX_CLASSES
    ):
        raise FileError(file, f"'nc' is {count!r:.40}; it should be a whole number from 1 to {MAX_CLASSES:,}")
    if isinstance(names, dict):
        by_index = {int(key): name for key, name in names.items() if re.fullmatch("[0-9]{1,9}", key)}
        if gaps := set(range(len(names))) - by_index.keys():
            raise FileError(
                file, f"'names' has {len(names)} entries but none numbered {min(gaps)}; count from 0"
            )
        names = [by_index[index] for index in range(len(names))]
    elif isinstance(names, str):
        if not exists(listing := layout.root / written_path(names)):
            raise FileError(
                file, f"'names' should be a list such as [{names:.40}], or a file; tried {listing}"
            )
        names = _read_names(listing)
    elif names is None:
        names = _find_names(layout.root, layout.splits)
    if names is None:
        return None
    if not names or not all(isinstance(name, str) and name for name in names):
        raise FileError(
            file, "each entry of 'names' should be one name; put quotes round any that holds : or ["
        )
    if count is not None and float(count) != len(names):
        raise FileError(file, f"'nc' is {count}, but 'names' holds {len(names)}")
    return names


def _find_names(root: Path, splits: dict[str, list[Path]]) -> list[str] | None:
    """The names in a classes.txt at the root, or where labelImg leaves it: among the labels."""
    folders = [root, root / "labels", *subfolders(root / "labels")]
    for place in (place for places in splits.values() for place in places):
        folders += [place, place / "labels", place.parent / "labels"]
    files = (folder / name for folder in folders for name in NAME_FILES)
    return next((_read_names(file) for file in files if exists(file)), None)


def _read_names(file: Path) -> list[str]:
    names = [line.strip() for line in read_text(file).rstrip().splitlines()]
    if not names:
        raise FileError(file, "names no class")
    if "" in names:
        raise FileError(
            file, "a blank line leaves the numbers of later classes in doubt", names.index("") + 1
        )
    return names


def _discover(root: Path, *, coco: bool = True) -> dict[str, list[Path]]:
    """The splits of a folder in one of the usual layouts, or nothing."""
    voc_lists = _named(_files(root / "ImageSets" / "Main", ".txt"))
    if (
        "train" not in voc_lists
        and "val" not in voc_lists
        and exists(both := root / "ImageSets/Main/trainval.txt")
    ):
        voc_lists["train"] = [both]
    if voc_lists:
        return voc_lists
    for folder in [root, *(sub for sub in subfolders(root) if sub.name.lower() == "annotations")]:
        if coco and (files := _coco_files(folder)):
            return _coco_splits(folder, files)
    for folder in (root / "images", root):
        if folders := _named(subfolders(folder)):
            return {split: [_coco_or_folder(p) for p in places] for split, places in folders.items()}
    return _named(_files(root, ".txt"))


def _named(paths: list[Path]) -> dict[str, list[Path]]:
    """Those whose whole name is a split's, with or without a year."""
    splits: dict[str, list[Path]] = {}
    for path in paths:
        if split := SPLIT_WORDS.get(re.sub(r"[-_]?(\d{4}|set|images)$", "", path.stem.lower())):
            splits.setdefault(split, []).append(path)
    return splits


def _image_folder(folder: Path) -> Path:
    """Beside an images folder, others hold masks and previews."""
    return next((sub for sub in subfolders(folder) if sub.name.lower() in ("images", "jpegimages")), folder)


def _coco_or_folder(folder: Path) -> Path:
    files = _coco_files(folder)
    return files[0] if len(files) == 1 else _image_folder(folder)


def _coco_files(folder: Path) -> list[Path]:
    files = _files(folder, ".json")
    # COCO's own folder also holds captions and keypoints.
    if instances := [file for file in files if file.name.startswith("instances")]:
        return instances
    found = []
    for file in files if len(files) <= MOST_COCO_FILES else ():
        with suppress(FileError):
            content = read_bytes(file, MAX_JSON_BYTES).replace(b"\0", b"")
            if b'"annotations"' in content or b'"images"' in content:
                found.append(file)
    return found


def _coco_splits(folder: Path, files: list[Path]) -> dict[str, list[Path]]:
    named = [file for file in files if split_of(file.stem)] or files
    splits: dict[str, list[Path]] = {}
    for file in named:
        splits.setdefault(split_of(file.stem) or "train", []).append(file)
    for split, rivals in splits.items():
        if len(rivals) > 1:
            listed = " and ".join(file.name for file in rivals)
            raise FileError(folder, f"{listed} could each be the {split} split; name the one to use")
    return splits


def _with_siblings(file: Path, findings: list[Finding]) -> dict[str, list[Path]]:
    """A COCO file with those named like it: instances_val.json, or valid/_annotations.coco.json."""
    splits = {}
    for named in (file, file.parent):
        if not (own := split_of(named.name)):
            continue
        for entry in list_folder(named.parent):
            sibling = named.parent / entry.name / file.relative_to(named)
            if _without_split(entry.name) == _without_split(named.name) and exists(sibling):
                splits[split_of(entry.name) or own] = [sibling]
        splits[own] = [file]
        break
    if "train" not in splits:
        return {"train": [file]}
    for split, (place,) in splits.items():
        if place != file:
            findings.append(Finding("note", str(file), f"the {split} split is {place}"))
    return splits


def _without_split(name: str) -> str:
    return re.sub("[a-z]+", lambda word: "*" if word[0] in SPLIT_WORDS else word[0], name.lower())
