"""`why_no_grad`: follow a tensor through a call, to where its gradient is cut or becomes zero."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from torch import Tensor
from torch.autograd.graph import GradientEdge, get_gradient_edge

from graphsurgeon._ask.debug.answer import Answer, Reading
from graphsurgeon._ask.debug.sightings import Evidence, unfollowed
from graphsurgeon._ask.gradients.layer_grads import several
from graphsurgeon._base.errors import require_call
from graphsurgeon._base.tracing import outside_any_trace
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.facts import takes_only_shape
from graphsurgeon._graphs.tape.grammar import Site
from graphsurgeon._graphs.tape.sites import Sites
from graphsurgeon._graphs.tape.tape import BOUNDARY, FUNCTION, GRAD, GUARD, LAYOUT_GUARD, Node
from graphsurgeon._runs.capture.record import Recording, record
from graphsurgeon._runs.replay.held import Held

_CALLER = "gs.why_no_grad"
_REBUILDERS = ("tensor", "new_tensor", "deepcopy", "asarray")
# By kind: what the op does, and what to do instead.
_CUTS = {
    "detach": ("cuts the gradient", "leave it out, or use gs.graft to keep the value and pass the gradient"),
    "no_grad": ("runs with gradients off", "move it out of `no_grad`. For a distribution, use `rsample`"),
    "item": ("turns the tensor into Python values, which have no gradient", "keep it a tensor"),
    "integer": ("gives integers or Booleans, which have no gradient", "use a soft version, or gs.graft"),
    "rebuilt": ("builds a new tensor without history", "use the tensor itself, `.clone()` or `torch.stack`"),
    "create_graph": ("gives a gradient without history", "pass `create_graph=True`"),
    "constant": ("has no derivative here", "use a differentiable op, or gs.graft"),
}


def why_no_grad(
    fn: Callable[..., Tree],
    args: Tree,
    kwargs: Mapping[str, Tree] | None = None,
    *,
    wrt: Site | Iterable[Site],
    of: Site = "output",
) -> Answer:
    """The line where the gradient of `of` with respect to `wrt` is cut, or becomes zero.

    It calls `fn` once, and puts buffers and random state back. The answer has `.kind`, `.op`, `.site` and `.source`,
    and is false if a gradient does arrive.

    Args:
        fn: A module, or any callable.
        args: A tuple of arguments, or one tensor.
        kwargs: Keyword arguments.
        wrt: A tensor, a weight's name or a site, or several. A module stands for its output, and not for its weights.
        of: A site.

    Example:
        >>> x = torch.ones(2, requires_grad=True)
        >>> gs.why_no_grad(lambda x: x.exp().long() * 2.0, x, wrt=x).op
        'long'
    """
    args, kwargs = require_call(_CALLER, fn, args, kwargs)
    with outside_any_trace(f"calls {_CALLER}"):
        recording = record(fn, args, kwargs)
        try:
            sites = Sites(recording.tape, fn)
            sources = [slot for each in several(wrt) or [wrt] for slot in _slots(recording, sites, each)]
            flow = _Taint(recording, sites, sources, sites.one(of).slots)
            cut, held = flow.cut(), Held.of(recording)
        finally:
            recording.roll_back(own_draws=True)
        return flow.zero(held) if cut is None else cut


def _slots(recording: Recording, sites: Sites, site: Site) -> list[int]:
    if isinstance(site, Tensor):
        return [slot for slot, tensor in recording.state.externals.items() if tensor is site]
    if isinstance(site, str) and site in {*sites.tape.names.tensors.values()} - {*sites.tape.labels.values()}:
        return []  # A weight that the call does not use.
    return [slot for target in sites.all(site, weights=True) for slot in target.slots]


class _Taint:
    """What depends on the sources. A value that still has their history maps to None, and any other to its cut."""

    def __init__(self, recording: Recording, sites: Sites, sources: list[int], ends: list[int]) -> None:
        self._tape, self._values, self._sites, self._ends = recording.tape, recording.values, sites, ends
        self._sources, self._cuts = sources, dict[int, tuple[Node, str] | None].fromkeys(sources)
        self._written: dict[int, tuple[Node, str] | None] = {}  # Likewise by storage.
        self._is_hidden = not set(sources).isdisjoint(recording.hidden_reads)
        self._last: Node | None = None
        self._read: Node | None = None
        self._detached = {self._tape.storages[n.inputs[0]] for n in self._tape.nodes if n.name == "detach_"}

    def _states(self, slots: Sequence[int]) -> list[tuple[Node, str] | None]:
        storages = [self._tape.storages[slot] for slot in slots]
        return [self._cuts[s] for s in slots if s in self._cuts] + [
            self._written[s] for s in storages if s in self._written
        ]

    def _has_history(self, slot: int) -> bool:
        value = self._values[slot]
        return value is None or value.requires_grad or self._tape.storages[slot] in self._detached

    def _kind_of_cut(self, node: Node, slot: int) -> str | None:
        name, dtype = node.name.strip("_"), self._tape.metas[slot].dtype
        if name in ("detach", "data") or name in _REBUILDERS:
            return "rebuilt" if name in _REBUILDERS else "detach"
        if not (dtype.is_floating_point or dtype.is_complex):
            return "integer"
        if not node.modes.grad:
            return "no_grad"
        return None if self._has_history(slot) else "create_graph" if node.kind is GRAD else "constant"

    def _follow(self, node: Node) -> None:
        if node.kind is BOUNDARY:
            self._cuts |= {
                new: self._cuts[old]
                for old, new in zip(node.inputs, node.outputs, strict=True)
                if old in self._cuts and new not in self._sources
            }
            return
        if node.kind is LAYOUT_GUARD or takes_only_shape(node.name) or not (states := self._states(node.inputs)):
            return
        if node.kind is GUARD or not (node.outputs or node.writes):
            self._read = self._read or node
        self._last = node
        for slot in (*node.outputs, *node.writes):
            if None in states:
                state = (node, kind) if (kind := self._kind_of_cut(node, slot)) else None
            else:  # A comparison beside a `detach` is rarely the culprit.
                state = min(filter(None, states), key=lambda cut: cut[1] == "integer")
            if slot in node.writes and node.name != "detach_":
                self._written[self._tape.storages[slot]] = state
            self._cuts[slot] = state

    def cut(self) -> Answer | None:
        if not self._sources and self._tape.escape is None:
            return Answer("unused", "The call never uses this tensor. It may use a copy, or take another branch.")
        if self._sources and not any(map(self._has_history, self._sources)) and self._tape.modes.grad:
            return Answer(
                "frozen",
                "It does not require grad.",
                notes={"Fix": "call `.requires_grad_()` on it, or on the weights before it"},
            )
        for node in self._tape.nodes:
            self._follow(node)
        if None in (states := self._states(self._ends)):
            return None
        if cut := next(iter(states), None) or (self._read and (self._read, "item")):
            (node, kind), (what, fix) = cut, _CUTS[cut[1]]
            return Answer.at(self._sites, node, kind, f"`{node.name}` {what}.", notes={"Fix": fix})
        functions = [node for node in self._tape.nodes if node.kind is FUNCTION]
        if self._is_hidden and functions and not any(self._has_history(s) for node in functions for s in node.outputs):
            reason = f"It is used inside `{functions[0].name}`, none of whose inputs requires grad."
            notes = {"Fix": "pass it to the Function, or for a checkpoint pass `use_reentrant=False`"}
            return Answer.at(self._sites, functions[0], "no_grad", reason, notes=notes)
        if self._tape.escape is not None:
            raise unfollowed(_CALLER, self._tape.escape)
        if self._last is None:
            return Answer("unused", "No op reads its values.")
        return Answer.at(
            self._sites, self._last, "unused", f"Its branch ends at `{self._last.name}`, whose result is not used."
        )

    def _edge(self, evidence: Evidence, slot: int) -> GradientEdge | None:
        while (index := self._tape.producers[slot]) >= 0 and (node := self._tape.nodes[index]).kind is BOUNDARY:
            slot = node.inputs[node.outputs.index(slot)]
        value = evidence.values[slot]
        return evidence.edges.get(slot) or (get_gradient_edge(value) if value.requires_grad else None)

    def zero(self, held: Held) -> Answer:
        evidence = Evidence(_CALLER, held)
        edges = [edge for slot in self._sources if (edge := self._edge(evidence, slot))]
        ends = [evidence.values[slot] for slot in self._ends]
        passages, grads = evidence.backward(ends, edges)
        if sizes := [float(grad.abs().max()) for grad in grads if grad is not None and _is_alive(grad)]:
            what = "this value" if self._tape.producers[self._sources[0]] < 0 else "the site's value"
            return Answer(None, f"A gradient does reach {what}. Its largest element is {max(sizes):.3g}.")
        leading = {edge.node for edge in edges}
        for function in evidence.functions_behind(ends):
            leading.update([function] * any(child in leading for child, _ in function.next_functions))
        for passage in reversed(passages):  # Where it dies last, it had come nearest.
            onward = [grad for child, grad in passage.passed_on if child in leading]
            if any(map(_is_alive, passage.received)) and not any(map(_is_alive, onward)):
                node, inputs = passage.node, evidence.seen[passage.node.index].inputs
                ranges: list[Reading] = [
                    (float(t.min()), float(t.max())) if t.numel() and not t.is_complex() else math.nan for t in inputs
                ]
                return Answer.at(
                    self._sites, node, "zero", f"`{node.name}` passes on no gradient for these inputs.", inputs=ranges
                )
        return Answer("zero", "The gradients that arrive by several paths cancel.")


def _is_alive(grad: Tensor | None) -> bool:
    return grad is not None and bool((grad.to_dense() != 0).any())
