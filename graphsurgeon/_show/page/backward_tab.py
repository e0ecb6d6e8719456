"""The tab of an autograd graph, in which each weight has a node."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from typing import TYPE_CHECKING

from torch import nn

from graphsurgeon._base.tables import scaled
from graphsurgeon._graphs.autograd.live_graph import LeafNames
from graphsurgeon._show.page.values import summary
from graphsurgeon._show.page.view import View, dtype_text, joined
from graphsurgeon._show.pictures.sketch import (
    Enclosure,
    Item,
    Sketch,
    autograd_sketch,
    counted,
    only_rearranges,
    shape_text,
)

if TYPE_CHECKING:
    import networkx


def backward_view(graph: networkx.DiGraph, params: LeafNames) -> View:
    sketch = autograd_sketch(graph, show_saved=True)
    view, items = View("backward", sketch), {item.key: item for item in sketch.items}
    for key, item in items.items():
        shape = joined(item.shape, dtype_text(graph.nodes[key]["dtype"]))
        view.facts[key].update(Shape=shape, Holds="\n".join(item.notes))
    if not any(item.scopes for item in sketch.items):
        _enclose_by_weights(sketch)
    weights = dict(params.named_parameters()) if isinstance(params, nn.Module) else params
    before: dict[str, list[Item]] = {}
    for key, node in graph.nodes(data=True):
        if node["op"] == "parameter" and key not in items:
            users, name = [items[each] for each in _users(graph, key, items)], node["name"] or "parameter"
            path, _, title = name.rpartition(".")
            weight = Item(key, title, path, shape_text(node["shape"]), users[0].scopes, is_end=True)
            before.setdefault(users[0].key, []).append(weight)
            sketch.edges.update({(key, user.key): "" for user in users})
            tensor = weights.get(name) if isinstance(weights, Mapping) else None
            grad = tensor.grad if tensor is not None and tensor.is_leaf else None
            view.facts[key] = {
                "Weight": name,
                "Shape": joined(weight.shape, dtype_text(node["dtype"])),
                "Gradient": "" if tensor is None else "none yet" if grad is None else summary(grad),
                "Fed by": "\n".join(map(_feeder, users[:4])),
            }
    sketch.items = [each for item in sketch.items for each in (*before.get(item.key, ()), item)]
    _close_gaps(sketch.items)
    view.add_measure("Saved for backward", "B", {key: item.saved_bytes for key, item in items.items()})
    nodes, saved = sum(not item.is_end for item in items.values()), sum(item.saved_bytes for item in items.values())
    view.opening.sentences = [
        f"Backward runs {counted(nodes, 'autograd node')}, which hold {scaled(saved, 'B')}.",
        "Gradients flow against the arrows." + " Search for a weight by its name." * bool(before),
    ]
    return view


def _users(graph: networkx.DiGraph, key: str, shown: dict[str, Item]) -> list[str]:
    """Past the views that only prepare a weight."""
    return [
        user for each in graph.successors(key) for user in ([each] if each in shown else _users(graph, each, shown))
    ]


def _feeder(item: Item) -> str:
    saves = [note for note in item.notes if note.startswith("saves ")]
    return f"{item.title}, which {'; '.join(saves) or 'saves nothing'}"


def _enclose_by_weights(sketch: Sketch) -> None:
    """Without a trace, only the names of its weights tell which module a node is of."""
    for item in sketch.items:
        names = item.path.split(".") if item.path else []
        item.scopes = tuple(Enclosure(0, ".".join(names[: i + 1]), name) for i, name in enumerate(names))


def _close_gaps(items: list[Item]) -> None:
    """A node of no known module, between two of one module, would cut that module's box in two."""
    known = [index for index, item in enumerate(items) if item.scopes]
    for first, last in itertools.pairwise(known):
        pairs = zip(items[first].scopes, items[last].scopes, strict=False)
        shared = tuple(a for a, _ in itertools.takewhile(lambda pair: pair[0] == pair[1], pairs))
        for item in items[first + 1 : last]:
            item.scopes = shared


def link(forward: View, backward: View, graph: networkx.DiGraph, makers: dict[str, str]) -> None:
    """`makers` has the op that made each autograd node."""
    ops, shown = ({item.key: item for item in view.sketch.items} for view in (forward, backward))

    def rank(key: str) -> tuple[bool, bool, int]:
        return not shown[key].is_costly, only_rearranges(shown[key].title), -shown[key].saved_bytes

    for key, name in makers.items():
        ops[name].saved_bytes += graph.nodes[key]["saved_bytes"]
    for key in sorted(filter(shown.__contains__, makers), key=rank):
        name = makers[key]
        forward.links[name].append((backward, key))
        backward.links[key].append((forward, name))
        backward.facts[key].update({label: forward.facts[name][label] for label in ("Site", "Source", "Code")})
    for weight, user in backward.sketch.edges:
        if "Weight" in backward.facts[weight]:
            backward.links[weight] += backward.links[user]
    forward.add_measure("Saved for backward", "B", {key: item.saved_bytes for key, item in ops.items()})
