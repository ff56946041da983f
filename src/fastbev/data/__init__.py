"""Images on disk, and which camera each belongs to."""

from fastbev.data.images import check_image_name, read_image, write_image
from fastbev.data.matching import mask_files, match_images

__all__ = ["check_image_name", "mask_files", "match_images", "read_image", "write_image"]
