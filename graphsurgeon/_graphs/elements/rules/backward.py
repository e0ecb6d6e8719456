"""The kernels of backward passes. A gradient flows back along the links of its forward kernel."""

from collections.abc import Iterator

import torch

from graphsurgeon._base._torch import OpOverload
from graphsurgeon._graphs.elements.relations import Groups, Relation, Reverse
from graphsurgeon._graphs.elements.rules.table import (
    RULES,
    UNALIKE,
    Known,
    Link,
    broadcast,
    dim_of,
    keeping,
    mapped,
    mixing,
    rule,
)
from graphsurgeon._graphs.kernels.cost import ATTENTIONS
from graphsurgeon._graphs.kernels.facts import FACTS
from graphsurgeon._graphs.kernels.graph import Step, Value, places_of, values_in

aten = torch.ops.aten
# By backward kernel: its forward, and those arguments of that which go by other names.
_FORWARDS: dict[str, tuple[OpOverload, dict[str, str]]] = {
    "select_backward": (aten.select.int, {}),
    "slice_backward": (aten.slice.Tensor, {}),
    "diagonal_backward": (aten.diagonal.default, {}),
    "unfold_backward": (aten.unfold.default, {"dimension": "dim"}),
    "embedding_dense_backward": (aten.embedding.default, {}),
    "max_pool2d_with_indices_backward": (aten.max_pool2d_with_indices.default, {}),
    "max_pool3d_with_indices_backward": (aten.max_pool3d_with_indices.default, {}),
} | {
    f"{name}_backward": (getattr(aten, name).default, {})
    for name in """avg_pool2d avg_pool3d _adaptive_avg_pool2d _adaptive_avg_pool3d upsample_nearest1d upsample_nearest2d
    upsample_nearest3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d reflection_pad1d
    reflection_pad2d replication_pad1d replication_pad2d""".split()
}


def _results(step: Step) -> list[Value | None]:
    return step.result if type(step.result) is list else [step.result]


def _forward_links(
    step: Step, known: Known, op: OpOverload, source: Value, renamed: dict[str, str]
) -> list[list[Relation]]:
    """The relations that lead from the gradient of the forward kernel's result to `source`, its first argument."""
    names = list(places_of(FACTS.of(op)))[1:]
    forward = step.replaced(op, source, *(step[renamed.get(name, name)] for name in names), out=step.args[0])
    links = [link for link in RULES[forward.name](forward, known) if link[0] is source]
    if forward in known.bounds:
        known.bounds.add(step)
    known.assumes_finite.update({step: [step.args[0]]} if forward in known.assumes_finite else {})
    return [[Reverse(relation) for relation in reversed(link[2:]) if relation is not None] for link in links]


@rule(" ".join(_FORWARDS))
def _reversed(step: Step, known: Known) -> Iterator[Link]:
    op, renamed = _FORWARDS[step.name]
    for relations in _forward_links(step, known, op, step.out, renamed):
        yield step.args[0], step.out, *relations, UNALIKE  # It is told the sizes of its result.
        if step.name.startswith("max_pool"):
            yield step["indices"], step.out, *relations
    if step.name.startswith("embedding"):
        known.bounds.update([step] if step["padding_idx"] >= 0 else [])
        yield step["indices"], step.out, keeping(step["indices"], step.out)


@rule("convolution_backward")
def _convolution(step: Step, known: Known) -> Iterator[Link]:
    (grad, source, weight), (to_input, to_weight, to_bias) = step.args[:3], _results(step)
    if to_input is not None:
        for relations in _forward_links(step, known, aten.convolution.default, to_input, {}):
            yield grad, to_input, *relations
    if weight in known.free or to_weight is not None:
        known.bounds.add(step)
    pairs = ((weight, to_input), (grad, to_weight), (source, to_weight))
    yield from ((each, out, keeping(each, out)) for each, out in pairs if out is not None)
    if to_bias is not None:
        yield grad, to_bias, mapped(grad, [1])


@rule("_softmax_backward_data _log_softmax_backward_data")
def _softmax(step: Step, known: Known) -> Iterator[Link]:
    known.bounds.add(step)
    return ((source, step.out, mixing(source, step.out, dim_of(step, step.out))) for source in step.inputs)


@rule("mse_loss_backward smooth_l1_loss_backward huber_loss_backward binary_cross_entropy_backward")
def _pointwise_loss(step: Step, known: Known) -> Iterator[Link]:
    for source in step.operands:
        yield source, step.out, broadcast(source, step.out.shape), UNALIKE  # A mean divides by the count.


def _apart(step: Step, known: Known, along: dict[Value, list[int]]) -> Iterator[Link]:
    """A bound. `along` has the values that keep some dimensions apart, and where each of those lies in them."""
    known.bounds.add(step)
    for source in step.inputs:
        for out in step.outputs:
            dims = dict(zip(along.get(out, ()), along.get(source, ()), strict=False))
            yield source, out, mapped(source, [dims.get(dim) for dim in range(out.ndim)])


def _named(step: Step, names: str) -> list[Value]:
    return values_in([step[name] for name in names.split()])


@rule("native_layer_norm_backward _fused_rms_norm_backward native_group_norm_backward")
def _norm_within_samples(step: Step, known: Known) -> Iterator[Link]:
    count = 1 if "group" in step.name else step["input"].ndim - len(step["normalized_shape"])
    rows = [*_named(step, "grad_out input mean rstd"), *values_in(_results(step)[:1])]
    return _apart(step, known, {value: list(range(count)) for value in rows if value.ndim >= count})


@rule("native_batch_norm_backward cudnn_batch_norm_backward miopen_batch_norm_backward batch_norm_backward")
def _batch_norm(step: Step, known: Known) -> Iterator[Link]:
    source, along = step["input"], dict[Value, list[int]]()
    others = [] if step["train"] is not False else [dim for dim in range(source.ndim) if dim != 1]
    for value in (*step.inputs, *step.outputs):
        along[value] = [1, *others] if value.shape == source.shape else [0] if value.shape == source.shape[1:2] else []
    return _apart(step, known, along)


@rule(" ".join(f"{name}_backward" for name in ATTENTIONS.split()))
def _attention(step: Step, known: Known) -> Iterator[Link]:
    """Samples stay apart, and so do the groups of heads that share their keys."""
    (samples, groups), sources = step["key"].shape[:2], step.inputs
    known.bounds.add(step)
    for source, out in ((source, out) for source in sources for out in step.outputs):
        if source.ndim < 3 or out.ndim < 3 or source.shape[0] != samples or out.shape[0] != samples:
            yield source, out, keeping(source, out)
        elif source.shape[1] % groups or out.shape[1] % groups:
            yield source, out, keeping(source, out, [0])
        else:
            yield source, out, Groups(1, groups, (source.shape[1], out.shape[1])), keeping(source, out, (0, 1))


@rule("_cudnn_rnn _cudnn_rnn_backward")
def _recurrent(step: Step, known: Known) -> Iterator[Link]:
    if step["batch_sizes"]:  # Packed rows hold the samples in no fixed dimension.
        return _apart(step, known, {})
    sequence, *states = _results(step)[:3]
    along = {value: [1] for value in (*_named(step, "hx cx grad_hy grad_cy"), *values_in(states)) if value.ndim == 3}
    steps = [*_named(step, "input output grad_output"), *values_in([sequence])]
    return _apart(step, known, along | {value: [int(not step["batch_first"])] for value in steps})


@rule("_thnn_fused_lstm_cell_backward_impl _thnn_fused_gru_cell_backward")
def _cell(step: Step, known: Known) -> Iterator[Link]:
    return _apart(step, known, {value: [0] for value in (*step.inputs, *step.outputs) if value.ndim == 2})
