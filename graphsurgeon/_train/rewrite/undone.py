"""Calls that only find something out, and then are undone. They run the user's Python once more."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, fx

from graphsurgeon._base import _torch, tree
from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._base.modes import Modes, current_modes
from graphsurgeon._base.tracing import local
from graphsurgeon._base.tree import Tree
from graphsurgeon._edit.edits.editor import place_of_op
from graphsurgeon._edit.edits.rules import Rule
from graphsurgeon._edit.edits.undo import Trial
from graphsurgeon._graphs.tape.fx_view import FxBuilder
from graphsurgeon._graphs.tape.report import COMPUTED, RunReport
from graphsurgeon._graphs.tape.sites import Sites
from graphsurgeon._graphs.tape.tape import Place
from graphsurgeon._runs.capture.builder import Escaped
from graphsurgeon._runs.capture.record import Recording

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@contextmanager
def undone(fn: Callable[..., Tree], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[Trial]:
    """A trial that no trace, edit or mode around it sees."""
    around = local.recorder, local.editors, local.following
    with _torch.without_modes():
        try:
            local.recorder, local.editors, local.following = None, (), None
            with Trial(fn, args, kwargs) as trial:
                yield trial
        finally:
            local.recorder, local.editors, local.following = around


def _recorded(fn: Callable[..., Tree], arguments: Arguments, call: Callable[..., Tree] | None = None) -> Recording:
    """`call` may stand for `fn`. It raises `Escaped` before anything that cannot be undone."""
    with undone(fn, *arguments) as trial:
        return trial.record(is_undone=True, call=call)


def find_places(rules: Iterable[Rule], places: dict[Rule, Place], fn: Callable[..., Tree], given: Arguments) -> None:
    """Add those of the rules for fx names, which are the names in a recording of the unedited call."""
    if missing := [rule for rule in rules if rule.role == "node" and rule not in places]:
        try:
            tape = _recorded(fn, given).tape
        except Escaped as reason:
            raise GraphSurgeonError(f"Cannot find `{missing[0].label}`: {reason}. Name a module or an op.") from None
        places.update({rule: place_of_op(tape, Sites(tape, fn).one(rule.label).node) for rule in missing})


class Example:
    """Arguments like those of a call, which keep none of its floating values alive.

    Ids and masks steer the call, so they are kept. Any numbers will do for the rest.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._modes = Modes(*current_modes())._replace(saved_hooks=None)
        self._template, tensors = tree.flatten((args, kwargs))
        with _torch.no_function_modes():
            self._kept = [
                (t.shape, t.dtype, t.device, t.requires_grad) if t.is_floating_point() and _torch.is_dense(t) else t
                for t in tensors
            ]

    def graph_module(self, fn: Callable[..., Tree], call: Callable[..., Tree] | None = None) -> fx.GraphModule:
        """That of a call on such arguments. It may raise `Escaped`."""
        with self._modes.entered():
            tensors = [
                t if isinstance(t, Tensor) else torch.ones(t[0], dtype=t[1], device=t[2], requires_grad=t[3])
                for t in self._kept
            ]
            recording = _recorded(fn, tree.build(self._template, tensors), call)
            tape = recording.tape
            builder = FxBuilder(tape, recording.state.externals, tape.metas, RunReport(tape, {}, COMPUTED, (), {}))
            return builder.add_whole_call(Sites(tape, fn), {}).module()

    def graph(self, fn: Callable[..., Tree]) -> tuple[fx.Graph, bool]:
        """For a report's `_original`."""
        try:
            return self.graph_module(fn).graph, False
        except Escaped as reason:
            raise GraphSurgeonError(f"gs.draw needs a graph of the original call, and {reason}.") from None
