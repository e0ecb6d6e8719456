"""One call of a change's function, kept to tell whether a later call gives the same."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from graphsurgeon._base import _torch, tree
from graphsurgeon._base.equality import difference, same_contents
from graphsurgeon._base.tree import Tree


@contextmanager
def _unwatched() -> Iterator[None]:
    with _torch.no_function_modes(), _torch.no_dispatch_modes(), torch.no_grad():
        yield


class Application:
    """What the function took and gave, by reference: the runs on either side hold these tensors anyway."""

    def __init__(self, taken: list[Tensor], given: Tree) -> None:
        self.taken = taken
        self.template, self.given = tree.flatten(given)
        with _torch.no_function_modes():
            self._taken_versions, self._given_versions = _torch.versions(taken), _torch.versions(self.given)

    def took(self, tensors: list[Tensor]) -> bool:
        """Whether it is known to have taken these very values."""
        with _unwatched():
            if len(tensors) != len(self.taken) or _torch.versions(self.taken) != self._taken_versions:
                return False
            pairs = zip(tensors, self.taken, strict=True)
            return all(a is b or (_torch.is_dense(a) and _torch.is_dense(b) and same_contents(a, b)) for a, b in pairs)

    def has_result(self) -> bool:
        """Whether nothing has written to it since."""
        with _unwatched():
            return _torch.versions(self.given) == self._given_versions

    def gave_other_than(self, result: Tree) -> bool:
        """Of a tensor that was written since, all that is known is that it no longer holds what was given."""
        tensors = tree.flatten(result)[1]
        with _unwatched():
            return len(tensors) != len(self.given) or any(
                difference(new, old, None, None)
                if _torch.version(old) == version
                else _torch.storage_id(new) == _torch.storage_id(old)
                for new, old, version in zip(tensors, self.given, self._given_versions, strict=True)
            )
