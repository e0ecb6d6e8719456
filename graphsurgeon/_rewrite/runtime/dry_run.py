"""A dry run: record a call, note what it assigns to Python state, and then undo all of it."""

import operator
import threading
import traceback
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from graphsurgeon import _torch
from graphsurgeon._base import tree
from graphsurgeon._base.modes import Modes, current_modes
from graphsurgeon._base.tracing import local
from graphsurgeon._base.tree import Template, Tree
from graphsurgeon._capture.boundaries import Boundaries
from graphsurgeon._capture.builder import Escaped
from graphsurgeon._capture.record import Recording, record
from graphsurgeon._errors import Inexact
from graphsurgeon._guards.kinds import CACHE, NUMPY_GENERATOR
from graphsurgeon._guards.observer import Observer
from graphsurgeon._guards.reach import StateFinder
from graphsurgeon._guards.state import PythonState, Spot, fill, items_of, peek, poke
from graphsurgeon._tape.changes import Changes
from graphsurgeon._tape.fx_view import FxBuilder
from graphsurgeon._tape.report import COMPUTED, Report
from graphsurgeon._tape.sites import Sites
from graphsurgeon._tape.tape import Node, Place, Tape


@dataclass(eq=False)
class Effects:
    """What a call assigns besides its result: attributes, closed-over variables, and its arguments' containers.

    The leaves of `template` are the arguments' containers, then `objects`, then the tensors that cross `node`.
    """

    spots: list[Spot]
    sequences: list[Any]
    arguments: list[int]  # The containers that it fills, by their number.
    container_count: int
    objects: list[Any]
    template: Template
    returned: list[tuple[tree.Path, int]]  # Where the result holds one of the arguments' containers.
    node: Node

    def apply(self, output: Tree, tensors: Sequence[Tensor], containers: list[Any]) -> Tree:
        spots, sequences, arguments = tree.build(
            self.template, [*containers[: self.container_count], *self.objects, *tensors]
        )
        for spot, value in zip(self.spots, spots, strict=True):
            poke(*spot, value)
        for sequence, items in zip(self.sequences, sequences, strict=True):
            fill(sequence, items)
        for number, children in zip(self.arguments, arguments, strict=True):
            tree.refill(containers[number], children)
        for path, number in self.returned:
            output = tree.edit_at(output, path, lambda _, number=number: containers[number])  # type: ignore[misc]
        return output


def containers_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    value = (args, tuple(kwargs.values()))
    return [container for _, container in tree.containers(value, tree.flatten(value)[0])]


@dataclass(eq=False)
class DryRun:
    """A call that was recorded and then undone, with the Python state that it could read and what it assigned."""

    fn: Callable[..., Tree]
    recording: Recording
    state: PythonState
    effects: Effects | None
    arguments: list[Tensor]  # The caller's own, for which the run had stand-ins.
    entered: list[tuple[Any, dict[str, Any]]]  # The code and the globals of each function that ran.

    @property
    def tape(self) -> Tape:
        return self.recording.tape

    @cached_property
    def sites(self) -> Sites:
        return Sites(self.tape, self.fn)

    def outline(self) -> Callable[[], fx.Graph]:
        """A function that gives the call's graph to look at. It holds none of the call's values."""
        tape, sites, nothing = self.tape, self.sites, torch.empty(0)
        externals, report = dict.fromkeys(tape.externals, nothing), Report(tape, {}, COMPUTED, (), {})
        return lambda: FxBuilder(tape, externals, tape.metas, report).add_whole_call(sites, {}).graph


class Unrecordable(Inexact):
    """No graph can stand for the call. Unless it `escapes` the recorder, only guards are lacking."""

    def __init__(self, reason: str, state: PythonState, escapes: bool = False) -> None:
        super().__init__(reason)
        self.state, self.escapes = state, escapes


def dry_run(
    fn: Callable[..., Tree],
    call: Callable[..., Tree],
    roots: Sequence[object],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    changes: Changes | None = None,
) -> DryRun:
    """Record `call`, which stands for `fn`. `roots` lead to whatever else it can reach."""
    flatten = tree.Flattener()
    template = flatten((args, kwargs))
    roots = [fn, *roots, *flatten.skipped, *_classes_in(template), *(vars(t) for t in flatten.leaves if vars(t))]
    dry, moved = _attempt(fn, call, roots, template, flatten.leaves, changes)
    if set(moved) == {CACHE}:
        dry, moved = _attempt(fn, call, roots, template, flatten.leaves, changes)
    if moved:
        verb = "draws from" if moved[0] == NUMPY_GENERATOR else "changes"
        raise Unrecordable(f"the call at {dry.tape.result.source} {verb} {moved[0]}", dry.state)
    if (reason := _obstacle(dry)) is not None:
        raise Unrecordable(reason, dry.state)
    return dry


def _classes_in(template: Template) -> list[type]:
    is_box = type(template) is tree.Box
    return [template.cls, *(cls for item in template.items for cls in _classes_in(item))] if is_box else []


def _attempt(
    fn: Callable[..., Tree],
    call: Callable[..., Tree],
    roots: list[Any],
    template: Template,
    tensors: list[Tensor],
    changes: Changes | None,
) -> tuple[DryRun, list[str]]:
    """Also gives what the call changed that no assignment can repeat."""
    # Rolling back restores a tensor's contents, but not the history that a write in place gives it.
    with torch.enable_grad():
        args, kwargs = tree.build(template, [_stand_in(tensor) for tensor in tensors])
    reach, found, moved = StateFinder(), list[Effects | None](), []
    reach.add(roots, "an argument or a closed-over value")
    state = reach.state

    def run(boundaries: Boundaries, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        containers, modes = containers_of(args, kwargs), current_modes(attention=True)
        before = [tree.children(container) for container in containers]
        with Observer(reach, boundaries.builder).watching():
            output = call(*args, **kwargs)
        if current_modes(attention=True) != modes:
            boundaries.builder.escape("leaves the grad mode, the default dtype or a backend flag changed")
        found.append(_effects(boundaries, state, containers, before, output))
        return output

    outer, modes = (local.editors, local.reach), Modes(*current_modes())
    local.editors, local.reach = (), reach
    try:
        recording = record(fn, args, kwargs, changes, dry=run)
        # With no other thread, whatever moved Python's or NumPy's generator was the call.
        recording.tape.host_randomness &= threading.active_count() == 1
        try:
            recording.roll_back(own_draws=True)
        except KeyboardInterrupt:  # Finish, or the dry run's writes would stay.
            recording.roll_back(own_draws=True)
            raise
    except Escaped as reason:
        traceback.clear_frames(reason.__traceback__)  # An unfinished `checkpoint` keeps its hooks until its frame goes.
        raise Unrecordable(str(reason), state, escapes=reach.problem is None) from None
    finally:
        local.editors, local.reach = outer
        modes.put_back()
        moved += state.moved_probes()
        state.restore()
        state.forget(moved)
        state.accept()
        torch.clear_autocast_cache()
    entered = [(code, namespace) for (code, _), namespace in reach.entered.items()]
    return DryRun(fn, recording, state, found[0], tensors, entered), [probe.label for probe in moved]


def _stand_in(tensor: Tensor) -> Tensor:
    if _torch.is_leaf(tensor):
        return tensor if tensor.requires_grad or type(tensor) is not Tensor or vars(tensor) else tensor.detach()
    clone = tensor.clone()
    return (
        clone if clone.is_nested or clone.layout is not torch.strided or clone.stride() == tensor.stride() else tensor
    )


def _effects(
    boundaries: Boundaries, state: PythonState, containers: list[Any], before: list[dict[Any, Any]], output: Tree
) -> Effects | None:
    spots, sequences = state.changes()
    after = [tree.children(container) for container in containers]
    filled = [
        number
        for number, (old, new) in enumerate(zip(before, after, strict=True))
        if list(old) != list(new) or not all(map(operator.is_, old.values(), new.values()))
    ]
    numbers = {id(container): number for number, container in enumerate(containers)}
    returned: list[tuple[tree.Path, int]] = []
    for path, container in tree.containers(output, tree.flatten(output)[0]):
        if id(container) in numbers and not any(path[: len(outer)] == outer for outer, _ in returned):
            returned.append((path, numbers[id(container)]))
    if not (spots or sequences or filled or returned):
        return None
    objects = [value for value in state.objects.values() if not tree.is_a(value, (Tensor, tuple))]
    flatten = tree.Flattener()
    flatten.keep_whole([*containers, *objects])
    new_values = [peek(*spot) for spot, _ in spots], [items_of(now) for now, _ in sequences], [after[n] for n in filled]
    template = flatten(new_values)
    for part in flatten.skipped:
        if isinstance(part, (Iterator, np.ndarray, set, bytearray)) or boundaries.builder.is_held_by(part):
            boundaries.builder.escape(f"keeps a new {type(part).__name__}, which a graph cannot make again")
    boundaries.cross(tuple(flatten.leaves[len(containers) + len(objects) :]), Place("effects"), [])
    node = boundaries.builder.tape.nodes[-1]
    return Effects(
        [spot for spot, _ in spots],
        [now for now, _ in sequences],
        filled,
        len(containers),
        objects,
        template,
        returned,
        node,
    )


def _obstacle(dry: DryRun) -> str | None:
    """What a rerun could take as recorded, but a graph that serves later calls cannot."""
    tape = dry.tape
    if tape.escape is not None:
        return tape.escape
    if tape.host_randomness:
        return "the call draws from Python's or NumPy's random generator"
    for node in tape.nodes:
        constants = [part for arg in (*node.args, *node.kwargs.values()) for _, part in tree.walk(arg)]
        if any(isinstance(part, np.ndarray) for part in constants):
            return f"{tape.locate(node)} makes a tensor from a NumPy array. Convert it outside of the call"
        if any(isinstance(part, torch.Generator) and id(part) not in dry.state.objects for part in constants):
            return f"{tape.locate(node)} draws from a generator that the call makes or is given"
        if any(tape.storages[slot] in dry.recording.literals for slot in node.inputs):
            return f"{tape.locate(node)} uses a tensor from `torch.from_numpy` or `torch.Tensor(...)`"
    return None
