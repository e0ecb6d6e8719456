"""The audit: watches the ATen kernels under one node, for its effects, its cost and its results."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphsurgeon import _torch
from graphsurgeon._graph.cost import Cost, cost_of, is_costly, shapes_of
from graphsurgeon._graph.randomness import Draw, Generator, default_generator

aten = torch.ops.aten

# These return their input's memory, although their schemas do not say so.
_SECRET_VIEWS = {aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes, aten.unsafe_chunk}
_ALLOCATORS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}

Argument = tuple[int, str]  # An argument's position and name.


class Facts:
    """What an op's schema says, and what it leaves out."""

    def __init__(self, op: Any) -> None:
        self.op = op
        is_op = isinstance(op, _torch.OpOverload)
        arguments = _torch.schema_arguments(op) if is_op else []
        places = {argument.name: (i, argument.name) for i, argument in enumerate(arguments)}
        packet = op.overloadpacket if is_op else None
        is_aten = is_op and op.namespace == "aten"
        self.composite = is_op and _torch.is_composite(op)
        self.costly = is_op and is_costly(packet)
        self.is_detach = packet is aten.detach
        self.view = is_op and (op.is_view or packet in _SECRET_VIEWS)
        self.free = self.view or packet in _ALLOCATORS
        self.random = not is_aten or torch.Tag.nondeterministic_seeded in op.tags  # Custom ops need not say.
        # Batch norm kernels update their running statistics without declaring it, and without a new `_version`.
        has_statistics = is_aten and "running_mean" in places and "backward" not in op.name()
        self.statistics = [places["running_mean"], places["running_var"]] if has_statistics else []
        self.training: Argument | bool = places.get("training", has_statistics and "_no_" not in op.name())
        written = [places[a.name] for a in arguments if a.alias_info is not None and a.alias_info.is_write]
        self.writes = [place for place in written if place not in self.statistics]


_facts: dict[int, Facts] = {}


def facts_of(op: Any) -> Facts:
    facts = _facts.get(id(op))
    if facts is None:
        facts = _facts[id(op)] = Facts(op)
    return facts


class Kernel(NamedTuple):
    """A kernel as it ran. Its tensors are named by tokens, which say where in the node they came from."""

    key: tuple[Any, ...]
    first_token: int
    result: Any  # A copy-on-write snapshot, or None for a kernel that is cheaper to run, or has to run.
    draw: Draw | None
    writes: bool


def tensors_at(places: Sequence[Argument], args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    found: list[Any] = []
    for position, name in places:
        value = args[position] if position < len(args) else kwargs.get(name)
        found += value if isinstance(value, (list, tuple)) else [value]
    return [tensor for tensor in found if isinstance(tensor, Tensor)]


def snapshot(result: Any) -> Any:
    if isinstance(result, Tensor):
        return _torch.lazy_clone(result)
    return type(result)(map(snapshot, result)) if type(result) in (tuple, list) else result


class KernelTokens(_torch.KernelMode):
    """Names each tensor inside a node by its origin, so that a kernel can be recognised in another call."""

    supports_higher_order_operators = True

    def begin(self, inputs: Sequence[Tensor], custom: bool, autocast: bool) -> None:
        self._tokens: dict[int, Any] = {id(tensor): (i,) for i, tensor in enumerate(inputs)}
        self._alive: list[Any] = []  # An id names a tensor only while it lives.
        self._custom, self._autocast = custom, autocast

    def _key(self, values: Any) -> list[Any]:
        tokens = self._tokens
        return [
            (tokens.get(id(value)) or self._stranger(value))
            if isinstance(value, Tensor)
            else (self._key(value) if type(value) is list else value)
            for value in values
        ]

    def _stranger(self, tensor: Tensor) -> Any:
        # A torch function meets other tensors only as literals and in autocast's cache. A custom Function may
        # take them from anywhere, so there they match nothing.
        return object() if self._custom else (shapes_of(tensor), tensor.dtype)

    def _is_cached_cast(self, op: Any, args: Sequence[Any]) -> bool:
        """Autocast may or may not run this kernel next time, so its result is always treated as a stranger."""
        return op is _TO_COPY and not self._custom and args[0].requires_grad and args[0].is_leaf

    def _name(self, result: Any, first: int | None) -> int:
        """Give a kernel's results tokens from `first` on, or tokens that match nothing. Returns their number."""
        self._alive.append(result)
        if type(result) not in (tuple, list):
            self._tokens[id(result)] = object() if first is None else (first,)
            return 1
        for i, item in enumerate(result):
            self._tokens[id(item)] = object() if first is None else (first + i,)
        return len(result)

    def _pass_on(self, op: Any, args: Sequence[Any]) -> Tensor:
        """Autograd detaches what it saves, so these kernels come and go with `requires_grad`. They name nothing new."""
        result = op(*args)
        if (token := self._tokens.get(id(args[0]))) is not None:
            self._alive.append(result)
            self._tokens[id(result)] = token
        return result

    def _decompose(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        with self:
            return _torch.call_composite(op, args, kwargs)

    @staticmethod
    def _decomposes(args: Sequence[Any]) -> bool:
        return all(_torch.is_dense(value) for value in args if isinstance(value, Tensor))


_TO_COPY = aten._to_copy.default


class Audit(KernelTokens):
    """Records the kernels between `begin` and `end`. Subclasses say what to do about what it finds."""

    def __init__(self) -> None:
        self.active = False
        self.born: set[int] = set()  # The storages that kernels made.

    def begin(self, inputs: Sequence[Tensor], custom: bool, autocast: bool, keep_results: bool = True) -> None:
        super().begin(inputs, custom, autocast)
        self.active = True
        self.kernels: list[Kernel] = []
        self.costs: list[Cost] = []
        self.draws: list[Draw] = []
        self.written: list[Tensor] = []
        self.updated: list[Tensor] = []
        self._keep_results, self._count = keep_results, len(inputs)

    def end(self) -> None:
        self.active = False
        self._alive.clear()

    def before_write(self, tensor: Tensor) -> None:
        """A kernel is about to write to `tensor`."""

    def before_statistics(self, tensor: Tensor) -> None:
        """A kernel is about to read, and perhaps to update, running statistics."""

    def before_draw(self, generator: Generator, state: Tensor) -> None:
        """A kernel is about to use a generator."""

    def stray(self, facts: Facts, result: Any) -> None:
        """A kernel ran outside of any node."""

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        facts = _facts.get(id(op)) or facts_of(op)
        kwargs = kwargs or {}
        if facts.composite and self._decomposes(args):
            return self._decompose(op, args, kwargs)
        active = self.active
        if facts.is_detach and active:
            return self._pass_on(op, args)
        if facts.writes or facts.statistics:
            self._note_writes(facts, args, kwargs)
        draw = None
        if facts.random:
            generator = _generator(args, kwargs)
            before = generator.get_state()
            self.before_draw(generator, before)
            result = op(*args, **kwargs)
            after = generator.get_state()
            draw = None if same_state(before, after) else Draw(generator, before, after)
        else:
            result = op(*args, **kwargs)
        if not (facts.writes or facts.view):
            for tensor in result if type(result) in (tuple, list) else (result,):
                if isinstance(tensor, Tensor):
                    self.born.add(_torch.storage_id(tensor))
        if not active:
            self.stray(facts, result)
            return result
        if draw is not None:
            self.draws.append(draw)
        if facts.costly:
            self.costs.append(cost_of(op, args, kwargs, result))
        if self._keep_results and not (self._autocast and self._is_cached_cast(op, args)):
            key = (id(op), self._key(args), self._key(kwargs.values()) if kwargs else None)
            kept = None if facts.free or facts.writes else snapshot(result)
            self.kernels.append(tuple.__new__(Kernel, (key, self._count, kept, draw, bool(facts.writes))))
            self._count += self._name(result, self._count)
        return result

    def _note_writes(self, facts: Facts, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        written = tensors_at(facts.writes, args, kwargs)
        statistics = tensors_at(facts.statistics, args, kwargs)
        for tensor in written:
            self.before_write(tensor)
        for tensor in statistics:
            self.before_statistics(tensor)
        if self.active:
            self.written += written
            if updates_statistics(facts, args):
                self.updated += statistics


def updates_statistics(facts: Facts, args: Sequence[Any]) -> bool:
    training = facts.training
    return bool(facts.statistics) and (training if isinstance(training, bool) else args[training[0]])


def same_state(a: Tensor, b: Tensor) -> bool:
    with _torch.no_dispatch_modes():
        return torch.equal(a, b)


def _generator(args: Sequence[Any], kwargs: dict[str, Any]) -> Generator:
    device = kwargs.get("device")
    for value in (*args, *kwargs.values()):
        if isinstance(value, torch.Generator):
            return value
        if device is None and isinstance(value, Tensor):
            device = value.device
    return default_generator(device or torch.device("cpu"))
