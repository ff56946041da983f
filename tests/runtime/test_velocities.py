"""Velocities at any frame rate, in a pipeline and in the scoring of a checkpoint."""

import numpy as np
import pytest
import tiny_model
import torch
from tiny_model import RIG, frame

import fastbev
from fastbev.data import Frame
from fastbev.evaluate.models import Follower, moment_of
from fastbev.simulate import FIRST_SCORING_SEED, Simulator

# The seconds between frames, and the age of the last one's history.
TIMINGS = {
    "10 Hz": ([0.1] * 7, 0.5),
    "5 Hz": ([0.2] * 4, 0.4),
    "3 Hz": ([1 / 3] * 3, 1 / 3),
    "1.5 Hz": ([2 / 3] * 2, 2 / 3),
    "uneven": ([0.05, 0.3, 0.02, 0.24], 0.56),
    "1 Hz": ([1.0] * 2, 0),
    "2 Hz in milliseconds": ([0.5e-6] * 2, 0),
}


@pytest.mark.parametrize(("steps", "age"), TIMINGS.values(), ids=TIMINGS)
def test_a_pipeline_and_a_checkpoint_scale_alike_or_say_that_they_cannot(bundle, steps, age):
    model, pipeline = tiny_model.model(), fastbev.Pipeline.load(bundle)
    follower = Follower(model)
    for index, seconds in enumerate(np.cumsum([0, *steps])):
        images, pose, stamp = frame(index)[0], np.eye(4), round(seconds * 1e9)
        result = pipeline.step(images, pose, stamp)
        stored = Frame("", "", stamp, RIG, pose, images)
        expected = follower(moment_of(model, stored, torch.device("cpu")))
        assert expected.had_history == ("no_history" not in result.events)
    assert result.history_age == pytest.approx(age, abs=1e-6)
    assert ("no_history" in result.events) == (age == 0)
    assert ("nanoseconds" in result.message) == ("bad_stamp" in result.events) == (steps[0] < 1e-3)
    np.testing.assert_allclose(result.boxes[0, 7:], expected.boxes[0, 0, 7:], rtol=0.02)


def test_a_reused_box_keeps_its_speed_when_the_age_of_the_history_changes():
    bundle = fastbev.Bundle.from_bytes(tiny_model.reusing_bundle_bytes())
    pipeline = fastbev.Pipeline.load(bundle)
    _, first, second = (pipeline.step(frame(0)[0], np.eye(4), ms * 10**6) for ms in (0, 350, 600))
    assert (first.work_share, second.work_share, second.history_age) == (1, 0, 0.6)
    assert np.abs(first.boxes[:, 7:]).max() > 0
    np.testing.assert_allclose(second.boxes[:, 7:], first.boxes[:, 7:], rtol=1e-4)


def test_the_demo_model_finds_true_speeds_at_several_rates():
    pipeline = fastbev.Pipeline.load("demo", min_score=0.4, reuse=False)
    rig, ages = pipeline.bundle.rig, (1 / 3, 0.4, 0.6)
    times, ratios = [*(4 - age for age in ages), 4], {age: [] for age in ages}
    for seed in range(FIRST_SCORING_SEED, FIRST_SCORING_SEED + 3):  # each has few fast objects
        clips = Simulator(rig, samples=1).clips([seed], [times])
        true = clips.boxes[0, -1][clips.classes[0, -1] >= 0].numpy()
        for earlier, age in enumerate(ages):
            pipeline.reset()
            for index in earlier, -1:
                found = pipeline.step(
                    dict(zip(rig.names, clips.images[0, index].numpy(), strict=True)),
                    clips.world_from_ego[0, index].numpy(),
                    round(times[index] * 1e9),
                    ego_from_camera=clips.ego_from_camera[0, index].numpy(),
                ).boxes
            ratios[age] += [
                box[7:] @ wanted[7:] / (wanted[7:] @ wanted[7:])
                for wanted in true[np.hypot(*true[:, 7:].T) > 3]
                for box in found[np.hypot(*(found[:, :2] - wanted[:2]).T) < 1]
            ]
    # Unscaled, the first two would be 0.7.
    assert [np.median(ratios[age]) for age in ages] == pytest.approx([1] * 3, abs=0.15)
