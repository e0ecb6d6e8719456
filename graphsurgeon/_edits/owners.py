"""The `forward` of a module that owns edits, and keeping it in force when a trainer assigns another."""

import functools
import inspect
import sys
import traceback
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from graphsurgeon._base.tracing import local
from graphsurgeon._base.tree import Tree
from graphsurgeon._edits.bypass import names_in_forward, watching
from graphsurgeon._edits.editor import Editor
from graphsurgeon._edits.rules import Rule
from graphsurgeon._errors import GraphSurgeonError
from graphsurgeon._guards.reach import Private

Watched = dict[nn.Module, tuple[str, set[str]]]  # Edited modules, each with its path and the names of its weights.


class _Tally:
    """For one edit: how many of its owners have yet to run, until one of them has applied it."""

    waiting, has_applied = 0, False


Entries = list[tuple[Rule, _Tally]]


def at_risk(parent: nn.Module, watched: Watched) -> dict[nn.Module, str]:
    """Those whose weights its `forward` names."""
    names = names_in_forward(parent) if watched else frozenset()
    return {module: label for module, (label, weights) in watched.items() if not names.isdisjoint(weights)}


class EditedForward(Private):
    """A module's own `forward`, with edits in force while it runs."""

    _watched: dict[nn.Module, str] | None = None
    _is_renewed = False  # Whether another with the same edits has been put around it.

    def __init__(self, module: nn.Module, entries: Entries, watched: dict[nn.Module, str] | None = None) -> None:
        """It raises if the module uses the weights of a `watched` one without calling that."""
        self._module, self._inner = module, vars(module).get("forward")
        self._entries, self._watched, self._has_run = entries, watched, False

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
            own = [rule for rule in rules if rule.role in ("arguments", "result") and not self._is_renewed]
            return Editor(own, {}).call(self.__wrapped__, args, kwargs)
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
                hint = " `within=` means a module's own ops, and not its children's." if rule.within else ""
                raise GraphSurgeonError(
                    f"Cannot edit `{rule.label}`: this call never reaches it. Check the site.{hint}"
                )
        return output


def _is_running(entries: Entries) -> bool:
    return any(editor.owner is entries for editor in local.editors)


class Keeper(Private):
    """Puts a model's edits back around a `forward` that was assigned to it, and that need not call the old one.

    Nothing tells of the assignment, and PEFT calls `forward` past any hook. But a trainer calls `train` or `eval`
    before each step, so that renews the edits. A call that comes sooner raises when it reaches a child.
    """

    def __init__(self, model: nn.Module, entries: Entries, watched: Watched) -> None:
        self._model, self._entries, self._watched = model, entries, watched
        self._train, self._latest = vars(model).get("train"), vars(model).get("forward") if entries else None
        vars(model)["train"] = self.train
        for child in model.children():
            child.register_forward_pre_hook(self.check)

    def train(self, mode: bool = True) -> nn.Module:
        result = self._train(mode) if self._train else type(self._model).train(self._model, mode)
        if self._is_displaced():
            if self._latest is not None:
                self._latest._is_renewed = True
            self._latest = EditedForward(self._model, self._entries, at_risk(self._model, self._watched))
            vars(self._model)["forward"] = self._latest
        return result

    def check(self, *_: object) -> None:
        if torch.compiler.is_compiling() or _is_running(self._entries) or not self._is_displaced():
            return
        forward = vars(self._model).get("forward") or type(self._model).forward
        code = getattr(getattr(forward, "func", forward), "__code__", None)
        if any(frame.f_code is code for frame, _ in traceback.walk_stack(sys._getframe())):
            label = self._entries[0][0].label if self._entries else next(iter(self._watched.values()))[0]
            raise GraphSurgeonError(
                f"The model's `forward` was replaced after gs.apply, and may pass by the edit of `{label}`. Call "
                "`model.train()` or `model.eval()` after replacing it, which puts the edits back around it."
            )

    def _is_displaced(self) -> bool:
        forward = vars(self._model).get("forward")
        while isinstance(forward, EditedForward):
            if forward._entries is self._entries:
                return False
            forward = forward._inner
        return bool(self._entries or (forward is not None and at_risk(self._model, self._watched)))
