"""Checks, times and judges workloads."""

import pkgutil
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from importlib import import_module

import cv2
import torch

from fastbev.bench import families
from fastbev.bench.accuracy import Reference
from fastbev.bench.machine import Machine
from fastbev.bench.results import Report, Row, Timing
from fastbev.bench.timing import allocated_bytes, recycled_memory, seconds_per_call
from fastbev.bench.workload import Case, Form, Workload
from fastbev.errors import Error
from fastbev.ops.install import backends


def all_workloads() -> dict[str, Workload]:
    return {
        workload.name: workload
        for family in pkgutil.iter_modules(families.__path__)
        for workload in import_module(f"{families.__name__}.{family.name}").WORKLOADS
    }


def select(names: Sequence[str], device: str) -> list[Workload]:
    known = all_workloads()
    for name in names:
        if name not in known:
            raise Error(f"no workload is called {name!r}: choose from {', '.join(known)}")
    if names:
        return [known[name] for name in dict.fromkeys(names)]
    return [workload for workload in known.values() if device in workload.default_on]


def run(
    names: Sequence[str], device: str, baselines: bool, on_start: Callable[[str], object]
) -> Report:
    workloads = select(names, device)
    machine = Machine.measure(device)
    rows = []
    for workload in workloads:
        on_start(workload.name)
        case = workload.prepare(machine.device)
        rows.append(
            measure(workload.name, case if baselines else replace(case, baselines=()), machine)
        )
    software = (
        f"fastbev {backends().version}, PyTorch {torch.__version__}, OpenCV {cv2.__version__}"
    )
    return Report(machine.name, software, machine.copy_bytes_per_second, rows)


def measure(name: str, case: Case, machine: Machine) -> Row:
    generator = torch.Generator(machine.device).manual_seed(0)
    inputs = [case.draw(generator) for _ in range(machine.buffer_sets(case.floor_bytes))]
    reference = case.reference(inputs[0])
    timings = [_check_and_time(form, inputs, reference) for form in case.ours]
    allocated = allocated_bytes(case.ours[0].bind(inputs[0]), machine.device)
    for form in case.baselines:
        try:
            with nullcontext() if form.default_malloc else recycled_memory():
                timings.append(_check_and_time(form, inputs, reference))
        except Exception as failure:  # another library's fault must not cost the whole run
            problem = f"{type(failure).__name__}: {failure}".splitlines()[0]
            timings.append(Timing(form.method, form.label, "failed", problem=problem))
    row = Row(
        workload=name,
        description=case.description,
        floor_bytes=case.floor_bytes,
        floor_microseconds=case.floor_bytes / machine.copy_bytes_per_second * 1e6,
        build_ms=case.build_ms,
        allocated_bytes=allocated,
        buffer_sets=len(inputs),
        timings=timings,
    )
    return replace(row, verdicts=[target.judge(row) for target in case.targets])


def _check_and_time(form: Form, inputs: Sequence[torch.Tensor], reference: Reference) -> Timing:
    calls = [form.bind(values) for values in inputs]
    device = inputs[0].device
    score = reference.score(form.arrange(calls[0]()))
    checked = Timing(form.method, form.label, "ok", error=score.error, psnr_db=score.psnr_db)
    if not form.tolerance.admits(score):
        return replace(
            checked, status="wrong", problem=f"differs from the twin by {score.error:.2g}"
        )
    return replace(checked, microseconds=seconds_per_call(calls, device, form.synchronous) * 1e6)
