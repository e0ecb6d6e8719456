"""The graphs that a page has as tabs, and what it says about each of their nodes."""

from __future__ import annotations

import linecache
from collections import defaultdict
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import fx, nn

from graphsurgeon._autograd.live_graph import LeafNames, autograd_graph
from graphsurgeon._base import tree
from graphsurgeon._base.tables import scaled
from graphsurgeon._errors import GraphSurgeonError, Inexact, warn
from graphsurgeon._report.changes import before_and_after
from graphsurgeon._report.colours import ColorBy, measure, unit_of
from graphsurgeon._report.page.values import PageValues
from graphsurgeon._report.sketch import (
    Drawable,
    Enclosure,
    Sketch,
    autograd_sketch,
    fx_graph,
    run_sketch,
    shape_text,
)
from graphsurgeon._rewrite.runtime.module import Rewritten
from graphsurgeon._run.run import Run, require_run
from graphsurgeon._tape.graph import Graph

if TYPE_CHECKING:
    import networkx


class Colouring(NamedTuple):
    """Numbers by item. A closed group shows their sum if they add up, and otherwise the largest."""

    title: str
    numbers: dict[str, float]
    unit: str
    adds_up: bool


@dataclass(eq=False)
class View:
    """One tab. Its dicts are by the keys of the sketch's items."""

    title: str
    sketch: Sketch
    facts: dict[str, dict[str, str]] = field(default_factory=lambda: defaultdict(dict))
    links: dict[str, list[tuple[View, str]]] = field(default_factory=lambda: defaultdict(list))
    module_sites: dict[Enclosure, str] = field(default_factory=dict)
    colouring: Colouring | None = None
    note: str = ""


def views_of(thing: Drawable, params: LeafNames, color_by: ColorBy | None) -> list[View]:
    if isinstance(thing, (Run, Graph)):
        views = _run_views(thing, params)
    elif isinstance(thing, Rewritten):
        views = [_plain_view(title, sketch) for title, sketch in before_and_after(thing).items()]
    elif isinstance(thing, nn.Module) or not tree.flatten(thing)[1]:
        raise GraphSurgeonError(
            f"A page shows a Run, a rewritten module or tensors, and got a {type(thing).__name__}. For a model, write "
            'gs.draw(gs.trace(model, example), "model.html").'
        )
    else:
        views = [_backward_view(autograd_graph(thing, params=params))]
    if color_by is not None:
        title, numbers = measure(thing, color_by)
        for view in views if isinstance(thing, Rewritten) else views[:1]:
            view.colouring = Colouring(title, numbers, unit_of(color_by), adds_up=isinstance(color_by, str))
    return views


def _plain_view(title: str, sketch: Sketch) -> View:
    view = View(title, sketch)
    for item in sketch.items:
        name, _, source = item.tooltip.partition(" ")
        view.facts[item.key].update(Node=name, Source=source)
    return view


def _run_views(thing: Run | Graph, params: LeafNames) -> list[View]:
    nodes = {node.name: node for node in fx_graph(thing).nodes}
    forward = View("forward", run_sketch(thing))
    for item in forward.sketch.items:
        forward.facts[item.key] = _op_facts(nodes[item.key]) | {"Notes": "\n".join(item.notes)}
    forward.note = forward.sketch.gap
    if not isinstance(thing, Run):
        return [forward]
    _name_modules(forward, thing)
    try:
        values = PageValues(thing, params)
    except (Inexact, GraphSurgeonError) as reason:  # The call cannot be repeated, or the run is stale.
        note = f"The page has no values and no backward graph: {str(reason).removesuffix('.')}."
        forward.note = f"{note} Ops or arrows may be missing." if forward.note else note
        warn(forward.note)
        return [forward]
    for item in forward.sketch.items:
        is_input = nodes[item.key].meta["op"] == "input"
        forward.facts[item.key]["Values"] = (
            values.inputs.get(item.title) if is_input else values.results.get(item.key)
        ) or ""
    if values.graph is None:
        return [forward]
    backward = _backward_view(values.graph)
    _link(forward, backward, values.graph, values.makers)
    return [forward, backward]


def _op_facts(node: fx.Node) -> dict[str, str]:
    meta = node.meta
    file, _, line = (meta["source"] or "").rpartition(":")
    sites = {"input": meta.get("name", ""), "output": "output", "change": "", "unrecorded": ""}
    return {
        "Site": sites.get(meta["op"], f"%{node.name}" if meta["dtype"] else ""),
        "Dtype": _dtype_text(meta["dtype"]),
        "Inputs": "\n".join(filter(None, map(_input_text, node.all_input_nodes))),
        "Size": scaled(meta["bytes"], "B") if meta["bytes"] else "",
        "Source": meta["source"] or "",
        "Code": linecache.getline(file, int(line)).strip() if file else "",
    }


def _input_text(node: fx.Node) -> str:
    if "shape" not in node.meta:
        return ""
    return f"{node.target if node.op == 'get_attr' else node.name}: {shape_text(node.meta['shape'])}"


def _dtype_text(dtype: torch.dtype | list[torch.dtype | None] | None) -> str:
    dtypes = dtype if isinstance(dtype, list) else [dtype]
    return ", ".join(dict.fromkeys(str(each).removeprefix("torch.") for each in dtypes if each is not None))


def _name_modules(view: View, run: Run) -> None:
    """A module that is called several times has a site for each call."""
    tape = require_run("gs.draw", run, is_computed_with=False)[0].tape
    places = [node.place for node in tape.nodes if node.place is not None and node.place.role == "output"]
    repeated = {tape.names.path(place.owner) for place in places if place.call}
    for item in view.sketch.items:
        for scope in item.scopes:
            view.module_sites[scope] = f"{scope.path}#{scope.call}" if scope.path in repeated else scope.path


def _backward_view(graph: networkx.DiGraph) -> View:
    view = View("backward", autograd_sketch(graph, show_saved=True))
    for item in view.sketch.items:
        if item.key in graph:
            view.facts[item.key].update(Dtype=_dtype_text(graph.nodes[item.key]["dtype"]), Notes="\n".join(item.notes))
    return view


def _link(forward: View, backward: View, graph: networkx.DiGraph, makers: dict[str, str]) -> None:
    ops, shown = ({item.key: item for item in view.sketch.items} for view in (forward, backward))
    for key, name in makers.items():
        ops[name].saved_bytes += graph.nodes[key]["saved_bytes"]
        if key in shown:
            forward.links[name].append((backward, key))
            backward.links[key].append((forward, name))
            backward.facts[key].update({label: forward.facts[name][label] for label in ("Site", "Source", "Code")})
