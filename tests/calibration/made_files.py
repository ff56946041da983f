"""Small calibration files for the importers' tests."""

import json
from pathlib import Path

import yaml

from fastbev.geometry import pose

TAPE = (1, 0, 1.5, 0, 10, 0)
D = (-0.2, 0.05, 0.001, -0.002, 0.01)
INFO = """\
image_width: 640
image_height: 480
camera_name: front
camera_matrix: {rows: 3, cols: 3, data: [500, 0, 320, 0, 510, 240, 0, 0, 1]}
distortion_model: plumb_bob
distortion_coefficients: {rows: 1, cols: 5, data: [-0.2, 0.05, 0.001, -0.002, 0.01]}
rectification_matrix: {rows: 3, cols: 3, data: [0.8, 0, 0.6, 0, 1, 0, -0.6, 0, 0.8]}
projection_matrix: {rows: 3, cols: 4, data: [400, 0, 300, 0, 0, 400, 200, 0, 0, 0, 1, 0]}
"""


def write(name, contents):
    path = Path(name)
    path.parent.mkdir(exist_ok=True)
    dump = json.dumps if path.suffix == ".json" else yaml.safe_dump
    path.write_bytes((contents if isinstance(contents, str) else dump(contents)).encode())
    return path


def chain_camera(model="pinhole", first=(), distortion="radtan", **more):
    return {
        "camera_model": model,
        "intrinsics": [*first, 500, 510, 320, 240],
        "distortion_model": distortion,
        "distortion_coeffs": [] if distortion == "none" else list(D[:4]),
        "resolution": [640, 480],
        **more,
    }


def chain(name="chain.yaml", count=2):
    """Each camera is 0.2 m to the right of the one before."""
    step = {"T_cn_cnm1": pose((-0.2, 0, 0)).tolist()}
    return write(name, {f"cam{n}": chain_camera(**(step if n else {})) for n in range(count)})
