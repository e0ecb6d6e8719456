"""A rerun's page opens on what was changed, and on the work that was saved."""

from graphsurgeon._base.tables import percent, scaled
from graphsurgeon._graphs.tape.fx_view import FxBuilder
from graphsurgeon._graphs.tape.report import COMPUTED
from graphsurgeon._runs.run.run import Run
from graphsurgeon._runs.run.weights import weight_changes
from graphsurgeon._show.page.values import PageValues, summary
from graphsurgeon._show.page.view import Opening, View
from graphsurgeon._show.pictures.sketch import Item, counted, shape_text


def open_on_changes(view: View, builder: FxBuilder, run: Run | None, values: PageValues | None) -> bool:
    """False for a run without changes."""
    indices = {node.name: node.meta.get("index") for node in builder.graph.nodes}
    for item in view.sketch.items:
        if item.status == "changed" and (index := indices[item.key]) is not None:
            facts = view.facts[item.key]
            facts["Site"] = ", ".join(dict.fromkeys(change.label for change in builder._changes[index]))
            item.title = f"change at {facts['Site']}"
            facts["Was"], facts["Values"] = values.changes.get(index, ("", "")) if values else ("", "")
    if run is not None:
        _add_weights(view, run, has_values=values is not None)
    changed = [item for item in view.sketch.items if item.status == "changed"]
    if not changed:
        return False
    report, ops = builder._report, [item for item in view.sketch.items if item.status not in (None, "changed")]
    done = {item.key: item.flops for item in ops if item.status == COMPUTED}
    is_partial = report.flops < sum(done.values())  # Its ops computed only some of their rows.
    view.add_measure("FLOPs done, at most" if is_partial else "FLOPs done", "FLOP", done)
    view.add_measure("FLOPs saved", "FLOP", {item.key: item.flops for item in ops if item.key not in done})
    work = f"It computed {len(report.computed):,} of {counted(len(builder._tape.node_names), 'op')}."
    if whole := report.flops + report.flops_saved:
        work += f" That took {scaled(report.flops, 'FLOP')} and saved {scaled(report.flops_saved, 'FLOP')}"
        work += f", {percent(report.flops_saved / whole)} of a full call."
    rows = [(item.key, [view.facts[item.key].get(fact, "") for fact in ("Site", "Was", "Values")]) for item in changed]
    what = rows[0][1][0] if len(rows) == 1 else counted(len(rows), "value")
    fallback = [f"The whole call ran again: {report.fallback}."] * (report.fallback is not None)
    view.opening = Opening([f"This rerun changes {what}.", work, *fallback], ("Change", "Was", "Now"), rows)
    return True


def _add_weights(view: View, run: Run, has_values: bool) -> None:
    """Weights have no nodes, unless they were changed."""
    outcome, sketch = run._outcome(), view.sketch
    held, names = outcome.held, weight_changes(outcome.lineage.changes)
    tape, items = held.tape, {item.key: item for item in sketch.items}
    for slot, name in tape.labels.items():
        readers = (tape.node_names.get(node.index, "") for node in tape.nodes if slot in node.inputs)
        if name not in names or not (users := [items[key] for key in readers if key in items]):
            continue
        path, _, attribute = name.rpartition(".")
        new, old, shape = (
            held.values[slot],
            getattr(tape.names.modules.get(path), attribute, None),
            held.metas[slot].shape,
        )
        item = Item(f"weight {name}", name, "", shape_text(tuple(shape or ())), users[0].scopes, "changed", True)
        sketch.items.insert(sketch.items.index(users[0]), item)
        sketch.edges.update({(item.key, user.key): "" for user in users})
        view.facts[item.key] = {"Site": name, "Shape": item.shape}
        if has_values and new is not None:
            view.facts[item.key].update(Values=summary(new), Was="" if old is None else summary(old))
