"""A log-softmax and its pick as one step. That holds two copies of a row and not three, so pieces are larger."""

from typing import Any

import torch
from torch import Tensor

from graphsurgeon._graphs.kernels.facts import aten


def picked(ignored: int, given: list[Tensor]) -> Tensor:
    """The loss of each row, from log-probabilities, targets and perhaps the weights of the classes."""
    return aten.nll_loss_forward(*(*given, None)[:3], 0, ignored)[0]


def cross_entropy(ignored: int, given: list[Tensor]) -> Tensor:
    return picked(ignored, [given[0].reshape(len(given[1]), -1).log_softmax(-1), *given[1:]])


def cross_entropy_once(ignored: int, given: list[Tensor]) -> Tensor:
    """For a single backward pass of first order."""
    return _Once.apply(given[0].reshape(len(given[1]), -1), *(*given[1:], None)[:2], ignored)


class _Once(torch.autograd.Function):
    """Backward turns the probabilities into the gradient, in place."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target: Tensor, weight: Tensor | None, ignored: int) -> Tensor:
        shares, counts = logits.softmax(-1), target != ignored
        # The target's own probability may underflow. The largest cannot.
        losses = (logits.amax(-1) + picked(ignored, [logits, target])) - shares.amax(-1).log()
        target = target.long() * counts
        weights = None if weight is None else weight[target]
        ctx.save_for_backward(shares, target, counts, weights)
        return (losses if weights is None else losses * weights).where(counts, 0)

    @staticmethod
    def backward(ctx: Any, seed: Tensor) -> tuple[Tensor | None, ...]:
        shares, target, counts, weights = ctx.saved_tensors
        scale = (seed if weights is None else seed * weights).where(counts, 0)[:, None]
        return shares.mul_(scale).scatter_add_(1, target[:, None], -scale), None, None, None
