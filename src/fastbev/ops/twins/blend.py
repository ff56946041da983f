"""How good a camera's view of a point is, which decides its share under overlap="blend"."""

import math

import numpy as np

from fastbev.geometry import Camera
from fastbev.geometry.camera import nearest
from fastbev.geometry.checks import Bools, Floats

RESOLUTION_POWER = 4
OFF_AXIS_FALLOFF = 6.0
MARGIN_POWER = 2
FEATHER_FRACTION = 0.1  # of the image's shorter side
FEATHER_ANGLE = math.radians(10)
LEAST_MARGIN = 1e-3
BODYWORK_FALLOFF = 60  # for each width of the vehicle
LEAST_LOG_CLEARANCE = -14


def blend_weight(camera: Camera, points_in_ego: Floats, pixels: Floats) -> Floats:
    """Weights, before normalising, of visible points (n, 3) at their pixels (n, 2)."""
    x, y, z = camera.rays_to(points_in_ego).T
    focal = math.sqrt(math.prod(camera.lens.pixels_per_radian))
    resolution = focal / np.sqrt(x * x + y * y + z * z)
    angle = np.arctan2(np.hypot(x, y), z)

    u, v = pixels.T
    left, top, right, bottom = camera.window
    clearance = np.min([u - left, v - top, right - u, bottom - v], axis=0)
    if camera.mask is not None:
        at = nearest(v, camera.height), nearest(u, camera.width)
        clearance = np.minimum(clearance, _distance_to_hidden(camera.mask)[at])
    feather = FEATHER_FRACTION * min(camera.width, camera.height)
    margin = np.minimum(clearance / feather, (camera.lens.max_angle - angle) / FEATHER_ANGLE)

    sharpness = resolution**RESOLUTION_POWER * np.exp(-OFF_AXIS_FALLOFF * angle**2)
    fade = margin.clip(LEAST_MARGIN, 1) ** MARGIN_POWER
    return np.asarray(sharpness * fade * _clear_of_bodywork(camera, points_in_ego))


def _clear_of_bodywork(camera: Camera, points_in_ego: Floats) -> Floats | float:
    """Falls from 1 as a point lies less far along the optical axis than the footprint reaches."""
    footprint = camera.footprint
    if footprint is None:
        return 1.0
    corners = np.array([(x, y, 0) for x in footprint.x for y in footprint.y])
    reach = camera.rays_to(corners)[:, 2].max()
    depth = camera.rays_to(points_in_ego * (1, 1, 0))[:, 2] - reach
    width = min(np.ptp(footprint.x), np.ptp(footprint.y))
    return np.asarray(np.exp((BODYWORK_FALLOFF * depth / width).clip(LEAST_LOG_CLEARANCE, 0)))


def _distance_to_hidden(mask: Bools) -> Floats:
    """The L1 distance from each pixel to a hidden one: a sweep each way along each axis."""
    distance = np.where(mask, np.inf, 0.0)
    for _ in range(4):
        steps = np.arange(distance.shape[1])
        distance = np.rot90(np.minimum.accumulate(distance - steps, axis=1) + steps)
    return distance
