"""A dry run: record a call, note what it assigns to Python state, and then undo all of it."""

import operator
import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from graphsurgeon import _torch
from graphsurgeon._base import tree
from graphsurgeon._base.patching import is_patched
from graphsurgeon._base.tracing import local
from graphsurgeon._capture.boundaries import Boundaries, Changes
from graphsurgeon._capture.builder import Escaped
from graphsurgeon._capture.record import Recording, record
from graphsurgeon._errors import Inexact
from graphsurgeon._rewrite.runtime.python_state import PythonState, Spot, fill, peek, poke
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
    template: Any
    returned: list[tuple[tree.Path, int]]  # Where the result holds one of the arguments' containers.
    node: Node

    def apply(self, output: Any, tensors: Sequence[Tensor], containers: list[Any]) -> Any:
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


def containers_of(args: Any, kwargs: dict[str, Any]) -> list[Any]:
    value = (args, tuple(kwargs.values()))
    return [container for _, container in tree.containers(value, tree.flatten(value)[0])]


@dataclass(eq=False)
class DryRun:
    fn: Any
    recording: Recording
    state: PythonState
    effects: Effects | None
    arguments: list[Tensor]  # The caller's own, for which the run had stand-ins.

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
    def __init__(self, reason: str, state: PythonState) -> None:
        super().__init__(reason)
        self.state = state


def dry_run(
    fn: Any,
    call: Callable[..., Any],
    roots: Sequence[Any],
    args: Any,
    kwargs: dict[str, Any],
    changes: Changes | None = None,
) -> DryRun:
    """Record `call`, which stands for `fn`. `roots` lead to whatever else it can reach."""
    flatten = tree.Flattener()
    flatten((args, kwargs))
    roots = [fn, *roots, *flatten.skipped]
    dry = _attempt(fn, call, PythonState(roots), args, kwargs, changes)
    unseen = [state.module for state in dry.recording.state.modules if id(state.module) not in dry.state.objects]
    if unseen:  # Only running it showed these modules.
        dry = _attempt(fn, call, PythonState([*roots, *unseen]), args, kwargs, changes)
    if (reason := _obstacle(dry)) is not None:
        raise Unrecordable(reason, dry.state)
    return dry


def _attempt(fn: Any, call: Any, state: PythonState, args: Any, kwargs: dict[str, Any], changes: Any) -> DryRun:
    template, tensors = tree.flatten((args, kwargs))
    # Rolling back restores a tensor's contents, but not the history that a write in place gives it.
    with torch.enable_grad():
        args, kwargs = tree.build(template, [_stand_in(tensor) for tensor in tensors])
    found: list[Effects | None] = []

    def run(boundaries: Boundaries, args: Any, kwargs: dict[str, Any]) -> Any:
        containers = containers_of(args, kwargs)
        before = [tree.children(container) for container in containers]
        output = call(*args, **kwargs)
        found.append(_effects(boundaries, state, containers, before, output))
        return output

    outer_editors, local.editors = local.editors, ()
    try:
        recording = record(fn, args, kwargs, changes, dry=run)
        try:
            recording.roll_back()
        except KeyboardInterrupt:  # Finish, or the dry run's writes would stay.
            recording.roll_back()
            raise
    except Escaped as reason:
        traceback.clear_frames(
            reason.__traceback__
        )  # An unfinished `checkpoint` keeps its hooks on until its frame goes.
        raise Unrecordable(str(reason), state) from None
    finally:
        local.editors = outer_editors
        state.restore()
        state.accept()
        torch.clear_autocast_cache()
    return DryRun(fn, recording, state, found[0], tensors)


def _stand_in(tensor: Tensor) -> Tensor:
    if _torch.is_leaf(tensor):
        return tensor if tensor.requires_grad or type(tensor) is not Tensor or vars(tensor) else tensor.detach()
    clone = tensor.clone()
    return (
        clone if clone.is_nested or clone.layout is not torch.strided or clone.stride() == tensor.stride() else tensor
    )


def _effects(
    boundaries: Boundaries, state: PythonState, containers: list[Any], before: list[dict[Any, Any]], output: Any
) -> Effects | None:
    spots, sequences = state.changes()
    spots = [(spot, old) for spot, old in spots if not is_patched(*spot)]  # Those are ours, not the call's.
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
    objects = [value for value in state.objects.values() if not isinstance(value, (Tensor, tuple))]
    flatten = tree.Flattener()
    flatten.keep_whole([*containers, *objects])
    new_values = [peek(*spot) for spot, _ in spots], [list(now) for now, _ in sequences], [after[n] for n in filled]
    template = flatten(new_values)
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
    if tape.seeded_at is not None:
        return f"the random generator is seeded at or before {tape.seeded_at}"
    for node in tape.nodes:
        constants = [part for arg in (*node.args, *node.kwargs.values()) for _, part in tree.walk(arg)]
        if any(isinstance(part, np.ndarray) for part in constants):
            return f"{tape.locate(node)} makes a tensor from a NumPy array"
        if any(isinstance(part, torch.Generator) and id(part) not in dry.state.objects for part in constants):
            return f"{tape.locate(node)} draws from a generator that the call makes or is given"
        if any(tape.storages[slot] in dry.recording.literals for slot in node.inputs):
            return f"{tape.locate(node)} uses a tensor from `torch.from_numpy` or `torch.Tensor(...)`"
    return None
