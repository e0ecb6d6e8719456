"""What each pass took out of a step, by the user's lines."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

from graphsurgeon._base.errors import Source
from graphsurgeon._base.tables import scaled
from graphsurgeon._graphs.kernels.cost import rough_seconds
from graphsurgeon._graphs.kernels.graph import CHECK, SUM, KernelGraph, Step
from graphsurgeon._graphs.kernels.passes.sums import expand_sums
from graphsurgeon._graphs.tape.tape import Node
from graphsurgeon._train.compile.watcher import Phase
from graphsurgeon._train.forward.kernel_history import CHEAPER

_AUTOGRAD = 4e-6  # What eager PyTorch spends on a kernel's history.
_FEWER_FLOPS, _QUICKER = 0.01, 0.05  # The least shares that are worth compiling for.

REPEATS = "merged {count} of the {phase} at {source} into earlier equal ones"
DEAD = "removed {count} of the {phase} at {source}: nothing uses the result"
LINEAR = "merged {count} of the {phase} at {source} into a parallel backward pass"
SCALED = "replaced {count} of the {phase} at {source} by scaling rows of an inner gradient"


@dataclass
class Work:
    """What some kernels cost together."""

    kernels: int = 0
    products: int = 0  # The kernels that have FLOPs.
    flops: int = 0
    seconds: float = 0

    def add(self, other: "Work") -> None:
        self.kernels += other.kernels
        self.products += other.products
        self.flops += other.flops
        self.seconds += other.seconds

    def __str__(self) -> str:
        return _count(self.kernels, "kernel") + f" and {scaled(self.flops, 'FLOP')}" * bool(self.flops)


def work_of(step: Step) -> Work:
    """Sums are left out: merging backward passes only moves them."""
    if step.is_free or step.name in (SUM, CHECK):
        return Work()
    size = sum([int(value.size) * value.dtype.itemsize for value in (*step.inputs, *step.outputs)])
    return Work(1, bool(step.flops), step.flops, rough_seconds(size, step.flops))


def total(works: Iterable[Work]) -> Work:
    found = Work()
    for work in works:
        found.add(work)
    return found


class Account:
    """A step's work before and after the passes, with a line of the report for each saving."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self.before = self.after = steps
        self.lines: list[str] = []
        self.refused: list[str] = []
        self.carried: set[Source] = set()  # The lines whose gradients are in forward mode.
        self._works: dict[tuple[object, ...], Work] = {}  # By name and outputs, which a step's successors keep.
        self._left = self._by_line(steps)
        self.eager = total(self._left.values())

    @property
    def compiled(self) -> Work:
        return total(self._left.values())

    def note(self, says: str | None, steps: Sequence[Step]) -> None:
        """Only `steps` are left. Each of the user's lines that lost kernels gets a line that `says` so."""
        old, new = self._left, self._by_line(steps)
        self.after, self._left = steps, new
        for (source, phase), work in old.items():
            left = new.get((source, phase), Work())
            kernels = work.products - left.products if says is SCALED else work.kernels - left.kernels
            if says is not None and kernels > 0:
                flops = f" ({scaled(work.flops - left.flops, 'FLOP')})" if work.flops > left.flops else ""
                count = _count(kernels, "kernel") + flops
                self.lines.append(says.format(count=count, phase=phase.value, source=source))

    def replace(self, eager: Sequence[Step], carried: Sequence[Source], terms: int) -> None:
        """These were not eager's steps, but those that carry the derivatives at some lines forward, in `terms`."""
        self.before, self.eager, self.carried = eager, total(self._by_line(eager).values()), set(carried)
        self.lines = [
            *(f"carried {_count(n, 'inner gradient')} at {at} in forward mode" for at, n in Counter(carried).items()),
            f"with {_count(terms, 'term')} beside the value, the step takes {self.compiled}, not {self.eager}",
        ]

    def stay_reverse(self, reasons: dict[Node, str]) -> None:
        """One line for each reason, unless that is only the price."""
        places: dict[str, dict[str, None]] = defaultdict(dict)
        for node, reason in reasons.items():
            places[reason][str(node.source)] = None
        places.pop(CHEAPER, None)
        self.refused += [f"keeps the gradient at {', '.join(at)} in reverse mode: {why}" for why, at in places.items()]

    @cached_property
    def prices(self) -> tuple[float, float]:
        """The seconds of eager's kernels and of the finished step's. Sums count here, since products absorb some."""
        return self._price(self.before), self._price(expand_sums(KernelGraph(list(self.after))).steps)

    @property
    def saves(self) -> float:
        return self.prices[0] - self.prices[1] + _AUTOGRAD * self.eager.kernels

    def pays(self) -> bool:
        """A saving within the error of the prices, as in a GAN's gradient penalty, may turn out a loss."""
        eager, compiled = self.prices
        return self.compiled.flops < (1 - _FEWER_FLOPS) * self.eager.flops or compiled < (1 - _QUICKER) * eager

    def _price(self, steps: Sequence[Step]) -> float:
        sums = [(len(step.inputs) - 1, step.out) for step in steps if step.name == SUM]
        adding = sum([count * rough_seconds(3 * int(out.size) * out.dtype.itemsize, 0) for count, out in sums])
        return adding + sum([self._work(step).seconds for step in steps])

    def _work(self, step: Step) -> Work:
        key = step.name, *step.outputs
        return self._works.get(key) or self._works.setdefault(key, work_of(step))

    def _by_line(self, steps: Sequence[Step]) -> dict[tuple[Source, Phase], Work]:
        found: dict[tuple[Source, Phase], Work] = defaultdict(Work)
        for step in steps:
            if step.origin is not None:
                found[step.origin.node.source, step.origin.phase].add(self._work(step))
        return found


def _count(count: int, thing: str) -> str:
    return f"{count} {thing}{'s' * (count != 1)}"
