"""`assert_causal` and `assert_batch_independent`."""

import itertools
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from graphsurgeon._ask.dependence.queries import spelled
from graphsurgeon._ask.dependence.question import MAX_ELEMENTS, Question, asking
from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._graphs.elements.analysis import Masks
from graphsurgeon._graphs.elements.relations import Mask, along, bit_sets
from graphsurgeon._graphs.elements.rules.table import is_masking
from graphsurgeon._graphs.kernels.graph import RENAME, Step
from graphsurgeon._graphs.tape.grammar import Site
from graphsurgeon._graphs.tape.sites import Target
from graphsurgeon._runs.run.run import Run

_Keys = NDArray[np.intp]  # Each stands for a set of positions, which is built only when its chunk comes.

_MASK_BYTES = 2**26  # Questions are asked in chunks whose masks take about this much, or one at a time.


def assert_causal(
    run: Run,
    site: Site = 0,
    *,
    dim: int,
    of: Site = "output",
    out_dim: int | None = None,
    fixed: Site = (),
    max_elements: int = MAX_ELEMENTS,
) -> None:
    """Raise `AssertionError` if a position of `site` along `dim` can affect an earlier position of `of`.

    The message names a leaking pair, and the layer and line where they first meet. `out_dim` is the dimension of `of`
    that holds the positions, by default the same. See `gs.dependencies` for the other options.

    Example:
        >>> gs.assert_causal(gs.trace(lambda x: x.cumsum(1), torch.zeros(2, 3)), dim=1)
    """
    with asking("gs.assert_causal"):
        search = _LeakSearch(Question("gs.assert_causal", run, fixed, max_elements), site, of, dim, out_dim)
        search.check(np.arange(search.count), lambda first: np.arange(search.count) >= first[:, None], "is not causal")


def assert_batch_independent(
    run: Run,
    site: Site = 0,
    *,
    of: Site = "output",
    dim: int = 0,
    out_dim: int | None = None,
    fixed: Site = (),
    max_elements: int = MAX_ELEMENTS,
) -> None:
    """Raise `AssertionError` if one sample of `site` can affect another sample of `of`. See `gs.assert_causal`.

    Example:
        >>> gs.assert_batch_independent(gs.trace(torch.nn.LayerNorm(3), torch.zeros(2, 3)))
    """
    with asking("gs.assert_batch_independent"):
        search = _LeakSearch(Question("gs.assert_batch_independent", run, fixed, max_elements), site, of, dim, out_dim)
        sets = bit_sets(search.count)
        search.check(np.arange(len(sets)), sets.__getitem__, "mixes samples")


class _LeakSearch:
    """Looks for a set of positions whose influence leaves it."""

    def __init__(self, question: Question, site: Site, of: Site, dim: int, out_dim: int | None) -> None:
        self._question, self._source, self._target = question, question.target(site), question.target(of)
        self._dim = self._checked(self._source, dim, "dim")
        self._out_dim = self._checked(self._target, self._dim if out_dim is None else out_dim, "out_dim")
        self.count, other = question.shape(self._source)[self._dim], question.shape(self._target)[self._out_dim]
        if self.count != other or self.count < 2:
            advice = (
                "Trace an input with two or more."
                if self.count == other
                else "Set `dim=` and `out_dim=`, or use gs.dependencies."
            )
            raise GraphSurgeonError(
                f"{question.caller} has no positions to compare: `{self._source.label}` has {self.count} along "
                f"dimension {self._dim}, and `{self._target.label}` has {other} along {self._out_dim}. {advice}"
            )
        self._start, self._end = question.value(self._source), question.value(self._target)
        self._analysis = question.analysis(self._start)

    def _checked(self, target: Target, dim: int, name: str) -> int:
        shape = self._question.shape(target)
        if not isinstance(dim, int) or not -len(shape) <= dim < len(shape):
            raise GraphSurgeonError(f"`{target.label}` has shape {shape}, and so no dimension {dim!r}. Set `{name}=`.")
        return dim % len(shape)

    def _spread(self, sets: Mask) -> tuple[Masks, Mask]:
        """From each set of input positions: all masks, and the output positions that it reaches."""
        masks = self._analysis.forward({self._start: along(sets, self._dim, self._start.ndim)})
        if (mask := masks.get(self._end)) is None:
            return masks, np.zeros_like(sets)
        reached = np.moveaxis(mask, self._out_dim + 1, 1)
        return masks, np.broadcast_to(reached.reshape(*reached.shape[:2], -1).any(2), sets.shape)

    def _chunks(self, keys: _Keys, sets_for: Callable[[_Keys], Mask]) -> Iterator[tuple[Mask, Mask]]:
        done, size = 0, 2
        keys = np.roll(keys, -(len(keys) // 2))  # The first and last sets are trivial, and say little about memory.
        while done < len(keys):
            sets = sets_for(keys[done : done + size])
            masks, reached = self._spread(sets)
            yield sets, reached
            each = sum(mask.nbytes for mask in {id(mask): mask for mask in masks.values()}.values()) / len(sets)
            done, size = done + size, max(1, int(_MASK_BYTES / each))

    def check(self, keys: _Keys, sets_for: Callable[[_Keys], Mask], verdict: str) -> None:
        for sets, reached in self._chunks(keys, sets_for):
            if (leaks := np.argwhere(reached & ~sets)).size:
                row, late = leaks[0]
                raise AssertionError(f"The call {verdict}: {self._explain(sets[row], int(late))}")
        self._question.lost_number(self._analysis, self._analysis.downstream([self._start]))

    def _only(self, position: int) -> Mask:
        return (np.arange(self.count) == position)[None]

    def _behind(self, position: int) -> Masks:
        return self._analysis.backward({self._end: along(self._only(position), self._out_dim, self._end.ndim)})

    def _explain(self, suspects: Mask, victim: int) -> str:
        question, behind = self._question, self._behind(victim)
        seen = np.moveaxis(behind[self._start][0], self._dim, 0)
        culprit = int(np.argmax(seen.reshape(len(seen), -1).any(1) & suspects))
        ahead = self._spread(self._only(culprit))[0]
        path = {value: ahead[value] & behind[value] for value in ahead if value in behind}
        # They meet where the victim's own input joins the path. If it never does, some step moved the culprit's.
        own = self._spread(self._only(victim))[0]
        steps = [step for step in self._analysis.graph.steps if step.name != RENAME]
        crossed = [(step, v) for step in steps for v in step.outputs if v in path and path[v].any()]
        meetings = (step for step, v in crossed if v in own and (path[v] & own[v]).any())
        moves = (
            s for s, v in crossed for u in s.inputs if u in path and u.shape == v.shape and (path[u] ^ path[v]).any()
        )
        step = next(itertools.chain(meetings, moves, (step for step, _ in reversed(crossed))), self._end.step)
        assert step is not None
        text = (
            f"{self._source.label}{_position(self._dim, culprit)} can affect "
            f"{self._target.label}{_position(self._out_dim, victim)}. They first meet in {question.name(step)}."
        )
        if unknown := question.bounds(self._analysis, path, path):
            text += f" This is only an upper bound, as there is no exact rule for {', '.join(unknown)}."
        elif any(self._has_finite_mask(step) for step, _ in crossed):
            text += " A large finite number masks here, which larger scores would overcome. Use -inf or finfo.min."
        elif len(question.tape.arguments.outputs) > 1 + len(question.fixed):
            text += " If another input is a mask or an index that prevents this, name it in `fixed=`."
        return text

    def _has_finite_mask(self, step: Step) -> bool:
        known, operands = self._analysis.known, [v for v in step.args if isinstance(v, float) or v in step.inputs]
        return any(
            known.where(each, lambda t: (t.real.float() <= -1e4) & ~is_masking(t)) is not None for each in operands
        )


def _position(dim: int, position: int) -> str:
    return spelled((*[slice(None)] * dim, position))
