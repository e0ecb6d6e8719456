"""The dispatch mode that writes down kernels as a `KernelGraph`, and turns writes in place into new values."""

import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from graphsurgeon._base import _torch
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.facts import FACTS, READS_ONLY_TYPES, Facts, decomposed, decomposes, written_by
from graphsurgeon._graphs.kernels.fused import OPENED
from graphsurgeon._graphs.kernels.graph import HIDDEN, OVERLAY, RENAME, KernelGraph, Step, Value, outputs_of, values_in
from graphsurgeon._graphs.kernels.strides import exact_copy

_RENAMES = frozenset("alias detach lift_fresh".split())
_REPLACES_GEOMETRY = frozenset("as_strided resize resize_as".split())


class _AliasSet:
    """The values that lie in one storage, and the writes to it so far."""

    def __init__(self, root: Value) -> None:
        self.root = root
        self.writes: list[Value] = []
        self.live: list[Value] = []  # The values whose `held` is this memory itself.


class Lowering(_torch.KernelMode):
    """Writes each kernel that runs under it into `graph`, as a step from values to new values."""

    opens = OPENED  # The fused kernels that it writes down as the plain ops that they stand for.
    holds = True  # Whether values keep their tensors.

    def __init__(self) -> None:
        self.graph = KernelGraph()
        self.origin: Any = None
        self.may_draw = True
        self.reads: list[Value] = []  # The values that kernels turned into Python numbers.
        self.strangers: list[Value] = []  # The tensors that kernels met, and that no kernel made.
        self._names: dict[int, tuple[Any, Value]] = {}  # By id, with what keeps or watches the tensor.
        self._memories: dict[int, _AliasSet] = {}

    def bind(self, tensor: Tensor, value: Value) -> None:
        self._names[id(tensor)] = tensor, value

    def value_of(self, tensor: Tensor) -> Value:
        """What a tensor holds now. Call it with this mode off."""
        known = self._names.get(id(tensor))
        value = self._meet(tensor) if known is None else self.refreshed(known[1])
        if value.strides is not None and self._is_reshaped(tensor, value):
            value = self._located(tensor, value)  # It was reshaped in place, under another name.
        if known is None or value is not known[1]:
            self.bind(tensor, value)
        return value

    def _value(self, tensor: Tensor) -> Value:
        return Value(tensor)

    def _is_reshaped(self, tensor: Tensor, value: Value) -> bool:
        return value.shape != tensor.shape or value.strides != tensor.stride()

    def _execute(self, facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        return facts.call(*args, **kwargs)

    def source(self, tensor: Tensor) -> Value:
        value = self._place(self._value(tensor), tensor)
        if tensor.requires_grad or isinstance(tensor, nn.Parameter):
            self.graph.weights.append(value)
        self.bind(tensor, value)
        return value

    def _meet(self, tensor: Tensor) -> Value:
        memory = self._memories.get(_torch.storage_id(tensor))
        if memory is not None and memory.root.step is not None and _torch.is_dense(tensor):
            return self._located(tensor, self.refreshed(memory.root))  # Such as a tensor that autograd had saved.
        self.strangers.append(self.source(tensor))
        return self.strangers[-1]

    def _place(self, value: Value, tensor: Tensor) -> Value:
        storage = _torch.storage_id(tensor)
        memory = self._memories.get(storage) or self._memories.setdefault(storage, _AliasSet(value))
        if self.holds:
            with _torch.no_dispatch_modes():
                value.held = tensor.detach()
        value.memory, value.seen = memory, len(memory.writes)
        memory.live.append(value)
        return value

    def _add(self, name: str, args: Sequence[Any], value: Value, parent: Value) -> Value:
        value.step = step = Step(name, args, values_in(args), self.origin)
        step.outputs, value.parent = [value], parent
        value.memory, value.seen = parent.memory, parent.seen
        self.graph.steps.append(step)
        return value

    def _like(self, name: str, args: Sequence[Any], model: Value, parent: Value) -> Value:
        value = self._add(name, args, Value(model), parent)
        value.seen, value.held = model.seen, model.held
        if model.held is not None and model.seen == len(model.memory.writes):
            model.memory.live.append(value)
        return value

    def renamed(self, value: Value) -> Value:
        value = self.refreshed(value)
        return self._like(RENAME, (value,), value, value)

    def hide(self, value: Value, reads: list[Value], inputs: list[Value], is_written: bool) -> Value:
        value = self._like(HIDDEN, (value, reads, inputs), value, value)
        if is_written:
            value.memory.writes.append(value)
            value.seen = len(value.memory.writes)
        return value

    def _located(self, tensor: Tensor, near: Value) -> Value:
        """The value of a tensor that shares memory with `near`, whose elements it need not be limited to."""
        value, root = self._value(tensor), near.memory.root
        if value.lies_as(near) and value.dtype == near.dtype:
            return self.renamed(near)
        rest = None
        if near.size != root.size or 0 in (near.strides or ()):
            rest = self._add(OVERLAY, (None, self.refreshed(root)), Value(value), near)
        return self._place(self._add(OVERLAY, (rest, near), value, near), tensor)

    def refreshed(self, value: Value) -> Value:
        """The value with the writes that other names have made to its memory since."""
        writes = value.memory.writes
        if value.seen == len(writes):
            return value
        pending = writes[value.seen :]
        self.graph.joins += [(value, write) for write in pending]
        whole = [i for i, write in enumerate(pending) if write.lies_as(value) and write.dtype == value.dtype]
        if whole:
            value = self._like(RENAME, (pending[whole[-1]],), pending[whole[-1]], value)
        for write in pending[whole[-1] + 1 if whole else 0 :]:
            value = self._add(OVERLAY, (value, write), Value(value), value)
        value.seen = len(writes)
        return value

    def _before_write(self, memory: _AliasSet) -> None:
        with _torch.no_dispatch_modes():
            for value in memory.live:
                step = value.step
                is_derived = step is not None and (step.facts is None or (value.parent and not step.draws))
                value.held = None if is_derived or value.held is None else exact_copy(value.held)
        memory.live.clear()

    def _convert(self, argument: Tree, found: list[Value]) -> Tree:
        if isinstance(argument, Tensor):
            found.append(self.value_of(argument))
            return found[-1]
        return [self._convert(item, found) for item in argument] if type(argument) in (list, tuple) else argument

    def __torch_dispatch__(
        self, op: _torch.OpOverload, types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Tree:
        with _torch.no_function_modes():
            facts, kwargs = FACTS.get(id(op)) or FACTS.of(op), kwargs or {}
            if facts.composite and decomposes(facts, args):
                return decomposed(self, op, args, kwargs)
            if facts.name in self.opens and all(map(_torch.is_dense, outputs_of(args, ()))):
                with self:
                    result = self.opens[facts.name](*args, **kwargs)
                is_cell = facts.name.endswith("_cell")  # These also give a workspace, which only backward reads.
                return (*result, facts.call(*args, **kwargs)[-1]) if is_cell else result
            if facts.view and type(args[0]) is complex:  # The backward of `x * 1j` conjugates the Python number.
                with self:
                    args = (torch.full((), args[0], dtype=torch.complex128, device="cpu"), *args[1:])
            return self._kernel(facts, args, kwargs)

    def _kernel(self, facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        inputs: list[Value] = []
        step = Step(facts.name, [self._convert(value, inputs) for value in args], inputs, self.origin)
        step.facts, step.draws = facts, facts.random and self.may_draw
        step.kwargs = {name: self._convert(value, inputs) for name, value in kwargs.items()}
        step.strides = [value.strides for value in inputs]
        written = written_by(facts, args, kwargs) if facts.has_effects and not facts.reshapes else []
        before = {id(tensor): self._names[id(tensor)][1] for tensor in written}
        for value in before.values():
            self._before_write(value.memory)
        result = self._execute(facts, args, kwargs)
        outputs = outputs_of(result, written)
        if not outputs:
            self._read(step, result)
        elif step.name in _RENAMES:
            self.bind(outputs[0], self.renamed(inputs[0]))
        elif step.name in _REPLACES_GEOMETRY:
            self.bind(outputs[0], self._located(outputs[0], inputs[0]))
        else:
            self.graph.steps.append(step)
            for tensor in outputs:
                value = self._value(tensor)
                value.step, value.parent = step, inputs[0] if facts.view or facts.reshapes else before.get(id(tensor))
                if id(tensor) in before:
                    before[id(tensor)].memory.writes.append(value)
                step.outputs.append(self._place(value, tensor))
                self.bind(tensor, value)
            made = dict(zip(map(id, outputs), step.outputs, strict=True))
            step.result, step.written = _with_values(result, made), [made[id(tensor)] for tensor in written]
        return result

    def _read(self, step: Step, result: Tree) -> None:
        """A kernel gave no tensor, but a Python number or nothing."""
        self.reads += step.inputs

    def read_unseen(self, function: str, inputs: list[Value], first_step: int) -> list[Value]:
        """The lengths and single numbers that no kernel of a torch function took. It read them straight from memory."""
        suspects = [value for value in inputs if value.size == 1 or value.dtype in (torch.int64, torch.int32)]
        if not suspects or function in READS_ONLY_TYPES:
            return []
        used = {value for step in self.graph.steps[first_step:] for value in step.inputs}
        return [value for value in suspects if value not in used]

    def was_written_unseen(self, first_step: int) -> bool:
        """Whether a tensor that the steps from `first_step` on have made now holds other than what they computed."""
        for step in self.graph.steps[first_step:]:
            if step.facts is None or step.facts.view or step.draws:
                continue
            live = [v for v in step.outputs if v.seen == len(v.memory.writes) and v.strides is not None]
            if live and step.facts.free:  # Only allocated, so something else has filled it.
                return True
            if live and any(
                value in live and not torch.allclose(again, value.tensor(), 1e-2, 1e-6, equal_nan=True)
                for value, again in zip(step.outputs, step.run(Value.tensor), strict=True)
            ):
                return True
        return False


def _with_values(result: Tree, made: dict[int, Value]) -> Tree:
    if type(result) in (tuple, list):
        return [_with_values(item, made) for item in result]
    return made[id(result)] if isinstance(result, Tensor) else result


class WeakLowering(Lowering):
    """Keeps no tensor alive by knowing its name."""

    def __init__(self) -> None:
        super().__init__()
        self._storages: list[Any] = []

    def bind(self, tensor: Tensor, value: Value) -> None:
        names, key = self._names, id(tensor)
        names[key] = weakref.ref(tensor, lambda _: names.pop(key, None)), value

    def _place(self, value: Value, tensor: Tensor) -> Value:
        if not _torch.is_dense(tensor):
            self._storages.append(tensor)
        elif (key := _torch.storage_id(tensor)) not in self._memories:
            memories = self._memories  # Another storage may get this id.
            self._storages.append(weakref.ref(tensor.untyped_storage(), lambda _: memories.pop(key, None)))
        return super()._place(value, tensor)
