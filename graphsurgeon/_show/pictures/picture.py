"""A `graphviz.Digraph` that is laid out by the engine inside pygraphviz, so it needs no system `dot`."""

import contextlib
import html
import os
import threading
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import graphviz

from graphsurgeon._base.errors import GraphSurgeonError

_Path = str | os.PathLike[str]

_FORMATS = ("svg", "png", "pdf")
_GRAPHS = {"fontname": "Helvetica", "ranksep": "0.22", "nodesep": "0.25", "pad": "0.15"}
_NODES = {
    "fontname": "Helvetica",
    "fontsize": "11",
    "style": "rounded,filled",
    "fillcolor": "white",
    "height": "0.3",
    "margin": "0.1,0.03",
}
_EDGES = {"color": "#666666", "arrowsize": "0.6"}
_PAGE = b'<!DOCTYPE html>\n<meta charset="utf-8">\n<title>graphsurgeon</title>\n'
_lock = threading.Lock()


def escaped(value: str) -> str:
    # Graphviz expands `\N` and its kin even in HTML labels.
    printable = "".join(char if char.isprintable() else " " for char in value)
    return html.escape(printable).replace("\\", "\\\\")


def text(value: str) -> str:
    """The user's text as an attribute such as a tooltip."""
    return graphviz.nohtml(escaped(value).replace("\\\\", "\\\\\\\\"))


def cell(content: str = "", **attributes: object) -> str:
    spelt = "".join(f' {name.upper()}="{value}"' for name, value in attributes.items())
    return f"<TD{spelt}>{content}</TD>"


def patch(width: int, height: int, colour: str) -> str:
    return cell(fixedsize="TRUE", width=width, height=height, bgcolor=colour)


def table(rows: Iterable[Iterable[str]], padding: int = 0, spacing: int = 0) -> str:
    """Of rows of cells, in Graphviz's HTML. As a whole label it goes between `<` and `>`."""
    body = "".join(f"<TR>{''.join(row)}</TR>" for row in rows)
    return f'<TABLE BORDER="0" CELLPADDING="{padding}" CELLSPACING="{spacing}">{body}</TABLE>'


def label(title: str, details: Sequence[str], notes: Sequence[str] = (), inline: bool = False) -> str:
    """With `inline`, the details follow the title on its line."""
    small = '<FONT POINT-SIZE="9" COLOR="#333333">{}</FONT>'.format
    line = escaped(" \N{MIDDLE DOT} ".join(detail for detail in details if detail.strip()))
    cells = [cell(escaped(title if title.strip() else "?")), *([cell(small(line))] if line else [])]
    rows = [cells] if inline else [[each] for each in cells]
    rows += [[cell(small(escaped(note)), colspan=len(rows[0]))] for note in notes]
    return f"<{table(rows, padding=2 if inline else 1)}>"


def heading(title: str, details: Sequence[str]) -> str:
    """A box's title, with each detail on a line of its own, so that it is narrow."""
    lines = [f"<B>{escaped(title if title.strip() else '?')}</B>", *(escaped(d) for d in details if d.strip())]
    return "<" + "".join(f'{line}<BR ALIGN="LEFT"/>' for line in lines) + ">"


def save(file: Path, data: bytes) -> None:
    try:
        file.write_bytes(data)
    except OSError as error:
        raise GraphSurgeonError(f"Cannot write {file}: {error.strerror}. Choose another path.") from error


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """Fontconfig complains straight to the file descriptor, and the engine is not thread-safe."""
    with _lock, warnings.catch_warnings(), open(os.devnull, "wb") as nowhere:
        warnings.simplefilter("ignore", RuntimeWarning)
        saved = os.dup(2)
        try:
            os.dup2(nowhere.fileno(), 2)
            yield
        finally:
            os.dup2(saved, 2)
            os.close(saved)


class Picture(graphviz.Digraph):
    """What `gs.draw` gives: a `Digraph` with the library's fonts and legend, which renders itself in this process."""

    page: str | None = None  # The HTML page that stands for it, in a file and in a notebook.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if not kwargs.get("name"):  # A subgraph inherits these.
            kwargs = {"graph_attr": _GRAPHS, "node_attr": _NODES, "edge_attr": _EDGES, **kwargs}
        super().__init__(*args, **kwargs)

    def legend(self, colours: dict[str, str], title: str = "", notes: Sequence[str] = ()) -> None:
        cells = [cell(escaped(title))] if title else []
        cells += [cell(escaped(name), bgcolor=colour) for name, colour in colours.items()]
        rows = [cells] if cells else []
        rows += [[cell(escaped(note), colspan=len(cells) or 1, cellpadding=0)] for note in notes]
        if rows:
            self.attr(label=f"<{table(rows, padding=4, spacing=4)}>", labelloc="t", fontsize="10")

    def _repr_mimebundle_(self, *args: Any, **kwargs: Any) -> Any:
        if self.page is None:
            return super()._repr_mimebundle_(*args, **kwargs)
        # In a frame of its own, the page's ids, styles and keys do not meet the notebook's or another page's.
        style = "box-sizing:border-box;width:100%;height:680px;border:1px solid #8888"
        frame = f'sandbox="allow-scripts" allow="clipboard-write" style="{style}"'
        return {"text/html": f'<iframe title="graphsurgeon" {frame} srcdoc="{html.escape(self.page)}"></iframe>'}

    def _rendered(self, format: str) -> bytes:
        import pygraphviz

        with _quiet():
            return pygraphviz.AGraph(string=self.source).draw(format=format, prog="dot")

    def pipe(self, format: str | None = None, *_: object, encoding: str | None = None, **__: object) -> bytes | str:
        data = self._rendered(format or self.format)
        return data if encoding is None else data.decode(encoding)

    def render(self, filename: _Path | None = None, directory: _Path | None = None, *_: object, **options: Any) -> str:
        """As in `graphviz`, except that the source is not saved and no viewer opens."""
        stem = Path(directory or self.directory) / (filename or self.filename)
        file = Path(options.get("outfile") or f"{stem}.{options.get('format') or self.format}")
        file.parent.mkdir(parents=True, exist_ok=True)
        self.write(file)
        return str(file)

    def write(self, path: _Path) -> None:
        file = Path(path)
        suffix = file.suffix.lower().removeprefix(".")
        if suffix == "html" and self.page is not None:
            return save(file, self.page.encode())
        if suffix == "html":
            svg = self._rendered("svg")
            return save(file, _PAGE + svg[svg.index(b"<svg") :])
        if suffix not in (*_FORMATS, "dot", "gv"):
            raise GraphSurgeonError(
                f"Cannot tell a format from {file.name!r}. End it in .svg, .png, .pdf, .dot or .html."
            )
        save(file, self._rendered(suffix) if suffix in _FORMATS else self.source.encode())
