"""`dependencies`, `influence` and the assertions, on models."""

import io
import warnings

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from torch import nn

import graphsurgeon as gs
from tests import programs, zoo
from tests.elements.perturbation import check
from tests.models import Masked, Tagged
from tests.oracle import costly_kernels_run_by, tensors_in
from tests.searches import share_of


def test_a_matrix_product(device):
    run = gs.trace(torch.matmul, (torch.zeros(12, 12, device=device), torch.zeros(12, 12, device=device)))
    found = gs.dependencies(run, (0, 0))
    assert found[0].index_list == [(0, i) for i in range(12)]
    assert found[1].box == (slice(0, 12), slice(0, 1))
    assert found.exact and found[0].exact and found[0].device.type == device and type(~found[0]) is torch.Tensor
    assert "[0:12, 0:1]" in repr(found)
    assert gs.influence(run, (3, slice(2)), site=0).index_list == [(3, i) for i in range(12)]


def test_gradients_miss_what_the_rules_find():
    x = torch.tensor([[[-1.0, 2], [3, -4]]])
    for fn, nonzero in ((lambda x: x.relu().sum(), 2), (lambda x: F.max_pool2d(x, 2).sum(), 1)):
        run = gs.trace(fn, x)
        assert gs.dependencies(run, ())[0].sum() == 4
        local = gs.dependencies(run, (), local=True)[0]
        assert local.sum() == nonzero and local.local and not local.exact and "local" in local.description
    assert gs.influence(gs.trace(torch.relu, x), 0, site=0, local=True).index_list == [(0, 0, 1), (0, 1, 0)]


def test_it_passes_through_detach_argmax_and_ids():
    table = nn.Embedding(3, 2)
    run = gs.trace(lambda x: table(x.detach().argmax(-1)) > 0, torch.randn(4, 3))
    assert gs.dependencies(run, (1, 0))[0].box == (slice(1, 2), slice(0, 3))
    with pytest.raises(gs.GraphSurgeonError, match="has no gradient"):
        gs.dependencies(run, 0, local=True)[0]


def test_a_weight_that_happens_to_be_zero_still_counts():
    gain, mask = nn.Parameter(torch.zeros(2), requires_grad=False), torch.zeros(2)
    assert gs.dependencies(gs.trace(lambda x: x * gain, torch.ones(2)), 0)[0].tolist() == [True, False]
    assert not gs.dependencies(gs.trace(lambda x: x * mask, torch.ones(2)), 0)[0].any()


def test_saturated_attention_is_not_causal():
    run = gs.trace(lambda x: (x @ x.mT).softmax(-1) @ x, torch.eye(4)[None] * 100)
    assert gs.dependencies(run, (0, 0), local=True)[0].any(-1).sum() == 1
    with pytest.raises(AssertionError, match=r"x\[:, 2\] can affect output\[:, 0\].*`bmm` at test_queries.py:\d+"):
        gs.assert_causal(run, dim=1)


def test_made_is_autoregressive():
    inputs, hidden = torch.arange(5), torch.arange(16) % 4
    model = nn.Sequential(Masked(hidden[:, None] >= inputs), nn.ReLU(), Masked(inputs[:, None] > hidden))
    run = gs.trace(model, torch.randn(2, 5))
    gs.assert_causal(run, dim=1)
    assert gs.dependencies(run, (0, 3))[0].index_list == [(0, 0), (0, 1), (0, 2)]


def test_a_site_inside_acts_as_a_hook_would():
    model = zoo.Around(lambda self, x: self.first(x)[0] + x[1], skip=nn.Identity())
    run = gs.trace(model, torch.randn(3, 4))
    found = gs.dependencies(run, 2)
    assert found[gs.input_of("first")].any(1).tolist() == [True, False, False]
    assert found["first"].index_list == [(0, 2)]
    assert found[0].sum() == 5


def test_a_constant_site_is_taken_as_free_when_asked_about():
    run = gs.trace(lambda x: x * gs.mark(torch.zeros(2), "m") * gs.mark(torch.zeros(2), "n").add(1), torch.ones(2))
    assert gs.dependencies(run, 0)["m"].tolist() == [True, False]


def _hf(family, **options):
    model = zoo._language_model(family).eval()
    ids = torch.randint(1, 20, (3, 6))
    return gs.trace(model, ids, {**options, **({"decoder_input_ids": ids.clone()} if family == "t5" else {})})


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_decoders_are_causal(family, attention):
    model = zoo._language_model(family)
    model.set_attn_implementation(attention)
    mask = torch.tensor([[1] * 6, [1] * 4 + [0] * 2])
    run = gs.trace(model, torch.randint(1, 20, (2, 6)), {"attention_mask": mask})
    gs.assert_causal(run, dim=1, of="output.logits", fixed="attention_mask")
    gs.assert_batch_independent(run, of="output.logits")
    found = gs.dependencies(run, (1, 5), of="output.logits", fixed="attention_mask")
    assert found.exact and found[0].tolist() == [[False] * 6, [True] * 4 + [False, True]]


def test_attention_layers_are_causal_under_a_mask():
    layer, mask = nn.MultiheadAttention(4, 2).eval(), nn.Transformer.generate_square_subsequent_mask(3)
    gs.assert_causal(gs.trace(lambda x: layer(x, x, x, attn_mask=mask)[0], torch.randn(3, 2, 4)), dim=0)


def test_t5_is_causal_in_its_decoder_alone():
    run = _hf("t5")
    gs.assert_causal(run, "decoder_input_ids", dim=1, of="output.logits")
    with pytest.raises(AssertionError):
        gs.assert_causal(run, dim=1, of="output.logits")


def test_bert_is_not_causal():
    with pytest.raises(AssertionError, match=r"`encoder.layer.0.attention.self` \(sdpa_attention.py:\d+\)"):
        gs.assert_causal(_hf("bert"), dim=1, of="output.last_hidden_state")


def test_batch_norm_mixes_the_batch_in_training():
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 1))
    run = gs.trace(model, torch.randn(5, 3))
    before = model[1].running_mean.clone(), torch.get_rng_state()
    with pytest.raises(AssertionError, match=r"mixes samples: input\[\d\] can affect output\[\d\].*`1` \("):
        gs.assert_batch_independent(run)
    assert torch.equal(before[0], model[1].running_mean) and torch.equal(before[1], torch.get_rng_state())
    gs.assert_batch_independent(gs.trace(model.eval(), torch.randn(5, 3)))


def test_a_shift_is_located_although_nothing_meets():
    with pytest.raises(AssertionError, match="`roll`"):
        gs.assert_causal(gs.trace(lambda x: x.exp().roll(-1, 0).sin(), torch.ones(4)), dim=0)


def test_the_receptive_field_of_resnet18():
    model = pytest.importorskip("torchvision").models.resnet18().eval()
    run = gs.trace(model, torch.randn(1, 3, 224, 224))
    found = []
    assert costly_kernels_run_by(lambda: found.append(gs.dependencies(run, (0, 5, 14, 14), of="layer2")[0])) == 0
    assert found[0].exact and [side.stop - side.start for side in found[0].box] == [1, 3, 99, 99]


def test_a_u_net_has_no_unknown_op():
    down = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.GroupNorm(2, 4), nn.SiLU())
    up = nn.Sequential(
        nn.MaxPool2d(2), nn.ConvTranspose2d(4, 4, 2, 2), nn.AvgPool2d(2), nn.Upsample(None, 2, "bilinear")
    )
    run = gs.trace(lambda x: torch.cat([h := down(x), up(h)], 1), torch.randn(2, 1, 8, 8))
    assert gs.dependencies(run, ...).exact
    gs.assert_batch_independent(run)


# These read history, have a shape that depends on values, or use nested tensors.
BOUNDED = ("data_dependent_shape", "inner_grad", "inner_grad_of_a_detached_value", "transformer_encoder_fast_path")


@zoo.every_case
def test_nothing_is_missed_in_the_zoo(name):
    case, twin, other = (zoo.build(name) for _ in range(3))
    torch.manual_seed(1)
    with case.mode():
        run = gs.trace(lambda x: tensors_in(case.fn(x, *case.args[1:], **case.kwargs)), case.args[0])
    index = (-1,) * case.args[0].ndim
    changed = case.args[0].detach().clone()
    changed[index] = changed[index] - 1 if changed[index] > 0 else changed[index] + 1
    pairs = zip(
        tensors_in(twin.call()), tensors_in(other.call(changed.requires_grad_(case.args[0].requires_grad))), strict=True
    )
    for position, (before, after) in enumerate(pairs):
        mask = gs.influence(run, index, site=0, of=f"output[{position}]")
        assert mask.exact or name in BOUNDED
        assert torch.equal(before[~mask], after[~mask])


@pytest.mark.search
@settings(max_examples=share_of(60))
@given(programs.steps)
def test_nothing_is_missed_in_generated_programs(steps):
    steps = [step for step in steps if step[0] not in ("branch", "inner_grad")]
    inputs = list(torch.randn(2, 3, 3, dtype=torch.float64))
    program = programs.Program(steps)
    state = program.state

    def fn(x, y):
        program.state = state.clone()
        return program(x, y)

    with torch.no_grad():
        check(fn, inputs, exact=False)


def test_reruns_and_kept_runs_can_be_asked():
    run = gs.trace(lambda x: gs.mark(x.exp(), "h").cumsum(0), torch.ones(3), keep=["h"])
    assert gs.dependencies(run, 1)[0].tolist() == [True, True, False]
    assert gs.dependencies(run.rerun({"h": lambda h: h.flip(0)}), 0)[0].tolist() == [False, False, True]
    assert not gs.dependencies(run.rerun({"h": torch.ones(3)}), 0)[0].any()


class ThroughNumPy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        result = x.clone()
        result.numpy()[:] = x.numpy()[::-1]
        return result


def test_what_cannot_be_followed_says_so():
    mask = gs.dependencies(gs.trace(ThroughNumPy.apply, torch.ones(3)), 0)[0]
    assert mask.all() and not mask.exact and "ThroughNumPy" in mask.unknown[0] and "upper bound" in repr(mask)
    with pytest.raises(AssertionError, match=r"upper bound.*`renorm`"):
        gs.assert_batch_independent(gs.trace(lambda x: x.renorm(2, 0, 1), torch.ones(2, 4)))
    with pytest.raises(AssertionError, match=r"upper bound.*`index`"):
        gs.assert_batch_independent(gs.trace(lambda x: x.index_put((x > 0,), x[x > 0]), torch.ones(2, 4)))
    with pytest.raises(AssertionError, match="large finite number"):
        gs.assert_causal(
            gs.trace(lambda x: (x @ x.T + torch.ones(2, 2).triu(1) * -1e9).softmax(1), torch.ones(2, 4)), dim=0
        )
    with pytest.warns(gs.FallbackWarning, match="reads with `len`"):
        assert not gs.dependencies(gs.trace(lambda x: x / len(x[x > 0]), torch.ones(3)), 0)[0].exact
    with pytest.warns(gs.FallbackWarning, match=r"test_queries.py:\d+ reads with `item`"):
        gs.assert_causal(gs.trace(lambda x: x / x.max().item(), torch.ones(3)), dim=0)
    with pytest.raises(gs.GraphSurgeonError, match="through NumPy"):
        gs.dependencies(gs.trace(lambda x: torch.tensor(x.numpy()), torch.ones(3)), 0)


def test_errors():
    run = gs.trace(lambda x: {"a": x * 2, "b": x.sum(0)}, torch.ones(2, 3))
    for ask, message in (
        (lambda: gs.dependencies(run, (0, 3), of="output['a']"), r"of shape \(2, 3\), with \(0, 3\).*out of bounds"),
        (lambda: gs.dependencies(run, 0), r"Name one of `output\['a'\]`"),
        (lambda: gs.influence(run, 0, site=0, of="output.a", max_elements=5), "its limit is 5"),
        (lambda: gs.assert_causal(run, dim=0, of="output.b"), "has 2 along dimension 0.*has 3"),
        (lambda: gs.assert_causal(run, dim=2, of="output.a"), "no dimension 2"),
        (lambda: gs.assert_batch_independent(gs.trace(torch.sin, torch.ones(1))), "two or more"),
        (lambda: gs.dependencies(torch.sin, 0), "takes a Run"),
    ):
        with pytest.raises(gs.GraphSurgeonError, match=message):
            ask()


def test_a_mask_draws_and_saves():
    found = gs.dependencies(gs.trace(lambda **kw: kw["<a&b>"].cumsum(-1), (), {"<a&b>": torch.ones(300, 500)}), (1, 2))
    assert "&lt;a&amp;b&gt;" in gs.draw(found).pipe("svg", encoding="utf-8")
    assert "3 marked" in gs.draw(found["<a&b>"]).source
    torch.save(found["<a&b>"], file := io.BytesIO())
    assert torch.load(io.BytesIO(file.getvalue())).sum() == 3


def test_a_sampler_whose_draws_depend_on_values_gives_a_bound():
    run = gs.trace(lambda rates: (torch.poisson(rates), torch.rand(3)), torch.full((3,), 4.0))
    for of in ("output[0]", "output[1]"):
        with warnings.catch_warnings(action="ignore"):
            found = gs.influence(run, 0, site=0, of=of)
        assert found.all() and not found.exact


def test_elements_of_a_subclass_are_followed():
    run = gs.trace(zoo.mlp(2, 2, 2), torch.ones(2, 2).as_subclass(Tagged))
    assert [gs.dependencies(run, 0)[site].any(1).tolist() for site in (0, "1")] == [[True, False]] * 2
