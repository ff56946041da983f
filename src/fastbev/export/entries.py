"""The entries of a bundle, and the ZIP file that holds them."""

import io
import json
import zipfile
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fastbev.geometry import Rig
from fastbev.geometry.checks import Floats

GRAPH = ".onnx"
_UNIX, _READABLE = 3, 0o100644 << 16


class Entries(dict[str, bytes]):
    @staticmethod
    def unzipped(data: bytes) -> tuple[dict[str, Any], "Entries"]:
        """The manifest and the rest, of bytes that are known to be a bundle."""
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            entries = Entries({name: archive.read(name) for name in archive.namelist()})
        return json.loads(entries.pop("manifest.json")), entries

    def graphs(self) -> dict[str, bytes]:
        """By name, with no suffix."""
        return {n.removesuffix(GRAPH): graph for n, graph in self.items() if n.endswith(GRAPH)}

    def add(self, stem: str, array: NDArray[Any] | bytes) -> str:
        """Gives the name of the new entry."""
        if not isinstance(array, bytes):
            array = array.astype(array.dtype.newbyteorder("<")).tobytes()
        self[name := f"{stem}.bin"] = array
        return name

    def zipped(self, manifest: dict[str, Any]) -> bytes:
        """With no dates or owners, so that the same entries give the same bytes."""
        file, text = io.BytesIO(), json.dumps(manifest, indent=1, allow_nan=False)
        with zipfile.ZipFile(file, "w") as archive:
            for name, data in {"manifest.json": text.encode(), **self}.items():
                info = zipfile.ZipInfo(name)
                info.create_system, info.external_attr = _UNIX, _READABLE
                archive.writestr(info, data)
        return file.getvalue()


def pose_numbers(pose: Floats | None) -> list[float]:
    assert pose is not None
    return [float(number) for number in pose[:3].ravel()]


def rig_keys(rig: Rig, stem: str, entries: Entries) -> dict[str, Any]:
    """The manifest's form of posed cameras. Their masks go into `entries`."""
    cameras = []
    for index, camera in enumerate(rig):
        lens = camera.lens
        optics = {name: getattr(lens, name) for name in ("model", "fx", "fy", "cx", "cy")}
        optics["distortion"] = list(lens.parameters)
        if lens.fov_deg is not None:
            optics["fov_deg"] = lens.fov_deg
        keys = {
            "name": camera.name,
            "width": camera.width,
            "height": camera.height,
            "lens": optics,
            "ego_from_camera": pose_numbers(camera.ego_from_camera),
            "mirror": list(camera.mirror),
            "padding": list(camera.padding),
        }
        if camera.mask is not None:
            keys["mask"] = entries.add(f"{stem}_mask_{index}", camera.mask.astype(np.uint8))
        cameras.append(keys)
    outline = rig.footprint
    return {"cameras": cameras} | ({"footprint": [*outline.x, *outline.y]} if outline else {})
