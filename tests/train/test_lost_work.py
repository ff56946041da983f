"""A run that was stopped, starved or moved goes on, or says in one line why it cannot."""

import json
import os
import resource
import shutil
import signal
import time
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from fastbev import Error
from fastbev.data import Selection, open_dataset, write_folder
from fastbev.nn.models import open_model
from fastbev.train import provenance
from fastbev.train.loop import Events
from fastbev.train.optimiser import Optimiser


def at_step(monkeypatch, number, action):
    usual, calls = Optimiser.step, []

    def step(self, loss):
        calls.append(None)
        if len(calls) == number:
            action()
        return usual(self, loss)

    monkeypatch.setattr(Optimiser, "step", step)


def signal_workers(number):
    """From another process, as a scheduler does."""
    for worker in torch.multiprocessing.active_children():
        os.system(f"kill -{number} {worker.pid}")


def as_released(path):
    """Leaves in a state only the settings that 0.1.0 wrote."""
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["fastbev_training"])
    settings = header["settings"]
    del settings["frames"], settings["first_weights"], settings["balance"]
    del settings["data"]["rename"], settings["optimiser"]["average"]
    del settings["augmentation"]["bev"]["reverse"], settings["built"]["input"]["crop"]
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    save_file(tensors, path, {"fastbev_training": json.dumps(header)})


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_the_whole_job_keeps_every_step(run, recipe, monkeypatch, number):
    at_step(monkeypatch, 5, lambda: signal_workers(number))
    at_step(monkeypatch, 9, lambda: signal.raise_signal(number))
    stopped = run("train", recipe(steps=99, batch=1, machine={"workers": 1}), "-o", "run")
    assert (stopped.status, "after 9 steps" in stopped.out) == (3, True)
    assert not torch.multiprocessing.active_children()


@pytest.mark.parametrize(("gap", "status"), [(0, 3), (1.1, 130)])
def test_a_second_signal_ends_it_at_once_unless_it_repeats_the_first(
    run, recipe, monkeypatch, request, gap, status
):
    def twice():
        signal.raise_signal(signal.SIGINT)
        time.sleep(gap)
        signal.raise_signal(signal.SIGINT)

    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    at_step(monkeypatch, 2, twice)
    assert run("train", recipe(steps=99, batch=1), "-o", "run").status == status


def test_a_killed_worker_is_one_line(refusal, recipe, monkeypatch):
    at_step(monkeypatch, 2, lambda: signal_workers(signal.SIGKILL))
    assert "a worker was killed" in refusal("train", recipe(steps=99, machine={"workers": 1}))


def test_no_room_in_shared_memory_is_one_line(refusal, recipe, monkeypatch):
    def full(tensor):
        raise RuntimeError("unable to allocate shared memory(shm): No space left on device (28)")

    monkeypatch.setattr(torch.Tensor, "share_memory_", full)
    assert "/dev/shm has no room" in refusal("train", recipe(machine={"workers": 1}))


def test_events_are_tensorboards_and_a_full_disk_is_named(tmp_path):
    events = Events(tmp_path)
    events.add({"loss/total": 2.5}, 1)
    events.add({"loss/total": 1.5, "rate": 0.25}, 7)
    read = EventAccumulator(str(tmp_path)).Reload().Scalars("loss/total")
    assert [(each.step, each.value) for each in read] == [(1, 2.5), (7, 1.5)]
    usual = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, usual[1]))
    try:
        with pytest.raises(Error, match=r"cannot write .*tfevents.*: File too large"):
            events.add({"rate": 0.5}, 8)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)


def test_a_log_that_cannot_grow_costs_no_step(run, refusal, recipe, monkeypatch):
    def block():
        (events,) = Path("run").glob("events.*")
        events.unlink()
        events.mkdir()

    path = recipe(machine={"log_steps": 1})
    at_step(monkeypatch, 3, block)
    assert "cannot write run/events" in refusal("train", path, "-o", "run")
    assert "resuming at step 3" in run("train", path, "-o", "run").err


def test_max_objects_may_be_raised(run, recipe):
    path = recipe(steps=1)
    run("train", path, "-o", "run")
    assert run("train", path, "-o", "run", "--set", "max_objects=512").status == 0


@pytest.mark.parametrize("released", [False, True])
def test_a_run_resumes_after_its_project_moved(run, refusal, folder, model_file, released):
    shutil.copytree(folder, "old/data")
    shutil.copy(model_file, "old/first.safetensors")
    Path("old/r.yaml").write_text("{start_from: first.safetensors, data: data, steps: 1, batch: 1}")
    assert run("train", "old/r.yaml", "-o", "old/run").status == 0
    if released:
        as_released("old/run/state.safetensors")
    (shutil.move if released else shutil.copytree)("old", "new")
    arguments = "train", "new/r.yaml", "-o", "new/run"
    assert "resuming at step 1" in run(*arguments).err
    assert "average was 0.0" in refusal(*arguments, "--set", "optimiser.average=0.9")
    if not released:
        write_folder("other", Selection(open_dataset(folder), [0, 1]), map_grid=None)
        assert "another run (data.path was" in refusal(*arguments, "--set", "data=other")


def test_equal_models_are_equal_files(model_file, tmp_path):
    model, path, files = open_model(model_file), tmp_path / "model", set()
    for _ in range(10):
        provenance.save_trained(model, path, simulator_only=True)
        files.add(path.read_bytes())
    assert len(files) == 1
    assert open_model(path).simulator_only
