"""`project` as torch operators. Importing this registers them."""

from typing import Any, cast

import torch
from torch import Tensor

from fastbev import _native
from fastbev.ops import projection, registry
from fastbev.ops.native import is_capturing
from fastbev.ops.torch_library import operator, require_no_gradient, require_no_tangent


def project(features: Any, plan: str, out: Any) -> Any:
    require_no_tangent(features)
    _keep_if_traced(plan)
    if out is None:
        return torch.ops.fastbev.project(features, plan)
    require_no_gradient(features, out)
    torch.ops.fastbev.project_into(features, plan, out)
    return out


def project_backward(bev: Any, plan: str, channels_last: bool, out: Any) -> Any:
    require_no_tangent(bev)
    _keep_if_traced(plan)
    if out is None:
        return torch.ops.fastbev.project_backward(bev, plan, channels_last)
    require_no_gradient(bev, out)
    torch.ops.fastbev.project_backward_into(bev, plan, out)
    return out


def _keep_if_traced(key: str) -> None:
    if torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        registry.keep(key)


def _plan_to_run(key: str, tensor: Tensor) -> _native.Plan:
    if is_capturing(tensor):
        registry.keep(key)
    return cast(_native.Plan, registry.find(key))


def _plan_to_compile(key: str) -> _native.Plan:
    registry.keep(key)
    return cast(_native.Plan, registry.find(key))


def _forward(features: Tensor, key: str) -> Tensor:
    plan = _plan_to_run(key, features)
    return projection.run_forward(features, plan, projection.new_bev(features, plan))


def _backward(bev: Tensor, key: str, channels_last: bool) -> Tensor:
    plan = _plan_to_run(key, bev)
    return projection.run_backward(bev, plan, projection.new_features(bev, plan, channels_last))


def _forward_into(features: Tensor, key: str, out: Tensor) -> None:
    projection.run_forward(features, _plan_to_run(key, features), out)
    torch.autograd.graph.increment_version(out)


def _backward_into(bev: Tensor, key: str, out: Tensor) -> None:
    projection.run_backward(bev, _plan_to_run(key, bev), out)
    torch.autograd.graph.increment_version(out)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.key, ctx.channels_last = inputs[1], inputs[0].stride(2) == 1
    ctx.plan = registry.find(ctx.key)  # the caller may drop its Plan before the backward pass


operator(
    "project(Tensor features, str plan) -> Tensor",
    _forward,
    fake=lambda features, key: projection.new_bev(features, _plan_to_compile(key)),
    remember=_remember,
    gradient=lambda ctx, bev: (
        torch.ops.fastbev.project_backward(bev, ctx.key, ctx.channels_last),
        None,
    ),
)
operator(
    "project_backward(Tensor bev_gradient, str plan, bool channels_last) -> Tensor",
    _backward,
    fake=lambda bev, key, last: projection.new_features(bev, _plan_to_compile(key), last),
    remember=_remember,
    gradient=lambda ctx, features: (torch.ops.fastbev.project(features, ctx.key), None, None),
)
operator(
    "project_into(Tensor features, str plan, Tensor(a!) out) -> ()",
    _forward_into,
    fake=lambda features, key, out: registry.keep(key),
)
operator(
    "project_backward_into(Tensor bev_gradient, str plan, Tensor(a!) out) -> ()",
    _backward_into,
    fake=lambda bev, key, out: registry.keep(key),
)
