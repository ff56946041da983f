"""Times whole frames on each engine: six 1080p NV12 images on a GPU, to results on the host.

    python scripts/measure_frames.py make FOLDER [NAME...]
    python scripts/measure_frames.py time FOLDER [NAME...] --app build/app/fastbev_app

`make` writes the bundles, and needs no GPU. `time` prints a line of JSON for each bundle and
engine. Weights are random, but for the demo's, and INT8 is calibrated on one simulated frame.
"""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from importlib import import_module
from itertools import islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import fastbev
from fastbev import ops
from fastbev.bench.frame import SteadyDrive, random_model
from fastbev.export import bundle_bytes, module, samples
from fastbev.nn import quant
from fastbev.nn.engine import TorchEngine
from fastbev.nn.interface import Model
from fastbev.nn.models import open_model
from fastbev.nn.preprocessing import Preprocessing
from fastbev.nn.presets import PRESETS
from fastbev.runtime import Bundle, NativeEngine, OnnxEngine, Pipeline
from fastbev.runtime.bundle import DEMO_BUNDLE
from fastbev.simulate import Simulator

RIG = fastbev.builtin_rig().map(lambda camera: camera.resize(1920, 1080))
OTHER_SIZE = 736, 320  # of the input of every model but the presets
ENGINES: dict[str, Callable[[], Any]] = {
    "native": NativeEngine,
    "torch": TorchEngine,
    "onnx": OnnxEngine,
}


class Backbone(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.net = import_module("timm").create_model(name, features_only=True, out_indices=(4,))
        self.head = nn.Conv2d(self.net.feature_info.channels()[0], 16, 1)
        for part in self.modules():
            if isinstance(part, nn.BatchNorm2d):
                nn.init.ones_(part.weight)
                part.momentum = 1.0
        self.train()(
            nn.functional.interpolate(torch.randn(4, 3, 24, 24), 96, mode="bilinear")[None]
        )

    def forward(self, images: Tensor) -> dict[str, Tensor]:
        return {"codes": self.head(self.net(images[0])[0])}


def preset(name: str) -> Model:
    config = PRESETS[name].updated({"backbone": {"pretrained": None}})
    size = config.input.width, config.input.width * 9 // 16
    pictures = Simulator(RIG.map(lambda each: each.resize(*size))).clips([0], [[4.0]]).images[0, 0]
    return random_model(config, RIG, [ops.Image(each.contiguous(), "rgb") for each in pictures])


def wrapped(build: Callable[[str], nn.Module], name: str) -> Model:
    cropping = module._cropping(RIG, OTHER_SIZE, None)
    return module.Wrapped(build(name).eval(), cropping, Preprocessing(pad_to_multiple=1))


def from_the_tests(name: str) -> nn.Module:
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
    outsiders: Any = import_module("export.outsiders")
    outsiders.SIZE, outsiders.GRID = OTHER_SIZE, fastbev.Grid((-40, 40), (-40, 40), 0.5, (0, 1))
    made: nn.Module = outsiders.made(name)
    return made


MODELS: dict[str, Callable[[str], Model]] = {
    **dict.fromkeys(("slim", "wide"), preset),
    **dict.fromkeys(("resnet50", "mobilenetv2_100", "efficientnet_b0"), partial(wrapped, Backbone)),
    **dict.fromkeys(
        ("lift_splat", "simple_bev", "lanes", "history"), partial(wrapped, from_the_tests)
    ),
}
NAMES = ["demo-int8", *(f"{name}-{each}" for name in MODELS for each in ("float16", "int8"))]


def made(name: str) -> bytes:
    kind, _, precision = name.rpartition("-")
    torch.manual_seed(0)
    with torch.no_grad():
        demo = DEMO_BUNDLE.with_name("int8.safetensors")
        model = open_model(demo) if kind == "demo" else MODELS[kind](kind)
    if precision == "int8" and kind != "demo":
        frames = list(islice(samples._simulated(model, model.input_rig(RIG, True)), 1))
        model = quant.quantise(model)
        quant.calibrate(model, frames)
    return bundle_bytes(model, precision, RIG, any_rig=True, references=False)


def in_the_app(app: str, path: Path, multiprocessors: int | None) -> dict[str, Any]:
    command = [app, "time", str(path), "--device", "0", "--device-images", "--format", "nv12"]
    command += ["--size", "1920x1080", "--frames", "300", "--no-stages", "--kernels", "--json"]
    command += ["--multiprocessors", str(multiprocessors)] if multiprocessors else []
    found = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    kept = {
        key: found[key] for key in ("arena_bytes", "device_bytes", "opening_seconds", "kernels")
    }
    return {"microseconds": 1e3 * found["frame"]["median_ms"], **kept}


def from_python(engine: str, path: Path) -> dict[str, Any]:
    frames = torch.randint(256, (len(RIG), 1620, 1920), dtype=torch.uint8, device="cuda")
    images = {name: ops.Image(frame, "nv12") for name, frame in zip(RIG.names, frames, strict=True)}
    options: Any = {"engine": ENGINES[engine](), "cuda_graph": True, "device_images": True}
    with Pipeline(Bundle.open(path), "cuda", rig=RIG, any_rig=True, **options) as pipeline:
        return {"microseconds": 1e3 * SteadyDrive(pipeline, images).latency_ms()}


def timed(options: argparse.Namespace, path: Path) -> Iterator[dict[str, Any]]:
    for engine in options.engines:
        try:
            found = (
                in_the_app(options.app, path, options.multiprocessors)
                if engine == "app"
                else from_python(engine, path)
            )
        except (fastbev.Error, RuntimeError, subprocess.CalledProcessError) as error:
            found = {"failure": str(error)}
        yield {
            "bundle": path.stem,
            "engine": engine,
            "multiprocessors": options.multiprocessors,
            **found,
        }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=("make", "time"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--app", default="fastbev_app")
    parser.add_argument(
        "--engines", nargs="+", choices=("app", *ENGINES), default=("app", *ENGINES)
    )
    parser.add_argument("--multiprocessors", type=int, help="use a green context of this size")
    options = parser.parse_args()
    if options.action == "time" and options.multiprocessors and set(options.engines) != {"app"}:
        os.environ["FASTBEV_MULTIPROCESSORS"] = str(options.multiprocessors)
        torch.cuda.init()
        context = import_module("torch.cuda.green_contexts").GreenContext.create(
            num_sms=options.multiprocessors, device_id=0
        )
        context.set_context()
    options.folder.mkdir(exist_ok=True)
    for name in options.names:
        path = options.folder / f"{name}.bev"
        if options.action == "make":
            path.write_bytes(made(name))
            continue
        for row in timed(options, path):
            print(json.dumps(row), flush=True)


if __name__ == "__main__":
    main()
