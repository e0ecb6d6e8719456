"""Whether an inner gradient can wait: it must pass through nothing but the stretch, and run no hook."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._train.follow.pending import Held, Pending
from graphsurgeon._train.follow.stretch import Stretch


def passes_outside(stretch: Stretch, outputs: Sequence[Any], by: Sequence[Any]) -> bool:
    if not all([type(tensor) is Pending and tensor.stretch is stretch for tensor in outputs]):
        return True
    older: list[Tensor] = [t.value if type(t) is Held else t for t in by if type(t) is not Pending]
    if any([_torch.has_gradient_hooks(tensor) or tensor.retains_grad for tensor in older]):
        return True
    stack: list[Any] = [node for tensor in stretch.inputs if (node := _torch.history_of(tensor)) is not None]
    if not (stack and older):
        return False
    edges = {torch.autograd.graph.get_gradient_edge(tensor)[:2] for tensor in older if tensor.requires_grad}
    seen = set(stack)
    while stack:
        for edge in stack.pop().next_functions:
            if edge in edges:
                return True
            if edge[0] is not None and edge[0] not in seen:
                seen.add(edge[0])
                stack.append(edge[0])
    return False
