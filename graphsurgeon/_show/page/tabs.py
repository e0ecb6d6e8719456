"""The graphs that a page has as tabs."""

from torch import nn

from graphsurgeon._base import tree
from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._graphs.autograd.live_graph import LeafNames, autograd_graph
from graphsurgeon._graphs.tape.call_graph import Graph
from graphsurgeon._runs.run.run import Run
from graphsurgeon._show.page.backward_tab import backward_view
from graphsurgeon._show.page.rewrites import rewrite_views
from graphsurgeon._show.page.runs import run_views
from graphsurgeon._show.page.view import Measure, View
from graphsurgeon._show.pictures.colours import ColorBy, largest, measure, unit_of
from graphsurgeon._show.pictures.sketch import Drawable
from graphsurgeon._train.rewrite.runtime.module import Rewritten


def views_of(thing: Drawable, params: LeafNames, color_by: ColorBy | None) -> list[View]:
    if isinstance(thing, (Run, Graph)):
        views = run_views(thing, params)
    elif isinstance(thing, Rewritten):
        views = rewrite_views(thing)
    elif isinstance(thing, nn.Module) or not tree.flatten(thing)[1]:
        raise GraphSurgeonError(
            f"A page shows a Run, a rewritten module or tensors, and got a {type(thing).__name__}. For a model, write "
            'gs.draw(gs.trace(model, example), "model.html").'
        )
    else:
        views = [backward_view(autograd_graph(thing, params=params), params)]
    if color_by is not None:
        title, numbers = measure(thing, color_by)
        given = Measure(title, numbers, unit_of(color_by), adds_up=isinstance(color_by, str), is_given=True)
        for view in views if isinstance(thing, Rewritten) else views[:1]:
            view.measures = [given, *(each for each in view.measures if each.title.lower() != title.lower())]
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
