"""One piece of work, done by eager PyTorch and by the library."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

Work = Callable[[], tuple[Tensor, ...]]


class Contest(NamedTuple):
    """Both ways give the same tensors."""

    work: str
    by: str  # The library's call.
    eager: Work
    ours: Work


def training(work: str, by: str, model: nn.Module, *losses: Callable[[], Tensor]) -> Contest:
    """Steps that give each of two losses with its gradients."""

    def step_of(loss: Callable[[], Tensor]) -> Work:
        return lambda: (value := loss(), *torch.autograd.grad(value, list(model.parameters()), materialize_grads=True))

    return Contest(work, by, *map(step_of, losses))
