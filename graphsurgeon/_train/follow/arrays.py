"""Inputs whose memory NumPy has. No mode sees a write to those, and it must not reach an op that was put off."""

import ctypes
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._base._torch.memory import address_of, count_tensors_on
from graphsurgeon._base.mappings import Mappings
from graphsurgeon._base.seals import span_of

# Each reads a small part of its first operand, which may be a whole dataset.
PICKS = frozenset("getitem index_select gather take take_along_dim narrow select split chunk unbind".split())
_LARGE = 2**18  # Bytes.


class Arrays:
    """A copy of the bytes of each, as the ops so far would have read them."""

    def __init__(self) -> None:
        self._copies: dict[tuple[int, int], bytes] = {}  # By address and size.
        self._owners: list[object] = []
        self._mappings = Mappings()

    def _has_memory_of(self, tensor: Tensor) -> bool:
        if not (tensor.is_cpu and _torch.has_plain_memory(tensor)):
            return False
        if (storage := tensor.untyped_storage()).resizable() or not tensor.numel():
            return False
        # An array of a weight that is mapped from a file would hold a second tensor on it.
        return self._mappings.is_foreign(tensor, storage) or count_tensors_on(storage) > 1

    def is_large(self, tensor: Tensor) -> bool:
        """Whether a copy of it would cost more than to pick from it at once."""
        return self._has_memory_of(tensor) and not tensor.requires_grad and len(span_of(tensor)) > _LARGE

    def _written(self, spans: Iterable[tuple[int, int]]) -> dict[tuple[int, int], bytes]:
        """The present bytes of those that have changed."""
        return {span: now for span in spans if (now := ctypes.string_at(*span)) != self._copies[span]}

    def still_hold(self, tensor: Tensor) -> bool:
        """An op is about to read `tensor`. Whether it can wait together with the earlier ones."""
        if not self._has_memory_of(tensor):
            return True
        storage, inside = tensor.untyped_storage(), span_of(tensor)
        start, size = span = address_of(storage) + inside.start, len(inside)
        if self._written([(at, count) for at, count in self._copies if at < start + size and start < at + count]):
            return False
        if span not in self._copies:
            self._copies[span] = ctypes.string_at(*span)
            self._owners.append(storage)
        return True

    @contextmanager
    def as_they_were(self) -> Iterator[bool]:
        """It gives whether any has changed."""
        present = self._written(self._copies)
        try:
            for span in present:
                ctypes.memmove(span[0], self._copies[span], span[1])
            yield bool(present)
        finally:
            for (address, size), now in present.items():
                ctypes.memmove(address, now, size)
