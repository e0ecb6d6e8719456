"""Finding, for an error message, the name by which the user knows a tensor."""

import sys
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from graphsurgeon._base import _torch
from graphsurgeon._base._torch.module_tables import tables_of
from graphsurgeon._base.errors import is_user_code
from graphsurgeon._base.living import living


def describe_tensor(tensor: Tensor, origin: str = "") -> str:
    """Its name as a module's attribute or a variable, with its shape. This searches the heap, so it is slow."""
    storage = _torch.storage_id(tensor)

    def matches(value: Any) -> bool:
        return (
            issubclass(type(value), Tensor) and not nn.parameter.is_lazy(value) and _torch.storage_id(value) == storage
        )

    name = _attribute_name(matches) or _variable_name(matches)
    return f"`{name}`" if name else f"{origin or 'a tensor'} of shape {tuple(tensor.shape)}"


def _attribute_name(matches: Callable[[object], bool]) -> str | None:
    modules = [each for each in living(lambda cls: issubclass(cls, nn.Module)) if hasattr(each, "_modules")]
    for module in modules:
        parameters, buffers, _ = tables_of(module)
        for name, value in (*parameters.items(), *buffers.items(), *vars(module).items()):
            if matches(value):
                parents = {id(c): (m, key) for m in modules for key, c in tables_of(m)[2].items()}
                while id(module) in parents:
                    module, key = parents.pop(id(module))
                    name = f"{key}.{name}"
                return f"{type(module).__name__}.{name}"
    return None


def _variable_name(matches: Callable[[object], bool]) -> str | None:
    frame: Any = sys._getframe()
    while frame is not None:
        if is_user_code(frame.f_code):
            for name, value in (*frame.f_locals.items(), *frame.f_globals.items()):
                if name.isidentifier() and matches(value):
                    return name
        frame = frame.f_back
    return None
