"""`fold_batch_norm`: fold each norm into the convolution or linear layer before it."""

from collections import OrderedDict, defaultdict
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from graphsurgeon import _torch
from graphsurgeon._base import tree
from graphsurgeon._capture.record import Recording
from graphsurgeon._edits.apply import Model, apply, parents_in, require_model, swap
from graphsurgeon._edits.edits import remove
from graphsurgeon._edits.rehearsal import agree, give_data, rehearse, results_of, undone_on_error
from graphsurgeon._errors import GraphSurgeonError, require_call, warn_fallback
from graphsurgeon._tape.grammar import op
from graphsurgeon._tape.tape import BOUNDARY, LAYOUT_GUARD, Node

_CALLER = "gs.fold_batch_norm"
_LAYERS = frozenset("linear conv1d conv2d conv3d conv_transpose1d conv_transpose2d conv_transpose3d".split())
_NORM_ARGUMENTS = "input running_mean running_var weight bias training momentum eps".split()


def fold_batch_norm(model: Model, args: tuple[Any, ...] | Tensor, kwargs: Mapping[str, Any] | None = None) -> Model:
    """Fold each batch norm in eval mode into the layer before it, in place, and return the model.

    The example call shows which norms can go: those whose input nothing else reads. A `FallbackWarning` lists the
    others, each with its reason. If the result does not agree with the original, it raises and changes nothing.

    Example:
        >>> net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)).eval()
        >>> gs.fold_batch_norm(net, torch.ones(1, 2))[1]
        Identity()
    """
    require_model(_CALLER, model)
    args, kwargs = require_call(_CALLER, model, args, kwargs)
    recording = rehearse(_CALLER, model, args, kwargs)
    graph, left = _Wiring(recording, model), []
    with undone_on_error(model):
        for norm, nodes in graph.norms.items():
            if (reason := graph.why_not(norm, nodes)) is None:
                graph.fold(norm, nodes[0])
            else:
                left.append(f"{graph.tape.locate(nodes[0])}: {reason}")
        if not agree(results_of(rehearse(_CALLER, model, args, kwargs)), results_of(recording), graph.tape.precision):
            raise GraphSurgeonError(
                f"{_CALLER} changed the model's result, and has put the model back. Most likely a layer does not pass "
                "its `bias` on. Fold the model's parts one by one to find it."
            )
        if left:
            warn_fallback(f"{_CALLER} left {len(left)} of {len(graph.norms)} norms.\n" + "\n".join(left))
    return model


class _Wiring:
    """Who makes and who reads each tensor of a call."""

    def __init__(self, recording: Recording, model: nn.Module) -> None:
        self.tape, self._values, self._model = recording.tape, recording.state.externals, model
        self._parents, self._real = parents_in(model), list(range(len(self.tape.producers)))
        self._readers: dict[int, list[Node]] = defaultdict(list)
        self._calls: dict[Any, list[Node]] = defaultdict(list)  # By module: its own ops.
        self.norms: dict[Any, list[Node]] = defaultdict(list)
        for node in self.tape.nodes:
            if (node.kind is BOUNDARY and node is not self.tape.result) or node.unpatchable:  # It passes a tensor on.
                for source, slot in zip(node.inputs, node.outputs, strict=False):
                    self._real[slot] = self._real[source]
            elif node.kind is not LAYOUT_GUARD:
                self._calls[node.module].append(node)
                for slot in node.inputs:
                    self._readers[self._real[slot]].append(node)
            if node.name == "batch_norm":
                self.norms[node.module].append(node)

    def _arguments(self, node: Node, names: list[str]) -> dict[str, Any]:
        """With slots for tensors."""
        given = dict(zip(names, node.args, strict=False)) | dict(node.kwargs)
        return {k: self._real[node.inputs[v]] if type(v) is tree.Ref else v for k, v in given.items()}

    def _layer_before(self, norm: Node) -> Node | None:
        index = self.tape.producers[self._real[norm.inputs[0]]]
        return self.tape.nodes[index] if index >= 0 and self.tape.nodes[index].name in _LAYERS else None

    def why_not(self, norm: nn.Module, nodes: list[Node]) -> str | None:
        given, layers = self._arguments(nodes[0], _NORM_ARGUMENTS), [self._layer_before(node) for node in nodes]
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
        if any(
            self._values.get(-1 if slot is None else slot) is not getattr(module, name, self)
            for name, slot in weights.items()
        ):
            return "the layer before it computes its weights, or does not hold them as `weight` and `bias`"
        if any(len(self._readers[layer.outputs[0]]) > 1 for layer in found) or self._has_hooks(norm, module):
            return "something else reads the output of the layer before it"
        users = {node for slot in self._slots(weights) for node in self._readers[slot]}
        holders = sum(p is module.weight for m in self._model.modules() for p in m.parameters(recurse=False))
        if users != set(found) or holders > 1 or any(layer.module is not module for layer in found):
            return "it and the layer before it are not always used together"
        is_batched = len(self.tape.metas[found[0].outputs[0]].shape or ()) == module.weight.ndim
        return None if is_batched else "it normalizes another dimension than the layer's features"

    @staticmethod
    def _slots(given: dict[str, Any]) -> list[int]:
        return [given[name] for name in _NORM_ARGUMENTS[1:5] if given.get(name) is not None]

    def _has_hooks(self, norm: nn.Module, layer: nn.Module) -> bool:
        return _torch.has_forward_hooks(norm) or _torch.has_forward_hooks(layer)

    @torch.no_grad()
    def fold(self, norm: nn.Module, node: Node) -> None:
        layer, given = self._layer_before(node), self._arguments(node, _NORM_ARGUMENTS)
        assert layer is not None
        module = layer.module
        mean, variance, gain, shift = (self._values.get(given.get(name)) for name in _NORM_ARGUMENTS[1:5])  # type: ignore[arg-type]
        assert mean is not None and variance is not None
        wide = torch.promote_types(variance.dtype, torch.float32)
        scale = (variance.to(wide) + given.get("eps", 1e-5)).rsqrt() * (1 if gain is None else gain)
        bias = ((0 if module.bias is None else module.bias) - mean.to(wide)) * scale + (0 if shift is None else shift)
        weight = module.weight
        give_data(weight, _scaled(weight, scale, "transpose" in layer.name).to(weight.dtype))
        if module.bias is None:
            module.bias = nn.Parameter(bias.to(weight.dtype), weight.requires_grad)
        else:
            give_data(module.bias, bias.to(weight.dtype))
        if (rest := self._rest_of(norm)) is not None:
            swap(self._parents[norm], rest.train(norm.training))
        else:
            apply(norm, remove(op("batch_norm", within=norm)))

    def _rest_of(self, norm: nn.Module) -> nn.Module | None:
        """The module without its norm, if all else that it does is to pass the result through some of its children."""
        if norm is self._model or len(self._calls[norm]) > len(self.norms[norm]):
            return None
        names, last = {child: name for name, child in norm.named_children()}, self.norms[norm][0]
        chain: OrderedDict[str, nn.Module] = OrderedDict()
        value = self._real[last.outputs[0]]
        for node in self.tape.nodes[last.index + 1 :]:
            if node.place is None or not (node.place.owner in names or node.place.owner is norm):
                continue
            is_chained = [self._real[slot] for slot in node.inputs] == [value]
            if node.place.owner is norm:
                return None if not is_chained else nn.Sequential(chain) if chain else nn.Identity()
            if node.place.role == "output":
                value = self._real[node.outputs[0]]
            elif not is_chained or names[node.place.owner] in chain:
                return None
            else:
                chain[names[node.place.owner]] = node.place.owner
        return None


def _scaled(weight: Tensor, scale: Tensor, is_transposed: bool) -> Tensor:
    if not is_transposed:
        return weight * scale.view(-1, *[1] * (weight.ndim - 1))
    groups = len(scale) // weight.shape[1]
    return (weight.unflatten(0, (groups, -1)) * scale.view(groups, 1, -1, *[1] * (weight.ndim - 2))).flatten(0, 1)
