"""The workloads' cameras, and their calibration as arrays."""

from dataclasses import replace

import numpy as np
import torch

from fastbev.geometry import Rig, builtin_rig
from fastbev.geometry.checks import Floats
from fastbev.ops import Calibration


def bare_rig() -> Rig:
    """The built-in rig without its footprint, which the peers do not hide."""
    return Rig(replace(camera, footprint=None) for camera in builtin_rig())


def cropped_rig(top: int) -> Rig:
    """Resized and cropped to the peers' 704 x 256."""
    return bare_rig().map(lambda camera: camera.resize(704, 396).crop(0, top, 704, 256))


def intrinsics(rig: Rig) -> Floats:
    """(N, 3, 3), for ideal pinholes."""
    lenses = (camera.lens for camera in rig)
    return np.array([[[k.fx, 0, k.cx], [0, k.fy, k.cy], [0, 0, 1]] for k in lenses])


def poses(rig: Rig) -> Floats:
    return np.array([camera.ego_from_camera for camera in rig])


def calibration(rig: Rig, device: torch.device) -> Calibration:
    """In new tensors, as a data loader would hand it over."""
    matrices, placed = (torch.from_numpy(part(rig)).to(device) for part in (intrinsics, poses))
    return Calibration.from_poses(matrices, placed, (rig[0].height, rig[0].width))
