"""Importing, checking and fitting the calibration of a rig."""

from fastbev.calibration.importing import import_rig

__all__ = ["import_rig"]
