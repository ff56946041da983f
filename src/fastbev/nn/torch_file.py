"""Reading another project's .pth without running its code."""

import pickle
import re
import warnings
from typing import Any, BinaryIO

import torch

from fastbev.errors import Error
from fastbev.files import PathLike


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


def read(path: PathLike) -> tuple[dict[str, torch.Tensor], dict[Any, Any]]:
    """The weights by name, with no `module.` prefix, and the checkpoint's `meta` entry."""
    contents = _unpickle(path)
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


def _unpickle(path: PathLike) -> object:
    # Before 2.6, a crafted file could run code in spite of weights_only (CVE-2025-32434).
    if torch.__version__ < "2.6":
        raise Error(f"reading a .pth safely needs PyTorch 2.6 or later, not {torch.__version__}")
    try:
        with open(path, "rb") as file:
            return _load(file, path)
    except OSError as error:
        raise Error(f"cannot read {path}: {error.strerror}") from None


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
