"""What a whole model costs in its best form, measured in one way for teachers and students."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

from fastbev.compiler.fold import in_float16
from fastbev.compiler.program import HISTORY, Cameras, Node, Varies, flat
from fastbev.compiler.quantise import multiply_adds
from fastbev.compiler.values import again, rebuilt
from fastbev.errors import Error
from fastbev.geometry import checks
from fastbev.nn import timing
from fastbev.nn.deploy import float32_copy, true_float32
from fastbev.nn.engine.layers import FLAGS, Timer, microseconds, timed, unit_forms, untimed
from fastbev.nn.interface import Model
from fastbev.nn.layers import channels_last
from fastbev.nn.quant import Int8Model
from fastbev.nn.timing import MAX_BATCH
from fastbev.nn.tracing import ForwardInputs, as_history, given_to, program_of
from fastbev.ops import Calibration, Plan

_TRAVEL = 4.1  # metres since the history's frame
_POINT_BYTES = 16  # an estimate, for each point of a splat's plan
_SEARCH_SECONDS = 1.5  # for cuDNN's own search, on the largest convolutions
_TUNING_SECONDS = 10.0  # after which the remaining convolutions keep their plain form


@dataclass(frozen=True)
class Cost:
    """From normalised images to the heads' maps. The trunk is all that comes before the decoder."""

    multiply_adds: int  # for one frame
    parameters: int  # once folded
    milliseconds: float  # for the batch
    peak_bytes: int  # of weights, plans, inputs and activations
    trunk_multiply_adds: int
    trunk_milliseconds: float
    trunk_peak_bytes: int
    device: str
    dtype: str
    batch: int
    tuned: bool  # whether every convolution was given its quickest form, as on a GPU it should be


class WholeFrame:
    """A model's Program for a batch of frames that have a history, with a pipeline's fixed plans.

    All that follows from the calibration has been worked out.
    """

    def __init__(self, model: Model, batch: int, device: torch.device, dtype: torch.dtype) -> None:
        if isinstance(model := float32_copy(model), Int8Model):
            raise Error("the cost of an Int8Model cannot be measured: give its float model")
        calibration, camera = Calibration.of(model.rig), model.rig[0]
        program, generator = program_of(model, calibration), torch.Generator().manual_seed(0)
        shape = 1, len(model.rig), camera.height, camera.width, 3
        images = torch.randint(256, shape, dtype=torch.uint8, generator=generator)
        frame = ForwardInputs(images, calibration)
        if kept := program.given.get("recalled"):
            motion = torch.eye(4)[None]
            motion[:, 0, 3] = -_TRAVEL
            history = as_history(model, torch.randn(kept.shape, generator=generator))
            frame = frame._replace(history=history, now_from_before=motion)
        given = given_to(program, model, frame)
        others = {name for node in program.nodes for name in node.origin.weights}
        weights = [
            *(p for n, p in model.named_parameters() if n in others),
            *(p for each in program.layers.values() for p in each.parameters()),
        ]
        self.parameters, self.batch = sum(each.numel() for each in weights), batch
        program = rebuilt(program, partial(_settled, given))
        self.program = program = in_float16(program) if dtype == torch.float16 else program
        self.cameras = Cameras(calibration.to(device), model.rig)
        names = [node.name for node in program.outputs.values()]
        kept_names = [program.outputs[HISTORY].name] if kept else []
        self.graphs = [program.until(each).to(device) for each in (names, ["bev", *kept_names])]
        self.given = {
            node.name: given[node.name].to(device, node.dtype).repeat(batch, *[1] * len(node.shape))
            for node in self.graphs[0].inputs
        }

    def results(self, part: int = 0) -> dict[str, torch.Tensor]:
        """Of the whole, or with 1 of the trunk."""
        found: dict[str, torch.Tensor] = self.graphs[part](self.given, self.cameras)
        return found

    @property
    def plan_bytes(self) -> int:
        """Which torch's allocator does not see."""
        return sum(
            len(plan.handle.to_bytes())
            if isinstance(plan, Plan)
            else _POINT_BYTES * int((plan.cells >= 0).sum())
            for plan in self.cameras.plans.values()
        )


def _settled(given: dict[str, torch.Tensor], node: Node, *args: Any) -> Any:
    if node.varies > Varies.CALIBRATION:
        return again(node, *args)
    if node.kind == "Given":
        return given[node.name][0] if node.name in given else again(node)
    return args[0] if node.kind == "Port" else node.op(*args)


@torch.no_grad()
def cost(model: Model, device: torch.device | str = "cpu", batch: int = 8) -> Cost:
    """Measures a model's multiply-adds, latency and memory.

    On a GPU: in float16, as a CUDA graph. On the CPU: in float32, and always of one frame.
    """
    device, batch = torch.device(device), checks.whole("batch", batch, 1, MAX_BATCH)
    if device.type != "cuda":
        frame = WholeFrame(model, 1, device, torch.float32)
        result, graph = _measured(frame, device), frame.graphs[0]
        constants = [x for node in graph.nodes for x in flat(node.args) if torch.is_tensor(x)]
        tensors = *graph.parameters(), *constants, *frame.given.values()
        held = sum(each.nbytes for each in tensors) + frame.plan_bytes
    else:
        with FLAGS, timing.on_capture_stream(device):
            frame = WholeFrame(model, batch, device, torch.float16)
            result = _measured(frame, device)
            # What dropping it frees includes its forms' buffers, and nothing that libraries keep.
            held = _bytes_in_use() + frame.plan_bytes
            del frame
            held -= _bytes_in_use()
        torch.cuda.empty_cache()
    whole, trunk = result.peak_bytes + held, result.trunk_peak_bytes + held
    return replace(result, peak_bytes=whole, trunk_peak_bytes=trunk)


def _measured(frame: WholeFrame, device: torch.device) -> Cost:
    """Its bytes are those beyond what the frame holds."""
    calls = [partial(frame.results, part) for part in range(2)]
    work = [multiply_adds(graph.nodes) for graph in frame.graphs]
    with untimed():  # which builds the plans, and moves the constants to the device
        for call in calls:
            call()
    tuned = device.type == "cuda" and tune(frame, microseconds)
    with true_float32():
        times = [1e3 * timing.seconds_per_call([call], device, False) for call in calls]
        peaks = [timing.scratch_bytes(partial(_discarding, call), device) for call in calls]
    dtype = str(frame.given["images"].dtype).removeprefix("torch.")
    whole, trunk = (work[0], frame.parameters, times[0], peaks[0]), (work[1], times[1], peaks[1])
    return Cost(*whole, *trunk, device.type, dtype, frame.batch, tuned)


def tune(frame: WholeFrame, timer: Timer) -> bool:
    """Gives each layer its quickest form, largest first, and says whether that was finished."""
    started, like = time.monotonic(), frame.given["images"]
    gc.collect()  # an old graph's memory cannot be given back during a capture
    layers = [node for node in frame.graphs[0].nodes if node.kind == "Layer"]
    for node in sorted(layers, key=lambda node: -multiply_adds([node])):
        if time.monotonic() > started + _TUNING_SECONDS:
            return False
        shapes = [(frame.batch * each.shape[0], *each.shape[1:]) for each in node.args]
        samples = [channels_last(like.new_empty(shape)).normal_() for shape in shapes]
        with untimed():
            expected = node.op(*samples).float()
        forms = unit_forms(node.op, samples[0])
        with true_float32(benchmark=time.monotonic() < started + _SEARCH_SECONDS):
            node.op.forward = min(
                forms.values(), key=partial(timed, samples=samples, expected=expected, timer=timer)
            )
    return True


def _discarding(call: Callable[[], object]) -> list[torch.Tensor]:
    call()
    return []


def _bytes_in_use() -> int:
    gc.collect()
    return int(torch.cuda.memory_stats()["requested_bytes.all.current"])
