"""The gradient-based answer: which entries of the Jacobian are nonzero at the recorded values."""

import torch
from torch import Tensor

from graphsurgeon._ask.dependence.question import Question
from graphsurgeon._base import tree
from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._graphs.elements.relations import Mask
from graphsurgeon._graphs.tape.sites import Target


def _differentiable(question: Question, source: Target, target: Target) -> tuple[Tensor, Tensor]:
    """The two values in a rerun in which the first is a leaf."""
    for each in (source, target):
        if not (dtype := question.held.metas[each.slots[0]].dtype).is_floating_point:
            raise GraphSurgeonError(f"`{each.label}` is {dtype}, which has no gradient. Leave out `local=True`.")
    if not question.tape.modes.grad:
        raise GraphSurgeonError("`local=True` needs gradients, and this run was traced without. Trace it with them on.")
    run = question.run
    leaf = tree.flatten(run[source])[1][0].detach().clone().requires_grad_()
    new = run.rerun({source: tree.build(source.template, dict.fromkeys(tree.refs(source.template), leaf))})
    if new.report.fallback is not None:
        raise GraphSurgeonError(f"`local=True` cannot differentiate this call: {new.report.fallback}. Use gs.grad.")
    return leaf, tree.flatten(new[target])[1][0]


def _weighted(mask: Mask, like: Tensor) -> Tensor:
    """Random weights, since equal ones could cancel, as they do behind a softmax."""
    weights = torch.rand(like.shape, generator=torch.Generator().manual_seed(0), device="cpu") + 1
    return (weights * torch.from_numpy(mask[0:1]).squeeze(0)).to(like)


def _nonzero(gradient: Tensor | None) -> Mask | None:
    return None if gradient is None else (gradient != 0).cpu().numpy()[None]


def _pulled_back(value: Tensor, leaf: Tensor, weights: Tensor, create_graph: bool = False) -> Tensor | None:
    if not value.requires_grad:
        return None
    return torch.autograd.grad(value, leaf, weights, True, create_graph, allow_unused=True)[0]


@torch.enable_grad()
def local_dependencies(question: Question, source: Target, target: Target, seed: Mask) -> Mask | None:
    leaf, value = _differentiable(question, source, target)
    return _nonzero(_pulled_back(value, leaf, _weighted(seed, value)))


@torch.enable_grad()
def local_influence(question: Question, source: Target, target: Target, seed: Mask) -> Mask | None:
    leaf, value = _differentiable(question, source, target)
    probe = torch.zeros_like(value, requires_grad=True)
    try:
        gradient = _pulled_back(value, leaf, probe, create_graph=True)
        return None if gradient is None else _nonzero(_pulled_back(gradient, probe, _weighted(seed, leaf)))
    except RuntimeError as error:
        raise GraphSurgeonError(
            f"gs.influence with `local=True` differentiates the backward pass, and that failed: {error}. Use "
            "gs.dependencies, or trace under `sdpa_kernel(SDPBackend.MATH)`."
        ) from error
