"""The private PyTorch names that concern `vmap`. `tests/compile/test_unusual_backward.py` pins them."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

_C: Any = torch._C
_BATCHING_MODE = _C._parse_dispatch_key("VmapMode")  # Which `is_grads_batched=True` turns on.


@contextlib.contextmanager
def outside_vmap() -> Iterator[None]:
    """For work on plain tensors, which may draw random numbers and make leaves although a `vmap` is around it."""
    from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack

    with temporarily_clear_interpreter_stack(), _C._SetExcludeDispatchKeyGuard(_BATCHING_MODE, True):
        yield


def is_batched(tensor: torch.Tensor) -> bool:
    """Whether it stands for a batch of tensors, under `torch.vmap` or `is_grads_batched=True`."""
    return _C._functorch.is_batchedtensor(tensor) or _C._functorch.is_legacy_batchedtensor(tensor)
