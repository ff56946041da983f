import itertools

import pytest
import torch
from ops.support import noise
from torch.nn import functional
from torch.testing import assert_close

import fastbev
from fastbev import compat

RULES = list(itertools.product(["bilinear", "nearest"], ["zeros", "border"], [False, True]))
each_rule = pytest.mark.parametrize("rule", RULES, ids=str)


def inputs(device, size=(5, 9)):
    generator = torch.Generator().manual_seed(3)
    maps = torch.randn(2, 7, *size, generator=generator)
    return maps.to(device), (torch.rand(2, 11, 6, 2, generator=generator) * 3 - 1.5).to(device)


def by_plan(maps, grid, *rule):
    plan = compat.grid_sample_plan(grid, maps.shape[2:], *rule)
    return fastbev.project(maps[None], plan).view(*maps.shape[:2], *grid.shape[1:3])


@each_rule
@pytest.mark.parametrize("size", [(5, 9), (1, 4), (1, 1)], ids=str)
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_results_and_gradients_are_torch_s(device, rule, size, layout):
    maps, grid = inputs(device, size)
    both = [maps.contiguous(memory_format=layout).requires_grad_(), grid.requires_grad_()]
    ours, theirs = compat.grid_sample(*both, *rule), functional.grid_sample(*both, *rule)
    assert_close(ours, theirs)
    assert ours.is_contiguous(memory_format=torch.contiguous_format if size == (1, 1) else layout)
    gradient = noise(ours.shape).to(device)
    found, expected = (torch.autograd.grad(each, both, gradient) for each in (ours, theirs))
    assert_close(found, expected, rtol=1e-5, atol=3e-5)


@each_rule
def test_a_plan_gives_the_same(device, rule):
    maps, grid = inputs(device)
    maps.requires_grad_()
    ours, theirs = by_plan(maps, grid, *rule), functional.grid_sample(maps, grid, *rule)
    assert_close(ours, theirs)
    gradient = noise(ours.shape).to(device)
    assert_close(*(torch.autograd.grad(each, maps, gradient) for each in (ours, theirs)))


@pytest.mark.parametrize("sample", [compat.grid_sample, by_plan])
def test_ties_go_to_the_even_pixel(device, sample):
    row = torch.tensor([[[[10.0, 11, 12, 13]]]], device=device)
    grid = torch.tensor([[[[x, 0] for x in (-1, -0.5, 0, 0.5, 1)]]], device=device)
    assert sample(row, grid, "nearest").flatten().tolist() == [10, 10, 12, 12, 0]


@each_rule
@pytest.mark.parametrize("sample", [compat.grid_sample, by_plan])
def test_positions_that_are_not_finite_give_zero(device, rule, sample):
    far = [torch.nan, torch.inf, -torch.inf, 3e38, -3e38]
    grid = torch.tensor([[[[x, 0] for x in far], [[0, y] for y in far]]], device=device)
    edge = float(rule[1] == "border")
    result = sample(torch.ones(1, 1, 5, 9, device=device), grid, *rule)
    assert result[0, 0].tolist() == [[0, 0, 0, edge, edge]] * 2


def test_half_precision_maps_keep_float32_positions(device):
    row = torch.zeros(1, 1, 1, 1920, dtype=torch.float16, device=device)
    row[..., 1501] = 100
    grid = torch.tensor([[[[(2 * 1500.3 + 1) / 1920 - 1, 0]]]], device=device)
    assert compat.grid_sample(row, grid).item() == pytest.approx(30, abs=0.05)


@pytest.mark.parametrize("grid_dtype", [torch.float32, torch.float16])
def test_autocast_gives_torch_s_type(device, grid_dtype):
    maps, grid = inputs(device)
    maps, grid = maps.half(), grid.to(grid_dtype)
    with torch.autocast(device, torch.float16):
        ours = compat.grid_sample(maps, grid)
        assert ours.dtype == functional.grid_sample(maps, grid, align_corners=False).dtype
    exact = functional.grid_sample(maps.float(), grid.float(), align_corners=False)
    assert_close(ours.float(), exact, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize("shape", [(0, 7, 11, 6), (2, 0, 11, 6), (2, 7, 0, 6)], ids=str)
def test_empty_inputs(device, shape):
    maps, grid = inputs(device)
    maps = maps[: shape[0], : shape[1]].requires_grad_()
    result = compat.grid_sample(maps, grid[: shape[0], : shape[2]])
    assert result.shape == shape
    assert not torch.autograd.grad(result.sum(), maps)[0].any()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m, g: compat.grid_sample(m, g, "bicubic"), "mode is 'bicubic'"),
        (lambda m, g: compat.grid_sample(m, g, padding_mode="reflection"), "'reflection'"),
        (lambda m, g: compat.grid_sample(m[None], g[None]), "5 dimensions"),
        (lambda m, g: compat.grid_sample(m, g[:1]), r"grid has shape .* \(2, Y, X, 2\)"),
        (lambda m, g: compat.grid_sample(m.double(), g.double()), "float64"),
        (lambda m, g: compat.grid_sample(m.byte(), g), "uint8"),
        (lambda m, g: compat.grid_sample(m.numpy(), g), "expected a torch tensor"),
        (lambda m, g: compat.grid_sample_plan(g, (5, 9), "bicubic"), "mode is 'bicubic'"),
        (lambda m, g: compat.grid_sample_plan(g, m.shape), r"expected \(h, w\)"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(fastbev.Error, match=message):
        call(*inputs("cpu"))
