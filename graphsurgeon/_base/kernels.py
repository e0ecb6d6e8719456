"""The audit: watches the ATen kernels under one node, for its effects, its cost and its results."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphsurgeon import _torch
from graphsurgeon._base.cost import Cost, cost_of, is_costly
from graphsurgeon._base.randomness import Draw, Generator, default_generator

aten = torch.ops.aten

# These return their input's memory, although their schemas do not say so.
_SECRET_VIEWS = {aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes, aten.unsafe_chunk}
_ALLOCATORS = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}

Argument = tuple[int, str]  # An argument's position and name.


class Facts:
    """What an op's schema says, and what it leaves out."""

    def __init__(self, op: Any) -> None:
        self.op, self.call = op, _torch.bare_op(op)
        is_op = isinstance(op, _torch.OpOverload)
        arguments = _torch.schema_arguments(op) if is_op else []
        places = {argument.name: (i, argument.name) for i, argument in enumerate(arguments)}
        packet = op.overloadpacket if is_op else None
        is_aten = is_op and op.namespace == "aten"
        name = getattr(packet or op, "__name__", str(op))
        self.name = name.removesuffix("_") if is_aten and not name.endswith("__") else str(packet or op)
        self.composite = is_op and _torch.is_composite(op)
        self.costly = is_op and is_costly(packet)
        self.view = is_op and (op.is_view or packet in _SECRET_VIEWS)
        self.free = self.view or packet in _ALLOCATORS
        self.random = not is_aten or torch.Tag.nondeterministic_seeded in op.tags  # Custom ops need not say.
        self.has_dropout = "dropout_p" in places or "dropout" in places
        # Batch norm kernels update their running statistics without declaring it, and without a new `_version`.
        has_statistics = is_aten and "running_mean" in places and "backward" not in op.name()
        self.statistics = [places["running_mean"], places["running_var"]] if has_statistics else []
        self.training: Argument | bool = places.get("training", has_statistics and "_no_" not in op.name())
        written = [places[a.name] for a in arguments if a.alias_info is not None and a.alias_info.is_write]
        self.writes = [place for place in written if place not in self.statistics]
        self.has_effects = bool(self.writes or self.statistics or self.random)


class _FactTable(dict[int, Facts]):
    """By the op's id, which is far quicker to hash than the op."""

    def of(self, op: Any) -> Facts:
        return self.get(id(op)) or self.setdefault(id(op), Facts(op))


FACTS = _FactTable()


class Kernel(NamedTuple):
    facts: Facts
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any  # Kept for its identity, by which later kernels refer to it. It may have been written since.
    snapshot: Any  # Copy-on-write. None for a kernel that is cheaper to run, or has to run.
    draw: Draw | None


class Kernels(NamedTuple):
    """What ran under one node."""

    inputs: Sequence[Tensor]
    kernels: list[Kernel]


def tensors_at(places: Sequence[Argument], args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    found: list[Any] = []
    for position, name in places:
        value = args[position] if position < len(args) else kwargs.get(name)
        found += value if isinstance(value, (list, tuple)) else [value]
    return [tensor for tensor in found if isinstance(tensor, Tensor)]


def written_by(facts: Facts, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors that a kernel changes, running statistics included."""
    return tensors_at([*facts.writes, *(facts.statistics if updates_statistics(facts, args) else ())], args, kwargs)


def snapshot(result: Any) -> Any:
    if isinstance(result, Tensor):
        return _torch.lazy_clone(result)
    return type(result)([snapshot(item) for item in result]) if type(result) in (tuple, list) else result


def decomposed(mode: Any, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Show `mode` the kernels of a composite op, as it would see them outside `inference_mode`."""
    with mode:
        return _torch.call_composite(op, args, kwargs)


def decomposes(args: Sequence[Any]) -> bool:
    return all(_torch.is_dense(value) for value in args if isinstance(value, Tensor))


class Audit(_torch.KernelMode):
    """Records the kernels of a node. Subclasses say what to do about what it finds."""

    def __init__(self) -> None:
        self.active = True  # Whether kernels belong to a node.
        self.born: set[int] = set()  # The storages that kernels made.
        self.kernels: list[Kernel] | None = None  # Set it to a list to keep results.
        self.costs: list[Cost] = []
        self.draws: list[Draw] = []
        self.written: list[Tensor] = []
        self.updated: list[Tensor] = []  # Running statistics.

    def before_write(self, tensor: Tensor) -> None:
        """A kernel is about to write to `tensor`."""

    def before_statistics(self, tensor: Tensor) -> None:
        """A kernel is about to read, and perhaps to update, running statistics."""

    def before_draw(self, generator: Generator, state: Tensor) -> None:
        """A kernel is about to use a generator."""

    def stray(self, facts: Facts, result: Any) -> None:
        """A kernel ran outside of any node."""

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        facts = FACTS.get(id(op)) or FACTS.of(op)
        kwargs = kwargs or {}
        if facts.composite and decomposes(args):
            return decomposed(self, op, args, kwargs)
        if not self.active:
            with _torch.no_function_modes():  # Between nodes the recorder is on, and would take this for a node.
                result, draw = self._with_effects(facts, args, kwargs)
        elif facts.has_effects:
            result, draw = self._with_effects(facts, args, kwargs)
        else:
            result, draw = facts.call(*args, **kwargs), None
        if not (facts.view or facts.writes):
            for tensor in result if type(result) in (tuple, list) else (result,):
                if isinstance(tensor, Tensor):
                    self.born.add(_torch.storage_id(tensor))
        if not self.active:
            self.stray(facts, result)
            return result
        if facts.costly:
            self.costs.append(cost_of(op, args, kwargs, result))
        if self.kernels is not None:
            kept = None if facts.free or facts.writes else snapshot(result)
            self.kernels.append(tuple.__new__(Kernel, (facts, args, kwargs, result, kept, draw)))
        return result

    def _with_effects(self, facts: Facts, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Draw | None]:
        for tensor in tensors_at(facts.writes, args, kwargs):
            self.before_write(tensor)
            if self.active:
                self.written.append(tensor)
        for tensor in tensors_at(facts.statistics, args, kwargs):
            self.before_statistics(tensor)
            if self.active and updates_statistics(facts, args):
                self.updated.append(tensor)
        if not facts.random:
            return facts.call(*args, **kwargs), None
        generator = _generator(args, kwargs)
        before = generator.get_state()
        self.before_draw(generator, before)
        result = facts.call(*args, **kwargs)
        draw = Draw(generator, before, generator.get_state())
        # Drawing nothing this time says little (`rrelu` draws by value), unless a dropout rate of zero is the reason.
        if facts.has_dropout and same_state(before, draw.after):
            return result, None
        if self.active:
            self.draws.append(draw)
        return result, draw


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
