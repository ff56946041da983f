import json
import math

import numpy as np
import pytest

from fastbev import Error
from fastbev.data import Labels
from fastbev.metrics import Detections, Evaluation, Rule, differences, intervals

CLASSES = ("car", "cyclist", "cone")


def boxes(*xs, yaw=0.0, speed=0.0):
    return np.array([(x, 0, 1, 4, 2, 1.5, yaw, speed, 0) for x in xs]).reshape(-1, 9)


def scored(found, true, kind=0, attributes=None, **options):
    evaluation = Evaluation(CLASSES, **options)
    labels = Labels(true, [kind] * len(true), [True] * len(true), attributes=attributes)
    evaluation.add(
        "a", Detections(found, np.linspace(0.9, 0.5, len(found)), [kind] * len(found)), labels
    )
    return evaluation.scores()


def test_known_errors():
    scores = scored(
        boxes(10.7, yaw=0.2, speed=2), boxes(10, speed=3), attributes=["vehicle.moving"]
    )
    assert list(scores.ap_by_threshold["car"].values()) == pytest.approx([0, 1, 1, 1])
    assert list(scores.class_errors["car"].values()) == pytest.approx([0.7, 0, 0.2, 1, 0, 3])
    assert (scores.mean_ap, scores.mean_ap_of_present) == pytest.approx((0.25, 0.75))
    report = json.loads(json.dumps(scores.as_dict(), allow_nan=False))
    assert report["errors_by_class"]["cone"]["velocity"] is None


def test_the_simulators_classes_take_their_counterparts_ranges():
    true = boxes(29.9, 30, 39.9, 40, 49.9, 50)
    assert [scored(true, true, k).label_counts[name] for k, name in enumerate(CLASSES)] == [5, 3, 1]
    assert scored(true, true, 2, rules={"cone": Rule(80)}).label_counts["cone"] == 6


def test_a_match_counts_in_its_labels_band_of_distance():
    bands = scored(boxes(10.1, 35), boxes(9.9, 25)).as_dict()["mAP_by_distance"]
    assert bands == {
        "0-10": pytest.approx(1),
        "10-20": None,
        "20-30": 0,
        "30-40": None,
        "40-50": None,
    }


def test_nothing_found_or_nothing_there_scores_zero():
    for found, true in [(boxes(), boxes(5)), (boxes(5), boxes()), (boxes(), boxes())]:
        scores = scored(found, true)
        assert (scores.mean_ap, scores.nds) == (0, 0)


def test_iou_sums_over_frames_and_leaves_out_the_unknown():
    evaluation = Evaluation((), ("road", "rail"))
    evaluation.add("a", None, None, [[0.9, 0.6, 0.1, 1], [0] * 4], [[1, 0, 1, 255], [0] * 4])
    evaluation.add("b", None, None, [[True], [True]], [[1], [255]])
    assert evaluation.scores().as_dict()["IoU"] == {"road": 0.5, "rail": None}


def noisy(drives, misses=0):
    evaluation = Evaluation(["car"], ["road"])
    for name, seed in drives:
        rng, true = np.random.default_rng(seed), boxes(*range(-45, 45, 10))
        found = true + rng.normal(0, rng.uniform(0.1, 2), true.shape) * (np.arange(9) < 2)
        detections = Detections(found[misses:], rng.random(9)[misses:], [0] * (9 - misses))
        maps = rng.random((2, 1, 30)) < 0.6
        evaluation.add(name, detections, Labels(true, [0] * 9, [True] * 9), *maps)
    return evaluation


def test_a_repeated_drive_scores_as_its_copies():
    repeated = noisy([("a", 0), ("b", 1), ("c", 2)]).scores({"a": 2, "b": 0, "c": 1})
    assert repeated.figures() == pytest.approx(noisy(enumerate([0, 0, 2])).scores().figures())


def test_pairing_shows_a_difference_that_separate_intervals_hide():
    better, worse = (noisy(enumerate(range(12)), misses) for misses in (0, 1))
    first, second = intervals(better, 60)["mAP"], intervals(worse, 60)["mAP"]
    assert first.low < first.value < first.high
    assert first.low < second.high
    paired = differences(better, worse, 60)
    assert paired["mAP"].value == pytest.approx(first.value - second.value)
    assert paired["mAP"].low > 0
    assert paired["IoU/road"].low <= paired["IoU/road"].high
    assert math.isnan(intervals(noisy([("a", 0)]))["mAP"].low)
    with pytest.raises(Error, match="same drives"):
        differences(better, noisy([("a", 0)]))


def test_bad_input_is_refused_and_adds_nothing():
    evaluation, labels = Evaluation(CLASSES, ["road"]), Labels([], [], [])
    for arguments, cause in [
        ((Detections(boxes(1), [1], [3]), labels), "class 3"),
        ((Detections(boxes(*[1] * 501), [1] * 501, [0] * 501), labels), "best 500"),
        ((None, labels), "detections is None"),
        ((None, None, [[1, 1]], [[1]]), "shape"),
        ((None, None, [[-2.0]], [[1]]), "not probabilities"),
        ((None, None, [[np.nan]], [[1]]), "not probabilities"),
        ((None, None, [[1]], [[2]]), "holds 2"),
    ]:
        with pytest.raises(Error, match=cause):
            evaluation.add("a", *arguments)
    with pytest.raises(Error, match="no frames"):
        evaluation.scores()
    for arguments in [(boxes(np.nan), [1], [0]), (boxes(1), [2], [0]), (boxes(1), [1], [-1])]:
        with pytest.raises(Error, match=r"^detections: "):
            Detections(*arguments)
