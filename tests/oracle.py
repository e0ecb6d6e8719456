"""Comparisons with eager PyTorch, and counts of the work done."""

from collections import Counter

import torch
from torch.utils._python_dispatch import TorchDispatchMode

COSTLY = ("mm", "addmm", "bmm", "baddbmm", "convolution", "mkldnn_rnn_layer", "linear", "conv2d", "matmul")


class Kernels(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.counts[op.overloadpacket.__name__] += 1
        return op(*args, **(kwargs or {}))


def kernels_run_by(action):
    with Kernels() as kernels:
        action()
    return kernels.counts


def costly_kernels_run_by(action):
    return sum(count for name, count in kernels_run_by(action).items() if name in COSTLY or "attention" in name)


def tensors_in(value):
    """Written apart from the library's own flattening, which it checks."""
    if isinstance(value, torch.Tensor):
        return [value.to_padded_tensor(0) if value.is_nested else value]
    if isinstance(value, dict):
        value = list(value.values())
    elif hasattr(value, "__dict__") and not isinstance(value, (torch.nn.Module, type, list)):
        value = list(vars(value).values())
    return [tensor for item in value for tensor in tensors_in(item)] if isinstance(value, (list, tuple)) else []


def assert_close(found, expected, tolerance=1e-8):
    found, expected = tensors_in(found), tensors_in(expected)
    assert len(found) == len(expected)
    for a, b in zip(found, expected, strict=True):
        scale = float(b.detach().nan_to_num(0, 0, 0).abs().max()) if b.numel() and b.is_floating_point() else 0
        torch.testing.assert_close(
            a.detach(), b.detach(), rtol=tolerance, atol=tolerance * max(1, scale), equal_nan=True
        )


def loss_of(output):
    terms = [
        (t * torch.linspace(-1, 2, t.numel()).view(t.shape).to(t)).sin().sum()
        for t in tensors_in(output)
        if t.requires_grad
    ]
    return sum(terms) if terms else None


def gradients(output, leaves, order=2):
    """The gradients of a fixed loss on `output`, and those of a loss on these."""
    found = []
    leaves = [leaf for leaf in leaves if leaf.requires_grad]
    for level in range(order):
        loss = loss_of(output)
        if loss is None or not leaves:
            break
        output = torch.autograd.grad(loss, leaves, create_graph=level + 1 < order, retain_graph=True, allow_unused=True)
        found += [torch.zeros_like(leaf) if grad is None else grad for leaf, grad in zip(leaves, output, strict=True)]
    return found + [torch.zeros_like(leaf) for leaf in leaves] * (order - len(found) // max(1, len(leaves)))


def assert_same_at_every_order(found, found_leaves, expected, expected_leaves, order=2, tolerance=1e-8):
    assert_close(found, expected, tolerance)
    assert [t.requires_grad for t in tensors_in(found)] == [t.requires_grad for t in tensors_in(expected)]
    assert_close(gradients(found, found_leaves, order), gradients(expected, expected_leaves, order), tolerance)


def ran_a_graph(module):
    """In its latest call."""
    return module.gs_report.served_by == "graph"
