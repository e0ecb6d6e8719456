"""Record a step's forward, inner gradients and backward as one kernel graph."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from graphsurgeon._base import _torch, tree
from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._base.modes import without_autocast
from graphsurgeon._base.randomness import same_state, take_back
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.autograd.history import HistoryCheck
from graphsurgeon._graphs.kernels.audit import Audit
from graphsurgeon._graphs.kernels.graph import ASSUMED, RENAME, KernelGraph, Value
from graphsurgeon._graphs.kernels.hollow import Hollow, run_kernel
from graphsurgeon._graphs.kernels.passes import PASSES, KernelStage
from graphsurgeon._graphs.kernels.passes.dead import drop_dead
from graphsurgeon._graphs.kernels.sizes.sizing import placement_of
from graphsurgeon._graphs.kernels.strides import exact_copy
from graphsurgeon._graphs.tape.tape import GRAD, Node
from graphsurgeon._train.compile.limits import check_wrt
from graphsurgeon._train.compile.script import SETS_FLAG, Declined, Script
from graphsurgeon._train.compile.sized_step import SizedWatcher, VaryingSizes
from graphsurgeon._train.compile.watcher import Phase, StepWatcher

Pattern = tuple[int, ...]  # Which of the differentiable results get a gradient.


@dataclass(eq=False)
class Joint:
    """Inputs are named by their position. Results are the distinct tensors that the call makes and gives out."""

    # Its outputs are the results, then the new states of `written`, then two values for each claim.
    forward: KernelGraph = field(default_factory=KernelGraph)
    # From the gradients of `pattern` to those of `targets`. It reads values of `forward` too.
    backward: KernelGraph = field(default_factory=KernelGraph)
    pattern: Pattern = ()
    targets: list[int] = field(default_factory=list)
    returned: list[int] = field(default_factory=list)  # For each output of the script: an input, or then a result.
    memories: list[Any] = field(default_factory=list)  # For each result: equal where eager's share memory.
    layouts: list[tuple[int, ...]] = field(default_factory=list)  # And its strides.
    differentiable: list[int] = field(default_factory=list)  # Among the results.
    parents: list[list[int]] = field(default_factory=list)  # For each of those, the ones that it is computed from.
    entangled: list[set[int]] = field(default_factory=list)  # And the ones that it shares any history with.
    reached: list[int] = field(default_factory=list)  # The inputs that their histories lead to.
    flagged: list[int] = field(default_factory=list)  # The inputs that the call makes require grad.
    written: dict[int, str] = field(default_factory=dict)  # Each with where that happens, like the next.
    wrt: dict[int, str] = field(default_factory=dict)  # The inputs that an inner `autograd.grad` differentiates by.
    statistics: set[int] = field(default_factory=set)  # The written inputs whose version eager leaves as it is.


def lower_step(
    script: Script,
    tensors: Sequence[Tensor],
    tracked: Sequence[bool],
    pattern: Pattern | None = None,
    varying: VaryingSizes | None = None,
) -> Joint:
    """By default every result gets a gradient. It works on stand-ins, and leaves no mark."""
    random, first = script.random_state(), script.tape.arguments
    run = run_kernel if script.needs_values else Hollow()
    watcher = StepWatcher(first, run) if varying is None else SizedWatcher(first, run, varying)
    try:
        with _torch.without_modes(), torch.autograd.set_multithreading_enabled(False), torch.inference_mode(False):
            joint = _JointRecorder(script, tensors, tracked, watcher, is_first=pattern is None).finish(pattern)
    except Exception as error:  # Any op may refuse a `SymInt`, in any way.
        if varying is None or isinstance(error, Declined):
            raise
        raise Declined(f"{script.tape.locate(watcher.origin.node)} needs fixed sizes: {error}") from error
    finally:
        script.set_random_state(random)
    return script.settled(joint, lambda other: lower_step(other, tensors, tracked, joint.pattern, varying))


class _JointRecorder:
    """Runs a script forward and backward once, and writes the kernels of both into a `Joint`."""

    def __init__(
        self, script: Script, tensors: Sequence[Tensor], tracked: Sequence[bool], watcher: StepWatcher, is_first: bool
    ) -> None:
        self._script, self._tracked, self._joint = script, tracked, Joint()
        self._originals = tensors if is_first else ()
        self._watcher = watcher
        written = {script.tape.storages[slot] for node in script.tape.nodes for slot in node.writes}
        seen: set[Hashable] = set()
        self._inputs: list[Tensor] = []
        for slot, tensor, is_tracked in zip(script.inputs, tensors, tracked, strict=True):
            place = _torch.storage_id(tensor), tensor.storage_offset()  # An RNN's weights lie in one buffer.
            is_own = script.tape.storages[slot] not in written and place not in seen
            seen.add(place)
            own = tensor.detach() if is_own and not tensor.is_inference() else exact_copy(tensor.detach())
            self._inputs.append(watcher.stand_in(own, len(self._inputs)).requires_grad_(is_tracked))
        self._positions = {id(tensor): position for position, tensor in enumerate(self._inputs)}
        self._sources = [self._watcher.source(tensor) for tensor in self._inputs]
        self._versions = _torch.versions(self._inputs)
        self._claimed: dict[tuple[Node, int], Value] = {}
        self._pairs: dict[Any, list[Value]] = {}

    def finish(self, pattern: Pattern | None) -> Joint:
        joint, watcher, script = self._joint, self._watcher, self._script
        try:
            outputs = script.run(self._inputs, self._call, self._at_claim)
            results = list({id(tensor): tensor for tensor in outputs if id(tensor) not in self._positions}.values())
            given = self._note_results(outputs, results)
            given += [*self._note_inputs(), *(value for claim in script.claims for value in self._pairs[claim])]
            tracked = [results[i] for i in joint.differentiable]
            self._note_histories(tracked)
            joint.pattern = self._intact(tracked) if pattern is None else pattern
            if max(joint.pattern, default=-1) >= len(tracked):
                raise Declined("its results would not have eager's histories")
            cotangents, gradients = self._backward([tracked[i] for i in joint.pattern])
        except GraphSurgeonError:
            raise
        except RuntimeError as error:
            node, phase = watcher.origin
            cause = str(error).splitlines()[0].rstrip(".")
            raise Declined(f"the {phase.value} of {script.tape.locate(node)} cannot be recorded: {cause}") from error
        watcher.check_overlays()
        if watcher.problem is not None:
            raise Declined(f"{script.tape.locate(watcher.problem[0])} {watcher.problem[1]}")
        whole = KernelGraph(watcher.graph.steps, self._sources, [*given, *gradients])
        for each in PASSES.at(KernelStage.RECORDED):
            whole = each.run(whole)
        early = [step for step in whole.steps if step.origin.phase is not Phase.BACKWARD]
        joint.layouts = [value.strides or () for value in given[: len(results)]]
        joint.forward = KernelGraph(early, self._sources, whole.outputs[: len(given)])
        joint.backward = drop_dead(KernelGraph(whole.steps[len(early) :], cotangents, whole.outputs[len(given) :]))
        return joint

    def _call(self, node: Node, tensors: list[Tensor]) -> Tree:
        where = self._script.tape.locate(node)
        if node.kind is GRAD:
            positions = (self._positions.get(id(tensors[ref])) for ref in tree.refs(node.args[1]))
            new = {position: where for position in positions if position not in (None, *self._joint.wrt)}
            self._joint.wrt.update(new)  # type: ignore[arg-type]
            if new and self._originals:
                check_wrt(self._originals, new)  # type: ignore[arg-type]
        if node.name not in SETS_FLAG:
            return self._watcher.call(node, tensors)
        was_tracked, result = tensors[0].requires_grad, node.call(tensors)
        if id(tensors[0]) in self._positions and was_tracked and not tensors[0].requires_grad:
            raise Declined(f"{where} switches off the gradient of a tensor that outlives the call")
        return result

    def _at_claim(self, node: Node, slot: int, tensor: Tensor) -> None:
        value = self._claimed[node, slot] = self._watcher.value_of(tensor)
        for claim in self._script.claims:
            if claim.target.node is node and claim.slot == slot:
                first = self._claimed[claim.first_target.node, claim.first]
                if first.kind != value.kind:
                    raise GraphSurgeonError(
                        f"{claim.check.failure}: shapes, dtypes or devices differ. Take it out of `assume_equal=`."
                    )
                self._pairs[claim] = [self._watcher.add(ASSUMED, [value, first], Value(value)).out, first]

    def _note_results(self, outputs: list[Tensor], results: list[Tensor]) -> list[Value]:
        joint, where = self._joint, self._script.tape.result.source
        places = {id(tensor): i for i, tensor in enumerate([*self._inputs, *results])}
        joint.returned = [places[id(tensor)] for tensor in outputs]
        joint.differentiable = [i for i, tensor in enumerate(results) if tensor.requires_grad]
        values = [self._watcher.value_of(tensor) for tensor in results]
        joint.memories = [value.memory for value in values]
        for tensor, value in zip(results, values, strict=True):
            if tensor.requires_grad and _torch.is_leaf(tensor):
                raise Declined(f"the call at {where} gives out a leaf that it made, which gathers its own gradient")
            sharing = [other for other in values if other.memory is value.memory and not other.lies_as(value)]
            is_apart = any([_viewed(other) is not _viewed(value) for other in sharing])
            if value.memory.writes and (is_apart or value.memory.root.step is None):
                writer = self._script.tape.locate(value.memory.writes[0].step.origin.node)
                raise Declined(f"{writer} writes to memory that a result shares with an input or another result")
        return values

    def _note_inputs(self) -> list[Value]:
        joint, states = self._joint, []
        for position, (tensor, source) in enumerate(zip(self._inputs, self._sources, strict=True)):
            name = self._script.name_of(position)
            if placement_of(tensor)[:2] != (source.shape, source.strides):
                raise Declined(f"the call at {self._script.tape.result.source} reshapes {name} in place")
            if tensor.requires_grad and not self._tracked[position]:
                joint.flagged.append(position)
            if source.memory.writes:
                where = joint.written[position] = self._script.tape.locate(source.memory.writes[0].step.origin.node)
                if tensor.requires_grad:
                    raise Declined(f"{where} writes to {name}, which has or gets an autograd history")
                if _torch.version(tensor) == self._versions[position]:
                    joint.statistics.add(position)
                states.append(self._watcher.value_of(tensor))
        return states

    def _note_histories(self, results: list[Tensor]) -> None:
        joint = self._joint
        edges = {(tensor.grad_fn, tensor.output_nr): i for i, tensor in enumerate(results)}
        owners: dict[Any, int] = {}  # By autograd node, the first result whose history has it.
        reached: set[int] = set()
        groups = [{i} for i in range(len(results))]
        for i, tensor in enumerate(results):
            stack, seen, parents = [tensor.grad_fn], {tensor.grad_fn}, set()
            while stack:
                node: Any = stack.pop()
                if hasattr(node, "variable"):
                    reached.add(self._positions.get(id(node.variable), -1))
                    continue
                _join(groups, i, owners.setdefault(node, i))
                for edge in node.next_functions:
                    if edge in edges:
                        parents.add(edges[edge])
                        _join(groups, i, edges[edge])
                    elif edge[0] is not None and edge[0] not in seen:
                        seen.add(edge[0])
                        stack.append(edge[0])
            joint.parents.append(sorted(parents))
        joint.entangled, joint.reached = groups, sorted(reached - {-1})

    def _intact(self, results: list[Tensor]) -> Pattern:
        """An inner `autograd.grad` may have freed a result's history."""
        grads = (node.kwargs for node in self._script.tape.nodes if node.kind is GRAD)
        frees = any(
            not (each["create_graph"] if each["retain_graph"] is None else each["retain_graph"]) for each in grads
        )
        history = HistoryCheck(())
        return tuple(i for i, tensor in enumerate(results) if not frees or history.intact(tensor))

    def _backward(self, results: list[Tensor]) -> tuple[list[Value], list[Value]]:
        joint, watcher = self._joint, self._watcher
        if not (results and joint.reached):
            return [], []
        seeds = list(map(watcher.seed_for, results))
        cotangents = [watcher.source(seed) for seed in seeds]
        writes, draws = [len(source.memory.writes) for source in self._sources], Audit()
        watcher.start_backward()
        with without_autocast(), draws, watcher:
            found = torch.autograd.grad(results, [self._inputs[i] for i in joint.reached], seeds, allow_unused=True)
        if writes != [len(source.memory.writes) for source in self._sources]:
            watcher.refuse("is part of a backward pass that writes to an input or a buffer")
        if drawn := [draw for draw in draws.draws if not same_state(draw.before, draw.after)]:
            take_back(drawn)
            watcher.refuse("is part of a backward pass that draws random numbers")
        joint.targets = [i for i, gradient in zip(joint.reached, found, strict=True) if gradient is not None]
        return cotangents, [watcher.value_of(gradient) for gradient in found if gradient is not None]


def _viewed(value: Value) -> Value:
    """Views of one state of some memory share it in the graph too."""
    while (step := value.step) is not None and (step.name == RENAME or (step.facts is not None and step.facts.view)):
        value = step.inputs[0]
    return value


def _join(groups: list[set[int]], a: int, b: int) -> None:
    if groups[a] is not groups[b]:
        groups[a] |= groups[b]
        for member in groups[b]:
            groups[member] = groups[a]
