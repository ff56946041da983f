"""A driving simulator in PyTorch: labelled images for any rig, made on the device."""

from fastbev.simulate.dataset import SimulatedDrives
from fastbev.simulate.kinds import CLASSES, MAP_CLASSES
from fastbev.simulate.scene import DRIVE_SECONDS, FIRST_SCORING_SEED
from fastbev.simulate.simulator import MAX_OBJECTS, Clips, Simulator
from fastbev.simulate.traffic_log import TrafficLog

__all__ = [
    "CLASSES",
    "DRIVE_SECONDS",
    "FIRST_SCORING_SEED",
    "MAP_CLASSES",
    "MAX_OBJECTS",
    "Clips",
    "SimulatedDrives",
    "Simulator",
    "TrafficLog",
]
