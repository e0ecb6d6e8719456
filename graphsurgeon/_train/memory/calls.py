"""A kernel's call without its tensors, which can be made again on other memory with the same bits."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from graphsurgeon._base import _torch
from graphsurgeon._base._torch.backends import backend_flags, set_backend_flags
from graphsurgeon._base._torch.memory import SET
from graphsurgeon._base.randomness import Generator, default_generator
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.facts import Facts, draws_privately, updates_statistics
from graphsurgeon._runs.capture.geometry import Geometry, geometry_of
from graphsurgeon._train.memory.bits import can_pack, packed, unpack_into


def can_call_again(facts: Facts, args: tuple[Any, ...]) -> bool:
    """On other memory, with the same bits."""
    return not (facts.opaque or draws_privately(facts, args))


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
            found[i] = geometry_of(value) if _torch.has_plain_memory(value) else None
        elif type(value) is list and value and (value[0] is None or isinstance(value[0], Tensor)):
            found[i] = _Several(_without_tensors(value, tensors))
    return found


def _filled(values: list[Any], storages: Iterator[UntypedStorage]) -> list[Any]:
    return [
        v.on(next(storages)) if type(v) is Geometry else _filled(v, storages) if type(v) is _Several else v
        for v in values
    ]


class KernelCall:
    """A kernel's call without its tensors, which can be made again on other storages."""

    __slots__ = ("args", "bits", "draw", "facts", "fresh", "names", "own_bytes", "settings", "writes")

    def __init__(self, facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any], tensors: list[Tensor]) -> None:
        """The tensors that it reads are added to `tensors`."""
        own: dict[int, Tensor] = {}
        if facts.shaped and _torch.has_plain_memory(like := args[0]):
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
        self.settings = torch.is_grad_enabled(), torch.get_default_dtype(), facts.costly and backend_flags()
        self.draw: tuple[Generator, Tensor] | None = None
        self.bits: Tensor | None = None  # Of a mask, once it is drawn.
        if facts.random and can_pack(facts, args):
            self.own_bytes += args[0].numel() // 8
        elif facts.random:
            device = kwargs.get("device") or (tensors[0].device if tensors else torch.device("cpu"))
            given_one = next((value for value in self.args if isinstance(value, torch.Generator)), None)
            generator = given_one or default_generator(device)
            self.draw = generator, generator.get_state()
            self.own_bytes += self.draw[1].nbytes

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
            and flags in (False, flags and backend_flags())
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
            stack.callback(set_backend_flags, backend_flags())
            set_backend_flags(flags)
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
