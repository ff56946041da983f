import typer

from fastbev.cli.engines import engine_for
from fastbev.cli.options import (
    BundleArgument,
    CheckpointOption,
    Device,
    DeviceOption,
    EngineOption,
    JsonOption,
    print_json,
)
from fastbev.runtime import Bundle, Verification


def verify(
    bundle_name: BundleArgument,
    engine_name: EngineOption = None,
    checkpoint: CheckpointOption = None,
    device: DeviceOption = Device.cpu,
    as_json: JsonOption = False,
) -> None:
    """Replay a bundle's reference frames, and name the first stage that differs from PyTorch."""
    bundle = Bundle.open(bundle_name)
    engine = engine_for(bundle_name, device, checkpoint, engine_name)
    found = bundle.verify(engine, device.value)
    about = {"bundle": bundle_name, "device": device.value, "engine": str(engine)}
    if as_json:
        print_json({**about, "precision": bundle.precision, "ok": found.ok, **vars(found)})
    else:
        print(f"{bundle_name}: {bundle.precision} on {device.value}, by {about['engine']}")
        print(as_text(found))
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
