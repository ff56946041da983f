import sys
from collections.abc import Mapping
from dataclasses import asdict
from enum import Enum
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from fastbev.cli.options import JsonOption, print_json, require_folder_of, unused_cameras
from fastbev.cli.streaming import unwinding_when_killed
from fastbev.cli.verify import as_text
from fastbev.errors import Error
from fastbev.files import protect_inputs
from fastbev.geometry import Rig
from fastbev.runtime import Bundle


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
        typer.Argument(metavar="MODEL", help="A checkpoint or demo; with --target, also a bundle."),
    ],
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="FILE", help="The .bev or .onnx to write.")
    ],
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
    as_json: JsonOption = False,
) -> None:
    """Write a model as a bundle for the pipeline, once every stage has been verified."""
    from fastbev.export.lint import Target, Unfit  # imports torch
    from fastbev.nn.models import DEMO_MODEL

    protect_inputs(output, [DEMO_MODEL if model_name == "demo" else model_name, rig_file])
    if onnx != (output.suffix.lower() == ".onnx"):
        raise Error(f"the output is {output}, expected a name in .bev, or in .onnx with --onnx")
    require_folder_of(output)
    target = None if target is None else Target.named(target).name
    try:
        if Path(model_name).suffix.lower() != ".bev":
            written = _from_model(model_name, output, precision, rig_file, any_rig, target)
        elif target is None or precision or rig_file or any_rig or onnx:
            raise Error(f"{model_name} is a bundle already: it takes --target, and no other option")
        else:
            written = _from_bundle(model_name, output, target)
    except Unfit as unfit:
        if as_json:
            print_json({"output": None, **asdict(unfit.report)})
        else:
            print(unfit.report, f"{output} was not written", sep="\n")
        raise typer.Exit(1) from None
    _show(written, output, target, as_json)


def _from_model(
    name: str,
    output: Path,
    asked: Precision | None,
    rig_file: Path | None,
    any_rig: bool,
    target: str | None,
) -> _Written:
    from fastbev.export import export_bundle, export_onnx
    from fastbev.nn.checkpoint import mark
    from fastbev.nn.deploy import precision_for
    from fastbev.nn.models import open_model

    rig = None if rig_file is None else Rig.load(rig_file)
    model = open_model(name)
    if rig is not None and not any_rig:
        for note in unused_cameras(rig.names, model.rig.names):
            print(f"fastbev: {note}", file=sys.stderr)
    precision = precision_for(model, None if asked is None else asked.value)
    if output.suffix.lower() == ".onnx":
        errors = export_onnx(model, output, precision, rig, any_rig=any_rig, target=target)
        table = "\n".join(f"{name}: error {error:.1e}" for name, error in errors.items())
        return _Written(precision, errors, table, mark(model))
    found = export_bundle(model, output, precision, rig, any_rig=any_rig, target=target)
    return _Written(precision, found.errors, as_text(found), mark(model))


def _from_bundle(name: str, output: Path, target: str) -> _Written:
    from fastbev.export import convert_bundle

    found, bundle = convert_bundle(name, output, target), Bundle.open(output)
    warning = {"warning": bundle.warning} if bundle.warning else {}
    return _Written(bundle.precision, found.errors, as_text(found), warning)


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
    if as_json:
        print_json(keys)
    else:
        lines.append(f"wrote {output}: {precision}, {size / 1e6:.1f} MB")
        print(*lines, *written.warning.values(), sep="\n")
