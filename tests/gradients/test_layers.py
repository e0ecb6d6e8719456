"""`grad`, `maximize_activation` and `tcav`."""

import re

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import graphsurgeon as gs
from tests import zoo
from tests.oracle import assert_close, kernels_run_by, tensors_in


def test_one_channel_of_a_3d_convolution(device):
    model = nn.Sequential(nn.Conv3d(1, 3, 2), nn.ReLU(inplace=True), nn.Flatten(), nn.Linear(24, 2)).to(device)
    image = torch.randn(1, 1, 3, 3, 3, dtype=torch.float64, requires_grad=True).to(device, torch.float32)
    found = []
    kernels = kernels_run_by(lambda: found.append(gs.grad(model, image, of="0", index=(0, 1))))
    assert "addmm" not in kernels and "relu_" not in kernels
    assert_close(found[0], torch.autograd.grad(model[0](image)[0, 1].sum(), image)[0])
    hidden = model[0](image).detach().requires_grad_()
    expected = torch.autograd.grad(model[3](hidden.relu().flatten(1))[0, 1], hidden)[0]
    with torch.inference_mode():
        assert_close(gs.grad(model.requires_grad_(False), image.clone(), index=(0, 1), wrt="0"), expected)
    assert all(p.grad is None and not p.requires_grad for p in model.parameters())


@pytest.mark.parametrize(
    "body",
    [
        lambda m, x: m.second(m.first(m.first(x).tanh())),
        lambda m, x: m.second([x := m.first(x if i == 0 else x.tanh()) for i in range(2)][-1]),
        lambda m, x: m.second((layer := m.first)(layer(x).tanh())),
    ],
)
def test_a_module_called_twice(body):
    model, x = zoo.Around(body), torch.randn(3, 4)
    hidden = model.first(x)
    assert_close(
        gs.grad(model, x, of="first#1", wrt="first#0"), torch.autograd.grad(model.first(hidden.tanh()).sum(), hidden)
    )
    with pytest.raises(gs.GraphSurgeonError, match="`first#0` or `first#1`"):
        gs.grad(model, x, of="first")


def _two_layers():
    return zoo.Around(lambda m, x: m.second(m.first(x)))


def test_a_call_ends_early_once_its_sites_are_known_to_have_one_value():
    model, x = _two_layers(), torch.randn(8, 4)
    assert kernels_run_by(lambda: gs.grad(model, x, of="first"))["addmm"] == 2
    assert kernels_run_by(lambda: gs.grad(model, x, of="first#0"))["addmm"] == 1
    assert kernels_run_by(lambda: gs.maximize_activation(model, x, of="first", index=0, steps=5))["addmm"] == 2 + 4
    calls = []
    model.second.register_forward_hook(lambda *_: calls.append(1))
    gs.tcav(
        model, x, concepts={"c": torch.randn(40, 4)}, random=torch.randn(40, 4), sites="first", target=0, chunk_size=8
    )
    assert len(calls) <= 2  # The inputs' one chunk, and the first of the ten others.


def test_a_layer_that_a_sequential_holds_twice_has_two_values():
    layer = nn.Linear(4, 4)
    with pytest.raises(gs.GraphSurgeonError, match="matches several"):
        gs.grad(nn.Sequential(layer, nn.Tanh(), layer), torch.randn(3, 4), of="0")


def test_the_layers_past_the_last_site_need_not_accept_the_input():
    model, x = zoo.Around(lambda m, x: m.second(m.first(x).view(5, 4))), torch.randn(3, 4, requires_grad=True)
    assert_close(gs.grad(model, x, of="first"), torch.autograd.grad(model.first(x).sum(), x))
    with pytest.raises(RuntimeError, match="invalid for input"):
        gs.grad(model, x, of="second")


def test_other_sites_lists_and_second_order():
    net, x = zoo.mlp(4, 4, 4).double(), torch.randn(3, 4, dtype=torch.float64, requires_grad=True)

    def fn(x, *, scale):
        return {"y": net(gs.mark(x * scale, "p")).exp()}

    scale = torch.tensor(2.0, dtype=torch.float64)
    by_scale, by_mark, by_input = gs.grad(fn, x, {"scale": scale}, wrt=["scale", "p", gs.input_of(net)])
    assert_close((by_scale, by_mark), ((by_mark * x).sum(), by_input))
    assert_close(gs.grad(fn, x, {"scale": scale}, of=gs.op("exp"), wrt="%mul"), by_mark)
    assert torch.autograd.gradcheck(lambda x: gs.grad(fn, x, {"scale": scale}, create_graph=True), x)


class _Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))

    def forward(self, h):
        for branch in self.branches:
            h = h + branch(h).softmax(1).square()
        return h


def test_many_sites_take_one_pass():
    model, x, found = _Residual(), torch.randn(2, 4), []
    names = [f"branches.{i}" for i in range(3)]
    wrt = ["branches*", gs.input_of(nn.Linear), 0]
    kernels = kernels_run_by(lambda: found.extend(gs.grad(model, x, wrt=wrt)))
    assert (kernels["addmm"], kernels["mm"]) == (3, 3)
    assert list(found[0]) == names and list(found[1]) == [f"input_of({name!r})" for name in names]
    for name, by_input in zip(names, found[1].values(), strict=True):
        assert_close(found[0][name], gs.grad(model, x, wrt=name))
        assert_close(by_input, found[0][name] @ model.get_submodule(name).weight)  # Not through the skip connection.
    assert_close(found[2], torch.autograd.grad(model(x.requires_grad_()).sum(), x))
    with pytest.raises(gs.GraphSurgeonError, match=r"did not reach `model.branches.0`"):
        gs.grad(lambda x: x * model.branches[0].bias, x, wrt=nn.Linear)


def test_the_slope_at_a_branchs_input_is_that_of_a_rerun():
    branch, x = nn.Linear(1, 1, bias=False), torch.ones(1, requires_grad=True)
    nn.init.constant_(branch.weight, 2)

    def fn(h):
        return h + branch(h)

    run, site = gs.trace(fn, x), gs.input_of(branch)
    assert gs.grad(fn, x, wrt=[site, 0]) == [2, 3] and run.rerun({site: x + 1}).output - run.output == 2
    assert torch.autograd.grad(run.output, run[site]) == (3,)


@pytest.mark.parametrize(
    ("site", "first"),
    [
        (gs.op("softmax"), "gs.op('softmax', call=0)"),
        (gs.op("softmax", within="inner", call=1), "gs.op('softmax', call=2)"),
        (gs.input_of("inner"), "gs.input_of('inner#0')"),
    ],
)
def test_the_advice_for_a_site_with_several_values_runs(site, first):
    inner, x = _Residual(), torch.randn(2, 4)

    def fn(x):
        return inner(inner(x.softmax(1)))

    with pytest.raises(gs.GraphSurgeonError, match="matches several") as caught:
        gs.grad(fn, x, wrt=site)
    advice = re.findall(r"`(gs\..*?)`", str(caught.value))
    assert len(str(caught.value)) < 200 and advice[0] == first
    assert not torch.equal(*gs.grad(fn, x, wrt=[eval(each) for each in advice]))


@zoo.every_case
def test_grad_on_the_zoo(name):
    case, twin = zoo.build(name), zoo.build(name)
    if not case.args[0].is_floating_point() or case.mode is not zoo.Case.mode:
        return pytest.skip("no gradient reaches its input")
    before = [buffer.clone() for buffer in case.model.buffers()]
    expected = torch.autograd.grad(tensors_in(twin.call())[0].sin().sum(), twin.args[0])
    torch.manual_seed(1)
    found = gs.grad(lambda x: tensors_in(case.fn(x, *case.args[1:], **case.kwargs))[0].sin(), case.args[0].detach())
    assert_close(found, expected, case.tolerance)
    assert_close(list(case.model.buffers()), before)


def test_grad_errors():
    model, x = nn.Sequential(nn.Embedding(4, 4), nn.Linear(4, 4), nn.LSTM(4, 4)), torch.tensor([1, 2])
    for options, message in (
        ({}, "name the embedding module"),
        ({"wrt": "0"}, r"Name one of `output\[0\]`"),
        ({"of": "0", "wrt": "1"}, "No gradient flows"),
        ({"of": "1", "wrt": "0", "index": (5, 0)}, r"of shape \(2, 4\)"),
        ({"of": "1#1", "wrt": "0"}, "did not reach"),
    ):
        with pytest.raises(gs.GraphSurgeonError, match=message):
            gs.grad(model, x, **options)


def test_maximize_activation(capsys):
    model, start = nn.Sequential(nn.Conv2d(1, 2, 3), nn.Flatten(), nn.Linear(32, 1)), torch.zeros(1, 1, 6, 6)
    found = []

    def run(**options):
        found.append(gs.maximize_activation(model, start, of="0", index=(0, 1, 0, 0), steps=40, **options))

    assert "addmm" not in kernels_run_by(lambda: run(clamp=(-1, 1), progress=True))
    assert "40/40" in capsys.readouterr().err
    assert_close(found[0].input[0, 0, :3, :3], model[0].weight[1, 0].sign())
    assert len(found[0].history) == 40 and found[0].history[-1] > found[0].history[0] and not start.any()
    for options in ({"l2": 50}, {"total_variation": 50}, {"jitter": 1}, {"jitter": 1}):
        run(**options)
    assert found[1].input.norm() < found[0].input.norm() and found[2].input.std() < found[0].input.std()
    assert torch.equal(found[3].input, found[4].input) and found[3].input[0, 0, 3].any()


def _planted():
    """Class 1 is read from feature 0, and feature 1 is ignored."""
    model = nn.Sequential(nn.Linear(12, 12), nn.Tanh(), nn.Linear(12, 2))
    with torch.no_grad():
        model[0].weight.copy_(torch.eye(12))
        model[2].weight[1] = torch.eye(12)[0]
    concepts = {name: torch.randn(30, 12) + 3 * torch.eye(12)[i] for i, name in enumerate(("used", "<other & b>"))}
    return model, torch.randn(40, 12), {"concepts": concepts, "random": torch.randn(90, 12), "target": 1}


def test_a_planted_concept_is_found():
    model, inputs, options = _planted()
    state = torch.get_rng_state()
    result = gs.tcav(model, inputs, sites=["0", model[1]], **options)
    found = result["used", "0"]
    assert found.score == 1 and found.p_value < 0.01 and found.accuracy > 0.8 and found.vector[0] > 0.8
    assert result["<other & b>", model[1]].p_value > 0.05
    assert torch.equal(state, torch.get_rng_state()) and model.training
    assert "<other & b>" in repr(result) and "&lt;other &amp; b&gt;" in gs.draw(result).pipe("svg", encoding="utf-8")
    with torch.no_grad():
        model[2].weight.neg_()
    assert gs.tcav(model, inputs, sites="0", **options)["used", "0"].score == 0  # No vector or gradient carries over.


def test_meaningless_concepts_are_found_at_the_nominal_rate():
    model, found = zoo.mlp(8, 16, 16, 2), []
    for seed in range(200):
        inputs, concept, random = torch.randn(50, 8).split([10, 10, 30])
        result = gs.tcav(model, inputs, concepts={"c": concept}, random=random, sites="1", target=0, seed=seed, runs=2)
        found.append(result["c", "1"].p_value < 0.05)
    assert 3 <= sum(found) <= 19


def test_a_concept_that_separates_well_is_found_and_an_ignored_one_is_not():
    """Its fitted vector is short, so the slope along that vector is no larger than for shuffled labels."""
    model, found = nn.Sequential(nn.Identity(), nn.Linear(200, 1)), {"used": 0, "ignored": 0}
    model[1].weight.data = torch.eye(200)[:1]
    shifts = {"used": 2 * torch.eye(200)[0] + 30 * torch.eye(200)[1], "ignored": 30 * torch.eye(200)[1]}
    for seed in range(20):
        concepts = {name: torch.randn(20, 200) + shift for name, shift in shifts.items()}
        options = {"random": torch.randn(40, 200), "sites": "0", "target": 0, "seed": seed, "runs": 2}
        result = gs.tcav(model, torch.randn(4, 200), concepts=concepts, **options)
        for name in found:
            found[name] += result[name, "0"].uncorrected_p_value < 0.05
    assert found["used"] == 20 and found["ignored"] <= 4


def test_chunks_loaders_and_the_work_done():
    blocks = [nn.Sequential(nn.Linear(6, 6), nn.ReLU(inplace=True), nn.Dropout()) for _ in range(12)]
    model, sizes = nn.Sequential(*blocks, nn.Linear(6, 3)).double(), {0: [], -1: []}
    inputs, concept, random = torch.randn(260, 6, dtype=torch.float64).split([200, 20, 40])
    whole = gs.tcav(model, inputs, concepts={"c": concept}, random=random, sites="*.0", target=2, chunk_size=200)
    for place, seen in sizes.items():
        model[place].register_forward_hook(lambda _, args, __, seen=seen: seen.append(len(args[0])))
    data = {"concepts": {"c": TensorDataset(concept, concept)}, "random": DataLoader(random, 16)}
    chunked = gs.tcav(model, inputs, **data, sites="*.0", target=lambda logits: logits[:, 2], chunk_size=8)
    assert len(whole) >= 12 and [s.score for s in chunked.values()] == pytest.approx([s.score for s in whole.values()])
    assert (sum(sizes[0]), sum(sizes[-1]), max(sizes[0])) == (260, 200, 8)


def test_captum_agrees_given_the_same_vector(tmp_path):
    concept = pytest.importorskip("captum.concept")
    model, (inputs, own, random) = zoo.mlp(6, 16, 16, 3), (torch.randn(150, 6) * 3).split([100, 20, 30])
    model[2].weight.data *= 5  # So that the gradient's direction varies.
    ours = gs.tcav(model, inputs, concepts={"c": own}, random=random, sites="0", target=1, runs=1)["c", "0"]

    class Given(concept.Classifier):
        def __init__(self):
            pass

        def train_and_eval(self, dataloader, **_):
            return {}

        def weights(self):
            return torch.stack([ours.vector, -ours.vector])

        def classes(self):
            return [0, 1]

    sets = [concept.Concept(i, f"set{i}", DataLoader(data, 50)) for i, data in enumerate((own, random))]
    theirs = concept.TCAV(model, ["0"], classifier=Given(), save_path=str(tmp_path)).interpret(inputs, [sets], target=1)
    assert 0 < ours.score < 1 and float(theirs["0-1"]["0"]["sign_count"][0]) == pytest.approx(ours.score)


def test_tcav_errors():
    model, inputs, options = _planted()
    for change, message in (
        ({"target": 2}, r"gives \(32, 2\)"),
        ({"random": torch.randn(2, 12)}, "at least 4"),
        ({"random": [{"image": inputs}]}, "gives a dict"),
        ({"sites": "9"}, "did not reach"),
    ):
        with pytest.raises(gs.GraphSurgeonError, match=message):
            gs.tcav(model, inputs, **{"sites": "0", **options, **change})


def test_a_pattern_gives_each_call_of_a_shared_module():
    shared, x = nn.Tanh(), torch.randn(2, 4, requires_grad=True)
    model = nn.Sequential(shared, nn.Linear(4, 4), shared)
    first = x.tanh()
    middle = model[1](first)
    last = middle.tanh()
    expected = dict(zip(["0#0", "1", "0#1"], torch.autograd.grad(last.sum(), [first, middle, last]), strict=True))
    torch.testing.assert_close(gs.grad(model, x, wrt="*"), expected)


@pytest.mark.parametrize(
    "ask",
    [lambda model, x: gs.grad(model, x, of="0.weight"), lambda model, x: gs.rewrite(model, gs.extract("0.bias"))(x)],
)
def test_a_weight_is_refused_as_a_weight(ask):
    with pytest.raises(gs.GraphSurgeonError, match="is a weight or buffer, not a site here"):
        ask(nn.Sequential(nn.Linear(4, 4)), torch.ones(4))


@pytest.mark.parametrize("wrt", [0, "0"])
def test_a_site_keeps_its_class_and_attributes(wrt):
    class Scaled(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            result = super().__torch_function__(func, types, args, kwargs or {})
            return result * args[0].scale if func is torch.tanh else result

    x = torch.randn(3).as_subclass(Scaled)
    x.scale = 3
    slope = gs.grad(nn.Sequential(nn.Identity(), nn.Tanh()), x, wrt=wrt)
    torch.testing.assert_close(slope.as_subclass(torch.Tensor), 3 / x.as_subclass(torch.Tensor).cosh() ** 2)


def test_wrt_takes_weights_and_arguments_as_tensors_names_and_patterns():
    model, x = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)), torch.randn(5, 3, requires_grad=True)
    by_x, weight, first, last = torch.autograd.grad(model(x).sum(), [x, model[0].weight, model[0].bias, model[2].bias])
    model.requires_grad_(False)
    found = gs.grad(model, x, wrt=[x, "0.weight", model[0].weight, "*.bias", "input"])
    torch.testing.assert_close(found, [by_x, weight, weight, {"0.bias": first, "2.bias": last}, by_x])
    assert not any(p.requires_grad or p.grad is not None for p in model.parameters())
