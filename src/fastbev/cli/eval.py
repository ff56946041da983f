from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress

from fastbev.cli.options import Device, DeviceOption, JsonOption, print_json
from fastbev.errors import Error


def eval_(
    model_name: Annotated[str, typer.Argument(metavar="MODEL", help="A model file, or demo.")],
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
    blank: Annotated[bool, typer.Option("--blank", help="Show the model flat grey.")] = False,
    any_rig: Annotated[
        bool, typer.Option("--any-rig", help="Accept cameras unlike those it was trained on.")
    ] = False,
    compiled: Annotated[
        bool, typer.Option("--compile", help="Compile the simulator, to score many seeds on a GPU.")
    ] = False,
    resamples: Annotated[
        int, typer.Option(min=0, max=10_000, help="Of the drives, for intervals. 0 gives none.")
    ] = 100,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw precision against recall.")
    ] = None,
    root: Annotated[str | None, typer.Option(metavar="DIR", help="Where the images are.")] = None,
    version: Annotated[str | None, typer.Option(help="The tables, such as v1.0-mini.")] = None,
    drives: Annotated[
        list[str] | None, typer.Option("--drive", help="Score only this drive. May be repeated.")
    ] = None,
    device: DeviceOption = Device.cpu,
    as_json: JsonOption = False,
) -> None:
    """Score a model's boxes and maps as nuScenes does."""
    from fastbev.metrics import report
    from fastbev.nn.models import open_model  # imports torch
    from fastbev.train import provenance, scoring, sources
    from fastbev.train.recipe import DataSettings

    if resamples == 1:
        raise Error("--resamples is 1, expected 0 or at least 2")
    if plot:
        _check_plot(plot, data, root)
    place = sources.torch_device(device.value)
    model = open_model(model_name).fold().to(place)
    settings = DataSettings(
        path=data, root=root, version=version, drives=tuple(drives or ()) or None
    )
    source = sources.open_source(settings, model.rig, place)
    available = None if source.dataset is None else len(source.dataset)
    total = min(frames or available or scoring.SIMULATED_FRAMES, available or 10**6)
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task = bar.add_task("scoring", total=total)
        scored = scoring.score(
            model,
            source,
            place,
            frames=total,
            classes=classes or (),
            blank=blank,
            any_rig=any_rig,
            compiled=scoring.Compiled() if compiled else None,
            progress=lambda count: bar.advance(task, count),
        )
    simulator_only = provenance.knows_only_the_simulator(model_name)
    result = report.as_dict(scored, source, simulator_only, blank, resamples)
    if as_json:
        print_json({"model": model_name, **result})
    else:
        print(report.as_text(result))
    if plot:
        from fastbev.draw.plots import plot_precision_recall

        images = "blank" if blank else "simulated" if source.simulated else ""
        title = Path(model_name).name + (f", on {images} images" if images else "")
        plot_precision_recall(scored.evaluation.scores(), plot, title)


def _check_plot(path: Path, data: str, root: str | None) -> None:
    """Before the scoring, which is slow."""
    from fastbev.draw.plots import FORMATS

    if path.suffix[1:].lower() not in FORMATS:
        raise Error(f"{path} is not the name of a plot: end it in .png, .svg or .pdf")
    if not path.parent.is_dir():
        raise Error(f"cannot write {path}: there is no folder {path.parent}")
    folder = Path(root or data).resolve()
    if folder.suffix in (".pkl", ".pickle", ".yaml") or (folder / "sample.json").exists():
        folder = folder.parent  # where the images of an info file, a header or tables are
    if path.exists() and path.resolve().is_relative_to(folder):
        raise Error(f"{path} exists, and may be part of the data in {folder}: choose another name")
