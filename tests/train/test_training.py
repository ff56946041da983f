import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fastbev import Error, pose
from fastbev.data import Selection, open_dataset
from fastbev.nn.models import build_model, open_model
from fastbev.nn.presets import config_from
from fastbev.train import provenance
from fastbev.train.batches import Objective, Share, open_source
from fastbev.train.fitting import batches_for, fit, starting_model
from fastbev.train.loop import Loop
from fastbev.train.optimiser import Optimiser
from fastbev.train.recipe import Recipe, load_recipe

RECIPES = Path(__file__).parents[2] / "recipes"
AUGMENTED = {
    "image": {"zoom": [0.9, 1.2], "flip": 0.5, "rotation_deg": 5},
    "bev": {"rotation_deg": 20, "reverse": 0.5},
}


def after_steps(monkeypatch, count, action):
    usual, calls = Optimiser.step, []

    def step(self, loss):
        calls.append(None)
        if len(calls) == count + 1:
            action()
        return usual(self, loss)

    monkeypatch.setattr(Optimiser, "step", step)


def assert_same_weights(first, second):
    torch.testing.assert_close(
        *(load_file(f"{f}/model.safetensors") for f in (first, second)), atol=0, rtol=0
    )


def test_training_on_the_simulator_writes_a_marked_model_and_its_logs(run, recipe, device):
    path = recipe(data="simulator", validation="simulator", validation_frames=2, batch=1, steps=5)
    result = run("train", path, "--device", device, "--json", "--set", "machine.precision=bfloat16")
    outcome = json.loads(result.out)
    assert (result.status, outcome["steps"], outcome["scores"]["simulated"]) == (0, 5, True)
    assert outcome["frames_per_second"] > 0
    assert open_model(outcome["model"]).rig.names == ("front", "back_left")
    assert provenance.knows_only_the_simulator(outcome["model"])
    (events,) = Path("runs/recipe").glob("events.*")
    assert b"loss/total" in events.read_bytes()
    assert b"validation/mAP" in events.read_bytes()


def test_one_step_frame_and_drive_are_singular(run, recipe):
    assert " after 1 step" in (said := run("train", recipe(steps=1), "-o", "one").out)
    assert "1 steps" not in said
    scored = run("eval", "one/model.safetensors", "simulator", "--frames", 1)
    assert "1 frame of 1 drive, " in scored.out


def test_a_stopped_or_crashed_run_resumes_to_the_same_bits(run, recipe, monkeypatch):
    settings = {"optimiser": {"name": "muon", "average": 0.9}, "balance": 0.5}
    path = recipe(augmentation=AUGMENTED, machine={"save_seconds": 0}, **settings)
    assert run("train", path, "-o", "whole").status == 0

    with monkeypatch.context() as patch:
        after_steps(patch, 1, lambda: signal.raise_signal(signal.SIGTERM))
        stopped = run("train", path, "-o", "stopped", "--set", "machine.save_seconds=999")
    assert (stopped.status, "after 2 steps" in stopped.out) == (3, True)
    with monkeypatch.context() as patch:
        after_steps(patch, 3, lambda: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            run("train", path, "-o", "crashed")

    for name, step in (("stopped", 2), ("crashed", 3)):
        assert f"resuming at step {step}" in run("train", path, "-o", name).err
        assert_same_weights(name, "whole")


def test_a_budget_in_seconds_is_kept_across_calls(run, recipe):
    arguments = "train", recipe(), "--set", "seconds=0.2", "--json"
    first = json.loads(run(*arguments).out)
    assert first["finished"]
    assert 0.2 <= first["seconds"] < 20
    assert json.loads(run(*arguments).out)["steps"] == first["steps"]


@pytest.mark.slow
def test_two_processes_train_as_one_with_their_batches_together(run, recipe):
    path = recipe(batch=1, steps=2, optimiser={"rate": 1e-12})
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = str(free.getsockname()[1])
    local = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": port,
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    command = [
        sys.executable,
        "-m",
        "fastbev",
        "train",
        path,
        "-o",
        "two",
        "--devices",
        "2",
        "--json",
    ]
    done = subprocess.run(command, env=os.environ | local, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr.decode()
    assert json.loads(done.stdout)["steps"] == 2

    # The same two steps by hand: the mean of both processes' losses.
    settings, cpu = load_recipe(path), torch.device("cpu")
    source = open_source(settings.data, None, cpu)
    torch.manual_seed(settings.seed)
    model = starting_model(settings, source, False).to(memory_format=torch.channels_last)
    optimiser, objective = Optimiser(model, settings.optimiser), Objective(model, False)
    shares = [batches_for(model, source, settings, cpu, Share(rank, 2)) for rank in (0, 1)]
    for step in range(2):
        optimiser.schedule(step / 2)
        optimiser.step(sum(objective(s.batch(next(s.draws(step))))["total"] for s in shares) / 2)
    saved, own = load_file("two/state.safetensors"), optimiser.state()
    means = [name for name in own if name.endswith("exp_avg")]  # of the gradients
    theirs, ours = (torch.cat([state[name].flatten() for name in means]) for state in (saved, own))
    assert (theirs - ours).norm() < 1e-3 * ours.norm()


def test_another_runs_folder_is_left_alone(run, refusal, recipe):
    path = recipe(steps=1)
    run("train", path, "-o", "run")
    kept = Path("run/state.safetensors").read_bytes()
    message = refusal("train", path, "-o", "run", "--set", "optimiser.rate=0.1")
    assert "optimiser.rate was 0.002, and is now 0.1" in message
    assert Path("run/state.safetensors").read_bytes() == kept
    Path("run/state.safetensors").write_bytes(kept[:-10])
    assert "state.safetensors is damaged" in refusal("train", path, "-o", "run")
    Path("run/state.safetensors").unlink()
    assert "model.safetensors has no state" in refusal("train", path, "-o", "run")


def test_a_model_trained_further_takes_the_rig_of_the_data(recipe, model):
    rig = model.config.input_rig.map(lambda camera: camera.moved(pose((0, 0, 1))))
    other = build_model(model.config.updated({"rig": rig}))
    provenance.save_trained(other, path := recipe().with_name("other"), simulator_only=True)
    settings = load_recipe(recipe(start_from=str(path)))
    source = open_source(settings.data, None, torch.device("cpu"))
    started = starting_model(settings, source, False)
    assert started.input_rig(source.dataset[0].mounted_rig) == started.rig != other.rig
    torch.testing.assert_close(started.state_dict(), other.state_dict(), atol=0, rtol=0)


def test_a_folder_in_use_is_refused(refusal, recipe):
    Path("run").mkdir()
    hold = "import fcntl; f = open('run/.lock', 'ab'); fcntl.lockf(f, fcntl.LOCK_EX); input('!')"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", hold], **pipes) as other:
        assert other.stdout.read(1) == b"!"
        assert "another run is training in run" in refusal("train", recipe(), "-o", "run")
        other.communicate(b"\n")


def test_validation_skips_other_classes_and_its_faults_cost_no_step(run, recipe, folder, small):
    shutil.copytree(folder, "data")
    image = Path("data/images/0-front/000000.png")
    image.rename("image.png")
    model = small | {"classes": ["truck"]}
    path = recipe(model=model, validation="data", validations=2, steps=2)
    assert "000000.png" in run("train", path).err
    Path("image.png").rename(image)
    result = run("train", path, "--json")
    assert "resuming at step 1" in result.err
    assert list(json.loads(result.out)["scores"]["AP"]) == ["truck"]


def test_a_missing_image_is_named_from_a_worker(refusal, recipe, folder):
    shutil.copytree(folder, "data")
    Path("data/images/0-front/000002.png").unlink()
    message = refusal("train", recipe(data="data", machine={"workers": 1}))
    assert "000002.png" in message
    assert "frame 'seed-2147483648-0002'" in message


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("epochs=3", "unknown setting epochs"),
        ("batch=0", "batch is '0'"),
        ("steps=", "either steps or seconds"),
        ("batch", "expected KEY=VALUE"),
        ("model.classes=[car, bus]", "has no class 'bus'"),
        ("model.decoder.depth=3", "model: decoder: unknown setting depth"),
        ("data=nowhere", "there is no data at"),
        ("max_objects=1", "max_objects is 1"),
    ],
)
def test_a_bad_setting_is_named(refusal, recipe, change, message):
    assert message in refusal("train", recipe(), "--set", change)


@pytest.mark.parametrize("path", sorted(RECIPES.glob("*.yaml")), ids=lambda path: path.stem)
def test_the_shipped_recipes_load(path):
    recipe = load_recipe(path)
    assert "car" in config_from(recipe.model).classes
    assert recipe.data.path == "simulator" or Path(recipe.data.path).is_absolute()


def test_the_model_file_holds_the_averaged_weights(recipe, tmp_path, monkeypatch, device):
    usual, seen = Loop._save, []

    def save(loop):
        seen.append({k: v.cpu().clone() for k, v in loop.model.state_dict().items()})
        usual(loop)

    monkeypatch.setattr(Loop, "_save", save)
    settings = {"optimiser": {"average": 0.2}, "machine": {"save_seconds": 0}, "steps": 6}
    fit(load_recipe(recipe(**settings)), tmp_path / "run", device)
    written = load_file(tmp_path / "run/model.safetensors")
    for name in "backbone.stem.0.weight", "backbone.stem.1.running_var":
        mean = seen[0][name]
        for step, weights in enumerate(seen):
            mean = mean.lerp(weights[name], max(10 / (10 + step), 0.8))
        torch.testing.assert_close(written[name], mean)
        assert not torch.allclose(written[name], seen[-1][name], atol=1e-6, rtol=1e-6)


def test_fit_takes_datasets_and_tells_them_apart(small, folder, tmp_path):
    settings, dataset = Recipe(model=small, steps=1, batch=1), open_dataset(folder)
    early, late = Selection(dataset, [0, 1]), Selection(dataset, [2, 3])
    outcome = fit(settings, tmp_path / "run", data=early, validation=late)
    assert (outcome.steps, outcome.scores["frames"]) == (1, 2)
    assert fit(settings, tmp_path / "run", data=early).finished
    with pytest.raises(Error, match="frames was"):
        fit(settings, tmp_path / "run", data=late)
    with pytest.raises(Error, match="the setting data is missing"):
        fit(settings, tmp_path / "other")
    with pytest.raises(Error, match="not a Dataset"):
        fit(settings, tmp_path / "other", data=str(folder))
