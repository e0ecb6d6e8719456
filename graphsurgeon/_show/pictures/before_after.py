"""A rewritten module's graph before and after, with the differences marked."""

from collections import Counter
from collections.abc import Hashable
from typing import Any

from torch import fx, nn

from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._base.tables import percent
from graphsurgeon._show.pictures.sketch import Item, Sketch, forward_sketch, maker, work_text
from graphsurgeon._show.pictures.step_sketch import step_sketches
from graphsurgeon._train.rewrite.runtime.module import Rewritten

_ONCE = "computed once"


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
    if report._skipped is not None:  # Its own graph ends at the cut, where the user's code takes over.
        skipped = [old[each] for each in _identities([report._skipped], is_same_tape) if each in old]
        return {"after the cut": _marked(original, "", dict.fromkeys(skipped, "removed"))}
    new = _identities(graphs, is_same_tape)
    statuses = {node: "removed" for identity, node in old.items() if identity not in new}
    statuses.update({node: "added" for identity, node in new.items() if identity not in old})
    statuses.update({node: "spliced" for node in new.values() if node.meta.get("spliced")})
    if len(graphs) > 1:
        once = [identity for identity, node in new.items() if node.graph is graphs[0] and identity in old]
        statuses.update({old[identity]: _ONCE for identity in once})
    before, after = _marked(original, "before_", statuses), _marked(graphs[-1], "after_", statuses)
    title = f"after: {_total(after)}"
    if len(graphs) > 1:
        title += " at each call"
        _place_kept_values(after, *graphs)
    if (saved := _flops(before) - _flops(after)) > 0:
        title += f" ({percent(saved / _flops(before))} fewer FLOPs)"
    return {f"before: {_total(before)}": before, title: after}


def _flops(sketch: Sketch) -> int:
    return sum(item.flops for item in sketch.items)


def _total(sketch: Sketch) -> str:
    return work_text(sum(not item.is_end for item in sketch.items), "op", _flops(sketch))


def _place_kept_values(sketch: Sketch, once: fx.Graph, each: fx.Graph) -> None:
    """The last inputs of `each` are the results of `once`. Each is named for its op, and put beside its first user."""
    results: Any = once.output_node().args[0]
    inputs = [node for node in each.nodes if node.op == "placeholder"]
    makers = {
        f"after_{node.name}": maker(result) for node, result in zip(reversed(inputs), reversed(results), strict=False)
    }
    items, sources = {item.key: item for item in sketch.items}, sketch.sources()
    unused = {f"after_{node.name}" for node in inputs} - {a for a, _ in sketch.edges}
    skipped, placed = makers.keys() | unused, list[Item]()
    for item in sketch.items:
        for key in sources[item.key]:
            if (made := makers.pop(key, None)) is not None:
                title, path = f"kept {made.meta.get('op', made.name)}", made.meta.get("module", "")
                placed.append(Item(key, title, path, items[key].shape, item.scopes, _ONCE, tooltip=f"%{made.name}"))
        if item.key not in skipped:
            placed.append(item)
    sketch.items = placed


def _identities(graphs: list[fx.Graph], is_same_tape: bool) -> dict[Hashable, fx.Node]:
    """Ops of two recordings correspond if they are the same call of the same op on the same line."""
    calls: Counter[Hashable] = Counter()
    found: dict[Hashable, fx.Node] = {}
    for node in (node for graph in graphs for node in graph.nodes):
        meta = node.meta
        if node.op.startswith("call_") and ("op" in meta or not meta.get("helper")):
            target = None if meta.get("helper") or meta.get("target") is node.target else node.target  # Set by a pass.
            is_layers = hasattr(nn, getattr(meta.get("scope"), "kind", ""))  # It cites whichever line made the call.
            source = None if is_layers else meta.get("source")
            place = meta.get("index") if is_same_tape else (meta.get("op"), meta.get("module"), source)
            calls[place, target] += 1
            found[place, target, calls[place, target]] = node
    return found


def _marked(graph: fx.Graph, prefix: str, statuses: dict[fx.Node, str]) -> Sketch:
    sketch = forward_sketch(graph, prefix)
    by_key = {prefix + node.name: status for node, status in statuses.items() if node.graph is graph}
    for item in sketch.items:
        item.status = by_key.get(item.key)
    return sketch
