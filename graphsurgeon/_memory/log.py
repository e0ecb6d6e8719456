"""What one training step does to memory, with no tensors: all that the simulator and the planner know."""

from dataclasses import dataclass, field
from typing import Any

from graphsurgeon._errors import Source

# The kinds of events, each with what follows it in the tuple. Contents and slots go by their numbers.
RUN = 0  # A kernel.
FREE = 1  # Contents that the user's code lets go of.
SAVE = 2  # A slot, and its contents.
USE = 3  # A slot that an autograd node reads.
DONE = 4  # That node ends.
RELEASE = 5  # A slot that dies.
EXIT = 6  # The call returns.
GRADIENTS = 7  # The bytes of all gradients and temporaries at some moment of backward, and the kernel it belongs to.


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
    workspace: int = 0
    own_bytes: int = 0  # What its recipe takes.
    copies: dict[int, int] = field(default_factory=dict)  # The sizes of the weights that its recipe has to copy.


@dataclass
class Log:
    """The kernels and events of a step."""

    kernels: list[LoggedKernel] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    events: list[tuple[Any, ...]] = field(default_factory=list)
    pinned: set[int] = field(default_factory=set)  # Contents that cannot be dropped.
    backward_flops: int = 0
