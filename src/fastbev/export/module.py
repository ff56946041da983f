"""Exporting a torch module that knows nothing of fastbev's models."""

import inspect
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from fastbev.compiler.capture import tracing
from fastbev.compiler.program import HISTORY
from fastbev.errors import Error
from fastbev.export.bundle import export_bundle
from fastbev.export.samples import Data
from fastbev.files import PathLike
from fastbev.geometry import Grid, Rig, checks
from fastbev.nn.interface import Model, Outputs
from fastbev.nn.layers import copied, expect_type
from fastbev.nn.preprocessing import ChannelOrder, Normaliser, Preprocessing
from fastbev.nn.rigs import Cropping, Window
from fastbev.nn.settings import Settings
from fastbev.ops import Calibration
from fastbev.runtime import Verification

MAX_SIDE = 4096
_OFFERED = ("calibration", "history", "now_from_before", "has_history")


def export_module(
    module: nn.Module,
    path: PathLike,
    rig: Rig,
    input_size: Sequence[int] = (704, 256),
    precision: str | None = "float16",
    data: Data | None = None,
    *,
    mean: Sequence[float] = Preprocessing().mean,
    std: Sequence[float] = Preprocessing().std,
    order: ChannelOrder = "rgb",
    tops: Sequence[int] | None = None,
    history_seconds: float = 0.5,
    target: str | None = None,
) -> Verification:
    """Writes a bundle for raw images of `rig`, if every stage agrees with the module.

    `module(images)` takes (1, N, 3, H, W) and gives {name: tensor}. `input_size` is (W, H), and
    `data` calibrates INT8. docs/export.md has the rest.
    """
    levels = [checks.finite(name, each, (3,)) for name, each in (("mean", mean), ("std", std))]
    if levels[0].max() <= 1 and levels[1].max() < 1:  # of pixels from 0 to 1, as in torchvision
        levels = [255 * each for each in levels]
    settings = Preprocessing(
        order=order, mean=tuple(levels[0]), std=tuple(levels[1]), pad_to_multiple=1
    )
    with checks.about(f"{path} was not written"):
        model = Wrapped(module, _cropping(rig, input_size, tops), settings, history_seconds)
    return export_bundle(model, path, precision, rig, data=data, target=target)


class _Config(Settings):
    kind: Literal["module"] = "module"
    preprocessing: Preprocessing


class Wrapped(Model):
    """A module behind the interface of every model. It has no classes, only named outputs."""

    def __init__(
        self, module: nn.Module, cropping: Cropping, settings: Preprocessing, seconds: float = 0.5
    ) -> None:
        super().__init__()
        module = getattr(module, "_orig_mod", module)  # torch.compile's wrapper
        expect_type("module", module, nn.Module, "a torch module")
        if isinstance(module, Model):
            raise Error(f"module is of type {type(module).__name__}: call export_bundle")
        self.config = _Config(preprocessing=settings)
        self.cropping, self.rig = cropping, cropping.trained
        self.classes, self.map_classes, self.grid = (), (), Grid((0, 1), (0, 1), 1)
        self.preprocess = Normaliser(settings)
        with tracing():
            self.module = copied(module).to("cpu", torch.float32).eval().requires_grad_(False)
        self._takes = _arguments_of(module)
        remembers = HISTORY in self._takes
        self.history_seconds = checks.positive("history_seconds", seconds) if remembers else 0
        self.history_shape: tuple[int, ...] | None = None
        self._first: Tensor | None = None  # what stands for no history
        self._starts_otherwise = False  # than with a history of zeros
        calibration = Calibration.of(self.rig).to("cpu")
        shape = 2, 1, len(self.rig), *calibration.image_shape, 3
        generator = torch.Generator().manual_seed(0)
        images = torch.randint(256, shape, dtype=torch.uint8, generator=generator)
        before = _state(module)
        with torch.no_grad(), tracing():
            if self.history_seconds:
                self._learn_history(images[0], calibration)
            copied(self)._require_no_memory(images, calibration)
        if names := _changed(before, _state(module)):
            raise Error(
                f"a copy of the module writes to the original's `{names[0]}`: "
                "let its hook be a method of the module"
            )

    def forward(
        self,
        images: Tensor,
        calibration: Calibration,
        history: Tensor | None = None,
        now_from_before: Tensor | None = None,
        has_history: Tensor | None = None,
    ) -> Outputs:
        inputs, known = self.preprocess(images).contiguous(), history is not None
        past = history if known else self._first
        offered = {
            "calibration": calibration,
            "history": None if past is None else past.clone(),  # the module may work in place
            "now_from_before": torch.eye(4)[None] if now_from_before is None else now_from_before,
            "has_history": torch.tensor([known]) if has_history is None else has_history,
        }
        heads = self._called(inputs, offered)
        if self._starts_otherwise and known and has_history is not None:
            first = self._called(inputs, offered | {"history": None})
            heads = {name: torch.where(has_history[0], x, first[name]) for name, x in heads.items()}
        nothing = images[:, :0]
        return Outputs(heads.pop(HISTORY) if self.history_seconds else nothing, nothing, heads)

    def _first_history(self, images: Tensor, calibration: Calibration) -> Tensor:
        return self.forward(images, calibration).history

    def _called(self, images: Tensor, offered: Mapping[str, Any]) -> dict[str, Tensor]:
        outputs = self.module(images, **{name: offered[name] for name in self._takes})
        if not isinstance(outputs, Mapping) or not outputs.keys() - {HISTORY}:
            raise Error(
                f"the module gives a {type(outputs).__name__}, expected a dict of tensors by name"
            )
        for name, each in outputs.items():
            printable = isinstance(name, str) and name and name.isprintable()
            if not (printable and isinstance(each, Tensor)):
                raise Error(
                    f"the output {checks.shown(name)} is a {type(each).__name__}, "
                    "expected a tensor under a printable name"
                )
        if self.history_seconds and HISTORY not in outputs:
            raise Error("the module takes `history`, so it must also give an output of that name")
        return dict(outputs)

    def _require_no_memory(self, images: Tensor, calibration: Calibration) -> None:
        """A count or a queue may act only after more frames than verification has."""
        self(images[0], calibration)
        first = {name: each.clone() for name, each in self(images[1], calibration).heads.items()}
        before, again = _state(self.module), self(images[1], calibration).heads
        after = _state(self.module)
        same = all(x.allclose(again[name], 1e-4, 1e-5, True) for name, x in first.items())
        for name in _changed(before, after):
            counts = [
                [x if isinstance(x, int) else None for x in state.get(name, ())]
                for state in (before, after)
            ]
            if not same or counts[0] != counts[1]:
                raise Error(f"the module keeps `{name}` from frame to frame: use `history`")

    def _learn_history(self, images: Tensor, calibration: Calibration) -> None:
        """Its shape, and how a first frame goes, which a pipeline starts with zeros."""
        try:
            first = self(images, calibration)
        except (TypeError, AttributeError):  # it takes no None, but a zero may broadcast
            self._first = torch.zeros(())
            first = self(images, calibration)
            self._first = torch.zeros_like(first.history)
        self.history_shape = tuple(first.history.shape)
        zeros = torch.zeros_like(first.history), None, torch.tensor([False])
        second = self(images, calibration, *zeros)
        self._starts_otherwise = not all(
            a.shape == b.shape and torch.allclose(a, b, 1e-6, 1e-7)
            for a, b in zip(tree_leaves(first), tree_leaves(second), strict=True)
        )
        if second.history.shape != self.history_shape or not first.history.is_floating_point():
            raise Error("`history` must be floating point, and keep its shape from frame to frame")


def _arguments_of(module: nn.Module) -> set[str]:
    """Those that it takes after the images, of what a pipeline offers."""
    others = list(inspect.signature(module.forward).parameters.values())[1:]
    for each in others:
        variadic = each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
        if each.name not in _OFFERED and each.default is each.empty and not variadic:
            raise Error(
                f"the module needs `{each.name}`, but a pipeline gives only the images, "
                + ", ".join(_OFFERED)
            )
    return {each.name for each in others} & {*_OFFERED}


def _state(module: nn.Module) -> dict[str, list[Any]]:
    """What each attribute holds, through lists and dicts."""
    return {
        f"{path}.{key}".lstrip("."): tree_leaves(each)
        for path, part in module.named_modules()
        for key, each in (vars(part) | part._buffers).items()
        if key != "_buffers"
    }


def _changed(before: dict[str, list[Any]], after: dict[str, list[Any]]) -> list[str]:
    return [n for n, x in after.items() if [*map(id, x)] != [*map(id, before.get(n, ()))]]


def _cropping(rig: Rig, size: Sequence[int], tops: Sequence[int] | None) -> Cropping:
    expect_type("rig", rig, Rig, "a Rig")
    if not isinstance(size, Sequence) or len(size) != 2:
        raise Error(f"input_size is {checks.shown(size)}, expected (width, height)")
    window = Window(*(checks.whole("input_size", side, 1, MAX_SIDE) for side in size))
    lowest = [window.bottom(camera) for camera in rig]
    if tops is None:
        try:
            window.require_sight(rig, tops := lowest)
        except Error as error:
            problem = str(error).partition(". Train")[0]
            raise Error(f"{problem}. Give the rows of its training as `tops`") from None
    if len(tops) != len(rig):
        raise Error(f"tops has {len(tops)} rows for {len(rig)} cameras")
    tops = [
        checks.whole("a top", top, min(low, 0), low) for top, low in zip(tops, lowest, strict=True)
    ]
    return Cropping(window, window.fitted(rig, tops), tops == lowest)
