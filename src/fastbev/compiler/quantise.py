"""The arithmetic of a Program's layers, their INT8 scales, and which stay in floating point.

Both go by how much the outputs mind a change in each value, from backward passes of random signs.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fastbev.compiler.places import is_move
from fastbev.compiler.program import (
    VIEWS,
    Layer,
    Node,
    Program,
    Quantiser,
    Varies,
    levels,
    readers,
    scale_for,
)
from fastbev.errors import Error

# Each runs the Program on a batch, and gives a sum of its outputs with random signs.
Passes = Sequence[Callable[[], Tensor]]

# Magnitudes are counted by their logarithm, so that one pass needs no range.
_PER_OCTAVE, _OCTAVES = 16, 40
_BINS = _PER_OCTAVE * _OCTAVES
# Clipping errors share a sign and add up, and a few batches do not show the rarest values.
_CLIPPING_COST = 3.0
_WORTH_A_CAST = 0.003  # of the error; a change of type has a cost that multiply-adds do not show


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


def quantisable(program: Program) -> dict[str, Node]:
    """Layers that no frame changes are left out, since they hardly ever run."""
    return {
        n.op.name: n for n in program.nodes if n.kind == "Layer" and n.varies > Varies.CALIBRATION
    }


def work_of(program: Program) -> dict[str, int]:
    return {name: multiply_adds([node]) for name, node in quantisable(program).items()}


def calibrate(program: Program, passes: Passes) -> None:
    """Puts every layer in INT8, with the scales that disturb the outputs least.

    So that an engine keeps INT8, a view between two layers reads a rounded map. So do other views,
    residuals and other sums, unless that alone would hurt.
    """
    counts: dict[Quantiser, Tensor] = {}
    groups = defaultdict[Any, list[Quantiser]](list)

    def count(quantiser: Quantiser, maps: Tensor, gradient: Tensor) -> None:
        counts[quantiser] = _histogram(maps, gradient) + counts.get(quantiser, 0)

    _probe(program, passes, count)
    if not all(each.isfinite().all() for each in counts.values()):
        raise Error("the model's features are not finite on these batches: its weights are broken")
    for node in quantisable(program).values():
        for read, quantiser in zip(node.args, (node.op.source, node.op.shortcut), strict=False):
            groups[read].append(quantiser)
    results = _rounded_results(program)
    for node in results:
        groups[node].append(node.op.result)
    # One map is rounded once, however many layers read it.
    best = {
        x: _best_scale(torch.stack([counts[q] for q in group]).sum(0))
        for x, group in groups.items()
    }
    for read, group in groups.items():
        for quantiser in group:
            quantiser.scale.copy_(best[read][0])
    dear = _WORTH_A_CAST * sum(error for _, error in best.values())
    cheap = {x for x in groups if groups[x][1:] or best[x][1] <= dear}
    rounding = {x for x, always in results.items() if always or x in cheap}
    for node in program.nodes:  # TensorRT wants one scale for the terms of a sum
        if node.kind == "add" and len(rounding.intersection(node.inputs)) > 1:
            rounding.remove(min(node.inputs, key=lambda x: (results[x], len(groups[x]))))
    for node in quantisable(program).values():
        node.op.rounds_residual = not cheap.isdisjoint(node.args[1:])
        node.op.rounds_result = node in rounding
        node.op.fit_scales()
        node.op.choose(True)


def _rounded_results(program: Program) -> dict[Node, bool]:
    """The layers that a sum of maps or a view reads, and else only layers.

    True if views take all of it to layers, which give its channels one scale in any case.
    """
    users, found = readers(program.nodes), {}

    def ends(x: Node) -> list[Node]:
        return [end for user in users[x] for end in (ends(user) if is_move(user) else [user])]

    def is_viewed(port: Node) -> bool:
        stages = users[port] if port.kind == "Port" and port not in outputs else []
        return bool(stages) and all(
            x.kind == "Stage" and x.op.kind in VIEWS and x.args[0] is port for x in stages
        )

    def stays_whole(x: Node) -> bool:
        moves = filter(is_move, users[x])
        return all(math.prod(n.shape) >= math.prod(x.shape) and stays_whole(n) for n in moves)

    def is_sum(node: Node) -> bool:
        return node.kind == "add" and [x.shape for x in node.inputs] == [node.shape] * 2

    outputs = set(program.outputs.values())
    for node in quantisable(program).values():
        others = [end for end in ends(node) if end.kind != "Layer"]
        taken_in = [user.kind for user in users[node]] == ["add"]  # by the layer's own kernel
        if others and not taken_in and all(is_viewed(x) or is_sum(x) for x in others):
            views = [view for x in others if is_viewed(x) for view in users[x]]
            after = {end.kind for view in views for end in ends(view)}
            found[node] = after == {"Layer"} and stays_whole(node)
    return found


def sensitivity(program: Program, passes: Passes) -> dict[str, float]:
    """Each layer's share of the squared error in the outputs, to first order and largest first."""
    errors: dict[nn.Module, Tensor] = {}
    unused = {layer.result for layer in program.layers.values() if not layer.rounds_result}

    def add(part: nn.Module, changes: Tensor) -> None:
        errors[part] = changes.square().sum() + errors.get(part, 0)

    def of_map(quantiser: Quantiser, maps: Tensor, gradient: Tensor) -> None:
        if quantiser not in unused:
            miss = levels(maps, quantiser.scale).mul_(quantiser.scale).sub_(maps)
            add(quantiser, miss.mul_(gradient).sum((2, 3)))

    def of_weight(layer: Layer, gradient: Tensor) -> None:
        add(layer, ((layer.rounded_weight() - layer.weight.detach()) * gradient).sum((1, 2, 3)))

    _probe(program, passes, of_map, of_weight)
    found = dict(zip(errors, torch.stack(list(errors.values())).tolist(), strict=True))
    shares = {
        name: sum(found.get(part, 0.0) for part in node.op.modules()) / (sum(found.values()) or 1)
        for name, node in quantisable(program).items()
    }
    return dict(sorted(shares.items(), key=lambda item: -item[1]))


def keep_in_float(program: Program, errors: Mapping[str, float], share: float) -> list[str]:
    """Leaves in float16 the blocks that save most error for their work, up to `share` of it."""
    work = work_of(program)
    left, least, kept = (
        share * sum(work.values()),
        _WORTH_A_CAST * sum(errors.values()),
        list[str](),
    )
    sums = [(sum(errors.get(n, 0) for n in b), sum(work[n] for n in b), b) for b in blocks(program)]
    for error, cost, block in sorted(sums, key=lambda each: -each[0] / each[1]):
        if error > least and cost <= left:
            kept, left = kept + block, left - cost
    for name, node in quantisable(program).items():
        node.op.choose(name not in kept)
    return kept


def blocks(program: Program) -> list[list[str]]:
    """The layers that share a precision, since a change of type between them would break a fusion.

    They are those of a residual block, of one sum, and of a run with no activation in it.
    """
    nodes, users = list(quantisable(program).values()), readers(program.nodes)
    block = {node: [node] for node in nodes}

    def run_to(node: Any) -> list[Any]:
        """Back to the nearest value that something else reads too."""
        run = [node]
        while (
            isinstance(run[-1], Node)
            and len(users[run[-1]]) == 1
            and run[-1].inputs
            and not run[-1].name
        ):
            run.append(run[-1].inputs[0])
        return run

    for node in nodes:
        runs = [run_to(each) for each in node.args]
        partners = [run[0] for run in runs if run[1:] and run[0] in block and not run[0].op.relu]
        if runs[1:] and runs[0][-1] is runs[1][-1]:
            partners += runs[0][:-1] + runs[1][:-1]
        for partner in partners:
            if partner in block and block[partner] is not block[node]:
                merged = block[partner] + block[node]
                block |= dict.fromkeys(merged, merged)
    return [[node.op.name for node in each] for each in {id(b): b for b in block.values()}.values()]


def _probe(
    program: Program,
    passes: Passes,
    observe: Callable[[Quantiser, Tensor, Tensor], None],
    observe_weight: Callable[[Layer, Tensor], None] = lambda *_: None,
) -> None:
    """In floating point. `observe` gets a quantiser, its map, and the gradient through it."""
    layers = [node.op for node in quantisable(program).values()]
    results: list[Tensor] = []
    if not layers:
        raise Error("the model has no convolution that could be INT8")
    with _in_float(layers), ExitStack() as hooks, torch.enable_grad():
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(partial(_tapped, observe)))
            hooks.enter_context(
                layer.register_forward_hook(
                    lambda *call: results.append(call[2][0, 0, 0, 0].clone())
                )
            )
        for node in _rounded_results(program):
            hooks.enter_context(node.op.register_forward_hook(partial(_tapped_result, observe)))
        for run in passes:
            results.clear()
            # `results` also leads it to layers that only the history or an index depends on.
            total = run() + 0 * torch.stack([each.float() for each in results]).sum()
            gradients = torch.autograd.grad(total, [each.weight for each in layers])
            for layer, gradient in zip(layers, gradients, strict=True):
                observe_weight(layer, gradient)


@contextmanager
def _in_float(layers: Sequence[Layer]) -> Iterator[None]:
    before = [(layer.int8, layer.weight.requires_grad) for layer in layers]
    try:
        for layer in layers:
            layer.int8, layer.weight.requires_grad = False, True
        yield
    finally:
        for layer, state in zip(layers, before, strict=True):
            layer.int8, layer.weight.requires_grad = state


def _tapped(observe: Any, layer: Any, arguments: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    if not torch.is_grad_enabled():  # an earlier frame, for its history
        return arguments
    # The weight leads the backward pass here, even if nothing before this layer is trained.
    tapped = tuple(maps + (0 * layer.weight[0, 0, 0, 0]).to(maps.dtype) for maps in arguments)
    for quantiser, own in zip((layer.source, layer.shortcut), tapped, strict=False):
        own.register_hook(partial(observe, quantiser, own.detach()))
    return tapped


def _tapped_result(observe: Any, layer: Any, _: Any, maps: Any) -> None:
    if maps.requires_grad:
        maps.register_hook(partial(observe, layer.result, maps.detach()))


def _histogram(maps: Tensor, gradient: Tensor) -> Tensor:
    """Each value counts by its squared gradient, and a little even where that is zero."""
    bins = maps.float().abs().log2_().add_(_OCTAVES / 2).mul_(_PER_OCTAVE)
    bins = bins.nan_to_num_(0).clamp_(0, _BINS - 1).movedim(1, -1).flatten().int()
    weights = gradient.float().square().movedim(1, -1).flatten()
    return torch.bincount(bins, weights + (0.01 * weights.mean() + 1e-30), _BINS).double()


def _best_scale(counts: Tensor) -> tuple[Tensor, float]:
    """With the squared error that it makes in the outputs."""
    places = torch.arange(_BINS, device=counts.device, dtype=torch.float64)
    values = 2 ** ((places + 0.5) / _PER_OCTAVE - _OCTAVES / 2)
    limits = values[:, None] * 2 ** (0.5 / _PER_OCTAVE)
    rounding = torch.minimum(values.square(), scale_for(limits).double().square() / 12)
    clipping = _CLIPPING_COST * (values - limits).clamp(min=0).square()
    error, place = ((rounding + clipping) @ counts).min(0)
    return scale_for(limits[place, 0]), float(error)
