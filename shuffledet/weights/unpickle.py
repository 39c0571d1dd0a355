"""Opens a pickled checkpoint without running any of it.

torch's `weights_only` loader builds only the classes that it is given. For each class that the file names, it is
given an empty stand-in, so the file's modules come back as plain records of their attributes.
"""

import pickle
import re
from pathlib import Path
from typing import Any

import torch

from shuffledet.errors import InputError

# Training state holds a few values that pickle rebuilds by a call. None of them matters to us.
_HARMLESS_CALLS = re.compile(r"pathlib\.(_local\.)?\w*Path|numpy\.(dtype|_?core\.multiarray\.scalar)")


class Record:
    """Stands in for an object of the class `origin`."""

    origin = ""

    def __init__(self, *_: object) -> None:
        # Modules are restored without a call to their class, so this is the file asking to run something.
        if not _HARMLESS_CALLS.fullmatch(self.origin):
            raise InputError(f"refused, because opening it would run code ({self.origin}); nothing was run")

    def __setstate__(self, state: object) -> None:
        vars(self).update(state if isinstance(state, dict) else {})

    @property
    def kind(self) -> str:
        return type(self).origin.rpartition(".")[2]

    def get(self, name: str, default: Any = None) -> Any:
        return vars(self).get(name, default)

    def children(self) -> dict[str, "Record"]:
        return self.get("_modules", {})

    def tensors(self) -> dict[str, torch.Tensor]:
        """What the module's `state_dict` would be."""
        own = self.get("_parameters", {}) | self.get("_buffers", {})
        below = {
            f"{prefix}.{name}": tensor
            for prefix, child in self.children().items()
            for name, tensor in child.tensors().items()
        }
        return {name: tensor.detach() for name, tensor in own.items() if tensor is not None} | below


def read_pickle(path: Path) -> Any:
    try:
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        stand_ins: list[Any] = [(type("Record", (Record,), {"origin": name}), name) for name in named]
        with torch.serialization.safe_globals(stand_ins):
            return torch.load(path, map_location="cpu", weights_only=True)
    except InputError as error:
        raise InputError(f"{path}: {error}") from error
    except pickle.UnpicklingError as error:
        raise InputError(
            f"{path}: refused, because it holds code or other things than weights; nothing was run"
        ) from error
    except Exception as error:  # a damaged archive fails in many ways
        raise InputError(
            f"{path}: not a whole PyTorch checkpoint; it may be truncated. Nothing was run"
        ) from error
