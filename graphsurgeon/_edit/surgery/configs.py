"""Whether a model's class would build the edited model from some config, and from which."""

import copy
import functools
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.parametrize import type_before_parametrizations

from graphsurgeon._base import tree
from graphsurgeon._base._torch.module_tables import tables_of, weights_of
from graphsurgeon._base.randomness import RandomState
from graphsurgeon._edit.edits.caches import POSITION
from graphsurgeon._edit.surgery.evidence import agree
from graphsurgeon._edit.surgery.notes import noted
from graphsurgeon._edit.surgery.rehearsal import ModelCall

Gaps = dict[str, list[bool]]  # By the path of a list of blocks: which of them are removed.
Changes = list[tuple[tuple[str, ...], str, Any]]  # The path to a config or one inside it, a field, and its value.
Description = dict[str, tuple[Any, ...]]
ABSENT = object()  # The value of a field that a config does not have.


def built(model: Any, changes: Changes, is_reread: bool = False) -> nn.Module | None:
    """What `from_pretrained` would make, without memory. None if the class rejects the config.

    A config that `is_reread` from its JSON also passes its own checks, and works out its derived fields again.
    """
    config = copy.deepcopy(model.config)
    with RandomState().replayed(), suppress(Exception), torch.device("meta"):
        change(config, changes)
        config = type(config).from_dict(json.loads(config.to_json_string())) if is_reread else config
        return own_class(model)(config)
    return None


def own_class(module: nn.Module) -> Any:
    """Without the classes that FSDP and parametrizations derive from it."""
    wrappers = ("torch.distributed.", "torch.nn.utils.")
    return next(cls for cls in type(module).__mro__ if not cls.__module__.startswith(wrappers))


def change(config: Any, changes: Changes) -> Changes:
    """Gives the changes that undo these."""
    undo: Changes = []
    for path, field, value in changes:
        part = functools.reduce(getattr, path, config)
        undo.insert(0, (path, field, vars(part).get(field, ABSENT)))
        if value is ABSENT:
            del vars(part)[field]
        else:
            vars(part)[field] = value
    return undo


def closing(model: Any, whole: nn.Module, gaps: Gaps) -> tuple[Changes, nn.Module] | None:
    """The changes to the config under which the class builds `whole` without the removed blocks, and what it builds."""
    changes: Changes = []
    twin = whole
    for count, (path, gone) in enumerate(gaps.items(), 1):
        wanted = description(whole, dict(list(gaps.items())[:count]))
        for candidate in _candidates(model.config, (), gone):
            if (found := built(model, changes + candidate)) is not None and _is_alike(found, wanted, path):
                changes, twin = changes + candidate, found
                break
        else:
            return None
    return changes, twin


def _is_alike(found: nn.Module, wanted: dict[str, Any], path: str) -> bool:
    """The settings of the modules around the list may count its blocks."""
    have = description(found)
    is_around = {key: f"{path}.".startswith(f"{key}.") or not key for key in wanted}
    return have.keys() == wanted.keys() and all(
        have[key][: 2 if is_around[key] else None] == each[: 2 if is_around[key] else None]
        for key, each in wanted.items()
    )


def _candidates(config: Any, path: tuple[str, ...], gone: list[bool]) -> Iterator[Changes]:
    """A field that equals the number of blocks may count them. A list that is as long may have an entry for each."""
    fields = vars(config)
    lists = [name for name, each in fields.items() if type(each) in (list, tuple) and len(each) == len(gone)]
    shorter: Changes = [
        (path, name, type(fields[name])(each for each, is_gone in zip(fields[name], gone, strict=True) if not is_gone))
        for name in lists
        if "layer" in name or "block" in name
    ]
    counts = [name for name, each in fields.items() if type(each) is int and each == len(gone)]
    for name in sorted(counts, key=lambda name: "layer" not in name):
        yield [(path, name, gone.count(False)), *shorter]
    if shorter:
        yield shorter
    for name, each in fields.items():
        if hasattr(type(each), "to_json_file"):
            yield from _candidates(each, (*path, name), gone)


def closed(key: str, gaps: Gaps) -> str | None:
    """A path or a key once the blocks are numbered without gaps. None for one in a removed block."""
    for path in sorted(gaps, key=len, reverse=True):
        number, dot, rest = key.removeprefix(f"{path}.").partition(".")
        if key.startswith(f"{path}.") and number.isdigit():
            if gaps[path][int(number)]:
                return None
            key = f"{path}.{gaps[path][: int(number)].count(False)}{dot}{rest}"
    return key


def description(root: nn.Module, gaps: Gaps | None = None) -> Description:
    """By path: each module's class, the shapes of its tensors, and its settings other than its position."""
    return {
        key: (
            type_before_parametrizations(module),  # Each parametrized module has a class of its own.
            {name: t.shape for name, t in weights_of(module).items()},
            settings_of(module),
        )
        for path, module in root.named_modules(remove_duplicate=False)
        if (key := closed(path, gaps or {})) is not None
    }


def settings_of(module: nn.Module) -> dict[str, Any]:
    return {name: each for name, each in vars(module).items() if _is_setting(each) and not _is_incidental(name)}


def _is_setting(value: object) -> bool:
    return all(map(_is_setting, value)) if isinstance(value, (tuple, list)) else type(value) in tree.ATOMS


def _is_incidental(name: str) -> bool:
    is_state = name in ("training", "gradient_checkpointing", "name_or_path")
    return is_state or name.startswith("_") or bool(POSITION.fullmatch(name))


def computes_alike(model: Any, twin: nn.Module, gaps: Gaps) -> bool:
    """A `forward` may use a block's position, which only a call shows. True where no call can be made."""
    tensors = dict([*model.named_parameters(remove_duplicate=False), *model.named_buffers(remove_duplicate=False)])
    devices = {tensor.device for tensor in tensors.values()}
    is_plain = all(type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta for tensor in tensors.values())
    if len(devices) > 1 or not is_plain or (torch.distributed.is_available() and torch.distributed.is_initialized()):
        return True
    try:
        inputs = tree.map_tensors(lambda tensor: tensor.to(*devices), _example(model))
        expected = _result(model, inputs)
    except Exception:
        return True
    for key, tensor in tensors.items():
        path, _, name = (closed(key, gaps) or "").rpartition(".")
        with suppress(AttributeError):
            for table in tables_of(twin.get_submodule(path))[:2]:
                table.update({name: tensor} if name in table else {})
    with suppress(Exception):
        return agree(_result(twin, inputs), expected, None)
    return False


def _example(model: Any) -> dict[str, Tensor]:
    if shapes := noted(model, "example"):
        generator, dtype = torch.Generator().manual_seed(0), next(model.parameters()).dtype
        return {name: torch.rand(each, generator=generator, device="cpu").to(dtype) for name, each in shapes.items()}
    inputs = dict(model.dummy_inputs)
    count = model.get_input_embeddings().num_embeddings  # An id beyond it would end a GPU's session.
    return {name: tensor % count if name.endswith("input_ids") else tensor for name, tensor in inputs.items()}


def _result(model: nn.Module, inputs: dict[str, Tensor]) -> Tensor:
    with ModelCall(model, (), inputs, {}).in_mode(False).without_grad().made() as output:
        return tree.flatten(output)[1][0]
