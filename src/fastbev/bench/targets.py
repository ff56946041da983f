"""The kinds of target that a workload can be held to."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from fastbev.bench.results import OURS, Row, Verdict


@dataclass(frozen=True)
class Target:
    quantity: str
    relation: Literal["<=", ">="]
    limit: float
    measure: Callable[[Row], float | None]

    def judge(self, row: Row) -> Verdict:
        value = self.measure(row)
        if value is None:
            return Verdict(self.quantity, None, self.relation, self.limit, "not measured")
        met = value <= self.limit if self.relation == "<=" else value >= self.limit
        return Verdict(self.quantity, value, self.relation, self.limit, "met" if met else "missed")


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


def within_microseconds(limit: float) -> Target:
    return Target("time, us", "<=", limit, lambda row: row.microseconds(OURS))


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
    return numerator / denominator if numerator and denominator else None
