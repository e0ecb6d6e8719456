"""A tensor whose history can be replaced after other tensors were computed from it.

An autograd node's edges are fixed when it is made. So the shim takes an edge to each of `wrt` now, and learns later how
to route its gradient along them. The route is a graph of its own, on private leaves, and the outer backward pass never
enters it. If it did, it would free the route midway at second order, fire hooks twice, and count twice a `wrt` that is
upstream of another.
"""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from graphsurgeon._base import _torch
from graphsurgeon._base.equality import difference
from graphsurgeon._base.errors import GraphSurgeonError, require_tolerances, user_line
from graphsurgeon._base.interrupts import interruptible
from graphsurgeon._base.modes import Modes, current_modes
from graphsurgeon._base.seals import Seal, verify
from graphsurgeon._base.tracing import escape_any_trace, not_followed
from graphsurgeon._edit.shims.shims import require_differentiable
from graphsurgeon._edit.substitution import Substitution
from graphsurgeon._graphs.autograd.history import nodes_behind
from graphsurgeon._graphs.autograd.naming import describe_tensor


class _Route(NamedTuple):
    """A private graph from `leaves` to `results`. The leaves stand for real tensors with the same values."""

    results: Sequence[Tensor]
    leaves: Sequence[Tensor]

    def pull_back(self, grads: Sequence[Tensor | None], reals: Sequence[Tensor]) -> list[Tensor | None]:
        """The gradients of `reals`. In grad mode they depend on `reals` and `grads` through one more private graph."""
        given = [(r, g) for r, g in zip(self.results, grads, strict=True) if g is not None and r.requires_grad]
        if not given:
            return [None] * len(reals)
        results, seeds = [result for result, _ in given], [grad for _, grad in given]
        if not torch.is_grad_enabled():
            return list(torch.autograd.grad(results, self.leaves, seeds, retain_graph=True, allow_unused=True))
        seed_leaves = [seed.detach().requires_grad_() for seed in seeds]
        found = torch.autograd.grad(results, self.leaves, seed_leaves, create_graph=True, allow_unused=True)
        route = _Route([grad for grad in found if grad is not None], [*self.leaves, *seed_leaves])
        attached = iter(RewiredGradient.apply(route, *reals, *seeds) if route.results else ())
        return [None if grad is None else next(attached) for grad in found]


class RewiredGradient(torch.autograd.Function):
    """Ties the gradients found on a route's private leaves to the real tensors, for the next order."""

    @staticmethod
    def forward(ctx: _torch.AutogradNode, route: _Route, *reals: Tensor) -> tuple[Tensor, ...]:
        ctx.route = route
        ctx.save_for_backward(*reals)
        ctx.set_materialize_grads(False)
        return tuple(result.clone() for result in route.results)

    @staticmethod
    def backward(ctx: _torch.AutogradNode, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        reals, route = ctx.saved_tensors, ctx.route
        if not _torch.backward_keeps_graph():
            del ctx.route
        return None, *route.pull_back(grads, reals)


class _Switch:
    """Where `rewire` leaves the new route for a node that already exists. None until then."""

    route: _Route | None = None


class Rewirable(torch.autograd.Function):
    """Copies a value. Its gradient goes back to that value, or along the switch's route once there is one."""

    @staticmethod
    def forward(ctx: _torch.AutogradNode, switch: _Switch, value: Tensor, *wrt: Tensor) -> Tensor:
        ctx.switch = switch
        ctx.save_for_backward(*wrt)
        ctx.set_materialize_grads(False)
        return value.clone()

    @staticmethod
    def backward(ctx: _torch.AutogradNode, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        route = ctx.switch.route
        if route is None:
            return None, grad, *[None] * (len(ctx.needs_input_grad) - 2)
        return None, None, *route.pull_back([grad], ctx.saved_tensors)


def rewirable(p: Tensor, *, wrt: Tensor | Iterable[Tensor]) -> tuple[Tensor, Callable[..., None]]:
    """A copy of `p`, and a function `rewire(fn, *, rtol=None, atol=None)` that replaces the copy's history.

    After `rewire(fn)`, everything already computed from the copy differentiates, at every order, as if it had been
    `fn(*wrt)`. Until then the gradient goes to `p`. `rewire` calls `fn` once, and checks that its value equals `p`.

    Args:
        p: The tensor whose history is to be replaced. Go on with the returned copy.
        wrt: Every tensor that the new history may depend on, weights included.

    Example:
        >>> x = torch.tensor(2.0, requires_grad=True)
        >>> p, rewire = gs.rewirable(x + x, wrt=[x])
        >>> y = 10 * p
        >>> rewire(lambda x: x * x)
        >>> torch.autograd.grad(y, x)
        (tensor(40.),)
    """
    if torch.compiler.is_compiling():  # A compiled backward would keep the route that it had when it was compiled.
        copy, rewire = torch.compiler.disable(_rewirable)(p, wrt)
        return copy, torch.compiler.disable(rewire)
    return _rewirable(p, wrt)


@not_followed("it calls gs.rewirable")
def _rewirable(p: Tensor, wrt: Tensor | Iterable[Tensor]) -> tuple[Tensor, Callable[..., None]]:
    require_differentiable("gs.rewirable", "p", p)
    if _torch.in_func_transform():
        raise GraphSurgeonError("gs.rewirable does not work under `torch.func`. Use `torch.autograd.grad` with it.")
    was_in_function = _torch.in_custom_function()
    wrt = [wrt] if isinstance(wrt, Tensor) else list(wrt)
    if not wrt or not all(isinstance(tensor, Tensor) for tensor in wrt):
        raise GraphSurgeonError("gs.rewirable needs one or more tensors in `wrt`, as in `wrt=[d, *net.parameters()]`.")
    escape_any_trace("calls gs.rewirable")
    tracked = {id(tensor): tensor for tensor in wrt if tensor.requires_grad}
    switch, modes = _Switch(), Modes(*current_modes())._replace(saved_hooks=None)
    seal = Seal().add(wrt)
    copy = Rewirable.apply(switch, p, *tracked.values())
    value, versions = p.detach().clone(), _torch.versions(wrt)

    @interruptible
    @not_followed("it calls `rewire`")
    def rewire(fn: Callable[..., Tensor], *, rtol: float | None = None, atol: float | None = None) -> None:
        """Give the tensor, and all that was computed from it, the history of `fn(*wrt)`."""
        require_tolerances("rewire", rtol, atol)
        if not callable(fn):
            raise _error(f"it takes a function of `wrt`, and got a {type(fn).__name__}. Write `rewire(lambda d: ...)`")
        if was_in_function and not _torch.in_custom_function():
            raise _error(
                "the tensor was made in a reentrant checkpoint, which has no history yet. Use `use_reentrant=False`"
            )
        verify([(seal, None)])
        for position, (now, then) in enumerate(zip(_torch.versions(wrt), versions, strict=True)):
            if now != then or (seal.is_broken and seal.happened_to(wrt[position])):
                raise _error(f"`wrt[{position}]` was written since gs.rewirable. Rewire first, or write to a copy")
        with modes.entered():  # The grad mode and autocast that `p` had.
            leaves = {key: tensor.detach().requires_grad_() for key, tensor in tracked.items()}
            with Substitution(leaves):
                new = fn(*(leaves.get(id(tensor), tensor) for tensor in wrt))
            if not isinstance(new, Tensor):
                raise _error(f"the function returned a {type(new).__name__}. Return the new `p`")
            new = leaves.get(id(new), new).to(value.dtype)
        _check_route(new, switch, list(leaves.values()), wrt)
        precision = modes.autocast[0][1] if modes.autocast else None
        if (problem := difference(new, value, rtol, atol, precision)) is not None:
            raise _error(
                f"the function's value is not the tensor's: {problem}. Only the history can be replaced; "
                "widen `rtol=` and `atol=` if this is only rounding"
            )
        switch.route = _Route([new], list(leaves.values()))

    return copy, rewire


def _error(problem: str) -> GraphSurgeonError:
    return GraphSurgeonError(f"Cannot rewire ({user_line()}): {problem}.")


def _check_route(new: Tensor, switch: _Switch, leaves: list[Tensor], wrt: list[Tensor]) -> None:
    """The route may end only in its private leaves. A gradient for anything else would have no edge to leave by."""
    strays = [new] if new.requires_grad and new.grad_fn is None else []
    for node in nodes_behind([new.grad_fn]):
        if getattr(node, "switch", None) is switch:
            raise _error(
                "the function uses a tensor that was computed from the rewired one, so the history would be a cycle. "
                "Detach that tensor"
            )
        if hasattr(node, "variable"):
            strays.append(node.variable)
    private = set(map(id, leaves))
    strays = [tensor for tensor in strays if id(tensor) not in private]
    listed = {id(tensor): position for position, tensor in enumerate(wrt)}
    for tensor in strays:
        if id(tensor) not in listed:
            raise _error(
                f"the function depends on {describe_tensor(tensor)}, which is trainable and not in `wrt`, so its "
                "gradient would be lost. List it, or the tensor made from it, in `wrt`; or detach it"
            )
    if strays:
        raise _error(
            f"the function reaches `wrt[{listed[id(strays[0])]}]` through a tensor made outside of it, or through a "
            "custom Function. Compute that from the function's arguments, list it in `wrt`, or detach it"
        )
