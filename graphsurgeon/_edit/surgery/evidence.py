"""What recorded calls can show about surgery: which values to compare, and which weights they never used."""

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator

import torch
from torch import Tensor, nn

from graphsurgeon._base._torch.module_tables import weights_of
from graphsurgeon._base.equality import default_tolerance
from graphsurgeon._graphs.tape.tape import BOUNDARY, GUARD, OP, Node, Tape
from graphsurgeon._runs.capture.record import Recording


def probes(tape: Tape) -> dict[Hashable, tuple[Node, int]]:
    """The slots to compare, under names that hold after surgery.

    The result alone tells little behind an `argmax`, a softmax that saturates or a layer that starts at zero. So these
    are also each module's output, each costly op's, and whatever is turned into integers or read by Python.
    """
    found: dict[Hashable, tuple[Node, int]] = {}
    counts: Counter[Hashable] = Counter()
    for node in tape.nodes:
        slots: Iterable[int] = ()
        if node.name in ("output", "result") if node.kind is BOUNDARY else node.costs:
            slots = node.outputs
        elif node.kind is GUARD or (node.kind is OP and not any(_is_real(tape, slot) for slot in node.outputs)):
            slots = node.inputs
        for slot in (slot for slot in slots if _is_real(tape, slot) or node is tape.result):
            name = node.name, None if node.module is None else tape.names.path(node.module)
            counts[name] += 1
            found[name, counts[name]] = node, slot
    return found


def _is_real(tape: Tape, slot: int) -> bool:
    meta = tape.metas[slot]
    return meta.shape is not None and (meta.dtype.is_floating_point or meta.dtype.is_complex)


def agree(found: Tensor, expected: Tensor, precision: torch.dtype | None) -> bool:
    """By norm, since rounding grows with depth. Rounding may also break a tie, so integers need only their shape."""
    if found.shape != expected.shape or not (expected.is_floating_point() or expected.is_complex()):
        return found.shape == expected.shape
    tolerance, (a, b) = default_tolerance(precision or expected.dtype), map(finite, (found, expected))
    return bool((a - b).norm() <= max(1e-5, 3 * tolerance) * b.norm() + 1e-12)


def tells(value: Tensor) -> bool:
    return bool(finite(value).any())


def finite(value: Tensor) -> Tensor:
    """Without the huge numbers of a mask, whose norm would hide any difference."""
    value = value.detach().to_dense()
    value = value.to(torch.promote_types(value.dtype, torch.float32))
    return value.where(value.abs() < 1e18, 0)


def holders_at(tape: Tape, node: Node) -> list[nn.Module]:
    """The modules whose code has a node's tensors in hand: where it is a boundary, those on both sides."""
    outer = node.scope.parent if node.kind is BOUNDARY and node.scope is not None else None
    found = node.module, None if outer is None else tape.names.modules.get(outer.path)
    return [module for module in found if module is not None]


class Unused:
    """The weights that no recorded call used. They may belong to a branch that the example does not take."""

    def __init__(self, recordings: Collection[Recording]) -> None:
        self._used = {id(tensor) for each in recordings for tensor in each.state.externals.values()}
        self._called = {node.module for each in recordings for node in each.tape.nodes}
        self._names = next(iter(recordings)).tape.names
        self._near: dict[nn.Module, dict[int, str]] = {}  # A parent is asked about for each of its layers.
        self._rivals: dict[nn.Module, dict[nn.Module, str]] = {}

    def near(self, module: nn.Module, size: int) -> str | None:
        """The name of one that has a dimension of this size, and is there for the code of `module` to use."""
        if module not in self._near:
            found = self._near[module] = {}
            for holder in self._within_reach(module):
                for name, tensor in weights_of(holder).items():
                    for width in () if id(tensor) in self._used else _widths(holder, tensor):
                        found.setdefault(width, f"{self._names.path(holder)}.{name}".lstrip("."))
        return self._near[module].get(size)

    def rival_of(self, module: nn.Module, root: nn.Module) -> str | None:
        """The name of a module that was never called, and stands with this one in a list or dict inside `root`."""
        if root not in self._rivals:
            found = self._rivals[root] = {}
            for holder in (each for each in root.modules() if isinstance(each, (nn.ModuleList, nn.ModuleDict))):
                idle = next((each for each in holder.children() if self._called.isdisjoint(each.modules())), None)
                if idle is not None:
                    found.update(dict.fromkeys(holder.children(), self._names.path(idle)))
        return self._rivals[root].get(module)

    def _within_reach(self, module: nn.Module) -> Iterator[nn.Module]:
        yield module
        for child in module.children():
            if child not in self._called:
                yield from self._within_reach(child)


def _widths(holder: nn.Module, tensor: Tensor) -> tuple[int, ...]:
    if nn.parameter.is_lazy(tensor) or tensor.ndim < 3:
        return () if nn.parameter.is_lazy(tensor) else tuple(tensor.shape)
    groups = vars(holder).get("groups")
    return (*tensor.shape[:2], tensor.shape[1] * (groups if type(groups) is int else 1))
