"""A model in INT8: its Program, with layers that can be calibrated and trained, and its file.

The file holds the layers, and the float model's weights that those have not taken in.
"""

import copy
import re
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fastbev.compiler import quantise as passes
from fastbev.compiler.program import HISTORY, Cameras, Layer, Node, Program, Subgraph
from fastbev.compiler.values import again, emit, rebuilt
from fastbev.errors import Error
from fastbev.geometry import Rig
from fastbev.nn.conv_model import ConvModel
from fastbev.nn.interface import Decoded, Model, Outputs, Targets, check_frame
from fastbev.nn.layers import copied, planes
from fastbev.nn.slim_decoder import SlimHeads
from fastbev.nn.tracing import ForwardInputs, as_history, given_to, heads_of, program_of
from fastbev.nn.weights import require_fit, with_weights
from fastbev.ops import Calibration
from fastbev.ops.calibration import require_calibration

Same = TypeVar("Same", bound="Int8Model")

_UNITS = "units."
_ZERO = ("bias", "running_mean", "num_batches_tracked")
_SPARE_WEIGHTS = 1 << 22  # only training has some, and a file cannot ask for more than it holds
# An int8-1 file's name for a layer, from today's: that of its module in the float model.
_RELEASED_NAMES = {
    r"^encoder\.stem\.0(?::(.))?$": lambda m: f"encoder.stem.units.{m[1] or 0}",
    r"^encoder\.fuse\.0\.0:1$": "encoder.position.unit",
    r"^encoder\.fuse\.0\.0:.$": "encoder.fuse.units.0",
    r"^encoder\.(fuse\.\d+|down|up|out)\b": r"encoder.body.\1",
    r"^splat\.mix\.0:(.)$": lambda m: f"splat.mix.units.{1 - int(m[1])}",
    r"^project\.reduce$": "project",
    r"^detection\.mix\.0$|^(segmentation)\.body$": lambda m: f"heads.{m[1] or 'detection'}.0",
    r"^detection\.predict$|^(segmentation)\.classifier$": lambda m: (
        f"heads.{m[1] or 'detection'}.1"
    ),
    r"^decoder\.": "heads.decoder.",
    r"\.first\.0$": ".body.0",
    r"\.second$": ".last",
    r"^((?:network\.)?backbone)\.conv1$": r"\1.stem.0",
    r"^((?:network\.)?backbone)\.layer(\d)\b": lambda m: f"{m[1]}.stages.{int(m[2]) - 1}",
    r"(\.stages\.\d\.\d+)\.conv(\d)\b": lambda m: f"{m[1]}.body.{int(m[2]) - 1}",
    r"(\.stages\.\d\.\d+)\.downsample\.0$": r"\1.shortcut",
}


class _Source:
    """The float model, and its Program for each kind of input. Copies of a model share it."""

    def __init__(self, model: Model) -> None:
        self.model, self._programs = model, dict[object, Program]()

    def __deepcopy__(self, _: object) -> "_Source":
        return self

    def program(self, calibration: Calibration) -> Program:
        absent = calibration.intrinsics is None, calibration.optics is None
        key = (
            calibration.matrices.shape[1:],
            tuple(calibration.image_shape),
            calibration.placement,
            absent,
        )
        if key not in self._programs:
            self._programs[key] = program_of(self.model, calibration)
        return self._programs[key]


class _Bound(dict[Program, tuple[Program, Subgraph | None]]):
    """Programs that hold one model's layers, so a copy of that starts with none."""

    def __deepcopy__(self, _: object) -> "_Bound":
        return _Bound()


class Int8Model(Model):
    """A model with fake quantisers, which can be fine-tuned and exported.

    Until it is calibrated, every layer is in floating point. `config` is the float model's.

    Its parameters are those of the folded convolutions. The spatial mask becomes float16.
    """

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.config, self.rig, self.grid = model.config, model.rig, model.grid
        self.cropping, self.lidar_position = model.cropping, model.lidar_position
        self.classes, self.map_classes = model.classes, model.map_classes
        self.history_seconds, self.simulator_only = model.history_seconds, model.simulator_only
        model = copied(model).to("cpu", torch.float32).eval()
        if isinstance(model, SlimHeads) and (mask := model.decoder.mask) is not None:
            # Reuse's tiles bring it in float16, and its last bits decide which way levels fall.
            mask.data = mask.data.half().float()
        self._source, self._bound = _Source(model), _Bound()
        self._usual = Calibration.of(self.rig)
        layers = self._source.program(self._usual).layers
        self.units = nn.ModuleDict(
            {n.replace(".", "/"): copy.deepcopy(x) for n, x in layers.items()}
        )
        self.errors: dict[str, float] = {}  # of its outputs, if `export_bundle` calibrated it
        self.released_digests: dict[str, str] = {}  # for `weights_digest`, of an int8-1 file

    @property
    def outline(self) -> Model:
        """The float model, on the CPU. It knows the shapes, the losses and the decoding."""
        model = copy.copy(self._source.model)
        model._every_camera = self._every_camera
        return model

    @property
    def program(self) -> Program:
        """For its own cameras."""
        return self._for(self._usual)[0]

    @property
    def layers(self) -> dict[str, Layer]:
        """Those that can be INT8, by the names of their modules in the float model."""
        return {name: node.op for name, node in passes.quantisable(self.program).items()}

    @property
    def float_layers(self) -> list[str]:
        return [name for name, layer in self.layers.items() if not layer.int8]

    def forward(self, *arguments: Any, **named: Any) -> Outputs:
        frame = ForwardInputs(*arguments, **named)
        program, given = self._fed(frame)
        tensors = program.run(given, Cameras(frame.calibration))
        results = {name: tensors[node.name].flatten(0, 1) for name, node in program.outputs.items()}
        bev = planes(tensors["bev"][:, 0]) if self.classes else frame.images[:, :0]
        history = as_history(self, results[HISTORY]) if self.history_seconds else bev
        results = {n: x.float() if x.is_floating_point() else x for n, x in results.items()}
        return Outputs(history, bev, heads_of(self._source.model, results))

    def stages(self) -> dict[str, nn.Module]:
        return {step.name: step for step in self.program.steps}

    def bundled(self, rig: Rig) -> Program:
        """The float model's Program as a bundle holds it, for cameras at the size of its input."""
        if isinstance(model := self._source.model, ConvModel):  # which has only the one form
            return self._source.program(Calibration.of(rig))
        return program_of(model, rig)

    def with_layers(self, program: Program) -> Program:
        """A Program of the float model, with this one's layers in place of its own."""

        def rule(node: Node, *args: Any) -> Any:
            if node.kind != "Layer":
                return again(node, *args)
            return emit(self.units[node.op.name.replace(".", "/")], *args, like=node)

        return rebuilt(program, rule)

    def other_weights(self) -> dict[str, Tensor]:
        """Those of the float model that no layer has taken in, and that the outputs need."""
        needed = {name for node in self.program.nodes for name in node.origin.weights}
        return {name: t for name, t in self._source.model.state_dict().items() if name in needed}

    def multiply_adds(self) -> dict[str, int]:
        """Of each of `layers`, for one frame."""
        return passes.work_of(self.program)

    def float_share(self) -> float:
        """Of the multiply-adds of `layers`."""
        work = self.multiply_adds()
        return sum(work[name] for name in self.float_layers) / sum(work.values())

    def require_calibrated(self) -> None:
        if not any(layer.int8 for layer in self.layers.values()):
            raise Error("the INT8 model has no layer in INT8 yet: calibrate it first")

    def loss(self, outputs: Outputs, targets: Targets) -> dict[str, Tensor]:
        return self._source.model.loss(outputs, targets)

    def decode(self, outputs: Outputs) -> Decoded:
        return self._source.model.decode(outputs)

    def input_rig(self, rig: Rig, any_rig: bool = False) -> Rig:
        return self.outline.input_rig(rig, any_rig)

    def prepare(self, images: Mapping[str, NDArray[np.uint8]], rig: Rig) -> NDArray[np.uint8]:
        return self.outline.prepare(images, rig)

    def fold(self: Same) -> Same:
        """A copy with the weights that a file or a graph holds."""
        model = super().fold()
        model.freeze()
        return model

    @torch.no_grad()
    def freeze(self) -> None:
        layer: Any
        for layer in self.units.values():
            if layer.int8:
                layer.weight.copy_(layer.rounded_weight() + 0.0)  # INT8 has no negative zero
            else:
                for each in layer.parameters():
                    each.copy_(each.half())

    def perturbed(self: Same) -> Same:
        """A copy whose features are off in their last bits, as an engine's are."""
        model = copy.deepcopy(self)
        for layer in model.layers.values():
            layer.register_forward_pre_hook(_perturb)
        return model

    def _first_history(self, images: Tensor, calibration: Calibration, **can_bus: Tensor) -> Tensor:
        frame = ForwardInputs(images, calibration, **can_bus)
        if (graph := self._for(calibration)[1]) is None:
            return self.forward(*frame).history
        (kept,) = graph(self._fed(frame)[1], Cameras(calibration)).values()
        return as_history(self, kept.flatten(0, 1))

    def _fed(self, frame: ForwardInputs) -> tuple[Program, dict[str, Tensor]]:
        require_calibration(frame.calibration)
        size = frame.calibration.image_shape if self.lidar_position else self._usual.image_shape
        check_frame(frame.images, frame.calibration, size)
        program = self._for(frame.calibration)[0]
        return program, given_to(program, self._source.model, frame)

    def _for(self, calibration: Calibration) -> tuple[Program, Subgraph | None]:
        """The Program, and as much of it as a history needs."""
        if (plain := self._source.program(calibration)) not in self._bound:
            program, kept = self.with_layers(plain), plain.outputs.get(HISTORY)
            self._bound[plain] = program, program.until([kept.name]) if kept else None
        return self._bound[plain]


def quantise(model: nn.Module) -> Int8Model:
    """A trainable float32 copy on the same device, in evaluation mode, for `calibrate`."""
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    if isinstance(model, Int8Model) or not (
        isinstance(model, SlimHeads) or (isinstance(model, Model) and not model.classes)
    ):
        raise Error(
            f"this {type(model).__name__} has no INT8 form: expected a float model with slim heads"
        )
    device = next(model.parameters(), torch.empty(0)).device
    return Int8Model(model).to(device).eval().requires_grad_()


def _perturb(_: nn.Module, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """By a little more than float16 rounds, and the same every time."""
    maps, *others = arguments
    return maps * (1 + 1e-3 * (1e4 * maps).sin()), *others


def packed(model: Int8Model) -> dict[str, Tensor]:
    """A layer's weights are INT8 where they are rounded, and otherwise float16."""
    model.require_calibrated()
    tensors = model.other_weights() | model.state_dict()
    layer: Any
    for key, layer in model.units.items():
        if not layer.weight.isfinite().all():
            raise Error(f"{layer.name}.weight holds values that are not finite")
        if layer.int8:
            tensors[f"{_UNITS}{key}.weight"] = layer.weight_levels().to(torch.int8)
        else:
            tensors |= {n: t.detach().half() for n, t in layer.named_parameters(_UNITS + key)}
    return tensors


def opened(build: Callable[[], nn.Module], tensors: Mapping[str, Tensor]) -> Int8Model:
    """The INT8 form of the float model that `build` makes, with a file's tensors."""
    tensors = unpacked(tensors)
    others = {name: each for name, each in tensors.items() if not name.startswith(_UNITS)}
    model = _around(build, others, tensors)
    require_fit(model.other_weights() | model.state_dict(), tensors)
    model.load_state_dict({name: tensors[name] for name in model.state_dict()})
    return _checked(model)


def migrated(build: Callable[[], Any], tensors: Mapping[str, Tensor]) -> Int8Model:
    """From an int8-1 file, whose layers were named by hand. It computes just what it did."""
    old = {re.sub(r"^(image|trunk)\.", "", name): each for name, each in unpacked(tensors).items()}
    with torch.device("meta"):
        wanted = build().state_dict()
    others = {
        name: old[name]
        for name in wanted
        if name in old and f"{name.rpartition('.')[0]}.scales" not in old
    }
    others |= {name: old[f"heads.{name}"] for name in ["decoder.mask"] if f"heads.{name}" in old}
    for block in (
        name.removesuffix(".conv2.conv_offset.bias") for name in wanted if "conv_offset.b" in name
    ):
        # A deformable convolution, with its BatchNorm folded in.
        was = (
            _released(f"{block}.conv2")
            if f"{block}.conv3.weight" in wanted
            else f"{_released(block)}.last"
        )
        others |= {
            f"{block}.conv2{n.removeprefix(f'{was}.conv')}": t
            for n, t in old.items()
            if n.startswith(f"{was}.conv.")
        }
        others[f"{block}.bn2.bias"] = old.get(f"{was}.bias", torch.zeros(0)).flatten()
    model = _around(build, others, old)
    layer: Any
    for layer in model.units.values():
        if f"{layer.name.partition('@')[0]}.weight" not in others:  # else it was never a layer
            _restore(layer, old)
    return _checked(model)


def unpacked(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Integers with no scales to match stay as they are, for `require_fit` to refuse."""
    weights = dict(tensors)
    for name, integers in tensors.items():
        scales = tensors.get(name.removesuffix("weight") + "scales")
        if integers.dtype != torch.int8 or integers.ndim != 4 or scales is None:
            continue
        if scales.shape == integers.shape[:1]:
            weights[name] = integers * scales.float()[:, None, None, None]
    return weights


def _around(
    build: Callable[[], nn.Module], others: Mapping[str, Tensor], held: Mapping[str, Tensor]
) -> Int8Model:
    """Weights that `others` lacks are ones, and such a BatchNorm or bias changes nothing."""
    with torch.device("meta"):
        outline = build()
    wanted = outline.state_dict()
    if (
        sum(t.numel() for t in wanted.values())
        > 4 * sum(t.numel() for t in held.values()) + _SPARE_WEIGHTS
    ):
        raise Error("it holds too few weights for its configuration")
    blanks = {
        n: torch.full(t.shape, not n.endswith(_ZERO), dtype=t.dtype) for n, t in wanted.items()
    }
    for name, norm in outline.named_modules():
        if isinstance(norm, nn.BatchNorm2d) and norm.track_running_stats:
            blanks[f"{name}.running_var"] -= norm.eps
    return quantise(with_weights(build, blanks | dict(others)))


def _checked(model: Int8Model) -> Int8Model:
    model.require_calibrated()
    for name, layer in model.layers.items():
        scales = layer.scales, layer.source.scale, layer.shortcut.scale, layer.result.scale
        if not all((each > 0).all() for each in scales):
            raise Error(f"{name} has a scale that is not positive")
    return model


def _released(name: str) -> str:
    for pattern, change in _RELEASED_NAMES.items():
        name = re.sub(pattern, change, name)  # type: ignore[call-overload]
    return name


@torch.no_grad()
def _restore(layer: Any, old: Mapping[str, Tensor]) -> None:
    """The layer's weights so far are the gain of any BatchNorm that the file had not folded."""
    own = layer.name.partition("@")[0]
    was = _released(own)
    last = re.sub(r"\.body\.\d$", ".last", was)
    names = was, was.removesuffix(".0"), last, was.replace("units.0", "unit"), own
    if not (was := next((name for name in names if f"{name}.scales" in old), "")):
        raise Error(f"it lacks the layer {layer.name}")
    state = {
        name.removeprefix(f"{was}."): t.float()
        for name, t in old.items()
        if name.startswith(f"{was}.")
    }
    if was == "encoder.fuse.unit" and "weight" in state:  # of the history, and then the present
        state["weight"] = state["weight"].chunk(2, 1)[own.endswith(":0")]
    if was == "splat.guess":  # it left out the rows that only training reads
        for name in {"weight", "scales", "bias"} & state.keys():
            spare = max(len(layer.weight) - len(state[name]), 0)
            state[name] = torch.cat(
                [state[name], torch.full((spare, *state[name].shape[1:]), float(name == "scales"))]
            )
    if layer.bias is None:  # another term of the sum has it
        state.pop("bias", None)
    gain = layer.weight[:, 0, 0, 0].clone()
    gain[((gain - 1).abs() < 1e-6) | ("backbone." not in own)] = 1
    shift = {} if layer.bias is None else {"bias": torch.zeros_like(gain)}
    flags = [bool(state.get("chosen", torch.zeros(())).any()), "shortcut.scale" in state, False]
    unused = dict.fromkeys(("shortcut.scale", "result.scale"), torch.ones(()))
    state = shift | unused | state | {"chosen": torch.tensor(flags).float()}
    require_fit(layer.state_dict(), state)
    state["weight"] = state["weight"] * gain[:, None, None, None]
    state["scales"] = state["scales"] * gain.abs().clamp(min=1e-20)
    state |= {name: state[name] * gain + layer.bias for name in shift}
    layer.load_state_dict(state)
