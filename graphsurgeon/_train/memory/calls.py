"""A kernel's call without its tensors, which can be made again on other memory with the same bits."""

import enum
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from graphsurgeon._base import _torch
from graphsurgeon._base._torch.memory import SET
from graphsurgeon._base.randomness import Generator, default_generator
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.facts import FACTS, Facts, draws_privately, updates_statistics
from graphsurgeon._train.memory.bits import can_pack, packed, unpack_into


class MemoryUse(enum.Enum):
    """How a kernel bears on memory."""

    VIEW = enum.auto()  # It touches no element.
    PLAIN = enum.auto()
    SHAPED = enum.auto()  # It reads only the shape of its first argument.
    OPAQUE = enum.auto()  # It cannot be run again.


KINDS: dict[int, tuple[Facts, MemoryUse]] = {}


def classify(op: _torch.OpOverload) -> tuple[Facts, MemoryUse]:
    facts = FACTS.of(op)
    if getattr(op, "namespace", None) != "aten" or facts.name in ("resize", "resize_as", "set"):
        kind = MemoryUse.OPAQUE
    elif facts.view or torch.Tag.inplace_view in op.tags:
        kind = MemoryUse.VIEW
    elif facts.name.startswith("_foreach") or any(a.is_out for a in _torch.schema_arguments(op)):
        kind = MemoryUse.OPAQUE
    else:
        kind = MemoryUse.SHAPED if facts.name.endswith("_like") or facts.name.startswith("new_") else MemoryUse.PLAIN
    return KINDS.setdefault(id(op), (facts, kind))


class Geometry(tuple[Any, ...]):
    """How a tensor shows its storage."""

    __slots__ = ()


def layout_of(tensor: Tensor) -> Geometry:
    return Geometry(
        (tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.is_conj(), tensor.is_neg())
    )


def view(storage: UntypedStorage, layout: Geometry) -> Tensor:
    dtype, offset, shape, strides, is_conj, is_neg = layout
    tensor = SET(torch.empty(0, dtype=dtype, device=storage.device), storage, offset, shape, strides)
    if is_conj or is_neg:
        _torch.set_lazy_bits(tensor, is_conj, is_neg)
    return tensor


def cloned(storage: UntypedStorage) -> UntypedStorage:
    """Several times quicker than `storage.clone()`."""
    return SET(torch.empty(0, dtype=torch.uint8, device=storage.device), storage).clone().untyped_storage()


class _Several(list[Any]):
    """A list with tensors in it."""


def _without_tensors(values: Sequence[Any], tensors: list[Tensor]) -> list[Any]:
    found = list(values)
    for i, value in enumerate(found):
        if isinstance(value, Tensor):
            tensors.append(value)
            found[i] = layout_of(value) if _torch.has_plain_memory(value) else None
        elif type(value) is list and value and (value[0] is None or isinstance(value[0], Tensor)):
            found[i] = _Several(_without_tensors(value, tensors))
    return found


def _filled(values: list[Any], storages: Iterator[UntypedStorage]) -> list[Any]:
    return [
        view(next(storages), v) if type(v) is Geometry else _filled(v, storages) if type(v) is _Several else v
        for v in values
    ]


class KernelCall:
    """A kernel's call without its tensors, which can be made again on other storages."""

    __slots__ = ("args", "bits", "draw", "facts", "fresh", "names", "own_bytes", "settings", "writes")

    def __init__(
        self, facts: Facts, kind: MemoryUse, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]
    ) -> None:
        """The tensors that it reads are added to `tensors`."""
        own: dict[int, Tensor] = {}
        if kind is MemoryUse.SHAPED and _torch.has_plain_memory(like := args[0]):
            own[0] = torch.empty_strided(like.shape, like.stride(), dtype=like.dtype, device="meta")
            kwargs = {**kwargs, "device": kwargs.get("device") or like.device}
        elif facts.statistics and updates_statistics(facts, args):  # Running again updates copies.
            own = {i: args[i].clone() for i, _ in facts.statistics if args[i] is not None}
        given = [None if i in own else value for i, value in enumerate(args)] if own else args
        self.args, self.names = _without_tensors((*given, *kwargs.values()), tensors), tuple(kwargs)
        self.facts, self.own_bytes = facts, 0
        for i, tensor in own.items():
            self.args[i] = tensor
            self.own_bytes += 0 if tensor.is_meta else tensor.nbytes
        self.writes: list[int] = []  # Positions in `tensors`.
        self.fresh: list[int] = []  # Positions among the results, of those with new memory.
        self.settings = torch.is_grad_enabled(), torch.get_default_dtype(), facts.costly and _torch.backend_flags()
        self.draw: tuple[Generator, Tensor] | None = None
        self.bits: Tensor | None = None  # Of a mask, once it is drawn.
        if facts.random and can_pack(facts, args):
            self.own_bytes += args[0].numel() // 8
        elif facts.random:
            device = kwargs.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
            generator = next((v for v in self.args if isinstance(v, torch.Generator)), None) or default_generator(
                device
            )
            self.draw = generator, generator.get_state()
            self.own_bytes += self.draw[1].nbytes

    @staticmethod
    def can_repeat(facts: Facts, kind: MemoryUse, args: tuple[Any, ...]) -> bool:
        """A custom Function may hand memory to code that no mode sees."""
        return not (kind is MemoryUse.OPAQUE or _torch.in_custom_function() or draws_privately(facts, args))

    def note_result(self, result: Tree) -> None:
        """Drawing a mask again would take far longer than keeping one bit for each element."""
        if self.facts.random and self.draw is None:
            self.bits = packed(result)

    def arguments(self, storages: list[UntypedStorage]) -> tuple[list[Any], dict[str, Any]]:
        values = _filled(self.args, iter(storages))
        count = len(values) - len(self.names)
        return values[:count], dict(zip(self.names, values[count:], strict=True))

    def run(self, storages: list[UntypedStorage]) -> list[UntypedStorage]:
        """Under `bare_kernels`."""
        (args, kwargs), (grad, dtype, flags) = self.arguments(storages), self.settings
        if self.bits is not None:
            unpack_into(args[0], self.bits)
            return storages[:1]
        if (
            grad
            and self.draw is None
            and dtype is torch.get_default_dtype()
            and flags in (False, flags and _torch.backend_flags())
        ):
            result = self.facts.call(*args, **kwargs)
        else:
            with self.as_recorded():
                result = self.facts.call(*args, **kwargs)
        results = flat(result)
        return [storages[i] for i in self.writes] + [results[i].untyped_storage() for i in self.fresh]

    def as_recorded(self) -> ExitStack:
        stack, (grad, dtype, flags) = ExitStack(), self.settings
        stack.enter_context(torch.set_grad_enabled(grad))
        if dtype is not torch.get_default_dtype():
            stack.callback(torch.set_default_dtype, torch.get_default_dtype())
            torch.set_default_dtype(dtype)
        if flags:
            stack.callback(_torch.set_backend_flags, _torch.backend_flags())
            _torch.set_backend_flags(flags)
        if self.draw is not None:
            generator, state = self.draw
            stack.callback(generator.set_state, generator.get_state())
            generator.set_state(state)
        return stack


def flat(result: Tree) -> Any:
    return result if isinstance(result, (tuple, list)) else (result,)


def fresh_among(result: Tree, old: list[UntypedStorage]) -> dict[int, UntypedStorage]:
    """By position, the new memory among a kernel's results."""
    found, known = {}, set(map(id, old))
    for i, tensor in enumerate(flat(result)):
        if isinstance(tensor, Tensor) and _torch.has_plain_memory(tensor):
            storage = tensor.untyped_storage()
            if id(storage) not in known:
                known.add(id(storage))
                found[i] = storage
    return found
