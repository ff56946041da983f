"""Plots of what reuse saves. This needs Matplotlib."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fastbev.train.slim import plots

Figures = Mapping[str, Any]
_SAVING = "Multiply-adds saved in decoder and heads"


def plot_reuse(measured: Figures, sweep: Sequence[Figures], label: str, folder: Path) -> list[Path]:
    """`sweep` holds summaries of other settings, and `label` names the frames that they ran on."""
    drawn = {
        "accuracy": _against_accuracy(measured, sweep, label),
        "speed": _against_speed(measured),
    }
    paths = [folder / f"reuse_{name}.png" for name in drawn]
    for path, figure in zip(paths, drawn.values(), strict=True):
        kind = "simulated" if measured["simulated"] else "recorded"
        figure.suptitle(f"Temporal reuse, on {kind} images")
        for axes in figure.axes:
            axes.grid(alpha=0.3)
        plots.save(figure, path)
    return paths


def _against_accuracy(measured: Figures, sweep: Sequence[Figures], label: str) -> Figure:
    figure, names = Figure((10, 4.6), dpi=110, layout="constrained"), list(measured["changes"])
    for place, name in enumerate(names):
        score = f"agreement ({name})" if name in measured["agreement"] else name
        axes = figure.add_subplot(1, len(names), place + 1)
        axes.set(xlabel=_SAVING, ylabel=f"Relative change in {score}")
        for number, age in enumerate(sorted({each["settings"]["max_age"] for each in sweep})):
            some = [each for each in sweep if each["settings"]["max_age"] == age]
            points = [(each["saving"], each["changes"][name][0]) for each in some]
            axes.plot(*zip(*points, strict=True), "o-", label=f"{label}, max_age {age:g} s")
            for each, point in zip(some, points, strict=True):
                text = f"{each['settings']['object_threshold']:g}"
                axes.annotate(
                    text, point, (5, 5 - 16 * number), textcoords="offset points", fontsize=8
                )
        value, low, high = measured["changes"][name]
        axes.plot([measured["saving"]] * 2, [low, high], "k", alpha=0.5)
        axes.plot(measured["saving"], value, "k*", markersize=12, label="measured, 95% interval")
        axes.axhline(0, color="grey", linewidth=0.8)
        axes.margins(0.1)
        axes.locator_params("x", nbins=5)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.yaxis.set_major_formatter(PercentFormatter(1))
    handles, title = figure.axes[0].get_legend_handles_labels()[0], "Numbers are object thresholds"
    figure.legend(handles=handles, title=title, loc="outside lower center", ncols=3, fontsize=9)
    return figure


def _against_speed(measured: Figures) -> Figure:
    figure, bands = Figure((12, 3.8), dpi=110, layout="constrained"), measured["by_speed"]
    speeds = [band["speed"] for band in bands]
    saving, *alike = (figure.add_subplot(1, 3, n + 1, xlabel="Speed, m/s") for n in range(3))
    saving.plot(speeds, [band["saving"] for band in bands], "o-")
    saving.set(
        title=_SAVING.replace(" in", " in\n"),
        ylim=(min(0, *(band["saving"] for band in bands)) - 0.02, 1),
    )
    saving.yaxis.set_major_formatter(PercentFormatter(1))
    titles = {"cosine": "Cosine", "difference": "Relative difference"}
    for axes, (name, title) in zip(alike, titles.items(), strict=True):
        axes.plot(speeds, [band[name] for band in bands], "s--", label="as they are")
        axes.plot(
            speeds, [band[f"aligned_{name}"] for band in bands], "o-", label="aligned by pose"
        )
        axes.set_title(f"{title} of\nconsecutive BEV maps")
        axes.legend()
    return figure
