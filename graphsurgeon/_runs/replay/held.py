"""What a run holds, and whether each value is still as it was recorded."""

import copy
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._base.mappings import Mappings
from graphsurgeon._base.seals import Seal
from graphsurgeon._graphs.autograd.history import HistoryCheck
from graphsurgeon._graphs.kernels.audit import Kernels
from graphsurgeon._graphs.kernels.cost import Cost
from graphsurgeon._graphs.kernels.snapshots import Snapshot, snapshots_in
from graphsurgeon._graphs.tape.changes import NodeChanges
from graphsurgeon._graphs.tape.tape import FUNCTION, Meta, Tape
from graphsurgeon._runs.capture.record import Recording
from graphsurgeon._runs.capture.saved_state import SavedState
from graphsurgeon._runs.replay.stale import Watch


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
    seal: Seal = field(default_factory=Seal)  # On the values that the user may have. Reruns share it.

    @classmethod
    def of(cls, recording: Recording) -> "Held":
        tape, values = recording.tape, recording.values
        differentiable = [value is not None and value.requires_grad for value in values]
        versions = _torch.versions(values)
        held = cls(
            tape, recording.state, values, versions, differentiable, tape.metas, recording.results, recording.applied
        )
        held.hidden_reads = recording.hidden_reads
        held._seal_recorded()
        return held

    def _seal_recorded(self) -> None:
        """The user's code has seen every value, and may have kept any."""
        tape, mappings = self.tape, Mappings()
        self.hand_out(range(len(self.values)))
        escaped = [slot for node in tape.nodes if node.name == "data" for slot in node.outputs]
        escaped += [slot for slot in tape.hooked if (value := self.values[slot]) is not None and value.is_inference()]
        with _torch.no_function_modes():
            for slot in [slot for n in tape.nodes if n.kind is FUNCTION for slot in (*n.inputs, *n.outputs)]:
                value = self.values[slot]
                if value is not None and _torch.has_plain_memory(value):
                    escaped += [slot] if mappings.is_foreign(value, value.untyped_storage()) else []
        for value in self._own(escaped):
            self.seal.suspect(value)

    def _own(self, slots: Iterable[int]) -> list[Tensor]:
        """The values that are no externals, or views of them: those have watches."""
        values, storages, external = self.values, self.tape.storages, self.tape.external_storages
        changed = {slot for index in self.changes for slot in self.tape.nodes[index].outputs}
        own = [slot for slot in slots if storages[slot] not in external or slot in changed]
        return [value for slot in own if (value := values[slot]) is not None]

    def hand_out(self, slots: Iterable[int]) -> None:
        """The user is getting these values themselves."""
        self.seal.add_new(self._own(slots))

    def count_writes(self, watches: Sequence[Watch]) -> None:
        """Give up what the seal shows to be written. Autograd learns of it too, as reruns share its saved tensors."""
        for slot, value in enumerate(self.values):
            if value is None or any(watch.seal.covers(value) for watch in watches):
                continue  # A write to the user's own tensor makes the run stale instead.
            if self.has(slot) and self.seal.happened_to(value):
                self.versions[slot] = -1
                if not value.is_inference():
                    torch.autograd.graph.increment_version(value)
        self.spoil(self.shared_snapshots())

    def spoil(self, snapshots: list[Snapshot]) -> None:
        """Give up those that the seal shows to be written."""
        for snapshot in snapshots:
            if self.seal.happened_to(snapshot.tensor):
                snapshot.version = -1

    def shared_snapshots(self) -> list[Snapshot]:
        """The kernels' results that are no copies, so that the user may write to them."""
        kept = [kernel.snapshot for kernels in self.results.values() for kernel in kernels.kernels]
        return [snapshot for each in kept for snapshot in snapshots_in(each) if snapshot.names and snapshot.is_intact]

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
