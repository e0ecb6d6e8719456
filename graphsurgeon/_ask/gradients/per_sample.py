"""`per_sample_grads`: its arguments, and the backward pass that gives the pieces."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from graphsurgeon._ask.gradients.forward import Forward
from graphsurgeon._ask.gradients.pieces import Outer, Piece, Routed, Stacked, merged
from graphsurgeon._ask.gradients.sample_grads import ByName, PerSampleGrads
from graphsurgeon._ask.gradients.shared_uses import Walk
from graphsurgeon._ask.gradients.taps import saveable
from graphsurgeon._base import _torch, tree
from graphsurgeon._base._torch import AutogradNode
from graphsurgeon._base._torch.grad_nodes import unpack_saved
from graphsurgeon._base._torch.module_tables import tables_of
from graphsurgeon._base.errors import GraphSurgeonError, require_call, require_count, warn_fallback
from graphsurgeon._base.modes import plain_kernels
from graphsurgeon._base.tracing import outside_any_trace
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.tape.grammar import fits, is_pattern, unknown
from graphsurgeon._graphs.tape.names import ModuleNames, names_in, parameter_name

Params = nn.Module | Mapping[str, Tensor] | Iterable[Tensor | str | tuple[str, Tensor]] | Tensor | str
BatchDim = int | Sequence[int | None] | dict[Any, int | None] | None


def per_sample_grads(
    fn: Callable[..., Any],
    args: Tree,
    kwargs: Mapping[str, Any] | None = None,
    *,
    params: Params | None = None,
    batch_dim: BatchDim = 0,
    chunk_size: int | None = None,
) -> PerSampleGrads:
    """The gradient of each sample's loss, from one batched forward and one backward. `.grad` is left alone.

    Args:
        fn: A module, or any callable, that gives a tensor of shape (N,): one loss for each sample.
        args: A tuple of arguments, or one tensor.
        kwargs: Keyword arguments.
        params: A module, a dict from names to tensors, or a list of tensors, names or patterns such as
            "*.mlp.*". By default, all trainable parameters that `fn` reaches.
        batch_dim: The dimension of the arguments that holds the samples. A tuple, or a dict by position or name, gives
            one for each argument, with None for one that all samples share.
        chunk_size: How many samples' gradients `norms`, `gram` and the general path build at once.

    Example:
        >>> weight = torch.nn.Parameter(torch.ones(2))
        >>> gs.per_sample_grads(lambda x: (x * weight).sum(1), torch.eye(2) * 3, params=[weight]).matrix().tolist()
        [[3.0, 0.0], [0.0, 3.0]]
    """
    args, kwargs = require_call("gs.per_sample_grads", fn, args, kwargs)
    if chunk_size is not None:
        require_count(chunk_size=chunk_size)
    names = names_in(fn, args, kwargs)
    choose = partial(
        _parameters, names, None if params is None else _named(params, names), tree.flatten((args, kwargs))[1]
    )
    with outside_any_trace("calls gs.per_sample_grads"), torch.inference_mode(False), torch.enable_grad():
        args, kwargs = saveable((args, kwargs))
        forward = Forward(fn, args, kwargs, names, _batched(fn, args, kwargs, batch_dim), choose)
        try:
            if forward.plan.doubt is not None and len(forward.losses) > 1:
                warn_fallback(
                    f"gs.per_sample_grads cannot follow samples through {forward.plan.doubt}, so what comes before it "
                    "takes a backward pass for each sample, and is not checked for mixing them."
                )
            return PerSampleGrads(forward.losses, forward.parameters, _pieces(forward), chunk_size)
        except BaseException:
            forward.undo()
            raise


def _batched(
    fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], batch_dim: BatchDim
) -> list[tuple[Tensor, int]]:
    dims: Any = dict(enumerate(batch_dim)) if isinstance(batch_dim, (tuple, list)) else batch_dim
    given = [(i, parameter_name(fn, i) if isinstance(dims, dict) else "", value) for i, value in enumerate(args)]
    found = []
    for position, name, value in (*given, *((None, name, value) for name, value in kwargs.items())):
        dim: Any = dims.get(position, dims.get(name, 0)) if isinstance(dims, dict) else dims
        if type(dim) not in (int, type(None)):
            raise GraphSurgeonError(f"`batch_dim` takes a dimension or None for each argument, and got {dim!r}.")
        tensors = [] if dim is None else tree.flatten(value)[1]
        found += [(t, dim) for t in tensors if t.ndim and not isinstance(t, nn.Parameter)]
    fitting = [(tensor, dim) for tensor, dim in found if -tensor.ndim <= dim < tensor.ndim]
    if found and not fitting:
        raise GraphSurgeonError(f"`batch_dim` is {found[0][1]}, and no argument has that dimension.")
    return fitting


def _all_parameters(names: ModuleNames) -> dict[str, Tensor]:
    tensors = (p for module in names.modules.values() for p in tables_of(module)[0].values() if p is not None)
    return {names.tensors[id(tensor)]: tensor for tensor in tensors}


def _named(params: Params, names: ModuleNames) -> dict[str, Tensor]:
    if isinstance(params, nn.Module):
        params = {name: p for name, p in params.named_parameters() if p.requires_grad}
    if not isinstance(params, (Iterable, Tensor)):
        raise GraphSurgeonError(f"`params` takes a module, a dict or a list of tensors or names, and got {params!r}.")
    known, found = ByName(_all_parameters(names)), dict[str, Tensor]()
    items = params.items() if isinstance(params, Mapping) else [params] if isinstance(params, (str, Tensor)) else params
    for position, item in enumerate(items):
        if isinstance(item, str) and is_pattern(item):
            matches = {name: p for name, p in known.items() if fits(name, item) and p.requires_grad}
            found.update(matches or unknown(item, known, "trainable parameter"))
            continue
        if isinstance(item, str):
            item = item, known[item]
        if not isinstance(item, Tensor) and not (isinstance(item, tuple) and len(item) == 2):
            raise GraphSurgeonError(f"`params` takes tensors or their names, and got a {type(item).__name__}.")
        name, tensor = (names.tensors.get(id(item), str(position)), item) if isinstance(item, Tensor) else item
        if not (isinstance(tensor, Tensor) and tensor.requires_grad and tensor.is_leaf):
            raise GraphSurgeonError(f"`{name}` is not a leaf tensor that requires grad. Take it out of `params=`.")
        found[name] = tensor
    return found


def _parameters(
    names: ModuleNames, chosen: dict[str, Tensor] | None, arguments: list[Tensor], walk: Walk
) -> dict[str, Tensor]:
    if chosen is None:
        chosen = {name: tensor for name, tensor in _all_parameters(names).items() if tensor.requires_grad}
        known = set(map(id, chosen.values())) | {id(t) for t in arguments if not isinstance(t, nn.Parameter)}
        for leaf in walk.leaves.values():
            if id(leaf) not in known and (isinstance(leaf, nn.Parameter) or id(leaf) in names.tensors):
                chosen[names.tensors.get(id(leaf), f"parameter{len(chosen)}")] = leaf
    for name in (name for name, tensor in chosen.items() if _torch.has_gradient_hooks(tensor)):
        raise GraphSurgeonError(
            f"`{name}` has a gradient hook, which gs.per_sample_grads would bypass. Remove it for this call and apply "
            "it to the result, or mask the weight in the forward pass."
        )
    return chosen


def _pieces(forward: Forward) -> dict[tuple[Any, int], list[Piece]]:
    """Run the backward pass. Gives the pieces that flow into each shared edge."""
    walk, losses = forward.walk, forward.losses
    if forward.plan.root_is_shared:
        return {(losses.grad_fn, losses.output_nr): [Stacked(torch.eye(len(losses)).to(losses.detach()))]}
    uses = forward.plan.uses
    edges = [GradientEdge(walk.nodes[u.index], i) for u in uses for i, own in enumerate(u.owners) if own is not None]
    found = iter(torch.autograd.grad(losses, edges, torch.ones_like(losses), True, allow_unused=True) if edges else ())
    pieces = defaultdict(list)
    with plain_kernels():
        for use in uses:
            node, grads = walk.nodes[use.index], [None if owners is None else next(found) for owners in use.owners]
            for position in use.shapes if any(grad is not None for grad in grads) else ():
                edge, piece = _folded(node.next_functions[position], use.piece(node, position, grads))
                pieces[edge].append(piece)
        return {edge: merged(each) for edge, each in pieces.items()}


def _swaps_last_two(node: AutogradNode) -> bool:
    """Of three dimensions. A negative one is saved without its sign."""
    dims = (unpack_saved(node, name) for name in ("dim0", "dim1"))
    return {dim - 2**64 + 3 if dim >= 2**63 else dim % 3 for dim in dims} == {1, 2}


def _folded(edge: tuple[Any, int], piece: Piece) -> tuple[tuple[Any, int], Piece]:
    """Move a piece past transposes and casts, so that the uses of one weight meet."""
    while True:
        kind = type(edge[0]).__name__
        if kind == "TBackward0" and isinstance(piece, Outer) and piece.size is None:
            piece = Outer(piece.right, piece.left)
        elif kind == "TransposeBackward0" and isinstance(piece, Routed) and _swaps_last_two(edge[0]):
            piece = Routed([Outer(part.right, part.left) for part in piece.parts])
        elif kind != "ToCopyBackward0" or not hasattr(edge[0].next_functions[0][0], "variable"):
            return edge, piece
        edge = edge[0].next_functions[0]
