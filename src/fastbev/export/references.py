"""A bundle's entries and its reference frames. docs/formats.md gives their arithmetic.

A reference frame is simulated pictures, and what the original model makes of them.
"""

import io
import json
import math
import zipfile
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from fastbev.compiler.program import GEOMETRY, Node
from fastbev.compiler.stages import tensors_of
from fastbev.compiler.write_onnx import node_checksums
from fastbev.errors import Error
from fastbev.geometry import Camera, Rig, pose
from fastbev.geometry.checks import Floats
from fastbev.nn.deploy import Deployment, ReferenceFrame, true_float32
from fastbev.nn.interface import Model
from fastbev.nn.preprocessing import scaled_height
from fastbev.ops import Calibration, Fit, preprocess
from fastbev.simulate import Simulator

GRAPH = ".onnx"
_UNIX, _READABLE = 3, 0o100644 << 16

SIDE = 32
MAPS_SEED, SEGMENTATION_SEED = 1, 2

_PIXELS = 120_000  # in one set of small images
_SEED, _SECONDS = 3, (4.0, 4.5)  # of the simulator's drive
_LOWEST_CAMERA = 0.3  # metres; the simulator draws nothing from under the ground
_CAN = np.array([0.6, -0.3, 9.8, 0.01, -0.02, 0.2, 6.0, 0.1, 0.0])
_START_NS, _GAP_NS = 10**9, 60 * 10**9
_MARGIN, MOST_ALLOWED = 2.5, 18  # a tensor of zeros is still caught
_PEAKS, _MOST_PEAKS = 128, 4096  # cells of a frame: for the boxes or a map layer, and in all
_PEAK_MARGIN = 4  # times the noise, by which verification lets a peak be off

_Heads = dict[str, NDArray[np.float32]]  # by tensor, as (frames, cells, channels)


class Entries(dict[str, bytes]):
    @staticmethod
    def unzipped(data: bytes) -> tuple[dict[str, Any], "Entries"]:
        """The manifest and the rest, of bytes that are known to be a bundle."""
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            entries = Entries({name: archive.read(name) for name in archive.namelist()})
        return json.loads(entries.pop("manifest.json")), entries

    def graphs(self) -> dict[str, bytes]:
        """By name, with no suffix."""
        return {n.removesuffix(GRAPH): graph for n, graph in self.items() if n.endswith(GRAPH)}

    def add(self, stem: str, array: NDArray[Any] | bytes) -> str:
        """Gives the name of the new entry."""
        if not isinstance(array, bytes):
            array = array.astype(array.dtype.newbyteorder("<")).tobytes()
        self[name := f"{stem}.bin"] = array
        return name

    def record_nodes(self, manifest: dict[str, Any]) -> None:
        """One wrong INT8 weight is lost among the roundings, so `verify` needs checksums."""
        if manifest["precision"] == "int8" and "verification" in manifest:
            graphs = self.graphs().items()
            manifest["verification"]["nodes"] = {n: node_checksums(graph) for n, graph in graphs}

    def zipped(self, manifest: dict[str, Any]) -> bytes:
        """With no dates or owners, so that the same entries give the same bytes."""
        file, text = io.BytesIO(), json.dumps(manifest, indent=1, allow_nan=False)
        with zipfile.ZipFile(file, "w") as archive:
            for name, data in {"manifest.json": text.encode(), **self}.items():
                info = zipfile.ZipInfo(name)
                info.create_system, info.external_attr = _UNIX, _READABLE
                archive.writestr(info, data)
        return file.getvalue()


def pose_numbers(pose: Floats | None) -> list[float]:
    assert pose is not None
    return [float(number) for number in pose[:3].ravel()]


def rig_keys(rig: Rig, stem: str, entries: Entries) -> dict[str, Any]:
    """The manifest's form of posed cameras. Their masks go into `entries`."""
    cameras = []
    for index, camera in enumerate(rig):
        lens = camera.lens
        optics = {name: getattr(lens, name) for name in ("model", "fx", "fy", "cx", "cy")}
        optics["distortion"] = list(lens.parameters)
        if lens.fov_deg is not None:
            optics["fov_deg"] = lens.fov_deg
        keys = {
            "name": camera.name,
            "width": camera.width,
            "height": camera.height,
            "lens": optics,
            "ego_from_camera": pose_numbers(camera.ego_from_camera),
            "mirror": list(camera.mirror),
            "padding": list(camera.padding),
        }
        if camera.mask is not None:
            keys["mask"] = entries.add(f"{stem}_mask_{index}", camera.mask.astype(np.uint8))
        cameras.append(keys)
    outline = rig.footprint
    return {"cameras": cameras} | ({"footprint": [*outline.x, *outline.y]} if outline else {})


def hashes(count: int, seed: int) -> NDArray[np.uint32]:
    values = np.arange(count, dtype=np.uint32) + np.uint32(seed * 0x9E3779B9 % 2**32)
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        values ^= values >> shift
        values *= np.uint32(factor)
    values ^= values >> 16
    return values


def sketch(tensor: NDArray[np.generic]) -> NDArray[np.float32]:
    hashed = hashes(tensor.size, 0).reshape(-1, tensor.shape[-1])
    # The lowest bit is the sign, so sums of both signs are kept apart and subtracted at the end.
    bins = hashed % (2 * SIDE) + np.arange(tensor.shape[-1]) % SIDE * (2 * SIDE)
    sums = np.bincount(bins.ravel(), tensor.ravel().astype(np.float64), 2 * SIDE * SIDE)
    return (sums[0::2] - sums[1::2]).reshape(SIDE, SIDE).astype(np.float32)


def sketch_error(found: NDArray[np.float32], expected: NDArray[np.float32]) -> float:
    """Of the worst row, between two sketches."""
    sizes, misses = (np.linalg.norm(each, axis=1) for each in (expected, found - expected))
    if not sizes.any():
        return math.inf if misses.any() else 0.0
    quiet = math.sqrt(np.square(sizes[sizes > 0]).mean()) / 4
    return float((misses / np.maximum(sizes, quiet)).max())


def raw_image(small: NDArray[np.uint8], camera: int, height: int, width: int) -> NDArray[np.uint8]:
    rows = np.arange(height) * small.shape[0] // height
    columns = np.arange(width) * small.shape[1] // width
    noise = (hashes(height * width * 3, camera) % 17).astype(np.int16) - 8
    image = small[rows][:, columns] + noise.reshape(height, width, 3)
    return np.asarray(image.clip(0, 255), np.uint8)


def noise_maps(shape: tuple[int, ...], seed: int) -> NDArray[np.float32]:
    values = hashes(math.prod(shape), seed) // 256 / 2**22 - 2
    return values.astype(np.float32).reshape(shape)


class _Frame(NamedTuple):
    pictures: int
    stamp_ns: int
    world_from_ego: Floats
    follows: bool = False  # the frame before is its history
    other_poses: bool = False


def reference_frames(
    deployment: Deployment, entries: Entries, tolerance: float
) -> list[dict[str, Any]]:
    """The manifest's frames. Their arrays go into `entries`.

    An engine's last bits flip some of INT8's roundings, and those flip others. So such frames also
    have allowances, from a model that is disturbed in that way.
    """
    pictures = _pictures(deployment, entries)
    frames, heads = _replayed(deployment, pictures, entries)
    # So that a float model's peak may be off by the tolerance.
    disturbed = {name: each * (1 + tolerance / _PEAK_MARGIN) for name, each in heads.items()}
    if deployment.precision == "int8":
        _, disturbed = _replayed(deployment.perturbed(), pictures, other_entries := Entries())
        allowed = _allowances(frames, entries, other_entries, tolerance)
        frames = [frame | {"allowances": allowed} for frame in frames]
    # Objects and thin lines cover too few cells to show in a sketch.
    shared = (deployment.decoding or {}).get("head") == "shared_centres"
    centres = 1 if shared else len(deployment.model.classes)
    for name, found in heads.items():
        key = "peaks" if name == "maps" else "map_peaks"
        scores = found[..., :centres].max(-1, keepdims=True) if name == "maps" else found
        count = min(_PEAKS, _MOST_PEAKS // scores.shape[-1])
        cells = np.argsort(-scores, axis=1, kind="stable")[:, :count].reshape(len(frames), -1, 1)
        values, others = (np.take_along_axis(each, cells, 1) for each in (found, disturbed[name]))
        noise = np.sqrt(np.square(others - values, dtype=np.float64).mean((0, 1))).round(4).tolist()
        means, other_means = (each.mean(1, np.float64) for each in (found, disturbed[name]))
        mean_noise = np.abs(other_means - means).max(0).round(4).tolist()
        for number, frame in enumerate(frames):
            entry = entries.add(f"{key}_{number}", values[number])
            frame[key] = {"cells": cells[number, :, 0].tolist(), "values": entry, "noise": noise}
            frame[key] |= {"means": means[number].round(4).tolist(), "mean_noise": mean_noise}
    return frames


def _pictures(deployment: Deployment, entries: Entries) -> tuple[list[Any], list[torch.Tensor]]:
    """For two times: the manifest's `images`, and what the model takes."""
    model, rig = deployment.model, deployment.rig
    device = next(model.parameters(), torch.empty(0)).device
    small = rig.map(lambda camera: _shrunk(camera, _PIXELS / len(rig)))
    clips = Simulator(small).clips([_SEED], [list(_SECONDS)])
    images, prepared = [], []
    for number, pictures in enumerate(clips.images[0].numpy()):
        keys, raw = [], {}
        for index, (camera, shrunk) in enumerate(zip(rig, small, strict=True)):
            picture = pictures[index, : shrunk.height, : shrunk.width]
            entry = entries.add(f"picture_{number}_{index}", picture)
            keys.append({"entry": entry, "width": shrunk.width, "height": shrunk.height})
            raw[camera.name] = raw_image(picture, index, camera.height, camera.width)
        images.append(keys)
        prepared.append(torch.from_numpy(_prepared(model, rig, raw))[None].to(device))
    return images, prepared


def _replayed(
    deployment: Deployment, pictures: tuple[list[Any], list[torch.Tensor]], entries: Entries
) -> tuple[list[dict[str, Any]], _Heads]:
    (images, prepared), model = pictures, deployment.model
    fitted, device = model.input_rig(deployment.rig, any_rig=True), prepared[0].device
    sketched = [name for name, node in tensors_of(deployment.program).items() if _is_sketched(node)]
    described: list[dict[str, Any]] = []
    heads: dict[str, list[Any]] = {
        name: [] for name in ("maps", "segmentation") if name in (deployment.decoding or ())
    }
    before: tuple[Any, ...] = ()
    for number, frame in enumerate(_frames(model.history_seconds)):
        cameras = _perturbed(fitted) if frame.other_poses else fitted
        calibration = Calibration.of(cameras).to(device)
        now = prepared[frame.pictures], calibration, frame.world_from_ego, _CAN
        moment = ReferenceFrame(*now, *(before if frame.follows else ()))
        with true_float32():
            reference = deployment.reference(moment)
        before = reference.history, frame.world_from_ego
        for name, each in heads.items():
            each.append(reference.tensors[name].flatten(0, -2).float().cpu().numpy())
        keys = {
            "stamp_ns": frame.stamp_ns,
            "world_from_ego": pose_numbers(frame.world_from_ego),
            "can": _CAN.tolist(),
            "images": images[frame.pictures],
            "sketches": {
                name: entries.add(f"sketch_{number}_{name}", _sketch(name, reference.tensors[name]))
                for name in sketched
            },
        }
        if frame.other_poses:
            keys["ego_from_camera"] = [pose_numbers(c.ego_from_camera) for c in cameras]
        described.append(keys)
    return described, {name: np.stack(each) for name, each in heads.items()}


def _is_sketched(node: Node) -> bool:
    # Which side of a border a point falls on is decided by the last bit, so geometry is left out.
    if node.kind == "Port":
        return bool(node.op.graph != GEOMETRY)
    geometry = node.kind != "Stage" and node.op.kind in ("anchors", "calibration")
    return node.dtype.is_floating_point and not geometry


def _allowances(
    frames: list[dict[str, Any]], entries: Entries, perturbed: Entries, tolerance: float
) -> dict[str, float]:
    """How many times the tolerance each tensor of an INT8 model needs."""
    needed: dict[str, float] = {}
    for frame in frames:
        for name, entry in frame["sketches"].items():
            pair = (np.frombuffer(each[entry], "<f4") for each in (perturbed, entries))
            error = sketch_error(*(each.reshape(SIDE, -1) for each in pair))
            needed[name] = max(needed.get(name, 0), _MARGIN * error / tolerance)
    return {name: round(min(each, MOST_ALLOWED), 1) for name, each in needed.items() if each > 1}


def decoded_noise(deployment: Deployment, entries: Entries) -> dict[str, str]:
    """The manifest's `decoded`."""
    maps = noise_maps(deployment.program.tensors["maps"].shape, MAPS_SEED)
    boxes, scores, labels = (each[0].cpu() for each in deployment.decode(torch.from_numpy(maps)))
    rows = torch.cat([boxes, scores[:, None], labels[:, None].float()], dim=1)[scores > 0]
    keys = {"boxes": entries.add("decoded_boxes", rows.numpy())}
    if spec := deployment.model.map_classes and deployment.program.tensors["segmentation"]:
        marked = noise_maps(spec.shape, SEGMENTATION_SEED) >= 0
        keys["segmentation"] = entries.add("decoded_segmentation", sketch(marked))
    return keys


def _prepared(model: Model, rig: Rig, raw: dict[str, NDArray[np.uint8]]) -> NDArray[np.uint8]:
    """`prepare`'s images, rounded as libfastbev rounds wherever the two are one level apart.

    OpenCV settles ties by its own rounding errors, and enlarges in fixed point. That alone would
    exceed float32's tolerance. Any larger difference stays, for verification to find.
    """
    images = model.prepare(raw, rig)
    if model.lidar_position:
        return images
    _, height, width, _ = images.shape
    tops = zip(rig, model.cropping.tops(rig), strict=True)
    fits = [Fit(width, scaled_height(camera, width), 0, -top) for camera, top in tops]
    ours = preprocess(list(raw.values()), width, height, fits=fits, mean=(0, 0, 0), std=(1, 1, 1))
    ours = np.moveaxis(ours, 1, -1)
    return np.where(np.abs(ours - images) <= 1, ours, images).astype(np.uint8, order="C")


def _frames(history_seconds: float) -> list[_Frame]:
    seconds = history_seconds or 0.5
    start, step = _placed(120, -40, 25), min(seconds, 0.5)
    moved = start @ _placed(6.2 * step, 0.5 * step, 11 * step)
    later = _START_NS + round(seconds * 1e9)
    return [
        _Frame(0, _START_NS, start),
        _Frame(1, later, moved, follows=history_seconds > 0),
        _Frame(0, later + _GAP_NS, start, other_poses=True),
    ]


def _placed(x: float, y: float, degrees: float, axis: int = 2) -> Floats:
    half = math.radians(degrees) / 2
    return pose((x, y, 0), quaternion_wxyz=(math.cos(half), *np.eye(3)[axis] * math.sin(half)))


def _perturbed(rig: Rig) -> Rig:
    """Each camera in its own way, and by less than a model allows."""
    mounts = np.array([camera.ego_from_camera for camera in rig])
    mounts = mounts @ [_placed(0.04, -0.03, 1.5, index % 3) for index in range(len(rig))]
    return Rig(replace(c, ego_from_camera=mount) for c, mount in zip(rig, mounts, strict=True))


def _shrunk(camera: Camera, area: float) -> Camera:
    assert camera.ego_from_camera is not None
    scale = min(math.sqrt(area / (camera.width * camera.height)), 1)
    width, height = (max(int(side * scale), 1) for side in (camera.width, camera.height))
    lift = max(_LOWEST_CAMERA - camera.ego_from_camera[2, 3], 0)
    return camera.resize(width, height).moved(pose((0, 0, lift)))


def _sketch(name: str, tensor: torch.Tensor) -> NDArray[np.float32]:
    result = sketch(tensor.cpu().numpy())
    if not np.isfinite(result).all():
        raise Error(f"the model's own `{name}` is not finite in float32: its weights are broken")
    return result
