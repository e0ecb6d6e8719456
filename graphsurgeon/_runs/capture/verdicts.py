"""Most torch functions run one kernel between some views, and do so again for the same kind of arguments.

Watching kernels takes most of a recording's time. So what an op did is remembered by its signature, later calls run
unwatched, and their kernels are written out only if someone asks.
"""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from graphsurgeon._base import _torch, tree
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.audit import Kernel, Kernels
from graphsurgeon._graphs.kernels.cost import Cost
from graphsurgeon._graphs.kernels.facts import Facts
from graphsurgeon._graphs.kernels.snapshots import Snapshot
from graphsurgeon._graphs.tape.tape import Node

_MAX_VERDICTS = 8192
_PLAIN = (Tensor, nn.Parameter)


class _Operand(int):
    """In a kernel's arguments: an input of the node, or then an earlier kernel's result."""

    __slots__ = ()


class Verdict(NamedTuple):
    """The kernels that a torch function ran for one signature, and will run whenever it meets that again."""

    kernels: list[tuple[Facts, tuple[Any, ...], dict[str, Any]]]  # All but one are views.
    shape: torch.Size  # Of that one's result.
    costs: Sequence[Cost]


verdicts: dict[Hashable, Verdict | None] = {}


def kind_of_call(node: Node, tensors: list[Tensor]) -> Hashable:
    """None for a call that is never remembered."""
    modes, key = node.modes, [node.func, *map(tree.frozen, node.args)]
    if modes.autocast:
        return None
    for tensor in tensors:
        if type(tensor) not in _PLAIN or tensor.layout is not torch.strided or tensor.is_nested:
            return None
        key += tensor.shape, tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad
    if node.kwargs:
        key += *node.kwargs, *map(tree.frozen, node.kwargs.values())
    return *key, modes.grad, modes.inference, modes.dtype, modes.backends


def remember(signature: Hashable, node: Node, watched: Kernels, result: Tree) -> None:
    if len(verdicts) >= _MAX_VERDICTS:
        verdicts.clear()
    verdicts[signature] = _verdict(node, watched, result)


def _verdict(node: Node, watched: Kernels, result: Tree) -> Verdict | None:
    working = [kernel for kernel in watched.kernels if not kernel.facts.view]
    if type(result) is not Tensor or not _torch.is_dense(result):
        return None
    if len(working) != 1 or not result.is_contiguous() or node.draws or node.writes:
        return None
    facts, made = working[0].facts, working[0].result
    is_whole = type(made) is Tensor and made.is_contiguous() and made.numel() == result.numel()
    if facts.free or facts.has_effects or facts.dynamic or not is_whole:
        return None
    if _torch.storage_id(made) != _torch.storage_id(result) or made.dtype != result.dtype:
        return None
    after = watched.kernels[next(i for i, kernel in enumerate(watched.kernels) if kernel is working[0]) :]
    if any(kernel.facts.secret_view and kernel.result.shape != result.shape for kernel in after):
        return None
    tensors = [*watched.inputs, *(kernel.result for kernel in watched.kernels)]
    places = {id(tensor): _Operand(i) for i, tensor in reversed(list(enumerate(tensors)))}
    # A number that was read from a tensor would differ next time.
    if not {id(value) for k in watched.kernels for value in _flat(k.args)} >= set(map(id, watched.inputs)):
        return None
    try:
        kernels = [(k.facts, tuple(_with_places(list(k.args), places)), k.kwargs) for k in watched.kernels]
    except KeyError:
        return None
    has_tensors = any(isinstance(value, Tensor) for k in watched.kernels for value in _flat(k.kwargs.values()))
    return None if has_tensors else Verdict(kernels, made.shape, node.costs)


def _flat(values: Iterable[Tree]) -> list[Tree]:
    return [part for value in values for part in (value if type(value) in (list, tuple) else (value,))]


def _with_places(value: Tree, places: dict[int, _Operand]) -> Tree:
    if type(value) in (list, tuple):
        return [_with_places(item, places) for item in value]
    return places[id(value)] if isinstance(value, Tensor) else value


def _with_tensors(value: Tree, tensors: list[Tensor]) -> Tree:
    if type(value) is list:
        return [_with_tensors(item, tensors) for item in value]
    return tensors[value] if type(value) is _Operand else value


class Unwatched(Kernels):
    """The kernels of a call that ran as its verdict says."""

    __slots__ = ("_result", "_snapshot", "_verdict")

    def __init__(self, inputs: Sequence[Tensor], verdict: Verdict, result: Tensor, snapshot: Snapshot) -> None:
        self.inputs, self._verdict, self._result, self._snapshot = inputs, verdict, result, snapshot

    def __getattr__(self, name: str) -> list[Kernel]:
        """`kernels`, at its first use. Playback needs only the identities of the views, not their elements."""
        tensors, snapshot, self.kernels = list(self.inputs), self._snapshot, []
        snapshot.shape = self._verdict.shape
        for facts, args, kwargs in self._verdict.kernels:
            tensors.append(_torch.alias(self._result))
            given = tuple([_with_tensors(value, tensors) for value in args])
            self.kernels.append(Kernel(facts, given, kwargs, tensors[-1], None if facts.view else snapshot, None))
        return self.kernels
