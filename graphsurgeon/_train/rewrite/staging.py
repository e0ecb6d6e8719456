"""From a stretch of a followed call to a flow, in which the user's names stand for its modules and tensors."""

import functools
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx

from graphsurgeon._base import _torch, tree
from graphsurgeon._base.patching import collector_paused
from graphsurgeon._base.tracing import local
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.autograd.timeline import Scope
from graphsurgeon._graphs.tape.names import ModuleNames, names_in, parameter_name
from graphsurgeon._graphs.tape.tape import OPERATORS
from graphsurgeon._runs.capture.builder import Escaped
from graphsurgeon._runs.capture.record import record
from graphsurgeon._train.follow.endings import Ending
from graphsurgeon._train.follow.paths import DeferredOp, play
from graphsurgeon._train.follow.stretch import Stretch
from graphsurgeon._train.rewrite.emit import graph_of
from graphsurgeon._train.rewrite.flow import Flow
from graphsurgeon._train.rewrite.runtime.call_report import Reports


@dataclass(eq=False)
class Call:
    """One followed call, and what has served it so far."""

    fn: Callable[..., Tree]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    reports: Reports = field(default_factory=Reports)
    finder: Any = None  # Of the sites that the rewrite was given.

    @functools.cached_property
    def names(self) -> ModuleNames:
        return names_in(self.fn, self.args, self.kwargs)

    def argument_names(self) -> dict[int, str]:
        """How to spell each tensor among the arguments, by its id."""
        flatten = tree.Flattener()
        given = [*((parameter_name(self.fn, i), value) for i, value in enumerate(self.args)), *self.kwargs.items()]
        leaves = [pair for name, value in given for pair in tree.walk(flatten(value), name)]
        return {id(flatten.leaves[ref]): name for name, ref in reversed(leaves) if type(ref) is tree.Ref}

    def ordered(self, stretch: Stretch, held: tuple[int, ...], ending: Ending) -> tuple[int, ...]:
        """The slots that the call returns come first, in that order."""
        returned = (stretch.slot_of(tensor) for tensor in tree.flatten(ending.returned)[1])
        return tuple(dict.fromkeys([*(slot for slot in returned if slot in held), *held]))


@contextmanager
def building(stretch: Stretch) -> Iterator[None]:
    """For a block that makes a program of a stretch. No trace or mode around it sees that."""
    recorder, local.recorder = local.recorder, None
    try:
        with collector_paused(), _torch.without_modes(), stretch.ops[0].modes.entered():
            yield
    finally:
        local.recorder = recorder


class StretchFlow(Flow):
    """Its inputs are the stretch's, and its outputs are the tensors that are held."""

    def __init__(self, stretch: Stretch, held: Collection[int], call: Call, owns_weights: bool = False) -> None:
        """A flow that `owns_weights` has the named tensors as externals, and takes only the other inputs."""
        names, arguments = call.names, call.argument_names()
        is_owned = [owns_weights and id(t) in names.tensors and id(t) not in arguments for t in stretch.inputs]
        self.taken = [i for i, owned in enumerate(is_owned) if not owned]  # Which of the stretch's inputs it takes.
        self.slots: dict[int, int] = {}  # The flow's, for each result of the stretch.
        ends: list[tuple[DeferredOp, int]] = []

        def after(op: DeferredOp, values: dict[int, Tensor]) -> None:
            builder = local.recorder.builder
            ends.append((op, len(builder.tape.nodes)))
            given = (*op.made, *(item for item in op.items if type(item) is int and item >= 0))
            self.slots.update((slot, builder.slot_of[id(values[slot])]) for slot in given)

        def program(*given: Tensor) -> list[Tensor]:
            values = stretch.input_values() | {-1 - i: tensor for i, tensor in zip(self.taken, given, strict=True)}
            play(stretch.ops, values, set(held), lambda op: after(op, values))
            return [values[slot] for slot in held]

        recording = record(lambda: None, tuple(stretch.inputs[i] for i in self.taken), {}, is_undone=True, call=program)
        tape = recording.tape
        if tape.escape is not None:
            raise Escaped(tape.escape)
        tape.names, start = names, 1
        for op, end in ends:
            _locate(op, tape.nodes[start:end], names)
            start = end
        tape.arguments.source = tape.result.source = stretch.ops[-1].where.source
        super().__init__(tape, recording.values, recording.results)
        self.externals = dict(recording.state.externals) if owns_weights else {}
        tensors = {slot: stretch.inputs[i] for slot, i in zip(self.inputs, self.taken, strict=True)} | self.externals
        for slot, tensor in tensors.items():
            if id(tensor) in arguments:
                self.arguments[slot] = arguments[id(tensor)]
            elif id(tensor) in names.tensors:
                tape.labels[slot] = names.tensors[id(tensor)]
        self.slots = {own: self.real[slot] for own, slot in self.slots.items()}

    def picture(self) -> Callable[[], tuple[fx.Graph, bool]]:
        """A function that gives the graph as it is now, and holds none of the call's values."""
        bare = self.fork()
        bare.values, bare.results = [], {}
        return lambda: (graph_of(bare).graph, True)


def _locate(op: DeferredOp, nodes: list[Any], names: ModuleNames) -> None:
    scope = None
    for module, number in op.where.calls:
        if module not in names:
            names.add(type(module).__name__, module)
        scope = Scope(scope, names.path(module), type(module).__name__, number)
    for node in nodes:
        node.scope, node.module = scope, op.where.calls[-1][0] if scope else None
        node.is_operator = op.where.is_operator and node.name in OPERATORS
