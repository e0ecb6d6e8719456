"""`grad`, `jacrev`, `jacfwd` and `hessian` of a sample under `torch.vmap`, as inner gradients of all samples at once.

Samples do not mix under `vmap`, so the gradient of their sum holds the gradient of each. The user's function runs
once, as it would, and `torch.func` itself still shapes the result.
"""

import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only, tree_unflatten

from graphsurgeon._base._torch import transforms
from graphsurgeon._base._torch.batching import outside_vmap
from graphsurgeon._base._torch.transforms import batched, plain_vmap_level, unbatched
from graphsurgeon._base.errors import user_line
from graphsurgeon._base.patching import MonkeyPatches
from graphsurgeon._base.tracing import local
from graphsurgeon._base.tree import Tree
from graphsurgeon._train.follow.mapped import NeedsForwardAD, has_own_history, marked, state, with_values
from graphsurgeon._train.follow.zero_slopes import reach_alike

_MAX_ELEMENTS = 256  # Of a sample's inputs, and of its outputs, each of which takes a gradient.
_OTHER_GRADIENTS = ": here `jacfwd` differs from backward passes. Write it with `jacrev` alone to save work"


class _Found(NamedTuple):
    """A function's results for a sample."""

    output: Tree
    aux: Tree
    inputs: Tree  # Those that it is differentiated by.
    rows: list[list[Tensor]]  # By leaf of the output and of the inputs: a gradient for each element, stacked.


def _level() -> int | None:
    is_followed = local.following is not None and local.following.is_listening
    return plain_vmap_level() if is_followed and not torch.is_inference_mode_enabled() else None


def _before_pytorchs_own() -> None:
    """Once a transform has wrapped a placeholder, that can no longer turn into an ordinary tensor."""
    if (following := local.following) is not None and following.is_listening:
        line = user_line()
        reason = f"{line} takes a derivative that needs `torch.func` itself{following.left_alone.get(line, '')}"
        following.need_values(reason)
        if line in following.left_alone and reason not in following.breaks:  # No op was waiting.
            following.breaks.append(reason)


def _differentiated(
    func: Any, args: Any, kwargs: Any, argnums: Any, has_aux: bool, is_jacfwd: bool = False
) -> _Found | None:
    """None if PyTorch's own transform has to run. Where a `jacfwd` needs that, so do all transforms around it."""
    if is_jacfwd and not torch.is_grad_enabled():
        return None
    began, earlier = local.following and local.following.stretch, state.jacfwd_calls
    state.for_jacfwd += is_jacfwd
    state.jacfwd_calls += is_jacfwd
    try:
        found = _by_backward_passes(func, args, kwargs, argnums, has_aux)
        if found is not None and state.jacfwd_calls > earlier:
            results = [[output, *rows] for output, rows in zip(tree_leaves(found.output), found.rows, strict=True)]
            if not reach_alike(began, *tree_map(lambda t: unbatched(t)[0], (tree_leaves(found.inputs), results))):
                raise NeedsForwardAD
        return found
    except NeedsForwardAD:
        if state.order:
            raise
        local.following.left_alone[user_line()] = _OTHER_GRADIENTS
        return None
    finally:
        state.for_jacfwd -= is_jacfwd


def _by_backward_passes(func: Any, args: Any, kwargs: Any, argnums: Any, has_aux: bool) -> _Found | None:
    """None for wrong arguments and results too, for which PyTorch's own transform raises the errors."""
    level, numbers = _level(), argnums if type(argnums) is tuple else (argnums,)
    if level is None or not all([type(i) is int and 0 <= i < len(args) for i in numbers]):
        return None
    leaves, spec = tree_flatten(tuple([args[i] for i in numbers]))
    are_samples = all([unbatched(leaf)[1] is not None and leaf.is_floating_point() for leaf in leaves])
    if len(set(numbers)) < len(numbers) or not (are_samples and _are_few(leaves)):
        return None
    if user_line() in local.following.left_alone:
        return None
    handles = [marked(batched(_handle(leaf), level), has_own_history(leaf)) for leaf in leaves]
    inputs = tree_unflatten(handles, spec)
    given, is_tracked = dict(zip(numbers, inputs, strict=True)), torch.is_grad_enabled()
    with torch.enable_grad():
        state.order += 1
        try:
            result = func(*[given.get(i, each) for i, each in enumerate(args)], **kwargs)
        finally:
            state.order -= 1
        output, aux = result if has_aux and type(result) is tuple and len(result) == 2 else (result, None)
        outputs = tree_leaves(output)
        are_real = all([isinstance(leaf, Tensor) and leaf.is_floating_point() for leaf in outputs])
        if (has_aux and output is result) or not (are_real and _are_few(outputs)):
            local.following.left_alone[user_line()] = ""
            return None
        rows = [_rows(leaf, handles, level) for leaf in outputs]

    def as_eager(tensor: Tensor) -> Tensor:
        return tensor.detach() if not is_tracked or (not state.order and has_own_history(tensor)) else tensor

    output, aux, rows = tree_map_only(Tensor, as_eager, (output, aux, rows))
    return _Found(output, aux, inputs if type(argnums) is tuple else inputs[0], rows)


def _are_few(tensors: Sequence[Tensor]) -> bool:
    return all([tensor.numel() for tensor in tensors]) and 0 < sum(map(Tensor.numel, tensors)) <= _MAX_ELEMENTS


def _samples_first(sample: Tensor) -> Tensor:
    whole, dim = unbatched(sample)
    return whole.movedim(dim, 0) if dim else whole


def _handle(sample: Tensor) -> Tensor:
    """A name of its own, since the function may also reach the sample as a constant."""
    with outside_vmap(), torch.enable_grad():
        whole = _samples_first(sample)
        return whole.view_as(whole) if whole.requires_grad else whole.detach().requires_grad_()


def _rows(output: Tensor, handles: Sequence[Tensor], level: int) -> list[Tensor]:
    by, size = [unbatched(handle)[0] for handle in handles], output.numel()
    rows: Sequence[Sequence[Any]] = [[None] * len(by)] * size
    is_own = all(map(has_own_history, [output, *handles]))
    with outside_vmap():
        if unbatched(output)[1] is not None and (whole := _samples_first(output)).requires_grad:
            columns = whole.flatten(1).unbind(1) if size > 1 else [whole]
            rows = [torch.autograd.grad(each.sum(), by, create_graph=True, allow_unused=True) for each in columns]
        filled = [[torch.zeros_like(x) if row[i] is None else row[i] for row in rows] for i, x in enumerate(by)]
        stacked = [torch.stack(each, 1) for each in filled]
    return [marked(batched(each, level), is_own) for each in stacked]


def _joined(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return torch.cat(list(tensors), dim) if len(tensors) > 1 else tensors[0]


def _columns(found: _Found, has_aux: bool) -> Tree:
    """What `jacfwd` maps to: for each output, its derivatives by all elements of the inputs, stacked."""
    outputs, spec = tree_flatten(found.output)
    parts = [_joined([rows.reshape(len(rows), -1) for rows in each], 1).t() for each in found.rows]
    columns = tree_unflatten([p.reshape(len(p), *o.shape) for p, o in zip(parts, outputs, strict=True)], spec)
    return (columns, tree_map_only(Tensor, lambda aux: aux.unsqueeze(0), found.aux)) if has_aux else columns


class _Rows:
    """Stands for the function that `jacrev` would map over an identity matrix."""

    def __init__(self, found: _Found) -> None:
        self.rows = [_joined(each, 0) for each in zip(*found.rows, strict=True)]


class _Identity:
    """Stands for a part of that matrix, which is made only if PyTorch's own transform runs."""

    def __init__(self, basis: Any, samples: Sequence[Tensor], sizes: Sequence[int], index: int) -> None:
        self._basis, self._samples, self._sizes, self._index = basis, samples, sizes, index

    def made(self) -> Tensor:
        """With elements, since the transform is about to wrap it."""
        with local.following.unheard():
            return next(self._basis(with_values(self._samples), self._sizes))[self._index]


def _install() -> None:
    module = transforms.MODULE
    names = transforms.VJP, transforms.BASIS, transforms.VMAP, transforms.GRAD
    vjp, basis, vmap, grad = (getattr(module, name) for name in names)

    def own_vjp(func: Any, *args: Any, argnums: Any = None, has_aux: bool = False) -> Tree:
        is_jacrev = transforms.is_whole_jacrev(sys._getframe(1))
        if not is_jacrev or (found := _differentiated(func, args, {}, argnums, has_aux)) is None:
            _before_pytorchs_own()
            return vjp(func, *args, argnums=argnums, has_aux=has_aux)
        return (found.output, _Rows(found), found.aux)[: 2 + has_aux]

    def own_basis(tensors: Any, sizes: Any, chunk_size: int | None = None) -> Iterator[Any]:
        if chunk_size is not None or not tensors or _level() is None:
            return basis(tensors, sizes, chunk_size)
        return iter([tuple([_Identity(basis, tensors, sizes, i) for i in range(len(tensors))])])

    def own_vmap(mapped: Any, **options: Any) -> Callable[..., Tree]:
        def call(identity: Tree) -> Tree:
            if type(mapped) is _Rows:
                return mapped.rows
            is_put_off = type(tree_leaves(identity)[0]) is _Identity and options.get("randomness") == "error"
            given = transforms.jacfwd_call(mapped)
            if is_put_off and given is not None:
                func, args, argnums, has_aux = given
                if (found := _differentiated(func, args, {}, argnums, has_aux, is_jacfwd=True)) is not None:
                    return _columns(found, has_aux)
            if state.order and given is not None:
                raise NeedsForwardAD
            _before_pytorchs_own()
            return vmap(mapped, **options)(tree_map_only(_Identity, _Identity.made, identity))

        return call

    def own_grad(func: Any, argnums: Any, has_aux: bool, args: Any, kwargs: Any) -> Tree:
        found = _differentiated(func, args, kwargs, argnums, has_aux)
        if found is None or not isinstance(found.output, Tensor) or found.output.ndim:
            _before_pytorchs_own()
            return grad(func, argnums, has_aux, args, kwargs)
        gradients = tree_unflatten([rows.squeeze(0) for rows in found.rows[0]], tree_flatten(found.inputs)[1])
        return gradients, (found.output, found.aux) if has_aux else found.output

    for name, own in zip(names, (own_vjp, own_basis, own_vmap, own_grad), strict=True):
        JACOBIANS.set(module, name, own)


JACOBIANS = MonkeyPatches(_install)
