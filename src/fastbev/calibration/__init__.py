"""Importing, checking and fitting the calibration of a rig."""

from fastbev.calibration.check import RigCheck, check_rig
from fastbev.calibration.importing import import_rig
from fastbev.calibration.seams import Seam, measure_seams

__all__ = ["RigCheck", "Seam", "check_rig", "import_rig", "measure_seams"]
