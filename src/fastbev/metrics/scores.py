"""The nuScenes benchmark's rules (`detection_cvpr_2019`), its curves, and the resulting scores.

Precision and errors are sampled and averaged against recall as nuscenes-devkit does.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fastbev.errors import Error
from fastbev.geometry.checks import Bools, Floats

THRESHOLDS = (0.5, 1.0, 2.0, 4.0)  # metres between centres, along the ground
ERROR_THRESHOLD = 2.0  # the matches whose errors count
MIN_RECALL = 0.1
MIN_PRECISION = 0.1
MAX_DETECTIONS = 500  # in a frame
MAP_WEIGHT = 5  # of mAP in NDS, where each error has 1
ERRORS = ("translation", "scale", "orientation", "velocity", "attribute")

DISTANCES = (0.0, 10.0, 20.0, 30.0, 40.0)  # where each band of AP by distance starts
MOVING = 0.2  # m/s, above which an object with no predicted attribute is taken to move

RECALLS = np.linspace(0, 1, 101)
_FIRST = round(100 * MIN_RECALL) + 1


@dataclass(frozen=True)
class Rule:
    """How one class is scored. The defaults are a car's."""

    max_distance: float = 50.0  # metres from the ego origin
    without: tuple[str, ...] = ()  # errors that mean nothing for the class
    yaw_period: float = math.tau
    parks_in_racks: bool = False
    standing_and_moving: tuple[str, str] = ("vehicle.parked", "vehicle.moving")
    tracked: bool = True  # whether it counts in AMOTA


_CYCLE = Rule(
    40.0, parks_in_racks=True, standing_and_moving=("cycle.without_rider", "cycle.with_rider")
)
_CONE = Rule(30.0, without=("orientation", "velocity", "attribute"), tracked=False)

RULES = {
    "pedestrian": Rule(40.0, standing_and_moving=("pedestrian.standing", "pedestrian.moving")),
    "motorcycle": _CYCLE,
    "bicycle": _CYCLE,
    "cyclist": _CYCLE,
    "traffic_cone": _CONE,
    "cone": _CONE,
    "barrier": Rule(30.0, without=("velocity", "attribute"), yaw_period=math.pi, tracked=False),
    "construction_vehicle": Rule(tracked=False),
}


def rule_of(name: str) -> Rule:
    return RULES.get(name.lower(), Rule())


def rules_for(classes: Sequence[str], given: Mapping[str, Rule] | None) -> list[Rule]:
    for name in given or ():
        if name not in classes:
            raise Error(f"a rule is given for {name!r}, which is not one of the classes")
    return [(given or {}).get(name) or rule_of(name) for name in classes]


def precision_curve(hits: Bools, label_count: int) -> Floats:
    """The precision at each of RECALLS, for detections with the best first."""
    if not hits.any():
        return np.zeros_like(RECALLS)
    found = np.cumsum(hits, dtype=np.float64)
    precision = found / np.arange(1, len(hits) + 1)
    return np.asarray(np.interp(RECALLS, found / label_count, precision, right=0))


def average_precision(precision: Floats) -> float:
    return float(np.maximum(precision[_FIRST:] - MIN_PRECISION, 0).mean() / (1 - MIN_PRECISION))


def mean_errors(hits: Bools, scores: Floats, errors: Floats, label_count: int) -> Floats:
    """For each column of the hits' `errors`, its running mean averaged over the recalls reached.

    It is 1 where recall stays below MIN_RECALL, or where no hit has a value.
    """
    result = np.ones(errors.shape[1])
    if not hits.any():
        return result
    cutoffs = np.interp(RECALLS, np.cumsum(hits) / label_count, scores, right=0)
    cutoffs = np.trim_zeros(cutoffs[_FIRST:], "b")
    for index, column in enumerate(errors.T):
        known = np.cumsum(~np.isnan(column))
        if len(cutoffs) and known[-1]:
            running = np.nancumsum(column) / np.maximum(known, 1)
            result[index] = np.interp(cutoffs[::-1], scores[hits][::-1], running[::-1]).mean()
    return result


@dataclass(frozen=True, eq=False)
class Scores:
    """mAP, NDS, IoU and their parts.

    Dictionaries are by class unless they say otherwise. NaN stands for nothing to measure.
    """

    frames: int
    drives: int
    label_counts: dict[str, int]  # those that are observed and in range
    ap: dict[str, float]  # 0 for a class with no labels, as in nuScenes
    ap_by_threshold: dict[str, dict[float, float]]
    ap_by_distance: dict[str, dict[str, float]]  # by band, such as "10-20", then by class
    class_errors: dict[str, dict[str, float]]  # ERRORS, and "velocity_of_zero"
    iou: dict[str, float]  # by map class
    precision: dict[str, Floats]  # (THRESHOLDS, RECALLS)

    @property
    def mean_ap(self) -> float:
        return mean(self.ap.values())

    @property
    def mean_ap_of_present(self) -> float:
        """Over the classes that have labels."""
        return mean(ap for name, ap in self.ap.items() if self.label_counts[name])

    @property
    def mean_iou(self) -> float:
        return mean(self.iou.values())

    @property
    def errors(self) -> dict[str, float]:
        """Means over the classes. `velocity_of_zero` is the velocity error of guessing zero."""
        return {
            kind: mean(errors[kind] for errors in self.class_errors.values())
            for kind in (*ERRORS, "velocity_of_zero")
        }

    @property
    def nds(self) -> float:
        errors = self.errors
        earned = sum(1 - errors[kind] for kind in ERRORS if errors[kind] < 1)
        return (MAP_WEIGHT * self.mean_ap + earned) / (MAP_WEIGHT + len(ERRORS))

    def figures(self) -> dict[str, float]:
        """The main scores under flat names: mAP, NDS, mIoU, AP/car, IoU/drivable, errors/scale."""
        groups = {"AP": self.ap, "IoU": self.iou, "errors": self.errors}
        flat = {f"{group}/{k}": v for group, values in groups.items() for k, v in values.items()}
        return {"mAP": self.mean_ap, "NDS": self.nds, "mIoU": self.mean_iou, **flat}

    def as_dict(self) -> dict[str, Any]:
        """All but the curves, ready for JSON: NaN becomes None."""
        return for_json(
            {
                "frames": self.frames,
                "drives": self.drives,
                "mAP": self.mean_ap,
                "mAP_of_present": self.mean_ap_of_present,
                "NDS": self.nds,
                "mIoU": self.mean_iou,
                "AP": self.ap,
                "IoU": self.iou,
                "errors": self.errors,
                "labels": self.label_counts,
                "errors_by_class": self.class_errors,
                "AP_by_threshold": self.ap_by_threshold,
                "AP_by_distance": self.ap_by_distance,
                "mAP_by_distance": {k: mean(v.values()) for k, v in self.ap_by_distance.items()},
            }
        )


def mean(values: Iterable[float]) -> float:
    """Of the values that are not NaN."""
    known = [value for value in values if not math.isnan(value)]
    return sum(known) / len(known) if known else math.nan


def for_json(entries: Mapping[Any, Any]) -> dict[str, Any]:
    return {
        str(key): for_json(each) if isinstance(each, dict) else None if math.isnan(each) else each
        for key, each in entries.items()
    }
