"""The graphs that a page has as tabs."""

from graphsurgeon._graphs.autograd.live_graph import LeafNames, autograd_graph
from graphsurgeon._graphs.tape.call_graph import Graph
from graphsurgeon._runs.run.run import Run
from graphsurgeon._show.page.backward_tab import backward_view
from graphsurgeon._show.page.rewrites import rewrite_views
from graphsurgeon._show.page.runs import run_views
from graphsurgeon._show.page.view import View
from graphsurgeon._show.pictures.colours import ColorBy, Measure, largest, measure
from graphsurgeon._show.pictures.sketch import Drawable
from graphsurgeon._train.rewrite.runtime.module import Rewritten


def views_of(thing: Drawable, params: LeafNames, color_by: ColorBy | None) -> list[View]:
    if isinstance(thing, (Run, Graph)):
        views = run_views(thing, params)
    elif isinstance(thing, Rewritten):
        views = rewrite_views(thing)
    else:
        views = [backward_view(autograd_graph(thing, params=params), params)]
    if color_by is not None:
        given = measure(thing, color_by)
        for view in views if isinstance(thing, Rewritten) else views[:1]:
            others = [each for each in view.measures if each.title.lower() != given.title.lower()]
            view.given, view.measures = given, [given, *others]
            _open_on_largest(view, given)
    return views


def _open_on_largest(view: View, given: Measure) -> None:
    """Unless the tab has a change or a NaN to show."""
    items = {item.key: item for item in view.sketch.items if item.key in given.numbers}
    if items and view.opening.focus is None and not view.opening.rows:
        top = str(largest(given.numbers[key] for key in items))
        item = next(item for key, item in items.items() if str(given.numbers[key]) == top)
        view.opening.focus = item.key
        view.opening.sentences.insert(0, f"By {given.title}, {item.path or item.title} comes first.")
