"""A report as a table."""

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from fastbev.bench import bevformer
from fastbev.bench.results import EnergyReport, PipelineReport, Report, Row, Verdict

STYLES = {"met": "green", "missed": "bold red", "not measured": "dim"}


def render(report: Report) -> Group:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for heading in ("Workload", "Method", "Time, us", "Quantity", "Result", "Target", ""):
        numeric = heading in ("Time, us", "Result", "Target")
        table.add_column(heading, justify="right" if numeric else "left", overflow="fold")
    for row in report.rows:
        times, verdicts = _times(row), [_verdict(verdict) for verdict in row.verdicts]
        for line in range(max(len(times), len(verdicts))):
            table.add_row(
                Text(row.workload if line == 0 else "", "bold"),
                *(times[line] if line < len(times) else ("", "")),
                *(verdicts[line] if line < len(verdicts) else ()),
            )
        table.add_row()
    heading = f"{report.device}; copies {report.copy_bytes_per_second / 1e9:,.1f} GB/s"
    problems = [
        Text(f"{row.workload}: {timing.method} ({timing.form}) {timing.status}: {timing.problem}")
        for row in report.rows
        for timing in row.timings
        if timing.problem
    ]
    tables = [*([table] if report.rows else []), *map(bevformer.render, report.frames)]
    tables += [part for pipeline in report.pipelines for part in _pipeline(pipeline)]
    tables += [part for energy in report.energy for part in _energy(energy)]
    return Group(Text(heading, "bold"), Text(report.software), *tables, *problems)


def _pipeline(report: PipelineReport) -> list[Table]:
    times = Table(title=f"{report.workload}: {report.description}", box=box.SIMPLE_HEAD)
    for heading in ("Stage", "Time, us", "PyTorch, us", "Difference", "Form"):
        times.add_column(heading, justify="left" if heading in ("Stage", "Form") else "right")
    for stage in report.stages:
        name, plain = stage.name + (" (engine)" if stage.by_engine else ""), stage.plain
        theirs = (
            (f"{plain.microseconds:,.1f}", f"{plain.difference:.1e}", plain.form) if plain else ()
        )
        times.add_row(name, f"{stage.microseconds:,.1f}", *theirs)
    times.add_row()
    for name, microseconds in report.microseconds.items():
        times.add_row(name, f"{microseconds:,.1f}")
    return [times, _verdicts(report.verdicts)]


def _energy(report: EnergyReport) -> list[Table]:
    table = Table(
        title=f"{report.workload}: {report.description}",
        caption=f"{report.idle_watts:.1f} W when idle, by {report.meter}",
        box=box.SIMPLE_HEAD,
    )
    for heading in ("Method", "Form", "Time, us", "Power, W", "mJ a frame", "Above idle"):
        table.add_column(heading, justify="left" if heading in ("Method", "Form") else "right")
    for each in report.methods:
        energies = f"{each.millijoules:,.2f}", f"{each.millijoules_above_idle:,.2f}"
        table.add_row(
            each.method, each.form, f"{each.microseconds:,.1f}", f"{each.watts:.1f}", *energies
        )
    return [table, _verdicts(report.verdicts)]


def _verdicts(verdicts: list[Verdict]) -> Table:
    table = Table("Quantity", "Result", "Target", "", box=box.SIMPLE_HEAD)
    for verdict in verdicts:
        table.add_row(*_verdict(verdict))
    return table


def _times(row: Row) -> list[tuple[str, str]]:
    lines = [("floor", f"{row.floor_microseconds:,.1f}")]
    for method in dict.fromkeys(timing.method for timing in row.timings):
        best = row.best(method)
        assert best is not None
        lines.append((method, f"{best.microseconds:,.1f}" if best.microseconds else best.status))
    return lines


def _verdict(verdict: Verdict) -> tuple[str, str, str, Text]:
    value = "" if verdict.value is None else f"{verdict.value:.3g}"
    outcome = Text("-" if verdict.value is None else verdict.outcome, STYLES[verdict.outcome])
    return verdict.quantity, value, f"{verdict.relation} {verdict.target:g}", outcome
