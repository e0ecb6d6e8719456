"""A run computed once more, with what each op saw in forward and in backward. It leaves no mark."""

import bisect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from graphsurgeon import _torch
from graphsurgeon._base import tree
from graphsurgeon._base.randomness import RandomState
from graphsurgeon._errors import GraphSurgeonError, Inexact
from graphsurgeon._replay.execution import Execution
from graphsurgeon._replay.held import Held
from graphsurgeon._tape.tape import GRAD, Node


class Passage(NamedTuple):
    """Gradients that went through one autograd node."""

    function: Any
    node: Node  # The op that made it.
    received: tuple[Tensor | None, ...]
    passed_on: list[tuple[Any, Tensor]]  # Each with the autograd node that gets it.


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


class Observation:
    """Computes the run when it is made."""

    def __init__(self, caller: str, held: Held) -> None:
        self.tape, self.seen, self.edges = held.tape, dict[int, Seen](), dict[int, Any]()
        self._starts, self._makers = list[int](), list[Node]()
        try:
            execution = Execution(held, self._around)
            execution.run()
        except Inexact as reason:
            raise unfollowed(caller, str(reason)) from None
        self.values: list[Any] = execution.held.values

    def _around(self, node: Node, tensors: list[Tensor], call: Callable[[], Any]) -> Any:
        def kept(slots: Any, values: list[Tensor], when: int) -> list[Tensor]:
            pairs = zip(slots, values, strict=False)
            return [t.detach().clone() if self.tape.aliases.overwritten(s, when) else t.detach() for s, t in pairs]

        inputs = kept(node.inputs, tensors, node.index - 1)
        self._starts.append(_torch.next_sequence_number())
        self._makers.append(node)
        with self._watching(tensors if node.kind is GRAD else []) as passages:
            result = call()
        outputs = tree.flatten(result)[1]
        written = kept(node.writes, [tensors[node.inputs.index(slot)] for slot in node.writes], node.index)
        self.seen[node.index] = Seen(node, inputs, kept(node.outputs, outputs, node.index), written, passages)
        for slot, tensor in zip(node.outputs, outputs, strict=False):
            if tensor.grad_fn is not None:
                self.edges[slot] = get_gradient_edge(tensor)
        return result

    def functions_behind(self, tensors: list[Tensor]) -> list[Any]:
        """The autograd nodes that this computation made, the earliest first."""
        found, stack = set(), [tensor.grad_fn for tensor in tensors]
        while stack and self._starts:
            function: Any = stack.pop()
            is_ours = function is not None and not hasattr(function, "variable")
            if is_ours and function not in found and _torch.sequence_number(function) >= self._starts[0]:
                found.add(function)
                stack += [child for child, _ in function.next_functions]
        return sorted(found, key=_torch.sequence_number)

    @contextmanager
    def _watching(self, tensors: list[Tensor]) -> Iterator[list[Passage]]:
        passages: list[Passage] = []

        def hook_for(function: Any) -> Callable[..., None]:
            node = self._makers[bisect.bisect(self._starts, _torch.sequence_number(function)) - 1]

            def hook(given: Any, received: Any) -> None:
                pairs = zip(function.next_functions, given, strict=False)
                onward = [
                    (child, grad.detach()) for (child, _), grad in pairs if child is not None and grad is not None
                ]
                passages.append(Passage(function, node, received, onward))

            return hook

        with ExitStack() as stack:
            for function in self.functions_behind(tensors):
                stack.enter_context(function.register_hook(hook_for(function)))
            yield passages

    def backward(self, results: list[Tensor], wrt: list[Any]) -> tuple[list[Passage], tuple[Tensor | None, ...]]:
        """From the scalar results if there are any. The others get unequal weights, since a softmax sums to one."""
        results = [tensor for tensor in results if tensor.requires_grad]
        results = [tensor for tensor in results if tensor.numel() == 1] or results
        if not (results and wrt):
            return [], ()
        weights = [torch.linspace(1, 2, t.numel()).view(t.shape).to(t.device, t.dtype) for t in results]
        with RandomState().replayed(), self._watching(results) as passages:
            return passages, torch.autograd.grad(results, wrt, weights, retain_graph=True, allow_unused=True)
