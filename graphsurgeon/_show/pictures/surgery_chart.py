"""Weights and FLOPs before and after surgery, as bars."""

from graphsurgeon._base.tables import scaled
from graphsurgeon._edit.surgery.surgery_report import SurgeryReport
from graphsurgeon._show.pictures.bars import strip
from graphsurgeon._show.pictures.picture import Picture, escaped

_ROWS = 20
_STAYS, _WENT, _ADDED = "#4292C6", "#FDAE6B", "#74C476"


def _cells(before: int, after: int | None, top: int) -> str:
    if after is None or not (before or after):
        return "<TD></TD><TD></TD>"
    change = _WENT if after < before else _ADDED
    bar = strip([(min(before, after) / top, _STAYS), (max(before, after) / top, change), (1, "white")], 12)
    text = f"{scaled(before)} \N{RIGHTWARDS ARROW} {scaled(after)}"
    return f'<TD><TABLE BORDER="0" CELLPADDING="0" CELLSPACING="0">{bar}</TABLE></TD><TD ALIGN="LEFT">{text}</TD>'


def surgery_chart(report: SurgeryReport, max_nodes: int | None) -> Picture:
    """The layers share one scale, and the whole model has its own."""
    layers = {path or "(own)": report.layers[path] for path in report.largest(max_nodes or _ROWS)}
    rows = ['<TD></TD><TD COLSPAN="2" ALIGN="LEFT"><B>Weights</B></TD><TD COLSPAN="2" ALIGN="LEFT"><B>FLOPs</B></TD>']
    whole = (_cells(old, new, max(old, new or 0)) for old, new in (report.weights, report.flops))
    rows += ['<TD ALIGN="LEFT"><B>Whole model</B></TD>' + "".join(whole), '<TD COLSPAN="5" HEIGHT="6"></TD>']
    tops = [max((n for row in layers.values() for n in row[column]), default=0) for column in (0, 1)]
    for path, row in layers.items():
        bars = (_cells(*pair, top) for pair, top in zip(row, tops, strict=True))
        rows.append(f'<TD ALIGN="LEFT">{escaped(path)}</TD>' + "".join(bars))
    if more := len(report.layers) - len(layers):
        rows.append(f'<TD COLSPAN="5" ALIGN="LEFT">and {more} more that changed less</TD>')
    picture, body = Picture(), "".join(f"<TR>{row}</TR>" for row in rows)
    picture.node("bars", f'<<TABLE BORDER="0" CELLSPACING="3">{body}</TABLE>>', shape="plain", style="")
    has_grown = any(new > old for row in layers.values() for old, new in row)
    picture.legend({"stays": _STAYS, "removed": _WENT} | ({"added": _ADDED} if has_grown else {}), report.summary())
    return picture
