"""What `share` found in its latest batch, as a tree of shared prefixes."""

import textwrap

import numpy as np

from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._base.tables import percent, scaled
from graphsurgeon._show.pictures.picture import Picture, label
from graphsurgeon._show.pictures.prefixes import ROOT, Prefixes
from graphsurgeon._show.pictures.sketch import counted
from graphsurgeon._train.share.partitions import SKIPPED, Labels
from graphsurgeon._train.share.share_report import ShareReport

_BOXES, _RANGES, _IDS, _ENDS, _NOTE_WIDTH = 24, 4, 4, 4, 90
_SHARED, _ALONE, _PADDING = "#C6DBEF", "#FDE6CE", "#E5E5E5"


def prefix_tree(report: ShareReport, max_nodes: int | None) -> Picture:
    reasons = [reason for reason in (report.fallback, *report.refused[len(report.ends) :]) if reason]
    if report._index is None and not (reasons or report.ends):
        raise GraphSurgeonError("This shared module has seen no batch yet. Call it, and then draw it.")
    picture = Picture()
    picture.attr(rankdir="LR", ranksep="0.4", nodesep="0.1")
    picture.attr("node", shape="box")
    if report._index is None:
        picture.node("nothing", label("Nothing was shared", []))
    else:
        _add_batch(picture, report._index, report._tokens, max_nodes or _BOXES)
    more = [f"{len(report.ends) - _ENDS} more ends are in `gs_report.ends`"] * (len(report.ends) > _ENDS)
    notes = [*map(str, report.ends[:_ENDS]), *more, *reasons]
    lines = [line for note in notes for line in textwrap.wrap(note, _NOTE_WIDTH)]
    picture.attr(label=label(_title(report), [], lines), labelloc="t", fontsize="12")
    return picture


def _title(report: ShareReport) -> str:
    parts = [f"{report.plain_rows:,} rows to {report.rows:,}"] * bool(report.plain_rows)
    if before := report.plain_flops:
        saved = f" ({percent(1 - report.flops / before)} saved)" * (report.flops < before)
        parts.append(f"{scaled(before)} forward FLOPs to {scaled(report.flops)}{saved}")
    return "; ".join(parts) or "Shared rows"


def _add_batch(picture: Picture, index: Labels, tokens: Labels | None, budget: int) -> None:
    ids = tokens.reshape(index.shape) if tokens is not None and tokens.size == index.size else None
    is_samples = index.ndim == 1 and (tokens is None or ids is None or tokens.shape[-1] == 1)
    unit = "sample" if is_samples else "position" if ids is None else "token"
    real_ids = None if ids is None else ids[index != SKIPPED]
    index = index.reshape(-1, 1 if is_samples else index.shape[-1])
    tree = Prefixes.of(index)
    shown, left_out = tree.pruned(budget)
    for stretch in shown:
        start, length, copies = (int(each[stretch]) for each in (tree.starts, tree.lengths, tree.copies))
        rows = tree.rows_of([stretch])
        details = [f"{copies:,} times"] * (copies > len(rows)) + [_rows(rows)] * (len(index) > 1)
        preview = [] if real_ids is None else [_ids(real_ids[start : start + length])]
        colour = _SHARED if copies > 1 else _ALONE
        picture.node(f"s{stretch}", label(counted(length, unit), details, preview), fillcolor=colour)
        if tree.parents[stretch] != ROOT:
            picture.edge(f"s{tree.parents[stretch]}", f"s{stretch}")
    lengths = tree.below(tree.lengths)
    for parent, branches in left_out.items():
        size = counted(sum(lengths[each] for each in branches), f"distinct {unit}")
        title = f"{len(branches):,} more {'branch' if len(branches) == 1 else 'branches'}"
        where = [_rows(tree.rows_of(branches))] * (len(index) > 1)
        text = label(counted(len(branches), "more sample"), where) if is_samples else label(title, where, [size])
        picture.node(f"more{parent + 1}", text, style="rounded,dashed")
        if parent != ROOT:
            picture.edge(f"s{parent}", f"more{parent + 1}")
    for tail, head in tree.joins(shown)[: 2 * budget]:
        picture.edge(f"s{tail}", f"s{head}")
    _add_padding(picture, index == SKIPPED, unit)


def _add_padding(picture: Picture, skipped: Labels, unit: str) -> None:
    is_left = skipped & np.logical_and.accumulate(skipped, 1) & ~skipped.all(1, keepdims=True)
    for name, mask in {"Left padding": is_left, "Padding": skipped & ~is_left}.items():
        if mask.any():
            where = [_rows(np.flatnonzero(mask.any(1)))] * (len(mask) > 1)
            text = label(f"{name}, skipped", where, [counted(int(mask.sum()), unit)])
            picture.node(name.replace(" ", "_"), text, fillcolor=_PADDING, color="#999999")


def _rows(rows: Labels) -> str:
    if len(rows) == 1:
        return f"row {rows[0]}"
    ranges = np.split(rows, np.flatnonzero(np.diff(rows) > 1) + 1)
    words = [f"{each[0]}" + f"-{each[-1]}" * (len(each) > 1) for each in ranges[:_RANGES]]
    return f"{len(rows):,} rows: {', '.join(words + ['...'] * (len(ranges) > _RANGES))}"


def _ids(ids: Labels) -> str:
    shown = ids.tolist() if len(ids) <= _IDS + 1 else [*ids[: _IDS - 1].tolist(), "...", int(ids[-1])]
    return f"[{' '.join(map(str, shown))}]"
