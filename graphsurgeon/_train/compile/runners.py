"""The ways to run a kernel graph: as generated Python, or with its kernels fused by Inductor."""

from functools import cached_property

from torch import Tensor, fx

from graphsurgeon._base import _torch
from graphsurgeon._base.patching import collector_paused
from graphsurgeon._graphs.kernels.buffers import Buffers
from graphsurgeon._graphs.kernels.graph import KernelGraph
from graphsurgeon._graphs.kernels.sizes.symbols import Values
from graphsurgeon._graphs.kernels.to_fx import to_fx


class Runner:
    """Runs a kernel graph as generated Python. A call takes the inputs in a list, and empties it."""

    def __init__(self, graph: KernelGraph) -> None:
        self.graph = graph

    @cached_property
    def module(self) -> fx.GraphModule:
        with collector_paused():
            return to_fx(self.graph, tuned=True)

    @cached_property
    def _gives_aliases(self) -> bool:
        """If not, no view has to share its base's count of writes, and small kernels run a tenth quicker."""
        roots = list(map(Buffers(self.graph).root, {*self.graph.inputs, *self.graph.outputs}))
        return len(set(roots)) < len(roots)

    def __call__(self, tensors: list[Tensor], sizes: Values = ()) -> list[Tensor]:
        forward = self.module.forward
        with _torch.bare_kernels(self._gives_aliases):
            return forward(tensors, sizes)
