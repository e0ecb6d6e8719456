"""`partial`: do once the work that depends only on bound arguments and weights."""

import functools
from collections.abc import Callable
from typing import Any

from torch import Tensor, fx, nn

from graphsurgeon._base import _torch, tree
from graphsurgeon._base.errors import require_callable
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.autograd.history import HistoryCheck
from graphsurgeon._graphs.tape.names import parameter_name
from graphsurgeon._graphs.tape.tape import FUNCTION, Node
from graphsurgeon._runs.replay.stale import Watch
from graphsurgeon._train.follow.stretch import Stretch
from graphsurgeon._train.rewrite.emit import graph_of
from graphsurgeon._train.rewrite.flow import KEPT, Flow, tracked_copy
from graphsurgeon._train.rewrite.runtime.engine import RewriteReport
from graphsurgeon._train.rewrite.runtime.follower import Follower
from graphsurgeon._train.rewrite.runtime.module import Rewritten, signature_of
from graphsurgeon._train.rewrite.runtime.program import Program
from graphsurgeon._train.rewrite.staging import Call

_COUNTING = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def partial(fn: Callable[..., Tree], /, *args: Any, **kwargs: Any) -> "Partial":
    """A module like `functools.partial(fn, *args, **kwargs)` that does the work on the bound arguments only once.

    It does that work again when a weight, a bound tensor, the grad mode or autocast changes, and when a backward pass
    has freed its history. Writes through `.data` or NumPy count as changes.

    Example:
        >>> scaled = gs.partial(lambda a, b: a.exp() * b, torch.zeros(2))
        >>> scaled(torch.tensor([1.0, 2.0])), len(scaled.gs_report.changed)
        (tensor([1., 2.]), 1)
    """
    require_callable("gs.partial", fn)
    bound = functools.partial(fn.forward if isinstance(fn, nn.Module) else fn, *args, **kwargs)
    named = [*((parameter_name(fn, i), value) for i, value in enumerate(args)), *kwargs.items()]
    return Partial(PartialEngine(fn, args, kwargs), signature_of(bound), named)


class Partial(Rewritten):
    """What `gs.partial` gives: a module that takes the arguments that were not bound."""

    def reset(self) -> None:
        """Free the kept values. The next call computes them again."""
        self._gs_engine.reset()


class PartialEngine(Follower):
    """The engine of `gs.partial`: it adds the bound arguments, and parts their work from that of each call."""

    name = "gs.partial"
    stored = ("_args", "_kwargs")
    stands_in = False

    def __init__(self, fn: Callable[..., Tree], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__(fn)
        self._args, self._kwargs = args, kwargs

    def plain(self, *args: Any, **kwargs: Any) -> Tree:
        return self.fn(*self._args, *args, **{**self._kwargs, **kwargs})

    def convert(self, convert: Callable[[Tensor], Tensor]) -> None:
        super().convert(convert)
        template, tensors = tree.flatten((self._args, self._kwargs))
        moved = [tensor if isinstance(tensor, nn.Parameter) else convert(tensor) for tensor in tensors]
        if any(new is not old for new, old in zip(moved, tensors, strict=True)):
            self._args, self._kwargs = tree.build(template, moved)

    def build(self, stretch: Stretch, held: tuple[int, ...], call: Call) -> Program:
        whole = Call(self.fn, (*self._args, *call.args), {**self._kwargs, **call.kwargs})
        flow, report = self.flow_of(stretch, held, whole)
        attributes = [value for module in whole.names.modules.values() for value in vars(module).values()]
        lasting = {*whole.names.tensors, *map(id, (*attributes, *tree.flatten((self._args, self._kwargs))[1]))}
        lasting -= set(map(id, tree.flatten((call.args, call.kwargs))[1])) - set(map(id, self._args))
        bound = [slot for slot, tensor in zip(flow.inputs, stretch.inputs, strict=True) if id(tensor) in lasting]
        fixed = _fixed_nodes(flow, bound, report)
        if all(map(flow.is_free, fixed)):
            return Program(None, report)
        report.changed += [f"kept the result of {flow.name(node)}" for node in fixed if not flow.is_free(node)]
        rest = [node for node in flow.nodes if node not in fixed]
        made = {slot for node in fixed for slot in node.outputs}
        kept, read = sorted(made & (flow.read_by(rest) | set(flow.outputs))), flow.read_by(fixed)
        positions = [i for i, slot in enumerate(flow.inputs) if slot in read]
        flow.shares_history = True
        once = flow.part([flow.inputs[i] for i in positions], fixed, kept)
        copies = [flow.on_entry(tracked_copy, slot) for slot in kept if slot in flow.exposed]
        each = flow.part([*flow.inputs, *kept], [*copies, *rest], flow.outputs)
        storages = {flow.storages[slot] for slot in made - flow.exposed} - flow.tape.external_storages
        each.shared = dict.fromkeys(storages, KEPT)
        report.graphs += [graph_of(once, tuple), graph_of(each)]
        norms = {node.module for node in fixed if node.name in ("batch_norm", "instance_norm")}
        return Program(_Cache(report.graphs[0], report.graphs[1], positions, list(norms)), report)

    def reset(self) -> None:
        for program in self._memory.programs:
            if isinstance(program.run, _Cache):
                program.run.kept = None


def _fixed_nodes(flow: Flow, bound: list[int], report: RewriteReport) -> dict[Node, None]:
    """The nodes whose results are the same at every call, and are left alone by the other nodes."""
    tape, values = flow.tape, flow.values
    updated = {tape.storages[slot] for node in flow.nodes for slot in node.writes} & tape.external_storages
    moving_groups: set[Any] = set()
    while True:
        slots = {slot for slot in bound if tape.storages[slot] not in updated}
        fixed: dict[Node, None] = {}
        refused, count = [], len(moving_groups)
        for node in flow.nodes:
            if all(flow.real[slot] in slots for slot in node.inputs):
                outputs = [value for slot in node.outputs if (value := values[slot]) is not None]
                if node.draws:
                    reason = "it draws random numbers"
                elif node.kind is FUNCTION and any(value.requires_grad for value in outputs):
                    reason = "a custom backward need not be linear in its gradient"
                elif flow.groups(node) & moving_groups or any(
                    _torch.is_leaf(v) and v.requires_grad and not flow.is_free(node) for v in outputs
                ):
                    reason = "each call writes to its result, or gathers a gradient in it"
                elif flow.makes_exposed_view(node):
                    reason = "it is a view that the call returns"
                else:
                    fixed[node] = None
                    slots.update(set(node.outputs) - flow.exposed)  # Each call gets its own copy of those.
                    continue
                refused.append(f"repeats {flow.name(node)}: {reason}")
            elif node.hidden_writes and flow.real[node.inputs[0]] in slots:
                refused.append(f"repeats {flow.name(node)}: it updates state")
            # It runs after all fixed nodes, so it must neither write their memory nor need it as it was earlier.
            moving_groups.update(group for group in flow.groups(node) if group.writers[-1] >= node.index)
        if len(moving_groups) == count:
            report.refused += refused
            return fixed


class _Kept:
    """The values that were computed from some bound tensors."""

    def __init__(self, bound: list[Tensor], watch: Watch, values: tuple[Tensor, ...]) -> None:
        self._bound, self._watch, self.values = bound, watch, values
        self._history = HistoryCheck(map(_torch.history_of, bound))
        self._is_knowable = all(map(self._history.intact, values))  # Some nodes hide whether backward has freed them.

    def holds_for(self, bound: list[Tensor]) -> bool:
        is_same = all([new is old for new, old in zip(bound, self._bound, strict=True)])
        return is_same and self._watch.problem() is None and self._is_knowable and self._history.still_holds()


class _Cache:
    """Runs the graph `once` only when its kept results no longer hold, and the graph `each` at every call."""

    def __init__(
        self, once: fx.GraphModule, each: fx.GraphModule, positions: list[int], norms: list[nn.Module | None]
    ) -> None:
        self._once, self._each, self._positions, self._norms = once, each, positions, norms
        self.kept: _Kept | None = None

    def __call__(self, *tensors: Tensor) -> Tree:
        bound, kept = [tensors[position] for position in self._positions], self.kept
        if kept is None or not kept.holds_for(bound):
            watch = self._watch(bound)  # The old one still tells it which aliases are only views.
            kept = self.kept = None  # Free the old values first.
            kept = self.kept = _Kept(bound, watch, self._once.forward(*bound))
        return self._each.forward(*tensors, *kept.values)

    def _watch(self, bound: list[Tensor]) -> Watch:
        # A norm writes its statistics without a trace. `nn.BatchNorm` counts its batches in a buffer beside them.
        counters = [norm.num_batches_tracked for norm in self._norms if isinstance(norm, _COUNTING)]
        watch = Watch(dict(enumerate([*bound, *(t for t in counters if t is not None)])))
        for tensor in bound if len(counters) < len(self._norms) else ():
            if tensor.ndim == 1 and not tensor.requires_grad:
                watch.seal.suspect(tensor)
        return watch
