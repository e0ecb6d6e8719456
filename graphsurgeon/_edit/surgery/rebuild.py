"""`save` and `load`: an edited model as its weights and a record of its surgery."""

import functools
import json
import os
import pathlib
from contextlib import suppress
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from graphsurgeon._base.errors import GraphSurgeonError
from graphsurgeon._edit.edits.edits import remove
from graphsurgeon._edit.edits.layers import remains_of
from graphsurgeon._edit.edits.undo import give_data, undone_on_error
from graphsurgeon._edit.surgery import manifest
from graphsurgeon._edit.surgery.apply import Model, apply, require_model
from graphsurgeon._edit.surgery.configs import Gaps, closed
from graphsurgeon._edit.surgery.cuts import Cut
from graphsurgeon._edit.surgery.manifest import Record, class_name, edited_ops, outline
from graphsurgeon._edit.surgery.notes import note, resize, tensors_of
from graphsurgeon._edit.surgery.places import Places
from graphsurgeon._edit.surgery.rehearsal import operating
from graphsurgeon._edit.surgery.saving import is_saved_by_config, saves_config, with_own_keys
from graphsurgeon._graphs.tape.grammar import op
from graphsurgeon._graphs.tape.names import join

_WEIGHTS = "model.safetensors"
_BY_HAND = "The record does not hold that change. Make it before gs.load."
_OWN_CODE = "A record holds no code: make that edit with gs.apply first."


def save(model: nn.Module, folder: str | os.PathLike[str]) -> None:
    """Write the model's weights to `folder` as safetensors, and what was pruned, folded and removed as JSON.

    `gs.load` rebuilds the model from them. An edited Hugging Face model also gets its config, as by `save_pretrained`.

    Example:
        >>> import os, tempfile
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     gs.save(torch.nn.Linear(2, 2), folder)
        ...     sorted(os.listdir(folder))
        ['model.safetensors', 'surgery.json']
    """
    from safetensors.torch import save_file

    require_model("gs.save", model)
    path = _folder("gs.save", folder)
    try:
        path.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise GraphSurgeonError(f"Cannot write to {path}: {error.strerror}. Choose another folder.") from error
    (path / _WEIGHTS).unlink(missing_ok=True)  # It would hide new shards.
    if saves_config(model):
        vars(model)["save_pretrained"](path, **with_own_keys(model, {}))
        return
    keys: dict[int, tuple[str, Tensor]] = {}  # A tied weight is saved once.
    for key, value in model.state_dict(keep_vars=True).items():
        if not isinstance(value, Tensor):
            raise GraphSurgeonError(f"gs.save writes only tensors, and `{key}` is not one. Use torch.save(model, ...).")
        keys.setdefault(id(value), (key, value))
    state = {key: value.detach().to("cpu", copy=True).contiguous() for key, value in keys.values()}
    save_file(state, path / _WEIGHTS, {"format": "pt"})
    manifest.write(path, manifest.record_of(model), {})


def load(model: Model, folder: str | os.PathLike[str]) -> Model:
    """Make the saved surgery on a fresh `model`, in place, load the saved weights, and return it.

    It calls no model and unpickles nothing. If the record or the weights do not fit, it raises and changes nothing.
    Make your optimizer afterwards.

    Example:
        >>> import tempfile
        >>> build = lambda: torch.nn.Sequential(torch.nn.Linear(2, 8), torch.nn.Linear(8, 1))
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     gs.save(gs.prune(build(), torch.ones(1, 2), channels={"0": 0.5}), folder)
        ...     gs.load(build(), folder)[1]
        Linear(in_features=4, out_features=1, bias=True)
    """
    require_model("gs.load", model)
    path = _folder("gs.load", folder)
    record, saved = manifest.read(path), _weights(path)
    with operating("gs.load", model), undone_on_error(model.modules()) as snapshot:
        try:
            _rebuild(model, record["layers"])
            gaps = record["renumbered"]
            state = _fitted(model, _under_own_keys(model, path, saved, gaps), gaps)
            _check_weightless(model, record["weightless"])
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            manifest.unreadable(path / manifest.FILE, error)
        snapshot.during(model.load_state_dict, state)
    return model


def _folder(caller: str, folder: object) -> pathlib.Path:
    if not isinstance(folder, (str, os.PathLike)):
        raise GraphSurgeonError(f"{caller} takes the path of a folder, and got a {type(folder).__name__}.")
    return pathlib.Path(folder)


def _weights(folder: pathlib.Path) -> dict[str, Tensor]:
    from safetensors import SafetensorError
    from safetensors.torch import load_file

    files, index = {_WEIGHTS}, folder / f"{_WEIGHTS}.index.json"
    try:
        if index.is_file() and not (folder / _WEIGHTS).is_file():
            files = set(json.loads(index.read_text())["weight_map"].values())
        return {key: value for file in files for key, value in load_file(folder / file).items()}
    except (OSError, ValueError, KeyError, SafetensorError) as error:
        manifest.unreadable(folder / _WEIGHTS, error)


def _under_own_keys(model: Any, folder: pathlib.Path, saved: dict[str, Tensor], gaps: Gaps) -> dict[str, Tensor]:
    """`save_pretrained` renames and splits weights as the first checkpoints had them. Only its loader undoes that."""
    if not is_saved_by_config(type(model)) or saved.keys() <= {closed(key, gaps) for key in model.state_dict()}:
        return saved
    with suppress(Exception), torch.random.fork_rng([]):
        dtype = functools.reduce(torch.promote_types, {t.dtype for t in saved.values() if t.is_floating_point()})
        twin, problems = type(model).from_pretrained(
            folder, dtype=dtype, use_safetensors=True, local_files_only=True, output_loading_info=True
        )
        missing = problems.pop("missing_keys")
        if not any(problems.values()):
            return {key: value for key, value in twin.state_dict().items() if key not in missing}
    return saved


def _misfit(path: str, problem: str, advice: str = "Pass the model as it was built before any surgery.") -> NoReturn:
    raise GraphSurgeonError(f"What was saved does not fit {f'`{path}`' if path else 'the model'}: {problem}. {advice}")


def _rebuild(model: nn.Module, layers: Record) -> None:
    modules, places = dict(model.named_modules(remove_duplicate=False)), Places(model)
    tied: set[Tensor] = set()
    for path, layer in layers.items():  # A parent comes before its children.
        if (module := modules.get(path)) is None:
            _misfit(path, "the model has no such layer", f"Check the model. {_OWN_CODE}")
        if class_name(module := places.now(module)) != layer["class"]:
            _misfit(path, f"it is a {class_name(module)}, and a {layer['class']} was saved")
        for name, swap in layer.get("swapped", {}).items():
            if swap["keeps"] is not None:
                _swap(join(path, name), modules.get(join(path, name)), swap, places)
        _reshape(path, module, layer, tied)
        for label, skipped in layer.get("ops", {}).items():
            if edited_ops(module).get(label, False) != skipped:
                if skipped is None:
                    _misfit(path, f"its `forward` had an edit at `{label}`", _OWN_CODE)
                apply(module, remove(op(skipped[0], within=module, call=skipped[1])))
                places.touch(module)
    places.settle()
    for path, layer in layers.items():
        for name, saved in layer["made"].items():
            child = modules.get(join(path, name))
            if (found := "absent" if child is None else outline(places.now(child))) != saved:
                _misfit(join(path, name), f"it is {found}, and {saved} was saved", _OWN_CODE)


def _check_weightless(model: nn.Module, classes: dict[str, str]) -> None:
    modules = dict(model.named_modules(remove_duplicate=False))
    for path, saved in classes.items():
        parent = path.rpartition(".")[0]
        if path in modules and class_name(modules[path]) != saved:
            _misfit(path, f"it is a {class_name(modules[path])}, and a {saved} was saved", _BY_HAND)
        if path not in modules and parent in modules and next(modules[parent].children(), None) is None:
            _misfit(parent, f"it has no parts, and one with a {saved} was saved", _BY_HAND)


def _swap(path: str, old: nn.Module | None, swap: Record, places: Places) -> None:
    if old is None:
        _misfit(path, "the model has no such layer")
    if places.now(old) is not old or (isinstance(old, nn.Identity) and not swap["keeps"]):
        return
    if class_name(old) != swap["was"] or not dict(old.named_children()).keys() >= set(swap["keeps"]):
        _misfit(path, f"it is a {class_name(old)}, and a {swap['was']} was removed")
    places.swap(old, remains_of(old, swap["keeps"], swap.get("others")), keeps=swap["keeps"])


def _reshape(path: str, module: nn.Module, layer: Record, tied: set[Tensor]) -> None:
    for name, shape in layer.get("added", {}).items():
        if name not in (own := tensors_of(module)):
            setattr(module, name, nn.Parameter(own["weight"].new_zeros(shape), own["weight"].requires_grad))
    for name, cuts in layer.get("cuts", {}).items():
        if (tensor := tensors_of(module).get(name)) is None:
            _misfit(path, f"it has no `{name}`")
        for cut in () if tensor in tied else (Cut(**each) for each in cuts):
            if list(tensor.shape) != cut.shape:
                _misfit(path, f"its `{name}` has the shape {list(tensor.shape)}, and had {cut.shape}")
            give_data(tensor, cut(tensor).contiguous())
        tied.add(tensor)
    for name, (first, last) in layer.get("sizes", {}).items():
        size: Any = vars(module).get(name)
        if (list(size) if isinstance(size, tuple) else size) != first:
            _misfit(path, f"its `{name}` is {size}, and was {first}")
        resize(module, name, tuple(last) if isinstance(last, list) else last)
    for kind in ("added", "cuts"):
        note(module, kind, layer.get(kind, {}))


def _fitted(model: nn.Module, saved: dict[str, Tensor], gaps: Gaps) -> dict[str, Tensor]:
    """The saved weights under each of the model's keys."""
    own = model.state_dict(keep_vars=True)
    names = {key: closed(key, gaps) or key for key in own}
    found = {id(own[key]): saved[name] for key, name in names.items() if name in saved}
    for key in sorted(saved.keys() - names.values()):
        _misfit(key.rpartition(".")[0], f"the model has no `{key}`", f"Check the model. {_OWN_CODE}")
    state = {key: saved.get(names[key], found.get(id(tensor))) for key, tensor in own.items()}
    for key, value in state.items():
        path, _, name = key.rpartition(".")
        if value is None:
            _misfit(path, f"its `{name}` was not saved")
        if not nn.parameter.is_lazy(own[key]) and value.shape != own[key].shape:
            _misfit(path, f"its `{name}` has the shape {list(own[key].shape)}, and {list(value.shape)} was saved")
        if own[key].is_meta:
            _misfit(path, f"its `{name}` is on the meta device", "Build the model on a real one.")
        own[key] = value
    return own  # It also holds the modules' versions, which some need to load.
