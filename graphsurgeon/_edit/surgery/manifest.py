"""What was pruned, folded and removed, as a JSON file."""

import json
import pathlib
from collections.abc import Iterator
from typing import Any, NoReturn

from torch import nn

from graphsurgeon._base._torch.module_tables import tables_of
from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._edit.edits.layers import first_input
from graphsurgeon._edit.edits.owners import own_rules
from graphsurgeon._edit.surgery.configs import Gaps, own_class
from graphsurgeon._edit.surgery.notes import noted, notes_of

FILE, _FORMAT = "surgery.json", 1
Record = dict[str, Any]


def record_of(model: nn.Module) -> Record:
    """By path, each edited module's class and notes. A child that code made is described, so that it can be checked."""
    layers, weightless = {}, {}
    for path, module in model.named_modules():
        children, ops = tables_of(module)[2], edited_ops(module)
        if notes_of(module) or ops:
            made = [name for name, swap in noted(module, "swapped").items() if swap["keeps"] is None]
            outlines = {name: outline(children[name]) for name in made if children.get(name) is not None}
            layers[path] = {"class": class_name(module), **notes_of(module), "ops": ops, "made": outlines}
        if not any(tables_of(module)):  # No key shows that it was swapped, by hand or in an older pickle.
            weightless[path] = class_name(module)
    return {"format": _FORMAT, "layers": layers, "weightless": weightless}


def edited_ops(module: nn.Module) -> dict[str, list[Any] | None]:
    """By label, the name and call of an op that the module's `forward` skips, or None for any other edit of that."""
    found: dict[str, list[Any] | None] = {}
    for rule in own_rules(module):  # A rule's own label depends on where the edit was made from.
        name, call = (rule.owner.name, rule.owner.call) if rule.role == "op" else (rule.role, rule.call)
        is_skipped = rule.role == "op" and rule.action is first_input
        found[name if call is None else f"{name}#{call}"] = [name, call] if is_skipped else None
    return found


def class_name(module: nn.Module) -> str:
    return own_class(module).__name__


def outline(root: nn.Module) -> str:
    """Its classes, with the settings of PyTorch's own. Others' may hold an address."""

    def parts() -> Iterator[str]:
        for module in root.modules():
            settings = module.extra_repr() if type(module).__module__.startswith("torch.nn.modules.") else ""
            yield class_name(module) + (f"({settings})" if settings else "")

    return ", ".join(parts())


def write(folder: pathlib.Path, record: Record, gaps: Gaps) -> None:
    """`gaps` has the lists of blocks whose saved weights are numbered without the removed ones."""
    (folder / FILE).write_text(json.dumps({**record, "renumbered": gaps}) + "\n")


def read(folder: pathlib.Path) -> Record:
    try:
        record = json.loads((folder / FILE).read_text())
        version = record["format"]
    except (OSError, ValueError, KeyError, TypeError) as error:
        unreadable(folder / FILE, error)
    if version != _FORMAT:
        raise GraphSurgeonError(
            f"{folder / FILE} has format {version!r}, and this release reads {_FORMAT}. Upgrade graphsurgeon."
        )
    return record


def unreadable(file: pathlib.Path, error: Exception) -> NoReturn:
    raise GraphSurgeonError(
        f"Cannot read {file} ({type(error).__name__}: {error}). Pass a folder that gs.save wrote."
    ) from error
