"""The projection, its transpose, and the surround picture."""

import math
from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from fastbev.errors import Error
from fastbev.geometry import Grid, Rig
from fastbev.geometry.checks import Floats, Integers
from fastbev.ops.twins.sampling import camera_taps, samples, taps


def project(
    features: ArrayLike, rig: Rig, grid: Grid, sampling: str = "bilinear", overlap: str = "mean"
) -> Floats:
    """Features (B, N, C, h, w) to a BEV (B, Z * C, Y, X)."""
    features = np.asarray(features)
    if features.ndim != 5 or features.shape[1] != len(rig):
        raise Error(f"features have shape {features.shape}, expected (B, {len(rig)}, C, h, w)")
    batch, _, channels, h, w = features.shape
    heights, rows, columns = grid.shape
    cell, pixel, weight = taps(rig, grid, (h, w), sampling, overlap)
    bev = np.zeros((batch, heights, channels, rows, columns))
    for b, c in np.ndindex(batch, channels):
        bev[b, :, c] = _sum_at(cell, weight * features[b, :, c].ravel()[pixel], grid.shape)
    return bev.reshape(batch, heights * channels, rows, columns)


def project_backward(
    gradient: ArrayLike,
    rig: Rig,
    grid: Grid,
    feature_shape: tuple[int, int],
    sampling: str = "bilinear",
    overlap: str = "mean",
) -> Floats:
    """The gradient of a BEV (B, Z * C, Y, X) to that of the features (B, N, C, h, w)."""
    gradient = np.asarray(gradient)
    heights, rows, columns = grid.shape
    if gradient.shape[2:] != (rows, columns) or gradient.shape[1] % heights:
        expected = f"(B, {heights} * C, {rows}, {columns})"
        raise Error(f"the gradient has shape {gradient.shape}, expected {expected}")
    batch, channels = len(gradient), gradient.shape[1] // heights
    cell, pixel, weight = taps(rig, grid, feature_shape, sampling, overlap)
    result = np.zeros((batch, len(rig), channels, *feature_shape))
    for b, c in np.ndindex(batch, channels):
        values = weight * gradient[b, c::channels].ravel()[cell]
        result[b, :, c] = _sum_at(pixel, values, (len(rig), *feature_shape))
    return result


def picture(
    images: Mapping[str, ArrayLike | None] | Sequence[ArrayLike | None], rig: Rig, grid: Grid
) -> Floats:
    """Images (H, W, C), by name or in the rig's order, blended into a picture (X, Y, C).

    Forward is up and left is left. There is no balancing and no supersampling, an image that is
    None is a dropped camera, and unseen pixels are 0.
    """
    if len(grid.heights) != 1:
        raise Error(f"a picture has one height, but the grid has {len(grid.heights)}")
    if len(images) != len(rig):
        raise Error(f"got {len(images)} images for {len(rig)} cameras")
    given = [images[name] for name in rig.names] if isinstance(images, Mapping) else images
    live = {name: np.asarray(i) for name, i in zip(rig.names, given, strict=True) if i is not None}
    rig = Rig(rig[name] for name in live)
    shapes = [(camera.height, camera.width) for camera in rig]
    x, y, weight = samples(rig, grid, shapes, "bilinear", "blend")
    layers = []
    for n, (name, image) in enumerate(live.items()):
        if image.shape[:-1] != shapes[n]:
            raise Error(f"camera {name!r}: the image has shape {image.shape}, expected {shapes[n]}")
        cell, pixel, share = camera_taps(x[n], y[n], weight[n], shapes[n][1])
        colors = image.reshape(-1, image.shape[-1])[pixel]
        layers.append([_sum_at(cell, share * color, grid.shape[1:]) for color in colors.T])
    return np.ascontiguousarray(np.sum(layers, axis=0).T[::-1, ::-1], dtype=np.float64)


def _sum_at(index: Integers, values: Floats, shape: tuple[int, ...]) -> Floats:
    return np.asarray(np.bincount(index, values, math.prod(shape)), np.float64).reshape(shape)
