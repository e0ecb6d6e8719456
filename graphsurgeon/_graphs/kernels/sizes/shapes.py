"""The shapes of the commonest kernels' results, as formulas. PyTorch's meta kernels give those of all others.

The meta kernels of these refuse our `SymInt`s, or take milliseconds each, and seconds at first to import Dynamo.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from graphsurgeon._graphs.kernels.sizes.symbols import Unsized, equal, packed_strides
from graphsurgeon._graphs.kernels.strides import Placement


class Arguments(dict[str, Any]):
    """A kernel's, by their names in the schema, with a `Placement` for each tensor. Others are None."""

    def __missing__(self, name: str) -> None:
        return None

    @property
    def first(self) -> Any:
        return next(iter(self.values()))

    @property
    def tensors(self) -> list[Placement]:
        items = (item for value in self.values() for item in (value if type(value) is list else (value,)))
        return [item for item in items if type(item) is Placement]


Shape = Sequence[int]
Rule = Callable[[Arguments], list[Shape]]  # The last shape stands for any further results too.
SHAPES: dict[str, Rule] = {}


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        SHAPES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def require(holds: bool) -> None:
    """The kernel has run, so its conditions hold. Asking about them makes guards of them."""
    if not holds:
        raise Unsized("takes sizes that its rule does not expect")


def _keep_agreeing(a: Arguments) -> None:
    """For a rule that does not know which sizes have to agree: all that do."""
    lists = [value for value in a.values() if type(value) is list and all(isinstance(each, int) for each in value)]
    for one, other in itertools.combinations([*(tensor.shape for tensor in a.tensors), *lists], 2):
        for first, second in itertools.product(one, other):
            if int(first) == int(second):
                equal(first, second)


def _like(names: str, *models: str) -> None:
    """Each result has the shape of an argument, or the shape that the argument is. By default that is the first."""

    @_rule(names)
    def rule(a: Arguments) -> list[Shape]:
        _keep_agreeing(a)
        return [getattr(each, "shape", each) for each in [a[model] for model in models] or [a.first]]


_like(
    "_to_copy clone zeros_like ones_like empty_like full_like rand_like randn_like zero fill uniform normal bernoulli "
    "native_dropout _softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data cumsum "
    "cumprod logcumsumexp flip roll tril triu sort index_put _index_put_impl _unsafe_index_put index_add index_copy "
    "index_fill scatter scatter_add scatter_reduce slice_scatter select_scatter diagonal_scatter _fft_c2c "
    "log_sigmoid_forward cummax cummin index_reduce renorm"
)
_like("empty zeros ones full rand randn new_empty new_zeros new_ones new_full", "size")
_like("slice_backward select_backward diagonal_backward unfold_backward", "input_sizes")
_like(
    "nll_loss_backward nll_loss2d_backward mse_loss_backward smooth_l1_loss_backward huber_loss_backward glu_backward "
    "binary_cross_entropy_backward max_pool2d_with_indices_backward avg_pool2d_backward _adaptive_avg_pool2d_backward "
    "reflection_pad1d_backward reflection_pad2d_backward replication_pad1d_backward replication_pad2d_backward",
    "self",
)
_like("_cdist_backward", "x1")
_like("native_layer_norm_backward", "input", "normalized_shape")
_like("native_group_norm_backward", "input", "weight")
_like("convolution_backward", "input", "weight", "bias_sizes")
_like("_scaled_dot_product_flash_attention_for_cpu_backward", "query", "key", "value")


def broadcast(shapes: Iterable[Shape]) -> tuple[int, ...]:
    found = []
    for sizes in itertools.zip_longest(*[shape[::-1] for shape in shapes], fillvalue=1):
        first, *others = [size for size in sizes if size != 1] or [1]
        require(all([equal(first, other) for other in others]))
        found.append(first)
    return tuple(found[::-1])


@_rule(
    "copy where masked_fill complex polar linalg_cross floor_divide rsub _prelu_kernel _prelu_kernel_backward "
    "softplus_backward leaky_relu leaky_relu_backward elu_backward hardtanh_backward gelu gelu_backward mish_backward "
    "hardshrink_backward softshrink_backward hardswish hardswish_backward hardsigmoid_backward "
    "log_sigmoid_backward native_dropout_backward"
)
def pointwise(a: Arguments) -> list[Shape]:
    return [broadcast(tensor.shape for tensor in a.tensors)]


@_rule("sum nansum mean prod amax amin max min argmax argmin any all var std var_mean std_mean logsumexp norm")
@_rule("linalg_vector_norm aminmax trace")
def _reduction(a: Arguments) -> list[Shape]:
    shape, dims = a.first.shape, [a["dim"]] if type(a["dim"]) is int else a["dim"]
    gone = {dim % max(1, len(shape)) for dim in dims or range(len(shape))}
    return [[1 if i in gone else size for i, size in enumerate(shape) if a["keepdim"] or i not in gone]]


@_rule("mm bmm mv dot addmm baddbmm addmv")
def _product(a: Arguments) -> list[Shape]:
    *added, left, right = [tensor.shape for tensor in a.tensors]
    is_batched = len(left) == 3
    require(equal(left[-1], right[is_batched]) and (not is_batched or equal(left[0], right[0])))
    return [broadcast([(*left[:-1], *right[is_batched + 1 :]), *added])]


@_rule("mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits")
def _loss(a: Arguments) -> list[Shape]:
    shapes = pointwise(a)
    return [()] if a["reduction"] else shapes


@_rule("nll_loss_forward nll_loss2d_forward")
def _nll_loss(a: Arguments) -> list[Shape]:
    _keep_agreeing(a)
    return [() if a["reduction"] else a["target"].shape, ()]


@_rule("native_layer_norm")
def _layer_norm(a: Arguments) -> list[Shape]:
    shape, count = a.first.shape, len(a["normalized_shape"])
    broadcast([a["normalized_shape"], *(tensor.shape for tensor in a.tensors)])
    return [shape, (*shape[:-count], *[1] * count)]


@_rule("native_batch_norm")
def _batch_norm(a: Arguments) -> list[Shape]:
    shape = a.first.shape
    channels = broadcast([shape[1:2], *(tensor.shape for tensor in a.tensors[1:])])
    return [shape, channels if a["training"] else (0,)]


@_rule("native_batch_norm_backward")
def _batch_norm_backward(a: Arguments) -> list[Shape]:
    return [a["input"].shape, a["input"].shape[1:2]]


def _each(a: Arguments, name: str, count: int, default: Sequence[int] = (1,)) -> Sequence[int]:
    given = a[name] or default
    return given if len(given) == count else [given[0]] * count


@_rule("max_pool2d_with_indices avg_pool2d")
def _pool(a: Arguments) -> list[Shape]:
    """In torch 2.11 its meta kernel asks whether the stride divides the size, so odd and even ones would part."""
    shape, kernel, lengths = a.first.shape, _each(a, "kernel_size", 2), []
    options = _each(a, "stride", 2, kernel), _each(a, "padding", 2, (0,)), _each(a, "dilation", 2)
    for n, k, step, pad, gap in zip(shape[-2:], kernel, *options, strict=True):
        last = (n + 2 * pad - gap * (k - 1) - 1 + (step - 1) * a["ceil_mode"]) // step
        lengths.append(last if a["ceil_mode"] and last * step >= n + pad else last + 1)
    return [(*shape[:-2], *lengths)]


def reshaped(x: Placement, sizes: Shape) -> Placement:
    """The meta kernel of `view` asks which sizes divide which, and each answer would be a guard."""
    count = math.prod(x.shape)
    shape = tuple(count // -math.prod(sizes) if size == -1 else size for size in sizes)
    require(equal(math.prod(shape), count))
    if not count:
        return Placement(shape, packed_strides(shape), x.offset)
    runs: list[tuple[int, int]] = []  # The length and stride of each run of evenly spaced elements.
    for size, stride in zip(x.shape, x.strides, strict=True):
        if size != 1:
            runs.append((size * runs.pop()[0] if runs and equal(runs[-1][1], size * stride) else size, stride))
    strides, (length, stride), covered = [], runs.pop() if runs else (1, 1), 1
    for size in reversed(shape):
        if size != 1 and runs and equal(covered, length):
            (length, stride), covered = runs.pop(), 1
        strides.append(covered * stride)
        covered *= size
    require(not runs)
    return Placement(shape, tuple(strides[::-1]), x.offset)
