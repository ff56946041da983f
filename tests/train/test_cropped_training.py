"""Runs on a rig whose street is not in the lowest rows."""

import json
from dataclasses import replace

import pytest
import safetensors
import safetensors.torch

from fastbev import Rig, data, pose, simulate
from fastbev.nn.models import open_model
from fastbev.train.fitting import fit
from fastbev.train.recipe import Recipe


def recorded(small, path, pitch_deg):
    front, left = Rig.load(small["rig"]).map(lambda camera: camera.resize(128, 72).pad(bottom=24))
    pitched = pose((1.7, 0, 1.5), pitch_deg=pitch_deg)
    rig = Rig(replace(c, ego_from_camera=pitched, padding=(0, 0, 0, 0)) for c in (front, left))
    drive = simulate.SimulatedDrives(simulate.Simulator(rig), [3], frames=2)
    data.write_folder(path, drive, map_grid=open_model("demo").grid)
    return rig


def test_starting_from_a_model_of_another_rig_moves_its_crops(small, model_file, tmp_path):
    rig = recorded(small, tmp_path / "data", 15)
    before = open_model(model_file)
    lowest = before.cropping.window.fitted(rig, [before.cropping.window.bottom(c) for c in rig])
    assert not lowest[0].project((30, 0, 1))[1]
    recipe = Recipe(
        start_from=str(model_file), data={"path": str(tmp_path / "data")}, steps=1, batch=1
    )
    fit(recipe, tmp_path / "run")
    assert open_model(tmp_path / "run/model.safetensors").rig[0].project((30, 0, 1))[1]


@pytest.mark.parametrize("crop", ["street", None], ids=["recorded", "from_0.1.0"])
def test_a_run_goes_on_with_the_crops_that_it_began_with(small, tmp_path, crop):
    recorded(small, tmp_path / "data", -2)
    model = {key: value for key, value in small.items() if key != "rig"}
    recipe = Recipe(model=model, data={"path": str(tmp_path / "data")}, steps=1, batch=1)
    fit(recipe, run := tmp_path / "run")
    chosen = open_model(run / "model.safetensors").config.input.crop
    assert chosen != "bottom"
    if crop is None:
        with safetensors.safe_open(run / "state.safetensors", "pt") as file:
            header = json.loads(file.metadata()["fastbev_training"])
        del header["settings"]["built"]["input"]["crop"]
        tensors = safetensors.torch.load((run / "state.safetensors").read_bytes())
        metadata = {"fastbev_training": json.dumps(header)}
        safetensors.torch.save_file(tensors, run / "state.safetensors", metadata)
    fit(recipe, run)
    kept = open_model(run / "model.safetensors").config.input.crop
    assert kept == (chosen if crop else "bottom")
