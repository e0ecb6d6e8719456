"""`split`: cut a call in two. Both halves follow the user's code up to the cut."""

import functools
import inspect
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from graphsurgeon._base import tree
from graphsurgeon._base.errors import GraphSurgeonError, require_callable
from graphsurgeon._base.tree import Tree
from graphsurgeon._edit.edits.stopping import Done
from graphsurgeon._graphs.tape.grammar import Site, listed
from graphsurgeon._train.rewrite.cut import Shapes
from graphsurgeon._train.rewrite.prefix import Cutter, Prefix, stop
from graphsurgeon._train.rewrite.runtime.engine import Engine, RewriteReport
from graphsurgeon._train.rewrite.runtime.follower import with_graphs
from graphsurgeon._train.rewrite.runtime.module import Rewritten, signature_of
from graphsurgeon._train.rewrite.undone import Arguments, Example

_MAX_EXAMPLES = 16
_WRONG_GUESS = RuntimeError, ValueError, IndexError, AssertionError  # At which dimension is the batch.


def split(
    fn: Callable[..., Tree], args: tuple[Any, ...] | Tensor, kwargs: Mapping[str, Any] | None = None, *, at: Site
) -> tuple[Rewritten, Rewritten]:
    """Two modules, `front` and `back`, such that `back(front(*args))` is `fn(*args)`. Both share `fn`'s parameters.

    `front` computes the sites in `at` and what they depend on, and returns a dict of every tensor that crosses the cut.
    `back` takes such a dict at any batch size, without `front` having run. It calls `fn` on a stand-in for the example,
    and computes nothing that `front` does.

    Example:
        >>> net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 2))
        >>> front, back = gs.split(net, torch.randn(3, 4), at="1")
        >>> list(front(torch.randn(3, 4))), back({"1": torch.randn(5, 8)}).shape
        (['1'], torch.Size([5, 2]))
    """
    require_callable("gs.split", fn)
    args = (args,) if isinstance(args, Tensor) else args
    if not isinstance(args, tuple):
        raise GraphSurgeonError(f"gs.split takes a tuple of example arguments, and got a {type(args).__name__}.")
    examples, given = SplitExamples(), (args, dict(kwargs or {}))
    front, back = FrontEngine(fn, at, examples), BackEngine(fn, at, examples)
    examples.cutter = Cutter(fn, at, given)
    examples.add(examples.cutter.survey(given).cut.shapes, given)
    features = inspect.Signature([inspect.Parameter("features", inspect.Parameter.POSITIONAL_OR_KEYWORD)])
    return Rewritten(front, signature_of(fn)), Rewritten(back, features)


class SplitExamples:
    """Arguments that are known to give features of some shapes. The user's own example comes first and stays."""

    cutter: Cutter | None = None

    def __init__(self) -> None:
        self.known: OrderedDict[Any, tuple[Shapes, Any, list[Tensor]]] = OrderedDict()

    def __getstate__(self) -> dict[str, Any]:
        return {"known": self.known}

    def add(self, shapes: Shapes, given: Arguments) -> None:
        if (key := frozenset(shapes.items())) not in self.known:
            template, tensors = tree.flatten(given)
            self.known[key] = shapes, template, [t.detach().clone().requires_grad_(t.requires_grad) for t in tensors]
        if len(self.known) > _MAX_EXAMPLES:
            del self.known[list(self.known)[1]]

    def stand_ins(self, wanted: Shapes) -> Iterator[Arguments]:
        """Guesses at arguments that give features of the `wanted` shapes, the likeliest first."""
        for shapes, template, tensors in sorted(self.known.values(), key=lambda known: known[0] != wanted):
            if shapes.keys() != wanted.keys() or any(len(shapes[key]) != len(wanted[key]) for key in shapes):
                continue
            sizes = {a: b for key in shapes for a, b in zip(shapes[key], wanted[key], strict=True) if a != b}
            for dims in ((0,), (1,), range(8)) if sizes else ((),):
                yield tree.build(template, [_resized(tensor, dims, sizes) for tensor in tensors])


def _outline(arguments: Tree) -> Hashable:
    template, tensors = tree.flatten(arguments)
    return tree.frozen(template), *[tensor.shape for tensor in tensors]


def _resized(tensor: Tensor, dims: Sequence[int], sizes: dict[int, int]) -> Tensor:
    resized = tensor.detach()
    for dim, size in enumerate(tensor.shape):
        if dim in dims and size in sizes:
            resized = resized.index_select(dim, torch.arange(sizes[size], device=tensor.device) % size)
    return resized.requires_grad_(tensor.requires_grad)


class _Half(Engine):
    """What the two engines of `gs.split` share: the sites of the cut, and example calls."""

    name = "gs.split"
    stored = ("_at", "_examples")
    changes_graph, stands_in = True, False

    def __init__(self, fn: Callable[..., Tree], at: Site, examples: SplitExamples) -> None:
        super().__init__(fn)
        self._at, self._examples = at, examples

    def convert(self, convert: Callable[[Tensor], Tensor]) -> None:
        for _, _, tensors in self._examples.known.values():
            tensors[:] = [convert(tensor.detach()).requires_grad_(tensor.requires_grad) for tensor in tensors]

    @property
    def _cutter(self) -> Cutter:
        if self._examples.cutter is None:
            _, template, tensors = next(iter(self._examples.known.values()))
            self._examples.cutter = Cutter(self.fn, self._at, tree.build(template, tensors))
        return self._examples.cutter

    def _report(self, report: RewriteReport, given: Arguments) -> None:
        self.report = report
        if report._original is None:
            report._original = functools.partial(Example(*given).graph, self.fn)

    def _surveyed_stand_in(self, shapes: Shapes) -> tuple[Arguments, Any] | None:
        for given in self._examples.stand_ins(shapes):
            with suppress(*_WRONG_GUESS):
                if (survey := self._cutter.survey(given)).cut.shapes == shapes:
                    return given, survey
        return None


class FrontEngine(_Half):
    """The engine that computes the tensors that cross the cut, from the call's arguments."""

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        with with_graphs(self.name, (args, kwargs)):
            return self._features((args, kwargs))

    def _features(self, given: Arguments) -> dict[str, Tensor]:
        prefix = self._cutter.follow(given, stop)
        if (cut := self._cutter.cut_of(prefix)) is None:
            self._cutter.survey(given)
            cut = self._cutter.cut_of(prefix) or prefix.refuse("takes another course each time that it runs")
        if (seen := (_outline(given), *prefix.answers)) not in cut.checked:
            self._check(cut.shapes, given, prefix)
            cut.checked[seen] = tree.flatten(given)[0]  # The outline holds the ids of its constants.
            self._examples.add(cut.shapes, given)
        self._report(cut.front_report, given)
        return prefix.run_front(cut)

    def _check(self, shapes: Shapes, given: Arguments, prefix: Prefix) -> None:
        """`back` sees the features, and not the branches, sizes and Python values that led to them."""
        guess = next(self._examples.stand_ins(shapes), None)
        if not prefix.answers and (guess is None or _outline(guess) == _outline(given)):
            return
        other = self._surveyed_stand_in(shapes)
        if other is not None and other[1].after_the_cut != self._cutter.survey(given).after_the_cut:
            what = f"from {prefix.unseen[0].partition(')')[0]})" if prefix.answers else "such as a size or an argument"
            raise GraphSurgeonError(
                f"A Python value {what} decides what happens after the cut, and for this input it differs from the "
                "example's, which `back` cannot tell from the features. Split again with this input, or cut earlier."
            )


class BackEngine(_Half):
    """The engine that computes the call's result, from the tensors that cross the cut."""

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        (features,) = given if len(given := (*args, *kwargs.values())) == 1 else (None,)
        example = next(iter(self._examples.known.values()))[0]
        if not isinstance(features, Mapping) or not all(isinstance(value, Tensor) for value in features.values()):
            keys = listed(list(example))
            raise GraphSurgeonError(f"`back` takes one dict of tensors, as `front` returns it, with the keys {keys}.")
        with with_graphs(self.name, features):
            return self._result(features, example)

    def _result(self, features: Mapping[str, Tensor], example: Shapes) -> Tree:
        shapes = {key: tuple(value.shape) for key, value in features.items()}

        def go_on(prefix: Prefix) -> None:
            if (cut := self._cutter.cut_of(prefix)) is None or cut.shapes != shapes:
                raise Done
            self._report(cut.back_report, (prefix.call.args, prefix.call.kwargs))
            prefix.run_back(cut, features)

        if frozenset(shapes.items()) in self._examples.known:
            prefix = self._cutter.follow(next(self._examples.stand_ins(shapes)), go_on)
            if prefix.is_past:
                return prefix.result
        if (found := self._surveyed_stand_in(shapes)) is not None:
            self._examples.add(shapes, found[0])
            if (prefix := self._cutter.follow(found[0], go_on)).is_past:
                return prefix.result
        raise GraphSurgeonError(
            f"`back` got features of the shapes {shapes}, and the example's are {example}. Pass the same keys; "
            "if more than the batch size differs, call `front` once on such an input."
        )
