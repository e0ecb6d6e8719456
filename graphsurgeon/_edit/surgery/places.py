"""Where a model holds each of its modules, kept up to date while they are swapped."""

import types
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from graphsurgeon._base._torch.fused_layers import looks_at_children, pass_for, unfuse
from graphsurgeon._base._torch.module_tables import tables_of
from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._edit.edits.caches import filling_slots, vacancy_of
from graphsurgeon._edit.edits.layers import Skipped
from graphsurgeon._edit.edits.prepare import refuse_rebuilt
from graphsurgeon._edit.surgery.configs import settings_of
from graphsurgeon._edit.surgery.manifest import class_name
from graphsurgeon._edit.surgery.notes import note, noted
from graphsurgeon._edit.surgery.saving import note_edits
from graphsurgeon._graphs.tape.names import names_in, variables

_OWN = frozenset(vars(nn.Module()))
_MAX_ITEMS = 1000  # A longer list holds data.


class Places:
    """Sites name the modules that the model had at first, so those are the keys throughout."""

    def __init__(self, model: nn.Module) -> None:
        self._model, self._path = model, names_in(model).path
        self._parts = {module: list(module.modules())[1:] for module in model.modules()}  # As they were at first.
        self.holders: dict[nn.Module, list[tuple[nn.Module, str]]] = defaultdict(list)  # Each parent, and its name.
        for parent in self._parts:
            for name, child in tables_of(parent)[2].items():
                self.holders[child].append((parent, name))
        self.swaps: dict[nn.Module, nn.Module] = {}
        self._keeps: dict[nn.Module, list[str] | None] = {}
        self._touched: list[nn.Module] = []
        self._lost: dict[nn.Module, nn.Module] = {}  # Those that a factory has copied, with what it was given.
        self._rebuilt: dict[nn.Module, nn.Module] = {}  # Likewise those whose own `forward` it has done away with.

    def now(self, module: Any) -> nn.Module:
        return self.swaps.get(module, module)

    def above(self, module: nn.Module) -> list[nn.Module]:
        found = [module]
        for each in found:
            found += [parent for parent, _ in self.holders[each] if parent not in found]
        return found[1:]

    def _require_found(self, module: nn.Module, lost: dict[nn.Module, nn.Module]) -> None:
        if module in lost:
            refuse_rebuilt(self._path(module), self._path(lost[module]))

    def swap(self, module: nn.Module, new: nn.Module, is_wrapper: bool = False, keeps: list[str] | None = None) -> None:
        """`keeps` says that `new` runs just these children of the module, in turn."""
        self._require_found(module, self._lost)
        old, label = self.now(module), self._path(module)
        if any(isinstance(parent, torch.jit.ScriptModule) for parent, _ in self.holders[module]):
            raise GraphSurgeonError(f"Cannot edit `{label}`: it is inside TorchScript. Edit before scripting.")
        if (vacancy := vacancy_of(label, old, [new], self.holders[module][0][0])) is not None:
            new = filling_slots(new, vacancy)
        if keeps == [] and list(old.children()):  # The loop over the blocks may read a setting, such as their kind.
            vars(new).update(settings_of(old) | vars(new))
        if any(map(looks_at_children, self.above(module))):
            pass_for(old, new)
        for parent, name in self.holders[module]:
            tables_of(parent)[2][name] = new
        if is_wrapper:
            self._learn(module, new)
        self.swaps[module], self._keeps[module] = new, keeps

    def _learn(self, module: nn.Module, wrapper: nn.Module) -> None:
        """A factory may have moved the parts of `module` into new parents, where later edits have to find them."""
        inside, present = defaultdict(list), set(wrapper.modules())
        for part in self._parts[module]:
            inside[self.now(part)].append(part)
        made = present - inside.keys() - set(self.now(module).modules())
        for parent in made:
            for name, child in tables_of(parent)[2].items():
                if len(parts := inside.get(child, [])) == 1:
                    self.holders[parts[0]].append((parent, name))
                else:  # One new module stands for them all, and this place could be that of any.
                    self._lost.update(dict.fromkeys(parts, module))
        kinds = set(map(type, made))
        for now, parts in (*inside.items(), (self.now(module), [module])):
            if now not in present and type(now) in kinds and now is not self.now(module):
                self._lost.update(dict.fromkeys(parts, module))
            elif now not in present and (type(now) in kinds or not present.isdisjoint(now.modules())):
                self._rebuilt.update(dict.fromkeys(parts, module))

    def touch(self, module: nn.Module) -> None:
        """Its `forward` has edits."""
        self._require_found(module, self._lost | self._rebuilt)
        self._touched.append(module)

    def settle(self) -> None:
        """See to it that nothing passes by the edits: no second reference, no fused kernel and no saved config."""
        for holder in self._parts if self.swaps else ():
            for name in vars(holder).keys() - _OWN:
                if (new := self._redirected(vars(holder)[name], holder, name)) is not vars(holder)[name]:
                    vars(holder)[name] = new
        for module in {above for each in (*self.swaps, *self._touched) for above in self.above(each)}:
            unfuse(module)
        swapped: dict[nn.Module, dict[str, Any]] = defaultdict(dict)
        for module, keeps in self._keeps.items():
            for parent, name in self.holders[module]:
                was = noted(parent, "swapped").get(name, {}).get("was", class_name(module))
                swapped[parent][name] = {"was": was, "keeps": keeps}
                if isinstance(new := self.swaps[module], Skipped):
                    swapped[parent][name]["others"] = new.others
        for parent, entries in swapped.items():
            note(parent, "swapped", entries)
        note_edits(self._model, [place for module in self.swaps for place in self.holders[module]], self._touched)

    def _redirected(self, value: Any, holder: nn.Module, name: str, depth: int = 3) -> Any:
        """An attribute's value, with the new modules where it had the old: in a plain list, say."""
        if isinstance(value, nn.Module):
            return self.swaps[value] if self._is_stale(value, holder) else value
        if depth and type(value) in (list, tuple, dict):
            old = list(value.values() if type(value) is dict else value)
            new = [self._redirected(each, holder, name, depth - 1) for each in old]
            if all(a is b for a, b in zip(old, new, strict=True)):
                return value
            return dict(zip(value, new, strict=True)) if type(value) is dict else type(value)(new)
        if _is_call(value):
            return self.now(value.__self__).__call__ if self._is_stale(value.__self__, holder) else value
        for module in _enclosed(value, 4):
            if self._is_stale(module, holder):
                raise GraphSurgeonError(
                    f"Cannot swap `{self._path(module)}`: the function `{f'{self._path(holder)}.{name}'.lstrip('.')}` "
                    "holds it, and would go on calling it. Make that function after the edit, or use gs.rewrite."
                )
        return value

    def _is_stale(self, module: Any, holder: nn.Module) -> bool:
        """A module's own parts go on meaning that module."""
        is_swapped = isinstance(module, nn.Module) and self.now(module) is not module
        return is_swapped and module is not holder and module not in self.above(holder)


def _is_call(value: Any) -> bool:
    return type(value) is types.MethodType and value.__name__ in ("forward", nn.Module.__call__.__name__)


def _enclosed(value: Any, depth: int) -> Iterator[nn.Module]:
    """The modules that a function could call, other than through their parents."""
    if isinstance(value, nn.Module):
        yield value
    elif depth and (type(value) is not types.MethodType or _is_call(value)):
        for part in value[:_MAX_ITEMS] if type(value) in (list, tuple) else (part for _, part in variables(value)):
            yield from _enclosed(part, depth - 1)
