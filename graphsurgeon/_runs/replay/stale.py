"""Noticing that a tensor which a run relied on is no longer what it was."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch import Tensor, nn

from graphsurgeon._base import _torch, tree
from graphsurgeon._base._torch.module_tables import tables_of
from graphsurgeon._base.seals import MOVED, WRITTEN, Seal, verify
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.tape.names import reachable
from graphsurgeon._runs.capture.record import Recording
from graphsurgeon._runs.replay.settings import Contents, Settings, contents_of

_EVENTS = (WRITTEN, MOVED, "frozen or unfrozen")


class Watch:
    """Labelled tensors as they are now, and the settings of the modules that hold them."""

    def __init__(self, tensors: dict[Any, Tensor], settings: Settings | None = None) -> None:
        self._labels, self._tensors, self._settings = list(tensors), list(tensors.values()), settings
        self._stamps = _stamps(self._tensors)
        self.seal = Seal().add(self._tensors)

    def problem(self, is_verified: bool = False) -> tuple[Any, str] | None:
        """The label of something that has changed, and what happened to it."""
        if self.seal.is_suspect:
            if not is_verified:
                verify([(self.seal, None)])
            for label, tensor in zip(self._labels, self._tensors, strict=True) if self.seal.is_broken else ():
                if (what := self.seal.happened_to(tensor)) is not None:
                    return label, what
        if (stamps := _stamps(self._tensors)) != self._stamps:
            for what, now, then in zip(_EVENTS, stamps, self._stamps, strict=True):
                if now != then:
                    return next(label for label, a, b in zip(self._labels, now, then, strict=True) if a != b), what
        return None if self._settings is None else self._settings.problem()


def _stamps(tensors: list[Tensor]) -> tuple[list[Any], ...]:
    return _torch.versions(tensors), _torch.storage_ids(tensors), [tensor.requires_grad for tensor in tensors]


class BeforeCall:
    """What can be told only before a call: which tensors have no alias yet, and what the modules' containers hold."""

    def __init__(self, fn: Callable[..., Tree], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        given = [("", value) for value in (fn, *args, *kwargs.values()) if value is fn or isinstance(value, nn.Module)]
        found = [value for _, value in reachable(given)]
        modules = _with_descendants(value for value in found if isinstance(value, nn.Module))
        found += [value for module in modules for table in tables_of(module)[:2] for value in table.values()]
        found += [value for module in modules for value in vars(module).values() if type(value) is Tensor]
        tensors = [value for value in found if isinstance(value, Tensor)] + tree.flatten((args, kwargs))[1]
        self._seal = Seal().vouch_for(tensors)
        self.contents: Contents = contents_of(modules)


def _with_descendants(roots: Iterable[nn.Module]) -> list[nn.Module]:
    found, stack = {}, list(roots)
    while stack:
        if (module := stack.pop()) is not None and id(module) not in found:
            found[id(module)] = module
            stack += tables_of(module)[2].values()
    return list(found.values())


def watch_externals(recording: Recording, before: BeforeCall | None) -> Watch:
    """Watch, by slot, the externals that a rerun would read, and by name the modules that took part."""
    tape, state = recording.tape, recording.state
    written = {tape.storages[slot] for node in tape.nodes for slot in node.writes}
    # The run has copies of what the call wrote.
    tensors: dict[Any, Tensor] = {
        slot: tensor
        for slot, tensor in state.externals.items()
        if recording.values[slot] is tensor or tape.storages[slot] not in written
    }
    used = {*map(id, state.externals.values()), *[id(node.module) for node in tape.nodes]}
    parts = [
        each.module
        for each in state.modules
        if id(each.module) in used or not used.isdisjoint(map(id, (*each.parameters.values(), *each.buffers.values())))
    ]
    # A module may read the settings of a child that it never calls, as attention does those of its dropout.
    inside, on_the_way = set(map(id, _with_descendants(parts))), set(map(id, parts))
    settings = Settings(set(map(id, tensors.values())))
    for each in reversed(state.modules):  # Children come before their parents.
        path = tape.names.path(each.module)
        if id(each.module) in inside:
            on_the_way.add(id(each.module))
            settings.add_module(path, each, {} if before is None else before.contents)
        elif children := {key: child for key, child in each.children.items() if id(child) in on_the_way}:
            on_the_way.add(id(each.module))
            settings.add_entries(path, tables_of(each.module)[2], children)
    return Watch(tensors, settings)
