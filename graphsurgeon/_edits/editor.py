"""Applies edits while the original code runs, so that a recording holds the edited program, guards and all."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from graphsurgeon import _torch
from graphsurgeon._base.interrupts import interruptible
from graphsurgeon._base.modes import is_checkpoints
from graphsurgeon._base.patching import compiler_paused
from graphsurgeon._base.tracing import local
from graphsurgeon._capture.functions import describe
from graphsurgeon._capture.patches import seeing_module_calls
from graphsurgeon._edits.rules import Rule, edit_leaf
from graphsurgeon._errors import GraphSurgeonError, user_line
from graphsurgeon._tape.names import parameter_names
from graphsurgeon._tape.tape import CallCounter, Place


class Editor(TorchFunctionMode):
    """For one call. Being a function mode also keeps fused attention layers calling their children."""

    changes_values = True

    def __init__(self, rules: Sequence[Rule], places: dict[Rule, Place], root: Any = None) -> None:
        """`places` has those of the rules for fx names. With `root`, only what runs inside modules is edited."""
        self.applied: dict[Rule, Any] = {}  # With the shape of what each last gave.
        self.modules: list[nn.Module] = []  # Those being called, outermost first.
        self.called: set[nn.Module] = set()
        self.failed_in: nn.Module | None = None
        self._places, self._root = places, root
        self._rules: dict[Any, list[Rule]] = defaultdict(list)
        for rule in rules:
            kind = "op" if rule.role in ("op", "node") else rule.role
            self._rules[
                rule.owner if kind in ("input", "output") else (kind, rule.owner if kind == "mark" else None)
            ].append(rule)
        self._calls: Counter[Any] = Counter()
        self._op_calls = CallCounter()
        self.pending: dict[nn.Module, list[Rule]] = {}  # For a module whose wrapper is running: the earlier rules.

    @interruptible
    def during(self, fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        outer = local.editors
        with seeing_module_calls(), compiler_paused(), self:
            try:
                local.editors = (*outer, self)
                return fn(*args, **kwargs)
            finally:
                local.editors = outer

    def call(self, fn: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return self.during(self._call, fn, args, kwargs)

    def _call(self, fn: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        for rule in self._rules.get(("arguments", None), ()):
            args, kwargs = self._edit_argument(rule, fn, args, kwargs)
        return self._edit_value(self._rules.get(("result", None), ()), fn(*args, **kwargs))

    def mark(self, value: Any, name: str) -> Any:
        return self._edit_value(self._due(("mark", name)), value)

    def _due(self, key: Any) -> list[Rule]:
        call = self._calls[key]
        self._calls[key] += 1
        return [rule for rule in self._rules.get(key, ()) if rule.call in (None, call)]

    def _apply(self, rule: Rule, /, *args: Any, **kwargs: Any) -> Any:
        is_dry = local.recorder is not None and local.recorder.builder.is_dry
        is_recomputed = is_checkpoints(_torch.saved_tensor_hooks()) or _torch.in_custom_function()
        if is_recomputed and not is_dry and (self.changes_values or _torch.in_custom_function()):
            raise GraphSurgeonError(
                f"Cannot edit `{rule.label}` ({user_line()}): backward would run this checkpointed block or custom "
                "Function again without the edit. Use `use_reentrant=False`, and call the rewritten module itself."
            )
        result = rule.action(*args, **kwargs)
        if result is None and not rule.replaces:
            raise GraphSurgeonError(f"The edit of `{rule.label}` returned None. Return the new value.")
        with _torch.no_function_modes():
            self.applied.pop(rule, None)
            self.applied[rule] = tuple(result.shape) if isinstance(result, Tensor) and not result.is_nested else None
        return result

    def _edit_value(self, rules: Sequence[Rule], value: Any) -> Any:
        for rule in rules:
            value = edit_leaf(value, rule, lambda part, rule=rule: self._apply(rule, part))  # type: ignore[misc]
        return value

    def _edit_argument(self, rule: Rule, fn: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        names, wanted = parameter_names(fn), rule.arg
        position = wanted if isinstance(wanted, int) else names.index(wanted) if wanted in names else len(args)
        if position < len(args):
            return (*args[:position], self._edit_value([rule], args[position]), *args[position + 1 :]), kwargs
        name = names[wanted] if isinstance(wanted, int) and wanted < len(names) else wanted
        if name not in kwargs:
            raise GraphSurgeonError(f"Cannot edit `{rule.label}`: the call at {user_line()} passes no such argument.")
        return args, {**kwargs, str(name): self._edit_value([rule], kwargs[str(name)])}

    def replaces(self, module: nn.Module) -> bool:
        """Whether something else will run in place of the call of `module` that is about to start."""
        if module in self.pending:
            return any(rule.replaces for rule in self.pending[module])
        return any(rule.replaces and rule.call in (None, self._calls[module]) for rule in self._rules.get(module, ()))

    def module_call(self, call: Callable[..., Any], module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if module is self._root and not self.modules:
            self._calls.clear()
        self.called.add(module)
        self.modules.append(module)
        try:
            if any(module in inner.pending for inner in local.editors[local.editors.index(self) + 1 :]):
                rules = []  # Ours went around that editor's wrapper.
            else:
                rules = self.pending[module] if module in self.pending else self._due(module)
            return self._call_under(rules, call, module, args, kwargs)
        except Exception:
            self.failed_in = self.failed_in or module
            raise
        finally:
            self.modules.pop()

    def _call_under(self, rules: list[Rule], call: Any, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        """Later rules go around earlier ones."""
        if not rules:
            return call(module, *args, **kwargs)
        *earlier, rule = rules
        if rule.role == "input":
            return self._call_under(earlier, call, module, *self._edit_argument(rule, module, args, kwargs))
        if not rule.replaces:
            return self._edit_value([rule], self._call_under(earlier, call, module, args, kwargs))
        outer = self.pending.copy()
        self.pending[module] = earlier
        try:
            return self._apply(rule, *args, **kwargs)
        finally:
            self.pending = outer

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        rules, kwargs = self._rules.get(("op", None)), kwargs or {}
        if not rules or (self._root is not None and not self.modules):
            return func(*args, **kwargs)
        name = describe(func).name
        place = self._op_calls.next("op", (name, user_line())) if self._places else None
        module = self.modules[-1] if self.modules else None
        rules = [
            rule
            for rule in rules
            if (self._places[rule] == place if rule.role == "node" else rule.owner.matches(name))
            and (rule.within is None or module in rule.within)
        ]
        if not rules:
            return func(*args, **kwargs)
        if not (name.endswith("_") or kwargs.get("inplace")) or not isinstance(args[0], Tensor):
            return self._op_under(rules, func, args, kwargs)
        # Others may hold the tensor that the op was to write, so they have to get the edited result in it.
        result = self._op_under(rules, func, (args[0].clone(), *args[1:]), kwargs)
        is_alike = isinstance(result, Tensor) and (result.shape, result.dtype) == (args[0].shape, args[0].dtype)
        if not is_alike:
            raise GraphSurgeonError(
                f"Cannot edit `{rules[-1].label}` at {user_line()}: the op works in place, so its edit has to keep the "
                "shape and dtype. Edit the module around it instead."
            )
        return args[0].copy_(result)

    def _op_under(self, rules: list[Rule], func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        start = max((position for position, rule in enumerate(rules) if rule.replaces), default=-1)
        if start < 0:
            return self._edit_value(rules, func(*args, **kwargs))
        if getattr(func, "__name__", "") in _REFLECTED:  # `1 - x` arrives as `x.__rsub__(1)`.
            args = (args[1], args[0])
        kwargs = {name: value for name, value in kwargs.items() if name not in ("inplace", "_stacklevel")}
        return self._edit_value(rules[start + 1 :], self._apply(rules[start], *args, **kwargs))


_REFLECTED = {f"__r{name}__" for name in ("sub", "div", "truediv", "floordiv", "mod", "pow", "matmul")}
