"""Comparing a compiled step with eager PyTorch."""

import contextlib
from unittest import mock

import torch

import graphsurgeon as gs
from graphsurgeon._graphs.kernels.audit import Audit
from graphsurgeon._graphs.kernels.cost import count_flops
from graphsurgeon._train.compile.node import StepCall
from tests.oracle import assert_close, loss_of, tensors_in


def always_compiled(fn, **options):
    """Asking for CUDA graphs compiles a step that has nothing to merge. On a CPU it then runs uncaptured."""
    return gs.compile(fn, cuda_graphs=True, **options)


@contextlib.contextmanager
def flat_backward():
    """Fails if backward rebuilds eager's history, which would hide a broken backward half."""
    with mock.patch.object(StepCall, "_rebuilt", side_effect=AssertionError("backward did not use the compiled half")):
        yield


def flops_of(action):
    with Audit() as audit:
        action()
    return count_flops(audit.costs)


def first_order(output, leaves, **options):
    """With None where no gradient arrives."""
    loss, leaves = loss_of(output), [leaf for leaf in leaves if leaf.requires_grad]
    return [] if loss is None or not leaves else torch.autograd.grad(loss, leaves, allow_unused=True, **options)


def assert_same_gradients(found, expected, tolerance=1e-8):
    assert [gradient is None for gradient in found] == [gradient is None for gradient in expected]
    assert_close(found, expected, tolerance)


def assert_same_step(step, fn, args, leaves, tolerance=1e-8):
    """On values, gradients and random state. `fn` must change no other state."""
    results = []
    for each in (fn, step):
        torch.manual_seed(1)
        output = each(*args)
        with flat_backward():
            results.append((output, first_order(output, leaves), torch.get_rng_state()))
    (expected, gradients, state), found = results
    assert [t.requires_grad for t in tensors_in(found[0])] == [t.requires_grad for t in tensors_in(expected)]
    assert_close(found[0], expected, tolerance)
    assert_same_gradients(found[1], gradients, tolerance)
    assert torch.equal(found[2], state)
