"""A variant: the generated code for one kind of call, and the guards that say when it serves."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx

from graphsurgeon import _torch
from graphsurgeon._base import tree
from graphsurgeon._base.modes import Modes, current_modes
from graphsurgeon._base.tree import Template, Tree
from graphsurgeon._guards.state import PythonState
from graphsurgeon._replay.stale import Watch
from graphsurgeon._rewrite.flow import DryFlow
from graphsurgeon._rewrite.runtime.dry_run import DryRun, Effects, containers_of
from graphsurgeon._rewrite.runtime.opinion import Outline

Key = tuple[Any, ...]  # What tells one kind of call from another. Keys are compared, and cannot be hashed.


@dataclass(eq=False)
class RewriteReport:
    """What a rewrite did for the latest call."""

    changed: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)  # Each with its reason.
    fallback: str | None = None  # Why the original code ran instead of a graph.
    graphs: list[fx.GraphModule] = field(default_factory=list, repr=False)
    served_by: str = "original"  # Or "graph", "rows" or "plan".
    # For pictures: the original call's graph, and whether `graphs` were made from the same recording.
    _original: Callable[[], tuple[fx.Graph, bool]] | None = field(default=None, repr=False)
    _account: Any = field(default=None, repr=False)  # Of a compiled step: its work before and after.


@dataclass(eq=False)
class Code:
    """What a rewrite made of a dry run."""

    run: Callable[..., Tree]  # Takes the call's tensors.
    flow: DryFlow
    nodes: Sequence[Any]  # Those of the flow's nodes that it runs.
    inputs: Sequence[int] | None = None  # The slots of the tensors that it takes, unless they are the arguments.
    externals: Sequence[int] = ()  # The slots of the weights and buffers that it takes after those.
    applies_effects: bool = True
    rebinds: bool = True  # Whether its graphs read externals from where their `paths` say.
    watch: Watch | None = None  # On the tensors whose values are part of the code.
    reset: Callable[[], None] = lambda: None  # Drops what it keeps between calls.


def layout(tensor: Tensor) -> tuple[Any, ...]:
    geometry = (
        (tensor.shape, tensor.stride()) if _torch.is_dense(tensor) else (tensor.layout, tensor.dim(), tensor.numel())
    )
    return type(tensor), tensor.dtype, tensor.device, tensor.requires_grad, _torch.is_leaf(tensor), geometry


def call_key(template: Template, tensors: list[Tensor]) -> Key:
    """Equal for calls that one recording covers, as far as their arguments and modes tell."""
    storages = _torch.storage_ids(tensors)
    modes = Modes(*current_modes(attention=True))._replace(saved_hooks=None), _torch.default_device()
    attributes = [(i, tree.frozen(tree.flatten(own)[0])) for i, tensor in enumerate(tensors) if (own := vars(tensor))]
    return tree.frozen(template), tuple(map(layout, tensors)), tuple(map(storages.index, storages)), modes, attributes


def without_shapes(key: Key) -> object:
    template, layouts, *rest = key
    return template, [each[:-1] for each in layouts], rest


class Variant:
    """The code for one kind of call, and its guards."""

    def __init__(self, state: PythonState, template: Template, code: Code | None, report: RewriteReport) -> None:
        self.state, self.report = state, report
        self._template = template  # The key holds the ids of its constants.
        self.run = None if code is None else code.run
        self.reset: Callable[[], None] = (lambda: None) if code is None else code.reset
        self.size = 0 if code is None else len(code.flow.tape.nodes)
        self._watch = None if code is None else code.watch
        self._externals: dict[int, Tensor] = {}
        self._effects: Effects | None = None
        self._rebinds = True
        self._draws = False  # Whether it draws before its last guard.
        self.is_fragile = False  # Whether it has guards inside.
        self.is_pure = True  # Whether it neither draws nor writes anything older than the call.
        self._written: list[int] = []
        self._passed: Sequence[int] = ()
        self.entered: Sequence[Any] = ()
        self.calls, self.after_failure, self.is_unrecordable = 0, False, False
        if code is not None:
            self._take_from(code)
        self._layouts = [layout(tensor) for tensor in self._externals.values()]

    def _take_from(self, code: Code) -> None:
        """Keep what later calls need, and none of the dry run's values."""
        flow, tape = code.flow, code.flow.tape
        externals = flow.dry.recording.state.externals
        used = {slot for node in tape.nodes[1:] for slot in node.inputs}.union(flow.dry.recording.hidden_reads)
        self._externals = {slot: tensor for slot, tensor in externals.items() if slot in used}
        self._effects, self._rebinds = flow.dry.effects if code.applies_effects else None, code.rebinds
        self._passed, self.entered, self._outline = code.externals, flow.dry.entered, Outline(flow.dry)
        self._inputs = {slot: position for position, slot in enumerate(code.inputs or flow.inputs)}
        older = {tape.storages[slot]: slot for slot in (*self._externals, *self._inputs)}
        last = max((node.index for node in code.nodes if node.index in flow.fragile), default=-1)
        self.is_fragile = last >= 0
        for node in code.nodes:
            written = [older[tape.storages[slot]] for slot in node.writes if tape.storages[slot] in older]
            self.is_pure = self.is_pure and not (written or node.draws)
            if node.index <= last:
                self._written += written
                self._draws = self._draws or bool(node.draws)
        self._generators = {draw.generator for node in code.nodes for draw in node.draws}

    @property
    def counts(self) -> bool:
        """Whether the call assigns a number to Python state, and so most likely breaks its own guards each time."""
        return self._effects is not None and any(type(n) in (int, float) for n in self._effects.template.items[0].items)

    @property
    def is_plain_graph(self) -> bool:
        return isinstance(self.run, fx.GraphModule) and self._effects is None and not self.is_fragile

    def difference(self, other: DryRun, same_inputs: bool) -> str | None:
        """Where another recording of a call that it would serve does something else."""
        return self._outline.difference(self._externals, other, same_inputs)

    def holds(self) -> bool:
        """Check the guards on Python state, and follow tensors that were replaced by others like them."""
        replaced = self.state.replaced_tensors()
        if replaced is None or (self._watch is not None and self._watch.problem() is not None):
            return False
        externals = self._externals
        if replaced:
            externals = {slot: replaced.get(id(tensor), tensor) for slot, tensor in externals.items()}
        if [layout(tensor) for tensor in externals.values()] != self._layouts:
            return False
        if replaced:
            moved = {slot: tensor for slot, tensor in externals.items() if tensor is not self._externals[slot]}
            if moved and not self._rebinds:
                return False
            for graph in () if self._passed else self.report.graphs:
                for slot in moved.keys() & graph.meta["paths"].keys():
                    path, _, name = graph.meta["paths"][slot].rpartition(".")
                    parameters, buffers, _ = _torch.tables(graph.get_submodule(path))
                    (parameters if name in parameters else buffers)[name] = moved[slot]
            if moved:
                self.reset()
            self._externals = externals
            self.state.accept()
        return True

    def __call__(self, tensors: list[Tensor], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        """If a guard inside the graph fails, what ran before it is undone."""
        assert self.run is not None
        random = [(generator, generator.get_state()) for generator in self._generators] if self._draws else []
        written = [tensors[self._inputs[s]] if s in self._inputs else self._externals[s] for s in self._written]
        saved = [(tensor.untyped_storage(), tensor.untyped_storage().clone()) for tensor in written]
        tensors = [*tensors, *map(self._externals.__getitem__, self._passed)]
        try:
            output = getattr(self.run, "forward", self.run)(*tensors)  # Calling a GraphModule prints its errors.
        except BaseException:
            for storage, contents in saved:
                storage.copy_(contents)
            for generator, state in random:
                generator.set_state(state)
            raise
        return (
            output if self._effects is None else self._effects.apply(output[0], output[1], containers_of(args, kwargs))
        )
