"""Ops that no earlier call has made. They run on *shadows*, hidden values of the placeholders, and can be undone."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._base.backup import Backup
from graphsurgeon._base.randomness import take_back
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.audit import Audit
from graphsurgeon._graphs.kernels.facts import FACTS
from graphsurgeon._graphs.tape.dynamic import has_shape_rule, may_count_elements
from graphsurgeon._train.follow.paths import Like, tensors_in

READS, DRAWS, COUNTS = "reads a value", "draws random numbers", "gives a size that depends on values"
WRITES = "writes to a tensor from outside"


class Refused(BaseException):
    """A kernel was about to do what cannot be undone. The user's `except Exception` must not catch it."""


class Shadows(Backup):
    """The values of a stretch so far, and what its inputs held before those were computed."""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[int, Tensor] = {}


class Trial(Audit):
    """Runs ops on shadows, and notes what would show if they ran later."""

    def __init__(
        self, shadows: Shadows, inputs: Mapping[int, Tensor], may_write: Callable[[Tensor], bool] = bool
    ) -> None:
        """`inputs` has a tensor on each storage that others can see, and `may_write` is asked about those."""
        super().__init__()
        self._shadows, self._inputs, self._may_write = shadows, inputs, may_write
        self._taken: set[int] = set()
        self.may_fail = False
        self.reason: str | None = None

    def __exit__(self, *error: object) -> None:
        super().__exit__(*error)
        take_back(self.draws)

    def before_write(self, tensor: Tensor) -> None:
        if (outer := self._inputs.get(_torch.storage_id(tensor))) is not None:
            if outer.requires_grad or not (tensor.untyped_storage().resizable() and self._may_write(outer)):
                raise Refused(WRITES)
            self._shadows.save(tensor)

    def before_statistics(self, tensor: Tensor) -> None:
        if _torch.storage_id(tensor) in self._inputs:
            self._shadows.save(tensor)

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Tree:
        facts, kwargs = FACTS.of(op), kwargs or {}
        if getattr(op, "namespace", None) == "prims" and all([t.is_meta for t in tensors_in(args)] or [False]):
            return facts.call(*args, **kwargs)  # PyTorch works out the shape of a gradient that is all zeros.
        if facts.custom:
            raise Refused("is a custom op")
        given = tensors_in([*args, *kwargs.values()])
        self._taken.update(map(id, given))
        takes_mask = any([tensor.dtype in (torch.bool, torch.uint8) for tensor in given[1:]])
        if facts.gives_number:
            self.reason = READS
        elif facts.dynamic:
            self.reason = COUNTS if takes_mask or facts.name != "index" else self.reason
        elif not facts.composite and may_count_elements(facts, (args, kwargs)):
            self.reason = self.reason if has_shape_rule(facts, args, kwargs) else COUNTS
        if not (facts.view or facts.pointwise or facts.copies):  # Whole numbers may be indices.
            self.may_fail |= any([not (t.is_floating_point() or t.dtype == torch.bool) for t in given])
        self.may_fail |= facts.checks
        return super().__torch_dispatch__(op, types, args, kwargs)

    def run(self, call: Callable[[], Tree], operands: Sequence[Tensor], reads_elements: bool) -> Tree:
        with self:
            result = call()
        results = tensors_in([result])
        # `tensor_split` and packed sequences read their lengths straight from memory, so no kernel shows it.
        unseen = [t for t in operands if t.dtype in (torch.int64, torch.int32) and id(t) not in self._taken]
        if reads_elements and self._taken and any([all([t is not r for r in results]) for t in unseen]):
            self.reason = self.reason or COUNTS
        return result

    @property
    def ran_nothing(self) -> bool:
        return not (self._taken or self.born)


def described(result: Tree, slots: Mapping[int, int]) -> tuple[Any, tuple[Like | int | None, ...]] | None:
    """The container and items of an `Op`. None for a result that no placeholder can stand for.

    `slots` has those of the op's operands, by their ids.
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
    return type(value) is Tensor and _torch.has_plain_memory(value)
