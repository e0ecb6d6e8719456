"""Whether the shapes of a node's results may depend on its inputs' values. When in doubt, they may."""

from typing import Any

import torch
from torch import Tensor

from graphsurgeon._base import tree
from graphsurgeon._graphs.kernels.audit import Kernel, Kernels
from graphsurgeon._graphs.kernels.facts import Facts
from graphsurgeon._graphs.kernels.sizes.shapes import SHAPES
from graphsurgeon._graphs.tape.tape import FUNCTION, OP, Node, Tape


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
    facts, tensors = kernel.facts, tree.flatten((kernel.args, kernel.kwargs, kernel.result))[1]
    if facts.dynamic or facts.gives_number or facts.custom or any(t.layout is not torch.strided for t in tensors):
        return True
    return may_count_elements(facts, kernel.args, kernel.kwargs)


def may_count_elements(facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether an ATen kernel may take sizes from an integer tensor, without a tag that says so."""
    if facts.name in SHAPES or facts.view or facts.pointwise or torch.Tag.core in facts.op.tags:
        return False
    template, tensors = tree.flatten((args, kwargs))
    if not any(map(_may_count, tensors)):
        return False
    try:  # What finds its shapes without any elements reads no sizes from them.
        args, kwargs = tree.build(template, [torch.empty_like(tensor, device="meta") for tensor in tensors])
        facts.call(*args, **kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    except (RuntimeError, ValueError, IndexError):
        return True
    return False
