from collections.abc import Mapping
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from fastbev.cli.options import JsonOption, print_json, require_folder_of
from fastbev.cli.verify import as_text
from fastbev.errors import Error
from fastbev.geometry import Rig


class Precision(str, Enum):
    float16 = "float16"
    float32 = "float32"


def export(
    model_name: Annotated[str, typer.Argument(metavar="MODEL", help="A checkpoint, or demo.")],
    output: Annotated[
        Path, typer.Option("-o", "--output", metavar="FILE", help="The .bev or .onnx to write.")
    ],
    precision: Annotated[Precision, typer.Option(help="Of the graphs.")] = Precision.float16,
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
    as_json: JsonOption = False,
) -> None:
    """Write a model as a bundle for the pipeline, once every stage has been verified."""
    from fastbev.export import TOLERANCES, export_bundle, export_onnx  # imports torch
    from fastbev.nn.checkpoint import mark
    from fastbev.nn.models import DEMO_MODEL, open_model

    for source in filter(
        None, (DEMO_MODEL if model_name == "demo" else Path(model_name), rig_file)
    ):
        if output.exists() and source.exists() and output.samefile(source):
            raise Error(f"the output {output} is the input {source} itself: choose another name")
    if onnx != (output.suffix.lower() == ".onnx"):
        raise Error(f"the output is {output}, expected a name in .bev, or in .onnx with --onnx")
    require_folder_of(output)
    rig = None if rig_file is None else Rig.load(rig_file)
    model = open_model(model_name)
    arguments, tolerance = (model, output, precision.value, rig), TOLERANCES[precision.value]
    errors: Mapping[str, float | None]
    if onnx:
        errors = export_onnx(*arguments, any_rig=any_rig)
        table = "\n".join(f"{name}: error {error:.1e}" for name, error in errors.items())
    else:
        found = export_bundle(*arguments, any_rig=any_rig)
        errors, table = found.errors, as_text(found)
    size, warning = output.stat().st_size, mark(model)
    if as_json:
        about = {"output": str(output), "precision": precision.value, "bytes": size}
        print_json({**about, "errors": errors, "tolerance": tolerance, **warning})
    else:
        written = f"wrote {output}: {precision.value}, {size / 1e6:.1f} MB"
        print(table, written, *warning.values(), sep="\n")
