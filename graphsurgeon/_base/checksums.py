"""Checksums of memory that depend on every bit and on its position. On a device they stay there until they are read."""

import ctypes
import functools
import zlib
from collections.abc import Sequence

import torch
from torch import Tensor, UntypedStorage

from graphsurgeon._base import _torch
from graphsurgeon._base._torch.memory import SET, address_of

Checksum = int | Tensor
_ROW, _ROWS = 2**12, 2**10  # A device sums this many rows of words at a time, which bounds its scratch memory.


def checksum(storage: UntypedStorage, span: range) -> Checksum:
    """Of the bytes in `span`."""
    if span.stop > storage.nbytes() or not span:
        return -1  # It has been freed, as sharding does.
    if storage.device.type == "cpu":
        return zlib.crc32((ctypes.c_char * len(span)).from_address(address_of(storage) + span.start))
    return weighted_sum(storage, span)


def weighted_sum(storage: UntypedStorage, span: range) -> Tensor:
    """The words times random odd factors for their rows and columns, modulo 2**64.

    A word has at most 32 bits. With 64, flipping two signs would add 2**63 twice, and go unseen.
    """
    with _torch.no_function_modes(), _torch.no_dispatch_modes():
        dtype = torch.uint8 if span.start % 4 or len(span) % 4 else torch.int32
        words = torch.empty(0, dtype=dtype, device=storage.device)
        SET(words, storage, span.start // dtype.itemsize, (len(span) // dtype.itemsize,))
        columns, rows = _factors(storage.device)
        total = torch.zeros((), dtype=torch.int64, device=storage.device)
        for chunk in words.split(_ROW * _ROWS):
            count, rest = divmod(len(chunk), _ROW)
            sums = (chunk[: count * _ROW].view(count, _ROW) * columns).sum(1)
            tail = (chunk[count * _ROW :] * columns[:rest]).sum()
            total = total * rows[-1] + (sums * rows[:count]).sum() + tail
        return total


@functools.cache
def _factors(device: torch.device) -> tuple[Tensor, ...]:
    drawn = torch.randint(2**62, (_ROW + _ROWS + 1,), generator=torch.Generator().manual_seed(0), device="cpu")
    return (2 * drawn + 1).to(device).split([_ROW, _ROWS + 1])


def differing(pairs: Sequence[tuple[Checksum, Checksum]]) -> list[bool]:
    """For each pair, whether its two differ. It waits once for each device."""
    with _torch.no_function_modes(), _torch.no_dispatch_modes():
        flags = [old != new for old, new in pairs]
        found = [flag is True for flag in flags]
        for device in {flag.device for flag in flags if isinstance(flag, Tensor)}:
            here = {i: flag for i, flag in enumerate(flags) if isinstance(flag, Tensor) and flag.device == device}
            for i, differs in zip(here, torch.stack(list(here.values())).tolist(), strict=True):
                found[i] = differs
    return found
