"""Outsiders' modules run in fastbev_app, and give what they give in Python."""

import numpy as np
import pytest
from export import outsiders
from export.test_own_modules import pictures
from nn.small import placed

import fastbev
from fastbev.export import export_module


@pytest.mark.parametrize(
    ("precision", "limit"), [("float32", 1e-4), ("float16", 1e-2), ("int8", 0.05)]
)
@pytest.mark.parametrize("name", outsiders.MODELS)
def test_their_outputs_come_by_name(app, tmp_path, name, precision, limit):
    frames = [(pictures(n), placed(1.5 * n, 0, 4 * n), (1 + n) * 500_000_000) for n in range(2)]
    data = [images for images, *_ in frames] if precision == "int8" else None
    path = tmp_path / "own.bev"
    export_module(outsiders.made(name), path, outsiders.RIG, outsiders.SIZE, precision, data)
    assert app("verify", path).returncode == 0
    lines = app.lines("run", path, *app.record(frames))
    with fastbev.Pipeline.load(path) as pipeline:
        for line, frame in zip(lines, frames, strict=True):
            wanted = pipeline.step(*frame).outputs
            assert line["outputs"].keys() == wanted.keys()
            for key, each in wanted.items():
                assert (
                    np.abs(np.array(line["outputs"][key]) - each).max() < limit * np.abs(each).max()
                )
