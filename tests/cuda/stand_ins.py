"""CPU code for the kernels that only CUDA has, and functions that call those as PyTorch does on a GPU."""

import contextlib

import torch
from torch.overrides import handle_torch_function, has_torch_function

from graphsurgeon._base import _torch

aten = torch.ops.aten


def _attended(query, key, value, bias, is_causal, offset=0):
    key, value = (each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value))
    scores = query @ key.mT / query.shape[-1] ** 0.5 + (0 if bias is None else bias)
    if is_causal:
        scores = scores.masked_fill(~torch.ones(scores.shape[-2:], dtype=torch.bool).tril(offset), -torch.inf)
    return scores.softmax(-1) @ value, scores.logsumexp(-1)


def _nothing(count):
    return [torch.zeros((), dtype=torch.int64) for _ in range(count)]


def _flash(query, key, value, dropout_p=0.0, is_causal=False, debug=False, *, scale=None):
    found = _attended(query, key, value, None, is_causal, key.shape[2] - query.shape[2])
    return *found, *_nothing(2), query.shape[2], key.shape[2], *_nothing(3)


def _efficient(query, key, value, bias, keeps, dropout_p=0.0, is_causal=False, *, scale=None):
    if dropout_p:  # The seed and offset stay on the host, for which "meta" stands where the CPU stands for a GPU.
        output, sums = _attended(query, key, value, bias, is_causal)
        return output * (torch.rand_like(output) >= dropout_p), sums, *(each.to("meta") for each in _nothing(2))
    return *_attended(query, key, value, bias, is_causal), *_nothing(2)


def _cudnn_attention(query, key, value, bias, keeps, dropout_p=0.0, is_causal=False, debug=False, *, scale=None):
    return *_attended(query, key, value, bias, is_causal), *_nothing(2), query.shape[2], key.shape[2], *_nothing(3)


_masks = torch.Generator()  # cuDNN's own state, which no seed of PyTorch's reaches here.


def _steps(x, buffer, hx, mask):
    size = hx.shape[-1]
    w_ih, w_hh = (part.view(size, -1) for part in buffer.split([size * x.shape[-1], size * size]))
    h, outputs = hx[0], []
    for step in x:
        outputs.append(h := (step @ w_ih.T + h @ w_hh.T).tanh())
    return torch.stack(outputs) * mask, h[None].clone()


def _rnn(x, weights, stride, buffer, hx, cx, mode, size, projection, layers, batch_first, dropout, train, *rest):
    mask = (torch.rand(*x.shape[:2], size, generator=_masks) >= dropout * train).to(x)
    return *_steps(x, buffer, hx, mask), x.new_empty(0), mask, buffer


def _rnn_backward(x, weights, stride, buffer, hx, cx, output, grad, grad_hy, grad_cy, *rest):
    size, mask = hx.shape[-1], rest[-2]
    w_ih, w_hh = (part.view(size, -1) for part in buffer.split([size * x.shape[-1], size * size]))
    states = [hx[0], *_steps(x, buffer, hx, 1)[0]]
    to_x, to_ih, to_hh = torch.zeros_like(x), torch.zeros_like(w_ih), torch.zeros_like(w_hh)
    carried = torch.zeros_like(hx[0]) if grad_hy is None else grad_hy[0]
    for t in reversed(range(len(x))):
        inner = (carried + (0 if grad is None else grad[t] * mask[t])) * (1 - states[t + 1] ** 2)
        to_x[t], carried = inner @ w_ih, inner @ w_hh
        to_ih += inner.T @ x[t]
        to_hh += inner.T @ states[t]
    mask.fill_(torch.nan)  # cuDNN works in its reserve.
    return to_x, carried[None].clone(), None, [to_ih, to_hh]


def _batch_norm(x, weight, bias, mean, variance, training, momentum, eps):
    """Its reserve holds the normalized input."""
    found = aten.native_batch_norm(x, weight, bias, None, None, True, momentum, eps)
    return *found, (x - found[1]) * found[2]


def _batch_norm_backward(x, grad, weight, running_mean, running_variance, mean, scale, eps, reserve):
    to_weight, to_bias = (grad * reserve).sum(0), grad.sum(0)
    to_x = (grad - (to_bias + reserve * to_weight) / len(x)) * scale * weight
    reserve.fill_(torch.nan)
    return to_x, to_weight, to_bias


@contextlib.contextmanager
def cuda_kernels():
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_scaled_dot_product_flash_attention", _flash, "CPU")
        library.impl("_scaled_dot_product_efficient_attention", _efficient, "CPU")
        library.impl("_scaled_dot_product_cudnn_attention", _cudnn_attention, "CPU")
        library.impl("_cudnn_rnn", _rnn, "CPU")
        library.impl("_cudnn_rnn_backward", _rnn_backward, "CPU")
        library.impl("cudnn_batch_norm", _batch_norm, "CPU")
        library.impl("cudnn_batch_norm_backward", _batch_norm_backward, "CPU")
        yield


def rnn(x, weights, dropout):
    """One torch function, as `torch.rnn_tanh` is. It reaches the weights' memory through a new tensor."""
    if has_torch_function([x]):
        return handle_torch_function(rnn, [x], x, weights, dropout)
    size = len(weights[0])
    with _torch.no_dispatch_modes():
        storage = weights[0].untyped_storage()
    buffer = x.new_empty(0).set_(storage, 0, [sum(weight.numel() for weight in weights)], [1])
    hx = x.new_zeros(1, x.shape[1], size)
    return aten._cudnn_rnn(x, weights, 2, buffer, hx, None, 1, size, 0, 1, False, dropout, True, False, [], None)[0]


def batch_norm(x, weight, bias):
    """One torch function, which does not show its reserve."""
    if has_torch_function([x]):
        return handle_torch_function(batch_norm, [x], x, weight, bias)
    return aten.cudnn_batch_norm(x, weight, bias, None, None, True, 0.1, 1e-5)[0]


rnn.__module__ = batch_norm.__module__ = "torch.nn.functional"  # Only PyTorch's own functions are put off.


class FlatRNN(torch.nn.Module):
    def __init__(self, dropout=0.0):
        super().__init__()
        first, second = (torch.randn(3 * 4 + 3 * 3) / 2).split([12, 9])
        self.w_ih, self.w_hh = torch.nn.Parameter(first.view(3, 4)), torch.nn.Parameter(second.view(3, 3))
        self.dropout = dropout

    def forward(self, x):
        return rnn(x, [self.w_ih, self.w_hh], self.dropout)
