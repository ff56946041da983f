"""Raw frames to boxes and a map, by libfastbev's pipeline."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property
from typing import Any, Literal, NoReturn, TypeVar

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastbev import _native
from fastbev.errors import Error
from fastbev.files import PathLike
from fastbev.geometry import Rig, checks
from fastbev.ops.native import HOST, device_index
from fastbev.runtime import frames
from fastbev.runtime.bundle import Bundle, c_text
from fastbev.runtime.engine import Engine, LoadedGraphs
from fastbev.runtime.frames import Images, Poses, pinned_array
from fastbev.runtime.result import Result, ResultReader

T = TypeVar("T")


class Pipeline:
    """One stream of frames through a bundle. One thread at a time may use it.

    device: "cpu", "cuda" or "cuda:N".
    engine: what runs the graphs; by default the native one on a GPU, or else ONNX Runtime.
    rig: the actual cameras, if not the bundle's. `any_rig` accepts one unlike that of training.
    min_score: boxes that score this or less are left out.
    history_frames: how many earlier frames are kept, within the model's history time.
    probabilities: fill each result's `probabilities`, of the map.
    timers: fill each result's `milliseconds`.
    cuda_graph: replay any engine from a CUDA graph, as the native one always is.
    stream: a torch stream or a cudaStream_t's address. By default the pipeline makes its own.
    device_images: no image will be on the host, so keep no room for uploads.
    reuse: if the bundle reuses, False runs the full graph, and "all_tiles" the tile graph on all.
        The native engine is quicker without it, and reuses only with "always".
    reuse_threshold_scale, reuse_max_age: a factor on the bundle's thresholds, and another age.
    """

    _handle: _native.Pipeline | None = None

    def __init__(
        self,
        bundle: Bundle | PathLike,
        device: str = "cpu",
        *,
        engine: Engine | None = None,
        rig: Rig | None = None,
        any_rig: bool = False,
        min_score: float = 0.0,
        history_frames: int = 16,
        probabilities: bool = False,
        timers: bool = False,
        cuda_graph: bool = False,
        stream: Any = None,
        device_images: bool = False,
        reuse: bool | Literal["all_tiles", "always"] = True,
        reuse_threshold_scale: float = 1.0,
        reuse_max_age: float | None = None,
    ) -> None:
        self._lock = threading.Lock()
        self._index = index = device_index(device)
        self.bundle = bundle if isinstance(bundle, Bundle) else Bundle.open(bundle)
        self.device = str(device)
        self.engine = self.bundle.default_engine(device) if engine is None else engine
        self._rig = self.bundle.rig if rig is None else _required_rig(rig)
        self._read = ResultReader(self.bundle, self._rig)
        self._graphs = LoadedGraphs(self.engine, self.bundle)
        self._ready = None if index == HOST else _native.Event(index)
        self._stream_owner = _native.Stream(index) if stream is None and index != HOST else stream
        self.stream = 0 if index == HOST else _address_of(self._stream_owner)
        self._handle = _native.Pipeline(
            self.bundle.native,
            self._graphs,
            rig,
            index,
            self.stream,
            bool(any_rig),
            checks.number("min_score", min_score),
            checks.whole("history_frames", history_frames, 4, 128),
            bool(timers),
            bool(cuda_graph),
            bool(device_images),
            _reuse_options(reuse, reuse_threshold_scale, reuse_max_age),
        )
        if probabilities:
            self._handle.keep_probabilities()

    @classmethod
    def load(cls, bundle: Bundle | PathLike, device: str = "cpu", **options: Any) -> Pipeline:
        """From a bundle, its path, or "demo". The class describes the options."""
        return cls(bundle, device, **options)

    @property
    def rig(self) -> Rig:
        return self._rig

    @property
    def arena_bytes(self) -> int:
        """The memory laid out on the device, without the engine's own."""
        return int(self._alone(lambda native: native.arena_bytes))

    def step(
        self,
        images: Images,
        world_from_ego: ArrayLike,
        stamp_ns: int,
        *,
        can: ArrayLike | None = None,
        ego_from_camera: Poses | None = None,
        negative_quaternion: bool = False,
    ) -> Result:
        """One frame. One that lacks something is degraded, and one that cannot be used raises.

        images: by camera, an (H, W, 3) RGB array or tensor, an Image, or None for no frame.
        world_from_ego: 4x4.
        can: for BEVFormer, nine numbers: acceleration, rotation rate and velocity.
        ego_from_camera: where the cameras were when they fired, by name or as (N, 4, 4).
        negative_quaternion: for BEVFormer, whether w of the pose's quaternion is negative.
        """
        motion = world_from_ego, stamp_ns, can, ego_from_camera, negative_quaternion
        return self._read(self._alone(self._send, _native.Pipeline.step, images, *motion))

    def submit(
        self,
        images: Images,
        world_from_ego: ArrayLike,
        stamp_ns: int,
        *,
        can: ArrayLike | None = None,
        ego_from_camera: Poses | None = None,
        negative_quaternion: bool = False,
    ) -> None:
        """Queues a frame, of which two may be in flight. Leave its images alone until `collect`."""
        motion = world_from_ego, stamp_ns, can, ego_from_camera, negative_quaternion
        self._alone(self._send, _native.Pipeline.submit, images, *motion)

    def collect(self) -> Result:
        """Waits for the oldest frame in flight."""
        return self._read(self._alone(_native.Pipeline.collect))

    def reset(self) -> None:
        """Forgets earlier frames: the next one gets the result of a fresh pipeline."""
        self._alone(_native.Pipeline.reset)

    def set_rig(self, rig: Rig) -> None:
        """New calibration for the same cameras. A refused rig leaves the old one in use."""
        self._alone(_native.Pipeline.set_rig, _required_rig(rig))
        self._rig, self._read = rig, ResultReader(self.bundle, rig)

    def tensor(self, name: str) -> NDArray[Any]:
        """A copy of one of the manifest's tensors, as the latest frame leaves it."""
        key = c_text(name)
        spec = self._tensors.get(name, {"shape": [1], "dtype": "int32"})  # libfastbev refuses it
        values = np.empty([int(side) for side in spec["shape"]], spec["dtype"])
        self._alone(_native.Pipeline.read, key, values)
        return values

    @cached_property
    def _tensors(self) -> dict[str, Any]:
        return dict(self.bundle.manifest["tensors"])

    def pinned(self, shape: Sequence[int]) -> NDArray[np.uint8]:
        """An image's memory, whose upload can overlap the frame before. On the CPU, any memory."""
        if not isinstance(shape, Iterable):
            raise Error(f"shape is {checks.shown(shape)}, expected one such as (H, W, 3)")
        sides = tuple(checks.whole("a side of shape", side, 1, 2**31) for side in shape)
        return (
            np.empty(sides, np.uint8) if self._index == HOST else pinned_array(self._index, sides)
        )

    def close(self) -> None:
        """Waits for the frames in flight and frees the memory. Closing again does nothing."""
        if self._handle is not None:
            self._alone(self._close)

    def __enter__(self) -> Pipeline:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __del__(self) -> None:
        # Queued work needs the engine and the stream, which must not go first.
        if self._handle is not None:
            self._handle.close()

    def __reduce__(self) -> NoReturn:
        raise Error("a pipeline cannot be copied or pickled: load another from the same bundle")

    def _alone(self, work: Callable[..., T], *arguments: Any) -> T:
        if self._lock.locked():
            raise Error("the pipeline is in use by another call: give each thread its own")
        with self._lock:
            if self._handle is None:
                raise Error("the pipeline is closed")
            return work(self._handle, *arguments)

    def _close(self, native: _native.Pipeline) -> None:
        self._handle = None
        native.close()
        self._graphs.runs.clear()

    def _send(
        self,
        native: _native.Pipeline,
        method: Callable[..., T],
        images: Images,
        world_from_ego: ArrayLike,
        stamp_ns: int,
        can: ArrayLike | None,
        ego_from_camera: Poses | None,
        negative_quaternion: bool,
    ) -> T:
        described, owners, writer = frames.described(images, self._rig, self._index)
        ready = 0
        if self._ready is not None and writer not in (None, self.stream):
            ready = self._ready.record(writer)
        fields = (
            described,
            frames.stamp(stamp_ns),
            frames.transform("world_from_ego", world_from_ego).copy(),  # for the result
            None if ego_from_camera is None else frames.camera_poses(ego_from_camera, self._rig),
            None if can is None else frames.readings(can),
            bool(negative_quaternion),
            ready,
            owners,
        )
        return method(native, fields)


def _reuse_options(reuse: object, scale: float, max_age: float | None) -> tuple[int, float, float]:
    modes = True, False, "all_tiles", "always"  # in the order of fastbev_pipeline.h
    if not isinstance(reuse, bool | str) or reuse not in modes:
        raise Error(f"reuse is {checks.shown(reuse)}, expected a boolean, 'always' or 'all_tiles'")
    return (
        modes.index(reuse),
        checks.positive("reuse_threshold_scale", scale),
        0.0 if max_age is None else checks.positive("reuse_max_age", max_age),
    )


def _required_rig(rig: Rig) -> Rig:
    if not isinstance(rig, Rig):
        raise Error(f"rig is of type {type(rig).__name__}, expected a Rig")
    return rig


def _address_of(stream: Any) -> int:
    address = stream.address if isinstance(stream, _native.Stream) else stream
    address = getattr(address, "cuda_stream", address)
    if not isinstance(address, int) or not 0 <= address < 2**64:
        raise Error(f"stream is {checks.shown(stream)}, expected a torch stream or an address")
    return address
