from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

# Address, dtype, device, shape, and strides in elements.
Tensor: TypeAlias = tuple[int, int, int, tuple[int, ...], tuple[int, ...]]

def version() -> str: ...
def cpu_kernels() -> str: ...
def cpu_threads() -> int: ...
def cuda_architectures() -> str: ...
def cuda_devices() -> list[tuple[str, int, int, int, int]]: ...
def copy_kernel(source: Tensor, destination: Tensor, stream: int, /) -> None: ...
def fingerprint(rig: object, grid: object, /) -> int: ...
def optics(rig: object, grid: object, /) -> list[list[float]]: ...
def rig_cells(rig: object, grid: object, frustum: list[float], cells: Tensor, /) -> None: ...
def live_cells(
    calibration: tuple[Any, ...],
    grid: list[float],
    frustum: list[float],
    cells: Tensor,
    stream: int,
    /,
) -> None: ...

# A description, the tensors and a stream.
_Operator: TypeAlias = Callable[[tuple[Any, ...], Sequence[Tensor | None], int], None]
# With a workspace's address and size before the stream. Gives 0, or the size that it lacked.
_WithWorkspace: TypeAlias = Callable[[tuple[Any, ...], Sequence[Tensor | None], int, int, int], int]

live_project: _Operator
live_seen: _Operator
warp: _Operator
warp_seen: _Operator
resample: _Operator
resample_positions_backward: _Operator
deform: _Operator
deform_points_backward: _Operator
splat_backward: _Operator
pool_dots: _Operator
live_project_backward: _WithWorkspace
live_calibration_backward: _WithWorkspace
warp_backward: _WithWorkspace
resample_backward: _WithWorkspace
deform_backward: _WithWorkspace
splat: _WithWorkspace
pool: _WithWorkspace

class SplatPlan:
    @staticmethod
    def build(cells: Tensor, heights: int, rows: int, columns: int, /) -> SplatPlan: ...

class Plan:
    cameras: int
    feature_shape: tuple[int, int]
    grid_shape: tuple[int, int, int]
    sampling: int
    overlap: int
    fingerprint: int
    checksum: int
    @staticmethod
    def build(
        rig: object, grid: object, rows: int, columns: int, sampling: int, overlap: int, /
    ) -> Plan: ...
    @staticmethod
    def from_samples(shape: list[int], samples: bytes, /) -> Plan: ...
    @staticmethod
    def load(path: bytes, /) -> Plan: ...
    @staticmethod
    def from_bytes(data: bytes, /) -> Plan: ...
    def save(self, path: bytes, /) -> None: ...
    def to_bytes(self) -> bytes: ...
    def seen(self, seen: NDArray[np.bool_], /) -> None: ...
    def project(self, features: Tensor, bev: Tensor, stream: int, /) -> None: ...
    def project_backward(self, bev: Tensor, features: Tensor, stream: int, /) -> None: ...

class View:
    @staticmethod
    def build(
        rig: object, grid: object, balance: bool, antialias: bool, color: tuple[int, ...], /
    ) -> View: ...
    def render(self, images: list[Tensor | None], picture: Tensor, stream: int, /) -> None: ...
    def seen(self, cameras: int, seen: NDArray[np.bool_], /) -> None: ...

class Memory:
    address: int
    def __init__(self, device: int, size: int, pinned: bool, /) -> None: ...

class Stream:
    address: int
    def __init__(self, device: int, /) -> None: ...
    def copy(self, destination: Memory, source: Memory, size: int, /) -> None: ...
    def synchronize(self) -> None: ...
