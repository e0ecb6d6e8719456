"""`share` on small models: duplicate samples, what outlives the call, gradients at shared values, and bad input."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import graphsurgeon as gs
from graphsurgeon._runs.capture.blind_spots import function_starts
from graphsurgeon._train.share.partitions import by_runs
from tests.oracle import assert_close, tensors_in
from tests.share.twins import answers, assert_alike, outcome, padded, shared_like_eager
from tests.zoo import StraightThrough, mlp

COPIES = torch.tensor([0, 1, 0, 0, 2, 1])
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


class Decoder(nn.Module):
    def __init__(self, middle=None):
        super().__init__()
        self.embed, self.first, self.head = nn.Embedding(50, 8), nn.Linear(8, 8), nn.Linear(8, 3)
        self.middle = middle or (lambda h: h)

    def forward(self, ids, mask=None):
        h = self.embed(ids)[:, None]
        h = self.first(F.scaled_dot_product_attention(h, h, h, is_causal=True)[:, 0])
        return self.head(self.middle(h))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.complex64])
def test_duplicate_samples_of_any_dtype(dtype, device):
    layers = nn.Sequential(nn.Linear(5, 8, dtype=dtype), nn.Tanh(), nn.Linear(8, 2, dtype=dtype)).to(device)
    x = torch.randn(3, 5, dtype=dtype)[COPIES].to(device)
    report = shared_like_eager(
        lambda x: layers(x * 2).abs(), x, order=2, tolerance=0.1 if dtype.itemsize == 2 else 1e-4
    )
    assert (report.served_by, report.plain_rows, report.rows, report.flops * 2) == ("rows", 6, 3, report.plain_flops)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("side", ["left", "right"])
def test_masked_grouped_attention_on_each_device(side, device):
    embed, (ids, mask) = nn.Embedding(50, 64).to(device), (t.to(device) for t in padded(answers(2, 4, 40, 8), side))

    def attend(ids):
        h = embed(ids).unflatten(-1, (4, 16)).transpose(1, 2)
        seen = torch.ones(48, 48, dtype=torch.bool, device=device).tril() & mask.bool()[:, None, None]
        return F.scaled_dot_product_attention(h, h[:, :2], h[:, 2:], seen, enable_gqa=True) * mask[:, None, :, None]

    assert shared_like_eager(attend, ids, tolerance=1e-3).rows <= 2 * 40 + 8 * 8


def test_rows_are_equal_only_if_their_bits_are():
    x = torch.tensor([[0.0, 1], [-0.0, 1], [1, 0], [0, 1], [torch.nan, 1], [torch.nan, 1]])
    assert shared_like_eager(nn.Linear(2, 1), x).rows == 4


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("training", [False, True])
def test_a_cnn_on_bytes_and_batch_statistics_that_count_every_copy(training, layout):
    layers = [nn.Conv2d(3, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.BatchNorm2d(4)]
    model = nn.Sequential(*layers, nn.Dropout(), nn.Conv2d(4, 4, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten()).train(
        training
    )
    twin, images = copy.deepcopy(model), torch.randint(256, (3, 3, 8, 8), dtype=torch.uint8)[COPIES]
    images, shared = images.contiguous(memory_format=layout), gs.share(lambda x: model(x / 255))
    expected = outcome(lambda x: twin(x / 255), list(twin.parameters()), images)
    assert_alike(outcome(shared, list(model.parameters()), images), expected, 2e-3)
    assert_close(model.state_dict(), twin.state_dict(), 1e-5)
    assert [end.op for end in shared.gs_report.ends] == ["batch_norm"] * training
    assert training or shared.gs_report.flops * 2 == shared.gs_report.plain_flops


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.parametrize("batch_first", [True, False])
def test_pytorchs_encoder(batch_first, mode):
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=batch_first)
    embed, encoder = nn.Embedding(50, 8), nn.TransformerEncoder(layer, 2, enable_nested_tensor=batch_first).eval()
    ids, mask = (each[COPIES] for each in padded(answers(3, 1)))

    def encode(ids, hidden=None):
        return encoder(embed(ids).transpose(0, 1 - batch_first), src_key_padding_mask=hidden)

    with mode():
        report = shared_like_eager(encode, ids)
        shared_like_eager(encode, ids, mask == 0)
    assert report.flops <= report.plain_flops / 2


def test_duplicate_sequences_of_vectors():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0, batch_first=True)
    report = shared_like_eager(layer, torch.randn(3, 5, 8)[COPIES])
    assert report.flops <= report.plain_flops / 2


def test_autocast_casts_a_value_again_after_a_write():
    layer, kept = nn.Linear(8, 8), []

    def middle(h):
        kept.append(h := h.float())
        return layer(h) + layer(h.add_(3))

    model = Decoder(middle)
    with torch.autocast("cpu"):
        assert_close(gs.share(model)(answers()), model(answers()), 0.02)
    assert type(kept[0]) is torch.Tensor


def test_one_image_with_many_questions():
    tower, words, head = nn.Conv2d(3, 8, 8), mlp(4, 8), nn.Linear(8, 1)
    images, questions = torch.randn(1, 3, 8, 8).expand(6, -1, -1, -1), torch.randn(6, 4)
    report = shared_like_eager(lambda q, image: head(words(q) * tower(image).flatten(1)), questions, images)
    assert report.rows == 1 and report.flops < report.plain_flops / 4


def test_a_gradient_that_counts_the_copies():
    table = nn.Embedding(8, 8, scale_grad_by_freq=True)
    model = Decoder(lambda h: h + table(h.argmax(-1)))
    shared_like_eager(model, answers(), parameters=[*model.parameters(), table.weight])


@pytest.mark.parametrize(
    "op",
    [
        lambda h: h.roll(6, 0),
        lambda h: h.roll(24),
        lambda h: F.channel_shuffle(h[None], 6),
        lambda h: torch.ops.aten.mse_loss_backward(torch.ones(()), h, h * 2, 1),
        lambda h: h + torch.equal(h * 0 + 0, torch.zeros(1, 4)),
    ],
)
@pytest.mark.parametrize("order", [[0] * 6, [0, 1, 2, 3, 0, 1]])
def test_an_op_that_depends_on_the_number_of_rows(op, order):
    layer = nn.Linear(4, 4)
    shared_like_eager(lambda x: op(layer(x)), torch.randn(4, 4)[order], parameters=list(layer.parameters()))


def test_a_recurrent_layer_is_exact():
    lstm = nn.LSTM(8, 8, batch_first=True)
    model = Decoder(lambda h: lstm(h)[0])
    assert (
        shared_like_eager(model, answers(), parameters=[*model.parameters(), *lstm.parameters()]).ends[0].op == "lstm"
    )


def test_inputs_that_require_grad_get_a_gradient_each():
    model, x = mlp(4, 4, 2), torch.ones(6, 4, requires_grad=True)
    assert shared_like_eager(model, x, parameters=[x, *model.parameters()]).served_by == "original"


def test_attention_builds_nothing_quadratic_in_the_batchs_tokens():
    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            self.size = max([self.size, *(tensor.numel() for tensor in tensors_in(result))])
            return result

    shared, ids = gs.share(Decoder()), answers(4, 10, 100, 100)
    with Largest() as largest:
        shared(ids).sum().backward()
    assert shared.gs_report.rows <= 4400 and largest.size <= len(ids) * 200 * 200 / 2


def test_runs_get_equal_labels_just_if_they_are_equal():
    generator = np.random.default_rng(0)
    labels, (starts, stops) = generator.integers(2, size=60), np.sort(generator.integers(61, size=(2, 400)), 0)
    runs, found = [tuple(labels[a:b]) for a, b in zip(starts, stops, strict=True)], by_runs(labels, starts, stops)
    assert len(set(runs)) == len(set(found)) == len(set(zip(runs, found, strict=True)))


def _kept_by(model, call, prepare=lambda h: None):
    kept = []
    with model.first.register_forward_hook(lambda _, __, h: (prepare(h), kept.append(h))[1]):
        return call(answers()), kept[0]


def test_a_value_that_a_hook_kept_is_an_ordinary_tensor():
    model = Decoder()
    (_, found), (_, expected) = (_kept_by(model, call) for call in (gs.share(model), model))
    assert type(found) is torch.Tensor and not vars(found)
    assert_close(
        [found, pickle.loads(pickle.dumps(found)), found.detach().numpy().sum() * found[0]],
        [expected] * 2 + [expected.detach().numpy().sum() * expected[0]],
        1e-5,
    )
    assert_close(*(torch.autograd.grad(h.sum(), model.first.weight) for h in (found, expected)), 1e-5)


@pytest.mark.parametrize(
    "ask",
    [
        lambda loss, h: torch.autograd.grad(loss, h, allow_unused=True),
        lambda loss, h: loss.backward(inputs=[h]),
        lambda loss, h: h.retain_grad(),
        lambda loss, h: torch.autograd.grad(loss, torch.autograd.graph.get_gradient_edge(h)),
        lambda loss, h: h.grad_fn.register_prehook(print),
        lambda loss, h: h.register_hook(print),
    ],
)
def test_a_gradient_at_a_value_that_fed_shared_work_raises_and_the_advice_works(ask):
    model, methods = Decoder(), dict(vars(torch.Tensor))
    out, kept = _kept_by(model, gs.share(model))
    with pytest.raises(gs.GraphSurgeonError, match=r"test_share.py:\d+.*retain_grad"):
        ask(out.sum() + kept.sum(), kept)
    found = []
    for call in (gs.share(model), model):
        out, kept = _kept_by(model, call, torch.Tensor.retain_grad)
        (out[1].sum() + kept.sum()).backward()
        found.append(kept.grad)
    assert_close(*found, 1e-5)
    gc.collect()
    assert vars(torch.Tensor)["register_hook"] is methods["register_hook"]


def test_a_gradient_at_an_output_is_eagers():
    model = Decoder()
    outputs = [call(answers()) for call in (gs.share(model), model)]
    assert_close(*(torch.autograd.grad(out[1].sin().sum(), out) for out in outputs), 1e-5)


def test_an_inner_gradient_at_a_shared_value_raises():
    def slope(h):
        return torch.autograd.grad(h.sin().sum(), h, create_graph=True)[0]

    with pytest.raises(gs.GraphSurgeonError, match="gradient for each copy"):
        gs.share(Decoder(slope))(answers())


def test_a_leaf_that_the_call_made_and_kept_refuses_its_grad():
    model = Decoder().requires_grad_(False)
    out, leaf = _kept_by(model, gs.share(model), torch.Tensor.requires_grad_)
    out.sum().backward()
    with pytest.raises(gs.GraphSurgeonError, match=r"\.grad"):
        _ = leaf.grad


_straight = StraightThrough.apply


_scripted = torch.jit.CompilationUnit("def f(h):\n    return h.sin() * h + 1\n").f


def _in_a_thread(h):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.sin, h).result() + h


@pytest.mark.parametrize(
    "middle",
    [
        _straight,
        _scripted,
        _in_a_thread,
        lambda h: torch.vmap(torch.sin)(h),
        lambda h: h * h.data.mul_(2).mean(),
        lambda h: (h.detach().numpy().fill(1), h)[1],
        lambda h: h * len(repr(h.detach().round())),
    ],
)
def test_code_that_needs_real_tensors_gets_them(middle):
    for _ in range(3):  # TorchScript changes its ways.
        assert shared_like_eager(Decoder(middle), answers()).served_by == "rows"


def test_an_error_is_eagers_and_leaves_nothing_on():
    methods = function_starts().hear, torch.overrides.has_torch_function
    model, messages = Decoder(lambda h: h @ torch.ones(3, 3)), []
    for call in (gs.share(model), model):
        with pytest.raises(RuntimeError) as caught:
            call(answers())
        messages.append(str(caught.value))
    assert messages[0] == messages[1] and not torch.overrides._get_current_function_mode_stack()
    assert methods == (function_starts().hear, torch.overrides.has_torch_function)


def test_activations_are_freed_without_the_cycle_collector():
    saved, shared = (
        [],
        gs.share(Decoder(lambda h: torch.utils.checkpoint.checkpoint(torch.exp, h, use_reentrant=False))),
    )

    def pack(tensor):
        saved.extend([weakref.ref(tensor.untyped_storage())] * (tensor.requires_grad and tensor.numel() > 100))
        return tensor.detach()

    gc.disable()
    try:
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            shared(answers())
        assert saved and not any(ref() is not None for ref in saved)
    finally:
        gc.enable()


def test_a_mean_over_the_real_positions_reads_no_padding():
    model, (ids, mask) = Decoder(), padded(answers(4, 1))
    for pool, is_read in ((lambda h: (h * mask[..., None]).sum(1), False), (lambda h: h.mean(1), True)):
        report = shared_like_eager(lambda ids, mask, pool=pool: pool(model(ids)), ids, mask, padding_mask="mask")
        assert ("after all" in "".join(report.refused)) == is_read and report.rows <= mask.sum()


@pytest.mark.parametrize("write", [lambda w: w.data.mul_(2), lambda w: w.detach().numpy().fill(1), nn.init.ones_])
def test_a_write_does_not_reach_work_that_is_put_off(write):
    def results(wrap):
        torch.manual_seed(0)
        embed, bias, layer = nn.Embedding(50, 8), torch.randn(16, 16), nn.Linear(8, 8)

        def call(ids, mask):
            h = layer(embed(ids))
            scores = h @ h.mT + bias
            write(bias), write(layer.weight)
            return scores.softmax(-1) @ h, h.mean(1)

        with torch.no_grad():
            return wrap(call)(*padded(answers()))

    for options in ({}, {"padding_mask": "mask"}):
        assert_close(results(lambda call, options=options: gs.share(call, **options)), results(lambda call: call), 1e-5)


def test_the_mask_says_nothing_of_another_argument_that_is_the_same_tensor():
    model, (ids, mask) = Decoder(), padded(answers())
    report = shared_like_eager(lambda ids, mask, target: model(target), ids, mask, ids, padding_mask="mask")
    assert "also `target`" in report.refused[0]


def test_cross_attention_leaves_the_sources_padding_skipped():
    model, queries, (ids, mask) = Decoder(), torch.randn(4, 1, 5, 3), padded(answers(4, 1))

    def attend(ids, mask):
        return F.scaled_dot_product_attention(queries, *[model(ids)[:, None]] * 2, mask.bool()[:, None, None])

    report = shared_like_eager(attend, ids, mask, padding_mask="mask")
    assert report.rows <= mask.sum() and "padding" not in "".join(report.refused)


@pytest.mark.parametrize("copied", [lambda w: w.repeat(4, 1, 1), lambda w: w[torch.arange(16).expand(4, 16)]])
def test_copies_of_a_weight_are_equal(copied):
    weight = nn.Parameter(torch.randn(16, 8))
    model = Decoder(lambda h: h + copied(weight))
    assert not shared_like_eager(model, answers(), parameters=[weight, *model.parameters()]).ends


@pytest.mark.parametrize("order", [[0, 0, 0, 0], [0, 1, 1, 0]])
@pytest.mark.parametrize("joined", [lambda f: torch.cat(f.unbind()), lambda f: f, lambda f: f.flatten(0, 1)])
def test_an_images_features_take_the_place_of_its_tokens(joined, order):
    tower, images = nn.Conv2d(3, 8, 4, 4), torch.randn(2, 3, 8, 8)[order]
    places = (torch.arange(16) < 4).expand(4, 16)[..., None]

    def answer(ids, images):
        features = joined(tower(images).flatten(2).mT)
        return model.head(model.embed(ids).masked_scatter(places, features))

    model = Decoder()
    report = shared_like_eager(
        answer, answers(), images, parameters=[*tower.parameters(), *model.parameters()], order=2
    )
    assert not report.ends and report.flops < report.plain_flops * len(set(order)) / 3


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_torchscripts_tracer_sees_the_original():
    model, x = mlp(4, 4, 2), torch.randn(4, 4)
    assert_close(torch.jit.trace(gs.share(model), torch.zeros(4, 4))(x), model(x), 1e-6)


def test_copies_keys_and_edits():
    model = Decoder(torch.tanh)
    shared = gs.share(gs.rewrite(model, gs.insert_after("first", torch.sin)), padding_mask="mask")
    expected = shared._gs_original(answers())
    assert list(shared.state_dict()) == list(model.state_dict())
    for each in (shared, copy.deepcopy(shared), pickle.loads(pickle.dumps(shared))):
        assert_close(each(answers()), expected, 1e-5)
        assert each.gs_report.rows == 28
    assert_close(gs.rewrite(gs.share(model), gs.insert_after("first", torch.sin))(answers()), expected, 1e-5)


def test_under_torch_func_it_calls_the_original():
    model, x = mlp(4, 4, 1), torch.ones(6, 4)
    with pytest.warns(gs.FallbackWarning, match="torch.func"):
        assert_close(*(torch.func.jacrev(call)(x) for call in (gs.share(model), model)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: gs.share(3), "needs a module or a function"),
        (lambda: gs.share(Decoder(), padding_mask=torch.ones(2)), "name of the argument"),
        (lambda: gs.share(Decoder(), padding_mask="attention_mask"), "Choose from: ids, mask"),
        (lambda: gs.share(Decoder(), padding_mask="mask")(answers(), torch.ones(4, 3)), r"shape \[4, 3\], and `ids`"),
        (lambda: gs.share(Decoder(), padding_mask="mask")(answers(), [1]), "is a list"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises(gs.GraphSurgeonError, match=message):
        call()
