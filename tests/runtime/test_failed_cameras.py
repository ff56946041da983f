"""Black and frozen cameras on the demo's drive, and what is neither."""

from pathlib import Path

import numpy as np
import pytest
from runtime.pipelines import same

import fastbev
from fastbev import Pipeline
from fastbev.data import open_dataset


@pytest.fixture(scope="module")
def frames():
    drive = open_dataset(Path(fastbev.__file__).parent / "demo" / "drive")
    return [drive[index] for index in (0, 4)]


@pytest.fixture(scope="module", params=[False, True], ids=["host", "sampled_with_the_frame"])
def pipeline(request):
    with Pipeline.load("demo", min_score=0.3, device_images=request.param) as opened:
        yield opened


def last_result(pipeline, frames, fronts, standing=False):
    pipeline.reset()
    for frame, front in zip(frames, fronts, strict=True):
        pose = np.eye(4) if standing else frame.world_from_ego
        result = pipeline.step(dict(frame.images) | {"front": front}, pose, frame.stamp_ns)
    return result


@pytest.mark.parametrize("fault", ["black", "covered", "frozen"])
def test_the_road_ahead_is_lost_and_not_empty(pipeline, frames, fault):
    first = frames[0].images["front"]
    covered = np.random.default_rng(0).integers(3, 6, first.shape, np.uint8)
    second = {"black": 0 * first, "covered": covered, "frozen": first}[fault]
    found, lost = (last_result(pipeline, frames, [first, each]) for each in (second, None))
    assert (found.status, found.events, found.cameras) == ("degraded", lost.events, lost.cameras)
    assert f"camera front is {fault.replace('covered', 'black')}" in found.message
    assert lost.lost.any()
    assert np.array_equal(found.lost, lost.lost)
    assert (found.segmentation[:, found.lost] == 255).all()
    assert not same(found, last_result(pipeline, frames, [f.images["front"] for f in frames]))


def test_a_standing_vehicle_is_no_fault(pipeline, frames):
    fronts = 2 * [frames[0].images["front"]]
    assert last_result(pipeline, frames, fronts, standing=True).status == "ok"


def test_a_dark_night_is_no_fault(pipeline, frames):
    dim = [frame.images["front"] // 40 for frame in frames]
    assert last_result(pipeline, frames, dim).status == "ok"
    lamps = np.zeros((2, *dim[0].shape), np.uint8)
    lamps[0, 40:44, 100:104] = lamps[1, 30:34, 71:75] = 200
    assert last_result(pipeline, frames, lamps).status == "ok"


@pytest.mark.parametrize(("level", "deviation"), [(1.5, 1.2), (0, 4), (16, 3), (12, 8)])
def test_noise_alone_is_black_but_a_dim_street_under_it_is_not(pipeline, frames, level, deviation):
    front = frames[0].images["front"]
    noise = np.random.default_rng(0).normal(level, deviation, front.shape)
    for gain, status in (0, "degraded"), (0.02 * deviation, "ok"):
        image = (noise + gain * front).round().clip(0).astype(np.uint8)
        assert last_result(pipeline, frames[:1], [image]).status == status
