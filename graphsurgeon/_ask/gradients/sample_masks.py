"""Which sample's loss each element of a value can affect, found by carrying masks back from the losses."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from graphsurgeon._base import _torch
from graphsurgeon._base.errors import GraphSurgeonError, Source, user_line
from graphsurgeon._graphs.elements.analysis import Analysis, Edge, Masks
from graphsurgeon._graphs.elements.relations import bit_sets, compact
from graphsurgeon._graphs.kernels.facts import Facts
from graphsurgeon._graphs.kernels.graph import Step, Value, outputs_of, values_in
from graphsurgeon._graphs.kernels.lowering import WeakLowering
from graphsurgeon._graphs.tape.names import ModuleNames

NOBODY = -1
_ROUTES = "index", "indices", "lengths", "offs"  # The kernels' arguments that say which element goes where.
Owners = NDArray[np.intp]  # The sample of each element, or NOBODY. It broadcasts to the value's shape.


class Caller(NamedTuple):
    """The user's layer and line that ran a kernel."""

    module: nn.Module | None
    source: Source


class AutogradLowering(WeakLowering):
    """Also notes the values that each autograd node belongs to."""

    def __init__(self) -> None:
        super().__init__()
        self.nodes: dict[Any, dict[int, Value]] = {}  # By the number of the node's output.
        self.activations: list[Value] = []  # Taken as free, so that their tensors need not be kept.
        self.unrecorded: list[Value] = []  # Writes that autograd does not see, and so passes gradients through.
        self._fresh: list[tuple[Tensor, Value]] = []

    def note_histories(self) -> None:
        """Autograd gives a kernel's results their node once the kernel has returned."""
        with _torch.no_function_modes():
            for tensor, value in self._fresh:
                with suppress(RuntimeError):  # A view that was made and written under `no_grad` refuses to say.
                    if tensor.grad_fn is not None:
                        self.nodes.setdefault(tensor.grad_fn, {}).setdefault(tensor.output_nr, value)
        self._fresh = []

    def _kernel(self, facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A custom Function's result gets its node later than a kernel's, so look at inputs too.
        self._fresh += [(tensor, self.value_of(tensor)) for tensor in outputs_of(args, ()) if tensor.requires_grad]
        self.note_histories()
        frame: Any = sys._getframe()
        while frame is not None and frame.f_code.co_name != _torch.MODULE_CALL:
            frame = frame.f_back
        self.origin = Caller(frame and frame.f_locals["self"], user_line())
        result = super()._kernel(facts, args, kwargs)
        self._fresh = [(tensor, self.value_of(tensor)) for tensor in outputs_of(result, ())]
        if facts.writes:
            self.unrecorded += [v for t, v in self._fresh if not (t.requires_grad and torch.is_grad_enabled())]
        if any(tensor.requires_grad for tensor in outputs_of(args, ())):
            for value in (value for _, value in self._fresh if value.dtype.is_floating_point and value.step):
                value.held = None
                self.activations.append(value)
        return result


class Ownership:
    """Which sample owns each element of a call's values: the one whose loss it reaches."""

    def __init__(self, lowering: AutogradLowering, losses: Value, batch: list[Value], names: ModuleNames) -> None:
        """Raises if samples are known to mix."""
        self._names, self._seeds = names, {losses: bit_sets(losses.shape[0])}
        self._unrecorded = lowering.unrecorded
        graph, sources = lowering.graph, [*lowering.strangers, *lowering.activations, *batch]
        self._follow(Analysis(graph, sources))
        self._samples = self._analysis.downstream(batch)
        self.holds_for_any_values = self._mixer() is None
        if not self.holds_for_any_values:
            # Indices that route samples, as in a mixture of experts, need not mix them. Follow these very ones.
            indices = (step[name] for step in graph.steps if step.facts for name in _ROUTES)
            fixed = set(values_in(list(indices)))
            self._follow(Analysis(graph, [*lowering.activations, *batch], fixed))
            self._samples -= fixed
        self.doubt: str | None = None  # An op without a rule, below which ownership is not known.
        if (step := self._mixer()) is not None:
            mixed = {value for value in self._samples if self.is_shared(value)}
            unknown = next(self._analysis.bounds_between(mixed, self._masks), None)
            if unknown is None and step.name == "embedding":  # With `max_norm`, looking rows up rescales them.
                unknown = next((each for each in graph.steps if each.name == "embedding_renorm"), None)
            if unknown is None:
                advice = "If an argument is shared by all samples, give None as its `batch_dim`."
                raise GraphSurgeonError(
                    f"Samples are mixed by {self.describe(step)}, so they have no gradients of their own. "
                    + ("Put it in eval mode, or use a GroupNorm." if "batch_norm" in step.name else advice)
                )
            self.doubt = self.describe(unknown)

    def _follow(self, analysis: Analysis) -> None:
        self._analysis = analysis
        for value in self._unrecorded:
            if value.step is not None and value.parent is not None and value.parent.shape == value.shape:
                analysis.edges[value.step].append(Edge(value.parent, value, ()))
        self._masks: Masks = analysis.backward(self._seeds)
        self._shared: dict[int, bool] = {}

    def _mixer(self) -> Step | None:
        steps = reversed(self._analysis.edges.items())
        return next((s for s, edges in steps if any(self._mixes(e.source, e.target) for e in edges)), None)

    def _mixes(self, source: Value, target: Value) -> bool:
        return (
            source in self._samples and target in self._masks and self.is_shared(source) and not self.is_shared(target)
        )

    def describe(self, step: Step) -> str:
        module, source = step.origin
        path = "" if module is None else self._names.path(module)
        return f"`{step.name}` at " + (f"`{path}` ({source})" if path else str(source))

    def has_gradient(self, value: Value) -> bool:
        return value in self._masks

    def is_shared(self, value: Value) -> bool:
        mask = self._masks.get(value)
        if mask is None:
            return False
        if id(mask) not in self._shared:
            ones, zeros = np.split(mask, 2)
            self._shared[id(mask)] = bool((ones & zeros).any())
        return self._shared[id(mask)]

    def owners(self, value: Value) -> Owners:
        """Elements that no loss depends on have no gradient, so they join their neighbours where that is simpler."""
        mask = self._masks.get(value)
        if mask is None:
            return np.full((1,) * value.ndim, NOBODY)
        ones, zeros = np.split(mask, 2)
        owners = np.asarray(
            np.where(ones[0] | zeros[0], sum(bit.astype(np.intp) << i for i, bit in enumerate(ones)), NOBODY)
        )
        for axis in reversed(range(owners.ndim)):
            joined = owners.max(axis, keepdims=True)
            if ((owners == joined) | (owners == NOBODY)).all():
                owners = joined
        return compact(owners, 0)


class Grouping:
    """Turns rows that belong to samples into a (samples, rows of each, ...) tensor."""

    def __init__(self, owners: Owners, count: int) -> None:
        self._count, self._index = count, None
        self._inner = next((inner for inner in self._strides(len(owners)) if self._is_regular(owners, inner)), 0)
        if not self._inner:
            rows = [np.flatnonzero(owners == sample) for sample in range(count)]
            width = max(1, *map(len, rows))
            self._index = np.stack([np.pad(own, (0, width - len(own)), constant_values=len(owners)) for own in rows])

    def _strides(self, rows: int) -> Iterator[int]:
        each = 0 if rows % self._count else rows // self._count
        return (inner for inner in range(each, 0, -1) if not each % inner)

    def _is_regular(self, owners: Owners, inner: int) -> bool:
        return bool(((owners == np.arange(len(owners)) // inner % self._count) | (owners == NOBODY)).all())

    def __call__(self, rows: Tensor) -> Tensor:
        count, rest = self._count, rows.shape[1:]
        if self._index is not None:
            return torch.cat([rows, rows.new_zeros(1, *rest)])[torch.from_numpy(self._index).to(rows.device)]
        if len(rows) == count * self._inner:
            return rows.reshape(count, self._inner, *rest)
        return rows.reshape(-1, count, self._inner, *rest).transpose(0, 1).flatten(1, 2)
