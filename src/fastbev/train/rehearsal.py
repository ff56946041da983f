"""Trying on a timm backbone, before it is trained, all that a trained model goes through."""

import torch
from torch import Tensor, nn

from fastbev.errors import Error
from fastbev.export.graphs import onnx_bytes
from fastbev.nn.deploy.folding import folded
from fastbev.nn.quant.units import swap_units
from fastbev.nn.timm_backbones import TimmBackbone, reason
from fastbev.nn.weights import with_weights

_TOLERANCE = 1e-3  # of a map's largest value


def rehearse(backbone: TimmBackbone) -> None:
    """Refuses a backbone that would fail later, and freezes the weights that no map depends on."""
    images = torch.randn(2, 3, *backbone.size, generator=torch.Generator().manual_seed(0))
    doing = "run"
    try:
        with torch.no_grad():
            expected = backbone.eval()(images)
        doing = "reopened"
        copy = with_weights(
            lambda: TimmBackbone(backbone.name, *backbone.size), backbone.state_dict()
        )
        doing = "folded"
        plain = nn.Sequential(folded(copy))
        _require_same(plain(images), expected)
        doing = "exported"
        graph = onnx_bytes(plain, [images], ["images"], [f"map{i}" for i in range(len(expected))])
        _require_same(_run(graph, images), expected)
        doing = "quantised"
        swap_units(plain)
        _require_same(plain(images), expected)
        doing = "trained"
        torch.stack([each.mean() for each in copy.train()(images)]).sum().backward()  # type: ignore[no-untyped-call]
    except Exception as error:  # a stranger's module may raise anything
        raise Error(
            f"the backbone {backbone.name} cannot be {doing} ({reason(error)}): choose another"
        ) from error
    for own, tried in zip(backbone.train().parameters(), copy.parameters(), strict=True):
        own.requires_grad_(tried.grad is not None)  # DDP waits for every gradient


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
