"""Modules that are swapped after `gs.rewrite`, as PEFT swaps a layer for an adapter around it."""

from collections.abc import Iterable

from torch import nn

from graphsurgeon._base._torch.module_tables import tables_of
from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._edit.edits.closures import bare
from graphsurgeon._edit.edits.rules import Rule
from graphsurgeon._graphs.tape.names import join, reachable


class Covered:
    """A module that an edit runs something else in place of, with its parts as they were then."""

    def __init__(self, rule: Rule) -> None:
        self.rule, self._module = rule, rule.owner
        self._parts = [
            (parent, name, child, join(path, name))
            for path, parent in rule.owner.named_modules()
            for name, child in tables_of(parent)[2].items()
            if child is not None
        ]

    def check(self) -> None:
        """Raise if a module was put there that would run in a model edited by hand, and here never does."""
        if self.rule.owner is not self._module:
            self._check_swap("", self._module, self.rule.owner)
        for parent, name, old, path in self._parts:
            if (new := tables_of(parent)[2].get(name)) is not old and new is not None:
                self._check_swap(path, old, new)

    def _check_swap(self, path: str, old: nn.Module, new: nn.Module) -> None:
        action = bare(self.rule.action)
        running = {
            part for _, each in reachable([("", action)]) if isinstance(each, nn.Module) for part in each.modules()
        }
        if new in running:
            return
        wraps, known = old in set(new.modules()), {id(p) for p in old.parameters()}
        brings_weights = any(id(p) not in known and (wraps or p.requires_grad) for p in new.parameters())
        is_passed_by = old in running and not wraps and new not in set(old.modules())
        if path and old not in running:  # By hand this part would be gone, unless the replacement has one by its name.
            namesake = dict(action.named_modules()).get(path) if isinstance(action, nn.Module) else None
            brings_weights = brings_weights and namesake is not None and type(namesake) is not type(new)
        if brings_weights or is_passed_by:
            raise GraphSurgeonError(
                f"`{join(self.rule.label, path) if path else self.rule.label}` was swapped for a {type(new).__name__} "
                f"after gs.rewrite. That would never run or train, since the edit of `{self.rule.label}` runs in its "
                "place. Make the edit with gs.apply before the swap, or leave this layer out of the swap."
            )


class Shown:
    """The new modules of some edits, and where a rewritten module shows them. What is swapped in there runs."""

    def __init__(self, holder: nn.Module, rules: Iterable[Rule]) -> None:
        places = {
            id(child): (parent, name)
            for parent in (holder, *(each for each in holder.children() if type(each) is nn.Module))
            for name, child in tables_of(parent)[2].items()
        }
        self._places = [(rule, *places[id(rule.action)]) for rule in rules if id(rule.action) in places]

    def follow(self) -> None:
        for rule, parent, name in self._places:
            if (now := tables_of(parent)[2].get(name)) is not None:
                rule.action = now
