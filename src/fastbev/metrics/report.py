"""Scores with their intervals, as JSON and as text. Each says so when its images were simulated."""

import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from rich.cells import cell_len

from fastbev.data.layouts import Source
from fastbev.errors import Error
from fastbev.geometry import checks
from fastbev.metrics.evaluation import Evaluation
from fastbev.metrics.scores import Scores
from fastbev.metrics.tracking import TrackingEvaluation

CONFIDENCE = 0.95
MAX_RESAMPLES = 100_000

SIMULATOR_ONLY = "This model knows only the simulator. It does not work on real images."
SIMULATED = "These scores are on simulated images. They say nothing of accuracy on real ones."
BLANK = "Every image was replaced by flat grey."


class Interval(NamedTuple):
    """A score and its 95% percentile interval. The ends are NaN with a single drive."""

    value: float
    low: float
    high: float


def intervals(evaluation: Evaluation, resamples: int = 200, seed: int = 0) -> dict[str, Interval]:
    """How far a score would move on other drives. Frames of one drive are too alike to resample.

    An interval for each of `Scores.figures`, such as "mAP" and "IoU/drivable".
    """
    drives = list(evaluation.frame_counts)
    return _resample(lambda repeats: evaluation.scores(repeats).figures(), drives, resamples, seed)


def differences(
    first: Evaluation, second: Evaluation, resamples: int = 200, seed: int = 0
) -> dict[str, Interval]:
    """Paired 95% intervals for the differences between two evaluations.

    The same for `first` minus `second`, with both scored on the same choice of drives.
    """
    if first.frame_counts != second.frame_counts:
        raise Error("a paired interval needs two evaluations of the same drives and frames")

    def difference(repeats: Mapping[Hashable, int]) -> dict[str, float]:
        ours, theirs = first.scores(repeats).figures(), second.scores(repeats).figures()
        return {name: ours[name] - theirs[name] for name in ours if name in theirs}

    return _resample(difference, list(first.frame_counts), resamples, seed)


def _resample(
    figures: Callable[[Mapping[Hashable, int]], dict[str, float]],
    drives: Sequence[Hashable],
    resamples: int,
    seed: int,
) -> dict[str, Interval]:
    resamples = checks.whole("resamples", resamples, 2, MAX_RESAMPLES)
    values = figures(dict.fromkeys(drives, 1))
    chances = np.full(len(drives), 1 / len(drives))
    draws = np.random.default_rng(seed).multinomial(len(drives), chances, resamples).tolist()
    samples = [figures(dict(zip(drives, draw, strict=True))) for draw in draws if len(drives) > 1]
    tails = (1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2
    result = {}
    for name, value in values.items():
        known = [sample[name] for sample in samples if not math.isnan(sample[name])]
        low, high = np.quantile(known, tails).tolist() if known else (math.nan, math.nan)
        result[name] = Interval(value, low, high)
    return result


class Scored(NamedTuple):
    evaluation: Evaluation
    frames_with_history: int
    labelled: bool  # whether any frame had labels or a map
    tracking: TrackingEvaluation | None = None
    notes: tuple[str, ...] = ()


def as_dict(
    scored: Scored, source: Source, simulator_only: bool, blank: bool = False, resamples: int = 0
) -> dict[str, Any]:
    scores = scored.evaluation.scores()
    notes = {SIMULATED: source.simulated, SIMULATOR_ONLY: simulator_only, BLANK: blank}
    spread = intervals(scored.evaluation, resamples) if resamples and scores.drives > 1 else {}
    return {
        "data": source.name,
        "simulated": source.simulated,
        "blank": blank,
        "notes": [note for note, holds in notes.items() if holds] + list(scored.notes),
        **scores.as_dict(),
        **(scored.tracking.scores().as_dict() if scored.tracking else {}),
        "frames_with_history": scored.frames_with_history,
        "intervals": {
            name: [each.low, each.high] for name, each in spread.items() if not math.isnan(each.low)
        },
    }


def one_line(scores: Scores, simulated: bool) -> str:
    shown = {"mAP": scores.mean_ap, **scores.ap} | {f"IoU {k}": v for k, v in scores.iou.items()}
    shown |= {name: scores.errors[name] for name in ("velocity", "velocity_of_zero")}
    figures = ", ".join(f"{name} {value:.3f}" for name, value in shown.items())
    return f"{figures} on {scores.frames} {'simulated ' * simulated}frames"


def as_text(report: Mapping[str, Any]) -> str:
    return "\n".join(_lines(report))


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _lines(report: Mapping[str, Any]) -> Iterator[str]:
    yield (
        f"{report['data']}: {counted(report['frames'], 'frame')} of "
        f"{counted(report['drives'], 'drive')}, {report['frames_with_history']} with history"
    )
    yield from report["notes"]
    yield ""
    headline = {name: report[name] for name in ("mAP", "NDS", "AMOTA") if name in report}
    headline |= {f"IoU/{name}": value for name, value in report["IoU"].items()}
    headline |= {f"errors/{name}": value for name, value in report["errors"].items()}
    rows = []
    for name, value in headline.items():
        ends = " to ".join(map(_number, report["intervals"].get(name, ())))
        rows.append([name.replace("/", " ").replace("_", " "), _number(value), ends])
    if switches := report.get("identity_switches_by_class"):
        rows.insert(3, ["identity switches", _number(report["identity_switches"], 0), ""])
    yield from table(["", "score", "95% interval" * bool(report["intervals"])], rows)
    if not report["AP"]:
        return
    bands, kinds = report["AP_by_distance"], ("translation", "scale", "orientation", "velocity")
    rows = [
        [name, str(report["labels"][name]), _number(ap)]
        + [_number(band[name]) for band in bands.values()]
        + [_number(report["errors_by_class"][name][kind]) for kind in kinds]
        for name, ap in report["AP"].items()
    ]
    header = ["class", "labels", "AP", *(f"{band} m" for band in bands), *kinds]
    if switches:
        header += ["AMOTA", "switches"]
        for row in rows:
            row += [_number(report["AMOTA_by_class"].get(row[0])), _number(switches.get(row[0]), 0)]
    yield ""
    yield from table(header, rows)
    if absent := [name for name, count in report["labels"].items() if not count]:
        yield ""
        yield f"As in nuScenes, mAP counts a class with no labels as 0: {', '.join(absent)}."


def _number(value: float | None, decimals: int = 3) -> str:
    return "-" if value is None else f"{value:.{decimals}f}"


def table(header: list[str], rows: list[list[str]], names: int = 1) -> Iterator[str]:
    """The first `names` columns are set to the left, and the rest to the right."""
    widths = [max(map(cell_len, column)) for column in zip(header, *rows, strict=True)]
    for row in (header, *rows):
        cells = []
        for index, (text, width) in enumerate(zip(row, widths, strict=True)):
            gap = " " * (width - cell_len(text))
            cells.append(text + gap if index < names else gap + text)
        yield "  ".join(cells).rstrip()
