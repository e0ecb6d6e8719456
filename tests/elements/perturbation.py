"""The checker that every element rule goes through: it compares the rules with brute-force perturbation."""

import warnings

import numpy as np
import torch

import graphsurgeon as gs
from graphsurgeon._runs.replay.lowered import lower
from tests.oracle import tensors_in


def by_rules(fn, inputs):
    """The pattern of (input element, output element) by the rules, their ops, and whether they claim to be exact."""
    run = gs.trace(lambda *xs: tensors_in(fn(*(x.clone() for x in xs))), tuple(inputs))
    held = run._outcome().held
    lowered = lower(held)
    starts, ends = ([lowered.values[s] for s in node.outputs] for node in (held.tape.arguments, held.tape.result))
    analysis = lowered.analysis(frozenset(starts))

    def pattern(carry, sources, targets):
        rows = []
        for source in (source for source in sources if source.size):
            masks = carry({source: np.eye(source.size, dtype=bool).reshape(-1, *source.shape)})
            found = [np.broadcast_to(masks.get(t, False), (source.size, *t.shape)) for t in targets]
            rows.append(np.concatenate([mask.reshape(source.size, -1) for mask in found], 1))
        return np.concatenate(rows)

    forward = pattern(analysis.forward, starts, ends)
    assert (forward == pattern(analysis.backward, ends, starts).T).all(), "the two directions disagree"
    return forward, {step.name for step in lowered.graph.steps}, not analysis.known.bounds


class NoTrialRan(AssertionError):
    pass


def by_perturbation(fn, inputs, enough=None, trials=24):
    """Changes one element at a time, around several points. Integers stay within the range that they had."""

    def call(xs):
        torch.manual_seed(0)
        outputs = {id(t): t for t in tensors_in(fn(*(x.clone() for x in xs)))}.values()
        flat = [torch.view_as_real(t).sum(-1) if t.is_complex() else t for t in outputs]
        return torch.cat([t.detach().double().flatten() for t in flat]).numpy()

    def draw(x, style):
        if not x.is_floating_point():
            return torch.randint(2 if x.dtype == torch.bool else int(x.max()) + 1, x.shape, generator=generator).to(x)
        noise = torch.randn(x.shape, generator=generator).to(x)
        return (noise, noise.sigmoid(), noise.round(), noise * 8, 1 + noise.abs(), noise * 0)[style % 6]

    generator, found = torch.Generator().manual_seed(0), None
    for trial in range(trials):
        xs, rows = [draw(x, trial) for x in inputs], []
        try:
            before = call(xs)
            for x in xs:
                others = [draw(x, trial + shift).flatten() for shift in (0, 3 + trial // 6)]
                flat = x.view(-1)
                for i in range(len(flat)):
                    old, changed = flat[i].clone(), np.zeros(len(before), bool)
                    for other in others:
                        flat[i] = other[i]
                        after = call(xs)
                        changed |= (np.abs(after - before) > 1e-11 * (1 + np.abs(before))) & np.isfinite(after + before)
                    flat[i] = old
                    rows.append(changed)
        except RuntimeError:  # Values outside the op's domain.
            continue
        found = np.array(rows) if found is None else found | np.array(rows)
        if enough is not None and trial >= 1 and (found >= enough).all():
            break
    if found is None:
        raise NoTrialRan("every trial raised")
    return found


def check(fn, inputs, exact=True):
    inputs = [x.detach().contiguous() for x in inputs]
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        claimed, ops, claims_exact = by_rules(fn, inputs)
        exact = exact and claims_exact
        truth = by_perturbation(fn, inputs, claimed if exact else np.zeros_like(claimed), 60)
    assert not (truth & ~claimed).any(), f"missed (input, output) {np.argwhere(truth & ~claimed)[:4].tolist()}"
    if exact:
        assert not (claimed & ~truth).any(), f"extra (input, output) {np.argwhere(claimed & ~truth)[:4].tolist()}"
    return ops, claims_exact
