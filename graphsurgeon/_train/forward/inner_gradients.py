"""Watching a script run, to learn what its inner gradients are taken of."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor

from graphsurgeon._base import tree
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.graph import Step, Value
from graphsurgeon._graphs.tape.tape import BOUNDARY, GUARD, Node
from graphsurgeon._train.forward.kernel_history import History

Around = Callable[[Node, list[Tensor]], Tree]


def call_as(node: Node, around: Around, func: Callable[..., Tree], tensors: list[Tensor], **fields: Any) -> Tree:
    """Calls a node that stands for `node`, and runs something else."""
    other = copy.copy(node)
    vars(other).update(fields, func=func)
    try:
        return around(other, tensors)
    finally:
        other.func = node.func  # A recording keeps its nodes, and must keep no tensor through them.


def watched(history: History, around: Around, node: Node, tensors: list[Tensor], func: Any = None) -> Tree:
    """Calls a node, with the history as the innermost of the modes that `around` enters."""
    if node.kind in (GUARD, BOUNDARY):
        return around(node, tensors)
    flags = [tensor.requires_grad for tensor in tensors]
    result = call_as(node, around, func or functools.partial(history.during, node, node.func), tensors)
    for tensor, flag in zip(tensors, flags, strict=True):
        if flag and not tensor.requires_grad:
            history.forget(tensor)
    return result


class GradientSurvey:
    """The values and kernels of each node, in a run that is eager PyTorch's."""

    def __init__(self) -> None:
        self.history = History(as_formulas=True)
        self.inputs: dict[Node, list[Value]] = {}
        self.outputs: dict[Node, list[Value]] = {}
        self.steps: dict[Node, list[Step]] = {}

    def __call__(self, around: Around, node: Node, tensors: list[Tensor]) -> Tree:
        history = self.history
        history.node = node
        self.inputs[node], first = list(map(history.value_of, tensors)), len(history.steps)
        result = watched(history, around, node, tensors)
        self.steps[node] = history.steps[first:]
        self.outputs[node] = list(map(history.value_of, tree.flatten(result)[1]))
        return result
