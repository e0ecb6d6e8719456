"""Call a model as far as some sites, and no further, with a function applied at each."""

import dis
import functools
import sys
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

import torch
from torch import Tensor, nn

from graphsurgeon import _torch
from graphsurgeon._base import tree
from graphsurgeon._base.randomness import RandomState
from graphsurgeon._capture.state import ModuleState
from graphsurgeon._edits.editor import Editor
from graphsurgeon._edits.rules import Rule, rules_for
from graphsurgeon._errors import GraphSurgeonError, is_user_code
from graphsurgeon._rewrite.runtime.dry_run import dry_run
from graphsurgeon._tape.names import ModuleNames
from graphsurgeon._tape.sites import listed, name_ends, only
from graphsurgeon._tape.tape import Place

Tap = Callable[[Any], Any]  # Takes the site's value, and gives what the call goes on with.


class _Done(BaseException):
    """The user's `except Exception` must not catch it."""


@contextmanager
def leaving_buffers(names: ModuleNames) -> Iterator[None]:
    """The modules work on copies of their buffers. An error also undoes the random draws."""
    states, random = [ModuleState(module) for module in dict.fromkeys(names.modules.values())], RandomState()
    try:
        for state in states:
            kept = {name: b for name, b in state.buffers.items() if b is not None and not nn.parameter.is_lazy(b)}
            _torch.tables(state.module)[1].update({name: _torch.lazy_clone(b) for name, b in kept.items()})
        yield
    except BaseException:
        random.restore()
        raise
    finally:
        for state in states:
            state.restore()


def saveable(value: Any) -> Any:
    """With copies of its inference tensors, which autograd cannot save."""
    template, tensors = tree.flatten(value)
    if not any(tensor.is_inference() for tensor in tensors):
        return value
    return tree.build(template, [tensor.clone() if tensor.is_inference() else tensor for tensor in tensors])


def one_tensor(caller: str, label: str, value: Any) -> Tensor:
    template, tensors = tree.flatten(value)
    if len(tensors) != 1:
        leaves = [name for name, part in tree.walk(template, label) if type(part) is tree.Ref]
        advice = f"Name one of {listed(leaves)}." if leaves else "Name a tensor."
        raise GraphSurgeonError(f"{caller} needs one tensor, and `{label}` has {len(tensors)}. {advice}")
    return tensors[0]


class Taps:
    def __init__(self, caller: str, fn: Any, names: ModuleNames, keywords: Collection[str]) -> None:
        self._caller, self._fn, self.names, self._keywords = caller, fn, names, keywords
        self._places: dict[Rule, Place] = {}
        self._single: set[Rule] = set()  # Those that a whole call has shown to match once.

    def rules(self, site: Any) -> list[Rule]:
        if isinstance(site, str) and (name := site[: min(name_ends(site))]) in self._keywords:
            return [Rule("arguments", None, site, leaf=site[len(name) :], arg=name)]
        return rules_for(site, self.names, self._fn)

    def rule(self, site: Any) -> Rule:
        return only(site, self.rules(site))

    def call(self, args: tuple[Any, ...], kwargs: Mapping[str, Any], taps: Mapping[Rule, Tap]) -> None:
        for rule in taps:
            if rule.role == "node" and rule not in self._places:
                dry = dry_run(self._fn, self._fn, (), args, dict(kwargs))
                self._places[rule] = dry.tape.place(dry.sites.one(rule.label).node)
        editor = _Tapping(self, taps)
        try:
            editor.call(self._fn, *saveable((args, dict(kwargs))))
            self._single.update(editor.reached)
        except _Done:
            return
        for rule in taps.keys() - editor.reached:
            raise GraphSurgeonError(
                f"{self._caller} did not reach `{rule.label}`: the call has no such site. A module has to be called "
                "as `module(x)`, and its calls are counted from #0."
            )

    def _doubts(self, rule: Rule) -> list[FrameType]:
        """The running functions that may reach the site again, by the look of their code.

        An unnumbered site has to match once. Only running on can prove that, so we do so while there is a doubt.
        """
        if rule.call is not None or rule.role in ("arguments", "result", "node") or rule in self._single:
            return []
        frames, frame = [], sys._getframe()
        while frame.f_code is not Taps.call.__code__ and frame.f_back is not None:
            frames.append(frame)
            frame = frame.f_back
        if rule.role == "op":
            return [frame]
        paths = [path for path, module in self.names.modules.items() if module is rule.owner]
        if len(paths) > 1:
            return [frame]
        frames = [frame for frame in frames if is_user_code(frame.f_code) or frame.f_code.co_name == "forward"]
        words = {*(paths[0].split(".") if paths else [rule.owner]), *(frame.f_code.co_name for frame in frames)}
        found = []
        for frame in frames:
            mentions, loops = _outline(frame.f_code)
            around = [loop for loop in loops if frame.f_lasti in loop]
            offsets = [mentions.get(word, ()) for word in words]
            if (around and not paths) or any(
                len(o) > 1 or (o and any(o[0] in loop for loop in around)) for o in offsets
            ):
                found.append(frame)
        return found


@functools.lru_cache(maxsize=1024)
def _outline(code: CodeType) -> tuple[dict[str, list[int]], list[range]]:
    """Where the code loads each name, and its loops."""
    mentions: dict[str, list[int]] = {}
    loops = []
    for instruction in dis.get_instructions(code):
        if instruction.opname.startswith("LOAD_") and isinstance(instruction.argval, str):
            mentions.setdefault(instruction.argval, []).append(instruction.offset)
        elif "BACKWARD" in instruction.opname:
            loops.append(range(instruction.argval, instruction.offset))
    return mentions, loops


class _Tapping(Editor):
    changes_values = False

    def __init__(self, owner: Taps, taps: Mapping[Rule, Tap]) -> None:
        for rule, tap in taps.items():
            rule.action = functools.partial(self._reach, rule, tap)
        super().__init__(list(taps), owner._places)
        self._owner, self._count = owner, len(taps)
        self.reached: set[Rule] = set()
        self._doubts: list[FrameType] = []

    def call(self, fn: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        try:
            return super().call(fn, args, kwargs)
        finally:  # These form cycles, which would keep the call's tensors alive.
            self._doubts.clear()
            for rules in self._rules.values():
                for rule in rules:
                    rule.action = None

    def _reach(self, rule: Rule, tap: Tap, value: Any) -> Any:
        if rule in self.reached:
            example = f"`{rule.label}#0` or `{rule.label}#1`" if rule.role in ("output", "mark") else "one call with #"
            raise GraphSurgeonError(f"`{rule.label}` matches several values, and one is needed here. Name {example}.")
        self.reached.add(rule)
        with _torch.no_function_modes():
            value = tap(value)
        self._doubts += self._owner._doubts(rule)
        if rule.role != "result":
            self._stop_if_done()
        return value

    def _stop_if_done(self) -> None:
        if len(self.reached) == self._count:
            frame: Any = sys._getframe()
            while frame is not None and frame not in self._doubts:
                frame = frame.f_back
            if frame is None:
                raise _Done

    def module_call(self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        self._stop_if_done()
        return super().module_call(call, module, *args, **kwargs)


class Watched:
    """A tap that lets gradients be taken with respect to the site, whatever is written to its tensors later."""

    def __init__(self, caller: str, label: str) -> None:
        self._caller, self.label = caller, label
        self.template: Any = None
        self.edges: list[Any] = []  # For each tensor, or None if it has no gradient.

    def __call__(self, value: Any) -> Any:
        self.template, tensors = tree.flatten(value)
        passed = []
        for tensor in tensors:
            has_gradient = tensor.is_floating_point() or tensor.is_complex()
            if has_gradient:
                with torch.enable_grad():
                    source = tensor.clone() if tensor.is_inference() else tensor
                    tensor = (source if source.requires_grad else source.detach().requires_grad_()).clone()
            self.edges.append(torch.autograd.graph.get_gradient_edge(tensor) if has_gradient else None)
            passed.append(tensor)
        if not any(self.edges):
            kinds = ", ".join(dict.fromkeys(str(tensor.dtype) for tensor in tensors)) or "no tensor"
            raise GraphSurgeonError(
                f"{self._caller} cannot differentiate with respect to `{self.label}`, which is {kinds}. For token ids, "
                "name the embedding module instead."
            )
        return tree.build(self.template, passed)


class KeepingTap:
    """A tap that keeps the site's one tensor as it is now."""

    def __init__(self, caller: str, label: str) -> None:
        self._caller, self.label = caller, label

    def __call__(self, value: Any) -> Any:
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
