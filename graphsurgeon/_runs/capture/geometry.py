"""A tensor taken apart into its storage and how it shows that, and put together again on any storage."""

from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from graphsurgeon._base import _torch
from graphsurgeon._base._torch.memory import SET


class Geometry(NamedTuple):
    """How a tensor shows its storage."""

    dtype: torch.dtype
    offset: int
    shape: torch.Size
    strides: tuple[int, ...]
    is_conj: bool
    is_neg: bool

    def on(self, storage: UntypedStorage) -> Tensor:
        dtype, offset, shape, strides, is_conj, is_neg = self
        tensor = SET(torch.empty(0, dtype=dtype, device=storage.device), storage, offset, shape, strides)
        if is_conj or is_neg:
            _torch.set_lazy_bits(tensor, is_conj, is_neg)
        return tensor


def geometry_of(tensor: Tensor) -> Geometry:
    fields = tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg()
    return tuple.__new__(Geometry, fields)
