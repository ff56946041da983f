"""The plots of a slimming report."""

import io
import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from fastbev import files
from fastbev.train.slim.folder import Record

USUAL_WIDTH = 64
COSTS = {
    "multiply_adds": ("GMAC a frame", 1e9),
    "parameters": ("Million parameters", 1e6),
    "milliseconds": ("Milliseconds a batch", 1),
    "peak_bytes": ("Peak MB", 1e6),
}
_MOST_LAYERS = 30
_BLUE, _ORANGE, _GREY = "tab:blue", "tab:orange", "0.45"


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
    save(figure, path)


def plot_steps(report: Record, path: Path) -> None:
    """Accuracy above, and cost below."""
    figure = Figure((11, 6.4), dpi=110, layout="constrained")
    rows = figure.add_gridspec(2)
    top, bottom = (figure.add_subfigure(rows[index]) for index in range(2))
    figures, steps = report["verdict"]["figures"], report["steps"]
    names = [step["step"] for step in steps]
    panels = top.subplots(1, len(figures), sharey=True, squeeze=False)[0]
    for axes, name in zip(panels, figures, strict=True):
        _accuracy(axes, report, name)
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
    save(figure, path)


def _accuracy(axes: Axes, report: Record, name: str) -> None:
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
        beside = axes.get_yaxis_transform()
        axes.text(1.01, row, f"{value:.3f}", transform=beside, va="center", fontsize=8)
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
    save(figure, path)


def save(figure: Figure, path: Path) -> None:
    data = io.BytesIO()
    figure.savefig(data, format="png")
    files.write_atomically(path, data.getvalue())
