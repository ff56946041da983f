"""The layer list on the native engine, against PyTorch."""

import json

import numpy as np
import pytest
import torch
from compiler.test_operators import CASES, norm
from export import kinds, outsiders
from export.outsiders import RIG, SIZE
from ops.conftest import one_torch_thread  # noqa: F401
from torch import nn
from torch.nn import functional as f

import fastbev
from fastbev import Bundle, Calibration, Grid, Pipeline
from fastbev.compiler import fuse
from fastbev.export import bundle_bytes, export_bundle, export_module, module, samples
from fastbev.export.bundle import require_same_layers
from fastbev.export.references import Entries
from fastbev.export.targeted import lint_bundle
from fastbev.nn import quant
from fastbev.nn.models import build_model
from fastbev.nn.preprocessing import Preprocessing
from fastbev.nn.presets import PRESETS
from fastbev.runtime import NativeEngine

pytestmark = pytest.mark.usefixtures("one_torch_thread")


@pytest.fixture(autouse=True)
def no_search(monkeypatch):
    monkeypatch.setenv("FASTBEV_SEARCH", "0")


class Calling(nn.Module):
    def __init__(self, function, *parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleList(parts)

    def forward(self, images):
        return {f"y{n}": y for n, y in enumerate(self.function(images[0], *self.parts))}


def pictures(seed):
    random = np.random.default_rng(seed)
    return {c.name: random.integers(256, size=(c.height, c.width, 3), dtype=np.uint8) for c in RIG}


def layers_of(bundle):
    return json.loads(bundle.entry("layers.json"))["layers"]


def check(network, device, limit, precision="float16", size=SIZE):
    """Each output is within `limit` of its largest value. Gives the layers."""
    settings = Preprocessing(mean=(128, 128, 128), std=(32, 32, 32), pad_to_multiple=1)
    model = module.Wrapped(network.eval(), module._cropping(RIG, size, None), settings)
    cameras = Calibration.of(model.rig).to("cpu")
    given = torch.from_numpy(model.prepare(pictures(0), RIG))[None]
    if precision == "int8":
        quant.calibrate(model := quant.quantise(model), [samples.Sample((given, cameras))])
    bundle = Bundle.from_bytes(bundle_bytes(model, precision, RIG, references=False))
    assert not bundle.left_out
    with Pipeline(bundle, device, engine=NativeEngine()) as pipeline, torch.no_grad():
        found = pipeline.step(pictures(0), np.eye(4), 0).outputs
        images = torch.as_tensor(pipeline.tensor("images")).cpu().float()
        wanted = (
            model(given, cameras).heads
            if precision == "int8"
            else network(images.permute(0, 3, 1, 2)[None])
        )
    assert found.keys() == wanted.keys()
    for name, each in wanted.items():
        own, largest = (
            torch.as_tensor(found[name]).cpu(),
            each.float().abs().max(),
        )
        torch.testing.assert_close(
            own,
            each.to(own.dtype),
            atol=limit * float(largest),
            rtol=0,
            msg=lambda text, name=name: f"{name}: {text}",
        )
    return layers_of(bundle)


def small(x):
    """(2, 4, 6, 7), as the cases of the ONNX writer take."""
    values = x.flatten()[1000 : 1000 + 3 * 336 : 3] + torch.arange(1, 337) * 7e-5  # with no ties
    return values.reshape(2, 4, 6, 7)


MORE = {
    "long rows": lambda x: (
        *(x.flatten(2).softmax(-1), x.flatten(1)[:, :300].softmax(1), x.softmax(2), x.softmax(3)),
        *(x.flatten(1)[:, :2053].amax(1), x.mean((2, 3)), x.var((0, 2, 3)), x.flatten(2).argmax(2)),
        *(f.layer_norm(x, x.shape[2:]), f.instance_norm(x), f.group_norm(x, 1), x.sum()[None]),
    ),
    "many steps": lambda x: (
        torch.cat([x[:, :, n : n + 1] * n for n in range(48)] + [x] * 30, 2),
        torch.stack([(x[..., n:] - x[..., : 96 - n]).abs().amax(-1) for n in range(1, 9)]),
        sum(x.roll(n, 3).sin() for n in range(70)),
    ),
    "grids": lambda x: [
        f.grid_sample(x, x[:, :2, :9, :5].movedim(1, -1), mode, outside, corners)
        for mode, outside, corners in [("bilinear", "border", True), ("nearest", "zeros", False)]
    ],
    "peaks": lambda x: [(f.max_pool2d(x.sigmoid(), 3, 1, 1) == x.sigmoid()) * x],
    "not finite": lambda x: [
        each.float().nan_to_num(7, 8, 9)
        for each in (x.log().relu(), x.sqrt().amax(1), x.sqrt().argmin(3), x / 0)
    ],
}


@pytest.mark.parametrize("case", [*CASES, *MORE])
def test_operators_give_what_pytorch_gives(case, device):
    function = MORE.get(case) or (lambda x: CASES[case](small(x)))
    has_products = case in ("reductions", "sampling", "masked attention", "types")
    check(Calling(function), device, 2e-3 if has_products else 2e-5)


def conv(inputs, outputs, *window, **more):
    return nn.Conv2d(inputs, outputs, *(window or (1,)), **more)


@pytest.mark.parametrize(("precision", "limit"), [("float16", 3e-3), ("int8", 0.03)])
def test_lopsided_layers_give_what_pytorch_gives(device, precision, limit):
    torch.manual_seed(0)
    parts = (
        nn.Sequential(nn.ZeroPad2d((0, 1, 2, 3)), conv(3, 21, (5, 2), (3, 2)), nn.GELU()),
        *(conv(21, 15, 3, 1, (2, 1), (2, 1), groups=3), conv(21, 42, 3, 2, 1, groups=21)),
        nn.Sequential(nn.MaxPool2d(3, 2, 1, ceil_mode=True), conv(21, 5, (1, 3)), nn.ReLU6()),
        nn.Sequential(nn.ConvTranspose2d(21, 6, 3, 2, 1, 1, 3), norm(6), nn.ReLU(), conv(6, 2)),
        nn.ConvTranspose2d(21, 8, (2, 4), (3, 2), (0, 2), dilation=(2, 1)),
        nn.Sequential(conv(21, 64), nn.PixelShuffle(2), conv(16, 3, 3), nn.Mish()),
        nn.Sequential(nn.AvgPool2d(5, 3, 2, count_include_pad=False), conv(21, 1)),
        nn.Sequential(nn.Upsample(scale_factor=(2, 3)), nn.ReflectionPad2d(1), conv(21, 7, 3)),
        nn.Sequential(nn.GroupNorm(3, 21), nn.PReLU(21), nn.Linear(48, 9), nn.LayerNorm(9)),
        nn.Sequential(nn.Flatten(2), nn.Conv1d(21, 3, 3, 2), nn.BatchNorm1d(3)),
        nn.Sequential(nn.Unflatten(1, (3, 7)), nn.Conv3d(3, 6, 3, (2, 1, 1), 1, groups=3)),
    )

    def network(x, stem, *rest):
        x = stem(x)
        return [each(x) for each in rest]

    check(Calling(network, *parts), device, limit, precision)


@pytest.mark.parametrize(("precision", "limit"), [("float16", 3e-3), ("int8", 0.03)])
def test_what_lies_next_to_a_convolution_needs_no_layer_of_its_own(device, precision, limit):
    def network(x, stem, down, half, up, linear, last):
        x = f.max_pool2d(f.silu(stem(x)), 2)
        coarse = f.interpolate(f.hardswish(down(x)), scale_factor=2)[:, :, :23, :47]
        x = (x[:, :, 1:, 1:] + coarse).relu()
        x = half(x[:, 16:]).clamp(-0.1, 0.2) * torch.linspace(0, 1, 23 * 47).view(23, 47)
        x = f.gelu(linear(up(x).movedim(1, -1))).movedim(-1, 1)
        return [last(x).movedim(1, -1).sigmoid()]

    torch.manual_seed(0)
    up = nn.Sequential(nn.ConvTranspose2d(16, 16, 2, 2), norm(16), nn.ReLU())
    parts = conv(3, 32, 3, 1, 1), conv(32, 32, 2, 2), conv(16, 16), up, nn.Linear(16, 9), conv(9, 5)
    layers = check(Calling(network, *parts), device, limit, precision)
    assert [each["kind"] for each in layers if each["kind"] != "max_pool"] == ["convolution"] * 7


@pytest.mark.parametrize(("precision", "limit"), [("float16", 3e-3), ("int8", 0.03)])
def test_a_dilated_window_too_wide_for_shared_memory_loses_its_gaps(precision, limit):
    def network(x, stem, near, far, lopsided, depthwise):
        x = stem(x)
        return near(x), (far(x) + x).relu(), lopsided(x), depthwise(x)

    torch.manual_seed(0)
    parts = conv(3, 64, 4, 4), conv(64, 8, 3, 1, 2, 2), conv(64, 64, 3, 1, 18, 18)
    parts += conv(64, 8, (2, 5), (1, 2), (19, 20), (40, 9)), conv(64, 64, 3, 1, 20, 20, 64)
    layers = check(Calling(network, *parts), "cpu", limit, precision)
    gaps = [each["window"]["dilation"] for each in layers if "window" in each]
    assert sorted(gaps) == [[1, 1]] * 4 + [[2, 2]]


def test_an_activation_that_no_table_follows_is_computed(device):
    def network(x, *layers):
        steps = torch.exp, torch.square, torch.sin, lambda y: (y / 9).tanh()
        pairs = zip((*steps, torch.tanh), layers, strict=True)
        return [step(layer(x)).movedim(1, -1) for step, layer in pairs]

    torch.manual_seed(0)
    layers = check(Calling(network, *(conv(3, 8) for _ in range(5))), device, 1e-2)
    assert [n["name"] for n in layers if n["kind"] == "elementwise"] == ["y0", "y1", "y2", "y3"]


def test_a_graph_with_an_operator_that_it_lacks_is_left_out_with_the_reason():
    network = Calling(lambda x: [f.grid_sample(x, x[..., :2], "bicubic", align_corners=True)])
    model = module.Wrapped(network, module._cropping(RIG, SIZE, None), Preprocessing())
    bundle = Bundle.from_bytes(bundle_bytes(model, "float16", RIG, references=False))
    assert "grid_sampler_2d" in bundle.left_out["image"]
    assert "layers" not in Bundle.from_bytes(bundle_bytes(model, "float32", RIG)).manifest


def test_export_leaves_out_layers_that_differ_from_the_model(tmp_path, monkeypatch):
    monkeypatch.setattr(fuse, "_window", lambda *pairs, real=fuse._window: real(*pairs[:3], [2, 2]))
    network = Calling(lambda x, layer: [layer(x)], conv(3, 8, 3))
    assert export_module(network, tmp_path / "a.bev", RIG, SIZE).ok
    bundle = Bundle.open(tmp_path / "a.bev")
    assert "differed from the model in stage image" in bundle.left_out["image"]
    assert bundle.verify(NativeEngine()).ok


def require_native(model, rig, device="cpu"):
    bundle = Bundle.from_bytes(bundle_bytes(model, "float16", rig, any_rig=True))
    assert not bundle.left_out
    assert (found := bundle.verify(NativeEngine(), device)).ok, found.message
    return [each["name"] for each in layers_of(bundle) if each["kind"] == "elementwise"]


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["lift_splat", "simple_bev", "fast_bev"])
def test_outsiders_models_verify_on_a_gpu(name):
    cropping = module._cropping(RIG, SIZE, None)
    model = module.Wrapped(outsiders.made(name), cropping, Preprocessing(pad_to_multiple=1))
    require_native(model, RIG, "cuda")


@pytest.mark.parametrize("name", ["tiny", "slim", "street", "wide"])
def test_presets_are_convolutions_but_for_geometry_and_depth(name):
    small = {"input": {"width": 96, "height": 32}, "grid": {"cells": 16}, "rig": RIG}
    config = PRESETS[name].updated(small | {"backbone": {"pretrained": None}})
    model, rig = kinds.stirred(lambda: build_model(config))
    for key, gain in model.state_dict().items():
        gain *= 0.2 if key.endswith(("bn3.weight", "guess.weight")) else 1  # or depths are touchy
    others = require_native(model, rig)
    assert others[-1:] == ([] if config.splat is None else ["depth"])


@pytest.mark.parametrize(
    ("name", "precision"),
    [
        ("resnet50", "float16"),
        ("mobilenetv2_050", "int8"),
        ("mobilenetv3_small_075", "int8"),
        ("efficientnet_b0", "float16"),
        ("regnety_002", "int8"),
        ("regnetx_002", "float16"),
    ],
)
def test_backbones_give_what_pytorch_gives(name, precision):
    import timm

    torch.manual_seed(0)
    options = {"zero_init_last": False} if name.startswith("re") else {}
    backbone = timm.create_model(name, features_only=True, out_indices=(2,), **options)
    for part in backbone.modules():
        part.momentum = 1.0  # so that the norms keep the maps near 1
    with torch.no_grad():
        backbone.train()(2 * torch.randn(2, 3, 38, 70))
    network = Calling(lambda x, net: [net(x)[0].movedim(1, -1)], backbone)
    layers = check(network, "cpu", 0.01 if precision == "float16" else 0.06, precision, (70, 38))
    assert all("se" in n["name"] for n in layers[:-1] if n["kind"] == "elementwise")


class Viewing(outsiders.Cameras):
    def __init__(self, heights, width, splats):
        super().__init__()
        self.grid, self.splats = Grid((-6, 14), (-5, 11), 0.5, heights), splats
        self.after = nn.Sequential(conv(8 * len(heights), width), norm(width), nn.ReLU())

    def forward(self, images, calibration):
        maps = self.features(images)
        if self.splats:
            plan = fastbev.LiveSplatPlan(calibration, self.grid, range(1, 9))
            return {"bev": self.after(fastbev.splat(maps, maps.softmax(2), plan))}
        return {"bev": self.after(fastbev.project(maps, fastbev.LivePlan(calibration, self.grid)))}


@pytest.mark.parametrize(
    ("heights", "width", "splats", "viewed"),
    [((0,), 3, False, 3), ((0,), 3, True, 3), ((0,), 7, False, 8), ((0, 1), 3, False, 16)],
)
def test_a_1x1_goes_before_a_view_where_that_is_cheaper(tmp_path, heights, width, splats, viewed):
    torch.manual_seed(0)
    network = Viewing(heights, width, splats).eval()
    assert export_module(network, tmp_path / "a.bev", RIG, SIZE, "float32").ok  # against the module
    tensors = Bundle.open(tmp_path / "a.bev").manifest["tensors"]
    assert tensors["splatted" if splats else "projected"]["shape"] == [1, 32, 40, viewed]


class InLevels(outsiders.Cameras):
    """A view between two layers, and a U-Net's sum after it."""

    def __init__(self, splats, width):
        super().__init__()
        self.grid, self.splats = Grid((-6, 14), (-5, 11), 0.5), splats
        self.before, self.depths, self.first = conv(8, width), conv(8, 8), conv(width, 16)
        self.down, self.last = nn.Conv2d(16, 16, 3, 2, 1), conv(16, 16)

    def forward(self, images, calibration):
        maps = self.features(images)[0]
        features = self.before(maps)[None]
        if self.splats:
            plan = fastbev.LiveSplatPlan(calibration, self.grid, range(1, 9))
            view = fastbev.splat(features, self.depths(maps).softmax(1)[None], plan)
        else:
            view = fastbev.project(features, fastbev.LivePlan(calibration, self.grid))
        fine = self.first(view).relu()
        return {"bev": self.last(fine + f.interpolate(self.down(fine), scale_factor=2))}


@pytest.mark.parametrize("width", [32, 48, 8])
@pytest.mark.parametrize("splats", [False, True])
def test_int8_passes_through_a_view_and_a_skip_connection(device, splats, width):
    torch.manual_seed(0)
    model = calibrated(InLevels(splats, width))
    given = torch.from_numpy(model.prepare(pictures(0), RIG))[None]
    cameras = Calibration.of(model.rig).to("cpu")
    rounding = {name.rpartition(".")[2] for name, x in model.layers.items() if x.rounds_result}
    assert {"before", "first"} <= rounding <= {"before", "first", "down"}

    bundle = Bundle.from_bytes(bundle_bytes(model, "int8", RIG, references=False))
    buffers = {each["name"]: each for each in json.loads(bundle.entry("layers.json"))["buffers"]}
    names = ("context", "splatted") if splats else ("features", "projected")
    assert [buffers[name]["type"] for name in names] == ["int8"] * 2
    assert not any("first" in n and each["type"] != "int8" for n, each in buffers.items())

    moved = np.array([camera.ego_from_camera for camera in RIG])
    moved[0, 1, 3] += 0.1  # so that no fixed plan serves
    with Pipeline(bundle, device, engine=NativeEngine()) as pipeline, torch.no_grad():
        for poses in None, moved:
            found = pipeline.step(pictures(0), np.eye(4), 0, ego_from_camera=poses).outputs["bev"]
            posed = cameras if poses is None else cameras.with_poses(torch.tensor(poses)[None])
            wanted = model(given, posed).heads["bev"].numpy()
            assert np.abs(found - wanted).mean() < 0.02 * wanted.std((2, 3)).mean()


class Sums(outsiders.Cameras):
    """Each term of its sum has another reader, so no layer takes the sum in."""

    def __init__(self, ending):
        super().__init__()
        self.ending, self.left, self.right, self.last = ending, conv(8, 8), conv(8, 8), conv(8, 8)

    def forward(self, images):
        maps = self.features(images)[0]
        left, right = self.left(maps), (3 * self.right(maps)).relu()
        return {"sum": left + right, "right": self.last(right), "left": self.ending(self, left)}


def calibrated(network):
    cropping, settings = module._cropping(RIG, SIZE, None), Preprocessing(pad_to_multiple=1)
    model = quant.quantise(module.Wrapped(network.eval(), cropping, settings))
    given = torch.from_numpy(model.prepare(pictures(0), RIG))[None]
    quant.calibrate(model, [samples.Sample((given, Calibration.of(model.rig).to("cpu")))])
    return model


def test_a_rounded_term_of_a_sum_is_held_to_its_own_layer(tmp_path):
    model = calibrated(Sums(lambda _, left: left))
    (rounding,) = (each for each in model.layers.values() if each.rounds_result)
    assert export_bundle(model, tmp_path / "a.bev", rig=RIG).ok
    graphs = Entries.unzipped((tmp_path / "a.bev").read_bytes())[1].graphs()
    rounding.result.scale.mul_(2)
    with pytest.raises(fastbev.Error, match=r"right.* differs from the model in its result scale"):
        require_same_layers(model, graphs)


def test_a_sum_of_two_layers_results_suits_tensorrt():
    model = calibrated(Sums(lambda own, left: own.last(left)))
    assert sum(each.rounds_result for each in model.layers.values()) == 1
    lint_bundle(bundle_bytes(model, "int8", RIG, references=False), "jetpack-6.2").require_ok()


class Uneven(outsiders.Cameras):
    """Half of the channels before its view are far larger than the others."""

    def __init__(self, sliced):
        super().__init__()
        self.sliced, self.before, self.last = sliced, conv(8, 16), conv(8 if sliced else 16, 8)
        self.before.weight.data[:8] *= 100

    def forward(self, images, calibration):
        maps = self.before(self.features(images)[0])[None]
        plan = fastbev.LivePlan(calibration, Grid((-6, 14), (-5, 11), 1))
        view = fastbev.project(maps[:, :, 8:] if self.sliced else maps, plan)
        return {"bev": self.last(view if self.sliced else f.instance_norm(view))}


@pytest.mark.parametrize("sliced", [False, True])
def test_small_channels_are_not_rounded_away_before_a_view(tmp_path, sliced):
    torch.manual_seed(0)
    export_module(Uneven(sliced), tmp_path / "a.bev", RIG, SIZE, "int8", "simulator")
    assert Bundle.open(tmp_path / "a.bev").manifest["about"]["int8_errors"]["bev"] < 0.1
