"""The private PyTorch names that look into an autograd node."""

import contextlib
from typing import Any
from weakref import WeakKeyDictionary

import torch

from graphsurgeon._base._torch import AutogradNode

_slots_by_type = WeakKeyDictionary[type, list[str]]()  # A custom Function's class may close over tensors.


def function_of(ctx: AutogradNode) -> Any:
    """The custom Function that an autograd node belongs to."""
    return ctx._forward_cls


def saved_slots(node: AutogradNode) -> list[str]:
    """The names under which an autograd node of this type keeps tensors for backward."""
    if (names := _slots_by_type.get(type(node))) is None:
        names = [name.removeprefix("_raw_saved_") for name in dir(node) if name.startswith("_raw_saved_")]
        _slots_by_type[type(node)] = names
    return names


def has_saved(node: AutogradNode, name: str) -> bool:
    """Whether a tensor is saved under `name`. Once backward has freed it, this is false or raises."""
    handles = getattr(node, "_raw_saved_" + name)  # Raw pointers, which dangle after a backward: never keep them.
    return any(h is not None and h.data is not None for h in (handles if isinstance(handles, tuple) else (handles,)))


def held_values(node: AutogradNode, name: str) -> list[Any]:
    """The tensors saved under `name`, or what hooks made of them. No unpack hook runs."""
    handles = getattr(node, "_raw_saved_" + name)
    return [h.data for h in (handles if isinstance(handles, tuple) else (handles,)) if h is not None]


def sequence_number(node: AutogradNode) -> int:
    """What `next_sequence_number` gave just before the node was made."""
    return node._sequence_nr()


def output_metas(node: AutogradNode) -> tuple[list[tuple[int, ...] | None], list[torch.dtype | None]]:
    """The shapes and dtypes of the forward results that an autograd node belongs to."""
    shapes: list[tuple[int, ...] | None] = []
    dtypes: list[torch.dtype | None] = []
    for meta in node._input_metadata:
        with contextlib.suppress(RuntimeError):  # A result that is not differentiable has no dtype here.
            dtypes.append(meta.dtype)
            shapes.append(None if meta.is_nested_tensor else tuple(meta.shape))
    return shapes, dtypes


def output_shape(node: AutogradNode, number: int) -> tuple[int, ...]:
    return tuple(node._input_metadata[number].shape)


def output_dtype(node: AutogradNode, number: int) -> torch.dtype:
    return node._input_metadata[number].dtype


def count_outputs(node: AutogradNode) -> int:
    """Of the forward op."""
    return len(node._input_metadata)


def unpack_saved(node: AutogradNode, name: str) -> Any:
    return (
        node.saved_tensors if name == "tensors" and hasattr(node, "_forward_cls") else getattr(node, "_saved_" + name)
    )


def packed_value(node: AutogradNode, name: str) -> Any:
    """What saved-tensor hooks made of the tensor saved under `name`."""
    handle = getattr(node, "_raw_saved_" + name, None)
    return None if handle is None else handle.data


def saved_flag(node: AutogradNode, *names: str, default: bool) -> bool:
    return next((getattr(node, "_saved_" + name) for name in names if hasattr(node, "_saved_" + name)), default)
