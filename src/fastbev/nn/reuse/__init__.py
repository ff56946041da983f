"""Temporal reuse: the graphs and settings that let a pipeline skip tiles that did not change."""

from fastbev.nn.reuse.adaptation import Costs, Reuse
from fastbev.nn.reuse.probe import Probe, fit_probe
from fastbev.nn.reuse.settings import ReuseSettings

__all__ = ["Costs", "Probe", "Reuse", "ReuseSettings", "fit_probe"]
