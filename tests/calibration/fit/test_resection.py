import json
from dataclasses import replace

import numpy as np
import pytest
from calibration.yard import fisheye_car
from numpy.testing import assert_allclose
from rigs import aimed, by_homography, lopsided_rig, wide_rig

from fastbev import Error
from fastbev.calibration import place_camera
from fastbev.calibration.fit.report import RigFit
from fastbev.calibration.fit.resection import read_points
from fastbev.data import write_image
from fastbev.geometry import Rig

pytestmark = pytest.mark.filterwarnings("error")

CAR = fisheye_car()
LEFT = CAR["left"]
POINTS = np.array([(0.5, 2), (3.5, 2), (3.5, 4), (0.5, 4), (2, 3), (1.2, 1.5), (2.9, 2.6), (5, 3)])
CLEAN = "camera,u,v,x,y\nleft,10.5,20,1.25,-2\nback,1,2,0.001,4\n"


def shown(camera, points):
    pixels, seen = camera.project(np.pad(points, ((0, 0), (0, 1))))
    assert seen.all()
    return pixels


def lost(camera):
    return replace(camera, ego_from_camera=aimed((-7, 3, 9), 120, -60, 170))


@pytest.mark.parametrize("camera", [*lopsided_rig(), *wide_rig()], ids=lambda c: c.lens.model)
def test_four_points_place_any_camera_from_anywhere(camera):
    lattice = np.mgrid[-9:9:0.5, -9:9:0.5, :1].reshape(3, -1).T
    seen = lattice[camera.project(lattice)[1], :2]
    points = seen[[(seen @ way).argmax() for way in ((1, 0.6), (-0.6, 1), (-1, -0.6), (0.6, -1))]]
    points = np.unique([*points, seen[len(seen) // 2]], axis=0)[:4]
    placed = place_camera(lost(camera), shown(camera, points), points)
    assert_allclose(placed.ego_from_camera, camera.ego_from_camera, atol=1e-5)
    assert replace(placed, ego_from_camera=camera.ego_from_camera) == camera


def test_points_behind_the_image_plane_count():
    camera = replace(LEFT, ego_from_camera=aimed((2, 1, 1), 90, 5), footprint=None)
    points = np.array([(7, 0.7), (-3, 0.75), (1, 3), (4, 4)])
    assert (camera.rays_to(np.pad(points, ((0, 0), (0, 1))))[:2, 2] < 0).all()
    placed = place_camera(lost(camera), shown(camera, points), points)
    assert_allclose(placed.ego_from_camera, camera.ego_from_camera, atol=1e-6)


def test_careful_measurements_are_accepted_and_accurate():
    rng = np.random.default_rng(0)
    for _ in range(10):
        pixels = shown(LEFT, POINTS) + rng.normal(0, 1, POINTS.shape)
        placed = place_camera(lost(LEFT), pixels, POINTS + rng.normal(0, 0.005, POINTS.shape))
        assert_allclose(placed.ego_from_camera[:3, :3], LEFT.ego_from_camera[:3, :3], atol=0.01)
        assert_allclose(placed.ego_from_camera[:3, 3], LEFT.ego_from_camera[:3, 3], atol=0.03)


def typo(count, *changes):
    points = POINTS[:count].copy()
    for index, value in changes:
        points[index] = value
    return points


@pytest.mark.parametrize(
    ("points", "message"),
    [
        (POINTS[:3], "3 points, expected 4"),
        (POINTS[:4] * (1, -1), "mirrored"),
        (POINTS[:, ::-1], "mirrored"),
        (POINTS * 100, "in metres"),
        (typo(4, (2, (3.5, 2))), "point 2 and point 3 are the same place"),
        (typo(4, (2, (5.3, 4))), "a fifth would show which"),
        (typo(5, (0, (-0.5, 2))), ": point 1 does not agree"),
        (typo(8, (6, (29, 2.6))), ": point 7 does not agree"),
        (typo(8, (1, (3.5, -2)), (5, (2.1, 1.5))), ": point 2 and point 6 do not agree"),
        (typo(4, (0, (np.nan, 2))), "finite"),
    ],
)
def test_wrong_points_are_named(points, message):
    with pytest.raises(Error, match=f"camera 'left'.*{message}"):
        place_camera(LEFT, shown(LEFT, POINTS[: len(points)]), points)


@pytest.mark.parametrize(
    ("points", "message"),
    [
        ([(0, 2), (1, 2.5), (2, 3), (4, 4)], "on one line"),
        ([(2, 5), (2.1, 5), (2.1, 5.1), (2, 5.1)], "too close together"),
    ],
)
def test_points_that_leave_the_pose_open_are_refused(points, message):
    with pytest.raises(Error, match=message):
        place_camera(LEFT, shown(LEFT, np.array(points)), points)


@pytest.mark.parametrize(("pixel", "where"), [((970, 9), "960 x 640"), ((1, 1), "lens's field")])
def test_a_pixel_that_shows_nothing_is_named(pixel, where):
    with pytest.raises(Error, match=f"point 4: pixel .* outside the {where}"):
        place_camera(LEFT, [*shown(LEFT, POINTS[:3]), pixel], POINTS[:4])


@pytest.mark.parametrize(
    "text",
    [
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "\r").upper(),
        "sep=;\n" + CLEAN.replace(",", ";").replace(".", ",") + ";;;;\n",
        CLEAN.replace(",", "\t").replace("0.001", "1e-3").replace("-2", "\N{MINUS SIGN}2"),
        "# tape\n\n" + CLEAN.replace(",", "   "),
        'Garage\nX (m), y_m,z,note,"Camera",u [px],v\n'
        '1.25,-2,0,"a, b",left,10.5,20\n.001,4,,,back,1,2',
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(tmp_path, text):
    (tmp_path / "é p.csv").write_bytes(text.encode())
    read = read_points(tmp_path / "é p.csv", CAR.names)
    rows = {name: np.hstack(each[:2]).tolist() for name, each in read.items()}
    assert rows == {"left": [[10.5, 20, 1.25, -2]], "back": [[1, 2, 0.001, 4]]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no line names the columns"),
        ("camera,u,v,x,y\n", "no points"),
        (CLEAN.replace("x,y", "x (cm),y"), r"line 1: column 'x \(cm\)' must be in m"),
        (CLEAN.replace("x,y", "x,y,X"), "two columns are named x"),
        (CLEAN.replace("1.25", "1,25"), "line 2: there are 6 values for 5 columns"),
        (CLEAN.replace("10.5", '"1,005"'), "line 2: u is 1,005, where the comma"),
        (CLEAN.replace("1.25", "nan"), "line 2: x is 'nan'"),
        (CLEAN.replace(",4\n", "\n"), "line 3: y is missing"),
        (CLEAN.replace("back", "rear"), "line 3: the rig has no camera 'rear'"),
        ("camera,u,v,x,y,z\nleft,1,2,3,4,0.5", "line 2: z is 0.5"),
    ],
)
def test_a_bad_file_names_its_line(tmp_path, text, message):
    (tmp_path / "p.csv").write_text(text)
    with pytest.raises(Error, match=f"p.csv: .*{message}"):
        read_points(tmp_path / "p.csv", CAR.names)


def test_the_command_places_only_cameras_with_points(run, tmp_path):
    rough = CAR.map(lambda c: by_homography(c.moved(aimed((1, 0, 0), 90, -90))) if c == LEFT else c)
    rough.save("rig.yaml")
    rows = [f"left,{u},{v},{x},{y}" for u, v, x, y in np.hstack([shown(LEFT, POINTS), POINTS])]
    (tmp_path / "p.csv").write_text("\n".join(["camera,u,v,x,y", *rows]))
    report = json.loads(
        run(*["rig", "fit", "rig.yaml", "--points", "p.csv", "-o", "out.yaml", "--json"]).out
    )
    assert report["points"][0]["after"] < 1e-3
    assert list(report["left_alone"]) == ["front", "back", "right"]
    fitted = Rig.load("out.yaml")
    assert_allclose(fitted["left"].ego_from_camera, LEFT.ego_from_camera, atol=1e-6)
    assert fitted["front"] == CAR["front"]

    assert (
        "one of the inputs"
        in run(*["rig", "fit", "rig.yaml", "--points", "p.csv", "-o", "rig.yaml"]).err
    )
    assert Rig.load("rig.yaml") == rough
    (tmp_path / "notes.yaml").write_text("mine: 1")
    other = run("rig", "fit", "rig.yaml", "--points", "p.csv", "-o", "notes.yaml")
    assert "is not a rig file" in other.err
    assert (tmp_path / "notes.yaml").read_text() == "mine: 1"
    rows[2] += "0e1"
    (tmp_path / "p.csv").write_text("\n".join(["camera,u,v,x,y", *rows]))
    refused = run(*["rig", "fit", "rig.yaml", "--points", "p.csv", "-o", "new.yaml"])
    assert refused.status
    assert "p.csv: camera 'left': line 4 does not agree" in refused.err
    assert not (tmp_path / "new.yaml").exists()


def test_a_fit_that_met_damage_is_written_with_status_1(run, tmp_path, monkeypatch):
    rig = Rig([LEFT.resize(48, 32)])
    rig.save("rig.yaml")
    (tmp_path / "left").mkdir()
    for frame in range(4):
        write_image(tmp_path / "left" / f"{frame}.png", np.zeros((32, 48, 3), np.uint8))
    (tmp_path / "left/3.png").write_bytes((tmp_path / "left/3.png").read_bytes()[:50])
    monkeypatch.setattr("fastbev.cli.rig.fit_rig", lambda *_: RigFit(rig, [], [], [], {}, []))
    result = run("rig", "fit", "rig.yaml", "left=left", "-o", "out.yaml")
    assert result.status == 1
    assert "3.png" in result.err
    assert Rig.load("out.yaml") == rig
