"""FLOPs of ATen kernels: PyTorch's own formulas, and ours for kernels that its counter misses."""

import functools
import math
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import torch
from torch import Size, Tensor

aten = torch.ops.aten
_EXTRA: dict[Any, Callable[..., int]] = {}


class Cost(NamedTuple):
    """A costly kernel with shapes for its tensors. Counting waits until someone asks."""

    packet: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any


def shapes_of(value: Any) -> Any:
    if isinstance(value, Tensor):
        if value.is_nested:  # Counted as one batch of sequences of the mean length.
            return Size((value.size(0), value.numel() // max(1, value.size(0) * value.size(-1)), value.size(-1)))
        return value.shape
    return type(value)([shapes_of(item) for item in value]) if type(value) in (tuple, list) else value


def cost_of(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Cost:
    return Cost(op.overloadpacket, shapes_of(args), {k: shapes_of(v) for k, v in kwargs.items()}, shapes_of(result))


@functools.cache
def _formulas() -> dict[Any, Callable[..., int]]:
    from torch.utils.flop_counter import flop_registry

    # The low-level attention formulas read the values of their arguments, which we do not keep.
    needs_values = ("_flash_attention", "_efficient_attention")
    usable = {op: rule for op, rule in flop_registry.items() if not op.__name__.startswith(needs_values)}
    return {**_EXTRA, **usable}


def is_costly(packet: Any) -> bool:
    return packet in _formulas()


def count_flops(costs: Iterable[Cost]) -> int:
    return sum(_formulas()[cost.packet](*cost.args, **cost.kwargs, out_val=cost.result) for cost in costs)


def _formula(*packets: Any) -> Callable[[Callable[..., int]], Callable[..., int]]:
    def register(rule: Callable[..., int]) -> Callable[..., int]:
        _EXTRA.update(dict.fromkeys(packets, rule))
        return rule

    return register


@_formula(aten.mv, aten.dot, aten.vdot)
def _matrix_vector(first: Size, *_: Any, **__: Any) -> int:
    return 2 * math.prod(first)


@_formula(aten.addmv)
def _add_matrix_vector(bias: Size, matrix: Size, *_: Any, **__: Any) -> int:
    return 2 * math.prod(matrix)


@_formula(aten._scaled_dot_product_flash_attention_for_cpu)
def _attention(query: Size, key: Size, value: Size, *_: Any, **__: Any) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (query[-1] + value[-1])


@_formula(aten._scaled_dot_product_flash_attention_for_cpu_backward)
def _attention_backward(grad: Size, query: Size, key: Size, value: Size, *_: Any, **__: Any) -> int:
    return 2 * math.prod(query[:-1]) * key[-2] * (3 * query[-1] + 2 * value[-1])


@_formula(aten.mkldnn_rnn_layer)
def _rnn_layer(steps: Size, input_weight: Size, hidden_weight: Size, *_: Any, **__: Any) -> int:
    return 2 * math.prod(steps[:-1]) * (math.prod(input_weight) + math.prod(hidden_weight))


@_formula(aten.mkldnn_rnn_layer_backward)
def _rnn_layer_backward(*args: Any, **_: Any) -> int:
    return 2 * _rnn_layer(*args)


@_formula(aten._cudnn_rnn)
def _rnn(steps: Size, weights: list[Size], *_: Any, **__: Any) -> int:
    return 2 * math.prod(steps[:-1]) * sum(math.prod(weight) for weight in weights if len(weight) == 2)


@_formula(aten._native_multi_head_attention)
def _fused_attention(query: Size, key: Size, *_: Any, **__: Any) -> int:
    return 4 * math.prod(query) * (2 * query[-1] + key[-2])


@_formula(aten._transformer_encoder_layer_fwd)
def _fused_encoder_layer(source: Size, *rest: Any, **_: Any) -> int:
    feed_forward_weight = rest[13]
    return _fused_attention(source, source) + 4 * math.prod(source[:-1]) * math.prod(feed_forward_weight)
