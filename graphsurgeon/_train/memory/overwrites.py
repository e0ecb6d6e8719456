"""Refusing to recompute from memory that has been written since the call, whether autograd counted that or not."""

import functools
from collections.abc import Callable

from torch import Tensor, UntypedStorage

from graphsurgeon._base import _torch
from graphsurgeon._base._torch.memory import key_of
from graphsurgeon._base.errors import GraphSurgeonError, Source, user_line
from graphsurgeon._base.seals import WRITTEN, Seal, Span, verify
from graphsurgeon._graphs.autograd.naming import describe_tensor


class WriteGuard:
    """For one call: a seal on the weights, inputs and kept values that its recipes read."""

    def __init__(self) -> None:
        self._seal, self._source = Seal(), user_line()
        self._verified_in: int | None = None  # A backward pass.
        self.forget = self._seal.forget

    def add(self, spans: list[Span]) -> None:
        with _torch.no_function_modes():
            self._seal.add_spans(spans)

    def checker(self, watch: Tensor, storage: UntypedStorage) -> Callable[[], None]:
        """A function that raises if the storage has been written. `watch` shares its count of writes."""
        return functools.partial(self._check, watch, _torch.version(watch), key_of(storage))

    def _check(self, watch: Tensor, version: int, key: int) -> None:
        seal = self._seal
        if _torch.version(watch) != version:
            raise _error(watch, self._source, "modified by an inplace operation")
        if seal.is_suspect:
            # One read serves a whole pass, unless a hook hands the memory out again.
            if seal.has_escaped(key) and (self._verified_in != _torch.running_pass() or key in seal.unverified):
                is_again = self._verified_in == _torch.running_pass()
                verify([(seal, set(seal.unverified) if is_again else None)])
                self._verified_in = _torch.running_pass()
            if (what := seal.happened_in(key)) is not None:
                raise _error(watch, self._source, "written through `.data` or NumPy" if what == WRITTEN else what)


def _error(watch: Tensor, source: Source, what: str) -> GraphSurgeonError:
    return GraphSurgeonError(
        f"gs.checkpoint has to recompute from {describe_tensor(watch)}, which has been {what} since the call at "
        f"{source}. Write to it after backward."
    )
