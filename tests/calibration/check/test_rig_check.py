"""The check's figures, pictures and command."""

import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from calibration.planted import plant, rig_of
from calibration.yard import fisheye_car, knocked, photograph
from rigs import aimed, level_camera, lopsided_rig

from fastbev import Camera, DoubleSphere, Footprint, Polynomial, Rig, Unified, data
from fastbev.calibration import check_rig
from fastbev.calibration.overlaps import measure_coverage
from fastbev.draw import canvas

LENSES = (
    Unified(400, 400, 320, 200, xi=1.2),
    DoubleSphere(150, 150, 320, 200, xi=-0.2, alpha=0.6),
    Polynomial(1, 1, 320, 200, (170, -10, 8)),
)
CAMERAS = [
    *lopsided_rig().cameras[:3],
    *(Camera(lens.model, 640, 400, lens, aimed((1, 0.3, 1.2), 30, 25, 4)) for lens in LENSES),
]


def test_coverage_of_one_level_camera():
    coverage = measure_coverage(Rig([level_camera()], Footprint((-1, 1), (-1, 1))))
    nearest, half = 1.5 * 500 / 359.5, coverage.grid.x[1]
    assert coverage.blind["front"] == pytest.approx(nearest - 1, abs=0.01)
    assert coverage.blind["front left"] == pytest.approx(math.sqrt(2) * (nearest - 1), abs=0.02)
    assert coverage.blind["left"] is coverage.blind["back"] is None
    wedge = 2 * half**2 - half**2 / 1.28 - 1.28 * nearest**2
    assert coverage.seen == pytest.approx(wedge / (4 * half**2 - 4), abs=0.003)
    assert coverage.seen_twice == 0


@pytest.mark.parametrize("camera", CAMERAS, ids=lambda camera: camera.name)
def test_grid_lines_lie_on_whole_metres_in_front_of_the_camera(camera):
    camera = camera.resize(960, 600)
    check = check_rig(Rig([camera]), {camera.name: np.zeros((600, 960, 3), np.uint8)})
    picture = check.grid_picture(camera.name)[:600].astype(int)
    warmth = picture[..., 0] - picture[..., 2]
    for axis, drawn in enumerate((warmth < -120, warmth > 120)):
        points, hit = camera.ground_points(np.argwhere(drawn)[:, ::-1])
        assert len(hit) > 500
        assert hit.mean() > 0.98  # a line's last pixel may pass the edge of what is seen
        near = points[hit & (np.linalg.norm(camera.rays_to(points), axis=-1) < 4.5), axis]
        assert np.percentile(np.abs(near - near.round()), 95) < 0.03


def test_labels_name_their_crossings(monkeypatch):
    plates = []
    monkeypatch.setattr(canvas, "write_plate", lambda _, *plate: plates.append(plate))
    check_rig(Rig([level_camera()])).grid_picture(level_camera().name)
    assert len(plates) > 10
    for text, (left, top, _, _) in plates:
        x, y = map(float, text.split(","))
        assert (left - 5, top - 4) == pytest.approx((640 - 500 * y / x, 360 + 750 / x), abs=0.51)


def test_the_command_measures_a_rough_rig_and_draws_it(run):
    true = Rig(fisheye_car(300).cameras[::2])
    knocked(true, 3, degrees=2.5).save("rig.yaml")
    for name, image in photograph(true, 0).items():
        data.write_image(Path(f"{name}.png"), image)
    result = run("rig", "check", "rig.yaml", ".")
    report = json.loads(Path("rig-check/report.json").read_text())
    assert result.status == 0
    assert f"front and left: {100 * report['seams'][0]['error']:.0f} cm" in result.out
    assert "Found no mistakes, but 1 doubt." in result.out
    assert "fastbev rig fit" in result.out
    written = {"report.json", "coverage.png", "seams.png", "grid-1-front.png", "grid-2-left.png"}
    assert {path.name for path in Path("rig-check").iterdir()} == written

    Rig([true[0].resize(600, 400)]).save("rig.yaml")
    result = run("rig", "check", "rig.yaml", ".")
    assert result.status == 1
    assert "camera 'front': its image is 300 x 200 pixels" in result.out
    assert not Path("rig-check/grid-2-left.png").exists()


def test_names_stay_text_and_out_of_paths(run):
    names = ["../../[b]é{0}%s", "/" + "é" * 300]
    rig = rig_of(a=((1, 0, 1.5), 0, 10), b=((0, 1, 1.5), 90, 10))
    rig = Rig(replace(camera, name=name) for camera, name in zip(rig, names, strict=True))
    plant(rig, "body_frame", names[:1]).save("rig.yaml")
    result = run("rig", "check", "rig.yaml", "-o", "a/b", "--json")
    report = json.loads(result.out)
    assert (result.status, report["ok"]) == (1, False)
    assert [(m["kind"], m["cameras"]) for m in report["mistakes"]] == [("body_frame", names[:1])]
    grids = report["pictures"]["grids"]
    assert list(grids) == names
    assert {path.name for path in Path("a/b").glob("grid*")} == set(grids.values())


def test_other_files_are_left_alone(run):
    Rig([level_camera()]).save("rig.yaml")
    Path("report.json").write_text("mine")
    for folder, message in ((".", "holds other files"), ("rig.yaml", "is not a folder")):
        result = run("rig", "check", "rig.yaml", "-o", folder)
        assert result.status == 2
        assert message in result.err
    assert Path("report.json").read_text() == "mine"
