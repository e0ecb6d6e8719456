"""Applies edits while the original code runs."""

import copy
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from graphsurgeon._base import _torch, tree
from graphsurgeon._base._torch.fused_layers import may_fuse
from graphsurgeon._base.errors import GraphSurgeonError, Source, user_line
from graphsurgeon._base.interrupts import interruptible
from graphsurgeon._base.patching import compiler_paused
from graphsurgeon._base.tracing import local
from graphsurgeon._base.tree import Tree
from graphsurgeon._edit.edits.bypass import names_in_forward, requiring_calls, watching, weight_names, within_reach
from graphsurgeon._edit.edits.caches import cache_among, fill, vacancy_of
from graphsurgeon._edit.edits.closures import bare
from graphsurgeon._edit.edits.rules import Rule
from graphsurgeon._graphs.tape.grammar import NoSuchPart, ambiguous, fits, is_pattern, path_to, refuse_weight
from graphsurgeon._graphs.tape.names import parameter_names, reachable
from graphsurgeon._graphs.tape.tape import CallCounter, Node, Place, Tape
from graphsurgeon._runs.capture.patches import seeing_module_calls
from graphsurgeon._runs.capture.roles import describe

_MEANINGS = {"arguments": "an argument (write its position)", "mark": "a mark (rename it)"}


class Editor(TorchFunctionMode):
    """Applies rules at their sites during one call, as it sees modules, torch functions and marks go by."""

    changes_values = True  # Otherwise a checkpointed block may run again without it.
    edits_values = True  # Otherwise it only looks at them.

    def __init__(
        self, rules: Sequence[Rule], places: dict[Rule, Place], root: object = None, owner: object = None
    ) -> None:
        """`places` has those of the rules for fx names. With `root`, only what runs inside modules is edited.

        Such an editor rests while another of the same `owner` works: a trainer's hooks call one another.
        """
        self.owner, self.rules = owner, rules
        self.labels = {module: rule.label for rule in rules for module in rule.modules}
        self.applied: dict[Rule, Any] = {}  # With the shape of what each last gave.
        self.modules: list[nn.Module] = []  # Those being called, outermost first.
        self.called: set[nn.Module] = set()
        self.ran: set[nn.Module] = set()  # Those with rules whose own code ran too.
        self.failed_in: nn.Module | None = None
        self.pending: dict[nn.Module, list[Rule]] = {}  # For a module whose wrapper is running: the earlier rules.
        self._places, self._root = places, root
        self._rules: dict[Any, list[Rule]] = defaultdict(list)  # By module, or else by role.
        self._firsts: dict[Rule, Rule] = {}  # For a rival, the rule whose text it is another reading of.
        self._meant: dict[Rule, Rule] = {}
        for rule in rules:
            rivals = [replace(rule, **vars(rival), replaces=False) for rival in rule.rivals]
            self._firsts.update(dict.fromkeys(rivals, rule))
            for each in (rule, *rivals):
                role = "op" if each.role == "node" else each.role
                self._rules[each.owner if role in ("input", "output") else role].append(each)
        self._calls: Counter[Any] = Counter()
        self._op_calls, self._caller = CallCounter(), user_line() if places else None

    @property
    def needs_children(self) -> bool:
        """Whether the layer that is running may not take a fused path, since a site could lie inside it."""
        if not self.modules:
            return True
        inside = set(self.modules[-1].modules())
        ops = (rule for rule in self._rules.get("op", ()) if rule.within is None or not inside.isdisjoint(rule.within))
        return any(True for _ in ops) or any(module in self._rules for module in inside - {self.modules[-1]})

    @functools.cached_property
    def _signs(self) -> set[str]:
        """The names by which a parent could use an edited module without calling it."""
        return {name for module in self.labels if self.changes_values for name in ("forward", *weight_names(module))}

    @interruptible
    def during(self, fn: Callable[..., Tree], /, *args: Any, **kwargs: Any) -> Tree:
        outer = local.editors
        with seeing_module_calls(), compiler_paused(), self if "op" in self._rules else nullcontext():
            try:
                local.editors = (*(each for each in outer if each._root is None or each.owner is not self.owner), self)
                return fn(*args, **kwargs)
            finally:
                local.editors = outer

    def call(
        self, fn: Callable[..., Tree], args: tuple[Any, ...], kwargs: dict[str, Any], stand_in: Any = None
    ) -> Tree:
        """Call `fn`, or `stand_in` in its place, with the rules for its own arguments and result too."""

        def edited(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
            for rule in self._rules.get("arguments", ()):
                args, kwargs = self._edit_argument(rule, fn, args, kwargs)
            return self._edit_value(self._rules.get("result", ()), (stand_in or fn)(*args, **kwargs))

        return self.during(edited, args, kwargs)

    def resumed(self, block: Callable[..., Tree], is_outermost: bool) -> Callable[..., Tree]:
        """`block`, to be run again later under the edits as they stand now."""
        start = self._fork() if self.changes_values else None

        def again(*args: Any, **kwargs: Any) -> Tree:
            outer, local.editors = local.editors, () if is_outermost else local.editors
            try:
                return block(*args, **kwargs) if start is None else start._fork().during(block, *args, **kwargs)
            finally:
                local.editors = outer

        return again

    def _fork(self) -> "Editor":
        fork = copy.copy(self)
        vars(fork).update(
            {name: copy.copy(part) for name, part in vars(self).items() if isinstance(part, (dict, list))}
        )
        return fork

    def mark(self, value: Tree, name: str) -> Tree:
        rules = [rule for rule in self._rules.get("mark", ()) if name_fits(name, rule.owner)]
        return self._edit_value(self._due(("mark", name), rules), value)

    def marked(self, value: Tree, name: str) -> None:
        """A mark gave this value, with the changes of a rerun around this call."""

    def returned(self, module: nn.Module, value: Tree) -> None:
        """Likewise a module."""

    def _due(self, key: Hashable, rules: Sequence[Rule]) -> list[Rule]:
        call = self._calls[key]
        self._calls[key] += 1
        return [rule for rule in rules if rule.call in (None, call)]

    def _first_reading(self, rule: Rule) -> Rule:
        """Note that the call has this reading of a site."""
        first = self._firsts.get(rule, rule)
        if not is_pattern(rule.owner) and (meant := self._meant.setdefault(first, rule)) is not rule:
            ambiguous(first.label, [_MEANINGS.get(r.role, "a module (pass the module itself)") for r in (meant, rule)])
        return first

    def _apply(self, rule: Rule, /, *args: Any, **kwargs: Any) -> Tree:
        first = self._first_reading(rule)
        if _torch.in_custom_function():
            raise GraphSurgeonError(
                f"Cannot edit `{rule.label}` ({user_line()}): backward would run this checkpointed block or custom "
                "Function again without the edit. Use `use_reentrant=False`, or edit around the Function."
            )
        result = self._act(rule, first, args, kwargs)
        if result is None and not rule.replaces:
            raise GraphSurgeonError(f"The edit of `{rule.label}` returned None. Return the new value.")
        with _torch.no_function_modes():
            self.applied.pop(first, None)
            self.applied[first] = tuple(result.shape) if isinstance(result, Tensor) and not result.is_nested else None
        return result

    def _act(self, rule: Rule, first: Rule, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        return rule.action(*args, **kwargs)

    def _path(self, rule: Rule, value: Tree) -> tree.Path | None:
        """Where the rule's part is in a value. None if it has no such part, and the site may mean something else."""
        try:
            return path_to(tree.flatten(value)[0], rule.leaf, rule.label.removesuffix(rule.leaf)) if rule.leaf else ()
        except NoSuchPart as error:
            if rule.rivals or rule in self._firsts:
                return None
            if rule.role == "output" and rule.leaf[1:] in weight_names(rule.owner):
                refuse_weight(rule.label)
            reason = f"There is no `{rule.label}`: it is neither a module nor a part of one's value."
            raise GraphSurgeonError(str(error) or reason) from None

    def _edit_value(self, rules: Sequence[Rule], value: Tree) -> Tree:
        for rule in rules:
            if (path := self._path(rule, value)) is not None:
                value = tree.edit_at(value, path, functools.partial(self._apply, rule))
        return value

    def _edit_argument(
        self, rule: Rule, fn: Callable[..., Tree], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[tuple[Any, ...], dict[str, Any]]:
        names, wanted = parameter_names(fn), rule.arg
        position = wanted if isinstance(wanted, int) else names.index(wanted) if wanted in names else len(args)
        name = str(names[wanted] if isinstance(wanted, int) and 0 <= wanted < len(names) else wanted)
        is_positional = 0 <= position < len(args)
        if rule in self._firsts and isinstance(args[position] if is_positional else kwargs.get(name), nn.Module | None):
            return args, kwargs
        if is_positional:
            return (*args[:position], self._edit_value([rule], args[position]), *args[position + 1 :]), kwargs
        if name not in kwargs:
            raise GraphSurgeonError(f"Cannot edit `{rule.label}`: the call at {user_line()} passes no such argument.")
        return args, {**kwargs, name: self._edit_value([rule], kwargs[name])}

    def replaces(self, module: nn.Module) -> bool:
        """Whether something else will run in place of the call of `module` that is about to start."""
        if module in self.pending:
            return any(rule.replaces for rule in self.pending[module])
        return any(rule.replaces and rule.call in (None, self._calls[module]) for rule in self._rules.get(module, ()))

    def module_call(self, call: Callable[..., Tree], module: nn.Module, /, *args: Any, **kwargs: Any) -> Tree:
        if module is self._root and not self.modules:
            self._calls.clear()
        self.called.add(module)
        self.modules.append(module)
        try:
            call = self.attended(call, module)
            if module not in self._rules:
                return call(module, *args, **kwargs)
            if any(module in inner.pending for inner in local.editors[local.editors.index(self) + 1 :]):
                rules = []  # Ours went around that editor's wrapper.
            else:
                rules = self.pending[module] if module in self.pending else self._due(module, self._rules[module])
            return self._call_under(rules, call, module, args, kwargs)
        except Exception:
            self.failed_in = self.failed_in or module
            raise
        finally:
            for rule in self._rules.get("op", ()):
                self._calls.pop((rule, len(self.modules)), None)
            self.modules.pop()

    def attended(self, call: Callable[..., Tree], module: nn.Module) -> Callable[..., Tree]:
        """`call`, so that the module neither passes by an edit nor leaves its fused path for nothing."""
        if "op" in self._rules and may_fuse(module) and not self.needs_children:
            return _torch.without_function_mode(self)(call)
        if self._signs and not self._signs.isdisjoint(names := names_in_forward(module)):
            near = {each: self.labels[each] for each in within_reach(module) if each in self.labels}
            if near and "forward" in names:
                return lambda *args, **kwargs: requiring_calls(near, self.called, lambda: call(*args, **kwargs))
            if read := {each: label for each, label in near.items() if not names.isdisjoint(weight_names(each))}:
                return lambda *args, **kwargs: watching(read, self.modules, self.called, lambda: call(*args, **kwargs))
        return call

    def _call_under(
        self,
        rules: list[Rule],
        call: Callable[..., Tree],
        module: nn.Module,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
    ) -> Tree:
        """Later rules go around earlier ones."""
        if not rules:
            self.ran.add(module)
            return call(module, *args, **kwargs)
        *earlier, rule = rules
        if rule.role == "input":
            return self._call_under(earlier, call, module, *self._edit_argument(rule, module, args, kwargs))
        if not rule.replaces:
            return self._edit_value([rule], self._call_under(earlier, call, module, args, kwargs))
        if cache_among(args, kwargs) is not None:
            new = [each for _, each in reachable([("", bare(rule.action))])]
            if vacancy := vacancy_of(rule.label, module, new, self.modules[-2] if len(self.modules) > 1 else None):
                fill(vacancy, args, kwargs)
        outer = self.pending.copy()
        self.pending[module] = earlier
        try:
            return self._apply(rule, *args, **kwargs)
        finally:
            self.pending = outer

    def __torch_function__(
        self, func: Callable[..., Tree], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Tree:
        name, kwargs = describe(func).name, kwargs or {}
        if self._root is not None and not (self.modules and self in local.editors):
            return func(*args, **kwargs)
        place = self._op_calls.next("op", (name, _unless(self._caller, user_line()))) if self._places else None
        if not (rules := [rule for rule in self._rules["op"] if self._is_due(rule, name, place)]):
            return func(*args, **kwargs)
        in_place = (name.endswith("_") or kwargs.get("inplace")) and isinstance(args[0], Tensor)
        if not self.edits_values or (target := args[0] if in_place else kwargs.get("out")) is None:
            return self._op_under(rules, func, args, kwargs)
        # Others may hold the tensor that the op was to write, so they have to get the edited result in it.
        spare = tree.map_tensors(Tensor.clone, target)
        args, kwargs = ((spare, *args[1:]), kwargs) if in_place else (args, {**kwargs, "out": spare})
        template, results = tree.flatten(self._op_under(rules, func, args, kwargs))
        olds = tree.flatten(target)[1]
        for old, new in () if in_place else zip(olds, results, strict=False):
            if not old.numel():  # As the op itself would.
                old.resize_(new.shape)
        if [(each.shape, each.dtype) for each in results] != [(each.shape, each.dtype) for each in olds]:
            raise GraphSurgeonError(
                f"Cannot edit `{rules[-1].label}` at {user_line()}: the op works in place, so its edit has to keep the "
                "shape and dtype. Edit the module around it instead."
            )
        return tree.build(template, [old.copy_(new) for old, new in zip(olds, results, strict=True)])

    def _is_due(self, rule: Rule, name: str, place: Place | None) -> bool:
        if rule.role == "node":
            return self._places[rule] == place
        if not rule.owner.matches(name):
            return False
        if rule.within is not None and not (self.modules and self.modules[-1] in rule.within):
            return False
        key = rule, rule.within and len(self.modules)
        self._calls[key] += 1
        return rule.owner.call in (None, self._calls[key] - 1)

    def _op_under(
        self, rules: list[Rule], func: Callable[..., Tree], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Tree:
        start = max((position for position, rule in enumerate(rules) if rule.replaces), default=-1)
        if start < 0:
            return self._edit_value(rules, func(*args, **kwargs))
        if getattr(func, "__name__", "") in _REFLECTED:  # `1 - x` arrives as `x.__rsub__(1)`.
            args = (args[1], args[0])
        kwargs = {name: value for name, value in kwargs.items() if name not in ("inplace", "_stacklevel")}
        try:
            result = self._apply(rules[start], *args, **kwargs)
        except TypeError as error:
            raise GraphSurgeonError(self._misfit(rules[start], len(args), kwargs, error)) from error
        return self._edit_value(rules[start + 1 :], result)

    def _misfit(self, rule: Rule, count: int, keywords: Collection[str], error: TypeError) -> str:
        layer = ""
        if self.modules:
            path = next((path for path, each in self.modules[0].named_modules() if each is self.modules[-1]), "")
            layer = f" in `{path or type(self.modules[-1]).__name__}`"
        parameters = ", ".join(["x"] * bool(count) + ["*args"] * (count > 1) + ["**kwargs"] * bool(keywords))
        given = f"{count} positional argument{'s' * (count != 1)}" + "".join(f", `{name}=`" for name in keywords)
        return (
            f"Cannot replace `{rule.label}`{layer} ({user_line()}): the op is called with {given}, and its replacement "
            f"fails with TypeError: {error}. Take all of the op's arguments, as in `lambda {parameters}: ...`."
        )


def place_of_op(tape: Tape, node: Node) -> Place:
    """PyTorch's own layers cite the line that made the call, which need not be the same next time."""
    place = tape.place(node)
    return place._replace(owner=(node.name, _unless(tape.arguments.source, node.source)))


def _unless(caller: Source | None, source: Source) -> Source | None:
    return None if source == caller else source


def name_fits(name: str, owner: str) -> bool:
    return fits(name, owner) if is_pattern(owner) else name == owner


_REFLECTED = {f"__r{name}__" for name in ("sub", "div", "truediv", "floordiv", "mod", "pow", "matmul")}
