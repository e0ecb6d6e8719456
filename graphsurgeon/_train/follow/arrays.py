"""Inputs whose memory NumPy has. No mode sees a write to those, and it must not reach an op that was put off."""

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._base._torch.memory import address_of


class Arrays:
    """A copy of the bytes of each, as the ops so far would have read them."""

    def __init__(self) -> None:
        self._copies: dict[tuple[int, int], bytes] = {}  # By address and size.
        self._owners: list[object] = []

    def written(self) -> dict[tuple[int, int], bytes]:
        """The present bytes of those that have changed."""
        return {span: now for span, old in self._copies.items() if (now := ctypes.string_at(*span)) != old}

    def still_hold(self, tensor: Tensor) -> bool:
        """An op is about to read `tensor`. Whether it can wait together with the earlier ones."""
        if not (tensor.is_cpu and _torch.has_plain_memory(tensor)):
            return True
        if (storage := tensor.untyped_storage()).resizable() or not tensor.numel():
            return True
        if self.written():
            return False
        count = 1 + sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
        span = address_of(storage) + int(tensor.storage_offset()) * tensor.itemsize, count * tensor.itemsize
        if span not in self._copies:
            self._copies[span] = ctypes.string_at(*span)
            self._owners.append(storage)
        return True

    @contextmanager
    def as_they_were(self) -> Iterator[bool]:
        """It gives whether any has changed."""
        present = self.written()
        try:
            for span in present:
                ctypes.memmove(span[0], self._copies[span], span[1])
            yield bool(present)
        finally:
            for (address, size), now in present.items():
                ctypes.memmove(address, now, size)
