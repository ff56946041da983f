"""Telling a file's format from its contents, and reading it."""

from pathlib import Path

from fastbev import files
from fastbev.calibration.importers import (
    autoware,
    bags,
    camodocal,
    carla,
    documents,
    kalibr,
    kitti,
    nuscenes,
    opencv,
    rigs,
    ros,
    woodscape,
)
from fastbev.calibration.importers.answers import Answers
from fastbev.calibration.importers.drafts import Contents
from fastbev.data.bags import is_bag
from fastbev.errors import Error
from fastbev.geometry import checks

# OpenCV comes after ROS, which took its keys.
_READERS = (
    (camodocal.recognises, camodocal.read),
    (ros.recognises, ros.read),
    (opencv.recognises, opencv.read),
    (kalibr.recognises, kalibr.read),
    (autoware.recognises, autoware.read),
    (carla.recognises, carla.read),
    (woodscape.recognises, woodscape.read),
)


def read(path: Path, answers: Answers) -> Contents:
    if nuscenes.recognises(path):
        return nuscenes.read(path, answers)
    if is_bag(path):
        return bags.read(path, answers)
    if path.is_dir():
        raise Error(f"{path} is a folder, but not a bag or nuScenes tables: give the files in it")
    text = files.read_text(path, documents.MAX_FILE_BYTES)
    with checks.about(str(path)):
        if kitti.recognises(text, path):
            return kitti.read(text, path, answers)
        document = documents.parse(text, path)
        for recognises, read_document in _READERS:
            if recognises(document):
                return read_document(document, path, answers)
        if not rigs.recognises(document):
            raise Error(
                "not a known calibration: expected ROS camera_info, Kalibr, OpenCV, CamOdoCal, "
                "KITTI, nuScenes, Autoware, CARLA, WoodScape, a bag or a rig file"
            )
    return rigs.read(path)
