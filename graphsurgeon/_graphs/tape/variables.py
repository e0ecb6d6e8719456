"""What a function's variables held when it was first called, so that later calls see the same."""

import contextlib
import types
from collections.abc import Callable
from typing import Any

import torch

from graphsurgeon._graphs.tape.names import global_names

_Variables = dict[str | int, Any]  # Globals by name, and a closure's cells by position.


def _read(function: Callable[..., Any]) -> _Variables:
    if type(function) is not types.FunctionType:
        return {}
    namespace = function.__globals__
    found: _Variables = {name: namespace[name] for name in global_names(function.__code__) if name in namespace}
    for position, cell in enumerate(function.__closure__ or ()):
        with contextlib.suppress(ValueError):  # A variable that has no value yet.
            found[position] = cell.cell_contents
    return found


class Variables:
    """The closure and the globals of a function. A loop that made it may have moved on by its next call."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function: Any = function
        self._values = _read(function)

    def generators(self) -> list[torch.Generator]:
        return [value for value in self._values.values() if type(value) is torch.Generator]

    def leave_out_assigned(self) -> None:
        """Call it after the function. The variables that it assigns to are its results, and stay the user's."""
        now = _read(self._function)
        self._values = {key: value for key, value in self._values.items() if now.get(key, self) is value}

    def function(self) -> Callable[..., Any]:
        """The function, or a copy with the old values if a variable has been assigned since."""
        function, now = self._function, _read(self._function)
        old = {key: value for key, value in self._values.items() if now.get(key, self) is not value}
        if not old:
            return function
        names = {key: value for key, value in old.items() if isinstance(key, str)}
        cells = [types.CellType(old[i]) if i in old else cell for i, cell in enumerate(function.__closure__ or ())]
        namespace = function.__globals__ | names if names else function.__globals__
        copy = types.FunctionType(function.__code__, namespace, None, function.__defaults__, tuple(cells))
        copy.__kwdefaults__ = function.__kwdefaults__
        return copy
