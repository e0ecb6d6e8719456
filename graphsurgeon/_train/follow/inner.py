"""Whether an inner gradient can wait: it must pass through nothing but the stretch, and run no hook."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._graphs.autograd.history import source_among
from graphsurgeon._train.follow.pending import HeldValue, Pending
from graphsurgeon._train.follow.stretch import Stretch


def passes_outside(stretch: Stretch, outputs: Sequence[Any], by: Sequence[Any]) -> bool:
    if not all([type(tensor) is Pending and tensor.stretch is stretch for tensor in outputs]):
        return True
    older: list[Tensor] = [t.value if type(t) is HeldValue else t for t in by if type(t) is not Pending]
    if any([_torch.has_gradient_hooks(tensor) or tensor.retains_grad for tensor in older]):
        return True
    return source_among(stretch.inputs, older) is not None
