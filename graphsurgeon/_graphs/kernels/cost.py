"""FLOPs of ATen kernels: PyTorch's own formulas, and ours for kernels that its counter misses."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Size, Tensor

from graphsurgeon._base import _torch
from graphsurgeon._base.tree import Tree

aten = torch.ops.aten
_EXTRA: dict[Any, Callable[..., int]] = {}
ATTENTIONS = (
    "_scaled_dot_product_flash_attention_for_cpu _scaled_dot_product_flash_attention "
    "_scaled_dot_product_efficient_attention _scaled_dot_product_cudnn_attention "
    "_scaled_dot_product_fused_attention_overrideable"
)


class Cost(NamedTuple):
    """A costly kernel with shapes for its tensors. Counting waits until someone asks."""

    packet: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Tree


class PackedWeights(NamedTuple):
    """A quantized layer's weights. Their shape takes unpacking, which waits too."""

    weights: Any


def shapes_of(value: Tree) -> Tree:
    if isinstance(value, Tensor):
        if value.is_nested:  # Counted as one batch of sequences of the mean length.
            return Size((value.size(0), value.numel() // max(1, value.size(0) * value.size(-1)), value.size(-1)))
        return value.shape
    if type(value) is torch.ScriptObject and _torch.is_packed_weights(value):
        return PackedWeights(value)
    return type(value)([shapes_of(item) for item in value]) if type(value) in (tuple, list) else value


def cost_of(op: _torch.OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any], result: Tree) -> Cost:
    return Cost(op.overloadpacket, shapes_of(args), {k: shapes_of(v) for k, v in kwargs.items()}, shapes_of(result))


@functools.cache
def _formulas() -> dict[Any, Callable[..., int]]:
    from torch.utils.flop_counter import flop_registry

    # The low-level attention formulas read the values of their arguments, which we do not keep.
    needs_values = ("_flash_attention", "_efficient_attention")
    usable = {op: rule for op, rule in flop_registry.items() if not op.__name__.startswith(needs_values)}
    return {**usable, **_EXTRA}


def is_costly(packet: object) -> bool:
    return packet in _formulas()


def kind_of(cost: Cost) -> str:
    """As the backends' precision flags name it."""
    return next((kind for kind in ("conv", "rnn") if kind in cost.packet.__name__), "matmul")


def count_flops(costs: Iterable[Cost]) -> int:
    return sum(_formulas()[cost.packet](*cost.args, **cost.kwargs, out_val=cost.result) for cost in costs)


def _formula(*packets: object) -> Callable[[Callable[..., int]], Callable[..., int]]:
    def register(rule: Callable[..., int]) -> Callable[..., int]:
        _EXTRA.update(dict.fromkeys(packets, rule))
        return rule

    return register


@_formula(aten.mv, aten.dot, aten.vdot)
def _matrix_vector(first: Size, *_: object, **__: object) -> int:
    return 2 * math.prod(first)


@_formula(aten.addmv)
def _add_matrix_vector(bias: Size, matrix: Size, *_: object, **__: object) -> int:
    return 2 * math.prod(matrix)


def _ops(namespace: object, names: str, suffix: str = "") -> list[Any]:
    return [getattr(namespace, name + suffix) for name in names.split() if hasattr(namespace, name + suffix)]


# PyTorch's own formula refuses grouped queries in some releases.
@_formula(*_ops(aten, ATTENTIONS))
def _attention(query: Size, key: Size, value: Size, *_: object, **__: object) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


@_formula(*_ops(aten, ATTENTIONS, "_backward"))
def _attention_backward(grad: Size, query: Size, key: Size, value: Size, *_: object, **__: object) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (3 * query[-1] + 2 * value[-1])


@_formula(aten.mkldnn_rnn_layer)
def _rnn_layer(steps: Size, input_weight: Size, hidden_weight: Size, *_: object, **__: object) -> int:
    return 2 * math.prod(steps[:-1]) * (math.prod(input_weight) + math.prod(hidden_weight))


@_formula(aten.mkldnn_rnn_layer_backward)
def _rnn_layer_backward(*args: Any, **_: object) -> int:
    return 2 * _rnn_layer(*args)


@_formula(aten._cudnn_rnn)
def _rnn(steps: Size, weights: list[Size], *_: object, **__: object) -> int:
    return 2 * math.prod(steps[:-1]) * sum(math.prod(weight) for weight in weights if len(weight) == 2)


@_formula(aten._cudnn_rnn_backward)
def _cudnn_rnn_backward(*args: Any, **_: object) -> int:
    return (1 + args[-1][3]) * _rnn(*args)  # The weights' gradients are optional.


@_formula(*_ops(aten, "_grouped_mm _scaled_grouped_mm _int_mm"))
def _grouped_product(left: Size, right: Size, *_: object, **__: object) -> int:
    """The groups part a dimension of each operand that has only two."""
    return 2 * math.prod(left[-2:]) * right[-1] * (left[0] if len(left) == len(right) == 3 else 1)


@_formula(
    *_ops(torch.ops.quantized, "linear linear_relu linear_tanh linear_leaky_relu linear_dynamic linear_relu_dynamic"),
    *_ops(torch.ops.quantized, "linear_dynamic_fp16 linear_relu_dynamic_fp16 conv2d_add conv2d_add_relu"),
    *(op for suffix in ("", "_relu", "_dynamic") for op in _ops(torch.ops.quantized, "conv1d conv2d conv3d", suffix)),
)
def _quantized_layer(*args: object, out_val: Size, **_: object) -> int:
    return 2 * math.prod(out_val) * math.prod(_unpacked(args)[1:])


@_formula(*_ops(torch.ops.quantized, "conv_transpose1d conv_transpose2d conv_transpose3d"))
def _quantized_transposed(source: Size, *args: object, **_: object) -> int:
    return 2 * math.prod(source) * math.prod(_unpacked(args)[1:])


def _unpacked(args: tuple[Any, ...]) -> Size:
    return next(arg for arg in args if type(arg) is PackedWeights).weights.unpack()[0].shape


@_formula(aten._native_multi_head_attention)
def _fused_attention(query: Size, key: Size, *_: object, **__: object) -> int:
    return 4 * math.prod(query) * (2 * query[-1] + key[-2])


@_formula(aten._transformer_encoder_layer_fwd)
def _fused_encoder_layer(source: Size, *rest: Any, **_: object) -> int:
    feed_forward_weight = rest[13]
    return _fused_attention(source, source) + 4 * math.prod(source[:-1]) * math.prod(feed_forward_weight)


@_formula(aten._fft_c2c)
def _fft(signal: Size, dims: list[int], *_: object, **__: object) -> int:
    """The usual count, 5 n log2(n) for each transform of n points."""
    return round(5 * int(math.prod(signal)) * math.log2(max(1, int(math.prod(signal[dim] for dim in dims)))))


@_formula(aten._fft_r2c)
def _fft_of_reals(signal: Size, dims: list[int], *_: object, **__: object) -> int:
    return _fft(signal, dims) // 2


@_formula(aten._fft_c2r)
def _fft_to_reals(spectrum: Size, dims: list[int], *_: object, out_val: Size, **__: object) -> int:
    return _fft_of_reals(out_val, dims)


def rough_seconds(size: int, flops: int) -> float:
    """For a kernel that moves `size` bytes, on a rough machine. It only has to tell a saving from none."""
    return 2e-6 + size * 1e-10 + flops * 1e-11
