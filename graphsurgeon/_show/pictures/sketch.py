"""What a picture is to show, before folding and layout."""

from __future__ import annotations

import functools
import os
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from torch import fx

from graphsurgeon._base.tables import scaled
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.autograd.timeline import Scope
from graphsurgeon._graphs.kernels.facts import FACTS, Facts, aten
from graphsurgeon._graphs.tape.call_graph import Graph
from graphsurgeon._runs.run.run import Run
from graphsurgeon._train.rewrite.runtime.module import Rewritten

if TYPE_CHECKING:
    import networkx

Drawable: TypeAlias = Run | Graph | Rewritten | Tree
_Shape: TypeAlias = tuple[int, ...] | None  # A nested tensor has none.

TIMES, ELLIPSIS = "\N{MULTIPLICATION SIGN}", "\N{HORIZONTAL ELLIPSIS}"
_SHIMS = ("Graft", "CustomGradient", "Rewirable", "RewiredGradient")


class Enclosure(NamedTuple):
    """A module's call, or a block that was found, which is drawn as a box around its items."""

    owner: int  # Tells apart those that are otherwise alike: the number of its trace, or where the block starts.
    path: str
    kind: str  # The name of the module's class.
    call: int = 0


@dataclass(eq=False)
class Item:
    """One op, input or output to show."""

    key: str
    title: str
    path: str = ""
    shape: str = ""
    scopes: tuple[Enclosure, ...] = ()  # Outermost first.
    status: str | None = None
    is_end: bool = False  # An input or an output.
    flops: int = 0
    saved_bytes: int = 0
    notes: list[str] = field(default_factory=list)
    tooltip: str = ""
    is_costly: bool = False  # For an autograd node, in place of `flops`.
    number: float | None = None  # From `color_by`.


@dataclass(eq=False)
class Sketch:
    """The items of one graph and the edges between them, by the items' keys."""

    items: list[Item] = field(default_factory=list)  # In the order that they ran.
    edges: dict[tuple[str, str], str] = field(default_factory=dict)  # With each one's kind.
    gap: str = ""  # Why it may not show all that the call did.

    def sources(self) -> dict[str, list[str]]:
        """For each item, those that it reads."""
        found = defaultdict(list)
        for source, reader in self.edges:
            found[reader].append(source)
        return found


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def work_text(count: int, noun: str, flops: int) -> str:
    return counted(count, noun) + f", {scaled(flops, 'FLOP')}" * bool(flops)


def abridged(words: list[str], most: int) -> str:
    return ", ".join([*words[:most], *[ELLIPSIS] * (len(words) > most)])


def shape_text(shape: _Shape | list[_Shape]) -> str:
    if isinstance(shape, list):
        return abridged(list(map(shape_text, shape)), 3)
    return "" if shape is None else TIMES.join(map(str, shape)) or "scalar"


def stem(title: str) -> str:
    """`AddmmBackward0` gives `Addmm`."""
    return re.sub(r"(Backward)+\d*$", "", title)


@functools.cache
def _facts(title: str) -> Facts | None:
    """Of the kernel that a torch function or an autograd node is named for. A custom Function has none."""
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", stem(title)).lower()
    packet: Any = getattr(aten, name, None) or getattr(aten, f"_{name}", None)
    return FACTS.of(getattr(packet, packet.overloads()[0])) if hasattr(packet, "overloads") else None


def only_rearranges(title: str) -> bool:
    return (facts := _facts(title)) is not None and (facts.view or facts.name in ("clone", "_to_copy"))


def _is_costly(title: str) -> bool:
    """An autograd node does not know its FLOPs. A softmax marks an attention, and a custom Function may be anything."""
    if (facts := _facts(title)) is None:
        return title.endswith("Backward") and stem(title) not in _SHIMS
    return facts.costly or facts.solver or facts.name.endswith(("softmax", "linear", "matmul"))  # MPS has the last two.


def _scopes(scope: Scope | None, owner: int = 0) -> tuple[Enclosure, ...]:
    return () if scope is None else tuple(Enclosure(owner, s.path, s.kind, s.call) for s in scope.lineage())


def forward_sketch(graph: fx.Graph, prefix: str = "") -> Sketch:
    """Weights are left out. So are helper nodes, which pass their inputs on."""
    sketch = Sketch()
    origins: dict[fx.Node, list[str]] = {}
    for node in graph.nodes:
        inputs = [
            key for source in node.all_input_nodes if source is not node.meta.get("beside") for key in origins[source]
        ]
        meta = node.meta
        op = meta.get("op") or _foreign_op(node)
        if op in (None, "parameter") or node.op == "get_attr":
            origins[node] = list(dict.fromkeys(inputs))
            continue
        key = prefix + node.name
        origins[node] = [key]
        source = os.path.basename(meta.get("source") or "")
        title = meta.get("name", node.name) if op == "input" else op
        item = Item(key, title, meta.get("module", ""), shape_text(meta.get("shape")), _scopes(meta.get("scope")))
        item.status, item.flops = meta.get("status"), meta.get("flops", 0)
        item.is_end, item.tooltip = op in ("input", "output"), f"%{node.name} {source}".strip()
        if "kernels" in meta:
            item.notes.append(_kernels_note(meta["kernels"]))
        sketch.items.append(item)
        writers = [key for writer in meta.get("after", ()) for key in origins.get(writer, ())]
        sketch.edges.update(dict.fromkeys(((source, key) for source in (*inputs, *writers)), ""))
    return sketch


def _kernels_note(kernels: list[str]) -> str:
    names = [name + f" {TIMES}{count}" * (count > 1) for name, count in Counter(kernels).most_common()]
    return f"hides {abridged(names, 4) or 'views'}"


def run_sketch(thing: Run | Graph, built: fx.Graph | None = None) -> Sketch:
    """A first run has no statuses. It is shaded by its FLOPs instead."""
    graph = thing.graph if isinstance(thing, Run) else thing
    sketch = forward_sketch(graph._builder().graph if built is None else built)
    if (escape := graph._tape.escape) is not None:
        sketch.gap = f"Ops or arrows may be missing: {escape}."
    if {item.status for item in sketch.items} <= {None, "computed"}:
        for item in sketch.items:
            item.status = None
    return sketch


def maker(node: fx.Node) -> fx.Node:
    """Pictures leave out the helpers that take a tensor from an op's several results."""
    while "op" not in node.meta and node.all_input_nodes:
        node = node.all_input_nodes[0]
    return node


def _foreign_op(node: fx.Node) -> str | None:
    """The name of a node that a user's pass made."""
    if node.meta.get("helper") or node.op in ("placeholder", "get_attr"):
        return None
    return str(getattr(node.target, "__name__", node.target))


def autograd_sketch(graph: networkx.DiGraph, show_saved: bool) -> Sketch:
    """Parameters, and the views that lead from them to an op, are folded into that op."""
    sketch, weights = Sketch(), dict[str, list[tuple[str | None, str]]]()
    for key, node in graph.nodes(data=True):
        op, parents = node["op"], list(graph.predecessors(key))
        feeds_ops = not any(graph.nodes[user]["op"] == "output" for user in graph.successors(key))
        if op == "parameter" and feeds_ops and all(kind == "gradient" for *_, kind in graph.out_edges(key, "kind")):
            weights[key] = [(node["name"], shape_text(node["shape"]))]
            continue
        if only_rearranges(op) and feeds_ops and len(parents) == 1 and parents[0] in weights:
            weights[key] = weights[parents[0]]
            continue
        is_end = op in ("parameter", "leaf", "output")
        item = Item(key, node["name"] or op, node["module"], shape_text(node["shape"]), is_end=is_end, tooltip=key)
        item.scopes = _scopes(*node["scope"]) if node["scope"] else ()
        item.status = "shim" if op.removesuffix("Backward") in _SHIMS else None
        item.is_costly = not is_end and _is_costly(op)
        _note_weights(item, [weight for parent in parents for weight in weights.get(parent, ())])
        if show_saved:
            item.saved_bytes = node["saved_bytes"]
            item.notes += [_saved_note(entry) for entry in node["saved"] if entry["shape"] != (0,)]
        sketch.items.append(item)
    sketch.edges = {
        (a, b): "" if kind == "gradient" else kind for a, b, kind in graph.edges(data="kind") if a not in weights
    }
    return sketch


def _note_weights(item: Item, weights: list[tuple[str | None, str]]) -> None:
    owners = {name.rpartition(".")[0] for name, _ in weights if name}
    item.path = item.path or (next(iter(owners)) if len(owners) == 1 else "")
    named = [f"{(name or 'parameter').removeprefix(item.path + '.')} {shape}" for name, shape in weights]
    if named:
        item.notes.append(abridged(named, 4))


def _saved_note(entry: dict[str, Any]) -> str:
    size = scaled(entry["bytes"], "B") if entry["bytes"] else "held elsewhere"
    return f"saves {entry['name']} {shape_text(entry['shape'])}: {size}"
