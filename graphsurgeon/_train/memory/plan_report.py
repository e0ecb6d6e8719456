"""What `checkpoint` says about its plan."""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from graphsurgeon._base.savings import Total, first_rows
from graphsurgeon._base.tables import Table, percent, scaled
from graphsurgeon._train.memory.amounts import Amounts
from graphsurgeon._train.memory.log import Log, LoggedKernel
from graphsurgeon._train.memory.planner import DropPlanner
from graphsurgeon._train.memory.simulator import Forecast
from graphsurgeon._train.rewrite.runtime.engine import RewriteReport

_MAX_PARTS = 6


@dataclass(eq=False, repr=False)
class MemoryReport(RewriteReport):
    """The plan that the latest call ran under."""

    plain_bytes: int = 0  # The peak of a step without recomputation.
    peak_bytes: int = 0
    budget_bytes: int = 0
    extra_flops: float = 0.0  # As a share of a plain step's.
    recomputed: dict[str, dict[str, int]] = field(default_factory=dict)  # By module: its `kernels` and `flops`.
    heads: list[str] = field(default_factory=list)  # The wide results that are not computed whole.
    curve: list[tuple[int, float]] = field(default_factory=list)  # Other plans' peaks, each with its extra FLOPs.
    # Bytes over the step. Forward ends at 1, and backward at 2.
    timeline: dict[str, list[tuple[float, int]]] = field(default_factory=dict)
    _at_peak: Callable[[], dict[str, int]] = dict

    @property
    def at_peak(self) -> dict[str, int]:
        """What fills the peak, in bytes, the largest first. Repeated blocks count as one, numbered `*`."""
        return self._at_peak()

    def _title(self) -> str:
        return f"A step with a budget of {scaled(self.budget_bytes, 'B')}, and {percent(self.extra_flops)} more FLOPs"

    def _totals(self) -> list[Total]:
        return [Total("Peak", self.plain_bytes, self.peak_bytes, "B")]

    def _notes(self) -> list[str]:
        return [*(f"It {line}." for line in self.heads), *self.refused]

    def _details(self) -> list[Table]:
        parts = list(self.at_peak.items())
        if rest := parts[_MAX_PARTS:]:
            parts[_MAX_PARTS:] = [(f"{len(rest)} more, in `.at_peak`", sum(size for _, size in rest))]
        filling = [[what, scaled(size, "B"), percent(size / self.peak_bytes)] for what, size in parts]
        ranked = sorted(self.recomputed.items(), key=lambda item: (-item[1]["flops"], -item[1]["kernels"]))
        modules = [[path or "(the call)", str(row["kernels"]), scaled(row["flops"])] for path, row in ranked]
        return [
            Table("At the peak", ("What", ">Bytes", ">Share"), filling),
            first_rows("Recomputed", ("Module", ">Kernels", ">FLOPs"), modules, "recomputed"),
        ]


def report_of(log: Log, planner: DropPlanner, chosen: Forecast, budget: float) -> MemoryReport:
    total = max(1, log.backward_flops + sum(kernel.flops for kernel in log.kernels))
    flops = np.array([kernel.flops for kernel in log.kernels]) / total
    recomputed: dict[str, dict[str, int]] = defaultdict(lambda: {"kernels": 0, "flops": 0})
    for kernel in map(log.kernels.__getitem__, chosen.schedule.repeats.tolist()):
        recomputed[kernel.module]["kernels"] += 1
        recomputed[kernel.module]["flops"] += kernel.flops
    return MemoryReport(
        served_by="plan",
        changed=[f"recomputes {row['kernels']} kernels of `{path or 'the call'}`" for path, row in recomputed.items()],
        plain_bytes=planner.plain.peak,
        peak_bytes=chosen.peak,
        budget_bytes=int(budget),
        extra_flops=float(flops[chosen.schedule.repeats].sum()),
        recomputed=dict(recomputed),
        curve=sorted((each.peak, float(flops[each.schedule.repeats].sum())) for each in planner.curve),
        timeline={"plain": _timeline(planner.plain), "planned": _timeline(chosen)},
        _at_peak=functools.partial(_filling, log, chosen, planner.amounts),
    )


def _filling(log: Log, forecast: Forecast, amounts: Amounts) -> dict[str, int]:
    moment, schedule = forecast.levels.argmax(), forecast.schedule
    (pieces, born, _, died), (_, working, gradients) = schedule.spans, schedule.moments[:, moment]
    makers = {number: kernel for kernel in log.kernels for number in kernel.outputs}
    found = Counter({"gradients, and what backward works in": round(amounts.gradients[gradients])})
    if working >= 0:
        found[f"the workspace of {_named(log.kernels[working])}"] = round(amounts.workspaces[working])
    for piece in pieces[(born <= moment) & (moment < died)].tolist():
        what = f"results of {_named(makers[piece])}" if piece in makers else "what is kept to recompute from"
        found[what] += round(amounts.pieces[piece])
    return {what: size for what, size in found.most_common() if size}


def _named(kernel: LoggedKernel) -> str:
    layer = re.sub(r"(?<![^.])\d+(?![^.])", "*", kernel.module)
    return f"{kernel.name}{layer and ' in '}{layer} ({kernel.source})"


def _timeline(forecast: Forecast) -> list[tuple[float, int]]:
    end, moments = forecast.schedule.exit, np.arange(len(forecast.levels))
    times = np.where(moments < end, moments / max(1, end), 1 + (moments - end) / max(1, len(moments) - end - 1))
    return list(zip(times.tolist(), forecast.levels.astype(int).tolist(), strict=True))


def shortfall(log: Log, lowest: Forecast, least: float, report: MemoryReport) -> str:
    """Why the budget cannot be met. `least` is the smallest that can."""
    moment = int(lowest.levels.argmax())
    kernel, share = log.kernels[lowest.schedule.moments[0, moment]], -(-100 * least // report.plain_bytes)
    layer = f"`{kernel.module}`" if kernel.module else "the call"
    culprit = f"{'the backward of ' if moment >= lowest.schedule.exit else ''}`{kernel.name}`"
    if (function := log.functions.get(lowest.schedule.moments[2, moment])) is not None:
        culprit = f"the backward of `{function[0]}`"
    return (
        f"gs.checkpoint cannot stay within {scaled(report.budget_bytes, 'B')}. The lowest peak is "
        f"{scaled(1.005 * least, 'B')}, {min(100, share):.0f}% of the plain one. It is set by {culprit} in {layer} "
        f"({kernel.source})"
    )
