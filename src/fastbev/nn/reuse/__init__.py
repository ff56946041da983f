"""Temporal reuse: the graphs and settings that let a pipeline skip tiles that did not change."""

from fastbev.nn.reuse.adaptation import Costs, Reuse, costs_of, restored
from fastbev.nn.reuse.probe import Probe, fit_probe
from fastbev.nn.reuse.settings import ReuseSettings
from fastbev.nn.reuse.tiles import HALO, TileGraph

__all__ = [
    "HALO",
    "Costs",
    "Probe",
    "Reuse",
    "ReuseSettings",
    "TileGraph",
    "costs_of",
    "fit_probe",
    "restored",
]
