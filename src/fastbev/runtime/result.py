"""What a pipeline finds in one frame, and libfastbev's tracker, which gives boxes an identity."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal, NoReturn

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fastbev import _native
from fastbev.errors import Error
from fastbev.geometry import Rig, checks
from fastbev.geometry.boxes import BOX_VALUES
from fastbev.runtime import frames
from fastbev.runtime.bundle import Bundle

_MOST_BOXES = 4096
_LAST_ROW = np.eye(4)[3:]
# fastbev_track, under the names and in the order of Tracks.
_RECORD = np.dtype(
    [
        ("ids", np.int64),
        ("boxes", np.float32, BOX_VALUES),
        ("scores", np.float32),
        ("labels", np.int32),
        ("coasting", np.int32),
        ("ages", np.float32),
        ("unseen", np.float32),
        ("position_sigma", np.float32),
        ("velocity_sigma", np.float32),
    ]
)

# With their bits in fastbev_pipeline.h.
EVENTS = {
    "camera_lost": 1,
    "bad_pose": 2,
    "bad_can": 4,
    "time_gap": 8,
    "time_backward": 16,
    "pose_jump": 32,
    "no_history": 256,
    "bad_stamp": 512,
}
BLIND, SEEN, LOST = 0, 1, 255


@dataclass(frozen=True, eq=False)
class Tracks:
    """A frame's T tracks: that of each of its boxes, in their order, and then those that coast."""

    ids: NDArray[np.int64]
    boxes: NDArray[np.float32]  # (T, 9) in the ego frame, with x, y, vx and vy smoothed
    scores: NDArray[np.float32]  # running means of the boxes'
    labels: NDArray[np.int32]
    coasting: NDArray[np.bool_]  # it has no box in this frame, and is predicted
    ages: NDArray[np.float32]  # seconds since its first box
    unseen: NDArray[np.float32]  # seconds since its last
    position_sigma: NDArray[np.float32]  # metres along either axis
    velocity_sigma: NDArray[np.float32]  # m/s

    @staticmethod
    def of(records: bytes | bytearray = b"") -> Tracks:
        table = np.frombuffer(records, _RECORD)
        columns = {name: table[name].copy() for name in _RECORD.names or ()}
        return Tracks(**columns | {"coasting": table["coasting"] != 0})

    def __len__(self) -> int:
        return len(self.ids)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tracks, tuple(getattr(self, name) for name in _RECORD.names or ())

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            # A pipeline's are only worked out when they are first read.
            if name in _RECORD.names and (lazy := vars(self).get("_lazy")):
                vars(self).update(vars(Tracks.of(lazy.records())))
                vars(self).pop("_lazy", None)
            return object.__getattribute__(self, name)


class Tracker:
    """What every pipeline runs on its boxes, for boxes from elsewhere."""

    def __init__(self, max_boxes: int = 500) -> None:
        self._native = _native.Tracker.open(checks.whole("max_boxes", max_boxes, 1, _MOST_BOXES))

    def step(
        self,
        boxes: ArrayLike,
        scores: ArrayLike,
        labels: ArrayLike,
        world_from_ego: ArrayLike,
        stamp_ns: int,
    ) -> Tracks:
        """`boxes` are (K, 9) in the ego frame, with NaN for a velocity that is not known."""
        rows, kinds = checks.floats("boxes", boxes), checks.floats("labels", labels)
        if rows.shape != (0,) and rows.shape[1:] != (BOX_VALUES,):
            raise Error(f"boxes has shape {rows.shape}, expected (K, {BOX_VALUES})")
        if (checks.finite("labels", kinds, (len(rows),), limit=2**31 - 1) % 1).any():
            raise Error(f"labels is {checks.shown(labels)}, expected whole numbers")
        with np.errstate(over="ignore"):  # the library refuses what becomes infinite
            rows32 = np.ascontiguousarray(rows, np.float32)
        found = self._native.step(
            rows32,
            checks.finite("scores", scores, (len(rows),)).astype(np.float32),
            kinds.astype(np.int32),
            frames.transform("world_from_ego", world_from_ego),
            frames.stamp(stamp_ns),
        )
        return Tracks.of(found)

    def reset(self) -> None:
        """Forgets every track, and counts ids from 0 again."""
        self._native.reset()

    def __reduce__(self) -> NoReturn:
        raise Error("a tracker cannot be copied or pickled: make another")


@dataclass(frozen=True, eq=False)
class Result:
    """One frame's boxes, tracks, map and status.

    It owns its arrays, so later frames do not change it.
    """

    stamp_ns: int
    boxes: NDArray[np.float32]  # (K, 9) in the ego frame
    scores: NDArray[np.float32]  # (K,) falling
    labels: NDArray[np.int32]  # (K,) indices into the bundle's classes
    segmentation: NDArray[np.uint8]  # (map classes, Y, X) of 0, 1 or LOST
    sight: NDArray[np.uint8]  # (Y, X) of BLIND, SEEN or LOST
    status: Literal["ok", "degraded"]
    message: str  # what a degraded frame lacks
    events: tuple[str, ...]
    cameras: tuple[str, ...]  # whose images were used
    history_age: float  # seconds; 0 if there was none, and velocities then mean nothing
    milliseconds: dict[str, float]  # by stage; empty without timers
    tiles_computed: int = 0
    tile_count: int = 0  # 0 if the bundle has no reuse
    work_share: float = 1.0  # the multiply-adds run in decoder and heads, over the full graph's
    warning: str = ""  # the bundle's, such as that its model knows only the simulator
    outputs: dict[str, NDArray[Any]] = field(default_factory=dict)  # as the module gave them
    tracked: Tracks = field(default_factory=Tracks.of)  # each box's, then those that coast
    world_from_ego: NDArray[np.float64] | None = None  # (4, 4) as given; None if it was bad
    probabilities: NDArray[np.float32] | None = None  # on request: as the map, with NaN for LOST

    @property
    def tracks(self) -> NDArray[np.int64]:
        """(K,): the id of each box's track."""
        return self.tracked.ids[: len(self.boxes)]

    @property
    def seen(self) -> NDArray[np.bool_]:
        """(Y, X): the cells that a working camera sees."""
        return np.asarray(self.sight == SEEN)

    @property
    def lost(self) -> NDArray[np.bool_]:
        """(Y, X): the cells that only a failed camera would see. Nothing is known of them."""
        return np.asarray(self.sight == LOST)


class ResultReader:
    """Makes results of what the native pipeline copies out."""

    def __init__(self, bundle: Bundle, rig: Rig) -> None:
        self._stages, self._cameras = bundle.stages, rig.names
        self._warning, self._outputs = bundle.warning, bundle.outputs.items()
        cells = bundle.grid.shape[1:] if bundle.manifest.get("grid") else (0, 0)
        self._shape = len(bundle.map_classes), *cells

    def __call__(self, fields: tuple[Any, ...]) -> Result:
        message, stamp, boxes, scores, labels, layers, sight, cameras, events, *rest = fields
        age, times, tiles_computed, tile_count, work_share, outputs, tracks, pose, chances = rest
        tracked = object.__new__(Tracks)
        vars(tracked)["_lazy"] = tracks
        return Result(
            stamp,
            np.frombuffer(boxes, np.float32).reshape(-1, BOX_VALUES),
            np.frombuffer(scores, np.float32),
            np.frombuffer(labels, np.int32),
            np.frombuffer(layers, np.uint8).reshape(self._shape),
            np.frombuffer(sight, np.uint8).reshape(self._shape[1:]),
            "ok" if message is None else "degraded",
            message or "",
            tuple(name for name, bit in EVENTS.items() if events & bit),
            tuple(name for place, name in enumerate(self._cameras) if cameras >> place & 1),
            age,
            dict(zip(self._stages, np.frombuffer(times, np.float32).tolist(), strict=False)),
            tiles_computed,
            tile_count,
            work_share,
            self._warning,
            {
                name: np.frombuffer(values, dtype).reshape(shape)
                for (name, (dtype, shape)), values in zip(self._outputs, outputs, strict=True)
            },
            tracked,
            None if events & EVENTS["bad_pose"] else np.concatenate([pose, _LAST_ROW]),
            np.frombuffer(chances, np.float32).reshape(self._shape) if chances else None,
        )
