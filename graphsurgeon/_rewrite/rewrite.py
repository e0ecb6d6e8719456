"""`rewrite`: a module that is another with edits."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx, nn

from graphsurgeon._base import tree
from graphsurgeon._edits.editor import Editor
from graphsurgeon._edits.edits import Edit
from graphsurgeon._edits.rules import Rule, modules_at, rules_for
from graphsurgeon._errors import GraphSurgeonError, require_callable
from graphsurgeon._rewrite.emit import Emitter
from graphsurgeon._rewrite.flow import DryFlow
from graphsurgeon._rewrite.runtime.dry_run import DryRun, dry_run
from graphsurgeon._rewrite.runtime.engine import Engine
from graphsurgeon._rewrite.runtime.module import Rewritten, signature_of
from graphsurgeon._rewrite.runtime.variant import Code, RewriteReport
from graphsurgeon._tape.names import ModuleNames, reachable
from graphsurgeon._tape.sites import short, unknown
from graphsurgeon._tape.tape import Place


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
    names = ModuleNames()
    for name, value in reachable([("", fn)]):
        if isinstance(value, nn.Module):
            names.add(name, value)
    for edit in edits:
        if not isinstance(edit, Edit) and (not callable(edit) or isinstance(edit, nn.Module)):
            raise GraphSurgeonError(f"A {type(edit).__name__} is no edit. Use gs.replace(site, new) or its kin.")
    local = [edit for edit in edits if isinstance(edit, Edit) and edit.kind != "extract"]
    # Every site is resolved before any factory runs.
    resolved = [(modules_at if edit.kind == "wrap" else rules_for)(edit.site, names, fn) for edit in local]
    new_modules = nn.Module()
    for number, (edit, rules) in enumerate(zip(local, resolved, strict=True)):
        new_modules.add_module(str(number), _prepare(edit, number, rules))
    if names.modules and not any(module.training for module in names.modules.values()):
        new_modules.eval()  # A new module starts in training mode, which nobody means in a model that is not.
    extracted = [site for edit in edits if isinstance(edit, Edit) and edit.kind == "extract" for site in edit.site]
    passes = [edit for edit in edits if not isinstance(edit, Edit)]
    engine = _Rewrite(fn, [rule for rules in resolved for rule in rules], extracted, passes)
    return Rewritten(engine, signature_of(fn), edits=new_modules if local else None)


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


class _Rewrite(Engine):
    name = "gs.rewrite"
    warns = False  # Without a graph the edits still apply, as the original code runs.

    def __init__(self, fn: Any, rules: list[Rule], extracted: list[Any], passes: list[Any]) -> None:
        super().__init__(fn)
        self._rules, self._extracted, self._passes = rules, extracted, passes
        self._places: dict[Rule, Place] = {}
        self._matched: set[int] = set()
        self.needs_graph = bool(extracted or passes)

    def roots(self) -> Sequence[Any]:
        return [rule.action for rule in self._rules]

    def plain(self, *args: Any, **kwargs: Any) -> Any:
        if not self._rules:
            return self.fn(*args, **kwargs)
        if any(rule.role == "node" and rule not in self._places for rule in self._rules):
            self._find_nodes(args, kwargs)
        editor = Editor(self._rules, self._places)
        self._editor = editor
        output = editor.call(self.fn, args, kwargs)
        self._check_matched(editor)
        return output

    def _find_nodes(self, args: Any, kwargs: dict[str, Any]) -> None:
        """fx names are those of the unedited call."""
        with self.hidden():
            dry = dry_run(self.fn, self.fn, (), args, kwargs)
        self._places = {r: dry.tape.place(dry.sites.one(r.label).node) for r in self._rules if r.role == "node"}

    def _check_matched(self, editor: Editor) -> None:
        self._matched.update(rule.edit for rule in editor.applied)
        for rule in self._rules:
            if rule.edit not in self._matched:
                if rule.role == "mark":
                    unknown(rule.label, [name for name, _ in _named_modules(self.fn)], "module or mark")
                raise GraphSurgeonError(f"Cannot edit `{rule.label}`: this call never reaches it. Check the site.")

    def trace(self, args: Any, kwargs: dict[str, Any], after_failure: bool) -> DryRun:
        if any(rule.role == "node" for rule in self._rules):
            self._find_nodes(args, kwargs)
        try:
            return super().trace(args, kwargs, after_failure)
        except GraphSurgeonError:
            raise
        except Exception as error:
            try:
                dry = dry_run(self.fn, self.fn, (), args, kwargs)
            except Exception:
                raise error from None  # The original fails too, so the edits are not to blame.
            editor = self._editor
            last = [f" after `{r.label}` gave {shape or 'its value'}" for r, shape in editor.applied.items()][-1:]
            layer = (
                "the call" if editor.failed_in is None else f"`{dry.tape.names.path(editor.failed_in) or 'the call'}`"
            )
            raise GraphSurgeonError(
                f"Cannot apply these edits: {layer} fails{''.join(last)}, with {type(error).__name__}: {error}. "
                "An edit has to take the site's arguments, and to give what the next layer needs."
            ) from error

    def original_graph(self, dry: DryRun) -> Callable[[], tuple[fx.Graph, bool]]:
        """The dry run was of the edited call, so the original needs one of its own."""
        if not self._rules:
            return super().original_graph(dry)
        arguments, modes, fn = dry.tape.arguments, dry.tape.modes, self.fn
        given = [dry.recording.state.externals[slot] for slot in arguments.inputs]
        # Ids and masks steer the call, so they are kept. Any numbers will do for the rest.
        kept = [t.detach().to("meta") if t.is_floating_point() and not t.is_nested else t for t in given]
        places = [(tensor.device, tensor.requires_grad) for tensor in given]

        def trace() -> tuple[fx.Graph, bool]:
            tensors = [
                torch.ones_like(tensor, device=device, requires_grad=tracked) if tensor.is_meta else tensor
                for tensor, (device, tracked) in zip(kept, places, strict=True)
            ]
            with modes.entered():
                plain = dry_run(fn, fn, (), *tree.build(arguments.result, tensors))
            for node in plain.tape.nodes[::-1]:  # PyTorch's own layers cite the line that made the call.
                if node.source == plain.tape.arguments.source:
                    node.source = arguments.source
            return plain.outline()(), False

        return trace

    def compile(self, dry: DryRun, report: RewriteReport) -> Code:
        flow = DryFlow(dry)
        if self._rules:
            self._check_not_bypassed(dry, self._editor)
            report.changed += [f"edited `{rule.label}`" for rule in self._rules if rule in self._editor.applied]
            report.refused += [
                f"left `{r.label}`: it is not called" for r in self._rules if r not in self._editor.applied
            ]
        self.needs_graph |= any(node.modes.region is not None for node in flow.nodes)
        emitter = Emitter(flow, flow.inputs)
        nodes = flow.nodes
        if self._extracted:
            nodes, output = _extract(emitter, flow, self._extracted)
        else:
            emitter.add(nodes)
            output = emitter.result()
        module = emitter.finish(output)
        for fx_pass in self._passes:
            module = _run_pass(fx_pass, module)
        report.graphs.append(module)
        return Code(module, flow, nodes, applies_effects=not self._extracted, rebinds=not self._passes)

    def _check_not_bypassed(self, dry: DryRun, editor: Editor) -> None:
        used = {id(tensor) for tensor in dry.recording.state.externals.values()}
        shared = {id(p) for module in editor.called for p in module.parameters(recurse=False)}
        for rule in self._rules:
            is_skipped = rule.role in ("input", "output") and rule.owner not in editor.called
            if is_skipped and any(id(p) in used - shared for p in rule.owner.parameters(recurse=False)):
                raise GraphSurgeonError(
                    f"Cannot edit `{rule.label}`: its parent uses its weights without calling it. Leave it out of the "
                    "site, or edit the parent."
                )

    def method(self, bound: Callable[..., Any]) -> Callable[..., Any]:
        """Methods such as `generate` call the original's modules, so they run with the edits in force."""
        rules = [rule for rule in self._rules if rule.role in ("input", "output", "op", "mark")]

        @functools.wraps(bound)
        def edited(*args: Any, **kwargs: Any) -> Any:
            editor = Editor(rules, {}, root=self.fn)
            result = editor.during(bound, *args, **kwargs)
            if self.fn in editor.called and (len(rules) < len(self._rules) or self._passes or self._extracted):
                raise GraphSurgeonError(
                    f"`{bound.__name__}` calls the original's `forward`, where only edits of modules, ops and marks "
                    "apply. Call the rewritten module itself."
                )
            return result

        return edited


def _named_modules(fn: Any) -> list[tuple[str, nn.Module]]:
    roots = [(name, value) for name, value in reachable([("", fn)]) if isinstance(value, nn.Module)]
    return [named for name, root in roots for named in root.named_modules(prefix=name) if named[0]]


def _extract(emitter: Emitter, flow: DryFlow, sites: list[Any]) -> tuple[list[Any], dict[str, Any]]:
    targets = {}
    for site in sites:
        found = flow.dry.sites.all(site)
        is_exact = isinstance(site, str) and len(found) == 1 and "*" not in site
        targets.update({short(site) if is_exact else target.label: target for target in found})
    end = max(target.node.index for target in targets.values())
    roots = {index for target in targets.values() for index in flow.sources(target.slots, target.node.index + 1)}
    live = flow.with_ancestors(
        roots | {node.index for node in flow.nodes if node.index <= end and flow.has_effects(node)}
    )
    nodes = [node for node in flow.nodes if node.index in live]
    values, done = {}, 0
    for name, target in sorted(targets.items(), key=lambda item: item[1].node.index):
        count = sum(node.index <= target.node.index for node in nodes)
        emitter.add(nodes[done:count])
        done = count
        leaves = [None] * len(target.node.outputs)
        for ref in tree.refs(target.template):
            slot = target.node.outputs[ref]
            is_overwritten = flow.tape.aliases.overwritten(slot, target.node.index)
            leaves[ref] = emitter.copy(emitter.get(slot)) if is_overwritten else emitter.get(slot)  # type: ignore[call-overload]
        values[name] = emitter.value(target.template, leaves)  # type: ignore[arg-type]
    return nodes, {name: values[name] for name in targets}


def _run_pass(fx_pass: Callable[..., Any], module: fx.GraphModule) -> fx.GraphModule:
    name, before = getattr(fx_pass, "__name__", repr(fx_pass)), {id(p) for p in module.parameters()}
    result = fx_pass(module)
    result = module if result is None else getattr(result, "graph_module", result)  # In place, or a `PassResult`.
    if not isinstance(result, fx.GraphModule):
        raise GraphSurgeonError(f"The pass `{name}` returned a {type(result).__name__}. Return the GraphModule.")
    if any(p.requires_grad and id(p) not in before for p in result.parameters()):
        raise GraphSurgeonError(
            f"The pass `{name}` made or copied a trainable parameter, which no optimizer would know of. Add parameters "
            "with gs.replace, gs.insert_after or gs.wrap, and do not deep-copy the GraphModule."
        )
    try:
        result.graph.lint()
    except RuntimeError as error:
        raise GraphSurgeonError(f"The pass `{name}` left a broken graph: {error}") from error
    result.recompile()
    return result
