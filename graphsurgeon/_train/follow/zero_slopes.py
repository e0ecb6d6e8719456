"""Whether backward passes reach the weights that `jacfwd` does.

Forward-mode AD gives each weight a tangent of zeros, so its result depends on every factor of a product, if only by
zero. The weights behind that factor then get zeros, where backward passes would leave None. An optimizer with weight
decay or momentum tells those apart.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from graphsurgeon._base import _torch
from graphsurgeon._base._torch.batching import outside_vmap
from graphsurgeon._graphs.autograd.history import nodes_behind
from graphsurgeon._train.follow.pending import Pending, real
from graphsurgeon._train.follow.stretch import Stretch

# Autograd's nodes whose tangents are made of their inputs' tangents alone. Any other is taken to read its inputs.
_LINEAR = frozenset(
    "Add Sub Rsub Neg Sum Mean Cat Stack Clone ToCopy Alias View UnsafeView ReshapeAlias Expand Squeeze Unsqueeze T "
    "Transpose Permute Select Slice Unbind Split SplitWithSizes SelectBackward SliceBackward".split()
)


def reach_alike(began: Stretch, inputs: Sequence[Tensor], results: Sequence[Sequence[Tensor]]) -> bool:
    """Each of `results` is an output, and then its slopes by `inputs`. The function started in the stretch `began`."""
    stretch = began.owner.stretch
    is_whole = stretch is began and bool(stretch.ops)  # Then its ops decide, and each path is asked once.
    if is_whole and stretch.at.reaches_like_jacfwd:
        return True
    with outside_vmap(), _torch.without_modes(), stretch.on_shadows() as shadows:

        def nodes(tensors: Sequence[Tensor]) -> list[Any]:
            values = [shadows.values[t.slot] if type(t) is Pending else real(t) for t in tensors]
            return [get_gradient_edge(value).node if value.requires_grad else None for value in values]

        given = nodes(inputs)
        outside = {*given, *nodes(stretch.inputs if is_whole else ())}
        is_alike = all(
            _sources(_readers(output, given), outside) <= _sources(slopes, outside)
            for output, *slopes in map(nodes, results)
        )
    if is_whole:
        stretch.at.reaches_like_jacfwd = is_alike
    return is_alike


def _readers(output: Any, inputs: Sequence[Any]) -> Iterator[Any]:
    """The nodes between `inputs` and `output` whose tangents may read values."""
    varying = set(inputs)
    for node in nodes_behind([output], lambda node: node not in inputs):
        if node not in varying and any([parent in varying for parent, _ in node.next_functions]):
            varying.add(node)
            if type(node).__name__.rpartition("Backward")[0] not in _LINEAR:
                yield node


def _sources(ends: Iterable[Any], outside: Collection[Any]) -> set[Any]:
    """The leaves behind `ends`. A node `outside` counts as one."""
    behind = nodes_behind(ends, lambda node: node not in outside)
    return {node for node in behind if node in outside or not node.next_functions}
