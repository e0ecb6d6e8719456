"""Concept vectors by ridge regression, and their statistics. All of it works on inner products between examples."""

from dataclasses import dataclass

import torch
from torch import Tensor

_TRAINING_SHARE = 0.75
_PERMUTATIONS = 9999


@dataclass
class Fit:
    """What the runs found for one concept at one site."""

    scores: Tensor  # Of each run.
    accuracy: float
    p_value: float
    coefficients: Tensor  # The mean of the runs' unit vectors, as a combination of the examples.


def _solve(gram: Tensor, right: Tensor) -> Tensor:
    """Ridge regression with an intercept. The penalty is the examples' mean squared distance from their centre."""
    centred = gram - gram.mean(-1, keepdim=True) - gram.mean(-2, keepdim=True) + gram.mean((-1, -2), keepdim=True)
    penalty = centred.diagonal(0, -1, -2).mean(-1).clamp_min(1e-30)[..., None, None]
    solution = torch.linalg.solve(centred + penalty * torch.eye(gram.shape[-1], dtype=gram.dtype), right[..., None])
    return solution[..., 0] - solution[..., 0].mean(-1, keepdim=True)


def _shuffled(rows: int, count: int, generator: torch.Generator) -> Tensor:
    return torch.rand(rows, count, generator=generator).argsort(1)


class Draws:
    """The random choices for one concept, whose examples come first. Every site uses the same."""

    def __init__(self, own: int, others: int, runs: int, generator: torch.Generator) -> None:
        size = min(own, others)
        cut = min(size - 1, round(_TRAINING_SHARE * size))
        sides = _shuffled(runs, own, generator)[:, :size], own + _shuffled(runs, others, generator)[:, :size]
        self.training = torch.cat([side[:, :cut] for side in sides], 1)
        self.held_out = torch.cat([side[:, cut:] for side in sides], 1)
        # The first row is the true concept. Each other is a random set of its size, to stand against the rest.
        self.members = (
            torch.cat([torch.arange(own + others)[None], _shuffled(_PERMUTATIONS, own + others, generator)]) < own
        )


def _signs(count: int) -> Tensor:
    return torch.tensor([1.0, -1.0], dtype=torch.float64).repeat_interleave(count // 2)


def _p_value(positions: Tensor, members: Tensor) -> float:
    """Whether the concept's examples lie elsewhere along the mean gradient than the others: Welch's t, permuted.

    The runs share the concept's examples, so a t-test over them would be far too confident. Nor can the statistic be
    the slope along a fitted vector: the better a concept separates, the shorter its vector, while those of shuffled
    labels grow long from fitting noise, and drown it.
    """
    centred, inside = positions - positions.mean(), members.double()
    powers = torch.stack([torch.ones_like(centred), centred, centred.square()], 1)
    own = inside @ powers
    count, total, squares = torch.stack([own, powers.sum(0) - own]).unbind(2)
    mean = total / count
    error = ((squares - total * mean) / (count * (count - 1))).sum(0).clamp_min(1e-12 * powers[:, 2].mean() + 1e-300)
    effects = (mean[0] - mean[1]).abs() / error.sqrt()
    return float((~(effects < effects[0] * (1 - 1e-9))).double().mean())


def fit(gram: Tensor, slopes: Tensor, draws: Draws) -> Fit:
    """`gram` has the examples' inner products, and `slopes` those of each input's unit gradient with each example."""
    training, held_out = draws.training, draws.held_out
    within = gram[training[:, :, None], training[:, None]]
    weights = _solve(within, _signs(training.shape[1]).expand(training.shape))
    on_training = (within @ weights[..., None])[..., 0]
    margins = (gram[held_out[:, :, None], training[:, None]] @ weights[..., None])[..., 0] - on_training.mean(1, True)
    lengths = (on_training * weights).sum(1, keepdim=True).clamp_min(1e-300).sqrt()
    coefficients = gram.new_zeros(len(training), len(gram)).scatter_(1, training, weights / lengths)
    return Fit(
        scores=(slopes @ coefficients.T > 0).double().mean(0),
        accuracy=float((margins * _signs(held_out.shape[1]) > 0).double().mean()),
        p_value=_p_value(slopes.mean(0), draws.members),
        coefficients=coefficients.mean(0),
    )


def holm(p_values: list[float]) -> list[float]:
    """Corrected so that the chance of any false finding stays below the level that they are compared with."""
    ordered, order = torch.tensor(p_values, dtype=torch.float64).sort()
    corrected = (ordered * torch.arange(len(order), 0, -1)).cummax(0).values.clamp_max(1)
    return corrected[order.argsort()].tolist()
