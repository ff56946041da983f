"""Small data sets for tests."""

import json

import numpy as np
from rigs import lopsided_rig

from fastbev.data import UNKNOWN, Frame, Labels
from fastbev.geometry import pose

START_NS = 1_700_000_000_000_000_001  # odd, so that no float holds it


def turned(x, y, yaw_deg):
    half = np.radians(yaw_deg) / 2
    return pose((x, y, 0), quaternion_wxyz=(np.cos(half), 0, 0, np.sin(half)))


class Drives:
    """Two drives with every optional part. The second has other lenses and no labels."""

    classes, map_classes = ("car", "no"), ("drivable", "../up")

    def __len__(self):
        return 3

    def __getitem__(self, index):
        rig = lopsided_rig().map(lambda camera: camera.moved(turned(0.1 * index, 0, index)))
        if index == 2:
            rig = rig.map(lambda camera: camera.resize(40, 30))
        rng = np.random.default_rng(index)
        images = {
            c.name: np.tile(rng.integers(0, 256, 3, np.uint8), (c.height, c.width, 1)) for c in rig
        }
        boxes = [(5, -2, 0.8, 4.5, 1.9, 1.6, 0.3, 2, -1), (9, 3, 1, 1, 0.6, 2, -3, np.nan, np.nan)]
        labels = Labels(boxes, [1, 0], [True, False], [7, 3], ("vehicle.moving", ""), boxes[1:])
        return Frame(
            f"frame{index}",
            "zèbre" if index < 2 else "another",
            START_NS + index * 100_000_000,
            rig,
            turned(4_000_000 + 0.1 * index, -7, 40),
            images,
            labels if index < 2 else None,
            np.arange(9.0),
        )

    def segmentation(self, index, points_in_ego):
        x, y = np.moveaxis(np.asarray(points_in_ego), -1, 0)
        return np.uint8([(x > 1.1 + index) & (y > -3.1), np.where(y > 2.1, UNKNOWN, x < -4.1)])


def write_tables(folder, tables):
    folder.mkdir(parents=True, exist_ok=True)
    for name, records in tables.items():
        (folder / f"{name}.json").write_text(json.dumps(records))


def small_tables():
    """Three keyframes at 10 m/s along x. The left camera fires 50 ms late, and a car does 4 m/s."""
    left = [np.sqrt(0.5), -np.sqrt(0.5), 0, 0]
    lens = [[500, 0, 640], [0, 500, 360], [0, 0, 1]]
    tables = {
        "sensor": [
            {"token": "lidar", "channel": "LIDAR_TOP", "modality": "lidar"},
            {"token": "left", "channel": "CAM_LEFT", "modality": "camera"},
        ],
        "calibrated_sensor": [
            {"token": name, "sensor_token": name, "translation": [0, 0, 1.5], "rotation": left}
            | {"camera_intrinsic": lens}
            for name in ("lidar", "left")
        ],
        "category": [{"token": "c", "name": "vehicle.car"}],
        "attribute": [{"token": "m", "name": "vehicle.moving"}],
        "instance": [{"token": "i", "category_token": "c"}],
        "scene": [{"token": "s", "name": "scene-1", "log_token": "l"}],
        "log": [{"token": "l", "logfile": "log", "location": "town"}],
        "map": [{"token": "m", "log_tokens": ["l"], "filename": "maps/mask.png"}],
    }
    tables |= {name: [] for name in ("sample", "sample_data", "ego_pose", "sample_annotation")}
    for index in (2, 0, 1):
        stamp, sample = 1_500_000_000_000_000 + index * 500_000, f"k{index}"
        tables["sample"].append({"token": sample, "scene_token": "s", "timestamp": stamp})
        for sensor, late, key in (("lidar", 0, True), ("left", 0.05, True), ("left", 0.2, False)):
            token, place = f"{sensor}{index}{late}", [10 + 5 * index + 10 * late, 20, 0]
            tables["ego_pose"].append(
                {"token": token, "translation": place, "rotation": [1, 0, 0, 0]}
            )
            tables["sample_data"].append(
                {"token": token, "sample_token": sample, "ego_pose_token": token}
                | {"calibrated_sensor_token": sensor, "timestamp": stamp + late * 1e6}
                | {"is_key_frame": key, "filename": f"{token}.jpg", "width": 1280, "height": 720}
            )
        tables["sample_annotation"].append(
            {"token": f"a{index}", "sample_token": sample, "instance_token": "i"}
            | {
                "translation": [30, 21 + 2 * index, 1],
                "size": [2, 4, 1.5],
                "rotation": [0, 0, 0, 1],
            }
            | {"prev": f"a{index - 1}", "next": f"a{index + 1}", "attribute_tokens": ["m"]}
            | {"num_lidar_pts": 0, "num_radar_pts": index}
        )
    return tables
