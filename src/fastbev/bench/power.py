"""Power meters: NVML's energy counter on a discrete GPU, and the rails of a Jetson."""

import ctypes
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from fastbev.errors import Error

MONITORS = Path("/sys/bus/i2c/drivers/ina3221")
# Rails that add up to a module's input: an Orin NX's or Nano's, then an AGX Orin's.
MODULE_RAILS = ("VDD_IN",), ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0")
POLL_SECONDS = 0.005


@dataclass(frozen=True)
class Meter:
    name: str
    watts: Callable[[float], float]  # the mean over the next so many seconds


def meter_of(device: torch.device) -> Meter:
    """A Jetson has no energy counter."""
    return rail_meter(MONITORS) or counter_meter(_nvml_joules(device))


def rail_meter(monitors: Path) -> Meter | None:
    labels = {path.read_text().strip(): path for path in monitors.glob("*/hwmon/*/in[1-3]_label")}
    rails = next((names for names in MODULE_RAILS if set(names) <= set(labels)), None)
    if rails is None:
        return None

    def rail_watts(label: Path) -> float:
        channel = label.name.removeprefix("in").removesuffix("_label")
        millivolts = int(label.with_name(f"in{channel}_input").read_text())
        return millivolts * int(label.with_name(f"curr{channel}_input").read_text()) / 1e6

    def watts(seconds: float) -> float:
        readings = _poll(lambda: sum(rail_watts(labels[name]) for name in rails), seconds)
        return statistics.fmean(value for _, value in readings)

    return Meter(" + ".join(rails), watts)


def counter_meter(joules: Callable[[], float]) -> Meter:
    def watts(seconds: float) -> float:
        # The counter moves about ten times a second, so only whole steps are counted.
        first_seen = {value: when for when, value in reversed(_poll(joules, seconds))}
        steps = sorted(first_seen)[1:]
        if len(steps) < 2:
            raise Error(f"the GPU's energy counter moved {len(steps)} times in {seconds:g} s")
        return (steps[-1] - steps[0]) / (first_seen[steps[-1]] - first_seen[steps[0]])

    return Meter("NVML's energy counter", watts)


def _poll(read: Callable[[], float], seconds: float) -> list[tuple[float, float]]:
    readings: list[tuple[float, float]] = []
    while not readings or readings[-1][0] - readings[0][0] < seconds:
        value = read()
        readings.append((time.perf_counter(), value))
        time.sleep(POLL_SECONDS)
    return readings


def _nvml_joules(device: torch.device) -> Callable[[], float]:
    nvml, handle = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p()
    nvml.nvmlErrorString.restype = ctypes.c_char_p

    def check(status: int) -> None:
        if status:
            reason = nvml.nvmlErrorString(status).decode()
            raise Error(f"NVML cannot read the GPU's energy counter: {reason}")

    # NVML's indices ignore CUDA_VISIBLE_DEVICES.
    uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}"
    check(nvml.nvmlInit_v2())
    check(nvml.nvmlDeviceGetHandleByUUID(uuid.encode(), ctypes.byref(handle)))

    def joules() -> float:
        millijoules = ctypes.c_ulonglong()
        check(nvml.nvmlDeviceGetTotalEnergyConsumption(handle, ctypes.byref(millijoules)))
        return millijoules.value / 1e3

    return joules
