"""Make one real call and record it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from graphsurgeon._base import _torch, tree
from graphsurgeon._base.equality import same_contents
from graphsurgeon._base.interrupts import interruptible
from graphsurgeon._base.patching import collector_paused
from graphsurgeon._base.randomness import RandomState, same_state
from graphsurgeon._base.tracing import make_ordinary
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.autograd.timeline import Timeline
from graphsurgeon._graphs.kernels.audit import Kernels
from graphsurgeon._graphs.tape.changes import Changes, NodeChanges
from graphsurgeon._graphs.tape.tape import FUNCTION, Place, Tape
from graphsurgeon._runs.capture.boundaries import Boundaries
from graphsurgeon._runs.capture.builder import Builder, Escaped
from graphsurgeon._runs.capture.geometry import geometry_of
from graphsurgeon._runs.capture.patches import recording_with
from graphsurgeon._runs.capture.recorder import Recorder
from graphsurgeon._runs.capture.saved_state import SavedState


@dataclass(eq=False)
class Recording:
    """All that one recorded call left: its tape, its output and values, and the state to undo it with."""

    tape: Tape
    output: Tree
    values: list[Tensor | None]  # By slot. None where the recorded tensor may yet be written behind our back.
    results: dict[int, Kernels]  # By node.
    state: SavedState
    touched: frozenset[int]  # The user's storages that the call wrote, or whose statistics it used.
    hidden_reads: list[int]  # The slots that custom Functions used without receiving them.
    applied: NodeChanges
    caller_random: RandomState | None
    timeline: Timeline

    def roll_back(self, own_draws: bool = False) -> None:
        self.state.roll_back(self.touched, own_draws)


def record(
    fn: Callable[..., Tree],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    changes: Changes | None = None,
    stand_ins: dict[int, Tensor] | None = None,
    caller_random: RandomState | None = None,
    is_undone: bool = False,
    call: Callable[..., Tree] | None = None,
) -> Recording:
    """Call `fn`, with `changes` applied as hooks and with `stand_ins` for some externals. An error undoes the call.

    A call that `is_undone` leaves tensors and generators as they were, and its first escape raises `Escaped`.
    `call` may stand for `fn`, which then only gives the names.
    """
    make_ordinary((args, kwargs))
    builder = Builder(stand_ins or {})
    boundaries = Boundaries(builder, changes or {}, caller_random)
    recorder = Recorder(builder, boundaries)
    builder.state.add_modules(builder.tape.names.add_reached(fn, args, kwargs))
    try:
        try:
            output = _call(recorder, call or fn, args, dict(kwargs), is_undone)
            _check_python_code(recorder, output)
        finally:
            boundaries.close()
        recording = _finished(builder, boundaries, output)
        if is_undone:
            recording.roll_back(own_draws=True)
        return recording
    except BaseException as error:
        builder.state.roll_back(_users_storages(builder), own_draws=is_undone)
        if builder.stopped_by is not None and isinstance(error, Exception):  # TorchScript wraps what passes through it.
            raise Escaped(builder.stopped_by) from None
        raise


def _finished(builder: Builder, boundaries: Boundaries, output: Tree) -> Recording:
    _check_shared_memory(builder)
    _check_seeding(builder)
    return Recording(
        builder.tape,
        output,
        _values_to_hold(builder),
        builder.results,
        builder.state,
        _users_storages(builder),
        list(builder.hidden_reads),
        boundaries.applied,
        boundaries.caller_random,
        builder.timeline,
    )


@interruptible
def _call(
    recorder: Recorder,
    fn: Callable[..., Tree],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    is_undone: bool,
) -> Tree:
    builder, boundaries = recorder.builder, recorder.boundaries
    with collector_paused(), recording_with(recorder), builder, recorder:
        builder.is_undone, builder.serves_reruns = is_undone, not is_undone
        args, kwargs = boundaries.cross((args, kwargs), Place("arguments"), boundaries.undo)
        output = fn(*args, **kwargs)
        output = boundaries.cross(output, Place("result"), [])
        # Arguments that the call filled, such as a cache, hold tags too.
        template, leaves = tree.flatten((args, kwargs))
        tree.swap_leaves((args, kwargs), template, boundaries.reals(leaves), [])
        builder.is_undone = False
    return output


def _users_storages(builder: Builder) -> frozenset[int]:
    """Of the saved storages, those known to be older than the call. Some, as `deepcopy`'s, come from no kernel."""
    state, tape = builder.state, builder.tape
    if not state.before.copies:
        return frozenset()
    tables = [table for module in state.modules for table in (module.attributes, module.parameters, module.buffers)]
    known = [value for table in tables for value in table.values() if isinstance(value, Tensor)]
    known += [state.externals[slot] for slot in (*tape.labels, *(tape.arguments.inputs if tape.nodes else ()))]
    storages = {_torch.storage_id(tensor) for tensor in known if not nn.parameter.is_lazy(tensor)}
    return frozenset(((storages | builder.older) & state.before.copies.keys()) - builder.private)


def _check_seeding(builder: Builder) -> None:
    states = dict(builder.state.random.states)
    for node in builder.tape.nodes:
        for draw in node.draws:
            if not same_state(states[draw.generator], draw.before):
                builder.tape.seeded_at = builder.tape.seeded_at or node.source
            states[draw.generator] = draw.after


def _check_python_code(recorder: Recorder, output: Tree) -> None:
    """Code that runs later, with a value of this call in its closure, would go on using the old value."""
    builder = recorder.builder
    tape, holds_a_value = builder.tape, builder.is_held_by
    for callback, node in recorder.callbacks.items():
        if holds_a_value(callback):
            builder.escape(f"gives `{node.name}` a backward function that closes over a value of the call", node.source)
    flatten = tree.Flattener()
    flatten(output)
    if any(holds_a_value(vars(tensor)) for tensor in flatten.leaves if vars(tensor)):
        builder.escape("returns a tensor that has other tensors as attributes", tape.result.source)
    for part in flatten.skipped:
        if holds_a_value(part) or isinstance(part, Iterator):
            builder.escape(f"returns a {type(part).__name__} whose tensors we cannot take out", tape.result.source)
    for node in tape.nodes if builder.state.random.host_has_drawn() else ():
        if node.kind is FUNCTION:
            builder.escape(f"calls `{node.name}`, which may draw from Python's or NumPy's generator", node.source)


def _check_shared_memory(builder: Builder) -> None:
    tape, origins = builder.tape, builder.state.origins
    for slot, node in builder.hidden_reads.items():
        if tape.storages[slot] in builder.state.before.copies:
            builder.escape(f"calls `{node.name}`, which uses changing state that is not its argument", node.source)
    written = {tape.storages[slot]: node for node in tape.nodes for slot in node.writes}
    for tensor, copy in builder.borrowed:
        if _torch.storage_id(tensor) not in written and not same_contents(tensor.detach(), copy):
            builder.escape("makes a tensor on a NumPy array, and then writes to the array", tape.result.source)
    for slot, value in enumerate(builder.values if written else ()):
        if value.layout is not torch.strided:  # It shares memory with the dense tensors of its values and indices.
            for storage in written.keys() & {tape.storages[slot], *_torch.component_storages(value)}:
                builder.escape("writes to memory that belongs to a sparse or nested tensor", written[storage].source)
    for group in set(tape.aliases.group_of.values()):
        source = tape.nodes[group.writers[0]].source
        if len(group.externals) > 1 and any(builder.values[slot].requires_grad for slot in group.externals):
            builder.escape("writes to memory that several inputs or weights share", source)
        if any(slot not in origins for slot in group.externals):
            builder.escape("writes to a tensor that was made out of the recorder's sight", source)


def _values_to_hold(builder: Builder) -> list[Tensor | None]:
    """The values, but nothing that a later call could overwrite without a trace."""
    tape = builder.tape
    values: list[Any] = list(builder.values)
    if not builder.state.before.copies or tape.escape is not None:
        return values
    for group in set(tape.aliases.group_of.values()):
        if group.externals and not any(values[slot].requires_grad for slot in group.externals):
            for slot in group.slots:
                values[slot] = None  # Rebuilt from the saved contents when needed.
    pinned = {s: builder.state.before.copies[s].clone() for s in builder.statistics if s in builder.state.before.copies}
    for slot, storage in enumerate(tape.storages):
        if storage in pinned and slot not in tape.aliases.group_of and not values[slot].requires_grad:
            values[slot] = geometry_of(values[slot]).on(pinned[storage])
    return values
