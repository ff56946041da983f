"""What a run needs in order to go on, in one safetensors file."""

import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
from torch import Tensor

from fastbev.errors import Error
from fastbev.files import write_atomically
from fastbev.geometry import checks

FORMAT = 1
_METADATA_KEY = "fastbev_training"


@dataclass
class Position:
    """Batches and the learning rate follow from these alone."""

    steps: int = 0
    seconds: float = 0.0


def save_state(
    path: Path, tensors: Mapping[str, Tensor], position: Position, settings: Mapping[str, Any]
) -> None:
    copies = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    if not all(tensor.isfinite().all() for tensor in copies.values()):
        raise Error(
            f"training diverged by step {position.steps}, so {path} was left as it was: "
            "lower optimiser.rate"
        )
    header = json.dumps({"format": FORMAT, "position": vars(position), "settings": settings})
    write_atomically(path, safetensors.torch.save(copies, {_METADATA_KEY: header}))


def restore_state(
    path: Path,
    tensors: Mapping[str, Tensor],
    settings: Mapping[str, Any],
    as_now: Callable[[dict[str, Any]], dict[str, Any]],
) -> Position:
    """Copies into `tensors`, if `as_now` makes the file's settings the same as these."""
    try:
        with safetensors.safe_open(os.fspath(path), "pt") as file, checks.about(str(path)):
            header = json.loads((file.metadata() or {})[_METADATA_KEY])
            if header["format"] != FORMAT:
                raise Error(f"its format is {checks.shown(header['format'])}, expected {FORMAT}")
            now = json.loads(json.dumps(settings))
            if difference := next(differences(as_now(header["settings"]), now), None):
                raise Error(f"it is from another run ({difference}): choose another folder")
            for name, tensor in tensors.items():
                if (saved := file.get_tensor(name)).shape != tensor.shape:
                    raise Error(f"{name} is {tuple(saved.shape)}, expected {tuple(tensor.shape)}")
                tensor.copy_(saved)
            return Position(int(header["position"]["steps"]), float(header["position"]["seconds"]))
    except Error:
        raise
    except (safetensors.SafetensorError, KeyError, TypeError, ValueError, RecursionError):
        raise Error(f"{path} is damaged, or not the state of a training run") from None


def saved_configuration(path: Path) -> dict[str, Any]:
    """Of a run's model. Empty if it cannot be read: `restore_state` says what is wrong."""
    try:
        with safetensors.safe_open(os.fspath(path), "pt") as file:
            built = json.loads((file.metadata() or {})[_METADATA_KEY])["settings"]["built"]
        return dict(built, input=dict(built["input"]))
    except (OSError, safetensors.SafetensorError, KeyError, TypeError, ValueError, RecursionError):
        return {}


def differences(saved: object, now: object, defaults: Any = None, key: str = "") -> Iterator[str]:
    """A setting that is newer than what was saved had its value in `defaults`."""
    if isinstance(saved, dict) and isinstance(now, dict):
        for name in now:
            default = defaults.get(name) if isinstance(defaults, dict) else None
            place = f"{key}.{name}".lstrip(".")
            yield from differences(saved.get(name, default), now[name], default, place)
    elif saved != now:
        yield f"{key} was {checks.shown(saved)}, and is now {checks.shown(now)}"
