"""Camera feature maps to a bird's-eye view, and the transpose of that."""

from __future__ import annotations

from typing import cast

from fastbev import _native
from fastbev.errors import Error
from fastbev.ops.calls import dispatch
from fastbev.ops.live import LivePlan, live_project
from fastbev.ops.native import (
    Array,
    describe,
    empty,
    has_unit_stride,
    is_tensor,
    require_array,
    stream_of,
)
from fastbev.ops.plan import Plan

FEATURE_AXES = ("B", "cameras", "C", "h", "w")
BEV_AXES = ("B", "Z * C", "Y", "X")


def project(features: Array, plan: Plan | LivePlan, out: Array | None = None) -> Array:
    """(B, N, C, h, w) features to a (B, Z * C, Y, X) view, in which unseen cells are 0.

    The result has the features' library, dtype and device, and is channels-last if they are.
    `out` may have any layout. With torch it is differentiable, unless `out` is given: by the
    features, and with a bilinear LivePlan by its matrices and intrinsics too.
    """
    if isinstance(plan, LivePlan):
        require_array("features", features, FEATURE_AXES)
        if out is not None:
            require_array("out", out, BEV_AXES, like=features)
        return cast(Array, dispatch(live_project, features, *plan.arguments(features), out=out))
    _require_arguments("features", features, FEATURE_AXES, plan, out, BEV_AXES)
    if is_tensor(features):
        from fastbev.ops import torch_ops

        return cast(Array, torch_ops.project(features, plan.key, out))
    return run_forward(
        features, plan.handle, new_bev(features, plan.handle) if out is None else out
    )


def project_backward(bev_gradient: Array, plan: Plan, out: Array | None = None) -> Array:
    """The gradient of the features, given that of `project`'s result. It repeats bit for bit."""
    _require_arguments("bev_gradient", bev_gradient, BEV_AXES, plan, out, FEATURE_AXES)
    channels_last = has_unit_stride(bev_gradient, 1)
    if is_tensor(bev_gradient):
        from fastbev.ops import torch_ops

        return cast(Array, torch_ops.project_backward(bev_gradient, plan.key, channels_last, out))
    if out is None:
        out = new_features(bev_gradient, plan.handle, channels_last)
    return run_backward(bev_gradient, plan.handle, out)


def new_bev(features: Array, plan: _native.Plan) -> Array:
    require_array("features", features, FEATURE_AXES)
    heights, rows, columns = plan.grid_shape
    batch, cameras, channels, *size = features.shape
    # libfastbev checks this too, but only after an output of the wrong size has been allocated.
    if (cameras, *size) != (plan.cameras, *plan.feature_shape):
        raise Error(
            f"features has shape {tuple(features.shape)}, but the plan is for {plan.cameras} "
            f"cameras and maps of {plan.feature_shape}, as ({', '.join(FEATURE_AXES)})"
        )
    innermost = 1 if has_unit_stride(features, 2) else -1
    return empty(features, (batch, heights * channels, rows, columns), innermost)


def new_features(bev: Array, plan: _native.Plan, channels_last: bool) -> Array:
    shape = (bev.shape[0], plan.cameras, bev.shape[1] // plan.grid_shape[0], *plan.feature_shape)
    return empty(bev, shape, 2 if channels_last else -1)


def run_forward(features: Array, plan: _native.Plan, out: Array) -> Array:
    plan.project(
        describe("features", features), describe("out", out, writable=True), stream_of(out)
    )
    return out


def run_backward(bev: Array, plan: _native.Plan, out: Array) -> Array:
    plan.project_backward(
        describe("bev_gradient", bev), describe("out", out, writable=True), stream_of(out)
    )
    return out


def _require_arguments(
    name: str,
    array: object,
    axes: tuple[str, ...],
    plan: object,
    out: object,
    out_axes: tuple[str, ...],
) -> None:
    require_array(name, array, axes)
    if not isinstance(plan, Plan):
        others = " or a LivePlan" if axes == FEATURE_AXES else ""
        raise Error(f"plan is a {type(plan).__name__}, expected a Plan{others}")
    if out is not None:
        require_array("out", out, out_axes, like=array)
