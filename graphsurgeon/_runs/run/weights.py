"""Changes to weights and buffers. A weight has no node: its slot is given another tensor before anything runs."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor

from graphsurgeon._base import _torch, tree
from graphsurgeon._base._torch.module_tables import tables_of
from graphsurgeon._base.errors import GraphSurgeonError, Inexact, user_line
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.autograd.history import HistoryCheck
from graphsurgeon._graphs.tape.changes import Change, Changes, Parsed
from graphsurgeon._graphs.tape.sites import WEIGHT
from graphsurgeon._graphs.tape.tape import Tape
from graphsurgeon._runs.capture.saved_state import SavedState
from graphsurgeon._runs.replay.held import Held


def weight_changes(changes: Changes) -> dict[str, tuple[Change, ...]]:
    """By the weight's name."""
    return {place.owner: chain for place, chain in changes.items() if place.role == WEIGHT}


def as_seen(state: SavedState, slot: int) -> Tensor:
    """An external tensor as it was when the call began."""
    return state.copies([slot])[slot] if slot in state.origins else state.externals[slot]


def changed(tape: Tape, state: SavedState, name: str, chain: tuple[Change, ...]) -> tuple[Tensor, Tensor]:
    """The user's own weight of this name, and what the changes make of it."""
    slot = next((slot for slot, label in tape.labels.items() if label == name), None)
    if slot is not None:
        own, new = state.externals[slot], as_seen(state, slot)
    else:  # Only the branch that a fallback took uses it.
        held = (t for module in state.modules for t in (*module.parameters.values(), *module.buffers.values()))
        found = next((t for t in held if t is not None and tape.names.tensors.get(id(t)) == name), None)
        if found is None:
            raise GraphSurgeonError(f"Cannot change `{name}`: the traced call did not reach it. Trace this call anew.")
        own = new = found
    with tape.modes.entered():
        for change in chain:
            new = change(new)
    if _torch.is_dense(new) and _torch.is_dense(own) and new.shape == own.shape and new.stride() != own.stride():
        with torch.enable_grad():  # The tape does not note what the code read of a parameter's layout.
            new = torch.empty_like(own).copy_(new)
    return own, new


def new_weights(tape: Tape, state: SavedState, held: Held, changes: Changes, new: Parsed) -> dict[int, Tensor]:
    """By slot of `held`: the weights that `new` changes, and those whose function's history was freed since."""
    found, fresh = {}, {target.label for target, _, _ in new if target.is_weight}
    chains = weight_changes(changes)
    for slot, name in held.tape.labels.items() if chains else ():
        if name not in chains or not (name in fresh or _is_spent(held.values[slot], chains[name])):
            continue
        if slot in held.hidden_reads:
            raise Inexact(f"a custom Function uses `{name}` without receiving it")
        if slot in held.tape.aliases.group_of or any(slot in node.writes for node in held.tape.nodes):
            raise Inexact(f"the call writes to `{name}`")
        found[slot] = tensor = changed(tape, state, name, chains[name])[1]
        if type(tensor) not in (Tensor, torch.nn.Parameter) or not _torch.is_dense(tensor):
            raise Inexact(f"`{name}` is changed to a tensor subclass, or to a sparse or nested tensor")
        if tensor.shape != held.metas[slot].shape:
            raise Inexact(f"`{name}` has another shape, which the code may read")
    return found


def _is_spent(value: Tensor | None, chain: tuple[Change, ...]) -> bool:
    if value is None or not value.requires_grad or all(change.function is None for change in chain):
        return False
    return not HistoryCheck([_torch.history_of(t) for change in chain for t in change.tensors]).intact(value)


class _Unreplaced(_torch.KernelMode):
    """Stops code that holds on to a changed weight where neither its module nor the recorder can replace it."""

    def __init__(self, names: dict[int, str]) -> None:
        self._names = names

    def __torch_dispatch__(
        self, op: _torch.OpOverload, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Tree:
        for tensor in tree.flatten((args, kwargs))[1]:
            if id(tensor) in self._names:
                raise GraphSurgeonError(
                    f"Cannot change `{self._names[id(tensor)]}`: {user_line()} uses it out of the recorder's sight, "
                    "and not through its module. Pass it as an argument there, or write to it and trace again."
                )
        return op(*args, **(kwargs or {}))


@contextmanager
def swapped(state: SavedState, names: dict[int, str], stand_ins: dict[int, Tensor]) -> Iterator[None]:
    """For one block, modules hold the stand-ins of the parameters that `names` has, by id."""
    with ExitStack() as stack:
        for module in state.modules if names else ():
            table = tables_of(module.module)[0]
            for key, parameter in list(table.items()):
                if id(parameter) in names:
                    stack.callback(table.__setitem__, key, parameter)
                    table[key] = stand_ins[id(parameter)]
        if names:
            stack.enter_context(_Unreplaced(names))
        yield
