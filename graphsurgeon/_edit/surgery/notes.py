"""What surgery has done to a module, noted on that module as plain data.

So it survives copying and pickling, and holds wherever the module sits when it is saved.

| Kind | By | Holds |
|---|---|---|
| cuts | Tensor | Each `Cut` so far, as a dict |
| sizes | Attribute | Its first value and its present one |
| added | Parameter | The shape of a bias that folding made |
| swapped | Child | The class that it had, and the names of its children that stay, or None if code made the new one |
| swapped, as `others` | Child | What a removed block hands on after its input, if it gave a tuple |
| example | Argument | Its shape, if `prune` was given only floats. A config is checked on such inputs |
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from graphsurgeon._base._torch.module_tables import weights_of
from graphsurgeon._edit.surgery.cuts import Cut
from graphsurgeon._graphs.tape.names import parameter_name

_NOTES = "_gs_notes"


def notes_of(module: nn.Module) -> dict[str, dict[str, Any]]:
    return vars(module).get(_NOTES, {})


def noted(module: nn.Module, kind: str) -> dict[str, Any]:
    return notes_of(module).get(kind, {})


def note(module: nn.Module, kind: str, entries: Mapping[str, Any]) -> None:
    """Notes are replaced and never changed, so that putting the module's attributes back undoes this."""
    if entries:
        vars(module)[_NOTES] = {**notes_of(module), kind: {**noted(module, kind), **entries}}


def tensors_of(module: nn.Module) -> dict[str, Tensor]:
    """Its parameters, buffers and plain tensors."""
    return {name: each for name, each in vars(module).items() if isinstance(each, Tensor)} | weights_of(module)


def note_cuts(module: nn.Module, cuts: Mapping[Tensor, Cut]) -> None:
    own = {name: cuts[tensor] for name, tensor in tensors_of(module).items() if tensor in cuts}
    note(module, "cuts", {name: [*noted(module, "cuts").get(name, ()), cut._asdict()] for name, cut in own.items()})


def note_example(model: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
    given = {parameter_name(model, i): each for i, each in enumerate(args)} | dict(kwargs)
    if "config" in vars(model) and all(isinstance(t, Tensor) and t.is_floating_point() for t in given.values()):
        note(model, "example", {name: list(tensor.shape) for name, tensor in given.items()})


def resize(module: nn.Module, name: str, size: Any) -> None:
    if not isinstance(size, Tensor) and size != vars(module)[name]:
        first = noted(module, "sizes").get(name, [vars(module)[name]])[0]
        note(module, "sizes", {name: [first, size]})
    vars(module)[name] = size
