"""The engine of `rewrite`. Edits apply while the user's code runs. Only an fx pass needs a graph."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from typing import Any

from torch import Tensor, fx, nn

from graphsurgeon._base import _torch, tree
from graphsurgeon._base._torch.module_tables import tables_of
from graphsurgeon._base.errors import GraphSurgeonError, warn
from graphsurgeon._base.interrupts import interruptible
from graphsurgeon._base.tracing import local
from graphsurgeon._base.tree import Tree
from graphsurgeon._edit.edits.bypass import Reads, refuse_reads, storages_of
from graphsurgeon._edit.edits.editor import Editor
from graphsurgeon._edit.edits.extractor import Extraction, Extractor
from graphsurgeon._edit.edits.layers import first_input
from graphsurgeon._edit.edits.rules import Rule, vocabulary_of
from graphsurgeon._edit.edits.swaps import Covered, Shown
from graphsurgeon._edit.edits.undo import undone_on_error
from graphsurgeon._edit.surgery.saving import accept_closed_keys, is_saved_by_config, removed_by, saving_edits
from graphsurgeon._graphs.tape.grammar import Site, unknown
from graphsurgeon._graphs.tape.names import names_in
from graphsurgeon._graphs.tape.tape import Place
from graphsurgeon._runs.capture.builder import Escaped
from graphsurgeon._train.follow.following import Following
from graphsurgeon._train.follow.stretch import Stretch
from graphsurgeon._train.rewrite.emit import graph_of
from graphsurgeon._train.rewrite.fx_passes import passed
from graphsurgeon._train.rewrite.passes.unused import drop_dead
from graphsurgeon._train.rewrite.runtime.engine import Engine, RewriteReport
from graphsurgeon._train.rewrite.runtime.follower import Follower, is_watched
from graphsurgeon._train.rewrite.runtime.program import Program
from graphsurgeon._train.rewrite.staging import Call
from graphsurgeon._train.rewrite.undone import Example, find_places, undone


class RewriteEngine(Follower):
    """The engine of `gs.rewrite`: it calls the original with the edits in force, or a graph after fx passes."""

    name = "gs.rewrite"
    stored = ("_rules", "_extracted", "_passes", "_paths", "_covered", "_shown")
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
        self.changes_graph = bool(vars(self).get("_passes"))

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
        self._shown = Shown(
            holder, [rule for each in engines if isinstance(each, RewriteEngine) for rule in each._rules]
        )

    def _now_at(self, root: nn.Module, module: nn.Module) -> nn.Module:
        if module not in self._paths:
            self._paths.update((each, path.split(".") if path else []) for path, each in root.named_modules())
        found: nn.Module | None = root
        for name in self._paths.get(module) or ():
            found = None if found is None else tables_of(found)[2].get(name)
        return found if module in self._paths and found is not None else module

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        self._follow_swaps()
        self._find_sites(args, kwargs)
        example = Example(args, kwargs)
        if self._is_checked or is_watched() or _torch.is_transformed() or _torch.saved_tensor_hooks() is not None:
            output = self._edited(args, kwargs)
        else:
            output = self._checked(args, kwargs)
        applied = self._editor.applied
        changed = [f"edited `{rule.label}`" for rule in self._rules if rule in applied]
        refused = [f"left `{rule.label}`: it is not called" for rule in self._rules if rule not in applied]
        if self._passes:
            original = functools.partial(example.graph, self.fn) if self._rules else self.report._original
            refused += self.report.refused
            self.report = dataclasses.replace(self.report, changed=changed, refused=refused, _original=original)
        else:
            self.report = _LiveReport(self, example, changed, refused)
        return output

    def _edited(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        """A call that might reach a site of `extract` again has to run on. Its rest is followed, and dropped."""
        extraction = self._extraction
        runs_on = extraction is not None and extraction.counts is not None and extraction.needs(None) is None
        if self._passes or (runs_on and not is_watched() and self.ambient_problem() is None):
            return super().__call__(args, kwargs)
        return self.plain(*args, **kwargs)

    @interruptible
    def _checked(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        """The first call is undone if an edit turns out not to apply."""
        names = names_in(self.fn, args, kwargs)
        try:
            with undone_on_error(names.modules.values()) as snapshot:
                with Reads() as reads:
                    output = snapshot.during(self._edited, args, kwargs)
                labels, called = self._editor.labels, self._editor.called
                refuse_reads(labels, called, reads.storages.difference(storages_of(called)))  # Those may be tied.
        except GraphSurgeonError:
            raise
        except Exception as error:
            editor = self._editor
            try:
                with undone(self.fn, args, kwargs) as trial:
                    trial.call()
            except Exception:
                raise error from None  # The original fails too, so the edits are not to blame.
            last = [f" after `{r.label}` gave {shape or 'its value'}" for r, shape in editor.applied.items()][-1:]
            layer = "the call" if editor.failed_in is None else f"`{names.path(editor.failed_in) or 'the call'}`"
            raise GraphSurgeonError(
                f"Cannot apply these edits: {layer} fails{''.join(last)}, with {type(error).__name__}: {error}. "
                "An edit has to take the site's arguments, and to give what the next layer needs."
            ) from error
        self._is_checked = True
        return output

    def _find_sites(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._extracted and self._extraction is None:
            self._extraction = Extraction(self._extracted, vocabulary_of(self.fn, names_in(self.fn), kwargs), self.fn)
        every = [*self._rules, *(self._extraction.wanted if self._extraction else ())]
        find_places(every, self._places, self.fn, (args, kwargs))

    def followed(self, call: Call) -> Tree:
        following = local.following
        if self._passes and (tensors := tree.flatten((call.args, call.kwargs))[1]):
            following.note(_given, *tensors)
        following.is_on = bool(self._passes)
        return self._run_edited(call.args, call.kwargs, lambda: setattr(following, "is_on", True))

    def plain(self, *args: Any, **kwargs: Any) -> Tree:
        self._find_sites(args, kwargs)
        return self._run_edited(args, kwargs, lambda: None)

    def _run_edited(self, args: tuple[Any, ...], kwargs: dict[str, Any], at_last: Callable[[], None]) -> Tree:
        self._editor = editor = Editor(self._rules, self._places, owner=self)
        if self._extraction is None:
            output = editor.call(self.fn, args, kwargs)
        else:
            extractor = Extractor(self._extraction, self._places, at_last)
            output = extractor.extract(lambda *given, **named: editor.call(self.fn, given, named), args, kwargs)
            if extractor.has_stopped:
                return output
            self._extraction.counts = extractor.counts
        self._check_matched(editor)
        return output

    def build(self, stretch: Stretch, held: tuple[int, ...], call: Call) -> Program:
        flow, report = self.flow_of(stretch, held, call, owns_weights=bool(self._passes))
        flow = drop_dead(flow) if self._extracted else flow
        if self._passes:
            return passed(flow, self._passes, stretch, report)
        return Program(graph_of(flow).forward if flow.saves else None, report, flow.saves)

    def conclude(self, call: Call, following: Following) -> None:
        super().conclude(call, following)
        for line in following.hidden if self._passes else ():
            self._warn_once(f"The fx passes of gs.rewrite do not see {line}.")

    def _warn_once(self, message: str) -> None:
        if self._passes:  # Without them, the original is what is meant to run.
            super()._warn_once(message)

    def _check_matched(self, editor: Editor) -> None:
        self._matched.update(rule.edit for rule in editor.applied)
        for covered in self._covered or ():  # An edit of one call leaves the module its others, if it has any.
            rule = covered.rule
            if rule.call is not None and rule in editor.applied and rule.owner not in editor.ran:
                covered.check()
        for rule in self._rules:
            if rule.edit not in self._matched:
                if rule.role == "mark":
                    unknown(rule.label, [name for name in names_in(self.fn).modules if name], "module or mark")
                rule.refuse_unreached()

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
                self._check_matched(editor)
            return result

        return edited


class _LiveReport(RewriteReport):
    """The call made no graph. For whoever asks, one is made by a call that is undone."""

    def __init__(self, engine: RewriteEngine, example: Example, changed: list[str], refused: list[str]) -> None:
        self.changed, self.refused, self._engine, self._example = changed, refused, engine, example

    @cached_property
    def graphs(self) -> list[fx.GraphModule]:  # type: ignore[override]
        try:
            return [self._example.graph_module(self._engine.fn, self._engine.plain)]
        except Escaped as reason:
            self.fallback = str(reason)
            return []

    @property
    def _original(self) -> Callable[[], tuple[fx.Graph, bool]] | None:  # type: ignore[override]
        return functools.partial(self._example.graph, self._engine.fn) if self.graphs else None


def _given(*tensors: Tensor) -> tuple[Tensor, ...]:
    """As a first op it makes a graph take the call's tensors first, in their order."""
    return tensors
