"""`profile`: where a run's work and memory go, and what could be saved."""

import dataclasses
from collections import defaultdict
from typing import Any

from graphsurgeon._base.errors import Inexact, Source, require_count, warn_fallback
from graphsurgeon._base.tables import Table, Tabular, percent, scaled
from graphsurgeon._base.tracing import outside_any_trace
from graphsurgeon._runs.replay.held import Held
from graphsurgeon._runs.run.run import Run, require_run
from graphsurgeon._show.measure.findings import Row, find_savings
from graphsurgeon._show.measure.op_costs import inspect_ops, output_bytes, time_ops
from graphsurgeon._show.measure.step_memory import step_memory

_MEASURES = ("flops", "seconds", "output_bytes", "saved_bytes")
_MAX_ROWS, _PEAK_ROWS = 24, 6
_NOTABLE_BYTES = 10**6


@dataclasses.dataclass(eq=False, repr=False)
class Profile(Tabular):
    """What `gs.profile` gives. It prints as tables.

    Attributes:
        total: The `flops`, `seconds`, `output_bytes` and `saved_bytes` of the whole call.
        modules: The same by module path, children included, with the module's `kind` and its number of `calls`.
        findings: For each saving its `kind`, a `description`, its `flops` and `share` of them, and the `call` to make.
            `step_share` is its share of a whole training step.
        peak: What fills the memory when backward starts, the largest first. For each op and line that saves tensors:
            its `op` and `source`, the `site` and `shapes` of its largest call, its `calls`, and their `bytes`.
        peak_bytes: The peak of forward and backward together. None if the call saves less than 1 MB.
        budget: A share of that peak which `gs.checkpoint` can meet. None if no budget would save much.
        step: The FLOPs of such a step's `forward`, `inner gradient` and `backward`. Like `step_share`, it is None
            unless the call can be trained through, and has inner gradients or repeats.
    """

    total: Row
    modules: dict[str, Row]
    findings: list[Row]
    step: dict[str, int] | None
    peak: list[Row]
    peak_bytes: int | None
    budget: float | None
    _depth: int | None

    def to_dict(self) -> dict[str, Any]:
        """Plain values, fit for JSON."""
        return {name: value for name, value in dataclasses.asdict(self).items() if name != "_depth"}

    def _cells(self, row: Row) -> list[str]:
        share = percent(row["flops"] / self.total["flops"]) if row["flops"] else ""
        units = {"flops": "", "seconds": "s", "output_bytes": "B", "saved_bytes": "B"}
        flops, *others = (scaled(row[key], unit) if row[key] else "" for key, unit in units.items())
        return [flops, share, *others]

    def _advice(self, saved: int) -> str:
        if self.peak_bytes is None:
            return ""
        call = (
            f"gs.checkpoint(fn, budget={self.budget}) lowers it." if self.budget else "No budget would lower it much."
        )
        return f"The peak is {scaled(self.peak_bytes, 'B')}, with {scaled(saved, 'B')} saved for backward. {call}"

    def _module_table(self) -> Table:
        counts = [sum(row["depth"] <= level for row in self.modules.values()) for level in range(1, 64)]
        depth = max(1, sum(count <= _MAX_ROWS for count in counts)) if self._depth is None else self._depth
        rows = [
            ["  " * (row["depth"] - 1) + path, row["kind"], str(row["calls"]), *self._cells(row)]
            for path, row in self.modules.items()
            if row["depth"] <= depth
        ]
        hidden = len(self.modules) - len(rows)
        headings = ("Module", "Class", ">Calls", ">FLOPs", ">Share", ">Time", ">Outputs", ">Saved for backward")
        caption = f"{hidden} deeper modules are not shown; `depth=` shows them." if hidden else ""
        return Table("Work by module", headings, [*rows, ["total", "", "", *self._cells(self.total)]], caption)

    def _peak_table(self, saved: int) -> Table:
        headings = ("Saved by", "Line", "Shapes", ">Calls", ">Bytes", ">Share")
        rows = [
            [r["site"], r["source"], r["shapes"], str(r["calls"]), scaled(r["bytes"], "B"), percent(r["bytes"] / saved)]
            for r in self.peak[:_PEAK_ROWS]
        ]
        return Table("The peak of a training step", headings, rows, self._advice(saved))

    def _tables(self) -> list[Table]:
        tables = [self._module_table()]
        if (saved := self.total["saved_bytes"] or 0) >= _NOTABLE_BYTES:
            tables.append(self._peak_table(saved))
        if self.step and (whole := sum(self.step.values())):
            rows = [[phase, scaled(flops, ""), percent(flops / whole)] for phase, flops in self.step.items() if flops]
            tables.append(Table("A training step", ("Part", ">FLOPs", ">Share"), rows))
        if self.findings:
            key, heading = ("step_share", ">Of a step's FLOPs") if self.step else ("share", ">FLOPs saved")
            rows = [[item["description"], percent(item[key]), item["call"]] for item in self.findings]
            tables.append(Table("Savings", ("Finding", heading, "Call"), rows))
        return tables


def profile(run: Run, *, depth: int | None = None, repeats: int = 3) -> Profile:
    """Where the work and memory of a run's call go, by module, and which calls of this library would save work.

    It computes the call again to measure it, and leaves buffers and random state alone.

    Args:
        run: From `gs.trace` or `rerun`.
        depth: The levels of modules to print. By default, as many as fit a screen.
        repeats: Each op's time is the median of this many.

    Example:
        >>> run = gs.trace(lambda a, b: a @ a + b, (torch.ones(4, 4), torch.ones(4)))
        >>> [(finding["share"], finding["call"]) for finding in gs.profile(run).findings]
        [(1.0, "run.rerun({'b': new}) or gs.partial(fn, a=a)")]
    """
    held, sites = require_run("gs.profile", run)
    require_count(repeats=repeats)
    tape = held.tape
    costs: dict[int, Row] = {
        index: {"flops": run.report._node_flops(index), "output_bytes": output_bytes(held, tape.nodes[index])}
        for index in tape.node_names
    }
    findings: list[Row] = []
    step, peak, peak_bytes, budget = None, list[Row](), None, None
    with outside_any_trace("calls gs.profile"):
        try:
            saved, shapes, inputs, fresh = inspect_ops(held)
            findings, step = find_savings(fresh, sites, inputs, {index: cost["flops"] for index, cost in costs.items()})
            del inputs, fresh
            seconds = time_ops(held, repeats)
            for index, cost in costs.items():
                cost.update(seconds=seconds.get(index, 0.0), saved_bytes=saved[index])
            peak = _peak(held, saved, shapes)
            if sum(saved.values()) >= _NOTABLE_BYTES:
                peak_bytes, budget = step_memory(held)
        except Inexact as reason:
            warn_fallback(f"gs.profile gives only FLOPs and output bytes, and may miss some: {reason}.")
    total, modules = _summed(list(costs.values())), _by_module(held, costs)
    return Profile(total, modules, findings, step.phases if step else None, peak, peak_bytes, budget, depth)


def _peak(held: Held, sizes: dict[int, int], shapes: dict[int, list[str]]) -> list[Row]:
    rows: dict[tuple[str, Source], Row] = {}
    for index in sorted(filter(sizes.get, sizes), key=lambda index: -sizes[index]):
        node = held.tape.nodes[index]
        first = {"op": node.name, "source": str(node.source), "site": f"%{held.tape.node_names[index]}"}
        row = rows.setdefault(
            (node.name, node.source), first | {"shapes": ", ".join(shapes[index]), "calls": 0, "bytes": 0}
        )
        row.update(calls=row["calls"] + 1, bytes=row["bytes"] + sizes[index])
    return sorted(rows.values(), key=lambda row: -row["bytes"])


def _summed(costs: list[Row]) -> Row:
    return {key: sum(c[key] for c in costs) if all(key in c for c in costs) else None for key in _MEASURES}


def _by_module(held: Held, costs: dict[int, Row]) -> dict[str, Row]:
    rows: dict[str, Row] = {}
    members = defaultdict(list)
    for node in held.tape.nodes:
        lineage = {scope.path: scope for scope in node.scope.lineage()} if node.scope is not None else {}
        for level, (path, scope) in enumerate(lineage.items(), 1):
            row = rows.setdefault(path, {"kind": scope.kind, "depth": level, "calls": 0})
            row["calls"] = max(row["calls"], scope.call + 1)
            if node.index in costs:
                members[path].append(costs[node.index])
    return {path: row | _summed(members[path]) for path, row in rows.items()}
