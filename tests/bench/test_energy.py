import time
from dataclasses import replace

import pytest
import torch
from rich.console import Console

from fastbev import Error
from fastbev.bench import results, runner
from fastbev.bench.families import projection
from fastbev.bench.results import BenchReport, Energy, EnergyReport
from fastbev.bench.runner import Machine, Meter, counter_meter, rail_meter


def monitor(root, address, **rails):
    folder = root / address / "hwmon" / "hwmon1"
    folder.mkdir(parents=True)
    for channel, (name, (millivolts, milliamps)) in enumerate(rails.items(), 1):
        (folder / f"in{channel}_label").write_text(f"{name}\n")
        (folder / f"in{channel}_input").write_text(f"{millivolts}\n")
        (folder / f"curr{channel}_input").write_text(f"{milliamps}\n")


def test_rails_that_are_part_of_another_are_not_counted_twice(tmp_path):
    agx, nano = tmp_path / "agx", tmp_path / "nano"
    monitor(
        agx, "1-0040", VDD_GPU_SOC=(20000, 500), VDD_CPU_CV=(20000, 100), VIN_SYS_5V0=(5000, 800)
    )
    monitor(agx, "1-0041", VDDQ_VDD2_1V8AO=(5000, 300))
    monitor(nano, "1-0040", VDD_IN=(5000, 1500), VDD_CPU_GPU_CV=(5000, 600), VDD_SOC=(5000, 300))
    assert rail_meter(agx).watts(0.01) == pytest.approx(16)
    assert rail_meter(nano).watts(0.01) == pytest.approx(7.5)
    assert rail_meter(tmp_path / "desktop") is None


def test_a_counter_that_moves_in_steps_gives_its_true_rate(monkeypatch):
    clock = [0.03]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(time, "sleep", lambda seconds: clock.append(clock.pop() + seconds))
    meter = counter_meter(lambda: 30.0 * int(clock[0] * 10))
    assert meter.watts(1.05) == pytest.approx(300, rel=0.01)
    with pytest.raises(Error, match="moved 0 times"):
        counter_meter(lambda: 5.0).watts(1)


def test_each_method_s_energy_is_shown(capsys):
    methods = [Energy("fastbev", "", 1, 1, 58, 1), Energy("grid_sample", "", 1, 1, 100, 1)]
    report = EnergyReport("energy", "", "a meter", 70, methods)
    Console().print(results.render(BenchReport("", "", 1e9, [], [], [], energy=[report])))
    assert {"58.00", "100.00"} <= set(capsys.readouterr().out.split())


def test_energy_needs_a_gpu():
    with pytest.raises(Error, match="--device cuda"):
        runner.select(["energy"], "cpu")


@pytest.mark.gpu
def test_energy_is_power_times_time(monkeypatch):
    monkeypatch.setattr(runner, "SETTLING_SECONDS", 0.05)
    machine, readings = Machine(torch.device("cuda"), "", 1, 1e9), iter([50, 200, 400])
    case = projection.planar_case(projection.single(), machine.device)
    meter = Meter("made up", lambda seconds: next(readings))
    case = replace(case, baselines=case.baselines[:1])
    ours, theirs = runner.compare_energy(case, machine, meter).methods
    assert ours.millijoules == pytest.approx(0.2 * ours.microseconds)
    assert theirs.millijoules_above_idle == pytest.approx(0.35 * theirs.microseconds)
    assert min(ours.microseconds, theirs.microseconds) > 1
