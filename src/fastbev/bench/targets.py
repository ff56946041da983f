"""The kinds of target that a workload can be held to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch

from fastbev.bench.results import OURS, PLAIN, Row, Verdict

H100_ALLOWANCE = 1.4
CPU_SPEEDUP = 3


@dataclass(frozen=True)
class Target:
    quantity: str
    relation: Literal["<=", ">="]
    limit: float
    measure: Callable[[Row], float | None]

    def judge(self, row: Row) -> Verdict:
        return verdict(self.quantity, self.measure(row), self.relation, self.limit)


def verdict(
    quantity: str, value: float | None, relation: Literal["<=", ">="], limit: float
) -> Verdict:
    if value is None:
        return Verdict(quantity, None, relation, limit, "not measured")
    met = value <= limit if relation == "<=" else value >= limit
    return Verdict(quantity, value, relation, limit, "met" if met else "missed")


def near_floor(times: float) -> Target:
    return Target(
        "time / floor",
        "<=",
        times,
        lambda row: _ratio(row.microseconds(OURS), row.floor_microseconds),
    )


def faster_than(baseline: str, times: float) -> Target:
    return Target(
        f"{baseline} / ours",
        ">=",
        times,
        lambda row: _ratio(row.microseconds(baseline), row.microseconds(OURS)),
    )


def at_most_times(method: str, times: float) -> Target:
    return Target(
        f"ours / {method}",
        "<=",
        times,
        lambda row: _ratio(row.microseconds(OURS), row.microseconds(method)),
    )


def speed(device: torch.device, *on_gpu: Target) -> list[Target]:
    """The given targets on a GPU, and on the CPU a multiple of the best plain form's speed."""
    return list(on_gpu) if device.type == "cuda" else [faster_than(PLAIN, CPU_SPEEDUP)]


def gpu_only(device: torch.device, *on_gpu: Target) -> list[Target]:
    return list(on_gpu) if device.type == "cuda" else []


def scratch_within(share: float) -> Target:
    """Against the plain form that needs least, which may not be the fastest."""

    def least(row: Row, method: str) -> int | None:
        sizes = [timing.scratch_bytes for timing in row.timings if timing.method == method]
        return min((size for size in sizes if size is not None), default=None)

    return Target(
        "scratch / plain's", "<=", share, lambda row: _ratio(least(row, OURS), least(row, PLAIN))
    )


def within_microseconds(on_h200: float, device: torch.device) -> Target:
    h100 = device.type == "cuda" and "H100" in torch.cuda.get_device_name(device)
    limit = on_h200 * H100_ALLOWANCE if h100 else on_h200
    return Target("time, us", "<=", limit, lambda row: row.microseconds(OURS))


def of_backward(forward_microseconds: float, error: float, device: torch.device) -> list[Target]:
    time = within_microseconds(4 * forward_microseconds, device)
    return [*gpu_only(device, time), scratch_within(0.25), error_within(error)]


def builds_within(milliseconds: float) -> Target:
    return Target("build, ms", "<=", milliseconds, lambda row: row.build_ms)


def allocates_nothing() -> Target:
    return Target("bytes allocated", "<=", 0, lambda row: row.allocated_bytes)


def error_within(limit: float) -> Target:
    return Target(
        "error", "<=", limit, lambda row: best.error if (best := row.best(OURS)) else None
    )


def psnr_above(decibels: float, method: str = OURS) -> Target:
    return Target(
        "PSNR, dB" if method == OURS else f"PSNR, {method}",
        ">=",
        decibels,
        lambda row: best.psnr_db if (best := row.best(method)) else None,
    )


def _ratio(numerator: float | None, denominator: float | None) -> float | None:
    return numerator / denominator if numerator is not None and denominator else None
