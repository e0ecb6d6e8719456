"""The ops that have been put off since values were last needed, with the tensors that they read and give."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from graphsurgeon._base import _torch
from graphsurgeon._base._torch.wrappers import without_saved_hooks
from graphsurgeon._base.errors import GraphSurgeonError, user_line
from graphsurgeon._base.randomness import RandomState
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.facts import takes_only_shape
from graphsurgeon._graphs.kernels.sizes.symbols import Marked, Values, mapped
from graphsurgeon._train.follow.arrays import Arrays
from graphsurgeon._train.follow.forms import Form, Key, Oracle, split, with_numbers
from graphsurgeon._train.follow.paths import Alone, DeferredOp, Like, Path, Spec, play, put
from graphsurgeon._train.follow.pending import HeldValue, Pending, resolve
from graphsurgeon._train.follow.shadows import Shadows
from graphsurgeon._train.follow.ways import way_of

_CONSTANTS = {int, bool, str, complex, type(None), type(...), torch.dtype, torch.device, torch.memory_format}
_CONSTANTS |= {torch.layout, torch.Size}
ASKS_SHAPES = Alone("asks only about shapes")


class Odd(Exception):
    """An argument that no spec can stand for."""


class Stretch:
    """Every tensor from elsewhere is one of its inputs, so no weight or array can be stale."""

    def __init__(self, root: Path, owner: Any) -> None:
        self.at, self.owner = root, owner
        self.ops: list[DeferredOp] = []
        self.keys: list[Key] = []  # Of the ops.
        self.oracle: Oracle | None = None  # Once it has left the tree.
        self.family: list[Form] = []  # If it has ended at a form: those of its ops.
        self.sizes: Values | None = None  # And the values of their symbols.
        self.inputs: list[Tensor] = []
        self.storages: dict[int, int] = {}  # Of the inputs, each with its root.
        self.written: set[int] = set()  # Those that its ops write.
        self.results: list[weakref.ref[Tensor]] = []
        self.leaves: dict[int, Path] = {}  # By slot: where it was made to require grad.
        self.arrays = Arrays()
        self.shadows: Shadows | None = None
        self.random: RandomState | None = None  # As it was at the first draw that was put off.
        self.peeks = 0  # The ops that ran early, and will again.
        self._versions: list[int] = []
        self._slots: dict[int, int] = {}  # Of the inputs, by id.

    @property
    def has_effects(self) -> bool:
        return bool(self.written) or self.random is not None

    def slot_of(self, tensor: Any) -> int | None:
        if type(tensor) is Pending:
            return tensor.slot if tensor.stretch is self else None
        return self._slots.get(id(tensor))

    def tensor_in(self, slot: int) -> Any:
        return self.inputs[-1 - slot] if slot < 0 else self.results[slot]()

    def spec(self, value: Any, met: list[Any]) -> Spec:
        """`met` gets what is to be known of each new input."""
        kind = type(value)
        if kind is Pending and value.stretch is self:
            return value.slot
        if kind in _CONSTANTS:
            return kind, value
        if kind is Tensor or kind is nn.Parameter:
            if not self.arrays.still_hold(value):
                raise Odd
            return self._slots.get(id(value)) or self._new_input(value, met)
        if kind is tuple or kind is list:
            return kind, *[self.spec(item, met) for item in value]
        if kind is float:
            return float, value if value == value else math.nan, math.copysign(1, value)
        if kind is slice:
            return slice, self.spec(value.start, met), self.spec(value.stop, met), self.spec(value.step, met)
        if kind is HeldValue:
            return self.spec(value.value, met)
        if isinstance(value, (np.number, np.bool_)):
            return kind, value
        if isinstance(value, nn.Parameter) and kind.__torch_function__ is _torch.no_torch_function:
            return self._slots.get(id(value)) or self._new_input(value, met)
        raise Odd

    def _new_input(self, tensor: Tensor, met: list[Any]) -> int:
        if nn.parameter.is_lazy(tensor) or not _torch.has_plain_memory(tensor):
            raise Odd
        slot = self._slots[id(tensor)] = -1 - len(self.inputs)
        self.inputs.append(tensor)
        self._versions.append(_torch.version(tensor))
        root = self.storages.setdefault(_torch.storage_id(tensor), slot)
        kind = tensor.dtype, tensor.device, tensor.requires_grad, _torch.is_leaf(tensor), tensor.is_inference(), root
        met += tensor.shape, tensor.stride(), kind
        return slot

    def forget_inputs(self, count: int) -> None:
        """All but the first `count` were met by an op that is not put off after all."""
        while len(self.inputs) > count:
            slot, tensor = -len(self.inputs), self.inputs.pop()
            del self._slots[id(tensor)], self._versions[-1]
            if self.storages[key := _torch.storage_id(tensor)] == slot:
                del self.storages[key]

    def detach_input(self, tensor: Tensor) -> None:
        """It is about to require grad, which the ops so far did not see."""
        if (slot := self._slots.pop(id(tensor), None)) is not None:
            with _torch.without_modes():
                self.inputs[-1 - slot] = tensor.detach()

    def add(self, path: Path, key: Key, op: DeferredOp, results: list[Any] | None = None) -> Tree:
        """Go on to `path`, and give what the user's code is to hold. `results` are the op's, if it ran on shadows."""
        self.at = path
        self.keys.append(key)
        self.ops.append(op)
        if op.draws and self.random is None:
            self.random = RandomState()
            self.owner.hear_generators()
        if op.writes:
            self.written.update(_torch.storage_id(self.inputs[-1 - root]) for root in op.writes if root < 0)
            for slot, requires_grad in op.flags:
                if (tensor := self.results[slot]()) is not None and tensor.grad_fn is None:
                    with _torch.no_function_modes():
                        tensor.requires_grad_(requires_grad)
        if self.shadows is None and op.container is None and type(like := op.items[0]) is Like:
            tensor = Pending.of(like, self, len(self.results))
            self.results.append(weakref.ref(tensor))
            return tensor
        if self.shadows is not None and results is not None:
            put(op, results, self.shadows.values)
        elif self.shadows is not None:
            with self.on_shadows() as shadows:
                shadows.play([op], (*op.reads, *op.made))
        items = [item if item is None else self._handed_out(item) for item in op.items]
        return items[0] if op.container is None else op.container(items)

    def join(self, oracle: Oracle) -> bool:
        """End at a form, if a family has all the ops. One that has programs is best."""
        cursors = list(oracle.agreeing())
        if cursors:
            cursor = max(cursors, key=lambda each: (bool(each.at.programs), each.at.ends))
            self.at, self.family = cursor.at, cursor.family[: cursor.count]
            self.sizes = cursor.at.values_among(cursor.values)
        return bool(cursors)

    @contextmanager
    def marked(self) -> Iterator[None]:
        """For a block, those arguments of the ops that are formulas say so."""
        ops, mark = self.ops, functools.partial(Marked.of, values=self.sizes or ())
        try:
            self.ops = [
                with_numbers(op, mapped(form.arguments, mark)) for op, form in zip(ops, self.family, strict=True)
            ]
            yield
        finally:
            self.ops = ops

    def _handed_out(self, item: Like | int) -> Tensor:
        if not isinstance(item, Like):
            return self.tensor_in(item)
        tensor = Pending.of(item, self, len(self.results))
        self.results.append(self._watched(tensor))
        return tensor

    def _watched(self, tensor: Any) -> weakref.ref[Tensor]:
        """A shadow goes with its placeholder."""
        if self.shadows is None:
            return weakref.ref(tensor)
        values, slot = self.shadows.values, tensor.slot
        return weakref.ref(tensor, lambda _: values.pop(slot, None))

    def hand_over(self, tensor: Any, new: Any) -> bool:
        """Make the placeholder `tensor` stand for what `new` does, unless PyTorch itself holds one of them."""
        if not _torch.become(tensor, new):
            return False
        tensor.slot, new.slot = new.slot, tensor.slot
        self.results[tensor.slot], self.results[new.slot] = self._watched(tensor), self._watched(new)
        return True

    def outline(self) -> Hashable:
        """Equal for stretches that differ only in sizes."""
        return tuple([split(key)[0] for key in self.keys])

    def held(self) -> dict[int, Any]:
        return {slot: t for slot, ref in enumerate(self.results) if type(t := ref()) is Pending and t.stretch is self}

    def roots(self) -> dict[int, int]:
        found = {-1 - i: self.storages[key] for i, key in enumerate(_torch.storage_ids(self.inputs))}
        return found | {slot: root for op in self.ops for slot, root in zip(op.made, op.roots, strict=True)}

    def ancestors(self, slots: Iterable[int], with_effects: bool = False) -> tuple[list[DeferredOp], dict[int, Like]]:
        """The ops that give `slots` their present values, and the slots of which they need only the shapes."""
        roots, wanted, found, shapes = self.roots(), set(slots), [], set[int]()
        memory = {roots[slot] for slot in wanted}
        for op in reversed(self.ops):
            if not (wanted.isdisjoint(op.made) and memory.isdisjoint(op.writes)) or (with_effects and op.has_effects):
                found.append(op)
                if takes_only_shape(way_of(op.func)[0]) and len(op.reads) == 1:
                    shapes.update(op.reads)
                else:
                    wanted.update(op.reads)
                    memory.update([roots[slot] for slot in op.reads])
        likes = [item for op in self.ops for item in op.items if type(item) is Like] if shapes else []
        return found[::-1], {slot: likes[slot] for slot in shapes - wanted if slot >= 0}

    def values_of(self, slots: Collection[int], ops: Sequence[DeferredOp], shapes: dict[int, Like]) -> list[Tensor]:
        """Run some `ancestors`."""
        values = self.input_values() | {slot: like.blank() for slot, like in shapes.items()}
        play(ops, values, slots)
        return [values[slot] for slot in slots]

    def input_values(self) -> dict[int, Tensor]:
        return {-1 - i: tensor for i, tensor in enumerate(self.inputs)}

    def rewind(self) -> None:
        """Make the inputs hold what the first op found, so that the ops can run."""
        self.drop_shadows()
        if _torch.versions(self.inputs) != self._versions:
            raise GraphSurgeonError(
                f"The ops from {self.ops[0].where.source} on were put off, and an input of theirs was written by "
                f"native code before {user_line()}. Write to a copy, or after the call."
            )

    def run_eagerly(self, may_adopt: bool) -> None:
        held = self.held()
        if self.shadows is not None and may_adopt and self.random is None:
            values, self.shadows = dict(self.shadows.values), None
            self.give(held, [values.pop(slot) for slot in held])
            return
        self.rewind()
        values = self.input_values()

        def become_results(
            op: DeferredOp,
        ) -> None:  # At once, so that the later ops' histories lead to the very objects.
            for slot in op.made:
                if slot in held:
                    values[slot] = resolve(held[slot], values.pop(slot), may_twin=False)

        play(self.ops, values, (), become_results)

    def give(self, held: dict[int, Any], values: list[Tensor]) -> None:
        """It empties `values`, which nobody else may hold."""
        storages = _torch.storage_ids([*values, *self.inputs])
        given = set(map(id, self.inputs))
        for tensor, storage in zip(held.values(), storages, strict=False):
            value = values.pop(0)
            if id(value) in given or any([value is other for other in values]):
                with torch.enable_grad():
                    value = value.view_as(value)
            resolve(tensor, value, may_twin=storages.count(storage) == 1)

    @contextmanager
    def on_shadows(self) -> Iterator[Shadows]:
        """For a block that runs ops on shadows. All that is held gets one first."""
        with _torch.without_modes(), without_saved_hooks():
            shadows = self.shadows or self._cast_shadows()
            shadows.values.update(self.input_values())
            yield shadows

    def _cast_shadows(self) -> Shadows:
        self.rewind()
        self.shadows, held = Shadows(self.input_values()), self.held()
        for slot, tensor in held.items():
            self.results[slot] = self._watched(tensor)
        try:
            with self.arrays.as_they_were():
                self.shadows.play(self.ops, held)
        except BaseException:
            self.drop_shadows()
            raise
        return self.shadows

    def drop_shadows(self) -> None:
        if (shadows := self.shadows) is not None:
            self.shadows = None
            shadows.values.clear()
            with _torch.without_modes():
                shadows.restore()
                written = [i for i, key in enumerate(_torch.storage_ids(self.inputs)) if key in shadows.copies]
                for i in reversed(written):
                    _torch.set_version(self.inputs[i], self._versions[i])
                for i in written:  # One may have been met after the write.
                    self._versions[i] = _torch.version(self.inputs[i])

    def root_of(self, slot: int) -> int:
        if slot < 0:
            return self.storages[_torch.storage_id(self.inputs[-1 - slot])]
        op = next((op for op in reversed(self.ops) if slot in op.made), None)
        return slot if op is None else op.roots[slot - op.made.start]
