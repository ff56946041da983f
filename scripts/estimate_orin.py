"""Estimates a frame on a Jetson Orin from its kernels' bytes, and their times on a Hopper GPU.

    fastbev_app time model.bev --device 0 --multiprocessors 16 --kernels --json > times.json
    python scripts/estimate_orin.py times.json

It needs no packages, and times nothing on an Orin. docs/benchmarks.md gives the formula.
"""

import argparse
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

SHARE_OF_BANDWIDTH, LAUNCH_MICROSECONDS = 0.5, 5
# INT8 multiply-adds in a nanosecond. A Hopper multiprocessor, at 1.98 GHz, takes 6.04 cycles for
# each of four of sm_80's matrix instructions.
TIMED_PEAK, ORIN_PEAK_PER_CYCLE = 16 * 1.98 * 4 * 4096 / 6.04, 2048


@dataclass(frozen=True)
class Board:
    multiprocessors: int
    gigahertz: float
    gigabytes_per_second: float

    def microseconds(self, kernel: Mapping[str, Any]) -> float:
        """It keeps the share of the peak rate that it had, unless it must wait for memory."""
        peak = self.multiprocessors * self.gigahertz * ORIN_PEAK_PER_CYCLE
        computing = float(kernel["microseconds"]) * TIMED_PEAK / peak
        moving = _bytes(kernel) / (SHARE_OF_BANDWIDTH * self.gigabytes_per_second * 1e3)
        return max(computing, moving) + LAUNCH_MICROSECONDS


def _bytes(kernel: Mapping[str, Any]) -> int:
    return int(kernel["bytes_read"] + kernel["bytes_written"])


def table(kernels: Sequence[Mapping[str, Any]], board: Board) -> Iterator[str]:
    stages = defaultdict(list)
    for kernel in kernels:
        stages[f"`{kernel['stage']}`"].append(kernel)
    yield "| Stage | MB | Kernels | Timed, ms | Estimate, ms |"
    yield "|---|--:|--:|--:|--:|"
    for name, own in [*stages.items(), ("Frame", list(kernels))]:
        figures = (
            f"{sum(map(_bytes, own)) / 1e6:.1f}",
            f"{len(own)}",
            f"{sum(kernel['microseconds'] for kernel in own) / 1e3:.2f}",
            f"{sum(map(board.microseconds, own)) / 1e3:.2f}",
        )
        yield f"| {name} | {' | '.join(figures)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("times", type=Path, help="of 16 multiprocessors of an H100 or H200")
    parser.add_argument("--multiprocessors", type=int, default=16)
    parser.add_argument("--gigahertz", type=float, default=1.3)
    parser.add_argument("--bandwidth", type=float, default=204.8, help="in GB/s")
    options = parser.parse_args()
    figures = options.multiprocessors, options.gigahertz, options.bandwidth
    if not all(each > 0 for each in figures):
        parser.error("the board's figures must be above 0")
    if not (kernels := json.loads(options.times.read_bytes()).get("kernels")):
        parser.error(f"{options.times} lists no kernels: time the bundle with --kernels --json")
    board = "{} multiprocessors at {:g} GHz with {:g} GB/s".format(*figures)
    print(f"An estimate, not a measurement, for {board}.\n")
    print(*table(kernels, Board(*figures)), sep="\n")


if __name__ == "__main__":
    main()
