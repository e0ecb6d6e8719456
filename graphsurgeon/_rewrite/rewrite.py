"""`rewrite`: a module that is another with edits."""

from collections.abc import Callable
from typing import Any

from torch import fx, nn

from graphsurgeon._edits.edits import Edit
from graphsurgeon._edits.rules import Rule, as_rules, rules_for, vocabulary_of
from graphsurgeon._errors import GraphSurgeonError, require_callable
from graphsurgeon._rewrite.edited import _Rewrite
from graphsurgeon._rewrite.runtime.module import Rewritten, signature_of
from graphsurgeon._tape.grammar import Vocabulary, select_modules
from graphsurgeon._tape.names import names_in, reachable


def rewrite(fn: Any, *edits: Edit | Callable[[fx.GraphModule], fx.GraphModule]) -> nn.Module:
    """A module that is `fn` with `edits`. It shares `fn`'s parameters, and `fn` itself is unchanged.

    An edit comes from `gs.replace`, `gs.insert_after`, `gs.wrap` or `gs.extract`, or is an fx pass of your own.
    `extract` and passes apply after the others. New modules live under `gs_edits`.

    Example:
        >>> edited = gs.rewrite(lambda x: x.relu() + 1, gs.replace(gs.op("relu"), torch.abs))
        >>> edited(torch.tensor([-2.0]))
        tensor([3.])
    """
    require_callable("gs.rewrite", fn)
    names = names_in(fn)
    words = vocabulary_of(fn, names)
    for edit in edits:
        if not isinstance(edit, Edit) and (not callable(edit) or isinstance(edit, nn.Module)):
            raise GraphSurgeonError(f"A {type(edit).__name__} is no edit. Use gs.replace(site, new) or its kin.")
    local = [edit for edit in edits if isinstance(edit, Edit) and edit.kind != "extract"]
    # Every site is resolved before any factory runs.
    resolved = [rules_of(edit, words) for edit in local]
    new_modules = nn.Module()
    for number, (edit, rules) in enumerate(zip(local, resolved, strict=True)):
        new_modules.add_module(str(number), _prepare(edit, number, rules))
    if names.modules and not any(module.training for module in names.modules.values()):
        new_modules.eval()  # A new module starts in training mode, which nobody means in a model that is not.
    extracted = [site for edit in edits if isinstance(edit, Edit) and edit.kind == "extract" for site in edit.site]
    passes = [edit for edit in edits if not isinstance(edit, Edit)]
    engine = _Rewrite(fn, [rule for rules in resolved for rule in rules], extracted, passes)
    return Rewritten(engine, signature_of(fn), edits=new_modules if local else None)


def rules_of(edit: Edit, words: Vocabulary) -> list[Rule]:
    rules = as_rules(select_modules(edit.site, words)) if edit.kind == "wrap" else rules_for(edit.site, words)
    for rule in rules:
        if (rule.call or 0) < 0:
            raise GraphSurgeonError(f"An edit cannot count calls from the end, as `{rule.label}` does. Count from #0.")
    return rules


def _prepare(edit: Edit, number: int, rules: list[Rule]) -> nn.Module:
    """Give the rules their actions, and return the module that holds the edit's parameters."""
    holder = edit.new if isinstance(edit.new, nn.Module) and edit.kind != "wrap" else nn.Module()
    for rule in rules:
        rule.edit, rule.action = number, edit.new
        rule.replaces = edit.kind != "insert_after" and rule.role in ("output", "op", "node") and not rule.leaf
        if edit.kind == "wrap":
            rule.action = edit.new(rule.owner)
            if not callable(rule.action):
                raise GraphSurgeonError(f"The factory for `{rule.label}` returned {rule.action!r}. Return a module.")
        if rule.action is not holder and (edit.kind == "wrap" or rule is rules[0]):
            _hold(holder, rule.label if edit.kind == "wrap" else "", rule.action)
    return holder


def _hold(holder: nn.Module, label: str, action: Any) -> None:
    """Register the modules and parameters that `action` is or closes over."""
    for name, value in reachable([(label, action)]):
        if isinstance(value, (nn.Module, nn.Parameter)):
            key = (name if value is action else f"{label}.{name}").strip(".").replace(".", "_") or "new"
            while hasattr(holder, key):
                key += "_"
            setattr(holder, key, value)
