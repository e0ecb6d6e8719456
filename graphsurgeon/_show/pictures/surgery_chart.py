"""Weights and FLOPs before and after surgery, as bars."""

import functools

from graphsurgeon._base.tables import scaled
from graphsurgeon._edit.surgery.surgery_report import SurgeryReport
from graphsurgeon._show.pictures.bars import strip
from graphsurgeon._show.pictures.picture import Picture, cell, escaped, table

_ROWS = 20
_STAYS, _WENT, _ADDED = "#4292C6", "#FDAE6B", "#74C476"
_left = functools.partial(cell, align="LEFT")


def _cells(before: int, after: int | None, top: int) -> str:
    if after is None or not (before or after):
        return cell() * 2
    change = _WENT if after < before else _ADDED
    bar = strip([(min(before, after) / top, _STAYS), (max(before, after) / top, change), (1, "white")], 12)
    return bar + _left(f"{scaled(before)} \N{RIGHTWARDS ARROW} {scaled(after)}")


def surgery_chart(report: SurgeryReport, max_nodes: int | None) -> Picture:
    """The layers share one scale, and the whole model has its own."""
    layers = {path or "(own)": report.layers[path] for path in report.largest(max_nodes or _ROWS)}
    rows = [[cell(), _left("<B>Weights</B>", colspan=2), _left("<B>FLOPs</B>", colspan=2)]]
    whole = (_cells(old, new, max(old, new or 0)) for old, new in (report.weights, report.flops))
    rows += [[_left("<B>Whole model</B>"), *whole], [cell(colspan=5, height=6)]]
    tops = [max((n for row in layers.values() for n in row[column]), default=0) for column in (0, 1)]
    for path, row in layers.items():
        rows.append([_left(escaped(path)), *(_cells(*pair, top) for pair, top in zip(row, tops, strict=True))])
    if more := len(report.layers) - len(layers):
        rows.append([_left(f"and {more} more that changed less", colspan=5)])
    picture = Picture()
    picture.node("bars", f"<{table(rows, padding=2, spacing=3)}>", shape="plain", style="")
    has_grown = any(new > old for row in layers.values() for old, new in row)
    picture.legend({"stays": _STAYS, "removed": _WENT} | ({"added": _ADDED} if has_grown else {}), report.summary())
    return picture
