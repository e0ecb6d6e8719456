"""A dropout mask at one bit for each element."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._graphs.kernels.facts import Facts

_GATHER = 0x0102040810204080  # Times eight bytes of zero or one, it has them as the bits of its highest byte.
_BERNOULLI = torch.ops.aten.bernoulli_.float


def can_pack(facts: Facts, args: Sequence[Any]) -> bool:
    if facts.op is not _BERNOULLI or not _torch.has_plain_memory(mask := args[0]) or sys.byteorder != "little":
        return False
    return mask.numel() % 8 == 0 and mask.nbytes == mask.untyped_storage().nbytes() > 0 and _fills_its_memory(mask)


def _fills_its_memory(mask: Tensor) -> bool:
    step = 1
    for stride, size in sorted(zip(mask.stride(), mask.shape, strict=True)):
        if size > 1 and stride != step:
            return False
        step *= size
    return True


def packed(mask: Tensor) -> Tensor:
    with _torch.no_dispatch_modes(), _torch.bare_kernels():
        flags = mask.detach().as_strided((mask.numel(),), (1,)).to(torch.bool, copy=True)
        return flags.view(torch.int64).mul_(_GATHER).view(torch.uint8)[7::8].clone()


def unpack_into(mask: Tensor, bits: Tensor) -> None:
    rows = mask.as_strided((len(bits), 8), (8, 1))
    torch.index_select(_table(mask.dtype, mask.device), 0, bits.int(), out=rows)


@functools.cache
def _table(dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.tensor([[byte >> bit & 1 for bit in range(8)] for byte in range(256)], dtype=dtype, device=device)
