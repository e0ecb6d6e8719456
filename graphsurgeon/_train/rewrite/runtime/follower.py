"""The engine that follows each call, and keeps a program for each stretch that is worth one."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._base.errors import GraphSurgeonError, Inexact
from graphsurgeon._base.patching import collector_paused
from graphsurgeon._base.tracing import escape_any_trace, local, make_ordinary
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.sizes.symbols import Values
from graphsurgeon._runs.capture.builder import Escaped
from graphsurgeon._train.follow.endings import Ending
from graphsurgeon._train.follow.following import Following
from graphsurgeon._train.follow.paths import Paths
from graphsurgeon._train.follow.stretch import Stretch
from graphsurgeon._train.rewrite.runtime.engine import Engine, RewriteReport
from graphsurgeon._train.rewrite.staging import Call, StretchFlow

_MAX_OPS, _MAX_PROGRAMS = 100_000, 128  # Beyond these it forgets all, and starts again.
_PATIENCE = 8  # Calls in a row that no program serves. Then it rests for as many, and after more for twice as many.
_CREDIT, _REPAYMENT = 16.0, 0.05  # The calls that may build programs for new ops, and what a served call adds.
_QUICK = 200  # Ops. Three shapes of a shorter stretch get a program at first sight, and one of a longer one.
_MAX_GENERAL = 3  # Programs for many sizes at one form. Each is for sizes that the earlier ones do not admit.
_FRUITLESS = 64  # How often a shape has to come back if the same ops had nothing to save at another.
# Seconds for each op that is put off, and for each stretch, on the rough machine that savings are priced for.
# They are twice what is measured, since a priced saving can be that far off.
_AN_OP, _A_STRETCH = 6e-5, 2e-3
_ON_TRIAL = 32  # A program that saves less than following costs serves so many calls, for those who try it out small.


@dataclass(eq=False)
class Program:
    """What a rewrite made of a stretch. `run` takes its inputs, and gives the tensors that are held, or None."""

    run: Callable[..., list[Tensor] | None] | None
    report: RewriteReport
    saves: float = float("inf")  # Seconds.
    holds: Callable[[list[Tensor]], bool] | None = None  # Whether it still serves for these inputs.
    reset: Callable[[], None] | None = None  # Drops what it keeps between calls.
    calls: int = 0
    # A program for many sizes takes the values of the stretch's symbols too, as `sizes=`.
    admits: Callable[[Values], bool] | None = None
    priced_at: Values = ()

    def saves_at(self, sizes: Values | None) -> float:
        growths = [now / then for now, then in zip(sizes or (), self.priced_at, strict=False) if then > 0]
        return self.saves * max([1, *growths])


Build = Callable[[Stretch, tuple[int, ...], Call], Program]


@dataclass(eq=False)
class Learnt:
    """What a follower has learned."""

    paths: Paths = field(default_factory=Paths)
    programs: list[Program] = field(default_factory=list)
    kin: dict[Hashable, list[Program]] = field(default_factory=dict)  # By their ops, whatever the shapes.
    sightings: Counter[Hashable] = field(default_factory=Counter)
    credit: float = _CREDIT
    misses: int = 0
    rest: int = 0
    next_rest: int = _PATIENCE


class Follower(Engine):
    """Subclasses say what to make of a stretch."""

    def _start(self) -> None:
        super()._start()
        self._memory = Learnt()

    def build(self, stretch: Stretch, held: tuple[int, ...], call: Call) -> Program:
        raise NotImplementedError

    def builds_general(self, stretch: Stretch) -> bool:
        """Whether to try for one program that serves all sizes."""
        return False

    def build_general(self, stretch: Stretch, held: tuple[int, ...], call: Call) -> Program:
        """For a stretch that has ended at a form. Unless the program `admits` sizes, each size gets its own."""
        raise NotImplementedError

    def serves(self, stretch: Stretch, ending: Ending) -> bool:
        """Whether a program may stand for a stretch that ends so."""
        return True

    def followed(self, call: Call) -> Tree:
        """The user's code."""
        return self.plain(*call.args, **call.kwargs)

    def convert(self, convert: Callable[[Tensor], Tensor]) -> None:
        self._memory = Learnt()

    def reset(self) -> None:
        for program in self._memory.programs:
            if program.reset is not None:
                program.reset()

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        memory = self._memory
        if self.changes_graph:
            with self.with_graphs((args, kwargs)):
                return self._follow(args, kwargs)
        if is_watched():  # Let the outer call see the work.
            return self.plain(*args, **kwargs)
        if (problem := self.ambient_problem()) is not None:
            return self._fall_back(problem, args, kwargs)
        if memory.rest:
            memory.rest -= 1
            return self.plain(*args, **kwargs)
        return self._follow(args, kwargs)

    def _follow(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        memory = self._memory
        if memory.paths.size > _MAX_OPS or len(memory.programs) > _MAX_PROGRAMS:
            memory = self._memory = Learnt(credit=memory.credit)
        call = Call(self.fn, args, kwargs)
        following = Following(memory.paths, functools.partial(self._serve, call), self.changes_graph)
        result = following.during(self.followed, (call,), {})
        if following.unseen or following.breaks:
            escape_any_trace(f"calls the result of {self.name}, where {(following.breaks + following.unseen)[0]}")
        self.conclude(call, following)
        return result

    def ambient_problem(self) -> str | None:
        return ambient_problem()

    @contextmanager
    def with_graphs(self, arguments: Tree) -> Iterator[None]:
        """For a call that has to be followed by this engine, whatever is around it."""
        if local.editors:
            raise GraphSurgeonError(f"Edits cannot reach inside the result of {self.name}. Apply them first.")
        if _torch.is_transformed() or torch.compiler.is_exporting() or torch.jit.is_tracing():
            raise GraphSurgeonError(
                f"{self.name} needs a graph of this call, and cannot make one under an export, `torch.func` or a "
                "custom Function. Call it once outside, and use `gs_report.graphs[0]` there."
            )
        make_ordinary(arguments)
        outer, local.following = local.following, None
        try:
            yield
        finally:
            local.following = outer

    def _serve(self, call: Call, stretch: Stretch, held: tuple[int, ...], ending: Ending) -> list[Tensor] | None:
        if not self.serves(stretch, ending):
            return None
        order = call.ordered(stretch, held, ending) if self.changes_graph else held
        program = stretch.at.programs.get(_place(stretch, order)) or self._general_program(stretch, order, call)
        if program is None or (program.holds is not None and not program.holds(stretch.inputs)):
            program = self._new_program(stretch, order, call)
        if stretch.at.unsized is not None and self.builds_general(stretch):
            call.unsized.append(stretch.at.unsized)
        if program is None:
            return None
        program.calls += 1
        if program.calls > _ON_TRIAL and program.saves_at(stretch.sizes) < _A_STRETCH + _AN_OP * len(stretch.ops):
            reason = "calls the original: the work is so small that following its ops costs more than it saves"
            if program.admits is not None:  # At larger sizes it may pay again.
                program = dataclasses.replace(program)
            program.run, program.saves = None, float("inf")
            program.report = dataclasses.replace(program.report, changed=[], refused=[reason], served_by="original")
        if program.run is None:
            call.reports.append(program.report)
            return None
        stretch.drop_shadows()
        stretch.check_inputs()
        try:
            found = self.run(program, stretch, ending)
        except Inexact as reason:
            found = None
            call.reports.append(RewriteReport(fallback=str(reason)))
        if found is not None or program.report.served_by != "graph":
            call.reports.append(program.report)
        return found if found is None or order == held else [found[order.index(slot)] for slot in held]

    def run(self, program: Program, stretch: Stretch, ending: Ending, **options: Any) -> list[Tensor] | None:
        assert program.run is not None
        options |= {} if program.admits is None else {"sizes": stretch.sizes}
        try:
            with stretch.ops[0].modes.entered():
                return program.run(*stretch.inputs, **options)
        except (RuntimeError, IndexError) as error:
            if isinstance(error, GraphSurgeonError) or self.changes_graph or stretch.has_effects:
                raise
        return None  # The eager ops will raise it, from the user's line.

    def _kin(self, stretch: Stretch, held: tuple[int, ...]) -> list[Program]:
        return self._memory.kin.setdefault((stretch.outline(), held), [])

    def _general_program(self, stretch: Stretch, held: tuple[int, ...], call: Call) -> Program | None:
        if stretch.sizes is None or not self.builds_general(stretch):
            return None
        memory, known = self._memory, stretch.at.programs.setdefault(held, [])
        for program in known:
            if program.admits is not None and program.admits(stretch.sizes):
                return program
        if known and known[-1].admits is None:
            stretch.at.unsized = known[-1].report.fallback
            return None
        kin = self._kin(stretch, held)
        memory.sightings[stretch.at, held] += 1
        is_fruitless = kin and kin[-1].run is None and memory.sightings[stretch.at, held] < _FRUITLESS
        if (
            is_fruitless
            or len(known) == _MAX_GENERAL
            or not (built := self._built(self.build_general, stretch, held, call))
        ):
            return None
        known.append(built)
        return self._general_program(stretch, held, call)

    def _new_program(self, stretch: Stretch, held: tuple[int, ...], call: Call) -> Program | None:
        memory, kin, place = self._memory, self._kin(stretch, held), _place(stretch, held)
        if not self.changes_graph:
            memory.paths.size += stretch.sizes is not None and (stretch.at, place) not in memory.sightings
            memory.sightings[stretch.at, place] += 1
            free = 3 if len(stretch.ops) < _QUICK else 1
            patience = _FRUITLESS if kin and kin[-1].run is None else 2 ** (len(kin) + 1 - free)
            if memory.sightings[stretch.at, place] < max(patience, 1 + (memory.credit < 1)):
                if kin and kin[-1].run is None:  # Other shapes will most likely fare the same.
                    call.reports.append(kin[-1].report)
                else:
                    call.waits_beside = kin[-1].report if kin else RewriteReport()
                return None
        if (program := self._built(self.build, stretch, held, call)) is not None:
            stretch.at.programs[place] = program
            kin.append(program)
        return program

    def _built(self, build: Build, stretch: Stretch, held: tuple[int, ...], call: Call) -> Program | None:
        memory = self._memory
        stretch.drop_shadows()
        stretch.check_inputs()
        recorder, local.recorder = local.recorder, None
        try:
            with self._lock, collector_paused(), _torch.without_modes(), stretch.ops[0].modes.entered():
                program = build(stretch, held, call)
        except Escaped as reason:
            if self.changes_graph:
                raise GraphSurgeonError(f"{self.name} needs a graph of this call, and {reason}.") from None
            program = Program(None, RewriteReport(fallback=str(reason)))
        except (RuntimeError, IndexError) as error:
            if isinstance(error, GraphSurgeonError) or self.changes_graph or not any([o.may_fail for o in stretch.ops]):
                raise
            return None  # The eager ops will raise it, from the user's line.
        finally:
            local.recorder = recorder
        program.report.served_by = "original" if program.run is None else "graph"
        memory.credit -= not call.has_built
        call.has_built = True
        memory.programs.append(program)
        return program

    def conclude(self, call: Call, following: Following) -> None:
        """Make the report, and decide whether following pays."""
        memory, self.report = self._memory, _report_of(call, following)
        if self.report.served_by == "graph":
            memory.misses, memory.next_rest = 0, _PATIENCE
            memory.credit = min(_CREDIT, memory.credit + _REPAYMENT)
        elif memory.misses + 1 < _PATIENCE:
            memory.misses += 1
        else:
            memory.misses, memory.rest, memory.next_rest = _PATIENCE - 2, memory.next_rest, 2 * memory.next_rest
            if call.waits_beside is not None and following.learned:
                self.report.fallback = "its ops or shapes changed so often that no program for them would pay"
        if self.report.fallback is not None:
            self._warn_once(f"{self.name} calls the original instead: {self.report.fallback}.")

    @staticmethod
    def flow_of(
        stretch: Stretch, held: tuple[int, ...], call: Call, **options: Any
    ) -> tuple[StretchFlow, RewriteReport]:
        flow = StretchFlow(stretch, held, call, **options)
        return flow, RewriteReport(_original=flow.picture())


def _place(stretch: Stretch, held: tuple[int, ...]) -> Hashable:
    """Where its end keeps the program for these very sizes."""
    return held if stretch.sizes is None else (held, stretch.sizes)


def ambient_problem() -> str | None:
    """What around a call needs eager PyTorch's own ops."""
    if _torch.in_func_transform() or _torch.in_forward_ad():
        return "it is called under a `torch.func` transform or forward-mode differentiation"
    if torch.is_grad_enabled() and _torch.saved_tensor_hooks() is not None:
        return "it is called under hooks on saved tensors, as in a checkpointed block"
    if (mode := _torch.foreign_function_mode()) is not None:
        return f"it is called under the function mode `{type(mode).__name__}`, which has to see every op"
    return None


def is_watched() -> bool:
    """Whether this call is inside a trace or another rewrite, which would miss its ops."""
    if type(_torch.foreign_function_mode()).__module__.startswith("graphsurgeon."):
        return True
    return bool(local.recorder or local.editors or local.sharing or local.following or torch.jit.is_tracing())


def _weight(report: RewriteReport) -> tuple[int, int]:
    return len(report.changed), sum([len(each.graph.nodes) for each in report.graphs])


def _report_of(call: Call, following: Following) -> RewriteReport:
    reports = call.reports
    if len(reports) == 1 and not following.breaks and call.waits_beside is None and not call.unsized:
        return reports[0]
    served = [report for report in reports if report.served_by == "graph"]
    main = max(served or reports, key=_weight, default=call.waits_beside or RewriteReport())
    refused = [line for report in reports for line in report.refused if not served or "calls the original" not in line]
    refused += [f"ends a program early: {reason}" for reason in following.breaks]
    refused += [f"needs a program for each size: {reason}" for reason in call.unsized]
    refused += ["calls the original until these ops and shapes have come back"] * (call.waits_beside is not None)
    fallbacks = [report.fallback for report in reports if report.fallback is not None]
    return dataclasses.replace(
        main,
        changed=[line for report in served for line in report.changed],
        refused=list(dict.fromkeys(refused + (fallbacks if served else []))),
        fallback=None if served else next(iter(fallbacks), None),
        served_by="graph" if served else "original",
    )
