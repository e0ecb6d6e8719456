"""Call a model with a function applied at each of some sites, and end the call once it has no more to show."""

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from graphsurgeon._base import _torch, tree
from graphsurgeon._base._torch.module_tables import tables_of, weights_of
from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._base.randomness import RandomState
from graphsurgeon._base.tree import Template, Tree
from graphsurgeon._edit.edits.editor import Editor, place_of_op
from graphsurgeon._edit.edits.rules import Rule, rules_for, vocabulary_of
from graphsurgeon._edit.edits.stopping import ONCE, Done, called_once
from graphsurgeon._edit.edits.undo import Trial
from graphsurgeon._graphs.kernels.strides import exact_copy
from graphsurgeon._graphs.tape.grammar import InputOf, Op, Site, fits, is_pattern, listed, only
from graphsurgeon._graphs.tape.names import ModuleNames, join
from graphsurgeon._graphs.tape.sites import Sites
from graphsurgeon._graphs.tape.tape import Place
from graphsurgeon._runs.capture.saved_state import ModuleState

Tap = Callable[[Tree], Tree]  # Takes the site's value, and gives what the call goes on with.


@contextmanager
def leaving_buffers(names: ModuleNames) -> Iterator[None]:
    """The modules work on copies of their buffers. An error also undoes the random draws."""
    states, random = [ModuleState(module) for module in dict.fromkeys(names.modules.values())], RandomState()
    try:
        for state in states:
            kept = {name: b for name, b in state.buffers.items() if b is not None and not nn.parameter.is_lazy(b)}
            tables_of(state.module)[1].update({name: exact_copy(b) for name, b in kept.items()})
        yield
    except BaseException:
        random.restore()
        raise
    finally:
        for state in states:
            state.restore()


def saveable(value: Tree) -> Tree:
    """With copies of its inference tensors, which autograd cannot save."""
    template, tensors = tree.flatten(value)
    if not any(tensor.is_inference() for tensor in tensors):
        return value
    return tree.build(template, [tensor.clone() if tensor.is_inference() else tensor for tensor in tensors])


def one_tensor(caller: str, label: str, value: Tree) -> Tensor:
    template, tensors = tree.flatten(value)
    if len(tensors) != 1:
        leaves = [name for name, part in tree.walk(template, label) if type(part) is tree.Ref]
        advice = f"Name one of {listed(leaves)}." if leaves else "Name a tensor."
        raise GraphSurgeonError(f"{caller} needs one tensor, and `{label}` has {len(tensors)}. {advice}")
    return tensors[0]


class Taps:
    """Calls of one function on like arguments, each of which needs the values at some sites.

    A site has to have one value. The first call runs on to show that, unless it is known. Later ones end at the last.
    """

    def __init__(self, caller: str, fn: Callable[..., Tree], names: ModuleNames, keywords: Collection[str]) -> None:
        self._caller, self._fn, self.names = caller, fn, names
        self._words = vocabulary_of(fn, names, keywords)
        self._places: dict[Rule, Place] = {}
        self._single: set[Rule] = set()  # Those that a whole call has shown to match once.
        self._called_once = called_once(fn, names)

    def rules(self, site: Site) -> list[Rule]:
        return rules_for(site, self._words)

    def rule(self, site: Site) -> Rule:
        return only(site, self.rules(site))

    def weights(self, site: Site) -> list[tuple[str, Tensor]]:
        """The weights and buffers that a site names, with their names. A pattern means modules if it fits any."""
        held = {join(path, key): t for path, m in self.names.modules.items() for key, t in weights_of(m).items()}
        if isinstance(site, Tensor):  # The call may have a copy of a buffer.
            return [(name := self.names.tensors.get(id(site), "wrt"), held.get(name, site))]
        if not isinstance(site, str) or any(fits(name, site) for name in (*self.names.modules, *self._words.marks)):
            return []
        return [
            (name, tensor) for name, tensor in held.items() if name == site or (is_pattern(site) and fits(name, site))
        ]

    def label_of(self, rule: Rule, call: int) -> str:
        """The name of one call of a site."""
        if rule.role == "op":
            return repr(Op(rule.owner.name, call=call))
        if rule.role == "input":
            return repr(InputOf(f"{self.names.path(rule.owner)}#{call}", rule.arg))
        return f"{rule.label.removesuffix(rule.leaf)}#{call}{rule.leaf}"

    def is_single(self, rule: Rule) -> bool:
        """Whether the site is known to have only one value."""
        if rule.call is not None or rule.role in ONCE or rule in self._single:
            return True
        return rule.role in ("input", "output") and rule.owner in self._called_once

    def call(
        self,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
        taps: Mapping[Rule, Tap],
        optional: Collection[Rule] = (),
    ) -> None:
        """The `optional` sites may come any number of times."""
        for rule in taps:
            if (rule.role == "node" and rule not in self._places) or (rule.call or 0) < 0:
                self._look_up(rule, args, dict(kwargs))
        editor = _Tapping(self, taps, optional)
        try:
            editor.call(self._fn, *saveable((args, dict(kwargs))))
        except Done:
            return
        except Exception as error:
            # The layers past the last site need not accept the input, as a classifier does not a smaller image.
            if isinstance(error, GraphSurgeonError) or len(editor.reached) < len(taps):
                raise
        self._single.update(editor.reached.keys() - optional)
        for rule in (rule for rule in taps if rule not in editor.reached and rule not in optional):
            self.missed(rule)

    def missed(self, rule: Rule) -> NoReturn:
        advice = (
            "An op inside another torch function, as softmax is inside scaled_dot_product_attention, is not a site."
            if rule.role == "op"
            else "A module has to be called as `module(x)`, and its calls are counted from #0."
        )
        raise GraphSurgeonError(f"{self._caller} did not reach `{rule.label}`: the call has no such site. {advice}")

    def _look_up(self, rule: Rule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Only a whole call can tell an fx name, or which call is the last."""
        with Trial(self._fn, args, kwargs) as trial:
            tape = trial.record().tape
        text = rule.label if rule.role != "input" else f"{self.names.path(rule.owner)}#{rule.call}"
        node = Sites(tape, self._fn).one(text).node
        if rule.role == "node":
            self._places[rule] = place_of_op(tape, node)
        else:
            rule.call = tape.place(node).call
            rule.rivals = tuple(replace(rival, call=rule.call) for rival in rule.rivals)


class _Tapping(Editor):
    """Applies the taps during one call."""

    changes_values = False

    def __init__(self, owner: Taps, taps: Mapping[Rule, Tap], optional: Collection[Rule]) -> None:
        super().__init__(list(taps), owner._places)
        self._taps, self._optional = taps, optional
        self.reached: dict[Rule, int] = {}  # For an op, with the number of its call among all of that name.
        self._label_of = owner.label_of
        self._ops: Counter[Rule] = Counter()
        # Only a whole call can show that a name has one meaning.
        has_rivals = any(rival.leaf == rule.leaf for rule in taps if rule.role != "mark" for rival in rule.rivals)
        self._may_stop = not has_rivals and all(map(owner.is_single, taps))

    def _act(self, rule: Rule, first: Rule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        if first in self.reached and first not in self._optional:
            calls = (self.reached[first], self._ops[first] - 1) if rule.role == "op" else (0, 1)
            prefix = "gs." if rule.role in ("op", "input") else ""
            example = " or ".join(f"`{prefix}{self._label_of(rule, call)}`" for call in calls)
            raise GraphSurgeonError(f"`{rule.label}` matches several values, and one is needed here. Name {example}.")
        with _torch.no_function_modes():
            value = self._taps[first](args[0])
        self.reached[first] = self._ops[first] - 1
        if rule.role != "result":
            self._stop_if_done()
        return value

    def _is_due(self, rule: Rule, name: str, place: Place | None) -> bool:
        self._ops[rule] += rule.role == "op" and rule.owner.matches(name)
        return super()._is_due(rule, name, place)

    def _stop_if_done(self) -> None:
        if len(self.reached) == len(self._taps) and self._may_stop:
            raise Done

    def module_call(self, call: Callable[..., Tree], module: nn.Module, /, *args: Any, **kwargs: Any) -> Tree:
        self._stop_if_done()
        return super().module_call(call, module, *args, **kwargs)


class Watched:
    """A tap that lets gradients be taken with respect to the site, whatever is written to its tensors later."""

    def __init__(self, caller: str, label: str) -> None:
        self._caller, self.label = caller, label
        self.template: Template = None
        self.edges: list[Any] = []  # For each tensor, or None if it has no gradient.

    def __call__(self, value: Tree) -> Tree:
        self.template, tensors = tree.flatten(value)
        passed = []
        for given in tensors:
            tensor = given
            has_gradient = tensor.is_floating_point() or tensor.is_complex()
            if has_gradient:
                with torch.enable_grad():
                    source = tensor.clone() if tensor.is_inference() else tensor
                    tensor = (source if source.requires_grad else source.detach().requires_grad_()).clone()
            self.edges.append(torch.autograd.graph.get_gradient_edge(tensor) if has_gradient else None)
            passed.append(_like(given, tensor))
        if not any(self.edges):
            kinds = ", ".join(dict.fromkeys(str(tensor.dtype) for tensor in tensors)) or "no tensor"
            raise GraphSurgeonError(
                f"{self._caller} cannot differentiate with respect to `{self.label}`, which is {kinds}. For token ids, "
                "name the embedding module instead."
            )
        return tree.build(self.template, passed)


@contextmanager
def watched_weight(name: str, weight: Tensor) -> Iterator[Watched]:
    """For a block, it requires grad."""
    if not (weight.is_floating_point() or weight.is_complex()) or weight.is_inference():
        kind = "an inference tensor" if weight.is_inference() else weight.dtype
        raise GraphSurgeonError(f"gs.grad cannot differentiate by `{name}`, which is {kind}. Leave it out of `wrt`.")
    watched, was_tracked = Watched("gs.grad", name), weight.requires_grad
    try:
        watched.template, watched.edges = tree.FIRST, [torch.autograd.graph.get_gradient_edge(weight.requires_grad_())]
        yield watched
    finally:
        if not was_tracked:
            weight.requires_grad_(False)


def _like(given: Tensor, copy: Tensor) -> Tensor:
    """A tap's ops pass by a subclass's `__torch_function__`. The model's must not, and it may read attributes."""
    if type(copy) is not type(given) and not isinstance(given, nn.Parameter):
        with torch.enable_grad():
            copy = copy.as_subclass(type(given))
    if copy is not given:
        vars(copy).update({name: value for name, value in vars(given).items() if name not in vars(copy)})
    return copy


class WatchedCalls:
    """A tap that watches each call of a site apart."""

    def __init__(self, caller: str, label: str) -> None:
        self._caller, self._label = caller, label
        self.calls: list[Watched] = []

    def __call__(self, value: Tree) -> Tree:
        self.calls.append(Watched(self._caller, self._label))
        return self.calls[-1](value)


class KeepingTap:
    """A tap that keeps the site's one tensor as it is now."""

    def __init__(self, caller: str, label: str) -> None:
        self._caller, self.label = caller, label

    def __call__(self, value: Tree) -> Tree:
        self.tensor = one_tensor(self._caller, self.label, value).clone()
        return value


def gradients_at(total: Tensor, of: str, watched: list[Watched], create_graph: bool = False) -> list[Any]:
    """For each site, the gradient in the structure of its value."""
    edges = [edge for each in watched for edge in each.edges if edge is not None]
    found = (
        torch.autograd.grad(total, edges, None, True, create_graph, allow_unused=True) if total.requires_grad else ()
    )
    remaining, results = iter(found), []
    for each in watched:
        grads = [None if edge is None else next(remaining, None) for edge in each.edges]
        if all(grad is None for grad in grads):
            raise GraphSurgeonError(
                f"No gradient flows from `{of}` to `{each.label}`. It comes later or on another branch, or a `detach`, "
                "a `no_grad` block or an integer op lies between. gs.dependencies shows what affects the value."
            )
        results.append(tree.build(each.template, grads))
    return results
