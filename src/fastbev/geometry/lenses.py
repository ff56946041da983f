"""Lens models: rays in the camera frame to pixels, and back.

A new model is one subclass of Lens, listed in LENSES.
"""

from collections.abc import Mapping
from typing import Any

from fastbev.errors import Error
from fastbev.geometry import checks
from fastbev.geometry.lens_models.angular import Fisheye, Polynomial
from fastbev.geometry.lens_models.base import Lens
from fastbev.geometry.lens_models.pinhole import Pinhole
from fastbev.geometry.lens_models.spheres import DoubleSphere, Unified

__all__ = [
    "LENSES",
    "DoubleSphere",
    "Fisheye",
    "Lens",
    "Pinhole",
    "Polynomial",
    "Unified",
    "lens_from_entry",
]

# In the order of the C API's enum.
LENSES: dict[str, type[Lens]] = {
    lens.model: lens for lens in (Pinhole, Fisheye, Unified, DoubleSphere, Polynomial)
}
_KEYWORDS = dict.fromkeys(name for lens in LENSES.values() for name in lens.keywords)


def lens_from_entry(entry: Mapping[str, Any]) -> Lens:
    """From a rig file's keys: `model`, then the lens's fields. None stands for a missing one."""
    values = {name: value for name, value in entry.items() if value is not None}
    model = values.pop("model")
    kind = LENSES.get(model.lower())
    if kind is None:
        raise Error(f"lens.model is {checks.shown(model)}, expected one of {', '.join(LENSES)}")
    for name in _KEYWORDS:
        if (name in values) != (name in kind.keywords):
            raise Error(f"a {kind.model} lens {'has no' if name in values else 'needs'} {name}")
    return kind(**values)
