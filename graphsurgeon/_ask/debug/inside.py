"""Look inside one op, such as a whole attention, for the kernel that makes its NaN."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphsurgeon._ask.debug.sightings import Seen
from graphsurgeon._base import _torch, tree
from graphsurgeon._base.randomness import RandomState
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.facts import FACTS
from graphsurgeon._graphs.tape.tape import OP


def has(kind: str, tensor: Tensor | None) -> bool:
    """`kind` is "nan" or "inf"."""
    if tensor is None or not _torch.is_dense(tensor) or not (tensor.is_floating_point() or tensor.is_complex()):
        return False
    return bool((tensor.isnan() if kind == "nan" else tensor.isinf()).any())


class InnerKernel(NamedTuple):
    """The first kernel of an op that gave a NaN."""

    name: str
    inputs: list[Tensor]
    result: Tensor
    is_part: bool  # Whether the op did other work too.
    masked_row: str  # For a softmax, the first row that has nothing but -inf.


class _Search(_torch.KernelMode):
    """Counts the kernels that compute, and keeps the first that gives a NaN."""

    def __init__(self) -> None:
        self.count = 0
        self.found: InnerKernel | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Tree:
        facts = FACTS.of(op)
        if facts.view or "empty" in facts.name:
            return op(*args, **kwargs or {})
        self.count += 1
        inputs = [tensor.clone() if facts.writes else tensor for tensor in tree.flatten(args)[1]]
        result = op(*args, **kwargs or {})
        if self.found is None and (bad := [tensor for tensor in tree.flatten(result)[1] if has("nan", tensor)]):
            row = _masked_row(inputs[0], args[1]) if facts.name in ("_softmax", "_log_softmax") else ""
            self.found = InnerKernel(facts.name.strip("_"), inputs, bad[0].clone(), False, row)
        return result


def _masked_row(scores: Tensor, dim: int) -> str:
    hidden = scores.isneginf().all(dim, keepdim=True)
    if not (scores.ndim and hidden.any()):
        return ""
    index = [str(each) for each in hidden.nonzero()[0].tolist()]
    index[dim] = ":"
    return f"[{', '.join(index)}] of its input, of shape {list(scores.shape)}, is all -inf"


def first_nan(seen: Seen) -> InnerKernel | None:
    """It calls the op once more, on copies of its inputs."""
    if seen.node.kind is not OP:
        return None
    copies, search = [tensor.clone() for tensor in seen.inputs], _Search()
    with RandomState().replayed(), seen.node.modes.entered(), torch.no_grad(), search:
        seen.node.call(copies)
    found = search.found
    return found and found._replace(is_part=search.count > 1 and found.name != seen.node.name.strip("_"))
