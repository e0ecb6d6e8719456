"""`apply`: edit a model in place."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from itertools import takewhile
from typing import TypeVar

import torch
from torch import nn

from graphsurgeon._base._torch.fused_layers import may_fuse, never_calls_children
from graphsurgeon._base._torch.module_tables import has_forward_hooks, tables_of
from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._edit.edits.bypass import refuse_bypass, weight_names, within_reach
from graphsurgeon._edit.edits.closures import Homes, hold, homes_in
from graphsurgeon._edit.edits.edits import Edit
from graphsurgeon._edit.edits.layers import Followed, Removed, Skipped, as_module, first_input, remains_of
from graphsurgeon._edit.edits.owners import Entries, Tally, Watched, at_risk, own, watch
from graphsurgeon._edit.edits.prepare import checked_rules, prepared
from graphsurgeon._edit.edits.rules import Rule, vocabulary_of
from graphsurgeon._edit.edits.undo import undone_on_error
from graphsurgeon._edit.surgery.places import Places
from graphsurgeon._edit.surgery.saving import is_saved_by_config
from graphsurgeon._graphs.tape.grammar import Vocabulary
from graphsurgeon._graphs.tape.names import EDITS, ModuleNames, names_in, reachable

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
    words = vocabulary_of(model, names_in(model))
    for edit in edits:  # This checks every site before a factory runs.
        checked_rules(edit, words)
    given = [each for _, each in reachable([("", edit.new) for edit in edits]) if isinstance(each, nn.Module)]
    with undone_on_error([*model.modules(), *given]) as snapshot:
        snapshot.during(_make, model, edits, words)
    return model


def _make(model: nn.Module, edits: tuple[Edit, ...], words: Vocabulary) -> None:
    """Children are swapped edit by edit, so that a factory is given what earlier edits have made."""
    places, homes, owned = Places(model), homes_in(model.modules()), defaultdict(list)
    for edit in edits:
        is_wrap = edit.kind == "wrap"
        ((rules, _),) = prepared(
            [replace(edit, new=lambda m, e=edit: e.new(places.now(m))) if is_wrap else edit], words
        )
        tally = Tally()
        for rule in rules:
            if rule.role == "output" and rule.call is None and not rule.leaf and rule.owner is not model:
                new = _swapped(rule, places, homes)
                _check_called(rule, rule.owner, places, new)
                places.swap(rule.owner, new, is_wrap, [] if type(new) in (nn.Identity, Removed, Skipped) else None)
                continue
            for owner, its_rule in _owners(rule, model, words.names, places):
                _check_called(rule, rule.owner if rule.role in ("input", "output") else owner, places)
                owned[owner].append((its_rule, tally))
                tally.waiting += 1
    for owner, entries in owned.items():
        places.touch(owner)
        _install(owner, entries, places, homes)
    _watch_parents(places, list(owned), words.names)
    places.settle()


def require_model(caller: str, model: object) -> None:
    if not isinstance(model, nn.Module) or isinstance(model, torch.jit.ScriptModule) or "_gs_engine" in vars(model):
        what = "rewritten module" if "_gs_engine" in getattr(model, "__dict__", ()) else type(model).__name__
        raise GraphSurgeonError(f"{caller} changes an ordinary nn.Module in place, and got a {what}. Pass the model.")


def _swapped(rule: Rule, places: Places, homes: Homes) -> nn.Module:
    old = places.now(rule.owner)
    if rule.action is first_input:
        return remains_of(old)
    action = as_module(rule.action, homes, [parent for parent, _ in places.holders[rule.owner]])
    new = action if rule.replaces else Followed(old, action)
    if new is not rule.action:
        new.training = old.training
    return new


def _computes_alike(old: nn.Module, new: nn.Module) -> bool:
    """Whether using the weights of `new`, as a parent may do with those of `old`, is the same as calling it."""
    is_plain = "forward" not in vars(new) and not has_forward_hooks(new)
    return type(new).forward is type(old).forward and is_plain


def _check_called(rule: Rule, module: nn.Module, places: Places, new: nn.Module | None = None) -> None:
    is_skipped = any(never_calls_children(parent) for parent, _ in places.holders[module])
    if is_skipped and not (new is not None and _computes_alike(module, new)):
        refuse_bypass(rule.label)


def _watch_parents(places: Places, owners: list[nn.Module], names: ModuleNames) -> None:
    """Those whose code names the weights of an edited module may use them in place of a call, on some path."""
    edited = {new: old for old, new in places.swaps.items() if not _computes_alike(old, new)}
    edited |= {owner: owner for owner in owners}

    def described(modules: Iterable[nn.Module]) -> Watched:
        olds = {each: edited[each] for each in modules if each in edited}
        return {each: (names.path(old), weight_names(old)) for each, old in olds.items() if weight_names(old)}

    for parent in {above for old in edited.values() if len(places.holders[old]) == 1 for above in places.above(old)}:
        near = [each for each in within_reach(parent) if not isinstance(each, Followed)]  # That hides its weights.
        if at_risk(parent, watched := described(near)) and not may_fuse(parent):
            watch(parent, watched)
        if is_saved_by_config(type(parent)) and (watched := described(parent.children())):
            watch(parent, watched)  # Its trainers assign a `forward` of their own.


def _owners(rule: Rule, model: nn.Module, names: ModuleNames, places: Places) -> list[tuple[nn.Module, Rule]]:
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
        owner = places.holders[owner][0][0]
    return [(owner, rule)]


def _install(owner: nn.Module, entries: Entries, places: Places, homes: Homes) -> None:
    holder = Removed().train(owner.training)  # A `forward` that calls all of its children may call this too.
    host = next((module for module in owner.modules() if not isinstance(module, _CONTAINERS)), owner)
    for number, (rule, _) in enumerate(entries):
        rule.owner = places.now(rule.owner) if rule.role in ("input", "output") else rule.owner
        rule.action = hold(holder, str(number), rule.action, homes, [host])
    if any(tables_of(holder)):
        host.add_module(next(n for i in range(99) if not hasattr(host, n := EDITS + "_" * i)), holder)
    own(owner, entries)
