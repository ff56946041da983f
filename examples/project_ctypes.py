"""Call the two-call C form through ctypes, on the camera of project.c."""

import ctypes

import numpy as np

import fastbev

floats = np.ctypeslib.ndpointer(np.float32, flags="C_CONTIGUOUS")
library = ctypes.CDLL(str(fastbev.library_path()))
library.fastbev_init.argtypes = [floats]
library.fastbev_project.argtypes = [floats, floats] + [ctypes.c_int] * 6
library.fastbev_last_error.restype = ctypes.c_char_p


def check(status: int) -> None:
    if status != 0:
        raise RuntimeError(library.fastbev_last_error().decode())


# Each pixel holds its own row and column, so the result shows where a cell was read from.
image = np.indices((720, 1280), np.float32)
bev = np.empty((2, 5, 21), np.float32)

pixel_from_ground = np.array([[640, -500, 0], [360, 0, 750], [1, 0, 0]])
ground_from_cell = np.array([[1, 0, -10], [0, 1, -2], [0, 0, 1]])
check(library.fastbev_init((pixel_from_ground @ ground_from_cell).astype(np.float32)))
check(library.fastbev_project(image, bev, 720, 1280, 2, 5, 21, 2))

row, column = bev[:, 4, 20]
print(f"10 m ahead and 2 m left reads row {row:.1f}, column {column:.1f}")
np.testing.assert_allclose([row, column], [435, 540], atol=1e-3)
