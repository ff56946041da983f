"""The arithmetic of a Program's nodes."""

import math
from collections.abc import Iterable

from fastbev.compiler.program import Node, Varies


def multiply_adds(nodes: Iterable[Node]) -> int:
    """Of convolutions and matrix products, for one frame. What no frame changes is left out."""
    return sum(_of(node) for node in nodes if node.varies > Varies.CALIBRATION)


def _of(node: Node) -> int:
    if node.kind == "matmul":
        return math.prod(node.shape) * int(node.args[0].shape[-1])
    if node.kind == "Layer":
        return math.prod([*node.shape, *node.op.weight.shape[1:]])
    if node.kind == "convolution":  # a transposed one spreads each input
        return int(
            math.prod([*(node.args[0] if node.args[6] else node).shape, *node.args[1].shape[1:]])
        )
    return 0
