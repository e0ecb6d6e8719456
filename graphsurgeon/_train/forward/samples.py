"""The proof that samples do not mix: along which dimensions of each value the samples of an input lie."""

import math
from collections.abc import Hashable, Sequence

from graphsurgeon._graphs.elements.alongside import lined_up
from graphsurgeon._graphs.kernels.graph import RESHAPES, Step, Value, substituted
from graphsurgeon._graphs.kernels.numbering import argument_key
from graphsurgeon._graphs.kernels.sizes.symbols import is_symbolic, mapped
from graphsurgeon._train.forward.forward_rules import rule_of
from graphsurgeon._train.forward.kernel_history import CUSTOM, GRADIENT, WRITTEN, in_order, sources_of

Dims = tuple[int, ...]  # In the order that numbers the samples. None of them has size one.
Found = Dims | str | None  # A text says why there are none, and None is for a value that the input does not reach.
# For a derivative that is carried: its dimensions, and those of the values that it is a derivative of.
Derived = dict[Value, tuple[Dims, dict[Value, Dims]]]

_TO_THE_END = 2**62


class Samples:
    """Follows the samples of one input through a history."""

    def __init__(self, root: Value, dims: Dims, derived: Derived, memo: dict[Hashable, Dims | None]) -> None:
        self.root, self.dims, self._derived, self._memo = root, dims, derived, memo
        self._found: dict[Value, Found] = {root: dims}

    def __getitem__(self, value: Value) -> Found:
        for each in in_order([value], self._found, self._sources):
            self._found[each] = self._follow(each)
        return self._found[value]

    def _sources(self, value: Value) -> Sequence[Value]:
        return list(self._derived[value][1]) if value in self._derived else sources_of(value)

    def _follow(self, value: Value) -> Found:
        reached = {source: found for source in self._sources(value) if (found := self._found[source]) is not None}
        given = {source: found for source, found in reached.items() if not isinstance(found, str)}
        if (step := value.step) is None or not reached:
            return None
        if len(given) < len(reached):
            return next(found for found in reached.values() if isinstance(found, str))
        where = f"`{step.origin.name}` at {step.origin.source}"
        if value in self._derived:
            dims, expected = self._derived[value]
            return dims if given.items() <= expected.items() else f"{where} mixes samples"
        if step.name == GRADIENT:
            return f"{where} stays in reverse mode"
        if step.name == WRITTEN:
            return f"{where} reads a value that was changed in place under another name"
        if rule_of(step) is None:
            return f"{where} has no forward rule"
        if step.name == CUSTOM:
            (source, dims), *others = given.items()
            return f"{where} has no forward rule" if others or source.shape != value.shape else dims
        results = {moved(step, source, dims, value, self._memo) for source, dims in given.items()}
        return (len(results) == 1 and results.pop()) or f"{where} mixes samples"


def moved(step: Step, source: Value, dims: Dims, out: Value, memo: dict[Hashable, Dims | None]) -> Dims | None:
    """Where a kernel puts the samples of one operand. None if it mixes them."""
    if step.name in RESHAPES or step.name == "alias":
        return _reshaped(source.shape, dims, out.shape)
    is_cut = step.name == "slice" and (step["start"] or (step["end"] or _TO_THE_END) < _TO_THE_END)
    if is_cut and step["dim"] % source.ndim in dims:
        return None  # It may take all samples of this batch, and not of a larger one.
    if step.name == "roll" and (not step["dims"] or {dim % source.ndim for dim in step["dims"]} & set(dims)):
        return None  # It may go once around this batch, and not around another.
    arguments = argument_key([*step.args, *step.kwargs.values()], lambda value: (value.shape, value is source))
    key = step.facts, arguments, dims, out.shape
    if key not in memo:
        plain = {value: _as_recorded(value) for value in (*step.inputs, *step.outputs)}
        alone = step.reading(plain)
        alone = alone.with_args(mapped(alone.args, _number), {k: mapped(v, _number) for k, v in alone.kwargs.items()})
        outputs = step.outputs if step.name in ("split", "split_with_sizes", "unbind") else [step.out]
        alone.outputs, alone.result = [plain[value] for value in outputs], substituted(step.result, plain.__getitem__)
        found = _along(alone, plain[source], dims)
        memo[key] = found if found and [out.shape[d] for d in found] == [source.shape[d] for d in dims] else None
    return memo[key]


def _as_recorded(value: Value) -> Value:
    """Element rules take plain sizes."""
    plain = Value(value)
    plain.shape, plain.strides, plain.offset = mapped((value.shape, value.strides, value.offset), _number)
    return plain if is_symbolic(value.placement) else value


def _number(number: float) -> float:
    return int(number) if isinstance(number, int) else float(number)


def _along(step: Step, source: Value, dims: Dims) -> Dims | None:
    if step.name == "index" and any(not value.dtype.is_signed for value in step.inputs):
        return None  # A mask gives another shape at each call.
    own = {found[source]: dim for dim, found in lined_up(step).items() if source in found}
    return tuple([own[dim] for dim in dims]) if own.keys() >= set(dims) else None


def _reshaped(old: Sequence[int], dims: Dims, new: Sequence[int]) -> Dims | None:
    """Neighbouring dimensions of samples may be merged or split."""
    if list(dims) != [dim for dim in range(dims[0], dims[-1] + 1) if old[dim] != 1]:
        return None
    before, until = math.prod(old[: dims[0]]), math.prod(old[: dims[-1] + 1])
    ends = [math.prod(new[:dim]) for dim in range(len(new) + 1)]
    if before not in ends or until not in ends:
        return None
    return tuple([dim for dim in range(len(new)) if before <= ends[dim] < ends[dim + 1] <= until])
