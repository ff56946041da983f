"""float16 at a bearable speed on processors that have no arithmetic for it."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

_PRODUCTS = {functional.conv2d, functional.linear, torch.bmm}


class WideProducts(TorchFunctionMode):
    """Works out float16 products in float32 and rounds the results, as a GPU does."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in _PRODUCTS or kwargs or not _is_half(args[0]):
            return func(*args, **(kwargs or {}))
        return func(*(each.float() if _is_half(each) else each for each in args)).half()


def _is_half(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.float16
