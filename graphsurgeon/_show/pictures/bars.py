"""TCAV scores as a bar chart."""

from graphsurgeon._ask.gradients.concepts import Concepts, ConceptScore
from graphsurgeon._show.pictures.picture import Picture, escaped

_WIDTH, _LEVEL = 240, 0.05
_FOUND, _CHANCE, _TRACK = "#4292C6", "#BBBBBB", "#F0F0F0"


def strip(parts: list[tuple[float, str]], height: int) -> str:
    """Runs of colour, each up to a share of the width."""
    edges = [0, *(round(end * _WIDTH) for end, _ in parts)]
    cell = '<TD FIXEDSIZE="TRUE" WIDTH="{}" HEIGHT="{}" BGCOLOR="{}"></TD>'.format
    cells = (cell(b - a, height, colour) for a, b, (_, colour) in zip(edges, edges[1:], parts, strict=False) if b > a)
    return f'<TR><TD><TABLE BORDER="0" CELLPADDING="0" CELLSPACING="0"><TR>{"".join(cells)}</TR></TABLE></TD></TR>'


def _bar(found: ConceptScore) -> str:
    low, high = found.interval
    bar = strip([(found.score, _FOUND if found.p_value < _LEVEL else _CHANCE), (1, _TRACK)], 14)
    whisker = strip([(min(low, 0.99), "white"), (max(high, min(low, 0.99) + 0.01), "#333333"), (1, "white")], 2)
    return f'<TABLE BORDER="0" CELLPADDING="0" CELLSPACING="1">{bar}{whisker}</TABLE>'


def bar_chart(result: Concepts) -> Picture:
    rows, last = [], None
    for (name, site), found in result.items():
        title, last = "" if name == last else escaped(str(name)), name
        cells = (title, escaped(site), _bar(found), f"{found.score:.2f}", f"p = {found.p_value:.2g}")
        rows.append("<TR>" + "".join(f'<TD ALIGN="LEFT">{cell}</TD>' for cell in cells) + "</TR>")
    note = '<TR><TD COLSPAN="2"></TD><TD>TCAV score from 0 to 1, over its interval</TD><TD COLSPAN="2"></TD></TR>'
    picture = Picture()
    picture.node("bars", f'<<TABLE BORDER="0" CELLSPACING="4">{"".join(rows)}{note}</TABLE>>', shape="plain", style="")
    picture.legend({f"p < {_LEVEL}": _FOUND, "not significant": _CHANCE})
    return picture
