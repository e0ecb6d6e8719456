"""The one autograd node of a compiled call, and what it keeps for backward."""

import functools
import weakref
from collections.abc import Callable, Container, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from graphsurgeon._base import _torch
from graphsurgeon._base._torch.batching import is_batched, outside_vmap
from graphsurgeon._base._torch.memory import DATA
from graphsurgeon._base.errors import GraphSurgeonError, Inexact
from graphsurgeon._base.modes import without_autocast
from graphsurgeon._base.seals import WRITTEN, Seal, verify
from graphsurgeon._graphs.kernels.sizes.symbols import Values
from graphsurgeon._train.compile.cuda_graphs import Lease
from graphsurgeon._train.compile.descent import outside_part, tied
from graphsurgeon._train.compile.halves import Halves
from graphsurgeon._train.compile.joint import Pattern
from graphsurgeon._train.compile.script import Script
from graphsurgeon._train.compile.sized_step import calling_at

Gradients = dict[int, Tensor | None]  # By the input's position.


class Runnable(Protocol):
    """A backward half that is ready to run."""

    reads: list[int]
    targets: list[int]
    watched: set[int]  # The inputs, and then the results, whose memory it reads.
    eager_reads: set[int]  # And those that eager PyTorch would read.

    def run(self, tensors: list[Tensor], lease: Lease | None, sizes: Values) -> list[Tensor]: ...


class StepOwner(Protocol):
    """What a call's backward needs of the `TrainingStep` that made the call."""

    script: Script
    halves: Halves
    tracked: list[bool]
    has_rebuilt: bool

    def backward_for(self, pattern: Pattern, wanted: tuple[int, ...], call: "StepCall") -> Runnable | None: ...


class StepCall:
    """One call, from its forward until backward has passed through all of its results."""

    def __init__(
        self, owner: StepOwner, inputs: list[Tensor], results: list[Tensor], random: list[Tensor], seal: Seal
    ) -> None:
        """`inputs` and `random` are as the call found them, and `seal` is on the inputs."""
        self._owner, self.inputs, self.random = owner, inputs, random
        self._results = [result.detach() for result in results]
        self._contents = list(map(Tensor.detach, inputs))  # What the call read, whatever `.data` is set to later.
        self._versions = _torch.versions([*inputs, *results])
        self._seal: Seal | None = seal.add_new(results)
        self._spent: set[int] = set()
        self.saved: list[Any] = []
        self.lease: Lease | None = None  # On the memory of `saved`, if that is a CUDA graph's.
        self.sizes: Values = ()  # Those of the step's symbols.
        self._given: list[tuple[weakref.ref[Tensor], int]] = []

    def attach(self, results: list[Tensor], inputs: list[Tensor]) -> list[Tensor]:
        """The differentiable results, with a history that leads to `inputs`."""
        joint = self._owner.halves.joint
        given = list(CompiledStep.apply(self, results, *inputs or [torch.empty(0, requires_grad=True)]))
        done: set[int] = set()
        while len(done) < len(given):
            for i, parents in enumerate(joint.parents):
                if i not in done and done.issuperset(parents):
                    given[i] = tied(given[i], [given[parent] for parent in parents])
                    done.add(i)
        return given

    def watch(self, objects: list[Tensor], results: list[Tensor]) -> None:
        """The user's code will hold the differentiable results as these objects."""
        self._given = list(zip(map(weakref.ref, objects), _torch.versions(results), strict=True))

    def backward(self, cotangents: list[Tensor | None], nodes: list[_torch.AutogradNode]) -> list[Tensor | None]:
        joint = self._owner.halves.joint
        pattern = tuple([i for i, cotangent in enumerate(cotangents) if cotangent is not None])
        found: Gradients | None = {}
        inputs, is_last = self.inputs, not _torch.backward_keeps_graph()
        if not self._spent.isdisjoint(pattern):
            raise GraphSurgeonError(
                "Trying to backward through the graph a second time: this compiled step has freed its saved tensors. "
                "Pass retain_graph=True to the earlier backward."
            )
        if pattern and (wanted := _wanted(joint.reached, nodes, inputs)):
            given = [cotangent for cotangent in cotangents if cotangent is not None]
            unseen = self._written_unseen()
            found = self._flat(pattern, wanted, given, is_last, unseen) if self._is_ordinary(given) else None
            if found is None:
                self._refuse_writes(unseen)
                found = self._rebuilt(pattern, wanted, given)
        if is_last and pattern:
            self._release_saved(pattern)
            self._spent.update(pattern)
            if len(self._spent) == len(cotangents):
                self.inputs, self._contents, self._results, self._seal = [], [], [], None
        assert found is not None
        gradients = [found.get(position) for position in joint.reached]
        for position, gradient in zip(joint.reached, gradients, strict=True):
            if gradient is None and inputs:
                _skip_hooks_on_none(inputs[position])
        return gradients

    def _is_ordinary(self, given: list[Tensor]) -> bool:
        """Whether bare kernels on what was saved do all that this pass does in eager PyTorch."""
        if torch.is_grad_enabled() or _torch.in_func_transform() or _torch.in_forward_ad():
            return False
        if not all([type(tensor) is Tensor and _torch.has_plain_memory(tensor) for tensor in given]):
            return False
        if self._seal is not None and not self._seal.is_suspect:  # It has heard of no assignment to `.data`.
            return _torch.storage_ids(self.inputs) == _torch.storage_ids(self._contents)
        return _places(self.inputs) == _places(self._contents) and not self._replaced_results()

    def _replaced_results(self) -> dict[int, Tensor]:
        """Those whose `.data` has been set, by their place among the results."""
        given = zip(self._owner.halves.joint.differentiable, self._given, strict=True)
        return {
            i: t for i, (ref, _) in given if (t := ref()) is not None and _places([t]) != _places([self._results[i]])
        }

    def _flat(
        self, pattern: Pattern, wanted: tuple[int, ...], given: list[Tensor], is_last: bool, unseen: dict[int, str]
    ) -> Gradients | None:
        half = self._owner.backward_for(pattern, wanted, self)
        if half is None:
            return None
        tensors, lease = [self.saved[i] for i in half.reads], self.lease
        if any([tensor is None for tensor in tensors]) or not half.watched.isdisjoint(self._changed()):
            return None
        if unseen and not (half.watched.isdisjoint(unseen) and half.eager_reads.isdisjoint(unseen)):
            return None
        if is_last:
            self._release_saved(pattern)  # The half frees each after its last use, as eager does.
        tensors += given
        try:
            return dict(zip(half.targets, half.run(tensors, lease, self.sizes), strict=True))
        except Inexact:
            return None

    def _release_saved(self, pattern: Pattern) -> None:
        """Eager keeps the saved tensors of results that share no history with these."""
        halves = self._owner.halves
        gone = set().union(*[halves.joint.entangled[i] for i in (*pattern, *self._spent)])
        if len(gone) == len(halves.joint.entangled):
            self.saved, self.lease = [None] * len(self.saved), None
            return
        kept = set().union(
            *[needs for i, needs in zip(halves.joint.pattern, halves.needs, strict=False) if i not in gone]
        )
        self.saved = [tensor if i in kept else None for i, tensor in enumerate(self.saved)]
        self.lease = self.lease if kept else None

    def _changed(self) -> list[int]:
        now = _torch.versions([*self.inputs, *self._results])
        return [] if now == self._versions else [i for i, version in enumerate(now) if version != self._versions[i]]

    def _written_unseen(self) -> dict[int, str]:
        """What has happened to inputs and results with no count of it. Eager would mix old values with new ones."""
        seal = self._seal
        if seal is None or not seal.is_suspect:
            return {}
        verify([(seal, None)])
        counted, keys = self._changed(), _torch.storage_ids([*self._contents, *self._results])
        counted_keys = {keys[i] for i in counted}
        return {i: what for i, key in enumerate(keys) if key not in counted_keys and (what := seal.happened_in(key))}

    def _refuse_writes(self, unseen: dict[int, str]) -> None:
        """The call cannot be made again once its inputs are gone."""
        script, count = self._owner.script, len(self.inputs)
        counted = {position: "modified by an inplace operation" for position in self._changed() if position < count}
        for position, what in (counted | unseen).items():
            raise GraphSurgeonError(
                "One of the variables needed for gradient computation has been "
                f"{'written through `.data` or NumPy' if what == WRITTEN else what}: "
                f"{script.name_of(position) if position < count else 'a result'}, since the compiled call at "
                f"{script.tape.result.source}. Change it after backward, or pass a copy."
            )

    def _rebuilt(self, pattern: Pattern, wanted: tuple[int, ...], given: list[Tensor]) -> Gradients:
        """Make the call again as eager PyTorch would, and differentiate that."""
        owner, create_graph = self._owner, torch.is_grad_enabled()
        script, joint = owner.script, owner.halves.joint
        owner.has_rebuilt = True
        with torch.enable_grad(), outside_vmap():
            # Under names of their own, so that this pass stops at them, and leaves the real ones' hooks alone.
            twins = [
                _twin(tensor) if is_tracked or i in joint.flagged else tensor.detach()
                for i, (tensor, is_tracked) in enumerate(zip(self.inputs, owner.tracked, strict=True))
            ]
            _point([twins], self._contents)
            tensors = [
                twin.clone() if i in joint.written else twin.detach() if i in joint.flagged else twin
                for i, twin in enumerate(twins)
            ]
            with script.drawing_from(self.random):
                outputs = script.eager.run(tensors, calling_at(self.sizes), tracked=twins)
            made = dict(zip(joint.returned, outputs, strict=True))
            # Where eager saved an input itself, backward reads its new `.data`. Where it saved a view, the old one.
            follow = functools.partial(_point, [twins, tensors], self.inputs, joint.written)
            follow()
            for i, result in self._replaced_results().items():
                _point([[made[len(tensors) + i]]], [result])
        results = [made[len(tensors) + joint.differentiable[i]] for i in pattern]
        with without_autocast():
            found = torch.autograd.grad(
                results, [twins[i] for i in wanted], given, create_graph=create_graph, allow_unused=True
            )
        # In eager PyTorch these may be computed from the results, as the slope of `exp` is.
        parents = [t for ref, version in self._given if (t := ref()) is not None and _torch.version(t) == version]
        gradients = [_tied_gradient(g, parents, follow) if create_graph and g is not None else g for g in found]
        return dict(zip(wanted, gradients, strict=True))


def _tied_gradient(gradient: Tensor, parents: list[Tensor], follow: Callable[[], None]) -> Tensor:
    """`follow` runs before it is differentiated, since `.data` may be set again until then."""
    if is_batched(gradient):  # It hides its history, and a custom Function cannot take it.
        with outside_vmap():
            zero = torch.zeros((), dtype=gradient.dtype, device=gradient.device)
            zero = _tied_gradient(zero.requires_grad_().clone(), parents, follow)
        return gradient - zero
    if gradient.requires_grad and (node := (gradient := tied(gradient, parents)).grad_fn) is not None:
        node.register_prehook(lambda _: follow())
    return gradient


def _places(tensors: list[Tensor]) -> list[tuple[Any, ...]]:
    storages = _torch.storage_ids(tensors)
    return [(s, t.storage_offset(), t.shape, t.stride(), t.dtype) for s, t in zip(storages, tensors, strict=True)]


def _point(groups: list[list[Tensor]], targets: list[Tensor], leaving: Container[int] = ()) -> None:
    """Make the tensors of each group show the memory of their `targets`, as setting `.data` does."""
    places = _places(targets)
    for group in groups:
        for i, place in enumerate(_places(group)):
            if place != places[i] and i not in leaving:
                DATA.__set__(group[i], targets[i].detach())


def _twin(tensor: Tensor) -> Tensor:
    return tensor.view_as(tensor) if tensor.requires_grad else tensor.detach().requires_grad_()


def _wanted(reached: Sequence[int], nodes: list[_torch.AutogradNode], inputs: list[Tensor]) -> tuple[int, ...]:
    """The inputs whose gradients this backward pass uses."""
    wanted, takes_weights = [], False
    for position, node in zip(reached, nodes, strict=False):
        is_weight = type(inputs[position]) is nn.Parameter
        try:
            if node is not None and ((takes_weights and is_weight) or _torch.will_run(node)):
                wanted.append(position)
        except RuntimeError:  # That error is slow. Who asks for one weight's gradient mostly asks for all that follow.
            wanted.append(position)
            takes_weights = takes_weights or is_weight
    return tuple(wanted)


def _skip_hooks_on_none(tensor: Tensor) -> None:
    """In eager PyTorch this pass would not reach the tensor, and so would not call its hooks with None."""
    hooks = _torch.gradient_hooks(tensor)
    for key, hook in list(hooks.items()):
        if type(hook) is not _UnlessNone:
            hooks[key] = _UnlessNone(hooks, key, hook)


class _UnlessNone:
    """Stands in for a hook until its next call."""

    def __init__(self, hooks: dict[int, Any], key: int, hook: Callable[[Tensor], Any]) -> None:
        self._hooks, self._key, self._hook = hooks, key, hook

    def __call__(self, gradient: Tensor | None) -> Any:
        if self._key in self._hooks:
            self._hooks[self._key] = self._hook
        return None if gradient is None else self._hook(gradient)


class CompiledStep(torch.autograd.Function):
    """The one autograd node between a compiled call's inputs and its results."""

    @staticmethod
    def forward(ctx: Any, call: StepCall, results: list[Tensor], *inputs: Tensor) -> tuple[Tensor, ...]:
        ctx.set_materialize_grads(False)
        ctx.call = call
        # Autograd refuses a write to a view. It could not follow one to the other results in that memory.
        storages = _torch.storage_ids([*results, *inputs])
        return tuple([r.view_as(r) if storages.count(storages[i]) > 1 else r for i, r in enumerate(results)])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Tensor | None, ...]:
        nodes = [node for node, _ in ctx.next_functions]
        return None, None, *(ctx.call.backward(list(map(outside_part, cotangents)), nodes) or [None])
