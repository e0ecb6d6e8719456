"""The oracle for per-sample gradients: one backward for each sample."""

import torch

import graphsurgeon as gs
from tests.oracle import assert_close


def by_loop(model, args):
    weights, rows = [p for p in model.parameters() if p.requires_grad], []
    for i in range(len(args[0])):
        grads = torch.autograd.grad(model(*(arg[i : i + 1] for arg in args)), weights, materialize_grads=True)
        rows.append(torch.cat([grad.flatten() for grad in grads]))
    return torch.stack(rows)


def assert_like_a_loop(model, args, tolerance=1e-6, **options):
    found, expected = gs.per_sample_grads(model, args, **options), by_loop(model, args)
    weights = torch.randn_like(found.losses)
    assert list(found) == [name for name, p in model.named_parameters() if p.requires_grad]
    assert_close(found.matrix(), expected, tolerance)
    assert_close(torch.cat([grads.reshape(len(grads), -1) for grads in found.values()], 1), expected, tolerance)
    assert_close(found.norms(), expected.norm(dim=1), tolerance)
    assert_close(found.gram(), expected @ expected.T, tolerance)
    assert_close(torch.cat([g.flatten() for g in found.weighted_sum(weights).values()]), weights @ expected, tolerance)
    assert all(parameter.grad is None for parameter in model.parameters())
