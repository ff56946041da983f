"""Asking TensorRT whether it takes a graph. It needs no GPU, and runs in a process of its own.

Tests call `faults`. As a program, this takes ONNX files and writes each a verdict and a plan.
"""

import json
import re
import subprocess
import sys
from pathlib import Path

import onnx

TIMEOUT_SECONDS = 900


def faults(graphs, folder):
    """For ONNX bytes by name, why TensorRT refuses each graph that it does refuse."""
    paths = {name: folder / f"{name}.onnx" for name in graphs}
    for name, path in paths.items():
        path.write_bytes(graphs[name])
        path.with_suffix(".json").unlink(missing_ok=True)
    command = [sys.executable, __file__, *paths.values()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=TIMEOUT_SECONDS)
    assert done.returncode == 0, f"TensorRT is missing or crashed:\n{done.stderr[-2000:]}"
    verdicts = {name: json.loads(p.with_suffix(".json").read_text()) for name, p in paths.items()}
    return {name: verdict for name, verdict in verdicts.items() if verdict}


def int8_convolutions(path):
    """After `faults`: whether the kernel of each INT8 convolution reads INT8, and writes it."""
    nodes = onnx.load(path).graph.node
    rounded = {node.output[0] for node in nodes if node.op_type == "DequantizeLinear"}
    kernels = [
        line
        for line in path.with_suffix(".plan").read_text().splitlines()
        if "LayerType: kgen" not in line
    ]
    found = {}
    for node in nodes:
        if node.op_type == "Conv" and rounded.issuperset(node.input[:2]):
            own = [line for line in kernels if f"[ONNX Layer: {node.name}]" in line]
            sides = [line.split("Outputs: ") for line in own]
            found[node.name] = tuple(
                any(re.search(r"Datatype: (\w+)", each[side])[1] == "Int8" for each in sides)
                for side in (0, 1)
            )
    return found


def _fault(trt, builder, logger, path):
    network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
    parser = trt.OnnxParser(network, logger)
    if not parser.parse(path.read_bytes()):
        return "parser: " + "; ".join(str(parser.get_error(i)) for i in range(parser.num_errors))
    layers = (network.get_layer(index) for index in range(network.num_layers))
    if plugins := [layer.name for layer in layers if "PLUGIN" in layer.type.name]:
        return f"parser: these need a plugin: {', '.join(plugins)}"
    config = builder.create_builder_config()
    # Ampere, as Orin is, and the nearest to its 8.7 that tensorrt-rtx offers.
    config.num_compute_capabilities = 1
    config.set_compute_capability(trt.ComputeCapability.SM86, 0)
    config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED
    logger.errors.clear()
    logger.kernels.clear()
    if builder.build_serialized_network(network, config) is None:
        return "builder: " + "; ".join(logger.errors)
    path.with_suffix(".plan").write_text("\n".join(logger.kernels))
    return None


def main(paths):
    import tensorrt_rtx as trt

    class Logger(trt.ILogger):
        def __init__(self):
            super().__init__()
            self.errors, self.kernels = [], []

        def log(self, severity, message):
            self.kernels += [line for line in message.split("\n") if ", LayerType: " in line]
            if int(severity) <= int(self.Severity.ERROR):
                self.errors.append(message)

    logger = Logger()
    builder = trt.Builder(logger)
    for path in map(Path, paths):
        print(f"building {path.name}", file=sys.stderr, flush=True)
        path.with_suffix(".json").write_text(json.dumps(_fault(trt, builder, logger, path)))


if __name__ == "__main__":
    main(sys.argv[1:])
