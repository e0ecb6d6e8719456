"""The keys that a rewritten module would add to a `state_dict` for tensors that are already in it."""

from typing import Any

from torch import nn

from graphsurgeon._base._torch.module_tables import tables_of
from graphsurgeon._base._torch.walks import walked_modules
from graphsurgeon._graphs.tape.names import EDITS, join


def _keys(module: nn.Module) -> list[tuple[str, Any]]:
    return [
        (join(path, key), tensor)
        for path, each in nn.Module.named_modules(module, remove_duplicate=False)
        for table in tables_of(each)[:2]
        for key, tensor in table.items()
        if tensor is not None
    ]


def repeats(module: nn.Module) -> set[str]:
    """The keys that are not stored: second names under `gs_edits`, and those of removed modules.

    And all of the original's, where that is being saved and holds this module, as in `self.fast = gs.compile(self.f)`.
    """
    original = vars(module).get("_gs_original")
    is_held = original is not None and any(original is each for each in walked_modules())
    if not is_held and EDITS not in tables_of(module)[2]:
        return set()
    named = _keys(module)
    old = {id(tensor) for name, tensor in named if not name.startswith(EDITS + ".")}
    removed = engine.removed() if (engine := vars(module).get("_gs_engine")) else ()
    gone = {path for path, each in nn.Module.named_modules(module, remove_duplicate=False) if each in removed}
    again = {name for name, tensor in named if name.startswith(EDITS + ".") and id(tensor) in old}
    if is_held:
        others = nn.Module.named_modules(original, memo={module})  # type: ignore[arg-type]
        stored = {id(tensor) for _, each in others for table in tables_of(each)[:2] for tensor in table.values()}
        again |= {name for name, tensor in named if id(tensor) in stored}
    return again | {name for name, _ in named if name.rpartition(".")[0] in gone}


def drop_repeats(module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    for name in repeats(module):
        state.pop(prefix + name, None)


def forgive_repeats(module: nn.Module, result: Any) -> None:
    if names := repeats(module):
        root = walked_modules()[-1]
        places = [path for path, each in nn.Module.named_modules(root, remove_duplicate=False) if each is module]
        forgiven = {join(path, name) for path in places for name in names}
        result.missing_keys[:] = [key for key in result.missing_keys if key not in forgiven]
