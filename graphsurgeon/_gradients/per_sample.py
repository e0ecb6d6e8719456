"""`per_sample_grads` and its result."""

import itertools
import warnings
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import GradientEdge

from graphsurgeon import _torch
from graphsurgeon._base import tree
from graphsurgeon._base.tracing import outside_any_trace
from graphsurgeon._errors import GraphSurgeonError, require_call, require_count, warn_fallback
from graphsurgeon._gradients.forward import Forward
from graphsurgeon._gradients.pieces import Outer, Piece, Stacked, merged, widened
from graphsurgeon._gradients.plan import Walk
from graphsurgeon._gradients.taps import saveable
from graphsurgeon._graph.names import ModuleNames, names_in, parameter_name
from graphsurgeon._graph.sites import unknown

_CHUNK_ELEMENTS = 2**23
_NORM_ERROR = 2e-5  # The most that cancellation may add, relative to a squared norm.


def per_sample_grads(
    fn: Any,
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    *,
    params: Any = None,
    batch_dim: Any = 0,
    chunk_size: int | None = None,
) -> "PerSampleGrads":
    """The gradient of each sample's loss, from one batched forward and one backward. `.grad` is left alone.

    Args:
        fn: A module, or any callable, that gives a tensor of shape (N,): one loss for each sample.
        args: A tuple of arguments, or one tensor.
        kwargs: Keyword arguments.
        params: A module, a dict from names to tensors, or a list of tensors or names. By default, all trainable
            parameters that `fn` reaches.
        batch_dim: The dimension of the arguments that holds the samples. A tuple, or a dict by position or name, gives
            one for each argument, with None for one that all samples share.
        chunk_size: How many samples' gradients `norms` and the general path build at once.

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


def _batched(fn: Any, args: tuple[Any, ...], kwargs: dict[str, Any], batch_dim: Any) -> list[tuple[Tensor, int]]:
    dims = dict(enumerate(batch_dim)) if isinstance(batch_dim, (tuple, list)) else batch_dim
    given = [(i, parameter_name(fn, i) if isinstance(dims, dict) else "", value) for i, value in enumerate(args)]
    found = []
    for position, name, value in (*given, *((None, name, value) for name, value in kwargs.items())):
        dim: Any = dims.get(position, dims.get(name, 0)) if isinstance(dims, dict) else dims
        if type(dim) not in (int, type(None)):
            raise GraphSurgeonError(f"`batch_dim` takes a dimension or None for each argument, and got {dim!r}.")
        tensors = [] if dim is None else tree.flatten(value)[1]
        found += [(t, dim) for t in tensors if -t.ndim <= dim < t.ndim and not isinstance(t, nn.Parameter)]
    return found


def _all_parameters(names: ModuleNames) -> dict[str, Tensor]:
    tensors = (p for module in names.modules.values() for p in _torch.tables(module)[0].values() if p is not None)
    return {names.tensors[id(tensor)]: tensor for tensor in tensors}


def _named(params: Any, names: ModuleNames) -> dict[str, Tensor]:
    if isinstance(params, nn.Module):
        params = {name: p for name, p in params.named_parameters() if p.requires_grad}
    known, found = ByName(_all_parameters(names)), {}
    items = params.items() if isinstance(params, Mapping) else [params] if isinstance(params, (str, Tensor)) else params
    for position, item in enumerate(items):
        if isinstance(item, str):
            item = item, known[item]
        name, tensor = (names.tensors.get(id(item), str(position)), item) if isinstance(item, Tensor) else item
        if not (isinstance(tensor, Tensor) and tensor.requires_grad and tensor.is_leaf):
            raise GraphSurgeonError(f"`{name}` is not a leaf tensor that requires grad. Take it out of `params=`.")
        found[name] = tensor
    return found


def _parameters(names: ModuleNames, chosen: Any, arguments: list[Tensor], walk: Walk) -> dict[str, Tensor]:
    if chosen is None:
        chosen = {name: tensor for name, tensor in _all_parameters(names).items() if tensor.requires_grad}
        known = set(map(id, chosen.values())) | {id(t) for t in arguments if not isinstance(t, nn.Parameter)}
        for leaf in walk.leaves().values():
            if id(leaf) not in known and (isinstance(leaf, nn.Parameter) or id(leaf) in names.tensors):
                chosen[names.tensors.get(id(leaf), f"parameter{len(chosen)}")] = leaf
    if {id(leaf) for leaf in walk.leaves().values()}.isdisjoint(map(id, chosen.values())):
        raise GraphSurgeonError("The losses depend on none of the parameters. Name those that they use in `params=`.")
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
    with torch.no_grad(), torch.autocast(losses.device.type, enabled=False):
        for use in uses:
            grads = [None if owners is None else next(found) for owners in use.owners]
            for position in use.shapes if any(grad is not None for grad in grads) else ():
                edge, piece = _folded(
                    walk.edges[use.index][position], use.piece(walk.nodes[use.index], position, grads)
                )
                pieces[edge].append(piece)
        return {edge: merged(each) for edge, each in pieces.items()}


def _folded(edge: tuple[Any, int], piece: Piece) -> tuple[tuple[Any, int], Piece]:
    """Move a piece past transposes and casts, so that the uses of one weight meet."""
    while True:
        kind = type(edge[0]).__name__
        if kind == "TBackward0" and isinstance(piece, Outer) and piece.size is None:
            piece = Outer(piece.right, piece.left)
        elif kind != "ToCopyBackward0" or not hasattr(edge[0].next_functions[0][0], "variable"):
            return edge, piece
        edge = edge[0].next_functions[0]


class ByName(dict[str, Any]):
    """A name may leave out its start, such as the variable that holds the model, if that leaves one match."""

    def __missing__(self, name: Any) -> Any:
        matches = [key for key in self if key.endswith(f".{name}") and key.count(".") == str(name).count(".") + 1]
        return self[matches[0]] if len(matches) == 1 else unknown(str(name), self, "parameter")


class PerSampleGrads(Mapping[str, Tensor]):
    """What `gs.per_sample_grads` gives. `g[name]` is a parameter's gradients, of shape (N, *parameter.shape).

    Everything comes from the one forward pass, and is computed when it is asked for. Ask before changing the weights.

    Attributes:
        losses: The samples' losses, without history.
    """

    def __init__(
        self, losses: Tensor, parameters: dict[str, Tensor], pieces: dict[Any, list[Piece]], chunk_size: int | None
    ) -> None:
        self.losses, self._parameters, self._chunk_size = losses.detach(), ByName(parameters), chunk_size
        # On torch 2.11 a custom Function's node lives only as long as the graph above it.
        self._graph = losses if any(isinstance(node, _torch.BackwardCFunction) for node, _ in pieces) else None
        self._direct = {id(node.variable): each for (node, _), each in pieces.items() if hasattr(node, "variable")}
        self._inner = {GradientEdge(*edge): each for edge, each in pieces.items() if not hasattr(edge[0], "variable")}
        # For each inner edge, such as that of a masked weight, the ids of the leaves below it.
        self._below = {edge: {id(leaf) for leaf in Walk(edge.node).leaves().values()} for edge in self._inner}

    def __iter__(self) -> Iterator[str]:
        return iter(self._parameters)

    def __len__(self) -> int:
        return len(self._parameters)

    def __contains__(self, name: object) -> bool:
        return name in self._parameters

    def __repr__(self) -> str:
        return f"PerSampleGrads({len(self.losses)} samples, {len(self)} parameters)"

    def __getitem__(self, name: str | Tensor) -> Tensor:
        parameter = name if isinstance(name, Tensor) else self._parameters[name]
        if not any(parameter is known for known in self._parameters.values()):
            raise GraphSurgeonError("This tensor is not among the parameters. Add it to `params=`.")
        return self._samples([parameter], slice(None))[0]

    def _samples(self, parameters: list[Tensor], rows: slice) -> list[Tensor]:
        pieces = self._direct.get(id(parameters[0]), [])
        if len(parameters) == len(pieces) == 1 and not (
            isinstance(pieces[0], Stacked) or self._edges_above(parameters)
        ):
            with self._computing():
                return [pieces[0].samples(rows).to(parameters[0])]
        results = [parameter.new_empty(len(self.losses[rows]), *parameter.shape) for parameter in parameters]
        self._fill(parameters, results, rows)
        return results

    def matrix(self) -> Tensor:
        """The (N, M) matrix of all gradients. Its columns are the flattened parameters, in this mapping's order."""
        parameters = list(self._parameters.values())
        dtype = reduce(torch.promote_types, (parameter.dtype for parameter in parameters))
        sizes = [parameter.numel() for parameter in parameters]
        result = parameters[0].new_empty(len(self.losses), sum(sizes), dtype=dtype)
        parts = [part.view(len(part), *p.shape) for part, p in zip(result.split(sizes, 1), parameters, strict=True)]
        self._fill(parameters, parts, slice(None))
        return result

    def norms(self) -> Tensor:
        """The norm of each sample's whole gradient, of shape (N,)."""
        factored, pulled, others = (list[Tensor]() for _ in range(3))
        for parameter in {id(p): p for p in self._parameters.values()}.values():
            pieces = self._direct.get(id(parameter), [])
            length = sum(piece.right.shape[1] if isinstance(piece, Outer) else parameter.numel() for piece in pieces)
            # Inner products of rows take fewer steps than the gradient itself when there are few rows.
            is_short = 0 < length * max(1, sum(parameter.shape)) < parameter.numel()
            (pulled if self._edges_above([parameter]) else factored if is_short else others).append(parameter)
        with self._computing():
            exact, (rough, size) = (
                self._squares([pulled, *([each] for each in others)], slice(None)),
                self._by_rows(factored),
            )
            # Where the rows' gradients nearly cancel, as in a Siamese loss, their products are mostly rounding.
            for sample in (size * torch.finfo(size.dtype).eps > _NORM_ERROR * (exact + rough)).nonzero()[:, 0].tolist():
                rough[sample] = self._squares([[each] for each in factored], slice(sample, sample + 1))[sample]
            return (exact + rough).clamp_min(0).sqrt()

    def _squares(self, groups: list[list[Tensor]], within: slice) -> Tensor:
        """The squared norms, from the gradients. Those of a group are built together."""
        total = widened(torch.zeros_like(self.losses))
        for group in filter(None, groups):
            for rows in self._chunks(sum(parameter.numel() for parameter in group), within):
                for part in self._samples(group, rows):
                    total[rows] += widened(part).reshape(len(part), -1).norm(dim=1).square().to(total)
        return total

    def _by_rows(self, parameters: list[Tensor]) -> Tensor:
        total = widened(self.losses.new_zeros(2, len(self.losses)))
        for parameter in parameters:
            pieces: list[Any] = self._direct[id(parameter)]
            for rows in self._chunks(sum(piece.right.shape[1] for piece in pieces) ** 2):
                for a, b in itertools.product(pieces, pieces):
                    total[:, rows] += a.inner(b, rows).to(total)
        return total

    def weighted_sum(self, weights: Tensor) -> dict[str, Tensor]:
        """For each parameter by name, the sum over samples of `weights[i]` times the sample's gradient."""
        weights = torch.as_tensor(weights, device=self.losses.device).detach()
        if weights.shape != self.losses.shape:
            raise GraphSurgeonError(
                f"The weights need shape {tuple(self.losses.shape)}, and have {tuple(weights.shape)}."
            )
        parameters = list(self._parameters.values())
        with self._computing():
            edges = self._edges_above(parameters)
            grads = [sum(piece.weighted(weights) for piece in self._inner[edge]) for edge in edges]
            pulled = self._pull(edges, parameters, grads) if edges else [None] * len(parameters)
            result = ByName()
            for (name, parameter), extra in zip(self._parameters.items(), pulled, strict=True):
                parts = [piece.weighted(weights) for piece in self._direct.get(id(parameter), ())]
                first, *rest = [*parts, *([] if extra is None else [extra])] or [torch.zeros_like(parameter)]
                result[name] = sum(rest, first).to(parameter).contiguous()
        return result

    @contextmanager
    def _computing(self) -> Iterator[None]:
        try:
            with torch.no_grad(), torch.autocast(self.losses.device.type, enabled=False):
                yield
        except RuntimeError as error:
            if "inplace operation" not in str(error) or isinstance(error, GraphSurgeonError):
                raise
            raise GraphSurgeonError(
                "A weight or input was written since gs.per_sample_grads ran. Ask for gradients before the update."
            ) from error

    def _chunks(self, each: int, within: slice = slice(None)) -> list[slice]:
        size, rows = self._chunk_size or max(1, _CHUNK_ELEMENTS // max(1, each)), range(len(self.losses))[within]
        return [slice(start, min(start + size, rows.stop)) for start in rows[::size]]

    def _edges_above(self, parameters: list[Tensor]) -> list[GradientEdge]:
        return [edge for edge, below in self._below.items() if not below.isdisjoint(map(id, parameters))]

    def _pull(self, edges: list[GradientEdge], parameters: list[Tensor], grads: Any) -> tuple[Any, ...]:
        return torch.autograd.grad(edges, parameters, grads, retain_graph=True, allow_unused=True)

    def _fill(self, parameters: list[Tensor], outs: list[Tensor], rows: slice) -> None:
        """Write the gradients of some samples into `outs`."""
        with self._computing():
            for parameter, out in zip(parameters, outs, strict=True):
                pieces = self._direct.get(id(parameter), [])
                first = pieces[0] if pieces else None
                if isinstance(first, Outer) and (first.right.dtype, first.right.device) == (out.dtype, out.device):
                    first.samples(rows, out)
                else:
                    out.zero_() if first is None else out.copy_(first.samples(rows))
                for piece in pieces[1:]:
                    out += piece.samples(rows).to(out.device)
            if edges := self._edges_above(parameters):
                below = set().union(*(self._below[edge] for edge in edges))
                reached = [(p, out) for p, out in zip(parameters, outs, strict=True) if id(p) in below]
                self._add_pulled(edges, [p for p, _ in reached], [out for _, out in reached], rows)

    def _add_pulled(self, edges: list[GradientEdge], parameters: list[Tensor], outs: list[Tensor], rows: slice) -> None:
        def pull(*grads: Tensor) -> list[Tensor]:
            found = zip(self._pull(edges, parameters, grads), parameters, strict=True)
            return [torch.zeros_like(parameter) if grad is None else grad.to_dense() for grad, parameter in found]

        sizes = [torch.Size(_torch.output_shape(edge.node, edge.output_nr)).numel() for edge in edges]
        for chunk in self._chunks(sum(sizes) + sum(parameter.numel() for parameter in parameters), rows):
            grads: list[Any] = [sum(piece.samples(chunk) for piece in self._inner[edge]) for edge in edges]
            try:
                with warnings.catch_warnings(action="ignore"):  # It warns where it has to loop.
                    found = torch.vmap(pull)(*grads)
            except RuntimeError:  # Some backward functions cannot be batched.
                found = [torch.stack(parts) for parts in zip(*map(pull, *grads), strict=True)]
            start = chunk.start - (rows.start or 0)
            for out, part in zip(outs, found, strict=True):
                out[start : start + len(part)] += part
