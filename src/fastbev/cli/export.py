"""The commands that write and check a bundle: `export` and `verify`."""

from collections.abc import Mapping
from dataclasses import asdict
from enum import Enum
from inspect import signature
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple

import typer

from fastbev.cli import options
from fastbev.cli.options import called, is_function, require_folder_of, show, unused_cameras, warn
from fastbev.cli.streaming import unwinding_when_killed
from fastbev.data.recordings import open_recording
from fastbev.errors import Error
from fastbev.files import protect_inputs
from fastbev.geometry import Rig
from fastbev.runtime import Bundle, Verification

if TYPE_CHECKING:
    from fastbev.nn.interface import Model


def verify(
    bundle_name: options.BundleArgument,
    engine_name: options.EngineOption = None,
    checkpoint: options.CheckpointOption = None,
    device: options.DeviceOption = options.Device.cpu,
    as_json: options.JsonOption = False,
) -> None:
    """Replay a bundle's reference frames, and name the first stage that differs from PyTorch."""
    bundle = Bundle.open(bundle_name)
    engine = options.engine_for(bundle_name, device, checkpoint, engine_name)
    found = bundle.verify(engine, device.value)
    about = {"bundle": bundle_name, "device": device.value, "engine": str(engine)}
    report = {**about, "precision": bundle.precision, "ok": found.ok, **vars(found)}
    heading = f"{bundle_name}: {bundle.precision} on {device.value}, by {engine}"
    show(as_json, report, heading, as_text(found))
    if not found.ok:
        raise typer.Exit(1)


def as_text(found: Verification) -> str:
    width = max(map(len, ["stage", *found.errors]))
    lines = [f"{'stage':{width}}  {'error':>7}"]
    for stage, error in found.errors.items():
        shown = "-" if error is None else f"{error:.1e}"
        differs = error is not None and not error <= found.tolerance
        lines.append(f"{stage:{width}}  {shown:>7}{'  differs' * differs}")
    return "\n".join([*lines, found.message or f"every stage agrees within {found.tolerance:g}"])


class Precision(str, Enum):
    float16 = "float16"
    float32 = "float32"
    int8 = "int8"


class _Written(NamedTuple):
    precision: str
    errors: Mapping[str, float | None]
    table: str
    warning: Mapping[str, str]


@unwinding_when_killed()
def export(
    model_name: Annotated[
        str,
        typer.Argument(
            metavar="MODEL",
            help="A checkpoint, demo or package.module:function; with --target, also a bundle.",
        ),
    ],
    output: Annotated[Path, options.output("The .bev or .onnx to write.", "FILE")],
    precision: Annotated[
        Precision | None, typer.Option(help="By default float16, or int8 for an INT8 model.")
    ] = None,
    rig_file: Annotated[
        Path | None,
        typer.Option("--rig", metavar="RIG", help="The raw cameras. By default, the model's own."),
    ] = None,
    any_rig: Annotated[
        bool, typer.Option("--any-rig", help="Allow a rig unlike the one it was trained on.")
    ] = False,
    onnx: Annotated[
        bool, typer.Option("--onnx", help="Write the whole network as one graph, for trtexec.")
    ] = False,
    target: Annotated[
        str | None,
        typer.Option(
            "--target",
            metavar="NAME",
            help="Hold the graphs to jetpack-5.1, jetpack-6.0, jetpack-6.2, jetpack-7.2 or dla.",
        ),
    ] = None,
    data: Annotated[
        list[str] | None,
        typer.Option(
            "--data", metavar="DATA", help="What `run` takes, or simulator, to calibrate INT8 on."
        ),
    ] = None,
    input_size: Annotated[
        tuple[int, int] | None,
        typer.Option(metavar="W H", help="The images that a module of your own takes."),
    ] = None,
    backbone: options.BackboneOption = None,
    as_json: options.JsonOption = False,
) -> None:
    """Write a model as a bundle for the pipeline, once every stage has been verified."""
    from fastbev.export import convert_bundle  # imports torch
    from fastbev.export.lint import Target, Unfit
    from fastbev.nn.interface import Model
    from fastbev.nn.models import DEMO_MODEL, open_model

    protect_inputs(
        output, [DEMO_MODEL if model_name == "demo" else model_name, rig_file, *(data or ())]
    )
    if onnx != (output.suffix.lower() == ".onnx"):
        raise Error(f"the output is {output}, expected a name in .bev, or in .onnx with --onnx")
    if onnx and data:
        raise Error("an INT8 model is not written as one graph: export a .bev")
    require_folder_of(output)
    target = None if target is None else Target.named(target).name
    try:
        if Path(model_name).suffix.lower() != ".bev":
            if (own := is_function(model_name)) and backbone:
                raise Error("--backbone is for a checkpoint: a function makes the whole model")
            made = called(model_name) if own else open_model(model_name, backbone=called(backbone))
            given: dict[str, Any] = {"rig": rig_file and Rig.load(rig_file), "any_rig": any_rig}
            given |= {"precision": precision and precision.value, "input_size": input_size}
            write: Any = _from_model if isinstance(made, Model) else _from_module
            written = write(made, output, data, target=target, **given)
        elif target is None or any(
            (precision, rig_file, any_rig, onnx, data, input_size, backbone)
        ):
            raise Error(f"{model_name} is a bundle already: it takes --target, and no other option")
        else:
            written = _about(convert_bundle(model_name, output, target), output)
    except Unfit as unfit:
        report = {"output": None, **asdict(unfit.report)}
        show(as_json, report, unfit.report, f"{output} was not written")
        raise typer.Exit(1) from None
    _show(written, output, target, as_json)


def _from_model(
    model: "Model", output: Path, sources: list[str] | None, **options: Any
) -> _Written:
    from fastbev.export import export_bundle, export_onnx
    from fastbev.nn.checkpoint import mark
    from fastbev.nn.deploy import precision_for, raw_rig

    if options.pop("input_size"):
        raise Error("--input-size is for a module of your own: this model knows its size")
    if (rig := options["rig"]) is not None and not options["any_rig"]:
        warn(*unused_cameras(rig.names, model.rig.names))
    if output.suffix.lower() != ".onnx":
        data = _opened(sources, raw_rig(model, rig)) if sources else None
        return _about(export_bundle(model, output, data=data, **options), output)
    errors = export_onnx(model, output, **options)
    table = "\n".join(f"{name}: error {error:.1e}" for name, error in errors.items())
    return _Written(precision_for(model, options["precision"]), errors, table, mark(model))


def _from_module(made: Any, output: Path, sources: list[str] | None, **given: Any) -> _Written:
    """The command line's options win over those that came with the module."""
    from fastbev.export import export_module

    if given.pop("any_rig") or output.suffix.lower() == ".onnx":
        raise Error("a module takes no --any-rig, and torch.onnx.export writes it as one graph")
    module, own = made if isinstance(made, tuple) and len(made) == 2 else (made, {})
    known = list(signature(export_module).parameters)[2:]
    if not isinstance(own, Mapping) or own.keys() - known:
        raise Error(f"the function must give a module, or that and a dict of {', '.join(known)}")
    options = {**own, **{key: value for key, value in given.items() if value is not None}}
    if not isinstance(options.get("rig"), Rig):
        raise Error("the function gives no rig: name the cameras' file with --rig")
    options |= {"data": _opened(sources, options["rig"])} if sources else {}
    return _about(export_module(module, output, **options), output)


def _opened(sources: list[str], rig: Rig) -> Any:
    """One path, or `simulator`, is as the library takes it. More are one recording."""
    single = len(sources) == 1 and "=" not in sources[0]
    return sources[0] if single else open_recording(rig, sources)


def _about(found: Verification, output: Path) -> _Written:
    bundle = Bundle.open(output)
    warning = {"warning": bundle.warning} if bundle.warning else {}
    about = bundle.manifest.get("about")
    rounded = about.get("int8_errors", {}) if isinstance(about, dict) else {}
    lines = (
        f"{name}: INT8 differs from float32 by {error:.1%} on the data"
        for name, error in rounded.items()
    )
    others = () if bundle.precision == "float32" else bundle.left_out.items()
    left = (f"{name} is left to another engine: {reason}" for name, reason in others)
    table = "\n".join([as_text(found), *lines, *left])
    return _Written(bundle.precision, found.errors, table, warning)


def _show(written: _Written, output: Path, target: str | None, as_json: bool) -> None:
    from fastbev.export import TOLERANCES, lint_bundle
    from fastbev.export.lint import Report

    precision, size = written.precision, output.stat().st_size
    keys: dict[str, object] = {"output": str(output), "precision": precision, "bytes": size}
    keys |= {"errors": written.errors, "tolerance": TOLERANCES[precision], **written.warning}
    lines = [written.table]
    if target is not None:
        report = Report(target)
        if target == "dla":
            report = lint_bundle(output.read_bytes(), target)
            keys["dla_layers"] = layers = Bundle.open(output).manifest["about"]["dla_layers"]
            lines += (
                f"{name}: {count['int8']} convolutions in INT8, {count['float16']} in float16"
                for name, count in layers.items()
            )
            lines.append("this is for JetPack 5.1 to 6.2: JetPack 7.2 has no DLA")
        keys |= asdict(report)
        lines.append(str(report))
    lines.append(f"wrote {output}: {precision}, {size / 1e6:.1f} MB")
    show(as_json, keys, *lines, *written.warning.values())
