"""Symmetric INT8 on a model's deployed units. docs/int8.md describes it."""

from fastbev.nn.quant.calibration import calibrate
from fastbev.nn.quant.kinds import quantise
from fastbev.nn.quant.model import Int8Model
from fastbev.nn.quant.selection import keep_in_float, sensitivity

__all__ = ["Int8Model", "calibrate", "keep_in_float", "quantise", "sensitivity"]
