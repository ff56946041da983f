"""Videos as cameras and editors save them: their colours, orientation, times and damage."""

import struct
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np
import pytest
from rigs import flatbed_camera

from fastbev import Camera, Error, Pinhole, Rig, pose
from fastbev.data.recordings import open_recording
from fastbev.data.video import write_video

SIZE = 160, 96
RIG = Rig(Camera(name, *SIZE, Pinhole(99, 99, 80, 48), pose()) for name in ("front", "back"))
STREET = cv2.resize(np.random.default_rng(0).integers(0, 256, (16, 80, 3), np.uint8), (640, 96))
OPTIONS = {
    "libx264": {"g": "16", "crf": "16", "preset": "veryfast"},
    "libx265": {"x265-params": "log-level=none:keyint=16:pools=none:qp=12", "preset": "ultrafast"},
    "libvpx-vp9": {"g": "16", "deadline": "realtime", "cpu-used": "8", "b": "1M"},
    "mpeg4": {"g": "16", "bf": "2"},
    "ffv1": {"level": "3"},
}


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def seen_at(tick):
    """The street scrolls by, and a corner shows the time in twentieths of a second."""
    picture = STREET[:, 4 * tick :][:, : SIZE[0]].copy()
    picture[:32, :32] = 20 + 2 * tick
    return picture


def record(
    name, ticks=range(48), codec="libx264", *, late=0, tags=None, sound=0, muxing=None, **options
):
    """`late` is how much later the pictures are than their stamps, and `sound` is in seconds."""
    with av.open(name, "w", options=muxing) as file:
        file.metadata.update(tags or {})
        stream = file.add_stream(codec, 20, OPTIONS[codec] | options)
        encoder = stream.codec_context
        (encoder.width, encoder.height), encoder.thread_count = SIZE, 1
        audio = sound and file.add_stream("aac", 8000, layout="mono")
        for tick in ticks:
            frame = av.VideoFrame.from_ndarray(seen_at(tick + late))
            frame.pts, frame.time_base = tick, Fraction(1, 20)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
        if audio:
            samples = np.zeros((1, 8000 * sound), np.float32)
            silence = av.AudioFrame.from_ndarray(samples, "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            file.mux([*audio.encode(silence), *audio.encode()])
    return name


def still(name, picture, pixels="yuv420p", aspect=None, **options):
    with av.open(name, "w") as file:
        stream = file.add_stream("libx264", 20, {"qp": "0"} | options)
        encoder = stream.codec_context
        encoder.height, encoder.width, encoder.pix_fmt = picture.height, picture.width, pixels
        if aspect:
            encoder.sample_aspect_ratio = aspect
        file.mux([*stream.encode(picture), *stream.encode()])


def shown(name, width, height):
    camera = flatbed_camera(width, height)
    return open_recording(Rig([camera]), f"{camera.name}={name}").moment().images[camera.name]


def read(name):
    recording = open_recording(Rig([RIG["front"]]), f"front={name}")
    images = {round(m.stamp_ns / 5e7): m.images["front"] for m in recording.moments() if m.images}
    return images, recording.problems


def pairs(*sources):
    moments = open_recording(RIG, sources).moments()
    corners = ([image[8:24, 8:24].mean() for image in m.images.values()] for m in moments)
    return [tuple(round((level - 19.5) / 2) for level in row) for row in corners if len(row) == 2]


@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize("mirrored", [False, True])
def test_all_eight_display_matrices(turns, mirrored):
    stored = seen_at(0)
    still("a.mp4", av.VideoFrame.from_ndarray(stored), "yuv444p")
    # It takes the row (x, y) to the screen, where y is down: first the mirror, then clockwise.
    matrix = np.diag([1 - 2 * mirrored, 1]) @ np.linalg.matrix_power([[0, 1], [-1, 0]], turns)
    data = bytearray(Path("a.mp4").read_bytes())
    (a, b), (c, d) = (matrix << 16).tolist()
    struct.pack_into(">5i", data, data.rindex(b"tkhd") + 44, a, b, 0, c, d)
    Path("a.mp4").write_bytes(data)
    expected = np.rot90(stored[:, ::-1] if mirrored else stored, -turns).astype(int)
    assert np.abs(shown("a.mp4", *expected.shape[1::-1]) - expected).mean() < 2


def test_pixels_that_are_not_square_are_stretched():
    still("a.mp4", av.VideoFrame.from_ndarray(seen_at(0)), aspect=Fraction(3, 2))
    expected = cv2.resize(seen_at(0), (240, 96)).astype(int)
    assert np.abs(shown("a.mp4", 240, 96) - expected).mean() < 6


def planes(y, u, v, dtype):
    full = np.stack([np.broadcast_to(plane, (16, 64)) for plane in (y, u, v)]).astype(dtype)
    frame = av.VideoFrame(64, 16, "yuv444p" if dtype == np.uint8 else "yuv444p10le")
    for plane, values in zip(frame.planes, full, strict=True):
        np.frombuffer(plane, dtype).reshape(16, -1)[:, :64] = values
    return frame


@pytest.mark.parametrize(
    ("tags", "red"),
    [
        ("colormatrix=smpte170m", (81, 90, 240)),
        ("colormatrix=bt709", (63, 102, 240)),
        ("colormatrix=bt709:fullrange=on", (54, 99, 255)),
    ],
)
def test_the_stated_matrix_and_range_are_used(tags, red):
    still("a.mp4", planes(*red, np.uint8), "yuv444p", **{"x264-params": tags})
    assert np.abs(shown("a.mp4", 64, 16).astype(int) - (255, 0, 0)).max() <= 3


@pytest.mark.parametrize(("transfer", "white"), [("arib-std-b67", 0.75), ("smpte2084", 0.58)])
def test_hdr_keeps_its_highlights(transfer, white):
    tags = f"colormatrix=bt2020nc:colorprim=bt2020:transfer={transfer}"
    ramp = planes(np.linspace(64, 940, 64), 512, 512, np.uint16)
    still("a.mp4", ramp, "yuv444p10le", **{"x264-params": tags})
    levels = shown("a.mp4", 64, 16)[8, :, 1].astype(int)
    assert (np.diff(levels[::7]) > 0).all()
    assert levels[[0, round(63 * white), 63]] == pytest.approx([0, 226, 255], abs=3)


@pytest.mark.parametrize(
    "name",
    [
        *(f"libx264.{end}" for end in ("mp4", "mkv", "ts", "avi")),
        "libx265.mp4",
        "libx265.ts",
        "mpeg4.avi",
        "ffv1.mkv",
        "libvpx-vp9.webm",
    ],
)
def test_a_lost_sector_is_found_and_spoils_no_frame(name):
    clean, problems = read(record(name, codec=Path(name).stem))
    assert (list(clean), problems) == (list(range(48)), [])
    data = Path(name).read_bytes()
    for share in (0.3, 0.45, 0.6, 0.75):
        at = int(share * len(data)) // 512 * 512
        Path(name).write_bytes(data[:at] + bytes(512) + data[at + 512 :])
        images, problems = read(name)
        assert all(np.array_equal(image, clean[tick]) for tick, image in images.items()), share
        assert len(images) == 48 or problems[0].startswith(f"{name} is "), share
        assert len(images) >= 8


@pytest.mark.parametrize("flags", ["empty_moov", "empty_moov+separate_moof+skip_trailer", "dash"])
def test_a_lost_fragment_of_an_mp4_is_found(flags):
    muxing = {"movflags": f"frag_keyframe+{flags}"}
    clean, problems = read(record("a.mp4", sound=4, muxing=muxing))
    assert (len(clean), problems) == (48, [])
    data = Path(record("a.mp4", muxing=muxing)).read_bytes()
    at = data.index(b"moof", data.index(b"moof") + 1) - 4
    for garbage in bytes(512), np.random.default_rng(0).bytes(512):
        Path("a.mp4").write_bytes(data[:at] + garbage + data[at + 512 :])
        images, problems = read("a.mp4")
        assert len(images) >= 8
        assert problems[0].startswith("a.mp4 is ")


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts", ".m2ts"])
def test_an_uneven_rate_and_longer_sound_are_no_damage(suffix):
    ticks = [*range(20), 31, 33, 34, 60]
    images, problems = read(record(f"a{suffix}", ticks, sound=5))
    assert (list(images), problems) == (ticks, [])


def test_frames_without_a_stamp_follow_at_the_declared_rate():
    images, problems = read(record("a.mpg", crf="30"))
    assert (list(images), problems) == (list(range(48)), [])


def test_an_avi_may_end_on_a_frame_that_lasts():
    with av.open("a.avi", "w") as file:
        stream = file.add_stream("mpeg4", 20, width=SIZE[0], height=SIZE[1])
        for tick in range(3):
            [packet] = stream.encode(av.VideoFrame.from_ndarray(seen_at(tick)))
            packet.duration = 40 if tick == 2 else 1
            file.mux(packet)
    images, problems = read("a.avi")
    assert (list(images), problems) == ([0, 1, 2], [])


def test_joined_trimmed_and_annotated_files_are_no_damage():
    Path("joined.ts").write_bytes(Path(record("a.ts", range(21))).read_bytes() * 2)
    Path("noted.mp4").write_bytes(Path(record("a.mp4")).read_bytes() + b"$GPRMC,123519,A" * 9)
    record("trimmed.mp4", range(-5, 30), late=5)  # an edit list hides the first five
    for name, count in (("joined.ts", 42), ("noted.mp4", 48), ("trimmed.mp4", 30)):
        images, problems = read(name)
        assert (list(images), problems) == (list(range(count)), [])


@pytest.mark.parametrize("codec", ["libx264", "libx265"])
def test_a_capture_may_start_anywhere_in_an_open_gop(codec):
    options = {"x264-params": "open-gop=1:b-adapt=0:scenecut=0"} if codec == "libx264" else {}
    data = Path(record("a.ts", codec=codec, **options)).read_bytes()
    Path("a.ts").write_bytes(data[len(data) // 4 // 188 * 188 :])
    images, problems = read("a.ts")
    assert (len(images), problems) == (32, [])


def test_a_playlist_is_no_video():
    Path("list.mp4").write_text(f"ffconcat version 1.0\nfile {record('a.mp4', range(2))}\n")
    with pytest.raises(Error, match="not a readable video"):
        read("list.mp4")


@pytest.mark.parametrize("suffix", [".mp4", ".mkv", ".ts"])
@pytest.mark.parametrize("start", [2, 30])
def test_videos_are_paired_by_when_they_start(suffix, start):
    front = record(f"front{suffix}", bf="0")
    back = record(f"back{suffix}", range(start, 48), bf="0")
    assert pairs(front, back) == [(tick, tick) for tick in range(start, 48)]


@pytest.mark.parametrize("back", ["back.ts", "back.mp4", "back.avi"])
def test_an_encoder_s_delay_is_no_later_start(back):
    found = pairs(record("front.ts", range(12), bf="0"), record(back, range(12)))
    assert found == [(tick, tick) for tick in range(12)]


@pytest.mark.parametrize(
    ("key", "form"), [("creation_time", "2026-05-01T10:00:0{}Z"), ("timecode", "10:00:0{}:00")]
)
def test_starts_that_only_the_cameras_clocks_tell_are_asked_for(key, form):
    front = record("front.mov", tags={key: form.format(0)})
    back = record("back.mov", range(8), late=40, tags={key: form.format(2)})
    with pytest.raises(Error, match=r"back\.mov starts 2 s after front\.mov.*back\.mov@2, or"):
        pairs(front, back)
    for stated in ("back.mov@2", "back=./back.mov@2.0"):
        assert pairs(front, stated) == [(tick, tick) for tick in range(40, 48)]
    assert pairs(front, "back.mov@0")[0] == (0, 40)


@pytest.mark.parametrize("name", ["a.avi", "a.mp4"])
def test_tags_that_are_not_utf_8_do_no_harm(name):
    path = Path(record(name, range(8), "mpeg4", tags={"title": "Kxln"}))
    assert b"Kxln" in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(b"Kxln", "Köln".encode("latin-1")))
    images, problems = read(name)
    assert (list(images), list(problems)) == (list(range(8)), [])


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".avi", ".mkv"])
def test_a_written_video_reads_back_in_a_form_that_browsers_play(suffix):
    picture = np.full((721, 1281, 3), (220, 60, 20), np.uint8)
    write_video(path := Path(f"a{suffix}"), [picture] * 3, 12.5)
    with av.open(path) as file:
        stream = file.streams.video[0]
        assert (stream.codec_context.name, stream.codec_context.pix_fmt) == ("h264", "yuv420p")
        assert (stream.guessed_rate, len(list(file.decode()))) == (12.5, 3)
    assert np.abs(shown(path, 1282, 722)[:700, :1200] - picture[0, 0].astype(int)).max() <= 3
    if suffix == ".mp4":
        assert path.read_bytes().index(b"moov") < path.read_bytes().index(b"mdat")
