"""`keep=`: hold only the values that changing or reading some sites needs."""

import contextlib

from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._graphs.tape.changes import Touched
from graphsurgeon._graphs.tape.grammar import LISTS, Site, listed
from graphsurgeon._graphs.tape.sites import Sites, Target
from graphsurgeon._runs.replay.held import Held
from graphsurgeon._runs.replay.plan import Goal, make_plan


class Kept:
    """The sites given as `keep=`, and the values and kernel results that a run must hold for them."""

    def __init__(self, held: Held, sites: Sites, keep: Site, strict: bool) -> None:
        """Without `strict`, skip sites that this tape lacks: a fallback may have taken another branch."""
        tape = held.tape
        self._targets: list[Target] = []
        for site in keep if isinstance(keep, LISTS) else [keep]:
            with contextlib.suppress(*(() if strict else (GraphSurgeonError,))):
                self._targets += sites.all(site, weights=True)
        self.labels = [target.label for target in self._targets] or ["output"]
        self._result = tape.result
        self._slots = {*tape.externals, *tape.result.outputs}
        self._nodes: set[int] = set()
        for target in self._targets:
            node, slots = target.node, frozenset(target.slots)
            self._slots |= slots
            touched = frozenset({(node.index, Touched(frozenset(slot - node.outputs[0] for slot in slots), True))})
            change = Goal(
                tuple(tape.result.outputs), tape.result.index, frozenset() if target.is_weight else touched, slots
            )
            read = Goal(tuple(slots), node.index, frozenset(), is_rerun=False)
            for goal in [change] if target.is_weight else [change, read]:
                plan = make_plan(held, goal)
                self._slots |= plan.frontier
                # Nodes that run only to rebuild a value are played back. Those after the change are computed anyway.
                steps = (step.node for step in plan.steps)
                self._nodes.update(n.index for n in steps if not any(plan.dirty[slot] for slot in n.inputs))

    def require(self, targets: list[Target], action: str) -> None:
        if others := [target.label for target in targets if not self._covers(target)]:
            raise GraphSurgeonError(
                f"{listed(others)} cannot be {action}: this run keeps only {listed(self.labels)}. "
                "Add it to `keep=`, and trace again."
            )

    def _covers(self, target: Target) -> bool:
        return target.node is self._result or any(
            (kept.node is target.node or (kept.is_weight and kept.node.place == target.node.place))
            and target.path[: len(kept.path)] == kept.path
            for kept in self._targets
        )

    def prune(self, held: Held) -> None:
        held.values = [value if slot in self._slots else None for slot, value in enumerate(held.values)]
        held.results = {index: kernels for index, kernels in held.results.items() if index in self._nodes}
