"""Memory as it was before a call wrote to it. All that is undone is put back from one of these."""

from collections.abc import Container

from torch import Tensor, UntypedStorage

from graphsurgeon._base import _torch


class Backup:
    """Whole storages, so that every view gets its elements back."""

    def __init__(self) -> None:
        self.copies: dict[int, UntypedStorage] = {}  # By storage id.
        self._storages: dict[int, UntypedStorage] = {}

    def save(self, tensor: Tensor) -> None:
        """Only the first call for a storage counts."""
        if (key := _torch.storage_id(tensor)) not in self.copies:
            self._storages[key] = tensor.untyped_storage()
            self.copies[key] = self._storages[key].clone()

    def restore(self, only: Container[int] | None = None) -> None:
        """A storage that has been resized, as for an `out=` result, stays as it is."""
        for key, copy in self.copies.items():
            if (only is None or key in only) and self._storages[key].nbytes() == copy.nbytes():
                self._storages[key].copy_(copy)
