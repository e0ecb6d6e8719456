"""Ops that mix along some dimensions and keep the others apart: reductions, scans, softmax and norms."""

import itertools
from collections.abc import Iterator

import numpy as np

from graphsurgeon._graphs.elements.relations import Dims, Gate, Groups, Pairs, Reshape, Scan
from graphsurgeon._graphs.elements.rules.table import (
    Cuts,
    Known,
    Link,
    broadcast,
    by_channel,
    dim_of,
    is_masking,
    keeping,
    mapped,
    mixing,
    rule,
)
from graphsurgeon._graphs.kernels.graph import Step

SOFTMAXES = "_softmax _log_softmax _safe_softmax"


def kept_by(step: Step) -> list[int | None]:
    """For each dimension of a reduction's result, the input's that it runs along."""
    source, dims = step["self"], step["dim"]
    dims = [dims] if isinstance(dims, int) else dims
    if dims is not None and not dims and step.name in ("any", "all"):
        return list(range(source.ndim))
    reduced = {dim % max(1, source.ndim) for dim in dims} if dims else set(range(source.ndim))
    kept = [None if dim in reduced else dim for dim in range(source.ndim)]
    return kept if step.out.ndim == source.ndim else [dim for dim in kept if dim is not None]


@rule(
    "sum nansum mean prod amax amin aminmax max min argmax argmin any all var std var_mean std_mean logsumexp norm "
    "linalg_vector_norm median nanmedian mode kthvalue count_nonzero"
)
def _reduce(step: Step, known: Known) -> Iterator[Link]:
    relation = mapped(step["self"], kept_by(step))
    return ((step["self"], out, relation) for out in step.outputs)


@rule("cumsum cumprod cummax cummin logcumsumexp")
def _scan(step: Step, known: Known) -> Iterator[Link]:
    source = step["self"]
    return ((source, out, Scan(dim_of(step, source)) if source.ndim else None) for out in step.outputs)


@rule("sort topk")
def _sort(step: Step, known: Known) -> Iterator[Link]:
    source = step["self"]
    return ((source, out, mixing(source, out, dim_of(step, source))) for out in step.outputs)


@rule("linalg_cross")
def _cross(step: Step, known: Known) -> Iterator[Link]:
    others = Pairs(dim_of(step, step.out), np.array([1, 2, 0, 2, 0, 1]), np.array([0, 0, 1, 1, 2, 2]), (3, 3))
    return ((source, step.out, broadcast(source, step.out.shape), others) for source in step.operands)


@rule(
    "_fft_r2c _fft_c2r _fft_c2c multinomial max_unpool2d max_unpool3d "
    "linalg_inv_ex linalg_cholesky_ex linalg_matrix_exp"
)
def _bound_within_a_sample(step: Step, known: Known) -> Iterator[Link]:
    source = step.args[0]
    count = {"multinomial": 1, "max_unpool3d": 3}.get(step.name, 2)
    mixed = step["dim"] or range(source.ndim - count, source.ndim)
    known.bounds.add(step)
    for operand, out in itertools.product(step.operands, step.outputs):
        yield operand, out, keeping(operand, out, (dim for dim in range(source.ndim) if dim not in mixed))


@rule("_trilinear")
def _trilinear(step: Step, known: Known) -> Iterator[Link]:
    """Each operand gets dimensions of size one at its `expand`, and their product is summed over `sumdim`."""
    for number in "123":
        source, added = step[f"i{number}"], step[f"expand{number}"]
        own = [dim for dim in range(source.ndim + len(added)) if dim not in added]
        kept = (dim for dim in range(source.ndim + len(added)) if dim not in step["sumdim"])
        yield source, step.out, mapped(source, [own.index(dim) if dim in own else None for dim in kept])


@rule("glu")
def _gated(step: Step, known: Known) -> Iterator[Link]:
    source, out, dim = step["self"], step.out, dim_of(step, step.out)
    halves = Reshape(source.shape, (*out.shape[:dim], 2, *out.shape[dim:]))
    yield source, out, halves, Dims(out.ndim + 1, tuple(d + (d >= dim) for d in range(out.ndim)))


@rule(SOFTMAXES)
def _softmax(step: Step, known: Known) -> Iterator[Link]:
    source, out = step["self"], step.out
    dim = dim_of(step, source)
    if not source.ndim or source.shape[dim] == 1:
        yield from () if known.cuts is Cuts.ALL else [(source, out)]
        return
    gate = None
    if (masked := known.if_finite(step, known.where(source, is_masking), out)) is not None:
        count = (~masked).sum(dim, keepdims=True) * (source.shape[dim] // masked.shape[dim])
        gate = Gate(~masked & (count > (known.cuts is Cuts.ALL)))  # A lone entry's share is one, or NaN.
    yield source, out, gate, mixing(source, out, dim), gate


@rule("native_layer_norm _fused_rms_norm")
def _layer_norm(step: Step, known: Known) -> Iterator[Link]:
    source, out = step["input"], step.out
    for target in step.outputs:
        yield source, target, keeping(source, target, range(source.ndim - len(step["normalized_shape"])))
    for name in ("weight", "bias"):
        yield step[name], out, broadcast(step[name], out.shape)


@rule("native_group_norm")
def _group_norm(step: Step, known: Known) -> Iterator[Link]:
    source, count, channels = step["input"], step["group"], step["C"]
    for target in step.outputs:
        yield source, target, Groups(1, count, (channels, target.shape[1])), keeping(source, target, (0, 1))
    yield from (by_channel(step[name], step.out) for name in ("weight", "bias"))


def is_training(step: Step) -> bool:
    return "_no_" not in step.name and step["training"] is not False


@rule(
    "native_batch_norm _native_batch_norm_legit _native_batch_norm_legit_no_training _batch_norm_with_update "
    "_batch_norm_no_update cudnn_batch_norm miopen_batch_norm"
)
def _batch_norm(step: Step, known: Known) -> Iterator[Link]:
    source, out, running = step["input"], step.out, (step["running_mean"], step["running_var"])
    yield source, out, keeping(source, out, [1]) if is_training(step) else None
    yield from (
        by_channel(each, out) for each in (step["weight"], step["bias"], *(() if is_training(step) else running))
    )
    for statistic in step.outputs[1:]:
        if statistic.shape == source.shape[1:2]:
            yield (source, statistic, mapped(source, [1])) if is_training(step) else (running[0], statistic)
            yield from [] if is_training(step) else [(running[1], statistic)]
            yield statistic.parent, statistic


@rule("_weight_norm_interface")
def _weight_norm(step: Step, known: Known) -> Iterator[Link]:
    direction, length, out = step["v"], step["g"], step.out
    for target in step.outputs:
        yield direction, target, keeping(direction, target, [dim_of(step, direction)] if target.ndim > 1 else [0])
    yield length, out, broadcast(length, out.shape)
