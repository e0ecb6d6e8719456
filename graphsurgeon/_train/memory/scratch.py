"""Weighs a custom Function's backward when it first runs. It is the user's code, so it must not be rehearsed."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._train.memory.weighing import is_host, peak_of, peak_of_results


def weigh_when_run(node: _torch.AutogradNode, tell: Callable[[int], None]) -> None:
    """`tell` gets the most bytes that the node takes, besides its saved tensors and the gradients that it is given."""
    ref: Callable[[], Any] = weakref.ref(node)

    def apply(*grads: Any) -> Any:
        node, results = ref(), []
        del node.apply

        def work() -> None:
            results.append(node.apply(*grads))

        saved = node.saved_tensors  # Those that were dropped are made now, and stay at hand.
        devices = [tensor.device for tensor in (*grads, *saved) if isinstance(tensor, Tensor)]
        # An accelerator tells only the sum of all allocations, which is far too much for a loop over pieces.
        tell(peak_of(work, devices[0]) if devices and all(map(is_host, devices)) else peak_of_results(work))
        return results.pop()

    node.apply = apply
