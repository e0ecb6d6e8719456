"""Whether the shapes of a node's results may depend on its inputs' values. When in doubt, they may."""

from typing import Any

import torch
from torch import Tensor

from graphsurgeon._base import tree
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.audit import Kernel, Kernels
from graphsurgeon._graphs.kernels.facts import Facts
from graphsurgeon._graphs.kernels.sizes.shapes import SHAPES
from graphsurgeon._graphs.tape.tape import FUNCTION, OP, Node, Tape

_DECLARED = {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output}
_WELL_KNOWN = {torch.Tag.core, torch.Tag.pointwise}
_ALSO_STATIC = frozenset(
    "nll_loss_forward nll_loss2d_forward index_put_ index_add index_add_ index_copy index_copy_ scatter_ scatter_add_ "
    "copy_ fill_ zero_ stack tril triu roll isin all sum max min masked_fill_ new_zeros new_ones new_full new_empty "
    "zeros_like ones_like empty_like".split()
)


def has_dynamic_shape(tape: Tape, node: Node, results: dict[int, Kernels]) -> bool:
    if node.kind is FUNCTION or any(tape.metas[slot].shape is None for slot in node.outputs):
        return True
    recorded = results.get(node.index)
    if node.kind is not OP or recorded is None:
        return False
    if any(map(_is_dynamic, recorded.kernels)):
        return True
    # `tensor_split` and packed sequences read their lengths straight from memory, so no kernel shows it.
    passed_on = {tape.storages[slot] for slot in node.outputs}
    pairs = zip(recorded.inputs, node.inputs, strict=True)
    counts = [tensor for tensor, slot in pairs if _may_count(tensor) and tape.storages[slot] not in passed_on]
    seen = {id(t) for k in recorded.kernels for t in tree.flatten((k.args, k.kwargs))[1]} if counts else ()
    return any(id(tensor) not in seen for tensor in counts)


def _may_count(tensor: Tensor) -> bool:
    return tensor.dtype in (torch.int64, torch.int32)


def _is_dynamic(kernel: Kernel) -> bool:
    op = kernel.facts.op
    tags = set(getattr(op, "tags", ()))
    if tags & _DECLARED or getattr(op, "namespace", None) != "aten":
        return True
    tensors = tree.flatten((kernel.args, kernel.kwargs, kernel.result))[1]
    if any(tensor.layout is not torch.strided for tensor in tensors):
        return True
    return may_count_elements(kernel.facts, (kernel.args, kernel.kwargs))


def may_count_elements(facts: Facts, arguments: Tree) -> bool:
    """Whether an ATen kernel may take sizes from an integer tensor, without a tag that says so."""
    if facts.name in SHAPES:
        return False
    if facts.view or _WELL_KNOWN.intersection(facts.op.tags) or facts.op.overloadpacket.__name__ in _ALSO_STATIC:
        return False
    return any(map(_may_count, tree.flatten(arguments)[1]))


def has_shape_rule(facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    template, tensors = tree.flatten((args, kwargs))
    args, kwargs = tree.build(template, [torch.empty_like(tensor, device="meta") for tensor in tensors])
    try:
        facts.call(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    except RuntimeError:
        return False
    return True
