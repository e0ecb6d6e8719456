"""Fused kernels, opened into the plain ops that they stand for."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from graphsurgeon._base.tree import Tree

# Under `without_vendor_kernels`, these functions run their time steps as plain ops.
RECURRENT = frozenset("lstm gru rnn_tanh rnn_relu".split())


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    width: int,
    heads: int,
    in_weight: Tensor,
    in_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    average: bool = True,
    mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    parts = zip((query, key, value), in_weight.chunk(3), in_bias.chunk(3), strict=True)
    q, k, v = (F.linear(x, w, b).unflatten(-1, (heads, -1)).transpose(1, 2) for x, w, b in parts)
    scores = q @ k.transpose(-1, -2) * (width // heads) ** -0.5
    if mask is not None:  # Any nonzero entry masks. Type 1 is a mask of padded keys.
        scores = scores.masked_fill((mask[:, None, None] if mask_type == 1 else mask).bool(), -torch.inf)
    weights = scores.softmax(-1)
    output = F.linear((weights @ v).transpose(1, 2).flatten(2), out_weight, out_bias)
    return output, None if not need_weights else weights.mean(1) if average else weights


def _encoder_layer(x: Tensor, width: int, heads: int, *rest: Any) -> Tensor:
    projections: Any = rest[:4]
    (use_gelu, norm_first, eps), norms, linears = rest[4:7], rest[7:11], rest[11:15]
    mask, mask_type = (*rest[15:], None, None)[:2]

    def attend(h: Tensor) -> Tensor:
        return OPENED["_native_multi_head_attention"](
            h, h, h, width, heads, *projections, mask, False, False, mask_type
        )[0]

    def feed(h: Tensor) -> Tensor:
        return F.linear((F.gelu if use_gelu else F.relu)(F.linear(h, *linears[:2])), *linears[2:])

    for block, (weight, bias) in ((attend, norms[:2]), (feed, norms[2:])):
        if norm_first:
            x = x + block(F.layer_norm(x, (width,), weight, bias, eps))
        else:
            x = F.layer_norm(x + block(x), (width,), weight, bias, eps)
    return x


def _biased(gates: Tensor, bias: Tensor | None) -> Tensor:
    return gates if bias is None else gates + bias


def _lstm_cell(
    from_input: Tensor,
    from_state: Tensor,
    cell: Tensor,
    input_bias: Tensor | None = None,
    state_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    i, f, g, o = (_biased(from_input, input_bias) + _biased(from_state, state_bias)).chunk(4, 1)
    i, f, g, o = i.sigmoid(), f.sigmoid(), g.tanh(), o.sigmoid()
    cell = f * cell + i * g
    return o * cell.tanh(), cell


def _gru_cell(
    from_input: Tensor,
    from_state: Tensor,
    state: Tensor,
    input_bias: Tensor | None = None,
    state_bias: Tensor | None = None,
) -> tuple[Tensor, ...]:
    (ir, iz, in_), (hr, hz, hn) = (
        _biased(from_input, input_bias).chunk(3, 1),
        _biased(from_state, state_bias).chunk(3, 1),
    )
    reset, keep = (ir + hr).sigmoid(), (iz + hz).sigmoid()
    new = (in_ + reset * hn).tanh()
    return (new + keep * (state - new),)


OPENED: dict[str, Callable[..., Tree]] = {
    "_native_multi_head_attention": _attention,
    "_transformer_encoder_layer_fwd": _encoder_layer,
    "_thnn_fused_lstm_cell": _lstm_cell,
    "_thnn_fused_gru_cell": _gru_cell,
}
