"""Turn edits into rules with their actions, for `rewrite` and `apply` alike. It changes no model."""

from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from graphsurgeon._edits.edits import Edit
from graphsurgeon._edits.layers import hold
from graphsurgeon._edits.rules import Rule, as_rules, rules_for
from graphsurgeon._errors import GraphSurgeonError
from graphsurgeon._tape.grammar import Vocabulary, select_modules


def prepared(edits: Sequence[Edit], words: Vocabulary) -> list[tuple[list[Rule], nn.Module]]:
    """For each edit its rules, and the module that holds its parameters. Sites are checked before a factory runs."""
    resolved = [checked_rules(edit, words) for edit in edits]
    found = [(rules, _act(edit, i, rules)) for i, (edit, rules) in enumerate(zip(edits, resolved, strict=True))]
    modules = words.names.modules.values()
    if modules and not any(module.training for module in modules):
        for _, holder in found:
            holder.eval()  # A new module starts in training mode, which nobody means in a model that is not.
    return found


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


def _act(edit: Edit, number: int, rules: list[Rule]) -> nn.Module:
    is_factory = edit.kind in ("wrap", "each")
    holder = edit.new if isinstance(edit.new, nn.Module) and not is_factory else nn.Module()
    for rule in rules:
        rule.edit, rule.action = number, edit.new
        rule.replaces = edit.kind in ("replace", "wrap") and rule.is_call
        if is_factory:
            rule.action = edit.new(rule.owner) if edit.kind == "wrap" else edit.new()
            if not callable(rule.action):
                raise GraphSurgeonError(f"The factory for `{rule.label}` returned {rule.action!r}. Return a module.")
        if rule.action is not holder and (is_factory or rule is rules[0]):
            hold(holder, rule.label if is_factory else "", rule.action)
    return holder
