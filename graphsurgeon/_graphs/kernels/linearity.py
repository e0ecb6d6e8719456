"""The arguments in which a kernel is linear while the others stay fixed. Every entry is checked numerically."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from graphsurgeon._graphs.kernels.graph import Step, Value, values_in


class Linear(NamedTuple):
    """One argument in which a kernel is linear, and what has to hold for that."""

    position: int  # Of a tensor, or of a list of tensors that count as one.
    unless: tuple[str, ...] = ()  # Arguments that have to be absent or zero.


LINEAR: dict[str, list[Linear]] = {}
PIECEWISE_LINEAR = frozenset(
    "relu leaky_relu abs hardtanh threshold clamp clamp_min clamp_max maximum minimum hardshrink softshrink".split()
)
_ACTIVATIONS = "tanh sigmoid silu gelu elu mish softplus leaky_relu threshold hardtanh log_sigmoid native_dropout"
_ELEMENTWISE = frozenset(
    ["mul", "div", "neg", "clone", "expand", *(f"{name}_backward" for name in _ACTIVATIONS.split())]
)


def _linear(names: str, position: int = 0, unless: str = "") -> None:
    for name in names.split():
        LINEAR.setdefault(name, []).append(Linear(position, tuple(unless.split())))


_linear("t transpose permute view _unsafe_view expand unsqueeze squeeze slice select diagonal unbind split")
_linear("split_with_sizes clone _to_copy neg sum mean cumsum flip roll repeat tril triu cat stack")
_linear("index index_select gather")
_linear("mm bmm mv dot mul linalg_cross")
_linear("mm bmm mv dot mul linalg_cross", 1)
_linear("convolution", 0, unless="bias")
_linear("convolution", 1, unless="bias")
_linear("div", unless="rounding_mode")
_linear("constant_pad_nd masked_fill", unless="value")
_linear("where", 1, unless="other")
_linear("where", 2, unless="self")
_linear("index_add scatter_add", 3, unless="self")
_linear("index_put", 2, unless="self")
_linear("_softmax_backward_data _log_softmax_backward_data max_pool2d_with_indices_backward embedding_dense_backward")
_linear(
    " ".join(
        f"{name}_backward"
        for name in f"""{_ACTIVATIONS} slice select diagonal convolution native_layer_norm native_group_norm
        native_batch_norm avg_pool2d _adaptive_avg_pool2d upsample_nearest2d upsample_bilinear2d nll_loss mse_loss
        _scaled_dot_product_flash_attention_for_cpu""".split()
    )
)


def linear_positions(step: Step, fills: Mapping[Value, float]) -> Iterator[int]:
    """`fills` has the values whose elements are all one known number."""
    if step.facts is None or step.draws or step.name not in LINEAR or not all(map(_is_real, step.outputs)):
        return
    for position, unless in LINEAR[step.name]:
        values = values_in(step.args[position : position + 1])
        if values and all(map(_is_real, values)) and all(_is_zero(step[name], fills) for name in unless):
            yield position


def is_row_wise(step: Step, position: int) -> bool:
    """Whether each row of the first output is linear in that row alone of an argument in which the step is linear."""
    source, out = step.args[position], step.out
    if not (source.ndim and out.ndim and source.shape[0] == out.shape[0]):
        return False
    if step.name in ("slice", "select", "slice_backward", "select_backward", "sum"):
        dims = step["dim"] if type(step["dim"]) is list else [step["dim"]]
        return bool(dims) and all(dim is not None and dim % max(source.ndim, out.ndim) for dim in dims)
    if step.name == "native_layer_norm_backward":
        return step["output_mask"][0] and len(step["normalized_shape"]) < source.ndim
    if step.name in ("mm", "convolution"):
        return position == 0
    if step.name == "convolution_backward":
        return step["output_mask"][0]
    return step.name in ("view", "_unsafe_view") or (source.ndim == out.ndim and step.name in _ELEMENTWISE)


def _is_real(value: Value) -> bool:
    return value.dtype.is_floating_point


def _is_zero(argument: object, fills: Mapping[Value, float]) -> bool:
    return fills.get(argument) == 0 if type(argument) is Value else not argument
