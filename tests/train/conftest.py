import pytest
import torch
import yaml
from tiny_model import SMALL

import fastbev
from fastbev import data, simulate
from fastbev.nn.models import build_model
from fastbev.nn.presets import config_from
from fastbev.train import provenance


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """The settings of a model with two cameras that takes milliseconds."""
    path, rig = tmp_path_factory.mktemp("rig") / "rig.yaml", fastbev.builtin_rig()
    fastbev.Rig([rig["front"], rig["back_left"]]).save(path)
    return SMALL | {"rig": str(path)}


@pytest.fixture
def model(small):
    torch.manual_seed(0)
    return build_model(config_from(small)).eval()


@pytest.fixture(scope="session")
def model_file(small, tmp_path_factory):
    path = tmp_path_factory.mktemp("model") / "model.safetensors"
    torch.manual_seed(0)
    provenance.save_trained(build_model(config_from(small)), path, simulator_only=True, half=True)
    return path


@pytest.fixture(scope="session")
def folder(small, tmp_path_factory):
    """The first four frames of the first scoring seed."""
    path = tmp_path_factory.mktemp("data") / "drive"
    config = config_from(small)
    simulator = simulate.Simulator(config.input_rig)
    drive = simulate.SimulatedDrives(simulator, [simulate.FIRST_SCORING_SEED], frames=4)
    data.write_folder(path, drive, map_grid=config.grid.build(), image_suffix=".png")
    return path


@pytest.fixture
def recipe(small, folder, tmp_path):
    def recipe(**settings):
        usual = {"model": small, "data": str(folder), "steps": 4, "batch": 2}
        path = tmp_path / "recipe.yaml"
        path.write_text(yaml.safe_dump(usual | settings))
        return path

    return recipe


@pytest.fixture
def refusal(run):
    """The line with which the command refuses, after any progress."""

    def refusal(*arguments):
        result = run(*arguments)
        last = result.err.splitlines()[-1]
        assert (result.status, result.out, last[:8]) == (2, "", "fastbev:"), result
        return last

    return refusal
