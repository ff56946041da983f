from dataclasses import replace

import numpy as np
import pytest
import torch
from rigs import by_homography, lopsided_rig, wide_rig

from fastbev import Error
from fastbev.geometry import Rig, builtin_rig, pose
from fastbev.simulate import MAX_OBJECTS, Simulator, casting


def two_frames(rig):
    rig = rig.map(lambda camera: camera.resize(camera.width // 2, camera.height // 2))
    return rig, Simulator(rig, samples=1).clips([1, 4], [[5.0], [5.0]])


@pytest.fixture(scope="module")
def every_lens():
    """Distorted, fisheye, mirrored, padded and masked cameras."""
    return two_frames(lopsided_rig())


@pytest.fixture(scope="module")
def wide_lenses():
    return two_frames(wide_rig())


def views(rig, clips):
    for drive in range(len(clips.images)):
        for index, camera in enumerate(rig):
            placed = replace(camera, ego_from_camera=clips.ego_from_camera[drive, 0, index].numpy())
            part = (drive, 0, index, slice(camera.height), slice(camera.width))
            yield drive, placed, clips.images[part].numpy(), clips.instances[part].numpy()


def ranges_to_boxes(camera, boxes):
    """(H, W, K): how far each pixel's ray goes to each box, or inf."""
    pixels = np.stack(np.meshgrid(np.arange(camera.width), np.arange(camera.height)), -1)
    centre = np.array([camera.lens.cx, camera.lens.cy])
    rays, valid = camera.lens.rays(np.where(camera.mirror, 2 * centre - pixels, pixels))
    rays = (rays @ camera.ego_from_camera[:3, :3].T)[..., None, :]
    enter, leave = 0.0, np.inf
    cos, sin, zero = np.cos(boxes[:, 6]), np.sin(boxes[:, 6]), np.zeros(len(boxes))
    axes = np.array([(cos, sin, zero), (-sin, cos, zero), (zero, zero, zero + 1)])
    for axis, size in zip(axes.transpose(0, 2, 1), boxes[:, 3:6].T, strict=True):
        middle = ((boxes[:, :3] - camera.ego_from_camera[:3, 3]) * axis).sum(-1)
        with np.errstate(all="ignore"):
            a, b = ((middle + s * (size / 2 + 0.002)) / (rays * axis).sum(-1) for s in (-1, 1))
        enter, leave = np.maximum(enter, np.minimum(a, b)), np.minimum(leave, np.maximum(a, b))
    return np.where((enter < leave) & (valid & camera.shows(pixels))[..., None], enter, np.inf)


@pytest.mark.parametrize("lenses", ["every_lens", "wide_lenses"])
def test_objects_are_inside_their_boxes_and_fill_them(request, lenses):
    rig, clips = request.getfixturevalue(lenses)
    drawn = expected = 0
    for drive, camera, _, instances in views(rig, clips):
        boxes = clips.boxes[drive, 0][clips.classes[drive, 0] >= 0].double().numpy()
        ranges = ranges_to_boxes(camera, boxes)
        rows, columns = np.nonzero((instances >= 0) & (instances < MAX_OBJECTS))
        assert np.isfinite(ranges[rows, columns, instances[rows, columns]]).all()
        in_a_box = np.isfinite(ranges.min(-1)) & (instances < MAX_OBJECTS)
        drawn += (instances == ranges.argmin(-1))[in_a_box].sum()
        expected += in_a_box.sum()
    assert expected > 3000
    assert drawn > 0.65 * expected


def test_observed_means_that_a_pixel_shows_it(every_lens):
    _, clips = every_lens
    for instances, observed, classes in zip(
        clips.instances, clips.observed, clips.classes, strict=True
    ):
        assert torch.equal(observed[0], torch.isin(torch.arange(MAX_OBJECTS), instances))
        assert 0 < observed.sum() < (classes >= 0).sum()
        assert (classes[observed] >= 0).all()


def test_the_map_is_where_the_pixels_show_asphalt_and_stripes(every_lens):
    rig, clips = every_lens
    samples = []
    for drive, camera, image, instances in views(rig, clips):
        pixels = np.stack(np.meshgrid(np.arange(camera.width), np.arange(camera.height)), -1)
        points, hit = camera.ground_points(pixels)
        hit &= (instances < 0) & (np.linalg.norm(points, axis=-1) < 16)
        labels = clips.segmentation(0, torch.tensor(points[hit][:, :2]).expand(2, -1, -1))[drive]
        if drive == 1:
            samples.append(np.column_stack([labels.T, image[hit]]).astype(float))
    drivable, crossing, red, green, blue = np.concatenate(samples).T
    plain, paving = (drivable == 1) & (crossing == 0), drivable == 0
    assert min(plain.sum(), paving.sum(), crossing.sum()) > 300
    # Asphalt is a bluer grey than paving, and far bluer than grass.
    blueness = blue / green / np.median((blue / green)[plain])
    assert (blueness[plain] > 0.95).mean() > 0.9
    assert (blueness[paving] < 0.95).mean() > 0.9
    bright = red > 1.4 * np.median(red[plain])
    assert 0.35 < bright[crossing == 1].mean() < 0.7
    assert bright[plain].mean() < 0.08


def test_what_a_camera_does_not_show_is_black(every_lens):
    for _, camera, image, instances in views(*every_lens):
        pixels = np.stack(np.meshgrid(np.arange(camera.width), np.arange(camera.height)), -1)
        hidden = ~camera.shows(pixels)
        assert not image[hidden].any()
        assert (instances[hidden] == -1).all()
        assert image[~hidden].mean() > 40


def assert_alike(first, second):
    """Rounding may send a few rays to the other side of an edge."""
    difference = (first.cpu().int() - second.cpu().int()).abs()
    assert (difference > 1).float().mean() < 2e-3


def test_a_frame_depends_on_its_seed_and_time_alone(simulator, small_rig, device):
    alone = simulator.clips([2**31 + 5], [[3.5]])
    with torch.autocast(device, torch.bfloat16):
        among = Simulator(small_rig, device).clips([8, 2**31 + 5], [[0.0, 1.0], [3.0, 3.5]])
    assert_alike(among.images[1, 1], alone.images[0, 0])
    for name in ("boxes", "classes", "tracks", "world_from_ego", "ego_from_camera"):
        mine, theirs = getattr(alone, name)[0, 0], getattr(among, name)[1, 1].cpu()
        torch.testing.assert_close(mine, theirs, atol=1e-3, rtol=0)
    assert torch.equal(simulator.clips([2**31 + 5], [[3.5]]).images, alone.images)
    assert (among.images[0, 0] != among.images[1, 0]).float().mean() > 0.9
    assert not torch.equal(among.ego_from_camera[1, 0], among.ego_from_camera[1, 1])


def test_compiled_it_is_whole_graphs_and_gives_the_same(simulator, small_rig, device):
    torch._dynamo.utils.counters.clear()
    compiled = Simulator(small_rig, device, compile=device == "cuda" or "eager")
    seeds, times = torch.tensor([1, 2]), torch.tensor([[5.0], [2.0]])
    got, wanted = compiled.clips(seeds.to(device), times.to(device)), simulator.clips(seeds, times)
    assert not torch._dynamo.utils.counters["graph_break"]
    assert_alike(got.images, wanted.images)
    torch.testing.assert_close(got.boxes.cpu(), wanted.boxes, atol=1e-3, rtol=0)
    assert (got.observed.cpu() != wanted.observed).sum() <= 2


def test_choosing_candidates_by_tile_loses_next_to_nothing(monkeypatch):
    rig = Rig([builtin_rig()["front"].resize(352, 198).crop(112, 80, 128, 64)])
    monkeypatch.setattr(casting, "BUSY_SHARE", 1.0)  # the crop is all horizon
    culled = Simulator(rig, samples=1).clips([1], [[5.0]]).instances

    def everything(of_solids, of_tiles):
        count = of_solids.shape[-1]
        return torch.arange(1, count + 1, dtype=torch.int32).repeat(1, of_tiles[0].numel(), 1)

    monkeypatch.setattr(casting, "count_candidates", everything)
    monkeypatch.setattr(casting, "CANDIDATES", (960, 960))
    exhaustive = Simulator(rig, samples=1).clips([1], [[5.0]]).instances
    assert len(exhaustive.unique()) > 6
    assert (culled != exhaustive).float().mean() < 1e-3


def test_more_rays_a_pixel_smooth_the_edges(small_rig):
    rig = Rig([small_rig["front"]])
    fine = Simulator(rig.map(lambda c: c.resize(256, 144))).clips([4], [[5.0]]).images
    truth = fine.float().view(36, 4, 64, 4, 3).mean((1, 3))
    errors = [
        (Simulator(rig, samples=samples).clips([4], [[5.0]]).images - truth).square().mean()
        for samples in (1, 2, 4)
    ]
    assert errors[0] > 1.3 * errors[1] > 1.3**2 * errors[2]


def test_a_ground_homography_becomes_its_pose(small_rig):
    recovered = Simulator(small_rig.map(lambda camera: by_homography(camera, -3.0))).rig
    for camera, original in zip(recovered, small_rig, strict=True):
        np.testing.assert_allclose(camera.ego_from_camera, original.ego_from_camera, atol=1e-9)


@pytest.mark.parametrize(
    ("seeds", "times", "message"),
    [
        ([0.5], [[0.0]], "whole numbers"),
        ([2**64], [[0.0]], "below 2"),
        ([0, 1], [[0.0]], r"expected \(2, T\)"),
        ([0], [[float("nan")]], "not finite"),
    ],
)
def test_bad_seeds_and_times_are_refused(simulator, seeds, times, message):
    with pytest.raises(Error, match=message):
        simulator.clips(seeds, times)


def test_rigs_that_cannot_be_drawn_are_refused(small_rig):
    with pytest.raises(Error, match="'front' is at height 0 m"):
        Simulator(small_rig.map(lambda camera: replace(camera, ego_from_camera=pose(yaw_deg=0))))
    with pytest.raises(Error, match="resize the rig"):
        Simulator(small_rig.map(lambda camera: camera.resize(8000, 8000)))


def test_nothing_is_read_back_from_the_device(small_rig):
    """The meta device holds no values, and refuses to mix with tensors left on the host."""
    simulator = Simulator(small_rig, "meta")
    seeds, times = torch.arange(3, device="meta"), torch.zeros(3, 2, device="meta")
    clips = simulator.clips(seeds, times)
    assert clips.images.shape == (3, 2, 6, 36, 64, 3)
    assert clips.segmentation(1, torch.zeros(3, 5, 7, 2, device="meta")).shape == (3, 2, 5, 7)


@pytest.mark.gpu
def test_a_cuda_graph_replays_it_with_new_seeds(small_rig):
    simulator = Simulator(small_rig, "cuda")
    seeds, times = torch.tensor([1], device="cuda"), torch.ones(1, 1, device="cuda")
    wanted = simulator.clips(seeds + 1, times)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        got = simulator.clips(seeds, times)
    seeds += 1
    graph.replay()
    assert torch.equal(got.images, wanted.images)
