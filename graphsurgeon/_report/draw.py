"""Pictures of a run."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING, Any

from graphsurgeon._errors import GraphSurgeonError
from graphsurgeon._graph.graph import Graph
from graphsurgeon._reuse.run import Run

if TYPE_CHECKING:
    import graphviz

# Tints of the Okabe-Ito palette, which colour-blind readers can tell apart. Borders differ too, for print.
_STYLES = {
    "changed": {"fillcolor": "#F0E442", "color": "#5C5500", "penwidth": "2"},
    "computed": {"fillcolor": "#F5B971", "color": "#9A4A00"},
    "spliced": {"fillcolor": "#9AD2F2", "color": "#00517F", "style": "rounded,filled,dashed"},
    "reused": {"fillcolor": "#E4E4E4", "color": "#8A8A8A"},
    "skipped": {"fillcolor": "white", "color": "#8A8A8A", "style": "rounded,filled,dotted"},
}


def draw(thing: Run | Graph, path: str | os.PathLike[str] | None = None) -> graphviz.Digraph:
    """Draw a run's graph, with its computed, spliced and reused nodes in different colours.

    The result shows itself in a notebook. With `path`, it is also written there, as SVG, PNG, PDF or DOT by the
    suffix. No system Graphviz is needed.
    """
    from graphsurgeon._report.picture import Picture, label, text

    if not isinstance(thing, (Run, Graph)):
        raise GraphSurgeonError(f"gs.draw takes a Run or its graph, and got a {type(thing).__name__}. Trace it first.")
    graph = (thing.graph if isinstance(thing, Run) else thing).to_networkx()
    graph.remove_nodes_from([name for name, op in graph.nodes(data="op") if op in ("parameter", "buffer")])
    picture = Picture()
    for name, node in graph.nodes(data=True):
        is_end = node["op"] in ("input", "output")
        details = " ".join(filter(None, [node["module"], _shape(node["shape"])]))
        picture.node(
            name,
            label(name if node["op"] == "input" else node["op"], details),
            tooltip=text(" ".join(filter(None, [f"%{name}", node["status"], os.path.basename(node["source"] or "")]))),
            shape="ellipse" if is_end else "box",
            **_STYLES.get(node["status"], {}),
        )
    picture.edges(graph.edges)
    shown = {status for _, status in graph.nodes(data="status")}
    picture.legend({status: style["fillcolor"] for status, style in _STYLES.items() if status in shown})
    if path is not None:
        picture.write(path)
    return picture


def _shape(shape: Any) -> str:
    if isinstance(shape, list):
        return ", ".join(map(_shape, shape[:3])) + (", \N{HORIZONTAL ELLIPSIS}" if len(shape) > 3 else "")
    return "" if shape is None else "\N{MULTIPLICATION SIGN}".join(map(str, shape)) or "scalar"
