"""Building blocks and helpers of the models. They keep maps channels-last."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import CellType, FunctionType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn import functional

from fastbev.errors import Error

T = TypeVar("T")

# A residual branch starts small, so that a deep network begins as a shallow one.
_RESIDUAL_GAIN = 0.25


def constant(values: Sequence[float], device: torch.device) -> Tensor:
    """A float32 vector filled on the device.

    `torch.tensor` would wait for a copy from the host, and `Module.half` would round a buffer.
    """
    return torch.stack([torch.full((), v, dtype=torch.float32, device=device) for v in values])


def expect_type(name: str, value: object, kind: Any, expected: str) -> None:
    if not isinstance(value, kind):
        raise Error(f"{name} is of type {type(value).__name__}, expected {expected}")


def expect_shape(name: str, tensor: Any, *shape: int | str) -> None:
    """Raises unless `tensor` has this shape. A string names an axis of any size but 0."""
    expect_type(name, tensor, Tensor, "a torch tensor")
    if tensor.ndim != len(shape) or not all(
        size > 0 if isinstance(wanted, str) else size == wanted
        for size, wanted in zip(tensor.shape, shape, strict=True)
    ):
        expected = ", ".join(map(str, shape))
        raise Error(f"{name} has shape {tuple(tensor.shape)}, expected ({expected})")


def planes(maps: Tensor) -> Tensor:
    """A view of a pipeline's (N, h, w, C) as PyTorch's (N, C, h, w)."""
    return maps.permute(0, 3, 1, 2)


def pixels(maps: Tensor) -> Tensor:
    """The inverse of `planes`."""
    return maps.permute(0, 2, 3, 1)


def copied(original: T) -> T:
    """A deep copy whose modules' hooks and lambdas act on the copy, and not on the original."""
    memo: dict[int, Any] = {}
    result = copy.deepcopy(original, memo)

    def moved(cell: CellType) -> CellType:
        known = cell != CellType() and id(cell.cell_contents) in memo
        return CellType(memo[id(cell.cell_contents)]) if known else cell

    for part in (each for each in memo.values() if isinstance(each, nn.Module)):
        tables: Any = vars(part), part._forward_hooks, part._forward_pre_hooks
        for table, key, old in [(t, *item) for t in tables for item in t.items()]:
            if isinstance(old, FunctionType) and old.__closure__:
                cells = tuple(map(moved, old.__closure__))
                new = FunctionType(old.__code__, old.__globals__, None, old.__defaults__, cells)
                new.__kwdefaults__, new.__dict__ = old.__kwdefaults__, old.__dict__
                table[key] = new
    return result


class Call(NamedTuple):
    arguments: tuple[Any, ...]
    result: Any
    times: int  # that the module has been called


@contextmanager
def recorded(modules: Mapping[str, nn.Module | None]) -> Iterator[dict[str, Call]]:
    """Gives the last call of each module that is not None, under the same name."""
    calls: dict[str, Call] = {}

    def record(name: str, _module: nn.Module, arguments: Any, result: Any) -> None:
        calls[name] = Call(arguments, result, calls[name].times + 1 if name in calls else 1)

    with ExitStack() as hooks:
        for name, module in modules.items():
            if module is not None:
                hooks.enter_context(module.register_forward_hook(partial(record, name)))
        yield calls


def conv(in_width: int, out_width: int, size: int, stride: int = 1, groups: int = 1) -> nn.Conv2d:
    if groups < 1 or in_width % groups or out_width % groups:
        raise Error(f"groups is {groups}, which must divide the widths {in_width} and {out_width}")
    return nn.Conv2d(in_width, out_width, size, stride, size // 2, groups=groups, bias=False)


class ConvNorm(nn.Sequential):
    """Convolution, BatchNorm and, if `activate`, ReLU."""

    def __init__(
        self,
        in_width: int,
        out_width: int,
        size: int,
        stride: int = 1,
        groups: int = 1,
        activate: bool = True,
    ) -> None:
        super().__init__(conv(in_width, out_width, size, stride, groups), nn.BatchNorm2d(out_width))
        if activate:
            self.append(nn.ReLU(inplace=True))


class Residual(nn.Module):
    """A 3x3 convolution in `groups`, then an ungrouped one of `second_size`, added to the input."""

    def __init__(self, width: int, second_size: int, groups: int = 1) -> None:
        super().__init__()
        self.first = ConvNorm(width, width, 3, groups=groups)
        self.second, self.norm = conv(width, width, second_size), nn.BatchNorm2d(width)
        nn.init.constant_(self.norm.weight, _RESIDUAL_GAIN)

    def forward(self, maps: Tensor) -> Tensor:
        return torch.relu_(maps + self.norm(self.second(self.first(maps))))


class OutputConv(nn.Conv2d):
    """A 1x1 convolution that starts near `bias`. Inside, it has a multiple of 8 outputs."""

    def __init__(self, in_width: int, biases: list[float]) -> None:
        super().__init__(in_width, len(biases) + -len(biases) % 8, 1)
        self.used = len(biases)
        nn.init.normal_(self.weight, std=0.01)
        self.bias = nn.Parameter(torch.tensor(biases + [0.0] * (-len(biases) % 8)))

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input)[:, : self.used]


class EnlargedSum(nn.Module):
    """A map plus one of half its size, rounded up, which is enlarged by nearest neighbours."""

    def forward(self, fine: Tensor, coarse: Tensor) -> Tensor:
        with torch.autocast(coarse.device.type, enabled=False):  # which would work in float32
            enlarged: Tensor = functional.interpolate(coarse, fine.shape[2:])
        return fine + enlarged


def resized(maps: Tensor, shape: Sequence[int]) -> Tensor:
    """Maps (B, C, h, w) over the same ground in `shape` cells, bilinearly."""
    if tuple(map(int, maps.shape[2:])) == tuple(shape):
        return maps
    with torch.autocast(maps.device.type, enabled=False):  # which would work in float32
        result: Tensor = functional.interpolate(maps, tuple(shape), mode="bilinear")
    return result


def joined(*maps: Tensor) -> Tensor:
    """Maps (B or 1, C, h, w) side by side, in the type of the first."""
    first = maps[0]
    rows = [each.to(first.dtype).expand(len(first), -1, -1, -1).movedim(1, -1) for each in maps]
    return torch.cat(rows, dim=-1).movedim(-1, 1)


def normalised(
    weight: Tensor, norm: nn.BatchNorm2d, bias: Tensor | float = 0.0
) -> tuple[Tensor, Tensor]:
    """The float64 weight and bias of a convolution and its BatchNorm in one."""
    assert norm.running_mean is not None
    assert norm.running_var is not None
    gain = norm.weight.double() / (norm.running_var.double() + norm.eps).sqrt()
    shift = (bias - norm.running_mean.double()) * gain + norm.bias.double()
    return weight.double() * gain[:, None, None, None], shift


def channels_last(maps: Tensor) -> Tensor:
    return maps.contiguous(memory_format=torch.channels_last)
