"""`extract`: take the values at some sites while the original code runs, and end the call after the last."""

from collections import Counter
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor, nn

from graphsurgeon._base import _torch, tree
from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._base.tracing import local
from graphsurgeon._base.tree import Template, Tree
from graphsurgeon._edit.edits.editor import Editor, name_fits
from graphsurgeon._edit.edits.rules import Rule, rules_for
from graphsurgeon._edit.edits.stopping import ONCE, Done
from graphsurgeon._graphs.tape.grammar import InputOf, Site, Vocabulary, is_pattern, no_such_site, short
from graphsurgeon._graphs.tape.names import parameter_name
from graphsurgeon._graphs.tape.tape import Place
from graphsurgeon._runs.capture.roles import describe


class Extraction:
    """The sites, and how often the latest whole call reached each."""

    def __init__(self, sites: list[Site], words: Vocabulary, fn: Callable[..., Tree], verb: str = "extract") -> None:
        self.words, self.fn, self.verb = words, fn, verb
        self.sites = [(site, rules_for(site, words)) for site in sites]
        self.wanted = {rule: rule.call for _, rules in self.sites for rule in rules}
        for rule in self.wanted:  # Every call is seen, and one is chosen at the end.
            rule.call, rule.rivals = None, tuple(replace(rival, call=None) for rival in rule.rivals)
        self.counts: Counter[Rule] | None = None

    def needs(self, known: Counter[Rule] | None) -> Counter[Rule] | None:
        """How many values of each site a call has to take before it ends. None if it has to run on.

        `known` is how often this very call would reach each, if that is certain.
        """
        needs: Counter[Rule] = Counter()
        for rule, call in self.wanted.items():
            if call is not None and call >= 0 and not is_pattern(rule.owner):
                needs[rule] = call + 1 if known is None else min(call + 1, known[rule])
            elif known is not None:
                needs[rule] = known[rule]
            elif rule.role in ONCE:
                needs[rule] = 1
            else:
                return None
        return needs


class _Taken(NamedTuple):
    """One value of a site."""

    rule: Rule
    name: str  # Without the number of the call.
    template: Template
    tensors: list[Any]  # As `keep` gave them.


class Finder(Editor):
    """Sees the sites' values during one call, after any edits and the changes of a rerun around it."""

    changes_values = edits_values = False

    def __init__(
        self,
        extraction: Extraction,
        places: dict[Rule, Place],
        keep: Callable[[Tensor, str], Any],
        counts: Counter[Rule] | None = None,
        at_last: Callable[[], None] = lambda: None,
    ) -> None:
        """It holds no tensor: what `keep(tensor, a new name)` gives stands for each.

        `counts` is how often a call reaches each site. With that, `at_last` is called once the last has come.
        """
        super().__init__(list(extraction.wanted), places)
        self._extraction, self._keep, self._at_last = extraction, keep, at_last
        self._expected, self._enough = counts, counts and extraction.needs(counts)
        self._late = {key: rules for key, rules in self._rules.items() if key == "mark" or not isinstance(key, str)}
        self._rules.update({key: [r for r in rules if r.role == "input"] for key, rules in self._late.items()})
        self._taken: list[_Taken] = []
        self._names, self._op = _torch.FxNamespace(), ""
        self.counts: Counter[Rule] = Counter()

    def _act(self, rule: Rule, first: Rule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        self._take(rule, first, args[0], self._op if rule.role == "op" else None)
        return args[0]

    def returned(self, module: nn.Module, value: Tree) -> None:
        if module in self._late and not any(module in editor.pending for editor in local.editors):
            self._take_parts([rule for rule in self._late[module] if rule.role == "output"], value, None)
        self._stop_if_done()

    def marked(self, value: Tree, name: str) -> None:
        self._take_parts([rule for rule in self._late.get("mark", ()) if name_fits(name, rule.owner)], value, name)
        self._stop_if_done()

    def __torch_function__(
        self, func: Callable[..., Tree], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Tree:
        name = describe(func).name
        if any([rule.role == "op" and rule.owner.matches(name) for rule in self._rules["op"]]):
            self._op = "%" + self._names.create_name(name, None)
        return super().__torch_function__(func, types, args, kwargs)

    def _take_parts(self, rules: list[Rule], value: Tree, name: str | None) -> None:
        for rule in rules:
            if (path := self._path(rule, value)) is not None:
                template, tensors = tree.flatten(value)
                self._take(rule, self._first_reading(rule), tree.build(tree.template_at(template, path), tensors), name)

    def _take(self, rule: Rule, first: Rule, value: Tree, name: str | None) -> None:
        if rule.role in ("input", "output"):
            name = self._extraction.words.names.path(rule.owner) or type(rule.owner).__name__
        elif rule.role == "arguments" and isinstance(rule.arg, int):
            name = parameter_name(self._extraction.fn, rule.arg)
        template, tensors = tree.flatten(value)
        kept = [self._keep(tensor, f"{len(self._taken)}.{i}") for i, tensor in enumerate(tensors)]
        self._taken.append(_Taken(rule, name or rule.label.removesuffix(rule.leaf), template, kept))
        self.counts[first] += 1
        if rule.role != "output" and rule.role != "mark":
            self._stop_if_done()

    def _stop_if_done(self) -> None:
        if self._enough and self.counts >= self._enough:
            self._at_last()

    def chosen(self, is_whole: bool = True) -> list[dict[str, _Taken]]:
        """The values of each site, by their labels. A call that `is_whole` has to have reached each."""
        values, counts = [], self._expected or self.counts
        totals = Counter((taken.rule, taken.name) for taken in self._taken)
        for site, rules in self._extraction.sites:
            seen: Counter[Hashable] = Counter()
            found = {}
            for taken in self._taken:
                rule, key = taken.rule, (taken.rule, taken.name)
                if (first := self._firsts.get(rule, rule)) in rules:
                    number, call, total = seen[key], self._extraction.wanted[first], totals[key]
                    seen[key] += 1
                    if call in (None, number, number - total):
                        is_repeated = total > 1 or (call is not None and counts[first] > 1)
                        label = f"{taken.name}#{number}" if is_repeated else taken.name
                        found[repr(InputOf(label, rule.arg)) if rule.role == "input" else label + rule.leaf] = taken
            if is_whole and not found:
                if isinstance(site, str) and rules[0].role == "mark":
                    no_such_site(site, self._extraction.words)
                verb = self._extraction.verb
                raise GraphSurgeonError(f"Cannot {verb} `{short(site)}`: this call never reaches it. Check the site.")
            if isinstance(site, str) and len(found) == 1 and not is_pattern(site):
                found = {site: found.popitem()[1]}
            values.append(found)
        return values


class Extractor(Finder):
    """Takes the sites' values, and ends the call if no more can come."""

    has_stopped = False

    def __init__(self, extraction: Extraction, places: dict[Rule, Place], at_last: Callable[[], None]) -> None:
        """`at_last` is called once the sites have come as often as in the call before, if more might follow."""
        needs = extraction.counts and extraction.needs(None)  # The first call runs on, to check the sites.
        super().__init__(extraction, places, _Kept, extraction.counts, self._stop if needs else at_last)
        self._enough = needs or extraction.counts

    def _take(self, rule: Rule, first: Rule, value: Tree, name: str | None) -> None:
        _need_values()
        super()._take(rule, first, value, name)

    def _stop(self) -> None:
        self.has_stopped = True
        raise Done

    def extract(self, call: Callable[..., Tree], args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
        """`call` stands for the function."""
        with suppress(Done):
            self.call(self._extraction.fn, args, kwargs, call)
        _need_values()
        found = {label: taken for each in self.chosen() for label, taken in each.items()}
        return {label: tree.build(t.template, [kept.value() for kept in t.tensors]) for label, t in found.items()}


class _Kept:
    """A tensor, with a copy that stands in for it if it is written later."""

    def __init__(self, tensor: Tensor, _: str) -> None:
        self._tensor, self._copy = tensor, tensor.clone()
        with _torch.no_function_modes():
            self._version = None if tensor.is_inference() else _torch.version(tensor)

    def value(self) -> Tensor:
        with _torch.no_function_modes():
            return self._tensor if _torch.version(self._tensor) == self._version else self._copy


def _need_values() -> None:
    """A placeholder does not count the writes to it."""
    if local.following is not None:
        local.following.need_values("`extract` takes a value")
