"""The engine that follows each call, and keeps a program for each stretch that is worth one."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._base.errors import GraphSurgeonError, Inexact
from graphsurgeon._base.tracing import escape_any_trace, local, make_ordinary
from graphsurgeon._base.tree import Tree
from graphsurgeon._runs.capture.builder import Escaped
from graphsurgeon._train.follow.endings import Ending
from graphsurgeon._train.follow.following import Following
from graphsurgeon._train.follow.paths import MAX_OPS, Paths
from graphsurgeon._train.follow.stretch import Stretch
from graphsurgeon._train.rewrite.runtime.backoff import Backoff
from graphsurgeon._train.rewrite.runtime.engine import Engine, RewriteReport
from graphsurgeon._train.rewrite.runtime.program import Program
from graphsurgeon._train.rewrite.staging import Call, StretchFlow, building

_MAX_PROGRAMS = 128  # Beyond these it forgets all, and starts again.
_MAX_GENERAL = 3  # Programs for many sizes at one form. Each is for sizes that the earlier ones do not admit.
_TOO_SMALL = "calls the original: the work is so small that following its ops costs more than it saves"

Build = Callable[[Stretch, tuple[int, ...], Call], Program]


@dataclass(eq=False)
class Learnt:
    """What a follower has learned."""

    paths: Paths = field(default_factory=Paths)
    programs: list[Program] = field(default_factory=list)
    kin: dict[Hashable, list[Program]] = field(default_factory=dict)  # By their ops, whatever the shapes.


class Follower(Engine):
    """Subclasses say what to make of a stretch."""

    def _start(self) -> None:
        super()._start()
        self._memory, self._backoff = Learnt(), Backoff()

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
        self._memory, self._backoff = Learnt(), Backoff()

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        if self.changes_graph:
            with with_graphs(self.name, (args, kwargs)):
                return self._follow(args, kwargs)
        if is_watched():  # Let the outer call see the work.
            return self.plain(*args, **kwargs)
        if (problem := self.ambient_problem()) is not None:
            return self._fall_back(problem, args, kwargs)
        if self._backoff.rests:
            self._backoff.idle += 1
            return self.plain(*args, **kwargs)
        return self._follow(args, kwargs)

    def _follow(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        memory, sightings = self._memory, self._backoff.sightings
        if memory.paths.size + len(sightings) > MAX_OPS or len(memory.programs) > _MAX_PROGRAMS:
            memory = self._memory = Learnt()
            sightings.clear()
        call = Call(self.fn, args, kwargs)
        following = Following(memory.paths, functools.partial(self._serve, call), self.changes_graph)
        result = following.during(self.followed, (call,), {})
        if following.unseen or following.breaks:
            escape_any_trace(f"calls the result of {self.name}, where {(following.breaks + following.unseen)[0]}")
        self.conclude(call, following)
        return result

    def ambient_problem(self) -> str | None:
        return ambient_problem()

    def _serve(self, call: Call, stretch: Stretch, held: tuple[int, ...], ending: Ending) -> list[Tensor] | None:
        if not self.serves(stretch, ending):
            return None
        order = call.ordered(stretch, held, ending) if self.changes_graph else held
        if (program := self._program_for(stretch, order, call)) is None:
            return None
        if program.run is None:
            call.reports.append(program.report)
            return None
        stretch.rewind()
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

    def _program_for(self, stretch: Stretch, held: tuple[int, ...], call: Call) -> Program | None:
        is_sized = stretch.sizes is not None
        place = (held, stretch.sizes) if is_sized else held  # Of the program for these very sizes.
        program = stretch.at.programs.get(place)
        if program is None and is_sized and self.builds_general(stretch):
            program = self._general_program(stretch, held, call)
        if program is None or (program.holds is not None and not program.holds(stretch.inputs)):
            program = self._new_program(stretch, held, place, call)
        if stretch.at.unsized is not None and self.builds_general(stretch):
            call.reports.unsized.append(stretch.at.unsized)
        if program is not None and not self._backoff.may_serve(program, stretch):
            if program.admits is not None:  # At larger sizes it may pay again.
                program = dataclasses.replace(program)
            program.run, program.saves = None, float("inf")
            program.report = dataclasses.replace(
                program.report, changed=[], refused=[_TOO_SMALL], served_by="original", plain_flops=0, flops=0
            )
        return program

    def _kin(self, stretch: Stretch, held: tuple[int, ...]) -> list[Program]:
        return self._memory.kin.setdefault((stretch.outline(), held), [])

    def _general_program(self, stretch: Stretch, held: tuple[int, ...], call: Call) -> Program | None:
        known = stretch.at.programs.setdefault(held, [])
        for program in known:
            if program.admits is None:
                stretch.at.unsized = program.report.fallback
                return None
            if program.admits(stretch.sizes):
                return program
        if len(known) == _MAX_GENERAL or not self._backoff.may_build(stretch, held, self._kin(stretch, held), True):
            return None
        if (program := self._built(self.build_general, stretch, held, call)) is None:
            return None
        known.append(program)
        return self._general_program(stretch, held, call)

    def _new_program(self, stretch: Stretch, held: tuple[int, ...], place: Hashable, call: Call) -> Program | None:
        kin = self._kin(stretch, held)
        if not (self.changes_graph or self._backoff.may_build(stretch, place, kin)):
            if kin and kin[-1].run is None:  # Other shapes will most likely fare the same.
                call.reports.append(kin[-1].report)
            else:
                call.reports.waits_beside = kin[-1].report if kin else RewriteReport()
            return None
        if (program := self._built(self.build, stretch, held, call)) is not None:
            stretch.at.programs[place] = program
            kin.append(program)
        return program

    def _built(self, build: Build, stretch: Stretch, held: tuple[int, ...], call: Call) -> Program | None:
        stretch.rewind()
        try:
            with self._lock, building(stretch):
                program = build(stretch, held, call)
        except Escaped as reason:
            if self.changes_graph:
                raise GraphSurgeonError(f"{self.name} needs a graph of this call, and {reason}.") from None
            program = Program(None, RewriteReport(fallback=str(reason)))
        except (RuntimeError, IndexError) as error:
            if isinstance(error, GraphSurgeonError) or self.changes_graph or not any([o.may_fail for o in stretch.ops]):
                raise
            return None  # The eager ops will raise it, from the user's line.
        program.report.served_by = "original" if program.run is None else "graph"
        self._backoff.builds += 1
        self._memory.programs.append(program)
        return program

    def conclude(self, call: Call, following: Following) -> None:
        """Make the report."""
        backoff, self.report = self._backoff, call.reports.merged(following.breaks)
        backoff.idle = 0 if self.report.served_by == "graph" else backoff.idle + 1
        if backoff.rests and call.reports.waits_beside is not None and following.learned:
            self.report.fallback = "its ops or shapes changed so often that no program for them would pay"
        if self.report.fallback is not None:
            self._warn_once(f"{self.name} calls the original instead: {self.report.fallback}.")

    @staticmethod
    def flow_of(
        stretch: Stretch, held: tuple[int, ...], call: Call, **options: Any
    ) -> tuple[StretchFlow, RewriteReport]:
        flow = StretchFlow(stretch, held, call, **options)
        return flow, RewriteReport(_original=flow.picture())


@contextmanager
def with_graphs(name: str, arguments: Tree) -> Iterator[None]:
    """For a call that has to be followed by the rewrite of this name, whatever is around it."""
    if local.editors:
        raise GraphSurgeonError(f"Edits cannot reach inside the result of {name}. Apply them first.")
    if _torch.is_transformed() or torch.compiler.is_exporting() or torch.jit.is_tracing():
        raise GraphSurgeonError(
            f"{name} needs a graph of this call, and cannot make one under an export, `torch.func` or a "
            "custom Function. Call it once outside, and use `gs_report.graphs[0]` there."
        )
    make_ordinary(arguments)
    outer, local.following = local.following, None
    try:
        yield
    finally:
        local.following = outer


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
