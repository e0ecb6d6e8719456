"""The result of `per_sample_grads`: gradients, norms and sums, each built from the pieces when it is asked for."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import GradientEdge

from graphsurgeon._ask.gradients.gram import add_products, is_rounding, matrices, squares_by_rows
from graphsurgeon._ask.gradients.pieces import CHUNK_ELEMENTS, AnyNode, Outer, Piece, Stacked, widened
from graphsurgeon._base import _torch
from graphsurgeon._base._torch.grad_nodes import output_shape
from graphsurgeon._base.equality import same_contents
from graphsurgeon._base.errors import GraphSurgeonError, user_line
from graphsurgeon._base.modes import plain_kernels
from graphsurgeon._graphs.autograd.history import leaves_behind
from graphsurgeon._graphs.tape.grammar import unknown

_BLOCK = 2**25  # Elements. `gram` builds a block of gradients again for each block that it meets, so they are larger.


def _written() -> GraphSurgeonError:
    return GraphSurgeonError(
        f"A weight or input was written since gs.per_sample_grads ran. Ask for the gradients at {user_line()} before "
        "the update."
    )


class ByName(dict[str, Any]):
    """A name may leave out its start, such as the variable that holds the model, if that leaves one match."""

    def __missing__(self, name: str) -> Any:
        matches = [key for key in self if key.endswith(f".{name}") and key.count(".") == str(name).count(".") + 1]
        return self[matches[0]] if len(matches) == 1 else unknown(str(name), self, "parameter")


class PerSampleGrads(Mapping[str, Tensor]):
    """What `gs.per_sample_grads` gives. `g[name]` is a parameter's gradients, of shape (N, *parameter.shape).

    Everything comes from the one forward pass, and is computed when it is asked for. If that needs a weight which has
    been written since, it raises.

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
        self._below = {edge: set(map(id, leaves_behind([edge.node]))) for edge in self._inner}
        # Autograd reads these again when gradients are asked for, and misses a fused optimizer's step or `.data`.
        late = [edge.node for edge in self._inner]
        late += [node for (node, _), each in pieces.items() if any(isinstance(piece, AnyNode) for piece in each)]
        self._read_late = [(leaf, leaf.detach().clone()) for leaf in leaves_behind(late) if _torch.is_dense(leaf)]
        self._is_computing = False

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
            exact = self._squares([pulled, *([each] for each in others)], slice(None))
            rough, size = self._by_rows(factored)
            for sample in is_rounding(exact + rough, size).nonzero()[:, 0].tolist():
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
                total[:, rows] += squares_by_rows(pieces, rows).to(total)
        return total

    def gram(self, other: "PerSampleGrads | None" = None) -> Tensor:
        """`matrix() @ other.matrix().T`, without building either: the inner product of each pair of gradients.

        `other` is by default this result. Another has to be for the same parameters, or for ones with the same names
        and shapes. The result is in float32 at least.
        """
        other = self if other is None else other
        pairs = self._paired(other)
        dtype = reduce(torch.promote_types, (each.dtype for pair in pairs for each in pair), torch.float32)
        total, pulled = self.losses.new_zeros(len(self.losses), len(other.losses), dtype=dtype), []
        with self._computing(), other._computing():
            for own, theirs in pairs:
                pieces = self._direct.get(id(own), []), other._direct.get(id(theirs), [])
                if self._edges_above([own]) or other._edges_above([theirs]):
                    pulled.append((own, theirs))
                elif (left := matrices(pieces[0])) and (right := left if other is self else matrices(pieces[1])):
                    for a, b in zip(left, right, strict=True):
                        add_products(total.real, a, b)
                elif all(pieces):
                    self._add_built(total, other, [(own, theirs)])
            if pulled:
                self._add_built(total, other, pulled)
        return (total + total.mH) / 2 if other is self else total

    def _paired(self, other: "PerSampleGrads") -> list[tuple[Tensor, Tensor]]:
        if not isinstance(other, PerSampleGrads):
            raise GraphSurgeonError(f"`gram` takes a result of gs.per_sample_grads, and got a {type(other).__name__}.")
        ours, theirs = ({id(p): p for p in each._parameters.values()} for each in (self, other))
        if ours.keys() == theirs.keys():
            return [(parameter, parameter) for parameter in ours.values()]
        shapes = [{name: tuple(p.shape) for name, p in each._parameters.items()} for each in (self, other)]
        for name in (name for name in shapes[0] | shapes[1] if shapes[0].get(name) != shapes[1].get(name)):
            first, second = (f"has shape {each[name]}" if name in each else "is missing" for each in shapes)
            raise GraphSurgeonError(
                f"`gram` needs the same parameters on both sides, and `{name}` {first} in this result and {second} in "
                "the other. Give both calls the same `params=`, or each its own module."
            )
        return [(parameter, other._parameters[name]) for name, parameter in self._parameters.items()]

    def _add_built(self, total: Tensor, other: "PerSampleGrads", pairs: list[tuple[Tensor, Tensor]]) -> None:
        """From the gradients of these parameters, which are built together for a block of samples at a time."""
        ours, theirs = (list(side) for side in zip(*pairs, strict=True))
        size = sum(parameter.numel() for parameter in ours)
        for rows in self._chunks(size, budget=_BLOCK):
            built = self._samples(ours, rows)
            for columns in other._chunks(size, budget=_BLOCK):
                if other is self and columns.start < rows.start:
                    total[rows, columns] = total[columns, rows].mH
                    continue
                others = built if other is self and columns == rows else other._samples(theirs, columns)
                for a, b in zip(built, others, strict=True):
                    total[rows, columns] += a.reshape(len(a), -1).to(total) @ b.reshape(len(b), -1).to(total).mH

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
            grads: list[Any] = [sum(piece.weighted(weights) for piece in self._inner[edge]) for edge in edges]
            pulled = self._pull(edges, parameters, grads) if edges else [None] * len(parameters)
            result = ByName()
            for (name, parameter), extra in zip(self._parameters.items(), pulled, strict=True):
                parts = [piece.weighted(weights) for piece in self._direct.get(id(parameter), ())]
                first, *rest = [*parts, *([] if extra is None else [extra])] or [torch.zeros_like(parameter)]
                result[name] = sum(rest, first).to(parameter).contiguous()
        return result

    @contextmanager
    def _computing(self) -> Iterator[None]:
        outer, self._is_computing = self._is_computing, True
        try:
            with plain_kernels():
                if not (outer or all(same_contents(leaf.detach(), copy) for leaf, copy in self._read_late)):
                    raise _written()
                yield
        except RuntimeError as error:
            if "inplace operation" not in str(error) or isinstance(error, GraphSurgeonError):
                raise
            raise _written() from error
        finally:
            self._is_computing = outer

    def _chunks(self, each: int, within: slice = slice(None), budget: int = CHUNK_ELEMENTS) -> list[slice]:
        size, rows = self._chunk_size or max(1, budget // max(1, each)), range(len(self.losses))[within]
        return [slice(start, min(start + size, rows.stop)) for start in rows[::size]]

    def _edges_above(self, parameters: list[Tensor]) -> list[GradientEdge]:
        return [edge for edge, below in self._below.items() if not below.isdisjoint(map(id, parameters))]

    def _pull(self, edges: list[GradientEdge], parameters: list[Tensor], grads: Sequence[Tensor]) -> tuple[Any, ...]:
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

        sizes = [torch.Size(output_shape(edge.node, edge.output_nr)).numel() for edge in edges]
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
