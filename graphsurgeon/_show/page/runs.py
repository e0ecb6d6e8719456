"""The tabs of a run."""

from __future__ import annotations

import operator

from torch import fx

from graphsurgeon._base.errors import GraphSurgeonError, Inexact, warn
from graphsurgeon._base.tables import scaled
from graphsurgeon._graphs.autograd.live_graph import LeafNames
from graphsurgeon._graphs.tape.call_graph import Graph
from graphsurgeon._graphs.tape.fx_view import FxBuilder
from graphsurgeon._graphs.tape.tape import Tape
from graphsurgeon._runs.run.run import Run
from graphsurgeon._show.page.backward_tab import backward_view, link
from graphsurgeon._show.page.nan_marks import open_on_nonfinite
from graphsurgeon._show.page.reruns import open_on_changes
from graphsurgeon._show.page.values import PageValues
from graphsurgeon._show.page.view import View, code_at, dtype_text, joined
from graphsurgeon._show.pictures.sketch import Item, counted, maker, run_sketch, shape_text


def run_views(thing: Run | Graph, params: LeafNames) -> list[View]:
    builder = (thing.graph if isinstance(thing, Run) else thing)._builder()
    nodes = {node.name: node for node in builder.graph.nodes}
    forward = View("forward", run_sketch(thing, builder.graph))
    items, forward.note = forward.sketch.items, forward.sketch.gap
    _name_modules(forward, builder._tape)
    for item in items:
        forward.facts[item.key] = _op_facts(forward, item, nodes[item.key], builder)
    ops, flops = counted(sum(not item.is_end for item in items), "op"), sum(item.flops for item in items)
    forward.opening.sentences = [f"The call runs {ops}" + f", with {scaled(flops, 'FLOP')}" * bool(flops) + "."]
    values = _values(thing, params, forward) if isinstance(thing, Run) else None
    for item in items if values is not None else ():
        assert values is not None
        is_input = nodes[item.key].meta["op"] == "input"
        forward.facts[item.key]["Values"] = values.inputs.get(item.title, "") if is_input else values.results[item.key]
    if not open_on_changes(forward, builder, thing if isinstance(thing, Run) else None, values):
        forward.add_measure("FLOPs", "FLOP", {item.key: item.flops for item in items})
    if values is None:
        return [forward]
    open_on_nonfinite(forward, values)
    if values.graph is None:
        return [forward]
    backward = backward_view(values.graph, values.weights)
    link(forward, backward, values.graph, values.makers)
    return [forward, backward]


def _values(run: Run, params: LeafNames, view: View) -> PageValues | None:
    try:
        return PageValues(run, params)
    except (Inexact, GraphSurgeonError) as reason:  # The call cannot be repeated, or the run is stale.
        note = f"The page has no values and no backward graph: {str(reason).removesuffix('.')}."
        view.note = f"{note} Ops or arrows may be missing." if view.note else note
        warn(view.note)
        return None


def _op_facts(view: View, item: Item, node: fx.Node, builder: FxBuilder) -> dict[str, str]:
    meta = node.meta
    file, _, line = (meta["source"] or "").rpartition(":")
    sites = {"input": meta.get("name", ""), "output": "output", "change": "", "unrecorded": ""}
    is_call = meta["index"] is not None and meta["op"] not in ("change", "output")
    slots = dict.fromkeys(builder._tape.nodes[meta["index"]].inputs) if is_call else {}
    return {
        "Site": sites.get(meta["op"], f"%{node.name}" if meta["dtype"] else ""),
        "Module": view.module_sites[item.scopes[-1]] if item.scopes else item.path,
        "Class": item.scopes[-1].kind if item.scopes else "",
        "Shape": joined(item.shape, dtype_text(meta["dtype"]), scaled(meta["bytes"], "B") if meta["bytes"] else ""),
        "Values": "",
        "Inputs": "\n".join(_input_text(builder, slot) for slot in slots if slot in builder._nodes),
        "Holds": "\n".join(item.notes),
        "Source": meta["source"] or "",
        "Code": code_at(file, int(line)) if file else "",
    }


def _input_text(builder: FxBuilder, slot: int) -> str:
    node, shape, path = builder._nodes[slot], builder._metas[slot].shape, ""
    while "op" not in node.meta and node.target is operator.getitem:  # One of an op's several results.
        node, path = node.all_input_nodes[0], f"[{node.args[1]!r}]{path}"
    name = node.target if node.op == "get_attr" else node.meta.get("name") or maker(node).name
    is_one = not isinstance(node.meta.get("shape"), list)
    return f"{name}{'' if is_one else path}: {shape_text(None if shape is None else tuple(shape))}"


def _name_modules(view: View, tape: Tape) -> None:
    """A module that is called several times has a site for each call."""
    places = [node.place for node in tape.nodes if node.place is not None and node.place.role == "output"]
    repeated = {tape.names.path(place.owner) for place in places if place.call}
    for item in view.sketch.items:
        for scope in item.scopes:
            view.module_sites[scope] = f"{scope.path}#{scope.call}" if scope.path in repeated else scope.path
