"""Cameras in, bird's-eye view out."""

from fastbev.errors import Error

__all__ = ["Error"]
