"""Contents of memory that can be made again. The runtime and the simulator share this, so they agree on lifetimes."""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

# What becomes of a kernel's result: it is kept; it is dropped, made again once and held; or made again at every use.
KEEP, HOLD, TEMP = range(3)


def gone() -> None:
    """A dead weak reference."""


class Contents:
    """What one storage holds between two writes. It lives as long as a saved tensor or a recipe needs it."""

    __slots__ = (
        *("__weakref__", "check", "data", "is_blank", "is_dirty", "is_read"),
        *("number", "recipe", "seen", "slots", "span", "state", "version"),
    )

    def __init__(self, data: Any, state: int = KEEP, recipe: "Recipe | None" = None) -> None:
        self.data: Any = data if recipe is None else None
        self.recipe, self.state = recipe, state
        self.seen: Callable[[], Any] = weakref.ref(data)  # While anything else holds them, they need no remaking.
        self.check: Callable[[], None] | None = None  # Raises if what is kept has been overwritten.
        self.slots: list[Callable[[], Any]] = []  # Weakly, the saved tensors that show these contents.
        self.is_dirty = False  # A later kernel has overwritten them.
        self.is_blank = False  # A factory made them, and code that we cannot see may fill them in.
        self.is_read = False  # By a recipe.
        self.span: range | None = None  # The bytes that recipes read.
        self.version = self.number = 0

    def at_hand(self) -> Any:
        return self.seen() if self.data is None else self.data

    def live_slots(self) -> list[Any]:
        return [slot for ref in self.slots if (slot := ref()) is not None]


class Recipe:
    """A kernel's call, with the contents that it reads and gives."""

    __slots__ = ("call", "index", "inputs", "order", "outputs")

    def __init__(self, call: Any, inputs: list[Contents], order: int, index: int) -> None:
        self.call, self.inputs, self.order = call, inputs, order
        self.index = index  # Of its kernel in the log, or -1.
        self.outputs: list[Callable[[], Contents | None]] = []


def hold(contents: Contents, data: Any) -> None:
    if contents.state == HOLD:
        contents.data, contents.recipe = data, None


def remake(targets: Sequence[Contents], made: Callable[[Contents, Any], None] | None) -> list[Any]:
    """The storages of `targets`. Each other result goes at its last use, unless `made` takes hold of it."""
    have, uses, todo = _needed(targets)
    private: set[int] = set()
    for order in sorted(todo):
        _follow(todo.pop(order), have, uses, private, made)
    return [have[target] for target in targets]


def _needed(targets: Sequence[Contents]) -> tuple[dict[Contents, Any], dict[Contents, int], dict[int, Recipe]]:
    have: dict[Contents, Any] = {}
    uses: dict[Contents, int] = {}
    todo: dict[int, Recipe] = {}
    stack = list(targets)
    while stack:
        contents = stack.pop()
        uses[contents] = uses.get(contents, 0) + 1
        if (data := contents.at_hand()) is not None:
            have[contents] = data
            if contents.check is not None:
                contents.check()
        elif (recipe := contents.recipe) is not None and recipe.order not in todo:
            todo[recipe.order] = recipe
            stack += recipe.inputs
    return have, uses, todo


def _follow(
    recipe: Recipe,
    have: dict[Contents, Any],
    uses: dict[Contents, int],
    private: set[int],
    made: Callable[[Contents, Any], None] | None,
) -> None:
    inputs = recipe.inputs
    given = [have[contents] for contents in inputs]
    for contents in inputs:
        uses[contents] -= 1
        if not uses[contents]:
            del uses[contents], have[contents]
    for position in recipe.call.writes:
        if inputs[position] in uses or id(inputs[position]) not in private:
            old, new = given[position], given[position].clone()
            given = [new if data is old else data for data in given]
    for ref, data in zip(recipe.outputs, recipe.call.run(given), strict=True):
        output = ref()
        if output is None or output.at_hand() is not None:
            continue
        if output in uses:
            have[output] = data
        if output.is_dirty:
            private.add(id(output))
        else:
            output.seen = weakref.ref(data)
            if made is not None:
                made(output, data)
