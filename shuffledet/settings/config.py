"""Settings from a --cfg file and from flags, and back to a file."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from shuffledet.arguments import listed
from shuffledet.errors import InputError
from shuffledet.files import read_yaml, user_path
from shuffledet.settings.migrations import FORMAT, is_saved, upgraded
from shuffledet.settings.paths import beside, with_code
from shuffledet.settings.schema import Role, Settings, keys, make_settings, replaced_by
from shuffledet.settings.ultralytics.args import is_theirs, translate_file


def read_config(file: str | Path, flags: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """What a --cfg file sets, unchecked, with its paths made relative to it.

    Give the `flags` that will override it, unless this is only a glance: then it says how an args.yaml is read.
    """
    file = user_path(file)
    values = {str(key).replace("-", "_"): value for key, value in read_yaml(file).items()}
    if "head" in values or isinstance(values.get("backbone"), list):
        return {"model": str(file)}
    paths = values.keys() & {*keys(Role.PATH), "out", "plugin"}
    placed = {key: beside(file, key, values[key]) for key in paths}
    if is_theirs(values):  # its model and data are not relative to it
        return translate_file(file, values | {key: placed[key] for key in paths - {"model", "data"}}, flags)
    values |= placed
    return upgraded(values, file) if is_saved(values) else values


def require_plugins(source: object, named: Any, given: Any) -> None:
    """A file runs no code by itself: the plug-ins that it has `named` must be `given` by the user too."""
    typed = [user_path(file) for file in listed(given)]
    for file in (Path(str(file)) for file in listed(named)):
        has_moved = typed and not file.exists()
        if not (has_moved or any(file.name == other.name for other in typed)):
            raise InputError(
                f"{source} names Python code, and a file alone runs none. If you trust it, add: --plugin {file}"
            )


def gather_settings(cfg: str | Path | None, flags: Mapping[str, Any]) -> Settings:
    """Flags override the file, which overrides the defaults."""
    given = {key: value for key, value in flags.items() if value is not None}
    from_file = read_config(cfg, given) if cfg else {}
    if plugins := with_code(given.get("plugin"), [given.get("model")]):
        given["plugin"] = plugins
    kept = {key: value for key, value in from_file.items() if key not in replaced_by(given)}
    make_settings(kept, str(cfg))
    require_plugins(cfg, from_file.get("plugin"), given.get("plugin"))
    return make_settings(kept | given)


def dump_settings(values: Mapping[str, Any]) -> str:
    return yaml.safe_dump({"format": FORMAT, **values}, sort_keys=False, allow_unicode=True)


def parse_pairs(pairs: Iterable[str]) -> dict[str, Any]:
    """Settings typed as key=value."""
    values: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = (part.strip() for part in pair.partition("="))
        if not (key and equals):
            raise InputError(f"'{pair}' should be key=value, such as mosaic=0.5")
        if (key := key.replace("-", "_")) in values:
            raise InputError(f"--set {key} is given twice, as {values[key]} and as {value}")
        values[key] = value
    checked = make_settings(values)
    return {key: getattr(checked, key) for key in values}
