"""The result of an evaluation."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from fastbev.geometry.checks import Floats
from fastbev.metrics.rules import ERRORS, MAP_WEIGHT


@dataclass(frozen=True, eq=False)
class Scores:
    """Dictionaries are by class unless they say otherwise. NaN stands for nothing to measure."""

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
        return _plain(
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


def _plain(entries: Mapping[Any, Any]) -> dict[str, Any]:
    return {
        str(key): _plain(value) if isinstance(value, dict) else None if math.isnan(value) else value
        for key, value in entries.items()
    }
