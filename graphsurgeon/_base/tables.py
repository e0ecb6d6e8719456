"""Results that print as tables, in a terminal and in a notebook. Users' names stay text in both."""

import html
import io
from collections.abc import Sequence
from typing import Any, NamedTuple


class Table(NamedTuple):
    """A title, rows of text and a caption, not yet laid out for a terminal or a notebook."""

    title: str
    headings: Sequence[str]  # There may be none. One that starts with ">" is of numbers, set to the right.
    rows: Sequence[Sequence[str]]
    caption: str = ""


class Tabular:
    """Base of the results that print as the tables which their `_tables` gives."""

    def _tables(self) -> list[Table]:
        raise NotImplementedError

    def __rich__(self) -> Any:
        from rich import box, console, table, text

        parts: list[Any] = []
        for title, headings, rows, caption in self._tables():
            made = table.Table(box=box.SIMPLE_HEAD, show_header=bool(headings), show_edge=False, pad_edge=False)
            for heading in headings:
                side: Any = "right" if heading.startswith(">") else "left"
                made.add_column(text.Text(heading.lstrip(">")), justify=side, overflow="fold")
            for row in rows:
                made.add_row(*(text.Text(_printable(cell)) for cell in row))
            parts += [
                text.Text(_printable(title), style="bold"),
                *[made] * bool(rows or headings),
                *([text.Text(_printable(caption))] if caption else []),
                "",
            ]
        return console.Group(*parts[:-1])

    def __repr__(self) -> str:
        from rich.console import Console

        buffer = io.StringIO()
        Console(file=buffer, width=120, color_system=None, force_jupyter=False).print(self.__rich__())
        return "\n".join(line.rstrip() for line in buffer.getvalue().splitlines())

    def _repr_html_(self) -> str:
        return "".join(map(_html, self._tables()))


def _printable(text: str) -> str:
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in text)


def _html(table: Table) -> str:
    sides = ["right" if heading.startswith(">") else "left" for heading in table.headings]

    def line(tag: str, cells: Sequence[str]) -> str:
        pairs = zip(sides or ["left"] * len(cells), cells, strict=True)
        return "<tr>" + "".join(f'<{tag} style="text-align:{s}">{html.escape(c)}</{tag}>' for s, c in pairs) + "</tr>"

    body = line("th", [heading.lstrip(">") for heading in table.headings]) + "".join(line("td", r) for r in table.rows)
    caption = html.escape(table.caption).replace("\n", "<br>")
    return f"<p><b>{html.escape(table.title)}</b></p><table>{body}</table><p>{caption}</p>"


def scaled(value: float, unit: str = "") -> str:
    """Three digits and an SI prefix, as in `1.21 GFLOP` or `340 us`."""
    prefixes = ((1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"), (1, ""), (1e-3, "m"), (1e-6, "u"), (1e-9, "n"))
    size, prefix = next(((size, prefix) for size, prefix in prefixes if abs(value) >= 0.9995 * size), (1, ""))
    return f"{value / size:.3g} {prefix}{unit}".rstrip()


def percent(share: float) -> str:
    return "<1%" if 0 < share < 0.005 else f"{share:.0%}"
