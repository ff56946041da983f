"""The drop-ins against outputs of the peers' own code, within the data's stated bounds."""

import json

import numpy as np
import pytest
import torch

import fastbev
from fastbev import compat


@pytest.fixture
def load(shared, device):
    def loaded(name):
        folder = shared / "reference" / name
        with np.load(folder / "data.npz") as arrays:
            tensors = {key: torch.from_numpy(arrays[key]).to(device) for key in arrays}
        return tensors, json.loads((folder / "meta.json").read_text())

    return loaded


def assert_within(actual, expected, bound):
    torch.testing.assert_close(actual, expected, rtol=0, atol=bound)


def test_fast_bev(load):
    data, _ = load("fastbev")
    features, geometry = data["features"].requires_grad_(), (data["points"], data["projection"])
    volume = compat.fast_bev_backproject(features, *geometry)
    assert torch.equal(volume, data["volume"])
    (gradient,) = torch.autograd.grad(volume, features, data["grad_volume"])
    assert_within(gradient, data["grad_features"], 2e-5)
    mean = compat.fast_bev_backproject(features, *geometry, mean=True)
    assert_within(mean, data["volume_mean"], 2e-5)
    numbered = torch.arange(1.0, 6 * 16 * 44 + 1, device=features.device).view(6, 1, 16, 44)
    assert torch.equal(compat.fast_bev_backproject(numbered, *geometry)[0] - 1, data["source"])


def test_simple_bev(load):
    data, _ = load("simplebev")

    def bev(features, cameras=slice(None)):
        projection = data["projection"][None, cameras]
        volume = compat.simple_bev_lift(features[None, cameras], data["points"], projection)
        return volume[0].transpose(1, 2).flatten(0, 1)

    features = data["features"].requires_grad_()
    assert_within(bev(features), data["bev"], 3e-4)
    assert_within(bev(features.detach().relu()), data["bev_relu"], 3e-4)
    (gradient,) = torch.autograd.grad(bev(features), features, data["grad_bev"])
    assert_within(gradient, data["grad_features"], 3e-4)
    for camera, alone in enumerate(data["per_camera"]):
        assert_within(bev(features, [camera]), alone.transpose(1, 2).flatten(0, 1), 3e-4)


def lss_grid(meta, device):
    low, high, dx = torch.tensor([meta[axis + "bound"] for axis in "xyz"], device=device).T
    return dx, low + dx / 2, ((high - low) / dx).long()


def kept_points(points, dx, bx, nx):
    """Each point's cell as the peers work it out, and whether it is on the grid."""
    index = ((points - (bx - dx / 2)) / dx).long()
    return index, ((index >= 0) & (index < nx)).all(-1)


def by_lss_pool(features, depth, points, *grid):
    return compat.lss_pool(features, depth, points, *grid)


def by_plan(features, depth, points, *grid):
    return fastbev.splat(features, depth, compat.lss_plan(points, *grid))


def by_bev_pool(features, depth, points, dx, bx, nx):
    index, kept = kept_points(points, dx, bx, nx)
    product = depth[..., None] * features.movedim(2, -1)[:, :, None]
    coords = torch.nn.functional.pad(index[kept], (0, 1))
    return torch.cat(compat.bev_pool(product[kept], coords, 1, nx[2], nx[0], nx[1]).unbind(2), 1)


def by_bev_pool_v2(features, depth, points, dx, bx, nx):
    index, kept = kept_points(points, dx, bx, nx)
    (x, y, z), (_, camera, _, row, column) = index[kept].T, kept.nonzero().T
    cells, order = ((z * nx[1] + y) * nx[0] + x).sort()
    pixels = (camera * depth.shape[3] + row) * depth.shape[4] + column
    ranks = [rank.int() for rank in (kept.flatten().nonzero()[order, 0], pixels[order], cells)]
    lengths = cells.unique_consecutive(return_counts=True)[1]
    shape, intervals = (1, *nx.flip(0), features.shape[2]), (lengths.cumsum(0) - lengths, lengths)
    pooled = compat.bev_pool_v2(depth, features.movedim(2, -1), *ranks, shape, *intervals)
    return torch.cat(pooled.unbind(2), 1).mT


@pytest.mark.parametrize("pooling", [by_lss_pool, by_plan, by_bev_pool, by_bev_pool_v2])
def test_lift_splat_shoot(load, device, pooling):
    data, meta = load("lss")
    features, logits = data["features"].requires_grad_(), data["depth_logits"].requires_grad_()
    depth, geometry = logits.softmax(1), (data["points"][None], *lss_grid(meta, device))
    bev = pooling(features[None], depth[None], *geometry)[0]
    assert_within(bev, data["bev"], 1e-4)
    gradients = torch.autograd.grad(bev, [features, depth, logits], data["grad_bev"])
    for name, gradient in zip(["features", "depth", "depth_logits"], gradients, strict=True):
        assert_within(gradient, data[f"grad_{name}"], 1e-4)
    ones = torch.ones_like(depth)[None]
    assert torch.equal(pooling(ones[:, :, :1], ones, *geometry)[0], data["count"])


def test_deformable_attention(load):
    data, _ = load("deform_attn")
    inputs = [data[name].requires_grad_() for name in ("value", "locations", "weights")]
    areas = data["spatial_shapes"].prod(1)
    starts = areas.cumsum(0) - areas
    output = compat.ms_deform_attn(inputs[0], data["spatial_shapes"], starts, *inputs[1:], 64)
    assert_within(output, data["output"], 5e-5)
    by_value, by_locations, by_weights = torch.autograd.grad(output, inputs, data["grad_output"])
    assert_within(by_value, data["grad_value"], 5e-5)
    assert_within(by_locations, data["grad_locations"], 5e-4)
    assert_within(by_weights, data["grad_weights"], 5e-5)
