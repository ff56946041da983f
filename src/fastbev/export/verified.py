"""A bundle reaches its file only once it has been verified."""

import math
from pathlib import Path

from fastbev.errors import Error
from fastbev.export.bundle import bundle_bytes
from fastbev.files import PathLike, write_atomically
from fastbev.geometry import Rig, checks
from fastbev.nn.engine import TorchEngine
from fastbev.nn.interface import Model
from fastbev.runtime import Bundle, Verification

SUFFIX = ".bev"


def export_bundle(
    model: Model,
    path: PathLike,
    precision: str = "float16",
    rig: Rig | None = None,
    *,
    any_rig: bool = False,
) -> Verification:
    """Writes the model for raw images of `rig`, by default its own, if every stage agrees with it.

    A rig unlike the one that the model was trained on is refused, unless `any_rig`.
    """
    if Path(path).suffix.lower() != SUFFIX:  # which also keeps a checkpoint from being replaced
        raise Error(f"cannot write {path}: a bundle's name ends in {SUFFIX}")
    with checks.about(f"{path} was not written"):
        data = bundle_bytes(model, precision, rig, any_rig=any_rig)
        bundle = Bundle.from_bytes(data)
        if precision == "float16":
            # ONNX Runtime's CPU provider works in float32, so it would miss an overflow.
            _require_fits_float16(bundle.verify(TorchEngine(model)))
        found = bundle.verify()
        if not found.ok:
            raise Error(found.message)
    write_atomically(path, data)
    return found


def _require_fits_float16(found: Verification) -> None:
    if found.ok:
        return
    for stage, error in found.errors.items():
        if error is not None and not math.isfinite(error):
            raise Error(f"stage {stage} overflows float16: export in float32")
    raise Error(f"{found.message}; if float16 is too coarse for this model, export in float32")
