"""Following a call up to a cut, as one stretch, and finding what the code after the cut needs of it."""

import threading
import weakref
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NoReturn

from torch import Tensor, nn

from graphsurgeon._base import _torch, tree
from graphsurgeon._base.equality import same_contents
from graphsurgeon._base.errors import GraphSurgeonError, user_line
from graphsurgeon._base.randomness import RandomState
from graphsurgeon._base.tracing import escape_any_trace
from graphsurgeon._base.tree import Tree
from graphsurgeon._edit.edits.extractor import Extraction, Finder
from graphsurgeon._edit.edits.rules import Rule, vocabulary_of
from graphsurgeon._edit.edits.stopping import Done
from graphsurgeon._edit.edits.undo import Writes
from graphsurgeon._graphs.tape.grammar import Site
from graphsurgeon._graphs.tape.tape import CallCounter, Place
from graphsurgeon._runs.capture.builder import Escaped
from graphsurgeon._train.follow import draws
from graphsurgeon._train.follow.endings import Ending
from graphsurgeon._train.follow.following import Following
from graphsurgeon._train.follow.learning import COUNTS, READS, learn
from graphsurgeon._train.follow.numbers import numbers_in
from graphsurgeon._train.follow.paths import MAX_OPS, Alone, Path, Paths, tensors_in
from graphsurgeon._train.follow.stretch import Stretch
from graphsurgeon._train.follow.ways import Way, way_of
from graphsurgeon._train.rewrite.cut import Needs, SplitPoint
from graphsurgeon._train.rewrite.staging import Call, StretchFlow, building
from graphsurgeon._train.rewrite.undone import Arguments, find_places, undone


class Prefix(Following):
    """Nothing runs before the cut, so nothing may end the stretch."""

    excuse = "it is from the other side of gs.split's cut. If `back` needs it, split again with an input that does"

    def __init__(self, paths: Paths, call: Call, at_cut: Callable[["Prefix"], None]) -> None:
        super().__init__(paths, lambda *_: None, is_whole=True)
        self.call, self._at_cut = call, at_cut
        self.before = self.stretch
        self.arguments: dict[int, str] = {}  # The slots of the call's tensors, with their names.
        self.targets: dict[int, str] = {}
        self.answers: list[str] = []  # What the code has read of its tensors.
        self.is_past = False
        self.result: Tree = None

    def may_stop(self) -> bool:
        return False

    def takes_hooks(self, hooks: Any) -> bool:
        return True

    def after_error(self) -> None:
        self.stretch.drop_shadows()

    def refuse(self, reason: str) -> NoReturn:
        raise GraphSurgeonError(f"gs.split needs a graph of the call up to the cut, and {reason}. Cut earlier.")

    def end(self, reason: str | None, ending: Ending) -> None:
        if self.stretch.ops and not ending.is_final:
            self.refuse(reason or f"{user_line()} calls `backward`")

    def on_second_thought(self, alone: Alone, key: Any, name: str) -> tuple[Path | Alone, Any]:
        """An op whose sizes depend on values waits too. It runs on shadows at every call, to find them."""
        if alone.reason not in (COUNTS, READS) or not alone.gives_tensors:
            return alone, None
        self._refresh_shadows()
        op, results = learn(self.stretch, key, self.where(), True, (COUNTS, READS))
        return op if isinstance(op, Alone) else self.stretch.at.next.setdefault((key, op.items), Path(op)), results

    def _refresh_shadows(self) -> None:
        if self.stretch.random is not None:  # Ops that joined them one by one have all drawn from the same state.
            self.stretch.drop_shadows()

    def peek(self, made: dict[int, Any], only_reads: bool) -> dict[int, Tensor] | None:
        if not only_reads:
            return None
        if (values := super().peek(made, only_reads)) is None:
            self._refresh_shadows()
            with self.stretch.on_shadows() as shadows:
                values = {slot: shadows.values[slot] for slot in made}
        with _torch.without_modes():
            self.answers += [str(t.tolist()) if t.numel() == 1 else str(len(self.answers)) for t in values.values()]
        return values

    def run(self, finder: Callable[[Callable[[Tensor, str], Any]], Finder]) -> None:
        """The arguments go in as placeholders too, since `back` has to put features in their place."""
        template, tensors = tree.flatten((self.call.args, self.call.kwargs))
        names, views = self.call.argument_names(), [tensor.view_as(tensor) for tensor in tensors]
        for tensor, view in zip(tensors, views, strict=True):
            if (slot := self.stretch.slot_of(view)) is None:
                raise GraphSurgeonError(
                    f"gs.split takes plain, dense tensors, and `{names[id(tensor)]}` is none. Convert it first, as by "
                    "`.as_subclass(torch.Tensor)` or `.to_dense()`."
                )
            self.arguments |= dict.fromkeys((slot, self.stretch.slot_of(tensor) or 0), names[id(tensor)])
        args, kwargs = tree.build(template, views)
        views.clear()
        self.finder: Any = finder(lambda tensor, _: self.stretch.slot_of(tensor))
        with suppress(Done):
            self.result = self.finder.call(self.call.fn, args, kwargs)
            self.reach_cut()
        self.has_filled = len(tree.flatten((args, kwargs))[1]) != len(tensors)

    def reach_cut(self) -> None:
        if self.is_on:
            for label, taken in (pair for found in self.finder.chosen(is_whole=False) for pair in found.items()):
                leaves = [
                    (name, taken.tensors[r]) for name, r in tree.walk(taken.template, label) if type(r) is tree.Ref
                ]
                self.targets |= {slot: name for name, slot in reversed(leaves) if slot is not None}
            self.stretch, self.is_on = Stretch(Path(), self), False
            with self.outside():
                draws.check(self.before)
                self._at_cut(self)
            self.is_past = True

    @property
    def course(self) -> Hashable:
        """Equal for prefixes that differ only in sizes and numbers."""
        return *[(op.func, op.reads) for op in self.before.ops], *self.targets.items()

    def run_front(self, cut: SplitPoint) -> dict[str, Tensor]:
        stretch = self._ready()
        with self.outside(), stretch.arrays.as_they_were(), stretch.ops[0].modes.entered():
            features = cut.front.forward(*stretch.inputs)
            kept = {slot: tensor for slot, tensor in stretch.held().items() if slot in cut.keys}
            stretch.give(kept, [features[cut.keys[slot]][...] for slot in kept])
        return features

    def run_back(self, cut: SplitPoint, features: Mapping[str, Tensor]) -> None:
        stretch = self._ready()
        escape_any_trace("calls the `back` of gs.split")
        with stretch.arrays.as_they_were(), stretch.ops[0].modes.entered():
            given = [features[key][...] for key in cut.shapes] + [stretch.inputs[i] for i in cut.shared_inputs]
            values = dict(zip(cut.needs.used, cut.back.forward(*given), strict=True))
            held = {slot: tensor for slot, tensor in stretch.held().items() if slot in values}
            stretch.give(held, [values.pop(slot) for slot in held])

    def _ready(self) -> Stretch:
        if self.unseen:
            escape_any_trace(f"calls a half of gs.split, where {self.unseen[0]}")
        self.before.rewind()
        return self.before


class _Surveying(Prefix):
    """It computes all, and goes on after the cut to see which values from before it are used there."""

    def __init__(self, paths: Paths, call: Call) -> None:
        super().__init__(paths, call, lambda _: self._compute())
        self.used: set[int] = set()
        self.suffix: list[Any] = []
        self.live: dict[int, tuple[int, weakref.ref[Tensor]]] = {}  # By id.
        self._has_branched = False
        self._versions: dict[int, tuple[Tensor, int]] = {}

    def _compute(self) -> None:
        held = self.before.held()
        self.before.drop_shadows()
        values = self.before.values_of(held, self.before.ops, {})
        self.before.give(held, [value[...] for value in values])  # Autograd holds no view, so an unused one dies.
        self.live = {id(tensor): (slot, weakref.ref(tensor)) for slot, tensor in held.items()}

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Tree:
        if self.is_on or way_of(func)[1] is Way.SHAPE:
            return super().__torch_function__(func, types, args, kwargs)
        values = *args, *(kwargs or {}).values()
        self.use(tensors := tensors_in(values))
        if not self._has_branched:  # What it does next depends on the stand-in's values.
            self.suffix.append((func, numbers_in(values), [None if t.is_nested else t.shape for t in tensors]))
        result = func(*args, **kwargs or {})
        self._has_branched |= bool(tensors) and type(result) in (bool, int, float, list)
        return result

    def use(self, tensors: list[Tensor]) -> None:
        for tensor in tensors:
            slot, ref = self.live.get(id(tensor), (0, lambda: None))
            if ref() is tensor:
                self.used.add(slot)
                self._versions.setdefault(slot, (tensor, _torch.version(tensor)))

    def needs(self) -> Needs:
        """What the call has returned or stored is used too."""
        self.use([tensor for _, ref in self.live.values() if (tensor := ref()) is not None])
        written = {slot for slot, (tensor, version) in self._versions.items() if _torch.version(tensor) != version}
        return Needs(sorted(self.used), written, self.finder.names)


@dataclass(eq=False)
class PrefixSurvey:
    """A call that went on after the cut, and was undone."""

    cut: SplitPoint
    after_the_cut: list[Any] = field(default_factory=list)


class Cutter:
    """Follows the calls of one function to one cut."""

    def __init__(self, fn: Callable[..., Tree], at: Site, example: Arguments) -> None:
        self._fn, self._paths = fn, Paths()
        self._needs: dict[Hashable, Needs] = {}
        self._places: dict[Rule, Place] = {}
        words = vocabulary_of(fn, Call(fn, *example).names, example[1])
        self._sites = Extraction([at], words, fn, "cut at")
        find_places(self._sites.wanted, self._places, fn, example)
        with undone(fn, *example) as trial:
            trial.during((finder := Finder(self._sites, self._places, lambda *_: None)).call, fn, *trial.arguments)
        finder.chosen()
        self._counts = finder.counts

    def _run(self, prefix: Prefix, kind: type[Finder]) -> None:
        def finder(keep: Callable[[Tensor, str], Any]) -> Finder:
            return kind(self._sites, self._places, keep, self._counts, prefix.reach_cut)

        prefix.during(prefix.run, (finder,), {})

    def follow(self, given: Arguments, at_cut: Callable[[Prefix], None]) -> Prefix:
        """`at_cut` may raise `Done`."""
        if self._paths.size > MAX_OPS:
            self._paths = Paths()
        self._run(prefix := Prefix(self._paths, Call(self._fn, *given), at_cut), Finder)
        return prefix

    def survey(self, given: Arguments) -> PrefixSurvey:
        with undone(self._fn, *given) as trial:
            with Writes().undone():
                self._run(prefix := _Surveying(self._paths, Call(self._fn, *trial.arguments)), _Namer)
                needs = prefix.needs()
            if prefix.has_filled:
                raise GraphSurgeonError("gs.split cannot cut a call that fills its arguments, as it does a KV cache.")
            if prefix.course not in self._needs:
                self._check_repeatable(trial.arguments)
            known = self._needs.setdefault(prefix.course, needs)
            if not set(needs.used) <= set(known.used):  # Another branch after the cut needs more.
                self._needs[prefix.course] = needs._replace(used=sorted({*needs.used, *known.used}))
            cut = self.cut_of(prefix)
        assert cut is not None
        return PrefixSurvey(cut, [cut.back.code, *prefix.suffix])

    def _check_repeatable(self, given: Arguments) -> None:
        """The Python before the cut runs in both halves, and has to do the same there."""
        modules = list(Call(self._fn, *given).names.modules.values())

        def numbers() -> list[Any]:
            return [value for module in modules for value in vars(module).values() if type(value) in (int, float)]

        with Writes().undone():
            random, before, first = RandomState(), numbers(), self.follow(given, stop).before
            has_drawn = threading.active_count() == 1 and random.host_has_drawn()
            has_moved, second = has_drawn or numbers() != before, self.follow(given, stop).before
            pairs = zip(first.inputs, second.inputs, strict=False)
            if has_moved or first.keys != second.keys or not all([a is b or same_contents(a, b) for a, b in pairs]):
                raise GraphSurgeonError(
                    "gs.split cannot cut this call: its Python before the cut counts, or draws from Python's or "
                    "NumPy's generator, and `back` would do that again. Pass such a number in as a tensor."
                )

    def cut_of(self, prefix: Prefix) -> SplitPoint | None:
        """None until a survey has taken the same course."""
        stretch = prefix.before
        cut = stretch.at.programs.get(targets := tuple(prefix.targets))
        if (needs := self._needs.get(prefix.course if cut is None else cut.course)) is None:
            return None
        if cut is None or cut.needs is not needs:
            stretch.drop_shadows()
            try:
                with building(stretch):
                    flow = StretchFlow(stretch, needs.used, prefix.call)
                    cut = stretch.at.programs[targets] = SplitPoint(flow, prefix.targets, prefix.arguments, needs)
            except Escaped as reason:
                prefix.refuse(str(reason))
            cut.course = prefix.course
        return cut


def stop(_: Prefix) -> None:
    raise Done


class _Namer(Finder):
    """Names each value for the outermost module, or the mark, that gave it."""

    def __init__(self, *args: Any) -> None:
        super().__init__(*args)
        self.names: dict[int, str] = {}
        self._numbers = CallCounter()

    def returned(self, module: nn.Module, value: Tree) -> None:
        self._name(self._extraction.words.names.path(module), value)
        super().returned(module, value)

    def marked(self, value: Tree, name: str) -> None:
        self._name(name, value)
        super().marked(value, name)

    def _name(self, owner: str, value: Tree) -> None:
        number, (template, tensors) = self._numbers.next("", owner).call, tree.flatten(value)
        for name, ref in reversed(list(tree.walk(template, owner + f"#{number}" * bool(number)))):
            if owner and type(ref) is tree.Ref and (slot := self._keep(tensors[ref], name)) is not None:
                self.names[slot] = name
