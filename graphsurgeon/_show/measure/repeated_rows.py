"""What `gs.share` would save of a run. Its ops run again under it, so none of the user's Python does."""

from typing import Any

from torch import Tensor

from graphsurgeon._base import tree
from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._base.function_kinds import kind_of
from graphsurgeon._base.randomness import RandomState
from graphsurgeon._base.tables import scaled
from graphsurgeon._base.tracing import local
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.tape.tape import BOUNDARY, FUNCTION, OP, Node
from graphsurgeon._runs.replay.held import Held
from graphsurgeon._train.share.batch import Batch
from graphsurgeon._train.share.seeds import Seeds
from graphsurgeon._train.share.share import share
from graphsurgeon._train.share.share_report import End, ShareReport

LEAST_SHARE = 0.02  # Of the FLOPs, below which a saving is not worth advising.
_ATTENTION, _DROPOUT_P = "scaled_dot_product_attention", 4  # The second is that argument's position.


def repeated_rows(held: Held, total: int) -> tuple[str, int] | None:
    """A description, and the FLOPs that are saved of `total`. `held` has every value."""
    if held.tape.reads_history or local.sharing is not None or not total or not _has_repeats(held):
        return None
    if (report := _shared(held, has_dropout=True)) is None:
        return None
    text, saved = _described(report, total)
    text += f"; it ends at `{report.ends[0].op}` ({report.ends[0].source})" if report.ends else ""
    if any(map(_drops, held.tape.nodes)) and (report := _shared(held, has_dropout=False)) is not None:
        ideal, most = _described(report, total)
        if most - saved >= LEAST_SHARE * total:
            return f"Repeated rows: {text}. Without dropout: {ideal}", saved
    return (f"Repeated rows: {text}", saved) if saved >= LEAST_SHARE * total else None


def _described(report: ShareReport, total: int) -> tuple[str, int]:
    saved = min(total, max(0, report.plain_flops - report.flops))
    flops = f"{scaled(total)} FLOPs to {scaled(total - saved)}"
    return f"{report.plain_rows:,} rows to {report.rows:,}, {flops}" if saved else "no saving", saved


def _has_repeats(held: Held) -> bool:
    """Whether sharing would start anywhere, by the values that the run has."""
    tape = held.tape
    seeds = Seeds(Batch(), [t for slot in tape.arguments.inputs if (t := held.values[slot]) is not None], None)
    for node in tape.nodes:
        if node.kind is OP:
            args, kwargs = _arguments(node, [held.values[slot] for slot in node.inputs])
            with node.modes.entered():
                if seeds.start(*kind_of(node.func), args, kwargs) is not None:
                    return True
            seeds.follow(args, [held.values[slot] for slot in node.outputs])
    return False


def _arguments(node: Node, tensors: list[Any]) -> tuple[list[Tree], dict[str, Tree]]:
    return [tree.build(a, tensors) for a in node.args], {k: tree.build(v, tensors) for k, v in node.kwargs.items()}


def _drops(node: Node) -> bool:
    return bool(node.draws) and node.kind is OP and ("dropout" in node.name or node.name == _ATTENTION)


def _without_dropout(node: Node, tensors: list[Tensor]) -> Tree:
    if node.name != _ATTENTION:
        return tensors[0]
    args, kwargs = _arguments(node, tensors)
    if len(args) > _DROPOUT_P:
        return node.func(*args[:_DROPOUT_P], 0.0, *args[_DROPOUT_P + 1 :], **kwargs)
    return node.func(*args, **kwargs | {"dropout_p": 0.0})


def _shared(held: Held, has_dropout: bool) -> ShareReport | None:
    """None if the ops do not run, as when a recorded size came from a value that dropout had changed."""
    tape, ends = held.tape, dict[End, None]()
    values = held.state.externals | held.state.copies(held.state.origins)
    last_use = {slot: node.index for node in tape.nodes for slot in (*node.outputs, *node.inputs)}

    def compute(node: Node, tensors: list[Tensor]) -> list[Tensor]:
        with node.modes.entered():
            result = _without_dropout(node, tensors) if _drops(node) and not has_dropout else node.call(tensors)
        found = local.sharing.batch.tally.ends
        ends.update(dict.fromkeys(end._replace(source=node.source) for end in found))
        found.clear()
        return tree.flatten(result)[1]

    def call(*_: Tensor) -> None:
        for node in tape.nodes:
            if node.kind in (OP, FUNCTION, BOUNDARY):
                tensors = [values[slot] for slot in node.inputs]
                values.update(
                    zip(node.outputs, tensors if node.kind is BOUNDARY else compute(node, tensors), strict=False)
                )
            for slot in (*node.inputs, *node.outputs):
                if last_use[slot] == node.index:
                    values.pop(slot, None)

    shared: Any = share(call)
    starts = {draw.generator: draw.before for node in reversed(tape.nodes) for draw in reversed(node.draws)}
    with RandomState(starts).replayed():
        for generator, state in starts.items():
            generator.set_state(state)
        try:
            shared(*[values[slot] for slot in tape.arguments.inputs])
        except (GraphSurgeonError, RuntimeError, IndexError):
            return None
    shared.gs_report.ends = list(ends)
    return shared.gs_report
