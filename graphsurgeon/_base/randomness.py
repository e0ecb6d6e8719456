"""Random generators: saving their states and putting them back."""

import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphsurgeon._base import _torch


class DeviceGenerator(NamedTuple):
    """A device's default generator, behind the interface of `torch.Generator`."""

    device: torch.device

    def get_state(self) -> Tensor:
        return torch.get_device_module(self.device).get_rng_state(self.device)

    def set_state(self, state: Tensor) -> None:
        torch.get_device_module(self.device).set_rng_state(state, self.device)


Generator = torch.Generator | DeviceGenerator


def default_generator(device: torch.device) -> Generator:
    if device.type in ("cpu", "meta"):
        return torch.default_generator
    if device.index is None:
        device = torch.device(device.type, torch.accelerator.current_device_index())
    return DeviceGenerator(device)


def _generators_in_use() -> list[Generator]:
    generators: list[Generator] = [torch.default_generator]
    accelerator = torch.accelerator.current_accelerator()
    if accelerator is not None:
        backend = torch.get_device_module(accelerator)
        if getattr(backend, "is_initialized", backend.is_available)():
            devices = (torch.device(accelerator.type, i) for i in range(backend.device_count()))
            generators += map(DeviceGenerator, devices)
    return generators


class Draw(NamedTuple):
    """One kernel's use of a generator."""

    generator: Generator
    before: Tensor
    after: Tensor
    is_private: bool = False  # Whether it also has a state of its own, so that no one can repeat it.


def take_back(draws: Iterable[Draw]) -> None:
    """Undo these draws, except from a generator that another thread has used since: it would get its numbers twice.

    A generator may have gone back to an earlier state between them, as it does after a recording within the call.
    """
    reached: dict[Generator, list[Tensor]] = {}
    shared: set[Generator] = set()

    def is_own(generator: Generator, state: Tensor) -> bool:
        return generator not in shared and any(same_state(state, each) for each in reversed(reached[generator]))

    for draw in draws:
        states = reached.setdefault(draw.generator, [draw.before])
        if not is_own(draw.generator, draw.before):
            shared.add(draw.generator)
        states.append(draw.after)
    for generator, states in reached.items():
        if is_own(generator, generator.get_state()):
            generator.set_state(states[0])


def same_state(a: Tensor, b: Tensor) -> bool:
    with _torch.no_dispatch_modes():
        return torch.equal(a, b)


class RandomState:
    """The state, at one moment, of PyTorch's, Python's and NumPy's global generators, and of `others`."""

    def __init__(self, others: Iterable[Generator] = ()) -> None:
        self.states = {generator: generator.get_state() for generator in (*_generators_in_use(), *others)}
        self._python = random.getstate()
        self._numpy: Any = np.random.get_state()

    def host_has_drawn(self) -> bool:
        """Whether Python's or NumPy's generator has moved since."""
        return random.getstate() != self._python or self._numpy_has_drawn()

    def _numpy_has_drawn(self) -> bool:
        if not isinstance(self._numpy, tuple):
            return False
        now: Any = np.random.get_state()
        return now[2:] != self._numpy[2:] or now[1].tobytes() != self._numpy[1].tobytes()

    def restore(self) -> None:
        for generator, state in self.states.items():
            generator.set_state(state)
        random.setstate(self._python)
        np.random.set_state(self._numpy)

    @contextmanager
    def replayed(self) -> Iterator[None]:
        """Go back to this state for a block, and then return to the present one."""
        present = RandomState(self.states)
        self.restore()
        try:
            yield
        finally:
            present.restore()
