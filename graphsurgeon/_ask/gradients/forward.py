"""The one forward pass behind per-sample gradients, and the plan for its graph.

Following every kernel costs several forwards. So a call that looks like an earlier one is only watched at the level of
torch functions, and takes the earlier plan if it ran the same ops on the same shapes.
"""

import sys
import traceback
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import CheckpointFunction

from graphsurgeon._ask.gradients.sample_masks import AutogradLowering, Ownership
from graphsurgeon._ask.gradients.shared_uses import GradientPlan, Walk, plan_uses
from graphsurgeon._base import _torch, tree
from graphsurgeon._base._torch.backends import without_vendor_kernels
from graphsurgeon._base.errors import GraphSurgeonError, Source, is_user_code, user_line
from graphsurgeon._base.interrupts import interruptible
from graphsurgeon._base.modes import plain_kernels
from graphsurgeon._base.patching import compiler_paused
from graphsurgeon._base.randomness import RandomState
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.fused import RECURRENT
from graphsurgeon._graphs.kernels.strides import exact_copy
from graphsurgeon._graphs.tape.names import ModuleNames
from graphsurgeon._runs.capture.roles import describe
from graphsurgeon._runs.capture.saved_state import ModuleState

_MAX_CALLS, _MAX_PLANS = 64, 8
_PLAIN = {int, bool, str, type(None), type(...), torch.dtype, torch.Size}
_READINGS = {int, float, bool, str, torch.Size, torch.dtype, torch.device}  # What they steer shows in later calls.
_INTEGERS = (torch.int64, torch.int32)
_REENTRANT = "Reentrant checkpointing hides its weights from autograd. Pass `use_reentrant=False`."


def _outline(value: Tree) -> object:
    """All of an argument that can decide which elements touch which."""
    kind = type(value)
    if kind in _PLAIN:
        return value
    if isinstance(value, Tensor):
        return None if value.is_nested else value.shape
    if kind is float:
        return value == 0, value < -6e4
    if kind is slice:
        return slice, _outline((value.start, value.stop, value.step))
    return [_outline(item) for item in value] if kind in (tuple, list) else kind


def _in_reentrant_checkpoint() -> bool:
    return any(
        frame.f_code is CheckpointFunction.forward.__code__ for frame, _ in traceback.walk_stack(sys._getframe())
    )


class _ForwardWatcher(TorchFunctionMode):
    """Outlines each torch call, so that two forward passes can be told to have one plan."""

    def __init__(self, lowering: AutogradLowering | None) -> None:
        self.calls: list[Any] = []
        self.reads_integers = False
        self.hooked: dict[Any, Source] = {}  # The autograd nodes whose gradients the user's code may change.
        self.hidden: set[int] = set()  # The ids of the trainable weights that a reentrant checkpoint used.
        self._lowering = lowering

    def __torch_function__(
        self, func: Callable[..., Tree], types: object, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Tree:
        kwargs = kwargs or {}
        lowering = self._lowering
        first, read = (0, 0) if lowering is None else (len(lowering.graph.steps), len(lowering.reads))
        name = describe(func).name
        if not torch.is_grad_enabled():  # If no input requires grad, such a checkpoint leaves no autograd node.
            weights = [
                id(t) for t in tree.flatten((args, kwargs))[1] if isinstance(t, nn.Parameter) and t.requires_grad
            ]
            self.hidden.update(weights if weights and _in_reentrant_checkpoint() else ())
        with without_vendor_kernels() if name in RECURRENT else nullcontext():
            result = func(*args, **kwargs)
        # A hook on the node itself passes no torch function. Taking `grad_fn` is the only sign of one.
        if name == "register_hook" or (name == "grad_fn" and is_user_code(sys._getframe(1).f_code)):
            self.hooked[args[0].grad_fn] = user_line()
        if type(result) not in _READINGS:
            self.calls.append((func, _outline(args), kwargs and {key: _outline(v) for key, v in kwargs.items()}))
        if lowering is not None and (steps := lowering.graph.steps[first:]):
            with _torch.no_dispatch_modes():  # Indices and lengths that are read as numbers shape the graph unseen.
                given = [lowering.value_of(t) for t in tree.flatten((args, kwargs))[1] if t.dtype in _INTEGERS]
            used = {value.memory for step in steps for value in step.inputs}
            is_read = name != "one_hot" and any(v.dtype in _INTEGERS for v in lowering.reads[read:])
            self.reads_integers |= is_read or any(value.memory not in used for value in given)
        return result


class _Undo:
    """Puts back the buffers and random state from before a forward pass."""

    def __init__(self, modules: Sequence[nn.Module]) -> None:
        self._random, self._modules = RandomState(), [ModuleState(module) for module in modules]
        buffers = [b for state in self._modules for b in state.buffers.values() if b is not None]
        self._buffers = [(b, exact_copy(b.detach())) for b in buffers if not nn.parameter.is_lazy(b)]

    def __call__(self) -> None:
        for buffer, copy in self._buffers:
            if _torch.is_dense(buffer) and buffer.shape == copy.shape and not torch.equal(buffer, copy):
                buffer.data.copy_(copy)
        for state in self._modules:
            state.restore()
        self._random.restore()


@dataclass
class _KnownPlans:
    """The plans of earlier calls of one function on one set of shapes, each with the outline that it serves."""

    plans: list[tuple[Any, GradientPlan]] = field(default_factory=list)
    is_steady: bool = False  # Whether the next call will most likely match one of them.
    misses: int = 0


_seen: OrderedDict[Any, _KnownPlans] = OrderedDict()


class Forward:
    """One forward pass: its `losses`, their `walk`, the `plan` for their gradients, and the `parameters` by name."""

    def __init__(
        self,
        fn: Callable[..., Tree],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        names: ModuleNames,
        batched: list[tuple[Tensor, int]],
        choose: Callable[[Walk], dict[str, Tensor]],
    ) -> None:
        """`batched` has each argument that may hold samples, with its batch dimension."""
        self._call, self._names, self._batched, self._choose = lambda: fn(*args, **kwargs), names, batched, choose
        modules = list(dict.fromkeys(names.modules.values()))
        shapes = tuple((tuple(tensor.shape), dim) for tensor, dim in batched)
        key = getattr(fn, "__code__", type(fn)), shapes, tuple((id(module), module.training) for module in modules)
        seen = _seen[key] = _seen.pop(key, _KnownPlans())
        if len(_seen) > _MAX_CALLS:
            _seen.popitem(last=False)
        self.undo = _Undo(modules)
        try:
            if not (seen.is_steady and self._repeat(seen)):
                seen.misses += seen.is_steady
                self._follow(seen)
        except BaseException:
            self.undo()
            raise

    @interruptible
    def _run(self, lowering: AutogradLowering | None) -> tuple[_ForwardWatcher, Any]:
        with compiler_paused(), lowering or nullcontext(), _ForwardWatcher(lowering) as watcher:
            losses = self._call()
        sizes = sorted({tensor.shape[dim] for tensor, dim in self._batched})
        if not isinstance(losses, Tensor) or losses.ndim != 1 or (sizes and len(losses) not in sizes):
            found = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else f"a {type(losses).__name__}"
            raise GraphSurgeonError(
                "gs.per_sample_grads needs one loss for each sample, in a tensor of shape "
                f"({sizes[0] if len(sizes) == 1 else 'N'},), and the call gives {found}. "
                'Use `reduction="none"` and sum over the other dimensions, or set `batch_dim=` (None if ragged).'
            )
        if not losses.requires_grad and watcher.hidden:
            raise GraphSurgeonError(_REENTRANT)
        if not losses.requires_grad:
            raise GraphSurgeonError("The losses depend on no tensor that requires grad. Unfreeze some parameters.")
        self.losses, self.walk = losses, Walk(losses.grad_fn)
        if any(type(node).__name__ == "CheckpointFunctionBackward" for node in self.walk.nodes):
            raise GraphSurgeonError(_REENTRANT)
        self.parameters = self._choose(self.walk)
        chosen = set(map(id, self.parameters.values()))
        if chosen & watcher.hidden:
            raise GraphSurgeonError(_REENTRANT)
        if chosen.isdisjoint(map(id, self.walk.leaves.values())):
            raise GraphSurgeonError(
                "The losses depend on none of the parameters. Name those that they use in `params=`."
            )
        self._wanted = {index for index, leaf in self.walk.leaves.items() if id(leaf) in chosen}
        hooked = [self.walk.places.get(node) for node in watcher.hooked]
        return watcher, (watcher.calls, self.walk.outline(), self._wanted, hooked)

    def _repeat(self, seen: _KnownPlans) -> bool:
        signature = self._run(None)[1]
        for known, self.plan in seen.plans:
            if known == signature:
                return True
        del self.losses, self.walk
        self.undo()
        return False

    def _follow(self, seen: _KnownPlans) -> None:
        lowering = AutogradLowering()
        given = [(lowering.source(tensor), dim) for tensor, dim in self._batched]
        watcher, signature = self._run(lowering)
        lowering.note_histories()
        count = len(self.losses)
        with plain_kernels():
            samples = [value for value, dim in given if value.shape[dim] == count]
            lowering.strangers += [value for value, _ in given]
            ownership = Ownership(lowering, lowering.value_of(self.losses), samples, self._names)
            self.plan = plan_uses(self.walk, self._wanted, lowering.nodes, ownership, watcher.hooked, count)
        lowering.graph.release()
        is_known = any(known == signature for known, _ in seen.plans)
        is_general = ownership.holds_for_any_values and not watcher.reads_integers
        seen.is_steady = is_general and (is_known or not seen.plans) and seen.misses < _MAX_PLANS
        if is_general and not is_known:
            seen.plans = [*seen.plans[1 - _MAX_PLANS :], (signature, self.plan)]
