"""Running a script by a plan. It adds only ordinary ops under autograd, and takes each size from a tensor."""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import torch
from torch import Tensor

from graphsurgeon._base.modes import without_autocast
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.graph import Step, Value
from graphsurgeon._graphs.tape.tape import Node
from graphsurgeon._train.forward.formulas import Base, Entry, Place, Sum, per_sample
from graphsurgeon._train.forward.forward_plan import ForwardPlan
from graphsurgeon._train.forward.forward_rules import rule_of, widened
from graphsurgeon._train.forward.inner_gradients import Around, call_as, watched
from graphsurgeon._train.forward.kernel_history import CHEAPER, History, StaysReverse, in_order, sources_of
from graphsurgeon._train.forward.opened import opened
from graphsurgeon._train.forward.operators import Basis, Key, Operator, composed
from graphsurgeon._train.forward.product_sums import Term, total
from graphsurgeon._train.forward.samples import Dims

_IDENTITY: Operator = {(): Fraction(1)}


class Carrier:
    """Skips the nodes that the plan does, and forms each sum where its node stood."""

    def __init__(self, plan: ForwardPlan) -> None:
        self.history, self.basis = History(), Basis(plan.basis.single, plan.basis.by_order)
        self.memo: dict[Any, Any] = {}
        self._plan = plan
        self._values: dict[Place, Value] = {}
        self._roots: dict[Value, tuple[Dims, int]] = {}
        self._formed: dict[Value, Sum] = {}
        self._streams: dict[Key, dict[Value, Tensor | None]] = defaultdict(dict)

    @property
    def terms(self) -> int:
        """How many operators it has carried."""
        return len(self._streams)

    def __call__(self, around: Around, node: Node, tensors: list[Tensor]) -> Tree:
        plan, history = self._plan, self.history
        history.node = node
        for position, tensor in enumerate(tensors):
            if (place := (node, position)) in plan.places:
                value = self._values[place] = history.value_of(tensor)
                self._roots.update({value: plan.roots[place]} if place in plan.roots else {})
        if node not in plan.skipped:
            written = [t for slot, t in zip(node.inputs, tensors, strict=True) if slot in node.writes]
            return watched(history, around, node, tensors, functools.partial(self._keeping, node, written))

        def formed(made: Sum) -> Tensor:
            form = functools.partial(self._form, made, node in plan.copied)
            return call_as(made.node, around, form, [], args=[(), ()], kwargs={})

        return [torch.empty(0, device="meta") if each is None else formed(each) for each in plan.skipped[node]]

    def _keeping(self, node: Node, written: list[Tensor], *args: Any, **kwargs: Any) -> Tree:
        """A rule may need what the node overwrites. The copies that none needs are dropped like any dead kernel."""
        history = self.history
        is_flag = node.name.strip("_").endswith(("requires_grad", "detach"))
        copies = [(history.value_of(t), t.clone()) for t in written if torch.is_grad_enabled() and not is_flag]
        result = history.during(node, node.func, *args, **kwargs)
        for value, tensor in copies:
            history.bind(tensor, value)
        return result

    def _form(self, made: Sum, is_copied: bool, *_: object) -> Tensor:
        with torch.enable_grad(), without_autocast():
            root, found = self._values[made.root], self._applied(_IDENTITY, made)
            if found is None:
                found = torch.zeros((), dtype=root.dtype, device=root.device)
            found = (found + made.number if made.number else found).expand(self._shape(made))
            found = found.clone(memory_format=torch.contiguous_format) if is_copied else found.contiguous()
        self._formed[self.history.bind(found, self.history.described(found))] = made
        return found

    def _shape(self, made: Sum) -> list[int]:
        shape = list(made.shape)
        for dim, own in zip(made.dims, made.root_dims, strict=True):
            shape[dim] = self._values[made.root].shape[own]
        return shape

    def _applied(self, operator: Operator, made: Sum) -> Tensor | None:
        """An operator on a sum, without its number."""
        shape, root = self._shape(made), self._values[made.root]
        samples = [shape[dim] for dim in made.dims]
        if len(made.entries) == 1 and list(made.dims) == sorted(made.dims):
            terms = self._terms(operator, made.entries[0], shape, root)
        else:
            parts = [total(self._terms(operator, entry, samples, root)) for entry in made.entries]
            terms = []
            if (first := next((part for part in parts if part is not None), None)) is not None:
                joined = torch.stack([torch.zeros_like(first) if part is None else part for part in parts], -1)
                features = [size for dim, size in enumerate(shape) if dim not in made.dims]
                terms = [(1, joined.reshape(*samples, *features).movedim(tuple(range(len(samples))), made.dims), None)]
        for factor, place in made.others:
            value = self._values[place]
            if operator is _IDENTITY:
                terms.append((factor, self.history.tensor_of(value), None))
            else:
                found = [(c, self.stream(key, value)) for c, key in self.basis.split(operator)]
                terms += [(factor * c, stream, None) for c, stream in found if stream is not None]
        return total(terms)

    def _terms(self, operator: Operator, entry: Entry, shape: Sequence[int], root: Value) -> list[Term]:
        terms: list[Term] = []
        for (base, feature), own in entry.operators().items():
            for factor, key in self.basis.split(composed(operator, own)):
                if (features := self._features(key, base)) is not None:
                    terms.append((factor, features[feature].reshape(shape).to(root.device, root.dtype), None))
        return terms

    def _features(self, key: Key, base: Base) -> Sequence[Tensor] | None:
        """The stream of each feature, with its samples in order."""
        if (key, base) not in self.memo:
            value, found = self._base(base), None
            if (stream := self.stream(key, value)) is not None:
                stream, count = widened(stream, value), math.prod(per_sample(value.shape, base.dims))
                if count > 1 or list(base.dims) != sorted(base.dims):
                    stream = stream.movedim(base.dims, tuple(range(len(base.dims))))
                found = stream.reshape(-1, count).unbind(1) if count > 1 else [stream]
            self.memo[key, base] = found
        return self.memo[key, base]

    def _base(self, base: Base) -> Value:
        history, value = self.history, self._values[base.place]
        if base.seed is None and not base.is_mean:
            return value
        if base not in self.memo:
            tensor = history.tensor_of(value)
            if base.seed is not None:
                tensor = history.during(None, torch.mul, tensor, history.tensor_of(self._values[base.seed]))
            if base.is_mean:
                tensor = history.during(None, torch.div, tensor, tensor.numel())
            self.memo[base] = history.value_of(tensor)
        return self.memo[base]

    def stream(self, key: Key, value: Value) -> Tensor | None:
        found = self._streams[key]
        if len(self._streams) > 2 * self._plan.limit:
            raise StaysReverse(CHEAPER)
        for each in in_order([value], found, self._sources) if value not in found else ():
            if each in self._roots:
                found[each] = self._seed(self.basis.operators[key], each)
            elif each in self._formed:
                stream = self._applied(self.basis.operators[key], self._formed[each])
                found[each] = None if stream is None else stream[(None,) * (each.ndim - stream.ndim)]
            elif each.step is None:
                found[each] = None
            else:
                found.update(dict.fromkeys(each.step.outputs) | self._through(key, each.step))
        return found[value]

    def _sources(self, value: Value) -> Sequence[Value]:
        return () if value in self._roots else sources_of(value)

    def _through(self, key: Key, step: Step) -> dict[Value, Tensor | None]:
        if (rule := rule_of(step)) is not None:
            return dict(zip(step.outputs, rule(self, key, step), strict=False))
        if any([self.varies(key, value) for value in step.inputs]):
            raise StaysReverse(f"`{step.name}` has no forward rule")
        return {}

    def _seed(self, operator: Operator, root: Value) -> Tensor | None:
        dims, first = self._roots[root]
        shape = per_sample(root.shape, dims)
        factors = [float(operator.get((first + i,), 0)) for i in range(math.prod(shape))]
        return torch.tensor(factors, dtype=root.dtype, device=root.device).view(shape) if any(factors) else None

    def varies(self, key: Key, value: Value) -> bool:
        """Whether any part of the operator finds the value to change."""
        parts = [key, *(part for _, part, _ in self.basis.pairs(key))]
        return any(self.stream(part, value) is not None for part in parts)

    def opened(self, step: Step) -> Value:
        if step not in self.memo:
            self.memo[step] = self.history.value_of(self.history.during(None, opened, step, self.history.tensor_of))
        return self.memo[step]
