"""Frames, the data sets that hold them, and images on disk. docs/data.md describes the layouts.

open_dataset(path, *, root=None, version=None, drives=None, classes=None, map_classes=None)
write_folder(path, dataset, *, map_grid=None, image_suffix=".jpg", quality=92, progress=None)
FolderWriter(path, classes, map_classes, ...) as a context manager, with .add(frame, segmentation)
"""

from fastbev.data.frame import UNKNOWN, Dataset, Frame, Labels
from fastbev.data.images import check_image_name, could_be_from, read_image, write_image
from fastbev.data.matching import match_images

__all__ = [
    "UNKNOWN",
    "Dataset",
    "Frame",
    "Labels",
    "check_image_name",
    "could_be_from",
    "match_images",
    "read_image",
    "write_image",
]
