import json
from dataclasses import replace

import cv2
import numpy as np
import pytest
from data.made import START_NS, Drives
from numpy.testing import assert_allclose, assert_array_equal
from rigs import level_camera

from fastbev import Error, Grid, Rig, pose
from fastbev.data import FolderWriter, open_dataset, write_folder, write_image
from fastbev.data.recordings import open_recording, read_moment
from fastbev.data.recordings.frames import frames_of

GRID = Grid(x=(-6, 9), y=(-5, 4), cell=0.5)
CAR = {"class": "car", "centre": [9, 1, 0.8], "size": [4, 2, 1.6], "yaw": 0}


def line(index, **changes):
    """10 m/s along x."""
    placed = {"translation": [4e6 + index, 0, 0], "quaternion_wxyz": [1, 0, 0, 0]}
    entry = {"name": f"f{index}", "stamp_ns": START_NS + index * 10**8, "world_from_ego": placed}
    return json.dumps(entry | {"images": {"level": "a.png"}} | changes)


@pytest.fixture
def typed(tmp_path):
    def make(*lines, header="format: 1\nclasses: [car]\n"):
        left = replace(level_camera(), ego_from_camera=pose((0, 0, 1.5), yaw_deg=90))
        Rig([left]).save(tmp_path / "rig.yaml")
        (tmp_path / "dataset.yaml").write_text(header)
        (tmp_path / "frames.jsonl").write_bytes("\r\n\r\n".join(lines).encode("utf-8-sig"))
        return open_dataset(tmp_path)

    return make


def test_everything_survives_writing_and_reading(tmp_path):
    made, counts = Drives(), []
    write_folder(tmp_path, made, map_grid=GRID, image_suffix=".png", progress=counts.append)
    read = open_dataset(tmp_path)
    assert (read.classes, read.map_classes, counts) == (made.classes, made.map_classes, [1, 2, 3])
    points = GRID.points()[0, ..., :2]
    for index, frame in enumerate(read):
        original = made[index]
        for key in ("name", "drive", "stamp_ns", "rig", "world_from_ego", "can_bus"):
            assert np.all(getattr(frame, key) == getattr(original, key)), key
        np.testing.assert_equal(dict(frame.images), original.images)
        np.testing.assert_equal(*(f.labels and vars(f.labels) for f in (frame, original)))
        assert_array_equal(read.segmentation(index, points), made.segmentation(index, points))
    assert read.segmentation(0, [(20, 0), (np.nan, 0)]).tolist() == [[255, 255]] * 2
    assert sorted(path.name for path in tmp_path.glob("rig*.yaml")) == ["rig-2.yaml", "rig.yaml"]

    part = open_dataset(tmp_path, drives=["zèbre"], classes=["no"], map_classes=["../up"])
    labels = part[1].labels
    assert (len(part), labels.classes.tolist(), labels.tracks.tolist()) == (2, [0], [7])
    assert_array_equal(part.segmentation(1, points), made.segmentation(1, points)[1:])
    for option in ("drives", "classes", "map_classes"):
        with pytest.raises(Error, match="'tram'"):
            open_dataset(tmp_path, **{option: ["tram"]})


def test_the_depth_of_16_bit_images_is_stated_and_never_guessed(typed, tmp_path):
    camera = level_camera()

    def shown(level, header=""):
        cv2.imwrite(tmp_path / "a.png", np.full((camera.height, camera.width), level, np.uint16))
        return typed(line(0), header=f"format: 1\n{header}")[0].images["level"].max()

    assert [shown(level) for level in (0, 10 * 256, 10 * 257, 51_234)] == [0, 10, 10, 200]
    assert shown(3201, "image_bits: 16") == 12
    assert [shown(level, "image_bits: 12") for level in (3201, 161)] == [200, 10]
    assert read_moment(Rig([camera]), [str(tmp_path)]).images["level"].max() == 10
    with pytest.raises(Error, match=r"a\.png uses only 12 of its 16 bits.*image_bits"):
        shown(3201)
    with pytest.raises(Error, match="more than 10 bits"):
        shown(3201, "image_bits: 10")
    with pytest.raises(Error, match="image_bits"):
        shown(3201, "image_bits: 17")


def test_a_stream_is_whole_after_every_frame_even_a_refused_one(tmp_path):
    writer, frame = FolderWriter(tmp_path, Drives.classes), Drives()[1]
    writer.add(Drives()[0])
    for bad, cause in [
        (Drives()[0], "not after"),
        (replace(frame, images={"frnot": 0}), "no image for camera 'front', but one for 'frnot'"),
        (replace(frame, images={"front": np.zeros((2, 2, 3))}), "expected uint8"),
        (replace(frame, labels=replace(frame.labels, classes=[0, 2])), "unknown class 2"),
    ]:
        with pytest.raises(Error, match=f"frame '{bad.name}'.*{cause}"):
            writer.add(bad)
        assert len(open_dataset(tmp_path)) == 1
    writer.add(frame)
    assert_allclose(open_dataset(tmp_path)[1].images["left"], frame.images["left"], atol=3)


def test_scores_dropped_cameras_and_the_mark_of_a_model_are_kept(tmp_path):
    frame = Drives()[0]
    scored = replace(frame.labels, scores=[0.25, 1.0])
    writer = FolderWriter(tmp_path / "a", Drives.classes, model_labelled=True)
    writer.add(replace(frame, images={"left": frame.images["left"]}, labels=scored))
    write_folder(tmp_path / "b", open_dataset(tmp_path / "a"))
    read = open_dataset(tmp_path / "b")
    assert read.model_labelled
    assert (list(read[0].images), read[0].labels.scores.tolist()) == (["left"], [0.25, 1.0])
    assert read[0].rig.names == frame.rig.names


def test_linked_images_are_not_copied_and_move_with_their_folder(tmp_path):
    write_folder(tmp_path / "old/data", Drives(), image_suffix=".png")
    (tmp_path / "old/deep/down").mkdir(parents=True)
    (tmp_path / "link").symlink_to(tmp_path / "old/deep/down")
    write_folder(tmp_path / "link/labels", open_dataset(tmp_path / "old/data"), link_images=True)
    (tmp_path / "old").rename(tmp_path / "new")
    assert not (tmp_path / "new/deep/down/labels/images").exists()
    read = open_dataset(tmp_path / "new/deep/down/labels")
    np.testing.assert_equal(dict(read[1].images), Drives()[1].images)


@pytest.mark.parametrize(("dtype", "copied"), [(np.uint8, False), (np.uint16, True)])
def test_a_recording_s_files_are_linked_if_they_read_back_the_same(tmp_path, dtype, copied):
    rig = Rig([level_camera().resize(16, 8)])
    (tmp_path / "level").mkdir()
    for number in range(2):
        pixels = np.full((8, 16, 3), 4000 if copied else 250, dtype)
        cv2.imwrite(str(tmp_path / f"level/{number}.png"), pixels)
    writer = FolderWriter(tmp_path / "out", image_suffix=".png", link_images=True)
    for frame, _ in frames_of(open_recording(rig, tmp_path / "level").moments(), rig, None):
        writer.add(frame)
    assert (tmp_path / "out/images").exists() == copied
    assert (open_dataset(tmp_path / "out")[1].images["level"] == 250).all()


def test_a_failed_write_leaves_nothing_and_other_files_are_never_replaced(tmp_path):
    def interrupt(count):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        write_folder(tmp_path, Drives(), map_grid=GRID, progress=interrupt)
    assert not list(tmp_path.iterdir())
    (tmp_path / "rig.yaml").write_text("mine")
    with pytest.raises(Error, match="is not empty"):
        write_folder(tmp_path, Drives())
    assert (tmp_path / "rig.yaml").read_text() == "mine"


def test_a_late_camera_is_moved_between_and_beyond_the_frames(typed):
    def late(index):
        stamp = START_NS + index * 10**8 + 50_000_000
        return line(index, images={"level": {"file": "a.png", "stamp_ns": stamp}})

    data = typed(late(1), late(0))
    assert [frame.name for frame in data] == ["f0", "f1"]
    for frame in data:
        assert_allclose(frame.rig["level"].project((0, 10, 1.5))[0], (615, 360), atol=1e-6)
    with pytest.raises(Error, match=r"frame 'f0'.*one frame shows no motion"):
        typed(late(0))[0]


def test_skew_follows_a_turn(typed):
    left = {"translation": [4e6, 0, 0], "rotation": [[0, -1, 0], [1, 0, 0], [0, 0, 1]]}
    early = {"level": {"file": "a.png", "stamp_ns": START_NS + 75_000_000}}
    frame = typed(line(0), line(1, world_from_ego=left, images=early))[1]
    mount = frame.mounted_rig["level"].ego_from_camera
    assert_allclose(mount, pose((0, 0, 1.5), yaw_deg=90), atol=1e-8)
    camera = frame.rig["level"]
    assert_allclose(camera.ego_from_camera, pose((0, 0, 1.5), yaw_deg=67.5), atol=1e-8)


def test_no_objects_differs_from_no_labels_and_images_are_read_on_use(typed):
    data = typed(line(0), line(1, objects=[]))
    assert data[0].labels is None
    assert len(data[1].labels) == 0
    with pytest.raises(Error, match=r"frames.jsonl: line 3: frame 'f1': cannot read .*a.png"):
        data[1].images["level"]


def test_an_accent_may_be_composed_either_way(typed):
    data = typed(
        line(0, objects=[CAR | {"class": "pie\u0301ton"}]),
        header='format: 1\nclasses: [car, "pi\\xe9ton"]',
    )
    assert data[0].labels.classes.tolist() == [1]


def test_a_map_is_a_picture_with_forward_up(typed, tmp_path):
    header = "format: 1\nmap_classes: [road]\nmap_grid: {x: [0, 3], y: [0, 2], cell: 1}"
    data = typed(line(0, maps={"road": "m.png"}), line(1), header=header)
    picture = np.uint8([[255, 0], [0, 0], [0, 128]])[..., None].repeat(3, 2)
    write_image(tmp_path / "m.png", picture)
    corners = [(2.5, 1.5), (2.5, 0.5), (0.5, 0.5)]
    assert data.segmentation(0, corners).tolist() == [[1, 0, 255]]
    assert data.segmentation(1, corners).tolist() == [[255] * 3]
    write_image(tmp_path / "m.png", picture // 255)
    with pytest.raises(Error, match="holds 0 and 1"):
        data.segmentation(0, corners)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (line(1, objects=[CAR | {"class": "tram"}]), "frame 'f1': unknown class 'tram'"),
        (line(1, objects=[CAR | {"size": [4, 0, 1]}]), "frame 'f1': .*positive sizes"),
        (line(1, objects=[CAR | {"yaw": np.nan}]), r"frame 'f1': objects\[0\].yaw is nan"),
        (line(1, objects=[CAR | {"center": 0}]), r"unknown key 'objects\[0\].center'"),
        (line(1, objects=[CAR, CAR | {"track": 1}]), "track to every object"),
        (line(1, images={"front": "a.png"}), r"images for \['front'\]"),
        (line(1, maps={"road": "m.png"}), "unknown class 'road'"),
        (line(1, stamp_ns=1.7e18), "stamp_ns is 1.7e.18: it should be a valid integer"),
        (line(1, world_from_ego={"translation": [0, 0, 0]}), "add quaternion_wxyz"),
        (line(0), "line 1 has the same stamp_ns"),
        (line(1)[:-9], "not valid JSON"),
        ("[" * 100_000, "not valid JSON"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_named(typed, text, cause):
    with pytest.raises(Error, match=f"frames.jsonl: line 3: .*{cause}"):
        typed(line(0), text)


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ("format: 2\nnew: 1", "format is '2'"),
        ("classes: [car]", "expected 'format: 1'"),
        ("format: 1\nclasses: [car, car]", "distinct"),
        ("format: 1\nmap_classes: [road]", "needs map_grid"),
    ],
)
def test_a_bad_header_is_named(typed, header, cause):
    with pytest.raises(Error, match=f"dataset.yaml: .*{cause}"):
        typed(line(0), header=header)


def test_what_is_no_data_set_says_so(typed, tmp_path):
    for path, cause in [(tmp_path, "not a data set"), (tmp_path / "none", "no data at")]:
        with pytest.raises(Error, match=cause):
            open_dataset(path)
    for name in ("a.pkl", "b.pkl"):
        (tmp_path / name).touch()
    with pytest.raises(Error, match=r"name one of them: a.pkl, b.pkl"):
        open_dataset(tmp_path)
    with pytest.raises(Error, match="no frames"):
        typed()
