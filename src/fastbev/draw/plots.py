"""Plots of scores. This needs Matplotlib, so `fastbev.draw` does not import it."""

import io
import math
from pathlib import Path

from matplotlib.figure import Figure

from fastbev import files
from fastbev.errors import Error
from fastbev.metrics import Scores
from fastbev.metrics.scores import RECALLS

COLUMNS = 5


def format_of(path: files.PathLike) -> str:
    if (kind := Path(path).suffix[1:].lower()) not in ("png", "svg", "pdf"):
        raise Error(f"{path} is not the name of a plot: end it in .png, .svg or .pdf")
    return kind


def plot_precision_recall(scores: Scores, path: files.PathLike, title: str = "") -> None:
    """Writes one panel for each class, with a curve for each matching distance."""
    kind = format_of(path)
    if not scores.precision:
        raise Error("there are no precision-recall curves: no frame had labelled boxes")
    columns = min(len(scores.precision), COLUMNS)
    rows = math.ceil(len(scores.precision) / columns)
    figure = Figure((2.7 * columns + 1.3, 2.7 * rows + 0.4), dpi=110, layout="constrained")
    for index, (name, curves) in enumerate(scores.precision.items()):
        axes = figure.add_subplot(rows, columns, index + 1, xlim=(0, 1), ylim=(0, 1.02))
        for threshold, precision in zip(scores.ap_by_threshold[name], curves, strict=True):
            axes.plot(RECALLS, precision, label=f"{threshold:g} m")
        heading = f"{name}\nAP {scores.ap[name]:.3f}, {scores.label_counts[name]:,} labels"
        axes.set_title(heading, fontsize=10, parse_math=False)
        axes.set(xlabel="Recall", ylabel="" if index % columns else "Precision")
        axes.grid(alpha=0.3)
    figure.legend(handles=list(axes.lines), title="Within", loc="outside right center")
    figure.suptitle(title, parse_math=False)
    data = io.BytesIO()
    figure.savefig(data, format=kind)
    files.write_atomically(path, data.getvalue())
