import json
import shutil
import signal
import subprocess
import sys
from dataclasses import replace

import pytest
import torch

from fastbev import Bundle, Error, data, pose, simulate
from fastbev.data.folder_writer import FolderWriter
from fastbev.nn.deploy import weights_digest
from fastbev.nn.models import build_model, open_model
from fastbev.nn.presets import config_from
from fastbev.nn.reuse import Probe, Reuse, ReuseSettings
from fastbev.train import provenance
from fastbev.train.batches import SIMULATED_DRIVES
from fastbev.train.fitting import starting_model
from fastbev.train.recipe import DataSettings, load_recipe
from fastbev.train.slim import report
from fastbev.train.slim.data import Part, StudentBatches, split
from fastbev.train.slim.folder import REUSE, RunFolder
from fastbev.train.slim.reuse import Tuning
from fastbev.train.slim.run import Slimming
from fastbev.train.slim.settings import SlimSettings, share_of

QUICK = ["distil.steps=3", "qat.steps=2", "batch=1", "sample_batches=1", "resamples=8", "width=16"]
CPU = torch.device("cpu")


def options(*more):
    return [part for change in (*QUICK, *more) for part in ("--set", change)]


def settings(*more):
    return SlimSettings().changed([*QUICK, *more])


def write(path, config, drives, frames, labelled):
    """`labelled` says whether a frame, by its number in the whole, keeps its boxes."""
    simulator = simulate.Simulator(config.input_rig)
    writer = FolderWriter(path, simulate.CLASSES, image_suffix=".png", simulated=True)
    for seed in range(drives):
        drive = simulate.SimulatedDrives(simulator, [seed], rate=2, frames=frames)
        for index in range(frames):
            frame = drive[index]
            writer.add(frame if labelled(seed * frames + index) else replace(frame, labels=None))
    return path


@pytest.fixture(scope="module")
def teacher(small, tmp_path_factory):
    """Untrained, but sure of what it finds, so that there is something to agree with."""
    torch.manual_seed(0)
    model = build_model(config_from(small))
    with torch.no_grad():
        model.detection.predict.bias[:2] = model.segmentation.classifier.bias[0] = 4
    path = tmp_path_factory.mktemp("teacher") / "*bold* <b>.safetensors"
    provenance.save_trained(model, path, simulator_only=True, half=True)
    return path


@pytest.fixture(scope="module")
def recordings(small, tmp_path_factory):
    return write(tmp_path_factory.mktemp("raw") / "data", config_from(small), 4, 2, lambda _: False)


@pytest.fixture(scope="module")
def distilled(teacher, recordings, tmp_path_factory):
    out = tmp_path_factory.mktemp("slim") / "out"
    with Slimming(teacher, recordings, out, settings("held_back=0.5")) as run:
        run.distil()
    return out


@pytest.mark.slow
def test_unlabelled_recordings_give_a_bundle_and_a_verdict_on_agreement(
    run, teacher, recordings, distilled, tmp_path, monkeypatch
):
    out = shutil.copytree(distilled, tmp_path / "out")
    command = "slim", teacher, recordings, "-o", out, *options("held_back=0.5", "reuse_frames=0")
    result = run(*command, "--max-loss", "0%", "--json")
    report = json.loads(result.out)
    assert (result.status, report["verdict"]["passed"]) == (1, False)
    assert report["verdict"]["costliest_step"] in report["verdict"]["text"]
    assert (report["frames"], report["drives"], report["distil"]["labelled"]) == (4, 2, False)
    assert report["steps"][0]["accuracy"]["IoU"]["value"] == 1
    assert report["steps"][-1]["cost"]["milliseconds"] is None
    assert Bundle.open(out / "model.bev").manifest["precision"] == "int8"
    assert not list(out.rglob("state.safetensors"))
    page = (out / "report.md").read_text()
    assert "| agreement with the teacher (mAP) |" in page
    assert "| mAP |" not in page
    assert "simulated" in page
    assert r"\*bold\* \<b\>" in page
    assert "only a rough guide" in page

    for name in ("int8.bev", "model.bev"):
        (out / name).rename(tmp_path / name)
    assert run(*command, "--max-loss", "0%", "--until", "reuse").status == 0
    assert (out / "model.bev").read_bytes() == (tmp_path / "model.bev").read_bytes()

    reuse = Reuse(Probe(16, 2).requires_grad_(False), ReuseSettings(tile=4, batch=2))
    monkeypatch.setattr("fastbev.train.slim.run.tune_reuse", lambda *_, **__: Tuning("ok", reuse))
    again = run(*command, "--max-loss", "100%", "--set", "reuse_frames=16")
    assert (again.status, "Within the budget" in again.out) == (0, True)
    assert "qat" not in again.err
    assert "reuse" in [stage["kind"] for stage in Bundle.open(out / "model.bev").manifest["stages"]]
    assert Reuse.from_bytes((out / REUSE).read_bytes()).settings == reuse.settings


KILLED = """
import os, signal, sys
from fastbev import cli
from fastbev.train import loop
save = loop.save_state
def save_and_die(*arguments):
    save(*arguments)
    os.kill(os.getpid(), signal.SIGKILL)
loop.save_state = save_and_die
cli.main(sys.argv[1:])
"""


@pytest.mark.slow
def test_a_killed_run_resumes_to_the_same_student(run, teacher, recordings, distilled, tmp_path):
    out, more = tmp_path / "out", options("held_back=0.5", "machine.save_seconds=0")
    command = ["slim", teacher, recordings, "-o", out, "--until", "distil", *more]
    killed = subprocess.run([sys.executable, "-c", KILLED, *command], capture_output=True)
    assert killed.returncode == -signal.SIGKILL, killed.stderr
    result = run(*command)
    assert (result.status, "resuming at step 1" in result.err) == (0, True)
    ours, theirs = (open_model(each / "float.safetensors") for each in (out, distilled))
    assert weights_digest(ours) == weights_digest(theirs)


@pytest.mark.slow
def test_the_simulator_trains_and_judges_with_labels(teacher, tmp_path, device):
    chosen, out = (
        settings("frames=2", "replace=all", "distil.steps=4", "qat.steps=4"),
        tmp_path / "o",
    )
    with Slimming(teacher, "simulator", out, chosen, against=teacher, device=str(device)) as run:
        run.qat()
    scores = report.accuracies(run.folder)
    assert list(scores) == ["against", "teacher", "replace", "distil", "calibrate", "qat"]
    assert scores["qat"]["IoU"]["frames"] == 2
    assert (run.folder.read("truth")["agreement"], run.folder.read("qat")["labelled"]) == ([], True)


def test_another_run_and_other_files_are_refused(
    refusal, teacher, model_file, recordings, distilled, tmp_path
):
    def refused(model, *more, source=recordings, out=distilled):
        return refusal("slim", model, source, "-o", out, *options("held_back=0.5"), *more)

    assert "distil.steps was 3, and is now 4" in refused(teacher, "--set", "distil.steps=4")
    assert "replace was 'heads'" in refused(teacher, "--replace", "all")
    assert "teacher was" in refused(model_file)
    assert "data was" in refused(teacher, source="simulator")
    assert "qat: unknown setting rate" in refused(teacher, "--set", "qat.rate=1")
    assert "no step 'prune'" in refused(teacher, "--until", "prune")
    assert "such as 3% or 0.03" in refused(teacher, "--max-loss", "3")
    assert "--against needs labels" in refused(teacher, "--against", model_file)
    assert "in the training data too" in refused(teacher, "--validation", recordings)
    (tmp_path / "report.md").write_text("mine")
    assert "holds report.md" in refused(teacher, out=tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["report.md"]


def test_two_runs_cannot_share_a_folder(teacher, recordings, distilled):
    first, second = (
        Slimming(teacher, recordings, distilled, settings("held_back=0.5")) for _ in range(2)
    )
    with first, pytest.raises(Error, match="another run"), second:
        pass


def test_no_step_runs_in_a_folder_that_was_not_checked(model_file, recordings, distilled):
    with pytest.raises(Error, match="`with` block"):
        Slimming(model_file, recordings, distilled, settings()).report()


def test_data_is_known_by_its_poses_lenses_and_boxes(folder):
    frame = data.open_dataset(folder)[0]
    nudge = pose((0.01, 0, 0))
    changed = [
        frame,
        replace(frame, world_from_ego=nudge @ frame.world_from_ego),
        replace(frame, rig=frame.rig.map(lambda camera: camera.moved(nudge))),
        replace(frame, labels=replace(frame.labels, boxes=frame.labels.boxes * 1.01)),
        data.open_dataset(folder)[0],
    ]
    *different, same = (Part.of(replace(SIMULATED_DRIVES, dataset=[f])).identity for f in changed)
    assert len(set(different)) == 4
    assert same == different[0]


def test_a_single_drive_gives_its_end_after_a_gap_and_may_be_partly_labelled(
    small, teacher, folder, tmp_path
):
    model, chosen = open_model(teacher), settings("batch=4")
    path = DataSettings(path=str(write(tmp_path / "one", model.config, 1, 8, lambda i: i % 2)))
    parts = split(model, path, None, chosen.changed(["held_back=0.1"]), CPU)
    assert [entry.stamp_ns / 5e8 for entry in parts.training.entries] == [0, 1, 2, 3]
    assert [entry.stamp_ns / 5e8 for entry in parts.held_back.entries] == [7]
    recipe = chosen.recipe(chosen.distil, path, "distil")
    (batch,) = StudentBatches(parts.training, parts.rig, CPU).sample(model, recipe, 1)
    assert batch.labelled.sum() == 2
    assert (batch.targets[0].classes >= 0).any(1).tolist() == batch.labelled.tolist()
    assert (batch.targets[0].segmentation == data.UNKNOWN).all()
    with pytest.raises(Error, match="too short"):
        split(model, DataSettings(path=str(folder)), None, chosen, CPU)


@pytest.mark.parametrize(
    ("values", "passed", "step"),
    [
        ((0.40, 0.50, 0.495, 0.49, 0.49), True, "replace and distil"),
        ((0.40, 0.50, 0.50, 0.47, 0.465), False, "calibrate and qat"),
        ((0.50, 0.30, 0.45, 0.45, 0.45), False, "the teacher itself"),
        ((0.00, 0.00, 0.10, 0.10, 0.10), False, None),
    ],
)
def test_the_verdict_is_against_the_stronger_and_names_a_step(tmp_path, values, passed, step):
    folder = RunFolder(tmp_path)
    folder.steps.mkdir()
    folder.write("truth", {"agreement": []})
    for name, value in zip(
        ("against", "teacher", "distil", "qat", "int8_bundle"), values, strict=True
    ):
        folder.write(f"{name}.accuracy", {"mAP": {"value": value, "samples": [value, 2 * value]}})
    found = report.verdict(folder, share_of("3%"))
    assert (found["passed"], found["costliest_step"]) == (passed, step)
    if step:
        change = values[-1] / max(values[:2]) - 1
        assert list(found["figures"]["mAP"]["change"].values()) == pytest.approx([change] * 3)


@pytest.mark.parametrize(
    ("classes", "worst", "frames", "words"),
    [
        (["car"], 0.49, 100, None),
        (["car", "bus", "cone"], 0.49, 100, "A loss on 'bus', 'cone' cannot show in mAP"),
        (["car"], 0.4, 100, "The pass is not certain"),
        (["car"], 0.49, 99, "only a rough guide"),
    ],
)
def test_a_pass_says_what_it_does_not_show(tmp_path, classes, worst, frames, words):
    folder = RunFolder(tmp_path)
    folder.steps.mkdir()
    folder.write("truth", {"agreement": []})
    figure = {"value": 0.5, "samples": [0.5] * 2, "classes": {"car": 1, "bus": 0}, "frames": frames}
    for name in ("teacher", "distil", "qat"):
        folder.write(f"{name}.accuracy", {"mAP": figure})
    folder.write("int8_bundle.accuracy", {"mAP": figure | {"samples": [0.5, worst]}})
    judged = report.verdict(folder, 0.03)
    found = report.doubts(report.accuracies(folder), judged, {"mAP": classes})
    assert judged["passed"]
    assert [words in each for each in found] == [True] * bool(words)


def test_a_reference_borrows_the_stages_that_fit(recipe, model_file):
    def started(*stages):
        path = recipe(data="simulator", borrow={"model": str(model_file), "stages": list(stages)})
        return starting_model(load_recipe(path), SIMULATED_DRIVES, resuming=False)

    torch.manual_seed(1)
    ours, theirs = started("backbone").state_dict(), open_model(model_file).state_dict()
    same = {k.partition(".")[0] for k, v in ours.items() if v.ndim == 4 and v.equal(theirs[k])}
    assert same == {"backbone"}
    with pytest.raises(Error, match="a stage 'spine'"):
        started("spine")
