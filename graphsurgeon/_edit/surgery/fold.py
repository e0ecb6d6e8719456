"""`fold_batch_norm`: fold each norm into the convolution or linear layer before it."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from graphsurgeon._base.errors import GraphSurgeonError, require_call, warn_fallback
from graphsurgeon._base.patching import collector_paused
from graphsurgeon._edit.edits.edits import remove
from graphsurgeon._edit.edits.layers import remains_of
from graphsurgeon._edit.edits.undo import give_data, undone_on_error
from graphsurgeon._edit.surgery.apply import Model, apply, require_model
from graphsurgeon._edit.surgery.evidence import Unused, agree, probes
from graphsurgeon._edit.surgery.notes import note
from graphsurgeon._edit.surgery.places import Places
from graphsurgeon._edit.surgery.rehearsal import ModelCall, first_path, operating, paths_from
from graphsurgeon._edit.surgery.surgery_report import measure, report
from graphsurgeon._edit.surgery.wiring import APART, Wiring
from graphsurgeon._graphs.tape.grammar import op
from graphsurgeon._graphs.tape.tape import Node
from graphsurgeon._runs.capture.record import Recording

_CALLER = "gs.fold_batch_norm"


def fold_batch_norm(model: Model, args: tuple[Any, ...] | Tensor, kwargs: Mapping[str, Any] | None = None) -> Model:
    """Fold each batch norm in eval mode into the layer before it, in place, and return the model.

    The example shows which norms can go: those whose input nothing else reads, in train or eval mode, with or without
    grad. A `FallbackWarning` lists the others, each with its reason. If the result does not agree with the original,
    it raises and changes nothing. `model.gs_report` says what changed.

    Example:
        >>> net = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2)).eval()
        >>> gs.fold_batch_norm(net, torch.ones(1, 2))[1]
        Identity()
    """
    require_model(_CALLER, model)
    args, kwargs = require_call(_CALLER, model, args, kwargs)
    with operating(_CALLER, model), collector_paused():  # Each full scan would go over all recordings again.
        first = first_path(_CALLER, ModelCall(model, args, kwargs, {}))
        paths = paths_from(first, steady={n.module for n in first.recording.tape.nodes if n.name == "batch_norm"})
        wirings, unused = list(map(Wiring, paths)), Unused([path.recording for path in paths])
        homes = {norm: wiring for wiring in reversed(wirings) for norm in wiring.norms}
        reasons = {norm: _why_not(norm, wirings, unused) for wiring in wirings for norm in wiring.norms}
        folded = [norm for norm, reason in reasons.items() if reason is None]
        before = measure(model, first.recording)
        with undone_on_error(model.modules()):
            places = Places(model)
            for norm in folded:
                _fold(norm, [wiring for wiring in wirings if norm in wiring.norms], places)
            places.settle()
            recording = _check(wirings[0], folded) if folded else first.recording
            for wiring in wirings[1:] if folded else ():
                _check(wiring, folded)
            path = first.recording.tape.names.path
            kept = {path(norm): why for norm, why in reasons.items() if why}
            report(model, before, recording, removed=list(map(path, folded)), left=kept)
            if left := [f"{homes[n].tape.locate(homes[n].norms[n][0])}: {why}" for n, why in reasons.items() if why]:
                warn_fallback(f"{_CALLER} left {len(left)} of {len(reasons)} norms.\n" + "\n".join(left))
    return model


def _layer(wiring: Wiring, norm: nn.Module) -> Node:
    layer = wiring.layer_before(wiring.norms[norm][0])
    assert layer is not None
    return layer


def _why_not(norm: nn.Module, wirings: list[Wiring], unused: Unused) -> str | None:
    found = [wiring for wiring in wirings if norm in wiring.norms]
    for wiring in found:
        if (reason := wiring.why_not(norm, unused)) is not None:
            return reason if wiring is found[0] else f"{wiring.call.label.strip()}, {reason}"
    layer, (*tensors, eps) = _layer(found[0], norm).module, found[0].statistics(norm)
    for wiring in wirings:
        if norm not in wiring.norms:
            is_alike = not wiring.uses(layer)
        else:
            *others, other_eps = wiring.statistics(norm)
            is_alike = (_layer(wiring, norm).module, other_eps, *map(id, others)) == (layer, eps, *map(id, tensors))
        if not is_alike:
            return APART
    return None


def _fold(norm: nn.Module, wirings: list[Wiring], places: Places) -> None:
    layer, (mean, variance, gain, shift, eps) = _layer(wirings[0], norm), wirings[0].statistics(norm)
    module, wide = layer.module, torch.promote_types(variance.dtype, torch.float32)
    scale = (variance.to(wide) + eps).rsqrt() * (1 if gain is None else gain)
    bias = ((0 if module.bias is None else module.bias) - mean.to(wide)) * scale + (0 if shift is None else shift)
    weight = module.weight
    give_data(weight, _scaled(weight, scale, "transpose" in layer.name).to(weight.dtype))
    if module.bias is None:
        module.bias = nn.Parameter(bias.to(weight.dtype), weight.requires_grad)
        note(module, "added", {"bias": list(bias.shape)})
    else:
        give_data(module.bias, bias.to(weight.dtype))
    rest, *others = (wiring.rest_of(norm) for wiring in wirings)
    if rest is None or any(other != rest for other in others):
        apply(norm, remove(op("batch_norm", within=norm)))
        places.touch(norm)
    else:
        places.swap(norm, remains_of(norm, rest), keeps=rest)


def _check(old: Wiring, folded: list[nn.Module]) -> Recording:
    """Raise unless the model gives what it gave on this path, all along the way."""
    start = f"{_CALLER} has put the model back:{old.call.label and ' called' + old.call.label + ','}"
    try:
        new = old.call.recorded()
    except Exception as error:
        raise GraphSurgeonError(
            f"{start} the folded model fails with {type(error).__name__}: {error}. Most likely it reads an attribute "
            "of a norm. Fold the model's other parts one by one."
        ) from error
    scaled = {old.real[node.inputs[0]] for norm in folded for node in old.norms.get(norm, ())}
    after = probes(new.tape)
    for key, (node, slot) in probes(old.tape).items():
        if old.real[slot] in scaled or key not in after:
            continue
        found, expected = new.values[after[key][1]], old.recording.values[slot]
        if found is not None and expected is not None and not agree(found, expected, old.tape.precision):
            raise GraphSurgeonError(
                f"{start} folding changed the result of {old.tape.locate(node)}. Most likely a layer does not pass "
                "its `bias` on. Fold the model's other parts one by one."
            )
    return new


def _scaled(weight: Tensor, scale: Tensor, is_transposed: bool) -> Tensor:
    if not is_transposed:
        return weight * scale.view(-1, *[1] * (weight.ndim - 1))
    groups = len(scale) // weight.shape[1]
    return (weight.unflatten(0, (groups, -1)) * scale.view(groups, 1, -1, *[1] * (weight.ndim - 2))).flatten(0, 1)
