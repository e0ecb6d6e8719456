"""What one training step does to memory, with no tensors: all that the simulator and the planner know."""

from dataclasses import dataclass, field
from typing import Any

from graphsurgeon._base.errors import Source

# The kinds of events, each with what follows it in the tuple. Contents and slots go by their numbers.
RUN = 0  # A kernel.
FREE = 1  # Contents that the user's code lets go of.
SAVE = 2  # A slot, and its contents.
USE = 3  # A slot that an autograd node reads.
DONE = 4  # That node ends.
RELEASE = 5  # A slot that dies.
EXIT = 6  # The call returns.
GRADIENTS = 7  # A moment of backward: its place in `Log.gradients`, and the kernel that it belongs to.

# Bytes, and the element counts of tensors. At other sizes the bytes grow as the fastest of those tensors does.
Term = tuple[int, tuple[int, ...]]
FIXED = 0  # In place of a count: a tensor that keeps its size.


@dataclass
class LoggedKernel:
    """One kernel of the forward call."""

    op: int
    name: str
    module: str
    source: Source
    inputs: list[int]  # Without what existed before the call.
    outputs: list[int]  # First those that overwrite inputs.
    writes: list[int]  # The positions of those inputs.
    can_repeat: bool
    flops: int = 0
    moved: int = 0  # Bytes read and written.
    seconds: float = 0.0  # What running it again takes.
    elements: int = 0  # Of all its results.
    counts: tuple[int, ...] = ()  # The element counts of its large tensors.
    in_function: bool = False  # In a custom Function's forward.
    section: int = 0  # How many landmarks the call had passed.
    workspace: int = 0
    own_bytes: int = 0  # What its recipe takes.
    copies: dict[int, Term] = field(default_factory=dict)  # The weights and inputs that its recipe has to copy.


@dataclass
class Log:
    """The kernels and events of a step."""

    kernels: list[LoggedKernel] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    events: list[tuple[Any, ...]] = field(default_factory=list)
    pinned: set[int] = field(default_factory=set)  # Contents that cannot be dropped.
    backward_flops: int = 0
    counts: dict[int, int] = field(default_factory=dict)  # The elements of fresh contents.
    weights: set[int] = field(default_factory=set)  # The element counts of the parameters.
    gradients: list[list[Term]] = field(default_factory=list)  # With temporaries, and without those that leaves keep.
    leaves: list[tuple[int, Term]] = field(default_factory=list)  # Each one's gradient, and the moment it comes at.
    extras: list[int] = field(default_factory=list)  # Results beside the loss, which the caller may keep or let go.
    # For the moments that are a custom Function's: its name, and the bytes of the gradients that it gives.
    functions: dict[int, tuple[str, int]] = field(default_factory=dict)

    def has_inner_gradients(self) -> bool:
        return next(event[0] for event in self.events if event[0] in (USE, EXIT)) == USE


def large_counts(counts: list[int]) -> tuple[int, ...]:
    most = max(counts, default=0)
    return tuple(sorted({count for count in counts if 16 * count >= most})) or (FIXED,)
