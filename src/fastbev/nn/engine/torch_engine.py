"""The engine that runs a model's own folded modules in place of a bundle's ONNX graphs."""

import gc
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from fastbev.errors import Error
from fastbev.geometry import checks
from fastbev.nn.deploy import Network, Spec, deploy, float32_copy, true_float32, weights_digest
from fastbev.nn.engine import cuda
from fastbev.nn.engine.cpu import WideProducts
from fastbev.nn.engine.tuning import Choice, land, tune, work_out_constants
from fastbev.nn.interface import Model
from fastbev.nn.reuse import restored
from fastbev.runtime.engine import Buffer, Graph


class TorchEngine:
    """For bundles that were exported from `model`. It keeps a copy, so later changes do not count.

    On CUDA, loading times a few equivalent forms of each convolution, and keeps the quickest.
    `choices[graph][module]` records them. cuDNN also searches among its own algorithms, for about
    `search_seconds` in each graph.
    """

    def __init__(self, model: Model, search_seconds: float = 3.0) -> None:
        self._model = float32_copy(model)
        self._model.take_every_camera()  # of the bundle's rig
        self._digest = weights_digest(self._model)
        self.search_seconds = checks.number("search_seconds", search_seconds)
        self.choices: dict[str, dict[str, Choice]] = {}

    def __str__(self) -> str:
        return f"PyTorch {torch.__version__}"

    def load(self, graph: Graph) -> Callable[[], object]:
        device = torch.device(graph.device)
        if device.type == "cuda" and not torch.cuda.is_available():
            raise Error("PyTorch finds no CUDA device: install a build with CUDA, or use the CPU")
        module, input_names, output_names = self._network(graph)
        inputs = [_tensor(graph.inputs[name]) for name in input_names]
        outputs = [_tensor(graph.outputs[name]) for name in output_names]
        with torch.no_grad():
            if device.type == "cpu":
                work_out_constants(module)
                return partial(_run_on_cpu, module, inputs, outputs)
            with cuda.FLAGS, torch.cuda.device(device):
                return self._on_cuda(graph, module.to(device), inputs, outputs)

    def _network(self, graph: Graph) -> Network:
        about = graph.bundle.manifest.get("about")
        if not isinstance(about, dict) or about.get("weights") != self._digest:
            raise Error(
                "the bundle was not exported from this model: give the checkpoint that it was "
                "made from, or export again"
            )
        deployment = deploy(self._model, graph.bundle.rig, graph.bundle.precision)
        deployment = restored(deployment, graph.bundle)
        network = deployment.graphs.get(graph.name)
        names = () if network is None else (*network.inputs, *network.outputs)
        given = {
            name: Spec(getattr(torch, buffer.dtype), tuple(buffer.shape))
            for name, buffer in (graph.inputs | graph.outputs).items()
        }
        if network is None or given != {name: deployment.tensors[name] for name in names}:
            raise Error(
                f"the model has no graph {graph.name!r} with the bundle's tensors: export again"
            )
        return network

    def _on_cuda(
        self, graph: Graph, module: nn.Module, inputs: list[Tensor], outputs: list[Tensor]
    ) -> cuda.StreamRun:
        gc.collect()  # an old engine's memory cannot be given back during a capture
        device = inputs[0].device
        stream, aside = cuda.stream_at(graph.stream, device), cuda.side_stream(device)
        aside.wait_stream(torch.cuda.current_stream())
        aside.wait_stream(stream)
        with torch.cuda.stream(aside):
            blanks = [torch.zeros_like(each) for each in inputs]  # the real ones hold anything
            with true_float32():
                work_out_constants(module)
            timer = cuda.microseconds
            self.choices[graph.name] = tune(module, blanks, outputs, timer, self.search_seconds)
        aside.synchronize()
        torch.cuda.empty_cache()
        work, rehearsal = (partial(_run, module, each, outputs) for each in (inputs, blanks))
        return cuda.StreamRun(work, rehearsal, stream)


def _tensor(buffer: Buffer) -> Tensor:
    if buffer.device == "cpu":
        return torch.from_numpy(buffer.numpy())
    return torch.as_tensor(buffer, device=buffer.device)


def _run_on_cpu(module: nn.Module, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    with WideProducts():
        _run(module, inputs, outputs)


def _run(module: nn.Module, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    with torch.no_grad(), torch.autocast(inputs[0].device.type, enabled=False):
        for result, output in zip(module(*inputs), outputs, strict=True):
            land(result, output)
