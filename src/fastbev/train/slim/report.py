"""report.json, and the page that shows it."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

from pydantic_core import to_json

from fastbev import files
from fastbev.metrics.report import SIMULATED, SIMULATOR_ONLY, counted
from fastbev.train.slim import markdown, plots
from fastbev.train.slim.accuracy import LEAST_TEACHER_SCORE, relative_change
from fastbev.train.slim.folder import BUNDLE, FORMAT, Folder, Record
from fastbev.train.slim.settings import SlimSettings
from fastbev.train.slim.verdict import FINAL, Classes, accuracies, doubts, verdict

PAGE, DATA = "report.md", "report.json"
# Each row's accuracy, whose cost it has, and whether it is in INT8.
_ROWS = {
    "reference": ("against", "against", False),
    "teacher": ("teacher", "teacher", False),
    "replace": ("replace", "student", False),
    "distil": ("distil", "student", False),
    "fold": ("distil", "student", False),
    "calibrate": ("calibrate", "student", True),
    "qat": ("qat", "student", True),
    "float bundle": ("float_bundle", "student", False),
    "INT8 bundle": (FINAL, "student", True),
}


def write(folder: Folder, about: Record, classes: Classes, settings: SlimSettings) -> Record:
    report = _gathered(folder, about, classes, settings)
    plots.plot_variance(report["analyse"], folder.path / "variance.png")
    plots.plot_steps(report, folder.path / "steps.png")
    plots.plot_sensitivity(report["calibrate"], folder.path / "sensitivity.png")
    files.write_atomically(folder.path / DATA, to_json(report, indent=2, inf_nan_mode="null"))
    page = "\n\n".join(_page(report)) + "\n"
    files.write_atomically(folder.path / PAGE, page.encode(errors="backslashreplace"))
    return report


def _gathered(folder: Folder, about: Record, classes: Classes, settings: SlimSettings) -> Record:
    scores, judged = accuracies(folder), verdict(folder, settings.max_loss)
    notes = [SIMULATED] * about["simulated"] + [SIMULATOR_ONLY] * about["simulator_only"]
    if taught := folder.read("truth")["agreement"]:
        notes.append(
            f"The held-back frames have no labels for {' or '.join(taught)}, so that is agreement "
            f"with the teacher, not accuracy. Its boxes scoring {LEAST_TEACHER_SCORE:g} or more, "
            "and its map, stand in for labels."
        )
    notes += doubts(scores, judged, classes)
    counts = next(iter(scores[FINAL].values()))
    return {
        "format": FORMAT,
        **about,
        "frames": counts["frames"],
        "drives": counts["drives"],
        "notes": notes,
        "verdict": judged,
        "steps": [_row(folder, scores, name) for name in _ROWS if _ROWS[name][0] in scores],
        "int8_against_float": {
            figure: relative_change(final, scores["float_bundle"][figure])._asdict()
            for figure, final in scores[FINAL].items()
        },
        **{name: folder.read(name) for name in ("analyse", "replace", "distil", "fold")},
        **{name: folder.read(name) for name in ("calibrate", "qat", "reuse")},
        "settings": settings.as_dict(),
    }


def _row(folder: Folder, scores: Mapping[str, Any], name: str) -> Record:
    scored, measured, int8 = _ROWS[name]
    cost = folder.read(f"{measured}.cost")
    if int8:
        cost |= {key: None for key in cost if key.endswith(("milliseconds", "peak_bytes"))}
    if name in ("replace", "distil"):  # the branches that folding merges are still there
        fold = folder.read("fold")
        cost["parameters"] += fold["parameters_before"] - fold["parameters_after"]
    accuracy = {
        figure: {
            "value": each["value"],
            "change": relative_change(each, scores["teacher"][figure])._asdict(),
            "classes": each["classes"],
        }
        for figure, each in scores[scored].items()
    }
    return {"step": name, "accuracy": accuracy, "cost": cost}


def _page(report: Record) -> Iterator[str]:
    yield f"# Slimming {markdown.plain(report['teacher'])}"
    yield f"**{report['verdict']['text']}**"
    yield from map(markdown.plain, report["notes"])
    reference = (
        f" The reference is {markdown.plain(report['against'])}." if report["against"] else ""
    )
    data, validation = (markdown.plain(report[key]) for key in ("data", "validation"))
    yield (
        f"Trained on {data}, and judged on {report['frames']} held-back frames in "
        f"{counted(report['drives'], 'drive')} of {validation}.{reference} "
        f"The result is `{BUNDLE}`. The verdict leaves out reuse, which is judged below."
    )
    yield from _steps(report)
    yield "## The width"
    yield _variance(report["analyse"])
    yield "![Variance kept against channels](variance.png)"
    yield markdown.plain(report["replace"]["description"])
    yield "## INT8"
    yield from _int8(report)
    yield "## Temporal reuse"
    reuse = report["reuse"]
    yield f"Reuse is {'on' if reuse['on'] else 'off'}: {markdown.plain(reuse['reason'])}."
    yield from filter(None, [reuse["text"]])
    yield from (f"![Reuse]({name})" for name in reuse["plots"])


def _variance(analysis: Record) -> str:
    count = min(plots.USUAL_WIDTH, len(analysis["plain"]))
    plain, grouped = (analysis[kind][count - 1] for kind in ("plain", "grouped"))
    return (
        f"Of the teacher's {analysis['channels']} BEV channels, {count} components keep "
        f"{plain:.1%} of the variance, or {grouped:.1%} if each reads only its own group. "
        f"The analysis chose a width of {analysis['width']}."
    )


def _steps(report: Record) -> Iterator[str]:
    figures, steps = report["verdict"]["figures"], report["steps"]
    header = ["After"]
    for each in figures.values():
        header += [each["name"], "change"]
    rows = [[*header, "GMAC", "M parameters", "ms", "MB"]]
    for step in steps:
        cells, cost = [step["step"]], step["cost"]
        for found in map(step["accuracy"].get, figures):
            compared = found and step["step"] != "teacher"
            cells += [
                _number(found and found["value"], 1, 3),
                _change(found["change"]) if compared else "",
            ]
        cells += [_number(cost[key], unit, 2) for key, (_, unit) in plots.COSTS.items()]
        rows.append(cells)
    yield "## After every step"
    yield markdown.grid(rows)
    ways = {
        f"{cost['device']} in {cost['dtype']}, for a batch of {cost['batch']}"
        + ", with tuning cut short" * (cost["device"] == "cuda" and not cost["tuned"]): None
        for cost in (step["cost"] for step in steps)
    }
    spread = "95% intervals from resampling the drives" if report["drives"] > 1 else ""
    yield (
        "Changes are relative to the teacher, "
        f"with {spread or 'no intervals, which need several drives'}. "
        "The bundles ran through the pipeline on ONNX Runtime and the CPU, and the rest in "
        "PyTorch. A float model is always scored and timed folded. Multiply-adds are for one "
        "frame. Time and peak memory are PyTorch's, "
        f"on {markdown.plain('; and on '.join(ways))}. "
        "INT8 time and memory were not measured."
    )
    yield "![Accuracy and cost after every step](steps.png)"
    for name, label in (("distil", "Distillation"), ("qat", "QAT")):
        run = report[name]
        yield (
            f"{label} took {counted(run['steps'], 'step')} in {run['seconds']:.0f} s on "
            f"{run['device']}, {'with' if run['labelled'] else 'without'} labels, and a weight "
            f"of {report['settings'][name]['trust']:g} on the teacher."
        )


def _int8(report: Record) -> Iterator[str]:
    figures, calibration = report["verdict"]["figures"], report["calibrate"]
    changes = (
        f"{figures[k]['name']} {_change(v)}" for k, v in report["int8_against_float"].items()
    )
    yield f"The INT8 bundle against the float one: {'; '.join(changes)}."
    kept = calibration["float_layers"]
    yield (
        f"Left in float16: {len(kept)} of {len(calibration['sensitivity'])} layers, with "
        f"{calibration['float_share']:.1%} of their multiply-adds."
    )
    yield "![Each layer's share of the error](sensitivity.png)"


def _change(change: Mapping[str, float]) -> str:
    if math.isnan(change["value"]):
        return "-"
    ends = "" if math.isnan(change["low"]) else f" ({change['low']:+.1%} to {change['high']:+.1%})"
    return f"{change['value']:+.1%}{ends}"


def _number(value: float | None, unit: float, digits: int) -> str:
    return "-" if value is None else f"{value / unit:.{digits}f}"
