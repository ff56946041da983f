"""The verdict on a run, report.json, and the page and plots that show it."""

import io
import itertools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter
from pydantic_core import to_json

from fastbev import files
from fastbev.geometry import checks
from fastbev.metrics.report import SIMULATED, SIMULATOR_ONLY, counted
from fastbev.train.slim.folder import BUNDLE, FORMAT, Record, RunFolder
from fastbev.train.slim.held_back import LEAST_TEACHER_SCORE, Accuracy, relative_change
from fastbev.train.slim.settings import SlimSettings

FINAL = "int8_bundle"
FEW_FRAMES = 100
# Training mends the step before it, so a loss is charged to the two together.
_CHARGED = {
    "teacher": "the teacher itself",
    "distil": "replace and distil",
    "qat": "calibrate and qat",
    FINAL: "export",
}

Classes = Mapping[str, Sequence[str]]  # the teacher's, by figure

USUAL_WIDTH = 64
COSTS = {
    "multiply_adds": ("GMAC a frame", 1e9),
    "parameters": ("Million parameters", 1e6),
    "milliseconds": ("Milliseconds a batch", 1),
    "peak_bytes": ("Peak MB", 1e6),
}
_MOST_LAYERS = 30
_BLUE, _ORANGE, _GREY = "tab:blue", "tab:orange", "0.45"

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


def markdown_table(rows: Sequence[Sequence[str]]) -> str:
    """A table of names and numbers, whose first row is the heading."""
    lines = [rows[0], ["---"] + ["---:"] * (len(rows[0]) - 1), *rows[1:]]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def escaped(text: str) -> str:
    """So that a name can never be markup."""
    return re.sub(r"([\\`*_\[\]<>|#&!~$@:])", r"\\\1", " ".join(text.split()))


def accuracies(folder: RunFolder) -> dict[str, Accuracy]:
    names = "against", "teacher", "replace", "distil", "calibrate", "qat", "float_bundle", FINAL
    scores = {n: folder.read(f"{n}.accuracy") for n in names if folder.has(f"{n}.accuracy")}
    for figure in folder.read("truth")["agreement"]:
        scores.get("against", {}).pop(figure, None)  # no other model judges agreement
    return scores


def worst_loss(folder: RunFolder) -> float:
    """Infinite if a figure cannot be judged."""
    return max(map(_loss, _judged(accuracies(folder)).values()))


def verdict(folder: RunFolder, max_loss: float) -> Record:
    """Whether the exported INT8 graphs are within the budget, and which step cost most."""
    figures, agreement = _judged(accuracies(folder)), folder.read("truth")["agreement"]
    worst = max(figures, key=lambda name: _loss(figures[name]))
    passed, parts = _loss(figures[worst]) <= max_loss, []
    for name, each in figures.items():
        label = f"agreement with the teacher ({name})" if name in agreement else name
        each |= {"name": label, "agreement": name in agreement}
        parts.append(_sentence(each))
    costliest = figures[worst]["costliest_step"]
    side = "Within" if passed else "Past"
    text = f"{side} the budget of {100 * max_loss:g}%: {'; '.join(parts)}."
    if not passed and costliest:
        text += f" The step that cost most: {costliest}."
    result = {"passed": passed, "max_loss": max_loss, "costliest_step": costliest}
    return result | {"text": text, "figures": figures}


def doubts(scores: Mapping[str, Accuracy], judged: Record, classes: Classes) -> Iterator[str]:
    """What a pass does not show."""
    for figure, each in judged["figures"].items():
        by_class = scores[each["reference"]][figure]["classes"]
        if unseen := [name for name in classes[figure] if not by_class.get(name)]:
            yield (
                f"A loss on {', '.join(map(checks.shown, unseen))} cannot show in {each['name']}, "
                "as the held-back frames have none that the reference finds."
            )
        if judged["passed"] and -each["change"]["low"] > judged["max_loss"]:
            yield (
                f"The pass is not certain, as the 95% interval of {each['name']} reaches "
                f"{each['change']['low']:+.1%}. Hold back more drives to settle it."
            )
    if (frames := min(each["frames"] for each in scores[FINAL].values())) < FEW_FRAMES:
        yield f"With a held-back frame count of {frames}, the verdict is only a rough guide."


def _judged(scores: dict[str, Accuracy]) -> dict[str, dict[str, Any]]:
    """Each figure against the stronger of the references."""
    figures = {}
    for figure, final in scores[FINAL].items():
        value = {
            name: each[figure]["value"] or 0.0 for name, each in scores.items() if figure in each
        }
        best = "against" if value.get("against", 0) > value["teacher"] else "teacher"
        chain = dict.fromkeys([best, *_CHARGED])
        falls = {_CHARGED[b]: value[a] - value[b] for a, b in itertools.pairwise(chain)}
        change = relative_change(final, scores[best][figure])
        figures[figure] = {
            "value": final["value"],
            "reference": best,
            "reference_value": value[best],
            "change": change._asdict(),
            "falls": falls,
            "costliest_step": max(falls, key=falls.__getitem__) if value[best] else None,
        }
    return figures


def _loss(figure: dict[str, Any]) -> float:
    change: float = figure["change"]["value"]
    return math.inf if math.isnan(change) else -change


def _sentence(figure: dict[str, Any]) -> str:
    if math.isinf(_loss(figure)):
        return f"{figure['name']} cannot be judged, as the teacher scores nothing on these frames"
    whose = "the teacher's" if figure["reference"] == "teacher" else "the reference's"
    against = "" if figure["agreement"] else f" against {whose} {figure['reference_value']:.3f}"
    return f"{figure['name']} {figure['value']:.3f}{against} ({figure['change']['value']:+.1%})"


def plot_variance(analysis: Record, path: Path) -> None:
    figure = Figure((6.4, 3.8), dpi=110, layout="constrained")
    axes, usual = figure.add_subplot(), min(USUAL_WIDTH, len(analysis["plain"]))
    for kind, label in (("plain", "PCA"), ("grouped", "Within groups")):
        shares = analysis[kind]
        label = f"{label}: {shares[usual - 1]:.1%} at {usual}"
        axes.plot(range(1, len(shares) + 1), shares, marker="o", markevery=[usual - 1], label=label)
    axes.axhline(0.95, color=_GREY, linestyle=":", label="95%")
    axes.axvline(analysis["width"], color=_GREY, linestyle="--", label="Chosen width")
    axes.set_xscale("log", base=2)
    axes.set(
        xlabel="Channels", ylabel="Variance of the teacher's BEV features kept", ylim=(0, 1.03)
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(loc="lower right")
    axes.grid(alpha=0.3)
    save_figure(figure, path)


def plot_steps(report: Record, path: Path) -> None:
    """Accuracy above, and cost below."""
    figure = Figure((11, 6.4), dpi=110, layout="constrained")
    rows = figure.add_gridspec(2)
    top, bottom = (figure.add_subfigure(rows[index]) for index in range(2))
    figures, steps = report["verdict"]["figures"], report["steps"]
    names = [step["step"] for step in steps]
    panels = top.subplots(1, len(figures), sharey=True, squeeze=False)[0]
    for axes, name in zip(panels, figures, strict=True):
        _plot_accuracy(axes, report, name)
    panels[0].set_yticks(range(len(names)), names)
    panels[0].set_ylim(len(names) - 0.5, -0.5)
    top.legend(*panels[0].get_legend_handles_labels(), loc="outside right center")
    panels = bottom.subplots(1, len(COSTS), sharey=True)
    for axes, (key, (label, unit)) in zip(panels, COSTS.items(), strict=True):
        values = [step["cost"][key] for step in steps]
        bars = axes.barh(names, [(value or 0) / unit for value in values], color=_BLUE)
        shown = ["not measured" if value is None else f"{value / unit:.4g}" for value in values]
        axes.bar_label(bars, shown, padding=3, fontsize=8)
        axes.set(xlabel=label, xmargin=0.25)
    panels[0].invert_yaxis()
    figure.suptitle("After every step" + ", on simulated images" * report["simulated"])
    save_figure(figure, path)


def _plot_accuracy(axes: Axes, report: Record, name: str) -> None:
    judged, limit = report["verdict"]["figures"][name], report["verdict"]["max_loss"]
    found = {step["step"]: step["accuracy"].get(name) for step in report["steps"]}
    least, teacher = judged["reference_value"] * (1 - limit), found["teacher"]["value"] or 0
    # An untrained student would squeeze all the others together.
    known = [each["value"] or 0 for step, each in found.items() if each and step != "replace"]
    margin = 0.3 * (max(*known, least) - min(*known, least)) + 0.01 * teacher + 1e-3
    left = max(min(*known, least) - margin, -margin / 10)
    for row, each in enumerate(found.values()):
        if not each or each["value"] is None:
            continue
        value, ends = each["value"], (each["change"]["low"], each["change"]["high"])
        if value >= left and not math.isnan(ends[0]):
            axes.plot([teacher * (1 + end) for end in ends], [row, row], color=_BLUE)
        axes.plot(max(value, left), row, "o" if value >= left else "<", color=_BLUE, clip_on=False)
        margin_axes = axes.get_yaxis_transform()
        axes.text(1.01, row, f"{value:.3f}", transform=margin_axes, va="center", fontsize=8)
    axes.axvline(least, color=_ORANGE, linestyle="--", label="Budget")
    axes.set(xlabel=judged["name"], xlim=(left, max(*known, least) + margin))
    axes.grid(alpha=0.3)


def plot_sensitivity(calibration: Record, path: Path) -> None:
    errors = calibration["sensitivity"]
    names = sorted(errors, key=errors.get, reverse=True)[:_MOST_LAYERS]
    figure = Figure((8, 1.2 + 0.19 * len(names)), dpi=110, layout="constrained")
    axes = figure.add_subplot()
    colours = [_ORANGE if name in calibration["float_layers"] else _BLUE for name in names]
    axes.barh(names, [errors[name] for name in names], color=colours)
    axes.set(xlabel="Share of the output error that INT8 causes", ylim=(len(names) - 0.4, -0.6))
    axes.set_title(f"The {len(names)} most sensitive of {len(errors)} layers")
    axes.tick_params("y", labelsize=8)
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    kinds = Patch(color=_ORANGE, label="Left in float16"), Patch(color=_BLUE, label="INT8")
    axes.legend(handles=kinds, loc="lower right")
    save_figure(figure, path)


def save_figure(figure: Figure, path: Path) -> None:
    data = io.BytesIO()
    figure.savefig(data, format="png")
    files.write_atomically(path, data.getvalue())


def write(folder: RunFolder, about: Record, classes: Classes, settings: SlimSettings) -> Record:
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
    report: Record = {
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
    plot_variance(report["analyse"], folder.path / "variance.png")
    plot_steps(report, folder.path / "steps.png")
    plot_sensitivity(report["calibrate"], folder.path / "sensitivity.png")
    files.write_atomically(folder.path / DATA, to_json(report, indent=2, inf_nan_mode="null"))
    page = "\n\n".join(_page(report)) + "\n"
    files.write_atomically(folder.path / PAGE, page.encode(errors="backslashreplace"))
    return report


def _row(folder: RunFolder, scores: Mapping[str, Any], name: str) -> Record:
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
    yield f"# Slimming {escaped(report['teacher'])}"
    yield f"**{report['verdict']['text']}**"
    yield from map(escaped, report["notes"])
    reference = f" The reference is {escaped(report['against'])}." if report["against"] else ""
    data, validation = (escaped(report[key]) for key in ("data", "validation"))
    yield (
        f"Trained on {data}, and judged on {report['frames']} held-back frames in "
        f"{counted(report['drives'], 'drive')} of {validation}.{reference} "
        f"The result is `{BUNDLE}`. The verdict leaves out reuse, which is judged below."
    )
    yield from _steps(report)

    yield "## The width"
    analysis = report["analyse"]
    count = min(USUAL_WIDTH, len(analysis["plain"]))
    plain, grouped = (analysis[kind][count - 1] for kind in ("plain", "grouped"))
    yield (
        f"Of the teacher's {analysis['channels']} BEV channels, {count} components keep "
        f"{plain:.1%} of the variance, or {grouped:.1%} if each reads only its own group. "
        f"The analysis chose a width of {analysis['width']}."
    )
    yield "![Variance kept against channels](variance.png)"
    yield escaped(report["replace"]["description"])

    yield "## INT8"
    figures, calibration = report["verdict"]["figures"], report["calibrate"]
    against_float, kept = report["int8_against_float"], calibration["float_layers"]
    changes = (f"{figures[name]['name']} {_change(each)}" for name, each in against_float.items())
    yield f"The INT8 bundle against the float one: {'; '.join(changes)}."
    yield (
        f"Left in float16: {len(kept)} of {len(calibration['sensitivity'])} layers, with "
        f"{calibration['float_share']:.1%} of their multiply-adds."
    )
    yield "![Each layer's share of the error](sensitivity.png)"

    yield "## Temporal reuse"
    reuse = report["reuse"]
    yield f"Reuse is {'on' if reuse['on'] else 'off'}: {escaped(reuse['reason'])}."
    yield from filter(None, [reuse["text"]])
    yield from (f"![Reuse]({name})" for name in reuse["plots"])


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
        cells += [_number(cost[key], unit, 2) for key, (_, unit) in COSTS.items()]
        rows.append(cells)
    yield "## After every step"
    yield markdown_table(rows)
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
        f"on {escaped('; and on '.join(ways))}. "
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


def _change(change: Mapping[str, float]) -> str:
    if math.isnan(change["value"]):
        return "-"
    ends = "" if math.isnan(change["low"]) else f" ({change['low']:+.1%} to {change['high']:+.1%})"
    return f"{change['value']:+.1%}{ends}"


def _number(value: float | None, unit: float, digits: int) -> str:
    return "-" if value is None else f"{value / unit:.{digits}f}"
