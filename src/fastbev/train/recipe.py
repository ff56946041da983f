"""The YAML file that describes a training run."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import torch
from pydantic import Field, PositiveFloat, model_validator

from fastbev import files
from fastbev.data.layouts import SIMULATOR
from fastbev.errors import Error
from fastbev.geometry import checks, plain_yaml
from fastbev.nn.presets import MAX_FILE_BYTES
from fastbev.nn.settings import Settings

FORMAT = 1

Share = Annotated[float, Field(ge=0, le=1)]
Zoom = Annotated[float, Field(ge=0.5, le=2)]


class DataSettings(Settings):
    """`path` is "simulator", a traffic log, or whatever `open_dataset` takes with these options."""

    path: str
    root: str | None = None
    version: str | None = None
    drives: tuple[str, ...] | None = None
    maps: dict[str, str] | None = None
    rename: dict[str, str] | None = None  # the data's classes, to the model's names for them


class ImageAugmentation(Settings):
    zoom: tuple[Zoom, Zoom] = (1.0, 1.0)
    shift: float = Field(default=0.0, ge=0, le=0.25)  # a share of the input's size
    rotation_deg: float = Field(default=0.0, ge=0, le=45)
    flip: Share = 0.0
    brightness: float = Field(default=0.0, ge=0, le=0.9)
    colour: float = Field(default=0.0, ge=0, le=0.9)  # of saturation, contrast and hue


class BevAugmentation(Settings):
    rotation_deg: float = Field(default=0.0, ge=0, le=180)
    scale: tuple[Zoom, Zoom] = (1.0, 1.0)
    mirror: Share = 0.0  # left for right
    reverse: Share = 0.0  # front for back
    mirror_images: bool = False  # with the ego frame, which shows the street's mirror image
    tilt_deg: float = Field(default=0.0, ge=0, le=5)  # about x and y, which slopes the ground


class Augmentation(Settings):
    image: ImageAugmentation = ImageAugmentation()
    bev: BevAugmentation = BevAugmentation()
    without_history: Share = 0.1  # so that the first frame of a drive works too


class OptimiserSettings(Settings):
    name: Literal["adamw", "muon"] = "adamw"
    rate: float = Field(default=2e-3, gt=0, le=1)
    backbone_rate: float | None = Field(default=None, gt=0, le=1)  # if it is only to be fine-tuned
    weight_decay: Share = 0.01
    clip: PositiveFloat = 10.0
    warm_up: Share = 0.03  # shares of the budget
    decay: Share = 0.6
    average: float = Field(default=0.0, ge=0, lt=1)  # what a step keeps of the weights' EMA


class MachineSettings(Settings):
    """How a run is carried out. These may change when it resumes."""

    precision: Literal["auto", "bfloat16", "float32"] = "auto"
    cuda_graph: bool = True
    compile: tuple[Literal["model", "simulator"], ...] = ()
    compile_backend: Literal["inductor", "aot_eager"] = "inductor"
    tune_convolutions: bool = False
    workers: int = Field(default=0, ge=0, le=256)
    cache_megabytes: int = Field(default=1024, ge=0, le=2**22)
    save_seconds: float = Field(default=60.0, ge=0)
    log_steps: int = Field(default=50, ge=1)

    def bfloat16(self, device: torch.device) -> bool:
        return self.precision == "bfloat16" or (self.precision == "auto" and device.type == "cuda")

    def compiles(self, part: str, device: torch.device) -> bool:
        """On the CPU, Inductor takes longer than it saves."""
        return part in self.compile and (
            device.type == "cuda" or self.compile_backend != "inductor"
        )


class Borrowing(Settings):
    """The weights of these stages, wherever their shapes fit, come from another model."""

    model: str
    stages: tuple[str, ...] = Field(min_length=1)


class Budgeted(Settings):
    steps: int | None = Field(default=None, ge=1, le=10**9)
    seconds: PositiveFloat | None = None

    @model_validator(mode="after")
    def _one_budget(self) -> "Budgeted":
        if (self.steps is None) == (self.seconds is None):
            raise Error("give the budget as either steps or seconds")
        return self


class Recipe(Budgeted):
    model: str | dict[str, Any] = "tiny"
    start_from: str | None = None  # a model file, whose configuration then replaces `model`
    borrow: Borrowing | None = None
    data: DataSettings | None = None  # `fit` may be given a Dataset in its place
    validation: DataSettings | None = None
    validations: int = Field(default=1, ge=1, le=1000)  # evenly spread, the last at the end
    validation_frames: int | None = Field(default=None, ge=1)
    batch: int = Field(default=8, ge=1, le=1024)  # in each process
    simulated: int = Field(default=0, ge=0)  # of those, beside stored ones, from the simulator
    render_scale: float = Field(default=1.0, ge=0.25, le=1)  # of the input, in the simulator
    car_parks: Share = 0.0  # the chance of one on each side of a simulated street
    either_way: Share = 0.0  # of the heading's loss, which a backward heading satisfies too
    freeze: tuple[str, ...] = ()  # parts of the model
    max_objects: int = Field(default=256, ge=1, le=4096)
    balance: Share = 0.0  # how much more often frames with rare classes are drawn
    seed: int = Field(default=0, ge=0, lt=2**32)
    optimiser: OptimiserSettings = OptimiserSettings()
    augmentation: Augmentation = Augmentation()
    machine: MachineSettings = MachineSettings()

    @model_validator(mode="after")
    def _consistent(self) -> "Recipe":
        if self.simulated > self.batch:
            raise Error(f"simulated is {self.simulated}, but a batch has only {self.batch} frames")
        if self.start_from and self.borrow:
            raise Error("give either start_from or borrow")
        if self.is_simulated and self.augmentation.image != ImageAugmentation():
            raise Error("augmentation.image is for stored images: the simulator never repeats one")
        if self.is_simulated and self.balance:
            raise Error("balance is for stored frames: the simulator never repeats one")
        return self

    @property
    def is_simulated(self) -> bool:
        return self.data is not None and self.data.path == SIMULATOR

    def progress(self, steps: int, seconds: float) -> float:
        """The share of the budget that is spent."""
        return min(steps / self.steps if self.steps else seconds / (self.seconds or 1), 1.0)


def load_recipe(path: files.PathLike, changes: Sequence[str] = ()) -> Recipe:
    """Reads a recipe. Each change is such as `optimiser.rate=1e-3`, with its value in YAML.

    Paths start at the file's folder, but those in a change at the working folder.
    """
    text = files.read_text(path, MAX_FILE_BYTES)
    with checks.about(str(path)):
        values = plain_yaml.parse(text)
        if not isinstance(values, dict):
            raise Error("expected settings, such as `data: simulator` and `steps: 1000`")
        if (found := values.pop("format", str(FORMAT))) != str(FORMAT):
            raise Error(f"its format is {checks.shown(found)}, but this fastbev reads {FORMAT}")
        _anchor_paths(values, Path(path).parent)
        for change in changes:
            apply_change(values, change)
        _anchor_paths(values, Path())
        return Recipe(**values)


def apply_change(values: dict[str, Any], change: str) -> None:
    key, equals, text = change.partition("=")
    with checks.about(f"the change {checks.shown(change)}"):
        if not equals:
            raise Error("expected KEY=VALUE")
        *parents, name = key.strip().split(".")
        for parent in parents:
            if parent == "model" and isinstance(values.get(parent), str):
                values[parent] = {"preset": values[parent]}
            if not isinstance(values.get(parent), dict):
                values[parent] = {}
            values = values[parent]
        if name in ("steps", "seconds") and (not parents or name in values):
            values.update(steps=None, seconds=None)
        values[name] = plain_yaml.parse(text)


def _anchor_paths(values: dict[str, Any], folder: Path) -> None:
    def anchor(section: object, key: str, names: tuple[str, ...] = ()) -> None:
        path = section.get(key) if isinstance(section, dict) else None
        if isinstance(section, dict) and isinstance(path, str) and path not in names:
            section[key] = os.path.abspath(folder / os.path.expanduser(path))

    for key in ("data", "validation"):
        if isinstance(values.get(key), str):
            values[key] = {"path": values[key]}
        anchor(values.get(key), "path", (SIMULATOR,))
        anchor(values.get(key), "root")
        maps = values[key].get("maps") if isinstance(values.get(key), dict) else None
        for prefix in maps if isinstance(maps, dict) else ():
            anchor(maps, prefix)
    anchor(values, "start_from", ("demo",))
    anchor(values.get("borrow"), "model", ("demo",))
    if isinstance(model := values.get("model"), dict):
        anchor(model, "rig")
        backbone = model.get("backbone")
        weights = backbone.get("pretrained") if isinstance(backbone, dict) else None
        if isinstance(weights, str) and os.path.exists(folder / weights):  # else a name on the hub
            anchor(backbone, "pretrained")
