"""`save_pretrained` for an edited model. What it writes loads as that model, or does not load at all."""

import functools
import inspect
import json
import pathlib
import types
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import distributed, nn

from graphsurgeon._base._torch.module_tables import tables_of
from graphsurgeon._base._torch.walks import walked_modules
from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._base.living import living
from graphsurgeon._base.tracing import local
from graphsurgeon._edit.edits.layers import first_input
from graphsurgeon._edit.edits.rules import Rule
from graphsurgeon._edit.surgery import manifest
from graphsurgeon._edit.surgery.configs import (
    Changes,
    Gaps,
    built,
    change,
    closed,
    closing,
    computes_alike,
    description,
)
from graphsurgeon._edit.surgery.notes import noted
from graphsurgeon._edit.surgery.resizing import resized

_SAVE = "save_pretrained"
_GAP = "_gs_is_gap"
_WEIGHTS_FILE = "transformers_weights"  # `from_pretrained` rejects a name that is no weights file's, and quotes it.


def is_saved_by_config(cls: type) -> bool:
    return issubclass(cls, nn.Module) and hasattr(cls, _SAVE) and hasattr(cls, "config_class")


def saves_config(model: nn.Module) -> bool:
    """Whether it has an edited model's `save_pretrained`, which writes more than adapters."""
    return type(vars(model).get(_SAVE)) is Saver and not getattr(model, "_hf_peft_config_loaded", False)


def with_own_keys(model: nn.Module, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The options under which `save_pretrained` does not rename weights to what the first checkpoints had."""
    renames = "save_original_format" in inspect.signature(getattr(type(model), _SAVE)).parameters
    return {"save_original_format": False, **kwargs} if renames else kwargs


def note_edits(model: nn.Module, places: list[tuple[nn.Module, str]], owners: list[nn.Module]) -> None:
    """These children were swapped, and the `forward` of these owners has edits. `model` may be a part of another."""
    if not any("config" in vars(module) for module in model.modules()):
        return
    for each in {*living(is_saved_by_config), *(m for m in model.modules() if is_saved_by_config(type(m)))}:
        if "config" not in vars(each) or "_gs_engine" in vars(each):
            continue
        inside = set(each.modules())
        own, owned = [place for place in places if place[0] in inside], [m for m in owners if m in inside]
        if own or owned or any(noted(module, "cuts") for module in inside):
            known = saver if type(saver := vars(each).get(_SAVE)) is Saver else Saver(each, [], [])
            vars(each)[_SAVE] = Saver(each, known.places + own, known.owners + owned)
        for parent, name in own:
            if isinstance(parent, nn.ModuleList) and isinstance(child := tables_of(parent)[2][name], nn.Identity):
                vars(child)[_GAP] = True
                accept_closed_keys(parent)


class Saver:
    """An edited model's `save_pretrained`. It passes for a bound method, but a real one would not survive pickling."""

    __class__ = property(lambda _: types.MethodType)
    __name__ = _SAVE

    def __init__(self, model: nn.Module, places: list[tuple[nn.Module, str]], owners: list[nn.Module]) -> None:
        self.__self__, self.places, self.owners = model, places, owners

    def __reduce_ex__(self, _: object) -> tuple[Any, ...]:
        return Saver, (self.__self__, self.places, self.owners)

    def __repr__(self) -> str:
        return f"<{_SAVE} of an edited {type(self.__self__).__name__}>"

    @property
    def __func__(self) -> Callable[..., Any]:
        return functools.wraps(getattr(type(self.__self__), _SAVE))(lambda _, *args, **kwargs: self(*args, **kwargs))

    def __call__(self, save_directory: Any, *args: Any, **kwargs: Any) -> Any:
        model: Any = self.__self__
        save = functools.partial(getattr(type(model), _SAVE), model, save_directory, *args)
        if getattr(model, "_hf_peft_config_loaded", False):  # Only adapters are saved, and no config.
            return save(**kwargs)
        found, folder = self._expressed(), pathlib.Path(save_directory)
        changes, gaps = ([], {}) if isinstance(found, str) else found
        if isinstance(found, str) and kwargs.get("push_to_hub"):
            raise GraphSurgeonError(f"Found no config for the edit of `{found}`. Use `model.push_to_hub(...)` instead.")
        if gaps and (state := kwargs.get("state_dict")) is not None:
            kwargs["state_dict"] = {new: t for key, t in state.items() if (new := closed(key, gaps)) is not None}
        with _closed_up(model, changes, gaps):
            result = save(**(with_own_keys(model, kwargs) if isinstance(found, str) else kwargs))
        if kwargs.get("is_main_process", True) and (folder / "config.json").is_file() and _is_first_process():
            if isinstance(found, str):
                _mark_unloadable(folder / "config.json", found)
            if any(editor.changes_values for editor in local.editors):  # The edits of `rewrite` leave no notes.
                (folder / manifest.FILE).unlink(missing_ok=True)
            else:
                manifest.write(folder, manifest.record_of(model), gaps)
        return result

    def _expressed(self) -> tuple[Changes, Gaps] | str:
        """How a config can say what the edits have done, or else the label of an edit that none can."""
        model = self.__self__
        paths = {module: path for path, module in model.named_modules()}
        lists: dict[nn.Module, set[nn.Module]] = defaultdict(set)
        parents = {child: parent for parent in paths if isinstance(parent, nn.ModuleList) for child in parent}
        rules = [rule for editor in local.editors for rule in editor.rules if editor.changes_values]
        for module in (*(each for each in parents if _GAP in vars(each)), *removed_by(rules)):
            if module in parents:
                lists[parents[module]].add(module)
        gaps = {paths[each]: [child in gone for child in tables_of(each)[2].values()] for each, gone in lists.items()}
        gone = {part for blocks in lists.values() for block in blocks for part in block.modules()}
        for rule in rules:
            if not (rule.role in ("input", "output") and (rule.owner in gone or _drops_dropout(rule))):
                return rule.label
        for owner in self.owners:
            if owner in paths and owner not in gone:
                return paths[owner] or type(owner).__name__
        whole = built(model, [])
        for parent, name in self.places:
            child, path = tables_of(parent)[2].get(name), f"{paths.get(parent)}.{name}".lstrip(".")
            if child in paths and parent in paths and child not in gone and not _is_as_built(child, whole, path):
                return path
        pruned = [path or type(module).__name__ for module, path in paths.items() if noted(module, "cuts")]
        if not gaps and not pruned:
            return [], {}
        if whole is not None and (found := closing(model, whole, gaps)) is not None:
            for changes, twin in resized(model, gaps, *found) if pruned else [found]:
                if computes_alike(model, twin, gaps):
                    return changes, gaps
        return next(iter(pruned), None) or next(f"{path}.{blocks.index(True)}" for path, blocks in gaps.items())


def removed_by(rules: Iterable[Rule]) -> list[nn.Module]:
    return [rule.owner for rule in rules if rule.action is first_input and rule.role == "output" and rule.call is None]


def _drops_dropout(rule: Rule) -> bool:
    return bool(removed_by([rule])) and isinstance(rule.owner, nn.Dropout)


def _is_as_built(module: Any, whole: nn.Module | None, path: str) -> bool:
    """A loaded model is in eval mode, where a dropout does nothing."""
    original = None if whole is None else dict(whole.named_modules(remove_duplicate=False)).get(path)
    if isinstance(original, nn.Dropout) and isinstance(module, (nn.Identity, nn.Dropout)):
        return True
    return original is not None and description(module) == description(original)


def _is_first_process() -> bool:
    return not (distributed.is_available() and distributed.is_initialized()) or distributed.get_rank() == 0


def _mark_unloadable(file: pathlib.Path, label: str) -> None:
    """A trainer can resume from the weights. `from_pretrained` would build the model without its edits."""
    advice = (
        f"graphsurgeon edited `{label}`, and found no config that builds the edited model. Build the original, "
        f"make any edits that hold your own code, and call gs.load(model, folder). To load it without the edits, "
        f"pass {_WEIGHTS_FILE}=None."
    )
    file.write_text(json.dumps({**json.loads(file.read_text()), _WEIGHTS_FILE: advice}, indent=2) + "\n")


@contextmanager
def _closed_up(model: Any, changes: Changes, gaps: Gaps) -> Iterator[None]:
    """For a block, the model has no removed blocks and its config says so."""
    tables = [(tables_of(model.get_submodule(path))[2], gone) for path, gone in gaps.items()]
    with ExitStack() as stack:
        stack.callback(change, model.config, change(model.config, changes))
        for table, gone in tables:
            stack.callback(_renumber, table, blocks := list(table.values()))
            _renumber(table, [block for block, is_gone in zip(blocks, gone, strict=True) if not is_gone])
        yield


def _renumber(table: dict[str, nn.Module], blocks: list[nn.Module]) -> None:
    table.clear()
    table.update({str(number): block for number, block in enumerate(blocks)})


@contextmanager
def saving_edits(method: Any) -> Iterator[Callable[..., Any]]:
    """Gives `method`, or for one that saves a model, what does so with the edits that are in force."""
    model = getattr(method, "__self__", None)
    while model is not None and (original := vars(model).get("_gs_original")) is not None:
        model = original
    if method.__name__ not in (_SAVE, "push_to_hub") or not is_saved_by_config(type(model)) or _SAVE in vars(model):
        yield method
        return
    vars(model)[_SAVE] = saver = Saver(model, [], [])  # type: ignore[arg-type]
    try:
        yield saver if method.__name__ == _SAVE else method
    finally:
        del vars(model)[_SAVE]


def accept_closed_keys(blocks: nn.Module) -> None:
    """A trainer resumes by loading what `save_pretrained` wrote into the edited model."""
    if not vars(blocks).get("_gs_opens_keys"):
        vars(blocks)["_gs_opens_keys"] = True
        blocks.register_load_state_dict_pre_hook(open_keys)


def open_keys(blocks: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """Keys for a removed block show that the blocks were numbered without gaps, unless they run to the last block."""
    removed: Collection[nn.Module] = {
        module for each in walked_modules() if (engine := vars(each).get("_gs_engine")) for module in engine.removed()
    }
    children = list(tables_of(blocks)[2].values())
    kept = [number for number, child in enumerate(children) if _GAP not in vars(child) and child not in removed]
    parts = {key: key.removeprefix(prefix).partition(".") for key in state if key.startswith(prefix)}
    numbers = {key: int(number) for key, (number, _, _) in parts.items() if number.isdigit()}
    given = set(numbers.values())
    if given <= set(kept) or max(given) >= len(kept):
        return
    if len(given) < len(kept):
        raise GraphSurgeonError(
            f"These weights are for some blocks of `{prefix[:-1]}`, a removed one among them, so they may be numbered "
            "with or without it. Load all blocks in one call, or load a saved folder with `from_pretrained`."
        )
    state.update({f"{prefix}{kept[number]}.{parts[key][2]}": state.pop(key) for key, number in numbers.items()})
