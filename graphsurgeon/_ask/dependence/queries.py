"""`dependencies` and `influence`."""

from typing import Any, SupportsIndex

import numpy as np
import torch
from torch import Tensor

from graphsurgeon._ask.dependence.local import local_dependencies, local_influence
from graphsurgeon._ask.dependence.question import MAX_ELEMENTS, Index, Question, asking
from graphsurgeon._base import _torch, tree
from graphsurgeon._base.tables import Table, Tabular, percent
from graphsurgeon._graphs.elements.analysis import Analysis, Masks
from graphsurgeon._graphs.elements.relations import Mask
from graphsurgeon._graphs.tape.grammar import Site
from graphsurgeon._graphs.tape.sites import Target
from graphsurgeon._runs.run.run import Run


class Elements(Tensor):
    """A Boolean mask over a site's value, which also says what kind of answer it is. Ops on it give plain tensors.

    Attributes:
        unknown: The ops on the way that have no exact rule. If there are any, the mask is an upper bound.
        local: Whether it marks nonzero gradients at the recorded values, rather than what can have an effect.
        description: The question and the kind of answer, in words.
    """

    __torch_function__ = _torch.no_torch_function

    unknown: list[str]
    local: bool
    description: str
    _site: str
    _lost: str | None

    @property
    def exact(self) -> bool:
        return not (self.unknown or self.local or self._lost)

    @property
    def index_list(self) -> list[tuple[int, ...]]:
        """The index of each marked element."""
        return list(map(tuple, self.nonzero().tolist()))

    @property
    def box(self) -> tuple[slice, ...] | None:
        """The smallest box around the marked elements, such as a receptive field. None if there are none."""
        array = self.cpu().numpy()
        if not array.any():
            return None
        used = (np.flatnonzero(array.any(tuple(set(range(array.ndim)) - {dim}))) for dim in range(array.ndim))
        return tuple(slice(int(places[0]), int(places[-1]) + 1) for places in used)

    def __repr__(self, **_: object) -> str:  # type: ignore[override]
        return f"{self.description}\n{self.as_subclass(Tensor)!r}"

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[Any, ...]:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)  # Saved files must not name this private class.

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        return self.clone()


def _elements(
    question: Question,
    target: Target,
    mask: Mask | None,
    asked: str,
    unknown: list[str] | None,
    lost: str | None = None,
) -> Elements:
    """`unknown` is None for a local answer."""
    shape = question.shape(target)
    dense = torch.zeros((), dtype=torch.bool, device="cpu") if mask is None else torch.from_numpy(np.array(mask[0]))
    result = dense.to(question.held.metas[target.slots[0]].device).expand(shape).contiguous().as_subclass(Elements)
    result.unknown, result.local = unknown or [], unknown is None
    result._site, result._lost = target.label, lost
    result.description = f"{asked} ({_kind(result)})"
    return result


def _kind(elements: Elements) -> str:
    if elements._lost:
        return f"may miss what passes through {elements._lost}"
    if elements.local:
        return "local: nonzero gradients at these values"
    return (
        f"an upper bound, as there is no exact rule for {', '.join(elements.unknown)}" if elements.unknown else "exact"
    )


def spelled(index: Index) -> str:
    def part(item: Index) -> str:
        if isinstance(item, slice):
            ends = ["" if end is None else str(end) for end in (item.start, item.stop)]
            return ":".join([*ends, *([str(item.step)] if item.step else [])])
        return "..." if item is ... else "<tensor>" if isinstance(item, (Tensor, np.ndarray)) else str(item)

    return "" if index is None else f"[{', '.join(map(part, index if isinstance(index, tuple) else [index]))}]"


class Dependencies(Tabular):
    """What `gs.dependencies` gives. Index it with a site for that site's mask. It prints as a table of the inputs."""

    def __init__(self, question: Question, of: Target, index: Index, local: bool) -> None:
        self._question, self._of, self._local = question, of, local
        self._seed, self._subject = question.mask(of, index), of.label + spelled(index)
        self._masks: dict[Analysis, Masks] = {}

    __iter__ = None

    def __getitem__(self, site: Site) -> Elements:
        with asking("gs.dependencies"):
            return self._at(self._question.target(site))

    def _at(self, target: Target) -> Elements:
        question, asked = self._question, f"The elements of {target.label} that can affect {self._subject}"
        if self._local:
            return _elements(question, target, local_dependencies(question, target, self._of, self._seed), asked, None)
        value = question.value(target)
        analysis = question.analysis(value)
        if analysis not in self._masks:
            seeds = {question.value(self._of): self._seed} if self._seed.any() else {}
            self._masks[analysis] = analysis.backward(seeds, lambda source: source.step is not None)
        masks, reached = self._masks[analysis], analysis.downstream([value])
        unknown, lost = question.bounds(analysis, reached, masks), question.lost_number(analysis, reached)
        return _elements(question, target, masks.get(value), asked, unknown, lost)

    def _inputs(self) -> dict[str, Elements]:
        """The mask of each tensor among the arguments that is not fixed."""
        question, node = self._question, self._question.tape.arguments
        found = {}
        with asking("gs.dependencies"):
            for ref, name in sorted(question.sites.argument_leaves.items()):
                meta = question.held.metas[node.outputs[ref]]
                is_fit = meta.shape is not None and (meta.dtype.is_floating_point or not self._local)
                if is_fit and node.outputs[ref] not in question.fixed:
                    found[name] = self._at(Target(node, tree.path_of(node.result, ref), name))
        return found

    @property
    def unknown(self) -> list[str]:
        """The ops between the inputs and the selection that have no exact rule."""
        return list(dict.fromkeys(name for mask in self._inputs().values() for name in mask.unknown))

    @property
    def exact(self) -> bool:
        return not self._local and all(mask.exact for mask in self._inputs().values())

    def _tables(self) -> list[Table]:
        inputs, rows = self._inputs(), []
        for name, mask in inputs.items():
            count, box = int(mask.sum()), mask.box
            share = percent(count / max(1, mask.numel()))
            rows.append([name, str(tuple(mask.shape)), f"{count:,}", share, "" if box is None else spelled(box)])
        caption = " ".join(dict.fromkeys(f"Answer: {_kind(mask)}." for mask in inputs.values()))
        return [
            Table(f"What can affect {self._subject}", ("Input", "Shape", ">Elements", ">Share", "Box"), rows, caption)
        ]


def dependencies(
    run: Run,
    index: Index,
    *,
    of: Site = "output",
    fixed: Site = (),
    local: bool = False,
    max_elements: int = MAX_ELEMENTS,
) -> Dependencies:
    """Which elements can affect `of[index]`. Index the result with a site to get a Boolean mask of that site's shape.

    The answer holds for any finite inputs, weights and random draws, along the recorded control flow. Buffers and
    literals are constants, so their zeros and masks cut dependence.

    Args:
        run: From `gs.trace` or `rerun`.
        index: As in `value[index]`, batch dimension included.
        of: A site that is one tensor.
        fixed: Inputs to take as constants, such as a padding mask.
        local: Mark the nonzero gradients at the recorded values instead. That misses what saturates or is masked now.
        max_elements: Refuse a run with a larger tensor than this.

    Example:
        >>> run = gs.trace(torch.matmul, (torch.zeros(2, 3), torch.zeros(3, 2)))
        >>> gs.dependencies(run, (0, 1))[1].index_list
        [(0, 1), (1, 1), (2, 1)]
    """
    question = Question("gs.dependencies", run, fixed, max_elements)
    with asking("gs.dependencies"):
        result = Dependencies(question, question.target(of), index, local)
        question.analysis()  # A call that cannot be followed raises now.
    return result


def influence(
    run: Run,
    index: Index,
    *,
    site: Site,
    of: Site = "output",
    fixed: Site = (),
    local: bool = False,
    max_elements: int = MAX_ELEMENTS,
) -> Elements:
    """Which elements of `of` can be affected by `site[index]`, as a Boolean mask. See `gs.dependencies`.

    Example:
        >>> run = gs.trace(lambda x: x.cumsum(0), torch.zeros(3))
        >>> gs.influence(run, 1, site=0).tolist()
        [False, True, True]
    """
    question = Question("gs.influence", run, fixed, max_elements)
    with asking("gs.influence"):
        source, target = question.target(site), question.target(of)
        seed = question.mask(source, index)
        asked = f"The elements of {target.label} that {source.label}{spelled(index)} can affect"
        if local:
            return _elements(question, target, local_influence(question, source, target, seed), asked, None)
        start, end = question.value(source), question.value(target)
        analysis = question.analysis(start)
        masks = analysis.forward({start: seed} if seed.any() else {})
        unknown = question.bounds(analysis, masks, analysis.upstream([end]))
        return _elements(question, target, masks.get(end), asked, unknown, question.lost_number(analysis, masks))
