"""The engine of `rewrite`. Edits apply while the user's code runs. Only an fx pass needs a graph, and guards."""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, fx, nn

from graphsurgeon import _torch
from graphsurgeon._base import tree
from graphsurgeon._base.modes import Modes, current_modes
from graphsurgeon._base.tracing import local
from graphsurgeon._base.tree import Tree
from graphsurgeon._edits.bypass import Reads, refuse_bypass
from graphsurgeon._edits.editor import Editor, place_of_op
from graphsurgeon._edits.extractor import Extraction, Extractor
from graphsurgeon._edits.layers import first_input
from graphsurgeon._edits.rules import Rule, vocabulary_of
from graphsurgeon._edits.saving import accept_closed_keys, is_saved_by_config, removed_by, saving_edits
from graphsurgeon._edits.swaps import Covered, Shown
from graphsurgeon._errors import GraphSurgeonError, warn
from graphsurgeon._replay.stale import Watch
from graphsurgeon._rewrite.census import Census
from graphsurgeon._rewrite.emit import Emitter
from graphsurgeon._rewrite.flow import DryFlow
from graphsurgeon._rewrite.passes.dead import drop_dead
from graphsurgeon._rewrite.runtime.dry_run import DryRun, Unrecordable, dry_run
from graphsurgeon._rewrite.runtime.engine import MAX_VARIANTS, Engine
from graphsurgeon._rewrite.runtime.variant import Code, RewriteReport, call_key
from graphsurgeon._tape.grammar import Site, unknown
from graphsurgeon._tape.names import names_in
from graphsurgeon._tape.tape import Place


class _Rewrite(Engine):
    """The engine of `gs.rewrite`: it calls the original with the edits in force, or a graph after fx passes."""

    name = "gs.rewrite"
    _covered: list[Covered] | None = None
    _shown: Shown | None = None

    def __init__(
        self,
        fn: Callable[..., Tree],
        rules: list[Rule],
        extracted: list[Site],
        passes: Sequence[Callable[[fx.GraphModule], object]],
    ) -> None:
        super().__init__(fn)
        self._rules, self._extracted, self._passes = rules, extracted, passes
        self._start()
        self._follow_swaps()
        if isinstance(fn, nn.Module) and (gone := set(removed_by(rules))) and is_saved_by_config(type(fn)):
            for module in fn.modules():
                if isinstance(module, nn.ModuleList) and not gone.isdisjoint(module):
                    accept_closed_keys(module)

    def _start(self) -> None:
        super()._start()
        self._places: dict[Rule, Place] = {}
        self._matched: set[int] = set()
        self._paths: dict[nn.Module, list[str]] = vars(self).get("_paths", {})
        self._is_checked = False
        self._editor = Editor([], {})  # The latest call's.
        self._extraction: Extraction | None = None
        self._censuses: list[Census] = []
        self.needs_graph = bool(vars(self).get("_passes"))

    def roots(self) -> Sequence[object]:
        return [rule.action for rule in self._rules]

    def removed(self) -> Collection[nn.Module]:
        gone = {module for owner in removed_by(self._rules) for module in owner.modules()}
        kept = [self.fn] if gone and isinstance(self.fn, nn.Module) else []
        owners = {rule.owner for rule in self._rules if rule.action is first_input}
        while kept:  # A part of a removed module may serve elsewhere too.
            gone.discard(module := kept.pop())
            kept += [child for child in module.children() if child not in owners]
        return gone

    def handed_out(self, value: Tree, by: str) -> Tree:
        parts = set(value.modules()) if isinstance(value, nn.Module) else set()
        for rule in self._rules if parts else ():
            owners = rule.modules or parts - {value}
            if not parts.isdisjoint(owners):
                warn(f"{by} gives a module without the edit of `{rule.label}`. To edit for good, use gs.apply.")
                break
        return value

    def _follow_swaps(self) -> None:
        """An edit belongs to the place of its module, which may hold another by now."""
        if self._shown is not None:
            self._shown.follow()
        if not isinstance(root := self.fn, nn.Module):
            return
        if self._covered is None:
            self._covered = [Covered(rule) for rule in self._rules if rule.replaces and rule.role == "output"]
        for rule in self._rules:
            if rule.role in ("input", "output"):
                rule.owner = self._now_at(root, rule.owner)
            rule.within = rule.within and [self._now_at(root, module) for module in rule.within]
        for covered in self._covered:
            if covered.rule.call is None:
                covered.check()

    def show_in(self, holder: nn.Module) -> None:
        """`holder` has the new modules of this rewrite, and of those under it."""
        engines: list[Engine] = [self]
        while (inner := getattr(engines[-1].fn, "__dict__", {}).get("_gs_engine")) is not None:
            engines.append(inner)
        self._shown = Shown(holder, [rule for each in engines if isinstance(each, _Rewrite) for rule in each._rules])

    def _now_at(self, root: nn.Module, module: nn.Module) -> nn.Module:
        if module not in self._paths:
            self._paths.update((each, path.split(".") if path else []) for path, each in root.named_modules())
        found: nn.Module | None = root
        for name in self._paths.get(module) or ():
            found = None if found is None else _torch.tables(found)[2].get(name)
        return found if module in self._paths and found is not None else module

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        self._follow_swaps()
        if self._passes:
            return super().__call__(args, kwargs)
        census = self._census_for(args, kwargs) if self._extracted else None
        if not self._is_checked:  # An edit that cannot apply is to raise before the call has any effect.
            self._rehearse(args, kwargs, census)
            self._is_checked = True
        example, known = Example(args, kwargs), None if census is None else self._known_counts(census, args, kwargs)
        output, editor = self._run_edited(args, kwargs, known)
        self.report = _LiveReport(self, example, *self._notes(editor))
        return output

    def _rehearse(self, args: tuple[Any, ...], kwargs: dict[str, Any], census: Census | None) -> None:
        with self._lock, self.hidden(), suppress(Unrecordable):
            dry = self.trace(args, kwargs, False)
            if census is not None and self._extraction is not None:
                census.take(dry, self._extraction.counts)

    def _census_for(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Census | None:
        if self._extraction is not None and self._extraction.needs(None) is not None:
            return None  # The sites themselves say where the call ends.
        if local.editors or local.sharing or local.following or local.reach:  # They have to see all calls.
            return None
        with self.hidden():
            template, tensors = tree.flatten((args, kwargs))
            key = call_key(template, tensors)
        census = next((each for each in self._censuses if each.key == key), None)
        if census is None and len(self._censuses) < MAX_VARIANTS:
            self._censuses.append(census := Census(key, template))
        return census

    def _known_counts(self, census: Census, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Counter[Rule] | None:
        if (counts := census.counts()) is not None:
            return counts
        census.misses += 1
        if census.is_due:
            self._rehearse(args, kwargs, census)
        return census.counts()

    def plain(self, *args: Any, **kwargs: Any) -> Tree:
        output, self._editor = self._run_edited(args, kwargs)
        return output

    def _run_edited(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], known: Counter[Rule] | None = None
    ) -> tuple[Tree, Editor]:
        if self._extracted and self._extraction is None:
            self._extraction = Extraction(self._extracted, vocabulary_of(self.fn, names_in(self.fn), kwargs), self.fn)
        every = [*self._rules, *(self._extraction.wanted if self._extraction else ())]
        if missing := [rule for rule in every if rule.role == "node" and rule not in self._places]:
            with self.hidden():  # fx names are those of the unedited call.
                dry = dry_run(self.fn, self.fn, (), args, kwargs)
            self._places.update({rule: place_of_op(dry.tape, dry.sites.one(rule.label).node) for rule in missing})
        self._editor = editor = Editor(self._rules, self._places, owner=self)
        if self._extraction is None:
            output = editor.call(self.fn, args, kwargs)
        else:
            extractor = Extractor(self._extraction, self._places, known)
            output = extractor.extract(functools.partial(editor.call, self.fn), args, kwargs)
            if extractor.has_stopped:
                return output, editor
            self._extraction.counts = extractor.counts
        self._check_matched(editor, self._matched)
        return output, editor

    def _check_matched(self, editor: Editor, matched: set[int]) -> None:
        matched.update(rule.edit for rule in editor.applied)
        for covered in self._covered or ():  # An edit of one call leaves the module its others, if it has any.
            if (
                covered.rule.call is not None
                and covered.rule in editor.applied
                and covered.rule.owner not in editor.ran
            ):
                covered.check()
        for rule in self._rules:
            if rule.edit not in matched:
                if rule.role == "mark":
                    unknown(rule.label, [name for name in names_in(self.fn).modules if name], "module or mark")
                raise GraphSurgeonError(f"Cannot edit `{rule.label}`: this call never reaches it. Check the site.")

    def _notes(self, editor: Editor) -> tuple[list[str], list[str]]:
        return (
            [f"edited `{rule.label}`" for rule in self._rules if rule in editor.applied],
            [f"left `{rule.label}`: it is not called" for rule in self._rules if rule not in editor.applied],
        )

    def trace(self, args: tuple[Any, ...], kwargs: dict[str, Any], after_failure: bool) -> DryRun:
        try:
            dry = super().trace(args, kwargs, after_failure)
            self._check_not_bypassed(dry, self._editor)
            return dry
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
        if not (self._rules or self._extracted):
            return super().original_graph(dry)
        fn, source = self.fn, dry.tape.arguments.source
        example = Example(*tree.build(dry.tape.arguments.result, dry.arguments))

        def trace() -> tuple[fx.Graph, bool]:
            with example.modes.entered():
                plain = dry_run(fn, fn, (), *example.arguments())
            for node in plain.tape.nodes[::-1]:  # PyTorch's own layers cite the line that made the call.
                if node.source == plain.tape.arguments.source:
                    node.source = source
            return plain.outline()(), False

        return trace

    def compile(self, dry: DryRun, report: RewriteReport) -> Code:
        flow = drop_dead(DryFlow(dry)) if self._extracted else DryFlow(dry)
        report.changed, report.refused = self._notes(self._editor)
        emitter = Emitter(flow, flow.inputs)
        emitter.add(flow.nodes)
        module = emitter.finish(emitter.result())
        with Reads() as reads:  # What a pass computes from a weight holds only until that changes.
            for fx_pass in self._passes:
                module = _run_pass(fx_pass, module)
        weights = {slot: t for slot, t in dry.recording.state.externals.items() if slot in dry.tape.labels}
        baked = {slot: tensor for slot, tensor in weights.items() if _torch.storage_id(tensor) in reads.storages}
        report.graphs.append(module)
        return Code(module, flow, flow.nodes, rebinds=not self._passes, watch=Watch(baked) if baked else None)

    def _check_not_bypassed(self, dry: DryRun, editor: Editor) -> None:
        used = {id(tensor) for tensor in dry.recording.state.externals.values()}
        shared = {id(p) for module in editor.called for p in module.parameters(recurse=False)}
        for rule in self._rules:
            skipped = (module for module in rule.modules if module not in editor.called)
            if any(id(p) in used and id(p) not in shared for m in skipped for p in m.parameters(recurse=False)):
                refuse_bypass(rule.label)

    def method(self, bound: Callable[..., Tree]) -> Callable[..., Tree]:
        """Methods such as `generate` call the original's modules, so they run with the edits in force."""
        rules = [rule for rule in self._rules if rule.role in ("input", "output", "op", "mark")]

        @functools.wraps(bound)
        def edited(*args: Any, **kwargs: Any) -> Any:
            self._follow_swaps()
            editor = Editor(rules, {}, root=self.fn, owner=self)
            with saving_edits(bound) as method:
                result = editor.during(method, *args, **kwargs)
            if self.fn in editor.called and (len(rules) < len(self._rules) or self._passes or self._extracted):
                raise GraphSurgeonError(
                    f"`{bound.__name__}` calls the original's `forward`, where only edits of modules, ops and marks "
                    "apply. Call the rewritten module itself."
                )
            if self.fn in editor.called:
                self._check_matched(editor, self._matched)
            return result

        return edited


class Example:
    """Arguments like those of a call, which keep none of its floating values alive.

    Ids and masks steer the call, so they are kept. Any numbers will do for the rest.
    """

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.modes = Modes(*current_modes())._replace(saved_hooks=None)
        self._template, tensors = tree.flatten((args, kwargs))
        with _torch.no_function_modes():
            self._kept = [
                (t.shape, t.dtype, t.device, t.requires_grad) if t.is_floating_point() and _torch.is_dense(t) else t
                for t in tensors
            ]

    def arguments(self) -> tuple[tuple[Any, ...], dict[str, Any]]:
        tensors = [
            t if isinstance(t, Tensor) else torch.ones(t[0], dtype=t[1], device=t[2], requires_grad=t[3])
            for t in self._kept
        ]
        return tree.build(self._template, tensors)


class _LiveReport(RewriteReport):
    """The call made no graph. One is made, by a dry run, for whoever asks."""

    def __init__(self, engine: _Rewrite, example: Example, changed: list[str], refused: list[str]) -> None:
        self.changed, self.refused, self._engine, self._example = changed, refused, engine, example

    @cached_property
    def _recorded(self) -> RewriteReport:
        engine, example = self._engine, self._example
        try:
            with engine.hidden(), example.modes.entered():
                dry = engine.trace(*example.arguments(), False)
                report = RewriteReport(_original=engine.original_graph(dry))
                engine.compile(dry, report)
        except Unrecordable as reason:
            return RewriteReport(fallback=str(reason) if reason.escapes else None)
        return report

    fallback = property(lambda self: self._recorded.fallback)
    graphs = property(lambda self: self._recorded.graphs)
    _original = property(lambda self: self._recorded._original)


def _run_pass(fx_pass: Callable[..., Tree], module: fx.GraphModule) -> fx.GraphModule:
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
