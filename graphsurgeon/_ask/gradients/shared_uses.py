"""Where, in the autograd graph of a batch's losses, single samples use what all of them share."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from graphsurgeon._ask.gradients.sample_masks import Ownership
from graphsurgeon._ask.gradients.uses import Use
from graphsurgeon._base import _torch
from graphsurgeon._base._torch import AutogradNode
from graphsurgeon._base._torch.grad_nodes import output_metas, output_shape
from graphsurgeon._base.errors import Source
from graphsurgeon._graphs.autograd.history import nodes_behind
from graphsurgeon._graphs.elements.analysis import rule_for
from graphsurgeon._graphs.elements.rules.pointwise import ELEMENTWISE
from graphsurgeon._graphs.kernels.graph import Value

# Under a dispatch mode, `reshape` makes the first kind of node where it would otherwise make the second.
_SAME = dict.fromkeys(("ViewBackward0", "ReshapeAliasBackward0"), "view")


class Walk:
    """The nodes from `root` down, numbered so that the same code gives the same places."""

    def __init__(self, root: AutogradNode) -> None:
        self.nodes = list(nodes_behind([root]))
        self.places = places = {node: index for index, node in enumerate(self.nodes)}
        self.children = [[places.get(child) for child, _ in node.next_functions] for node in self.nodes]
        self.leaves: dict[int, Tensor] = {places[n]: n.variable for n in self.nodes if hasattr(n, "variable")}

    def outline(self) -> object:
        return [_SAME.get(type(node).__name__) or type(node) for node in self.nodes], self.children


@dataclass(eq=False)
class GradientPlan:
    """It holds no tensors, and serves any call that runs the same ops on the same shapes."""

    uses: list[Use]
    root_is_shared: bool
    doubt: str | None  # Why part of the graph takes a backward pass for each sample.


def plan_uses(
    walk: Walk,
    wanted: set[int],
    values: dict[Any, dict[int, Value]],
    ownership: Ownership,
    hooked: dict[Any, Source],
    count: int,
) -> GradientPlan:
    """`wanted` are the places of the parameters. A hook on one of the `hooked` nodes may mix samples' gradients."""
    children, needed = walk.children, set(wanted)
    for index in range(len(walk.nodes)):
        if not needed.isdisjoint(children[index]):
            needed.add(index)

    # Whatever lies below a shared node is pulled back as a batch, which is right for any graph.
    shared, doubt = set(wanted), ownership.doubt
    while True:
        size = len(shared)
        for index in sorted(needed, reverse=True):
            node, own = walk.nodes[index], values.get(walk.nodes[index], {}).values()
            if index not in shared:
                is_python = isinstance(node, _torch.BackwardCFunction) or type(node).__name__ == "CppFunction"
                if any(map(ownership.is_shared, own)):
                    shared.add(index)
                elif node in hooked:
                    shared.add(index)
                    doubt = doubt or f"a gradient that the code at {hooked[node]} may hook"
                elif is_python or not (own or shared.isdisjoint(children[index])):
                    shared.add(index)
                    doubt = doubt or f"`{node.name()}`"
            if index in shared:
                shared.update(needed.intersection(children[index]))
        if len(shared) == size:
            break

    uses = []
    for index in sorted(needed - shared):
        node = walk.nodes[index]
        positions = [position for position, child in enumerate(children[index]) if child in shared]
        if positions and any(map(ownership.has_gradient, values[node].values())):
            results, step = values[node], next(iter(values[node].values())).step
            owners = [ownership.owners(results[i]) if i in results else None for i in range(len(output_metas(node)[0]))]
            shapes = {p: output_shape(*node.next_functions[p]) for p in positions}
            is_pointwise = step is not None and step.facts is not None and rule_for(step) in ELEMENTWISE
            uses.append(Use(index, owners, shapes, is_pointwise, count))
    return GradientPlan(uses, len(walk.nodes) - 1 in shared, doubt)
