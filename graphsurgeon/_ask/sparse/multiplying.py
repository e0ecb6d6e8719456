"""Make the user's call once, and multiply by its Jacobian through the autograd graph that it leaves."""

import warnings
from collections.abc import Callable
from typing import TypeGuard

import torch
from torch import Tensor

from graphsurgeon._ask.sparse.coloring import Coloring
from graphsurgeon._ask.sparse.pattern import Pullback
from graphsurgeon._ask.sparse.reach import require_room
from graphsurgeon._ask.sparse.varying import Varying
from graphsurgeon._base import _torch, tree
from graphsurgeon._base.tracing import local
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.autograd.history import nodes_behind
from graphsurgeon._graphs.autograd.pulling import pulled, uneven_seed
from graphsurgeon._graphs.kernels.lowering import Lowering

_ELEMENTS_AT_ONCE = 2**25  # Of the largest tensor in a batched pass.


class Products:
    """`compute` makes the call, given a copy of `point` and the tensor to differentiate by. Grad mode must be on."""

    def __init__(self, compute: Callable[[Tensor, Tensor], Tensor], point: Tensor, others: Tree, tracks: bool) -> None:
        is_tracked = tracks and point.requires_grad
        # A tensor of its own, since the call may also reach `point` by another name.
        self.source = point.clone() if is_tracked else point.detach().clone().requires_grad_()
        given = [self.source, *(each for each in tree.flatten(others)[1] if each.is_floating_point())]
        outer, local.keeps_values = local.keeps_values, True
        try:
            with Varying(given) as varying:
                self.output = output = compute(self.source.clone(), self.source)
        finally:
            local.keeps_values = outer
        self._create_graph = is_tracked or (tracks and (varying.met_weights or any(t.requires_grad for t in given[1:])))
        # One backward pass shows the pattern. Its seed is random, so that its result can check the entries as well.
        self._seed = uneven_seed(output)
        self._lowering = lowering = Lowering()
        lowering.opens = {}  # The pass is the user's own, so it runs the kernels that eager would.
        seed = lowering.source(self._seed)
        with lowering:
            self._product = pulled(output, self.source, self._seed.clone())
        result = lowering.value_of(self._product)
        free = [value for value in lowering.strangers if value.tensor() in varying]
        self.pullback = Pullback(lowering.graph, free, seed, result)
        self._largest = max(1, *(value.size for value in self.pullback.numbers))

    def release(self) -> None:
        self._lowering.graph.release()

    def has_custom_backward(self) -> bool:
        nodes = nodes_behind([self.output.grad_fn])
        return any(isinstance(node, torch.autograd.function.BackwardCFunction) for node in nodes)

    def entries(self, coloring: Coloring, batched: bool) -> Tensor:
        output, source = self.output, self.source
        if coloring.mode == "forward":  # The backward pass is linear in its seed, so its own backward is the tangent.
            source = self._seed.clone().requires_grad_()
            output = pulled(self.output, self.source, source, True)
        require_room(coloring.size * source.numel() // 8)  # These have no indices.

        def product(seed: Tensor) -> Tensor:
            return pulled(output, source, seed, self._create_graph).reshape(-1)

        colors, found = coloring.colors.to(output.device), []
        at_once = max(1, _ELEMENTS_AT_ONCE // self._largest) if batched else 1
        for chosen in torch.arange(coloring.size, device=output.device).split(at_once):
            seeds = (colors == chosen[:, None]).to(output.dtype).reshape(len(chosen), *output.shape)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "There is a performance drop")  # Where vmap has to loop.
                found.append(torch.func.vmap(product)(seeds) if batched else product(seeds[0])[None])
        products = torch.cat(found).reshape(-1)
        return products[coloring.places.to(products.device)].to(self.source.device, self.source.dtype)

    def confirms(self, indices: Tensor, entries: Tensor, strictly: bool) -> bool:
        """Whether the seed times these entries gives what the backward pass gave, but for rounding."""
        with torch.no_grad():
            wide = torch.float32 if entries.device.type == "mps" else torch.float64
            expected = self._product.reshape(-1).to(wide)
            terms = entries.to(wide) * self._seed.reshape(-1).to(entries.device, wide)[indices[0]]
            found, scale = (torch.zeros_like(expected).index_add_(0, indices[1], t) for t in (terms, terms.abs()))
            dtypes = {value.dtype for value in self.pullback.numbers if value.dtype.is_floating_point}
            eps = max(torch.finfo(dtype).eps for dtype in dtypes)
            tolerance = min(32 * eps, eps**0.5) if strictly else eps**0.5
            # Terms that cancel inside the pass leave an error that their column's own size does not show.
            scale += scale.nan_to_num(0, 0, 0).mean()
            is_close = (found - expected).abs() <= tolerance * scale
            return bool((is_close | ~expected.isfinite()).all())


def is_real(value: object) -> TypeGuard[Tensor]:
    return isinstance(value, Tensor) and value.is_floating_point() and _torch.is_dense(value)
