"""`grad` and `maximize_activation`."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from graphsurgeon._ask.gradients.taps import (
    KeepingTap,
    Taps,
    Watched,
    WatchedCalls,
    gradients_at,
    leaving_buffers,
    watched_weight,
)
from graphsurgeon._base.errors import GraphSurgeonError, require_call, require_count
from graphsurgeon._base.progress import progress_bar
from graphsurgeon._base.tracing import outside_any_trace
from graphsurgeon._base.tree import Tree
from graphsurgeon._edit.edits.rules import Rule
from graphsurgeon._graphs.tape.grammar import Site
from graphsurgeon._graphs.tape.names import names_in


@contextmanager
def tapping(caller: str, fn: Callable[..., Tree], args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Iterator[Taps]:
    names = names_in(fn, args, kwargs)
    with outside_any_trace(f"calls {caller}"), torch.inference_mode(False), torch.enable_grad(), leaving_buffers(names):
        yield Taps(caller, fn, names, kwargs)


def several(wrt: object) -> list[Any] | None:
    """The items of a list, a tuple or an iterator such as `model.parameters()`. None for anything else."""
    return list(wrt) if isinstance(wrt, (list, tuple, Iterator)) else None


def _selected(kept: KeepingTap, index: Any) -> Tensor:
    try:
        return kept.tensor if index is None else kept.tensor[index]
    except (IndexError, TypeError, ValueError) as error:
        raise GraphSurgeonError(
            f"Cannot index `{kept.label}`, of shape {tuple(kept.tensor.shape)}, with {index!r}: {error}. The index "
            "counts the batch dimension too."
        ) from None


def _differentiate(
    taps: Taps,
    caller: str,
    args: Tree,
    kwargs: Mapping[str, Any],
    of: Rule,
    index: Any,
    wrt: list[Rule],
    optional: Collection[Rule] = (),
) -> tuple[Tensor, dict[Rule, list[Watched]]]:
    """The selection, and each call of each site in `wrt`."""
    kept, watched = KeepingTap(caller, of.label), {rule: WatchedCalls(caller, rule.label) for rule in wrt}
    # Later rules go around earlier ones, so on the way into a module they come first.
    steps: list[Any] = [*watched.items()]
    steps.insert(0 if of.role == "input" else len(steps), (of, kept))
    taps.call(args, kwargs, dict(steps), optional)
    return _selected(kept, index), {rule: each.calls for rule, each in watched.items()}


def grad(
    fn: Callable[..., Tree],
    args: Tree,
    kwargs: Mapping[str, Any] | None = None,
    *,
    of: Site = "output",
    index: Any = None,
    wrt: Site | Iterable[Site] = 0,
    create_graph: bool = False,
) -> Tree:
    """The gradient of `of[index].sum()` with respect to `wrt`, both of them sites.

    `.grad`, `requires_grad` and buffers stay as they are, and no input or weight has to require grad.

    It runs nothing past the last site if each site names its call, as "layer2#0" does, or if `fn` is an
    `nn.Sequential` of PyTorch's own layers. Otherwise the call runs on, to see that no site has a second value.

    Args:
        fn: A module, or any callable.
        args: A tuple of arguments, or one tensor.
        kwargs: Keyword arguments.
        of: A site that is one tensor.
        index: As in `value[index]`, batch dimension included.
        wrt: A site, a weight or an argument's tensor, whose structure the result has. A pattern or a class with several
            matches gives a dict by their names, and a list gives a list. All come from one forward and one backward.
        create_graph: Make the result differentiable.

    Example:
        >>> gs.grad(lambda x: x * x, torch.tensor([1.0, 3.0]), index=1)
        tensor([0., 6.])
    """
    args, kwargs = require_call("gs.grad", fn, args, kwargs)
    given = several(wrt)
    arguments = {id(value): key for key, value in (*enumerate(args), *kwargs.items()) if isinstance(value, Tensor)}
    sites: list[Any] = [arguments.get(id(site), site) for site in ([wrt] if given is None else given)]
    with tapping("gs.grad", fn, args, kwargs) as taps, ExitStack() as stack:
        weights = [{name: stack.enter_context(watched_weight(name, t)) for name, t in taps.weights(s)} for s in sites]
        groups = [[] if found else taps.rules(site) for site, found in zip(sites, weights, strict=True)]
        rule, sources = taps.rule(of), [source for group in groups for source in group]
        # A pattern also fits modules that are never called, such as a ModuleList, and those that are called twice.
        optional = {source for group in groups if len(group) > 1 for source in group}
        selection, watched = _differentiate(taps, "gs.grad", args, kwargs, rule, index, sources, optional)
        by_name = [found or _calls_by_name(taps, group, watched) for found, group in zip(weights, groups, strict=True)]
        calls = [call for each in by_name for call in each.values()]
        slopes = iter(gradients_at(selection.sum(), rule.label, calls, create_graph))
    results = [
        {name: next(slopes) for name in each} if len(found or group) > 1 else next(slopes)
        for each, found, group in zip(by_name, weights, groups, strict=True)
    ]
    return results[0] if given is None else results


def _calls_by_name(taps: Taps, group: list[Rule], watched: dict[Rule, list[Watched]]) -> dict[str, Watched]:
    if not any(watched[source] for source in group):
        taps.missed(group[0])
    return {
        taps.label_of(source, number) if len(watched[source]) > 1 else source.label: call
        for source in group
        for number, call in enumerate(watched[source])
    }


@dataclass
class Maximized:
    """What `gs.maximize_activation` gives."""

    input: Tensor
    history: list[float]  # The mean of the selection before each step.


def maximize_activation(
    fn: Callable[..., Tree],
    start: Tensor,
    *,
    of: Site,
    index: Any,
    steps: int = 100,
    step_size: float = 0.05,
    l2: float = 0.0,
    total_variation: float = 0.0,
    jitter: int = 0,
    clamp: tuple[float, float] | None = None,
    seed: int = 0,
    progress: bool | None = None,
) -> Maximized:
    """Find an input that raises the mean of `of[index]`, by Adam from `start`.

    After the first step, only the layers up to `of` run.

    Args:
        fn: A module, or any callable that takes one tensor.
        start: The first input, with a batch and a channel dimension ahead of any spatial ones. It is not changed.
        of: A site that is one tensor.
        index: As in `value[index]`, batch dimension included.
        steps: How many steps to take.
        step_size: Adam's learning rate.
        l2: The weight of a penalty on the input's mean square.
        total_variation: The weight of a penalty on the mean absolute difference between spatial neighbours.
        jitter: Roll the input by up to this much along each spatial dimension, at random, before each step.
        clamp: Keep the input within this range.
        seed: For the jitter.
        progress: Whether to show a progress bar. By default it shows in a terminal or a notebook.

    Example:
        >>> found = gs.maximize_activation(torch.neg, torch.zeros(1, 2), of="output", index=(0, 1), clamp=(-1, 1))
        >>> found.input
        tensor([[ 0., -1.]])
    """
    caller = "gs.maximize_activation"
    if not (callable(fn) and isinstance(start, Tensor) and start.is_floating_point()):
        raise GraphSurgeonError(f"{caller} takes a model and a floating tensor to start from.")
    require_count(steps=steps, jitter=jitter, least=0)
    spatial = list(range(2, start.ndim))
    if (jitter or total_variation) and not spatial:
        raise GraphSurgeonError(
            f"`jitter` and `total_variation` act on dimensions 2 and up, and `start` has shape {tuple(start.shape)}."
        )
    generator, history = torch.Generator().manual_seed(seed), []
    with tapping(caller, fn, (start,), {}) as taps, progress_bar("Maximizing", steps, progress) as advance:
        x = (start.detach().clone() if clamp is None else start.detach().clamp(*clamp)).requires_grad_()
        optimizer, rule, source = torch.optim.Adam([x], step_size, maximize=True), taps.rule(of), taps.rule(0)
        for _ in range(steps):
            shifts = torch.randint(-jitter, jitter + 1, (len(spatial),), generator=generator, device="cpu").tolist()
            shown = x.detach().roll(shifts, spatial) if jitter else x.detach()
            selection, watched = _differentiate(taps, caller, (shown,), {}, rule, index, [source])
            history.append(selection.detach().mean())
            (slope,) = gradients_at(selection.mean(), rule.label, watched[source])
            x.grad = (slope.roll([-shift for shift in shifts], spatial) if jitter else slope).contiguous()
            if l2 or total_variation:
                roughness = sum(x.diff(dim=dim).abs().mean() for dim in spatial if x.shape[dim] > 1)
                (-l2 * x.square().mean() - total_variation * roughness).backward()
            optimizer.step()
            if clamp is not None:
                x.detach().clamp_(*clamp)
            advance(1)
    return Maximized(x.detach(), torch.stack(history).tolist() if history else [])
