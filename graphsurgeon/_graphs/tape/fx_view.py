"""Translate a tape into a `torch.fx` graph."""

import keyword
import math
import operator
import re
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, fx, nn

from graphsurgeon._base import _torch, tree
from graphsurgeon._base.modes import Modes
from graphsurgeon._base.tree import Template, Tree
from graphsurgeon._graphs.kernels.cost import count_flops
from graphsurgeon._graphs.tape import fx_runtime
from graphsurgeon._graphs.tape.changes import NodeChanges, Touched
from graphsurgeon._graphs.tape.report import RunReport
from graphsurgeon._graphs.tape.sites import Sites
from graphsurgeon._graphs.tape.tape import BOUNDARY, FUNCTION, GUARD, LAYOUT_GUARD, OPERATORS, Meta, Node, Tape, Unseen

_LITERALS = (int, bool, str, type(None), type(...), torch.dtype, torch.device, torch.layout, torch.memory_format)
_OPERATORS = {"__getitem__": operator.getitem, "__setitem__": operator.setitem}


class FxBuilder:
    """Writes a tape as a `torch.fx` graph.

    Nodes that carry tensors get `op`, `module`, `source`, `shape`, `dtype`, `flops`, `bytes` and `status` in `meta`.

    The others are helpers: guards, and steps into or out of containers.
    """

    def __init__(self, tape: Tape, externals: dict[int, Tensor], metas: list[Meta], report: RunReport) -> None:
        self._tape, self._externals, self._metas, self._report = tape, externals, metas, report
        self._storages = tape.storages
        self._changes: NodeChanges = {}
        self.graph = fx.Graph()
        self._attributes: dict[str, Any] = {}
        self._nodes: dict[int, fx.Node] = {}
        self._stretches: dict[Unseen, fx.Node] = {}
        self._guards: set[Any] = set()
        self._last_writer: dict[int, fx.Node] = {}
        self._names = _torch.FxNamespace()
        for name in ("output", *tape.node_names.values()):  # Helpers must not take the names that reports use.
            self._names.create_name(name, None)

    def add_whole_call(self, sites: Sites, changes: NodeChanges) -> "FxBuilder":
        tape, self._changes = self._tape, changes
        if header := _with_statement(tape.modes):
            self.graph.on_generate_code(lambda _: lambda body: [header, *_indented(body)])
        self._add_arguments(sites)
        if tape.escape is not None:
            self._helper(fx_runtime.unrecorded, tape.escape)
        elif tape.seeded_at is not None:
            self._helper(fx_runtime.unrecorded, f"the random generator is seeded at or before {tape.seeded_at}")
        unseen = {stretch.node.index: stretch for stretch in tape.unseen}
        for node in tape.nodes[1:]:
            if node.index in unseen:
                self._add_unseen(unseen[node.index])
            if node.kind is BOUNDARY:
                self._add_boundary(node)
            elif node.kind in (GUARD, LAYOUT_GUARD):
                self._add_guard(node)
            else:
                self._add_op(node)
        result = tape.result
        output = self.graph.output(self._value(result.result, result.outputs))
        self._describe(output, "output", result, result.outputs)
        output.meta["after"] = self._writers(result.outputs)
        return self

    def module(self) -> fx.GraphModule:
        root = nn.Module()
        for path, value in self._attributes.items():
            *parents, name = path.split(".")
            owner = root
            for parent in parents:
                if not hasattr(owner, parent):
                    owner.add_module(parent, nn.Module())
                owner = getattr(owner, parent)
            if isinstance(value, Tensor) and not isinstance(value, nn.Parameter):
                owner.register_buffer(name, value)
            else:
                setattr(owner, name, value)
        return fx.GraphModule(root, self.graph)

    def _create(self, op: str, target: fx.node.Target, name: str, args: Sequence[Any] = ()) -> fx.Node:
        made = self.graph.create_node(op, target, tuple(args), None, self._names.create_name(name, None))
        made.meta["helper"] = True
        return made

    def _helper(self, function: Callable[..., Any], *args: Any) -> fx.Node:
        return self._create("call_function", function, function.__name__, args)

    def _attribute(self, path: str, value: Tensor) -> fx.Node:
        parts = [re.sub(r"\W", "_", part) or "_" for part in path.split(".")]
        path = ".".join(part + "_" if hasattr(fx.GraphModule, part) or part in _TAKEN else part for part in parts)
        while path in self._attributes:
            path += "_"
        self._attributes[path] = value
        return self._create("get_attr", path, path.replace(".", "_"))

    def _slot(self, slot: int) -> fx.Node:
        if slot not in self._nodes:
            tensor = self._externals[slot]
            label = self._tape.labels.get(slot)
            node = self._nodes[slot] = self._attribute(label or f"constant{len(self._attributes)}", tensor)
            self._describe(node, "parameter" if isinstance(tensor, nn.Parameter) else "buffer", None, [slot])
            node.meta["module"] = (label or "").rpartition(".")[0]
        return self._nodes[slot]

    def _value(self, template: Template, slots: Sequence[int]) -> Any:
        """An fx argument for a template."""
        if type(template) is tree.Ref:
            return self._slot(slots[template])
        if type(template) is tree.Box:
            children = [self._value(item, slots) for item in template.items]
            if template.cls in (tuple, list, slice) or (template.cls is dict and _are_literals(template.keys)):
                return tree.assemble(template, children)
            make = fx_runtime.named(template.cls.__name__, lambda *parts: tree.assemble(template, list(parts)))
            return self._helper(make, *children)
        if type(template) is torch.Size:
            return tuple(template)
        if type(template) is float:
            return template if math.isfinite(template) else self._helper(float, repr(template))
        if type(template) in _LITERALS:
            return template
        return self._helper(fx_runtime.named("constant", lambda: template))

    def _describe(self, made: fx.Node, op: str, node: Node | None, slots: Sequence[int]) -> None:
        metas = [self._metas[slot] for slot in slots]
        shapes = [None if meta.shape is None else tuple(meta.shape) for meta in metas]
        is_op = node is not None and node.index in self._tape.node_names and op != "change"
        made.meta.update(
            op=op,
            scope=None if node is None else node.scope,
            index=None if node is None else node.index,
            target=made.target,
            module="" if node is None or node.module is None else self._tape.names.path(node.module),
            source=None if node is None else f"{node.source.file}:{node.source.line}",
            shape=shapes[0] if len(metas) == 1 else shapes or None,
            dtype=metas[0].dtype if len(metas) == 1 else [meta.dtype for meta in metas] or None,
            flops=self._report._node_flops(node.index) if node is not None and is_op else 0,
            bytes=sum(math.prod(meta.shape or ()) * meta.dtype.itemsize for meta in metas),
            status=self._report._status(node.index) if node is not None and is_op else None,
        )

    def _add_arguments(self, sites: Sites) -> None:
        node = self._tape.arguments
        changed = Touched.by(node, self._changes.get(0, ())).refs
        placeholders: list[tuple[fx.Node, str, tree.Path]] = []
        for _, name, path in sorted(
            sites.arguments, key=lambda argument: math.inf if argument[0] is None else argument[0]
        ):
            is_usable = name.isidentifier() and not keyword.iskeyword(name) and name != "self"
            placeholders.append(
                (self._create("placeholder", name if is_usable else f"arg{len(placeholders)}", name), name, path)
            )
        for placeholder, name, path in placeholders:
            self._unpack(placeholder, tree.template_at(node.result, path), node, name)
        for ref, slot in enumerate(node.outputs):
            self._describe(self._nodes[slot], "input", None, [slot])
            self._nodes[slot].meta.update(status="changed" if ref in changed else None, name=sites.argument_leaves[ref])

    def _unpack(self, made: fx.Node, template: Template, node: Node, name: str) -> None:
        """Give each tensor in a result a node, and guard the rest of it."""
        if type(template) is tree.Ref:
            first = self._nodes.setdefault(node.outputs[template], made)
            if first is not made and node.kind is BOUNDARY:
                self._helper(fx_runtime.guard_same, first, made, f"`{first.name}` and `{name}`")
        elif type(template) is tree.Box:
            if issubclass(template.cls, (tuple, list, dict)):
                count = sum(type(key) is not tree.Attr for key in template.keys)
                self._helper(fx_runtime.guard, self._helper(len, made), count, f"The length of `{name}`")
            for key, item in zip(template.keys, template.items, strict=True):
                step = (getattr, str(key)) if type(key) is tree.Attr else (operator.getitem, self._value(key, ()))
                path = name + tree.spell(key)
                child = self._create("call_function", step[0], re.sub(r"\W+", "_", path).strip("_"), (made, step[1]))
                self._unpack(child, item, node, path)
        elif type(template) in tree.ATOMS:
            self._helper(fx_runtime.guard, made, self._value(template, ()), f"`{name}`")

    def _add_boundary(self, node: Node) -> None:
        for source, slot in zip(node.inputs, node.outputs, strict=True):
            self._nodes[slot] = self._slot(source)
        self._add_changes(node)

    def _add_changes(self, node: Node) -> None:
        changes = self._changes.get(node.index)
        if not changes:
            return
        touched, reads = Touched.by(node, changes)
        refs = sorted(touched)
        leaves = [self._nodes[slot] if reads and ref in refs else None for ref, slot in enumerate(node.outputs)]
        made = self._helper(fx_runtime.changer(node.result, changes), *leaves)
        self._describe(made, "change", node, [node.outputs[ref] for ref in refs])
        made.meta["status"] = "changed"
        for ref in refs:
            self._nodes[node.outputs[ref]] = self._helper(operator.getitem, made, int(ref))

    def _call(self, node: Node, name: str) -> fx.Node:
        args = [self._value(arg, node.inputs) for arg in node.args]
        kwargs = {key: self._value(value, node.inputs) for key, value in node.kwargs.items()}
        modes, entry = node.modes._replace(region=None), self._tape.modes
        if modes.attention is not None and modes.attention == self._tape.attention:
            modes = modes._replace(attention=None)
        if modes != entry and node.kind is not LAYOUT_GUARD:
            op, target = "call_function", _under(modes, entry, node)
        else:
            op, target, args = _target(node, args)
        return self.graph.create_node(op, target, tuple(args), kwargs, name)

    def _add_guard(self, node: Node) -> None:
        if node.kind is LAYOUT_GUARD and not self._tape.aliases.group_of.keys() & set(node.inputs):
            key = (node.name, *map(self._slot, node.inputs), repr(node.args), repr(node.kwargs))
            if key in self._guards:
                return
            self._guards.add(key)
        found = self._call(node, self._names.create_name(node.name, None))
        found.meta["helper"] = True
        self._writers(node.inputs)
        self._helper(fx_runtime.guard, found, self._value(node.result, ()), f"`{node.name}` at {node.source}")

    def _add_op(self, node: Node) -> None:
        made = self._call(node, self._tape.node_names[node.index])
        self._describe(made, node.name, node, node.outputs)
        made.meta["after"] = self._writers(node.inputs)
        if node.draws or any(self._storages[slot] in self._tape.external_storages for slot in node.writes):
            _keep_alive(made)
        for slot in node.writes:
            if slot not in node.hidden_writes:
                self._last_writer[self._storages[slot]] = made
        if node.outputs:
            self._unpack(made, node.result, node, made.name)
        self._add_changes(node)

    def _add_unseen(self, stretch: Unseen) -> None:
        """One node stands for it, which cannot be called."""
        if not (stretch.made or stretch.costs or any(stretch in later.reads for later in self._tape.unseen)):
            return  # Such as the kernels of a change, which has a node of its own.
        inputs = [self._stretches[each] if isinstance(each, Unseen) else self._slot(each) for each in stretch.reads]
        made = self._stretches[stretch] = self._helper(fx_runtime.unrecorded, self._tape.escape, *inputs)
        self._describe(made, stretch.node.name, stretch.node, stretch.made)
        made.meta.update(index=None, status=None, flops=count_flops(stretch.costs), kernels=stretch.kernels)
        self._nodes.update(dict.fromkeys(stretch.made, made))

    def _writers(self, slots: Sequence[int]) -> list[fx.Node]:
        """The writes that a reader of `slots` sees, which fx's edges do not show."""
        storages = self._storages
        pairs = [(slot, self._last_writer[storages[slot]]) for slot in slots if storages[slot] in self._last_writer]
        for slot, writer in pairs:
            if self._slot(slot) < writer:
                _keep_alive(writer)
        return [writer for _, writer in pairs]


def _keep_alive(made: fx.Node) -> None:
    """Its effect matters even if nothing uses its result, which fx's `eliminate_dead_code` would not know."""
    made.is_impure = _always  # type: ignore[method-assign]


def _always(*_: object, **__: object) -> bool:
    return True


_TAKEN = ("training", "meta", "graph", "code")


def _are_literals(keys: Sequence[object]) -> bool:
    return all(type(key) in (str, int) for key in keys)


def _target(node: Node, args: list[Any]) -> tuple[str, Any, list[Any]]:
    func = node.func
    name = getattr(func, "__name__", "")
    if node.kind is FUNCTION:
        return "call_function", fx_runtime.named(f"{node.name}_apply", func), args
    if name == "__get__":
        return "call_function", getattr, [*args, node.name]
    if name == "__set__":
        return "call_function", setattr, [args[0], node.name.removeprefix("set_"), args[1]]
    if node.is_operator and not node.kwargs:  # As `symbolic_trace` has them, so that its patterns match.
        return "call_function", OPERATORS[node.name], args[::-1] if name.startswith("__r") else args
    if name in _OPERATORS:
        return "call_function", _OPERATORS[name], args
    if args and isinstance(args[0], fx.Node) and getattr(Tensor, name, None) is func:
        return "call_method", name, args
    return "call_function", func if _is_importable(func) else fx_runtime.named(node.name, func), args


def _is_importable(func: object) -> bool:
    """Whether the name that fx prints for `func` leads back to it. Many of PyTorch's wrappers bear another's name."""
    if isinstance(func, _torch.OpOverload):
        return True
    if not isinstance(func, (types.FunctionType, types.BuiltinFunctionType)):
        return False
    try:
        root, *path = _torch.fx_name(func).split(".")
        return root == "torch" and operator.attrgetter(".".join(path))(torch) is func
    except (AttributeError, RuntimeError):
        return False


def _under(modes: Modes, entry: Modes, node: Node) -> Callable[..., Tree]:
    def call(*args: Tree, **kwargs: Tree) -> Tree:
        with modes.entered():
            return node.func(*args, **kwargs)

    labels = {
        "grad": "enable_grad" if modes.grad else "no_grad",
        "autocast": "autocast" if modes.autocast else "no_autocast",
    }
    differing = [labels.get(field, field) for field in Modes._fields if getattr(modes, field) != getattr(entry, field)]
    return fx_runtime.named("_".join([node.name, "under", *differing]), call)


def _with_statement(modes: Modes) -> str:
    """A recording cannot tell inner `no_grad` blocks from an outer one, so the graph keeps the modes that it had."""
    contexts = ["torch.inference_mode()"] if modes.inference else [] if modes.grad else ["torch.no_grad()"]
    contexts += [f"torch.autocast({device!r}, {dtype})" for device, dtype, _ in modes.autocast]
    return f"with {', '.join(contexts)}:\n" if contexts else ""


def _indented(body: list[str]) -> list[str]:
    return ["    " + line + "\n" for line in "".join(body).splitlines()]
