"""A wide layer and its loss in pieces, against eager PyTorch."""

import copy
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import graphsurgeon as gs
from graphsurgeon._show.measure.benchmark import Clock, _peak_bytes

WORDS, SHAPE = 2000, (3, 80)
LOGITS = 4 * WORDS * SHAPE[0] * SHAPE[1]


class Tied(nn.Module):
    def __init__(self, bias=True):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(WORDS, 8), nn.Linear(8, 8), nn.Linear(8, WORDS, bias=bias)
        self.head.weight = self.embed.weight

    def forward(self, ids):
        return self.head(self.mix(self.embed(ids)).tanh())


@pytest.fixture
def net():
    torch.manual_seed(0)
    return Tied()


@pytest.fixture
def ids():
    return torch.randint(WORDS, SHAPE, generator=torch.Generator().manual_seed(1))


def tokens(logits, ids, **options):
    return F.cross_entropy(logits.flatten(0, 1), ids.flatten(), **options)


def distilled(net, ids):
    with torch.no_grad():
        teacher = (net(ids.flip(1)) / 2).softmax(-1)
    return F.kl_div((net(ids) / 2).log_softmax(-1), teacher, reduction="batchmean")


def scaled_in_place(net, ids):
    logits = net(ids)
    earlier = logits[:, :-1]
    logits /= 3
    return tokens(earlier, ids[:, 1:])


def chosen(net, ids):
    logits = net(ids)
    return ((logits.gather(-1, ids[..., None])[..., 0] - logits.logsumexp(-1)).mean(1).sigmoid()).sum()


def under_autocast(net, ids):
    with torch.autocast("cpu", torch.bfloat16):
        return tokens(net(ids).float(), ids)


LOSSES = {
    "mean": lambda net, ids: tokens(net(ids), ids),
    "shifted": lambda net, ids: tokens(net(ids)[:, :-1].contiguous(), ids[:, 1:], reduction="sum") / 100,
    "ignored": lambda net, ids: tokens(net(ids), ids.where(ids % 3 > 0, -100), weight=torch.arange(WORDS) / WORDS),
    "all ignored": lambda net, ids: tokens(net(ids), torch.full_like(ids, -100)),
    "sharp": lambda net, ids: tokens(net(ids) * 200, ids) / 200,
    "smoothed": lambda net, ids: tokens(net(ids), ids.where(ids % 3 > 0, -100), label_smoothing=0.1),
    "by token": lambda net, ids: tokens(net(ids), ids, reduction="none").square().mean(),
    "classes in the middle": lambda net, ids: F.cross_entropy(net(ids).transpose(1, 2), ids),
    "masked rows": lambda net, ids: F.cross_entropy(net(ids)[ids % 2 > 0], ids[ids % 2 > 0]),
    "fewer words": lambda net, ids: tokens(net(ids)[..., 5:], ids // 2),
    "capped": lambda net, ids: tokens((net(ids) / 5).tanh() * 5 * (ids[:1, :, None] % 2 + 1), ids),
    "each sequence": lambda net, ids: sum(F.cross_entropy(a, b) for a, b in zip(net(ids), ids, strict=True)),
    "indexed": lambda net, ids: net(ids).flatten(0, 1).log_softmax(-1)[torch.arange(ids.numel()), ids.flatten()].mean(),
    "squared": lambda net, ids: F.mse_loss(net(ids), net(ids.flip(0)).detach()),
    "binary": lambda net, ids: F.binary_cross_entropy_with_logits(net(ids), net(ids.flip(0)).detach().sigmoid()),
    "einsum": lambda net, ids: tokens(torch.einsum("btd,vd->btv", net.embed(ids), net.head.weight), ids),
    "distilled": distilled,
    "in place": scaled_in_place,
    "chosen": chosen,
    "autocast": under_autocast,
}


def step(fn, net, ids):
    net.zero_grad()
    loss = fn(ids)
    loss.backward()
    return loss.detach(), [weight.grad for weight in net.parameters()]


def peak(fn, net, ids):
    return _peak_bytes(lambda: step(fn, net, ids), Clock(ids.device))


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_fits_in_less_than_its_logits(name, net, ids):
    def loss(ids):
        return LOSSES[name](net, ids)

    small = gs.checkpoint(loss, budget=int(0.8 * LOGITS))
    assert max(peak(small, net, ids) for _ in range(2)) <= 0.8 * LOGITS
    tolerance = {"atol": 2e-3, "rtol": 3e-2} if name == "autocast" else {"atol": 2e-5, "rtol": 1e-4}
    assert_close(step(small, net, ids), step(loss, net, ids), equal_nan=True, **tolerance)
    assert "rows at a time" in " ".join(str(small.gs_report).split())


@pytest.mark.parametrize("name", ["mean", "chosen"])
def test_second_derivatives(name, net, ids):
    net.double()

    def penalty(fn):
        grads = torch.autograd.grad(fn(ids), list(net.parameters()), create_graph=True)
        return sum(grad.square().sum() for grad in grads)

    def loss(ids):
        return LOSSES[name](net, ids)

    small = gs.checkpoint(loss, budget=2 * LOGITS)
    assert_close(step(lambda _: penalty(small), net, ids), step(lambda _: penalty(loss), net, ids))
    assert small.gs_report.heads


def test_the_plan_counts_a_gradient_inside_the_call(net, ids):
    def loss(ids):
        value = tokens(net(ids), ids)
        return value + torch.autograd.grad(value, net.mix.weight, create_graph=True)[0].square().sum()

    small = gs.checkpoint(loss, budget=2 * LOGITS, strict=False)
    with warnings.catch_warnings(action="ignore", category=gs.FallbackWarning):
        assert_close(step(small, net, ids), step(loss, net, ids))
    assert peak(small, net, ids) <= 1.02 * small.gs_report.peak_bytes and small.gs_report.heads


def test_a_share_is_of_the_peak_with_whole_logits_and_a_large_budget_changes_no_bit(net, ids):
    def loss(ids):
        return tokens(net(ids), ids)

    plain, small, large = peak(loss, net, ids), gs.checkpoint(loss, budget=0.2), gs.checkpoint(loss, budget=5 * LOGITS)
    peaks = [peak(small, net, ids) for _ in range(2)]
    assert max(peaks) <= small.gs_report.peak_bytes <= 0.2 * plain
    assert small.gs_report.plain_bytes == pytest.approx(plain, rel=0.05)
    assert_close(step(large, net, ids), step(loss, net, ids), rtol=0, atol=0)
    assert not large.gs_report.heads


def test_a_budget_that_only_a_plainer_loss_would_meet(net, ids):
    def loss(ids):
        logits = net(ids)
        return (logits.sin() * logits.cos() * logits.softmax(-1) * logits.tanh()).sum()

    small = gs.checkpoint(loss, budget=int(3.1 * LOGITS))
    with pytest.warns(gs.FallbackWarning, match="a second time"):
        assert_close(step(small, net, ids), step(loss, net, ids), atol=1e-4, rtol=1e-4)
    assert peak(small, net, ids) <= 3.1 * LOGITS


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, grad):
        return -grad


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.mul_(2))
        ctx.save_for_backward(x)
        return x

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos()


def hooked(logits):
    logits.register_hook(lambda grad: 3 * grad)
    return logits


def written_in_part(logits):
    logits[:, 0] = 0
    logits[1].mul_(2)
    return logits


def written_past_autograd(logits):
    logits.detach().mul_(2)
    logits.data[0] = 1
    return logits


@pytest.mark.parametrize(
    "change",
    [
        *(Reversed.apply, Doubled.apply, hooked, written_in_part, written_past_autograd),
        *(lambda x: x - x.mean(1, keepdim=True), lambda x: x.cumsum(1), lambda x: x.unsqueeze_(0)[0]),
        *(lambda x: F.dropout(x, 0.5), lambda x: x + torch.from_numpy(x.detach().numpy()) + torch.ones_like(x)),
        lambda x: torch.utils.checkpoint.checkpoint(torch.sin, x, use_reentrant=False),
    ],
)
def test_whatever_needs_whole_logits_gets_them(change, net, ids):
    def loss(ids):
        torch.manual_seed(0)
        return tokens(change(net(ids)), ids)

    small = gs.checkpoint(loss, budget=LOGITS, strict=False)
    with warnings.catch_warnings(action="ignore", category=gs.FallbackWarning):
        for _ in range(2):
            assert_close(step(small, net, ids), step(loss, net, ids), atol=2e-5, rtol=1e-4)
    assert small.gs_report.heads


@pytest.fixture
def both(net):
    return gs.checkpoint(lambda ids: (tokens(logits := net(ids), ids), logits), budget=LOGITS)


@pytest.mark.parametrize("fused", [False, True])
def test_kept_logits_are_those_of_the_weights_before_the_step(fused, both, net, ids):
    expected, (loss, logits) = net(ids).detach(), both(ids)
    loss.backward()
    torch.optim.SGD(net.parameters(), 10.0, fused=fused).step()
    assert _peak_bytes(lambda: logits.argmax(-1), Clock(ids.device)) < LOGITS
    assert torch.equal(logits.argmax(-1), expected.argmax(-1))
    assert_close(logits[0, 0].tolist(), expected[0, 0].tolist())
    assert_close(copy.deepcopy(logits.detach()), expected)


@pytest.mark.parametrize("write", [lambda w: w.detach().add_(1), lambda w: w.data.add_(1)])
def test_kept_logits_refuse_weights_that_were_written(write, both, net, ids):
    logits = both(ids)[1]
    write(net.head.weight)
    with pytest.raises(gs.GraphSurgeonError, match="has been written since"):
        logits.sum()


def test_no_gradient_at_logits_that_went_in_pieces(both, ids):
    loss, logits = both(ids)
    for ask in (logits.retain_grad, lambda: logits.register_hook(print), lambda: torch.autograd.grad(loss, logits)):
        with pytest.raises(gs.GraphSurgeonError, match="no gradient as a whole"):
            ask()


def test_a_loss_outside_the_call(net, ids):
    small = gs.checkpoint(net, budget=LOGITS)
    assert max(peak(lambda ids: chosen(small, ids), net, ids) for _ in range(2)) <= LOGITS
    assert_close(step(lambda ids: chosen(small, ids), net, ids), step(lambda ids: chosen(net, ids), net, ids))


@pytest.mark.parametrize("is_outside", [False, True])
def test_with_shared_rows(is_outside, net, ids):
    def loss(ids):
        return tokens(net(ids), ids)

    ids[1] = ids[0]
    small = gs.share(gs.checkpoint(loss, budget=LOGITS)) if is_outside else gs.checkpoint(gs.share(loss), budget=LOGITS)
    assert max(peak(small, net, ids) for _ in range(2)) <= LOGITS
    assert_close(step(small, net, ids), step(loss, net, ids))


@pytest.mark.parametrize("bf16", [False, True])
def test_lora_under_trainer(bf16, ids, tmp_path):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    pytest.importorskip("accelerate")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=WORDS, tie_word_embeddings=False, use_cache=False, **sizes)
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    options = {"max_steps": 2, "per_device_train_batch_size": 3, "learning_rate": 0.1, "optim": "sgd", "bf16": bf16}
    data = [{"input_ids": row, "labels": row} for row in ids]

    def trained(wrap):
        torch.manual_seed(0)
        model = wrap(peft.get_peft_model(transformers.LlamaForCausalLM(config), lora))
        arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[], save_strategy="no", **options)
        loss = transformers.Trainer(model, arguments, train_dataset=data).train().training_loss
        return model, (loss, [weight for weight in model.parameters() if weight.requires_grad])

    small, found = trained(lambda model: gs.checkpoint(model, budget=LOGITS))
    assert_close(found, trained(lambda model: model)[1], atol=1e-3 if bf16 else 1e-5, rtol=1e-3)
    assert small.gs_report.heads and small.gs_report.peak_bytes <= LOGITS
