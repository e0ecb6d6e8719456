"""Generated programs on batches with planted repeats. Every value is `[4, 6, 6]`, so any step can take any two."""

import random

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.zoo import Exp, Product

CAUSAL = torch.ones(6, 6, dtype=torch.bool).tril()
ORDER = torch.tensor([2, 0, 3, 1])


def _heads(x):
    return x.reshape(4, 6, 2, 3).transpose(1, 2)


def _masks(m):
    keys = m.mask.bool()[:, None, None, :]
    return {
        "none": None,
        "causal": CAUSAL,
        "padded": CAUSAL & keys,
        "keys": keys,
        "window": CAUSAL & ~CAUSAL.tril(-2) & keys,
        "holes": CAUSAL & (torch.arange(36).view(6, 6) % 5 != 1),
        "packed": CAUSAL & torch.block_diag(*[torch.ones(3, 3)] * 2).bool(),
        "by head": torch.stack([CAUSAL, CAUSAL & ~CAUSAL.tril(-3)]),
    }


def _fused(a, b, m, choice):
    kind = choice.choice(list(_masks(m)))
    mask, form = _masks(m)[kind], choice.choice(["bool", "bool", "finite", "infinite", "bias", "learned", "by key"])
    if mask is not None and form != "bool":
        bias = {"bias": torch.arange(36.0).view(6, 6).sin(), "learned": m.weight, "by key": torch.arange(6.0) / 3}
        low = -torch.inf if form == "infinite" else torch.finfo(a.dtype).min
        mask = torch.where(mask, bias.get(form, torch.zeros(())).to(a.dtype), low)
    options = {"is_causal": True} if kind == "causal" and form == "bool" else {"attn_mask": mask}
    k, v = (_heads(each)[:, : choice.choice([1, 2]) if each is b else 2] for each in (b, b * 2))
    out = F.scaled_dot_product_attention(_heads(a), k, v[:, : k.shape[1]], enable_gqa=True, **options)
    return out.transpose(1, 2).reshape(4, 6, 6)


def _by_hand(a, b, m, choice):
    mask, form = _masks(m)[choice.choice(list(_masks(m)))], choice.choice(["add", "fill", "fill_", "where", "late"])
    q, k = _heads(a), _heads(b)
    scores = torch.einsum("bhtd,bhsd->bhts", q, k) if choice.random() < 0.3 else q @ k.mT / 2
    if choice.random() < 0.3:
        scores = scores + choice.choice([m.weight, torch.arange(6.0), torch.arange(6.0)[:, None]])
    if mask is not None:
        scores = {
            "add": lambda: scores + (~mask).to(a.dtype) * torch.finfo(a.dtype).min,
            "fill": lambda: scores.masked_fill(~mask, -1e30 * 10),
            "fill_": lambda: scores.clone().masked_fill_(~mask, torch.finfo(a.dtype).min),
            "where": lambda: torch.where(mask, scores, torch.tensor(-1e35, dtype=a.dtype)),
            "late": lambda: scores.masked_fill(~mask, -1e35).tanh(),
        }[form]()
    weights = scores.softmax(choice.choice([-1, -1, -1, -2]))
    m.kept.append(weights) if choice.random() < 0.2 else None
    return ((weights * choice.choice([1, m.weight])) @ k).transpose(1, 2).reshape(4, 6, 6)


def _no_grad(a, b, m, choice):
    with torch.no_grad():
        return a.add_(b + 1) if choice.random() < 0.3 and a.stride(0) else a * 0.5 + b


def _set_part(a, b, m, choice):
    part = choice.choice([(..., slice(2)), (slice(None), 1), 2, (slice(None), slice(1, None), 0), (..., [1, 3])])
    a[part] = b[part] * 2
    return a


def _filled(a, b, m, choice):
    out = a.new_empty(a.shape)
    out[..., :2], out[..., 2:] = a[..., :2], b[..., 2:]
    return out


def _routed(a, b, m, choice):
    flat, out = a.reshape(24, 6), torch.zeros_like(a.reshape(24, 6))
    best = flat.detach().round(decimals=6).argmax(-1) % 2
    for expert in range(2):
        (chosen,) = torch.where(best == expert)
        out.index_add_(0, chosen, F.linear(flat[chosen], m.weight) * (expert + 1))
    return out.view(4, 6, 6)


def _checkpointed(a, b, m, choice):
    seed = choice.random()

    def block(a):
        return _fused(F.linear(a, m.weight), kept, m, random.Random(seed)) * a

    kept = b * 1
    return checkpoint(block, a * 1, use_reentrant=False)


def _hooked(a, b, m, choice):
    out = a * 1
    if out.requires_grad:
        out.register_hook(lambda gradient: gradient * torch.arange(4.0)[:, None, None])
    return out


def _loss(a, b, m, choice):
    target = torch.arange(24).remainder(7).where(m.mask.flatten() > 0, 6)
    return a + F.cross_entropy(b.reshape(24, 6), target, ignore_index=6, reduction=choice.choice(["mean", "sum"]))


SIMPLE = {
    "add": lambda a, b, m: a + b,
    "mul": lambda a, b, m: (a * b).tanh(),
    "linear": lambda a, b, m: F.linear(a, m.weight, m.weight[0]),
    "addmm": lambda a, b, m: torch.addmm(m.weight[1], a.reshape(-1, 6), m.weight).view(4, 6, 6),
    "left product": lambda a, b, m: m.weight @ a,
    "product": lambda a, b, m: (a @ b).tanh(),
    "positions": lambda a, b, m: a + m.weight,
    "constant": lambda a, b, m: a * torch.arange(6.0)[:, None].remainder(2),
    "by sample": lambda a, b, m: a + torch.tensor([1.0, 1, 2, 1])[:, None, None],
    "masked": lambda a, b, m: a * m.mask[..., None],
    "pooled": lambda a, b, m: a + (b * m.mask[..., None]).sum(1, keepdim=True),
    "norm": lambda a, b, m: F.layer_norm(a, [6], m.weight[0]),
    "group norm": lambda a, b, m: F.group_norm(a, 2),
    "batch norm": lambda a, b, m: F.batch_norm(a, m.mean, m.variance, training=True),
    "convolution": lambda a, b, m: F.conv1d(a, m.weight.view(6, 2, 3), padding=1, groups=3),
    "softmax": lambda a, b, m: a.softmax(-1) + b.log_softmax(1),
    "mean": lambda a, b, m: a - b.mean(0),
    "scan": lambda a, b, m: a.cumsum(-1) + b.cumsum(1),
    "triangle": lambda a, b, m: a.tril(),
    "roll": lambda a, b, m: a.roll(1, -1) + b.flip(-1),
    "shift": lambda a, b, m: torch.cat([m.weight[:1].expand(4, 1, 6), a[:, :-1]], 1),
    "halves": lambda a, b, m: torch.cat([a.chunk(2, -1)[1], b[..., :3], a[..., :0]], -1),
    "batches": lambda a, b, m: torch.cat([a[2:], b[:2]]),
    "stack": lambda a, b, m: torch.stack(a.unbind(1)[::-1], 1),
    "last": lambda a, b, m: a + b[:, -1:],
    "reorder": lambda a, b, m: a[ORDER] + b[:, [0, 0, 1, 5, 4, 3]],
    "pick": lambda a, b, m: a * b[torch.arange(4), m.mask.sum(1) - 1][:, None],
    "chosen": lambda a, b, m: a + b[m.mask.bool()].sum(0),
    "gather": lambda a, b, m: a.gather(-1, m.ids[..., None].expand(4, 6, 6) % 6),
    "scatter": lambda a, b, m: torch.zeros_like(a).scatter_(-1, m.ids[..., None] % 6, b[..., :1]),
    "transpose": lambda a, b, m: a.mT,
    "time first": lambda a, b, m: F.linear(a.transpose(0, 1).reshape(24, 6), m.weight).view(6, 4, 6).transpose(0, 1),
    "merged": lambda a, b, m: a.reshape(4, 36).sin().view(4, 6, 6),
    "shuffled": lambda a, b, m: a.reshape(9, 16).softmax(-1).view(4, 6, 6),
    "cut": lambda a, b, m: a.reshape(2, 2, 3, 2, 6).softmax(-1).flip(3).reshape(4, 6, 6),
    "twice": lambda a, b, m: sum(x[:4, :6, 1:].sum(-1, keepdim=True) * m.mask[..., None] for x in (a, a * 2)) + b,
    "samples": lambda a, b, m: torch.stack(a.unbind()) + torch.cat([b[1]] * 4).view(4, 6, 6),
    "placed": lambda a, b, m: a.masked_scatter((m.ids % 3 == 0)[..., None], b),
    "table": lambda a, b, m: a + m.table[m.ids] * m.weight.repeat(4, 1, 1) + m.weight.expand(4, 6, 6).contiguous(),
    "state": lambda a, b, m: (a * m.mean, m.mean.data.add_(1))[0].detach() + b,
    "view": lambda a, b, m: a[:],
    "contiguous": lambda a, b, m: a.contiguous(),
    "detach": lambda a, b, m: a.detach(),
    "dropout": lambda a, b, m: F.dropout(a, 0.4),
    "noise": lambda a, b, m: a + torch.randn_like(b),
    "function": lambda a, b, m: Product.apply(a, Exp.apply(b.tanh()))[0],
    "branch": lambda a, b, m: a + 1 if a[0, 0].sum() > 0.01234 else b - 1,
    "numbers": lambda a, b, m: a + b.tolist()[1][0][2],
    "add_": lambda a, b, m: a.add_(b + 0),
    "scale_": lambda a, b, m: a.mul_(1.5),
    "position_": lambda a, b, m: (a[..., 1:3].add_(m.weight[:, :2]), a)[1],
    "column_": lambda a, b, m: (a[:, 0].sub_(1), a)[1],
    "relu_": lambda a, b, m: a.relu_(),
    "squeeze_": lambda a, b, m: (a * 1).unsqueeze_(0)[0],
}
STEPS = {name: lambda a, b, m, _, step=step: step(a, b, m) for name, step in SIMPLE.items()} | {
    step.__name__: step
    for step in (_fused, _by_hand, _no_grad, _set_part, _filled, _routed, _checkpointed, _hooked, _loss)
}
_DRAWN = [*STEPS, *["_fused", "_by_hand"] * 7, *["linear", "positions"] * 3]


class Program(nn.Module):
    def __init__(self, seed):
        super().__init__()
        choice, generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.seed, self.steps = seed, choice.choices(_DRAWN, k=choice.randint(2, 7))
        self.steps = self.steps[:3] * 2 if seed % 3 == 0 else self.steps  # As layers repeat.
        self.table = nn.Parameter(torch.randn(9, 6, generator=generator, dtype=torch.float64))
        self.weight = nn.Parameter(torch.randn(6, 6, generator=generator, dtype=torch.float64) / 2)

    def forward(self, ids, mask):
        choice, self.ids, self.mask, self.kept = random.Random(self.seed), ids, mask, []
        self.mean, self.variance = torch.zeros(6, dtype=torch.float64), torch.ones(6, dtype=torch.float64)
        pool = [F.embedding(ids, self.table)]
        for name in self.steps:
            a, b = pool[-choice.randint(1, min(2, len(pool)))], choice.choice(pool)
            pool.append(STEPS[name](a, b, self, choice))
            if choice.random() < 0.3:  # Writes go another way when nobody holds a tensor's other views.
                del pool[:-1], a, b
        return pool[-1], pool[len(pool) // 2] * 1, self.mean, *self.kept


def batch(seed):
    """Rows that are equal, or share prefixes, in any order, with padding on either side."""
    choice = random.Random(seed)
    rows = [[choice.randint(1, 8) for _ in range(6)]]
    rows[0][3:] = rows[0][:3] if choice.random() < 0.2 else rows[0][3:]
    while len(rows) < 4:
        common = choice.choice([2, 3, 4, 5, 6, 6])
        rows.append(choice.choice(rows)[:common] + [choice.randint(1, 8) for _ in range(6 - common)])
    choice.shuffle(rows)
    side, rows = choice.choice([1, -1]), [row[: choice.choice([6, 6, 5, 4])] for row in rows]
    ids = torch.tensor([(row[::side] + [0] * (6 - len(row)))[::side] for row in rows])
    return ids, (ids > 0).long()
