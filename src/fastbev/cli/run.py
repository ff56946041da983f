from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from fastbev import files
from fastbev.cli import options, streaming
from fastbev.cli.options import engine_for, reuses
from fastbev.cli.streaming import Inputs, RecordedFrames, StoredFrames
from fastbev.data import is_simulated
from fastbev.data.layouts import dataset_files
from fastbev.data.video import write_video
from fastbev.errors import Error
from fastbev.runtime import Bundle, driving, showing
from fastbev.runtime.driving import Driver, Step
from fastbev.runtime.snapshots import of_step

_MIN_SCORES = {".jsonl": 0.05, ".json": 0.0, ".mp4": showing.LEAST_SCORE}
_MIN_SCORES |= dict.fromkeys(showing.VIEWER_SUFFIXES, showing.LEAST_SCORE)
_SUFFIXES = ".jsonl, .json, .mcap, .rrd, .mp4 or .png"


@streaming.unwinding_when_killed()
def run(
    bundle_name: options.BundleArgument,
    data: streaming.DataArgument,
    output: Annotated[
        Path,
        options.output(
            "JSON Lines (.jsonl), a nuScenes submission (.json), ROS 2 messages (.mcap), "
            "a Rerun recording (.rrd), a video (.mp4) or a still of the last frame (.png).",
            "FILE",
        ),
    ],
    frames: Annotated[int | None, typer.Option(min=1, help="Stop after this many.")] = None,
    min_score: Annotated[
        float | None,
        typer.Option(min=0, max=1, help="By default 0.05, or 0 in a submission, 0.3 to view."),
    ] = None,
    with_map: Annotated[bool, typer.Option("--map", help="Add the map to JSON Lines.")] = False,
    probabilities: Annotated[
        bool, typer.Option("--probabilities", help="Add the map and its probabilities.")
    ] = False,
    images: streaming.ImagesOption = False,
    no_reuse: Annotated[
        bool, typer.Option("--no-reuse", help="Run the whole decoder and heads on every frame.")
    ] = False,
    rig: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A recording's rig, if not the bundle's.")
    ] = None,
    odometry: streaming.OdometryOption = None,
    standing: streaming.StandingOption = False,
    fps: streaming.FpsOption = None,
    tolerance: streaming.ToleranceOption = None,
    any_rig: options.AnyRigOption = False,
    root: options.RootOption = None,
    version: options.VersionOption = None,
    drives: options.DrivesOption = None,
    engine_name: options.EngineOption = None,
    checkpoint: options.CheckpointOption = None,
    device: options.DeviceOption = options.Device.cpu,
    as_json: options.JsonOption = False,
) -> None:
    """Run a bundle on a data set or a recording, and write what it finds."""
    if (kind := output.suffix.lower()) not in _MIN_SCORES:
        raise Error(f"cannot tell what to write to {output}: end it in {_SUFFIXES}")
    if probabilities and kind not in (".jsonl", ".mcap", ".rrd"):
        raise Error("--probabilities is for JSON Lines, MCAP and Rerun: see the output's name")
    with_map |= probabilities
    if with_map and kind not in (".jsonl", *showing.VIEWER_SUFFIXES):
        raise Error("--map is for JSON Lines: end the output's name in .jsonl")
    showing.check_viewer_files([output], images)
    options.require_folder_of(output)
    files.protect_inputs(output, {bundle_name, checkpoint} - {"demo"})
    bundle = Bundle.open(bundle_name)
    if not bundle.decodes and (with_map or kind != ".jsonl"):
        raise Error(
            f"{bundle_name} gives no boxes or map: write its outputs to .jsonl, without --map"
        )
    source: RecordedFrames | StoredFrames
    inputs = Inputs(data, rig, odometry, standing, fps, tolerance, root, version, drives)
    if (dataset := inputs.dataset(bundle.rig.names)) is None:
        source = RecordedFrames(bundle, inputs, output)
    else:
        files.protect_inputs(output, dataset_files(data[0], root, version))
        source = StoredFrames(bundle, dataset)
    simulated = dataset is not None and is_simulated(dataset)
    engine = engine_for(bundle_name, device, checkpoint, engine_name)
    driver = Driver(
        bundle,
        device=device.value,
        engine=engine,
        any_rig=any_rig,
        min_score=_MIN_SCORES[kind] if min_score is None else min_score,
        probabilities=probabilities,
        timers=True,
        reuse=not no_reuse,
    )
    totals, caption = _Totals(), showing.caption_of(bundle, simulated)
    count = min(source.count, frames or source.count)
    with options.progress_bar("running", count) as advance:
        steps = totals.counting(source.steps(driver, frames), advance)
        if kind == ".jsonl":
            driving.write_lines(output, steps, bundle, with_map)
        elif kind == ".json":
            driving.write_submission(output, steps, bundle)
        elif kind in showing.VIEWER_SUFFIXES:
            legend = showing.legend_of(bundle, caption)
            showing.write_viewer_file(output, map(of_step, steps), legend, images)
        else:
            pictures = showing.pictures(steps, bundle, bundle.grid, caption)
            write_video(output, source.paced(pictures), source.rate)
    report = {
        "output": str(output),
        "device": device.value,
        "engine": str(engine),
        "simulated": simulated,
        "warning": bundle.warning,
        "reuse": reuses(bundle, engine) and not no_reuse,
        **totals.report(),
        **source.report(),
    }
    options.show(as_json, report, _as_text(report))
    if totals.first_problem:
        options.warn(totals.first_problem)
    streaming.finish(report, failed=bool(report["failed"]))


class _Totals:
    def __init__(self) -> None:
        self.first_problem = ""
        self._statuses: Counter[str] = Counter()
        self._stages: defaultdict[str, float] = defaultdict(float)
        self._pipeline = self._reading = self._work = 0.0

    def counting(self, steps: Iterable[Step], advance: Callable[[int], None]) -> Iterator[Step]:
        for step in steps:
            self._statuses[step.status] += 1
            self._reading += step.reading_seconds
            if step.message and not self.first_problem:
                self.first_problem = f"frame {step.frame.name!r}: {step.status}: {step.message}"
            if step.result is not None:
                self._pipeline += step.pipeline_seconds
                self._work += step.result.work_share
                for stage, milliseconds in step.result.milliseconds.items():
                    self._stages[stage] += milliseconds
            yield step
            advance(1)

    def report(self) -> dict[str, Any]:
        """Times are means, of the frames that did not fail."""
        count, failed = self._statuses.total(), self._statuses["failed"]
        used = max(count - failed, 1)
        return {
            "frames": count,
            "degraded": self._statuses["degraded"],
            "failed": failed,
            "stage_ms": {stage: total / used for stage, total in self._stages.items()},
            "frame_ms": 1e3 * self._pipeline / used,
            "work_share": self._work / used,
            "reading_ms": 1e3 * self._reading / count,
        }


def _as_text(report: dict[str, Any]) -> str:
    rows = [*report["stage_ms"].items(), ("whole frame", report["frame_ms"])]
    rows.append(("reading, apart", report["reading_ms"]))
    width = max(len(name) for name, _ in rows)
    lines = [
        f"wrote {report['output']}: {report['frames']} {'simulated ' * report['simulated']}frames, "
        f"{report['degraded']} degraded, {report['failed']} failed",
        streaming.dropped_text(report),
        report["warning"],
        f"reuse left {report['work_share']:.1%} of the work in decoder and heads" * report["reuse"],
        f"mean milliseconds on {report['device']}, by {report['engine']}:",
        *(f"  {name:{width}}  {value:9.3f}" for name, value in rows),
    ]
    return "\n".join(filter(None, lines))
