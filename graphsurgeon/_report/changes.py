"""A rewritten module's graph before and after, with the differences marked."""

from collections import Counter
from typing import Any

from torch import fx

from graphsurgeon._errors import GraphSurgeonError
from graphsurgeon._report.sketch import Sketch, forward_sketch
from graphsurgeon._report.step_sketch import step_sketches
from graphsurgeon._rewrite.runtime.module import Rewritten


def before_and_after(module: Rewritten) -> dict[str, Sketch]:
    report = module.gs_report
    if report._original is None:
        why = "It has not been called yet" if report.fallback is None else f"It has none: {report.fallback}"
        raise GraphSurgeonError(f"gs.draw shows a rewritten module's graph for its latest call. {why}.")
    if report._account is not None and report.graphs:
        return step_sketches(report._account)
    original, is_same_tape = report._original()
    graphs = [graph.graph for graph in report.graphs]
    if not graphs:
        return {"unchanged": _marked(original, "", {})}
    old = _identities([original], is_same_tape)
    new = _identities(graphs, is_same_tape)
    statuses = {node: "removed" for identity, node in old.items() if identity not in new}
    statuses.update({node: "added" for identity, node in new.items() if identity not in old})
    statuses.update({node: "spliced" for node in new.values() if node.meta.get("spliced")})
    sketches = {"before": _marked(original, "before_", statuses)}
    if len(graphs) > 1:
        once = dict.fromkeys((node for node in new.values() if node.graph is graphs[0]), "computed once")
        sketches["after: once"] = _marked(graphs[0], "once_", once)
    sketches["after" if len(graphs) == 1 else "after: at each call"] = _marked(graphs[-1], "after_", statuses)
    return sketches


def _identities(graphs: list[fx.Graph], is_same_tape: bool) -> dict[Any, fx.Node]:
    """Ops of two recordings correspond if they are the same call of the same op on the same line."""
    calls: Counter[Any] = Counter()
    found = {}
    for node in (node for graph in graphs for node in graph.nodes):
        meta = node.meta
        if node.op.startswith("call_") and ("op" in meta or not meta.get("helper")):
            target = None if meta.get("helper") or meta.get("target") is node.target else node.target  # Set by a pass.
            place = meta.get("index") if is_same_tape else (meta.get("op"), meta.get("module"), meta.get("source"))
            calls[place, target] += 1
            found[place, target, calls[place, target]] = node
    return found


def _marked(graph: fx.Graph, prefix: str, statuses: dict[fx.Node, str]) -> Sketch:
    sketch = forward_sketch(graph, prefix)
    by_key = {prefix + node.name: status for node, status in statuses.items() if node.graph is graph}
    for item in sketch.items:
        item.status = by_key.get(item.key)
    return sketch
