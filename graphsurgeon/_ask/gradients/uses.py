"""One rule for each autograd node that uses a shared tensor: its per-sample gradient, from the node's own gradient."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from graphsurgeon._ask.gradients.pieces import AnyNode, Convolved, Outer, Piece, Routed, Stacked, call_node
from graphsurgeon._ask.gradients.sample_masks import Grouping, Owners
from graphsurgeon._base import _torch
from graphsurgeon._base._torch import AutogradNode
from graphsurgeon._base._torch.grad_nodes import unpack_saved
from graphsurgeon._graphs.kernels.strides import exact_copy


@dataclass(eq=False)
class Use:
    """A node whose results belong to single samples, with edges to tensors that samples share."""

    index: int  # In the walk of the graph.
    owners: list[Owners | None]  # For each result.
    shapes: dict[int, tuple[int, ...]]  # Of the shared tensors, by the position of their edges.
    is_pointwise: bool
    count: int
    _groupings: dict[Any, Grouping | None] = field(default_factory=dict)

    def grouping(self, shape: tuple[int, ...], dims: tuple[int, ...]) -> Grouping | None:
        """For the first result with `dims` flattened into rows. None if its owners vary along another dimension."""
        if (shape, dims) not in self._groupings:
            owners, found = self.owners[0], None
            if owners is not None and all(size == 1 or dim in dims for dim, size in enumerate(owners.shape)):
                sizes = [size if dim in dims else 1 for dim, size in enumerate(shape)]
                found = Grouping(np.broadcast_to(owners, sizes).ravel(), self.count)
            self._groupings[shape, dims] = found
        return self._groupings[shape, dims]

    def summed(self, full: Tensor, shape: tuple[int, ...]) -> Tensor | None:
        """`full.sum_to_size(shape)` for each sample."""
        owners = self.owners[0]
        if owners is None or owners.ndim != full.ndim:
            return None
        padded = (1,) * (full.ndim - len(shape)) + shape
        dims = tuple(dim for dim, size in enumerate(owners.shape) if size > 1)
        if any(padded[dim] > 1 for dim in dims):
            return None
        if others := [dim for dim, size in enumerate(padded) if size != full.shape[dim] and dim not in dims]:
            full = full.sum(others, keepdim=True)
        grouping = self.grouping(tuple(full.shape), dims)
        assert grouping is not None
        rows = grouping(
            (full if dims == (0,) else full.movedim(dims, tuple(range(len(dims))))).reshape(-1, *shape or (1,))
        )
        return (rows[:, 0] if rows.shape[1] == 1 else rows.sum(1)).view(self.count, *shape)

    def piece(self, node: AutogradNode, position: int, grads: list[Any]) -> Piece:
        rule = _pointwise if self.is_pointwise else _RULES.get(type(node).__name__)
        is_plain = rule is not None and grads[0] is not None and not grads[0].is_complex()
        found = rule(self, node, position, grads) if rule is not None and is_plain else None
        if isinstance(found, Tensor):
            return Stacked(found)
        return found or AnyNode(node, position, grads, self.owners, self.shapes[position], self.count)


ClosedForm = Callable[[Use, Any, int, list[Any]], Piece | Tensor | None]  # None sends the use down the general path.
_RULES: dict[str, ClosedForm] = {}


def _rule(names: str) -> Callable[[ClosedForm], ClosedForm]:
    def register(function: ClosedForm) -> ClosedForm:
        _RULES.update({f"{name}Backward0": function for name in names.split()})
        return function

    return register


_saved = unpack_saved


def _kept(node: AutogradNode, name: str) -> Tensor:
    """A saved tensor that stays as it is when the user refills the batch."""
    tensor = _saved(node, name)
    base = _torch.view_base(tensor)
    return exact_copy(tensor) if _torch.is_leaf(tensor if base is None else base) else tensor


def _times(tensor: Tensor, factor: complex) -> Tensor:
    return tensor if factor == 1 else tensor * factor


def _pointwise(use: Use, node: AutogradNode, position: int, grads: list[Any]) -> Tensor | None:
    full = call_node(node, grads)[position]
    return None if full is None or full.shape != grads[0].shape else use.summed(full, use.shapes[position])


@_rule("Expand")
def _expand(use: Use, node: AutogradNode, position: int, grads: list[Any]) -> Tensor | None:
    return use.summed(grads[0], use.shapes[position])


@_rule("Mm Addmm")
def _product(use: Use, node: AutogradNode, position: int, grads: list[Any]) -> Piece | Tensor | None:
    grad, has_bias = grads[0], type(node).__name__.startswith("Add")
    if has_bias and position == 0:
        return use.summed(_times(grad, _saved(node, "beta")), use.shapes[0])
    is_right = position == 1 + has_bias
    grouping = use.grouping(tuple(grad.shape), (0,) if is_right else (1,))
    if grouping is None:
        return None
    grad = _times(grad, _saved(node, "alpha")) if has_bias else grad
    if is_right:
        return Outer(grouping(_kept(node, "mat1" if has_bias else "self")), grouping(grad))
    return Outer(grouping(grad.T), grouping(_kept(node, "mat2").T))


@_rule("GroupedMm")
def _grouped_product(use: Use, node: AutogradNode, position: int, grads: list[Any]) -> Piece | None:
    """Runs of rows, each times its own matrix of a shared stack."""
    grad, owners = grads[0], use.owners[0]
    if position != 1 or grad.ndim != 2 or len(use.shapes[1]) != 3 or owners is None or owners.shape[1] != 1:
        return None
    inputs, owners, parts = _kept(node, "self"), np.broadcast_to(owners[:, 0], len(grad)), []
    for start, end in itertools.pairwise([0, *_saved(node, "offs").tolist()]):
        grouping = Grouping(owners[start:end], use.count)
        parts.append(Outer(grouping(inputs[start:end]), grouping(grad[start:end])))
    return Routed(parts)


@_rule("Embedding")
def _embedding(use: Use, node: AutogradNode, position: int, grads: list[Any]) -> Piece | None:
    grad, ids, size = grads[0], _saved(node, "indices"), use.shapes[0][0]
    grouping = use.grouping(tuple(grad.shape), tuple(range(grad.ndim - 1)))
    if grouping is None:
        return None
    if (padding := _saved(node, "padding_idx")) < size:  # Its -1 for "none" arrives without a sign.
        grad = grad.where((ids != padding)[..., None], 0)
    ids, grad = grouping(ids.flatten().to(torch.int64, copy=True)), grouping(grad.reshape(-1, grad.shape[-1]))
    if _saved(node, "scale_grad_by_freq"):  # By the frequency within the sample, as in a batch of one.
        grad = grad / (ids[:, :, None] == ids[:, None]).sum(2, keepdim=True)
    return Outer(ids, grad, size)


@_rule("EmbeddingBag")
def _embedding_bag(use: Use, node: AutogradNode, position: int, grads: list[Any]) -> Piece | None:
    """An embedding whose rows each get a share of their bag's gradient."""
    grad, owners, size = grads[0], use.owners[0], use.shapes[position][0]
    if position or owners is None or owners.shape[1] != 1 or _saved(node, "scale_grad_by_freq"):
        return None
    ids, offsets = (_saved(node, name).to(torch.int64, copy=True) for name in ("indices", "offsets"))
    if not len(ids) or (len(offsets) > len(grad) and offsets[-1] != len(ids)):
        return None
    bags = torch.searchsorted(offsets, torch.arange(len(ids), device=ids.device), right=True) - 1
    padding, mode = _saved(node, "padding_idx"), ("sum", "mean", "max")[_saved(node, "mode")]
    counts = ids != (padding if padding < size else -1)
    rows = grad[bags].where(counts[:, None], 0)
    if mode == "mean":
        rows = rows / bags.new_zeros(len(grad)).index_add_(0, bags, counts.long()).clamp_min(1)[bags, None]
    elif mode == "max":  # An id that a bag has several times wins once.
        _, which, repeats = (bags * size + ids).unique(return_inverse=True, return_counts=True)
        rows = rows.where(_saved(node, "result3")[bags] == ids[:, None], 0) / repeats[which, None]
    elif (weights := _saved(node, "per_sample_weights")) is not None:
        rows = rows * weights[:, None]
    grouping = Grouping(np.broadcast_to(owners[:, 0], len(grad))[bags.cpu().numpy()], use.count)
    return Outer(grouping(ids), grouping(rows), size)


def _by_channel(use: Use, full: Tensor) -> Tensor | None:
    found = use.summed(full, (full.shape[1], *[1] * (full.ndim - 2)))
    return None if found is None else found.flatten(1)


@_rule("Convolution")
def _convolution(use: Use, node: AutogradNode, position: int, grads: list[Any]) -> Piece | Tensor | None:
    grad = grads[0]
    if position == 2:
        return _by_channel(use, grad)
    if position == 0 or (grouping := use.grouping(tuple(grad.shape), (0,))) is None:
        return None
    options = [_saved(node, name) for name in ("stride", "padding", "dilation", "transposed", "output_padding")]
    return Convolved(grouping(_kept(node, "input")), grouping(grad), use.shapes[1], options, _saved(node, "groups"))


@_rule("NativeLayerNorm")
def _layer_norm(use: Use, node: AutogradNode, position: int, grads: list[Any]) -> Tensor | None:
    full = grads[0]
    if position == 1:
        full = (_saved(node, "input") - _saved(node, "result1")).mul_(_saved(node, "result2")).mul_(full)
    return use.summed(full, use.shapes[position]) if position else None


@_rule("NativeGroupNorm")
def _group_norm(use: Use, node: AutogradNode, position: int, grads: list[Any]) -> Tensor | None:
    full = grads[0]
    if position == 1:
        mean, scale = (_saved(node, name)[..., None] for name in ("result1", "result2"))
        full = (_saved(node, "input").reshape(*mean.shape[:2], -1) - mean).mul_(scale).view(full.shape).mul_(full)
    return _by_channel(use, full) if position else None


@_rule("NativeBatchNorm CudnnBatchNorm")
def _batch_norm(use: Use, node: AutogradNode, position: int, grads: list[Any]) -> Tensor | None:
    if not position or _saved(node, "training"):
        return None
    full = grads[0]
    if position == 1:
        eps = _saved(node, "eps" if type(node).__name__.startswith("Native") else "epsilon")
        statistics = _saved(node, "running_mean"), _saved(node, "running_var")
        full = torch.nn.functional.batch_norm(_saved(node, "input"), *statistics, eps=eps).mul_(full)
    return _by_channel(use, full)
