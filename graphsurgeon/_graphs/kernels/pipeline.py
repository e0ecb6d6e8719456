"""The passes of a package, in order. Kernel graphs and tapes each have a pipeline."""

import importlib
import pkgutil
from collections.abc import Callable
from enum import IntEnum
from functools import cached_property
from typing import Generic, NamedTuple, TypeVar

Graph = TypeVar("Graph")
Function = TypeVar("Function", bound=Callable[..., object])


class Pass(NamedTuple, Generic[Graph]):
    """A function from a graph to a graph, and when it runs."""

    run: Callable[[Graph], Graph]
    stage: IntEnum
    says: str | None  # The report's line for what it saves, unless it writes its own.


class Pipeline(Generic[Graph]):
    """Finds the passes in a package's files. They run by stage, then by file name, then from the top of the file."""

    def __init__(self, package: str) -> None:
        self._package = package
        self._added: list[Pass[Graph]] = []

    def add(self, stage: IntEnum, says: str | None = None) -> Callable[[Function], Function]:
        """A decorator, which leaves the function as it is."""

        def register(function: Function) -> Function:
            self._added.append(Pass(function, stage, says))  # type: ignore[arg-type]
            return function

        return register

    def at(self, *stages: IntEnum) -> list[Pass[Graph]]:
        return [each for each in self._ordered if each.stage in stages]

    @cached_property
    def _ordered(self) -> list[Pass[Graph]]:
        for file in pkgutil.iter_modules(importlib.import_module(self._package).__path__):
            importlib.import_module(f"{self._package}.{file.name}")
        return sorted(self._added, key=lambda each: (each.stage, each.run.__module__))
