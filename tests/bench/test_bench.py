import time
from dataclasses import replace

import numpy as np
import pytest
import torch
from rigs import lopsided_grid, lopsided_rig

from fastbev import Grid
from fastbev.bench import runner, targets, timing
from fastbev.bench.accuracy import Reference
from fastbev.bench.families import projection as family
from fastbev.bench.families.surround import picture_case
from fastbev.bench.machine import Machine
from fastbev.bench.projection import Projection, bare_rig
from fastbev.bench.workload import noise
from fastbev.ops import twins

BILINEAR = Projection(lopsided_rig(), lopsided_grid(), 8, (13, 22))
NEAREST = replace(BILINEAR, sampling="nearest", overlap="last")
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def brief_timings(monkeypatch):
    monkeypatch.setattr(timing, "MIN_HOST_SECONDS", 0)


def measure(case, device):
    # Compiling takes half a minute, and runs the same function as the eager form.
    eager = [form for form in case.baselines if "compiled" not in form.label]
    return runner.measure("row", replace(case, baselines=eager), Machine(device, "", 1, 1e9))


@pytest.mark.parametrize(
    ("projection", "microseconds"),
    [(family.ground, 7.3), (family.pillars, 21.5), (family.lookup, 5.8)],
)
def test_half_precision_floors_on_an_h200(projection, microseconds):
    assert 2 * projection().forward_elements() / 4.21e6 == pytest.approx(microseconds, abs=0.1)


@pytest.mark.parametrize("p", [BILINEAR, NEAREST], ids=["bilinear", "nearest"])
def test_references_are_the_twin_s_results(p, device):
    generator, rules = torch.Generator(device).manual_seed(1), (p.sampling, p.overlap)
    features = noise(p.features_shape(2), torch.float32, generator)
    expected = twins.project(features.cpu().numpy(), p.rig, p.grid, *rules)
    np.testing.assert_allclose(p.forward_reference(features).values.cpu(), expected, atol=1e-12)
    gradient = noise(p.bev_shape(2), torch.float32, generator)
    expected = twins.project_backward(
        gradient.cpu().numpy(), p.rig, p.grid, p.feature_shape, *rules
    )
    np.testing.assert_allclose(p.backward_reference(gradient).values.cpu(), expected, atol=1e-12)


@pytest.mark.parametrize("projection", [BILINEAR, NEAREST], ids=["bilinear", "nearest"])
@pytest.mark.parametrize("kind", ["standard", "batch8", "planar", "bfloat16", "backward"])
def test_every_form_is_right_and_every_target_judged(projection, kind, device):
    device = torch.device(device)
    row = measure(getattr(family, f"{kind}_case")(projection, device), device)
    assert [timing for timing in row.timings if timing.status != "ok"] == []
    assert {verdict.outcome for verdict in row.verdicts} <= {"met", "missed"}
    assert row.allocated_bytes == 0


def test_every_form_of_the_picture_is_right(device):
    rig, device = bare_rig().map(lambda camera: camera.resize(320, 180)), torch.device(device)
    row = measure(picture_case(rig, Grid((-15, 20), (-12, 10), 0.1), device), device)
    assert [timing for timing in row.timings if timing.status != "ok"] == []
    assert {verdict.outcome for verdict in row.verdicts} <= {"met", "missed"}


def test_a_bad_baseline_is_reported_and_never_timed():
    case = family.standard_case(BILINEAR, CPU)
    good = case.baselines[0]
    mirrored = replace(good, method="mirrored", arrange=lambda bev: good.arrange(bev).flip(-1))
    broken = replace(good, method="broken", bind=lambda features: 1 / 0)
    goals = [targets.faster_than(name, 1e-9) for name in ("mirrored", "broken", good.method)]
    goals += [targets.faster_than(good.method, 1e9), targets.near_floor(1e-9)]
    row = measure(replace(case, baselines=[mirrored, broken, good], targets=goals), CPU)
    assert [timing.status for timing in row.timings] == ["ok", "wrong", "failed", "ok"]
    assert "ZeroDivisionError" in row.best("broken").problem
    outcomes = [verdict.outcome for verdict in row.verdicts]
    assert outcomes == ["not measured", "not measured", "met", "missed", "missed"]


def test_scores_skip_ambiguous_cells_but_never_a_nan():
    reference = Reference(torch.tensor([3.0, 4.0, 0.0]).double(), torch.tensor([0, 0, 1]).bool())
    assert reference.score(torch.tensor([3.0, 4.5, 9.0])).error == pytest.approx(0.1)
    assert np.isnan(reference.score(torch.tensor([3.0, 4.0, torch.nan])).error)


def test_buffers_overflow_the_cache_and_are_taken_in_turn():
    assert Machine(CPU, "", 60 << 20, 1e9).buffer_sets(10 << 20) == 24
    order = []
    calls = [lambda index=index: (order.append(index), time.sleep(0.002)) for index in range(3)]
    assert timing.seconds_per_call(calls, CPU, synchronous=False) >= 0.002
    assert order[:6] == [0, 1, 2, 0, 1, 2]


def test_an_allocation_is_noticed(device):
    device = torch.device(device)
    assert timing.allocated_bytes(lambda: torch.ones(1 << 26, device=device), device) > 0


def test_the_usual_sets():
    names = [workload.name for workload in runner.select([], "cpu")]
    assert names == ["single", "ground", "pillars", "lookup", "picture"]
    assert runner.select([], "cuda") == list(runner.all_workloads().values())
