"""The part that all rewrites share: tracing on first use, guards, and a bounded cache of variants."""

import contextlib
import dataclasses
import threading
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor, fx, nn

from graphsurgeon._base import tree
from graphsurgeon._base.interrupts import interruptible
from graphsurgeon._base.patching import collector_paused
from graphsurgeon._base.tracing import local, make_ordinary
from graphsurgeon._base.tree import Template, Tree
from graphsurgeon._errors import GraphSurgeonError, Inexact, warn_fallback
from graphsurgeon._guards.reach import Private
from graphsurgeon._portable import portable
from graphsurgeon._rewrite.runtime.dry_run import DryRun, Unrecordable, dry_run
from graphsurgeon._rewrite.runtime.variant import Code, Key, RewriteReport, Variant, call_key, without_shapes

MAX_VARIANTS = 16
_TRANSIENT = (
    "report",
    "_variants",
    "_debt",
    "_sightings",
    "_warned",
    "_lock",
    "_editor",
    "_pools",
    "_extraction",
    "_censuses",
    "_places",
    "_plans",
    "_follower",
)
# Each trace adds one to a debt, and each call takes a little off. Beyond this debt, tracing is not paying for itself.
_MAX_DEBT = 16.0
_COUNTERS_DEBT = 6
_MAX_SHAPES = 1024
_QUICK_TRACE = 200  # Nodes.
_FIRST_CHECK = 64  # A variant is recorded again at this call, and at each doubling of it.


_DIFFERS = "does not do the same in two recordings, so it reads something that no guard covers"


class Engine(Private):
    """Serves the calls of a rewritten module from its variants. Subclasses say what to make of a dry run."""

    name = ""
    needs_graph = False  # Otherwise `plain` gives the same result.
    stands_in = True  # Whether the module takes `fn`'s arguments, and stands for all of it.
    serves_methods = False  # Whether it also serves the calls of `fn` that `fn`'s own methods make.
    repayment = 0.05

    def __init__(self, fn: Callable[..., Tree]) -> None:
        self.fn = fn
        self._start()

    def _start(self) -> None:
        self.report = RewriteReport()
        self._variants: list[tuple[Key, Variant]] = []  # The latest first.
        self._debt = 0.0
        self._sightings: Counter[int] = Counter()  # By the hash of a key that has no variant yet.
        self._warned: set[str] = set()
        self._lock = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        return {name: portable(value) for name, value in vars(self).items() if name not in _TRANSIENT}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def compile(self, dry: DryRun, report: RewriteReport) -> Code | None:
        """The code for calls like this one, or None if `plain` is as good."""
        raise NotImplementedError

    def plain(self, *args: Any, **kwargs: Any) -> Tree:
        """The call without a graph."""
        return self.fn(*args, **kwargs)

    def roots(self) -> Sequence[object]:
        """What `plain` can reach besides `fn`."""
        return ()

    def reaches(self) -> Sequence[object]:
        return self.fn, *self.roots()

    def arguments(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any], Any]:
        """The arguments for `fn`, and whatever else tells variants apart."""
        return args, kwargs, None

    def trace(self, args: tuple[Any, ...], kwargs: dict[str, Any], after_failure: bool) -> DryRun:
        return dry_run(self.fn, self.plain, self.roots(), args, kwargs)

    def original_graph(self, dry: DryRun) -> Callable[[], tuple[fx.Graph, bool]]:
        outline = dry.outline()
        return lambda: (outline(), True)

    def method(self, bound: Callable[..., Tree]) -> Callable[..., Tree]:
        """What a method of the original is on the rewritten module."""
        return bound

    def handed_out(self, value: Tree, by: str) -> Tree:
        """A method of the original gave `value`."""
        return value

    def removed(self) -> Collection[nn.Module]:
        """The original's modules that no longer run."""
        return ()

    def convert(self, convert: Callable[[Tensor], Tensor]) -> None:
        """The module is moving to another device or dtype."""
        self._variants = []

    def reset(self) -> None:
        for _, variant in self._variants:
            variant.reset()

    @interruptible
    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        args, kwargs, extra = self.arguments(args, kwargs)
        if local.recorder is not None or local.editors or local.sharing or local.following:
            if not self.needs_graph:  # Let the outer call see the work.
                return self.plain(*args, **kwargs)
            if local.editors:
                raise GraphSurgeonError(f"Edits cannot reach inside the result of {self.name}. Apply them first.")
        make_ordinary((args, kwargs))
        template, tensors = tree.flatten((args, kwargs))
        key = (call_key(template, tensors), extra)
        self._debt = max(0.0, self._debt - self.repayment)
        failure: Inexact | None = None
        for known, variant in self._variants:
            if known == key and variant.holds():
                variant.calls += 1
                if variant.calls >= _FIRST_CHECK and variant.calls.bit_count() == 1 and variant.run is not None:
                    self._check_again(variant, args, kwargs, extra)
                try:
                    return self._run(key, variant, tensors, args, kwargs)
                except Inexact as error:
                    failure = error
        if failure is None and not self.needs_graph and (kin := self._waits_beside(key)) is not None:
            return self._wait(kin, args, kwargs)
        if not self.needs_graph and (self._debt > _MAX_DEBT or (failure is None and self._is_restless(key))):
            reason = self._why_retracing(key, failure)
            if failure is not None:  # Or every call would run each of these variants up to its guard.
                state = next(variant.state for known, variant in self._variants if known == key)
                others = [entry for entry in self._variants if entry[0] != key]
                self._variants = [(key, Variant(state, template, None, RewriteReport(fallback=reason))), *others]
            return self._without_recording(reason, args, kwargs)
        variant = self._add_variant(key, template, args, kwargs, extra, failure is not None)
        try:
            return self._run(key, variant, tensors, args, kwargs)
        except Inexact as error:
            if not self.needs_graph:
                return self._fall_back(str(error), args, kwargs)
            if failure is not None:
                raise
        return self._run(key, self._add_variant(key, template, args, kwargs, extra, True), tensors, args, kwargs)

    def _waits_beside(self, key: Key) -> Variant | None:
        """A variant for other shapes, if this one has not yet come back often enough to be worth a trace."""
        family = without_shapes(key[0]), key[1]
        kin = [entry for entry in self._variants if (without_shapes(entry[0][0]), entry[0][1]) == family]
        if not kin or not (latest := kin[0][1]).holds():
            return None
        if len(self._sightings) > _MAX_SHAPES:
            self._sightings.clear()
        self._sightings[shapes := hash(key[0][1])] += 1
        traced = len({known[0][1] for known, _ in kin})
        free = 3 if latest.size < _QUICK_TRACE else 1  # So many shapes do not wait.
        patience = _FIRST_CHECK if latest.run is None else 2 ** (traced + 1 - free)
        return latest if self._sightings[shapes] < patience else None

    def _wait(self, kin: Variant, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        if kin.run is None:  # Other shapes will most likely fare the same.
            self.report = kin.report
        elif len(self._sightings) > MAX_VARIANTS and max(self._sightings.values()) == 1:
            return self._fall_back(self._why_retracing(None, None), args, kwargs)
        else:
            reason = "calls the original until this shape has come back; the graphs are those of the last traced shape"
            self.report = dataclasses.replace(kin.report, changed=[], refused=[reason], served_by="original")
        return self.plain(*args, **kwargs)

    def graph_for(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Callable[..., Tree], list[Tensor]] | None:
        """For `torch.compile`: a graph and its inputs, if running that is all there is to this call."""
        args, kwargs, extra = self.arguments(args, kwargs)
        template, tensors = tree.flatten((args, kwargs))
        key = (call_key(template, tensors), extra)
        variant = next((variant for known, variant in self._variants if known == key and variant.holds()), None)
        if variant is None and self._debt <= _MAX_DEBT:
            variant = self._add_variant(key, template, args, kwargs, extra, False)
        if variant is None or variant.run is None or not variant.is_plain_graph:
            return None
        self.report = variant.report
        return variant.run, tensors

    def _add_variant(
        self,
        key: Key,
        template: Template,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        extra: Any,
        after_failure: bool,
    ) -> Variant:
        with self._lock, self.hidden(), collector_paused():
            self.extra = extra
            try:
                variant = self._agreed_variant(template, args, kwargs, after_failure)
            except Unrecordable as reason:
                self._refuse_without_graph(str(reason))
                variant = Variant(reason.state, template, None, RewriteReport(fallback=str(reason)))
                variant.is_unrecordable = True
            variant.after_failure = after_failure
            self.repayment /= 2 if self._debt > _MAX_DEBT - 1 else 1  # Each new try waits twice as long.
            is_counting = variant.counts and any(known == key and old.counts for known, old in self._variants)
            self._debt += _COUNTERS_DEBT if is_counting else 1
            self._variants = [(key, variant), *self._variants[: MAX_VARIANTS - 1]]
        return variant

    def _agreed_variant(
        self, template: Template, args: tuple[Any, ...], kwargs: dict[str, Any], after_failure: bool
    ) -> Variant:
        """Code serves only once a second recording agrees with its own. The first may have set something up."""
        dry = self.trace(args, kwargs, after_failure)
        for _ in range(2):
            report = RewriteReport(_original=self.original_graph(dry))
            variant = Variant(dry.state, template, self.compile(dry, report), report)
            if variant.run is None:
                return variant
            report.served_by = "graph"
            dry.recording.drop_values()
            dry = self.trace(args, kwargs, after_failure)
            if (where := variant.difference(dry, same_inputs=True)) is None:
                return variant
        raise Unrecordable(f"{where} {_DIFFERS}", dry.state)

    def _check_again(self, variant: Variant, args: tuple[Any, ...], kwargs: dict[str, Any], extra: Any) -> None:
        with self._lock, self.hidden(), collector_paused():
            self.extra = extra
            try:
                where = variant.difference(self.trace(args, kwargs, variant.after_failure), same_inputs=False)
                reason = where and f"{where} {_DIFFERS}"
            except Unrecordable as error:
                reason = str(error)
        if reason:
            variant.run = None
            count = variant.calls if variant.calls == _FIRST_CHECK else variant.calls // 2
            variant.report = RewriteReport(fallback=f"{reason}. Up to {count} earlier results may be stale")

    def _refuse_without_graph(self, reason: str) -> None:
        if self.needs_graph:
            raise GraphSurgeonError(
                f"{self.name} needs a graph of this call, and {reason}. Move that out of the rewritten call."
            ) from None

    def _run(
        self, key: Key, variant: Variant, tensors: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Tree:
        if not self._variants or self._variants[0][1] is not variant:
            self._variants = [(key, variant), *(entry for entry in self._variants if entry[1] is not variant)]
        self.report = variant.report
        for code, namespace in variant.entered if local.reach is not None else ():  # An outer dry run must guard them.
            local.reach.enter(code, namespace)
        if variant.report.fallback is not None:
            self._refuse_without_graph(variant.report.fallback)
            fall_back = self._without_recording if variant.is_unrecordable else self._fall_back
            return fall_back(variant.report.fallback, args, kwargs)
        if variant.run is None:
            return self.plain(*args, **kwargs)
        try:
            return variant(tensors, args, kwargs)
        except RuntimeError as error:
            if isinstance(error, GraphSurgeonError) or self.needs_graph or not variant.is_pure:
                raise
        return self.plain(*args, **kwargs)  # The user's code may catch this error, or will raise it at its own line.

    def _why_retracing(self, key: Key | None, failure: Inexact | None) -> str:
        alike = next((variant for known, variant in self._variants if known == key), None)
        what = (
            f"a value that reaches Python ({str(failure).partition(' was ')[0]})"
            if failure
            else alike.state.describe_change()
            if alike
            else "the arguments' shapes or Python values"
        )
        return f"{what} changed so often that tracing again costs more than it saves"

    def _is_restless(self, key: Key) -> bool:
        """Whether Python's values change so often that it should stop recording early."""
        return False

    def _without_recording(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        """No recording can stand for the user's code."""
        return self._fall_back(reason, args, kwargs)

    def _fall_back(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        self._note_fallback(reason)
        return self.plain(*args, **kwargs)

    def _note_fallback(self, reason: str) -> None:
        self.report = RewriteReport(fallback=reason)
        if reason not in self._warned:
            warn_fallback(f"{self.name} calls the original instead: {reason}.")
            self._warned.add(reason)

    @staticmethod
    def hidden() -> contextlib.AbstractContextManager[object]:
        """A dry run leaves no mark, so a trace around it need not know."""
        return contextlib.nullcontext() if local.recorder is None else local.recorder.builder.paused()
