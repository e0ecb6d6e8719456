"""Shims that keep a value and choose its gradient."""

import threading
from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from graphsurgeon._base import _torch
from graphsurgeon._base.errors import GraphSurgeonError, Source

# Each shim has two classes because `torch.compile` refuses a Function with a `jvp` or with side effects in `backward`.
# All return a copy: autograd forbids writing to a view that a Function made.


class CompiledGraft(torch.autograd.Function):
    """Copies `value` and sends the gradient to `source`, in the form that `torch.compile` accepts."""

    generate_vmap_rule = True

    @staticmethod
    def forward(value: Tensor, source: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def setup_context(ctx: FunctionCtx, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        pass

    @staticmethod
    def backward(ctx: FunctionCtx, grad: Tensor) -> tuple[None, Tensor]:
        return None, grad


class Graft(CompiledGraft):
    """The eager form of `gs.graft`, which also has a forward-mode derivative."""

    @staticmethod
    def setup_context(ctx: FunctionCtx, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
        ctx.set_materialize_grads(False)

    @staticmethod
    def jvp(ctx: FunctionCtx, _: Tensor | None, tangent: Tensor) -> Tensor:
        with _torch.forward_ad_enabled(True):  # Otherwise the tangent loses its own tangent, for a second derivative.
            return tangent.clone()


def graft(value: Tensor, source: Tensor) -> Tensor:
    """A copy of `value`, to the bit, whose gradient goes to `source` and not to `value`.

    It is `source + (value - source).detach()` without that sum's rounding. `source` may broadcast to `value`.

    Example:
        >>> x = torch.tensor([0.4, 1.7], requires_grad=True)
        >>> y = gs.graft(x.round(), x)
        >>> y.tolist(), torch.autograd.grad(y.sum(), x)
        ([0.0, 2.0], (tensor([1., 1.]),))
    """
    require_differentiable("gs.graft", "value", value)
    require_differentiable("gs.graft", "source", source)
    sizes = zip(reversed(source.shape), reversed(value.shape), strict=False)
    if source.dim() > value.dim() or any(size != 1 and size != wanted for size, wanted in sizes):
        raise GraphSurgeonError(
            f"gs.graft cannot send the gradient of a value of shape {tuple(value.shape)} to a source of shape "
            f"{tuple(source.shape)}. Reshape the source to match."
        )
    if source.shape != value.shape or source.dtype != value.dtype or source.device != value.device:
        source = source.to(value).expand_as(value)
    return _shim(Graft, CompiledGraft, value.detach(), source)


class CompiledCustomGradient(torch.autograd.Function):
    """Copies `x` and passes its gradient through `fn`, in the form that `torch.compile` accepts."""

    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, fn: Callable[[Tensor], Tensor]) -> Tensor:
        return x.clone()

    @staticmethod
    def setup_context(
        ctx: _torch.AutogradNode, inputs: tuple[Tensor, Callable[[Tensor], Tensor]], output: Tensor
    ) -> None:
        ctx.fn = inputs[1]

    @staticmethod
    def backward(ctx: _torch.AutogradNode, grad: Tensor) -> tuple[Tensor, None]:
        return _apply(ctx.fn, grad), None


class CustomGradient(CompiledCustomGradient):
    """The eager form of `gs.with_backward`, which also refuses endless recursion and forward mode."""

    @staticmethod
    def setup_context(
        ctx: _torch.AutogradNode, inputs: tuple[Tensor, Callable[[Tensor], Tensor]], output: Tensor
    ) -> None:
        ctx.fn, ctx.running = inputs[1], set()
        ctx.set_materialize_grads(False)  # Where no gradient arrives, `fn` must not make one up.

    @staticmethod
    def backward(ctx: _torch.AutogradNode, grad: Tensor) -> tuple[Tensor, None]:
        if grad is None:
            return None, None
        if (thread := threading.get_ident()) in ctx.running:
            raise GraphSurgeonError(
                f"The function given to gs.with_backward ({_where(ctx.fn)}) differentiates through that call's own "
                "result, which would never end. Differentiate a detached copy: `z0 = z.detach().requires_grad_()`."
            )
        ctx.running.add(thread)
        try:
            return _apply(ctx.fn, grad), None
        finally:
            ctx.running.discard(thread)

    @staticmethod
    def jvp(ctx: _torch.AutogradNode, *_: Tensor | None) -> Tensor:
        raise GraphSurgeonError(
            f"gs.with_backward ({_where(ctx.fn)}) defines a gradient, and no forward-mode derivative. "
            "Use `jacrev` in place of `jacfwd`, and `jacrev(jacrev(f))` in place of `hessian`."
        )


def _apply(fn: Callable[[Tensor], Tensor], grad: Tensor) -> Tensor:
    new = fn(grad.clone())  # Other nodes may hold the same gradient, and `fn` may write to it.
    if not isinstance(new, Tensor) or new.shape != grad.shape:
        found = f"shape {tuple(new.shape)}" if isinstance(new, Tensor) else repr(new)
        raise GraphSurgeonError(
            f"The function given to gs.with_backward ({_where(fn)}) must return a gradient of shape "
            f"{tuple(grad.shape)}, and returned {found}."
        )
    return new


def _where(fn: Callable[[Tensor], Tensor]) -> str:
    code = getattr(fn, "__code__", None)
    return repr(fn) if code is None else str(Source(code.co_filename, code.co_firstlineno))


def with_backward(x: Tensor, fn: Callable[[Tensor], Tensor]) -> Tensor:
    """A copy of `x`, whose gradient reaches `x` as `fn(gradient)`.

    `fn` runs in every backward pass through the result, second-order ones included. It may call `autograd.grad`.

    Example:
        >>> x = torch.ones(2, requires_grad=True)
        >>> torch.autograd.grad(gs.with_backward(x, lambda grad: -grad).sum(), x)
        (tensor([-1., -1.]),)
    """
    require_differentiable("gs.with_backward", "x", x)
    if not callable(fn):
        raise GraphSurgeonError(f"gs.with_backward needs a function of the gradient, and got a {type(fn).__name__}.")
    return _shim(CustomGradient, CompiledCustomGradient, x, fn)


def _shim(eager: type[torch.autograd.Function], compiled: type[torch.autograd.Function], *args: object) -> Tensor:
    if not torch.compiler.is_compiling():
        return eager.apply(*args)
    if _torch.in_func_transform():  # There, dynamo drops a Function's backward without a word.
        return torch.compiler.disable(_call)(eager, *args)
    return compiled.apply(*args)


def _call(function: type[torch.autograd.Function], *args: object) -> Tensor:
    return function.apply(*args)


def require_differentiable(caller: str, name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise GraphSurgeonError(f"{caller} needs a tensor for `{name}`, and got a {type(value).__name__}.")
    if not (value.is_floating_point() or value.is_complex()):
        raise GraphSurgeonError(f"{caller}: `{name}` is {value.dtype}, which has no gradient. Convert it to a float.")
