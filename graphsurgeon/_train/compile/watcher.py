"""The lowering that watches a step's forward and backward, and adds a check wherever values reach Python."""

import bisect
import enum
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from graphsurgeon._base import _torch, tree
from graphsurgeon._base._torch.grad_nodes import sequence_number
from graphsurgeon._base.equality import same_contents
from graphsurgeon._base.errors import Inexact
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.facts import Facts, written_by
from graphsurgeon._graphs.kernels.graph import CHECK, OVERLAY, Step, Value, outputs_of, substituted
from graphsurgeon._graphs.kernels.hollow import Run
from graphsurgeon._graphs.kernels.lowering import WeakLowering
from graphsurgeon._graphs.kernels.strides import overlaps
from graphsurgeon._graphs.tape.dynamic import may_count_elements
from graphsurgeon._graphs.tape.fx_runtime import guard
from graphsurgeon._graphs.tape.tape import GRAD, GUARD, OP, Node

_READS_LAYOUTS = frozenset("is_same_size _fused_sdp_choice _has_same_storage_numel is_pinned".split())


class Phase(enum.Enum):
    """The part of a training step that a kernel belongs to."""

    FORWARD = "forward"
    INNER = "inner gradient"
    BACKWARD = "backward"


class Origin(NamedTuple):
    """A backward kernel's node is the one whose derivative it computes."""

    node: Node
    phase: Phase


class StepWatcher(WeakLowering):
    """Writes down a step's kernels, each with the tape's node and the phase that it came from."""

    opens: dict[str, Any] = {}  # noqa: RUF012
    holds = False

    def __init__(self, first: Node, run: Run) -> None:
        super().__init__()
        self._run = run
        self.origin = Origin(first, Phase.FORWARD)
        self.problem: tuple[Node, str] | None = None  # The first thing that the graph cannot repeat.
        self._starts: list[int] = []  # Each node's first sequence number, by which autograd's nodes are traced to it.
        self._nodes: list[Node] = []
        self._has_filled = False
        self._inputs: list[Value] = []  # Of the node that is running.

    def refuse(self, what: str) -> None:
        self.problem = self.problem or (self.origin.node, what)

    def call(self, node: Node, tensors: list[Tensor]) -> Tree:
        self.origin = Origin(node, Phase.INNER if node.kind is GRAD else Phase.FORWARD)
        self.may_draw = bool(node.draws)
        self._starts.append(_torch.next_sequence_number())
        self._nodes.append(node)
        inputs, first = [self.value_of(tensor) for tensor in tensors], len(self.graph.steps)
        self._inputs = inputs
        if node.kind is GUARD:
            self._check(_same_result(node), inputs)
            return None
        with self:
            result = self._call(node, tensors)
        if node.kind is OP and (outputs := tree.flatten(result)[1]) and not _passes_on(outputs, tensors):
            unseen = self.read_unseen(node.name, inputs, first)
            if node.modes.autocast:  # Its cache has the cast of a weight that an earlier node read.
                unseen = [value for value in unseen if not value.dtype.is_floating_point]
            if self._has_filled:  # It may have filled that from any input that no kernel took.
                used, self._has_filled = {value for step in self.graph.steps[first:] for value in step.inputs}, False
                unseen = [value for value in inputs if value not in used]
            for value in unseen:
                self._check_contents(value, tensors[inputs.index(value)])
        if node.name == "as_strided" and inputs[0].memory.root.step is None:
            self.refuse("calls `as_strided` on an input")
        return result

    def _call(self, node: Node, tensors: list[Tensor]) -> Tree:
        return node.call(tensors)

    def _execute(self, facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        return self._run(facts, args, kwargs)

    def stand_in(self, tensor: Tensor, position: int) -> Tensor:
        """What the script gets for an input."""
        return tensor

    def seed_for(self, result: Tensor) -> Tensor:
        return torch.ones(result.shape, dtype=result.dtype, device=result.device)

    def start_backward(self) -> None:
        self.origin, self.may_draw = Origin(self.origin.node, Phase.BACKWARD), False

    def add(self, name: str, args: list[Value], out: Value | None = None) -> Step:
        step = Step(name, args, args, self.origin)
        step.outputs = [] if out is None else [out]
        self.graph.steps.append(step)
        return step

    def _check(self, function: Callable[..., None], values: list[Value]) -> None:
        self.add(CHECK, values).function = function

    def _check_contents(self, value: Value, tensor: Tensor) -> None:
        expected, where = tensor.detach().clone(), self.origin.node.source

        def check_contents(found: Tensor) -> None:
            if not same_contents(found, expected):
                raise Inexact(f"a tensor of sizes or numbers that {where} reads has changed")

        self._check(check_contents, [value])

    def _check_shapes(self, step: Step) -> None:
        expected, what = (
            [value.shape for value in step.outputs],
            f"The shape of `{step.name}` at {self.origin.node.source}",
        )

        def check_shapes(*found: Tensor) -> None:
            guard([tuple(tensor.shape) for tensor in found], expected, what)

        self._check(check_shapes, step.outputs)

    def _read(self, step: Step, result: Tree) -> None:
        node, facts, values = self.origin.node, step.facts, list(step.inputs)
        assert facts is not None
        if not values or step.name in _READS_LAYOUTS or step.name.startswith("sym_") or _only_validates(node):
            return
        what = f"A number that `{node.name}` at {node.source} reads"

        def check_number(*tensors: Tensor) -> None:
            given = dict(zip(values, tensors, strict=True)).__getitem__
            kwargs = {name: substituted(value, given) for name, value in step.kwargs.items()}
            guard(facts.call(*substituted(list(step.args), given), **kwargs), result, what)

        self._check(check_number, values)

    def _meet(self, tensor: Tensor) -> Value:
        """A tensor that no kernel made is a literal, or one that autograd saved under another name."""
        memory = self._memories.get(_torch.storage_id(tensor))
        if memory is not None:
            return self._located(tensor, self.refreshed(memory.root))
        value = self.source(tensor)
        value.held = tensor.detach().clone()
        self.strangers.append(value)
        return value

    def _located(self, tensor: Tensor, near: Value) -> Value:
        root = near.memory.root
        is_packed = not overlaps(root.shape, root.strides or ()) and root.placement.end - root.offset == root.size
        value = super()._located(tensor, near)
        is_inside = root.offset <= value.offset and value.placement.end <= root.placement.end
        if value.size and not value.lies_as(near) and not (is_packed and is_inside):
            self.refuse("reaches memory outside of the tensors that it is given")
        return value

    def _kernel(self, facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        if self.origin.phase is Phase.BACKWARD and (running := _torch.running_node()) is not None:
            at = bisect.bisect_right(self._starts, sequence_number(running)) - 1
            self.origin = Origin(self._nodes[max(at, 0)], Phase.BACKWARD)
        if facts.aliases_first and type(args[1]) is torch.UntypedStorage:
            return self._flat_weights(facts.call(*args, **kwargs))
        if not (facts.free or facts.shaped):
            self._find_filled(outputs_of(args, ()), written_by(facts, args, kwargs))
        first, self.strangers = len(self.graph.steps), []
        result = super()._kernel(facts, args, kwargs)
        if facts.name != "lift_fresh" and any(value.size > 1 for value in self.strangers):
            self.refuse("uses a tensor that it does not take as an argument")
        if facts.name == "set":
            self.refuse("points a tensor at other memory")
        for step in self.graph.steps[first:]:
            if step.facts is facts:
                self._note(step, facts, args, kwargs)
        return result

    def _flat_weights(self, flat: Tensor) -> Tensor:
        """A cuDNN RNN takes the memory of all its weights as one tensor. The graph copies them into such a one."""
        memory = self._memories.get(_torch.storage_id(flat))
        parts = [value for value in self._inputs if value.memory is memory]
        if not parts or flat.ndim != 1 or flat.storage_offset():
            self.refuse("points a tensor at other memory")
        size, places = flat.numel(), [value.placement for value in parts]

        def flattened(*weights: Tensor) -> Tensor:
            whole = weights[0].new_zeros(size)
            for weight, place in zip(weights, places, strict=True):
                whole.as_strided(*place).copy_(weight)
            return whole

        step = self.add("<flattened>", parts, value := self.source(flat))
        step.function, value.step = flattened, step
        return flat

    def _find_filled(self, tensors: list[Tensor], written: list[Tensor]) -> None:
        """Native code may fill new memory without a kernel, as `ctc_loss` does with its lists of lengths."""
        for tensor in tensors:
            memory = self._memories.get(storage := _torch.storage_id(tensor))
            step = None if memory is None or memory.writes else memory.root.step
            is_empty = step is not None and step.is_free and step.origin == self.origin and tensor.numel()
            if is_empty and not any(tensor is other for other in written):
                if self.origin.node.kind is not OP or self.origin.phase is not Phase.FORWARD:
                    self.refuse("reads memory that no kernel has filled")
                del self._memories[storage]
                self._meet(tensor)
                self._has_filled = True

    def _note(self, step: Step, facts: Facts, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        step.is_gradient = self.origin.phase is not Phase.FORWARD
        if any(value.strides is None for value in step.outputs):
            self.refuse("makes a sparse, nested or quantized tensor")
        elif step.has_dynamic_shape or facts.custom:
            self._check_shapes(step)
        elif may_count_elements(facts, args, kwargs):
            for value, tensor in zip(step.inputs, outputs_of([*args, *kwargs.values()], ()), strict=False):
                if not value.dtype.is_floating_point:
                    self._check_contents(value, tensor)

    def check_overlays(self) -> None:
        """A copy of elements keeps neither another dtype's view of them nor a conjugate bit."""
        for step in self.graph.steps:
            if step.name == OVERLAY and len({(v.dtype, v.is_lazy) for v in (step.args[1], step.out)}) > 1:
                self.origin = step.origin
                self.refuse("reads memory that was written under another dtype, or through a conjugate view")


def _passes_on(outputs: list[Tensor], inputs: list[Tensor]) -> bool:
    return all(any(output is tensor for tensor in inputs) for output in outputs) and len(inputs) == 1


def _same_result(node: Node) -> Callable[..., None]:
    expected, what = tree.build(node.result, ()), f"`{node.name}` at {node.source}"

    def check_result(*tensors: Tensor) -> None:
        guard(node.call(tensors), expected, what)

    return check_result


def _only_validates(node: Node) -> bool:
    """`one_hot` reads the range of its input to check it, which its scatter does too."""
    return node.name == "one_hot" and node.kwargs.get("num_classes", (*node.args, -1)[1]) != -1
