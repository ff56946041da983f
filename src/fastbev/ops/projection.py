"""Camera feature maps to a bird's-eye view and back, by a plan or with live geometry.

Live geometry is done inside the kernel, on every call.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal, cast

from fastbev import _native
from fastbev.errors import Error
from fastbev.geometry import Grid
from fastbev.ops import native
from fastbev.ops.calibration import CAMERAS, Calibration, batch_of, described, require_calibration
from fastbev.ops.dispatch import dispatch
from fastbev.ops.native import AnyArray, Array, empty, has_unit_stride, is_eager, require_array
from fastbev.ops.plan import Plan, Sampling, choice
from fastbev.ops.registry import find, operator

_LIVE = f"{CAMERAS}, int sampling, int overlap"
_PROJECT = f"Tensor features, {_LIVE}"
LiveOverlap = Literal["mean", "first", "last"]

FEATURE_AXES = ("B", "cameras", "C", "h", "w")
BEV_AXES = ("B", "Z * C", "Y", "X")
_FORWARD, _BACKWARD = "Tensor features, str plan", "Tensor bev_gradient, str plan"


@dataclass(frozen=True, eq=False)
class LivePlan:
    """Stands in for a Plan in `project`. It costs nothing to make, and serves any feature shape."""

    calibration: Calibration
    grid: Grid
    sampling: Sampling = "bilinear"
    overlap: LiveOverlap = "mean"

    def __post_init__(self) -> None:
        require_calibration(self.calibration)
        self._options()

    @property
    def seen(self) -> AnyArray:
        """(B, Z, Y, X): whether any camera sees the cell."""
        seen = dispatch(live_seen, *self.arguments(self.calibration.home))
        return native.converted(seen, "bool")  # type: ignore[no-any-return]

    def arguments(self, data: AnyArray) -> tuple[Any, ...]:
        return *self.calibration.arguments(data), *self._options()

    def _options(self) -> tuple[list[float], int, int]:
        return (
            native.grid_numbers(self.grid),
            choice("sampling", self.sampling, Sampling),
            choice("overlap", self.overlap, LiveOverlap),
        )


# `plan` below is what LivePlan.arguments gives.


def _described(plan: tuple[Any, ...]) -> tuple[Any, ...]:
    return described(*plan[:6]), *plan[6:9]


@operator(_PROJECT, into=_PROJECT)
def live_project(features: Any, *plan: Any, dry: bool = False) -> Any:
    batch, cameras, channels = features.shape[:3]
    if cameras != plan[0].shape[1]:
        raise Error(f"features has {cameras} cameras, but the calibration {plan[0].shape[1]}")
    heights, rows, columns = native.grid_shape(plan[6])
    innermost = 1 if has_unit_stride(features, 2) else -1
    shape = batch, heights * channels, rows, columns
    out = plan[9] if len(plan) > 9 else empty(features, shape, innermost)
    if not dry:
        _native.live_project(_described(plan), features, out)
    return out


@operator(_LIVE)
def live_seen(*plan: Any, dry: bool = False) -> Any:
    seen = native.new(plan[0], (batch_of(*plan[:4]), *native.grid_shape(plan[6])), "uint8")
    if not dry:
        _native.live_seen(_described(plan), seen)
    return seen


@operator(f"{native.FOR_SHAPE}, {_LIVE}")
def live_project_backward(bev: Any, shape: list[int], *plan: Any, dry: bool = False) -> Any:
    out = empty(bev, shape, 2)
    if not dry:
        _native.live_project_backward(_described(plan), bev, out)
    return out


@operator(f"Tensor gradient, {_PROJECT}")
def live_calibration_backward(bev: Any, features: Any, *plan: Any, dry: bool = False) -> Any:
    out = native.new(bev, (*features.shape[:2], 5, 4), "float32")
    if not dry:
        _native.live_calibration_backward(_described(plan), features, bev, out)
    return out


def project(features: Array, plan: Plan | LivePlan, out: Array | None = None) -> Array:
    """(B, N, C, h, w) features to a (B, Z * C, Y, X) view, in which unseen cells are 0.

    The result has the features' library, dtype and device, and is channels-last if they are.
    `out` may have any layout. With torch it is differentiable, unless `out` is given: by the
    features, and with a bilinear LivePlan by its matrices and intrinsics too.
    """
    if out is None and isinstance(plan, Plan) and is_eager():
        bev: Array | None = plan.handle.project_eagerly(features)
        if bev is not None:
            return bev
    require_array("features", features, FEATURE_AXES)
    if out is not None:
        require_array("out", out, BEV_AXES, like=features)
    if isinstance(plan, LivePlan):
        return cast(Array, dispatch(live_project, features, *plan.arguments(features), out=out))
    if not isinstance(plan, Plan):
        raise Error(f"plan is a {type(plan).__name__}, expected a Plan or a LivePlan")
    return cast(Array, dispatch(_forward, features, plan.key, out=out))


def project_backward(bev_gradient: Array, plan: Plan, out: Array | None = None) -> Array:
    """The gradient of the features, given that of `project`'s result. It repeats bit for bit."""
    require_array("bev_gradient", bev_gradient, BEV_AXES)
    if not isinstance(plan, Plan):
        raise Error(f"plan is a {type(plan).__name__}, expected a Plan")
    if out is not None:
        require_array("out", out, FEATURE_AXES, like=bev_gradient)
    layout = [has_unit_stride(bev_gradient, 1)] if out is None else []
    return cast(Array, dispatch(_backward, bev_gradient, plan.key, *layout, out=out))


@operator(_FORWARD, into=_FORWARD, name="project")
def _forward(features: Any, key: str, out: Any = None, dry: bool = False) -> Any:
    plan = find(key)
    if out is None:
        if features.ndim != len(FEATURE_AXES):
            require_array("features", features, FEATURE_AXES)
        heights, rows, columns = plan.grid_shape
        batch, cameras, channels, *size = features.shape
        # libfastbev checks this too, but only after an output of the wrong size is allocated.
        if (cameras, *size) != (plan.cameras, *plan.feature_shape):
            raise Error(
                f"features has shape {tuple(features.shape)}, but the plan is for {plan.cameras} "
                f"cameras and maps of {plan.feature_shape}, as ({', '.join(FEATURE_AXES)})"
            )
        innermost = 1 if has_unit_stride(features, 2) else -1
        out = empty(features, (batch, heights * channels, rows, columns), innermost)
    if not dry:
        plan.project(features, out)
    return out


@operator(f"{_BACKWARD}, bool channels_last", into=_BACKWARD, name="project_backward")
def _backward(bev: Any, key: str, out: Any, dry: bool = False) -> Any:
    """`out` is the result's array, or whether to make it channels-last."""
    plan = find(key)
    if isinstance(out, bool):
        channels = bev.shape[1] // plan.grid_shape[0]
        shape = bev.shape[0], plan.cameras, channels, *plan.feature_shape
        out = empty(bev, shape, 2 if out else -1)
    if not dry:
        plan.project_backward(bev, out)
    return out
