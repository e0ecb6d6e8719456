"""What each kernel does with a lazy tensor. It is put off if it treats rows apart, and else gets all the elements."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from graphsurgeon._base import _torch
from graphsurgeon._base._torch import wrappers
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.elements.alongside import Alongside, alongside
from graphsurgeon._graphs.kernels.facts import FACTS, Facts, written_by
from graphsurgeon._graphs.kernels.graph import places_of
from graphsurgeon._graphs.kernels.strides import Placement
from graphsurgeon._train.memory.heads import entropy
from graphsurgeon._train.memory.heads.lazy import Lazy, LazyMemory, all_rows, is_tracked, small_operand
from graphsurgeon._train.memory.heads.nodes import Part, PlainOperand, RowNode, RowPart, in_order, is_all_of, place_of
from graphsurgeon._train.memory.heads.piecewise import Head, precise_for
from graphsurgeon._train.memory.heads.sources import ReadTensor

aten = torch.ops.aten
_NONE, _MEAN = 0, 1  # A loss's reductions.
_SAVE_NO_INPUT = {"_log_softmax", "_softmax", "_to_copy", "clone", "add"}  # It bears only on the size of a piece.


def _on_meta(place: Placement, dtype: torch.dtype) -> Tensor:
    return torch.empty(max(0, place.end), dtype=dtype, device="meta").as_strided(*place)


class LazyCall:
    """A kernel with holes for its tensors."""

    def __init__(self, facts: Facts, args: Any, kwargs: dict[str, Any]) -> None:
        leaves, self._spec = tree_flatten((args, kwargs))
        self.facts, self._holes = facts, [i for i, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
        self._likes = [(place_of(leaves[i]), leaves[i].dtype) for i in self._holes]
        self._leaves = [None if isinstance(leaf, Tensor) else leaf for leaf in leaves]

    def _filled(self, tensors: list[Tensor], on_meta: bool = False) -> Any:
        leaves = [torch.device("meta") if on_meta and type(each) is torch.device else each for each in self._leaves]
        for i, tensor in zip(self._holes, tensors, strict=True):
            leaves[i] = tensor
        return tree_unflatten(leaves, self._spec)

    def run(self, number: int, tensors: list[Tensor]) -> Tensor:
        args, kwargs = self._filled([tensors[0].clone(), *tensors[1:]] if self.facts.writes else tensors)
        result = self.facts.call(*args, **kwargs)
        return result if isinstance(result, Tensor) else result[number]

    def on_meta(self) -> Tree:
        """None if its shapes depend on values, or it is an error. Then the real kernel speaks."""
        with _torch.no_dispatch_modes():
            args, kwargs = self._filled([_on_meta(*like) for like in self._likes], True)
            try:
                return self.facts.call(*args, **kwargs)
            except (RuntimeError, ValueError, IndexError):
                return None

    def alongside(self) -> Alongside | None:
        with _torch.no_dispatch_modes():
            return alongside(self.facts, *self._filled([_on_meta(*like) for like in self._likes], True))


def is_ordinary(tensor: Tensor) -> bool:
    is_plain = type(tensor) in (Tensor, torch.nn.Parameter) and _torch.has_plain_memory(tensor)
    return is_plain and not (tensor.is_inference() or tensor.is_complex())


def may_put_off() -> bool:
    """A custom Function gives its results a history of its own, and a checkpointed block must repeat itself."""
    hooks = _torch.saved_tensor_hooks()
    is_checkpointed = hooks is not None and _torch.kind_of_saved_hooks(hooks[0]) != "other"
    return not (is_checkpointed or _torch.is_transformed() or torch.is_inference_mode_enabled())


def new_lazy(node: RowNode, shape: Any, head: Head, device: torch.device) -> Lazy:
    return Lazy.of(LazyMemory(node, head, device), in_order(shape))


def _run_kernel(op: Any, args: Any, kwargs: dict[str, Any]) -> Tree:
    facts = FACTS.of(op)
    tensors = [leaf for leaf in tree_flatten((args, kwargs))[0] if isinstance(leaf, Tensor)]
    lazies = [tensor for tensor in tensors if type(tensor) is Lazy]
    if facts.reshapes and type(args[0]) is Lazy:
        args[0].place = place_of(LazyCall(facts, args, kwargs).on_meta())
        wrappers.move(args[0], *args[0].place)
        return args[0]
    if facts.shaped:
        if type(args[0]) is Lazy and len(lazies) == 1:
            with _torch.no_dispatch_modes():
                like = _on_meta(args[0].place, args[0].dtype)
            return op(like, *args[1:], **{**kwargs, "device": kwargs.get("device") or args[0].device})
    elif may_put_off() and not facts.random and any([tensor.memory.node is not None for tensor in lazies]):
        is_usual = all([type(tensor) is Lazy or is_ordinary(tensor) for tensor in tensors])
        if is_usual and kwargs.get("device") in (None, lazies[0].device):
            call = LazyCall(facts, args, kwargs)
            result = _viewed(call, lazies[0]) if facts.view else _put_off(call, args, kwargs, tensors, lazies)
            if result is not None:
                return result
    return _on_elements(facts, args, kwargs)


def _on_elements(facts: Facts, args: Any, kwargs: dict[str, Any]) -> Tree:
    given: dict[int, tuple[Tensor, Lazy]] = {}

    def whole(tensor: Lazy) -> Tensor:
        data = tensor.memory.whole().as_strided(*tensor.place)
        given[id(data)] = data, tensor
        return data

    args, kwargs = tree_map_only(Lazy, whole, (args, kwargs))
    result = facts.call(*args, **kwargs)
    return tree_map_only(Tensor, lambda t: given[id(t)][1] if id(t) in given else t, result) if facts.writes else result


def _viewed(call: LazyCall, base: Lazy) -> Tree:
    result = call.on_meta()
    views = tree_flatten(result)[0]
    if result is None or any([view.dtype is not base.dtype or view.is_neg() for view in views]):
        return None
    return tree_map_only(Tensor, lambda view: Lazy.of(base.memory, place_of(view)), result)


def _put_off(call: LazyCall, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], lazies: list[Lazy]) -> Tree:
    facts, first = call.facts, lazies[0]
    if any([tensor.memory.node is None for tensor in lazies]):
        return None
    if facts.has_effects:  # A write that autograd does not follow leaves a history that no node could stand for.
        written = written_by(facts, args, kwargs)
        if len(written) != 1 or written[0] is not first or first is not tensors[0] or not is_tracked(first):
            return None
        if not is_all_of(first.place, first.memory.size):
            return None
    result = None
    if (rule := _RULES.get(facts.op)) is not None and len(lazies) == 1 and args[0] is first:
        rows = _rows_of(first)
        if rows is not None and rows.index.ndim:
            result = rule(call, rows, args, kwargs)
    if result is None and not facts.writes:
        result = _reduced_loss(call, args, kwargs, tensors, first)
    if result is None and (shapes := call.on_meta()) is not None:
        results = tree_flatten(shapes)[0]
        if not all([isinstance(t, Tensor) and t.is_contiguous() and t.numel() and not t.is_complex() for t in results]):
            return None
        if (nodes := _at_once(call, tensors, results, first) or _by_rows(call, tensors, results, first)) is None:
            return None
        if facts.name == "_log_softmax" and nodes[0].count and nodes[0].dtype is first.dtype:
            nodes[0].is_log_softmax = first.shape[args[1]] == nodes[0].width and args[1] in (-1, first.ndim - 1)
        if facts.writes:
            first.memory.node, result = nodes[0], first
        else:
            made = iter(nodes)
            result = tree_map_only(Tensor, lambda t: _beside(first, next(made), t.shape), shapes)
    if result is not None and any([each.is_floating_point() for each in tree_flatten(result)[0]]):
        for tensor in lazies:
            tensor.memory.is_bypassed |= is_tracked(tensor) and tensor is not result
    return result


def _rows_of(tensor: Lazy) -> RowPart | None:
    node = tensor.memory.node
    return None if node is None else RowPart.at(node, tensor.place, is_tracked(tensor))


def _beside(other: Lazy, node: RowNode, shape: Any) -> Lazy:
    return new_lazy(node, shape, other.memory.head, other.device)


def _at_once(call: LazyCall, tensors: list[Tensor], results: list[Tensor], first: Lazy) -> list[RowNode] | None:
    """Any kernel on small values."""
    small = {id(tensor): small_operand(tensor) for tensor in tensors if type(tensor) is Lazy}
    if None in small.values() or any([result.numel() > first.memory.head.small for result in results]):
        return None
    inputs = [small.get(id(tensor)) or _given(tensor) for tensor in tensors]
    return [RowNode(functools.partial(call.run, i), inputs, 0, t.numel(), t.dtype) for i, t in enumerate(results)]


def _by_rows(call: LazyCall, tensors: list[Tensor], results: list[Tensor], first: Lazy) -> list[RowNode] | None:
    own = {id(t): _rows_of(t) for t in tensors if type(t) is Lazy}
    if (rows := own[id(first)]) is None or not (lead := rows.index.shape) or (found := call.alongside()) is None:
        return None
    dims = [dim for dim, size in enumerate(lead) if size > 1]
    if any([t.shape[: len(lead)] != lead for t in results]) or () in found.shapes or not {*dims} <= {*found.apart}:
        return None
    if len(found.operands) != len(tensors):
        return None
    inputs: list[RowPart | PlainOperand] = []
    for tensor, along in zip(tensors, found.operands, strict=True):
        varies = [dim for dim in dims if dim in along and tensor.shape[along[dim]] > 1]
        shifts = {dim - along[dim] for dim in varies}
        if type(tensor) is Lazy:
            if (each := own[id(tensor)]) is None or each.index.shape != lead or varies != dims or shifts != {0}:
                return None
            inputs.append(each)
        elif not varies:
            inputs.append(_given(tensor))
        else:
            missing = min(shifts)
            sizes = ((1,) * missing + tuple(tensor.shape))[: len(lead)]
            if len(shifts) > 1 or missing < 0 or sizes != tuple([n if d in varies else 1 for d, n in enumerate(lead)]):
                return None
            inputs.append(_given(tensor, lead, missing))
    count, saves = math.prod(lead), call.facts.name not in _SAVE_NO_INPUT
    return [
        RowNode(functools.partial(call.run, i), inputs, count, t.numel() // count, t.dtype, saves)
        for i, t in enumerate(results)
    ]


def _given(tensor: Tensor, lead: tuple[int, ...] = (), missing: int = 0) -> PlainOperand:
    return PlainOperand(ReadTensor(tensor), lead, missing)


def _total(call: LazyCall, rows: RowPart, args: Any, kwargs: dict[str, Any]) -> Tree:
    """A sum or mean of everything."""
    like = call.on_meta()
    if like is None or like.numel() != 1 or not (like.is_floating_point() and args[0].is_floating_point()):
        return None
    if like.itemsize > max(4, args[0].itemsize):
        return None
    return _beside(args[0], _summed(rows, args[0].numel() if call.facts.name == "mean" else 1, like.dtype), like.shape)


def _summed(rows: RowPart, divisor: int, dtype: torch.dtype) -> RowNode:
    return RowNode(lambda given: (given[0] / divisor).to(dtype), [Part(rows, None)], 0, 1, dtype)


def _reduced_loss(call: LazyCall, args: Any, kwargs: dict[str, Any], tensors: list[Tensor], first: Lazy) -> Tree:
    """A kernel that reduces a loss for each element, such as `mse_loss`."""
    position, default = places_of(call.facts).get("reduction", (None, None))
    if position is None or kwargs or small_operand(first) is not None:
        return None
    if (reduction := args[position] if position < len(args) else default) == _NONE:
        return None
    each = LazyCall(call.facts, args[:position], {"reduction": _NONE}) if position >= len(args) else None
    each = each or LazyCall(call.facts, (*args[:position], _NONE, *args[position + 1 :]), {})
    like = each.on_meta()
    if not isinstance(like, Tensor) or like.shape != first.shape:
        return None
    if (nodes := _by_rows(each, tensors, [like], first)) is None:
        return None
    rows = all_rows(nodes[0], True)
    return _beside(first, _summed(rows, like.numel() if reduction == _MEAN else 1, like.dtype), ())


def _nll_loss(call: LazyCall, rows: RowPart, args: Any, kwargs: dict[str, Any]) -> Tree:
    scores, target, weight, reduction, ignored = args
    if scores.ndim != 2 or target.shape != rows.index.shape or call.on_meta() is None:
        return None
    dtype, precise = scores.dtype, precise_for(scores.dtype)
    inputs = [rows, _given(target, rows.index.shape), *([] if weight is None else [_given(weight)])]
    node = RowNode(functools.partial(entropy.picked, ignored), inputs, len(target), 1, dtype, saves_inputs=False)
    if rows.node.is_log_softmax and is_all_of(rows.tail, rows.node.width) and dtype is precise:
        logits = rows.node.inputs[0]
        index, is_followed = logits.index.reshape(-1)[rows.index], logits.is_tracked and rows.is_tracked
        node.inputs[0] = replace(logits, index=index, is_tracked=is_followed)
        node.run = functools.partial(entropy.cross_entropy, ignored)
        node.run_once = functools.partial(entropy.cross_entropy_once, ignored)
    if reduction == _NONE:
        return _beside(scores, node, target.shape), torch.zeros((), dtype=dtype, device=scores.device)
    counts = target != ignored
    total = (counts if weight is None else weight[target.long() * counts] * counts).sum(dtype=precise)

    def reduced(given: list[Tensor]) -> Tensor:
        """With no targets the mean is NaN, and yet its gradients are zero."""
        loss, total = given
        return (loss / total.masked_fill(total == 0, 1) + 0 / total if reduction == _MEAN else loss).to(dtype)

    loss = RowNode(reduced, [Part(all_rows(node, rows.is_tracked), None), _given(total)], 0, 1, dtype)
    return _beside(scores, loss, ()), total.to(dtype)


def _chosen_rows(call: LazyCall, rows: RowPart, args: Any, kwargs: dict[str, Any]) -> Tree:
    """As in `logits[mask]`. The same op on the rows' numbers says which they are."""
    if call.facts.name == "index":
        last = sum([1 if t is None or t.dtype not in (torch.bool, torch.uint8) else t.ndim for t in args[1]]) - 1
    else:
        last = args[1] % args[0].ndim
    if last >= rows.index.ndim:
        return _chosen_elements(rows, *args) if call.facts.name == "index" else None
    with _torch.no_dispatch_modes():
        rest = tree_map_only(Tensor, Tensor.cpu, args[1:])
        index = call.facts.call(torch.tensor(rows.index), *rest).contiguous().tolist()
    chosen = replace(rows, index=np.array(index, dtype=np.int64))
    if not (chosen.index.size and chosen.index.ndim):
        return None
    node = RowNode(lambda t: t[0].clone(), [chosen], chosen.index.size, math.prod(rows.tail.shape), args[0].dtype)
    return _beside(args[0], node, (*chosen.index.shape, *rows.tail.shape))


def _chosen_elements(rows: RowPart, scores: Lazy, indices: list[Any]) -> Tree:
    """As in `log_probabilities[range(n), labels]`."""
    is_plain = all(
        [each is not None and each.dtype is torch.int64 and each.device == scores.device for each in indices]
    )
    if not is_plain or not len(indices) == scores.ndim == rows.index.ndim + 1:
        return None
    with _torch.no_dispatch_modes():
        *lead, _ = torch.broadcast_tensors(*indices)
        index = np.array(torch.tensor(rows.index)[tuple(map(Tensor.cpu, lead))].tolist(), dtype=np.int64)
    if not (index.size and index.ndim):
        return None

    def pick(given: list[Tensor]) -> Tensor:
        columns = given[1].reshape(-1)
        return given[0].reshape(len(columns), -1)[torch.arange(len(columns), device=columns.device), columns]

    inputs = [replace(rows, index=index), _given(indices[-1], index.shape, index.ndim - indices[-1].ndim)]
    return _beside(scores, RowNode(pick, inputs, index.size, 1, scores.dtype, saves_inputs=False), index.shape)


_RULES: dict[Any, Callable[[LazyCall, RowPart, Any, dict[str, Any]], Tree]] = {
    **dict.fromkeys([aten.sum.default, aten.sum.dim_IntList, aten.mean.default, aten.mean.dim], _total),
    **dict.fromkeys([aten.index.Tensor, aten.index_select.default], _chosen_rows),
    aten.nll_loss_forward.default: _nll_loss,
}
Lazy.run_kernel = _run_kernel
