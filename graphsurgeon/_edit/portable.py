"""Copying and pickling functions together with the modules that they refer to.

Python copies a function by reference. A copy of a rewritten function would then own new weights and use the old ones.
"""

import importlib
import sys
import types
from collections.abc import Callable
from typing import Any

from graphsurgeon._edit.pickled_code import StoredCode, dump_code, load_code
from graphsurgeon._graphs.tape.names import global_names, reachable


def portable(value: Any, memo: dict[int, Any] | None = None) -> Any:
    """`value`, or for a function that reference would not do for, an object whose copies and pickles are functions."""
    memo = {} if memo is None else memo
    if type(value) in (list, tuple):
        return type(value)(portable(item, memo) for item in value)
    if not isinstance(value, types.FunctionType) or ("<" not in value.__qualname__ and not _holds_state(value)):
        return value
    return memo.setdefault(id(value), _Function(value, memo))


def _holds_state(value: object) -> bool:
    return next(reachable([("", value)]), None) is not None


class _Function:
    """Stands in for a function, and is pickled as its code and the values that it refers to."""

    def __init__(self, function: types.FunctionType, memo: dict[int, Any]) -> None:
        self._function, self._memo = function, memo

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        function, memo = self._function, self._memo
        module = function.__globals__.get("__name__")
        is_importable = module in sys.modules
        names = set(global_names(function.__code__)) & function.__globals__.keys()
        own = {name: function.__globals__[name] for name in names}
        own = {name: value for name, value in own.items() if not is_importable or _holds_state(value)}
        cells = [cell.cell_contents for cell in function.__closure__ or ()]
        state = (
            {name: _carried(value, memo) for name, value in own.items()},
            [_carried(value, memo) for value in cells],
            portable(function.__defaults__, memo),
            function.__kwdefaults__,
        )
        return make_function, (dump_code(function.__code__), module if is_importable else None, *state)


def _carried(value: object, memo: dict[int, Any]) -> object:
    return _Import(value.__name__) if isinstance(value, types.ModuleType) else portable(value, memo)


class _Import:
    """Stands in for a Python module, and is pickled as an import of it."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> tuple[Callable[..., object], tuple[object, ...]]:
        return importlib.import_module, (self._name,)


def make_function(
    code: StoredCode,
    module: str | None,
    own: dict[str, object],
    cells: list[object],
    defaults: tuple[object, ...] | None,
    keyword_defaults: dict[str, object] | None,
) -> types.FunctionType:
    namespace = {} if module is None else vars(importlib.import_module(module))
    closure = tuple(map(types.CellType, cells))
    function = types.FunctionType(load_code(code), {**namespace, **own} if own else namespace, None, defaults, closure)
    function.__kwdefaults__ = keyword_defaults
    return function
