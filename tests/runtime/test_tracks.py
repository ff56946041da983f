"""Tracks, poses and probabilities in results. The native tests hold the tracker to its promises."""

import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields

import made_bundles
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from tiny_model import RIG, frame

from fastbev import Bundle, Error, Pipeline, Tracker
from fastbev.data import Frame
from fastbev.nn.engine import TorchEngine
from fastbev.runtime import driving
from fastbev.runtime.driving import Driver
from fastbev.runtime.result import Tracks

CAR = [12, 3, 0.8, 4.5, 1.8, 1.5, 0.2, np.nan, np.nan]


def test_a_pipeline_tracks_as_a_tracker_does_on_its_boxes(bundle):
    pipeline, tracker = Pipeline(bundle), Tracker()
    for images, pose, stamp in map(frame, range(3)):
        result = pipeline.step(images, pose, stamp)
        boxes = result.boxes.copy()
        if not result.history_age:
            boxes[:, 7:] = np.nan
        expected = tracker.step(boxes, result.scores, result.labels, pose, stamp)
        for name in (each.name for each in fields(expected)):
            assert_array_equal(getattr(result.tracked, name), getattr(expected, name), strict=True)
        assert result.tracks.shape == result.scores.shape
        assert result.probabilities is None
    assert (result.tracked.ages > 0).any()


def test_tracks_are_the_same_whenever_and_wherever_they_are_first_read(bundle, device):
    def columns(result):
        return [getattr(result.tracked, each.name).tobytes() for each in fields(Tracks)]

    frames = [frame(n) for n in range(6)]
    with Pipeline(bundle, device, engine=TorchEngine()) as pipeline:
        expected = [columns(pipeline.step(*each)) for each in frames]
        pipeline.reset()
        with ThreadPoolExecutor(1) as thread:
            elsewhere = [thread.submit(columns, pipeline.step(*each)) for each in frames]
        pipeline.reset()
        late = [pickle.loads(pickle.dumps(pipeline.step(*frames[0]))), pipeline.step(*frames[1])]
        with pytest.raises(Error, match="no camera"):
            pipeline.step({"roof": None}, *frames[2][1:])
        for pair in frames[2:4], frames[4:]:
            for each in pair:
                pipeline.submit(*each)
            late += [pipeline.collect(), pipeline.collect()]
    assert len({ids for ids, *_ in expected}) > 1
    assert [each.result() for each in elsewhere] == list(map(columns, late)) == expected
    orphan = Pipeline(bundle, device, engine=TorchEngine()).step(*frames[0])
    assert_array_equal(orphan.tracked.scores, orphan.scores)


def test_reading_tracks_does_not_wait_for_the_next_frame(bundle):
    results, read = [], []

    class Engine(TorchEngine):
        def load(self, graph):
            usual = super().load(graph)

            def run():
                read.extend(thread.submit(len, each.tracked).result(10) for each in results)
                usual()

            return run

    with ThreadPoolExecutor(1) as thread, Pipeline(bundle, engine=Engine()) as pipeline:
        results.append(pipeline.step(*frame(0)))
        pipeline.step(*frame(1))
    assert set(read) == {len(results[0].boxes)} != {0}


def test_a_stamp_in_another_unit_ends_no_track_and_a_gap_ends_all(bundle):
    pipeline, (images, pose, _) = Pipeline(bundle), frame(0)
    first, hasty, after, late = (pipeline.step(images, pose, n) for n in (0, 5, 10**8, 10**9))
    assert (hasty.events, late.events) == (("no_history", "bad_stamp"), ("time_gap", "no_history"))
    assert set(after.tracks) == set(first.tracks)
    assert first.tracks.max() < hasty.tracks.min() <= hasty.tracks.max() < late.tracks.min()


def test_frames_in_flight_have_their_own_poses_and_probabilities(bundle):
    pipeline, stepped, pose = Pipeline(bundle, probabilities=True), Pipeline(bundle), np.eye(4)
    frames = [frame(0), (frame(1)[0] | {"front": None}, *frame(1)[1:])]
    for images, given, stamp in frames:
        pose[:] = given  # as a caller with one array would
        pipeline.submit(images, pose, stamp)
    for images, given, stamp in frames:
        result, lost = pipeline.collect(), stepped.step(images, given, stamp).lost
        assert_array_equal(result.world_from_ego, given)
        logits = np.moveaxis(stepped.tensor("segmentation")[0], -1, 0)
        assert_allclose(
            result.probabilities, np.where(lost, np.nan, 1 / (1 + np.exp(-logits))), atol=1e-5
        )
    assert lost.any()
    assert pipeline.step(images, np.full((4, 4), np.nan), 10**9).world_from_ego is None


def test_a_bundle_with_no_boxes_has_no_tracks_and_refuses_probabilities():
    bundle = Bundle.from_bytes(made_bundles.bundle_bytes())
    assert len(Pipeline.load(bundle).step(*frame(0)).tracked) == 0
    with pytest.raises(Error, match="gives no map"):
        Pipeline.load(bundle, probabilities=True)


def test_frames_with_no_odometry_share_no_ids_and_claim_no_pose(bundle, tmp_path):
    images, pose, _ = frame(0)
    posed = [True, False, False, True, True]
    images = {"front": images["front"]}
    given = [(Frame(str(n), "a", n * 10**8, RIG, pose, images), p) for n, p in enumerate(posed)]
    steps = Driver(bundle, probabilities=True).through(given)
    driving.write_lines(path := tmp_path / "out.jsonl", steps, bundle, with_map=True)
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert [line["world_from_ego"] is not None for line in lines] == posed
    ids = [{box["track"] for box in line["boxes"]} for line in lines]
    assert len(set().union(*ids)) == sum(map(len, ids[:4])) > 0
    assert any(None in row for row in lines[0]["map"]["probabilities"]["drivable"])


@pytest.mark.parametrize(
    ("boxes", "scores", "labels", "words"),
    [
        (CAR, [0.9], [0], r"expected \(K, 9\)"),
        ([CAR], [0.9, 0.8], [0], "scores has shape"),
        ([CAR], [1.5], [0], "expected 0 to 1"),
        ([CAR], [0.9], [0.5], "whole numbers"),
        ([CAR], [0.9], ["car"], "labels"),
        ([[1e300, *CAR[1:]]], [0.9], [0], "box 0 is not finite"),
        ([CAR] * 3, [0.9] * 3, [0] * 3, "takes up to 2"),
    ],
)
def test_a_tracker_refuses_bad_boxes_and_loses_nothing(boxes, scores, labels, words):
    tracker = Tracker(max_boxes=2)
    for stamp in 0, 10**8:
        tracker.step([CAR], [0.9], [4], np.eye(4), stamp)
    with pytest.raises(Error, match=words):
        tracker.step(boxes, scores, labels, np.eye(4), 10**10)
    tracks = tracker.step([], [], [], np.eye(4), 3 * 10**8)
    assert (*tracks.ids, *tracks.labels, *tracks.coasting) == (0, 4, True)
    assert_allclose(
        [*tracks.ages, *tracks.unseen, *tracks.boxes[0]], [0.3, 0.2, *CAR[:7], 0, 0], 1e-6
    )
    with pytest.raises(Error, match="cannot be copied"):
        pickle.dumps(tracker)
