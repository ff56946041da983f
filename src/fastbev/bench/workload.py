"""What a family of workloads hands to the runner, and scoring it against the float64 twin."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fastbev.geometry import Rig, builtin_rig
from fastbev.geometry.checks import Floats
from fastbev.nn.timing import on_capture_stream
from fastbev.ops import Calibration

MIN_PSNR_DB = 45.0
MAX_ERROR = {torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 4e-3}
# Where positions are worked out on each call, in float32.
MAX_LIVE_ERROR = MAX_ERROR | {torch.float32: 1e-4}

Call = Callable[[], Any]
Inputs = Any  # what a Case draws: one tensor, or a tuple of them
Layout = Callable[[Tensor], Tensor]

Forward = Callable[..., Tensor]


@dataclass(frozen=True)
class Score:
    error: float  # relative L2 norm
    psnr_db: float


@dataclass(frozen=True)
class Reference:
    values: Tensor  # float64
    ambiguous: Tensor | None = None  # broadcasts to values; left out of the score

    def score(self, result: Tensor) -> Score:
        if result.shape != self.values.shape:
            return Score(math.nan, math.nan)
        difference = result.to(self.values.device) - self.values
        if self.ambiguous is not None:
            # A product, so that a NaN counts wherever it is.
            difference *= ~self.ambiguous
        distance = torch.linalg.vector_norm(difference)
        peak = torch.linalg.vector_norm(self.values, math.inf)
        return Score(
            error=float(distance / torch.linalg.vector_norm(self.values)),
            psnr_db=float(20 * torch.log10(peak * math.sqrt(difference.numel()) / distance)),
        )


@dataclass(frozen=True)
class References:
    """For several results, such as gradients. The worst counts: a large one hides no small one."""

    parts: Sequence[Reference]

    def score(self, results: Sequence[Tensor]) -> Score:
        scores = [part.score(result) for part, result in zip(self.parts, results, strict=True)]
        return max(scores, key=lambda score: math.inf if math.isnan(score.error) else score.error)


def as_is(result: Any) -> Any:
    return result


@dataclass(frozen=True)
class Form:
    """One way to compute a workload. A method's figure is that of its fastest right form."""

    method: str
    label: str
    # Given an input, does all that can be done ahead and returns the call to time.
    bind: Callable[[Inputs], Call]
    max_error: float = math.inf
    # Arranges the call's result like the reference. Not timed.
    arrange: Callable[[Any], Any] = as_is
    min_psnr_db: float = -math.inf
    # A call that waits for the device cannot be captured, so the host's clock times it.
    synchronous: bool = False
    # A baseline gets its best allocator, unless it is to show what users see without one.
    default_malloc: bool = False
    # Both passes of a backward form, for its scratch memory. Gives the output and the gradients.
    both_passes: Callable[[Inputs], Sequence[Tensor]] | None = None


@dataclass(frozen=True)
class Case:
    """A workload made ready on one device."""

    description: str
    draw: Callable[[torch.Generator], Inputs]
    reference: Callable[[Inputs], Reference | References]
    floor_bytes: int
    ours: Sequence[Form]
    baselines: Sequence[Form] = ()
    build_ms: float | None = None


@dataclass(frozen=True)
class Workload:
    name: str
    prepare: Callable[[torch.device], Case]
    # Where it runs when no workload is named. By name it runs anywhere.
    default_on: tuple[str, ...] = ("cpu", "cuda")


def plain_call(method: str, label: str, function: Callable[..., Any], max_error: float) -> Form:
    """The form of a function that takes the drawn tuple and gives the reference's shape."""
    return Form(method, label, lambda inputs: partial(function, *inputs), max_error)


def waiting(form: Form) -> Form:
    """The form under the host's clock, for calls that a CUDA graph may not be able to capture."""

    def bind(inputs: Inputs) -> Call:
        call = form.bind(inputs)

        def call_and_wait() -> Any:
            result = call()
            if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
                torch.cuda.synchronize()
            return result

        return call_and_wait

    return replace(form, bind=bind, synchronous=True)


def compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compiled on its first call, so that a form that is never run costs nothing."""

    @cache
    def ready() -> Callable[..., Any]:
        # Past a few compilations of one function, the compiler would refuse.
        torch.compiler.reset()
        return torch.compile(function, fullgraph=True, dynamic=False)

    return lambda *arguments: ready()(*arguments)


def usual_dtype(device: torch.device) -> torch.dtype:
    return torch.float16 if device.type == "cuda" else torch.float32


def describe(shape: Sequence[int], dtype: torch.dtype, layout: Layout | None = None) -> str:
    text = f"{'x'.join(map(str, shape))} {str(dtype).removeprefix('torch.')}"
    return text if layout is None else f"{text} {layout.__name__}"


def noise(shape: Sequence[int], dtype: torch.dtype, generator: torch.Generator) -> Tensor:
    """Uniform over [-1, 1), or over all bytes."""
    values = torch.empty(tuple(shape), dtype=dtype, device=generator.device)
    if dtype == torch.uint8:
        return values.random_(generator=generator)
    return values.uniform_(-1, 1, generator=generator)


def planar(tensor: Tensor) -> Tensor:
    return tensor.contiguous()


def channels_last(tensor: Tensor) -> Tensor:
    """The same (..., C, H, W) values, stored with C innermost."""
    return tensor.movedim(-3, -1).contiguous().movedim(-1, -3)


def poisoned(shape: Sequence[int], like: Tensor) -> Tensor:
    """An output in which any element left unwritten fails the check."""
    return like.new_full(tuple(shape), torch.nan if like.is_floating_point() else 255)


def csr(rows: Tensor, columns: Tensor, values: Tensor, shape: tuple[int, int]) -> Tensor:
    """A sparse matrix with 32-bit indices, from entries in order of row."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # that CSR tensors are in beta
        return torch.sparse_csr_tensor(row_starts(rows, shape[0]), columns.int(), values, shape)


def row_starts(rows: Tensor, count: int) -> Tensor:
    """Where each of `count` rows starts among sorted entries, and then their number."""
    return torch.searchsorted(rows, torch.arange(count + 1, device=rows.device), out_int32=True)


def backward_form(method: str, label: str, forward: Forward, max_error: float) -> Form:
    """Times autograd's pass alone, for the gradients of all inputs."""

    def bind(inputs: Sequence[Tensor]) -> Call:
        leaves = _leaves(inputs)
        with on_capture_stream(inputs[0].device):
            output = forward(*leaves)
        return partial(torch.autograd.grad, output, leaves, inputs[-1], retain_graph=True)

    return Form(method, label, bind, max_error, both_passes=partial(both_passes, forward))


def both_passes(forward: Forward, inputs: Sequence[Tensor]) -> list[Tensor]:
    """The output, and then the gradients."""
    leaves = _leaves(inputs)
    output = forward(*leaves)
    return [output.detach(), *torch.autograd.grad(output, leaves, inputs[-1])]


def _leaves(inputs: Sequence[Tensor]) -> list[Tensor]:
    return [tensor.detach().requires_grad_() for tensor in inputs[:-1]]


def bare_rig() -> Rig:
    """The built-in rig without its footprint, which the peers do not hide."""
    return Rig(replace(camera, footprint=None) for camera in builtin_rig())


def cropped_rig(top: int) -> Rig:
    """Resized and cropped to the peers' 704 x 256."""
    return bare_rig().map(lambda camera: camera.resize(704, 396).crop(0, top, 704, 256))


def intrinsics(rig: Rig) -> Floats:
    """(N, 3, 3), for ideal pinholes."""
    lenses = (camera.lens for camera in rig)
    return np.array([[[k.fx, 0, k.cx], [0, k.fy, k.cy], [0, 0, 1]] for k in lenses])


def poses(rig: Rig) -> Floats:
    return np.array([camera.ego_from_camera for camera in rig])


def calibration(rig: Rig, device: torch.device) -> Calibration:
    """In new tensors, as a data loader would hand it over."""
    matrices, placed = (torch.from_numpy(part(rig)).to(device) for part in (intrinsics, poses))
    return Calibration.from_poses(matrices, placed, (rig[0].height, rig[0].width))
