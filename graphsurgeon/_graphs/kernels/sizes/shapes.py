"""The shapes of each kernel's results, as formulas. Each is compared with what the kernel really gave."""

import itertools
import math
from collections.abc import Callable, Iterable, Sequence

from graphsurgeon._graphs.kernels.sizes.placements import Arguments, require
from graphsurgeon._graphs.kernels.sizes.symbols import equal

Shape = Sequence[int]
Rule = Callable[[Arguments], list[Shape]]  # The last shape stands for any further results too.
SHAPES: dict[str, Rule] = {}
_UPSAMPLINGS = [f"upsample_{kind}" for kind in "nearest1d nearest2d linear1d bilinear2d bicubic2d".split()]


def _rule(names: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        SHAPES.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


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
_like(" ".join(f"{name}_backward" for name in _UPSAMPLINGS), "input_size")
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


def _with(shape: Shape, dim: int, size: int) -> Shape:
    changed = list(shape)
    changed[dim] = size
    return changed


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


@_rule("cat")
def _cat(a: Arguments) -> list[Shape]:
    shapes, dim = [tensor.shape for tensor in a.tensors if tensor.shape != (0,)] or [(0,)], a["dim"]
    return [_with(broadcast(_with(shape, dim, 1) for shape in shapes), dim, sum([shape[dim] for shape in shapes]))]


@_rule("stack")
def _stack(a: Arguments) -> list[Shape]:
    shape = pointwise(a)[0]
    dim = a["dim"] % (len(shape) + 1)
    return [(*shape[:dim], len(a.tensors), *shape[dim:])]


@_rule("repeat")
def _repeat(a: Arguments) -> list[Shape]:
    pairs = itertools.zip_longest(a.first.shape[::-1], a["repeats"][::-1], fillvalue=1)
    return [[size * times for size, times in pairs][::-1]]


@_rule("constant_pad_nd replication_pad1d replication_pad2d")
def _pad(a: Arguments) -> list[Shape]:
    shape, widths = list(a.first.shape), a["pad"] or a["padding"] or ()
    for i, width in enumerate(widths):
        require(shape[-1 - i // 2] + width >= 0)
        shape[-1 - i // 2] += width
    return [shape]


@_rule("reflection_pad1d reflection_pad2d")
def _reflect(a: Arguments) -> list[Shape]:
    require(all([width < a.first.shape[-1 - i // 2] for i, width in enumerate(a["padding"])]))
    return _pad(a)


@_rule("index _unsafe_index")
def _index(a: Arguments) -> list[Shape]:
    shape, dims = a.first.shape, [dim for dim, index in enumerate(a["indices"]) if index is not None]
    rest = [size for dim, size in enumerate(shape) if dim not in dims]
    at = dims[0] if dims[-1] - dims[0] < len(dims) else 0
    return [(*rest[:at], *broadcast(index.shape for index in a.tensors[1:]), *rest[at:])]


@_rule("index_select")
def _index_select(a: Arguments) -> list[Shape]:
    return [a.first.shape and _with(a.first.shape, a["dim"], math.prod(a["index"].shape))]


@_rule("gather")
def _gather(a: Arguments) -> list[Shape]:
    shape = a["index"].shape
    require(all([i <= j for i, j in zip(_with(shape, a["dim"], 0), a.first.shape, strict=False)]))
    return [shape]


@_rule("topk")
def _topk(a: Arguments) -> list[Shape]:
    require(a["k"] <= a.first.shape[a["dim"]])
    return [_with(a.first.shape, a["dim"], a["k"])]


@_rule("glu")
def _glu(a: Arguments) -> list[Shape]:
    require(equal(a.first.shape[a["dim"]] % 2, 0))
    return [_with(a.first.shape, a["dim"], a.first.shape[a["dim"]] // 2)]


@_rule("arange")
def _arange(a: Arguments) -> list[Shape]:
    start, end, step = a.get("start", 0), a["end"], a.get("step", 1)
    require(all([isinstance(each, int) for each in (start, end, step)]) and step > 0)
    return [[(end - start + step - 1) // step]]


@_rule("linspace logspace")
def _spaced(a: Arguments) -> list[Shape]:
    return [[a["steps"]]]


@_rule("eye")
def _eye(a: Arguments) -> list[Shape]:
    return [(a["n"], a.get("m", a["n"]))]


@_rule("diag_embed")
def _diag_embed(a: Arguments) -> list[Shape]:
    *shape, length = a.first.shape
    for dim in sorted(a[name] % (len(a.first.shape) + 1) for name in ("dim1", "dim2")):
        shape.insert(dim, length + max(a["offset"], -a["offset"]))
    return [shape]


@_rule("_cdist_forward")
def _distances(a: Arguments) -> list[Shape]:
    first, second = a["x1"].shape, a["x2"].shape
    require(equal(first[-1], second[-1]))
    return [(*broadcast([first[:-2], second[:-2]]), first[-2], second[-2])]


@_rule("embedding")
def _embedding(a: Arguments) -> list[Shape]:
    return [(*a["indices"].shape, a["weight"].shape[1])]


@_rule("embedding_dense_backward")
def _embedding_backward(a: Arguments) -> list[Shape]:
    return [(a["num_weights"], a.first.shape[-1])]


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


@_rule("native_group_norm")
def _group_norm(a: Arguments) -> list[Shape]:
    return [a.first.shape, (a["N"], a["group"])]


@_rule("native_batch_norm")
def _batch_norm(a: Arguments) -> list[Shape]:
    shape = a.first.shape
    channels = broadcast([shape[1:2], *(tensor.shape for tensor in a.tensors[1:])])
    return [shape, channels if a["training"] else (0,)]


@_rule("native_batch_norm_backward")
def _batch_norm_backward(a: Arguments) -> list[Shape]:
    return [a["input"].shape, a["input"].shape[1:2]]


@_rule("_scaled_dot_product_flash_attention_for_cpu")
def _attention(a: Arguments) -> list[Shape]:
    query, key, value = (a[name].shape for name in ("query", "key", "value"))
    require(equal(query[-1], key[-1]) and equal(key[-2], value[-2]))
    broadcast([(*query[:-1], key[-2]), *(mask.shape for mask in a.tensors[3:])])
    return [(*query[:-1], value[-1]), query[:-1]]


def _each(a: Arguments, name: str, count: int, default: Sequence[int] = (1,)) -> Sequence[int]:
    given = a[name] or default
    return given if len(given) == count else [given[0]] * count


@_rule("convolution")
def _convolution(a: Arguments) -> list[Shape]:
    (batch, channels, *sizes), (rows, columns, *kernel) = a["input"].shape, a["weight"].shape
    options = [_each(a, name, len(sizes)) for name in ("stride", "padding", "dilation", "output_padding")]
    each = zip(sizes, kernel, *options, strict=True)
    require(equal(channels, rows if a["transposed"] else columns * a["groups"]))
    if a["transposed"]:
        lengths = [(n - 1) * step - 2 * pad + gap * (k - 1) + more + 1 for n, k, step, pad, gap, more in each]
        return [(batch, columns * a["groups"], *lengths)]
    return [(batch, rows, *[(n + 2 * pad - gap * (k - 1) - 1) // step + 1 for n, k, step, pad, gap, _ in each])]


@_rule("max_pool2d_with_indices avg_pool2d")
def _pool(a: Arguments) -> list[Shape]:
    shape, kernel, lengths = a.first.shape, _each(a, "kernel_size", 2), []
    options = _each(a, "stride", 2, kernel), _each(a, "padding", 2, (0,)), _each(a, "dilation", 2)
    for n, k, step, pad, gap in zip(shape[-2:], kernel, *options, strict=True):
        last = (n + 2 * pad - gap * (k - 1) - 1 + (step - 1) * a["ceil_mode"]) // step
        lengths.append(last if a["ceil_mode"] and last * step >= n + pad else last + 1)
    return [(*shape[:-2], *lengths)]


@_rule(" ".join(["_adaptive_avg_pool2d", *_UPSAMPLINGS]))
def _resized(a: Arguments) -> list[Shape]:
    return [(*a.first.shape[: -len(a["output_size"])], *a["output_size"])]


@_rule("_fft_r2c _fft_c2r")
def _fourier(a: Arguments) -> list[Shape]:
    shape, dim = a.first.shape, a["dim"][-1]
    return [_with(shape, dim, a["last_dim_size"] or (shape[dim] // 2 + 1 if a["onesided"] else shape[dim]))]
