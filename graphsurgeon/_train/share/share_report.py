"""What `share` says about its latest call."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from graphsurgeon._base.errors import Source
from graphsurgeon._base.savings import Total, first_rows
from graphsurgeon._base.tables import Table
from graphsurgeon._graphs.kernels.cost import Cost, count_flops
from graphsurgeon._train.rewrite.runtime.engine import RewriteReport
from graphsurgeon._train.share.partitions import Labels, Partition


class End(NamedTuple):
    """An op that needed whole tensors."""

    op: str
    source: Source
    reason: str

    def __str__(self) -> str:
        return f"sharing ends at `{self.op}` ({self.source}): {self.reason}"


class RowTally:
    """The work of one call, as it runs. Counting waits until it has ended."""

    def __init__(self) -> None:
        self.is_open = True  # A checkpointed block that runs again is not counted twice.
        self.work: list[tuple[Cost | int, Partition | None, int | None]] = []
        self.ends: Counter[End] = Counter()
        self.tokens: Labels | None = None  # The ids that sharing started from.
        self.read_padding: End | None = None

    def add(self, cost: Cost | int, on: Partition | None, plain: int | None = None) -> None:
        """`plain` is the FLOPs without sharing, unless those go with the rows."""
        if self.is_open:
            self.work.append((cost, on, plain))


@dataclass(eq=False, repr=False)
class ShareReport(RewriteReport):
    """What sharing saved in the forward pass of the latest call, and where it ended."""

    plain_rows: int = 0  # In the layers that do the most work on shared rows.
    rows: int = 0
    ends: list[End] = field(default_factory=list)  # In the order in which they came.
    _index: Labels | None = None  # The number of each position's row, in those layers.
    _tokens: Labels | None = None

    def _title(self) -> str:
        return "Shared rows" if self.served_by == "rows" else "No rows were shared"

    def _totals(self) -> list[Total]:
        return [Total("Rows", self.plain_rows, self.rows), Total("Forward FLOPs", self.plain_flops, self.flops)]

    def _notes(self) -> list[str]:
        return self.refused[len(self.ends) :]

    def _details(self) -> list[Table]:
        ends = [[end.op, str(end.source), end.reason] for end in self.ends]
        return [first_rows("Where sharing ends", ("Op", "Line", "Why"), ends, "ends")]


def report_of(tally: RowTally, notes: list[str]) -> ShareReport:
    report = ShareReport(ends=list(tally.ends), refused=[*map(str, tally.ends), *notes], _tokens=tally.tokens)
    weights: Counter[Any] = Counter()
    shared = [on for _, on, _ in tally.work if on is not None and on.count < on.size]
    for cost, on, plain in tally.work:
        flops = cost if isinstance(cost, int) else count_flops([cost])
        plain = plain or (flops if on is None else flops * on.size // on.count)
        report.flops, report.plain_flops = report.flops + flops, report.plain_flops + plain
        if on is not None and on.count < on.size == shared[0].size:  # Experts have several rows for each of these.
            weights[on.index.tobytes()] += plain
    if not weights:
        report.refused += ["no rows repeat in the inputs that do not require grad"] * (not report.refused)
        return report
    most = weights.most_common(1)[0][0]
    alike = [on for on in shared if on.index.tobytes() == most]
    main = max(alike, key=lambda on: len(on.shape))
    report.plain_rows, report.rows, report._index, report.served_by = main.size, main.count, main.index, "rows"
    report.changed = [f"computed {main.count} distinct rows of {main.size}"]
    return report
