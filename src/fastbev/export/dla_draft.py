"""A graph that is being rewritten, whose INT8 scales follow their tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import onnx
from numpy.typing import NDArray
from onnx import NodeProto, helper, numpy_helper

from fastbev.errors import Error
from fastbev.export.lint.graph import Graph

# Gives the nodes that take a node's place and write its outputs, or None to keep it.
Rewrite = Callable[["Draft", NodeProto], Sequence[NodeProto] | None]


class Draft:
    """Every rewrite also folds the constants, and drops Identity and whatever is not read."""

    def __init__(self, model: onnx.ModelProto) -> None:
        self.model = onnx.ModelProto()
        self.model.CopyFrom(model)
        self.graph = Graph.of(self.model)
        if len(list(self.graph.with_inner())) > 1:
            raise Error("the graph has a loop or a branch, which the DLA cannot run: unroll it")
        self.scales: dict[str, float] = {}
        self._names = {*self.graph.types, *self.graph.writer}
        taken: set[str] = set()
        for node in self.graph.live:  # trtexec picks layers by name, in a list with : and ,
            if not node.name or node.name in taken or set(node.name) & set(":,*"):
                node.name = self.fresh(node.op_type)
            taken.add(node.name)
            self._names.add(node.name)

    def fresh(self, stem: str) -> str:
        name, number = stem, 0
        while name in self._names:
            name = f"{stem}_{(number := number + 1)}"
        self._names.add(name)
        return name

    def constant(self, stem: str, value: NDArray[Any]) -> str:
        self.graph.values[name := self.fresh(stem)] = value
        return name

    def node(self, operator: str, inputs: Sequence[str], output: str, **keys: Any) -> NodeProto:
        return helper.make_node(operator, inputs, [output], self.fresh(operator), **keys)

    def give_scale(self, name: str, scale: float) -> None:
        """A cache has one scale for a tensor. The largest clips nothing that another kept."""
        self.scales[name] = max(scale, self.scales.get(name, 0))

    def apply(self, rewrite: Rewrite) -> None:
        graph = self.graph
        nodes = [new for node in graph.live for new in rewrite(self, node) or [node]]
        needed, kept = set(graph.outputs), []
        for node in reversed(self._without_identities(nodes)):
            if needed.intersection(node.output):
                needed.update(filter(None, node.input))
                kept.append(node)
        constants = sorted(needed.intersection(graph.values))
        proto = helper.make_graph(
            kept[::-1],
            graph.proto.name,
            [each for each in graph.proto.input if each.name in graph.inputs],
            graph.proto.output,
            [numpy_helper.from_array(graph.values[name], name) for name in constants],
        )
        self.model.graph.CopyFrom(proto)
        self.graph = Graph.of(self.model)
        self.scales = {name: scale for name, scale in self.scales.items() if name in needed}

    def _without_identities(self, nodes: list[NodeProto]) -> list[NodeProto]:
        graph, kept = self.graph, []
        same: dict[str, str] = {}
        public = {*graph.inputs, *graph.outputs}

        def final(name: str) -> str:
            while name in same:
                name = same[name]
            return name

        for node in nodes:
            if node.op_type != "Identity":
                kept.append(node)
            elif node.output[0] not in public:
                same[node.output[0]] = node.input[0]
            elif (source := final(node.input[0])) not in public and source not in graph.values:
                same[source] = node.output[0]
            else:
                kept.append(node)
        for node in kept:
            node.input[:], node.output[:] = [*map(final, node.input)], [*map(final, node.output)]
        for name, scale in list(self.scales.items()):
            self.give_scale(final(name), scale)
        return kept


def changed(node: NodeProto, inputs: Sequence[str], outputs: Sequence[str] = ()) -> NodeProto:
    """A copy that reads, and perhaps writes, other tensors."""
    copy = NodeProto()
    copy.CopyFrom(node)
    copy.input[:], copy.output[:] = inputs, outputs or node.output
    return copy
