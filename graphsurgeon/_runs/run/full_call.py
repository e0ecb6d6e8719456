"""The full call behind a fallback and behind `verify=True`."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from graphsurgeon._base import tree
from graphsurgeon._base.equality import difference
from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._base.randomness import RandomState
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.tape.changes import Changes, pairs
from graphsurgeon._graphs.tape.tape import Tape
from graphsurgeon._runs.capture.record import Recording, record
from graphsurgeon._runs.capture.saved_state import SavedState
from graphsurgeon._runs.run.weights import changed, swapped, weight_changes


@dataclass(eq=False)
class FirstCall:
    """A call as the user first made it."""

    fn: Callable[..., Tree]
    tape: Tape
    state: SavedState

    def again(self, changes: Changes) -> Recording:
        """Make the call again with `changes`, on the state that it saw, and leave no mark."""
        recording = self._record(changes, {})
        origins = recording.state.origins
        if unexpected := [slot for slot, origin in origins.items() if origin.storage in recording.touched]:
            # A new branch wrote to a tensor of the user's. Undoing that has spoilt the result, so give it a copy.
            copies = recording.state.copies(unexpected)
            recording = self._record(changes, {id(origins[slot].tensor): copy for slot, copy in copies.items()})
        assert recording.caller_random is not None
        recording.caller_random.restore()  # Only what new change functions drew stays drawn.
        return recording

    def _record(self, changes: Changes, more_stand_ins: dict[int, Tensor]) -> Recording:
        arguments = self.tape.arguments
        names, stand_ins = {}, dict(more_stand_ins)
        for name, chain in weight_changes(changes).items():
            own, new = changed(self.tape, self.state, name, chain)
            with torch.enable_grad():  # The call may write to it.
                names[id(own)], stand_ins[id(own)] = name, new.clone()
        caller_random = RandomState()
        with self.state.revisited(stand_ins) as stand_ins, self.tape.modes.entered():
            tensors = [self.state.externals[slot] for slot in arguments.inputs]
            args, kwargs = tree.build(arguments.result, [stand_ins.get(id(t), t) for t in tensors])
            with swapped(self.state, names, stand_ins):
                recording = record(self.fn, args, kwargs, changes, stand_ins, caller_random)
            recording.roll_back()
        return recording


def verify_output(output: Tree, expected: Tree, tape: Tape, rtol: float | None, atol: float | None) -> None:
    (template, tensors), (expected_template, expected_tensors) = tree.flatten(output), tree.flatten(expected)
    for where, found, wanted in pairs(template, expected_template, "output"):
        if type(found) is tree.Ref and type(wanted) is tree.Ref:
            problem = difference(tensors[found], expected_tensors[wanted], rtol, atol, tape.precision)
        elif type(found) in tree.ATOMS or type(found) is not type(wanted) or type(found) is tree.Box:
            problem = None if tree.same_template(found, wanted) else "its structure or a Python value is not the same"
        else:
            problem = None  # An object that we cannot look into, made anew by each call.
        if problem is not None:
            raise GraphSurgeonError(
                f"The rerun's `{where}` differs from a full call's: {problem}. Most likely the call reads a "
                "variable that has changed, or native code has written to a weight or input. Trace again."
            )
