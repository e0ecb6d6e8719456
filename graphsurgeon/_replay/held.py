"""What a run holds, and whether each value is still as it was recorded."""

import copy
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from graphsurgeon import _torch
from graphsurgeon._autograd.history import HistoryCheck
from graphsurgeon._capture.record import Recording
from graphsurgeon._capture.state import SavedState
from graphsurgeon._kernels.audit import Kernels
from graphsurgeon._kernels.cost import Cost
from graphsurgeon._replay.stale import Watch
from graphsurgeon._tape.changes import NodeChanges
from graphsurgeon._tape.tape import Meta, Tape


@dataclass(eq=False)
class Held:
    """The tensors of one run, by slot, with what tells whether each can still be reused."""

    tape: Tape
    state: SavedState
    values: list[Tensor | None]  # By slot. A missing value is made again when it is needed.
    versions: list[int]
    differentiable: list[bool]
    metas: list[Meta]
    results: dict[int, Kernels]  # By node: what playback hands back.
    changes: NodeChanges
    costs: dict[int, Sequence[Cost]] = field(default_factory=dict)  # Where shapes differ from the tape's.
    lowered: Any = None  # The run as a graph of kernels, once someone has asked for it.
    pending: Callable[["Held"], None] | None = None  # Fills in the values that a partial rerun holds as rows.
    hidden_reads: Sequence[int] = ()  # The externals that custom Functions used without receiving them.
    weights: dict[int, Watch] = field(default_factory=dict)  # The externals that changes have replaced.

    @classmethod
    def of(cls, recording: Recording) -> "Held":
        tape, values = recording.tape, recording.values
        differentiable = [value is not None and value.requires_grad for value in values]
        versions = _torch.versions(values)
        held = cls(
            tape, recording.state, values, versions, differentiable, tape.metas, recording.results, recording.applied
        )
        held.hidden_reads = recording.hidden_reads
        return held

    def complete(self) -> None:
        """Fill in the values that are pending, if any are."""
        if (pending := self.pending) is not None:
            self.pending = None
            pending(self)

    def fork(self, changes: NodeChanges) -> "Held":
        return replace(
            self,
            values=self.values.copy(),
            versions=self.versions.copy(),
            differentiable=self.differentiable.copy(),
            results=self.results.copy(),
            costs=self.costs.copy(),
            changes=changes,
            lowered=None,
        )

    def replace_weights(self, weights: dict[int, Tensor]) -> None:
        """From here on it is a run of the call with these tensors."""
        self.state = state = copy.copy(self.state)
        state.externals = state.externals | weights
        state.origins = {slot: origin for slot, origin in state.origins.items() if slot not in weights}
        self.weights = self.weights | {slot: Watch({self.tape.labels[slot]: new}) for slot, new in weights.items()}
        for slot, new in weights.items():
            self.values[slot] = new
        self.stamp(list(weights))

    def stamp(self, slots: list[int]) -> None:
        values = [self.values[slot] for slot in slots]
        for slot, value, version in zip(slots, values, _torch.versions(values), strict=True):
            if value is not None:
                self.versions[slot], self.differentiable[slot] = version, value.requires_grad

    def has(self, slot: int) -> bool:
        """Whether the slot's value is here, and the user has not written to it since."""
        value = self.values[slot]
        return (
            value is not None
            and _torch.version(value) == self.versions[slot]
            and value.requires_grad == self.differentiable[slot]
        )

    def history_check(self) -> HistoryCheck:
        """The histories that the user brought along are not ours to rebuild, so the check stops at them."""
        given = [tensor for changes in self.changes.values() for change in changes for tensor in change.tensors]
        given += [self.state.externals[slot] for slot in self.weights]
        # Each of these clones is one step past the node that its external had.
        clones = [clone.grad_fn for clone in self.state.histories.values()]
        return HistoryCheck([*map(_torch.history_of, given), *(c.next_functions[0][0] for c in clones if c)])
