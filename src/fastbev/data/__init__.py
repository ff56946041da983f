"""Images on disk, and which camera each belongs to."""

from fastbev.data.images import check_image_name, could_be_from, read_image, write_image
from fastbev.data.matching import match_images

__all__ = ["check_image_name", "could_be_from", "match_images", "read_image", "write_image"]
