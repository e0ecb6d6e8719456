"""The names by which a user knows the modules and tensors that a callable reaches."""

import contextlib
import functools
import inspect
import types
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from graphsurgeon._base._torch.module_tables import tables_of
from graphsurgeon._base.errors import is_user_code
from graphsurgeon._base.tree import Tree, is_a, own_attributes

EDITS = "gs_edits"  # The child under which a rewritten module keeps its new modules.
_MAX_DEPTH = 4
_MAX_ITEMS = 1000


def variables(fn: Any) -> Iterator[tuple[str, Any]]:
    """What a callable refers to besides its arguments. A bound method's owner has the empty name."""
    if is_a(fn, functools.partial):
        yield "", fn.func
        with contextlib.suppress(TypeError, ValueError):
            yield from inspect.signature(fn.func).bind_partial(*fn.args, **fn.keywords).arguments.items()
    elif type(fn) is types.MethodType:
        yield "", fn.__self__
        yield "", fn.__func__
    elif type(fn) is types.FunctionType:
        code = fn.__code__
        for name, cell in zip(code.co_freevars, fn.__closure__ or (), strict=True):
            with contextlib.suppress(ValueError):  # A variable that has no value yet.
                yield name, cell.cell_contents
        yield from zip(reversed(code.co_varnames[: code.co_argcount]), reversed(fn.__defaults__ or ()), strict=False)
        yield from (fn.__kwdefaults__ or {}).items()
        if is_user_code(code):
            yield from ((name, fn.__globals__[name]) for name in global_names(code) if name in fn.__globals__)


def global_names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from global_names(constant)


def reachable(roots: list[tuple[str, Any]]) -> Iterator[tuple[str, Tensor | nn.Module]]:
    """The modules and tensors behind named values, nearest first, through closures, containers and objects."""
    seen: set[int] = set()
    for _ in range(_MAX_DEPTH):
        following: list[tuple[str, Any]] = []
        for name, value in roots:
            if is_a(value, (Tensor, nn.Module)):
                yield name, value
                continue
            if id(value) in seen or is_a(value, (type, types.ModuleType, str, int, float)):
                continue
            seen.add(id(value))
            if is_a(value, (functools.partial, types.MethodType, types.FunctionType)):
                is_method = isinstance(value, types.MethodType)
                following += [(inner or (name if is_method else ""), item) for inner, item in variables(value)]
            elif base := next((each for each in (list, tuple, dict, set, frozenset) if is_a(value, each)), None):
                size = base.__len__(value)  # A subclass's own methods are the user's code.
                items = (
                    () if size > _MAX_ITEMS else dict.items(value) if base is dict else enumerate(base.__iter__(value))
                )
                following += [(join(name, str(key)), item) for key, item in items]
            elif len(attributes := own_attributes(value)) <= _MAX_ITEMS:
                following += [(join(name, str(key)), item) for key, item in attributes.items()]
        roots = following[: 2 * _MAX_ITEMS]


def parameter_names(fn: Callable[..., Tree]) -> list[str]:
    try:
        parameters = inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn).parameters.values()
    except (TypeError, ValueError):
        return []
    return [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]


def parameter_name(fn: Callable[..., Tree], position: int) -> str:
    names = parameter_names(fn)
    return names[position] if position < len(names) else f"arg{position}"


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix else name


class ModuleNames:
    """Every name of every module that a call may use. A shared module has several; the first is its path."""

    def __init__(self) -> None:
        self.modules: dict[str, nn.Module] = {}
        self.tensors: dict[int, str] = {}  # By id: weights, buffers and closed-over tensors.
        self._paths: dict[int, str] = {}

    def __contains__(self, module: nn.Module) -> bool:
        return id(module) in self._paths

    def path(self, module: nn.Module) -> str:
        return self._paths.get(id(module), type(module).__name__)

    def add(self, name: str, root: nn.Module) -> list[nn.Module]:
        """Name a module and its descendants, and return those that are new."""
        stem, count = name or type(root).__name__, 0
        while self.modules.get(name, root) is not root:
            count += 1
            name = f"{stem}_{count}"
        new = []
        stack: list[tuple[str, nn.Module, tuple[int, ...]]] = [(name, root, ())]
        while stack:
            path, module, above = stack.pop()
            if id(module) in self._paths and EDITS in path.split("."):
                continue  # A wrapper's name for its base would be a site for the wrapper's own result.
            self.modules.setdefault(path, module)
            parameters, buffers, children = tables_of(module)
            if id(module) not in self._paths:
                self._paths[id(module)] = path
                new.append(module)
                for key, tensor in (*parameters.items(), *buffers.items()):
                    self.tensors.setdefault(id(tensor), join(path, key))
            if children:
                above += (id(module),)
                below = [(join(path, k), m, above) for k, m in children.items() if m is not None and id(m) not in above]
                stack += reversed(below)
        return new

    def add_reached(self, fn: Callable[..., Tree], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> list[nn.Module]:
        """Name what a call can reach besides its tensor arguments, and return the modules that are new."""
        given = [(parameter_name(fn, i), value) for i, value in enumerate(args) if isinstance(value, nn.Module)]
        given += [(name, value) for name, value in kwargs.items() if isinstance(value, nn.Module)]
        new = []
        for name, value in sorted(reachable([("", fn), *given]), key=lambda pair: isinstance(pair[1], Tensor)):
            if isinstance(value, nn.Module):  # These come first, so that a weight is named by its module.
                new += self.add(name, value)
            else:
                self.tensors.setdefault(id(value), name)
        return new


def names_in(
    fn: Callable[..., Tree], args: tuple[Any, ...] = (), kwargs: Mapping[str, Any] | None = None
) -> ModuleNames:
    names = ModuleNames()
    names.add_reached(fn, args, kwargs or {})
    return names
