"""Turn edits into rules with their actions, for `rewrite` and `apply` alike. A factory that fails is undone."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NoReturn

import torch
from torch import nn

from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._edit.edits.closures import Homes, hold, homes_in
from graphsurgeon._edit.edits.edits import Edit
from graphsurgeon._edit.edits.rules import Rule, as_rules, rules_for
from graphsurgeon._edit.edits.undo import undone_on_error
from graphsurgeon._graphs.tape.grammar import Vocabulary, select_modules

_FACTORIES = ("wrap", "each")


def prepared(edits: Sequence[Edit], words: Vocabulary) -> list[tuple[list[Rule], nn.Module]]:
    """For each edit its rules, and the module that holds its parameters. Sites are checked before a factory runs."""
    resolved = [checked_rules(edit, words) for edit in edits]
    modules = list(dict.fromkeys(words.names.modules.values()))
    homes, grad = homes_in(modules), torch.is_grad_enabled()

    def act() -> list[tuple[list[Rule], nn.Module]]:
        return [(rules, _act(e, i, rules, homes)) for i, (e, rules) in enumerate(zip(edits, resolved, strict=True))]

    if any(edit.kind in _FACTORIES for edit in edits):
        # Weights that are made under `inference_mode` could never train.
        with undone_on_error(modules) as snapshot, torch.inference_mode(False), torch.set_grad_enabled(grad):
            found = snapshot.during(act)
            _check_not_copied([(edit, rules) for edit, (rules, _) in zip(edits, found, strict=True)], words)
    else:
        found = act()
    if modules and not any(module.training for module in modules):
        for _, holder in found:
            holder.eval()  # A new module starts in training mode, which nobody means in a model that is not.
    return found


def _check_not_copied(edits: list[tuple[Edit, list[Rule]]], words: Vocabulary) -> None:
    """An edit of a module does not reach a copy of it, which a factory may have put in its wrapper."""
    for edit, wraps in edits:
        others = {module for each, rules in edits if each is not edit for rule in rules for module in rule.modules}
        for wrap in wraps if edit.kind == "wrap" and others else ():
            present = set(wrap.action.modules()) if isinstance(wrap.action, nn.Module) else set()
            kinds = {type(module) for module in present if module not in words.names}
            for module in wrap.owner.modules():
                if module is not wrap.owner and module in others and module not in present and type(module) in kinds:
                    refuse_rebuilt(words.names.path(module), wrap.label)


def refuse_rebuilt(path: str, wrapped: str) -> NoReturn:
    raise GraphSurgeonError(
        f"Cannot edit `{path}`: the factory that wraps `{wrapped}` has rebuilt it. Make the wrap first, and then edit "
        "the result in a second call."
    )


def checked_rules(edit: Edit, words: Vocabulary) -> list[Rule]:
    rules = as_rules(select_modules(edit.site, words)) if edit.kind == "wrap" else rules_for(edit.site, words)
    for rule in rules:
        if (rule.call or 0) < 0:
            raise GraphSurgeonError(f"An edit cannot count calls from the end, as `{rule.label}` does. Count from #0.")
        if edit.kind == "each" and rule.role == "op" and rule.owner.call is None:
            raise GraphSurgeonError(
                f"`each=` makes its modules before any call, and cannot know how often `{rule.label}` runs. Name one "
                "call in each module, as in gs.op(name, within=modules, call=0)."
            )
        if edit.check is not None:
            edit.check(rule)
    if edit.kind != "each":
        return rules
    return [
        rule
        if module is None
        else replace(rule, within=[module], label=f"{words.names.path(module)}.{rule.owner.name}")
        for rule in rules
        for module in rule.within or (None,)
    ]


def _act(edit: Edit, number: int, rules: list[Rule], homes: Homes) -> nn.Module:
    is_factory = edit.kind in _FACTORIES
    holder = edit.new if isinstance(edit.new, nn.Module) and not is_factory else nn.Module()
    for rule in rules:
        rule.edit, rule.action = number, edit.new
        rule.replaces = edit.kind in ("replace", "wrap") and rule.is_call
        if is_factory:
            rule.action = edit.new(rule.owner) if edit.kind == "wrap" else edit.new()
            if not callable(rule.action):
                raise GraphSurgeonError(f"The factory for `{rule.label}` returned {rule.action!r}. Return a module.")
        if not is_factory and rule is not rules[0]:
            rule.action = rules[0].action
        elif rule.action is not holder:
            rule.action = hold(holder, rule.label if is_factory else "", rule.action, homes)
    return holder
