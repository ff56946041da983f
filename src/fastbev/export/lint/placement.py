"""Which nodes of a graph belong on the DLA, and which may be left to the GPU."""

from collections.abc import Iterable

from onnx import NodeProto

from fastbev.export.lint.graph import CONVOLUTIONS, Graph

_LAYOUT = ("Transpose", "Cast")


def body(graph: Graph) -> set[str]:
    """The first outputs of the convolutions, and of the nodes on a path from one to another."""
    after: set[str] = set()
    for node in graph.live:
        if node.op_type in CONVOLUTIONS or after.intersection(node.input):
            after.update(filter(None, node.output))
    before: set[str] = set()
    found = set()
    for node in reversed(graph.live):
        if node.op_type in CONVOLUTIONS or before.intersection(node.output):
            before.update(graph.variables(node))
            found |= after.intersection(node.output[:1])
    return found


def boundary(graph: Graph) -> set[str]:
    """The outputs of the transposes and casts that follow an input, or lead only to an output."""
    entering = set(graph.inputs)
    for node in _layout(graph.live):
        if node.input[0] in entering:
            entering.add(node.output[0])
    leaving: set[str] = set()
    for node in _layout(reversed(graph.live)):
        if all(reader.output[0] in leaving for reader in graph.readers[node.output[0]]):
            leaving.add(node.output[0])
    return entering - set(graph.inputs) | leaving


def _layout(nodes: Iterable[NodeProto]) -> Iterable[NodeProto]:
    return (node for node in nodes if node.op_type in _LAYOUT)
