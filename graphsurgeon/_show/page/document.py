"""Put the data, the scripts and the style into one file."""

import json
import re
from html import escape
from importlib.resources import files
from string import Template

from graphsurgeon._graphs.autograd.live_graph import LeafNames
from graphsurgeon._show.page.encode import encode
from graphsurgeon._show.page.reports import report_body
from graphsurgeon._show.page.tabs import views_of
from graphsurgeon._show.pictures.colours import ColorBy
from graphsurgeon._show.pictures.picture import Picture
from graphsurgeon._show.pictures.sketch import Drawable
from graphsurgeon._train.memory.plan_report import MemoryReport
from graphsurgeon._train.share.share_report import ShareReport

_SCRIPTS = ("theme.js", "graph.js", "colours.js", "canvas.js", "details.js", "page.js")


def page_html(thing: Drawable, *, params: LeafNames = None, color_by: ColorBy | None = None, name: str = "") -> str:
    """The page of a run or its graph, of a rewritten module, or of the autograd graph behind some tensors."""
    data = json.dumps(encode(views_of(thing, params, color_by), name), separators=(",", ":"), allow_nan=False)
    return Template(_read("page.html")).substitute(
        # All of the user's text is in the data. Without a `<`, none of it can end the element that holds it.
        data=data.replace("<", "\\u003c"),
        style=_read("page.css"),
        licence=_read("dagre/LICENSE"),
        dagre=re.sub(r"(?m)^//# sourceMappingURL=.*", "", _read("dagre/dagre.min.js")),
        script="\n".join(map(_read, _SCRIPTS)),
    )


def report_html(report: ShareReport | MemoryReport, picture: Picture, name: str) -> str:
    kind = "shared rows" if isinstance(report, ShareReport) else "memory budget"
    return Template(_read("report.html")).substitute(
        title=escape(f"{name} \N{MIDDLE DOT} {kind}"),
        body=report_body(report, picture),
        style=_read("page.css"),
        script=_read("theme.js"),
    )


def _read(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")
