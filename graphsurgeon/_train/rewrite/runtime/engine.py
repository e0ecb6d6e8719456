"""What serves the calls of a rewritten module, and its report."""

import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, fx, nn

from graphsurgeon._base.errors import warn_fallback
from graphsurgeon._base.savings import Report, Total, first_rows
from graphsurgeon._base.tables import Table
from graphsurgeon._base.tree import Tree
from graphsurgeon._edit.portable import portable


@dataclass(eq=False, repr=False)
class RewriteReport(Report):
    """What a rewrite did for the latest call."""

    changed: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)  # Each with its reason.
    fallback: str | None = None  # Why the original code ran instead of a graph.
    graphs: list[fx.GraphModule] = field(default_factory=list)
    served_by: str = "original"  # Or "graph", "rows" or "plan".
    plain_flops: int = 0  # Of a compiled step or of a forward pass on shared rows. Other rewrites do not count them.
    flops: int = 0
    # For pictures: the original call's graph, and whether `graphs` were made from the same recording.
    _original: Callable[[], tuple[fx.Graph, bool]] | None = None
    _skipped: fx.Graph | None = None  # Of a `back`: the graph of its `front`.
    _account: Any = None  # Of a compiled step: its work before and after.

    def _title(self) -> str:
        if self.served_by != "original":
            return "The latest call ran rewritten"
        return "The latest call ran your code" + ", with edits" * bool(self.changed)

    def _totals(self) -> list[Total]:
        return [Total("FLOPs of a step", self.plain_flops, self.flops)]

    def _details(self) -> list[Table]:
        lists = {"changed": self.changed, "refused": self.refused}
        return [first_rows(name.title(), (), [[line] for line in lines], name) for name, lines in lists.items()]


class _Unused(RewriteReport):
    def _title(self) -> str:
        return "No call has been made yet"


class Engine:
    """It runs the user's code at every call. Subclasses change what the tensors do meanwhile."""

    name = ""
    stored: tuple[str, ...] = ()  # The attributes that copies and pickles keep, besides `fn`.
    stands_in = True  # Whether the module takes `fn`'s arguments, and stands for all of it.
    serves_methods = False  # Whether it also serves the calls of `fn` that `fn`'s own methods make.
    changes_graph = False  # Otherwise `plain` gives the same result.
    yields_to_dynamo = False  # Whether `torch.compile` does better with `plain`.

    def __init__(self, fn: Callable[..., Tree]) -> None:
        self.fn = fn
        self._start()

    def _start(self) -> None:
        self.report: RewriteReport = _Unused()
        self._warned: set[str] = set()
        self._lock = threading.RLock()

    def __getstate__(self) -> dict[str, Any]:
        return {name: portable(value) for name, value in vars(self).items() if name in ("fn", *self.stored)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._start()

    def __call__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        raise NotImplementedError

    def plain(self, *args: Any, **kwargs: Any) -> Tree:
        """The call without a graph."""
        return self.fn(*args, **kwargs)

    def method(self, bound: Callable[..., Tree]) -> Callable[..., Tree]:
        """What a method of the original is on the rewritten module."""
        return bound

    def handed_out(self, value: Tree, by: str) -> Tree:
        """A method of the original gave `value`."""
        return value

    def removed(self) -> Collection[nn.Module]:
        """The original's modules that no longer run."""
        return ()

    def convert(self, convert: Callable[[Tensor], Tensor]) -> None:
        """The module is moving to another device or dtype."""

    def _fall_back(self, reason: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tree:
        self._note_fallback(reason)
        return self.plain(*args, **kwargs)

    def _note_fallback(self, reason: str) -> None:
        self.report = RewriteReport(fallback=reason)
        self._warn_once(f"{self.name} calls the original instead: {reason}.")

    def _warn_once(self, message: str) -> None:
        if message not in self._warned:
            warn_fallback(message)
            self._warned.add(message)
