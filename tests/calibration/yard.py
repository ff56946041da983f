"""A car in a blotchy yard with boxes standing in it, and how wrong a rig is about it."""

from dataclasses import replace
from functools import cache
from itertools import combinations

import cv2
import numpy as np
from rigs import aimed

from fastbev.geometry import Camera, Fisheye, Footprint, Rig, pose

TEXEL, TEXELS, LEVELS = 0.03, 1536, 4


def fisheye_car(width=960):
    lens = Fisheye(302, 318, 486, 322, (-0.04, 0.02, -0.006, 0.0004), fov_deg=190)
    mounts = {
        "front": aimed((3.6, 0.1, 0.7), 2, 20, 1),
        "back": aimed((-1.05, -0.1, 0.95), 178, 35, -2),
        "left": aimed((2.0, 1.0, 1.05), 88, 48, 3),
        "right": aimed((2.0, -1.0, 1.0), -93, 45, -1),
    }
    cameras = (Camera(name, 960, 640, lens, mount) for name, mount in mounts.items())
    rig = Rig(cameras, Footprint(x=(-1.0, 3.5), y=(-0.9, 0.9)))
    return rig.map(lambda camera: camera.resize(width, width * 2 // 3))


def knocked(rig, seed, degrees=2.0, metres=0.05):
    """Every camera turned by just `degrees` and shifted by just `metres`, in random directions."""
    rng = np.random.default_rng(seed)

    def knock(camera):
        axis, way = (v / np.linalg.norm(v) for v in rng.normal(size=(2, 3)))
        turn, placed = cv2.Rodrigues(axis * np.radians(degrees))[0], camera.ego_from_camera
        moved = pose(placed[:3, 3] + metres * way, turn @ placed[:3, :3])
        return replace(camera, ego_from_camera=moved)

    return rig.map(knock)


def photograph(rig, seed, contrast=30.0, boxes=6):
    """Each camera has its own exposure and noise, and vignettes. The boxes are blotchy too."""
    rng = np.random.default_rng([seed, 1])
    offset = rng.uniform(0, TEXELS * TEXEL, 2)
    bearings, ranges = rng.uniform(0, 2 * np.pi, boxes), rng.uniform(4.5, 8, boxes)
    middles = np.stack([1.2 + ranges * np.cos(bearings), ranges * np.sin(bearings), 0 * ranges], 1)
    halves = rng.uniform((0.2, 0.2, 0.3), (0.9, 0.9, 1.8), (boxes, 3))
    images = {}
    for camera in rig:
        rays, valid = _rays(camera.lens, camera.width, camera.height)
        eye = camera.ego_from_camera[:3, 3].astype(np.float32)
        world = np.tensordot(camera.ego_from_camera[:3, :3].astype(np.float32), rays, 1)
        with np.errstate(all="ignore"):
            depth = np.where(world[2] < -0.01, -eye[2] / world[2], np.float32(200))
            for middle, half in zip(middles, halves, strict=True):
                sides = np.float32([middle - half - eye, middle + half - eye])
                low, high = sides[..., None, None] / world
                enter, leave = np.minimum(low, high).max(0), np.maximum(low, high).min(0)
                depth = np.where((enter > 0) & (enter < leave) & (enter < depth), enter, depth)
        x, y, z = eye[:, None, None] + world * depth
        u, v = (
            np.float32((a + z + b) / TEXEL % TEXELS) for a, b in zip((x, y), offset, strict=True)
        )
        span = depth / np.sqrt(np.abs(world[2]).clip(0.02)) / (camera.lens.fx * TEXEL)
        level = np.log2(span.clip(1, 2 ** (LEVELS - 1)))  # a pixel averages the ground it covers
        grey = 110 + contrast * sum(
            (1 - np.abs(level - index)).clip(0)
            * cv2.remap(_blotches(index), u, v, cv2.INTER_LINEAR)
            for index in range(LEVELS)
        )
        grey *= valid * rng.uniform(0.6, 1.4) * (0.8 + 0.2 * rays[2])
        grey = cv2.GaussianBlur(grey, (0, 0), 0.6) + 2 * rng.standard_normal(grey.shape, "f")
        images[camera.name] = np.repeat(grey.clip(0, 255).astype(np.uint8)[..., None], 3, 2)
    return images


def tilt_errors(rig, truth):
    """Degrees between each camera's vertical and the true one: roll and pitch together."""
    ups = [[np.cross(*c.ground_homography.T[:2]) for c in each] for each in (rig, truth)]
    mine, true = ups / np.linalg.norm(ups, axis=-1, keepdims=True)
    return np.degrees(np.linalg.norm(mine - true, axis=1))


def true_seam_errors(rig, truth, reach=3.0):
    """For each pair, the mean metres between where its cameras put the same ground point.

    The points are all that both truly see, up to `reach` from the footprint along x and y.
    """
    (back, front), (right, left) = truth.footprint.x, truth.footprint.y
    points = np.mgrid[back - reach : front + reach : 0.1, right - reach : left + reach : 0.1, :1]
    points = points.reshape(3, -1).T
    placed, seen = {}, {}
    for camera, true in zip(rig, truth, strict=True):
        x, y, w = np.linalg.solve(camera.ground_homography, true.rays_to(points).T)
        placed[camera.name], seen[camera.name] = (
            np.stack([x / w, y / w], 1),
            true.project(points)[1],
        )
    return {
        (a, b): np.linalg.norm(placed[a] - placed[b], axis=1)[seen[a] & seen[b]].mean()
        for a, b in combinations(rig.names, 2)
        if (seen[a] & seen[b]).sum() > 20
    }


@cache
def _rays(lens, width, height):
    rays, valid = lens.rays(np.stack(np.meshgrid(np.arange(width), np.arange(height)), -1))
    return np.ascontiguousarray(np.moveaxis(rays, -1, 0), np.float32), valid


@cache
def _blotches(level):
    """Noise with features from 6 cm to 1 m, and a standard deviation of 1."""
    if level:
        return cv2.GaussianBlur(_blotches(0), (0, 0), 2**level / 2)
    rng = np.random.default_rng(0)
    octaves = (rng.standard_normal((TEXELS // n,) * 2, "f") for n in (2, 4, 8, 16, 32))
    total = sum(cv2.resize(o, (TEXELS, TEXELS), interpolation=cv2.INTER_CUBIC) for o in octaves)
    return total / total.std()
