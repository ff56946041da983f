"""Writing a model as one ONNX graph, for tools such as trtexec. docs/export.md has its tensors.

Standard operators take the place of libfastbev's stages.
"""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime  # type: ignore[import-untyped]
import torch
from torch import Tensor

from fastbev.compiler.program import HISTORY, Given, Node, Port, Subgraph
from fastbev.compiler.stages import grid_of, with_stages
from fastbev.compiler.values import again, blank, emit, rebuilt
from fastbev.compiler.write_onnx import onnx_bytes
from fastbev.errors import Error
from fastbev.export.bundle import TOLERANCES
from fastbev.export.lint import Target, lint
from fastbev.export.references import raw_image
from fastbev.export.targeted import require_suffix
from fastbev.files import PathLike, write_atomically
from fastbev.geometry import Grid, Rig, pose
from fastbev.nn.checkpoint import mark
from fastbev.nn.deploy import Deployment, ReferenceFrame, deploy
from fastbev.nn.interface import Model
from fastbev.nn.layers import pixels, planes
from fastbev.nn.quant import Int8Model
from fastbev.nn.tracing import ForwardInputs, given_to
from fastbev.ops import Calibration, LivePlan, LiveSplatPlan, SplatPlan, project, standard
from fastbev.ops.native import grid_numbers
from fastbev.ops.splatting import ANY_HEIGHT
from fastbev.ops.twins.sampling import Taps, taps_of

_INPUTS = ("images", "earlier_history", "has_history", "now_from_before", "can_bus")

_POSES = (
    pose((31, -7, 0), quaternion_wxyz=(0.96, 0, 0, 0.28)),
    pose((33.1, -5.2, 0.03), quaternion_wxyz=(0.936, 0, 0, 0.352)),
)
_CAN = np.array([0.4, 0.9, 9.8, -0.02, 0.01, 0.3, 5.5, -0.1, 0.0])
_BLOCKS = (12, 20, 3)  # of random colour, in each picture
_QUIET_CHANNEL = 0.25  # of the mean channel, as in a bundle's verification
_ONLY_FATAL = 4


def whole_graph(deployment: Deployment) -> Subgraph:
    """For the deployment's rig, so all that follows from the calibration is a constant."""
    program, model = deployment.program, deployment.model
    cameras = Calibration.of(model.input_rig(deployment.rig, any_rig=True))
    images = torch.zeros(1, len(deployment.rig), *cameras.image_shape, 3, dtype=torch.uint8)
    fixed, inputs = given_to(program, model, ForwardInputs(images, cameras)), dict[str, Any]()

    def taken(name: str, *shape: int, key: str = "") -> Any:
        if name not in inputs:
            inputs[name] = emit(Given("recall", key), like=blank(shape, torch.float32), name=name)
        return inputs[name]

    def recalled(node: Node) -> Tensor:
        history = taken("earlier_history", *node.shape, key="output")
        if keys := program.settings.get("recall"):
            motion = taken("now_from_before", 4, 4)[None, :3]
            grid = grid_numbers(grid_of(keys["grid"]))
            history = pixels(standard.warp_bev(planes(history), motion, grid, 0))
        return torch.where(taken("has_history", 1) > 0.5, history, 0)

    def rule(node: Node, *args: Any) -> Any:
        if node.kind == "Stage":
            return _standard(node, cameras, *args)
        if node.kind == "Port":
            return args[0]
        if node.kind != "Given" or node.name in ("images", "can_bus"):
            return again(node, *args)
        if node.op.kind != "recall":
            return fixed[node.name][0] if node.name in fixed else again(node)
        if node.name == "recalled":
            return recalled(node)
        if node.op.key == "flag":
            return taken("has_history", 1)
        return taken("now_from_before", 4, 4)[None]

    joined = rebuilt(program, rule)
    outputs = {
        name: Node(Port(name == HISTORY), (x,), tuple(x.shape), x.dtype, name=name)
        for name, x in sorted(joined.outputs.items(), key=lambda item: item[0] == HISTORY)
    }
    typed = deployment.typed(with_stages(type(joined)(outputs, {}, {})))
    graph = Subgraph("model", list(typed.outputs.values()), lambda node: node.kind == "Given")
    graph.inputs.sort(key=lambda node: _INPUTS.index(node.name))
    return graph


def _standard(node: Node, cameras: Calibration, maps: Tensor, *others: Tensor) -> Tensor:
    keys, shape = node.op.keys, (maps.shape[1], maps.shape[2])
    if "grid" not in keys or keys.keys() & {"sampling", "overlap"}:
        raise Error(f"this {node.op.kind} is not written in one graph: use torch.onnx.export")
    grid, operands = grid_of(keys["grid"]), [planes(each)[None] for each in (maps, *others)]
    if node.op.kind == "project":
        return pixels(standard.project_taps(operands[0], _taps(cameras, grid, *shape), grid.shape))
    cells = LiveSplatPlan(cameras, grid, keys["depths"], keys.get("z", ANY_HEIGHT)).cells(shape)
    plan = SplatPlan(cells[0], grid.shape)
    return pixels(standard.splat_points(operands[0], operands[1], None, plan.key, grid.shape))


def _taps(calibration: Calibration, grid: Grid, h: int, w: int) -> Taps:
    """Found by projecting ramps, so that a cell on an image's edge is seen as the model sees it."""
    cameras = calibration.matrices.shape[1]
    ramps = np.zeros((cameras, cameras, 3, h, w), np.float32)  # a sample for each camera alone
    ramps[np.diag_indices(cameras)] = np.stack([np.ones((h, w)), *np.mgrid[:h, :w]])
    view = project(ramps, LivePlan(calibration, grid)).astype(float)
    weight, y, x = np.moveaxis(view.reshape(cameras, len(grid.heights), 3, -1), 2, 0)
    y, x = ((at / weight.clip(1e-9)).clip(0, side - 1) for at, side in ((y, h), (x, w)))
    return taps_of(x, y, weight, h, w)


def export_onnx(
    model: Model,
    path: PathLike,
    precision: str | None = None,
    rig: Rig | None = None,
    *,
    any_rig: bool = False,
    target: str | None = None,
) -> dict[str, float]:
    """Writes the graph if ONNX Runtime agrees with the model, and gives each output's error.

    `rig` is of the raw images, and by default the model's own. It is built into the graph.
    With a `target`, a graph that breaks one of its rules raises Unfit.
    """
    require_suffix(path, "a graph", ".onnx")
    if target is not None and Target.named(target).dla:
        raise Error(
            "the single graph gathers between its convolutions: for the DLA, write a bundle"
        )
    if isinstance(model, Int8Model):
        raise Error("an INT8 model is not written as one graph: export a .bev, which holds each")
    deployment = deploy(model, rig, precision, any_rig)
    whole, precision = whole_graph(deployment), deployment.precision
    graph = onnx_bytes(whole, mark(model))
    if target is not None:
        lint(graph, target, name=Path(path).stem, precision=precision).require_ok()
    errors = _errors(graph, deployment, whole)
    for name, error in errors.items():
        if not error <= TOLERANCES[precision]:
            remedy = ": export in float32" if precision == "float16" else ""
            raise Error(
                f"the graph's `{name}` differs from PyTorch's by {error:.2g}, past the tolerance "
                f"of {TOLERANCES[precision]:g}, so nothing was written{remedy}"
            )
    write_atomically(path, graph)
    return errors


def _errors(graph: bytes, deployment: Deployment, whole: Subgraph) -> dict[str, float]:
    """The worst of two frames. The graph is given its own history, and first one to ignore."""
    session, worst = _session(graph), {node.name: 0.0 for node in whole.outputs}
    found: dict[str, Tensor] = {}
    for expected in _frames(deployment):
        given = expected | {"earlier_history": found.get("history", torch.tensor(1))}
        given["now_from_before"] = given["motion"][0] if "motion" in given else torch.eye(4)
        feed = {
            n.name: given[n.name].to(n.dtype).expand(n.shape).contiguous() for n in whole.inputs
        }
        arrays = session.run(None, {name: each.numpy() for name, each in feed.items()})
        found = dict(zip(worst, map(torch.from_numpy, arrays), strict=True))
        compared = list(found.items())
        if feed["images"].dtype == torch.float16:
            # ONNX Runtime's CPU provider works in float32, so it would miss an overflow.
            rounded = whole({name: each[None] for name, each in feed.items()})
            compared += ((name, each[0]) for name, each in rounded.items())
        for name, result in compared:
            error = _error(result, expected[deployment.program.outputs[name].name])
            worst[name] = max(worst[name], error if math.isfinite(error) else math.inf)
    return worst


def _session(graph: bytes) -> Any:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), _ONLY_FATAL
    try:
        return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    except Exception as error:  # its errors share no base class
        reason = str(error).strip().splitlines()[0]
        raise Error(f"ONNX Runtime refuses the graph, so nothing was written: {reason}") from error


def _frames(deployment: Deployment) -> Iterator[dict[str, Tensor]]:
    model, rig, random = deployment.model, deployment.rig, np.random.default_rng(0)
    calibration = Calibration.of(model.input_rig(rig, any_rig=True)).to("cpu")
    history, before = None, None
    for now in _POSES:
        blocks = random.integers(256, size=(len(rig), *_BLOCKS), dtype=np.uint8)
        raw = {c.name: raw_image(blocks[n], n, c.height, c.width) for n, c in enumerate(rig)}
        images = torch.from_numpy(model.prepare(raw, rig))[None]
        moment = ReferenceFrame(images, calibration, now, _CAN, history, before)
        tensors, history = deployment.reference(moment)
        yield tensors
        before = now


def _error(found: Tensor, expected: Tensor) -> float:
    """The relative error of the worst channel."""
    misses = (found.double() - expected).flatten(0, -2).square().sum(0)
    sizes = expected.double().flatten(0, -2).square().sum(0)
    floor = (_QUIET_CHANNEL**2 * sizes.mean()).clamp(min=1e-30)
    return float((misses / sizes.maximum(floor)).max().sqrt())
