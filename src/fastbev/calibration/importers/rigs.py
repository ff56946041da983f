"""A rig file of our own, as a source of lenses or poses."""

from pathlib import Path

from fastbev.calibration.importers.documents import Node
from fastbev.calibration.importers.drafts import EGO, Contents, Draft, fixed, known


def recognises(document: Node) -> bool:
    return "format" in document and "cameras" in document


def read(path: Path) -> Contents:
    from fastbev.geometry import rig_file  # pydantic is slow to import

    cameras, footprint, masks = rig_file.read(path)
    drafts = [
        Draft(
            camera.name,
            path,
            known(camera.lens),
            (camera.width, camera.height),
            None if camera.ego_from_camera is None else fixed(EGO, camera.ego_from_camera),
            whole=camera,
        )
        for camera in cameras
    ]
    return Contents(drafts, footprint=footprint, companions=masks)
