"""Look inside one op, such as a whole attention, for the kernel that makes its NaN."""

from typing import NamedTuple

import torch
from torch import Tensor

from graphsurgeon._ask.debug.sightings import Seen
from graphsurgeon._base import _torch
from graphsurgeon._base.randomness import RandomState
from graphsurgeon._graphs.kernels.lowering import Lowering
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
    copies, lowering = [tensor.clone() for tensor in seen.inputs], Lowering()
    lowering.opens = {}  # The plain ops behind a fused kernel may make a NaN that it does not.
    with RandomState().replayed(), seen.node.modes.entered(), torch.no_grad(), lowering:
        seen.node.call(copies)
    steps = [step for step in lowering.graph.steps if step.facts is not None and not step.is_free]
    for step in steps:
        if bad := [value.tensor() for value in step.outputs if has("nan", value.tensor())]:
            name, inputs = step.name.strip("_"), [value.tensor() for value in step.operands]
            row = _masked_row(inputs[0], step["dim"]) if name in ("softmax", "log_softmax") else ""
            return InnerKernel(name, inputs, bad[0], len(steps) > 1 and name != seen.node.name.strip("_"), row)
    return None
