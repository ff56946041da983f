"""Applying every rule of a target to every node."""

from collections import defaultdict
from collections.abc import Iterator

from onnx import NodeProto

from fastbev.compiler.write_onnx import OPSET
from fastbev.errors import Error
from fastbev.export.lint import placement
from fastbev.export.lint.dla import dla_faults
from fastbev.export.lint.findings import Fallback, Fault, Finding, Report
from fastbev.export.lint.graph import QDQ, Graph, Source, label, read_model
from fastbev.export.lint.quantisation import quantisation_faults
from fastbev.export.lint.targets import Target
from fastbev.export.lint.tensorrt import boundary_faults, tensorrt_faults
from fastbev.geometry import checks

RULES = (
    "opset", "operator", "type", "gelu", "grid-sample", "top-k", "scatter", "resize", "pad",
    "pooling", "geometry", "precision", "integer-operator", "signed", "zero-point", "scale",
    "activation-scale", "weight-scale", "int8-weights", "bias", "shared-scale", "rounding",
    "dla-static", "dla-qdq", "dla-operator", "dla-type", "dla-rank", "dla-size", "dla-kernel",
    "dla-stride", "dla-padding", "dla-deconvolution", "dla-pooling", "dla-resize", "dla-concat",
    "dla-batch", "dla-broadcast", "dla-clip",
)  # fmt: skip


def lint(
    graph: Source,
    target: str,
    *,
    name: str = "graph",
    precision: str | None = None,
    gpu_fallback: bool = False,
) -> Report:
    """Every finding in a graph: a path, its bytes or a ModelProto. `name` is what they call it.

    `precision` is the one that it is meant to run in. With `gpu_fallback`, what the DLA cannot
    run is a finding only at or between convolutions. Elsewhere it is listed in `on_gpu`.
    """
    wanted = Target.named(target)
    if precision not in (None, "float32", "float16", "int8"):
        raise Error(f"precision is {checks.shown(precision)}, expected float32, float16 or int8")
    whole = Graph.of(read_model(graph))
    findings = [
        Finding(name, at, role, *fault) for at, role, fault in _outline_faults(whole, wanted)
    ]
    faults: list[tuple[NodeProto, Fault]] = []
    for part in whole.with_inner():
        for node in part.proto.node:
            faults += ((node, fault) for fault in _node_faults(part, node, wanted, precision))
    on_gpu: dict[str, dict[str, str]] = defaultdict(dict)
    if wanted.dla:
        faults += _placed(whole, gpu_fallback, on_gpu)
    findings += (Finding(name, label(node), node.op_type, *fault) for node, fault in faults)
    fallbacks = tuple(Fallback(name, reason, nodes) for reason, nodes in on_gpu.items())
    return Report(wanted.name, tuple(dict.fromkeys(findings)), fallbacks)


def _outline_faults(graph: Graph, target: Target) -> Iterator[tuple[str, str, Fault]]:
    if graph.opset != OPSET:
        yield "", "", Fault("opset", f"the opset is {graph.opset}", f"export in opset {OPSET}")
    for role, names in ("input", graph.inputs), ("output", graph.outputs):
        for name in names:
            yield from ((name, role, fault) for fault in boundary_faults(graph, name, target))
            if target.dla and role == "input" and graph.fixed_shape(name) is None:
                yield (
                    name,
                    role,
                    Fault("dla-static", "its shape is open", "export with fixed shapes"),
                )


def _node_faults(
    graph: Graph, node: NodeProto, target: Target, precision: str | None
) -> Iterator[Fault]:
    yield from tensorrt_faults(graph, node, target)
    if target.dla and node.op_type in QDQ:
        remedy = "move the scales into a calibration cache, as dla_form does"
        yield Fault("dla-qdq", "the DLA takes no Q/DQ nodes", remedy)
    else:
        yield from quantisation_faults(graph, node, precision)


def _placed(
    graph: Graph, gpu_fallback: bool, on_gpu: dict[str, dict[str, str]]
) -> Iterator[tuple[NodeProto, Fault]]:
    """Gives the faults of nodes that must be on the DLA, and adds the others to `on_gpu`."""
    body, boundary = placement.body(graph), placement.boundary(graph)
    for node in graph.live:
        if node.op_type in QDQ:
            continue
        faults = list(dla_faults(graph, node))
        if gpu_fallback and not body:
            reason = "the whole graph, which has no convolution"
        elif boundary.intersection(node.output):
            reason = "the layout and type of inputs and outputs"
        elif faults and gpu_fallback and not body.intersection(node.output):
            reason = "what is not between two convolutions"
        else:
            yield from ((node, fault) for fault in faults)
            continue
        on_gpu[reason][label(node)] = node.op_type
