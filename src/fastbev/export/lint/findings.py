"""What the lint says of a graph."""

from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from fastbev.errors import Error


class Fault(NamedTuple):
    """What a rule says of a node."""

    rule: str
    problem: str
    remedy: str


@dataclass(frozen=True)
class Finding:
    graph: str
    node: str  # or an input or output; empty for the graph as a whole
    operator: str
    rule: str
    problem: str
    remedy: str

    def __str__(self) -> str:
        place = f"{self.graph}, {self.operator} {self.node!r}" if self.node else self.graph
        return _one_line(f"{place}: {self.problem} [{self.rule}]. Remedy: {self.remedy}")


@dataclass(frozen=True)
class Fallback:
    """Nodes of a graph for the DLA that are left to the GPU, with the operator of each."""

    graph: str
    reason: str
    nodes: dict[str, str]

    def __str__(self) -> str:
        counts = Counter(self.nodes.values()).most_common()
        listed = ", ".join(f"{count} {operator}" for operator, count in counts)
        return _one_line(f"{self.graph}: on the GPU, {self.reason}: {listed}")


@dataclass(frozen=True)
class Report:
    target: str
    findings: tuple[Finding, ...] = ()
    on_gpu: tuple[Fallback, ...] = ()

    @property
    def ok(self) -> bool:
        return not self.findings

    def __add__(self, other: "Report") -> "Report":
        return Report(self.target, self.findings + other.findings, self.on_gpu + other.on_gpu)

    def __str__(self) -> str:
        count = len(self.findings)
        verdict = f"{self.target}: {count or 'no'} finding{'' if count == 1 else 's'}"
        return "\n".join([*map(str, self.findings or self.on_gpu), verdict])

    def require_ok(self) -> None:
        if not self.ok:
            raise Unfit(self)


class Unfit(Error):
    """The message has the first finding, and `report` has them all."""

    def __init__(self, report: Report) -> None:
        super().__init__(report)
        self.report = report

    def __str__(self) -> str:
        first, *others = self.report.findings
        more = f" (and {len(others)} more)" if others else ""
        return f"not fit for {self.report.target}: {first}{more}"


def _one_line(text: str) -> str:
    """A graph's names may hold anything."""
    return "".join(each if each.isprintable() else repr(each)[1:-1] for each in text)
