"""The tabs of a rewritten module. A compiled step opens on the lines that gained most."""

from graphsurgeon._base.tables import scaled
from graphsurgeon._show.page.view import Opening, View, code_at
from graphsurgeon._show.pictures.before_after import before_and_after
from graphsurgeon._show.pictures.sketch import counted
from graphsurgeon._show.pictures.step_sketch import works_by_line
from graphsurgeon._train.compile.account import Account, Work, total
from graphsurgeon._train.rewrite.runtime.module import Rewritten

_MAX_LINES = 3


def rewrite_views(module: Rewritten) -> list[View]:
    views, report = [View(title, sketch) for title, sketch in before_and_after(module).items()], module.gs_report
    if report._account is not None and report.graphs:
        _describe_lines(views, report._account)
        return views
    more = [f"{len(report.changed) - _MAX_LINES} more are in gs_report.changed"] * (len(report.changed) > _MAX_LINES)
    said = "; ".join([*report.changed[:_MAX_LINES], *more]) or report.fallback or "nothing was changed"
    for view in views:
        for item in view.sketch.items:
            name, _, source = item.tooltip.partition(" ")
            kind = item.scopes[-1].kind if item.scopes else ""
            view.facts[item.key].update(Node=name, Module=item.path, Class=kind, Shape=item.shape, Source=source)
        view.add_measure("FLOPs", "FLOP", {item.key: item.flops for item in view.sketch.items})
        focus = next((item.key for item in view.sketch.items if item.status), None)
        view.opening = Opening(["What the rewrite did:", f"{said}."], focus=focus)
    return views


def _gain(old: Work, new: Work) -> str:
    kernels, flops = old.kernels - new.kernels, old.flops - new.flops
    parts = [f"{counted(abs(kernels), 'kernel')} {'fewer' if kernels > 0 else 'more'}"] * bool(kernels)
    parts += [f"{scaled(abs(flops), 'FLOP')} {'fewer' if flops > 0 else 'more'}"] * bool(flops)
    return ", ".join(parts) or "none"


def _describe_lines(views: list[View], account: Account) -> None:
    lines = works_by_line(account)
    eager, compiled = (total(works[side] for works in lines.values()) for side in (0, 1))
    sentences = [
        f"The compiled step takes {compiled}, and eager PyTorch {eager}.",
        f"That is {_gain(eager, compiled)}.",
    ]
    keys = [{item.key: item for item in view.sketch.items} for view in views]
    for side, (view, name, other) in enumerate(zip(views, ("before", "after"), ("after", "before"), strict=True)):
        gains, flops = {}, {}
        for number, ((source, _), (old, new)) in enumerate(lines.items()):
            if (key := f"{name}_{number}") not in keys[side]:
                continue
            view.facts[key] = {
                "Before": str(old),
                "After": str(new),
                "Difference": _gain(old, new),
                "Source": f"{source.file}:{source.line}",
                "Code": code_at(*source),
            }
            gains[key], flops[key] = (old.flops - new.flops, old.kernels - new.kernels), (old, new)[side].flops
            if f"{other}_{number}" in keys[1 - side]:
                view.links[key].append((views[1 - side], f"{other}_{number}"))
        view.add_measure("FLOPs", "FLOP", flops)
        view.add_measure("FLOPs saved", "FLOP", {key: gain[0] for key, gain in gains.items()})
        view.add_measure("Kernels saved", "", {key: gain[1] for key, gain in gains.items()})
        headings = ("Difference", "Code")  # No more fit in a narrow window. The panel has the rest.
        best = [key for key in sorted(gains, key=gains.__getitem__, reverse=True) if gains[key] > (0, 0)]
        rows = [(key, [keys[side][key].title, *map(view.facts[key].__getitem__, headings)]) for key in best]
        view.opening = Opening(sentences[:1] if eager == compiled else sentences, ("Line", *headings), rows)
