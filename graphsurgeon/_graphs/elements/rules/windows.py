"""Convolution, pooling and interpolation. Each of their spatial dimensions can be followed by itself."""

import functools
from collections.abc import Iterator

import numpy as np
import torch

from graphsurgeon._graphs.elements.relations import (
    MIXED,
    Dims,
    Groups,
    Mask,
    Pairs,
    Positions,
    Relation,
    Reshape,
    Reverse,
    compact,
)
from graphsurgeon._graphs.elements.rules.table import Known, Link, by_channel, is_zero, keeping, mapped, rule
from graphsurgeon._graphs.kernels.graph import Step

_PROBES_AT_ONCE = 2**22


def spatial_dims(step: Step) -> int:
    return step.out.ndim - 2 if step.name == "convolution" else next(int(c) for c in step.name if c.isdigit())


def window_of(step: Step) -> list[tuple[int, int, int, int]]:
    """The kernel size, stride, padding and dilation along each spatial dimension."""
    count = spatial_dims(step)
    kernel = step["kernel_size"] or step["weight"].shape[2:]
    options = (kernel, step["stride"] or kernel, step["padding"] or [0], step["dilation"] or [1])
    return list(zip(*(list(option) * (count // len(option)) for option in options), strict=True))


def _taps(wide: int, narrow: int, window: tuple[int, ...]) -> tuple[Positions, ...]:
    """For each tap that falls inside: its position in the wide tensor, in the narrow one, and in the kernel."""
    kernel, stride, padding, dilation = window
    steps, taps = np.indices((narrow, kernel))
    positions = steps * stride - padding + taps * dilation
    inside = (positions >= 0) & (positions < wide)
    return positions[inside], steps[inside], taps[inside]


@functools.lru_cache(maxsize=512)
def _sliding(dim: int, wide: int, narrow: int, window: tuple[int, ...]) -> Relation:
    positions, steps, _ = _taps(wide, narrow, window)
    return Pairs(dim, positions, steps, (wide, narrow))


@functools.lru_cache(maxsize=512)
def _tapped(dim: int, wide: int, narrow: int, window: tuple[int, ...], transposed: bool) -> Relation:
    positions, steps, taps = _taps(wide, narrow, window)
    return Pairs(dim, taps, positions if transposed else steps, (window[0], wide if transposed else narrow))


class _SparseConvolution:
    """With zeros in the weight the dimensions no longer separate, so convolve the mask itself."""

    def __init__(self, step: Step, zeros: Mask) -> None:
        self._shapes = step["input"].shape[1:], step.out.shape[1:]
        self._weight = torch.from_numpy(~zeros).expand(step["weight"].shape).float().contiguous()
        self._options = step.args[3:]

    def source_of(self, dim: int) -> int | None:
        return MIXED if dim else dim

    def _batch(self, mask: Mask, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.from_numpy(mask.astype(np.float32)).flatten(0, 1).expand(-1, *shape).contiguous()

    def forward(self, mask: Mask) -> Mask:
        counts = torch.ops.aten.convolution(self._batch(mask, self._shapes[0]), self._weight, None, *self._options)
        return compact((counts > 0.5).unflatten(0, mask.shape[:2]).numpy())

    def backward(self, mask: Mask) -> Mask:
        marked = self._batch(mask, self._shapes[1])
        source, wanted = marked.new_zeros(len(marked), *self._shapes[0]), [True, False, False]
        counts = torch.ops.aten.convolution_backward(marked, source, self._weight, None, *self._options, wanted)[0]
        return compact((counts > 0.5).unflatten(0, mask.shape[:2]).numpy())


@rule("convolution")
def _convolution(step: Step, known: Known) -> Iterator[Link]:
    source, weight, out, groups, transposed = (
        step["input"],
        step["weight"],
        step.out,
        step["groups"],
        step["transposed"],
    )
    wide, narrow = (out, source) if transposed else (source, out)
    spans = [(dim, wide.shape[dim], narrow.shape[dim], window) for dim, window in enumerate(window_of(step), 2)]
    if (zeros := known.if_finite(step, known.where(weight, is_zero), source)) is not None:
        yield source, out, _SparseConvolution(step, zeros)
    else:
        slides = [Reverse(_sliding(*span)) if transposed else _sliding(*span) for span in spans]
        channels = Groups(1, groups, (source.shape[1], out.shape[1]))
        yield source, out, Groups(1, groups, (source.shape[1],) * 2), *slides, channels
    spatial, kernel = range(2, out.ndim), weight.shape[2:]
    to_channels: list[Relation | None] = [mapped(weight, [None, 0, *spatial])]
    if transposed:  # The weight is (groups x inputs, outputs of a group, ...).
        to_channels = [
            Reshape(weight.shape, (groups, weight.shape[0] // groups, *weight.shape[1:])),
            Dims(out.ndim + 1, (None, 0, 2, *(dim + 1 for dim in spatial))),
            Reshape((out.shape[0], groups, *weight.shape[1:]), (*out.shape[:2], *kernel)),
        ]
    yield weight, out, *to_channels, *(_tapped(*span, transposed) for span in spans)
    yield by_channel(step["bias"], out)


def _spans(step: Step) -> list[tuple[int, int, int]]:
    source, out = step["self"], step.out
    return [(dim, source.shape[dim], out.shape[dim]) for dim in range(out.ndim - spatial_dims(step), out.ndim)]


@rule("max_pool2d_with_indices max_pool3d_with_indices max_pool2d avg_pool2d avg_pool3d")
def _pool(step: Step, known: Known) -> Iterator[Link]:
    slides = [_sliding(*span, window) for span, window in zip(_spans(step), window_of(step), strict=True)]
    return ((step["self"], out, *slides) for out in step.outputs)


@rule("_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d")
def _adaptive_pool(step: Step, known: Known) -> Iterator[Link]:
    relations = []
    for dim, size, count in _spans(step):
        pairs = [(i, j) for j in range(count) for i in range(j * size // count, -(-(j + 1) * size // count))]
        sources, targets = np.array(pairs).T
        relations.append(Pairs(dim, sources, targets, (size, count)))
    return ((step["self"], out, *relations) for out in step.outputs)


@rule(
    "upsample_nearest1d upsample_nearest2d upsample_nearest3d _upsample_nearest_exact1d _upsample_nearest_exact2d "
    "_upsample_nearest_exact3d upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d "
    "_upsample_bilinear2d_aa _upsample_bicubic2d_aa"
)
def _interpolate(step: Step, known: Known) -> Iterator[Link]:
    """Found by interpolating impulses along one dimension at a time, so that rounding picks the kernel's own taps."""
    source, spans, relations = step["self"], _spans(step), []
    dtype = torch.float64 if source.dtype == torch.float64 else torch.float32
    for dim, size, count in spans:
        found = []
        # The other dimensions change size too, or kernels would take a short cut for equal sizes.
        shape = [size if other == dim else 1 for other, _, _ in spans]
        sizes = [count if other == dim else 1 + (old != new) for other, old, new in spans]
        for positions in torch.arange(size, device="cpu").split(max(1, _PROBES_AT_ONCE // max(size, count))):
            impulses = torch.nn.functional.one_hot(positions, size).to(dtype).view(-1, 1, *shape)
            responses = step.run(lambda _, probe=impulses: probe, output_size=sizes)[0]  # type: ignore[misc]
            reached = responses.movedim(dim, 1).flatten(2).ne(0).any(2).nonzero()
            found.append(torch.stack([positions[reached[:, 0]], reached[:, 1]]))
        sources, targets = torch.cat(found, 1).numpy()
        relations.append(Pairs(dim, sources, targets, (size, count)))
    yield source, step.out, *relations


@rule("grid_sampler_2d grid_sampler_3d cudnn_grid_sampler")
def _grid_sample(step: Step, known: Known) -> Iterator[Link]:
    (source, grid), out = step.args[:2], step.out
    known.bounds.add(step)
    yield source, out, keeping(source, out, (0, 1))
    yield grid, out, mapped(grid, [0, None, *range(1, out.ndim - 1)])
