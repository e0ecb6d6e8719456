"""Running kernels on real tensors, while autograd and composite ops see formulas for their sizes."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._base._torch import wrappers
from graphsurgeon._base._torch.python_kernels import python_kernels
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.facts import FACTS, Facts, decomposed, decomposes
from graphsurgeon._graphs.kernels.graph import outputs_of, places_of
from graphsurgeon._graphs.kernels.hollow import Run, run_kernel
from graphsurgeon._graphs.kernels.sizes.shapes import SHAPES, Arguments, Shape, pointwise, reshaped
from graphsurgeon._graphs.kernels.sizes.symbols import Unsized, equal, is_symbolic, settled
from graphsurgeon._graphs.kernels.sizes.symints import SYM_TYPES, symbolic
from graphsurgeon._graphs.kernels.strides import Placement

_META = torch.device("meta")
_NO_RULE = "has no rule for its sizes"
_PLACE = "_graphsurgeon_placement"  # The attribute of a real tensor whose sizes are formulas.


class Sized(Tensor):
    """Its sizes are `SymInt`s. Native code that would take them as plain numbers raises, or makes a guard."""

    elements: Tensor
    __torch_function__ = _torch.no_torch_function

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Tree:  # type: ignore[override]
        return on_elements(call_sized, FACTS.of(op), args, kwargs or {})


class Sizing(_torch.KernelMode):
    """It also meets the kernels that take no `Sized`, but a size."""

    def __init__(self, run: Run) -> None:
        self._run = functools.partial(call_sized, run=run)

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Tree:
        facts = FACTS.of(op)
        if facts.composite and decomposes(facts, args):
            return decomposed(self, op, args, kwargs or {})
        return on_elements(self._run, facts, args, kwargs or {})


def elements_of(tensor: Tensor) -> Tensor:
    return tensor.elements if type(tensor) is Sized else tensor


def formulas_of(tensor: Tensor) -> Placement | None:
    return vars(elements_of(tensor)).get(_PLACE)


def placement_of(tensor: Tensor) -> Placement:
    return formulas_of(tensor) or Placement(tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


def sized(tensor: Tensor, shape: Shape, strides: Sequence[int]) -> Tensor:
    """What stands for a tensor that has no history, and that nobody else holds."""
    _note(tensor, Placement(shape, strides, int(tensor.storage_offset())))
    return _wrapped(tensor, {})


def on_elements(run: Run, facts: Facts, args: Sequence[Any], kwargs: dict[str, Any]) -> Tree:
    """`run` gets real tensors and our formulas, and is to reach `call_sized`."""
    given: dict[int, Tensor] = {}
    args, kwargs = _opened(tuple(args), given), {name: _opened(value, given) for name, value in kwargs.items()}
    result = run(facts, args, kwargs)
    if facts.reshapes and id(result) in given:
        wrappers.move(given[id(result)], *_for_torch(placement_of(result)))
    return _wrapped(result, given)


def _opened(value: Any, given: dict[int, Tensor]) -> Any:
    if type(value) is Sized:
        given[id(value.elements)] = value
        return value.elements
    if type(value) is list or type(value) is tuple:
        return type(value)([_opened(item, given) for item in value])
    return settled(value.node.value) if type(value) in SYM_TYPES else value


def _wrapped(result: Tree, given: dict[int, Tensor]) -> Tree:
    if type(result) is list or type(result) is tuple:
        return type(result)([_wrapped(item, given) for item in result])
    if not isinstance(result, Tensor) or id(result) in given or (place := formulas_of(result)) is None:
        return given.get(id(result), result)
    tensor = wrappers.placed(Sized, result, *_for_torch(place))
    tensor.elements = result
    return tensor


def _for_torch(place: Placement) -> tuple[list[Any], list[Any], Any]:
    return list(map(symbolic, place.shape)), list(map(symbolic, place.strides)), symbolic(place.offset)


def call_sized(facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any], run: Run = run_kernel) -> Tree:
    """Run a kernel, and note on each result where it lies at any sizes."""
    given = (*args, *kwargs.values())
    tensors = outputs_of(given, ())
    if not (any(map(formulas_of, tensors)) or is_symbolic(given)):
        return run(facts, args, kwargs)
    if not all(map(_torch.is_dense, tensors)):
        raise Unsized(f"`{facts.name}` takes a tensor that is not dense")
    result = run(facts, args, kwargs)
    try:
        _note_results(facts, args, kwargs, list(result) if type(result) in (tuple, list) else [result])
    except Unsized as reason:
        raise Unsized(f"`{facts.name}` {reason}") from None
    return result


def _named(facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    places = places_of(facts).items()
    return Arguments({name: _described(args[i] if i < len(args) else kwargs.get(name, x)) for name, (i, x) in places})


def _described(value: Any) -> Any:
    if type(value) is list or type(value) is tuple:
        return list(map(_described, value))
    return placement_of(value) if isinstance(value, Tensor) else value


def _note_results(facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any], results: list[Any]) -> None:
    name, named, given = facts.name, _named(facts, args, kwargs), outputs_of((*args, *kwargs.values()), ())
    if name == "is_same_size":
        list(map(equal, *[tensor.shape for tensor in named.tensors]))
    elif name in ("_local_scalar_dense", "_fused_sdp_choice"):
        return
    elif name in ("size", "stride", "numel"):
        raise Unsized("is asked for as plain numbers")
    elif name in ("empty_strided", "new_empty_strided"):
        _note(results[0], Placement(named["size"], named["stride"], 0))
    elif name in ("view", "_unsafe_view") and named["size"] is not None:
        _note(results[0], reshaped(named.first, named["size"]))
    elif facts.view or (facts.reshapes and name not in ("set", "resize", "resize_as")):  # Those change the memory.
        if results[0] is given[0] and formulas_of(given[0]) is None:
            raise Unsized("gives a tensor other sizes in place")
        for tensor, place in zip(results, _on_meta(facts, args, kwargs), strict=True):
            _note(tensor, place)
    else:
        takes_mask = any([tensor.dtype in (torch.bool, torch.uint8) for tensor in given[1:]])
        is_resized = facts.reshapes or any([place[0] for place in facts.writes])  # As an `out` may be.
        if is_resized or facts.custom or facts.gives_number or (facts.dynamic and (takes_mask or name != "index")):
            raise Unsized(_NO_RULE)
        rule = pointwise if facts.pointwise else SHAPES.get(name)
        shapes = rule(named) if rule else [place and place.shape for place in _on_meta(facts, args, kwargs)]
        for i, tensor in enumerate(results):
            if tensor is not None and not any([tensor is other for other in given]):
                _note(tensor, _packed(tensor, shapes[min(i, len(shapes) - 1)]))


def _on_meta(facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[Any]:
    """Where PyTorch's meta kernel puts each result. Whatever it checks of the sizes becomes a guard."""

    def stand_in(value: Any) -> Any:
        if type(value) is list or type(value) is tuple:
            return list(map(stand_in, value))
        if not isinstance(value, Tensor):
            return _META if type(value) is torch.device else symbolic(value)
        shape, strides, offset = _for_torch(placement_of(value))
        if facts.view or facts.reshapes:
            return torch.empty(0, dtype=value.dtype, device=_META).as_strided(shape, strides, offset)
        return torch.empty(shape, dtype=value.dtype, device=_META)  # Comparing its strides would only add guards.

    def placement(result: Tensor) -> Placement:
        return Placement(*_opened((tuple(result.shape), result.stride(), result.storage_offset()), {}))

    op = getattr(torch.ops.aten, facts.name) if facts.reshapes else facts.op
    try:
        with _torch.without_modes(), python_kernels():
            result = op(*stand_in(args), **{name: stand_in(value) for name, value in kwargs.items()})
        return [t if t is None else placement(t) for t in (result if type(result) in (tuple, list) else [result])]
    except Exception as error:  # It may refuse a `SymInt` in any way.
        raise Unsized(_NO_RULE) from error


def _packed(tensor: Tensor, shape: Shape | None) -> Placement:
    """Where a new tensor lies. The order of its dimensions in memory is the same at all sizes above one."""
    if shape is None or len(shape) != tensor.ndim:
        raise Unsized("gives another shape than its rule")
    strides, reach, reaches = list(tensor.stride()), 1, {1: 1}
    for dim in sorted(range(len(shape)), key=lambda dim: (strides[dim], tensor.shape[dim])):
        if tensor.shape[dim] > 1:
            strides[dim], reach = reach, reach * shape[dim]
            reaches[int(reach)] = reach
        else:
            strides[dim] = reaches.get(strides[dim], strides[dim])
    return Placement(shape, strides, 0)


def _note(tensor: Tensor, place: Placement) -> None:
    shape = tuple(map(settled, place.shape))
    if tuple(map(int, shape)) != tensor.shape or (tensor.numel() and int(place.offset) != tensor.storage_offset()):
        raise Unsized("gives another shape than its rule")
    strides = []
    for size, stride, real in zip(shape, place.strides, tensor.stride(), strict=True):
        if int(stride) != real and int(size) > 1 and tensor.numel():
            raise Unsized("gives other strides than its rule")
        strides.append(stride if int(stride) == real else real)
    place = Placement(shape, tuple(strides), place.offset)
    if is_symbolic(place) or _PLACE in vars(tensor):
        vars(tensor)[_PLACE] = place
