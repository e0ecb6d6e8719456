"""The `forward` of a module that owns edits, and keeping it in force when a trainer assigns another."""

import copy
import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from graphsurgeon._base.tracing import local
from graphsurgeon._base.tree import Tree
from graphsurgeon._edit.edits.bypass import names_in_forward, watching
from graphsurgeon._edit.edits.editor import Editor
from graphsurgeon._edit.edits.rules import Rule

Watched = dict[nn.Module, tuple[str, set[str]]]  # Edited modules, each with its path and the names of its weights.
Forward = Callable[..., Tree]
_WATCHED = "_gs_watched"


class Tally:
    """For one edit: how many of its owners have yet to run, until one of them has applied it."""

    waiting, has_applied = 0, False


Entries = list[tuple[Rule, Tally]]


def at_risk(parent: nn.Module, watched: Watched) -> dict[nn.Module, str]:
    """Those whose weights its `forward` names."""
    names = names_in_forward(parent) if watched else frozenset()
    return {module: label for module, (label, weights) in watched.items() if not names.isdisjoint(weights)}


class EditedForward:
    """A module's own `forward`, with edits in force while it runs."""

    _watched: dict[nn.Module, str] | None = None

    def __init__(self, module: nn.Module, entries: Entries, watched: dict[nn.Module, str] | None = None) -> None:
        """It raises if the module uses the weights of a `watched` one without calling that."""
        self._module, self._inner = module, vars(module).get("forward")
        self._entries, self._watched, self._has_run = entries, watched, False

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _hear_assignments(type(self._module))

    @property
    def __wrapped__(self) -> Callable[..., Tree]:
        return self._inner or type(self._module).forward.__get__(self._module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    @property
    def __code__(self) -> types.CodeType:  # `torch.export` names its graph after it.
        return type(self._module).forward.__code__

    def reaches(self) -> list[Any]:
        return [self._module, self._inner, *(rule.action for rule, _ in self._entries)]

    def __call__(self, *args: Any, **kwargs: Any) -> Tree:
        if args and args[0] is self._module:  # Accelerate binds what it unwraps, as if that were a function.
            args = args[1:]
        if not self._entries and torch.compiler.is_compiling():
            if self._inner is None:  # Dynamo cannot trace `__get__` on every release.
                return type(self._module).forward(self._module, *args, **kwargs)
            return self._inner(*args, **kwargs)
        run = torch.compiler.disable(EditedForward._run) if torch.compiler.is_dynamo_compiling() else EditedForward._run
        return run(self, args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        rules = [rule for rule, _ in self._entries]
        if _is_running(self._entries):  # The outer call's editor sees all but this call's own arguments and result.
            is_current = self in _layers(self._module, vars(self._module).get("forward"))[0]  # Or its successor has.
            ends = [rule for rule in rules if rule.role in ("arguments", "result") and is_current]
            return Editor(ends, {}).call(self.__wrapped__, args, kwargs)
        editor = Editor(rules, {}, owner=self._entries)
        editor.modules.append(self._module)
        call = functools.partial(editor.attended(editor.call, self._module), self.__wrapped__, args, kwargs)
        output = watching(self._watched, editor.modules, editor.called, call) if self._watched else call()
        for rule, tally in self._entries:
            tally.has_applied = tally.has_applied or rule in editor.applied
            tally.waiting -= not self._has_run
        self._has_run = True
        for rule, tally in self._entries:
            if not (tally.has_applied or tally.waiting):
                rule.refuse_unreached()
        return output


def _is_running(entries: Entries) -> bool:
    return any(editor.owner is entries for editor in local.editors)


class WatchedChildren:
    """The edited modules whose weights a parent's `forward` may use without a call, whichever that is."""

    def __init__(self, parent: nn.Module, watched: Watched) -> None:
        self.parent, self.watched = parent, watched

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        _hear_assignments(type(self.parent))


def own(module: nn.Module, entries: Entries) -> None:
    """From now on these edits go around the module's `forward`."""
    _hear_assignments(type(module))
    vars(module)["forward"] = EditedForward(module, entries)


def watch(parent: nn.Module, watched: Watched) -> None:
    """From now on a call of `parent` raises if it uses the weights of one of these without calling that."""
    _hear_assignments(type(parent))
    known = vars(parent)[_WATCHED].watched if _WATCHED in vars(parent) else {}
    vars(parent)[_WATCHED] = WatchedChildren(parent, known | watched)
    set_forward(parent, _layers(parent, vars(parent).get("forward"))[1])


def set_forward(module: nn.Module, forward: Forward | None) -> None:
    """Make it the module's `forward`, inside the edits that the module owns. None stands for that of its class."""
    layers, _ = _layers(module, vars(module).get("forward"))
    given, inner = _layers(module, forward)
    edits = [[id(layer._entries) for layer in each if layer._entries] for each in (given, layers)]
    if given and edits[0] == edits[1]:  # An earlier `forward` is being put back.
        vars(module)["forward"] = forward
        return
    if inner is None:
        vars(module).pop("forward", None)
    else:
        vars(module)["forward"] = inner
    if _WATCHED in vars(module) and (labels := at_risk(module, vars(module)[_WATCHED].watched)):
        vars(module)["forward"] = EditedForward(module, [], labels)
    for layer in layers:
        if layer._entries:  # A copy, since the new `forward` may call the old one.
            around = copy.copy(layer)
            around._inner = vars(module).get("forward")
            vars(module)["forward"] = around


def own_rules(module: nn.Module) -> list[Rule]:
    """Those of the edits that go around its `forward`."""
    return [rule for layer in _layers(module, vars(module).get("forward"))[0] for rule, _ in layer._entries]


def _layers(module: nn.Module, forward: Any) -> tuple[list[EditedForward], Forward | None]:
    """The module's own that `forward` starts with, innermost first, and what they go around."""
    layers: list[EditedForward] = []
    while isinstance(forward, EditedForward) and forward._module is module:
        layers.insert(0, forward)
        forward = forward._inner
    return layers, forward


def _hear_assignments(cls: Any) -> None:
    """Hooks would miss `model.forward(x)`, which is how PEFT calls, and only a class can hear of an assignment.

    A subclass would change `type(model)`, by which many tools look a model up. Instances without edits act as before.
    """
    if hasattr(cls.__setattr__, "_gs_hears"):
        return
    own_set, own_delete = vars(cls).get("__setattr__"), vars(cls).get("__delattr__")

    def __setattr__(self: nn.Module, name: str, value: Any) -> None:
        if name == "forward" and _has_edits(self):
            set_forward(self, value)
        elif own_set is None:
            super(cls, self).__setattr__(name, value)
        else:
            own_set(self, name, value)

    def __delattr__(self: nn.Module, name: str) -> None:
        if name == "forward" and _has_edits(self):
            set_forward(self, None)
        elif own_delete is None:
            super(cls, self).__delattr__(name)
        else:
            own_delete(self, name)

    vars(__setattr__)["_gs_hears"] = True
    cls.__setattr__, cls.__delattr__ = __setattr__, __delattr__


def _has_edits(module: nn.Module) -> bool:
    return _WATCHED in vars(module) or bool(_layers(module, vars(module).get("forward"))[0])
