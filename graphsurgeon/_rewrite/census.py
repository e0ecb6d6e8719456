"""How often a call will reach the sites of an `extract`, as a dry run of a call like it showed."""

from collections import Counter
from dataclasses import dataclass

from graphsurgeon._base.tree import Template
from graphsurgeon._edits.rules import Rule
from graphsurgeon._guards.state import PythonState
from graphsurgeon._rewrite.flow import DryFlow
from graphsurgeon._rewrite.runtime.dry_run import DryRun
from graphsurgeon._rewrite.runtime.variant import Key
from graphsurgeon._tape.tape import GUARD


@dataclass(eq=False)
class Census:
    """The counts for one kind of call, and the guard under which they hold."""

    key: Key
    template: Template  # The key holds the ids of its constants.
    misses: int = 0  # The calls of this kind that had no counts.
    _is_steered: bool = False
    _state: PythonState | None = None
    _counts: Counter[Rule] | None = None

    def take(self, dry: DryRun, counts: Counter[Rule] | None) -> None:
        self._is_steered = _values_may_steer(dry)
        self._state, self._counts = (None, None) if self._is_steered else (dry.state, counts)

    def counts(self) -> Counter[Rule] | None:
        """None unless the Python state is as the dry run found it."""
        return self._counts if self._state is not None and self._state.replaced_tensors() == {} else None

    @property
    def is_due(self) -> bool:
        """Whether to try a dry run. Each new try waits twice as long."""
        return not self._is_steered and self.misses > 1 and self.misses.bit_count() == 1


def _values_may_steer(dry: DryRun) -> bool:
    """Whether a call on tensors with other values may go another way. What is made from sizes alone cannot differ."""
    tape = dry.tape
    free = {tape.storages[slot] for slot in (*tape.arguments.outputs, *tape.externals)}
    for node in tape.nodes[1:]:
        if node.draws or any(tape.storages[slot] in free for slot in node.inputs):
            if node.kind is GUARD:
                return True
            free.update(tape.storages[slot] for slot in (*node.outputs, *node.writes))
    return bool(DryFlow(dry).varying)
