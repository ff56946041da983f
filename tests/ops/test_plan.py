import copy
import gc
import pickle
from dataclasses import replace

import numpy as np
import pytest
from ops.support import Case, lopsided_case
from rigs import blind_rig, homography_rig, lopsided_grid, lopsided_rig, random_rig

import fastbev
from fastbev import Error, Plan
from fastbev.geometry import Fisheye, Footprint, Grid, Rig, pose


@pytest.fixture
def path(tmp_path, case):
    case.plan.save(tmp_path / "rig.plan")
    return tmp_path / "rig.plan"


def assert_same_plan(plan, case):
    for name in ("feature_shape", "grid_shape", "cameras", "sampling", "overlap", "fingerprint"):
        assert getattr(plan, name) == getattr(case.plan, name)
    features = case.features(3).numpy()
    assert np.array_equal(plan.seen, case.plan.seen)
    assert np.array_equal(fastbev.project(features, plan), fastbev.project(features, case.plan))


def test_a_plan_describes_itself():
    plan = lopsided_case("nearest", "last").plan
    assert (plan.cameras, plan.feature_shape, plan.grid_shape) == (5, (13, 22), (3, 37, 53))
    assert (plan.sampling, plan.overlap) == ("nearest", "last")
    assert (plan.seen.dtype, plan.seen.shape) == (bool, (3, 37, 53))


def test_a_plan_cannot_be_changed():
    plan = lopsided_case().plan
    with pytest.raises(AttributeError):
        plan.overlap = "first"
    assert not plan.seen.flags.writeable or not np.shares_memory(plan.seen, plan.seen)


@pytest.mark.parametrize("seed", range(60))
def test_seen_is_the_cameras_visibility(seed):
    flat = seed % 3 == 0
    rig = random_rig(np.random.default_rng(seed), 1 + seed % 2, homographies=flat)
    case = Case(rig, Grid((-9.03, 11.07), (-8.01, 6.99), 0.1, (0,) if flat else (0, 2.1)), (7, 9))
    visible = np.any([camera.project(case.grid.points())[1] for camera in rig], axis=0)
    assert (case.plan.seen != visible).sum() <= 2
    assert np.array_equal(case.plan.seen[case.clear], visible[case.clear])


@pytest.mark.parametrize(
    "make",
    [lambda: lopsided_case("nearest", "blend"), lambda: Case(blind_rig(), lopsided_grid(), (2, 3))],
)
def test_saved_pickled_and_copied_plans_are_the_same(tmp_path, make):
    case = make()
    case.plan.save(str(tmp_path / "plän"))
    assert [file.name for file in tmp_path.iterdir()] == ["plän"]
    assert_same_plan(Plan.load(tmp_path / "plän", case.rig, case.grid), case)
    assert_same_plan(pickle.loads(pickle.dumps(case.plan)), case)
    assert_same_plan(copy.deepcopy(case.plan), case)


def test_building_twice_gives_the_same_file(path):
    lopsided_case().plan.save(path.with_name("again"))
    assert path.with_name("again").read_bytes() == path.read_bytes()


def test_a_plan_outlives_an_equal_one(device):
    cases = [lopsided_case(feature_shape=(6, 7)) for _ in range(3)]
    features = cases[0].features(2).to(device).requires_grad_()
    assert all(case.plan for case in cases)
    del cases[0], cases[-1]
    gc.collect()
    cases[0].check(fastbev.project(features, cases[0].plan), features)


def with_left(**changes):
    return lambda rig: rig.map(lambda c: replace(c, **changes) if c.name == "left" else c)


def with_lens(**changes):
    return with_left(lens=replace(lopsided_rig()["left"].lens, **changes))


ONE_MORE_HIDDEN = lopsided_rig()["left"].mask & (np.arange(190 * 250) != 999).reshape(190, 250)
STALE_RIGS = {
    "raised by a millimetre": lambda rig: rig.map(lambda c: c.moved(pose((0, 0, 0.001)))),
    "reordered": lambda rig: Rig(reversed(rig)),
    "one fewer": lambda rig: Rig(rig.cameras[:-1]),
    "footprint": lambda rig: Rig(rig, Footprint((-1, 3), (-1, 1))),
    "centre": with_lens(cx=122.41),
    "distortion": with_lens(distortion=(-0.04, 0.02, -0.006, 0.0005)),
    "field of view": with_lens(fov_deg=195),
    "lens": with_left(lens=Fisheye(61, 63, 122.4, 97.1)),
    "mirror": with_left(mirror=(False, True)),
    "padding": with_left(padding=(0, 0, 0, 1)),
    "no mask": with_left(mask=None),
    "one mask pixel": with_left(mask=ONE_MORE_HIDDEN),
}


@pytest.mark.parametrize("change", STALE_RIGS)
def test_a_plan_for_another_rig_is_refused(case, path, change):
    rig = STALE_RIGS[change](case.rig)
    with pytest.raises(Error, match="rig"):
        case.plan.check(rig, case.grid)
    with pytest.raises(Error, match="rig"):
        Plan.load(path, rig=rig, grid=case.grid)


@pytest.mark.parametrize(
    "changes",
    [{"x": (-7.2, 14.0)}, {"y": (-6.1, 9.1)}, {"cell": 0.2}, {"heights": (0, -0.3, 0.85)}],
)
def test_a_plan_for_another_grid_is_refused(case, changes):
    with pytest.raises(Error, match="grid"):
        case.plan.check(case.rig, replace(case.grid, **changes))


def test_a_rig_alone_is_not_silently_left_unchecked(case, path):
    with pytest.raises(Error, match="grid"):
        Plan.load(path, rig=Rig(reversed(case.rig)))


def test_names_and_a_trip_through_a_rig_file_keep_the_fingerprint(case, path):
    case.rig.map(lambda c: replace(c, name=c.name.upper())).save(path.with_name("rig.yaml"))
    assert_same_plan(Plan.load(path, Rig.load(path.with_name("rig.yaml")), case.grid), case)


def assert_refused(path, data):
    path.write_bytes(data)
    with pytest.raises(Error, match=r"rig\.plan"):
        Plan.load(path)


def test_a_truncated_or_extended_plan_is_refused(path):
    data = path.read_bytes()
    for length in (*range(0, 130, 3), len(data) // 2, len(data) - 16, len(data) - 1):
        assert_refused(path, data[:length])
    assert_refused(path, data + b"\0")
    assert_refused(path, b"format: 1\ncameras: {}\n" * 20)


def test_a_tampered_plan_is_refused(path):
    data, rng = path.read_bytes(), np.random.default_rng(0)
    for position in (*range(160), *rng.integers(len(data), size=100), len(data) - 1):
        tampered = bytearray(data)
        tampered[position] ^= 1 << rng.integers(8)
        assert_refused(path, tampered)


def test_file_errors_are_named_and_leave_nothing_behind(case, tmp_path):
    (tmp_path / "folder").mkdir()
    for name in ("absent/rig.plan", "folder"):
        with pytest.raises(Error, match=name):
            Plan.load(tmp_path / name)
        with pytest.raises(Error, match=name):
            case.plan.save(tmp_path / name)
    assert [file.name for file in tmp_path.rglob("*")] == ["folder"]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"feature_shape": (0, 5)}, "feature"),
        ({"feature_shape": (5, -1)}, "-1"),
        ({"feature_shape": (32769, 5)}, "32769"),
        ({"feature_shape": (2**32 + 5, 5)}, "feature"),
        ({"feature_shape": (5.5, 5)}, "feature"),
        ({"feature_shape": (3, 5, 5)}, "feature"),
        ({"feature_shape": 5}, "feature"),
        ({"sampling": "cubic"}, "cubic"),
        ({"overlap": "max"}, "max"),
        ({"rig": homography_rig()}, "front.*height"),
        ({"rig": "rig.yaml"}, "Rig"),
        ({"grid": (200, 200)}, "Grid"),
    ],
)
def test_bad_settings_are_named(case, changes, cause):
    settings = {"rig": case.rig, "grid": case.grid, "feature_shape": (5, 5), **changes}
    with pytest.raises(Error, match=cause):
        Plan.build(**settings)
