"""`jacobian` and `hessian`."""

import re
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from graphsurgeon._ask.gradients.taps import saveable
from graphsurgeon._ask.sparse.coloring import Coloring, Colorings
from graphsurgeon._ask.sparse.multiplying import Products, is_real
from graphsurgeon._ask.sparse.pattern import Premise, Pullback, detect
from graphsurgeon._ask.sparse.reach import BYTES_PER_ENTRY, TooLarge, boolean_matrix, max_entries, require_room
from graphsurgeon._base import _torch
from graphsurgeon._base.errors import GraphSurgeonError, require_callable, user_line, warn_fallback
from graphsurgeon._graphs.autograd.pulling import pulled
from graphsurgeon._graphs.tape.grammar import short
from graphsurgeon._graphs.tape.names import parameter_names

_NO_DERIVATIVE = re.compile(r"(the )?derivative for .* is not implemented")
_MATH_ATTENTION = "Call it under `torch.nn.attention.sdpa_kernel(SDPBackend.MATH)`."
_MAX_PLANS = 8
_UNCONFIRMED = (
    "the coloured passes disagree with a plain one. A backward function is not linear, leaves PyTorch, or loses most "
    "digits to rounding"
)


def jacobian(fn: Callable[..., Tensor], *, wrt: int | str = 0) -> "SparseDerivative":
    """A function that gives the Jacobian of `fn` by one argument, as a sparse (outputs, inputs) tensor.

    `wrt` is the argument's position or name. Each call runs `fn` once. The pattern is found and coloured once, and
    again if kernels, indices or masks change.

    >>> differences = gs.jacobian(lambda x: x[1:] - x[:-1])
    >>> differences(torch.ones(100)).shape, differences.colors
    (torch.Size([99, 100]), 2)
    """
    return SparseDerivative(fn, wrt, is_hessian=False)


def hessian(fn: Callable[..., Tensor], *, wrt: int | str = 0) -> "SparseDerivative":
    """Like `jacobian`, for the second derivatives of a function that returns one number.

    >>> curvature = gs.hessian(lambda x: x.diff().square().sum())
    >>> curvature(torch.ones(100)).shape, curvature.colors
    (torch.Size([100, 100]), 3)
    """
    return SparseDerivative(fn, wrt, is_hessian=True)


class _ColoredPattern(NamedTuple):
    """A coloured pattern, and what it rests on."""

    key: Any
    premises: list[Premise]
    bounds: list[str]
    colorings: Colorings


class SparseDerivative:
    """What `jacobian` and `hessian` return. Its attributes describe the last call, and are None before the first."""

    def __init__(self, fn: Callable[..., Tensor], wrt: int | str, is_hessian: bool) -> None:
        self._name = "gs.hessian" if is_hessian else "gs.jacobian"
        require_callable(self._name, fn)
        if not (isinstance(wrt, str) and wrt.isidentifier()) and not (type(wrt) is int and wrt >= 0):
            raise self._error(
                f"takes an argument's position or name as `wrt`, and got {short(wrt)}. To differentiate by a weight, "
                "make it an argument with torch.func.functional_call."
            )
        self._fn, self._wrt, self._is_hessian = fn, wrt, is_hessian
        self._plans: list[_ColoredPattern] = []
        self._last: Colorings | None = None
        self.colors: int | None = None  # How many products with the Jacobian it took.
        self.mode: str | None = None  # "reverse", "forward" or "symmetric".

    @property
    def pattern(self) -> Tensor | None:
        """The entries that may be other than zero, as a sparse Boolean tensor on the CPU."""
        if self._last is None:
            return None
        indices = self._last.indices
        return _sparse(indices, indices.new_ones(indices.shape[1], dtype=torch.bool), self._last.shape)

    def __call__(self, *args: Any, **kwargs: Any) -> Tensor:
        tracks, given = torch.is_grad_enabled(), dict[Any, Any]([*enumerate(args), *kwargs.items()])
        spellings = next((each for each in enumerate(parameter_names(self._fn)) if self._wrt in each), [self._wrt])
        wrt = next((key for key in spellings if key in given), self._wrt)
        if not is_real(given.get(wrt)):
            found = _described(given[wrt]) if wrt in given else f"only {len(args)} positional arguments"
            raise self._error(
                f"needs a dense floating-point tensor as argument {wrt!r}, and got {found}. Pass one, or change `wrt=`."
            )
        if _torch.in_func_transform() or _torch.in_forward_ad():
            raise self._error("cannot run under torch.func or forward-mode AD. Use torch.autograd on its result.")

        def compute(point: Tensor, source: Tensor) -> Tensor:
            named = saveable({**given, wrt: point})
            output = self._checked(self._fn(*[named.pop(position) for position in range(len(args))], **named))
            return pulled(output, source, torch.ones_like(output), True) if self._is_hessian else output

        with torch.inference_mode(False), torch.enable_grad(), torch.autograd.set_multithreading_enabled(False):
            try:
                products = Products(compute, given[wrt], {**given, wrt: None}, tracks)
            except RuntimeError as error:
                if not _NO_DERIVATIVE.match(str(error)):
                    raise
                advice = _MATH_ATTENTION if "attention" in str(error) else "Write that op with simpler ones."
                raise self._error(
                    f"needs a derivative that PyTorch lacks: {str(error).rstrip('.')}. {advice}"
                ) from error
            try:
                return self._derivative(products)
            except TooLarge as error:
                raise self._refusal(products, error) from None
            finally:
                products.release()

    def _error(self, problem: str) -> GraphSurgeonError:
        return GraphSurgeonError(f"{self._name} ({user_line()}) {problem}")

    def _refusal(self, products: Products, error: TooLarge) -> GraphSurgeonError:
        size = f"{products.output.numel():,} x {products.source.numel():,}"
        where = f" at `{error.kernel}` in the backward pass" if error.kernel else ""
        return self._error(
            f"would need about {error.entries * BYTES_PER_ENTRY / 1e9:,.1f} GB{where} for a {size} matrix, "
            f"and may use {max_entries() * BYTES_PER_ENTRY / 1e9:,.1f} GB. "
            "Leave out the terms that tie all elements together, or use torch.func.jvp or vjp for products with it."
        )

    def _checked(self, output: object) -> Tensor:
        if not is_real(output):
            raise self._error(
                f"needs a function that returns one dense floating-point tensor, and got {_described(output)}. Join "
                "several with torch.cat, and give complex numbers to torch.view_as_real."
            )
        if self._is_hessian and output.numel() != 1:
            raise self._error(f"needs one number, and got shape {tuple(output.shape)}. Sum it, or use gs.jacobian.")
        return output

    def _plan(self, pullback: Pullback) -> _ColoredPattern:
        plan = next((plan for plan in self._plans if plan.key == pullback.key and pullback.gives(plan.premises)), None)
        if plan is None:
            matrix, premises, bounds = detect(pullback)
            plan = _ColoredPattern(
                pullback.key, premises, bounds, Colorings(matrix, self._is_hessian and matrix.nnz > 0)
            )
        self._plans = [plan, *(other for other in self._plans if other is not plan)][:_MAX_PLANS]
        return plan

    def _derivative(self, products: Products) -> Tensor:
        shape = products.output.numel(), products.source.numel()
        try:
            plan = self._plan(products.pullback)
        except TooLarge as error:
            if shape[0] * shape[1] > max_entries():
                raise
            return self._dense(products, f"its pattern is too large to follow through `{error.kernel}`", shape)
        colorings = plan.colorings
        indices = colorings.indices.to(products.source.device)
        for coloring, entries, strictly in _attempts(products, colorings):
            if products.confirms(indices, entries, strictly):
                if not colorings.gains(coloring.size):
                    bounds = f" These kernels have no exact rule: {', '.join(plan.bounds)}." if plan.bounds else ""
                    warn_fallback(
                        f"{self._name} gains nothing over the dense method: the {shape[0]:,} x {shape[1]:,} pattern "
                        f"has {len(entries):,} entries and takes {coloring.size:,} passes.{bounds} "
                        "torch.func is quicker for such a matrix."
                    )
                return self._result(colorings, coloring, entries)
        return self._dense(products, _UNCONFIRMED, shape)

    def _dense(self, products: Products, reason: str, shape: tuple[int, int]) -> Tensor:
        require_room(shape[0] * shape[1])
        warn_fallback(f"{self._name} used the dense method, with a pass for each of {shape[0]:,} rows: {reason}.")
        rows, columns = np.indices(shape).reshape(2, -1)
        colorings = Colorings(boolean_matrix(rows, columns, shape), False)
        return self._result(colorings, colorings.reverse, products.entries(colorings.reverse, batched=False))

    def _result(self, colorings: Colorings, coloring: Coloring, entries: Tensor) -> Tensor:
        self._last, self.colors, self.mode = colorings, coloring.size, coloring.mode
        return _sparse(colorings.indices, entries, colorings.shape)


def _attempts(products: Products, colorings: Colorings) -> Iterator[tuple[Coloring, Tensor, bool]]:
    """Entries by ever plainer means, each with whether it rests on more than the kernels show.

    Forward mode needs a backward pass that can be differentiated, and `detach` can make a Hessian asymmetric. A batched
    pass raises if a gradient leaves PyTorch, where a loop would not notice. The loop serves the kernels that vmap
    refuses or gets wrong, as it does the backward of `cdist`.
    """
    best = colorings.best
    is_shortcut = best.mode != "reverse" and not products.has_custom_backward()
    for coloring in [best, None] if is_shortcut else [None]:
        chosen = coloring or colorings.reverse
        for batched in (True, False):
            try:
                entries = products.entries(chosen, batched)
            except RuntimeError as error:
                if isinstance(error, torch.OutOfMemoryError) or not (batched or coloring):
                    raise
            else:
                yield chosen, entries, coloring is not None or not batched


def _sparse(indices: Tensor, entries: Tensor, shape: tuple[int, int]) -> Tensor:
    own = indices.to(entries.device, copy=True)
    return torch.sparse_coo_tensor(
        own, entries, shape, device=entries.device, is_coalesced=True, check_invariants=False
    )


def _described(value: object) -> str:
    if not isinstance(value, Tensor):
        return f"a {type(value).__name__}"
    return f"a tensor of {value.dtype}" if _torch.is_dense(value) else "a sparse or nested tensor"
