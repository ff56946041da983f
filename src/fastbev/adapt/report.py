"""The page that says what a run of `fastbev adapt` made, and how far to trust it."""

from collections.abc import Sequence

from pydantic_core import to_json

from fastbev import files
from fastbev.adapt.agreement import figures_of, plot_steps
from fastbev.adapt.frames import SURE, Frames
from fastbev.adapt.settings import LABELS
from fastbev.data import nuscenes
from fastbev.train.slim.folder import BUNDLE, Folder, Record
from fastbev.train.slim.markdown import grid, plain
from fastbev.train.slim.plots import plot_sensitivity
from fastbev.train.slim.split import GAP_SECONDS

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


def write(folder: Folder, frames: Frames, notes: Sequence[str]) -> Record:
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


def _notes(frames: Frames, final: bool) -> list[str]:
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


def _agreement(report: Record, folder: Folder) -> list[str]:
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
        f"{plain(', '.join(report['held_back_drives']))}. Labels that score {SURE:g} or more stand "
        "in for the truth, and ground that the labeller never saw is left out.",
        grid([["", *map(plain, names)], *rows]),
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
        grid([["", *map(plain, counts)], ["Labels", *(f"{n:,}" for n in counts.values())]]),
    ]


def _training(report: Record) -> list[str]:
    rows = [
        [step, f"{facts['frames']:,}", f"{facts['steps']:,}", f"{facts['seconds']:.0f}"]
        for step, facts in report["training"].items()
    ]
    return [
        "## Training and quantising",
        grid([["Step", "Real frames", "Batches", "Seconds"], *rows]),
        f"{report['float_share']:.0%} of the multiply-adds stay in float16.",
        f"![The layers that INT8 disturbs most]({_SENSITIVITY})",
    ]


def _text(sentence: str) -> str:
    """It may hold the names of classes."""
    return plain(sentence).replace("\\:", ":")
