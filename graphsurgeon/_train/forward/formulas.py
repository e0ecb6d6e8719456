"""Values that are sums of derivatives, which are kept as formulas until something needs their elements.

So `grad(grad(u)[:, i])[:, i]` asks for one entry of the Hessian, and the sum of those over `i` for one operator.
"""

import dataclasses
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
import torch

from graphsurgeon._graphs.kernels.graph import RESHAPES, Step, Value
from graphsurgeon._graphs.kernels.sizes.symbols import is_symbolic
from graphsurgeon._graphs.tape.tape import Node
from graphsurgeon._train.forward.operators import Operator, Partial
from graphsurgeon._train.forward.samples import Dims

Place = tuple[Node, int]  # A node and a position among its inputs, which name a value in any run of a script.

_MOVES = frozenset(
    "select slice unbind split split_with_sizes t transpose permute diagonal flip alias clone cat stack".split()
)


class Base(NamedTuple):
    """A value that is differentiated."""

    place: Place
    dims: Dims
    seed: Place | None = None  # What it is multiplied by first.
    is_mean: bool = False  # Whether it is divided by its size first.


class Entry(dict[tuple[Base, int, Partial], Fraction]):
    """One element for each sample: a factor for each partial of each feature of each base."""

    def times(self, factor: Fraction) -> "Entry":
        return Entry({name: factor * each for name, each in self.items()})

    def along(self, direction: int) -> "Entry":
        return Entry({(base, i, tuple(sorted((*by, direction)))): each for (base, i, by), each in self.items()})

    def operators(self) -> dict[tuple[Base, int], Operator]:
        found: dict[tuple[Base, int], dict[Partial, Fraction]] = defaultdict(dict)
        for (base, i, partial), factor in self.items():
            found[base, i][partial] = factor
        return dict(found)


def added(entries: Iterable[Entry]) -> Entry:
    first, *others = entries
    found = Entry(first)
    for entry in others:
        for name, factor in entry.items():
            found[name] = found[name] + factor if name in found else factor
    return found


@dataclass(frozen=True, eq=False)
class Sum:
    """A tensor as its entries, plus whole tensors, plus a number."""

    entries: Sequence[Entry]
    shape: tuple[int, ...]  # With size one for the samples.
    dims: Dims
    root: Place  # An input that has these samples, along `root_dims`.
    root_dims: Dims
    node: Node  # The last `autograd.grad` that it comes from.
    others: Sequence[tuple[float, Place]] = ()
    number: float = 0

    def times(self, factor: float) -> "Sum":
        if factor == 1:
            return self
        entries = [entry.times(Fraction(factor)) for entry in self.entries]
        others = [(factor * each, place) for each, place in self.others]
        return dataclasses.replace(self, entries=entries, others=others, number=factor * self.number)


def per_sample(shape: Sequence[int], dims: Dims) -> tuple[int, ...]:
    return tuple([1 if dim in dims else size for dim, size in enumerate(shape)])


def through(
    step: Step, sums: dict[Value, Sum], places: dict[Value, Place], moved: Callable[[Value, Dims, Value], Dims | None]
) -> Sequence[Sum]:
    """The results of a kernel that reads sums, or nothing if they are no sums. `moved` says where it puts samples."""
    known = [value for value in step.inputs if value in sums]
    first = sums[known[0]]
    if any([value.dtype != step.out.dtype for value in step.inputs]):
        return ()
    if step.name in ("add", "sub", "rsub", "neg", "mul", "div"):
        found = _combined(step, sums, places) if all([value.kind == step.out.kind for value in known]) else None
        return () if found is None else [found]
    is_movable = step.name in _MOVES or step.name in RESHAPES or (step.name in ("sum", "mean") and step["dim"])
    if step.name not in RESHAPES and is_symbolic([*step.args, *step.kwargs.values()]):
        return ()
    if not is_movable or known != step.inputs or any([sums[value].others or sums[value].number for value in known]):
        return ()
    results = []
    for out, entries in zip(step.outputs, _moved_entries(step, sums), strict=False):
        dims, *others = {moved(value, sums[value].dims, out) for value in known}
        sizes = [known[0].shape[dim] for dim in first.dims]
        if others or dims is None or [out.shape[dim] for dim in dims] != sizes or not out.size:
            return ()
        if is_symbolic(per_sample(out.shape, dims)):
            return ()
        results.append(dataclasses.replace(first, entries=entries(), shape=per_sample(out.shape, dims), dims=dims))
    return results


def _moved_entries(step: Step, sums: dict[Value, Sum]) -> list[Callable[[], Sequence[Entry]]]:
    """They are worked out only once the kernel is known to leave the samples alone."""
    first = sums[step.inputs[0]]

    def by_kernel(position: int) -> Sequence[Entry]:
        every, numbers = list[Entry](), {}
        for value in step.inputs:
            numbers[value] = torch.arange(len(sums[value].entries), device="cpu").view(sums[value].shape) + len(every)
            every += sums[value].entries
        return [every[i] for i in step.run(numbers.__getitem__)[position].flatten().tolist()]

    def reduced() -> Sequence[Entry]:
        numbers = np.arange(len(first.entries)).reshape(first.shape)
        count = math.prod([first.shape[dim] for dim in step["dim"]])
        rows = np.moveaxis(numbers, step["dim"], range(-len(step["dim"]), 0)).reshape(-1, count)
        scale = Fraction(1, count if step.name == "mean" else 1)
        return [added([first.entries[i] for i in row]).times(scale) for row in rows]

    if step.name in RESHAPES or step.name == "clone":
        return [lambda: first.entries]
    if step.name in ("sum", "mean"):
        return [reduced]
    return [lambda i=i: by_kernel(i) for i in range(len(step.outputs))]  # type: ignore[misc]


def _combined(step: Step, sums: dict[Value, Sum], places: dict[Value, Place]) -> Sum | None:
    a, b = step.args[0], -1 if step.name == "neg" else step.args[1]
    if step.name in ("neg", "mul", "div"):
        is_scaling = _is_number(b) and b != 0 and step["rounding_mode"] is None
        return sums[a].times(1 / b if step.name == "div" else b) if is_scaling else None
    if not _is_number(alpha := step["alpha"]):
        return None
    factors = {"add": (1, alpha), "sub": (1, -alpha), "rsub": (-alpha, 1)}[step.name]
    parts, others, number = [], [], 0.0
    for factor, term in zip(factors, (a, b), strict=True):
        if type(term) is Value and term in sums:
            parts.append(sums[term].times(factor))
        elif type(term) is Value and term in places and term.device == step.out.device:
            others.append((factor, places[term]))
        elif _is_number(term):
            number += factor * term
        else:
            return None
    if parts[0].dims != parts[-1].dims:
        return None
    return dataclasses.replace(
        max(parts, key=lambda part: part.node.index),
        entries=[added(entries) for entries in zip(*[part.entries for part in parts], strict=True)],
        others=[*others, *(other for part in parts for other in part.others)],
        number=number + sum([part.number for part in parts]),
    )


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and math.isfinite(value)
