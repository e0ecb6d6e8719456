"""What `checkpoint` says about its plan."""

from collections import defaultdict
from dataclasses import dataclass, field

from graphsurgeon._base.tables import Table, Tabular, percent, scaled
from graphsurgeon._memory.log import Log
from graphsurgeon._memory.planner import DropPlanner
from graphsurgeon._memory.simulator import Forecast
from graphsurgeon._rewrite.runtime.engine import RewriteReport

_MAX_ROWS = 12


@dataclass(eq=False, repr=False)
class MemoryReport(Tabular, RewriteReport):
    """The plan that the latest call ran under. It prints as tables."""

    plain_bytes: int = 0  # The peak of a step without recomputation.
    peak_bytes: int = 0
    budget_bytes: int = 0
    extra_flops: float = 0.0  # As a share of a plain step's.
    recomputed: dict[str, dict[str, int]] = field(default_factory=dict)  # By module: its `kernels` and `flops`.
    heads: list[str] = field(default_factory=list)  # The wide results that are not computed whole.
    curve: list[tuple[int, float]] = field(default_factory=list)  # Other plans' peaks, each with its extra FLOPs.
    timeline: dict[str, list[tuple[float, int]]] = field(
        default_factory=dict
    )  # Bytes; forward ends at 1, backward at 2.

    def _tables(self) -> list[Table]:
        peaks = [scaled(count, "B") for count in (self.plain_bytes, self.budget_bytes, self.peak_bytes)]
        headings = (">Plain peak", ">Budget", ">Planned peak", ">Extra FLOPs")
        notes = "\n".join([*(f"It {line}." for line in self.heads), *self.refused])
        tables = [Table("A training step", headings, [[*peaks, percent(self.extra_flops)]], notes)]
        ranked = sorted(self.recomputed.items(), key=lambda item: (-item[1]["flops"], -item[1]["kernels"]))
        rows = [[path or "(the call)", str(row["kernels"]), scaled(row["flops"])] for path, row in ranked[:_MAX_ROWS]]
        more = f"{len(ranked) - len(rows)} more are in `.recomputed`." if len(ranked) > len(rows) else ""
        return tables + [Table("Recomputed", ("Module", ">Kernels", ">FLOPs"), rows, more)] * bool(rows)


def report_of(log: Log, planner: DropPlanner, chosen: Forecast, budget: float) -> MemoryReport:
    total = max(1, log.backward_flops + sum(kernel.flops for kernel in log.kernels))
    recomputed: dict[str, dict[str, int]] = defaultdict(lambda: {"kernels": 0, "flops": 0})
    for kernel in map(log.kernels.__getitem__, chosen.repeats):
        recomputed[kernel.module]["kernels"] += 1
        recomputed[kernel.module]["flops"] += kernel.flops
    return MemoryReport(
        served_by="plan",
        changed=[f"recomputes {row['kernels']} kernels of `{path or 'the call'}`" for path, row in recomputed.items()],
        plain_bytes=planner.plain.peak,
        peak_bytes=chosen.peak,
        budget_bytes=int(budget),
        extra_flops=chosen.flops / total,
        recomputed=dict(recomputed),
        curve=[(forecast.peak, forecast.flops / total) for forecast in planner.curve],
        timeline={"plain": _timeline(planner.plain), "planned": _timeline(chosen)},
    )


def _timeline(forecast: Forecast) -> list[tuple[float, int]]:
    forward, backward = max(1, forecast.exit), max(1, len(forecast.levels) - forecast.exit - 1)
    return [
        (i / forward if i < forward else 1 + (i - forward) / backward, int(level))
        for i, level in enumerate(forecast.levels)
    ]
