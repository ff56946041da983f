"""A model as libfastbev runs it: stages, typed tensors, and graphs of operators and layers."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastbev.geometry import Rig
from fastbev.ops import Calibration

LOWEST, HIGHEST = -128, 127
_LEAST_SCALE = 1e-7  # for a tensor or a channel that is all zeros

HISTORY, GEOMETRY = "history", "geometry"  # the output that is kept, and the calibration's graph
VIEWS = "project", "splat"  # the stages from the cameras' maps to the grid
PROBE = "probe"  # the graph that tells reuse what has changed


def scale_for(limit: Tensor) -> Tensor:
    """The scale at which `limit` is the largest value that fits."""
    return (limit.float() / HIGHEST).clamp(min=_LEAST_SCALE)


def levels(values: Tensor, scale: Tensor, lowest: int = LOWEST) -> Tensor:
    """ONNX's QuantizeLinear, in float32. Ties go to the even integer."""
    return (values.float() / scale).round_().clamp_(lowest, HIGHEST)


class Quantiser(nn.Module):
    """Rounds a map with one scale. The gradient passes straight through, unless it was clipped."""

    scale: Tensor

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.register_buffer("scale", torch.ones((), device=device))

    def forward(self, maps: Tensor) -> Tensor:
        if maps.requires_grad or maps.dtype == torch.bfloat16:
            # One kernel each way, which reads the scale on the device. It multiplies by the
            # scale's reciprocal, so a near tie may fall otherwise than in an engine.
            scale = self.scale.float()[None]  # with no axis it could be read as a host's number
            zero = torch.zeros_like(scale, dtype=torch.int32)
            return torch.fake_quantize_per_tensor_affine(maps, scale, zero, LOWEST, HIGHEST)
        return levels(maps, self.scale).mul_(self.scale).to(maps.dtype)


class Layer(nn.Conv2d):
    """A convolution, plus an optional residual, then ReLU if `relu`.

    With `int8` it rounds its input and its weights, and with `rounds_residual` that too. Its own
    sums are added unrounded, so that convolution, sum and ReLU make one kernel. `rounds_result` is
    for readers that have no quantiser of their own: views, and sums of maps.
    """

    scales: Tensor  # of the weights, for each output
    chosen: Tensor  # the three flags as they are stored; reading them would wait for the device

    def __init__(
        self, name: str, weight: Tensor, bias: Tensor | None, window: Sequence[Any], groups: int
    ) -> None:
        """`window` is the stride, the padding and the dilation."""
        stride, padding, dilation = map(tuple, window)
        size: Any = tuple(weight.shape[2:])
        super().__init__(groups, groups, size, stride, padding, dilation, groups, device="meta")
        self.name, self.relu = name, False
        self.int8 = self.rounds_residual = self.rounds_result = False
        self.source, self.shortcut, self.result = (Quantiser(weight.device) for _ in range(3))
        self.register_buffer("chosen", torch.zeros(3, device=weight.device))
        self.set_weights(weight, bias)

    @property
    def window(self) -> tuple[Any, Any, Any]:
        return self.stride, self.padding, self.dilation

    def set_weights(self, weight: Tensor, bias: Tensor | None) -> None:
        self.out_channels, self.in_channels = len(weight), weight.shape[1] * self.groups
        self.weight = nn.Parameter(weight.clone(memory_format=torch.channels_last), False)
        self.bias = None if bias is None else nn.Parameter(bias.clone(), False)
        self.register_buffer("scales", torch.ones(len(weight), device=weight.device))

    def forward(self, input: Tensor, residual: Tensor | None = None) -> Tensor:
        if self.int8:
            input = self.source(input)
            if residual is not None and self.rounds_residual:
                residual = self.shortcut(residual)
        operands: list[Any] = [input, self._weight(), self.bias]
        dtype = self.weight.dtype
        if mixed := torch.is_autocast_enabled(input.device.type):
            wide = None
        else:  # few processors have float16 arithmetic, and a GPU also sums in float32
            wide = torch.float32 if input.is_cpu else dtype
        operands = [each if each is None or mixed else each.to(wide) for each in operands]
        maps = functional.conv2d(operands[0], operands[1], operands[2], *self.window, self.groups)
        maps = maps if mixed else maps.to(dtype)
        if residual is not None:
            maps = maps + residual.to(maps.dtype)
        maps = maps.relu_() if self.relu else maps
        return self.result(maps) if self.gives_levels else maps

    @property
    def gives_levels(self) -> bool:
        return self.int8 and self.rounds_result

    def choose(self, int8: bool) -> None:
        """It also stores the other flags."""
        self.int8 = int8
        self.chosen.copy_(torch.tensor([int8, self.rounds_residual, self.rounds_result]))

    def fit_scales(self) -> None:
        self.scales.copy_(scale_for(self.weight.detach().abs().amax((1, 2, 3))))

    def weight_levels(self) -> Tensor:
        return levels(self.weight.detach(), self.scales[:, None, None, None], -HIGHEST)

    def rounded_weight(self) -> Tensor:
        return self.weight_levels().mul_(self.scales[:, None, None, None]).to(self.weight.dtype)

    def _weight(self) -> Tensor:
        if not self.int8:
            return self.weight
        if self.weight.requires_grad and torch.is_grad_enabled():
            return self.rounded_weight() + (self.weight - self.weight.detach())
        return self.rounded_weight()

    def _load_from_state_dict(self, *arguments: Any, **options: Any) -> None:
        super()._load_from_state_dict(*arguments, **options)
        self.int8, self.rounds_residual, self.rounds_result = map(bool, self.chosen.tolist())


class Varies(IntEnum):
    """The most changeable thing that a value depends on."""

    NEVER, CALIBRATION, HISTORY, IMAGES = range(4)


class Origin(NamedTuple):
    """Where in the module an operator came from."""

    line: str = ""
    module: str = ""
    weights: frozenset[str] = frozenset()  # the entries of its state in the node's constants


@dataclass(frozen=True, eq=False)
class Given:
    """A tensor that a stage with no operands writes, under `key` in the manifest."""

    kind: str
    key: str


@dataclass(frozen=True, eq=False)
class Port:
    """A tensor that `graph` writes. `rounded` says if it is float16 where the bundle is."""

    rounded: bool | None  # None leaves it in the type that it was computed in
    graph: str = ""


@dataclass
class Cameras:
    """What stages know of a frame. With `rig` they keep fixed plans, as a pipeline does."""

    calibration: Calibration
    rig: Rig | None = None
    plans: dict[object, Any] = field(default_factory=dict)


@dataclass(frozen=True, eq=False)
class Stage:
    """One of libfastbev's operators. `run` takes Cameras, then operands that have a batch axis."""

    kind: str
    operands: tuple[str, ...]  # their keys in the manifest
    keys: Mapping[str, Any]
    run: Callable[..., Tensor]


@dataclass(eq=False, repr=False)
class Node:
    """One value. `op` is a Given, Port, Stage, Layer or ATen operator; tensors are constants."""

    op: Any
    args: tuple[Any, ...]
    shape: tuple[int, ...]
    dtype: torch.dtype
    origin: Origin = field(default_factory=Origin)
    name: str = ""  # in the bundle, for a Given, a Port or a Stage

    def __post_init__(self) -> None:
        self.inputs: list[Node] = [each for each in flat(self.args) if isinstance(each, Node)]
        self.varies: Varies = max((each.varies for each in self.inputs), default=Varies.NEVER)
        if isinstance(self.op, Given):
            by_kind = {
                "preprocess": Varies.IMAGES,
                "tiles": Varies.IMAGES,
                "recall": Varies.HISTORY,
            }
            self.varies = by_kind.get(self.op.kind, Varies.CALIBRATION)

    @cached_property
    def kind(self) -> str:
        """An ATen operator's name, and otherwise that of the class of `op`."""
        return operator_name(self.op)


def gives_levels(x: Any) -> bool:
    return isinstance(x, Node) and x.kind == "Layer" and bool(x.op.gives_levels)


def operator_name(op: Any) -> str:
    if isinstance(op, torch._ops.OpOverload):
        return str(op.overloadpacket.__name__)
    return str(getattr(op, "__name__", type(op).__name__))


def flat(args: Iterable[Any]) -> list[Any]:
    return [one for each in args for one in (each if isinstance(each, list | tuple) else [each])]


def mapped(change: Callable[[Any], Any], args: Iterable[Any]) -> tuple[Any, ...]:
    """Arguments, and the items of those that are lists."""
    return tuple(list(map(change, a)) if isinstance(a, list | tuple) else change(a) for a in args)


def ordered(roots: Iterable[Node], stop: Callable[[Node], bool] = lambda _: False) -> list[Node]:
    """Each node after its inputs. Those of a node at which to `stop` are left out."""
    done: dict[Node, None] = {}
    waiting = [(root, False) for root in reversed(list(roots))]
    while waiting:
        node, ready = waiting.pop()
        if ready or stop(node):
            done.setdefault(node)
        elif node not in done:
            waiting += [(node, True), *((each, False) for each in reversed(node.inputs))]
    return list(done)


def readers(nodes: Iterable[Node]) -> dict[Node, list[Node]]:
    found = defaultdict(list)
    for node in nodes:
        for each in node.inputs:
            found[each].append(node)
    return found


class Subgraph(nn.Module):
    """Runs nodes in PyTorch, differentiably. Every tensor has one more axis in front: a batch.

    A batch of 1 serves any other. `inputs` are the nodes at which it starts.
    """

    def __init__(self, name: str, outputs: Sequence[Node], starts: Callable[[Node], bool]) -> None:
        super().__init__()
        nodes = ordered(outputs, starts)
        self.name, self.outputs = name, list(outputs)
        self.inputs = [node for node in nodes if starts(node)]
        self.nodes = [node for node in nodes if not starts(node)]
        self.layers = nn.ModuleList(node.op for node in self.nodes if isinstance(node.op, Layer))
        self._placed: dict[tuple[int, torch.device], Tensor] = {}

    def forward(
        self, inputs: Mapping[str, Tensor], cameras: Cameras | None = None
    ) -> dict[str, Tensor]:
        values = {node: inputs[node.name] for node in self.inputs}
        device = next(iter(inputs.values())).device
        unread = Counter([*self.outputs, *(each for node in self.nodes for each in node.inputs)])

        def value(argument: Any) -> Any:
            if isinstance(argument, Tensor):
                if (key := (id(argument), device)) not in self._placed:
                    self._placed[key] = argument.to(device)[None]
                return self._placed[key]
            return values[argument] if isinstance(argument, Node) else argument

        for node in self.nodes:
            values[node] = _computed(node.op, mapped(value, node.args), cameras)
            for each in node.inputs:
                unread[each] -= 1
                if not unread[each]:
                    del values[each]
        return {node.name: values[node] for node in self.outputs}


def _computed(op: Any, args: tuple[Any, ...], cameras: Cameras | None) -> Any:
    batch = max(len(each) for each in flat(args) if isinstance(each, Tensor))
    if isinstance(op, Port):
        return args[0]
    if isinstance(op, Stage | Layer):
        args = tuple(each.expand(batch, *each.shape[1:]) for each in args)
        if isinstance(op, Stage):
            return op.run(cameras, *args)
        return op(*(each.flatten(0, 1) for each in args)).unflatten(0, (batch, -1))
    if batch == 1:
        return op(*mapped(lambda each: each[0] if isinstance(each, Tensor) else each, args))[None]
    whole = [each for each in flat(args) if isinstance(each, Tensor) and len(each) > 1]
    return torch.vmap(partial(_for_one_sample, op, args))(*whole)


def _for_one_sample(op: Any, args: tuple[Any, ...], *samples: Tensor) -> Any:
    given = iter(samples)

    def one(each: Any) -> Any:
        return (next(given) if len(each) > 1 else each[0]) if isinstance(each, Tensor) else each

    return op(*mapped(one, args))


@dataclass(frozen=True, eq=False)
class Program:
    """It is never changed: a pass makes another."""

    outputs: Mapping[str, Node]  # by the module's names for them, with any HISTORY
    given: Mapping[str, Node]  # by tensor name, read or not
    settings: Mapping[str, Mapping[str, Any]]  # the manifest's other keys for each kind of Given
    graphs: tuple[str, ...] = ()  # in the order that they run, once it has been cut

    @cached_property
    def nodes(self) -> list[Node]:
        return ordered(self.outputs.values())

    @cached_property
    def tensors(self) -> dict[str, Node]:
        """Those that pass between stages."""
        return {node.name: node for node in self.nodes if node.name}

    @property
    def layers(self) -> dict[str, Layer]:
        return {node.op.name: node.op for node in self.nodes if isinstance(node.op, Layer)}

    @cached_property
    def steps(self) -> list[Subgraph]:
        """Each graph, followed by the stages that it has made ready, as graphs of one node."""
        steps, ready = [], set(self.given.values())
        for name in ("", *self.graphs):
            ports = [n for n in self.nodes if isinstance(n.op, Port) and n.op.graph == name]
            steps += [self._graph(name, ports)] if ports else []
            ready.update(ports)
            for node in self.nodes:
                if isinstance(node.op, Stage) and node not in ready and ready >= set(node.inputs):
                    steps.append(self._graph(unique(node.op.kind, [s.name for s in steps]), [node]))
                    ready.add(node)
        return steps

    def graph(self, name: str) -> Subgraph:
        return next(step for step in self.steps if step.name == name)

    def run(self, given: Mapping[str, Tensor], cameras: Cameras) -> dict[str, Tensor]:
        """Every tensor of the bundle, with a batch axis."""
        tensors = dict(given)
        for step in self.steps:
            tensors |= step(tensors, cameras)
        return tensors

    def until(self, names: Iterable[str]) -> Subgraph:
        """All that these tensors need, stages included, and no more."""
        return Subgraph(
            "", [self.tensors[name] for name in names], lambda n: isinstance(n.op, Given)
        )

    @staticmethod
    def _graph(name: str, outputs: list[Node]) -> Subgraph:
        return Subgraph(name, outputs, lambda node: bool(node.name) and node not in outputs)


def unique(name: str, taken: Iterable[str]) -> str:
    others = set(taken)
    return next(
        n
        for k in range(1, len(others) + 2)
        if (n := f"{name}_{k}" if k > 1 else name) not in others
    )
