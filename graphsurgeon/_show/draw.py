"""`draw`: pictures of runs, rewritten modules and autograd graphs."""

from __future__ import annotations

import os
import textwrap
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from torch import nn

from graphsurgeon._ask.dependence.queries import Dependencies, Elements
from graphsurgeon._ask.gradients.concepts import Concepts
from graphsurgeon._base import tree
from graphsurgeon._base.errors import GraphSurgeonError, require_count, user_line
from graphsurgeon._edit.surgery.surgery_report import SurgeryReport
from graphsurgeon._graphs.autograd.live_graph import LeafNames, autograd_graph
from graphsurgeon._graphs.tape.call_graph import Graph
from graphsurgeon._graphs.tape.grammar import fits, unknown
from graphsurgeon._runs.run.run import Run
from graphsurgeon._show.pictures.before_after import before_and_after
from graphsurgeon._show.pictures.colours import ColorBy, Scale, measure
from graphsurgeon._show.pictures.grouping import fold, has_inner_change
from graphsurgeon._show.pictures.sketch import Drawable, Sketch, autograd_sketch, run_sketch
from graphsurgeon._show.pictures.thinning import height, with_blocks, without_views
from graphsurgeon._train.memory.plan_report import MemoryReport
from graphsurgeon._train.rewrite.runtime.module import Rewritten
from graphsurgeon._train.share.share_report import ShareReport

if TYPE_CHECKING:
    from graphsurgeon._show.pictures.picture import Picture

_FORWARD_NODES, _AUTOGRAD_NODES = 26, 28
_PATCHED_NODES = 40  # The modules around a change open, and no others.
_NOTE_WIDTH = 70
_WIDE_NODES = 48  # An autograd graph may have this many if it is not tall, and twice as many without modules.


def draw(
    thing: Drawable,
    path: str | os.PathLike[str] | None = None,
    *,
    params: LeafNames = None,
    show_saved: bool = False,
    depth: int | None = None,
    expand: str | Collection[str] = (),
    max_nodes: int | None = None,
    color_by: ColorBy | None = None,
) -> Picture:
    """Draw a run or its graph, a rewritten module before and after, or the autograd graph behind some tensors.

    The results of `gs.dependencies` and `gs.influence` become heat maps, that of `gs.tcav` a bar chart, that of
    `gs.checkpoint` plots of its memory, and that of `gs.share` the tree of its latest batch's shared prefixes.
    A pruned or folded model becomes bars of its weights and FLOPs, before and after.

    The result shows itself in a notebook, as the page if one was written. No system Graphviz is needed.

    Args:
        thing: What to draw. Tensors may be nested in any containers.
        path: A file to write. Its suffix picks SVG, PNG, PDF, DOT, or HTML for a page to explore. `show_saved`,
            `depth`, `expand` and `max_nodes` do not apply to a page.
        params: For an autograd graph, the names of leaves: a module, or a dict from names to tensors.
        show_saved: For an autograd graph, list the tensors that each op saved for backward, with their bytes.
        depth: Open this many levels of modules, however many nodes that makes.
        expand: Paths of modules to open, such as `"layer2.0"` or `"*.attn"`.
        max_nodes: Modules and repeats are folded to this many nodes: by default as many as fit a page.
        color_by: For a run, a dict from sites to numbers, the result of `gs.compare`, "time", "memory" or "flops". A
            rewritten module takes "flops", and an autograd graph "memory".

    Example:
        >>> "relu" in gs.draw(gs.trace(torch.relu, torch.ones(2))).source
        True
    """
    require_count(depth=0 if depth is None else depth, least=0)
    require_count(max_nodes=1 if max_nodes is None else max_nodes)
    if not (path is None or (isinstance(path, (str, os.PathLike)) and isinstance(os.fspath(path), str))):
        raise GraphSurgeonError(
            f'gs.draw at {user_line()} writes to a path such as "model.svg", and got a {type(path).__name__}. For an '
            'open file or a buffer, write file.write(gs.draw(run).pipe("png")).'
        )
    is_page = path is not None and Path(path).suffix.lower() == ".html"
    picture = chart = _chart(thing, max_nodes)
    if picture is None:
        sketches, budget = _sketches(thing, params, show_saved, max_nodes, depth is None and not expand)
        picture = _compose(thing, sketches, budget, depth, _matcher(expand, sketches), color_by)
    elif color_by is not None:
        raise GraphSurgeonError("`color_by` is for graphs, and this is drawn as a chart. Leave it out.")
    if path is not None and is_page:
        from graphsurgeon._show.page import page_html, report_html

        if chart is None:
            picture.page = page_html(thing, params=params, color_by=color_by, name=Path(path).stem)
        elif isinstance(report := _report_of(thing), (MemoryReport, ShareReport)):
            picture.page = report_html(report, chart, Path(path).stem)
    if path is not None:
        picture.write(path)
    return picture


def _report_of(thing: Drawable) -> object:
    return thing.gs_report if isinstance(thing, Rewritten) else thing


def _chart(thing: Drawable, max_nodes: int | None) -> Picture | None:
    from graphsurgeon._show.pictures.bars import bar_chart
    from graphsurgeon._show.pictures.heat_map import heat_maps
    from graphsurgeon._show.pictures.memory_plots import memory_plots
    from graphsurgeon._show.pictures.prefix_tree import prefix_tree
    from graphsurgeon._show.pictures.surgery_chart import surgery_chart

    if isinstance(report := _report_of(thing), MemoryReport):
        return memory_plots(report)
    if isinstance(report, ShareReport):
        return prefix_tree(report, max_nodes)
    if isinstance(report := vars(thing).get("gs_report") if isinstance(thing, nn.Module) else thing, SurgeryReport):
        return surgery_chart(report, max_nodes)
    if isinstance(thing, Concepts):
        return bar_chart(thing)
    if isinstance(thing, Dependencies):
        return heat_maps(thing._inputs())
    return heat_maps({thing._site: thing}) if isinstance(thing, Elements) else None


def _sketches(
    thing: Drawable, params: LeafNames, show_saved: bool, max_nodes: int | None, may_simplify: bool
) -> tuple[dict[str, Sketch], int]:
    """The panels by title, and how many nodes each may have."""
    if isinstance(thing, (Run, Graph, Rewritten)):
        if show_saved:
            raise GraphSurgeonError(
                "`show_saved` is for autograd graphs. Draw tensors, as in gs.draw(run.output, ...)."
            )
        sketches = before_and_after(thing) if isinstance(thing, Rewritten) else {"": run_sketch(thing)}
        is_patched = any(has_inner_change(sketch.items) for sketch in sketches.values())
        return sketches, max_nodes or (_PATCHED_NODES if is_patched else _FORWARD_NODES)
    if isinstance(thing, nn.Module) or not tree.flatten(thing)[1]:
        raise GraphSurgeonError(
            f"gs.draw takes a Run, a rewritten module or tensors, and got a {type(thing).__name__}. To draw a model, "
            "write gs.draw(gs.trace(model, example))."
        )
    sketch = autograd_sketch(autograd_graph(thing, params=params), show_saved)
    has_modules = any(item.scopes for item in sketch.items)
    is_wide = height(sketch) <= _AUTOGRAD_NODES and len(sketch.items) <= _WIDE_NODES * (1 if has_modules else 2)
    budget = max_nodes or (len(sketch.items) if is_wide else _AUTOGRAD_NODES)
    if may_simplify and len(sketch.items) > budget:
        sketch = without_views(sketch) if has_modules else with_blocks(without_views(sketch))
    return {"": sketch}, budget


def _matcher(expand: str | Collection[str], sketches: dict[str, Sketch]) -> Callable[[str], bool]:
    given = list(expand) if isinstance(expand, (list, tuple, set)) else [expand]
    patterns = [pattern for pattern in given if isinstance(pattern, str)]
    if len(patterns) < len(given):
        raise GraphSurgeonError('`expand` takes paths of modules, as in expand=["layer2.0", "*.attn"].')
    paths = (
        {scope.path for sketch in sketches.values() for item in sketch.items for scope in item.scopes}
        if patterns
        else set()
    )
    chosen: set[str] = set()
    for pattern in patterns:
        # A ModuleList is never called, so it stands for its members.
        matches = {p for p in paths if fits(p, pattern)} or {p for p in paths if p.rpartition(".")[0] == pattern}
        chosen |= matches or unknown(pattern, paths, "called module")
    return chosen.__contains__


def _compose(
    thing: Drawable,
    sketches: dict[str, Sketch],
    budget: int,
    depth: int | None,
    is_expanded: Callable[[str], bool],
    color_by: ColorBy | None,
) -> Picture:
    from graphsurgeon._show.pictures.layout import STYLES, Layout, nodes_of
    from graphsurgeon._show.pictures.picture import Picture, label

    items = [item for sketch in sketches.values() for item in sketch.items]
    given = None if color_by is None else measure(thing, color_by)
    for item in items:
        item.number = None if given is None else given.numbers.get(item.key)
    by_site = isinstance(color_by, Mapping)
    roots = {title: fold(sketch.items, budget, depth, is_expanded, by_site) for title, sketch in sketches.items()}
    scale = None if given is None else Scale(given, (node for root in roots.values() for node in nodes_of([root])))
    layouts = {title: Layout(sketches[title], root, scale) for title, root in roots.items()}
    picture = Picture()
    picture.attr(newrank="true")  # Otherwise an arrow between two boxes may point upward.
    for number, (title, layout) in enumerate(layouts.items()):
        if not title:
            layout.add_to(picture)
            continue
        with picture.subgraph(name=f"cluster_{number}") as side:
            side.attr(label=label(title, []), labelloc="t", labeljust="c", fontsize="13", color="#DDDDDD", margin="12")
            layout.add_to(side)
    if scale is None:
        shown = {item.status for item in items}
        colours = {status: style["fillcolor"] for status, style in STYLES.items() if status in shown}
    else:
        colours = scale.legend()
    notes = ["dashed arrow: into the next round of a repeat"] * any(each.has_loops for each in layouts.values())
    notes += [line for sketch in sketches.values() for line in textwrap.wrap(sketch.gap, _NOTE_WIDTH)]
    picture.legend(colours, "" if given is None else given.title, notes)
    return picture
