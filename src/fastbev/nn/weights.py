"""Building a model round weights from a file, and reading a .pth without running its code."""

import pickle
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, BinaryIO, TypeVar

import torch
from torch import Tensor, nn

from fastbev.errors import Error
from fastbev.files import PathLike
from fastbev.geometry import checks

AnyModule = TypeVar("AnyModule", bound=nn.Module)


def with_weights(build: Callable[[], AnyModule], weights: Mapping[str, Tensor]) -> AnyModule:
    """The model, in evaluation mode, with float32 copies of exactly the weights that it needs.

    Nothing is allocated until the shapes agree, so a file cannot ask for more than it holds.
    """
    model = fitting(build, weights)
    copies = {}
    for name, like in model.state_dict().items():
        copies[name] = weights[name].detach().to(_dtype(like), copy=True).contiguous()
    model.load_state_dict(copies, assign=True)
    return model.eval()


def fitting(build: Callable[[], AnyModule], weights: Mapping[str, Tensor]) -> AnyModule:
    """The model on the meta device. Raises unless the weights are finite and exactly its own."""
    with torch.device("meta"):
        model = build()
    require_fit(model.state_dict(), weights)
    return model


def require_fit(wanted: Mapping[str, Tensor], weights: Mapping[str, Tensor]) -> None:
    if missing := [name for name in wanted if name not in weights]:
        raise Error(f"it lacks {_some(missing)}")
    if extra := [name for name in weights if name not in wanted]:
        raise Error(f"the model has no place for {_some(extra)}")
    for name, like in wanted.items():
        weight = weights[name]
        if weight.shape != like.shape:
            raise Error(f"{name} has shape {tuple(weight.shape)}, expected {tuple(like.shape)}")
        if like.is_floating_point() and not weight.is_floating_point():
            raise Error(f"{name} is {weight.dtype}, expected floating point")
        # The extremes show any NaN or infinity, with no mask of the weight's size.
        if not all(each.isfinite() for each in weight.detach().to(_dtype(like)).aminmax()):
            raise Error(f"{name} holds values that are not finite")


def _dtype(like: Tensor) -> torch.dtype:
    return torch.float32 if like.is_floating_point() else like.dtype


def _some(names: Sequence[str]) -> str:
    first = names[0] if names[0].isprintable() else checks.shown(names[0])
    return first + (f" and {len(names) - 1} more" if len(names) > 1 else "")


class _Ignored:
    """Stands in for NumPy values and `torch.__version__`, left beside the weights."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


_IGNORED_NAMES = ["numpy.dtype", "numpy.ndarray", "torch.torch_version.TorchVersion"] + [
    f"numpy.{core}.multiarray.{name}"
    for core in ("core", "_core")
    for name in ("scalar", "_reconstruct")
]


def read_pth(path: PathLike) -> tuple[dict[str, torch.Tensor], dict[Any, Any]]:
    """The weights by name, with no `module.` prefix, and the checkpoint's `meta` entry."""
    # Before 2.6, a crafted file could run code in spite of weights_only (CVE-2025-32434).
    if torch.__version__ < "2.6":
        raise Error(f"reading a .pth safely needs PyTorch 2.6 or later, not {torch.__version__}")
    try:
        with open(path, "rb") as file:
            contents = _load(file, path)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None
    if not isinstance(contents, dict):
        raise Error(f"{path} holds a {type(contents).__name__}, expected a dictionary of weights")
    weights, meta = contents.get("state_dict", contents), contents.get("meta")
    if not isinstance(weights, dict) or not weights:
        raise Error(f"{path} holds no weights")
    for name, value in weights.items():
        dense = isinstance(value, torch.Tensor) and value.layout == torch.strided
        if not (isinstance(name, str) and dense and value.is_cpu):
            raise Error(f"{path} holds no state_dict of plain tensors: it has an entry {name!r}")
    named = {name.removeprefix("module."): value for name, value in weights.items()}
    return named, meta if isinstance(meta, dict) else {}


def _load(file: BinaryIO, path: PathLike) -> object:
    allowed = torch.serialization.safe_globals([(_Ignored, name) for name in _IGNORED_NAMES])
    try:
        with allowed, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return torch.load(file, map_location="cpu", weights_only=True)
    except Exception as error:  # damage surfaces as almost any type
        wanted = re.search(r"GLOBAL ([\w.]+)", str(error))
        # A file that ends in the middle of a harmless name also seems to want an unknown one.
        if isinstance(error, pickle.UnpicklingError) and wanted and file.read(1):
            raise Error(
                f"{path} wants to run code ({wanted[1]}), which fastbev never allows: "
                "if you trust it, load it where it was made and save only its state_dict"
            ) from None
        raise Error(f"{path} is truncated, damaged or not a PyTorch checkpoint") from None
