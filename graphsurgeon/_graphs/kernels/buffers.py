"""Which values of a graph share memory when it runs, and whose memory a step may write its result to."""

from graphsurgeon._graphs.kernels.graph import ASSUMED, RESHAPES, KernelGraph, Step, Value

_WHOLE_VIEWS = RESHAPES | {"t", "transpose", "permute"}


class Buffers:
    """Groups a graph's values by the memory that they share, and knows the last step to read each group."""

    def __init__(self, graph: KernelGraph) -> None:
        self._roots: dict[Value, Value] = {}
        self._whole: set[Value] = set()  # The values that show each element of a step's own buffer once.
        self._last_reader: dict[Value, Step | None] = {}  # By root. None for one that has to stay as it is.
        kept = list(graph.outputs)
        for step in graph.steps:
            self._last_reader.update(dict.fromkeys(map(self.root, step.inputs), step))
            if step.name == ASSUMED or (step.facts is not None and step.facts.view):
                source = step.inputs[0]
                self._roots.update(dict.fromkeys(step.outputs, self.root(source)))
                if step.name in _WHOLE_VIEWS and source in self._whole:
                    self._whole.update(step.outputs)
            elif step.facts is not None and any(_is_borrowed(value, step) for value in step.outputs):
                kept += [*step.inputs, *step.outputs]
            elif step.facts is None or not step.facts.custom:
                self._whole.update(value for value in step.outputs if 0 not in (value.strides or ()))
        self._last_reader.update(dict.fromkeys(map(self.root, kept)))

    def root(self, value: Value) -> Value:
        """The value that `value` may be a view of, or itself."""
        return self._roots.get(value, value)

    def is_spare(self, value: Value, step: Step) -> bool:
        """Whether `step` is the last to read this memory, and reads it under no other name."""
        root = self.root(value)
        return (
            value in self._whole
            and self._last_reader.get(root) is step
            and all([other is value or self.root(other) is not root for other in step.inputs])
        )


def _is_borrowed(value: Value, step: Step) -> bool:
    """Whether the kernel returned older memory, although its schema does not say so."""
    is_recorded = value.step is not None and value.step.facts is step.facts
    return is_recorded and value.parent is None and value.memory.root is not value
