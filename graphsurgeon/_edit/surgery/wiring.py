"""Whether a batch norm is the only reader of the layer before it, as far as one recorded call shows."""

import gc
import inspect
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from graphsurgeon._base import tree
from graphsurgeon._base._torch.module_tables import has_forward_hooks, has_global_forward_hooks, tables_of
from graphsurgeon._base.interrupts import interruptible
from graphsurgeon._base.tree import Tree
from graphsurgeon._edit.surgery.evidence import Unused, holders_at
from graphsurgeon._edit.surgery.rehearsal import ModelCall, ModelPath
from graphsurgeon._graphs.tape.tape import BOUNDARY, GUARD, LAYOUT_GUARD, Node

_LAYERS = frozenset("linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d".split())
_NORM_ARGUMENTS = "input running_mean running_var weight bias training momentum eps".split()
_READ = "something else reads the output of the layer before it"
APART = "it and the layer before it are not always used together"


class Wiring:
    """Who makes and who reads each tensor of a call."""

    def __init__(self, path: ModelPath) -> None:
        self.call, self.recording = path
        self.tape, self._values, self._model = self.recording.tape, self.recording.state.externals, self.call.model
        self.real = list(range(len(self.tape.producers)))
        self._readers: dict[int, list[Node]] = defaultdict(list)
        self._crossings: dict[int, list[Node]] = defaultdict(list)
        self._calls: dict[Any, list[Node]] = defaultdict(list)  # By module: its own ops.
        self._entries: dict[Any, list[Node]] = defaultdict(list)  # By module: where its arguments come in.
        self.norms: dict[Any, list[Node]] = {}
        for node in self.tape.nodes:
            if (node.kind is BOUNDARY and node is not self.tape.result) or node.unpatchable:  # It passes a tensor on.
                for source, slot in zip(node.inputs, node.outputs, strict=False):
                    self.real[slot] = self.real[source]
                    self._crossings[self.real[source]].append(node)
                if node.name == "input":
                    self._entries[node.module].append(node)
            elif node.kind is not LAYOUT_GUARD:
                self._calls[node.module].append(node)
                for slot in node.inputs:
                    self._readers[self.real[slot]].append(node)
            if node.name == "batch_norm":
                self.norms.setdefault(node.module, []).append(node)

    def _arguments(self, node: Node, names: list[str]) -> dict[str, Any]:
        """With slots for tensors."""
        given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
        return {k: self.real[node.inputs[v]] if type(v) is tree.Ref else v for k, v in given.items()}

    def layer_before(self, norm: Node) -> Node | None:
        index = self.tape.producers[self.real[norm.inputs[0]]]
        return self.tape.nodes[index] if index >= 0 and self.tape.nodes[index].name in _LAYERS else None

    def statistics(self, norm: nn.Module) -> tuple[Any, ...]:
        """Its mean, variance, weight, bias and epsilon."""
        given = self._arguments(self.norms[norm][0], _NORM_ARGUMENTS)
        return *(self._values.get(given.get(name, -1)) for name in _NORM_ARGUMENTS[1:5]), given.get("eps", 1e-5)

    def uses(self, layer: nn.Module) -> bool:
        return any(tensor is layer.weight or tensor is layer.bias for tensor in self._values.values())

    def why_not(self, norm: nn.Module, unused: Unused) -> str | None:
        nodes = self.norms[norm]
        given, layers = self._arguments(nodes[0], _NORM_ARGUMENTS), [self.layer_before(node) for node in nodes]
        if given.get("training") or given.get("running_mean") is None:
            return "it uses each batch's own statistics. Put it in eval mode"
        if nodes[0].func is not nn.functional.batch_norm or any(
            slot not in self._values for slot in self._slots(given)
        ):
            return "its weights or statistics are computed"
        if any(self._arguments(node, _NORM_ARGUMENTS) | {"input": 0} != given | {"input": 0} for node in nodes):
            return "its module normalizes with several sets of statistics"
        found = [layer for layer in layers if layer is not None]
        if len(found) < len(layers):
            return "its input does not come straight from a convolution or a linear layer"
        module, own = found[0].module, self._arguments(found[0], ["input", "weight", "bias"])
        weights = {name: own.get(name) for name in ("weight", "bias")}
        held = tables_of(module)[0] | tables_of(module)[1] | vars(module)
        if any(self._values.get(-1 if slot is None else slot) is not held.get(k, self) for k, slot in weights.items()):
            return "the layer before it computes its weights, or does not hold them as `weight` and `bias`"
        if any(len(self._readers[layer.outputs[0]]) > 1 for layer in found):
            return _READ
        users = {node for slot in self._slots(weights) for node in self._readers[slot]}
        is_shared = any(self._holders[id(self._values[slot])] > 1 for slot in self._slots(weights))
        if users != set(found) or is_shared or any(layer.module is not module for layer in found):
            return APART
        if len(self.tape.metas[found[0].outputs[0]].shape or ()) != module.weight.ndim:
            return "it normalizes another dimension than the layer's features"
        if any(len(self._readers[slot]) > len(nodes) for slot in self._slots(given)):
            return "something else reads its weights or statistics"
        return next(filter(None, (self._hidden_reader(norm, layer, unused) for layer in found)), None)

    @staticmethod
    def _slots(given: dict[str, Any]) -> list[int]:
        return [given[name] for name in _NORM_ARGUMENTS[1:5] if given.get(name) is not None]

    @cached_property
    def _holders(self) -> Counter[int]:
        """By id: how many modules have a weight. Those that did not run would change too."""
        return Counter(id(weight) for module in self._model.modules() for weight in module.parameters(recurse=False))

    def _hidden_reader(self, norm: nn.Module, layer: Node, unused: Unused) -> str | None:
        """One that this call has no op for: a hook, a later reader, or a branch that it did not take."""
        slot = layer.outputs[0]
        crossed = list(dict.fromkeys([layer.module, *(node.module for node in self._crossings[slot]), norm]))
        if has_global_forward_hooks() or any(map(has_forward_hooks, crossed)):
            return f"{_READ}: a hook gets it"
        if id(self.statistics(norm)[0]) in self._kept:
            return f"{_READ}: it is kept after the call"
        carriers = dict.fromkeys(
            [*crossed, *(m for node in self._crossings[slot] for m in holders_at(self.tape, node))]
        )
        width = len(self.statistics(norm)[0])
        for carrier in (each for each in carriers if type(each) is not nn.Sequential):
            name = self.tape.names.path(carrier) or type(carrier).__name__
            rivals = (unused.rival_of(each, carrier) for each in crossed)
            if (other := unused.near(carrier, width) or next(filter(None, rivals), None)) is not None:
                return f"`{other}`, which the example does not use, may meet the layer before it on another branch"
            if carrier in self._guarded:
                return f"`{name}` reads a tensor's value, and so may pass by it on other inputs"
            if self._takes_choices(carrier):
                return f"`{name}` takes a number or a name, and so may pass by it in another call"
        return None

    def _takes_choices(self, module: nn.Module) -> bool:
        """Whether its `forward` has an argument that could choose among more branches than a Boolean does."""
        given = [part for node in self._entries[module] for _, part in tree.walk(node.result)]
        defaults = [each.default for each in inspect.signature(module.forward).parameters.values()]
        return any(isinstance(value, (int, str)) and type(value) not in (bool, tree.Ref) for value in given + defaults)

    @cached_property
    def _guarded(self) -> set[nn.Module]:
        return {node.module for node in self.tape.nodes if node.kind is GUARD}

    @cached_property
    def _kept(self) -> set[int]:
        return _kept_inputs(self.call)

    def rest_of(self, norm: nn.Module) -> list[str] | None:
        """By name, the children that it passes the normalized value through, if that is all else that it does."""
        if norm is self._model or len(self._calls[norm]) > len(self.norms[norm]):
            return None
        names, last = {child: name for name, child in norm.named_children()}, self.norms[norm][0]
        chain: list[str] = []
        value = self.real[last.outputs[0]]
        for node in map(self.tape.nodes.__getitem__, range(last.index + 1, len(self.tape.nodes))):
            if node.place is None or not (node.place.owner in names or node.place.owner is norm):
                continue
            is_chained = [self.real[slot] for slot in node.inputs] == [value]
            if node.place.owner is norm:
                return chain if is_chained and len(chain) == len(names) else None
            if node.place.role == "output":
                value = self.real[node.outputs[0]]
            elif not is_chained or names[node.place.owner] in chain:
                return None
            else:
                chain.append(names[node.place.owner])
        return None


class _NormInputs(TorchFunctionMode):
    """Notes the input of each batch norm, and does not keep it alive."""

    def __init__(self) -> None:
        self.seen: list[tuple[int, weakref.ref[Tensor]]] = []  # With the id of the norm's running mean.

    def __torch_function__(
        self, func: Callable[..., Tree], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Tree:
        if func is nn.functional.batch_norm:
            self.seen.append((id(args[1]), weakref.ref(args[0])))
        return func(*args, **(kwargs or {}))

    def alive(self) -> set[int]:
        return {key for key, reference in self.seen if reference() is not None}


@interruptible
def _kept_inputs(call: ModelCall) -> set[int]:
    """The norms whose input outlives the call, wherever it is kept. What autograd saves for backward does not count."""
    with _NormInputs() as inputs, torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda t: t), call.made():
        if inputs.alive():
            gc.collect()
        return inputs.alive()
