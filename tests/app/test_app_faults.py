"""Signals, broken files and bad arguments."""

import json
import os
import resource
import signal
import zipfile

import pytest
import tiny_model
from tiny_model import RIG

import fastbev


def as_fifos(app):
    """Replaces the recording's files by FIFOs, and gives what they held."""
    held = {}
    for path in [app.folder / "poses.txt", *app.folder.glob("*.raw")]:
        held[path] = path.read_bytes()
        path.unlink()
        os.mkfifo(path)
    return held


def await_start(process):
    assert any(line.startswith("graph heads") for line in process.stderr)


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_it_while_it_waits_on_a_fifo(app, recorded, stop):
    expected, held = app.lines(*recorded), as_fifos(app)
    process = app.start(*recorded)
    await_start(process)
    pipes = [os.open(path, os.O_WRONLY) for path in held]
    for pipe, content in reversed(list(zip(pipes, held.values(), strict=True))):
        os.write(pipe, content[: len(content) // 2])
    # A frame and a half were sent, and the first result does not wait for the rest.
    assert json.loads(process.stdout.readline()) == expected[0]
    process.send_signal(stop)
    done = app.finish(process)
    for pipe in pipes:
        os.close(pipe)
    assert (done.returncode, done.stdout) == (0, "")
    assert "stopped: 1 frames ok" in done.stderr


def test_a_signal_stops_it_before_any_writer_comes(app, recorded):
    as_fifos(app)
    process = app.start(*recorded)
    await_start(process)
    process.terminate()
    assert app.finish(process).returncode == 0


def test_a_signal_leaves_a_whole_line_for_every_frame_begun(app, recorded):
    poses = app.folder / "poses.txt"
    poses.write_text(poses.read_text() * 10_000)
    for name in RIG.names:
        (app.folder / f"{name}.raw").unlink()
        (app.folder / f"{name}.raw").symlink_to("/dev/urandom")
    process = app.start(*recorded, "--map")
    first = process.stdout.readline()
    process.terminate()
    lines = [json.loads(line) for line in [first, *process.stdout]]
    assert process.wait(60) == 0
    assert [line["frame"] for line in lines] == [str(n) for n in range(len(lines))]
    assert f"stopped: {len(lines)} frames ok" in process.stderr.read()


def test_a_short_last_frame_keeps_those_before_it(app, recorded):
    expected = app.lines(*recorded)
    os.truncate(path := app.folder / "front.raw", path.stat().st_size - 1)
    said = app.refusal(*recorded, "-o", "out.jsonl")
    assert "front.raw ends inside frame 2, after 43199 of 43200 bytes" in said
    assert (
        list(map(json.loads, (app.folder / "out.jsonl").read_text().splitlines())) == expected[:2]
    )


@pytest.mark.parametrize(
    ("edit", "said"),
    [
        (lambda text: text[: text.rindex("\n", 0, -1)], "poses.txt has no line for frame 2"),
        (lambda text: text * 2, "no camera has frame 3"),
        (lambda text: "stamp pose\n" + text, "line 1: 'stamp' is not a whole number"),
        (lambda text: "\r\n\r\n" + text.replace("\n", " 1\n"), "line 3: 13 numbers follow"),
        (lambda text: text.replace(" ", ";").replace(".", ","), "'1,0' is not a number"),
        (lambda text: "1" * 100_000, "longer than 64 KiB"),
    ],
)
def test_bad_poses(app, recorded, edit, said):
    poses = app.folder / "poses.txt"
    poses.write_text(edit(poses.read_text()))
    assert said in app.refusal(*recorded)


def test_output_that_cannot_be_written(app, recorded):
    assert "No space left" in app.refusal(*recorded, "-o", "/dev/full")
    reader, writer = os.pipe()
    os.close(reader)
    with open(writer, "w") as closed:
        assert "Broken pipe" in app.refusal(*recorded, stdout=closed)


def test_a_file_that_fills_up_ends_in_a_whole_line(app, recorded):
    command = [*recorded, "--drive", "x" * 100_000]  # so that ONNX Runtime's profile fits
    first = app(*command).stdout.splitlines(keepends=True)[0]

    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (len(first) + 100,) * 2)

    assert "cannot write out" in app.refusal(*command, "-o", "out", preexec_fn=limit)
    assert (app.folder / "out").read_text() == first


def test_only_earlier_results_are_replaced(app, recorded):
    (app.folder / "link").symlink_to("front.raw")
    (app.folder / "notes").write_text("mine")
    assert app(*recorded, "-o", "old").returncode == 0
    before = {path: path.read_bytes() for path in app.folder.iterdir()}
    for name in ("tiny.bev", "poses.txt", "link"):
        assert "it is the input" in app.refusal(*recorded, "-o", name, status=2)
    assert "does not hold earlier results" in app.refusal(*recorded, "-o", "notes", status=2)
    assert "ends inside frame 0" in app.refusal(*recorded, "-o", "old", "--size=320x180")
    assert {path: path.read_bytes() for path in app.folder.iterdir()} == before
    assert app(*recorded, "-o", "old", "--frames=1").returncode == 0
    assert (app.folder / "old").read_text().count("\n") == 1


@pytest.mark.parametrize("command", ["run", "time", "report"])
def test_a_size_of_another_shape_gets_advice_that_works(app, recorded, tiny, command):
    frames = recorded[4:] if command != "report" else []
    said = app.refusal(command, tiny, *frames, "--size=330x240", status=2)
    assert "camera front, which is 160x90: give a size of that shape, such as 320x180" in said
    assert "fastbev export --rig" in said


def test_a_size_may_be_a_little_off_the_shape(app, tiny):
    brief = "--provider", "replay", "--frames", 2, "--only", "steady"
    assert app("report", tiny, *brief, "--size=320x184").returncode == 3  # too short to be evidence
    assert "320x184" in (app.folder / "report.md").read_text()


def test_a_size_and_the_exported_rig_share_one_limit_of_focal_length(app):
    from fastbev.export import bundle_bytes

    stretched = RIG.map(lambda camera: camera.resize(320, 187))  # by 4%, and 320x194 by 4% more
    (app.folder / "tall.bev").write_bytes(bundle_bytes(tiny_model.model(), "float32", stretched))
    brief = "report", "tall.bev", "--provider", "replay", "--frames", 2, "--only", "steady"
    assert app(*brief, "--size=320x184").returncode == 3  # too short to be evidence
    assert "differs in focal length" in app.refusal(*brief, "--size=320x194")


def test_a_bundle_that_was_exported_for_any_rig_runs(app):
    from fastbev.export import bundle_bytes

    raised = RIG.map(lambda camera: camera.moved(fastbev.pose((0, 0, 0.5))))
    data = bundle_bytes(tiny_model.model(), "float32", raised, any_rig=True)
    (app.folder / "raised.bev").write_bytes(data)
    assert {line["status"] for line in app.lines("run", "raised.bev")} == {"ok"}


def repack(path, change, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path) as archive:
        entries = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in change(entries).items():
            archive.writestr(name, content)


def test_damaged_bundles(app, tiny):
    whole = tiny.read_bytes()
    at = whole.index(b"image.onnx", whole.index(b"PK\3\4", 4)) + 100
    for content, said in [
        (b"weights", "not a bundle"),
        (whole[:-30], "cut short"),
        (whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :], "'image.onnx' fails its CRC"),
    ]:
        tiny.write_bytes(content)
        assert said in app.refusal("run", tiny)
    tiny.write_bytes(whole)
    repack(tiny, dict, zipfile.ZIP_DEFLATED)
    assert "compressed" in app.refusal("verify", tiny)


def test_verify_names_the_stage_that_differs(app, tiny):
    def brighten(entries):
        manifest = json.loads(entries["manifest.json"])
        manifest["stages"][0]["mean"][0] += 20
        return entries | {"manifest.json": json.dumps(manifest)}

    repack(tiny, brighten)
    assert "preprocess" in app.refusal("verify", tiny)
    assert json.loads(app("verify", tiny, "--json").stdout)["first_different"] == "preprocess"


@pytest.mark.parametrize("provider", ["cuda", "tensorrt"])
def test_a_missing_provider_is_an_error(app, tiny, provider):
    if provider in app("--version").stdout:
        pytest.skip("this ONNX Runtime has it")
    assert f"has no {provider} provider" in app.refusal("run", tiny, "--provider", provider)


@pytest.mark.parametrize(
    ("arguments", "said"),
    [
        ("", "name a command"),
        ("walk tiny.bev", "must be one of run, verify, time"),
        ("run", "name a bundle"),
        ("run tiny.bev other.bev", "expected one bundle"),
        ("verify tiny.bev --map", "no option --map"),
        ("run tiny.bev --frames", "--frames needs N"),
        ("run tiny.bev --frames 1 --frames 2", "given twice"),
        ("time tiny.bev --frames 0", "from 1 to"),
        ("run tiny.bev --min-score nan", "from 0 to 1"),
        ("run tiny.bev --provider tpu", "cpu, cuda, tensorrt"),
        ("run tiny.bev --engine-cache here", "needs --provider tensorrt"),
        ("run tiny.bev --provider tensorrt --builder-effort 6", "from 0 to 5"),
        ("run tiny.bev --provider tensorrt --dla-core 0", "float16 or int8"),
        ("run tiny.bev --format nv12", "needs --camera"),
        ("run tiny.bev --camera front=/dev/null", "needs --poses"),
        ("run tiny.bev --poses /dev/null --camera rear=x", "front, back_left, got 'rear'"),
        ("run tiny.bev --poses /dev/null --camera front=/dev/null", "back_left=PATH is missing"),
        ("run tiny.bev --poses /dev/null --camera x --size 161x90 --format yuyv", "even"),
        ("run tiny.bev --poses /dev/null --camera x --size 160", "such as 1920x1080"),
    ],
)
def test_bad_arguments(app, tiny, arguments, said):
    assert said in app.refusal(*arguments.split(), status=2)
