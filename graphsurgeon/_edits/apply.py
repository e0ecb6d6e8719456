"""`apply`: edit a model in place."""

import inspect
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from itertools import takewhile
from typing import Any, TypeVar

import torch
from torch import nn

from graphsurgeon import _torch
from graphsurgeon._base.tree import Tree
from graphsurgeon._edits.editor import Editor
from graphsurgeon._edits.edits import Edit
from graphsurgeon._edits.layers import Followed, Removed, as_module, first_input, hold, identity_for
from graphsurgeon._edits.prepare import checked_rules, prepared
from graphsurgeon._edits.rules import Rule, vocabulary_of
from graphsurgeon._errors import GraphSurgeonError
from graphsurgeon._guards.reach import Private
from graphsurgeon._tape.names import EDITS, ModuleNames, names_in

Model = TypeVar("Model", bound=nn.Module)
_CONTAINERS = (nn.Sequential, nn.ModuleList, nn.ModuleDict)


def apply(model: Model, *edits: Edit) -> Model:
    """Edit `model` in place, and return it. If an edit cannot be made, the model is untouched.

    An edit of a whole module swaps that child, as you would by hand. Any other changes only the `forward` of the module
    that owns its site.

    Example:
        >>> net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU())
        >>> gs.apply(net, gs.replace(torch.nn.ReLU, torch.nn.GELU()))[1]
        GELU(approximate='none')
    """
    require_model("gs.apply", model)
    for edit in edits:
        if not isinstance(edit, Edit) or edit.kind == "extract":
            raise GraphSurgeonError(
                "gs.apply takes edits from gs.replace, gs.insert_after, gs.wrap and gs.remove. Give gs.extract and "
                "fx passes to gs.rewrite."
            )
    names, swaps, owned = names_in(model), dict[nn.Module, nn.Module](), defaultdict(list)
    parents, words = parents_in(model), vocabulary_of(model, names)
    for edit in edits:  # This checks every site before a factory runs.
        checked_rules(edit, words)
    for edit in edits:
        is_wrap = edit.kind == "wrap"  # It goes around what earlier edits have made of the module.
        ((rules, _),) = prepared(
            [replace(edit, new=lambda m, e=edit: e.new(swaps.get(m, m))) if is_wrap else edit], words
        )
        tally = _Tally()
        for rule in rules:
            if rule.role == "output" and rule.call is None and not rule.leaf and rule.owner is not model:
                swaps[rule.owner] = _swapped(rule, swaps.get(rule.owner, rule.owner), parents[rule.owner])
                continue
            for owner, own in _owners(rule, model, names, parents):
                owned[owner].append((own, tally))
                tally.waiting += 1
    for old, new in swaps.items():
        swap(parents[old], new)
    for owner, entries in owned.items():
        _install(owner, entries, swaps)
    return model


def require_model(caller: str, model: object) -> None:
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule) or "_gs_engine" in vars(model):
        what = "rewritten module" if "_gs_engine" in getattr(model, "__dict__", ()) else type(model).__name__
        raise GraphSurgeonError(f"{caller} changes an ordinary nn.Module in place, and got a {what}. Pass the model.")


Parents = dict[nn.Module, list[tuple[nn.Module, str]]]


def parents_in(model: nn.Module) -> Parents:
    """For each module, every place that holds it."""
    found: Parents = defaultdict(list)
    for parent in model.modules():
        for name, child in _torch.tables(parent)[2].items():
            found[child].append((parent, name))
    return found


def swap(places: list[tuple[nn.Module, str]], new: nn.Module) -> None:
    for parent, name in places:
        _torch.tables(parent)[2][name] = new


def _swapped(rule: Rule, old: nn.Module, places: list[tuple[nn.Module, str]]) -> nn.Module:
    for parent, _ in places:
        if isinstance(parent, torch.jit.ScriptModule):
            raise GraphSurgeonError(f"Cannot edit `{rule.label}`: it is inside TorchScript. Edit before scripting.")
        if isinstance(parent, nn.MultiheadAttention) and not (rule.replaces and type(rule.action) is nn.Linear):
            raise GraphSurgeonError(
                f"Cannot edit `{rule.label}`: its parent uses its weights without calling it. Leave it out of the "
                "site, or edit the parent."
            )
    if rule.action is first_input:
        return identity_for(old)
    new = as_module(rule.action) if rule.replaces else Followed(old, as_module(rule.action))
    if new is not rule.action:
        new.training = old.training
    return new


def _owners(rule: Rule, model: nn.Module, names: ModuleNames, parents: Parents) -> list[tuple[nn.Module, Rule]]:
    """The modules whose `forward` has to apply the rule, each with the rule as that sees it."""
    if rule.role == "node":
        raise GraphSurgeonError(
            f"`{rule.label}` is a name in one trace. For gs.apply write gs.op(name, within=, call=)."
        )
    if rule.within is not None:
        return [(module, replace(rule, within=[module])) for module in rule.within]
    if rule.role not in ("input", "output") or rule.rivals:
        return [(model, rule)]
    if rule.call is None or rule.owner is model:
        if rule.replaces:
            raise GraphSurgeonError(f"gs.apply cannot swap `{rule.label}`, which is the model itself. Name its layers.")
        return [(rule.owner, replace(rule, role="arguments" if rule.role == "input" else "result"))]
    paths = [path.split(".")[:-1] for path, module in names.modules.items() if module is rule.owner]
    shared = takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    owner = model.get_submodule(".".join(parts[0] for parts in shared))
    while isinstance(owner, (nn.ModuleList, nn.ModuleDict)):  # Those are never called.
        owner = parents[owner][0][0]
    return [(owner, rule)]


def _install(owner: nn.Module, entries: list[tuple[Rule, "_Tally"]], swaps: dict[nn.Module, nn.Module]) -> None:
    holder = Removed().train(owner.training)  # A `forward` that calls all of its children may call this too.
    for number, (rule, _) in enumerate(entries):
        rule.owner = swaps.get(rule.owner, rule.owner) if rule.role in ("input", "output") else rule.owner
        hold(holder, str(number), rule.action)
    if any(True for _ in (*holder.children(), *holder.parameters())):
        host = next((module for module in owner.modules() if not isinstance(module, _CONTAINERS)), owner)
        host.add_module(next(n for i in range(99) if not hasattr(host, n := EDITS + "_" * i)), holder)
    vars(owner)["forward"] = EditedForward(owner, entries)


class _Tally:
    """For one edit: how many of its owners have yet to run, until one of them has applied it."""

    waiting, has_applied = 0, False


class EditedForward(Private):
    """A module's own `forward`, with edits in force while it runs."""

    def __init__(self, module: nn.Module, entries: list[tuple[Rule, _Tally]]) -> None:
        self._module, self._inner = module, vars(module).get("forward")
        self._entries, self._has_run = entries, False

    @property
    def __wrapped__(self) -> Callable[..., Tree]:
        return self._inner or type(self._module).forward.__get__(self._module)

    @property
    def __signature__(self) -> inspect.Signature:
        return inspect.signature(self.__wrapped__)

    def reaches(self) -> list[Any]:
        return [self._module, self._inner, *(rule.action for rule, _ in self._entries)]

    def __call__(self, *args: Any, **kwargs: Any) -> Tree:
        run = torch.compiler.disable(EditedForward._run) if torch.compiler.is_dynamo_compiling() else EditedForward._run
        return run(self, args, kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        editor = Editor([rule for rule, _ in self._entries], {})
        editor.modules.append(self._module)
        output = editor.call(self.__wrapped__, args, kwargs)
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
