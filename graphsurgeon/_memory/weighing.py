"""What a piece of work takes from the allocator, workspaces included."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import UntypedStorage

from graphsurgeon import _torch

_BLOCK = 512  # An accelerator's allocator rounds up to this.


def allocated_size(storage: UntypedStorage) -> int:
    return storage.nbytes() if storage.device.type == "cpu" else -(-storage.nbytes() // _BLOCK) * _BLOCK


def zeros(size: int, device: torch.device) -> UntypedStorage:
    return torch.zeros(size, dtype=torch.uint8, device=device).untyped_storage()


def peak_of(work: Callable[[], Any], device: torch.device) -> int:
    """On an accelerator it is the sum of all allocations: a true peak would reset the user's own statistics."""
    if device.type == "cpu":
        return max(itertools.accumulate(_torch.cpu_allocations(work) or (), initial=0))
    before = torch.accelerator.memory_stats(device)["allocated_bytes.all.allocated"]
    work()
    return torch.accelerator.memory_stats(device)["allocated_bytes.all.allocated"] - before
