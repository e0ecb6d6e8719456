"""Updating state that a loss uses and no optimizer trains."""

import difflib
import inspect
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn

from graphsurgeon._base._torch.module_tables import tables_of
from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._base.tree import own_attributes


def update_buffer(module: object, name: str, value: Tensor | ArrayLike) -> None:
    """Set a module's buffer, tensor attribute or parameter to a detached copy of `value`.

    A buffer or attribute is replaced by a new tensor, so a pending backward still sees the old value. A parameter is
    written in place, so its optimizer keeps it, and a pending backward that needs the old value raises.

    Args:
        module: The module, or any object. Where it holds the same tensor under several names, all get the new one.
        name: The tensor's name, or its dotted path.
        value: A tensor, a NumPy value or a number. It takes the old tensor's device and dtype, and broadcasts.

    Example:
        >>> norm = torch.nn.BatchNorm1d(2)
        >>> gs.update_buffer(norm, "running_mean", 3)
        >>> norm.running_mean
        tensor([3., 3.])
    """
    owner, key, old = _find(module, name)
    # A tensor made under `inference_mode` could not be used in training afterwards.
    with torch.inference_mode(old is not None and old.is_inference()), torch.no_grad():
        new = _converted(value, old, name)
        if old is None:
            setattr(owner, key, new)
        elif isinstance(old, nn.Parameter) or (old.is_leaf and old.requires_grad):
            old.copy_(new)
            torch.clear_autocast_cache()  # It would go on serving a cast of the old value.
        else:
            for holder in (owner, *(module.modules() if isinstance(module, nn.Module) else ())):
                buffers = tables_of(holder)[1] if isinstance(holder, nn.Module) else {}
                for table in (buffers, own_attributes(holder)):
                    table.update({key: new for key, held in table.items() if held is old})
            if not isinstance(owner, nn.Module) and getattr(owner, key) is old:  # It is in a slot.
                setattr(owner, key, new)


def _find(module: Any, name: str) -> tuple[Any, str, Tensor | None]:
    if isinstance(module, (Tensor, str)) or not isinstance(name, str):
        raise GraphSurgeonError('gs.update_buffer takes a module and a name, as in (model, "radius", value).')
    *path, key = name.split(".")
    owner = module
    for step in path:
        owner = getattr(owner, step, None)
    if owner is not None:
        parameters, buffers, _ = tables_of(owner) if isinstance(owner, nn.Module) else ({}, {}, {})
        is_slot = inspect.ismemberdescriptor(getattr(type(owner), key, None))
        old = buffers.get(key, parameters.get(key, getattr(owner, key) if is_slot else own_attributes(owner).get(key)))
        if isinstance(old, Tensor) or key in buffers:
            return owner, key, old
        if hasattr(owner, key):
            raise GraphSurgeonError(
                f"Cannot update `{name}`: {type(owner).__name__} does not store a tensor under that name. "
                f"Make it a buffer with `register_buffer({key!r}, ...)`, or name the tensor that it is computed from."
            )
    is_module = isinstance(module, nn.Module)
    known = [*dict(module.named_buffers()), *dict(module.named_parameters())] if is_module else own_attributes(module)
    near = difflib.get_close_matches(name, known)
    advice = f"Did you mean `{near[0]}`?" if near else "Register it first, with `register_buffer`."
    raise GraphSurgeonError(f"{type(module).__name__} has no tensor `{name}`. {advice}")


def _converted(value: Tensor | ArrayLike, old: Tensor | None, name: str) -> Tensor:
    if not isinstance(value, Tensor):
        try:
            # Through NumPy a Python float keeps all its digits. Only a new buffer takes the default dtype.
            is_python = old is None and not isinstance(value, (np.ndarray, np.generic))
            value = torch.tensor(value) if is_python else torch.from_numpy(np.array(value, order="C"))
        except (TypeError, ValueError, RuntimeError) as error:
            raise GraphSurgeonError(
                f"Cannot update `{name}` with a {type(value).__name__}. Pass a tensor, a NumPy value or a number."
            ) from error
    if old is None:
        return value.detach().clone()
    if value.is_complex() and not old.is_complex():
        raise GraphSurgeonError(f"Cannot update `{name}`: it is {old.dtype}, and the value is complex. Take `.real`.")
    shape, value = value.shape, value.to_dense()
    try:
        value = (value.reshape(()) if value.numel() == 1 else value).detach().expand(old.shape)
    except RuntimeError as error:
        raise GraphSurgeonError(
            f"Cannot update `{name}`: it has shape {tuple(old.shape)}, and the value has {tuple(shape)}. "
            "Reshape the value, or assign the attribute to change its shape."
        ) from error
    return torch.empty_like(old).copy_(value)
