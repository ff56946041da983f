"""What a whole model costs in its best form, measured in one way for teachers and students."""

import gc
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch

from fastbev.errors import Error
from fastbev.geometry import checks
from fastbev.nn import timing
from fastbev.nn.bevformer.imported import ImportedBEVFormer
from fastbev.nn.bevformer.reduced import ReducedBEVFormer
from fastbev.nn.conv_model import ConvModel
from fastbev.nn.deploy import float32_copy, true_float32
from fastbev.nn.engine import cuda
from fastbev.nn.engine.tuning import tune, work_out_constants
from fastbev.nn.interface import Model
from fastbev.nn.profile import MAX_BATCH, multiply_adds
from fastbev.train.slim.cost_frame import BEVFormerFrame, ConvFrame, Frame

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


@torch.no_grad()
def cost(model: Model, device: torch.device | str = "cpu", batch: int = 8) -> Cost:
    """On a GPU: in float16, as a CUDA graph. On the CPU: in float32, and always of one frame."""
    device, batch = torch.device(device), checks.whole("batch", batch, 1, MAX_BATCH)
    if device.type != "cuda":
        frame = whole_frame(model, 1, device, torch.float32)
        return _with_held(_measured(frame, device), _tensor_bytes(frame) + frame.plan_bytes)
    with cuda.FLAGS, timing.on_capture_stream(device):
        frame = whole_frame(model, batch, device, torch.float16)
        result = _measured(frame, device)
        # What dropping it frees includes its forms' buffers, and nothing that libraries keep.
        held = _bytes_in_use() + frame.plan_bytes
        del frame
        held -= _bytes_in_use()
    torch.cuda.empty_cache()
    return _with_held(result, held)


def whole_frame(model: Model, batch: int, device: torch.device, dtype: torch.dtype) -> Frame:
    model = float32_copy(model)
    if isinstance(model, ConvModel):
        return ConvFrame(model, batch, device, dtype).eval()
    if isinstance(model, ImportedBEVFormer | ReducedBEVFormer):
        return BEVFormerFrame(model, batch, device, dtype).eval()
    raise Error(f"the cost of a {type(model).__name__} cannot be measured: give its float model")


def _measured(frame: Frame, device: torch.device) -> Cost:
    """Its bytes are those beyond what the frame holds."""
    batch, parameters = frame.cameras[0], sum(each.numel() for each in frame.parameters())
    calls = [partial(part, *frame.inputs) for part in (frame.results, frame.trunk)]
    # Deterministic, so that cuDNN does not keep these untimed algorithms for the timed runs.
    with torch.backends.cudnn.flags(enabled=True, deterministic=True, allow_tf32=False):
        work_out_constants(frame)
        work = [multiply_adds(call) // batch for call in calls]
    tuned = device.type == "cuda" and _tune(frame)
    with true_float32():
        times = [1e3 * timing.seconds_per_call([call], device, False) for call in calls]
        peaks = [timing.scratch_bytes(partial(_discarding, call), device) for call in calls]
    dtype = str(frame.inputs[0].dtype).removeprefix("torch.")
    whole, trunk = (work[0], parameters, times[0], peaks[0]), (work[1], times[1], peaks[1])
    return Cost(*whole, *trunk, device.type, dtype, batch, tuned)


def _tune(frame: Frame) -> bool:
    """Whether it was finished. Every form that it has put in place by then is sound."""
    deadline = time.monotonic() + _TUNING_SECONDS

    def timer(work: Callable[[], object]) -> float:
        if time.monotonic() > deadline:
            raise TimeoutError
        return cuda.microseconds(work)

    gc.collect()  # an old graph's memory cannot be given back during a capture
    try:
        tune(frame, frame.inputs, [], timer, _SEARCH_SECONDS)
    except (RuntimeError, TimeoutError):
        return False
    return True


def _discarding(call: Callable[[], object]) -> list[torch.Tensor]:
    call()
    return []


def _with_held(measured: Cost, held: int) -> Cost:
    peaks = measured.peak_bytes + held, measured.trunk_peak_bytes + held
    return replace(measured, peak_bytes=peaks[0], trunk_peak_bytes=peaks[1])


def _tensor_bytes(frame: Frame) -> int:
    return sum(each.nbytes for each in (*frame.parameters(), *frame.buffers(), *frame.inputs))


def _bytes_in_use() -> int:
    gc.collect()
    return int(torch.cuda.memory_stats()["requested_bytes.all.current"])
