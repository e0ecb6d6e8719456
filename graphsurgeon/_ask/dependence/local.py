"""The gradient-based answer: which entries of the Jacobian are nonzero at the recorded values."""

import torch
from torch import Tensor

from graphsurgeon._ask.dependence.question import Question
from graphsurgeon._base import tree
from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._graphs.autograd.pulling import pulled, uneven_seed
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


def _reached(output: Tensor, source: Tensor, seed: Mask) -> Mask:
    weights = uneven_seed(output) * torch.from_numpy(seed).squeeze(0).to(output.device)
    return (pulled(output, source, weights) != 0).cpu().numpy()[None]


@torch.enable_grad()
def local_dependencies(question: Question, source: Target, target: Target, seed: Mask) -> Mask:
    leaf, value = _differentiable(question, source, target)
    return _reached(value, leaf, seed)


@torch.enable_grad()
def local_influence(question: Question, source: Target, target: Target, seed: Mask) -> Mask:
    leaf, value = _differentiable(question, source, target)
    probe = torch.zeros_like(value, requires_grad=True)
    try:
        return _reached(pulled(value, leaf, probe, create_graph=True), probe, seed)
    except RuntimeError as error:
        raise GraphSurgeonError(
            f"gs.influence with `local=True` differentiates the backward pass, and that failed: {error}. Use "
            "gs.dependencies, or trace under `sdpa_kernel(SDPBackend.MATH)`."
        ) from error
