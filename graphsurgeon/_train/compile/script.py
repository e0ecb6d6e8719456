"""A recorded call as eager PyTorch makes it. It is run to record its kernels, and to rebuild its history."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import torch
from torch import Tensor

from graphsurgeon._base import tree
from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.tape.tape import BOUNDARY, GUARD, LAYOUT_GUARD, Node
from graphsurgeon._train.forward.inner_gradients import Around
from graphsurgeon._train.rewrite.claims import Claim
from graphsurgeon._train.rewrite.flow import Flow

SETS_FLAG = frozenset("requires_grad_ set_requires_grad detach_".split())
Joint: TypeAlias = Any  # What `joint.py` makes of a script.


class Declined(GraphSurgeonError):
    """The step cannot be compiled exactly. The message says why, and the original runs."""


class Script:
    """Its inputs are the call's tensors, and then the weights and buffers. It holds none of them."""

    def __init__(self, flow: Flow, claims: Sequence[Claim], needs_values: bool = True) -> None:
        """Unless it `needs_values`, it runs the same kernels without an error whatever its floats hold."""
        self.needs_values = needs_values
        self.tape, self.claims, self.real = flow.tape, claims, flow.real
        self.storages, self.group_of = flow.storages, flow.group_of
        self.outputs = list(flow.outputs)
        used = {slot for node in flow.tape.nodes[1:] for slot in node.inputs}
        self.externals = [slot for slot in flow.tape.externals if slot in used]
        self.inputs = [*flow.inputs, *self.externals]
        self.generators = list({draw.generator: None for node in flow.nodes for draw in node.draws})
        self._claimed: dict[Node, list[int]] = {}
        for claim in claims:
            self._claimed.setdefault(claim.first_target.node, []).append(claim.first)
            self._claimed.setdefault(claim.target.node, []).append(claim.slot)
        self._run = dict.fromkeys(node for node in flow.nodes if node.kind is not LAYOUT_GUARD)
        self._nodes = sorted({**self._run, **self._claimed}, key=lambda node: node.index)
        last = {flow.real[slot]: node for node in self._nodes for slot in self._slots(node)}
        self._done: dict[Node, list[int]] = {}  # The slots that nothing after a node reads.
        for slot in last.keys() - set(self.outputs):
            self._done.setdefault(last[slot], []).append(slot)

    @property
    def eager(self) -> "Script":
        """The script that builds eager PyTorch's own history."""
        return self

    def settled(self, joint: Joint, record: Callable[["Script"], Joint]) -> Joint:
        """A recording of this script, with what only eager's history can say. `record` makes a like one of another."""
        return joint

    def _slots(self, node: Node) -> Sequence[int]:
        return (*node.inputs, *node.outputs) if node in self._run else self._claimed[node]

    def name_of(self, position: int) -> str:
        label = self.tape.labels.get(self.inputs[position])
        is_argument = position < len(self.inputs) - len(self.externals)
        return f"`{label}`" if label else "an argument" if is_argument else "a tensor from outside the call"

    def run(
        self,
        tensors: Sequence[Tensor],
        around: Around,
        at_claim: Callable[[Node, int, Tensor], None] | None = None,
        tracked: Sequence[Tensor] = (),
    ) -> list[Tensor]:
        """`around` calls each node. Where the call makes an input require grad, one of `tracked` takes its place."""
        real, values = self.real, dict(zip(self.inputs, tensors, strict=True))
        twins = {
            id(tensor): twin for pair in zip(tensors, tracked, strict=False) for twin in pair[1:] for tensor in pair
        }
        with _one_autocast_cache():
            for node in self._nodes:
                if node in self._run:
                    given = [values[real[slot]] for slot in node.inputs]
                    if node.name in SETS_FLAG and (twin := twins.get(id(given[0]))) is not None:
                        values = {slot: twin if value is given[0] else value for slot, value in values.items()}
                        made = [twin]
                    else:
                        with node.modes.entered():
                            made = tree.flatten(around(node, given))[1]
                    values.update(zip(node.outputs, made, strict=False))
                    del given, made
                for slot in self._claimed.get(node, ()) if at_claim else ():
                    at_claim(node, slot, values[real[slot]])  # type: ignore[misc]
                for slot in self._done.get(node, ()):
                    del values[slot]
        return [values[slot] for slot in self.outputs]

    @contextmanager
    def drawing_from(self, states: Sequence[Tensor]) -> Iterator[None]:
        """Give the call's generators these states for a block, and then the present ones again."""
        present = self.random_state()
        try:
            self.set_random_state(states)
            yield
        finally:
            self.set_random_state(present)

    def random_state(self) -> list[Tensor]:
        return [generator.get_state() for generator in self.generators]

    def set_random_state(self, states: Sequence[Tensor]) -> None:
        for generator, state in zip(self.generators, states, strict=True):
            generator.set_state(state)


def call_unless_guard(node: Node, tensors: list[Tensor]) -> Tree:
    return None if node.kind in (GUARD, BOUNDARY) else node.call(tensors)


@contextmanager
def _one_autocast_cache() -> Iterator[None]:
    """Each node enters its own autocast context, and leaving the outermost would forget the weights' casts."""
    torch.autocast_increment_nesting()
    try:
        yield
    finally:
        torch.autocast_decrement_nesting()
        torch.clear_autocast_cache()
