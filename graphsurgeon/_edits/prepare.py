"""Turn edits into rules with their actions, for `rewrite` and `apply` alike. It changes no model."""

import dis
import inspect
import itertools
from collections.abc import Sequence
from dataclasses import replace

from torch import nn

from graphsurgeon._edits.edits import Edit
from graphsurgeon._edits.layers import first_input, hold
from graphsurgeon._edits.rules import Rule, as_rules, rules_for
from graphsurgeon._errors import GraphSurgeonError
from graphsurgeon._tape.grammar import Vocabulary, select_modules


def prepared(edits: Sequence[Edit], words: Vocabulary) -> list[tuple[list[Rule], nn.Module]]:
    """For each edit its rules, and the module that holds its parameters. Sites are checked before a factory runs."""
    resolved = [_rules_of(edit, words) for edit in edits]
    found = [(rules, _act(edit, i, rules)) for i, (edit, rules) in enumerate(zip(edits, resolved, strict=True))]
    modules = words.names.modules.values()
    if modules and not any(module.training for module in modules):
        for _, holder in found:
            holder.eval()  # A new module starts in training mode, which nobody means in a model that is not.
    return found


def _rules_of(edit: Edit, words: Vocabulary) -> list[Rule]:
    rules = as_rules(select_modules(edit.site, words)) if edit.kind == "wrap" else rules_for(edit.site, words)
    for rule in rules:
        if (rule.call or 0) < 0:
            raise GraphSurgeonError(f"An edit cannot count calls from the end, as `{rule.label}` does. Count from #0.")
        if edit.kind == "each" and rule.role == "op" and rule.owner.call is None:
            raise GraphSurgeonError(
                f"`each=` makes its modules before any call, and cannot know how often `{rule.label}` runs. Name one "
                "call in each module, as in gs.op(name, within=modules, call=0)."
            )
    if edit.kind != "each":
        return rules
    return [
        rule
        if module is None
        else replace(rule, within=[module], label=f"{words.names.path(module)}.{rule.owner.name}")
        for rule in rules
        for module in rule.within or (None,)
    ]


def _returns_tuples(module: nn.Module) -> bool:
    """A caller that unpacks a pair would take a batch of two apart without an error."""
    forward = inspect.unwrap(type(module).forward)
    names = [each.opname for each in dis.get_instructions(forward)] if hasattr(forward, "__code__") else []
    return {last for last, name in itertools.pairwise(names) if name == "RETURN_VALUE"} == {"BUILD_TUPLE"}


def _act(edit: Edit, number: int, rules: list[Rule]) -> nn.Module:
    is_factory = edit.kind in ("wrap", "each")
    holder = edit.new if isinstance(edit.new, nn.Module) and not is_factory else nn.Module()
    for rule in rules:
        rule.edit, rule.action = number, first_input if edit.kind == "remove" else edit.new
        takes_arguments = rule.role in ("output", "op", "node") and not rule.leaf
        rule.replaces = edit.kind not in ("insert_after", "each") and takes_arguments
        if edit.kind == "remove" and not takes_arguments:
            raise GraphSurgeonError(f"gs.remove takes a module or an op, and `{rule.label}` is neither.")
        if edit.kind == "remove" and rule.role == "output" and _returns_tuples(rule.owner):
            raise GraphSurgeonError(
                f"gs.remove cannot pass one input through `{rule.label}`, which returns a tuple. Give its caller what "
                "that expects, as in gs.replace(site, lambda x, *_, **__: (x, None))."
            )
        if is_factory:
            rule.action = edit.new(rule.owner) if edit.kind == "wrap" else edit.new()
            if not callable(rule.action):
                raise GraphSurgeonError(f"The factory for `{rule.label}` returned {rule.action!r}. Return a module.")
        if rule.action is not holder and (is_factory or rule is rules[0]):
            hold(holder, rule.label if is_factory else "", rule.action)
    return holder
