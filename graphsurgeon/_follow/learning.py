"""Whether an op can be put off, found by running it for the first time."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch import Tensor

from graphsurgeon import _torch
from graphsurgeon._base.tree import Tree
from graphsurgeon._follow.paths import Like
from graphsurgeon._kernels.audit import Audit
from graphsurgeon._kernels.facts import FACTS

READS = "reads a value"
# These raise for some elements, beside the ops that take indices.
_CHECKED = ("linalg_", "_linalg_", "cholesky", "_assert", "binary_cross_entropy", "bincount", "histc")
_HARMLESS = ("linalg_vector_norm", "linalg_cross")


class Trial(Audit):
    """Runs one op, and notes what would show if it ran later."""

    def __init__(self, inputs: Collection[int]) -> None:
        """`inputs` are the storages that others can see."""
        super().__init__()
        self._inputs, self.may_fail = inputs, False
        self.reason: str | None = None

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Tree:
        facts, tags = FACTS.of(op), getattr(op, "tags", ())
        given = [t for each in args for t in (each if type(each) is list else [each]) if isinstance(t, Tensor)]
        takes_mask = any([tensor.dtype in (torch.bool, torch.uint8) for tensor in given[1:]])
        if torch.Tag.data_dependent_output in tags:
            self.reason = READS
        elif torch.Tag.dynamic_output_shape in tags and (takes_mask or facts.name != "index"):
            self.reason = "gives a size that depends on values"
        elif getattr(op, "namespace", None) != "aten":
            self.reason = "is a custom op"
        takes_indices = not facts.view and any([not (t.is_floating_point() or t.dtype == torch.bool) for t in given])
        self.may_fail |= takes_indices or (facts.name.startswith(_CHECKED) and facts.name not in _HARMLESS)
        return super().__torch_dispatch__(op, types, args, kwargs)

    def run(self, func: Callable[..., Tree], args: Any, kwargs: dict[str, Any]) -> Tree:
        first = args[0] if args and isinstance(args[0], Tensor) and _torch.is_dense(args[0]) else None
        before = None if first is None else Like.of(first)
        with self:
            result = func(*args, **kwargs)
        if self.draws:
            self.reason = "draws random numbers"
        elif any([_torch.storage_id(tensor) in self._inputs for tensor in (*self.written, *self.updated)]):
            self.reason = "writes to a tensor from outside"
        elif first is not None and Like.of(first) != before and func is not Tensor.requires_grad_:
            self.reason = "changes a tensor's shape or history in place"
        return result


def described(result: Tree, slots: Mapping[int, int]) -> tuple[Any, tuple[Like | int | None, ...]] | None:
    """The container and items of an `Op`. None for a result that no placeholder can stand for.

    `slots` has those of the op's arguments, by their ids.
    """
    is_single = not isinstance(result, (tuple, list))
    items = [result] if is_single else list(result)
    tensors = [item for item in items if item is not None]
    if len(set(map(id, tensors))) < len(tensors):
        return None
    if not all([id(tensor) in slots or _is_ordinary(tensor) for tensor in tensors]):
        return None
    made = tuple(None if t is None else slots[id(t)] if id(t) in slots else Like.of(t) for t in items)
    return None if is_single else type(result), made


def _is_ordinary(value: object) -> bool:
    return type(value) is Tensor and _torch.has_plain_memory(value) and not (value.is_conj() or value.is_neg())
