"""Which models have an INT8 form."""

from torch import nn

from fastbev.errors import Error
from fastbev.nn.conv_model import ConvModel
from fastbev.nn.quant.attention import Int8BEVFormer
from fastbev.nn.quant.conv import Int8ConvModel
from fastbev.nn.quant.model import Int8Model
from fastbev.nn.slim_heads import SlimHeads


def quantise(model: nn.Module) -> Int8Model:
    """A trainable float32 copy on the same device, in evaluation mode, for `calibrate`."""
    model = getattr(model, "_orig_mod", model)  # torch.compile's wrapper
    if not isinstance(model, SlimHeads):
        raise Error(
            f"this {type(model).__name__} has no INT8 form: expected a float model with slim heads"
        )
    quantised = Int8ConvModel(model) if isinstance(model, ConvModel) else Int8BEVFormer(model)
    return quantised.eval().requires_grad_()
