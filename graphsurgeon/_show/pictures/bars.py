"""TCAV scores as a bar chart."""

from graphsurgeon._ask.gradients.concepts import Concepts, ConceptScore
from graphsurgeon._show.pictures.picture import Picture, cell, escaped, patch, table

_WIDTH, _LEVEL = 240, 0.05
_FOUND, _CHANCE, _TRACK = "#4292C6", "#BBBBBB", "#F0F0F0"


def strip(parts: list[tuple[float, str]], height: int) -> str:
    """A cell with runs of colour, each up to a share of the width."""
    edges = [0, *(round(end * _WIDTH) for end, _ in parts)]
    spans = zip(edges, edges[1:], parts, strict=False)
    return cell(table([[patch(end - start, height, colour) for start, end, (_, colour) in spans if end > start]]))


def _bar(found: ConceptScore) -> str:
    low, high = found.interval
    bar = strip([(found.score, _FOUND if found.p_value < _LEVEL else _CHANCE), (1, _TRACK)], 14)
    whisker = strip([(min(low, 0.99), "white"), (max(high, min(low, 0.99) + 0.01), "#333333"), (1, "white")], 2)
    return table([[bar], [whisker]], spacing=1)


def bar_chart(result: Concepts) -> Picture:
    rows, last = [], None
    for (name, site), found in result.items():
        title, last = "" if name == last else escaped(str(name)), name
        cells = (title, escaped(site), _bar(found), f"{found.score:.2f}", f"p = {found.p_value:.2g}")
        rows.append([cell(each, align="LEFT") for each in cells])
    rows.append([cell(colspan=2), cell("TCAV score from 0 to 1, over its interval"), cell(colspan=2)])
    picture = Picture()
    picture.node("bars", f"<{table(rows, padding=2, spacing=4)}>", shape="plain", style="")
    picture.legend({f"p < {_LEVEL}": _FOUND, "not significant": _CHANCE})
    return picture
