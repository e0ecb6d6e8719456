"""What each op of a run saw, in forward and in backward."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from graphsurgeon._ask.debug.observation import Observation
from graphsurgeon._base import _torch, tree
from graphsurgeon._base.errors import GraphSurgeonError, Inexact
from graphsurgeon._base.randomness import RandomState
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.tape.tape import GRAD, Node
from graphsurgeon._runs.replay.held import Held

Gradients = tuple[Tensor | None, ...]


class Passage(NamedTuple):
    """Gradients that went through one autograd node."""

    function: _torch.AutogradNode
    node: Node  # The op that made it.
    received: Gradients
    passed_on: list[tuple[_torch.AutogradNode, Tensor]]  # Each with the autograd node that gets it.


class Seen(NamedTuple):
    """An op's tensors as they were then."""

    node: Node
    inputs: list[Tensor]
    outputs: list[Tensor]
    written: list[Tensor]
    passages: list[Passage]  # Those of an inner `autograd.grad`.


def unfollowed(caller: str, reason: str) -> GraphSurgeonError:
    return GraphSurgeonError(
        f"{caller} cannot follow this call: {reason}. Ask about a part of it, or for a checkpoint pass "
        "`use_reentrant=False`."
    )


class Evidence(Observation):
    """An observation that keeps each op's tensors, and can follow gradients through its autograd nodes."""

    def __init__(self, caller: str, held: Held) -> None:
        self.seen, self.edges = dict[int, Seen](), dict[int, GradientEdge]()
        try:
            super().__init__(held)
        except Inexact as reason:
            raise unfollowed(caller, str(reason)) from None

    def _look(self, node: Node, tensors: list[Tensor], call: Callable[[], Tree]) -> Tree:
        def kept(slots: Sequence[int], values: list[Tensor], when: int) -> list[Tensor]:
            pairs = zip(slots, values, strict=False)
            return [t.detach().clone() if self.tape.aliases.overwritten(s, when) else t.detach() for s, t in pairs]

        inputs = kept(node.inputs, tensors, node.index - 1)
        with self._watching(tensors if node.kind is GRAD else []) as passages:
            result = call()
        outputs = tree.flatten(result)[1]
        written = kept(node.writes, [tensors[node.inputs.index(slot)] for slot in node.writes], node.index)
        self.seen[node.index] = Seen(node, inputs, kept(node.outputs, outputs, node.index), written, passages)
        for slot, tensor in zip(node.outputs, outputs, strict=False):
            if tensor.grad_fn is not None:
                self.edges[slot] = get_gradient_edge(tensor)
        return result

    @contextmanager
    def _watching(self, tensors: list[Tensor]) -> Iterator[list[Passage]]:
        passages: list[Passage] = []

        def note(function: _torch.AutogradNode, node: Node, given: Gradients, received: Gradients) -> None:
            pairs = zip(function.next_functions, given, strict=False)
            onward = [(child, grad.detach()) for (child, _), grad in pairs if child is not None and grad is not None]
            passages.append(Passage(function, node, received, onward))

        with ExitStack() as stack:
            node = None
            for function in self.functions_behind(tensors):
                # What was made between ops counts for the op before it.
                if node := self._op_of(self._timeline.scope_of(function)) or node:
                    stack.enter_context(function.register_hook(partial(note, function, node)))
            yield passages

    def backward(
        self, results: list[Tensor], wrt: Sequence[Tensor] | Sequence[GradientEdge]
    ) -> tuple[list[Passage], Gradients]:
        """From the scalar results if there are any. The others get unequal weights, since a softmax sums to one."""
        results = [tensor for tensor in results if tensor.requires_grad]
        results = [tensor for tensor in results if tensor.numel() == 1] or results
        if not (results and wrt):
            return [], ()
        weights = [torch.linspace(1, 2, t.numel()).view(t.shape).to(t.device, t.dtype) for t in results]
        with RandomState().replayed(), self._watching(results) as passages:
            return passages, torch.autograd.grad(results, wrt, weights, retain_graph=True, allow_unused=True)
