"""Playback: call an op again so that autograd builds native nodes, but hand back the recorded kernel results.

Autograd runs above this mode, so the new history is the one that eager PyTorch would build, at every order.
"""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from graphsurgeon._capture.kernels import Kernel, KernelTokens, facts_of, snapshot
from graphsurgeon._graph.cost import Cost, cost_of


class Playback(KernelTokens):
    def __init__(self, spent: list[Cost]) -> None:
        self._spent = spent
        self.runs_updates = False  # Whether running statistics have to be updated, because something reads them.

    def load(self, kernels: Sequence[Kernel], inputs: Sequence[Tensor], custom: bool, autocast: bool) -> None:
        self.begin(inputs, custom, autocast)
        self._kernels, self._next = kernels, 0
        self.missed = False

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        facts = facts_of(op)
        kwargs = kwargs or {}
        if facts.composite and self._decomposes(args):
            return self._decompose(op, args, kwargs)
        if facts.is_detach:
            return self._pass_on(op, args)
        if self._autocast and self._is_cached_cast(op, args):
            return op(*args, **kwargs)
        kernel = self._find((id(op), self._key(args), self._key(kwargs.values()) if kwargs else None))
        if kernel is not None and kernel.result is not None and not (facts.statistics and self.runs_updates):
            result = snapshot(kernel.result)
            if kernel.draw is not None:
                kernel.draw.generator.set_state(kernel.draw.after)
        else:
            result = op(*args, **kwargs)
            if kernel is None and facts.writes:
                self._next = len(self._kernels)  # Tokens no longer tell what a tensor holds.
            if facts.costly:
                self._spent.append(cost_of(op, args, kwargs, result))
            self.missed = self.missed or facts.costly or (kernel is None and not facts.free)
        self._name(result, None if kernel is None else kernel.first_token)
        return result

    def _find(self, key: tuple[Any, ...]) -> Kernel | None:
        """Kernels match by op and by the origin of their inputs: `requires_grad` and strides can change the sequence."""
        for position in range(self._next, len(self._kernels)):
            kernel = self._kernels[position]
            if kernel.key == key:
                self._next = position + 1
                return kernel
            if kernel.writes:
                break
        return None
