from itertools import islice

import numpy as np
import pytest
import torch

import fastbev
from fastbev.draw.boxes import box_corners
from fastbev.geometry.poses import inverse
from fastbev.train.augmentation import ImageChange, changed_boxes, draw_new_from_old
from fastbev.train.batches import Share, batches_for
from fastbev.train.following import history_choice
from fastbev.train.recipe import BevAugmentation, DataSettings, Recipe
from fastbev.train.sources import open_source

CPU = torch.device("cpu")
BEV = {"rotation_deg": 40, "scale": (0.8, 1.2), "mirror": 1}


def batches_of(model, path, device=CPU, share=Share(), **settings):  # noqa: B008
    recipe = Recipe(data={"path": str(path)}, steps=1, **{"batch": 2} | settings)
    source = open_source(DataSettings(path=str(path)), model.rig, device)
    return batches_for(model, source, recipe, device, share)


def first(batches, device=CPU):
    return batches.batch({name: t.to(device) for name, t in next(batches.draws(0)).items()})


@pytest.mark.parametrize(
    "change",
    [ImageChange(), ImageChange(1.4, (0.1, -0.2), True), ImageChange(0.7, (-0.1, 0.1), True)],
)
def test_a_point_stays_under_its_pixel(change):
    camera, point = fastbev.builtin_rig()["front"], (12, 1.5, 0.8)
    rows, columns = np.mgrid[:900, :1600]
    u, v = camera.project(point)[0]
    spot = 250 * np.exp(-((columns - u) ** 2 + (rows - v) ** 2) / 800)
    changed, image = change.apply(camera, spot.astype(np.uint8)[..., None].repeat(3, 2), 320, 128)
    weights = image[..., 0] / image[..., 0].sum()
    centre = weights.sum(0) @ np.arange(320), weights.sum(1) @ np.arange(128)
    np.testing.assert_allclose(changed.project(point)[0], centre, atol=0.05)
    assert any(changed.padding) == (change.zoom < 1)


def test_no_change_gives_what_a_model_is_scored_on(model):
    rig = fastbev.builtin_rig()
    image = np.random.default_rng(0).integers(256, size=(900, 1600, 3), dtype=np.uint8)
    camera, fitted = ImageChange().apply(rig["front"], image, 64, 32)
    assert camera == model.input_rig(rig)["front"]
    np.testing.assert_array_equal(fitted, model.prepare(dict.fromkeys(rig.names, image), rig)[0])


def test_a_mirrored_box_keeps_its_corners_and_front():
    matrix = draw_new_from_old(BevAugmentation(**BEV), np.random.default_rng(1))
    box = np.array([[10, 3, 1, 4, 2, 1.5, 0.4, 5, 1]])
    changed = changed_boxes(torch.tensor(box[None]), torch.tensor(matrix[None]))[0].numpy()
    left_for_right = [1, 0, 3, 2, 5, 4, 7, 6]
    expected = box_corners(box)[:, left_for_right] @ matrix[:3, :3].T
    np.testing.assert_allclose(box_corners(changed), expected)
    np.testing.assert_allclose(changed[0, 7:], matrix[:2, :2] @ (5, 1))


@pytest.mark.parametrize("stored", [False, True])
def test_everything_follows_a_change_of_the_ego_frame(model, folder, stored):
    path = folder if stored else "simulator"
    plain = first(batches_of(model, path))
    changed = first(batches_of(model, path, augmentation={"bev": BEV}))

    def square(shot):
        top = shot.calibration.matrices[:, 0]
        return torch.cat([top, torch.eye(4)[3:].expand(len(top), 1, 4)], 1)

    def seen_by_camera(batch):
        boxes = batch.targets[0].boxes
        centres = (square(batch.now).inverse()[:, :3, :3] @ boxes[..., :3].mT).mT
        between = square(batch.now).inverse() @ batch.now_from_before @ square(batch.before)
        return centres, between

    assert torch.equal(plain.now.images, changed.now.images)
    assert not torch.allclose(plain.targets[0].boxes, changed.targets[0].boxes)
    torch.testing.assert_close(seen_by_camera(changed), seen_by_camera(plain), atol=1e-3, rtol=0)

    mirrored = first(batches_of(model, path, augmentation={"bev": {"mirror": 1}}))
    road = plain.targets[0].segmentation
    assert torch.equal(mirrored.targets[0].segmentation, road.flip(2))
    assert not torch.equal(road, road.flip(2))


def test_a_simulated_pair_moves_as_its_poses_say(model, device):
    batches = batches_of(model, "simulator", torch.device(device))
    draw = next(batches.draws(0))
    clips = fastbev.simulate.Simulator(model.rig).clips(draw["seeds"], draw["times"])
    before, now = clips.world_from_ego[0].numpy()
    motion = first(batches, device).now_from_before[0].cpu()
    np.testing.assert_allclose(motion, inverse(now) @ before, atol=1e-3)
    assert draw["seeds"].max() < fastbev.simulate.FIRST_SCORING_SEED


def test_two_processes_share_out_each_pass(model, folder):
    settings = {"batch": 1, "augmentation": {"without_history": 0}}
    draws = [
        draw
        for rank in (0, 1)
        for draw in islice(batches_of(model, folder, CPU, Share(rank, 2), **settings).draws(0), 2)
    ]
    assert len({draw["now.images"].numpy().tobytes() for draw in draws}) == 4
    assert sorted(draw["has_history"].item() for draw in draws) == [False, True, True, True]


@pytest.mark.parametrize(
    ("ages", "chosen"), [((0.6, 0.5, 0.4), 1), ((0.62, 0.1), 0), ((1.0,), None), ((), None)]
)
def test_a_history_is_about_as_old_as_the_model_expects(ages, chosen):
    now = 1_700_000_000 * 10**9
    assert history_choice([now - round(age * 1e9) for age in ages], now, 0.5) == chosen
