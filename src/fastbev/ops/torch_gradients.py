"""The kernel functions as torch operators, with their gradients. Importing this registers them."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastbev.errors import Error
from fastbev.ops import (
    deformable,
    live,
    pooling,
    registry,
    resampling,
    splat_plan,
    splatting,
    warping,
)
from fastbev.ops.native import is_capturing
from fastbev.ops.plan import Sampling, choice
from fastbev.ops.torch_library import operator, require_no_gradient, require_no_tangent

_ops = torch.ops.fastbev

# Takes the output's gradient, the inputs and which of them need one. Gives those of the first few.
Gradient = Callable[[Tensor, tuple[Any, ...], tuple[Any, ...]], tuple[Tensor | None, ...]]


def call(name: str, arguments: tuple[Any, ...], out: Tensor | None) -> Any:
    tensors = [argument for argument in arguments if isinstance(argument, Tensor)]
    for tensor in tensors:
        require_no_tangent(tensor)
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        _keep_plans(arguments)
    if out is None:
        return getattr(_ops, name)(*arguments)
    require_no_gradient(*tensors, out)
    getattr(_ops, name + "_into")(*arguments, out)
    return out


def _keys(arguments: tuple[Any, ...]) -> list[str]:
    return [argument for argument in arguments if isinstance(argument, str) and argument]


def _keep_plans(arguments: tuple[Any, ...]) -> None:
    for key in _keys(arguments):
        registry.keep(key)


def _no_second_derivative(*_: Any) -> tuple[None, ...]:
    raise Error("this operator has no second derivatives")


def _define(
    kernel: Callable[..., Any],
    arguments: str,
    gradient: Gradient = _no_second_derivative,
    returns: str = "Tensor",
    into: bool = False,
) -> None:
    def run(*inputs: Any) -> Any:
        if _keys(inputs) and is_capturing(inputs[0]):
            _keep_plans(inputs)
        return kernel(*inputs)

    def fake(*inputs: Any) -> Any:
        _keep_plans(inputs)
        return kernel(*inputs, dry=True)

    def run_into(*inputs: Any) -> None:
        torch.autograd.graph.increment_version(run(*inputs))

    name = kernel.__name__
    backward = partial(_backward, gradient)
    operator(f"{name}({arguments}) -> {returns}", run, fake, _remember, backward)
    if into:
        schema = f"{name}_into({arguments}, Tensor(a!) out) -> ()"
        operator(schema, run_into, lambda *inputs: _keep_plans(inputs))


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.save_for_backward(*(each if isinstance(each, Tensor) else None for each in inputs))
    ctx.plain = [None if isinstance(each, Tensor) else each for each in inputs]
    ctx.plans = [registry.find(key) for key in _keys(inputs)]  # the caller may drop its own


def _backward(gradient: Gradient, ctx: Any, *outputs: Tensor) -> tuple[Tensor | None, ...]:
    pairs = zip(ctx.saved_tensors, ctx.plain, strict=True)
    inputs = tuple(plain if tensor is None else tensor for tensor, plain in pairs)
    first = gradient(outputs[0], inputs, ctx.needs_input_grad)
    return *first, *[None] * (len(inputs) - len(first))


def _refuse(needed: bool, message: str) -> None:
    if needed:
        raise Error(message)


def refusing_gradients(depth: Any, *calibration: Any) -> Any:
    """`depth`, with a backward pass that raises if a splat's calibration is being learned."""
    tensors = [each if isinstance(each, Tensor) else None for each in calibration]
    learned = any(each is not None and each.requires_grad for each in tensors)
    # A trace must be the same with and without gradients.
    tracing = torch.jit.is_tracing()  # type: ignore[attr-defined, no-untyped-call]
    return _ops.splat_depth(depth, *tensors) if learned or tracing else depth


def splat_depth(depth: Tensor, *calibration: Tensor | None, dry: bool = False) -> Tensor:
    return depth.clone()


def _splat_depth(depth: Tensor, inputs: Any, needs: Any) -> tuple[Tensor | None, ...]:
    _refuse(any(needs[1:]), "splat has no gradient for poses or intrinsics: detach them")
    return (depth,)


def _project(bev: Tensor, inputs: Any, needs: Any) -> tuple[Tensor | None, ...]:
    features, *plan = inputs
    by_features = _ops.live_project_backward(bev, features.shape, *plan) if needs[0] else None
    if not (needs[1] or needs[2]):
        return (by_features,)
    _refuse(
        plan[7] == choice("sampling", "nearest", Sampling),
        "nearest sampling has no gradient for poses or intrinsics: detach them, or use bilinear",
    )
    both, (matrices, intrinsics) = _ops.live_calibration_backward(bev, *inputs), plan[:2]
    return (
        by_features,
        both[:, :, :3, : matrices.shape[3]].sum_to_size(matrices.shape) if needs[1] else None,
        both[:, :, 3:, :3].sum_to_size(intrinsics.shape) if needs[2] else None,
    )


def _warp(bev: Tensor, inputs: Any, needs: Any) -> tuple[Tensor | None, ...]:
    _refuse(needs[1], "warp has no gradient for the motion: detach it, or project by a homography")
    return (_ops.warp_backward(bev, *inputs[1:]),)


def _resample(result: Tensor, inputs: Any, needs: Any) -> tuple[Tensor | None, ...]:
    maps, xy, rule = inputs
    return (
        _ops.resample_backward(result, maps.shape, xy, rule) if needs[0] else None,
        _ops.resample_positions_backward(result, *inputs).to(xy.dtype) if needs[1] else None,
    )


def _deform(result: Tensor, inputs: Any, needs: Any) -> tuple[Tensor | None, ...]:
    _refuse(needs[4], "deform_cameras has no gradient for the anchors: detach them")
    values, *points = inputs
    by_values = _ops.deform_backward(result, values.shape, *points) if needs[0] else None
    return by_values, *(_ops.deform_points_backward(result, *inputs) if any(needs[1:3]) else ())


def _splat(bev: Tensor, inputs: Any, needs: Any) -> tuple[Tensor | None, ...]:
    return tuple(_ops.splat_backward(bev, *inputs))


def _pool(sums: Tensor, inputs: Any, needs: Any) -> tuple[Tensor | None, ...]:
    rows, weights, sum_of, row_of, weight_of = inputs[:5]
    by_rows = by_weights = None
    if needs[0]:
        by_rows = _ops.pool_rows(
            sums, weights, row_of, sum_of, weight_of, rows.shape[0], False, False
        )
    if needs[1]:
        dots = _ops.pool_dots(sums, *inputs[:5])
        if weight_of is not None:
            terms = None, weight_of, None, None, weights.shape[0]
            dots = _ops.pool_rows(dots[:, None], *terms, False, False)[:, 0]
        by_weights = dots.to(weights.dtype)
    return by_rows, by_weights


_CAMERAS = (
    "Tensor matrices, Tensor? intrinsics, Tensor? optics, Tensor? masks, int placement, "
    "float[] image, float[] grid"
)
_LIVE = f"{_CAMERAS}, int sampling, int overlap"
_MOTION = "Tensor motion, float[] grid, int sampling"
_POSITIONS = "Tensor xy, int[] rule"
_POINTS = "Tensor locations, Tensor weights, SymInt[] levels, Tensor? anchors, Tensor? seen"
_SPLAT = "Tensor features, Tensor depth, Tensor? cells, str plan, SymInt[] grid"
_TERMS = "Tensor rows, Tensor? weights, Tensor? sum_of, Tensor? row_of, Tensor? weight_of"
_FOR_SHAPE = "Tensor gradient, SymInt[] shape"
_PAIR = "(Tensor, Tensor)"

_define(live.live_project, f"Tensor features, {_LIVE}", _project, into=True)
_define(live.live_seen, _LIVE)
_define(live.live_project_backward, f"{_FOR_SHAPE}, {_LIVE}")
_define(live.live_calibration_backward, f"Tensor gradient, Tensor features, {_LIVE}")
_define(warping.warp_bev, f"Tensor bev, {_MOTION}", _warp, into=True)
_define(warping.warp_seen, "Tensor motion, float[] grid")
_define(warping.warp_backward, f"Tensor gradient, {_MOTION}")
_define(resampling.resample_maps, f"Tensor maps, {_POSITIONS}", _resample)
_define(resampling.resample_backward, f"{_FOR_SHAPE}, {_POSITIONS}")
_define(resampling.resample_positions_backward, f"Tensor gradient, Tensor maps, {_POSITIONS}")
_define(deformable.deform_values, f"Tensor values, {_POINTS}", _deform)
_define(deformable.deform_backward, f"{_FOR_SHAPE}, {_POINTS}")
_define(
    deformable.deform_points_backward, f"Tensor gradient, Tensor values, {_POINTS}", returns=_PAIR
)
_define(splat_plan.live_cells, f"{_CAMERAS}, float[] frustum, SymInt[] feature_shape")
_define(splatting.splat_points, _SPLAT, _splat, into=True)
_define(splatting.splat_backward, f"Tensor gradient, {_SPLAT}", returns=_PAIR)
_define(splat_depth, "Tensor depth, Tensor? matrices, Tensor? intrinsics", _splat_depth)
_define(pooling.pool_rows, f"{_TERMS}, SymInt count, bool ordered, bool check", _pool)
_define(pooling.pool_dots, f"Tensor gradient, {_TERMS}")
