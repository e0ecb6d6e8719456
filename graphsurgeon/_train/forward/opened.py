"""Kernels that mix the features of a sample, written as the plain ops that derivatives can be carried through."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from graphsurgeon._graphs.kernels.graph import Step, Value

Arguments = Callable[[str | int], Any]  # An argument by its name, or another result by its position.
Opener = Callable[[Arguments], Tensor]
_OPENED: dict[str, Opener] = {}


def can_open(step: Step) -> bool:
    if step.name == "linalg_vector_norm":
        return step["ord"] == 2 and step["dtype"] is None
    return step.name in _OPENED and not (step["training"] or step["half_to_float"])


def opened(step: Step, tensor_of: Callable[[Value], Tensor]) -> Tensor:
    """Its first result, up to a term that does not vary."""

    def given(name: str | int) -> Any:
        argument = step[name] if isinstance(name, str) else step.outputs[name]
        return tensor_of(argument) if type(argument) is Value else argument

    return _OPENED[step.name](given).to(step.out.dtype)


def _opens(names: str) -> Callable[[Opener], Opener]:
    def register(function: Opener) -> Opener:
        _OPENED.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _times(x: Tensor, factor: Tensor | None) -> Tensor:
    return x if factor is None else x * factor


@_opens("native_layer_norm")
def _layer_norm(given: Arguments) -> Tensor:
    dims = list(range(-len(given("normalized_shape")), 0))
    x = given("input") - given("input").mean(dims, keepdim=True)
    return _times(x * ((x * x).mean(dims, keepdim=True) + given("eps")).rsqrt(), given("weight"))


@_opens("native_batch_norm _native_batch_norm_legit_no_training cudnn_batch_norm")
def _frozen_batch_norm(given: Arguments) -> Tensor:
    x, eps = given("input"), given("epsilon") or given("eps")
    return x * _times((given("running_var") + eps).rsqrt(), given("weight")).reshape(-1, *[1] * (x.ndim - 2))


def _shifted(given: Arguments) -> Tensor:
    return given("self") - given("self").detach().amax(given("dim"), keepdim=True)


@_opens("_softmax")
def _softmax(given: Arguments) -> Tensor:
    weights = _shifted(given).exp()
    return weights * weights.sum(given("dim"), keepdim=True).reciprocal()


@_opens("_log_softmax")
def _log_softmax(given: Arguments) -> Tensor:
    return given("self") - _logsumexp(lambda name: name == "keepdim" or given(name))


@_opens("logsumexp")
def _logsumexp(given: Arguments) -> Tensor:
    return _shifted(given).exp().sum(given("dim"), keepdim=given("keepdim")).log()


@_opens("linalg_vector_norm")
def _norm(given: Arguments) -> Tensor:
    """PyTorch takes its slope at zero to be zero."""
    squares = (given("self") * given("self")).sum(given("dim"), keepdim=given("keepdim"))
    return squares.masked_fill(squares == 0, 1).sqrt()


@_opens("var")
def _variance(given: Arguments) -> Tensor:
    x, correction = given("self"), given("correction")
    x = x - x.mean(given("dim"), keepdim=True)
    squares = (x * x).sum(given("dim"), keepdim=given("keepdim"))
    return squares / (x.numel() // squares.numel() - (1 if correction is None else correction))


@_opens("prod")
def _product(given: Arguments) -> Tensor:
    first, *others = given("self").unbind(given("dim"))
    for other in others:
        first = first * other
    return first.unsqueeze(given("dim")) if given("keepdim") else first


@_opens("glu")
def _gated(given: Arguments) -> Tensor:
    value, gate = given("self").chunk(2, given("dim"))
    return value * gate.sigmoid()


@_opens("native_dropout")
def _dropout(given: Arguments) -> Tensor:
    scale = 1 if given("train") is False else 0 if given("p") == 1 else 1 / (1 - given("p"))
    return given("input") * torch.mul(given(1), scale).to(given("input").dtype)
