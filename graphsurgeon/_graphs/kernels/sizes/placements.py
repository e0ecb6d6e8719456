"""Where the result of each view lies, as formulas."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from graphsurgeon._graphs.kernels.sizes.symbols import Unsized, equal, packed_strides
from graphsurgeon._graphs.kernels.strides import Placement


class Arguments(dict[str, Any]):
    """A kernel's, by their names in the schema, with a `Placement` for each tensor. Others are None."""

    def __missing__(self, name: str) -> None:
        return None

    @property
    def first(self) -> Any:
        return next(iter(self.values()))

    @property
    def tensors(self) -> list[Placement]:
        items = (item for value in self.values() for item in (value if type(value) is list else (value,)))
        return [item for item in items if type(item) is Placement]


View = Callable[[Placement, Arguments], Placement | list[Placement]]
VIEWS: dict[str, View] = {}


def _view(names: str) -> Callable[[View], View]:
    def register(rule: View) -> View:
        VIEWS.update(dict.fromkeys(names.split(), rule))
        return rule

    return register


def require(holds: bool) -> None:
    """The kernel has run, so its conditions hold. Asking about them makes guards of them."""
    if not holds:
        raise Unsized("takes sizes that its rule does not expect")


def _picked(x: Placement, dims: Sequence[int]) -> Placement:
    return Placement(tuple(x.shape[dim] for dim in dims), tuple(x.strides[dim] for dim in dims), x.offset)


def _narrowed(x: Placement, dim: int, start: int, length: int, step: int = 1) -> Placement:
    shape, strides = list(x.shape), list(x.strides)
    shape[dim], strides[dim] = length, strides[dim] * step
    return Placement(tuple(shape), tuple(strides), x.offset + start * x.strides[dim])


@_view("alias detach lift_fresh _conj _neg_view")
def _same(x: Placement, a: Arguments) -> Placement:
    return x


@_view("t transpose")
def _transpose(x: Placement, a: Arguments) -> Placement:
    dims, first, second = list(range(len(x.shape))), a.get("dim0", 0), a.get("dim1", -1)
    if dims:
        dims[first], dims[second] = dims[second], dims[first]
    return _picked(x, dims)


@_view("permute")
def _permute(x: Placement, a: Arguments) -> Placement:
    return _picked(x, a["dims"])


@_view("squeeze")
def _squeeze(x: Placement, a: Arguments) -> Placement:
    every = range(len(x.shape))
    dims = every if a["dim"] is None else a["dim"] if type(a["dim"]) is list else [a["dim"]]
    return _picked(x, [i for i in every if x.shape[i] != 1 or not (i in dims or i - len(every) in dims)])


@_view("unsqueeze")
def _unsqueeze(x: Placement, a: Arguments) -> Placement:
    dim = a["dim"] % (len(x.shape) + 1)
    stride = x.shape[dim] * x.strides[dim] if dim < len(x.shape) else 1
    return Placement((*x.shape[:dim], 1, *x.shape[dim:]), (*x.strides[:dim], stride, *x.strides[dim:]), x.offset)


@_view("expand")
def _expand(x: Placement, a: Arguments) -> Placement:
    shape, strides = list(a["size"]), [0] * len(a["size"])
    for dim in range(-1, -len(shape) - 1, -1):
        if -dim > len(x.shape):
            strides[dim] = shape[dim + 1] * strides[dim + 1] if shape[dim] == 1 and dim < -1 else 0
        elif x.shape[dim] != 1 or shape[dim] in (1, -1):
            require(shape[dim] == -1 or equal(shape[dim], x.shape[dim]))
            shape[dim], strides[dim] = x.shape[dim], x.strides[dim]
    return Placement(tuple(shape), tuple(strides), x.offset)


@_view("slice")
def _slice(x: Placement, a: Arguments) -> Placement:
    size, step = x.shape[a["dim"]], a["step"]

    def clamped(index: int | None, default: int) -> int:
        return default if index is None else min(size, max(0, index + size if index < 0 else index))

    start = clamped(a["start"], 0)
    length = max(0, clamped(a["end"], size) - start)
    return _narrowed(x, a["dim"], start, (length + step - 1) // step, step)


def _selected(x: Placement, dim: int, index: int) -> Placement:
    require(-x.shape[dim] <= index < x.shape[dim])
    row = _narrowed(x, dim, index + x.shape[dim] if index < 0 else index, 1)
    return _picked(row, [i for i in range(len(x.shape)) if i != dim % len(x.shape)])


@_view("select")
def _select(x: Placement, a: Arguments) -> Placement:
    return _selected(x, a["dim"], a["index"])


@_view("unbind")
def _unbind(x: Placement, a: Arguments) -> list[Placement]:
    require(equal(size := x.shape[a["dim"]], int(size)))
    return [_selected(x, a["dim"], index) for index in range(size)]


@_view("split unsafe_split split_with_sizes unsafe_split_with_sizes")
def _split(x: Placement, a: Arguments) -> list[Placement]:
    size, lengths, each = x.shape[a["dim"]], a["split_sizes"], a["split_size"]
    if lengths is None:
        whole = max(0, int(size) - 1) // max(1, int(each))
        require(whole * each < size <= (whole + 1) * each)
        lengths = [each] * whole + [size - whole * each]
    require(equal(sum(lengths), size))
    return [_narrowed(x, a["dim"], sum(lengths[:i]), length) for i, length in enumerate(lengths)]


@_view("view _unsafe_view")
def _reshaped(x: Placement, a: Arguments) -> Placement:
    if a["size"] is None:  # Of another dtype. If that has another width, the result will not agree.
        return x
    count = math.prod(x.shape)
    shape = tuple(count // -math.prod(a["size"]) if size == -1 else size for size in a["size"])
    require(equal(math.prod(shape), count))
    if not count:
        return Placement(shape, packed_strides(shape), x.offset)
    runs: list[tuple[int, int]] = []  # The length and stride of each run of evenly spaced elements.
    for size, stride in zip(x.shape, x.strides, strict=True):
        if size != 1:
            runs.append((size * runs.pop()[0] if runs and equal(runs[-1][1], size * stride) else size, stride))
    strides, (length, stride), covered = [], runs.pop() if runs else (1, 1), 1
    for size in reversed(shape):
        if size != 1 and runs and equal(covered, length):
            (length, stride), covered = runs.pop(), 1
        strides.append(covered * stride)
        covered *= size
    require(not runs)
    return Placement(shape, tuple(strides[::-1]), x.offset)


@_view("as_strided _reshape_alias")
def _as_strided(x: Placement, a: Arguments) -> Placement:
    offset = a["storage_offset"]
    return Placement(tuple(a["size"]), tuple(a["stride"]), x.offset if offset is None else offset)


@_view("diagonal")
def _diagonal(x: Placement, a: Arguments) -> Placement:
    first, second, above = a["dim1"] % len(x.shape), a["dim2"] % len(x.shape), a["offset"]
    down, right = max(0, -above), max(0, above)
    rest = _picked(x, [i for i in range(len(x.shape)) if i not in (first, second)])
    length = min(x.shape[first] - down, x.shape[second] - right)
    offset = x.offset + down * x.strides[first] + right * x.strides[second]
    return Placement((*rest.shape, length), (*rest.strides, x.strides[first] + x.strides[second]), offset)


@_view("unfold")
def _unfold(x: Placement, a: Arguments) -> Placement:
    dim = a["dimension"]
    starts = _narrowed(x, dim, 0, (x.shape[dim] - a["size"]) // a["step"] + 1, a["step"])
    return Placement((*starts.shape, a["size"]), (*starts.strides, x.strides[dim]), x.offset)


@_view("view_as_real")
def _as_real(x: Placement, a: Arguments) -> Placement:
    return Placement((*x.shape, 2), (*[2 * stride for stride in x.strides], 1), 2 * x.offset)


@_view("view_as_complex")
def _as_complex(x: Placement, a: Arguments) -> Placement:
    require(all([equal(each % 2, 0) for each in (*x.strides[:-1], x.offset)]))
    return Placement(x.shape[:-1], tuple(stride // 2 for stride in x.strides[:-1]), x.offset // 2)
