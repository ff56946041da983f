import json
import shutil
from pathlib import Path

import pytest

from fastbev import data


@pytest.fixture
def stored(run, folder):
    return Path(shutil.copytree(folder, "data"))


def test_only_the_flag_marks_a_folder_as_simulated(run, model_file, stored):
    def simulated(*options):
        result = run("eval", model_file, stored, "--frames", 1, "--json", *options)
        return json.loads(result.out)["simulated"]

    assert simulated("--drive", data.open_dataset(stored)[0].drive)
    header = stored / "dataset.yaml"
    header.write_text(header.read_text().replace("simulated: true\n", ""))
    assert not simulated()


def test_a_plot_does_not_replace_an_image(refusal, model_file, stored):
    image = stored / "images/0-front/000000.png"
    for name in (stored, stored / "dataset.yaml"):
        assert "may be part of the data" in refusal("eval", model_file, name, "--plot", image)


def test_a_folder_with_nothing_labelled_is_refused(refusal, model_file, stored):
    line = json.loads((stored / "frames.jsonl").read_text().splitlines()[0])
    del line["objects"], line["maps"]
    (stored / "frames.jsonl").write_text(json.dumps(line))
    assert "has no labels or maps" in refusal("eval", model_file, stored)
