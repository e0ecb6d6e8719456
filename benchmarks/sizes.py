"""Training runs whose sizes change at every step, through `gs.compile` and beside `torch.compile`."""

import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F

import graphsurgeon as gs
from benchmarks import losses
from benchmarks.timing import Row, Settings, assert_agree, first_line

Loss = Callable[..., torch.Tensor]
Batch = tuple[torch.Tensor, ...]


class ShiftedSoftplus(nn.Module):
    def forward(self, x):
        return F.softplus(x) - 0.6931471805599453


def _two_layers(first: int, width: int, last: int) -> nn.Module:
    return nn.Sequential(nn.Linear(first, width), ShiftedSoftplus(), nn.Linear(width, last))


class SchNet(nn.Module):
    """Schütt et al. (2017): continuous-filter convolutions over the pairs of atoms within a cutoff."""

    def __init__(self, width: int, layers: int, gaussians: int = 50, cutoff: float = 5.0) -> None:
        super().__init__()
        self.cutoff, self.embedding = cutoff, nn.Embedding(10, width)
        self.register_buffer("centres", torch.linspace(0, cutoff, gaussians))
        self.filters = nn.ModuleList(_two_layers(gaussians, width, width) for _ in range(layers))
        self.inward = nn.ModuleList(nn.Linear(width, width, bias=False) for _ in range(layers))
        self.outward = nn.ModuleList(_two_layers(width, width, width) for _ in range(layers))
        self.readout = _two_layers(width, width // 2, 1)

    def forward(self, kinds, positions, pairs, molecule, molecules):
        source, target = pairs
        distance = (positions[target] - positions[source]).norm(dim=-1)
        basis = torch.exp(-10 * (distance[:, None] - self.centres) ** 2)
        envelope = 0.5 * (torch.cos(distance * torch.pi / self.cutoff) + 1)
        h = self.embedding(kinds)
        for filters, inward, outward in zip(self.filters, self.inward, self.outward, strict=True):
            messages = inward(h).index_select(0, source) * (filters(basis) * envelope[:, None])
            h = h + outward(h.new_zeros(len(h), h.shape[1]).index_add(0, target, messages))
        return h.new_zeros(molecules).index_add(0, molecule, self.readout(h).squeeze(-1))

    def loss(self, kinds, positions, pairs, molecule, energies, forces):
        positions.requires_grad_()
        energy = self(kinds, positions, pairs, molecule, len(energies))
        force = -torch.autograd.grad(energy.sum(), positions, create_graph=True)[0]
        return F.mse_loss(energy, energies) + 10 * F.mse_loss(force, forces)


def molecules(count: int, cutoff: float = 5.0) -> Batch:
    """A batch of random molecules of 9 to 29 atoms."""
    molecule = torch.arange(count).repeat_interleave(torch.randint(9, 30, (count,)))
    positions = 1.8 * torch.randn(len(molecule), 3)
    near = (torch.cdist(positions, positions) < cutoff) & (molecule[:, None] == molecule)
    pairs = near.fill_diagonal_(False).nonzero().T.contiguous()
    kinds = torch.randint(10, molecule.shape)
    return kinds, positions, pairs, molecule, torch.randn(count), torch.randn_like(positions)


def _by_torch_compile(loss: Loss) -> Loss:
    torch._dynamo.reset()
    compiled = torch.compile(loss)

    def traced(*batch: torch.Tensor) -> torch.Tensor:
        with torch._dynamo.config.patch(trace_autograd_ops=True):
            return compiled(*batch)

    return traced


def _timed(loss: Loss, net: nn.Module, batch: Batch, settings: Settings) -> tuple[float, list[torch.Tensor]]:
    """On a CPU a first step waits for a compiler in another process, so only the wall clock sees all of it."""
    batch = tuple(tensor.detach().requires_grad_(tensor.requires_grad) for tensor in batch)
    weights, start = list(net.parameters()), time.perf_counter()
    (value := loss(*batch)).backward(inputs=weights)
    if not settings.is_cpu:
        torch.accelerator.synchronize()
    seconds, found = time.perf_counter() - start, [value, *(w.grad for w in weights if w.grad is not None)]
    net.zero_grad()
    return seconds, found


def race(title: str, net: nn.Module, loss: Loss, batches: Sequence[Batch], settings: Settings) -> Iterator[Row]:
    """Each contender starts cold, and takes turns with eager PyTorch on every batch."""
    contenders: dict[str, Callable[[Loss], Any]] = {"gs.compile": gs.compile}
    contenders |= {} if settings.quick else {"fuse=True": lambda loss: gs.compile(loss, fuse=True)}
    contenders |= {"torch.compile": _by_torch_compile} if settings.peers else {}
    _timed(loss, net, batches[0], settings)
    ones = torch.ones(8, device=settings.device, requires_grad=True)
    gs.compile(torch.sum, fuse=not settings.quick)(ones).backward()  # Imports are not timed.
    for name, make in contenders.items():
        slow, fast = [], []
        try:
            with tempfile.TemporaryDirectory() as cache:
                os.environ["TORCHINDUCTOR_CACHE_DIR"], other = cache, make(loss)
                for batch in batches:
                    (before, expected), (after, found) = (_timed(each, net, batch, settings) for each in (loss, other))
                    assert_agree(found, expected, 2e-2)
                    slow.append(before)
                    fast.append(after)
        except Exception as error:
            yield Row(title, f"speedup of {name}", None, note=first_line(error))
            continue
        half = len(batches) // 2
        note = f"{sum(slow):.1f} s / {sum(fast):.1f} s"
        yield Row(title, f"speedup of {name}, from the first step on", sum(slow) / sum(fast), note=note)
        yield Row(title, f"speedup of {name}, in the second half", sum(slow[half:]) / sum(fast[half:]))
        yield Row(title, f"first step of {name}, seconds", fast[0], note=f"the second takes {fast[1]:.2f}")


def batch_sizes(settings: Settings) -> Iterator[Row]:
    most = settings.size(64, 4096, 20_000)
    with torch.device(settings.device):
        work, counts = losses.signed_distance(2), random.Random(0).sample(range(most // 2, most), settings.size(4, 40))
        batches = [(torch.randn(count, 3, requires_grad=True),) for count in counts]
    yield from race(f"sizes: signed distance, {len(counts)} batch sizes", work.net, work.loss, batches, settings)


def atoms_and_pairs(settings: Settings) -> Iterator[Row]:
    with torch.device(settings.device):
        net = SchNet(settings.size(16, 128), settings.size(1, 3))
        batches = [molecules(settings.size(2, 16, 128)) for _ in range(settings.size(4, 100))]
    yield from race(f"sizes: SchNet on forces, {len(batches)} batches", net, net.loss, batches, settings)


def nothing_to_save(settings: Settings) -> Iterator[Row]:
    width, lengths = settings.size(16, 128, 512), random.Random(0).choices(range(32, 128), k=settings.size(4, 300))
    with torch.device(settings.device):
        layers = [nn.TransformerEncoderLayer(width, 4, 4 * width, 0.0, batch_first=True) for _ in range(2)]
        net = nn.Sequential(nn.Embedding(256, width), *layers, nn.Linear(width, 256))
        batches = [tuple(torch.randint(256, (2, settings.size(2, 8, 64), length))) for length in lengths]

    def loss(ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(net(ids).flatten(0, 1), labels.flatten())

    yield from race(f"sizes: nothing to save, {len(batches)} steps", net, loss, batches, settings)


PARTS = (batch_sizes, atoms_and_pairs, nothing_to_save)
