from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Any

import typer

from fastbev import files
from fastbev.cli import options
from fastbev.cli.options import BackboneOption, called, engine_for
from fastbev.data import open_dataset
from fastbev.data.folder import HEADER
from fastbev.data.layouts import Source, dataset_files, is_rendered
from fastbev.errors import Error
from fastbev.evaluate.scoring import SIMULATED_FRAMES, Labeller, score
from fastbev.geometry import checks
from fastbev.metrics import report
from fastbev.runtime import Bundle, OnnxEngine


def eval_(
    model_name: Annotated[
        str,
        typer.Argument(
            metavar="MODEL", help="A model file, a bundle (.bev), demo, or a folder of labels."
        ),
    ],
    data: Annotated[
        str,
        typer.Argument(
            help="A data folder, nuScenes tables, an info file, a traffic log (.json) to replay, "
            "or simulator."
        ),
    ],
    frames: Annotated[
        int | None,
        typer.Option(min=1, max=10**6, help="Score this many. By default all, or 2000 simulated."),
    ] = None,
    classes: Annotated[
        list[str] | None, typer.Option("--class", help="Score only this class. May be repeated.")
    ] = None,
    renames: Annotated[
        list[str] | None,
        typer.Option(
            "--rename",
            metavar="OLD=NEW",
            help="Call a class of DATA as the model does. Repeatable.",
        ),
    ] = None,
    blank: Annotated[bool, typer.Option("--blank", help="Show the model flat grey.")] = False,
    any_rig: options.AnyRigOption = False,
    compiled: Annotated[
        bool, typer.Option("--compile", help="Compile the simulator, to score many seeds on a GPU.")
    ] = False,
    resamples: Annotated[
        int, typer.Option(min=0, max=10_000, help="Of the drives, for intervals. 0 gives none.")
    ] = 100,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw precision against recall.")
    ] = None,
    root: options.RootOption = None,
    version: options.VersionOption = None,
    drives: options.DrivesOption = None,
    engine_name: options.EngineOption = None,
    checkpoint: options.CheckpointOption = None,
    device: options.DeviceOption = options.Device.cpu,
    backbone: BackboneOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Score a model's boxes, tracks and maps, or a folder's labels, as nuScenes does."""
    if resamples == 1:
        raise Error("--resamples is 1, expected 0 or at least 2")
    if plot:
        _check_plot(plot)
        files.protect_inputs(plot, {model_name, checkpoint} - {"demo"})
        files.protect_inputs(
            plot, [data] if is_rendered(data) else dataset_files(data, root, version)
        )
    where: dict[str, Any] = {
        "path": data,
        "root": root,
        "version": version,
        "drives": tuple(drives or ()) or None,
    }
    renamed = _new_names(renames or ())
    of_bundle = "--checkpoint" if checkpoint else engine_name and "--engine"
    how: dict[str, Any] = {"device": device.value, "blank": blank, "any_rig": any_rig}
    subject: Any
    rig, simulator_only, engine = None, False, None
    if (Path(model_name) / HEADER).is_file():
        if blank or any_rig or of_bundle or is_rendered(data):
            raise Error(
                f"{model_name} holds labels, which are scored against a stored data set, without "
                "--blank, --any-rig, --engine or --checkpoint"
            )
        subject = Labeller(open_dataset(model_name))
    elif (model_name == "demo" or model_name.lower().endswith(".bev")) and not (
        model_name == "demo" and any_rig and not of_bundle and _has_other_cameras(where)
    ):
        engine = engine_for(model_name, device, checkpoint, engine_name)
        subject = Bundle.open(model_name)
        rig, simulator_only = subject.trained_rig, subject.warning == report.SIMULATOR_ONLY
        # Without one, simulated drives run in parallel.
        how["engine"] = None if isinstance(engine, OnnxEngine) and device == "cpu" else engine
    elif not of_bundle:
        from fastbev.nn.models import open_model  # imports torch
        from fastbev.train import batches, provenance

        subject = open_model(model_name, backbone=called(backbone))
        subject = subject.fold().to(batches.torch_device(device.value))
        rig, simulator_only = subject.rig, provenance.knows_only_the_simulator(model_name)
    else:
        raise Error(f"{of_bundle} is for a bundle (.bev), which {model_name} is not")
    if rig is not None and is_rendered(data):
        from fastbev.evaluate.models import Compiled  # imports torch
        from fastbev.train.batches import open_source, torch_device
        from fastbev.train.recipe import DataSettings

        source = open_source(DataSettings(**where, rename=renamed), rig, torch_device(device.value))
        how["compiled"] = Compiled() if compiled else None
    else:
        source = Source.of(data, open_dataset(**where)).renamed(renamed)
    stored = subject.labels if isinstance(subject, Labeller) else source.dataset
    total = frames or SIMULATED_FRAMES if stored is None else min(frames or 10**9, len(stored))
    with options.progress_bar("scoring", total) as advance:
        scored = score(subject, source, classes or (), advance, tracks=True, frames=total, **how)
    if engine is not None:
        options.say(f"the graphs ran on {engine}")
    result = report.as_dict(scored, source, simulator_only, blank, resamples)
    options.show(as_json, {"model": model_name, **result}, report.as_text(result))
    if plot:
        from fastbev.draw.plots import plot_precision_recall

        images = "blank" if blank else "simulated" if source.simulated else ""
        title = Path(model_name).name + (f", on {images} images" if images else "")
        plot_precision_recall(scored.evaluation.scores(), plot, title)


def _new_names(pairs: Sequence[str]) -> dict[str, str]:
    names: dict[str, str] = {}
    for pair in pairs:
        old, equals, new = (part.strip() for part in pair.partition("="))
        if not (old and equals and new) or names.setdefault(old, new) != new:
            raise Error(f"--rename is {checks.shown(pair)}, expected OLD=NEW, once for each class")
    return names


def _has_other_cameras(where: dict[str, Any]) -> bool:
    """The demo's bundle takes six cameras, but its checkpoint takes any number."""
    if is_rendered(where["path"]):
        return False
    given, wanted = open_dataset(**where)[0].rig.names, Bundle.open("demo").rig.names
    return len(given) != len(wanted) and not set(wanted) <= set(given)


def _check_plot(path: Path) -> None:
    """Before the scoring, which is slow."""
    if find_spec("matplotlib") is None:
        raise Error("--plot needs Matplotlib: pip install matplotlib")
    from fastbev.draw.plots import format_of

    format_of(path)
    options.require_folder_of(path)
