"""Attention on rows. Two results are equal if their queries are, and the keys and values that they see."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.elements.alongside import Alongside
from graphsurgeon._graphs.kernels.strides import unexpanded
from graphsurgeon._train.share.apart import along, run_apart, with_ndim
from graphsurgeon._train.share.batch import Batch, Operand
from graphsurgeon._train.share.kernel import RowKernel, rule, whole
from graphsurgeon._train.share.partitions import NeedsWhole, Partition
from graphsurgeon._train.share.query_blocks import Stack, stacks_for
from graphsurgeon._train.share.rows import Axis, Rows, Shape, from_stack
from graphsurgeon._train.share.sight import Sight, Term, hides
from graphsurgeon._train.share.views import reshaped

WORTH_SHARING = 0.95  # With more than this share of the rows distinct, gathering them costs what it saves.
DRAWS = "it draws other random numbers for each copy; to share past it, set its probability to 0 or call `eval()`"

# It takes a stack's queries, keys and values, the stack, and the terms at its positions. Those are None if the stack's
# own mask says all that they do.
Attend = Callable[[Tensor, Tensor, Tensor, Stack, list[Tensor] | None], Tensor]


class _Plan:
    """What is the same in every layer: the results' partition, the stacks, and the indices that fill them."""

    def __init__(self, stacks: list[Stack], results: Partition, width: int) -> None:
        self.stacks, self.results, self._width = stacks, results, width
        found = np.concatenate([stack.results.ravel() for stack in stacks])
        self._order = np.argsort(found, kind="stable")[-results.count :]
        self._is_in_order = np.array_equal(found, np.arange(results.count))

    def _index(self, key: Any, device: torch.device, make: Callable[[], Any]) -> Tensor:
        return self.results.on(device, (self, key), make)

    def gathered(self, rows: Rows, side: str) -> list[Tensor]:
        """For each stack: `[blocks, heads, positions, features]`."""
        places, labels = [getattr(stack, side) for stack in self.stacks], rows.partition.index.ravel()
        index = self._index(
            (side, rows.partition), rows.device, lambda: labels[np.concatenate([p.ravel() for p in places])].clip(0)
        )
        taken = rows.stacked()[0].index_select(0, index)
        parts = taken.split([each.size for each in places]) if len(places) > 1 else [taken]
        return [part.unflatten(0, each.shape).transpose(1, 2) for part, each in zip(parts, places, strict=True)]

    def term_for(self, stack: Stack, term: Tensor) -> Tensor:
        if not term.ndim:
            return term
        length, device = self.results.shape[1], term.device
        places = {
            0: lambda: stack.queries[:, :1, None] // length,
            2: lambda: stack.queries[:, :, None] % length,
            3: lambda: stack.keys[:, None] % self._width,
        }
        if all([term.shape[dim] == 1 for dim in places]):
            return term
        b, t, s = (self._index((stack, dim), device, at) if term.shape[dim] > 1 else 0 for dim, at in places.items())
        return term.permute(0, 2, 3, 1)[b, t, s].permute(0, 3, 1, 2)

    def ordered(self, results: list[Tensor]) -> Tensor:
        parts = [each.transpose(1, 2).flatten(0, 1) for each in results]
        rows = torch.cat(parts) if len(parts) > 1 else parts[0]
        if self._is_in_order:
            return rows
        return rows.index_select(0, self._index("order", rows.device, lambda: self._order))


def _varies(term: Tensor) -> bool:
    """Along anything but the heads."""
    return term.shape[:1] + term.shape[2:] not in ((), (1, 1, 1))


def attended(
    batch: Batch, operands: Sequence[Operand], terms: list[Term], attend: Attend, is_causal: bool, is_fused: bool
) -> Rows:
    """`operands` are the queries, keys and values, each `[batch, heads, positions, features]`."""
    count, heads, length, features = operands[0].shape
    query, key, value = (along(batch, x, [Axis(0, count), Axis(2, x.shape[2])]) for x in operands)
    sizes = count, length, key.shape[2]
    acting = [term for term in terms if term.hidden or _varies(term.tensor)]
    read = functools.partial(Sight, batch, acting, is_causal, sizes)
    if acting:
        roles = tuple((term.hidden, term.is_added, term.tensor.requires_grad) for term in acting)
        sight = batch.memo([term.tensor for term in acting], (roles, is_causal, sizes), read)
    else:
        sight = query.partition.memo((Sight, is_causal, sizes), read)
    keys = key.partition.joined(value.partition)
    blind_sees_all = bool(sight.is_blind.any()) and not (
        is_fused and all([t.tensor.dtype == torch.bool for t in terms])
    )
    by_shape = is_fused and sight.is_plain and not (sight.weighs_keys or blind_sees_all or len(acting) < len(terms))

    def make_plan() -> _Plan | None:
        results = sight.partition(query.partition, keys, blind_sees_all)
        if results.count > WORTH_SHARING * results.size and not (results.skips or keys.skips):
            return None
        stacks = stacks_for(sight, results, keys, by_shape, blind_sees_all)
        return _Plan(stacks, results, sizes[2])

    if (plan := query.partition.memo((sight, keys, by_shape, blind_sees_all), make_plan)) is None:
        raise NeedsWhole("its queries see different keys or masks, or ones that need a gradient for each copy")
    gathered = plan.gathered(query, "queries"), plan.gathered(key, "keys"), plan.gathered(value, "keys")
    results = [
        attend(q, k, v, stack, None if by_shape else [plan.term_for(stack, term.tensor) for term in terms])
        for stack, q, k, v in zip(plan.stacks, *gathered, strict=True)
    ]
    each = 2 * heads * (features + value.shape[3])
    scores = sum(stack.queries.size * stack.keys.shape[1] for stack in plan.stacks)
    batch.tally.add(each * scores, plan.results, each * count * length * sizes[2])
    return from_stack(plan.ordered(results), plan.results, query.axes, (count, heads, length, value.shape[3]))


def with_shape(batch: Batch, operand: Operand, shape: Shape) -> Operand:
    if tuple(operand.shape) == shape:
        return operand
    return reshaped(batch, operand, shape) if isinstance(operand, Rows) else operand.reshape(shape)


def batch_size(operands: Sequence[Any]) -> int:
    """Of operands whose first dimension is `batch * heads`."""
    axes = [axis for each in operands if isinstance(each, Rows) for axis in each.axes if axis.dim == 0]
    return axes[0].size if axes else 1


def as_term(tensor: Tensor, lead: Shape, count: int) -> Tensor:
    """A tensor that broadcasts to `[*lead, queries, keys]`, in four dimensions, with size one where it does."""
    if not tensor.ndim:
        return tensor
    tensor = tensor[(None,) * (len(lead) + 2 - tensor.ndim)]
    return unexpanded(tensor.expand(*lead, -1, -1).reshape(count, -1, *tensor.shape[-2:]))


@rule("scaled_dot_product_attention")
def _fused(kernel: RowKernel) -> Tree:
    """The rows might suit a fused kernel where the whole does not, and only the plain one has second derivatives."""
    query, key, value, *masks = kernel.given
    is_plain = query.ndim != 4 or any([mask.ndim not in (2, 4) for mask in masks])
    is_plain |= any([each.stride(-1) != 1 for each in (query, key, value)])
    with sdpa_kernel(SDPBackend.MATH) if is_plain else contextlib.nullcontext():
        return _on_rows(kernel)


def _on_rows(kernel: RowKernel) -> Tree:
    operands, mask, batch = kernel.operands[:3], kernel["attn_mask"], kernel.batch
    query, ndim = operands[0], operands[0].ndim
    if kernel["dropout_p"]:
        raise NeedsWhole(DRAWS)
    if ndim < 3 or any([each.ndim != ndim or each.shape[0] != query.shape[0] for each in operands]):
        raise NeedsWhole("its batch dimensions differ")
    shape = (*query.shape[:-1], operands[2].shape[-1])
    if not any([isinstance(each, Rows) and each.axis_at(ndim - 2) is not None for each in operands]):
        kernel.operands[3:] = [with_ndim(each, ndim) for each in kernel.operands[3:]]
        result = run_apart(kernel, Alongside([shape], [0], [{0: 0}] * len(kernel.operands)))
        kernel.ran_on = None  # It may have chosen a backend.
        scores = result.data.shape[:-1].numel() * operands[1].shape[-2]
        batch.tally.add(2 * scores * (query.shape[-1] + shape[-1]), result.partition)
        return result
    if (mask is not None and kernel["is_causal"]) or operands[1].shape[-2] != operands[2].shape[-2]:
        raise NeedsWhole("its arguments do not fit")
    if ndim != 4 and any([each.shape[:-2] != query.shape[:-2] for each in operands]):
        raise NeedsWhole("its batch dimensions differ")
    count = query.shape[0] if ndim > 3 else batch_size(operands)
    four = [with_shape(batch, x, (count, int(np.prod(x.shape[:-2])) // count, *x.shape[-2:])) for x in operands]
    terms = []
    if mask is not None:
        np.broadcast_to(np.empty(mask.shape, np.dtype([])), (*shape[:-1], operands[1].shape[-2]))
        tensor, is_added = as_term(with_ndim(whole(mask), 2), shape[:-2], count), mask.dtype != torch.bool  # type: ignore[arg-type]
        terms.append(Term(tensor, hides if is_added else torch.logical_not, is_added))
    options = {"scale": kernel["scale"], "enable_gqa": bool(kernel["enable_gqa"])}
    result = attended(batch, four, terms, functools.partial(_attend, options), kernel["is_causal"], is_fused=True)
    return with_shape(batch, result, shape)


def _attend(options: dict[str, Any], q: Tensor, k: Tensor, v: Tensor, stack: Stack, terms: Any) -> Tensor:
    mask = None if stack.is_causal or stack.sees_all else stack.hidden(q.device, q.dtype)
    for term in terms or ():
        term = torch.where(term, q.new_zeros(()), -torch.inf) if term.dtype == torch.bool else term
        mask = term if mask is None else mask + term
    if mask is not None and options["enable_gqa"] and q.device.type != "cpu":  # No fused kernel there takes both.
        k, v = (each.repeat_interleave(q.shape[1] // each.shape[1], 1) for each in (k, v))
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=stack.is_causal, **options)
