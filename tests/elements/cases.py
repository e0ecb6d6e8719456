"""Small calls that reach every element rule. Each is a function, then a shape or a tensor for each input.

The rules are exact on `CASES`, and upper bounds on `BOUNDS`. Sweeps and sparse patterns are tested on them too.
"""

import itertools

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from graphsurgeon._ask.gradients.pieces import call_node
from graphsurgeon._base._torch.grad_nodes import output_metas

aten = torch.ops.aten


def _holes(*shape):
    return torch.tensor(np.random.default_rng(1).random(shape) > 0.45).double()


def _writes(x, y):
    row, out = x[0], x.new_zeros(3, 4)
    x[:, ::2].mul_(y[:, :2])
    out[1:] = x[:2]
    out.t()[0] += y[:, 3]
    out.diagonal().add_(y[0, :3])
    return row, out.unsqueeze_(0), torch.add(x, 1, out=y)


def _recurrent(kind, **options):
    torch.manual_seed(0)
    layer = kind(2, 2, **options).double()
    return lambda x: layer(x)


def _attention(**options):
    return lambda q, k, v: F.scaled_dot_product_attention(q, k, v, **options)


def _math_attention(q, k, v):
    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(q, k, v, _holes(3, 3).bool())


def _statistics(x, mean, variance):
    return F.batch_norm(x, mean, variance.abs_(), training=True), mean, variance


MIN = torch.finfo(torch.float64).min
INDEX, QKV = torch.tensor([2, 0, 2]), [(1, 2, 3, 2)] * 3
CASES = {
    "broadcast": (lambda a, b: torch.maximum(a * b, torch.max(a, b).sin()), (3, 1), (2, 1, 2)),
    "zero factor": (lambda a, b: (a * _holes(3, 4) * b, b * 0, _holes(4) / b, a.addcmul(b, _holes(4))), (3, 4), (4,)),
    "where": (lambda a, b: (a.where(_holes(3, 4) > 0, b), a.masked_fill(b > 0, 1)), (3, 4), (4,)),
    "logic": (lambda a: ((a > 0) & (_holes(6) > 0), (a > 0) | (_holes(6) > 0), (a > 0).logical_or(_holes(6))), (6,)),
    "masked softmax": (lambda a: (a + _holes(4, 3) * MIN).softmax(-1), (4, 3)),
    "subtracted mask": (lambda a: (a - _holes(4, 3) * -MIN).minimum(_holes(3) * 9 + 9).softmax(-1), (4, 3)),
    "filled softmax": (lambda a: a.masked_fill(torch.ones(3, 3).triu(1) > 0, -torch.inf).log_softmax(-1).exp(), (3, 3)),
    "dropout": (lambda a: a + F.dropout(a, 0.5) + torch.rand_like(a), (5,)),
    "masked linear": (lambda x, w, b: F.linear(x, w * _holes(3, 4), b), (2, 4), (3, 4), (3,)),
    "masked bmm": (lambda a, b: (a * _holes(2, 2, 3)) @ b, (2, 2, 3), (2, 3, 2)),
    "vectors": (lambda a, b: (a @ (b * _holes(3)), b @ b, torch.addr(a, a[:, 0], b), b.vdot(b)), (2, 3), (3,)),
    "addbmm": (
        lambda a, b: (a[0].addbmm(a, b), a.baddbmm(a, b, beta=0), b[0, 0].addmv(a[0], a[1, 0])),
        (2, 2, 2),
        (2, 2, 2),
    ),
    "convolution": (lambda x, w, b: F.conv2d(x, w, b, (2, 1), (1, 2), (1, 2), 2), (1, 4, 4, 3), (2, 2, 2, 3), (2,)),
    "transposed": (lambda x, w, b: F.conv_transpose1d(x, w, b, 3, 1, 1, 2, 2), (2, 4, 3), (4, 2, 2), (4,)),
    "masked convolution": (lambda x, w: F.conv2d(x, w * _holes(2, 2, 3, 3), padding=1), (1, 2, 3, 4), (2, 2, 3, 3)),
    "masked transposed": (lambda x: F.conv_transpose1d(x, _holes(2, 3, 3), stride=2), (2, 2, 3)),
    "pools": (
        lambda x: (F.max_pool2d(x, 2, 2, 1, ceil_mode=True), F.avg_pool2d(x, 2), F.max_pool1d(x[0], 2, 1, 0, 2)),
        (1, 1, 3, 5),
    ),
    "pools in 3d": (lambda x: (F.max_pool3d(x, 2, 1), F.avg_pool3d(x, 2, 1)), (1, 2, 3, 2)),
    "adaptive": (
        lambda x: (
            F.adaptive_avg_pool2d(x, (2, 3)),
            F.adaptive_max_pool2d(x, 2),
            F.adaptive_avg_pool3d(x, 2),
            F.adaptive_max_pool3d(x, 2),
        ),
        (1, 2, 3, 4),
    ),
    **{
        f"{mode} {options}": (lambda x, m=mode, o=options: F.interpolate(x, mode=m, **o), (1, 1, *(5, 2, 2)[:n]))
        for mode, ns in {
            "nearest": (1, 2, 3),
            "nearest-exact": (1, 2, 3),
            "linear": (1,),
            "bilinear": (2,),
            "bicubic": (2,),
            "trilinear": (3,),
        }.items()
        for n in ns
        for options in (
            {"scale_factor": (1.7,) * n},
            {"size": (3, 2, 3)[:n]},
            *([{"size": (2, 3), "antialias": True}] if mode[:2] == "bi" else []),
        )
    },
    "attention": (_attention(), *QKV),
    "causal attention": (_attention(is_causal=True), (1, 1, 3, 2), (1, 1, 4, 2), (1, 1, 4, 2)),
    "masked attention": (_attention(attn_mask=_holes(2, 3, 3)[None] > 0), *QKV),
    "row masked by the minimum": (_attention(attn_mask=torch.ones(3, 3).tril().double() * MIN), *QKV),
    "learned bias": (lambda q, b: _attention(attn_mask=b + _holes(3, 3) * MIN)(q, q, q), (1, 1, 3, 2), (3, 3)),
    "grouped queries": (_attention(enable_gqa=True), (1, 4, 2, 2), (1, 2, 2, 2), (1, 2, 2, 2)),
    "math attention": (_math_attention, *QKV),
    "layer norm": (
        lambda x, w, b: (F.layer_norm(x, (2, 2), w, b), F.rms_norm(x, (2,), w[0])),
        (2, 2, 2),
        (2, 2),
        (2, 2),
    ),
    "group norm": (lambda x, w: (F.group_norm(x, 2, w, w), F.instance_norm(x)), (2, 4, 3), (4,)),
    "batch norm": (lambda x, m, w: F.batch_norm(x, m, w.abs() + 1, w, m), (3, 2, 2), (2,), (2,)),
    "running statistics": (_statistics, (3, 2, 2), (2,), (2,)),
    "weight norm": (lambda v, g: torch._weight_norm(v, g, 0), (2, 3), (2, 1)),
    "lstm": (_recurrent(nn.LSTM, num_layers=2), (3, 2, 2)),
    "gru": (_recurrent(nn.GRU, bidirectional=True), (3, 2, 2)),
    "rnn": (_recurrent(nn.RNN, batch_first=True), (2, 3, 2)),
    "constant indices": (
        lambda x: (x[INDEX], x[:, INDEX], x[INDEX, :, INDEX], x[_holes(3, 3) > 0], x.index_select(1, INDEX)),
        (3, 3, 3),
    ),
    "free indices": (
        lambda x, i: (x[i], x[torch.arange(3), i], x.gather(1, i[None]), F.embedding(i, x)),
        (3, 3),
        INDEX,
    ),
    "constant gather": (
        lambda x: (x.gather(0, INDEX[None]), F.embedding(INDEX, x), aten._unsafe_index(x, [INDEX])),
        (3, 3),
    ),
    "scatter": (
        lambda x, y: (
            x.scatter(1, INDEX[:, None], y),
            x.scatter_add(0, INDEX[None], y),
            x.scatter_reduce(0, INDEX[None], y, "sum", include_self=False),
        ),
        (3, 3),
        (3, 3),
    ),
    "free scatter": (lambda x, y, i: (x.scatter_add(0, i[None], y), x.index_add(0, i, y)), (3, 3), (3, 3), INDEX),
    "put": (
        lambda x, y: (
            x.index_put((INDEX[:2],), y[0]),
            x.index_copy(1, INDEX[:2], y[:, :2]),
            x.index_fill(0, INDEX, 1),
            x.index_reduce(0, INDEX, y, "mean"),
        ),
        (3, 3),
        (3, 3),
    ),
    "put by mask": (
        lambda x, y: (x.index_put((y[:, 0] > 0,), y[0, 1]), x.index_put((_holes(3, 2) > 0,), y[0, 0])),
        (3, 2),
        (3, 2),
    ),
    "joins": (
        lambda a, b: (
            torch.cat([a, b], 1),
            torch.stack([a, b], -1),
            a.slice_scatter(b[:1], 0, 1),
            a.select_scatter(b[0], 0, 0),
        ),
        (2, 3),
        (2, 3),
    ),
    "cuts": (
        lambda x: (
            x[1::2],
            x.split(3, 1),
            x.split([1, 3]),
            x.unbind(1),
            x.unsafe_chunk(2),
            x.unsafe_split_with_sizes([3, 1]),
        ),
        (4, 4),
    ),
    "views": (
        lambda x: (
            x.permute(2, 0, 1).reshape(4, 3).t(),
            x.view(4, 3)[None].squeeze(0),
            x[:, :1].expand(2, 2, 2),
            x.mT,
            x.as_strided((2, 2), (1, 3), 2),
        ),
        (2, 3, 2),
    ),
    "moves": (
        lambda x: (
            x.flip(0),
            x.roll(1, 1),
            x.repeat(2, 1),
            x.unfold(1, 2, 1),
            x.diagonal(),
            x.tril(),
            x.triu(1),
            x.rot90(),
            x.diag_embed(),
        ),
        (3, 3),
    ),
    "rolls": (lambda x: (x.roll(4), x.roll((1, -1), (0, -1)), x.roll(2, 0), x.roll(6), x[0, 0].roll(1)), (2, 3)),
    "shuffles": (
        lambda x: (
            F.pixel_shuffle(x, 2),
            F.pixel_unshuffle(x, 2),
            F.channel_shuffle(x, 2),
            F.unfold(x, 2, padding=1),
            F.fold(x.flatten(2), (3, 3), 2),
        ),
        (1, 4, 2, 2),
    ),
    **{
        f"{mode} padding {n}": (lambda x, m=mode, n=n: F.pad(x, (1, 2, 0, 1, 1, 0)[: 2 * n], m), (1, *(2, 2, 3)[-n:]))
        for mode, n in itertools.product(("constant", "reflect", "replicate", "circular"), (1, 2, 3))
    },
    "packing": (lambda x: nn.utils.rnn.pack_padded_sequence(x, [3, 1]).data, (3, 2, 2)),
    "bilinear": (F.bilinear, (2, 2), (2, 3), (2, 2, 3)),
    "buckets": (lambda x: torch.bucketize(x, torch.tensor([-1.0, 0.5])), (3,)),
    "masking term": (lambda a: torch.addmm(_holes(3, 3) * MIN, a, torch.ones(2, 3).double()), (3, 2)),
    "cropping": (lambda x: F.pad(x, (-1, 2, 1, -1)), (3, 3)),
    "writes": (_writes, (3, 4), (3, 4)),
    "fills": (lambda x, y: (x[0].fill_(y[0]), x[1].zero_(), x[2].uniform_(), x), (4, 2), (2,)),
    "reductions": (
        lambda x: [
            getattr(torch, name)(x, 1)
            for name in "sum nansum mean prod amax amin max min "
            "argmax argmin var std var_mean std_mean logsumexp median nanmedian mode".split()
        ],
        (2, 3),
    ),
    "more reductions": (
        lambda x: (
            x.aminmax(dim=0),
            (x > 0).any(1),
            (x > 0).all(),
            x.norm(dim=1),
            x.kthvalue(1),
            x.count_nonzero(1),
            aten.norm(x, 2, [0]),
        ),
        (2, 3),
    ),
    "scans": (lambda x: (x.cumsum(1), x.cumprod(0), x.cummax(1).values, x.cummin(0).values, x.logcumsumexp(1)), (2, 3)),
    "sorts": (lambda x: (x.sort(0), x.topk(2)), (2, 3)),
    "cross and glu": (lambda a, b: (torch.linalg.cross(a, b), F.glu(a, 0)), (2, 3), (1, 3)),
    "distances": (lambda a, b: (torch.cdist(a, b), aten._euclidean_dist(a[0], b)), (2, 2, 2), (3, 2)),
    "class losses": (
        lambda x, w: (
            F.nll_loss(x, INDEX, w.exp(), reduction="none", ignore_index=0),
            F.nll_loss(x[None, :, :, None], INDEX[None, :, None]),
        ),
        (3, 3),
        (3,),
    ),
    "free classes": (lambda x, i: F.cross_entropy(x, i, reduction="none"), (3, 3), INDEX),
    "losses": (
        lambda a, b: [
            loss(a.sigmoid(), b.sigmoid(), reduction=r)
            for r in ("none", "sum")
            for loss in (
                F.mse_loss,
                F.smooth_l1_loss,
                F.huber_loss,
                F.soft_margin_loss,
                F.binary_cross_entropy,
                F.binary_cross_entropy_with_logits,
            )
        ],
        (3,),
        (3,),
    ),
    "activations": (
        lambda x, w: [
            F.prelu(x, w),
            x.float().double(),
            1 - x,
            x // 0.3,
            *(
                getattr(F, name)(x)
                for name in "hardswish hardsigmoid hardtanh hardshrink softshrink softplus "
                "leaky_relu elu celu mish gelu silu logsigmoid".split()
            ),
            F.threshold(x, 0.0, 1.0),
        ],
        (2, 2),
        (2,),
    ),
    "complex": (
        lambda a, b: (
            torch.view_as_real(torch.complex(a, b).conj().resolve_conj()).sum(-1),
            torch.polar(a, b),
            torch.view_as_complex(a),
        ),
        (2, 2),
        (2, 2),
    ),
    "makers": (
        lambda x: [
            x + t
            for t in (
                torch.zeros_like(x),
                torch.ones_like(x),
                torch.full_like(x, 2),
                x.new_ones(1),
                x.new_full((1,), 2),
                torch.randn_like(x),
            )
        ],
        (3,),
    ),
}


def _pulled_back(fn, shape):
    """The kernel by which `fn` passes a gradient back. A recording does not open `autograd.grad`, so call its node."""

    class Backward(torch.autograd.Function):
        @staticmethod
        def forward(ctx, gradient):
            return call_node(node, [gradient, *[None] * others])[0]

    result = fn(torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).requires_grad_())
    node, others = result.grad_fn, len(output_metas(result.grad_fn)[0]) - 1
    others += 2 * ("GroupNorm" in node.name() and not others)
    return Backward.apply, tuple(result.shape)


_WEIGHT = torch.randn(2, 1, 2, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
CASES |= {
    f"backward of {name}": _pulled_back(*case)
    for name, case in {
        "a slice": (lambda x: x[:, 1::2], (2, 4)),
        "a selection": (lambda x: x[1], (2, 3)),
        "windows": (lambda x: x.unfold(0, 2, 1), (4,)),
        "a pool": (lambda x: F.avg_pool2d(x, 2, 1), (1, 3, 3)),
        "an interpolation": (lambda x: F.interpolate(x, scale_factor=2, mode="linear"), (1, 1, 3)),
        "a lookup": (lambda x: F.embedding(torch.tensor([2, 0, 2]), x), (3, 2)),
        "a convolution": (lambda x: F.conv1d(x, _WEIGHT, stride=2, groups=2), (2, 2, 5)),
    }.items()
}
CASES["backward of a loss"] = (lambda g, x, y: aten.mse_loss_backward(g, x, y, 0), (3,), (3,), (3,))
BOUNDS = {
    **{
        f"backward of {name}": _pulled_back(*case)
        for name, case in {
            "softmax": (lambda x: x.softmax(1), (2, 3)),
            "layer norm": (lambda x: F.layer_norm(x, (3,)), (2, 3)),
            "group norm": (lambda x: F.group_norm(x, 1), (2, 2, 2)),
            "batch norm": (lambda x: F.batch_norm(x, None, None, training=True), (3, 2)),
            "attention": (lambda x: F.scaled_dot_product_attention(x, x.sin(), x.cos()), (2, 2, 2, 2)),
        }.items()
    },
    "experts": (
        lambda x, w: aten._grouped_mm(x.float(), w.float(), torch.tensor([1, 3], dtype=torch.int32)),
        (3, 4),
        (2, 4, 4),
    ),
    "an unknown op": (lambda x: x.renorm(2, 0, 1), (2, 2)),
    "an index read as a number": (lambda x, i: x[i], (3, 2), torch.tensor(2)),
    "numbers read from memory": (lambda x: torch.tensor([x[0], x[1]]), (3,)),
    "a transform": (lambda x: torch.fft.irfft(torch.fft.rfft(x).square()), (2, 4)),
    "a grid": (lambda x, grid: F.grid_sample(x, grid, align_corners=True), (2, 2, 2, 2), (2, 1, 2, 2)),
}


def inputs_for(specs):
    return [spec if isinstance(spec, torch.Tensor) else torch.randn(spec, dtype=torch.float64) for spec in specs]
