"""`split`: cut a call in two."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from graphsurgeon._base import tree
from graphsurgeon._base.tree import Tree
from graphsurgeon._errors import GraphSurgeonError, require_callable
from graphsurgeon._guards.reach import Private
from graphsurgeon._rewrite.cut import Cut
from graphsurgeon._rewrite.runtime.dry_run import DryRun, Unrecordable, dry_run
from graphsurgeon._rewrite.runtime.engine import MAX_VARIANTS, Engine
from graphsurgeon._rewrite.runtime.module import Rewritten, signature_of
from graphsurgeon._rewrite.runtime.variant import Code, RewriteReport
from graphsurgeon._tape.changes import Change
from graphsurgeon._tape.grammar import Site, listed
from graphsurgeon._tape.sites import Target

Shapes = dict[str, tuple[int, ...]]


def split(
    fn: Callable[..., Tree], args: tuple[Any, ...] | Tensor, kwargs: Mapping[str, Any] | None = None, *, at: Site
) -> tuple[nn.Module, nn.Module]:
    """Two modules, `front` and `back`, such that `back(front(*args))` is `fn(*args)`. Both share `fn`'s parameters.

    `front` computes the sites in `at` and what they depend on, and returns a dict of every tensor that crosses the cut.
    `back` takes such a dict at any batch size, without `front` having run: it traces on a stand-in for the example.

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
    examples = _Examples()
    front, back = _Front(fn, at, examples), _Back(fn, at, examples)
    try:
        examples.add(Cut(front.trace(args, dict(kwargs or {}), False), at).shapes, args, dict(kwargs or {}))
    except Unrecordable as reason:
        raise GraphSurgeonError(f"gs.split needs a graph of this call, and {reason}. Split a part of it.") from None
    features = inspect.Signature([inspect.Parameter("features", inspect.Parameter.POSITIONAL_OR_KEYWORD)])
    return Rewritten(front, signature_of(fn)), Rewritten(back, features)


class _Examples(Private):
    """Arguments that are known to give features of some shapes. The user's own example comes first and stays."""

    def __init__(self) -> None:
        self.known: OrderedDict[Any, tuple[Shapes, Any, list[Tensor]]] = OrderedDict()

    def add(self, shapes: Shapes, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        template, tensors = tree.flatten((args, kwargs))
        copies = [tensor.detach().clone().requires_grad_(tensor.requires_grad) for tensor in tensors]
        self.known.setdefault(frozenset(shapes.items()), (shapes, template, copies))
        if len(self.known) > MAX_VARIANTS:
            del self.known[list(self.known)[1]]

    def stand_ins(self, wanted: Shapes) -> Iterator[tuple[Any, dict[str, Any]]]:
        """Guesses at arguments that give features of the `wanted` shapes, the likeliest first."""
        for shapes, template, tensors in sorted(self.known.values(), key=lambda known: known[0] != wanted):
            if shapes.keys() != wanted.keys() or any(len(shapes[key]) != len(wanted[key]) for key in shapes):
                continue
            sizes = {a: b for key in shapes for a, b in zip(shapes[key], wanted[key], strict=True) if a != b}
            for dims in ((0,), (1,), range(8)) if sizes else ((),):
                yield tree.build(template, [_resized(tensor, dims, sizes) for tensor in tensors])


def _outline(arguments: Tree) -> object:
    template, tensors = tree.flatten(arguments)
    return tree.frozen(template), [tensor.shape for tensor in tensors]


def _resized(tensor: Tensor, dims: Sequence[int], sizes: dict[int, int]) -> Tensor:
    resized = tensor.detach()
    for dim, size in enumerate(tensor.shape):
        if dim in dims and size in sizes:
            resized = resized.index_select(dim, torch.arange(sizes[size], device=tensor.device) % size)
    return resized.requires_grad_(tensor.requires_grad)


class _Half(Engine):
    """What the two engines of `gs.split` share: the sites of the cut, and example calls to trace."""

    name = "gs.split"
    needs_graph, stands_in = True, False

    def __init__(self, fn: Callable[..., Tree], at: Site, examples: _Examples) -> None:
        super().__init__(fn)
        self._at, self._examples = at, examples

    def convert(self, convert: Callable[[Tensor], Tensor]) -> None:
        super().convert(convert)
        for _, _, tensors in self._examples.known.values():
            tensors[:] = [convert(tensor.detach()).requires_grad_(tensor.requires_grad) for tensor in tensors]

    def _stand_in_run(self, shapes: Shapes) -> tuple[DryRun, Any, dict[str, Any]] | None:
        for args, kwargs in self._examples.stand_ins(shapes):
            try:
                dry = dry_run(self.fn, self.fn, (), args, kwargs)
            except Unrecordable:
                raise
            except (RuntimeError, ValueError, IndexError, AssertionError):
                continue  # A wrong guess at which dimension is the batch.
            if Cut(dry, self._at).shapes == shapes:
                return dry, args, kwargs
        return None


class _Front(_Half):
    """The engine that computes the tensors that cross the cut, from the call's arguments."""

    def compile(self, dry: DryRun, report: RewriteReport) -> Code:
        cut = Cut(dry, self._at)
        args, kwargs = tree.build(dry.tape.arguments.result, dry.arguments)
        # `back` sees the features, and not the branches, sizes and Python values that led to them.
        guess = next(self._examples.stand_ins(cut.shapes), None)
        may_differ = cut.branches or (guess is not None and _outline(guess) != _outline((args, kwargs)))
        other = self._stand_in_run(cut.shapes) if may_differ else None
        if other is not None and Cut(other[0], self._at).back_code() != cut.back_code():
            what = f"read at {dry.tape.locate(cut.branches[0])}" if cut.branches else "such as a size or an argument"
            raise GraphSurgeonError(
                f"A Python value {what} decides what happens after the cut, and for this input it differs from the "
                "example's, which `back` cannot tell from the features. Split again with this input, or cut earlier."
            )
        self._examples.add(cut.shapes, args, kwargs)
        report.changed += [f"`{key}` crosses the cut" for key in cut.shapes]
        return cut.front(report)


class _Back(_Half):
    """The engine that computes the call's result, from the tensors that cross the cut."""

    def arguments(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any], object]:
        (features,) = given if len(given := (*args, *kwargs.values())) == 1 else (None,)
        if not isinstance(features, Mapping) or not all(isinstance(value, Tensor) for value in features.values()):
            raise GraphSurgeonError(f"`back` takes one dict of tensors, as `front` returns it, with {self._keys()}.")
        keys = tuple(sorted(features))
        # A view each, so that one tensor under two keys is still two inputs.
        values = [features[key] for key in keys]
        values = [
            value[...] if any(value is other for other in values[:i]) else value for i, value in enumerate(values)
        ]
        return (dict(zip(keys, values, strict=True)),), {}, keys

    def _keys(self) -> str:
        return "the keys " + listed(list(next(iter(self._examples.known.values()))[0]))

    def trace(self, args: tuple[Any, ...], kwargs: dict[str, Any], after_failure: bool) -> DryRun:
        (features,) = args
        shapes = {key: tuple(value.shape) for key, value in features.items()}
        if (found := self._stand_in_run(shapes)) is None:
            example = next(iter(self._examples.known.values()))[0]
            raise GraphSurgeonError(
                f"`back` got features of the shapes {shapes}, and the example's are {example}. Pass the same keys; "
                "if more than the batch size differs, call `front` once on such an input."
            )
        dry, args, kwargs = found
        if not after_failure:
            return dry
        # The code after the cut branches on these values, so trace it on them rather than on the stand-in's.
        changes: dict[Any, tuple[Change, ...]] = {}
        for key, slot in Cut(dry, self._at).crossing.items():
            node = dry.tape.nodes[dry.tape.producers[slot]]
            path = tree.path_of(node.result, slot - node.outputs.start)
            change = Change(Target(node, path, key), features[key].detach(), dry.tape)
            changes[dry.tape.place(node)] = (*changes.get(dry.tape.place(node), ()), change)
        return dry_run(self.fn, self.fn, (), args, kwargs, changes)

    def compile(self, dry: DryRun, report: RewriteReport) -> Code:
        return Cut(dry, self._at).back(report)
