"""Embedding bags have a closed form, and a reentrant checkpoint is never taken for a zero gradient."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import graphsurgeon as gs
from graphsurgeon._ask.gradients.pieces import AnyNode


@pytest.mark.parametrize("options", [{}, {"padding_idx": 2}, {"include_last_offset": True}])
@pytest.mark.parametrize("mode", ["sum", "weighted", "mean", "max"])
def test_a_bag_takes_no_backward_pass_for_each_sample(mode, options, monkeypatch):
    monkeypatch.delattr(AnyNode, "samples")
    bag = nn.EmbeddingBag(7, 3, mode=mode.replace("weighted", "sum"), **options)
    ids, weights = torch.tensor([1, 2, 1, 4, 2, 5, 6, 0]), torch.rand(8) if mode == "weighted" else None
    offsets = torch.tensor([0, 4, 4, 5] + [8] * bag.include_last_offset)

    def losses(ids, offsets):
        return bag(ids, offsets, weights).sin().sum(1)

    found = gs.per_sample_grads(losses, (ids, offsets), params=bag, batch_dim=None)
    expected = [torch.autograd.grad(losses(ids, offsets)[i], bag.weight)[0].flatten() for i in range(4)]
    torch.testing.assert_close(found.matrix(), torch.stack(expected))


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("where", ["first", "last", "all"])
def test_a_reentrant_checkpoint_names_its_remedy(where):
    a, b, x = nn.Linear(3, 3), nn.Linear(3, 1), torch.randn(4, 3)

    def losses(x, use_reentrant):
        def call(layer, x, is_saved):
            return checkpoint(layer, x, use_reentrant=use_reentrant) if is_saved else layer(x)

        return call(b, call(a, x, where != "last"), where != "first")[:, 0]

    for params in (None, [a.weight]):
        with pytest.raises(gs.GraphSurgeonError, match="use_reentrant=False"):
            gs.per_sample_grads(losses, (x, True), params=params)
    expected = [torch.autograd.grad(b(a(row)), a.weight)[0].flatten() for row in x]
    found = gs.per_sample_grads(losses, (x, False), params=[a.weight])
    torch.testing.assert_close(found.matrix(), torch.stack(expected))
