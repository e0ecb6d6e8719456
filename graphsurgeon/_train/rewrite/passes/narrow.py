"""The pass that pushes indexing back through the graph, so that a linear layer computes only what is read of it."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphsurgeon._base import tree
from graphsurgeon._graphs.elements.alongside import alongside
from graphsurgeon._graphs.elements.rules.pointwise import is_elementwise_op
from graphsurgeon._graphs.kernels.audit import Kernel
from graphsurgeon._graphs.kernels.facts import Facts
from graphsurgeon._graphs.tape.tape import OP, Node
from graphsurgeon._train.rewrite.flow import Flow, Helper, changed
from graphsurgeon._train.rewrite.passes import TapeStage, tape_pass

Positions = tuple[int, ...] | None  # None for all.
Region = tuple[Positions, ...]  # The product of some positions along each dimension.
# Torch functions that may run on fewer rows as they are: no argument or constant of theirs follows from the count.
_MIXING = frozenset("layer_norm rms_norm softmax log_softmax".split())


class _Index(NamedTuple):
    """What an index does with one dimension of its source."""

    positions: Sequence[int] | tree.Ref  # A `Ref` is a vector of positions that only the call knows.
    is_kept: bool


def _parsed(node: Node, shape: tuple[int, ...], metas: Sequence[Any]) -> list[_Index] | None:
    """None for an index with new axes, masks, or several lists."""
    index = node.args[1]
    items = list(index.items) if type(index) is tree.Box and index.cls is tuple else [index]
    items = [item if tree.refs(item) else tree.build(item, ()) for item in items]
    at = next((i for i, item in enumerate(items) if item is ...), len(items))
    items[at : at + 1] = [slice(None)] * (len(shape) - len(items) + (at < len(items)))
    if len(items) != len(shape) or sum(type(item) in (list, tree.Ref) for item in items) > 1:
        return None
    found = []
    for item, size in zip(items, shape, strict=True):
        if type(item) is int:
            found.append(_Index([item % size], False))
        elif type(item) is slice:
            found.append(_Index(range(size)[item], True))
        elif type(item) is list and all(type(each) is int for each in item):
            found.append(_Index([each % size for each in item], True))
        elif (
            type(item) is tree.Ref and len((meta := metas[node.inputs[item]]).shape) == 1 and meta.dtype == torch.int64
        ):
            found.append(_Index(item, True))
        else:
            return None
    return found


def take(tensor: Tensor, *indices: slice | Tensor) -> Tensor:
    for dim, index in enumerate(indices):
        tensor = tensor[(*[slice(None)] * dim, index)]
    return tensor


def shaped(tensor: Tensor, *shape: int) -> Tensor:
    return tensor.reshape(shape).contiguous()


def _mixes(facts: Facts) -> bool:
    return not (facts.free or is_elementwise_op(facts.name))


def _on_meta(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, device="meta")


@tape_pass(TapeStage.NARROW)
def narrow_reads(flow: Flow) -> Iterator[Node]:
    if flow.claims or any(node.name == "as_strided" for node in flow.nodes):
        return iter(flow.nodes)
    return itertools.chain.from_iterable(map(_Narrowing(flow).nodes_for, flow.nodes))


class _Narrowing:
    """Works out which region of each value is read, from the results back."""

    def __init__(self, flow: Flow) -> None:
        self._flow, self._metas, nodes = flow, flow.metas, flow.nodes
        self._boxes: dict[int, Region] = {}  # By slot, where the emitted tensor holds only this box.
        self._reads: dict[Node, dict[int, Region]] = {}  # By the position of the input.
        self._narrowed: set[Node] = set()
        demands = {self._slot(slot): self._whole(slot) for slot in flow.outputs}
        for node in reversed(nodes):
            reads = None
            if self._is_eligible(node, demands):
                demands[node.outputs[0]] = box = self._widened(node, demands[node.outputs[0]])
                reads = self._reads_of(node, box)
            if reads is not None:
                self._reads[node] = reads
            for position, slot in enumerate(map(self._slot, node.inputs)):
                box = (reads or {}).get(position, self._whole(slot))
                demands[slot] = self._joined(slot, demands.get(slot, box), box)
        for node in filter(self._reads.__contains__, nodes):
            slot = node.outputs[0]
            is_smaller = demands[slot] != self._whole(slot)
            if (is_smaller and node.name == "linear") or any(self._slot(s) in self._boxes for s in node.inputs):
                self._narrowed.add(node)
                if is_smaller:
                    self._boxes[slot] = demands[slot]
                if is_smaller and node.name == "linear":
                    sizes = f"{self._sizes(slot, demands[slot])} of {self._shape(slot)}"
                    share = math.prod(self._sizes(slot, demands[slot])) / math.prod(self._shape(slot))
                    flow.drop(node, f"narrowed {flow.name(node)} to the {sizes} elements that are read", 1 - share)

    def _slot(self, slot: int) -> int:
        return self._flow.real[slot]

    def _shape(self, slot: int) -> tuple[int, ...]:
        return tuple(self._metas[slot].shape or ())

    def _whole(self, slot: int) -> Region:
        return (None,) * len(self._shape(slot))

    def _sizes(self, slot: int, box: Region) -> tuple[int, ...]:
        return tuple(size if part is None else len(part) for part, size in zip(box, self._shape(slot), strict=True))

    def _joined(self, slot: int, a: Region, b: Region) -> Region:
        """Gathering most of a dimension costs more than it saves."""
        parts = (None if x is None or y is None else tuple(sorted({*x, *y})) for x, y in zip(a, b, strict=True))
        return tuple(None if p is None or 2 * len(p) > n else p for p, n in zip(parts, self._shape(slot), strict=True))

    def _is_eligible(self, node: Node, demands: dict[int, Region]) -> bool:
        flow, modes = self._flow, self._flow.tape.modes
        if node.kind is not OP or node.result is not tree.FIRST or node.outputs[0] not in demands:
            return False
        values = [flow.values[slot] for slot in (*node.inputs, *node.outputs)]
        return (
            not (flow.has_effects(node) or flow.groups(node))
            and (node.modes.grad, node.modes.inference) == (modes.grad, modes.inference)
            and flow.varying.isdisjoint(map(flow.real.__getitem__, node.inputs))
            and all(v is not None and v.layout is torch.strided and not v.is_nested and v.numel() for v in values)
            and values[0 if node.name == "getitem" else -1].is_contiguous()  # type: ignore[union-attr]
        )

    def _reads_of(self, node: Node, box: Region) -> dict[int, Region] | None:
        """The part of each input that gives `box` of the result."""
        shapes = [self._shape(slot) for slot in node.inputs]
        if node.name == "getitem":
            if (indices := _parsed(node, shapes[0], self._metas)) is None:
                return None
            parts, wanted = iter(box), []
            for positions, is_kept in indices:
                part = next(parts) if is_kept else None
                is_known = not isinstance(positions, tree.Ref)
                wanted.append(tuple(positions if part is None else [positions[i] for i in part]) if is_known else None)  # type: ignore[index, arg-type]
            return {0: tuple(wanted)}
        if (
            node.name == "linear"
            and not node.kwargs
            and len(shapes[0]) == len(box)
            and len(set(node.inputs)) == len(shapes)
        ):
            if len(shapes) < 2 or len(shapes[1]) != 2 or shapes[2:] not in ([], [shapes[1][:1]]):
                return None
            has_bias = len(node.args) > 2 and node.args[2] is not None
            reads = [(*box[:-1], None), (box[-1], None), box[-1:]]
            return dict(enumerate(reads[: 2 + has_bias])) if len(shapes) == 2 + has_bias else None
        kernels = [kernel.facts for kernel in self._kernels(node)]
        is_cast = len(kernels) == 1 and kernels[0].name == "_to_copy" and shapes == [self._shape(node.outputs[0])]
        is_elementwise = is_elementwise_op(node.name) and bool(kernels) and not any(map(_mixes, kernels))
        if not (is_elementwise or is_cast or node.name in _MIXING):
            return None
        own = (zip(box[len(box) - len(shape) :], shape, strict=False) for shape in shapes)
        return {i: tuple(None if size == 1 else part for part, size in each) for i, each in enumerate(own)}

    def _kernels(self, node: Node) -> list[Kernel]:
        return recorded.kernels if (recorded := self._flow.results.get(node.index)) else []

    def _widened(self, node: Node, box: Region) -> Region:
        """An op that mixes along some dimensions has to compute all of those."""
        if node.name not in _MIXING or not box:
            return box
        kernels = self._kernels(node)
        apart = set(range(len(box)) if kernels else ())
        for kernel in kernels:
            if _mixes(kernel.facts):
                found = alongside(kernel.facts, *tree.map_tensors(_on_meta, (kernel.args, kernel.kwargs)))
                apart &= set(found.apart if found and len(found.shapes[0]) == len(box) else ())
        return tuple(part if dim in apart else None for dim, part in enumerate(box))

    def _fetch(self, node: Node, slot: int, box: Region, made: list[Node]) -> int:
        """The slot that has this region of `slot`, once `made` has run."""
        flow, held = self._flow, self._boxes.get(self._slot(slot), self._whole(slot))
        indices: list[slice | int] = []
        for has, wants in zip(held, box, strict=True):
            places = None if has is None else {position: i for i, position in enumerate(has)}
            found = None if wants is None else list(wants) if places is None else [places[p] for p in wants]
            if found is None or found == list(range(found[0], found[0] + len(found))):
                indices.append(slice(None) if found is None else slice(found[0], found[0] + len(found)))
            else:
                indices.append(constant := flow.new_slot(slot))
                with torch.inference_mode(False):
                    flow.constants[constant] = torch.tensor(found, device=self._metas[slot].device)
        return self._take(node, slot, indices, made) if any(box) else slot

    def _take(self, node: Node, slot: int, indices: Sequence[slice | int], made: list[Node]) -> int:
        """An index that is no slice is the slot of a tensor."""
        inputs = [slot, *(index for index in indices if isinstance(index, int))]
        helper = Helper(node, take, inputs).giving(self._flow.new_slot(slot))
        parts = (tree.Ref(inputs.index(i, 1)) if isinstance(i, int) else tree.flatten(i)[0] for i in indices)
        helper.args = [tree.FIRST, *parts]
        made.append(helper)
        return helper.outputs[0]

    def nodes_for(self, node: Node) -> list[Node]:
        if node not in self._narrowed:
            return [node]
        made: list[Node] = []
        slot, reads = node.outputs[0], self._reads[node]
        inputs = [self._fetch(node, s, reads[i], made) if i in reads else s for i, s in enumerate(node.inputs)]
        if node.name != "getitem":
            return [*made, changed(node, inputs=inputs)]
        taken, box = inputs[0], self._boxes.get(slot, self._whole(slot))
        parts = iter(box)
        for dim, (positions, is_kept) in enumerate(_parsed(node, self._shape(node.inputs[0]), self._metas) or ()):
            part = next(parts) if is_kept else None
            if isinstance(positions, tree.Ref):
                index = self._fetch(node, node.inputs[positions], (part,), made)
                taken = self._take(node, taken, [*[slice(None)] * dim, index], made)
        return [*made, Helper(node, shaped, [taken], *self._sizes(slot, box)).giving(slot)]
