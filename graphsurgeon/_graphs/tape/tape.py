"""The structure of one recorded call. It holds no values: those are a run's, indexed by slot."""

import enum
import operator
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from graphsurgeon._base import _torch, tree
from graphsurgeon._base.equality import rounding_of
from graphsurgeon._base.errors import Inexact, Source
from graphsurgeon._base.modes import Modes
from graphsurgeon._base.randomness import Draw
from graphsurgeon._base.tree import Template, Tree
from graphsurgeon._graphs.autograd.timeline import Scope
from graphsurgeon._graphs.kernels.cost import Cost, kind_of
from graphsurgeon._graphs.tape.aliases import Aliases
from graphsurgeon._graphs.tape.names import ModuleNames


class Kind(enum.Enum):
    """What a node stands for, which decides how a rerun treats it."""

    OP = enum.auto()  # A torch function.
    FUNCTION = enum.auto()  # A custom autograd.Function.
    GRAD = enum.auto()  # An inner `autograd.grad`, which reads history as well as values.
    GUARD = enum.auto()  # A value that reached Python.
    LAYOUT_GUARD = enum.auto()  # A shape, a stride or a flag that reached Python.
    BOUNDARY = enum.auto()  # Tensors crossing into or out of a call. `outputs[i]` is `inputs[i]` under a new name.
    HELPER = enum.auto()  # A function of ours. No tape has one, but a pass may add it to a flow.


OP, FUNCTION, GRAD, GUARD, LAYOUT_GUARD, BOUNDARY, HELPER = Kind


OPERATORS = {name: getattr(operator, name) for name in "add sub mul matmul pow neg lt le gt ge".split()} | {
    "div": operator.truediv
}


class Place(NamedTuple):
    """Names a node in a way that holds for another call of the same code."""

    role: str  # "arguments", "result", "input", "output", "mark" or "op".
    owner: Any = None  # The module, the mark's name, or the op's name and line.
    call: int | None = 0  # Which of the owner's calls. None stands for those that the recording did not make.


class CallCounter(dict[tuple[str, Any], int]):
    """Numbers the calls of each module, mark or op as they happen, to give each its `Place`."""

    def next(self, role: str, owner: Hashable) -> Place:
        call = self.get((role, owner), 0)
        self[role, owner] = call + 1
        return tuple.__new__(Place, (role, owner, call))


class Node:
    """One step of a call. The templates `args`, `kwargs` and `result` index `inputs` and `outputs`."""

    # Most nodes keep most of these defaults, and not setting them makes recording faster.
    index = -1
    func: Any = None
    args: Sequence[Template] = ()
    kwargs: Mapping[str, Template] = MappingProxyType({})
    result: Template = None
    inputs: Sequence[int] = ()
    outputs: Any = range(0)  # A range, except in a node that a pass made.
    writes: Sequence[int] = ()  # The input slots that it changes in place.
    hidden_writes: Sequence[int] = ()  # Those of them that its result does not depend on: running statistics.
    draws: Sequence[Draw] = ()
    costs: Sequence[Cost] = ()
    is_operator = False  # Whether the user wrote it as `+` or `@`, say.
    place: Place | None = None  # Of a boundary. `Tape.place` has those of ops too.
    unpatchable: Sequence[int] = ()  # Outputs whose users cannot be told from other users of the tensor.

    def __init__(self, kind: Kind, name: str, modes: Modes, module: Any, scope: Scope | None, source: Source) -> None:
        self.kind = kind
        self.name = name
        self.modes = modes
        self.module = module
        self.scope = scope
        self.source = source

    @property
    def is_op_site(self) -> bool:
        return self.kind is not BOUNDARY and bool(self.outputs)

    def call(self, tensors: Sequence[Any]) -> Tree:
        args = [tensors[a] if type(a) is _Ref else _build(a, tensors) if type(a) is _Box else a for a in self.args]
        if self.kwargs:
            return self.func(*args, **{k: _build(v, tensors) for k, v in self.kwargs.items()})
        return self.func(*args)


_Ref, _Box, _build = tree.Ref, tree.Box, tree.build


class Meta(NamedTuple):
    """What is known of a slot's tensor without holding it."""

    shape: tuple[int, ...] | None  # None for a nested tensor.
    dtype: torch.dtype
    device: torch.device


def meta_of(tensor: Tensor) -> Meta:
    return tuple.__new__(Meta, (None if tensor.is_nested else tensor.shape, tensor.dtype, tensor.device))


@dataclass(eq=False)
class Unseen:
    """The kernels that ran between two nodes, from code that the recorder cannot see."""

    node: Node  # Where they ran. It is not on the tape, and has the index of the node that follows.
    kernels: list[str] = field(default_factory=list)
    costs: list[Cost] = field(default_factory=list)
    reads: "dict[int | Unseen, None]" = field(default_factory=dict)  # Slots and earlier stretches, in order.
    made: list[int] = field(default_factory=list)  # The externals that are its results.


@dataclass(eq=False)
class Tape:
    """Nodes in the order that they ran. A slot is one tensor as one node gave it, or an external tensor."""

    names: ModuleNames
    modes: Modes
    attention: tuple[SDPBackend, ...]  # The attention backends that the caller had enabled.
    nodes: list[Node] = field(default_factory=list)
    producers: list[int] = field(default_factory=list)  # By slot: a node's index, or -1 for an external.
    metas: list[Meta] = field(default_factory=list)
    storages: list[int] = field(default_factory=list)
    labels: dict[int, str] = field(default_factory=dict)  # The names of externals, where they have one.
    hooked: dict[int, str] = field(default_factory=dict)  # Slots that a forward hook kept, and where that hook is.
    seeded_at: Source | None = None  # Where the call set the global generator's state, if it did.
    escape: str | None = None  # What the call did that the nodes do not capture.
    unseen: list[Unseen] = field(default_factory=list)  # Only a tape that has an escape has any.

    @property
    def arguments(self) -> Node:
        return self.nodes[0]

    @property
    def result(self) -> Node:
        return self.nodes[-1]

    @cached_property
    def aliases(self) -> Aliases:
        return Aliases(self.nodes, self.storages, self.producers)

    @cached_property
    def externals(self) -> list[int]:
        return [slot for slot, producer in enumerate(self.producers) if producer < 0]

    @cached_property
    def external_storages(self) -> set[int]:
        return {self.storages[slot] for slot in self.externals}

    @cached_property
    def result_storages(self) -> set[int]:
        return {self.storages[slot] for slot in self.result.outputs}

    def check_covers_call(self) -> None:
        """Raise `Inexact` if calling the nodes again would not repeat the call."""
        if self.escape is not None:
            raise Inexact(self.escape)

    def keeps_private(self, node: Node) -> bool:
        """Whether nothing writes to a node's results later, and the caller does not get them."""
        return self.aliases.group_of.keys().isdisjoint(node.outputs) and self.result_storages.isdisjoint(
            [self.storages[slot] for slot in node.outputs]
        )

    @cached_property
    def influential(self) -> set[int]:
        """The slots that may affect the result or the path that the call takes."""
        if self.escape is not None or self.hooked:
            return set(range(len(self.producers)))
        slots, memory = set(self.result.outputs), set(self.result_storages)
        for node in reversed(self.nodes):
            if node.kind is BOUNDARY:
                slots.update(old for old, new in zip(node.inputs, node.outputs, strict=True) if new in slots)
            elif (
                node.kind is GUARD
                or not slots.isdisjoint(node.outputs)
                or not memory.isdisjoint([self.storages[slot] for slot in node.writes])
                or (node.kind is LAYOUT_GUARD or node.draws)
            ):
                slots.update(node.inputs, node.outputs if node.writes else (), node.unpatchable)
                memory.update([self.storages[slot] for slot in node.inputs])
        return slots.union(*[node.unpatchable for node in self.nodes if node.index])

    @cached_property
    def reads_history(self) -> bool:
        return any(node.kind is GRAD for node in self.nodes)

    @cached_property
    def precision(self) -> torch.dtype | None:
        """The dtype that autocast used, or else one as coarse as the backend's float32 kernels, if those round."""
        cast = (dtype for node in self.nodes for _, dtype, _ in node.modes.autocast)
        costly = [(node, self.metas[node.outputs[0]]) for node in self.nodes if node.costs and node.outputs]
        rounded = (
            rounding_of(meta.device, node.modes.backends, [kind_of(cost) for cost in node.costs])
            for node, meta in costly
            if meta.dtype is torch.float32
        )
        return next(filter(None, (*cast, *rounded)), None)

    @cached_property
    def node_names(self) -> dict[int, str]:
        """The fx name of each node that computes a tensor, by index."""
        namespace = _torch.FxNamespace()
        namespace.create_name("output", None)
        ops = (node for node in self.nodes if node.kind in (OP, FUNCTION, GRAD))
        return {node.index: namespace.create_name(node.name, None) for node in ops}

    def draws_after(self, index: int) -> bool:
        return any(node.draws for node in self.nodes[index + 1 :])

    def place(self, node: Node) -> Place:
        return node.place or self._op_places[node.index]

    @cached_property
    def _op_places(self) -> dict[int, Place]:
        calls = CallCounter()
        return {node.index: calls.next("op", (node.name, node.source)) for node in self.nodes if node.is_op_site}

    def locate(self, node: Node) -> str:
        """A node's layer and line, for a message."""
        layer = "" if node.module is None else self.names.path(node.module)
        return f"`{layer}` ({node.source})" if layer else str(node.source)
