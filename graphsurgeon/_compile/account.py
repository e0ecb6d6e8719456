"""What each pass took out of a step, by the user's lines."""

from collections.abc import Sequence
from dataclasses import dataclass

from graphsurgeon._base.tables import scaled
from graphsurgeon._kernels.graph import CHECK, SUM, Step

# A rough machine, which only has to tell a saving from none: seconds for a launch, a byte and a FLOP.
_LAUNCH, _BYTE, _FLOP = 2e-6, 1e-10, 1e-11
_WORTH_IT = 0.001
_DEEDS = {
    "repeats": "merged {count} of the {phase} at {source} into earlier equal ones",
    "dead": "removed {count} of the {phase} at {source}: nothing uses them",
    "linear": "merged {count} of the {phase} at {source} into a parallel backward pass",
}


@dataclass
class Work:
    kernels: int = 0
    flops: int = 0
    seconds: float = 0

    def add(self, step: Step) -> None:
        """Sums are left out: merging backward passes only moves them."""
        if not (step.is_free or step.name in (SUM, CHECK)):
            size = sum(value.size * value.dtype.itemsize for value in (*step.inputs, *step.outputs))
            self.kernels += 1
            self.flops += step.flops
            self.seconds += _LAUNCH + size * _BYTE + step.flops * _FLOP


def work_of(steps: Sequence[Step]) -> Work:
    work = Work()
    for step in steps:
        work.add(step)
    return work


class Account:
    def __init__(self, steps: Sequence[Step]) -> None:
        self.before = self.after = steps
        self.lines: list[str] = []

    def note(self, deed: str, steps: Sequence[Step]) -> None:
        old, new = _by_line(self.after), _by_line(steps)
        self.after = steps
        for (source, phase), work in old.items():
            left = new.get((source, phase), Work())
            if (kernels := work.kernels - left.kernels) > 0:
                flops = f" ({scaled(work.flops - left.flops, 'FLOP')})" if work.flops > left.flops else ""
                count = f"{kernels} kernel{'s' * (kernels > 1)}{flops}"
                self.lines.append(_DEEDS[deed].format(count=count, phase=phase, source=source))

    @property
    def pays(self) -> bool:
        before, after = work_of(self.before), work_of(self.after)
        return after.flops < before.flops or after.seconds < (1 - _WORTH_IT) * before.seconds


def _by_line(steps: Sequence[Step]) -> dict[tuple[str, str], Work]:
    found: dict[tuple[str, str], Work] = {}
    for step in steps:
        if step.origin is not None:
            found.setdefault((str(step.origin.node.source), step.origin.phase.value), Work()).add(step)
    return found
