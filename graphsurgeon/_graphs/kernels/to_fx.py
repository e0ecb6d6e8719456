"""A kernel graph as `torch.fx` code, which frees or reuses each tensor after its last use."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx, nn

from graphsurgeon._base import _torch
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.buffers import Buffers
from graphsurgeon._graphs.kernels.facts import Facts, updates_statistics
from graphsurgeon._graphs.kernels.graph import OVERLAY, RESHAPES, KernelGraph, Step, Value, substituted, values_in
from graphsurgeon._graphs.kernels.passes.sums import expand_sums
from graphsurgeon._graphs.kernels.sizes.symbols import Real, Size, formula_of, mapped
from graphsurgeon._graphs.kernels.strides import Placement, copy_as, laid_out, overlay

aten = torch.ops.aten
# These give the same elements whatever the strides of their inputs, as do views and pointwise kernels.
_ANY_STRIDES = frozenset(
    "mm addmm bmm baddbmm mv dot sum mean cat stack index index_select _to_copy linalg_cross slice_backward "
    "select_backward linalg_vector_norm convolution convolution_backward".split()
)
_ELEMENTWISE = frozenset(f"{name}_backward" for name in "softplus leaky_relu elu hardtanh gelu".split())
# Their Python bindings take the kernel's own arguments, and are quicker to call than `torch.ops`.
_BINDINGS = {
    op: getattr(torch, op.overloadpacket.__name__)
    for op in (
        *(each.default for each in (aten.t, aten.mm, aten.addmm, aten.bmm, aten.addcmul, aten.neg, aten.tanh)),
        *(getattr(aten, name).default for name in "sin cos exp log sqrt abs sigmoid reciprocal sgn".split()),
        *(each.Tensor for each in (aten.add, aten.sub, aten.mul, aten.div)),
        *(aten.mul.Scalar, aten.div.Scalar, aten.pow.Tensor_Scalar, aten.sum.dim_IntList),
    )
}


def to_fx(graph: KernelGraph, *, tuned: bool = False, symbols: int = 0) -> fx.GraphModule:
    """The module takes the inputs' tensors, and returns a list of the outputs'. It never writes to an input.

    `tuned` code takes its inputs in one list, which it empties. It writes results over tensors that are no longer
    needed, and so has to run where autograd does not see it. After that list it takes the values of the graph's
    symbols, in a tuple. Other code takes so many `symbols` after the tensors.
    """
    return _Writer(expand_sums(graph), tuned).module(symbols)


class _Writer:
    """Turns the steps of one kernel graph into the nodes of a `GraphModule`."""

    def __init__(self, graph: KernelGraph, tuned: bool) -> None:
        self._graph, self._fx, self._root = graph, fx.Graph(), nn.Module()
        self._buffers = Buffers(graph) if tuned else None
        self._nodes: dict[Value, fx.Node] = {}
        self._constants = 0
        self._symbols: Any = ()
        self._numbers: dict[str, fx.Node] = {}

    def module(self, symbols: int) -> fx.GraphModule:
        graph, code = self._graph, self._fx
        if self._buffers is None:
            self._nodes.update((value, code.placeholder(f"input_{i}")) for i, value in enumerate(graph.inputs))
            self._symbols = [code.placeholder(f"n_{i}") for i in range(symbols)]
        else:
            given, self._symbols = code.placeholder("inputs"), code.placeholder("sizes", default_value=())
            self._nodes.update((value, self._call(operator.getitem, given, i)) for i, value in enumerate(graph.inputs))
            code.call_method("clear", (given,))
        for step in graph.steps:
            if step.facts is None:
                self._add_helper(step)
            else:
                self._add_kernel(step, step.facts)
        code.output(list(map(self._node, graph.outputs)))
        return fx.GraphModule(self._root, code)

    def _call(self, function: Callable[..., Tree], *args: Any, **kwargs: Any) -> fx.Node:
        named = {name: mapped(value, self._number) for name, value in kwargs.items()}
        return self._fx.call_function(function, mapped(args, self._number), named)

    def _number(self, number: Size | Real) -> fx.Node:
        if number.text not in self._numbers:
            self._numbers[number.text] = self._call(_size, number.text, self._symbols)
        return self._numbers[number.text]

    def _constant(self, value: object) -> fx.Node:
        name, self._constants = f"constant_{self._constants}", self._constants + 1
        setattr(self._root, name, value)
        return self._fx.create_node("get_attr", name)

    def _node(self, value: Value) -> fx.Node:
        if value not in self._nodes:
            self._nodes[value] = self._constant(value.tensor())
        return self._nodes[value]

    def _is_spare(self, value: Value, step: Step) -> bool:
        return self._buffers is not None and self._buffers.is_spare(value, step)

    def _add_helper(self, step: Step) -> None:
        args = substituted(list(step.args), self._node)
        if step.name == OVERLAY:
            old, new = step.args
            places = (tuple(value.placement) for value in (new, step.out))
            made = self._call(_overlay, *args, *places, old is not None and self._is_spare(old, step))
        else:
            made = args[0] if step.function is None else self._call(step.function, *args)
        self._unpack(made, step.outputs[0] if step.outputs else None)

    def _add_kernel(self, step: Step, facts: Facts) -> None:
        is_pointwise = facts.pointwise or step.name in _ELEMENTWISE
        is_view = facts.view and all(value.dtype == step.inputs[0].dtype for value in step.outputs)
        if is_view and step.name in RESHAPES:
            shape = mapped(step.out.shape, self._number)
            self._nodes[step.out] = self._fx.call_method("reshape", (self._node(step.inputs[0]), shape))
            return
        is_strict = not (is_pointwise or is_view or step.name in _ANY_STRIDES)
        places = [*facts.writes, *(facts.statistics if updates_statistics(facts, step.args) else ())]
        recorded = iter(step.strides or [value.strides for value in step.inputs])
        written: list[fx.Node] = []

        def node_of(value: Value) -> fx.Node:
            node, strides = self._node(value), next(recorded)
            return self._call(laid_out, node, strides) if is_strict and value.size > 1 else node

        def writable(value: Value) -> fx.Node:
            is_spare = self._is_spare(value, step) and step.inputs.count(value) == 1
            written.append(node_of(value) if is_spare else self._call(copy_as, self._node(value), next(recorded)))
            return written[-1]

        def given(argument: Any, is_written: bool) -> Any:
            if isinstance(argument, torch.Generator):
                return self._constant(argument)
            return substituted(argument, writable if is_written else node_of)

        args = [given(value, any(i == position for position, _ in places)) for i, value in enumerate(step.args)]
        kwargs = {key: given(value, any(key == name for _, name in places)) for key, value in step.kwargs.items()}
        op = facts.op
        if (is_pointwise or step.name == "addmm") and not places and (spare := self._spare_input(step)) is not None:
            op, keyword = _with_out(op)
            kwargs.update({keyword: self._node(spare)} if keyword else {})
        made = self._call(_BINDINGS.get(op, op), *args, **kwargs)
        self._nodes.update(zip(step.written, written, strict=True))
        self._unpack(made, step.result)

    def _spare_input(self, step: Step) -> Value | None:
        """One that the result can be written over."""
        if len(step.outputs) != 1 or step.draws:
            return None
        inputs = step.inputs if step.name != "addmm" else [v for v in step.inputs[:1] if step.inputs.count(v) == 1]
        return next((value for value in inputs if value.kind == step.out.kind and self._is_spare(value, step)), None)

    def _unpack(self, made: fx.Node, result: Tree) -> None:
        if type(result) is Value:
            self._nodes[result] = made
        elif type(result) is list:
            for i, item in enumerate(result):
                if values_in([item]):
                    self._unpack(self._call(operator.getitem, made, i), item)


def _size(text: str, symbols: Any) -> Any:
    return formula_of(text)(symbols)


def _overlay(old: Any, new: torch.Tensor, at: Placement, out: Any, in_place: bool) -> torch.Tensor:
    return overlay(old, new, Placement(*at), Placement(*out), in_place)


@functools.cache
def _with_out(op: Any) -> tuple[Any, str | None]:
    """The op's overload that writes to a given tensor, and that argument's name. Without one, the op and None."""
    if op in _BINDINGS:
        return op, "out"
    for name in op.overloadpacket.overloads():
        other = getattr(op.overloadpacket, name)
        if _torch.signature(other)[:-1] == _torch.signature(op) and torch.Tag.generated not in other.tags:
            last = _torch.schema_arguments(other)[-1]
            if last.is_out:
                return other, last.name
    return op, None
