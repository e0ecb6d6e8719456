"""A shared call beside an eager one."""

import torch
from torch.utils._pytree import tree_leaves

import graphsurgeon as gs
from graphsurgeon._train.share.dispatch import FAILED


def answers(prompts=1, count=4, prompt=12, answer=4, words=50, seed=0):
    """Ids of several answers to each prompt. Every answer starts with another word."""
    generator = torch.Generator().manual_seed(seed)
    start = torch.randint(3, words, (prompts, prompt), generator=generator).repeat_interleave(count, 0)
    rest = torch.randint(3, words, (prompts * count, answer), generator=generator)
    rest[:, 0] = 3 + torch.arange(len(rest))
    return torch.cat([start, rest], 1)


def padded(ids, side="right", most=3):
    """The ids with their rows cut to different lengths, and their mask."""
    result, mask = torch.zeros_like(ids), torch.zeros_like(ids)
    for row, line in enumerate(ids):
        size = len(line) - row % (most + 1)
        part = slice(size) if side == "right" else slice(len(line) - size, None)
        result[row, part], mask[row, part] = line[:size], 1
    return result, mask


def distinct_prefixes(ids):
    return len({tuple(row[: end + 1]) for row in ids.tolist() for end in range(len(row))})


def outcome(fn, parameters, *args, order=1, **kwargs):
    """The results, their gradients of each order, and the random state."""
    torch.manual_seed(1)
    results = [each for each in tree_leaves(fn(*args, **kwargs)) if isinstance(each, torch.Tensor)]
    assert all(type(each) is torch.Tensor for each in results)
    found, level = [*results, torch.get_rng_state()], results
    for remaining in reversed(range(order)):
        level = [each for each in level if each is not None and each.requires_grad]
        if level:
            loss = sum(
                (each * torch.linspace(-1, 2, each.numel(), device=each.device).view(each.shape)).sin().sum().real
                for each in level
            )
            level = torch.autograd.grad(loss, parameters, create_graph=remaining > 0, allow_unused=True)
            found += level
    return found


def _largest(tensor):
    has_size = tensor is not None and tensor.numel() and (tensor.is_floating_point() or tensor.is_complex())
    return float(tensor.detach().abs().nan_to_num(0, 0, 0).max()) if has_size else 0


def assert_alike(found, expected, tolerance):
    assert (ours := [each is None for each in found]) == [each is None for each in expected], ours
    floor = 1e-3 * max([1e-6, *map(_largest, expected)])
    for a, b in zip(found, expected, strict=True):
        if b is not None:
            atol = tolerance * (_largest(b) + floor) * (b.is_floating_point() or b.is_complex())
            torch.testing.assert_close(a, b, rtol=0, atol=atol, equal_nan=True)


def shared_like_eager(fn, *args, parameters=None, order=1, tolerance=1e-4, padding_mask=None, **kwargs):
    """The report of a shared call, which has done all that an eager one does."""
    shared = gs.share(fn, padding_mask=padding_mask)
    parameters = [each for each in parameters or shared.parameters() if each.requires_grad]
    expected = outcome(fn, parameters, *args, order=order, **kwargs)
    assert_alike(outcome(shared, parameters, *args, order=order, **kwargs), expected, tolerance)
    assert not (failed := [end for end in shared.gs_report.ends if end.reason.startswith(FAILED)]), failed
    return shared.gs_report
