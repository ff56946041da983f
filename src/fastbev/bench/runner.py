"""Checks and times workloads on the device under test, and measures a projection's energy."""

import ctypes
import math
import multiprocessing
import pkgutil
import platform
import statistics
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from importlib import import_module
from pathlib import Path

import cv2
import torch

from fastbev.bench import bevformer, families, frame
from fastbev.bench.families import projection
from fastbev.bench.projection import GRID_SAMPLE
from fastbev.bench.results import (
    OURS,
    BenchReport,
    Energy,
    EnergyReport,
    Failure,
    PipelineReport,
    Row,
    Timing,
)
from fastbev.bench.workload import Call, Case, Form, Inputs, Reference, References, Workload
from fastbev.errors import Error
from fastbev.nn import timing
from fastbev.ops.install import backends
from fastbev.ops.native import copy_kernel

CACHE_MULTIPLE = 4
COPY_CACHE_MULTIPLE = 16
ASSUMED_CPU_CACHE_BYTES = 64 << 20  # where the system does not say

MONITORS = Path("/sys/bus/i2c/drivers/ina3221")
# Rails that add up to a module's input: an Orin NX's or Nano's, then an AGX Orin's.
MODULE_RAILS = ("VDD_IN",), ("VDD_GPU_SOC", "VDD_CPU_CV", "VIN_SYS_5V0")
POLL_SECONDS = 0.005

ENERGY = "energy"
SETTLING_SECONDS, METERED_SECONDS = 0.5, 1.5
REPLAYS_QUEUED = 32  # so that the device stays busy while the meter's thread runs


@dataclass(frozen=True)
class Machine:
    device: torch.device
    name: str
    cache_bytes: int
    copy_bytes_per_second: float

    @classmethod
    def measure(cls, kind: str) -> "Machine":
        found = backends()
        if kind == "cpu":
            name = f"{_cpu_name()}, {found.cpu_threads} threads, {found.cpu_kernels}"
            cache_bytes = _cpu_cache_bytes()
        elif found.cuda_problem:
            raise Error(f"cannot benchmark on cuda: {found.cuda_problem}")
        elif not torch.cuda.is_available():
            raise Error(f"cannot benchmark on cuda: PyTorch {torch.__version__} cannot use it")
        else:
            gpu = found.cuda_devices[torch.cuda.current_device()]
            name, cache_bytes = gpu.name, gpu.l2_bytes
        device = torch.device(kind)
        size = max(COPY_CACHE_MULTIPLE * cache_bytes, 256 << 20)
        return cls(device, name, cache_bytes, _copy_rate(device, size))

    def buffer_sets(self, touched_bytes: int) -> int:
        """How many inputs and outputs overflow the cache several times."""
        return max(2, math.ceil(CACHE_MULTIPLE * self.cache_bytes / touched_bytes))


def _copy_rate(device: torch.device, size: int) -> float:
    """Bytes read plus bytes written per second, by the better of two copy kernels."""
    source = torch.rand(size // 4, device=device)
    copy = torch.zeros_like(source)
    copy_kernel(copy, source)
    if not torch.equal(copy, source):
        raise RuntimeError("the copy kernel gave a wrong result")
    # A captured copy_() would go through the slower copy engine; a product is a kernel.
    kernels = [lambda: copy_kernel(copy, source), lambda: torch.mul(source, 1, out=copy)]
    seconds = min(timing.seconds_per_call([each], device, synchronous=False) for each in kernels)
    return 2 * source.nbytes / seconds


def _cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def _cpu_cache_bytes() -> int:
    """All level 3 caches together: a processor may have one for each group of cores."""
    kibibytes = {
        (cache / "shared_cpu_list").read_text(): int((cache / "size").read_text().strip("K\n"))
        for cache in Path("/sys/devices/system/cpu").glob("cpu[0-9]*/cache/index3")
    }
    return sum(kibibytes.values()) * 1024 or ASSUMED_CPU_CACHE_BYTES


@dataclass(frozen=True)
class Meter:
    name: str
    watts: Callable[[float], float]  # the mean over the next so many seconds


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


Outcome = Row | bevformer.FrameReport | PipelineReport | EnergyReport | Failure


def energy_report(machine: Machine, baselines: bool) -> EnergyReport:
    case = projection.standard_case(projection.ground(), machine.device)
    theirs = [form for form in case.baselines if baselines and form.method == GRID_SAMPLE]
    case = replace(case, description=f"ground, {case.description}", baselines=theirs)
    # A Jetson has no energy counter.
    meter = rail_meter(MONITORS) or counter_meter(_nvml_joules(machine.device))
    return compare_energy(case, machine, meter)


def compare_energy(case: Case, machine: Machine, meter: Meter) -> EnergyReport:
    time.sleep(SETTLING_SECONDS)
    idle = meter.watts(METERED_SECONDS)
    row = measure(ENERGY, case, machine)
    generator = torch.Generator(machine.device).manual_seed(0)
    inputs = [case.draw(generator) for _ in range(row.buffer_sets)]
    forms = {(form.method, form.label): form for form in (*case.ours, *case.baselines)}
    methods = []
    for best in filter(None, map(row.best, (OURS, GRID_SAMPLE))):
        if best.status != "ok":
            raise Error(f"{best.method} ({best.form}) {best.status}: {best.problem}")
        calls = [forms[best.method, best.form].bind(values) for values in inputs]
        ms, watts = _under_load(calls, machine.device, meter)
        energies = watts * ms, (watts - idle) * ms
        methods.append(Energy(best.method, best.form, ms * 1e3, watts, *energies))
    return EnergyReport(ENERGY, case.description, meter.name, idle, methods)


def _under_load(calls: Sequence[Call], device: torch.device, meter: Meter) -> tuple[float, float]:
    """Milliseconds a call, and watts, while the calls run back to back."""

    def settled_watts() -> float:
        time.sleep(SETTLING_SECONDS)
        return meter.watts(METERED_SECONDS)

    with timing.captured(calls, device) as replay, ThreadPoolExecutor(1) as thread:
        watts = thread.submit(settled_watts)
        marks = deque(timing.marked(replay) for _ in range(REPLAYS_QUEUED))
        first, replays = marks[0], REPLAYS_QUEUED - 1
        while not watts.done():
            marks.popleft().synchronize()
            marks.append(timing.marked(replay))
            replays += 1
    count = replays * timing.PASSES_PER_GRAPH * len(calls)
    return first.elapsed_time(marks[-1]) / count, watts.result()


def all_workloads() -> dict[str, Workload]:
    return {
        workload.name: workload
        for family in pkgutil.iter_modules(families.__path__)
        for workload in import_module(f"{families.__name__}.{family.name}").WORKLOADS
    }


def select(names: Sequence[str], device: str) -> list[str]:
    workloads = all_workloads()
    known = [*workloads, bevformer.NAME, frame.NAME, ENERGY]
    for name in names:
        if name not in known:
            raise Error(f"no workload is called {name!r}: choose from {', '.join(known)}")
    if ENERGY in names and device != "cuda":
        raise Error(f"{ENERGY} is measured on a GPU: add --device cuda")
    usual = [name for name, workload in workloads.items() if device in workload.default_on]
    return list(dict.fromkeys(names)) or usual


def run(
    names: Sequence[str], device: str, baselines: bool, on_start: Callable[[str], object]
) -> BenchReport:
    selected = select(names, device)
    machine = Machine.measure(device)
    software = (
        f"fastbev {backends().version}, PyTorch {torch.__version__}, OpenCV {cv2.__version__}"
    )
    outcomes = run_each(selected, machine, baselines, on_start)
    return BenchReport(
        machine.name,
        software,
        machine.copy_bytes_per_second,
        [outcome for outcome in outcomes if isinstance(outcome, Row)],
        [outcome for outcome in outcomes if isinstance(outcome, bevformer.FrameReport)],
        [outcome for outcome in outcomes if isinstance(outcome, Failure)],
        [outcome for outcome in outcomes if isinstance(outcome, PipelineReport)],
        [outcome for outcome in outcomes if isinstance(outcome, EnergyReport)],
    )


def run_each(
    names: Sequence[str],
    machine: Machine,
    baselines: bool,
    on_start: Callable[[str], object] = lambda name: None,
) -> list[Outcome]:
    outcomes: list[Outcome] = []
    for index, name in enumerate(names):
        on_start(name)
        try:
            outcomes.append(_run_one(name, machine, baselines))
        except Exception as failure:
            outcomes.append(Failure(name, _first_line(failure)))
            return outcomes + _run_afresh(names[index + 1 :], machine, baselines)
    return outcomes


def _run_afresh(names: Sequence[str], machine: Machine, baselines: bool) -> list[Outcome]:
    """In a new process, because a fault on a GPU makes every later call in this one fail."""
    if not names:
        return []
    try:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            return process.submit(run_each, names, machine, baselines).result()
    except BrokenProcessPool as failure:
        return [Failure(name, _first_line(failure)) for name in names]


def _run_one(name: str, machine: Machine, baselines: bool) -> Outcome:
    if name == bevformer.NAME:
        return bevformer.run(machine.device.type)
    if name == frame.NAME:
        return frame.run(machine.device, baselines)
    if name == ENERGY:
        return energy_report(machine, baselines)
    case = all_workloads()[name].prepare(machine.device)
    return measure(name, case if baselines else replace(case, baselines=()), machine)


def measure(name: str, case: Case, machine: Machine) -> Row:
    device = machine.device
    generator = torch.Generator(device).manual_seed(0)
    inputs = [case.draw(generator) for _ in range(machine.buffer_sets(case.floor_bytes))]
    reference = case.reference(inputs[0])
    timings = [_check_and_time(form, inputs, reference, device) for form in case.ours]
    allocated = timing.allocated_bytes(case.ours[0].bind(inputs[0]), device)
    for form in case.baselines:
        try:
            with nullcontext() if form.default_malloc else timing.recycled_memory():
                timings.append(_check_and_time(form, inputs, reference, device))
        except Exception as failure:  # another library's fault must not cost the whole row
            timings.append(Timing(form.method, form.label, "failed", problem=_first_line(failure)))
    return Row(
        workload=name,
        description=case.description,
        floor_bytes=case.floor_bytes,
        floor_microseconds=case.floor_bytes / machine.copy_bytes_per_second * 1e6,
        build_ms=case.build_ms,
        allocated_bytes=allocated,
        buffer_sets=len(inputs),
        timings=timings,
    )


def _check_and_time(
    form: Form, inputs: Sequence[Inputs], reference: Reference | References, device: torch.device
) -> Timing:
    calls = [form.bind(values) for values in inputs]
    score = reference.score(form.arrange(calls[0]()))
    checked = partial(Timing, form.method, form.label, error=score.error, psnr_db=score.psnr_db)
    if not (score.error <= form.max_error and score.psnr_db > form.min_psnr_db):
        return checked("wrong", problem=f"differs from the twin by {score.error:.2g}")
    microseconds = timing.seconds_per_call(calls, device, form.synchronous) * 1e6
    calls.clear()
    passes = form.both_passes
    scratch = timing.scratch_bytes(partial(passes, inputs[0]), device) if passes else None
    return checked("ok", microseconds, scratch_bytes=scratch)


def _first_line(failure: Exception) -> str:
    return f"{type(failure).__name__}: {failure}".splitlines()[0]
