"""Float64 twins of the kernels: their specification and their test oracle.

A twin works from a rig and a grid and never sees a Plan, so faults in planning show too.
"""

from fastbev.ops.twins.projection import picture, project, project_backward
from fastbev.ops.twins.sampling import Samples, Taps, ambiguous, samples, taps

__all__ = [
    "Samples",
    "Taps",
    "ambiguous",
    "picture",
    "project",
    "project_backward",
    "samples",
    "taps",
]
