"""The failures that users see as one plain message."""

import difflib
from collections.abc import Iterable


class InputError(ValueError):
    """A setting or a file is wrong. The command exits with status 2."""


class RunError(RuntimeError):
    """The input was fine, but the work could not go on. The command exits with status 1."""


def suggest(word: object, choices: Iterable[str]) -> str:
    """The end of a message about an unknown word: the nearest known one, or else all of them."""
    known = {choice.lower(): choice for choice in choices}
    if nearest := difflib.get_close_matches(str(word).lower(), known, n=1):
        return f"did you mean '{known[nearest[0]]}'?"
    return f"choose from {', '.join(sorted(known.values()))}"
