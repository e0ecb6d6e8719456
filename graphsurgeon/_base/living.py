"""Finding the objects that hold a model or its weights. Nothing leads from those to their holders."""

import gc
from collections.abc import Callable
from typing import Any


def living(is_wanted: Callable[[type], bool]) -> list[Any]:
    """Every object in this process whose class is wanted."""
    objects = gc.get_objects()
    wanted = set(filter(is_wanted, set(map(type, objects))))
    return [each for each in objects if type(each) in wanted] if wanted else []
