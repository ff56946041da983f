"""A training step that never waits for the device, so that a CUDA graph can hold it."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from fastbev.errors import Error
from fastbev.train.recipe import OptimiserSettings

_LEAST_RATE = 0.01  # of the full rate, at the start
_LEAST_SIDE = 24  # thinner matrices are stems, depthwise filters and outputs, which suit AdamW
_MOMENTUM = 0.9
_NEWTON_SCHULZ = 3.4445, -4.7750, 2.0315  # Jordan et al., "Muon" (2024)
_ADAM_UPDATE_SIZE = 0.2  # the root mean square to which Muon's is scaled, so that one rate serves
_STATISTICS = "running_mean", "running_var"

Tensors = dict[str, Tensor]
AnyModule = TypeVar("AnyModule", bound=nn.Module)

# Compiling, tuning and allocating all happen in these, which are real steps.
_STEPS_BEFORE_CAPTURE = 2


def rate_at(settings: OptimiserSettings, progress: float) -> float:
    """Rises, holds, and falls in a line to zero as the budget runs out."""
    rise = max(progress / settings.warm_up, _LEAST_RATE) if settings.warm_up else 1.0
    fall = (1 - progress) / settings.decay if settings.decay else 1.0
    return settings.rate * min(rise, 1.0, fall)


class Optimiser:
    """AdamW, or Muon for the hidden matrices and AdamW for the rest, with clipping."""

    def __init__(self, model: nn.Module, settings: OptimiserSettings) -> None:
        self._settings = settings
        self._parameters = [p for p in model.parameters() if p.requires_grad]
        device = self._parameters[0].device
        self._rate, self._backbone_rate = (torch.zeros((), device=device) for _ in range(2))
        self.skipped = torch.zeros((), device=device)  # steps whose gradient was not finite

        named = model.named_parameters() if settings.backbone_rate else ()
        tuned = {p for name, p in named if "backbone" in name.split(".") and p.requires_grad}
        layers = (m for m in model.modules() if isinstance(m, nn.Conv2d | nn.Linear))
        matrices = [m.weight for m in layers if m.weight.requires_grad and m.weight not in tuned]
        stacks: dict[int, list[Tensor]] = {}
        for weight in matrices:
            side = min(len(weight), weight[0].numel())
            if settings.name == "muon" and side >= _LEAST_SIDE:
                stacks.setdefault((side - 1).bit_length(), []).append(weight)
        self._stacks = [_MuonStack(weights) for weights in stacks.values()]

        taken = {weight for weights in stacks.values() for weight in weights}
        decayed = set(matrices) - taken
        rest = [p for p in self._parameters if p not in taken]
        plain = [p for p in rest if p not in decayed and p not in tuned]
        groups: list[dict[str, Any]] = [
            {"params": [p for p in rest if p in decayed], "weight_decay": settings.weight_decay},
            {"params": plain, "weight_decay": 0.0},
        ]
        if tuned:  # with no decay, which would pull it away from its start
            own = [p for p in rest if p in tuned]
            groups.append({"params": own, "weight_decay": 0.0, "lr": self._backbone_rate})
        self._adam = torch.optim.AdamW(
            groups, self._rate, (0.9, 0.99), fused=True, capturable=device.type == "cuda"
        )
        for parameter in rest:  # now, so that a saved state has somewhere to go
            self._adam.state[parameter] = {
                "step": torch.zeros((), device=device),
                "exp_avg": torch.zeros_like(parameter),
                "exp_avg_sq": torch.zeros_like(parameter),
            }
        self.average = Average(model, settings.average)

    def schedule(self, progress: float) -> None:
        rate, settings = rate_at(self._settings, progress), self._settings
        self._rate.fill_(rate)
        self._backbone_rate.fill_(rate / settings.rate * (settings.backbone_rate or 0))

    def step(self, loss: Tensor) -> Tensor:
        """Takes the gradient and one step, unless it is not finite. Gives its norm."""
        for parameter in self._parameters:
            parameter.grad = None
        torch.autograd.backward(loss)
        with torch.no_grad():
            norm = nn.utils.clip_grad_norm_(self._parameters, self._settings.clip, foreach=True)
            failed = (~norm.isfinite()).float()
            self.skipped += failed
            self._adam.found_inf = failed  # type: ignore[attr-defined]  # as GradScaler does
            self._adam.step()
            for stack in self._stacks:
                stack.step(self._rate * (1 - failed), self._settings.weight_decay)
            self.average.update()
        return norm

    def state(self) -> Mapping[str, Tensor]:
        """The tensors themselves: copy into them to restore."""
        tensors = {f"muon.{index}": stack.momentum for index, stack in enumerate(self._stacks)}
        for index, state in enumerate(self._adam.state.values()):
            tensors |= {f"adam.{index}.{name}": tensor for name, tensor in state.items()}
        return tensors | self.average.state()


class Average:
    """The exponential moving average (EMA) of a model's weights and BatchNorm's statistics.

    With a `decay` of 0 it is the weights themselves, and costs nothing.
    """

    def __init__(self, model: nn.Module, decay: float) -> None:
        learned = (p.detach() for p in model.parameters() if p.requires_grad)
        statistics = (b for name, b in model.named_buffers() if name.endswith(_STATISTICS))
        self._decay, self._live = decay, [*learned, *statistics] if decay else []
        self._means = [tensor.clone() for tensor in self._live]
        self._steps = torch.zeros((), device=next(model.parameters()).device)

    def update(self) -> None:
        if not self._decay:
            return
        # Early on it covers about the last tenth of the steps, so the first weights soon fade.
        share = (10 / (10 + self._steps)).clamp(min=1 - self._decay)
        changes = torch._foreach_sub(self._live, self._means)
        torch._foreach_mul_(changes, share)
        torch._foreach_add_(self._means, changes)
        self._steps += 1

    def exchange(self) -> None:
        """Swaps the model's weights with their averages, in the memory that a CUDA graph reads."""
        for live, mean in zip(self._live, self._means, strict=True):
            kept = live.clone()
            live.copy_(mean)
            mean.copy_(kept)

    def state(self) -> dict[str, Tensor]:
        means = {f"average.{index}": mean for index, mean in enumerate(self._means)}
        return means | {"average.steps": self._steps} if self._decay else {}


class _MuonStack:
    """Matrices padded with zeros to one shape. That changes no result, and saves many kernels."""

    def __init__(self, weights: Sequence[Tensor]) -> None:
        shapes = [_matrix(weight).shape for weight in weights]
        self._members = list(zip(weights, shapes, strict=True))
        rows, columns = (-(-max(sides) // 8) * 8 for sides in zip(*shapes, strict=True))
        self.momentum = weights[0].new_zeros((len(weights), rows, columns))
        sizes = [_ADAM_UPDATE_SIZE * math.sqrt(shape[1]) for shape in shapes]
        self._sizes = self.momentum.new_tensor(sizes)[:, None, None]

    def step(self, rate: Tensor, weight_decay: float) -> None:
        gradients = torch.zeros_like(self.momentum)
        for place, (weight, (rows, columns)) in zip(gradients, self._members, strict=True):
            if weight.grad is not None:
                place[:rows, :columns] = _matrix(weight.grad)
        self.momentum.lerp_(gradients.nan_to_num_(0, 0, 0), 1 - _MOMENTUM)
        updates = _orthogonal(gradients.lerp_(self.momentum, _MOMENTUM)) * (rate * self._sizes)
        kept = 1 - rate * weight_decay
        for update, (weight, (rows, columns)) in zip(updates, self._members, strict=True):
            change = update[:rows, :columns]
            last = weight.movedim(1, -1)
            last.mul_(kept).sub_((change if rows == len(weight) else change.T).reshape(last.shape))


def _matrix(weight: Tensor) -> Tensor:
    """With no more rows than columns. A channels-last filter needs no copy."""
    flat = weight.movedim(1, -1).flatten(1)
    return flat if len(flat) <= flat.shape[1] else flat.T


def _orthogonal(matrices: Tensor) -> Tensor:
    """Brings every singular value near to 1."""
    result = matrices / (matrices.square().sum((1, 2), keepdim=True).sqrt() + 1e-12)
    result = result.bfloat16() if result.is_cuda else result
    first, third, fifth = _NEWTON_SCHULZ
    for _ in range(5):
        gram = result @ result.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=third, alpha=fifth)
        result = torch.baddbmm(result, polynomial, result, beta=first)
    return result.float()


def placed(module: AnyModule, device: torch.device) -> AnyModule:
    """Moves it there, with its filters channels-last."""
    module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
    return module


def new_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)  # type: ignore[no-untyped-call]


class GraphedStep:
    """Runs one step again and again on new inputs, as a CUDA graph where that is wanted.

    Calls `step` with host tensors moved to the device, staying at most one step ahead of it.
    In a graph, inputs keep their shapes, and each result is overwritten by the next call.
    """

    def __init__(
        self, step: Callable[[Tensors], Tensors], device: torch.device, graph: bool
    ) -> None:
        self._step, self._device = step, device
        self._stream = new_stream(device) if graph and device.type == "cuda" else None
        self._graph: torch.cuda.CUDAGraph | None = None
        self._previous: torch.cuda.Event | None = None
        self._inputs: Tensors = {}
        self._results: Tensors = {}
        self._calls = 0

    @property
    def warm(self) -> bool:
        """Whether the next step will take only the usual time."""
        return self._calls > (_STEPS_BEFORE_CAPTURE if self._device.type == "cuda" else 0)

    def __call__(self, inputs: Tensors) -> Tensors:
        self._calls += 1
        if self._device.type != "cuda":
            return self._step(inputs)
        pinned = {name: tensor.pin_memory() for name, tensor in inputs.items()}
        if self._stream is None:
            moved = {name: t.to(self._device, non_blocking=True) for name, t in pinned.items()}
            self._results = self._step(moved)
        else:
            self._upload(pinned)
            self._run(self._stream)
        if self._previous is not None:
            self._previous.synchronize()  # so that the host's clock measures the device's work
        self._previous = torch.cuda.current_stream().record_event()
        return self._results

    def _upload(self, inputs: Tensors) -> None:
        if not self._inputs:
            self._inputs = {k: torch.empty_like(t, device=self._device) for k, t in inputs.items()}
        if _shapes(inputs) != _shapes(self._inputs):
            raise Error("the batches differ in shape: set machine.cuda_graph to false")
        for name, tensor in inputs.items():
            self._inputs[name].copy_(tensor, non_blocking=True)

    def _run(self, stream: torch.cuda.Stream) -> None:
        if self._calls <= _STEPS_BEFORE_CAPTURE:
            torch.cuda.synchronize()
            with torch.cuda.stream(stream):
                self._results = self._step(self._inputs)
            torch.cuda.synchronize()
            return
        if self._graph is None:
            graph = torch.cuda.CUDAGraph()
            try:
                with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                    self._results = self._step(self._inputs)
            except RuntimeError as error:
                advice = "the step cannot be captured: set machine.cuda_graph to false"
                raise RuntimeError(advice) from error
            self._graph = graph
        self._graph.replay()


def _shapes(tensors: Tensors) -> dict[str, torch.Size]:
    return {name: tensor.shape for name, tensor in tensors.items()}
