"""Kernels that are run only to be written down. Layers repeat, so most need not run at all."""

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.facts import Facts
from graphsurgeon._graphs.kernels.graph import outputs_of
from graphsurgeon._graphs.kernels.numbering import argument_key

_WORTH_SKIPPING = 1 << 14  # Elements of the result.
Run = Callable[[Facts, tuple[Any, ...], dict[str, Any]], Tree]


def run_kernel(facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
    return facts.call(*args, **kwargs)


class Hollow:
    """A large product or pointwise kernel gives zeros, once it has run on operands that lay in the same way."""

    def __init__(self) -> None:
        self._results: dict[Hashable, tuple[Any, ...]] = {}

    def __call__(self, facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        tensors = outputs_of(args, ())
        is_plain = not facts.has_effects and (facts.costly or facts.pointwise)
        if not (is_plain and all(map(_torch.has_plain_memory, tensors))):
            return facts.call(*args, **kwargs)
        key = facts, *kwargs, argument_key([*args, *kwargs.values()], _layout)
        if (known := self._results.get(key)) is not None:
            return torch.empty_strided(*known[:2], dtype=known[2], device=known[3]).zero_()
        result = facts.call(*args, **kwargs)
        is_large = type(result) is Tensor and result.is_floating_point() and result.numel() >= _WORTH_SKIPPING
        if is_large and _torch.storage_id(result) not in _torch.storage_ids(tensors):
            self._results[key] = _layout(result)
        return result


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.shape, tensor.stride(), tensor.dtype, tensor.device
