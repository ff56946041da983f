import io

import pytest
from nn.small import CONFIG
from rich.console import Console

import fastbev
from fastbev.bench import bevformer

RIG = fastbev.builtin_rig().map(lambda camera: camera.resize(320, 180))
REDUCED = CONFIG.replace(cameras=6)


def test_a_reduced_frame_is_timed_and_checked(device):
    report = bevformer.run(device, REDUCED, RIG)
    assert report.agrees, report.differences
    for times in (report.ours, report.baseline):
        stages = [times.backbone_ms, times.encoder_ms, times.decoder_ms]
        assert min(stages) > 0
        assert max(stages) < times.frame_ms
    text = io.StringIO()
    Console(file=text).print(bevformer.render(report))
    assert all(stage in text.getvalue() for stage in bevformer.STAGES)


@pytest.mark.parametrize("factor", [0.9, float("nan")])
def test_a_wrong_operator_is_noticed(monkeypatch, factor):
    right = fastbev.ops.deform_cameras
    monkeypatch.setattr(fastbev.ops, "deform_cameras", lambda *given: right(*given) * factor)
    assert not bevformer.run("cpu", REDUCED, RIG).agrees
