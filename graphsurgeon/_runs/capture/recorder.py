"""The function mode that turns each torch call, and each custom Function, into a node."""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from graphsurgeon._base import _torch, bytecode, tree
from graphsurgeon._base._torch.grad_nodes import function_of
from graphsurgeon._base._torch.module_tables import has_global_forward_hooks
from graphsurgeon._base.tree import Template, Tree
from graphsurgeon._graphs.autograd.history import watch_write
from graphsurgeon._graphs.kernels.audit import Kernels
from graphsurgeon._graphs.tape.changes import Change, change_leaves, changes_at
from graphsurgeon._graphs.tape.tape import FUNCTION, GRAD, GUARD, LAYOUT_GUARD, OP, OPERATORS, Node
from graphsurgeon._runs.capture.boundaries import Boundaries
from graphsurgeon._runs.capture.builder import Builder, LazyTensor
from graphsurgeon._runs.capture.roles import Described, Role, describe
from graphsurgeon._runs.capture.verdicts import Unwatched, kind_of_call, remember, verdicts

_ATOMS = tree.ATOMS
_ORDINARY, _CONSTANT, _LAYOUT, _VIEW, _ATTENTION = Role.ORDINARY, Role.CONSTANT, Role.LAYOUT, Role.VIEW, Role.ATTENTION
# Where these have nothing to do, the code gets a tag, as from `nn.Dropout`, so that their results can be changed.
_TAGGED = frozenset("dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout type type_as".split())


class Recorder(TorchFunctionMode):
    """The function mode that runs each outermost torch call or custom Function, and adds it to the tape as a node."""

    def __init__(self, builder: Builder, boundaries: Boundaries) -> None:
        self.builder, self.boundaries = builder, boundaries
        # A custom Function whose `forward` is about to be called.
        self.starting: tuple[_torch.AutogradNode, Node] | None = None
        self.callbacks: dict[Any, Node] = {}  # Python code that backward will call.
        self._kernels = Kernels((), [])  # Of the latest node.
        self._may_be_tracked = has_global_forward_hooks()
        self._changes_ops = any(place.role == "op" for place in boundaries.changes)

    def __torch_function__(
        self, func: Callable[..., Tree], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Tree:
        builder = self.builder
        described = describe(func)
        role = described.role
        if builder.depth or role is _CONSTANT:
            return func(*args, **kwargs) if kwargs else func(*args)
        if _torch.in_func_transform():
            builder.escape("uses a `torch.func` transform")
            with builder.paused():
                return func(*args, **(kwargs or {}))

        node = builder.start(OP, described.name, role is _ATTENTION)
        node.func = func
        if described.name in OPERATORS:
            node.is_operator = is_called_by_operator(sys._getframe())
        flatten = tree.Flattener()
        node.args = [value if type(value) in _ATOMS else flatten(value) for value in args]
        if kwargs:
            node.kwargs = {key: value if type(value) in _ATOMS else flatten(value) for key, value in kwargs.items()}
        try:
            node.inputs = builder.slots(flatten.leaves)
        except LazyTensor:
            builder.escape("initializes a lazy module")
            with builder.paused():
                return func(*args, **(kwargs or {}))
        values = builder.values
        reals = [values[slot] for slot in node.inputs]
        # A default device is a mode below this one, which a later call of the node would not be under.
        if _torch.takes_default_device(func) and node.kwargs.get("device") is None and _torch.default_device():
            node.kwargs = {**node.kwargs, "device": _torch.default_device()}

        if (self._may_be_tracked and _called_by("torch.utils.module_tracker")) or (
            node.name == "grad_fn" and _called_by("torch.utils.checkpoint")
        ):
            with builder.paused():
                return node.call(reals)
        if role is _LAYOUT:
            result = node.call(reals)
            # A rerun may put another tensor in a weight's place. That gets the weight's layout, but not its flags.
            is_flag = builder.serves_reruns and node.name in ("requires_grad", "is_leaf")
            if node.inputs and (is_flag or len(reals) > 1 or not isinstance(reals[0], nn.Parameter)):
                node.kind, node.result = LAYOUT_GUARD, tree.flatten(result)[0] if type(result) is tuple else result
                builder.add(node, ())
            return result
        if role is _VIEW and len(reals) == 1 and type(reals[0]) is Tensor and _torch.count_dispatch_modes() == 1:
            self._kernels = Kernels(reals, [])
            result = self._unwatched(node, reals)
        elif role is _ORDINARY and described.is_pytorchs and reals and not flatten.skipped:
            result = self._by_verdict(node, reals)
        else:
            self._prepare(node, described, reals)
            result = self._audited(node, node.call, reals)
        is_new = type(result) is Tensor and id(result) not in builder.slot_of
        if is_new and reals and not (node.writes or flatten.skipped or self._changes_ops or self.boundaries.hook):
            # A short cut through `_finish` for nearly all ops.
            node.result, builder.slot_of[id(result)] = tree.FIRST, len(values)
            builder.add(node, (result,))
            builder.results[node.index] = self._kernels
            return result
        if flatten.skipped:
            _copy_arrays(node)
            if isinstance(result, Tensor):
                builder.note_if_borrowed(result)
        return self._finish(node, role, result, flatten.leaves, reals)

    def _by_verdict(self, node: Node, reals: list[Tensor]) -> Tree:
        builder = self.builder
        signature = kind_of_call(node, reals) if _torch.count_dispatch_modes() == 1 else None
        if (verdict := verdicts.get(signature)) is None:
            result = self._audited(node, node.call, reals)
            if signature is not None and signature not in verdicts:
                remember(signature, node, self._kernels, result)
            return result
        result = self._unwatched(node, reals)
        node.costs, builder.copies = verdict.costs, False
        builder.born.add(_torch.storage_id(result))
        self._kernels = Unwatched(reals, verdict, result, builder.snapshot(result))
        return result

    def _unwatched(self, node: Node, reals: list[Tensor]) -> Tree:
        self.builder.depth = 1
        try:
            with _torch.no_dispatch_modes():
                return node.call(reals)
        except (RuntimeError, IndexError):
            self.builder.note_error(node)
            raise
        finally:
            self.builder.depth = 0

    def _prepare(self, node: Node, described: Described, reals: list[Tensor]) -> None:
        builder = self.builder
        if described.role is Role.GRAD:
            node.kind = GRAD
        elif described.role is Role.ESCAPE:
            builder.escape(described.escape)
        elif described.role is Role.FLAGS:
            if node.name == "register_hook":
                self.callbacks[node.args[1]] = node
                if builder.tape.storages[node.inputs[0]] not in builder.born:
                    builder.escape("registers a hook on a tensor that outlives the call")
            if not (isinstance(reals[0], nn.Parameter) and reals[0].requires_grad and _asks_for_grad(node)):
                builder.before_write(reals[0])
                node.writes = node.inputs[:1]

    def _audited(self, node: Node, call: Callable[[list[Tensor]], Tree], tensors: list[Tensor]) -> Tree:
        builder = self.builder
        self._kernels = Kernels(tensors, [])
        builder.kernels = None if node.kind is GRAD else self._kernels.kernels  # That is never played back.
        builder.depth, builder.current, builder.active, builder.copies = 1, node, True, node.kind is FUNCTION
        try:
            return call(tensors)
        except Exception as error:
            # Python itself probes with these two, for operators and attributes. Others steer the user's code.
            if not isinstance(error, (TypeError, AttributeError)):
                builder.note_error(node)
            raise
        finally:
            builder.depth, builder.current, builder.active = 0, None, False
            builder.finish_node(node)

    def _finish(self, node: Node, role: Role, result: Tree, passed: list[Tensor], reals: list[Tensor]) -> Tree:
        builder = self.builder
        if node.name == "register_hook":
            outputs: list[Tensor] = []
        else:
            node.result, outputs = tree.flatten(result)
        if not node.writes:
            if not outputs and (not reals or result is NotImplemented):
                return result
            if not outputs:
                node.kind = GUARD if node.kind is OP else node.kind
            elif len(reals) == 1 and result is reals[0] and builder.tape.producers[node.inputs[0]] < 0:
                return passed[0]  # `weight.to(dtype)` and the like, where there was nothing to do.
        builder.add(node, outputs)
        if node.kind is not GRAD:
            builder.results[node.index] = self._kernels
        if node.writes:
            self._after_writes(node, role)
        if not outputs:
            return result

        slot_of, given = builder.slot_of, list(outputs)
        changes: tuple[Change, ...] = ()
        if self._changes_ops:
            changes = changes_at(self.boundaries.changes, self.boundaries.calls.next("op", (node.name, node.source)))
        for i, (tensor, slot) in enumerate(zip(outputs, node.outputs, strict=True)):
            if id(tensor) not in slot_of:
                slot_of[id(tensor)] = slot
                if node.name == "tensor":  # Its memory comes from no kernel.
                    builder.born.add(builder.tape.storages[slot])
                if self.boundaries.hook is not None and (tag := self._tag(slot)) is not None:
                    given[i] = tag
            elif (position := _index(reals, tensor, last="out" in node.kwargs)) < 0:
                builder.escape(f"calls `{node.name}`, which returns a tensor that it did not make or receive")
            elif self._tags_its_input(node) and (tag := self._tag(slot)) is not None:
                given[i] = tag
            else:  # It returned an argument. From here on, that object stands for this node's result.
                given[i] = passed[position]
                if not node.writes:
                    node.unpatchable = (*node.unpatchable, slot)
                if node.writes or not changes:
                    slot_of[id(given[i])] = slot
        if changes:
            given = self._change(node, changes, outputs)
        if node.result is tree.FIRST:
            return given[0]
        return result if all(a is b for a, b in zip(given, outputs, strict=True)) else tree.build(node.result, given)

    def _tags_its_input(self, node: Node) -> bool:
        if node.name not in _TAGGED or node.writes or not self.builder.serves_reruns:
            return False
        # In place, the input's holders mean the result.
        return not (node.kwargs.get("inplace") or (len(node.args) > 3 and node.args[3]))

    def _tag(self, slot: int) -> Tensor | None:
        with _torch.no_dispatch_modes():
            return self.boundaries.tag(slot)

    def _after_writes(self, node: Node, role: Role) -> None:
        is_reshaped = "out" in node.kwargs or any([kernel.facts.reshapes for kernel in self._kernels.kernels])
        for slot in node.writes:
            real = self.builder.values[slot]
            if real.requires_grad:
                watch_write(real)
            if role is Role.FLAGS or is_reshaped:
                self.boundaries.refresh(real)

    def _change(self, node: Node, changes: tuple[Change, ...], outputs: list[Tensor]) -> list[Tensor]:
        builder, changed = self.builder, list(outputs)
        self.boundaries.applied[node.index] = changes
        change_leaves(node.result, changed, changes, self.boundaries.apply)
        for slot, tensor in zip(node.outputs, changed, strict=True):
            builder.replace(slot, tensor)
        return changed

    def function_starts(self, ctx: _torch.AutogradNode) -> None:
        builder = self.builder
        if _torch.in_func_transform():
            builder.escape("uses a `torch.func` transform")
            return
        function = function_of(ctx)
        with _torch.no_function_modes():
            node = builder.start(FUNCTION, function.__name__, attention=True)
        node.func = function.apply
        self.callbacks.setdefault(function.backward, node)
        self.starting = ctx, node

    def function_call(self, forward: Callable[..., Tree], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        """Run a custom Function's `forward`. Once it returns, autograd puts the history on these very tensors."""
        assert self.starting is not None
        (ctx, node), self.starting = self.starting, None
        builder, flatten = self.builder, tree.Flattener(share=True)
        with _torch.without_function_mode(self), builder.paused():
            node.args = [flatten(value) for value in (args[1:] if args and args[0] is ctx else args)]
            node.kwargs = {key: flatten(value) for key, value in kwargs.items()}
            self.callbacks.update((value, node) for value in flatten.skipped if callable(value))
            passed = flatten.leaves
            node.inputs = builder.slots(passed)
        with _torch.without_function_mode(self):
            result = self._audited(node, lambda _: _own_outputs(forward(*args, **kwargs), passed, ctx), passed)
            with builder.paused():
                builder.find_hidden_reads(node, self._kernels)
                return self._finish(node, _ORDINARY, result, passed, passed)


def _own_outputs(result: Tree, inputs: list[Tensor], ctx: _torch.AutogradNode) -> Tree:
    """Autograd would return a view of an input that `forward` hands back unmarked. Do it now, where it is seen."""

    def own(output: Tree) -> Tree:
        is_input = isinstance(output, Tensor) and _index(inputs, output) >= 0
        if is_input and _index(list(ctx.dirty_tensors or ()), output) < 0:
            return output.view_as(output)
        return output

    return tuple(map(own, result)) if type(result) is tuple else own(result)


def _index(tensors: list[Tensor], tensor: Tensor, last: bool = False) -> int:
    found = [i for i, other in enumerate(tensors) if other is tensor]
    return found[-1 if last else 0] if found else -1


def _asks_for_grad(node: Node) -> bool:
    return "requires_grad" in node.name and all((*node.args[1:], *node.kwargs.values()))


def _copy_arrays(node: Node) -> None:
    """A NumPy argument is a constant of the node, so it must not follow later writes."""

    def frozen(value: Template) -> Template:
        if type(value) is tree.Box:
            value.items = [frozen(item) for item in value.items]
        return value.copy() if isinstance(value, np.ndarray) else value

    node.args = [frozen(value) for value in node.args]
    node.kwargs = {key: frozen(value) for key, value in node.kwargs.items()}


def is_called_by_operator(frame: Any) -> bool:
    """`frame` is that of a function mode."""
    while (
        frame.f_code.co_name in ("__torch_function__", "handle_torch_function", "wrapped")
        or frame.f_code.co_name[:3] == "__r"
    ):
        frame = frame.f_back
    return bytecode.is_at_operator(frame)


def _called_by(module: str) -> bool:
    """The hooks of `FlopCounterMode` and the bookkeeping of `checkpoint` are not part of the user's program."""
    frame: Any = sys._getframe(2)
    while frame.f_code.co_name == "__torch_function__":  # Modes above ours.
        frame = frame.f_back
    while frame is not None and frame.f_globals.get("__name__", "").startswith("torch."):
        if frame.f_globals["__name__"] == module:
            return True
        frame = frame.f_back
    return False
