"""The kernel functions as torch operators, with their gradients. Importing this registers them."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from fastbev import _native
from fastbev.errors import Error
from fastbev.ops import peer_kernels, registry
from fastbev.ops.native import is_capturing
from fastbev.ops.plan import Sampling, choice

REGISTERED: dict[str, Callable[..., Any]] = {}

_library = torch.library.Library("fastbev", "FRAGMENT")  # type: ignore[no-untyped-call]

# Takes the output's gradient, the inputs and which of them need one. Gives those of the first few.
Gradient = Callable[[Tensor, Any, Any], tuple[Tensor | None, ...]]

# Past the dispatcher, which costs more than a small kernel: plainly, with `out`, or with autograd.
_DIRECT: dict[str, tuple[Callable[..., Any], ...]] = {}
_native.watch(
    (
        torch._C._is_tracing,
        torch._C._len_torch_dispatch_stack,
        torch._C._is_torch_function_mode_enabled,
        torch._C._are_functorch_transforms_active,
        torch._C._autograd._profiler_enabled,
    ),
    forward_ad,
)


def run_directly(name: str, arguments: tuple[Any, ...], out: Tensor | None = None) -> Any:
    """The result, or None if a tracer, a mode or a tensor's type needs the dispatcher."""
    if out is not None:
        arguments = *arguments, out
    if torch.compiler.is_compiling() or not (route := _native.route(arguments)):
        return None
    plain, into, learned = _DIRECT[name]
    if out is not None:
        into(*arguments)
        return out
    return learned(*arguments) if route > 1 else plain(*arguments)


def _run(name: str, *arguments: Any) -> Any:
    result = run_directly(name, arguments)
    return REGISTERED[name](*arguments) if result is None else result


def _register(operator: registry.Operator, gradient: Gradient) -> None:
    name, kernel, arguments, returns, into = operator
    keys = [at for at, each in enumerate(arguments.split(", ")) if each == "str plan"]
    linear = name in ("project", "project_backward")

    def keep_plan(*inputs: Any) -> None:
        if keys and inputs[keys[0]]:
            registry.keep(inputs[keys[0]])

    def run(*inputs: Any) -> Any:
        if keys and is_capturing(inputs[0]):
            keep_plan(*inputs)
        return kernel(*inputs)

    def run_into(*inputs: Any) -> None:
        torch.autograd.graph.increment_version(run(*inputs))

    def fake(*inputs: Any) -> Any:
        keep_plan(*inputs)
        return kernel(*inputs, dry=True)

    def remember(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        if keys and inputs[keys[0]]:
            ctx.plan = registry.find(inputs[keys[0]])  # the caller may drop its own
        if linear:  # of the data, only the layout matters
            ctx.plain = inputs[0].stride(2) == 1, *inputs[1:]
        else:
            inputs = _KEPT[name](*inputs) if name in _KEPT else inputs
            ctx.save_for_backward(*(each if isinstance(each, Tensor) else None for each in inputs))
            ctx.plain = [None if isinstance(each, Tensor) else each for each in inputs]

    def backward(ctx: Any, *outputs: Tensor) -> tuple[Tensor | None, ...]:
        saved = dict(enumerate(ctx.saved_tensors))
        inputs = [saved[at] if each is None else each for at, each in enumerate(ctx.plain)]
        first = gradient(outputs[0], inputs, ctx.needs_input_grad)
        return *first, *[None] * (len(inputs) - len(first))

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = run(*inputs)
        remember(ctx, inputs, output)
        return output

    passes = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(f"fastbev_{name}", (torch.autograd.Function,), passes)
    # Function.apply itself only adds support for functorch, which never comes this way.
    learned = super(torch.autograd.Function, function).apply
    _DIRECT[name] = run if keys else kernel, run_into, learned
    _define(name, f"({arguments}) -> {returns}", run, fake)
    torch.library.register_autograd(
        f"fastbev::{name}", backward, setup_context=remember, lib=_library
    )
    if into:
        _define(f"{name}_into", f"({into}, Tensor(a!) out) -> ()", run_into, keep_plan)


def _define(name: str, schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> None:
    """For every device. `torch.library.custom_op` costs more on each call."""
    whole = f"fastbev::{name}"
    torch.library.define(whole, schema, lib=_library, tags=(torch.Tag.pt2_compliant_tag,))
    torch.library.impl(whole, "default", run, lib=_library)
    torch.library.register_fake(whole, fake, lib=_library)
    REGISTERED[name] = getattr(torch.ops.fastbev, name).default


def _no_second_derivative(*_: Any) -> tuple[None, ...]:
    raise Error("this operator has no second derivatives")


def _refuse(needed: bool, message: str) -> None:
    if needed:
        raise Error(message)


def _splat_depth(depth: Tensor, inputs: Any, needs: Any) -> tuple[Tensor | None, ...]:
    _refuse(any(needs[1:]), "splat has no gradient for poses or intrinsics: detach them")
    return (depth,)


def _project(bev: Tensor, inputs: Any, needs: Any) -> tuple[Tensor | None, ...]:
    features, *plan = inputs
    by_features = _run("live_project_backward", bev, features.shape, *plan) if needs[0] else None
    if not (needs[1] or needs[2]):
        return (by_features,)
    _refuse(
        plan[7] == choice("sampling", "nearest", Sampling),
        "nearest sampling has no gradient for poses or intrinsics: detach them, or use bilinear",
    )
    both, (matrices, intrinsics) = _run("live_calibration_backward", bev, *inputs), plan[:2]
    return (
        by_features,
        both[:, :, :3, : matrices.shape[3]].sum_to_size(matrices.shape) if needs[1] else None,
        both[:, :, 3:, :3].sum_to_size(intrinsics.shape) if needs[2] else None,
    )


def _warp(bev: Tensor, inputs: Any, needs: Any) -> tuple[Tensor | None, ...]:
    _refuse(needs[1], "warp has no gradient for the motion: detach it, or project by a homography")
    return (_run("warp_backward", bev, *inputs[1:]),)


def _resample(result: Tensor, inputs: Any, needs: Any) -> tuple[Tensor | None, ...]:
    maps, xy, rule = inputs
    return (
        _run("resample_backward", result, maps.shape, xy, rule) if needs[0] else None,
        _run("resample_positions_backward", result, *inputs).to(xy.dtype) if needs[1] else None,
    )


def _deform(result: Tensor, inputs: Any, needs: Any) -> tuple[Tensor | None, ...]:
    _refuse(needs[4], "deform_cameras has no gradient for the anchors: detach them")
    values, *points = inputs
    by_values = _run("deform_backward", result, values.shape, *points) if needs[0] else None
    return by_values, *(_run("deform_points_backward", result, *inputs) if any(needs[1:3]) else ())


def _pool(sums: Tensor, inputs: Any, needs: Any) -> tuple[Tensor | None, ...]:
    rows, weights, sum_of, row_of, weight_of = inputs[:5]
    by_rows = by_weights = None
    if needs[0]:
        transposed = weights, row_of, sum_of, weight_of, rows.shape[0]
        by_rows = _run("pool_rows", sums, *transposed, False, False)
    if needs[1]:
        dots = _run("pool_dots", sums, *inputs[:5])
        if weight_of is not None:
            terms = None, weight_of, None, None, weights.shape[0]
            dots = _run("pool_rows", dots[:, None], *terms, False, False)[:, 0]
        by_weights = dots.to(weights.dtype)
    return by_rows, by_weights


def _bev_pool_backward(rows: Tensor, inputs: Any, _: Any) -> tuple[Tensor | None, ...]:
    (batch, channels, *grid), cells = inputs[0].shape, inputs[1]
    count = batch * grid[0] * grid[1] * grid[2]
    sums = _run("pool_rows", rows, None, cells, None, None, count, False, False)
    return (sums.view(batch, *grid, channels).movedim(4, 1),)


def _bev_pool_v2(bev: Tensor, inputs: Any, needs: Any) -> tuple[Tensor | None, ...]:
    by_feat, by_depth = _run("bev_pool_v2_backward", bev, *inputs[:5], list(needs[:2]))
    return by_feat if needs[0] else None, by_depth if needs[1] else None


def _keep_for_bev_pool(feats: Tensor, coords: Tensor, shape: list[int], check: bool) -> Any:
    return feats.shape, _run("coords_cells", coords, shape), shape, check


def _keep_for_lift(features: Tensor, points: Tensor, projection: Tensor, rule: int) -> Any:
    data = features if rule == peer_kernels.SIMPLE_BEV else features.shape
    return data, points.clone(), projection.clone(), rule


def _lift(volume: Tensor, inputs: Any, _: Any) -> tuple[Tensor | None, ...]:
    data = (inputs[0].shape, inputs[0]) if isinstance(inputs[0], Tensor) else (inputs[0], None)
    return (_run("lift_backward", volume, *data, *inputs[1:]),)


def _lift_backward(maps: Tensor, inputs: Any, _: Any) -> tuple[Tensor | None, ...]:
    if inputs[5] == peer_kernels.SIMPLE_BEV:
        _no_second_derivative()
    return (_run("lift", maps, *inputs[3:]),)


# What a gradient takes in place of the inputs. The originals keep nothing of the caller's geometry,
# which may therefore change before the backward pass, or come from inference mode.
_KEPT: dict[str, Callable[..., Any]] = {"bev_pool": _keep_for_bev_pool, "lift": _keep_for_lift}
_GRADIENTS: dict[str, Gradient] = {
    "project": lambda bev, inputs, _: (_run("project_backward", bev, inputs[1], inputs[0]),),
    "project_backward": lambda features, inputs, _: (_run("project", features, inputs[1]),),
    "live_project": _project,
    "warp_bev": _warp,
    "resample_maps": _resample,
    "deform_values": _deform,
    "splat_points": lambda bev, inputs, _: _run("splat_backward", bev, *inputs),
    "splat_depth": _splat_depth,
    "pool_rows": _pool,
    "bev_pool": lambda bev, inputs, _: (_run("bev_pool_backward", bev, inputs[1]),),
    "bev_pool_backward": _bev_pool_backward,
    "bev_pool_v2": _bev_pool_v2,
    "lift": _lift,
    "lift_backward": _lift_backward,
}
for _each in registry.OPERATORS:
    _register(_each, _GRADIENTS.get(_each.name, _no_second_derivative))
