"""The `reuse` step: fit a probe, choose its settings, and measure them on other frames."""

import itertools
import math
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from fastbev.data.layouts import Source
from fastbev.export.bundle import bundle_bytes
from fastbev.geometry import Rig, checks
from fastbev.geometry.checks import Floats
from fastbev.metrics.scores import mean
from fastbev.nn.interface import Model
from fastbev.nn.reuse import Reuse, ReuseSettings
from fastbev.runtime import Bundle
from fastbev.train.slim import report
from fastbev.train.slim.reuse import recording, trials
from fastbev.train.slim.reuse.recording import FeatureRecording, record, with_rules
from fastbev.train.slim.reuse.trials import DETECTED, Baseline, Similarity, Trial, drives_of, speeds

Figures = dict[str, Any]
_BAND = 3  # m/s

_SAVING = "Multiply-adds saved in decoder and heads"

MAX_MAP_LOSS, LEAST_SAVING = 0.01, 0.1
LEAST_RATE, LEAST_FRAMES = 4.0, 16  # a second, and in all
AGES, THRESHOLDS = (0.45, 0.85), (0.12, 0.2, 0.3)  # no age lies on a frame at a round rate
_ENOUGH_SAVING = 0.4
_TIMED_FRAMES = 6


def measure(data: bytes, settings: ReuseSettings, baseline: Baseline) -> tuple[Trial, Figures]:
    """`data` is a bundle that reuses. The pipelines with and without take turns, frame by frame."""
    bundle, recording = with_rules(data, settings), baseline.recording
    turns = zip(recording.replay(bundle), recording.replay(bundle, reuse=False), strict=True)
    runs, plain = zip(*turns, strict=True)
    trial = baseline.compare(settings, runs)
    stages = [[run.result.milliseconds[name] for name in ("probe", "heads")] for run in runs]
    times = np.sum(stages, axis=1)
    whole = np.array([run.result.milliseconds["heads"] for run in plain])
    return trial, summary(trial) | {
        "source": recording.source.name,
        "simulated": recording.source.simulated,
        "frames": len(runs),
        "agreement": list(baseline.agreement),
        "intervals_over": "stretches" if baseline.by_stretches else "drives",
        "scores_without": baseline.scores,
        "multiply_adds": baseline.costs._asdict(),
        "milliseconds": [float(whole.mean()), float(times.mean())],
        "probe_milliseconds": float(np.mean(stages, axis=0)[0]),
        "slowest_milliseconds": [float(whole.max()), float(times.max())],
        "appearances": [each._asdict() for each in trial.appearances],
        "by_speed": _by_speed(bundle, baseline, trial.shares),
    }


def try_settings(data: bytes, settings: ReuseSettings, baseline: Baseline) -> Trial:
    return baseline.compare(settings, list(baseline.recording.replay(with_rules(data, settings))))


def summary(trial: Trial) -> Figures:
    delays = [each.delay for each in trial.appearances]
    return {
        "settings": trial.settings.model_dump(mode="json"),
        "saving": trial.saving,
        "scores": trial.scores,
        "changes": {name: list(change) for name, change in trial.changes.items()},
        "jitter": [each._asdict() for each in trial.jitters],
        "earlier": sum(delay < 0 for delay in delays),
        "same_frame": delays.count(0),
        "later": len(trial.delayed),
    }


def table(figures: Mapping[str, Any]) -> str:
    """Markdown, of what `measure` gave."""
    kind = "simulated" if figures["simulated"] else "recorded"
    compared = [("", "Without reuse", "With reuse", "Change"), *_comparisons(figures)]
    appeared = sum(figures[key] for key in ("earlier", "same_frame", "later"))
    heading = "Speed, m/s", "Frames", "Saving", "Cosine", "Aligned", "Difference", "Aligned"
    paragraphs = (
        f"On {figures['frames']} {kind} frames. Brackets hold paired 95% intervals over "
        f"{figures['intervals_over']}.",
        report.markdown_table(compared),
        f"Of {appeared} objects that appear, {figures['same_frame']} first score {DETECTED:g} "
        f"in the same frame, {figures['earlier']} earlier, and {figures['later']} later or "
        "never. The cosine and the relative difference below are between consecutive BEV maps.",
        report.markdown_table([heading, *map(_band_row, figures["by_speed"])]),
    )
    return "\n\n".join(paragraphs)


def _by_speed(bundle: Bundle, baseline: Baseline, shares: Floats) -> list[Figures]:
    moving, pairs = speeds(baseline.recording), trials.similarity(baseline.recording, bundle.grid)
    bands = []
    for band in np.unique(moving[np.isfinite(moving)] // _BAND).tolist():
        inside, alike = moving // _BAND == band, [p for p in pairs if p.speed // _BAND == band]
        bands.append(
            {name: mean(getattr(pair, name) for pair in alike) for name in Similarity._fields}
            | {"from": band * _BAND, "to": (band + 1) * _BAND, "frames": int(inside.sum())}
            | {"speed": float(moving[inside].mean()), "saving": 1 - float(shares[inside].mean())}
        )
    return bands


def _comparisons(figures: Mapping[str, Any]) -> Iterator[Sequence[str]]:
    def row(name: str, without: float, reusing: float, form: str) -> Sequence[str]:
        change = reusing / without - 1 if without else math.nan
        return name, format(without, form), format(reusing, form), _percent(change)

    whole = figures["multiply_adds"]["heads"] / 1e9
    yield row("Decoder and heads, GMAC run", whole, whole * (1 - figures["saving"]), ".3f")
    for name, key in ("Their CPU time", "milliseconds"), ("The slowest", "slowest_milliseconds"):
        yield row(f"{name}, ms", figures[key][0], figures[key][1], ".1f")
    if figures["jitter"][0]["pairs"]:
        for kind, words in ("rms", "root mean square"), ("mean", "mean"):
            without, reusing = (each[kind] for each in figures["jitter"])
            yield row(f"Jitter, {words}, m", without, reusing, ".3f")
    for name, (value, low, high) in figures["changes"].items():
        scores = figures["scores_without"][name], figures["scores"][name]
        if None not in scores:
            label = f"{name}, as agreement" if name in figures["agreement"] else name
            interval = "" if math.isnan(low) else f" ({_percent(low)} to {_percent(high)})"
            yield label, *(f"{score:.3f}" for score in scores), _percent(value) + interval


def _band_row(band: Mapping[str, Any]) -> Sequence[str]:
    names = "cosine", "aligned_cosine", "difference", "aligned_difference"
    alike = ("" if math.isnan(band[name]) else f"{band[name]:.3f}" for name in names)
    span = f"{band['from']:g} to {band['to']:g}"
    return span, str(band["frames"]), f"{band['saving']:.0%}", *alike


def _percent(change: float) -> str:
    return "" if math.isnan(change) else f"{change:+.2%}"


def plot_reuse(measured: Figures, sweep: Sequence[Figures], label: str, folder: Path) -> list[Path]:
    """`sweep` holds summaries of other settings, and `label` names the frames that they ran on."""
    drawn = {
        folder / "reuse_accuracy.png": _against_accuracy(measured, sweep, label),
        folder / "reuse_speed.png": _against_speed(measured),
    }
    kind = "simulated" if measured["simulated"] else "recorded"
    for path, figure in drawn.items():
        figure.suptitle(f"Temporal reuse, on {kind} images")
        for axes in figure.axes:
            axes.grid(alpha=0.3)
        report.save_figure(figure, path)
    return list(drawn)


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
    columns = {name: [band[name] for band in bands] for name in (*Similarity._fields, "saving")}
    speeds, savings = columns["speed"], columns["saving"]
    saving, *alike = (figure.add_subplot(1, 3, n + 1, xlabel="Speed, m/s") for n in range(3))
    saving.plot(speeds, savings, "o-")
    saving.set(title=_SAVING.replace(" in", " in\n"), ylim=(min(0, *savings) - 0.02, 1))
    saving.yaxis.set_major_formatter(PercentFormatter(1))
    titles = {"cosine": "Cosine", "difference": "Relative difference"}
    for axes, (name, title) in zip(alike, titles.items(), strict=True):
        axes.plot(speeds, columns[name], "s--", label="as they are")
        axes.plot(speeds, columns[f"aligned_{name}"], "o-", label="aligned by pose")
        axes.set_title(f"{title} of\nconsecutive BEV maps")
        axes.legend()
    return figure


@dataclass(frozen=True)
class Tuning:
    reason: str
    reuse: Reuse | None = None  # for `adapt`, if it is on
    figures: Figures = field(default_factory=dict)
    plots: Sequence[Path] = ()

    @property
    def on(self) -> bool:
        return self.reuse is not None

    def text(self) -> str:
        """Markdown. It is empty if nothing was measured."""
        return table(self.figures["measured"]) if self.figures else ""


def tune_reuse(
    model: Model,
    data: bytes,
    source: Source,
    *,
    budget: float,
    rig: Rig | None = None,
    frames: int = 320,
    any_rig: bool = False,
    plots: Path | None = None,
    progress: Callable[[int], object] | None = None,
) -> Tuning:
    """Fits a probe, and chooses and measures reuse's settings.

    Works on the CPU, on up to `frames` consecutive frames. `progress` counts their recording.

    `data` is the model's bundle for `rig`, with no reuse. `budget` is the relative loss that is
    still allowed. To spare the rendering, give `simulated_drives` with a cache as the source.
    """
    bundle, budget = Bundle.from_bytes(data), checks.positive("budget", budget)
    frames = checks.whole("frames", frames, 1, 10**6)
    if source.dataset is None:
        source = recording.simulated_drives(bundle.trained_rig, frames)
    if reason := _obstacle(bundle, source, frames):
        return Tuning(reason)
    with tempfile.TemporaryDirectory() as folder:
        parts = _halves(record(bundle, source, Path(folder), frames, any_rig, progress))
        reuse = Reuse(parts[0].probe(), ReuseSettings())
        precision = bundle.precision
        data = bundle_bytes(model, precision, rig, any_rig=True, references=False, adapt=reuse)
        bundle = Bundle.from_bytes(data)
        choosing, measuring = (Baseline(bundle, part) for part in parts)
        trials = [try_settings(data, each, choosing) for each in candidates(reuse.settings)]
        chosen = choose(trials, budget).settings
        trial, measured = measure(data, chosen, measuring)
    sweep = [summary(each) for each in trials]
    figures = {"measured": measured, "sweep": sweep}
    drawn = () if plots is None else plot_reuse(measured, sweep, "choosing", plots)
    if found := faults(trial, budget, measuring.agreement):
        return Tuning(f"on the measured frames {' and '.join(found)}", None, figures, drawn)
    score = "agreement" if "mAP" in measuring.agreement else "mAP"
    reason = (
        f"it saves {trial.saving:.0%} of the decoder's and heads' multiply-adds, changes {score} "
        f"by {-trial.loss('mAP'):+.2%}, and delays none of {len(trial.appearances)} new objects"
    )
    return Tuning(reason, replace(reuse, settings=trial.settings), figures, drawn)


def candidates(settings: ReuseSettings) -> list[ReuseSettings]:
    """The most careful come first."""
    pairs = itertools.product(THRESHOLDS, AGES)
    return [settings.replace(object_threshold=threshold, max_age=age) for threshold, age in pairs]


def choose(trials: Sequence[Trial], budget: float) -> Trial:
    """The most careful that saves enough, since the boldest to pass is the likeliest to fail next.

    Failing that, the one that passes and saves most, or else the most careful of all.
    """
    passing = [trial for trial in trials if not faults(trial, budget)]
    return max(passing, key=lambda trial: min(trial.saving, _ENOUGH_SAVING), default=trials[0])


def faults(trial: Trial, budget: float, agreement: Sequence[str] = ()) -> list[str]:
    """The reasons to leave reuse off. `agreement` names the figures that had no labels."""
    found = []
    for figure, allowed in ("mAP", min(budget, MAX_MAP_LOSS)), ("IoU", budget):
        name = f"agreement ({figure})" if figure in agreement else figure
        if math.isnan(loss := trial.loss(figure)):
            found.append(f"its cost in {name} is unknown, since the model scores nothing")
        elif loss > allowed:
            found.append(f"it costs {loss:.2%} of {name}, where {allowed:.2%} is allowed")
    if trial.saving < LEAST_SAVING:
        found.append(f"it saves {trial.saving:.0%} of the work, where {LEAST_SAVING:.0%} is needed")
    if trial.delayed:
        found.append(f"it delays {len(trial.delayed)} of {len(trial.appearances)} new objects")
    return found


def _obstacle(bundle: Bundle, source: Source, frames: int) -> str:
    if any(stage.get("head") == "queries" for stage in bundle.manifest["stages"]):
        return "the model's queries see every cell, so it has no tiles"
    assert source.dataset is not None
    if (count := min(frames, len(source.dataset))) < LEAST_FRAMES:
        return f"there are {count} frames to measure it on, and it needs {LEAST_FRAMES}"
    pairs = itertools.pairwise(source.dataset[index] for index in range(_TIMED_FRAMES))
    gaps = [now.stamp_ns - before.stamp_ns for before, now in pairs if now.drive == before.drive]
    rate = 1e9 / max(statistics.median(gaps or [math.inf]), 1)
    if rate < LEAST_RATE:
        return f"the frames come at {rate:.2g} Hz, and it needs at least {LEAST_RATE:g} Hz"
    return ""


def _halves(recording: FeatureRecording) -> tuple[FeatureRecording, FeatureRecording]:
    """Every other drive, or the two ends where that would leave one half with too little."""
    takes = recording.takes
    drives = list(drives_of([take.truth for take in takes]))
    first, second = ([takes[i] for drive in drives[n::2] for i in drive] for n in range(2))
    if 4 * min(len(first), len(second)) < len(takes):
        first, second = list(takes[: len(takes) // 2]), list(takes[len(takes) // 2 :])
    return replace(recording, takes=first), replace(recording, takes=second)
