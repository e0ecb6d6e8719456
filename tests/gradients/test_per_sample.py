"""Per-sample gradients against a loop of single-sample backwards."""

import copy
import gc
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils import parametrizations, rnn
from torch.utils.checkpoint import checkpoint

import graphsurgeon as gs
from tests import zoo
from tests.gradients.loop import assert_like_a_loop, by_loop
from tests.models import Masked
from tests.oracle import assert_close, costly_kernels_run_by, kernels_run_by, tensors_in

N = 4  # Also the size of most other dimensions, so that nothing can be found by matching sizes.


class Model(nn.Module):
    def __init__(self, body, **parts):
        super().__init__()
        self.body = body
        for name, part in parts.items():
            setattr(self, name, nn.Parameter(torch.randn(part)) if isinstance(part, tuple) else part)

    def forward(self, *args):
        output = tensors_in(self.body(self, *args))[0]
        return output.sin().reshape(len(output), -1).sum(1)


def _layer(layer, *shape):
    return Model(lambda m, x: m.layer(x), layer=layer), torch.randn(N, *shape)


def _ids(*shape):
    return torch.randint(4, (N, *shape))


def _cell_loop(m, x):
    state = torch.zeros(len(x), 4, dtype=x.dtype)
    state = (state, state) if isinstance(m.cell, nn.LSTMCell) else state
    for step in x.unbind(1):
        state = m.cell(step, state)
    return state


def _experts(m, x):
    choice, out = m.gate(x).argmax(1), torch.zeros_like(x)
    for number, expert in enumerate(m.experts):
        (rows,) = torch.where(choice == number)
        out.index_add_(0, rows, expert(x[rows]))
    return out * m.gate(x)[:, :1]


def _packed(m, x, lengths):
    packed = rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    return rnn.pad_packed_sequence(m.layer(packed)[0], batch_first=True, total_length=4)


def _language_model(family):
    def body(m, ids, mask):
        output = m.net(ids, attention_mask=mask, **({"decoder_input_ids": ids} if family == "t5" else {}))[0]
        return output.log_softmax(-1).gather(2, ids[..., None])[..., 0] * mask

    return Model(body, net=zoo._language_model(family).eval()), _ids(4), torch.ones(N, 4).tril(1).long()


def _unrecorded(m, x):
    h, g = m.a(x), m.b(x)
    with torch.no_grad():
        h[:, -1] *= 3
    g.data.fill_(0.5)
    return h * g


def _force(m, x):
    x = x.detach().requires_grad_()
    return torch.autograd.grad(m.net(x).sum(), x, create_graph=True)[0]


def _vision(name, *args, size=33, **options):
    model = getattr(pytest.importorskip("torchvision").models, name)(*args, num_classes=3, **options).eval()
    for parameter in model.parameters():
        parameter.requires_grad_(parameter.numel() < 40_000).data.add_(torch.randn_like(parameter) * 0.01)
    return _layer(model, 3, size, size)


CASES = {
    "made": lambda: _layer(
        nn.Sequential(Masked(torch.ones(4, 4).tril()), nn.ReLU(), Masked(torch.ones(4, 4).tril(-1))), 4
    ),
    **{
        f"{c.__name__} loop": lambda c=c: (Model(_cell_loop, cell=c(4, 4)), torch.randn(N, 4, 4))
        for c in (nn.RNNCell, nn.GRUCell, nn.LSTMCell)
    },
    **{
        c.__name__: lambda c=c: _layer(c(4, 4, 2, batch_first=True, bidirectional=True), 4, 4)
        for c in (nn.RNN, nn.GRU, nn.LSTM)
    },
    "time first": lambda: (
        Model(lambda m, x: m.layer(x.transpose(0, 1))[0].transpose(0, 1), layer=nn.LSTM(4, 5, proj_size=4)),
        torch.randn(N, 4, 4),
    ),
    "packed": lambda: (Model(_packed, layer=nn.GRU(4, 4)), torch.randn(N, 4, 4), torch.tensor([2, 4, 1, 2])),
    "encoder layer": lambda: _layer(nn.TransformerEncoderLayer(4, 2, 4, 0, batch_first=True), 4, 4),
    "cross attention": lambda: (
        Model(
            lambda m, x: m.a(x, x.flip(1), x.exp()), a=nn.MultiheadAttention(4, 2, add_bias_kv=True, batch_first=True)
        ),
        torch.randn(N, 4, 4),
    ),
    "convolutions": lambda: _layer(
        nn.Sequential(
            nn.Conv2d(4, 4, 3, 2, 2, 2, 2),
            nn.ConvTranspose2d(4, 2, 2, 2, groups=2),
            nn.Flatten(2),
            nn.Conv1d(2, 4, 3, padding="same", padding_mode="reflect"),
        ),
        4,
        4,
        4,
    ),
    "frames": lambda: (
        Model(lambda m, x: m.layer(x.flatten(0, 1)).unflatten(0, (len(x), 4)), layer=nn.Conv3d(1, 2, 2)),
        torch.randn(N, 4, 1, 3, 3, 3),
    ),
    "norms": lambda: _layer(
        nn.Sequential(
            nn.LayerNorm(4),
            nn.GroupNorm(2, 4),
            nn.InstanceNorm1d(4, affine=True),
            nn.BatchNorm1d(4).eval(),
            nn.RMSNorm(4),
            nn.PReLU(4),
        ),
        4,
        4,
    ),
    "tied": lambda: (
        Model(lambda m, i: F.linear(m.table(i).tanh(), m.table.weight), table=nn.Embedding(40, 30, padding_idx=1)),
        _ids(4),
    ),
    "frequencies": lambda: (Model(lambda m, i: m.table(i), table=nn.Embedding(4, 4, scale_grad_by_freq=True)), _ids(4)),
    "bare": lambda: (
        Model(
            lambda m, x: torch.cat([m.token.expand(len(x), 1, 4), (x * m.scale + m.shift) @ m.w / m.t, m.w @ x], 1),
            token=(1, 1, 4),
            scale=(4,),
            shift=(4, 4),
            w=(4, 4),
            t=(),
        ),
        torch.randn(N, 4, 4),
    ),
    "general": lambda: (
        Model(
            lambda m, x, i: m.layer(x, x) + (x @ m.v)[:, None] + m.w[i] + (m.w @ x.T).T,
            layer=nn.Bilinear(4, 4, 4),
            v=(4,),
            w=(4, 4),
            unused=(2,),
        ),
        torch.randn(N, 4),
        _ids(),
    ),
    "parametrized": lambda: _layer(
        nn.Sequential(
            parametrizations.weight_norm(nn.Linear(4, 4)), parametrizations.spectral_norm(nn.Linear(4, 4)).eval()
        ),
        4,
    ),
    "in place": lambda: _layer(nn.Sequential(nn.Linear(4, 4), nn.ReLU(inplace=True), nn.Linear(4, 4)), 4, 4),
    "quantized weight": lambda: (Model(lambda m, x: x @ zoo.straight_through(m.w), w=(4, 4)), torch.randn(N, 4)),
    "unrecorded writes": lambda: (Model(_unrecorded, a=nn.Linear(4, 4), b=nn.Linear(4, 4)), torch.randn(N, 4)),
    "penalty": lambda: (
        Model(lambda m, x: m.layer(x) + m.layer.weight.square().sum(), layer=nn.Linear(4, 4)),
        torch.randn(N, 4),
    ),
    "checkpointed": lambda: (
        Model(lambda m, x: checkpoint(m.net, x, use_reentrant=False), net=zoo.mlp(4, 4, 4)),
        torch.randn(N, 4),
    ),
    "inner grad": lambda: (Model(_force, net=zoo.mlp(4, 4, 1)), torch.randn(N, 4)),
    "experts": lambda: (
        Model(_experts, gate=nn.Linear(4, 2), experts=nn.ModuleList([nn.Linear(4, 4), nn.Linear(4, 4)])),
        torch.randn(N, 4) * 3,
    ),
    **{family: lambda family=family: _language_model(family) for family in ("gpt2", "llama", "bert", "t5")},
    "resnet18": lambda: _vision("resnet18"),
    "vit": lambda: _vision("VisionTransformer", 8, 4, 2, 2, 8, 16, size=8),
}


def build(name):
    model, *args = CASES[name]()
    return model.double(), tuple(arg.double() if arg.is_floating_point() else arg for arg in args)


@pytest.mark.parametrize("name", CASES)
def test_it_equals_a_loop(name):
    model, args = build(name)
    assert_like_a_loop(model, args)
    sizes = []
    model.register_forward_hook(lambda _, __, losses: sizes.append(len(losses)))
    assert_like_a_loop(model, tuple(arg.flip(0) for arg in args), chunk_size=3)  # This call may reuse the plan.
    assert sizes.count(N) == 1
    assert_like_a_loop(model, tuple(arg[1:2] for arg in args))


def test_fused_kernels_and_autocast(device):
    model, x = _layer(nn.LSTM(4, 4, batch_first=True), 3, 4)
    assert_like_a_loop(model.to(device), (x.to(device),), 1e-3)
    model, x = _layer(zoo.mlp(4, 8, 4), 4)
    with torch.autocast(device, torch.bfloat16):
        found = gs.per_sample_grads(model.to(device), x.to(device)).matrix()
    assert_close(found, by_loop(model, (x.to(device),)), 5e-2)


def test_one_forward_one_backward_and_one_dropout():
    model, x = _layer(nn.Sequential(nn.Linear(30, 30), nn.Dropout(), nn.Linear(30, 30)), 30)
    calls, found = [], []
    model.register_forward_hook(lambda *_: calls.append(0))
    for step in (1, 2):
        assert costly_kernels_run_by(lambda: found.append(gs.per_sample_grads(model, x))) == 3
        assert len(calls) == step
    assert_close(found[0].norms(), found[0].matrix().norm(dim=1), 1e-5)
    torch.manual_seed(1)
    total = gs.per_sample_grads(model, x).weighted_sum(torch.ones(N))
    torch.manual_seed(1)
    assert_close(total, torch.autograd.grad(model(x).sum(), list(model.parameters())), 1e-5)


def test_norms_do_not_build_the_matrix():
    model, (ids,) = build("tied")
    found = gs.per_sample_grads(model, ids)
    assert not {"new_empty", "scatter_add_"} & set(kernels_run_by(found.norms))


@pytest.mark.parametrize("name", ["tied", "convolutions", "parametrized", "general", "GRUCell loop"])
@pytest.mark.parametrize("budget", [70, 2**23])
def test_gram_with_other_samples(name, budget, monkeypatch):
    monkeypatch.setattr("graphsurgeon._ask.gradients.gram.CHUNK_ELEMENTS", budget)
    model, args = build(name)
    twin, others = copy.deepcopy(model), tuple(arg[:3] for arg in build(name)[1])
    found, expected = gs.per_sample_grads(model, args, chunk_size=3), by_loop(model, args) @ by_loop(model, others).T
    assert_close(found.gram(gs.per_sample_grads(lambda *a: model(*a), others)), expected, 1e-9)
    assert_close(gs.per_sample_grads(twin, others, chunk_size=2).gram(found), expected.T, 1e-9)


@pytest.mark.parametrize("length", [2, 40])
def test_gram_of_a_tied_table_by_rows_and_by_bands(length, monkeypatch):
    monkeypatch.setattr("graphsurgeon._ask.gradients.gram.CHUNK_ELEMENTS", 1000)
    model, ids = build("tied")[0], torch.randint(40, (N, length))
    found, expected, grams = gs.per_sample_grads(model, ids), by_loop(model, (ids,)), []
    assert ("scatter_add_" in kernels_run_by(lambda: grams.append(found.gram()))) == (length == 40)
    assert_close(grams[0], expected @ expected.T, 1e-9)


def test_gram_takes_a_fraction_of_the_matrixs_memory():
    model, x = _layer(zoo.mlp(256, 256, 256), 2, 256)
    found = gs.per_sample_grads(model, x)
    ours, whole = gs.benchmark(found.gram, found.matrix, seconds=0, check=False).peak_bytes
    assert ours < whole / 20


@pytest.mark.parametrize("experts", [None, "grouped_mm", "batched_mm"])
def test_mixtral(experts):
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 1}
    sizes |= {"experts_implementation": experts} if experts else {}
    config = hf.MixtralConfig(vocab_size=20, num_hidden_layers=2, num_local_experts=8, initializer_range=0.3, **sizes)
    model = Model(lambda m, ids: m.net(ids).logits, net=hf.MixtralForCausalLM(config).eval())
    with warnings.catch_warnings(action="error", category=gs.FallbackWarning):
        for count in (N, N, 1):  # Each call routes its tokens differently.
            assert_like_a_loop(model, (torch.randint(20, (count, 3)),), 1e-4)
    ids = torch.randint(20, (N, 3))
    found = gs.per_sample_grads(model, ids)
    assert experts != "grouped_mm" or "_grouped_mm" in kernels_run_by(lambda: model(ids))
    assert "_grouped_mm" not in kernels_run_by(found.matrix)


def test_patterns_choose_trainable_parameters():
    model, args = build("gpt2")
    model.net.transformer.h[0].mlp.c_fc.bias.requires_grad_(False)
    whole, found = gs.per_sample_grads(model, args), gs.per_sample_grads(model, args, params=["*.mlp.*"])
    assert list(found) == [name for name in whole if ".mlp." in name] and len(found) == 7
    assert_close(list(found.values()), [whole[name] for name in found])
    with pytest.raises(gs.GraphSurgeonError, match="no trainable parameter"):
        gs.per_sample_grads(model, args, params=["*.mpl.*"])
    with pytest.raises(gs.GraphSurgeonError, match=r"`net.transformer.wte.weight` is missing in this result"):
        found.gram(whole)
    with pytest.raises(gs.GraphSurgeonError, match="got a Tensor"):
        found.gram(found.matrix())


def test_a_call_that_takes_another_branch_is_planned_anew():
    model = Model(lambda m, x: m.layer(x) if m.flag else m.layer(x.flip(0)).flip(0), layer=nn.Linear(4, 4), flag=True)
    for model.flag in (True, False, False, True, True):
        assert_like_a_loop(model, (torch.randn(N, 4),), 1e-5)


def test_a_custom_function_on_samples_is_slow_and_right():
    model = Model(lambda m, x: m.b(gs.graft(x, m.a(x))), a=nn.Linear(4, 4), b=nn.Linear(4, 4))
    with pytest.warns(gs.FallbackWarning, match="Graft"):
        assert_like_a_loop(model, (torch.randn(N, 4),), 1e-5)
    model = Model(lambda m, x: m.a(x).renorm(2, 0, 1), a=nn.Linear(4, 4))
    with pytest.warns(gs.FallbackWarning, match="renorm"):
        assert_like_a_loop(model, (torch.randn(N, 4),), 1e-5)


def test_mixing_names_the_layer_and_leaves_no_mark():
    model, x = _layer(nn.Sequential(nn.Linear(4, 4), nn.Dropout(), nn.BatchNorm1d(4)), 4)
    state = torch.get_rng_state()
    with pytest.raises(gs.GraphSurgeonError, match=r"mixed by `native_batch_norm` at `layer.2` \(test_per_sample.py"):
        gs.per_sample_grads(model, x)
    assert not model.layer[2].running_mean.any() and not model.layer[2].num_batches_tracked
    assert torch.equal(state, torch.get_rng_state())
    with pytest.raises(gs.GraphSurgeonError, match="mixed by `sub`"):
        gs.per_sample_grads(lambda x: model.layer[0](x - x.mean(0).detach()).sum(1), x)


def test_names_params_and_batch_dims():
    net, x, shared = zoo.mlp(4, 4, 1), torch.randn(3, N, 4), torch.randn(N, 4)

    def losses(x, shared):
        return net(x @ shared).sum((0, 2))

    with pytest.raises(gs.GraphSurgeonError, match="None as its `batch_dim`"):
        gs.per_sample_grads(losses, (x, shared), batch_dim=1)
    for batch_dim in ((1, None), {"x": 1, "shared": None}):
        found = gs.per_sample_grads(losses, (x, shared), batch_dim=batch_dim)
        assert found["net.0.bias"].shape == (N, 4) and torch.equal(found["0.bias"], found[net[0].bias])
    for params in (["2.weight"], [net[2].weight], {"w": net[2].weight}):
        only = gs.per_sample_grads(losses, (x, shared), batch_dim=(1, None), params=params)
        assert_close(only.matrix(), found["2.weight"].flatten(1))


def test_refilling_the_batch_changes_nothing_and_dropping_the_result_frees_it():
    model, x = _layer(zoo.mlp(4, 4, 4), 4)
    made = []
    model.layer[1].register_forward_hook(lambda _, __, output: made.append(weakref.ref(output.untyped_storage())))
    expected = by_loop(model, (x,))
    gc.disable()
    try:
        found = gs.per_sample_grads(model, x)
        x.zero_()
        assert_close(found.matrix(), expected, 1e-5)
        del found
        assert made[-1]() is None
    finally:
        gc.enable()


def test_the_first_call_takes_about_the_memory_of_a_plain_step():
    model = Model(
        lambda m, x: m.net(x),
        net=nn.Sequential(*(nn.Sequential(nn.Linear(64, 64), *[nn.ReLU()] * 2) for _ in range(6))),
    )
    x, sizes = torch.randn(300, 8, 64), iter(range(299, 0, -1))

    def norms():
        return gs.per_sample_grads(model, x[: next(sizes)], chunk_size=16).norms()

    ours, plain = gs.benchmark(norms, lambda: model(x).sum().backward(), seconds=0, check=False).peak_bytes
    assert ours < 1.5 * plain


@pytest.mark.parametrize("gap", [1e-2, 1e-4])
def test_norms_survive_cancellation(gap):
    layer, x = nn.Linear(64, 64, bias=False), torch.randn(8, 64)
    found = gs.per_sample_grads(lambda a, b: (layer(a) - layer(b)).norm(dim=1), (x, x + gap * torch.randn_like(x)))
    torch.testing.assert_close(found.norms(), found.matrix().norm(dim=1), rtol=1e-3, atol=0)
    torch.testing.assert_close(found.gram().diagonal(), found.matrix().square().sum(1), rtol=1e-3, atol=0)


def test_a_hook_on_a_parameter_raises():
    model, x = _layer(nn.Linear(4, 4), 4)
    model.layer.bias.register_hook(torch.neg)
    with pytest.raises(gs.GraphSurgeonError, match=r"`layer.bias` has a gradient hook"):
        gs.per_sample_grads(model, x)


def test_errors():
    layer, x = nn.Linear(4, 4), torch.randn(3, 4)
    for call, message in (
        (lambda: gs.per_sample_grads(layer, x), r"shape \(3,\), and the call gives shape \(3, 4\)"),
        (lambda: gs.per_sample_grads(lambda x: layer(x).sum(), x), 'reduction="none"'),
        (lambda: gs.per_sample_grads(lambda x: layer(x).sum(0), x), "batch_dim"),
        (lambda: gs.per_sample_grads(lambda x: x.sum(1), x), "no tensor that requires grad"),
        (lambda: gs.per_sample_grads(lambda x: layer(x).sum(1), x)["layer.wieght"], "Did you mean"),
        (lambda: gs.per_sample_grads(lambda x: layer(x).sum(1), x).weighted_sum(torch.ones(2)), r"need shape \(3,\)"),
        (lambda: gs.per_sample_grads(lambda x: checkpoint(layer, layer(x), use_reentrant=True).sum(1), x), "Reentrant"),
    ):
        with pytest.raises(gs.GraphSurgeonError, match=message):
            call()


@pytest.mark.parametrize("on_node", [False, True])
def test_a_gradient_hook_that_mixes_samples_gives_eagers_gradients(on_node):
    first, second, x = nn.Linear(3, 3), nn.Linear(3, 1), torch.randn(4, 3)

    def losses(x):
        h = first(x).tanh()
        if on_node:
            h.grad_fn.register_prehook(lambda grads: (grads[0].flip(0),))
        else:
            h.register_hook(lambda grad: grad / grad.norm())
        return second(h).square()[:, 0]

    expected = torch.stack([torch.autograd.grad(losses(x)[i], first.weight)[0] for i in range(4)])
    for _ in range(2):  # The second call takes the first one's plan.
        with pytest.warns(gs.FallbackWarning, match=r"the code at test_per_sample.py:\d+ may hook"):
            torch.testing.assert_close(gs.per_sample_grads(losses, x)[first.weight], expected)


@pytest.mark.parametrize("write", ["data", "fused"])
@pytest.mark.parametrize("kind", ["parametrized", "general path"])
def test_asking_after_an_update_that_autograd_misses_raises(kind, write):
    layer, x = nn.Linear(3, 3, bias=False), torch.randn(4, 3)
    if kind == "parametrized":
        g = gs.per_sample_grads(lambda x: (x @ layer.weight.square()).square().sum(1), x)
    else:
        g = gs.per_sample_grads(lambda x: torch.cdist(x, layer.weight).sum(1), x)
    layer.weight.grad = g.weighted_sum(torch.ones(4))["weight"]
    layer.weight.data.add_(1) if write == "data" else torch.optim.Adam(layer.parameters(), fused=True).step()
    for ask in (g.matrix, g.norms, g.gram, lambda: g["weight"], lambda: g.weighted_sum(torch.ones(4))):
        with pytest.raises(gs.GraphSurgeonError, match=r"written since .* test_per_sample.py:\d+ before the update"):
            ask()
