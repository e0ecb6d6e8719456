"""The strides that eager PyTorch would give a result. They decide what is a view, and the order of random draws."""

import functools
from typing import Any

import torch
from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._graphs.elements.alongside import frozen
from graphsurgeon._graphs.elements.rules.pointwise import is_elementwise_op
from graphsurgeon._graphs.kernels.facts import Facts
from graphsurgeon._train.share.kernel import RowKernel, Value, leaves
from graphsurgeon._train.share.rows import Rows, Shape, order_of

Layout = tuple[Shape, Shape]  # A shape and strides.


@functools.lru_cache(maxsize=4096)
def dense_strides(shape: Shape, like: Shape = ()) -> Shape:
    """Without gaps, and with the dimensions in the order of the strides `like`."""
    strides, step = [0] * len(shape), 1
    for dim in reversed(order_of(shape, like) or range(len(shape))):
        strides[dim], step = step, step * max(1, shape[dim])
    return tuple(strides)


def strides_of_new(kernel: RowKernel, tensors: list[Tensor], value: Value) -> Shape:
    """`tensors` are the kernel's operands as the user's code has them."""
    shape, first, asked = tuple(value.shape), tensors[0], kernel["memory_format"]
    is_like = kernel.facts.shaped and kernel["size"] is None
    if (is_elementwise_op(kernel.name) or is_like) and asked in (None, torch.preserve_format):
        if first.shape == shape and 0 not in first.stride():
            return dense_strides(shape, first.stride())
        return _broadcast_strides(tuple((tuple(each.shape), each.stride()) for each in tensors), shape)
    if kernel.name == "scaled_dot_product_attention" and first.ndim == 4:
        return dense_strides(shape, first.stride())
    is_image = isinstance(value, Rows) and value.ndim > 3 and [axis.dim for axis in value.axes] == [0]
    if is_image or asked in (torch.channels_last, torch.channels_last_3d):
        assert isinstance(value, Rows)
        if order_of(tuple(value.data.shape[1:]), value.data.stride()[1:]) and value.data.stride(1) == 1:
            return dense_strides(shape, (len(shape), 1, *range(len(shape) - 1, 1, -1)))
    return dense_strides(shape)


@functools.lru_cache(maxsize=4096)
def _broadcast_strides(layouts: tuple[Layout, ...], shape: Shape) -> Shape:
    """Found by adding tiny tensors that lie alike."""
    with _torch.no_dispatch_modes(), _torch.bare_kernels():
        tiny = []
        for sizes, strides in layouts:
            small = tuple(min(2, size) for size in sizes)
            steps = [step * bool(stride) for step, stride in zip(dense_strides(small, strides), strides, strict=True)]
            tiny.append(torch.zeros(2 ** len(sizes), device="cpu").as_strided(small, steps))
        return dense_strides(shape, sum(tiny[1:], tiny[0]).add(0).stride())


def layouts_of_view(kernel: RowKernel, base: Tensor) -> list[Layout]:
    """Those of its results, or none if it fails."""
    given = frozen(kernel.args[1:]), frozen(list(kernel.kwargs.items()))
    return _view_layouts(kernel.facts, (tuple(base.shape), base.stride()), base.dtype, *given)


@functools.lru_cache(maxsize=4096)
def _view_layouts(facts: Facts, layout: Layout, dtype: torch.dtype, args: Any, kwargs: Any) -> list[Layout]:
    with _torch.no_dispatch_modes(), _torch.bare_kernels():
        for strides in (layout[1], dense_strides(layout[0])):  # Ours may not be quite eager's.
            try:
                base = torch.empty_strided(layout[0], strides, dtype=dtype, device="meta")
                made = facts.call(base, *args, **dict(kwargs))
            except (RuntimeError, IndexError):
                continue
            return [(tuple(tensor.shape), tensor.stride()) for tensor in leaves(made)]
    return []


def laid_out(tensor: Tensor, strides: Shape) -> Tensor:
    """As an op's result: no view, whose hooks a write in place would drop."""
    shape, is_view = tuple(tensor.shape), _torch.view_base(tensor) is not None
    if order_of(shape, tensor.stride()) == order_of(shape, strides) and not (is_view and tensor.requires_grad):
        return tensor.detach() if is_view else tensor
    return dense_copy(tensor, strides)


def dense_copy(tensor: Tensor, like: Shape) -> Tensor:
    return tensor.new_empty_strided(tensor.shape, dense_strides(tuple(tensor.shape), like)).copy_(tensor)
