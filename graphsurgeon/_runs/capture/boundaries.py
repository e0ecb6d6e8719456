"""Boundaries: the places where tensors enter or leave a module, a mark or the call itself.

A change at a boundary must act as a hook would, and leave the tensor's other users alone. Those users hold the same
Python object, so the recorder could not tell them apart. Each tensor that crosses is therefore swapped for a *tag*:
a view with a slot of its own. Ops are always given the real tensor, so tags add nothing to the autograd graph.
"""

import weakref
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor, nn

from graphsurgeon._base import _torch, tree
from graphsurgeon._base._torch.module_tables import (
    has_backward_hooks,
    has_forward_hooks,
    has_global_forward_hooks,
    tables_of,
)
from graphsurgeon._base.errors import Source, user_frame, user_line
from graphsurgeon._base.randomness import RandomState
from graphsurgeon._base.tracing import local
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.autograd.history import twin
from graphsurgeon._graphs.autograd.timeline import Scope
from graphsurgeon._graphs.kernels.strides import exact_copy
from graphsurgeon._graphs.tape.changes import Change, Changes, NodeChanges, changes_at, pairs
from graphsurgeon._graphs.tape.names import reachable
from graphsurgeon._graphs.tape.tape import BOUNDARY, FUNCTION, CallCounter, Node, Place
from graphsurgeon._runs.capture.builder import Builder, LazyTensor

_ONE_ARGUMENT = tree.flatten(((torch.empty(0),), {}))[0]  # The template of most module calls.


def mark(value: Tree, name: str) -> Tree:
    """Give `value` a name that can be used as a site, and return it. Outside a trace this does nothing.

    Use the returned value: `p = gs.mark(p, "p")`. Code that goes on using the old one does not see a change.

    Example:
        >>> gs.trace(lambda x: gs.mark(x + 1, "shifted") * 3, torch.zeros(1))["shifted"]
        tensor([1.])
    """
    if torch.compiler.is_compiling():
        return value
    for editor in reversed(local.editors):
        value = editor.mark(value, name)
    if local.recorder is not None and not local.recorder.builder.depth:
        boundaries = local.recorder.boundaries
        value = boundaries.cross(value, boundaries.calls.next("mark", name), boundaries.undo, user_line())
    for editor in reversed(local.editors):
        editor.marked(value, name)
    return value


def _view(real: Tensor) -> Tensor:
    try:
        if torch.is_grad_enabled():
            return real[...]
        with torch.enable_grad():  # A tag that reaches a custom Function, or outlives the call, must keep the history.
            return real[...]
    except RuntimeError:  # A view that autograd refuses to use has no history to keep.
        with torch.no_grad():
            return real[...]


class Boundaries:
    """Records tensors as they enter or leave a module, a mark or the call, and applies the changes made there."""

    def __init__(self, builder: Builder, changes: Changes, caller_random: RandomState | None) -> None:
        self.builder = builder
        self.changes = changes
        self._may_skip_tags = not changes and not has_global_forward_hooks()
        self.applied: NodeChanges = {}
        self.caller_random = caller_random  # What change functions draw from, so that the call's draws do not shift.
        self.undo: tree.Undo = []
        self.hook: str | None = None  # The module whose forward hooks are running.
        self.calls = CallCounter()
        self._tags: dict[int, list[Tensor]] = defaultdict(list)  # By the id of the real tensor.
        self._hook_tags: dict[int, str] = {}

    def tag(self, slot: int, is_argument: bool = False) -> Tensor | None:
        """A new object that stands for `slot`, or None for a tensor that has no faithful stand-in."""
        real = self.builder.values[slot]
        if type(real) is Tensor and _torch.is_dense(real):
            tag = _view(real)
            tag.__dict__ = real.__dict__
        elif type(real) is Tensor and not real.requires_grad:
            tag = real.detach()
        elif type(real) is nn.Parameter and is_argument:
            tag = _view(real)
            vars(tag).update(vars(real))
            _torch.fake_parameter(tag)
        else:
            return None
        self.builder.slot_of[id(tag)] = slot
        self._tags[id(real)].append(tag)
        if self.hook is not None:
            self._hook_tags[id(tag)] = self.hook
        return tag

    def refresh(self, real: Tensor) -> None:
        """A view does not follow its base's flags or shape, so make the tags of `real` anew after those change."""
        with _torch.no_dispatch_modes():
            for tag in self._tags.get(id(real), ()):
                if not _torch.become(tag, _view(real)):
                    self.builder.escape("changes the flags or shape of a tensor that a custom Function has saved")

    def cross(self, value: Tree, place: Place | None, undo: tree.Undo, source: Source | None = None) -> Tree:
        """Record `value` at a boundary, and return it with its changes and with tags for its tensors."""
        builder = self.builder
        role = "" if place is None else place.role
        node = Node(BOUNDARY, role, builder.modes(), builder.module, builder.scope, source or builder.source)
        node.place = place
        changes = changes_at(self.changes, place) if self.changes and place is not None else ()
        with _torch.no_function_modes():
            node.result, leaves = tree.flatten(value)
            try:
                node.inputs = builder.slots(leaves)
            except LazyTensor:
                builder.escape("passes on an uninitialized parameter")
                node.result, leaves = None, []
        if changes:
            self.applied[len(builder.tape.nodes)] = changes
            value, leaves = self._change(node, value, changes)
        with _torch.no_function_modes(), _torch.no_dispatch_modes():
            if changes:
                builder.add(node, self.reals(leaves))
                for slot in node.outputs:
                    builder.slot_of.setdefault(id(builder.values[slot]), slot)
            else:
                builder.add_passing(node)
            if node.name == "result":
                leaves = [self._given_away(real) for real in self.reals(leaves)]
            else:
                for i, slot in enumerate(node.outputs):
                    tag = self.tag(slot, node.name == "arguments")
                    if tag is None:
                        node.unpatchable = (*node.unpatchable, slot)
                        if node.name == "arguments":  # Its users must read the argument, and not take it for a weight.
                            builder.slot_of[id(leaves[i])] = slot
                            if id(leaves[i]) in builder.tape.names.tensors:
                                builder.escape("receives a tensor subclass that it also closes over", node.source)
                    else:
                        leaves[i] = tag
            return tree.swap_leaves(value, node.result, leaves, undo)

    def _given_away(self, result: Tensor) -> Tensor:
        """The caller may write to it. An inference tensor would not even count that."""
        if not self.builder.serves_reruns:
            return result
        self.builder.set_apart(storage := _torch.storage_id(result))
        return exact_copy(result) if result.is_inference() and storage in self.builder.born else result

    def _change(self, node: Node, value: Tree, changes: tuple[Change, ...]) -> tuple[Tree, list[Tensor]]:
        old = node.result
        for change in changes:
            value = tree.edit_at(value, change.path, partial(self.apply, change))
        node.result, leaves = tree.flatten(value)
        sources = {new: node.inputs[ref] for _, ref, new in pairs(old, node.result) if type(new) is tree.Ref}
        node.inputs = [sources[tree.Ref(i)] for i in range(len(leaves))]
        return value, leaves

    def reals(self, tensors: list[Tensor]) -> list[Tensor]:
        values, slot_of = self.builder.values, self.builder.slot_of
        return [values[slot_of[id(tensor)]] if id(tensor) in slot_of else tensor for tensor in tensors]

    def apply(self, change: Change, old: Tree) -> Tree:
        """What `change` makes of `old`, in tensors that the call is free to write to."""
        with self.builder.paused():
            template, leaves = tree.flatten(old)
            old = tree.build(template, self.reals(leaves))
            if change.is_new_function and self.caller_random is not None:
                with _torch.no_function_modes(), self.caller_random.replayed():
                    new = change(old, is_new_call=True)
                    self.caller_random = RandomState()
            else:
                new = change(old, is_new_call=True)
            with torch.enable_grad():
                return tree.map_tensors(lambda leaf: leaf.clone(), new)

    def module_call(
        self, call: Callable[..., Tree], module: nn.Module, args: tuple[Tree, ...], kwargs: dict[str, Tree]
    ) -> Tree:
        builder = self.builder
        if module not in builder.tape.names:
            builder.state.add_modules(builder.tape.names.add(_variable_holding(module), module))
        if builder.depth or _torch.in_func_transform():
            if builder.current is not None and builder.current.kind is FUNCTION:
                builder.escape(f"calls a module inside the custom Function `{builder.current.name}`")
            return call(module, *args, **kwargs)
        outer = builder.module, builder.scope, builder.source
        builder.source, builder.module = builder.line(3), module
        undo: tree.Undo = []
        has_hooks = has_forward_hooks(module) and not any(e.replaces(module) for e in local.editors)
        try:
            if local.editors and any(module in editor.pending for editor in local.editors):
                # A wrapper calls its base. As a site, the module means the call of the wrapper, so this gets no place.
                if has_hooks:
                    return self._call_with_hooks(call, module, args, kwargs, None, undo)
                return call(module, *args, **kwargs)
            place = self.calls.next("input", module)
            path = builder.tape.names.path(module)
            builder.scope = tuple.__new__(Scope, (builder.scope, path, type(module).__name__, place.call))
            builder.timeline.enter(builder.scope)
            if has_backward_hooks(module):
                builder.escape("has a backward hook")
            if has_hooks:
                result = self._call_with_hooks(call, module, args, kwargs, place, undo)
            elif (
                self._may_skip_tags
                and not local.editors
                and len(args) == 1
                and not kwargs
                and type(args[0]) is Tensor
                and _keeps_nothing(module)
            ):
                return self._call_without_tags(call, module, args[0], place)
            else:
                args, kwargs = self.cross((args, kwargs), place, undo)
                result = call(module, *args, **kwargs)
            result = self.cross(result, tuple.__new__(Place, ("output", module, place.call)), self.undo)
        finally:
            builder.module, builder.scope, builder.source = outer
            builder.timeline.enter(builder.scope)
            if undo:
                tree.unswap(undo)
        return result

    def _call_without_tags(self, call: Callable[..., Tree], module: nn.Module, tensor: Tensor, place: Place) -> Tree:
        """Most calls are of layers that keep no tensor. No other holder can appear, so renaming is enough."""
        builder, slot_of = self.builder, self.builder.slot_of
        outside = slot_of.get(id(tensor))
        if outside is None:
            with _torch.no_function_modes():
                (outside,) = builder.slots([tensor])
        modes = builder.modes(backends=builder.tape.nodes[-1].modes.backends)  # Those are slow to read.
        slot_of[id(tensor)] = inside = builder.add_renaming(place, modes, _ONE_ARGUMENT, outside)
        try:
            result = call(module, tensor)
            made = slot_of.get(id(result), -1)
            place = tuple.__new__(Place, ("output", module, place.call))
            if result is tensor or made <= inside:
                return self.cross(result, place, self.undo)
            slot_of[id(result)] = builder.add_renaming(place, modes, tree.FIRST, made)
            return result
        finally:
            slot_of[id(tensor)] = outside

    def _call_with_hooks(
        self,
        call: Callable[..., Tree],
        module: nn.Module,
        args: tuple[Tree, ...],
        kwargs: dict[str, Tree],
        place: Place | None,
        undo: tree.Undo,
    ) -> Tree:
        """Put the input boundary after the user's pre-hooks, and hand all hooks tags, to see which they keep."""
        recorder, outer = local.recorder, self.hook
        where = f"`{self.builder.tape.names.path(module) or type(module).__name__}`"

        def is_this_call() -> bool:  # Other threads and recursive calls meet these hooks too.
            return local.recorder is recorder and self.calls["input", module] == expected

        def before(_: nn.Module, args: Tree, kwargs: Tree = None) -> Tree:
            if not is_this_call():
                return None
            crossed = self.cross((args, kwargs), place, undo)
            self.hook = outer
            return crossed

        def after(_: nn.Module, __: object, result: Tree) -> Tree:
            if local.recorder is not recorder:
                return None
            self.hook = where
            return self.cross(result, None, self.undo)

        expected = self.calls["input", module]
        try:
            with (
                module.register_forward_pre_hook(before, with_kwargs=True),
                module.register_forward_hook(after, prepend=True),
            ):
                self.hook = where
                args, kwargs = self.cross((args, kwargs), None, undo)
                return call(module, *args, **kwargs)
        finally:
            self.hook = outer

    def close(self) -> None:
        """Take tags back out of the user's containers, and make those that were kept behave as the real tensors."""
        builder = self.builder
        tree.unswap(self.undo)
        alive = [weakref.ref(tag) for tags in self._tags.values() for tag in tags]
        self._tags.clear()
        kept = {id(tag): tag for ref in alive if (tag := ref()) is not None}
        if not kept:
            return
        builder.tape.hooked = {builder.slot_of[key]: self._hook_tags[key] for key in kept if key in self._hook_tags}
        for state in builder.state.modules:
            for table in (vars(state.module), tables_of(state.module)[1]):
                table.update({k: builder.values[builder.slot_of[id(v)]] for k, v in table.items() if id(v) in kept})
        for key, tag in kept.items():
            real = builder.values[builder.slot_of[key]]
            if not _torch.is_leaf(real) and _torch.become(tag, twin(real)) and real.retains_grad:
                tag.retain_grad()


def _keeps_nothing(module: nn.Module) -> bool:
    """Whether only PyTorch's own stateless code sees the module's input and output."""
    own = vars(module)
    return type(module).__module__.startswith("torch.nn.modules.") and not tables_of(module)[2] and "forward" not in own


def _variable_holding(module: nn.Module) -> str:
    """A name for a module that the traced callable does not close over, from the code that calls it."""
    frame = user_frame()
    used = [(name, frame.f_globals[name]) for name in frame.f_code.co_names if name in frame.f_globals]
    names = (name for name, found in reachable([*frame.f_locals.items(), *used]) if found is module)
    return next(names, "").removeprefix("self.") or type(module).__name__
