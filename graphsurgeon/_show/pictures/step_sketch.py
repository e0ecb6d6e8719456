"""A compiled step before and after, with one node for each of the user's lines in forward and in backward."""

import os
from collections import defaultdict
from collections.abc import Sequence

from graphsurgeon._base.errors import Source
from graphsurgeon._graphs.kernels.graph import Step, Value
from graphsurgeon._show.pictures.sketch import Item, Sketch, work_text
from graphsurgeon._train.compile.account import Account, Work, total, work_of
from graphsurgeon._train.compile.watcher import Phase

Line = tuple[Source, Phase]
_CARRIED = "changed mode"


def works_by_line(account: Account) -> dict[Line, tuple[Work, Work]]:
    """Before and after. The keys of a line's items are "before_" and "after_", with its place in this dict."""
    old, new = _works(account.before), _works(account.after)
    return {line: (old.get(line, Work()), new.get(line, Work())) for line in {**old, **new}}


def step_sketches(account: Account) -> dict[str, Sketch]:
    old, new = _works(account.before), _works(account.after)
    lines = {line: number for number, line in enumerate({**old, **new})}
    carried = {(source, Phase.INNER) for source in account.carried}
    fates = {line: _CARRIED if line in carried else _fate(work, new.get(line)) for line, work in old.items()}
    added: dict[Line, str | None] = dict.fromkeys(carried, _CARRIED)
    return {
        f"before: {_amount(total(old.values()))}": _sketch(account.before, old, lines, fates, "before"),
        f"after: {_amount(total(new.values()))}": _sketch(account.after, new, lines, added, "after"),
    }


def _line(step: Step) -> Line:
    return step.origin.node.source, step.origin.phase


def _works(steps: Sequence[Step]) -> dict[Line, Work]:
    found: dict[Line, Work] = defaultdict(Work)
    for step in steps:
        if step.origin is not None and (work := work_of(step)).kernels:
            found[_line(step)].add(work)
    return dict(found)


def _fate(old: Work, new: Work | None) -> str | None:
    return "removed" if new is None else "partly merged" if new.kernels < old.kernels or new.flops < old.flops else None


def _amount(work: Work) -> str:
    return work_text(work.kernels, "kernel", work.flops)


def _sketch(
    steps: Sequence[Step], works: dict[Line, Work], numbers: dict[Line, int], fates: dict[Line, str | None], side: str
) -> Sketch:
    import networkx as nx

    sketch = Sketch()
    for line, work in works.items():
        place = os.path.basename(str(line[0]))
        title = f"{line[1].value} at {place}" if line[1] is not Phase.BACKWARD else f"backward of {place}"
        title = f"forward mode at {place}" if (side, fates.get(line)) == ("after", _CARRIED) else title
        sketch.items.append(Item(f"{side}_{numbers[line]}", title, shape=_amount(work), status=fates.get(line)))
    # Lines feed each other in cycles, and backward reads nearly all of forward. The picture keeps the order alone.
    order, graph = {line: i for i, line in enumerate(works)}, nx.DiGraph()
    makers: dict[Value, set[Line]] = {}
    for step in steps:
        sources = {line for value in step.inputs for line in makers.get(value, ())}
        if step.origin is not None and (line := _line(step)) in works:
            graph.add_edges_from((source, line) for source in sources if order[source] < order[line])
            sources = {line}
        makers.update(dict.fromkeys(step.outputs, sources))
    edges = sorted((numbers[a], numbers[b]) for a, b in nx.transitive_reduction(graph).edges)
    sketch.edges = {(f"{side}_{a}", f"{side}_{b}"): "" for a, b in edges}
    return sketch
