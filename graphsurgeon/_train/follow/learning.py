"""Ops that no earlier call has made. Each runs on shadows, which shows whether it can wait."""

from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._base.modes import Modes
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.facts import FACTS, READS_ONLY_TYPES
from graphsurgeon._graphs.tape.dynamic import may_count_elements
from graphsurgeon._train.follow.forms import Key
from graphsurgeon._train.follow.paths import (
    Alone,
    DeferredOp,
    Like,
    Where,
    call_from,
    is_custom_function,
    slots_in,
    tensors_in,
)
from graphsurgeon._train.follow.shadows import Shadows, Undrawn
from graphsurgeon._train.follow.stretch import ASKS_SHAPES, Stretch
from graphsurgeon._train.follow.ways import way_of

READS, DRAWS, COUNTS = "reads a value", "draws random numbers", "gives a size that depends on values"
WRITES = "writes to a tensor from outside"


def learn(
    stretch: Stretch, key: Key, where: Where, is_whole: bool, allowed: Collection[str] = ()
) -> tuple[DeferredOp | Alone, list[Any]]:
    """Try an op on the shadows, and give its results there. It may have the `allowed` reasons to run alone."""
    func, args, kwargs, modes = key[:4]
    reads = tuple(dict.fromkeys(slots_in((tuple, *args, *(spec for _, spec in kwargs)))))
    with stretch.on_shadows() as shadows:
        operands = {slot: shadows.values[slot] for slot in reads}
        gives_history = modes[0] and any([tensor.requires_grad for tensor in operands.values()])
        probe = _Probe(stretch, shadows, lambda t: not gives_history and stretch.owner.may_write_later(t, where))
        reads_elements = way_of(func)[0] not in READS_ONLY_TYPES
        result = probe.run(lambda: call_from(where.source, func, args, kwargs, operands), operands, reads_elements)
        results, made = tensors_in([result]), _described(result, operands)
        memory = dict(zip(_torch.storage_ids([*operands.values()]), reads, strict=True))
        written = [memory[key] for key in _torch.storage_ids([*probe.written, *probe.updated]) if key in memory]

        # Unless the graph has to show it, a draw waits only if it needs a value that does, or comes after one.
        may_draw = is_whole or stretch.random is not None or any([slot >= 0 for slot in reads])
        reason = None if probe.reason in allowed else probe.reason
        if probe.has_reshaped:
            reason, written = "changes a tensor's shape in place", list(reads)
        elif probe.draws and (not may_draw or any([draw.is_private for draw in probe.draws])):
            reason = DRAWS
        if reason is None and probe.ran_nothing and not results:
            return ASKS_SHAPES, []
        if reason is not None or made is None:
            if written:
                stretch.drop_shadows()
            is_apart = all([not t.requires_grad and _torch.storage_id(t) not in memory for t in results])
            only_reads = result is not None and is_apart and not written
            return Alone(reason or "gives something other than plain tensors", only_reads, bool(results)), []
        container, items = made
        if is_custom_function(func) and (written or any([type(item) is not Like for item in items])):
            stretch.drop_shadows()
            return Alone("is a custom Function that gives back or writes an input"), []  # Autograd has to see that.

        written += reads[:1] if func is Tensor.requires_grad_ else ()
        new = [t for t in results if not any([t is operand for operand in operands.values()])]
        slots = range(len(stretch.results), len(stretch.results) + len(new))
        firsts = [memory.setdefault(key, slot) for key, slot in zip(_torch.storage_ids(new), slots, strict=True)]
        held = stretch.held() if written else {}
        flags = [(s, now) for s, t in held.items() if (now := shadows.values[s].requires_grad) != t.requires_grad]
        op = DeferredOp(
            *(func, args, kwargs, Modes(*modes), where, container, items, reads, slots),
            roots=tuple(map(stretch.root_of, firsts)),
            writes=tuple(dict.fromkeys(map(stretch.root_of, written))),
            flags=tuple(flags),
            draws=bool(probe.draws),
            is_costly=bool(probe.costs) or func is torch.autograd.grad,
            may_fail=probe.may_fail,
        )
    return op, [result] if container is None else list(result)


class _Refused(BaseException):
    """A kernel was about to do what cannot be undone. The user's `except Exception` must not catch it."""


class _Probe(Undrawn):
    """Runs an op on shadows, and notes what would show if it ran later."""

    def __init__(self, stretch: Stretch, shadows: Shadows, may_write: Callable[[Tensor], bool]) -> None:
        """`may_write` is asked about the stretch's inputs, which others can see."""
        super().__init__()
        self._stretch, self._shadows, self._may_write = stretch, shadows, may_write
        self._taken: set[int] = set()
        self.may_fail = self.has_reshaped = False
        self.reason: str | None = None

    def before_write(self, tensor: Tensor) -> None:
        if (root := self._stretch.storages.get(_torch.storage_id(tensor))) is not None:
            outer = self._stretch.tensor_in(root)
            if outer.requires_grad or not (tensor.untyped_storage().resizable() and self._may_write(outer)):
                raise _Refused(WRITES)
            self._shadows.save(tensor)

    def before_statistics(self, tensor: Tensor) -> None:
        if _torch.storage_id(tensor) in self._stretch.storages:
            self._shadows.save(tensor)

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Tree:
        facts, kwargs = FACTS.of(op), kwargs or {}
        if getattr(op, "namespace", None) == "prims" and all([t.is_meta for t in tensors_in(args)] or [False]):
            return facts.call(*args, **kwargs)  # PyTorch works out the shape of a gradient that is all zeros.
        if facts.custom:
            raise _Refused("is a custom op")
        given = tensors_in([*args, *kwargs.values()])
        self._taken.update(map(id, given))
        takes_mask = any([tensor.dtype in (torch.bool, torch.uint8) for tensor in given[1:]])
        if facts.gives_number:
            self.reason = READS
        elif facts.dynamic:
            self.reason = COUNTS if takes_mask or facts.name != "index" else self.reason
        elif not facts.composite and may_count_elements(facts, args, kwargs):
            self.reason = COUNTS
        if not (facts.view or facts.pointwise or facts.copies):  # Whole numbers may be indices.
            self.may_fail |= any([not (t.is_floating_point() or t.dtype == torch.bool) for t in given])
        self.may_fail |= facts.checks
        return super().__torch_dispatch__(op, types, args, kwargs)

    def run(self, call: Callable[[], Tree], operands: dict[int, Tensor], reads_elements: bool) -> Tree:
        """None if it is refused."""
        before, result = [Like.of(tensor)[:4] for tensor in operands.values()], None
        try:
            with self:
                result = call()
        except _Refused as refusal:
            self.reason = str(refusal)
        except BaseException:
            if self.written:
                self._stretch.drop_shadows()
            raise
        self.has_reshaped = before != [Like.of(tensor)[:4] for tensor in operands.values()]
        results = tensors_in([result])
        # `tensor_split` and packed sequences read their lengths straight from memory, so no kernel shows it.
        unseen = [t for t in operands.values() if t.dtype in (torch.int64, torch.int32) and id(t) not in self._taken]
        if reads_elements and self._taken and any([all([t is not r for r in results]) for t in unseen]):
            self.reason = self.reason or COUNTS
        return result

    @property
    def ran_nothing(self) -> bool:
        return not (self._taken or self.born)


def _described(result: Tree, operands: dict[int, Tensor]) -> tuple[Any, tuple[Like | int | None, ...]] | None:
    """The container and items of a `DeferredOp`. None for a result that no placeholder can stand for."""
    slots = {id(tensor): slot for slot, tensor in operands.items()}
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
