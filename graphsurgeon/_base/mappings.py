"""Telling memory that NumPy or another process can write from weights that were only mapped from a file."""

import contextlib
import functools
import os
import weakref

from torch import Tensor, UntypedStorage, nn

from graphsurgeon._base import _torch
from graphsurgeon._base._torch.memory import address_of

_is_mapped: "weakref.WeakKeyDictionary[UntypedStorage, bool]" = weakref.WeakKeyDictionary()


class Mappings:
    """The files that this process has mapped, looked up at most once."""

    def is_foreign(self, tensor: Tensor, storage: UntypedStorage) -> bool:
        """Whether code outside PyTorch has, or had, the tensor's memory."""
        if storage.resizable():
            return tensor.is_cpu and storage.is_shared()
        if storage not in _is_mapped:  # Pretrained weights are, and a checksum of them costs as much as a call.
            base = _torch.view_base(tensor)
            if not (tensor.is_cpu and isinstance(tensor if base is None else base, nn.Parameter)):
                return True
            _is_mapped[storage] = any(address_of(storage) in span for span in self._checkpoints)
        return not _is_mapped[storage]

    @functools.cached_property
    def _checkpoints(self) -> list[range]:
        """The addresses of private copies of checkpoint files. Only Linux tells."""
        with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as file:
            lines = [line.rstrip(b"\n").split(maxsplit=5) for line in file if b" rw-p 00000000 " in line]
            spans = [words[0].split(b"-") for words in lines if _is_checkpoint(words[-1])]
            return [range(int(start, 16), int(stop, 16)) for start, stop in spans]
        return []


def _is_checkpoint(path: bytes) -> bool:
    """Whether safetensors or `torch.save` wrote it. Its name cannot tell: a hub's cache names files by their hashes."""
    if not (path.startswith(b"/") and os.path.isfile(path)):
        return False
    with contextlib.suppress(OSError), open(path, "rb") as file:
        head = file.read(9)
        return head[8:] == b"{" or head[:2] == b"PK"
    return False
