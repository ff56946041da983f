"""A graph in the form that the DLA needs: float16, no Q/DQ, and the scales apart."""

from dataclasses import dataclass

import onnx

from fastbev.export.dla_draft import Draft
from fastbev.export.dla_rewrites import fit_layers
from fastbev.export.dla_scales import cache_text, complete_scales, take_scales
from fastbev.export.lint import Finding, Report
from fastbev.export.lint.graph import CONVOLUTIONS, QDQ, Graph, Source, label, read_model
from fastbev.export.lint.quantisation import quantisation_faults


@dataclass(frozen=True)
class DlaForm:
    model: onnx.ModelProto
    scales: dict[str, float]  # by tensor; empty unless the graph had Q/DQ
    int8_layers: tuple[str, ...]
    float16_layers: tuple[str, ...]  # the other convolutions

    @property
    def cache(self) -> str:
        """For trtexec's `--calib`."""
        return cache_text(self.scales)

    @property
    def layer_precisions(self) -> str:
        """For trtexec's `--layerPrecisions`."""
        return ",".join(f"{name}:fp16" for name in self.float16_layers)


def dla_form(graph: Source, *, name: str = "graph") -> DlaForm:
    """Rewrites what can be. `lint(form.model, "dla")` finds what is left.

    Raises Unfit for Q/DQ nodes that a cache cannot express.
    """
    draft = Draft(read_model(graph))
    _require_symmetric(draft.graph, name)
    quantised = {
        node.name
        for node in draft.graph.live
        if node.op_type in CONVOLUTIONS and draft.graph.written_by(node.input[1], *QDQ)
    }
    draft.apply(take_scales)
    fit_layers(draft)
    complete_scales(draft)
    layers = [node for node in draft.graph.live if node.op_type in CONVOLUTIONS]
    scaled = {n.name for n in layers if {n.input[0], n.output[0]} <= draft.scales.keys()}
    int8 = tuple(node.name for node in layers if node.name in quantised & scaled)
    others = tuple(node.name for node in layers if node.name not in int8)
    return DlaForm(draft.model, draft.scales, int8, others)


def _require_symmetric(graph: Graph, name: str) -> None:
    findings = (
        Finding(name, label(node), node.op_type, *fault)
        for node in graph.proto.node
        if node.op_type in QDQ
        for fault in quantisation_faults(graph, node, None)
    )
    Report("dla", tuple(findings)).require_ok()
