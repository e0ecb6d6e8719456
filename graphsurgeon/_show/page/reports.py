"""The pages of `gs.share` and `gs.checkpoint`: the answer, its tables and its picture."""

import base64
from collections.abc import Sequence
from html import escape

from graphsurgeon._base.tables import percent, scaled
from graphsurgeon._show.page.view import code_at
from graphsurgeon._show.page.words import OF_BUDGETS, OF_SHARING
from graphsurgeon._show.pictures.picture import Picture
from graphsurgeon._train.memory.plan_report import MemoryReport
from graphsurgeon._train.share.share_report import ShareReport

_PHASES = ("forward", "backward")


def report_body(report: ShareReport | MemoryReport, picture: Picture) -> str:
    if isinstance(report, ShareReport):
        sentences, above, below, words = _sharing(report), _ends(report), "", OF_SHARING
    else:
        sentences, above, below, words = _budget(report), "", report._repr_html_(), OF_BUDGETS
    image = base64.b64encode(picture._rendered("svg")).decode()
    meanings = "".join(f"<dt>{escape(word)}</dt><dd>{escape(meaning)}</dd>" for word, meaning in words.items())
    return (
        f'<section id="answer"><h1>{escape(sentences[0])}</h1><p>{escape(" ".join(sentences[1:]))}</p></section>\n'
        f'{above}\n<img alt="{escape(sentences[0])}" src="data:image/svg+xml;base64,{image}">\n'
        f'{below}<h2>What it all means</h2><dl id="words">{meanings}</dl>'
    )


def _table(headings: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    head = "".join(f"<th>{escape(heading)}</th>" for heading in headings)
    body = "".join(f"<tr>{''.join(f'<td>{escape(cell)}</td>' for cell in row)}</tr>" for row in rows)
    return f"<table><tr>{head}</tr>{body}</table>" if rows else ""


def _ends(report: ShareReport) -> str:
    rows = [(end.op, str(end.source), code_at(*end.source), end.reason) for end in report.ends]
    return _table(("Sharing ends at", "Line", "Code", "Why"), rows)


def _sharing(report: ShareReport) -> list[str]:
    if report.ends:
        sentences = [f"Sharing ends at {report.ends[0].op} ({report.ends[0].source})."]
    else:
        sentences = ["Sharing lasts to the end of the call." if report.plain_rows else "Nothing was shared."]
    sentences += [f"It computed {report.rows:,} distinct rows of {report.plain_rows:,}."] * bool(report.plain_rows)
    if report.flops < report.plain_flops:
        sentences.append(f"That saved {percent(1 - report.flops / report.plain_flops)} of the forward FLOPs.")
    reasons = (report.fallback, *report.refused[len(report.ends) :])
    return sentences + [f"{reason[0].upper()}{reason[1:]}." for reason in reasons if reason]


def _budget(report: MemoryReport) -> list[str]:
    peak, budget, plain = (scaled(size, "B") for size in (report.peak_bytes, report.budget_bytes, report.plain_bytes))
    sentences = [f"The step peaks at {peak}, with a budget of {budget}."]
    if points := report.timeline.get("planned"):
        moment, kept = max(points, key=lambda point: point[1])[0], min(points, key=lambda point: abs(point[0] - 1))[1]
        sentences.append(f"The peak comes {percent(moment - (moment > 1))} of the way through {_PHASES[moment > 1]}.")
        sentences.append(
            f"Forward leaves {scaled(kept, 'B')} for backward, which ends with {scaled(points[-1][1], 'B')}."
        )
    for what, size in list(report.at_peak.items())[:1]:
        sentences.insert(1, f"Its largest part is {what}, with {percent(size / report.peak_bytes)}.")
    return [*sentences, f"A plain step takes {plain}. The plan adds {percent(report.extra_flops)} to its FLOPs."]
