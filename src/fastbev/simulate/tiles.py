"""A rig's rays, in square tiles of pixels. After this nothing depends on the lens."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastbev.geometry import Camera, Rig
from fastbev.geometry.checks import Bools, Floats

# Where in a pixel its rays pass. No two share a row or a column, so level edges get every step.
SAMPLES = {
    1: ((0.0, 0.0),),
    2: ((-0.25, -0.25), (0.25, 0.25)),
    4: ((-0.125, -0.375), (0.375, -0.125), (0.125, 0.375), (-0.375, 0.125)),
}
_TILE_RADIANS = 0.035
_LEAST_SIDE = 4


class Tiles(NamedTuple):
    rays: Tensor  # (3, tiles, samples * pixels of a tile): unit vectors in the ego frame
    axis: Tensor  # (3, tiles)
    radius: Tensor  # (tiles,): radians from the axis to the farthest ray
    camera: Tensor  # (tiles,)
    pitch: Tensor  # (tiles,): radians from one pixel to the next
    tile_of_pixel: Tensor  # (N, H, W)
    place_of_pixel: Tensor  # (N, H, W)
    shown: Tensor  # (N, H, W): false for padding, a mask, and outside the lens's field


def tile_rig(rig: Rig, samples: int, device: torch.device) -> Tiles:
    height, width = max(c.height for c in rig), max(c.width for c in rig)
    focals = np.array([camera.lens.pixels_per_radian[0] for camera in rig])
    # The second bound keeps the number of tiles small for a lens of very short focal length.
    side = max(_TILE_RADIANS * np.median(focals), np.sqrt(height * width) / 64, _LEAST_SIDE)
    side = min(2 ** round(np.log2(side)), 64)
    rows, columns = -(-height // side), -(-width // side)
    each = [_tile_camera(camera, samples, side, rows, columns) for camera in rig]
    rays, axis, radius, shown = (np.concatenate(part) for part in zip(*each, strict=True))
    camera, v, u = np.mgrid[: len(rig), :height, :width].astype(np.int32)
    pitch = np.repeat(1 / focals, rows * columns)
    arrays = (
        np.moveaxis(rays, -1, 0),
        axis.T.astype(np.float32),
        radius.astype(np.float32),
        np.repeat(np.arange(len(rig)), rows * columns),
        pitch.astype(np.float32),
        (camera * rows + v // side) * columns + u // side,
        v % side * side + u % side,
        shown[:, :height, :width],
    )
    return Tiles(*(torch.from_numpy(np.ascontiguousarray(array)).to(device) for array in arrays))


def _tile_camera(
    camera: Camera, samples: int, side: int, rows: int, columns: int
) -> tuple[Floats, Floats, Floats, Bools]:
    assert camera.ego_from_camera is not None
    pixels = np.stack(np.meshgrid(np.arange(columns * side), np.arange(rows * side)), -1)
    spots = pixels + np.reshape(SAMPLES[samples], (-1, 1, 1, 2))
    centre = np.array([camera.lens.cx, camera.lens.cy])
    rays, valid = camera.lens.rays(np.where(camera.mirror, 2 * centre - spots, spots))
    shown = valid.all(0) & camera.shows(pixels)
    rays = (rays * shown[..., None]) @ camera.ego_from_camera[:3, :3].T
    rays = rays.reshape(samples, rows, side, columns, side, 3).transpose(1, 3, 0, 2, 4, 5)
    rays = rays.reshape(rows * columns, -1, 3)
    used = np.abs(rays).sum(-1, keepdims=True) > 0
    axis = np.where(used.any(1), rays.sum(1), (0.0, 0.0, 1.0))
    axis /= np.linalg.norm(axis, axis=-1, keepdims=True)
    rays = np.where(used, rays, axis[:, None])
    radius = np.arccos((rays @ axis[..., None]).min((1, 2)).clip(-1, 1))
    return rays.astype(np.float32), axis, radius, shown[None]
