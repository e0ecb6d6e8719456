"""`benchmark`: two ways of computing one thing, compared fairly."""

import dataclasses
import inspect
import itertools
import math
import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch

from graphsurgeon._base import _torch, tree
from graphsurgeon._base._torch.backends import backend_flags
from graphsurgeon._base.clock import Clock
from graphsurgeon._base.equality import difference, rounding_of
from graphsurgeon._base.errors import GraphSurgeonError, require_tolerances
from graphsurgeon._base.interrupts import interruptible
from graphsurgeon._base.patching import compiler_paused
from graphsurgeon._base.randomness import RandomState
from graphsurgeon._base.tables import Table, Tabular, scaled
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.audit import Audit
from graphsurgeon._graphs.kernels.cost import count_flops
from graphsurgeon._train.memory.weighing import allocated_so_far

Work = Callable[[], Tree]
_Result = tuple[Tree, list[torch.Tensor]]  # A template and its tensors.
_MIN_ROUNDS = 7  # With fewer than six, no 95% interval for a median exists.
_MIN_SAMPLE = 1e-3  # Seconds. Quicker work is timed in batches.


@dataclasses.dataclass(repr=False)
class Benchmark(Tabular):
    """What `gs.benchmark` gives. Pairs are (baseline, candidate), and ratios are the first over the second."""

    speedup: float  # The median of the rounds' ratios.
    interval: tuple[float, float]  # A 95% confidence interval for that median.
    flop_ratio: float | None
    agree: bool | None  # None if there was nothing to compare.
    disagreement: str | None
    seconds: tuple[float, float]
    flops: tuple[int, int]
    peak_bytes: tuple[int | None, int | None]  # Above what was in use before the call.
    rounds: int
    device: str

    def to_dict(self) -> dict[str, Any]:
        """Plain values, fit for JSON."""
        return dataclasses.asdict(self)

    def _tables(self) -> list[Table]:
        measures = zip(("baseline", "candidate"), self.seconds, self.flops, self.peak_bytes, strict=True)
        rows = [[name, scaled(s, "s"), scaled(f), "" if b is None else scaled(b, "B")] for name, s, f, b in measures]
        verdict = {True: "The results agree.", None: "The results were not compared."}.get(self.agree)
        caption = (
            f"Speedup {self.speedup:.2f}x (95% interval {self.interval[0]:.2f} to {self.interval[1]:.2f}). "
            + ("" if self.flop_ratio is None else f"FLOP ratio {self.flop_ratio:.2f}x. ")
            + (verdict or f"THE RESULTS DISAGREE: {self.disagreement}.")
        )
        return [Table(f"{self.rounds} rounds on {self.device}", ("", ">Time", ">FLOPs", ">Peak memory"), rows, caption)]


def benchmark(
    baseline: Work,
    candidate: Work,
    *,
    seconds: float = 2.0,
    check: bool = True,
    rtol: float | None = None,
    atol: float | None = None,
    device: torch.device | str | int | None = None,
) -> Benchmark:
    """Check that two functions without arguments agree, time them in turns, and count their FLOPs and peak memory.

    Both are called many times, with whatever effects they have. Random state is left as it was.

    Args:
        baseline: The usual way.
        candidate: The way that should be faster.
        seconds: How long to spend timing. There are at least seven rounds.
        check: Compare the first results, from the same random state, and warn if they differ.
        rtol: The relative tolerance of that check, as in `rerun`.
        atol: Its absolute tolerance.
        device: Where the work runs. By default that is where the kernels of a first call ran.

    Example:
        >>> a = torch.ones(8, 8)
        >>> result = gs.benchmark(lambda: a @ a + a @ a, lambda: 2 * (a @ a), seconds=0.01)
        >>> result.agree, result.flop_ratio
        (True, 2.0)
    """
    if not all(map(_takes_nothing, (baseline, candidate))):
        raise GraphSurgeonError("Pass functions without arguments:  gs.benchmark(lambda: f(x), lambda: g(x)).")
    require_tolerances("gs.benchmark", rtol, atol)
    works, state = (baseline, candidate), RandomState()
    try:
        results = []
        for work in works:
            state.restore()
            template, tensors = tree.flatten(work())
            results.append((template, [tensor.detach().clone() for tensor in tensors]))
        agree, disagreement = _compare(results[0], results[1], rtol, atol) if check else (None, None)
        del results, tensors
        if disagreement is not None:
            warnings.warn(f"gs.benchmark: the results disagree: {disagreement}.", stacklevel=2)
        counts = [_count(work) for work in works]
        clock = Clock(torch.device(device or next((d for c in counts for d in c.devices if d.type != "cpu"), "cpu")))
        slow, fast = _race(works, clock, seconds)
        peaks = _peak_bytes(baseline, clock), _peak_bytes(candidate, clock)
    finally:
        state.restore()
    ratios = sorted(a / b for a, b in zip(slow, fast, strict=True))
    flops = count_flops(counts[0].costs), count_flops(counts[1].costs)
    return Benchmark(
        speedup=statistics.median(ratios),
        interval=_interval_of_median(ratios),
        flop_ratio=flops[0] / flops[1] if flops[1] else None,
        agree=agree,
        disagreement=disagreement,
        seconds=(statistics.median(slow), statistics.median(fast)),
        flops=flops,
        peak_bytes=peaks,
        rounds=len(ratios),
        device=str(clock.device or "cpu"),
    )


def _takes_nothing(work: Work) -> bool:
    try:
        inspect.signature(work.forward if isinstance(work, torch.nn.Module) else work).bind()
    except ValueError:  # A builtin that has no signature.
        return True
    except TypeError:
        return False
    return True


def _compare(
    expected: _Result, found: _Result, rtol: float | None, atol: float | None
) -> tuple[bool | None, str | None]:
    def leaves(template: Tree, tensors: list[torch.Tensor]) -> list[tuple[str, object]]:
        parts = [(where, tensors[p] if type(p) is tree.Ref else p) for where, p in tree.walk(template, "result")]
        return [(where, _as_tensor(part)) for where, part in parts if part is not None]

    old, new = leaves(*expected), leaves(*found)
    if len(old) != len(new):
        return False, f"the baseline gives {len(old)} values and the candidate {len(new)}"
    verdict = None
    for (where, a), (_, b) in zip(old, new, strict=True):
        if isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor):
            rounding = rounding_of(a.device, backend_flags(), ("matmul", "conv", "rnn"))
            precision = (rounding if b.dtype is torch.float32 else None) or (b.dtype if b.is_floating_point() else None)
            problem = difference(b.to(a.device), a, rtol, atol, precision)
        elif type(a) in tree.ATOMS or type(a) is not type(b):
            problem = None if type(a) is type(b) and a == b else "it is not the same value"
        else:
            continue
        if problem is not None:
            return False, f"in `{where}`, {problem}"
        verdict = True
    return verdict, None


def _as_tensor(value: object) -> object:
    """A Python float most likely came from a float32 tensor, and gets its tolerance."""
    is_array = hasattr(value, "__array__") and not isinstance(value, torch.Tensor)
    return torch.as_tensor(value) if is_array or isinstance(value, (float, complex)) else value


class _Counter(Audit):
    """Notes the cost of each kernel, and the devices that they run on."""

    def __init__(self) -> None:
        super().__init__()
        self.devices: set[torch.device] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = super().__torch_dispatch__(op, types, args, kwargs)
        self.written.clear()
        if isinstance(result, torch.Tensor):
            self.devices.add(result.device)
        return result


@interruptible
def _count(work: Work) -> _Counter:
    """From the kernels that really run. `FlopCounterMode` cannot follow `autograd.grad` to a leaf."""
    with compiler_paused(), _Counter() as counter:
        work()
    return counter


def _race(works: tuple[Work, Work], clock: Clock, seconds: float) -> tuple[list[float], list[float]]:
    def sample(work: Work, calls: int) -> float:
        clock.wait()
        start = clock.mark()
        for _ in range(calls):
            work()
        end = clock.mark()
        clock.wait()
        return max(clock.between(start, end), 1e-9) / calls

    calls = [math.ceil(_MIN_SAMPLE / sample(work, 1)) for work in works]
    times: tuple[list[float], list[float]] = ([], [])
    deadline = time.perf_counter() + seconds
    while len(times[0]) < _MIN_ROUNDS or time.perf_counter() < deadline:
        for which in (0, 1) if len(times[0]) % 2 else (1, 0):
            times[which].append(sample(works[which], calls[which]))
    return times


def _interval_of_median(ordered: list[float]) -> tuple[float, float]:
    """By order statistics, which assumes nothing about the noise."""
    count = len(ordered)
    low = max(0, math.floor((count - 1.96 * math.sqrt(count)) / 2) - 1)
    return ordered[low], ordered[-1 - low]


def _peak_bytes(work: Work, clock: Clock) -> int | None:
    if clock.device is None:
        changes = _torch.cpu_allocations(work)
        return None if changes is None else max(itertools.accumulate(changes, initial=0))
    clock.wait()
    if not allocated_so_far(clock.device):  # This allocator keeps no statistics.
        return None
    before = torch.accelerator.memory_allocated(clock.device)
    torch.accelerator.reset_peak_memory_stats(clock.device)
    work()
    clock.wait()
    return torch.accelerator.max_memory_allocated(clock.device) - before
