"""Keys that are equal for nodes which do the same to equal inputs."""

from collections.abc import Hashable, Sequence
from typing import Any

from torch import Tensor

from graphsurgeon._base import _torch, tree
from graphsurgeon._graphs.kernels.graph import outputs_of
from graphsurgeon._graphs.kernels.numbering import Numbering, kernel_key
from graphsurgeon._graphs.tape.tape import OP, Node
from graphsurgeon._train.rewrite.flow import Flow


def node_key(node: Node, inputs: Sequence[Any]) -> tuple[Hashable, ...]:
    """By the function that the user called."""
    args = tuple(tree.frozen(arg, inputs.__getitem__) for arg in node.args)
    kwargs = frozenset((name, tree.frozen(value, inputs.__getitem__)) for name, value in node.kwargs.items())
    return node.func, args, kwargs, node.modes


def kernels_key(flow: Flow, node: Node, inputs: Sequence[int], numbers: Numbering) -> Hashable | None:
    """By the kernels that it ran, which are the same for `x.exp()` and `torch.exp(x)`, with or without grad mode.

    None if those do not tell all that it does.
    """
    recorded = flow.results.get(node.index)
    if node.kind is not OP or recorded is None or node.draws or not flow.varying.isdisjoint(node.outputs):
        return None
    known = dict(zip(map(id, recorded.inputs), inputs, strict=True))
    unread, latest = set(known), {}

    def number_of(tensor: Tensor) -> int:
        unread.discard(id(tensor))
        return known[id(tensor)]

    for kernel in recorded.kernels:
        facts, results = kernel.facts, outputs_of(kernel.result, ())
        given = outputs_of([*kernel.args, *kernel.kwargs.values()], ())
        if facts.name == "detach" and id(given[0]) not in map(id, recorded.inputs):
            continue  # Autograd saves a result. Any other kernel that reads this is unknown, below.
        if facts.writes or not results or not all([id(tensor) in known for tensor in given]):
            return None
        key = kernel_key(facts, facts.name, kernel.args, kernel.kwargs, number_of)
        for i, tensor in enumerate(results):
            known[id(tensor)] = latest[_torch.storage_id(tensor)] = numbers[key, i]
    made = tuple(latest.get(flow.storages[slot]) for slot in node.outputs)
    if unread or None in made or len(set(made)) < len(made):
        return None
    return made, tuple(flow.metas[slot] for slot in node.outputs)
