"""A `graphviz.Digraph` that is laid out by the engine inside pygraphviz, so it needs no system `dot`."""

import html
import os
import warnings
from pathlib import Path
from typing import Any

import graphviz

from graphsurgeon._errors import GraphSurgeonError

_FORMATS = ("svg", "png", "pdf")
_FONT = "Helvetica"


def _escaped(value: str) -> str:
    # Graphviz expands `\N` and its kin even in HTML labels.
    printable = "".join(char if char.isprintable() else " " for char in value)
    return html.escape(printable).replace("\\", "\\\\")


def text(value: str) -> str:
    """The user's text as an attribute such as a tooltip."""
    return graphviz.nohtml(_escaped(value).replace("\\\\", "\\\\\\\\"))


def label(title: str, details: str) -> str:
    rows = [_escaped(title)]
    if details.strip():
        rows.append(f'<FONT POINT-SIZE="9" COLOR="#333333">{_escaped(details)}</FONT>')
    cells = "".join(f"<TR><TD>{row}</TD></TR>" for row in rows)
    return f'<<TABLE BORDER="0" CELLPADDING="1" CELLSPACING="0">{cells}</TABLE>>'


class Picture(graphviz.Digraph):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        kwargs.setdefault("graph_attr", {"fontname": _FONT, "ranksep": "0.22", "nodesep": "0.25", "pad": "0.15"})
        kwargs.setdefault(
            "node_attr",
            {
                "fontname": _FONT,
                "fontsize": "11",
                "style": "rounded,filled",
                "fillcolor": "white",
                "height": "0.3",
                "margin": "0.1,0.03",
            },
        )
        kwargs.setdefault("edge_attr", {"color": "#666666", "arrowsize": "0.6"})
        super().__init__(*args, **kwargs)

    def legend(self, colours: dict[str, str]) -> None:
        if colours:
            cells = "".join(f'<TD BGCOLOR="{colour}">{_escaped(name)}</TD>' for name, colour in colours.items())
            table = f'<<TABLE BORDER="0" CELLPADDING="4" CELLSPACING="4"><TR>{cells}</TR></TABLE>>'
            self.attr(label=table, labelloc="t", fontsize="10")

    def _rendered(self, format: str) -> bytes:
        import pygraphviz

        with warnings.catch_warnings():
            warnings.simplefilter("ignore", RuntimeWarning)  # The engine's remarks on fonts.
            return pygraphviz.AGraph(string=self.source).draw(format=format, prog="dot")

    def pipe(self, format: str | None = None, *_: Any, encoding: str | None = None, **__: Any) -> Any:
        data = self._rendered(format or self.format)
        return data if encoding is None else data.decode(encoding)

    def write(self, path: str | os.PathLike[str]) -> None:
        file = Path(path)
        suffix = file.suffix.lower().removeprefix(".")
        if suffix not in (*_FORMATS, "dot", "gv"):
            raise GraphSurgeonError(f"Cannot tell a format from {file.name!r}. End it in .svg, .png, .pdf or .dot.")
        data = self._rendered(suffix) if suffix in _FORMATS else self.source.encode()
        try:
            file.write_bytes(data)
        except OSError as error:
            raise GraphSurgeonError(f"Cannot write {file}: {error.strerror}. Choose another path.") from error
