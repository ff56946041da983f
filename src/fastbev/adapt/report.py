"""The page that says what a run of `fastbev adapt` made, and how far to trust it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from pydantic_core import to_json

from fastbev import files
from fastbev.adapt.settings import LABELS, AdaptSettings
from fastbev.data import UNKNOWN, Dataset, nuscenes
from fastbev.data.layouts import Source
from fastbev.draw.boxes import draw_legend, draw_top_view
from fastbev.errors import Error
from fastbev.evaluate import Found, Predictor, Truth, tally
from fastbev.geometry import Rig
from fastbev.metrics import Scores
from fastbev.train.slim.data import GAP_SECONDS, Part, divided
from fastbev.train.slim.folder import BUNDLE, Record, RunFolder
from fastbev.train.slim.report import escaped, markdown_table, plot_sensitivity, save_figure
from fastbev.train.stored_batches import confidence

SURE = 0.3  # the score from which a label, or a box of the model's, is drawn and counted

_SHOWN_FRAMES = 3
_SIDE = 500  # pixels of a top view

PAGE, FIGURES = "report.md", "report.json"
CURVES, TOP_VIEWS, _STEPS, _SENSITIVITY = "curves.png", "frames.png", "steps.png", "int8.png"
TRAINING = "simulator", "real", "final"

_TITLES = {
    "simulator": "After the simulator",
    "real": "After the real frames",
    "final": "After all frames",
    "export": "The INT8 bundle",
}
_FEW_LABELS = 100
_USEFUL_VELOCITY = 0.8  # of the error of guessing zero


@dataclass(frozen=True)
class LabelledFrames:
    """Which of them train the model, and which are held back to measure agreement."""

    whole: Part
    training: Part
    held_back: Part | None
    scarce: bool  # so few drives that a last stretch of training takes in the held-back frames
    rig: Rig
    counts: dict[str, int]  # of sure labels, by class

    @property
    def most_labels(self) -> int:
        """In one frame, and at least 1."""
        return max(entry.labels or 1 for entry in self.whole.entries)

    @staticmethod
    def of(name: str, dataset: Dataset, settings: AdaptSettings) -> "LabelledFrames":
        whole, first = _rejoined(Part.of(Source.of(name, dataset))), dataset[0]
        counts = np.zeros(len(dataset.classes), np.int64)
        for frame in map(dataset.__getitem__, range(len(dataset))):
            if set(frame.rig.names) != set(first.rig.names):
                raise Error(
                    f"drive {frame.drive!r} has other cameras than {first.drive!r}: "
                    "adapt to one rig at a time"
                )
            if (labels := frame.labels) is not None:
                np.add.at(counts, labels.classes[confidence(labels) >= SURE], 1)
        training, held = divided(whole, settings.held_back, settings.frames)
        if not (settings.held_back and training and held):
            training, held = list(range(len(dataset))), []
        return LabelledFrames(
            whole,
            whole.chosen(training),
            whole.chosen(held[: settings.frames]) if held else None,
            bool(held) and len(whole.drives) * settings.held_back < 1,
            first.mounted_rig,
            dict(zip(dataset.classes, counts.tolist(), strict=True)),
        )


def _rejoined(part: Part) -> Part:
    """A frame with no pose is stored as a drive of its own, but is no less like its neighbours."""
    entries = list(part.entries)
    for drive in part.drives[1:]:
        if len(drive) == 1:
            entries[drive[0]] = entries[drive[0]]._replace(drive=entries[drive[0] - 1].drive)
    return Part(part.source, entries)


def agreement(model: Predictor, found: Sequence[Found], source: Source) -> Scores:
    """The usual scores, with the sure labels standing in for the truth."""
    sure = ((prediction, [*map(_sure, truths)]) for prediction, truths in found)
    return tally(model, sure, source).evaluation.scores()


def figures_of(scores: Record) -> dict[str, float]:
    """Those of `Scores.as_dict` that the held-back frames have labels for."""
    boxes = {f"AP {name}": ap for name, ap in scores["AP"].items() if scores["labels"].get(name)}
    maps = {f"IoU {name}": iou for name, iou in scores["IoU"].items()}
    return {name: value for name, value in (boxes | maps).items() if value is not None}


def plot_steps(steps: Mapping[str, Mapping[str, float]], path: Path) -> None:
    """`steps` holds the figures of each, by its title."""
    names = list(next(iter(steps.values())))
    figure = Figure((9, 3.6), dpi=110, layout="constrained")
    axes, width = figure.add_subplot(), 0.8 / len(steps)
    for index, (title, figures) in enumerate(steps.items()):
        places = np.arange(len(names)) + (index + 0.5) * width - 0.4
        bars = axes.bar(places, [figures.get(name, 0) for name in names], width, label=title)
        axes.bar_label(bars, fmt="%.2f", fontsize=7)
    axes.set_xticks(range(len(names)), names, parse_math=False)
    axes.set(ylabel="Agreement with the labels", ylim=(0, 1.05))
    figure.legend(loc="outside lower center", ncols=3, fontsize=8)
    save_figure(figure, path)


def plot_frames(model: Predictor, found: Sequence[Found], path: Path) -> None:
    """Some frames from above: the labels in one row, and the model in the other."""
    chosen = np.unique(np.linspace(0, len(found) - 1, _SHOWN_FRAMES).round().astype(int))
    figure = Figure((4 * len(chosen) + 0.3, 8), dpi=110, layout="constrained")
    panels = figure.subplots(2, len(chosen), squeeze=False)
    for column, (prediction, (truth,)) in enumerate(found[index] for index in chosen):
        labels, sure = _sure(truth).labels, prediction.scores[0] >= SURE
        assert labels is not None
        labels = labels.subset(np.flatnonzero(labels.observed))
        road, blank = truth.maps.get(model.grid), draw_top_view(model.grid, size=_SIDE)
        if road is not None:
            unknown = draw_top_view(model.grid, segmentation=road == UNKNOWN, size=_SIDE) != blank
            blank, road = np.where(unknown.any(-1, keepdims=True), np.uint8(0), blank), road == 1
        above = draw_top_view(model.grid, labels.boxes, labels.classes, road, background=blank)
        boxes, classes = prediction.boxes[0, sure], prediction.classes[0, sure]
        below = draw_top_view(model.grid, boxes, classes, prediction.segmentation[0], size=_SIDE)
        pictures = {"Labels": draw_legend(above, model.classes), "Model": below}
        for axes, (name, picture) in zip(panels[:, column], pictures.items(), strict=True):
            axes.imshow(picture)
            axes.set(xticks=[], yticks=[], ylabel="" if column else name)
    save_figure(figure, path)


def _sure(truth: Truth) -> Truth:
    if (labels := truth.labels) is None or labels.scores is None:
        return truth
    sure = labels.observed & (labels.scores >= SURE)
    return truth._replace(labels=replace(labels, observed=sure))


def write(folder: RunFolder, frames: LabelledFrames, notes: Sequence[str]) -> Record:
    """Writes the page, its plots and report.json, and gives the last. `notes` are more to say."""
    held, final = frames.held_back, folder.has("final")
    agreement = {
        step: folder.read(f"{step}.agreement")
        | {"trained_on": final and step in ("final", "export")}
        for step in _TITLES
        if folder.has(f"{step}.agreement")
    }
    unseen = [scores for scores in agreement.values() if not scores["trained_on"]]
    history_seconds = folder.read("export")["history_seconds"]
    report = {
        "frames": len(frames.whole.entries),
        "drives": len(frames.whole.drives),
        "labels": frames.counts,
        "held_back_frames": len(held.entries) if held else 0,
        "held_back_drives": sorted({entry.drive for entry in held.entries}) if held else [],
        "training": {step: folder.read(step) for step in TRAINING if folder.has(step)},
        "agreement": agreement,
        "float_share": folder.read("calibrate")["float_share"],
        "bytes": folder.read("export")["bytes"],
        "summary": _summary(unseen),
        "notes": [*_notes(frames, final), *_velocity_notes(unseen, history_seconds), *notes],
    }
    plot_sensitivity(folder.read("calibrate"), folder.path / _SENSITIVITY)
    parts = _heading(report), _agreement(report, folder), _labels(report), _training(report)
    files.write_atomically(folder.path / FIGURES, to_json(report, indent=2, inf_nan_mode="null"))
    text = "\n\n".join(paragraph for part in parts for paragraph in part) + "\n"
    files.write_atomically(folder.path / PAGE, text.encode())
    return report


def _summary(unseen: Sequence[Record]) -> str:
    if not (unseen and (figures := figures_of(unseen[-1]))):
        return "Agreement was not measured, since no held-back frame has a label."
    listed = ", ".join(f"{name} {value:.2f}" for name, value in figures.items())
    return f"Agreement with the model-labelled frames that were held back: {listed}."


def _notes(frames: LabelledFrames, final: bool) -> list[str]:
    notes, source, held = [], frames.whole.source, frames.held_back
    if held is None:
        notes.append("No frames were held back: the recording is too short, or held_back is 0.")
    elif len(frames.whole.drives) == 1:
        notes.append(
            f"There is only one drive, so its last {len(held.entries)} frames were held back, "
            f"after a gap of {GAP_SECONDS:g} s. They show the same street, light and often the "
            "same objects as the others, so expect less agreement on another drive."
        )
    if final:
        notes.append(
            "With so few drives, the held-back frames were scored and then trained on too. The "
            "later figures are on frames that the model has seen: they show only what INT8 costs."
        )
    if not source.map_classes:
        notes.append("The labels have no road, so the model has no map.")
    if rare := [name for name, count in frames.counts.items() if count < _FEW_LABELS]:
        notes.append(
            f"These classes have under {_FEW_LABELS} labels, so do not rely on the model to find "
            f"them: {', '.join(rare)}."
        )
    if lacking := [name for name in nuscenes.CLASSES if name not in source.classes]:
        notes.append(
            f"The detector lacks these classes, and so does the model: {', '.join(lacking)}."
        )
    if source.simulated:
        notes.append("The recording is simulated, so the model has never seen a real image.")
    return notes


def _velocity_notes(unseen: Sequence[Record], history_seconds: float) -> list[str]:
    if not history_seconds:
        return [
            "The model takes no history, as where the recording has no poses or a low rate. "
            "So its velocities mean nothing."
        ]
    errors = unseen[-1]["errors_by_class"].get("car", {}) if unseen else {}
    ours, of_zero = errors.get("velocity"), errors.get("velocity_of_zero")
    if ours is None or of_zero is None or ours < _USEFUL_VELOCITY * of_zero:
        return []
    return [
        f"Do not rely on its velocities: those of held-back cars are {ours:.2f} m/s from the "
        f"labels', and a guess of zero is {of_zero:.2f} m/s from them."
    ]


def _heading(report: Record) -> list[str]:
    drives = "one drive" if report["drives"] == 1 else f"{report['drives']} drives"
    return [
        "# An adapted model",
        f"`{BUNDLE}` is an INT8 bundle of {report['bytes'] / 1e6:.1f} MB. It learned from "
        f"{report['frames']:,} model-labelled frames of {drives}.",
        _text(report["summary"]),
        "**Agreement is not accuracy.** The model loses it where it is right and a label is wrong, "
        "and keeps it where both make the same mistake. To measure accuracy, run `fastbev eval` on "
        "a drive that people have labelled.",
        "\n".join(f"- {_text(note)}" for note in report["notes"]),
    ]


def _agreement(report: Record, folder: RunFolder) -> list[str]:
    steps = {
        _TITLES[step] + " (trained on these frames)" * scores["trained_on"]: figures_of(scores)
        for step, scores in report["agreement"].items()
    }
    if not (names := list(next(iter(steps.values()), ()))):
        return []
    plot_steps(steps, folder.path / _STEPS)
    rows = [[title, *(f"{each.get(n, 0):.3f}" for n in names)] for title, each in steps.items()]
    pictures = {
        _STEPS: "Agreement after each step",
        CURVES: "Precision against recall, before any training on these frames",
        TOP_VIEWS: "Held-back frames from above, before any training on them. Black is unknown",
    }
    return [
        "## Agreement",
        f"These are the nuScenes scores on {report['held_back_frames']} frames of "
        f"{escaped(', '.join(report['held_back_drives']))}. Labels that score {SURE:g} or more "
        "stand in for the truth, and ground that the labeller never saw is left out.",
        markdown_table([["", *map(escaped, names)], *rows]),
        *(
            f"{t}:\n\n![{t}]({name})"
            for name, t in pictures.items()
            if (folder.path / name).exists()
        ),
    ]


def _labels(report: Record) -> list[str]:
    counts = report["labels"]
    return [
        "## Labels",
        f"They are in `{LABELS}/`, with a video to judge them by. These score {SURE:g} or more, "
        "counted once in each frame:",
        markdown_table(
            [["", *map(escaped, counts)], ["Labels", *(f"{n:,}" for n in counts.values())]]
        ),
    ]


def _training(report: Record) -> list[str]:
    rows = [
        [step, f"{facts['frames']:,}", f"{facts['steps']:,}", f"{facts['seconds']:.0f}"]
        for step, facts in report["training"].items()
    ]
    return [
        "## Training and quantising",
        markdown_table([["Step", "Real frames", "Batches", "Seconds"], *rows]),
        f"{report['float_share']:.0%} of the multiply-adds stay in float16.",
        f"![The layers that INT8 disturbs most]({_SENSITIVITY})",
    ]


def _text(sentence: str) -> str:
    """It may hold the names of classes."""
    return escaped(sentence).replace("\\:", ":")
