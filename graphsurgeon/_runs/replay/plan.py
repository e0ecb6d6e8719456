"""Planning: which nodes a rerun may have to run.

A slot is *stirred* if it may get a new tensor: it is downstream of a change, or of a node that is *forced* to run.
A node is forced when a value that it made is needed and cannot serve: it is missing, overwritten, or its history was
freed. Forcing stirs more slots, which may need more values, so the two passes repeat until nothing new is forced.
Whether a planned node is then computed, spliced or reused is decided as the values arrive.
"""

from dataclasses import dataclass, field
from typing import NamedTuple

from graphsurgeon._graphs.autograd.history import HistoryCheck
from graphsurgeon._graphs.tape.aliases import AliasGroup
from graphsurgeon._graphs.tape.changes import Touched
from graphsurgeon._graphs.tape.tape import BOUNDARY, GRAD, GUARD, LAYOUT_GUARD, Node
from graphsurgeon._runs.replay.held import Held


class Goal(NamedTuple):
    """All that a plan depends on, besides which of the run's values can serve."""

    wanted: tuple[int, ...]
    end: int  # The values are wanted as they are after this node.
    touched: frozenset[tuple[int, Touched]]
    fresh: frozenset[int] = frozenset()  # The slots that this rerun changes.
    assumed: frozenset[int] = frozenset()
    is_rerun: bool = True  # Otherwise it only reads: guards are known to hold, and histories may be spent.


class Visit(NamedTuple):
    """One step of a plan: a node that may have to run, or a boundary that passes new tensors on."""

    node: Node
    forced: bool
    pairs: list[tuple[int, int]]  # At a boundary: the unchanged slots to pass on.
    changes: bool


@dataclass(eq=False)
class Plan:
    """The nodes that a replay visits to reach a goal, in order, and the slots that it reads, fills and drops."""

    goal: Goal
    history: HistoryCheck | None
    steps: list[Visit] = field(default_factory=list)
    frontier: set[int] = field(default_factory=set)  # The recorded values that it starts from.
    rebuilt: set[AliasGroup] = field(default_factory=set)
    forced_slots: set[int] = field(default_factory=set)
    dirty: bytearray = field(default_factory=bytearray)  # By slot: downstream of a change.
    made: list[int] = field(default_factory=list)  # The slots that its steps may fill.
    dropped: list[int] = field(default_factory=list)  # Stirred slots that it leaves out of date.
    skipped: list[int] = field(default_factory=list)  # Stirred nodes that nothing needs.
    barriers: set[int] = field(default_factory=set)  # Assumed slots that keep their recorded tensor.
    flops_for_each: float | None = None  # Of its nodes, once someone has counted.

    def still_holds(self, held: Held) -> bool:
        return all(map(held.has, self.frontier)) and (self.history is None or self.history.still_holds())


def make_plan(held: Held, goal: Goal) -> Plan:
    return _Planner(held, goal).plan()


class _Planner:
    """Goes forward from the changes and back from the wanted values, until no more nodes are forced to run."""

    def __init__(self, held: Held, goal: Goal) -> None:
        self.held, self.goal, self.tape = held, goal, held.tape
        self.aliases = held.tape.aliases
        self.touched = dict(goal.touched)
        self.history = held.history_check() if goal.is_rerun or self.tape.reads_history else None
        self.rebuilt: set[AliasGroup] = set()
        self.forced_slots = set(goal.fresh)
        self.forced_nodes = {self.tape.producers[slot] for slot in goal.fresh}
        self.assumed_at: dict[int, list[int]] = {}
        for slot in goal.assumed:
            self.assumed_at.setdefault(self.tape.producers[slot], []).append(slot)
        # Without autograd, an assumed value has no history to pass on, so nothing beyond it needs to stir.
        no_autograd = bool(goal.assumed) and not any(node.modes.grad for node in self.tape.nodes)
        self.barriers = {
            slot
            for slot in (goal.assumed - goal.fresh if no_autograd else ())
            if held.has(slot) and not self.aliases.overwritten(slot, self.tape.producers[slot])
        }

    def plan(self) -> Plan:
        self._stir()
        dirty = self.stirred.copy()
        while True:
            before = len(self.forced_slots) + len(self.forced_nodes)
            plan = self._select()
            if before == len(self.forced_slots) + len(self.forced_nodes):
                plan.dirty = dirty
                return plan
            self._stir()

    def _stir(self) -> None:
        tape, touched, forced_nodes, written_by = self.tape, self.touched, self.forced_nodes, self.aliases.written_by
        self.stirred = stirred = bytearray(len(tape.producers))
        self.active: set[int] = set()
        self.stopped: set[int] = set()
        stirred_groups: set[AliasGroup] = set()
        for slot in self.forced_slots:
            stirred[slot] = 1

        for node in tape.nodes[max(0, min(forced_nodes, default=len(tape.nodes))) : self.goal.end + 1]:
            index, outputs = node.index, node.outputs
            if node.kind is BOUNDARY:
                refs, reads = touched.get(index, _UNTOUCHED)
                for ref, slot in enumerate(node.inputs):
                    if stirred[slot] and ref not in refs:
                        stirred[outputs[ref]] = 1
                if reads and any(stirred[node.inputs[ref]] or stirred[outputs[ref]] for ref in refs):
                    for ref in refs:
                        stirred[outputs[ref]] = 1
            elif index in forced_nodes or any([stirred[slot] for slot in node.inputs]):
                self.active.add(index)
                for slot in outputs:
                    stirred[slot] = 1
                for group in written_by.get(index, ()):
                    if group not in stirred_groups:
                        stirred_groups.add(group)
                        for slot in group.slots:
                            stirred[slot] |= tape.producers[slot] < index
            for slot in self.assumed_at.get(index, ()):
                if slot in self.barriers and stirred[slot]:
                    stirred[slot] = 0
                    self.stopped.add(slot)

    def _select(self) -> Plan:
        """Walk back from what is wanted, keeping the stirred nodes that it needs."""
        goal, stirred, written_by = self.goal, self.stirred, self.aliases.written_by
        self.result = plan = Plan(goal, self.history, rebuilt=self.rebuilt, forced_slots=self.forced_slots)
        plan.barriers = self.stopped
        self.needed = needed = bytearray(len(stirred))
        self.last_read: dict[AliasGroup, int] = {}
        for slot in goal.wanted:
            self._need(slot, goal.end + 1, goal.is_rerun)
        unfinished: set[AliasGroup] = set()
        assumed_at = self.assumed_at
        for node in reversed(self.tape.nodes[: goal.end + 1]):
            index = node.index
            for slot in assumed_at.get(index, ()):
                if stirred[slot] or slot in self.stopped:
                    stirred[slot] = 1
                    self._need(slot, index + 1, False)
            if node.kind is BOUNDARY:
                if stirred.find(1, node.outputs.start, node.outputs.stop) >= 0:
                    self._select_boundary(node)
            elif index in self.active or index in self.forced_nodes:
                groups = written_by.get(index, ())
                if (
                    any([needed[slot] or slot in goal.fresh for slot in node.outputs])
                    or any(self.last_read.get(group, -1) > index for group in groups)
                    or (goal.is_rerun and (node.kind is GUARD or node.kind is LAYOUT_GUARD or node.draws))
                ):
                    for slot in node.inputs:
                        self._need(slot, index, node.modes.grad or node.kind is GRAD)
                    plan.steps.append(Visit(node, index in self.forced_nodes, [], index in self.touched))
                    plan.made += node.outputs
                else:
                    plan.skipped.append(index)
                    plan.dropped += node.outputs
                    unfinished.update(groups)
        plan.steps.reverse()
        plan.made += [slot for group in self.rebuilt for slot in group.externals]
        plan.dropped += [slot for group in unfinished for slot in group.slots if slot not in self.stopped]
        return plan

    def _select_boundary(self, node: Node) -> None:
        stirred, needed, plan = self.stirred, self.needed, self.result
        refs, reads = self.touched.get(node.index, _UNTOUCHED)
        pairs = []
        for ref, slot in enumerate(node.outputs):
            if stirred[slot] and ref not in refs:
                if needed[slot]:
                    self._need(node.inputs[ref], None, node.modes.grad)
                    pairs.append((node.inputs[ref], slot))
                (plan.made if needed[slot] else plan.dropped).append(slot)
        if not refs:
            if pairs:
                plan.steps.append(tuple.__new__(Visit, (node, False, pairs, False)))
            return
        changed = [slot for ref in refs if stirred[slot := node.outputs[ref]]]
        changes = any(needed[slot] or slot in self.goal.fresh for slot in changed)
        if changes and reads:
            for ref in refs:
                self._need(node.inputs[ref], node.index, node.modes.grad)
        (plan.made if changes else plan.dropped).extend(changed)
        if pairs or changes:
            plan.steps.append(Visit(node, False, pairs, changes))

    def _need(self, slot: int, reader: int | None, with_history: bool) -> None:
        """Node `reader` needs `slot`. None stands for a boundary, which passes it on without reading it."""
        self.needed[slot] = 1
        group = self.aliases.group_of.get(slot)
        if group is not None and reader is not None:
            self.last_read[group] = max(reader, self.last_read.get(group, -1))
            if group.writers[-1] >= reader:
                self._rebuild(group)
        producer = self.tape.producers[slot]
        if self.stirred[slot] or (producer < 0 and group is None):
            return
        value = self.held.values[slot]
        if (
            value is not None
            and self.held.has(slot)
            and not (
                with_history and self.history is not None and value.requires_grad and not self.history.intact(value)
            )
        ):
            self.result.frontier.add(slot)
        elif group is not None and producer <= group.writers[-1]:
            self._rebuild(group)
        else:
            self._force(slot)

    def _rebuild(self, group: AliasGroup) -> None:
        if group not in self.rebuilt:
            self.rebuilt.add(group)
            self.forced_nodes.update(group.writers)
            for slot in group.slots:
                if self.tape.producers[slot] <= group.writers[-1]:
                    self._force(slot)

    def _force(self, slot: int) -> None:
        self.barriers.discard(slot)
        self.stirred[slot] = 1
        self.forced_slots.add(slot)
        self.forced_nodes.add(self.tape.producers[slot])


_UNTOUCHED = Touched(frozenset(), False)
