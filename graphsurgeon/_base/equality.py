"""Equality of tensors: to the bit, and up to rounding."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._base._torch.backends import float32_precision

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def same_bits(a: Tensor, b: Tensor) -> bool:
    """Whether no op could tell the two apart by their values or layout."""
    if not (_torch.is_dense(a) and _torch.is_dense(b)) or a.is_meta or a.stride() != b.stride():
        return False
    return torch.equal(a, b) and same_contents(a.detach(), b.detach())  # The first is quicker to say no.


def same_contents(a: Tensor, b: Tensor) -> bool:
    """Equality of dense tensors, bit by bit: `torch.equal` takes -0.0 for 0.0, and finds NaN unlike itself."""
    if (a.shape, a.dtype, a.device) != (b.shape, b.dtype, b.device):
        return False
    return a.is_meta or torch.equal(_as_integers(a), _as_integers(b))


def other_bits(a: Tensor, b: Tensor) -> Tensor:
    """Like `a != b`, by the same measure."""
    found = _as_integers(a) != _as_integers(b)
    return found.any(-1) if a.is_complex() else found


def _as_integers(tensor: Tensor) -> Tensor:
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.resolve_neg().view(_INTEGERS[tensor.element_size()])


def default_tolerance(dtype: torch.dtype) -> float:
    if not (dtype.is_floating_point or dtype.is_complex):
        return 0.0
    return {torch.float64: 1e-9, torch.float32: 1e-4, torch.float16: 4e-3}.get(dtype.to_real(), 3e-2)


def rounding_of(device: torch.device, backends: tuple[Any, ...], kinds: Iterable[str]) -> torch.dtype | None:
    """A dtype with as few digits as these kinds of float32 kernel keep. TF32 has those of float16."""
    names = {float32_precision(backends, device.type, kind) for kind in kinds}
    return torch.bfloat16 if "bf16" in names else torch.float16 if "tf32" in names else None


def difference(
    new: Tensor, old: Tensor, rtol: float | None, atol: float | None, precision: torch.dtype | None = None
) -> str | None:
    """How `new` differs from `old` beyond `atol + rtol * |old|`, or None if it does not.

    By default `rtol` suits the dtype, or a lower `precision` that the values went through. `atol` is that share of the
    mean magnitude, as an element that cancels to zero still carries the rounding of its neighbours.
    """
    new, old = _dense(new), _dense(old)
    if new.shape != old.shape:
        return f"its shape is {tuple(new.shape)} against {tuple(old.shape)}"
    if new.is_meta or new.numel() == 0:
        return None
    tolerance = _tolerance(old.dtype, precision)
    if tolerance == 0 and not rtol and not atol:
        return None if torch.equal(new, old) else f"{int((new != old).sum())} of its {old.numel()} elements differ"
    wide = torch.promote_types(old.dtype, torch.float32)
    new, old = new.to(wide), old.to(wide)
    size, gap = old.abs(), (new - old).abs()
    if atol is None and rtol is None and bool((gap.max() <= tolerance * size.mean()) & (size.max() < _HUGE)):
        return None  # The usual case, in a few kernels.
    wrong, allowed = _wrong(new, old, tolerance, rtol, atol)
    if not wrong.any():
        return None
    worst = torch.where(wrong, gap.nan_to_num(torch.inf, torch.inf), -1).argmax()
    index = tuple(int(i) for i in torch.unravel_index(worst, gap.shape))
    return (
        f"the largest difference is {float(gap[index]):.3g} at index {index}, where {float(allowed[index]):.3g} is "
        f"allowed; {int(wrong.sum())} of {old.numel()} elements differ"
    )


def differs(
    new: Tensor, old: Tensor, rtol: float | None, atol: float | None, precision: torch.dtype | None = None
) -> Tensor:
    """Whether `difference` would find one in dense tensors of one shape, as a flag that stays on their device."""
    tolerance, wide = _tolerance(old.dtype, precision), torch.promote_types(old.dtype, torch.float32)
    if tolerance == 0 and not rtol and not atol:
        return (new != old).any()
    return _wrong(new.to(wide), old.to(wide), tolerance, rtol, atol)[0].any()


def _tolerance(dtype: torch.dtype, precision: torch.dtype | None) -> float:
    tolerance = default_tolerance(dtype)
    return max(tolerance, default_tolerance(precision)) if tolerance and precision is not None else tolerance


def _wrong(new: Tensor, old: Tensor, tolerance: float, rtol: float | None, atol: float | None) -> tuple[Tensor, Tensor]:
    """The elements that differ too much, and the difference allowed to each."""
    size, gap = old.abs(), (new - old).abs()
    # Masks hold infinities or the dtype's minimum, which say nothing about the scale of the other elements.
    ordinary = torch.where(size < _HUGE, size, 0)
    allowed = (tolerance * ordinary.mean() if atol is None else atol) + (tolerance if rtol is None else rtol) * size
    return ~(((gap <= allowed) & (gap < torch.inf)) | (new == old) | (new.isnan() & old.isnan())), allowed


_HUGE = 6e4


def _dense(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    if tensor.is_nested:
        return tensor.to_padded_tensor(0)
    return tensor.dequantize() if tensor.is_quantized else tensor.to_dense()
