"""Python numbers that differ between calls. They become inputs, so that one program serves all their values."""

from collections.abc import Hashable
from typing import Any

import numpy as np
import torch
from torch import Tensor

_ARITHMETIC = "add sub mul div truediv"
_ANY_DEVICE = frozenset(
    f"{_ARITHMETIC} pow lt le gt ge".split()
    + [each for name in _ARITHMETIC.split() for each in (f"r{name}", f"i{name}", f"{name}_")]
)
_SAME_DEVICE = frozenset("clamp clip clamp_min clamp_max lerp".split())
_NUMBERS = (float, int, np.floating, np.integer)
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def takes_tensors(name: str, args: tuple[Any, ...]) -> bool:
    """Whether a tensor can stand for a number here, without rounding it earlier or changing the result's dtype."""
    first = args[0] if args else None
    if not (isinstance(first, Tensor) and first.is_floating_point()):
        return False
    if first.itemsize < 4:
        return name in _ANY_DEVICE and name != "pow" and first.ndim > 0
    return name in _ANY_DEVICE or name in _SAME_DEVICE


def have_varied(seen: dict[Hashable, Any], place: Hashable, numbers: list[Any]) -> bool:
    if numbers and seen.setdefault(place, numbers) != numbers:
        seen[place] = None
        return True
    return False


def numbers_in(values: Any, kinds: tuple[type, ...] = _NUMBERS) -> list[Any]:
    found = []
    for value in values:
        if type(value) in (list, tuple):
            found += numbers_in(value, kinds)
        elif isinstance(value, kinds) and type(value) is not bool:
            found.append(value)
    return found


def as_inputs(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    first = args[0]
    dtype = first.dtype if first.itemsize >= 4 else torch.float32
    device = first.device if name in _SAME_DEVICE else torch.device("cpu")

    def converted(value: Any) -> Any:
        if not numbers_in([value]) or type(value) in (list, tuple):
            return value
        return _tensor(float(value), dtype, device)

    return tuple(map(converted, args)), {key: v if key == "alpha" else converted(v) for key, v in kwargs.items()}


def _tensor(number: float, dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return torch.full((), number, dtype=torch.float64 if device.type == "cpu" else dtype, device=device).to(dtype)
