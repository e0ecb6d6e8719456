"""What a piece of work takes from the allocator, workspaces included."""

import contextlib
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import UntypedStorage

from graphsurgeon._base import _torch, tree
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.facts import FACTS
from graphsurgeon._train.memory.calls import fresh_among

_BLOCK = 512  # An accelerator's allocator rounds up to this.


def is_host(device: torch.device) -> bool:
    """There a kernel raises where an accelerator's would end the process, and keeps nothing for its thread."""
    return device.type == "cpu"


def allocated_size(storage: UntypedStorage) -> int:
    return storage.nbytes() if storage.device.type == "cpu" else -(-storage.nbytes() // _BLOCK) * _BLOCK


def zeros(size: int, device: torch.device) -> UntypedStorage:
    return torch.zeros(size, dtype=torch.uint8, device=device).untyped_storage()


def copied(storage: UntypedStorage, device: torch.device) -> UntypedStorage:
    return zeros(storage.nbytes(), device).copy_(storage)


def peak_of(work: Callable[[], Any], device: torch.device) -> int:
    """On an accelerator it is the sum of all allocations: a true peak would reset the user's own statistics."""
    if is_host(device):
        if (allocations := _torch.cpu_allocations(work)) is not None:
            return max(itertools.accumulate(allocations, initial=0))
    elif before := allocated_so_far(device):
        work()
        return allocated_so_far(device) - before
    return peak_of_results(work)


def peak_of_results(work: Callable[[], Any]) -> int:
    """Nothing tells of workspaces."""
    with _Results() as results:
        work()
    return results.peak


def allocated_so_far(device: torch.device) -> int:
    """Zero if the allocator does not count, like that of MPS on torch 2.11, or CUDA's `cudaMallocAsync`."""
    with contextlib.suppress(RuntimeError, ValueError):
        return torch.accelerator.memory_stats(device).get("allocated_bytes.all.allocated", 0)
    return 0


class _Results(_torch.KernelMode):
    """Follows the new memory that kernels return."""

    def __init__(self) -> None:
        self.peak = self._bytes = 0

    def _change(self, size: int) -> None:
        self._bytes += size
        self.peak = max(self.peak, self._bytes)

    def __torch_dispatch__(
        self, op: _torch.OpOverload, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Tree:
        result = FACTS.of(op).call(*args, **kwargs or {})
        given = [t.untyped_storage() for t in tree.flatten((args, kwargs))[1] if _torch.has_plain_memory(t)]
        for storage in fresh_among(tree.flatten(result)[1], given).values():
            self._change(size := allocated_size(storage))
            weakref.finalize(storage, self._change, -size)
        return result
