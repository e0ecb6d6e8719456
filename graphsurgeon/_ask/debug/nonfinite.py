"""`find_nonfinite`: follow each NaN and infinity from the op that makes it to a result or a gradient."""

import contextlib
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from graphsurgeon._ask.debug.answer import Answer, Reading
from graphsurgeon._ask.debug.inside import InnerKernel, first_nan, has
from graphsurgeon._ask.debug.sightings import Evidence, Passage, Seen
from graphsurgeon._base import _torch, tree
from graphsurgeon._base.tracing import outside_any_trace
from graphsurgeon._graphs.tape.sites import Sites
from graphsurgeon._graphs.tape.tape import Node
from graphsurgeon._runs.run.run import Run, require_run

_CALLER = "gs.find_nonfinite"
_WORDS = {"nan": "a NaN", "inf": "an infinity"}


def find_nonfinite(run: Run) -> Answer:
    """The op that first makes a NaN or a harmful infinity, in forward or else in backward.

    One is harmful if it reaches the result or a gradient. An infinity that the code asks for, as in a mask, is not.
    The answer has `.op`, `.site`, `.source`, `.phase`, `.kind` and `.inputs`, and is false if all is finite.

    Example:
        >>> found = gs.find_nonfinite(gs.trace(lambda x: (x - 3).log().sum(), torch.tensor([4.0, 1.0])))
        >>> found.op, found.phase, found.inputs
        ('log', 'forward', [-2.0])
    """
    held, sites = require_run(_CALLER, run)
    with outside_any_trace(f"calls {_CALLER}"):
        search = _CulpritSearch(Evidence(_CALLER, held), sites)
        return search.forward() or search.backward()


def _is_mask(tensor: Tensor) -> bool:
    return not tensor.is_complex() and not bool(tensor.isposinf().any())


class _Culprit(NamedTuple):
    """Where a bad value comes from."""

    kind: str
    node: Node | None  # None if the call was given it, in `slot`.
    tensor: Tensor
    slot: int = -1
    passage: Passage | None = None
    is_meant: bool = False
    then: Node | None = None  # For an infinity: the op that turns it into a NaN.


def _earliest(origins: Iterable[_Culprit]) -> _Culprit | None:
    return min(origins, key=lambda each: (each.is_meant, each.node.index if each.node else -1), default=None)


class _CulpritSearch:
    """Carries origins along the storages of a run, and then along its gradients."""

    def __init__(self, evidence: Evidence, sites: Sites) -> None:
        self._evidence, self._sites, self._tape = evidence, sites, evidence.tape
        self._origins: dict[tuple[str, int], _Culprit] = {}

    def _among(self, kind: str, slots: Sequence[int], tensors: list[Tensor]) -> _Culprit | None:
        return _earliest(
            self._origins.get((kind, self._tape.storages[slot]))
            or _Culprit(kind, None, tensor, slot, is_meant=kind == "inf" and _is_mask(tensor))
            for slot, tensor in zip(slots, tensors, strict=False)
            if has(kind, tensor)
        )

    def forward(self) -> Answer | None:
        for seen in self._evidence.seen.values():
            node = seen.node
            for slot, tensor in zip((*node.outputs, *node.writes), (*seen.outputs, *seen.written), strict=False):
                for kind in _WORDS if "empty" not in node.name else ():
                    if has(kind, tensor):
                        self._origins[kind, self._tape.storages[slot]] = self._origin_of(kind, seen, tensor)
        slots = self._tape.result.outputs
        found = (self._among(kind, slots, [self._evidence.values[slot] for slot in slots]) for kind in _WORDS)
        return next(
            (self._answer(o, "inner gradient" if o.passage else "forward") for o in found if o and not o.is_meant), None
        )

    def _origin_of(self, kind: str, seen: Seen, tensor: Tensor) -> _Culprit:
        node = seen.node
        if (earlier := self._among(kind, node.inputs, seen.inputs)) is not None:
            return earlier
        if kind == "nan" and (cause := self._among("inf", node.inputs, seen.inputs)) and not cause.is_meant:
            return cause._replace(then=node)
        numbers = [part for value in (*node.args, *node.kwargs.values()) for _, part in tree.walk(value)]
        is_meant = kind == "inf" and any(type(number) is float and math.isinf(number) for number in numbers)
        return self._in_passages(seen.passages) or _Culprit(kind, node, tensor, is_meant=is_meant)

    def _in_passages(self, passages: list[Passage]) -> _Culprit | None:
        """The first bad gradient that nothing later masks."""
        pending: dict[_torch.AutogradNode, _Culprit] = {}
        for passage in passages:
            earlier = pending.pop(passage.function, None)
            for child, grad in passage.passed_on:
                if kind := next((kind for kind in _WORDS if has(kind, grad)), None):
                    pending.setdefault(child, earlier or _Culprit(kind, passage.node, grad, passage=passage))
        return next(iter(pending.values()), None)

    def backward(self) -> Answer:
        values = self._evidence.values
        leaves = [
            values[slot] for slot in self._tape.externals if values[slot] is not None and values[slot].requires_grad
        ]
        passages, _ = self._evidence.backward([values[slot] for slot in self._tape.result.outputs], leaves)
        if (origin := self._in_passages(passages)) is not None:
            assert origin.node is not None and origin.passage is not None
            seen = self._evidence.seen[origin.node.index]
            if (earlier := self._among("nan", seen.node.inputs, seen.inputs)) is None:
                if (kernel := first_nan(seen)) is None or not kernel.is_part:
                    return self._answer(origin, "backward")
                earlier = _Culprit("nan", seen.node, kernel.result)
            answer = self._answer(earlier, "forward")
            answer.notes["Then"] = (
                f"the result is finite, but the backward of `{seen.node.name}` at {self._tape.locate(seen.node)} "
                "spreads it. Masking afterwards is not enough: give the op a safe input"
            )
            return answer
        checked = "the result or its gradients." if passages else "the result. It has no gradient to check."
        return Answer(None, f"No NaN or harmful infinity reaches {checked}")

    def _answer(self, origin: _Culprit, phase: str) -> Answer:
        tape, node, word = self._tape, origin.node, _WORDS[origin.kind]
        kernel: InnerKernel | None = None
        if node is not None and origin.kind == "nan" and origin.passage is None:
            kernel = first_nan(self._evidence.seen[node.index])
        part = kernel if kernel is not None and kernel.is_part else None
        tensor = origin.tensor if part is None else part.result
        bad = tensor.isnan() if origin.kind == "nan" else tensor.isinf()
        index = tuple(bad.nonzero()[0].tolist())
        notes = {"Elements": f"{int(bad.sum())} of {bad.numel()}, the first at {list(index)}" if index else ""}
        if origin.then is not None:
            notes["Then"] = f"`{origin.then.name}` at {tape.locate(origin.then)} turns it into a NaN"
        if node is None:
            given = [slot for slot in tape.externals if tape.storages[slot] == tape.storages[origin.slot]]
            what = self._sites.describe_external(given[0]) if given else "a change of this run"
            return Answer(origin.kind, f"The call is given {word}, in {what}.", phase=phase, notes=notes)
        seen = self._evidence.seen[node.index]
        inputs = [_value_at(tensor, bad.shape, index) for tensor in (part or seen).inputs]
        if origin.passage is not None:
            notes |= self._masked_branch(origin.passage, bad.shape, index)
        elif origin.kind == "nan" and (mask := self._among("inf", node.inputs, seen.inputs)):
            where = "its input" if mask.node is None else tape.locate(mask.node)
            notes["Cause"] = f"an infinity from {where}. If that is a mask, it may hide a whole row"
            if kernel is not None and kernel.masked_row:
                notes["Cause"] = f"an infinity from {where} hides a whole row"
        if kernel is not None and kernel.masked_row:
            notes |= {"Row": kernel.masked_row, "Fix": "leave one element of each row unmasked"}
        who = f"`{node.name}`" if origin.passage is None else f"The gradient of `{node.name}`"
        answer = Answer.at(self._sites, node, origin.kind, f"{who} makes {word}.", phase, inputs, notes)
        if part is not None:
            answer.op, answer.labels = part.name, [""] * len(inputs)
            answer.reason = f"`{part.name}` inside {answer.reason}"
        return answer

    def _masked_branch(self, passage: Passage, shape: torch.Size, index: tuple[int, ...]) -> dict[str, str]:
        if not any(grad is not None and _value_at(grad, shape, index) == 0 for grad in passage.received):
            return {}
        reached = set(passage.node.outputs)
        for node in self._tape.nodes[passage.node.index + 1 :]:
            if reached.intersection(node.inputs):
                if node.name.startswith(("where", "masked_fill", "nan_to_num")):
                    return {
                        "Cause": f"`{node.name}` at {node.source} drops this element, but backward multiplies its "
                        "slope by 0, and 0 times an infinity is a NaN",
                        "Fix": f"give `{passage.node.name}` a safe input there, as in torch.where(ok, x, 1)",
                    }
                reached.update(node.outputs)
        return {"Cause": "its slope there is not finite, and backward multiplies that by a gradient of 0"}


def _value_at(tensor: Tensor, shape: torch.Size, index: tuple[int, ...]) -> Reading:
    """Its element there if it broadcasts to that shape, and otherwise its range."""
    if not (tensor.numel() and _torch.is_dense(tensor)):
        return math.nan
    with contextlib.suppress(RuntimeError):
        return tensor.expand(shape)[index].item()
    real = tensor.abs() if tensor.is_complex() else tensor.to(torch.float32)
    return real.min().item(), real.max().item()
