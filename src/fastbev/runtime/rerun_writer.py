"""Results as a Rerun recording. It only writes the file: no viewer starts, and nothing connects."""

import itertools
import os
import shutil
import threading
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import rerun as rr
import rerun.blueprint as rrb

from fastbev import files
from fastbev.calibration.mounts import mount
from fastbev.draw.boxes import MAP_COLORS, MAP_OPACITY, VELOCITY_SECONDS, class_color
from fastbev.errors import Error
from fastbev.geometry import Camera, Rig
from fastbev.geometry.checks import Floats
from fastbev.runtime.snapshots import Legend, Picturing, Snapshot, timed

_EGO = ["world", "ego"]
_LEVELS = {"ok": "INFO", "degraded": "WARN", "failed": "ERROR"}
_CHUNK_BYTES, _CHUNK_FRAMES = 8 << 20, 64
_COPY_BYTES = 1 << 20
_UNKNOWN_COLOR = (0, 0, 0, 110)
_LAYER_STEP = 0.01  # metres between the map's layers, which would flicker in one plane


def write_rerun(
    path: files.PathLike, snapshots: Iterable[Snapshot], legend: Legend, images: bool
) -> None:
    # Rerun keeps a record of each chunk until the end, and by default makes many each second.
    batching = rr.ChunkBatcherConfig(flush_tick=10**6, flush_num_bytes=_CHUNK_BYTES)
    stream = rr.RecordingStream("fastbev", recording_id=uuid.uuid4(), batcher_config=batching)
    if not rr.is_enabled(stream):
        raise Error("the variable RERUN switches Rerun's recordings off: unset it")
    rest = timed(snapshots)
    first = next(rest)
    with files.replacing(path) as partial, _pipe_to(partial) as (pipe, errors):
        try:
            stream.save(pipe, _layout(first[1].frame.rig, images))
            logger = _Logger(stream, legend, images)
            for number, (stamp, snapshot) in enumerate(itertools.chain([first], rest)):
                stream.set_time("frame", sequence=number)
                stream.set_time("time", timestamp=np.datetime64(stamp, "ns"))
                logger.log(snapshot)
                if number % _CHUNK_FRAMES == _CHUNK_FRAMES - 1:
                    stream.flush()
                if errors:
                    raise errors[0]
            stream.flush()
        finally:
            stream.disconnect()


@contextmanager
def _pipe_to(path: Path) -> Iterator[tuple[str, list[OSError]]]:
    """Fills a file on Rerun's behalf, since Rerun waits for ever once a write of its own fails."""
    reading, writing = os.pipe()
    errors: list[OSError] = []

    def copy() -> None:
        with open(reading, "rb") as source:
            try:
                with open(path, "wb") as file:
                    shutil.copyfileobj(source, file, _COPY_BYTES)
            except OSError as error:
                errors.append(error)
                while source.read(_COPY_BYTES):
                    pass

    thread = threading.Thread(target=copy, daemon=True)
    thread.start()
    try:
        yield f"/dev/fd/{writing}", errors
    finally:
        os.close(writing)
        thread.join()
        if errors:
            raise errors[0]


def _layout(rig: Rig, images: bool) -> rrb.Blueprint:
    """Each camera's view also holds the boxes, which the viewer then projects into it."""
    views: list[Any] = [rrb.Spatial3DView(name="world", origin="world/ego", contents="/world/**")]
    if images:
        cameras = [
            rrb.Spatial2DView(
                name=name,
                origin=rr.new_entity_path([*_EGO, "cameras", name]),
                contents=["$origin/**", "/world/ego/boxes"],
            )
            for name in rig.names
        ]
        views.append(rrb.Grid(*cameras))
    log = rrb.TextLogView(name="status", origin="status")
    return rrb.Blueprint(rrb.Vertical(rrb.Horizontal(*views), log, row_shares=[5, 1]))


class _Logger:
    def __init__(self, stream: rr.RecordingStream, legend: Legend, images: bool) -> None:
        self._stream, self._legend, self._images = stream, legend, images
        self._picturing = Picturing(distortion=False)
        self._drive: str | None = None
        self._origin = np.zeros(3)
        self._lenses: dict[str, object] = {}
        stream.set_log_time_enabled(False)
        classes = [(index, name, class_color(index)) for index, name in enumerate(legend.classes)]
        self._log(["world"], rr.ViewCoordinates.RIGHT_HAND_Z_UP, static=True)
        self._log([*_EGO, "boxes"], rr.AnnotationContext(classes), static=True)

    def log(self, snapshot: Snapshot) -> None:
        frame = snapshot.frame
        if snapshot.has_pose:
            if frame.drive != self._drive:  # float32 cannot hold a map's own coordinates
                self._drive, self._origin = frame.drive, frame.world_from_ego[:3, 3]
                self._log(["world"], rr.AnyValues(origin=self._origin.tolist()))
            self._log(_EGO, _transform(frame.world_from_ego, self._origin))
        for camera in frame.rig:
            self._camera(snapshot, camera)
        self._objects(snapshot)
        self._map(snapshot)
        facts = (f"{key} {value}" for key, value in snapshot.facts.items() if value)
        words = ", ".join(facts), snapshot.status, snapshot.message, self._legend.caption
        text = ". ".join(filter(None, words))
        self._log(["status"], rr.TextLog(text, level=_LEVELS[snapshot.status]))

    def _log(self, path: list[Any], *parts: Any, static: bool = False) -> None:
        self._stream.log(path, *parts, static=static, strict=True)

    def _camera(self, snapshot: Snapshot, camera: Camera) -> None:
        path, lens = [*_EGO, "cameras", camera.name], self._picturing.lens(camera)
        self._log(path, _transform(mount(camera)))
        if self._lenses.get(camera.name) != (optics := (lens, camera.width, camera.height)):
            self._lenses[camera.name] = optics
            pinhole = rr.Pinhole(
                focal_length=(lens.fx, lens.fy),
                principal_point=(lens.cx + 0.5, lens.cy + 0.5),  # Rerun's pixels start at a corner
                resolution=(camera.width, camera.height),
                camera_xyz=rr.ViewCoordinates.RDF,
                image_plane_distance=1.0,
            )
            self._log(path, pinhole)
        if self._images:
            if jpeg := self._picturing.jpeg(snapshot.frame, camera):
                self._log([*path, "image"], rr.EncodedImage(contents=jpeg, media_type="image/jpeg"))
            else:  # or the viewer would go on showing the last
                self._log([*path, "image"], rr.Clear(recursive=False))

    def _objects(self, snapshot: Snapshot) -> None:
        found = snapshot.drawn
        centres, half_yaw = found.boxes[:, :3], found.boxes[:, 6] / 2
        turns = np.zeros((len(centres), 4))
        turns[:, 2], turns[:, 3] = np.sin(half_yaw), np.cos(half_yaw)
        boxes = rr.Boxes3D(
            centers=centres,
            sizes=found.boxes[:, 3:6],
            quaternions=turns,
            class_ids=found.labels.astype(np.uint16),
            labels=found.titles(self._legend.classes),
            radii=np.where(found.coasting, 0.01, 0.03),
        )
        values = rr.AnyValues(
            track=pa.array(found.tracks, pa.int64()),
            score=pa.array(found.scores.astype(np.float32)),
            coasting=pa.array(found.coasting),
        )
        self._log([*_EGO, "boxes"], boxes, values)
        known = ~np.isnan(found.boxes[:, 7:]).any(1)
        ahead = np.pad(found.boxes[known, 7:], ((0, 0), (0, 1))) * VELOCITY_SECONDS
        self._log([*_EGO, "velocities"], rr.Arrows3D(origins=centres[known], vectors=ahead))

    def _map(self, snapshot: Snapshot) -> None:
        grid = self._legend.grid
        _, rows, columns = grid.shape
        form = rr.components.ImageFormat(
            width=columns, height=rows, color_model="RGBA", channel_datatype="U8"
        )
        for index, name in enumerate(self._legend.map_classes):
            cells = (
                np.full((rows, columns), -1) if snapshot.layers is None else snapshot.layers[index]
            )
            palette = np.empty((102, 4), np.uint8)
            palette[:, :3] = MAP_COLORS[index % len(MAP_COLORS)]
            palette[:101, 3] = np.linspace(0, 255 * MAP_OPACITY, 101).round()
            palette[-1] = _UNKNOWN_COLOR
            layer = rr.GridMap(
                data=palette.take(cells[::-1], 0).tobytes(),  # an image's first row is its top
                format=form,
                cell_size=grid.cell,
                translation=(grid.x[0], grid.y[0], index * _LAYER_STEP),
                draw_order=index,
            )
            self._log([*_EGO, "map", name], layer)


def _transform(parent_from_child: Floats, origin: Floats | float = 0.0) -> rr.Transform3D:
    return rr.Transform3D(
        translation=parent_from_child[:3, 3] - origin, mat3x3=parent_from_child[:3, :3]
    )
