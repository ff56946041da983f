"""Equivalent ways to run a unit. Which is quickest depends on the device and the shapes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from fastbev.nn.layers import channels_last

Form = Callable[..., Tensor]  # of the maps, and then any residual
_ALIGNED = 8  # channels; matrix units want a multiple of this


class _Conv(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    stride: Any
    padding: Any
    dilation: Any
    groups: int
    relu: bool


def unit_forms(unit: Any, maps: Tensor, out: Tensor | None = None) -> dict[str, Form]:
    """Of anything with a Conv2d's attributes and `relu`, for inputs like `maps`.

    The plain form is first. Some write their result into `out`.
    """
    settings = unit.stride, unit.padding, unit.dilation, unit.groups, unit.relu
    conv = _Conv(channels_last(unit.weight), unit.bias, *settings)
    forms = dict(_kernels(conv, out))
    if conv.groups > 1:
        conv = _dense(conv)
        forms |= {f"dense, {name}": kernel for name, kernel in _kernels(conv, out)}
    for prefix, changed, wrap in _rewrites(conv, maps):
        forms |= {f"{prefix}, {name}": partial(wrap, kernel) for name, kernel in _kernels(changed)}
    return forms


def sum_forms(fine: Tensor, coarse: Tensor) -> dict[str, Form]:
    """Of `fine` plus `coarse` with each cell doubled both ways, for inputs like these."""
    batch, _, rows, columns = coarse.shape
    cells = torch.arange(batch * rows * columns, device=fine.device).view(batch, rows, columns)
    cells = cells.repeat_interleave(2, 1).repeat_interleave(2, 2)
    index = cells[:, : fine.shape[2], : fine.shape[3]].flatten()
    forms: dict[str, Form] = {"gathered": partial(_gathered_sum, index)}
    if fine.shape[2:] == (2 * rows, 2 * columns):
        forms["broadcast"] = _broadcast_sum
    return forms


def _kernels(conv: _Conv, out: Tensor | None = None) -> Iterator[tuple[str, Form]]:
    yield "plain", partial(_plain, conv)
    if conv.relu and conv.weight.is_cuda:
        yield "fused", partial(_fused, conv)
    pointwise = (*conv.weight.shape[2:], *conv.padding, conv.groups) == (1, 1, 0, 0, 1)
    if pointwise:
        yield "matrix", partial(_matrix, conv, conv.weight.flatten(1).contiguous().mT, out)


def _plain(conv: _Conv, maps: Tensor, residual: Tensor | None = None) -> Tensor:
    return _finished(functional.conv2d(maps, *conv[:-1]), residual, conv.relu)


def _fused(conv: _Conv, maps: Tensor, residual: Tensor | None = None) -> Tensor:
    if residual is None:
        return torch.cudnn_convolution_relu(maps, *conv[:-1])
    return torch.cudnn_convolution_add_relu(maps, conv.weight, residual, 1.0, *conv[1:-1])


def _matrix(
    conv: _Conv, weight: Tensor, out: Tensor | None, maps: Tensor, residual: Tensor | None = None
) -> Tensor:
    picked = _pixels(maps[:, :, :: conv.stride[0], :: conv.stride[1]])
    rows, into, relu = picked.flatten(0, 2), None if out is None else _rows(out), conv.relu
    if conv.bias is None and residual is None:
        result = torch.mm(rows, weight, out=into)
    elif conv.bias is None and residual is not None:
        result, residual = torch.addmm(_rows(residual), rows, weight, out=into), None
    elif conv.bias is not None and relu and residual is None:
        result, relu = torch._addmm_activation(conv.bias, rows, weight, out=into), False
    else:
        assert conv.bias is not None
        result = torch.addmm(conv.bias, rows, weight, out=into)
    return _finished(_planes(result.view(*picked.shape[:3], -1)), residual, relu)


def _finished(maps: Tensor, residual: Tensor | None, relu: bool) -> Tensor:
    if residual is not None:
        maps = maps.add_(residual)
    return maps.relu_() if relu else maps


def _planes(maps: Tensor) -> Tensor:
    return maps.permute(0, 3, 1, 2)


def _pixels(maps: Tensor) -> Tensor:
    return maps.permute(0, 2, 3, 1)


def _rows(maps: Tensor) -> Tensor:
    return _pixels(maps).flatten(0, 2)


def _dense(conv: _Conv) -> _Conv:
    """More arithmetic, but narrow groups leave matrix units idle."""
    outputs, width = len(conv.weight) // conv.groups, conv.weight.shape[1]
    weight = conv.weight.new_zeros(len(conv.weight), width * conv.groups, *conv.weight.shape[2:])
    for group, part in enumerate(conv.weight.split(outputs)):  # type: ignore[no-untyped-call]
        weight.narrow(0, group * outputs, outputs).narrow(1, group * width, width).copy_(part)
    return conv._replace(weight=channels_last(weight), groups=1)


def _rewrites(conv: _Conv, maps: Tensor) -> Iterator[tuple[str, _Conv, Form]]:
    """Ungrouped convolutions with aligned channels, and what makes each stand for `conv`."""
    (outputs, inputs, size, across), (batch, _, rows, columns) = conv.weight.shape, maps.shape
    if outputs % _ALIGNED:
        spare = -outputs % _ALIGNED
        weight = channels_last(functional.pad(conv.weight, (0, 0) * 3 + (0, spare)))
        bias = None if conv.bias is None else functional.pad(conv.bias, (0, spare))
        wider = conv._replace(weight=weight, bias=bias)
        yield "padded outputs", wider, partial(_trimmed, outputs)
    if inputs >= _ALIGNED:
        return
    for width in (each for each in (_ALIGNED // 2, _ALIGNED) if each > inputs):
        weight = channels_last(functional.pad(conv.weight, (0, 0, 0, 0, 0, width - inputs)))
        padded = maps.new_zeros(batch, rows, columns, width)
        yield f"{width} inputs", conv._replace(weight=weight), partial(_padded, padded)
    halving = (*conv.stride, *conv.dilation, *conv.padding) == (2, 2, 1, 1, size // 2, size // 2)
    if halving and size == across and size % 2 and not (rows % 2 or columns % 2):
        yield "space to depth", *_space_to_depth(conv, maps)


def _trimmed(outputs: int, kernel: Form, maps: Tensor, *residual: Tensor) -> Tensor:
    spare = (0, 0, 0, 0, 0, -outputs % _ALIGNED)
    return kernel(maps, *(functional.pad(each, spare) for each in residual))[:, :outputs]


def _padded(padded: Tensor, kernel: Form, maps: Tensor, *residual: Tensor) -> Tensor:
    padded[..., : maps.shape[1]].copy_(_pixels(maps))
    return kernel(_planes(padded), *residual)


def _space_to_depth(conv: _Conv, maps: Tensor) -> tuple[_Conv, Form]:
    """A stride of 2 over pixels is a stride of 1 over blocks of 2 x 2 pixels."""
    (outputs, inputs, size, _), (batch, _, rows, columns) = conv.weight.shape, maps.shape
    taps, lead, used = size // 2 + 1, (size // 2 + 1) // 2, 4 * inputs
    before = 2 * lead - size // 2
    weight = functional.pad(conv.weight, (before, 1 - before) * 2)
    weight = weight.reshape(outputs, inputs, taps, 2, taps, 2).permute(0, 2, 4, 3, 5, 1).flatten(3)
    weight = channels_last(_planes(functional.pad(weight, (0, -used % _ALIGNED))))
    # Its border is the convolution's padding, which is uneven.
    blocks = maps.new_zeros(batch, rows // 2 + taps - 1, columns // 2 + taps - 1, weight.shape[1])
    inside = blocks[:, lead : lead + rows // 2, lead : lead + columns // 2, :used]
    inside = torch.unflatten(inside, 3, (2, -1))

    def run(kernel: Form, maps: Tensor, *residual: Tensor) -> Tensor:
        inside.copy_(_pixels(maps).reshape(batch, rows // 2, 2, columns // 2, -1).transpose(2, 3))
        return kernel(_planes(blocks), *residual)

    return conv._replace(weight=weight, stride=(1, 1), padding=(0, 0)), run


def _gathered_sum(index: Tensor, fine: Tensor, coarse: Tensor) -> Tensor:
    return _planes(_rows(coarse).index_select(0, index).view(_pixels(fine).shape)).add_(fine)


def _broadcast_sum(fine: Tensor, coarse: Tensor) -> Tensor:
    batch, channels, rows, columns = coarse.shape
    blocks = _pixels(fine).reshape(batch, rows, 2, columns, 2, channels)
    return _planes((blocks + _pixels(coarse)[:, :, None, :, None]).reshape(_pixels(fine).shape))
