"""Calls by which surgery looks at a model and checks its own work. They leave no mark."""

import inspect
from collections.abc import Callable, Collection, Hashable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from graphsurgeon._base import tree
from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._base.tracing import outside_any_trace
from graphsurgeon._base.tree import Tree
from graphsurgeon._edit.edits.editor import Editor
from graphsurgeon._edit.edits.undo import Trial
from graphsurgeon._graphs.tape.tape import LAYOUT_GUARD, Tape
from graphsurgeon._runs.capture.record import Recording

_ENOUGH_VALUES = 16


class ModelCall(NamedTuple):
    """One way to call a model."""

    model: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    flags: dict[nn.Module, bool]  # The `training` of those modules that are not to keep their own.
    grad: bool = True
    label: str = ""  # How it differs from the example, for the end of a message.

    def in_mode(self, training: bool, steady: Collection[nn.Module] = ()) -> "ModelCall":
        """The `steady` modules stay in the mode that this call gives them."""
        flags = {m: self.flags.get(m, m.training) if m in steady else training for m in self.model.modules()}
        return self._replace(flags=flags, label=f" in {'train' if training else 'eval'} mode")

    def without_grad(self) -> "ModelCall":
        return self._replace(grad=False, label=f"{self.label} without grad")

    @contextmanager
    def _trial(self) -> Iterator[Trial]:
        with Trial(self.model, self.args, self.kwargs) as trial, torch.set_grad_enabled(self.grad):
            for module, flag in self.flags.items():
                module.training = flag
            yield trial

    @contextmanager
    def made(self, fn: Callable[..., Tree] | None = None) -> Iterator[Tree]:
        """Make the call as the user would, and undo it after the block. `fn` may stand in for the model."""
        with self._trial() as trial:
            yield trial.call(fn)

    def recorded(self) -> Recording:
        with self._trial() as trial:
            return _Unfused([], {}).during(trial.record)

    def runs(self) -> bool:
        with suppress(Exception), self.made():
            return True
        return False


class _Unfused(Editor):
    """It edits nothing. A fused kernel would hide which weights meet."""

    changes_values = edits_values = False
    needs_children = True


class ModelPath(NamedTuple):
    """A call, with what the model did in it."""

    call: ModelCall
    recording: Recording


@contextmanager
def operating(caller: str, model: nn.Module) -> Iterator[None]:
    """Weights that are made under `inference_mode` could never train. If the model's are such, they need that mode."""
    is_inference = any(
        not nn.parameter.is_lazy(t) and t.is_inference() for t in (*model.parameters(), *model.buffers())
    )
    with outside_any_trace(f"calls {caller}"), torch.inference_mode(is_inference), torch.no_grad():
        yield


def first_path(caller: str, example: ModelCall) -> ModelPath:
    recording = example.recorded()
    if recording.tape.escape is not None:
        raise GraphSurgeonError(f"{caller} cannot follow this call: {recording.tape.escape}. Pass a part of the model.")
    return ModelPath(example, recording)


def paths_from(first: ModelPath, steady: Collection[nn.Module] = ()) -> list[ModelPath]:
    """`first`, the call on other values if it has few, and each other path that modes and Boolean arguments lead to.

    PyTorch's own layers keep their mode, which changes their values and not their wiring. A call that the model
    itself rejects, as a detector does one in train mode without targets, is no path.
    """
    example, known, paths = first.call, {_route(first.recording.tape)}, [first]
    steady = {*steady, *(m for m in example.model.modules() if type(m).forward.__module__.startswith("torch.nn."))}
    modes = [example.in_mode(training, steady) for training in (False, True)]
    varied, others = _on_other_values(example), [each for each in modes if _modes_of(each) != _modes_of(example)]
    for call in (*varied, *others, *(each.without_grad() for each in modes), *_flipped(example)):
        try:
            recording = call.recorded()
        except Exception:
            continue
        route = _route(recording.tape)
        if recording.tape.escape is None and (route not in known or any(call is each for each in varied)):
            known.add(route)
            paths.append(ModelPath(call, recording))
    return paths


def _modes_of(call: ModelCall) -> list[bool]:
    return [call.flags.get(module, module.training) for module in call.model.modules()]


def _route(tape: Tape) -> Hashable:
    nodes = (node for node in tape.nodes if node.kind is not LAYOUT_GUARD)
    return tuple((n.name, n.module, bool(n.draws), *(tape.labels.get(s, s) for s in n.inputs)) for n in nodes)


def _on_other_values(example: ModelCall) -> list[ModelCall]:
    """On zeros, a wrong model may well give the right result."""
    template, tensors = tree.flatten((example.args, example.kwargs))
    generator = torch.Generator().manual_seed(0)
    others = [_scattered(tensor, generator) for tensor in tensors]
    if all(new is old for new, old in zip(others, tensors, strict=True)):
        return []
    args, kwargs = tree.build(template, others)
    return [example._replace(args=args, kwargs=kwargs, label=" on other values")]


def _scattered(tensor: Tensor, generator: torch.Generator) -> Tensor:
    """Within the example's range, since a kernel may assert on a value outside it, which a GPU does not survive."""
    if not (tensor.is_floating_point() and tensor.layout is torch.strided and not tensor.is_nested and tensor.numel()):
        return tensor
    if len(tensor.unique()) >= _ENOUGH_VALUES:  # It can tell. Other values may be ones on which rounding blows up.
        return tensor
    is_ordinary = tensor.abs() < torch.finfo(tensor.dtype).max / 4  # The rest is a mask's.
    low, high = (float(end) for end in tensor.detach().where(is_ordinary, 0).aminmax())
    low, high = (low, high) if low < high else (0.0, high or 1.0)
    shares = torch.rand(tensor.shape, generator=generator, device="cpu").to(tensor)
    return torch.empty_like(tensor).copy_((low + shares * (high - low)).where(is_ordinary, tensor))


def _flipped(example: ModelCall) -> Iterator[ModelCall]:
    try:
        signature = inspect.signature(example.model.forward)
        given = signature.bind(*example.args, **example.kwargs).arguments
    except (TypeError, ValueError):
        return
    for position, (name, parameter) in enumerate(signature.parameters.items()):
        if type(value := given.get(name, parameter.default)) is bool:
            args, kwargs = [*example.args], {**example.kwargs}
            if name in given and name not in kwargs:
                args[position] = not value
            else:
                kwargs[name] = not value
            yield example._replace(args=tuple(args), kwargs=kwargs, label=f" with `{name}={not value}`")
