"""Foretells from the shapes of a call's arguments how much larger than in the survey each kernel's results will be."""

import numpy as np

Shapes = tuple[int, ...]  # All sizes of all arguments.

_MOST_SEEN = 64
_REACH = 12  # How many times further than the calls seen so far it dares to look.
_SLACK = 1.005  # A length less one is nearly a power of the length.


class Growth:
    """It fits each kernel's size as a product of powers of the arguments' sizes. The call itself checks the answer."""

    def __init__(self, shapes: Shapes, kernels: int) -> None:
        self._origin, self._seen = np.log(np.maximum(1, shapes)), {shapes: np.ones(kernels)}

    def learn(self, shapes: Shapes, growth: np.ndarray) -> None:
        """Where sizes hang on the data, it keeps the largest."""
        old = self._seen.get(shapes)
        if old is None and len(self._seen) >= _MOST_SEEN:
            del self._seen[list(self._seen)[_MOST_SEEN // 2]]
        self._seen[shapes] = growth if old is None else np.maximum(old, growth)

    def _steps(self, shapes: Shapes | list[Shapes]) -> np.ndarray:
        return np.log(np.maximum(1, shapes)) - self._origin

    def foretell(self, shapes: Shapes) -> np.ndarray | None:
        """None if the calls so far do not tell, as when the batch size changes for the first time."""
        if shapes in self._seen:
            return self._seen[shapes]
        steps, step = self._steps(list(self._seen)), self._steps(shapes)
        inverse = np.linalg.pinv(steps, 1e-9)
        mix = step @ inverse
        if abs(mix @ steps - step).max() > 1e-6 or mix @ mix > _REACH**2:
            return None
        seen = np.log(np.maximum(1e-9, list(self._seen.values())))
        powers = inverse @ seen
        growth = np.exp(step @ powers + (seen - steps @ powers).max(0))
        return growth * np.where(abs(powers - powers.round()).max(0) > 1e-6, _SLACK, 1 + 1e-9)

    def guess(self, shapes: Shapes) -> np.ndarray:
        """As if every result grew with the batch and the length, however many arguments have them."""
        factor = np.exp(np.unique(self._steps(shapes).round(9)).sum()) * (1 + 1e-8)
        return factor * next(iter(self._seen.values()))
