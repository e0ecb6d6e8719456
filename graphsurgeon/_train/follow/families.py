"""Making forms of a stretch's ops, once the same ops have been seen at other sizes."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._base._torch.wrappers import without_saved_hooks
from graphsurgeon._graphs.kernels.hollow import Hollow, run_kernel
from graphsurgeon._graphs.kernels.sizes.sizing import Sizing, placement_of, sized
from graphsurgeon._graphs.kernels.sizes.symbols import Sizes, Unsized, formula, formula_of, is_symbolic
from graphsurgeon._graphs.kernels.sizes.symints import symbolic
from graphsurgeon._graphs.kernels.strides import exact_copy
from graphsurgeon._train.follow.forms import Form, Key, Layout, Oracle, ranks_in, split, with_numbers
from graphsurgeon._train.follow.paths import Alone, DeferredOp, Like, Path, Paths, needs_values, play
from graphsurgeon._train.follow.shadows import Undrawn
from graphsurgeon._train.follow.stretch import Stretch
from graphsurgeon._train.follow.ways import way_of

_MAX_SIGHTINGS, _MAX_FAILURES, _MAX_FAMILIES = 12, 3, 64
Column = tuple[int, ...]  # What one number has been each time.


@dataclass
class Sightings:
    """The stretches so far that differ only in whole numbers."""

    numbers: list[list[list[int]]] = field(default_factory=list)  # For each, those of each op.
    ends: list[Path] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)  # Why forms could not be made, or not for all symbols.


def settle(paths: Paths, stretch: Stretch) -> None:
    """A stretch ends at a form if it can, unless there are programs for its very sizes. Call it outside the call."""
    if type(stretch.at) is Path and stretch.at.programs:
        return
    has_joined = paths.families and stretch.join(stretch.oracle or Oracle(paths.families, stretch.keys))
    if not (has_joined or stretch.at.ends):
        _note(paths, stretch)


def _note(paths: Paths, stretch: Stretch) -> None:
    seen = paths.sightings.setdefault(stretch.outline(), Sightings())
    if len(seen.numbers) < _MAX_SIGHTINGS and len(seen.failures) < _MAX_FAILURES:
        seen.numbers.append([split(key)[1] for key in stretch.keys])
        seen.ends.append(stretch.at)
        if len(seen.numbers) > 1 and len(paths.families) < _MAX_FAMILIES:
            _add_family(paths, stretch, seen)
    if type(stretch.at) is Path and seen.failures:
        stretch.at.unsized = seen.failures[-1]


def _add_family(paths: Paths, stretch: Stretch, seen: Sightings) -> None:
    symbols = _Symbols()
    family = [symbols.form_of(*each) for each in zip(stretch.ops, stretch.keys, *seen.numbers, strict=True)]
    if not symbols.sizes.count_free():
        return
    stretch.drop_shadows()
    run = _Run(family, symbols.sizes, stretch)
    try:
        run.play()
    except Exception as error:  # Any op may refuse a `SymInt`, in any way.
        seen.failures.append(f"{stretch.ops[run.count].where.source} needs fixed sizes: {str(error).splitlines()[0]}")
        return
    if run.fixing is not None:
        seen.failures.append(
            f"`{way_of(run.fixing.func)[0]}` ({run.fixing.where.source}) takes a size as a plain number"
        )
    if not symbols.sizes.count_free():
        return
    path: Path = paths.root
    for form, key in zip(family, stretch.keys, strict=True):
        path = path.next[key]  # type: ignore[assignment]
        form.gives_out_leaf = path.gives_out_leaf
        form.alone = {split(each)[0]: alone for each, alone in path.next.items() if type(alone) is Alone}
    family[-1].ends = sum([end.ends for end in seen.ends])
    family[-1].needs_history = any([end.needs_history for end in seen.ends])
    paths.families.append(family)
    paths.size += len(family)
    stretch.join(Oracle([family], stretch.keys))


class _Symbols:
    """Numbers that have always been equal get one symbol. That is a guess, which each later call is held to."""

    def __init__(self) -> None:
        self.sizes = Sizes()
        self._known: dict[Hashable, int] = {}

    def form_of(self, op: DeferredOp, key: Key, *seen: list[int]) -> Form:
        columns: list[Column] = list(zip(*seen, strict=True))
        first, start, places, inputs = len(self.sizes.values), 0, [], list[Layout]()

        def number_at(place: int) -> int:
            column = columns[place]
            if len(set(column)) > 1 and column not in self._known:
                self._known[column] = self.sizes.symbol(column[-1])
                places.append(place)
            return self._known[column] if len(set(column)) > 1 else column[0]

        for rank in ranks_in(key):
            shape, strides = [number_at(start + dim) for dim in range(rank)], [0] * rank
            for dim in sorted(range(rank), key=lambda dim: (columns[start + rank + dim][-1], int(shape[dim]))):
                strides[dim] = number_at(start + rank + dim)
                reach = tuple(map(int.__mul__, columns[start + dim], columns[start + rank + dim]))
                self._known.setdefault(reach, shape[dim] * strides[dim])
            inputs.append((tuple(shape), tuple(strides)))
            start += 2 * rank
        arguments = list(map(number_at, range(start, len(columns))))
        return Form(op, key, inputs, arguments, range(first, len(self.sizes.values)), places)


class _Run(dict[int, Tensor]):
    """The ops run once on `Sized` tensors, which shows each form's guards and the layouts of its results."""

    def __init__(self, family: list[Form], sizes: Sizes, stretch: Stretch) -> None:
        self._family, self._sizes, self._stretch = family, sizes, stretch
        self._layouts = [layout for form in family for layout in form.inputs]
        self.count, self._guards, self._free = 0, 0, sizes.count_free()
        self.fixing: DeferredOp | None = None  # The first whose guards hold for only one value of a symbol.

    def __missing__(self, slot: int) -> Tensor:
        """An input is made when it is first read, so that no guard comes before the op that meets its symbols."""
        tensor = self._stretch.inputs[-1 - slot]
        with _torch.without_modes(), torch.inference_mode(False):
            is_copied = tensor.is_inference() or _torch.storage_id(tensor) in self._stretch.written
            own = exact_copy(tensor.detach()) if is_copied else tensor.detach()
            self[slot] = sized(own, *self._layouts[-1 - slot]).requires_grad_(tensor.requires_grad)
        return self[slot]

    def play(self) -> None:
        ops = [with_numbers(form.op, list(map(symbolic, form.arguments))) for form in self._family]
        run = run_kernel if needs_values(ops, self._stretch.inputs) else Hollow()
        threads = torch.autograd.set_multithreading_enabled
        with _torch.without_modes(), without_saved_hooks(), threads(False), Undrawn(), Sizing(run):
            play(ops, self, (), self._after)

    def _after(self, op: DeferredOp) -> None:
        form, likes = self._family[self.count], [item for item in op.items if type(item) is Like]
        if self.fixing is None and self._sizes.count_free() < self._free:
            self.fixing = op
        layouts = [placement_of(self[slot])[:2] for slot in op.made]
        if not all(map(_agrees, likes, layouts)):
            raise Unsized("it lays out its result in another way")
        if guards := list(itertools.islice(self._sizes.guards, self._guards, None)):
            form.guards, self._guards = formula_of(" and ".join(guards)), len(self._sizes.guards)
        form.layouts = formula(layouts) if is_symbolic(layouts) else None
        self.count += 1


def _agrees(like: Like, layout: Sequence[Sequence[int]]) -> bool:
    strides = zip(like.shape, like.strides, layout[1], strict=False)
    return like.shape == tuple(map(int, layout[0])) and all([n < 2 or a == int(b) for n, a, b in strides])
