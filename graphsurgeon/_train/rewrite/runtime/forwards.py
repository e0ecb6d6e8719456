"""The `forward` of a rewritten module, and those that trainers assign to it.

A trainer reads `forward`, and assigns a new one that may or may not call the old. The new one goes to the original, so
the rewrite stays around it either way. From then on the old one stands for what the original had before.
"""

import contextlib
import functools
import inspect
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch import nn

from graphsurgeon._base.tree import Tree
from graphsurgeon._edit.edits.owners import set_forward

Forward = Callable[..., Tree]


class _Running(threading.local):
    originals: tuple[nn.Module, ...] = ()  # Those whose assigned `forward` this thread is in.


_running = _Running()


class _Replaced:
    """What the original's `forward` was when an assignment replaced it."""

    forward: Forward | None = None


def innermost(module: nn.Module) -> nn.Module:
    """The module under any stack of rewrites."""
    while (original := vars(module).get("_gs_original")) is not None:
        module = original
    return module


def signature_of(fn: Forward) -> inspect.Signature | None:
    """Without annotations, which need not survive pickling."""
    try:
        signature = inspect.signature(fn.forward if isinstance(fn, nn.Module) else fn)
    except (TypeError, ValueError):
        return None
    return inspect.Signature([p.replace(annotation=p.empty) for p in signature.parameters.values()])


def _as_method(function: Any, signature: inspect.Signature | None, module: nn.Module) -> types.MethodType:
    if signature is not None:
        first = inspect.Parameter("_rewritten", inspect.Parameter.POSITIONAL_ONLY)
        function.__signature__ = signature.replace(parameters=[first, *signature.parameters.values()])
    return types.MethodType(function, module)


def install(wrapper: Any, rewritten: Forward) -> None:
    """Give `wrapper` a `forward` that calls `rewritten`. It is on the instance, to have the original's signature."""
    replaced = _Replaced()

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Tree:
        if replaced.forward is None and not _running.originals:
            return rewritten(self, *args, **kwargs)
        module = innermost(self)
        before = _bound_to(module, replaced.forward)
        if module is self or any(module is each for each in _running.originals):
            if before is not None:
                return before(*args, **kwargs)
            if self._gs_stands_in:
                return module(*args, **kwargs)
        with contextlib.nullcontext() if before is None else _forward_swapped(module, before):
            return rewritten(self, *args, **kwargs)

    vars(forward)["_gs_replaced"] = replaced
    if wrapper._gs_stands_in and (assigned := vars(innermost(wrapper)).get("forward")) is not None:
        vars(forward)["__wrapped__"] = getattr(assigned, "__func__", assigned)  # Accelerate unwraps along these.
    vars(wrapper)["forward"] = _as_method(forward, wrapper._gs_signature, wrapper)


def is_installed(value: object) -> bool:
    """Whether it is a `forward` that `install` made. `functools.wraps` copies attributes, so the code has to tell."""
    function = getattr(value, "__func__", None)
    return isinstance(function, types.FunctionType) and function.__code__ in install.__code__.co_consts


def _bound_to(module: nn.Module, forward: Forward | None) -> Forward | None:
    """A copy of a module shares the functions of its methods, which must then run on the copy."""
    if isinstance(forward, types.MethodType) and type(forward.__self__) is type(module):
        return types.MethodType(forward.__func__, module)
    return forward


def _put(module: nn.Module, forward: Forward | None) -> None:
    set_forward(module, None if getattr(forward, "__func__", None) is type(module).forward else forward)


@contextlib.contextmanager
def _forward_swapped(module: nn.Module, forward: Forward) -> Iterator[None]:
    now = module.forward
    try:
        _put(module, forward)
        yield
    finally:
        _put(module, now)


def assign(wrapper: Any, value: Forward | None, rewritten: Forward) -> None:
    """Make `value` the `forward` of the module under `wrapper`. None gives it back its class's."""
    module = innermost(wrapper)
    if is_installed(value) and innermost(value.__self__) is module:  # type: ignore[union-attr]
        new = _bound_to(module, value._gs_replaced.forward or module.forward)  # type: ignore[union-attr]
    else:
        new = None if value is None else _marked(value, wrapper, module)
    stack = [wrapper]
    while stack[-1]._gs_original is not module:
        stack.append(stack[-1]._gs_original)
    for each in stack:
        vars(each)["forward"]._gs_replaced.forward = module.forward
    _put(module, new)
    for each in stack:
        vars(each)["_gs_signature"] = signature_of(module)
        install(each, rewritten)


def _marked(value: Forward, wrapper: nn.Module, module: nn.Module) -> Forward:
    """`value` as a method of `module`, inside which the wrapper's `forward` starts no second rewrite."""
    is_method = isinstance(value, types.MethodType) and value.__self__ is wrapper
    function = value.__func__ if is_method else value  # type: ignore[attr-defined]
    if function is type(module).forward:
        return types.MethodType(function, module)

    @functools.wraps(function)
    def forward(self: nn.Module, /, *args: Any, **kwargs: Any) -> Tree:
        outer = _running.originals
        try:
            _running.originals = (*outer, self)
            return function(self, *args, **kwargs) if is_method else function(*args, **kwargs)
        finally:
            _running.originals = outer

    return _as_method(forward, signature_of(value), module)
