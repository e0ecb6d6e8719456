"""The report of a followed call, from those of its stretches."""

import dataclasses

from graphsurgeon._train.rewrite.runtime.engine import RewriteReport


class Reports(list[RewriteReport]):
    """Those of the programs that one call has met so far."""

    def __init__(self) -> None:
        self.waits_beside: RewriteReport | None = None  # That of other shapes, if a stretch has yet to earn a program.
        self.unsized: list[str] = []  # Why stretches have no program for all sizes.

    def merged(self, breaks: list[str]) -> RewriteReport:
        """It has the graphs of the largest. `breaks` says why stretches ended early."""
        notes = [f"ends a program early: {reason}" for reason in breaks]
        notes += [f"needs a program for each size: {reason}" for reason in self.unsized]
        if self.waits_beside is not None:
            notes.append("calls the original until these ops and shapes have come back")
        if len(self) == 1 and not notes:
            return self[0]
        served = [report for report in self if report.served_by == "graph"]
        refused = [line for report in self for line in report.refused if not served or "calls the original" not in line]
        fallbacks = [report.fallback for report in self if report.fallback is not None]
        return dataclasses.replace(
            max(served or self, key=_weight, default=self.waits_beside or RewriteReport()),
            changed=[line for report in served for line in report.changed],
            refused=list(dict.fromkeys(refused + notes + (fallbacks if served else []))),
            fallback=None if served else next(iter(fallbacks), None),
            plain_flops=sum([report.plain_flops for report in served]),
            flops=sum([report.flops for report in served]),
            served_by="graph" if served else "original",
        )


def _weight(report: RewriteReport) -> tuple[int, int]:
    return len(report.changed), sum([len(each.graph.nodes) for each in report.graphs])
