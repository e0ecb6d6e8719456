"""Putting off the ops under a `torch.vmap`. Each becomes that op, mapped by itself, on the tensors of all samples."""

import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

from graphsurgeon._base._torch.batching import outside_vmap
from graphsurgeon._base._torch.transforms import batched, batched_like, plain_vmap_level, unbatched
from graphsurgeon._base.tree import Tree
from graphsurgeon._graphs.kernels.linearity import PIECEWISE_LINEAR
from graphsurgeon._train.follow.paths import Alone
from graphsurgeon._train.follow.pending import HeldValue
from graphsurgeon._train.follow.ways import Way

_OWN = "_graphsurgeon_has_own_history"
_KINKED = PIECEWISE_LINEAR | {"relu6", "prelu", "clip", "_threshold", "hardsigmoid"}
_JOINS = (torch.cat, torch.concat, torch.concatenate, torch.hstack)
_NORMS = frozenset(("layer_norm", "batch_norm", "instance_norm"))


class _Local(threading.local):
    for_jacfwd = 0  # How many of the functions around this point `jacfwd` was to differentiate.
    order = 0  # And how many any transform was to.
    jacfwd_calls = 0  # So far.


state = _Local()


class NeedsForwardAD(BaseException):
    """Backward passes would not give what `jacfwd` does. The user's `except Exception` must not catch it."""


def marked(tensor: Tensor, is_own: bool) -> Tensor:
    """A sample's history is our *own* if it leads only to leaves that we made, which eager PyTorch would not have."""
    vars(tensor)[_OWN] = is_own
    return tensor


def has_own_history(tensor: Tensor) -> bool:
    return vars(tensor).get(_OWN) or not unbatched(tensor)[0].requires_grad


def put_off_mapped(attempt: Callable[..., Tree], func: Any, name: str, way: Way, args: Any, kwargs: Any) -> Tree:
    """None if the op has to run now. `attempt` puts off an ordinary op, or says why it cannot."""
    if state.for_jacfwd and (way is Way.ESCAPES or not torch.is_grad_enabled()):
        raise NeedsForwardAD  # That ignores `no_grad`, and takes a custom Function's other rule.
    if state.for_jacfwd and state.order > 1 and name.rstrip("_") in _KINKED:
        raise NeedsForwardAD  # The curvature is zero, and the modes differ in which weights get zeros and which None.
    if state.for_jacfwd and name.removeprefix("native_") in _NORMS:
        raise NeedsForwardAD  # Autograd takes the mean and variance in their tangents for constants.
    is_op = way in (Way.PLAIN, Way.OP) or (way is Way.DROPOUT and not kwargs.get("training", True))
    if not is_op or (level := plain_vmap_level()) is None:
        return None
    leaves, spec = tree_flatten((args, kwargs))
    wholes, dims = zip(*map(unbatched, leaves), strict=True) if leaves else ((), ())
    is_mapped = any([dim is not None for dim in dims])
    is_own = all([has_own_history(leaf) for leaf in leaves if isinstance(leaf, Tensor)])
    if is_mapped:  # A mask in an index would be taken for one of all samples.
        func, name = _mapped(func, dims), "index" if name in ("getitem", "setitem") else name
    with outside_vmap():
        result = attempt(func, name, *tree_unflatten(wholes, spec), way is Way.PLAIN, [])
    if type(result) is Alone or not is_mapped:
        return None if type(result) is Alone else result
    same = {id(whole): leaf for whole, leaf, dim in zip(wholes, leaves, dims, strict=True) if dim == 0}
    return tree_map_only(Tensor, lambda t: marked(same[id(t)] if id(t) in same else batched(t, level), is_own), result)


def with_values(operands: Tree) -> Tree:
    """A sample of a `HeldValue` hides that from function modes, and forward-mode AD would lose its history."""

    def sample_of_value(sample: Tensor) -> Tensor:
        whole = unbatched(sample)[0]
        return batched_like(sample, whole.value) if type(whole) is HeldValue and whole is not sample else sample

    return tree_map_only(Tensor, sample_of_value, operands)


@functools.cache
def _mapped(func: Any, dims: tuple[int | None, ...]) -> Callable[..., Tree]:
    """A torch function, which modes see as one op. `dims` has an item for each leaf of the arguments."""

    def mapped(*args: Any, **kwargs: Any) -> Tree:
        leaves, spec = tree_flatten((args, kwargs))
        places = [i for i, dim in enumerate(dims) if dim is not None]
        wholes = [leaves[i] for i in places]
        if has_torch_function(wholes):
            return handle_torch_function(mapped, wholes, *args, **kwargs)

        if func in _JOINS and (joined := _joined(func, dims, args, kwargs)) is not None:
            return joined

        def on_samples(*samples: Tensor) -> Tree:
            given = dict(zip(places, samples, strict=True))
            args, kwargs = tree_unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)], spec)
            result = func(*args, **kwargs)
            return args[0] if func is Tensor.__setitem__ else result

        return torch.vmap(on_samples, tuple([dims[i] for i in places]))(*wholes)

    mapped.__name__ = f"vmap_{getattr(func, '__name__', 'op').strip('_')}"
    return mapped


def _joined(func: Any, dims: tuple[int | None, ...], args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """PyTorch's rule for a mapped `cat` reads the number of samples as a plain number, so no program serves all."""
    if not args or not kwargs.keys() <= {"dim"}:
        return None
    count = next(part.shape[dim] for part, dim in zip(args[0], dims, strict=False) if dim is not None)
    parts = [t.expand(count, *t.shape) if d is None else t.movedim(d, 0) for t, d in zip(args[0], dims, strict=False)]
    rank = parts[0].ndim - 1
    along = int(rank > 1) if func is torch.hstack else (*args[1:], *kwargs.values(), 0)[0]
    is_usual = all([part.ndim == rank + 1 for part in parts]) and -rank <= along < rank
    return torch.cat(parts, along % rank + 1) if is_usual else None
