"""Objects that turn raw frames into results."""

from fastbev.runtime.surround import SurroundView

__all__ = ["SurroundView"]
