"""Trying on a stranger's backbone, before it is trained, all that a trained model goes through."""

import torch
from torch import Tensor, nn

from fastbev.compiler.capture import capture
from fastbev.compiler.fold import folded
from fastbev.compiler.stages import cut, with_stages
from fastbev.compiler.write_onnx import onnx_bytes
from fastbev.errors import Error
from fastbev.nn.config import InputConfig
from fastbev.nn.tensors import copied
from fastbev.nn.timm_backbones import TimmBackbone, reason
from fastbev.nn.weights import with_weights

_TOLERANCE = 1e-3  # of a map's largest value


def rehearse(backbone: nn.Module, size: InputConfig) -> None:
    """Refuses a backbone that would fail later, and freezes the weights that no map depends on."""
    shape = 2, 3, size.height, size.width
    images = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    doing, name = (
        "run",
        backbone.name if isinstance(backbone, TimmBackbone) else type(backbone).__name__,
    )
    try:
        with torch.no_grad():
            expected = backbone.eval()(images)
        doing, own = "reopened", copied(backbone)
        if isinstance(backbone, TimmBackbone):
            own = with_weights(lambda: TimmBackbone(name, *shape[2:]), backbone.state_dict())
        doing = "exported"
        program = capture(
            own,
            lambda tracer: {
                f"map{n}": x for n, x in enumerate(own(tracer.given("preprocess", "images", shape)))
            },
        )
        _require_same(
            _run(onnx_bytes(cut(folded(with_stages(program))).graph("image")), images), expected
        )
        doing = "trained"
        torch.stack([each.mean() for each in own.train()(images)]).sum().backward()  # type: ignore[no-untyped-call]
    except Exception as error:  # a stranger's module may raise anything
        why = str(error) if isinstance(error, Error) else reason(error)
        raise Error(f"the backbone {name} cannot be {doing} ({why}): choose another") from error
    for weight, tried in zip(backbone.train().parameters(), own.parameters(), strict=True):
        weight.requires_grad_(tried.grad is not None)  # DDP waits for every gradient


def _run(graph: bytes, images: Tensor) -> list[Tensor]:
    import onnxruntime  # type: ignore[import-untyped]

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    return [torch.from_numpy(each) for each in session.run(None, {"images": images.numpy()})]


def _require_same(found: list[Tensor], expected: list[Tensor]) -> None:
    for own, wanted in zip(found, expected, strict=True):
        if not (own - wanted).abs().max() <= _TOLERANCE * wanted.abs().max():
            raise Error("its maps change")
