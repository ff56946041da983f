"""Where a call goes: straight to its kernel function, or through torch."""

from typing import Any

from fastbev.ops.native import is_tensor
from fastbev.ops.registry import Operator


def dispatch(operator: Operator, *arguments: Any, out: Any = None) -> Any:
    """Runs it as a torch operator if the first array is a tensor."""
    if is_tensor(arguments[0]):
        import fastbev.ops.torch_ops as torch_ops

        return torch_ops.call(operator.name, arguments, out)
    return operator.kernel(*arguments) if out is None else operator.kernel(*arguments, out)
