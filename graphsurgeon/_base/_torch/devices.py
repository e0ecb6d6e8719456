"""The private PyTorch names that concern accelerators. `tests/cuda/test_capture.py` pins them."""

import contextlib
from typing import Any

import torch

_C: Any = torch._C


def abandon_capture(graph: torch.cuda.CUDAGraph, device: torch.device, pool: Any) -> None:
    """After a capture has failed, stop the allocator from serving it. In newer releases `reset` does that."""
    graph.reset()
    with contextlib.suppress(RuntimeError):  # It has stopped already.
        _C._cuda_endAllocateToPool(device.index, pool)
        _C._cuda_releasePool(device.index, pool)
