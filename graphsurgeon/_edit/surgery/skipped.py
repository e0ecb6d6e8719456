"""What stands in for a removed block that gave a tuple."""

from typing import Any

from graphsurgeon._base.tree import Tree
from graphsurgeon._edit.edits.layers import Removed, first_input


class Skipped(Removed):
    """Gives its first input, and then for each of `others` the argument at that position or keyword, or None."""

    def __init__(self, others: list[int | str | None]) -> None:
        super().__init__()
        self.others = others

    def forward(self, *args: Any, **kwargs: Any) -> Tree:
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        return first_input(*args, **kwargs), *map(given.get, self.others)
