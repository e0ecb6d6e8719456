"""A tensor that a backward pass will need, and the evidence that tells whether it has been overwritten."""

import weakref
from typing import Any

from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._base.equality import same_contents
from graphsurgeon._base.errors import GraphSurgeonError, Source, user_line
from graphsurgeon._graphs.autograd.naming import describe_tensor


class _WatchedStorage:
    """What is known of one storage while a saved tensor lives on it."""

    def __init__(self) -> None:
        self.writes = 0
        self.last_write: Source | None = None
        # By geometry. A weight that is saved at every time step is copied once.
        self.copies: weakref.WeakValueDictionary[Any, Tensor] = weakref.WeakValueDictionary()


_memories: weakref.WeakValueDictionary[int, _WatchedStorage] = weakref.WeakValueDictionary()


def note_write(tensor: Tensor) -> None:
    if (memory := _memories.get(_torch.storage_id(tensor))) is not None:
        memory.writes += 1
        memory.last_write = user_line()


class Saved:
    """A tensor that backward will need, with its version and a copy of its contents to show a later write."""

    def __init__(self, tensor: Tensor, in_checkpoint: bool = False) -> None:
        self._use = "was used in a checkpointed block" if in_checkpoint else "was saved for backward"
        self.source = user_line()
        self._object = weakref.ref(tensor)  # Weak, because a node that saves its own result would never be freed.
        self._origin = "" if tensor.grad_fn is None else f"the result of {tensor.grad_fn.name().split('Backward')[0]}"
        self.alias = tensor.detach()
        self._contents = contents = _torch.sparse_values(self.alias)
        self._memory = memory = _memories.setdefault(_torch.storage_id(contents), _WatchedStorage())
        self._writes, self._version = memory.writes, _torch.version(tensor)
        # A checkpoint's reads are noted below autograd, where an alias does not share the version.
        self._versioned = tensor if in_checkpoint else self.alias
        self.copy: Tensor | None = None
        if _torch.is_dense(contents) and not _torch.has_own_dispatch(tensor):
            # A real copy: a write through a NumPy array would reach a lazy one too, and a checksum can collide.
            geometry = (contents.storage_offset(), contents.shape, contents.stride(), contents.dtype)
            with _torch.no_dispatch_modes():
                self.copy = memory.copies.get(geometry)
                if self.copy is None or not same_contents(contents, self.copy):
                    self.copy = memory.copies[geometry] = contents.clone()

    def describe(self) -> str:
        original = self._object()
        return describe_tensor(self.alias if original is None else original, self._origin)

    def problem(self) -> str | None:
        """How it was overwritten, if it was."""
        where = f" at {self._memory.last_write}" if self._memory.writes > self._writes else ""
        if _torch.version(self._versioned) != self._version:
            return f"written in place{where or ' outside the `check_writes` block'}"
        if self.copy is None:
            return None
        original = self._object() if self._contents is self.alias else None
        with _torch.no_dispatch_modes():
            if not same_contents(self._contents, self.copy):
                return f"overwritten{where or ' through NumPy, or through `.data` outside the `check_writes` block'}"
            moved = original is not None and _torch.storage_id(original) != _torch.storage_id(self.alias)
            if original is not None and moved and not same_contents(original.detach(), self.copy):
                return f"given other data by `.data = ...`{where}"
        return None

    def check(self) -> None:
        if (problem := self.problem()) is not None:
            name = self.describe()
            raise GraphSurgeonError(
                f"{name[0].upper()}{name[1:]} {self._use} at {self.source}, and was then {problem}, so the gradient "
                "would be wrong. Write after backward, write to a clone, or use gs.update_buffer."
            )
