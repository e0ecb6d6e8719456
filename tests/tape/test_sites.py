"""The site grammar."""

import collections
import dataclasses
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import graphsurgeon as gs
from tests.oracle import assert_close
from tests.zoo import build, mlp

Pair = collections.namedtuple("Pair", "low high")


@dataclasses.dataclass(frozen=True, slots=True)
class Result:
    logits: torch.Tensor
    pair: Pair


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.relu = nn.Linear(4, 4), nn.ReLU()

    def forward(self, x, scale=1.0):
        h = self.relu(self.q_proj(x))
        return self.relu(h - 0.1) * scale, h


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.h, self.unused = nn.ModuleList([Block(), Block()]), nn.Linear(1, 1)

    def forward(self, batch, scale):
        p = gs.mark(self.h[0](batch["image"])[0] + 1, "p")
        y, h = self.h[1](p, scale=scale)
        return Result(F.relu(y), Pair(h, p))


@pytest.fixture
def traced():
    model, image, scale = Model(), torch.randn(2, 4), torch.tensor(2.0)
    return model, image, scale, gs.trace(model, ({"image": image},), {"scale": scale})


def test_every_way_to_name_a_value(traced):
    model, image, scale, run = traced
    first = model.h[0](image)
    p = first[0] + 1
    expected = {
        0: {"image": image},
        1: scale,
        "scale": scale,
        "batch['image']": image,
        'batch["image"]': image,
        model.h[0]: first,
        "h.0": first,
        "h.0[1]": first[1],
        "h.0[-1]": first[1],
        "h.0.relu#0": first[1],
        "h.0.relu#1": first[0],
        gs.input_of("h.0.relu#1"): first[1] - 0.1,
        gs.input_of(model.h[1]): p,
        gs.input_of("h.1", "x"): p,
        gs.input_of("h.1", 1): scale,
        gs.input_of("h.1", arg="scale"): scale,
        "p": p,
        "%add": p,
        gs.op("add"): p,
        "*0.q_proj": model.h[0].q_proj(image),
        "output.logits": run.output.logits,
        "output.pair.high": p,
        "output.pair[1]": p,
    }
    for site, value in expected.items():
        assert_close(run[site], value, 0)
    assert run["output"] is run.output


@pytest.mark.parametrize(
    ("site", "count"),
    [
        (nn.Linear, 2),
        ("*.q_proj", 2),
        ("h.*.relu#1", 2),
        (gs.op("relu"), 5),
        (("p", nn.ReLU, "h.0.relu"), 5),
        ("h.0.relu", 2),
    ],
)
def test_a_function_changes_every_match_and_a_value_needs_one(traced, site, count):
    run, calls = traced[-1], []
    run.rerun({site: calls.append})
    assert len(calls) == count
    for use in (lambda: run[site], lambda: run.rerun({site: torch.zeros(2, 4)})):
        with pytest.raises(gs.GraphSurgeonError, match=f"matches {count} values.*`.+`, `.+`"):
            use()


@pytest.mark.parametrize(
    ("site", "message"),
    [
        ("h.0.q_prj", "Did you mean `h.0.q_proj`"),
        ("q_proj", "Did you mean `h.0.q_proj`, `h.1.q_proj`"),
        ("h.2", "no site `h.2`"),
        ("batch['img']", r"parts are `batch\['image'\]`"),
        ("output.logit", "`output.logits`"),
        ("p[0]", "no parts"),
        ("h.0.relu#2", "calls #0 to #1"),
        ("unused", "was not called"),
        ("h", "inside it: `h.0`"),
        ("unused.weight", "weight or buffer"),
        ("*.k_proj", "no site"),
        ("%relu_9", "Did you mean `%relu_"),
        ("", "no site"),
        (5, "no argument 5"),
        (gs.input_of("h.0", "scale"), "no argument 'scale'"),
        (gs.input_of("p"), "no site `p`"),
        (gs.op("rellu"), "Did you mean `relu`"),
        (nn.Conv2d, "no called module class `Conv2d`"),
        (nn.Tanh(), "not part of the traced call"),
        (torch.ones(1), "A Tensor is not a site"),
    ],
    ids=str,
)
def test_an_unknown_site_says_what_there_is(traced, site, message):
    with pytest.raises(gs.GraphSurgeonError, match=message):
        traced[-1][site]


def test_a_name_with_two_meanings_is_refused():
    run = gs.trace(lambda x: gs.mark(x + 1, "x"), torch.ones(1))
    with pytest.raises(gs.GraphSurgeonError, match=r"ambiguous.*an argument \(write 0\) and a mark"):
        run["x"]


def test_changing_a_leaf_or_a_whole_structure(traced):
    model, _, scale, run = traced
    other = torch.randn(2, 4)
    expected = model({"image": other}, scale).logits
    for changes in ({"batch['image']": other}, {"batch": {"image": other}}, {"h.0": lambda _: model.h[0](other)}):
        assert_close(run.rerun(changes, verify=True).output.logits, expected)
    assert_close(run.rerun({"output.logits": other}, verify=True).output.logits, other)


def test_an_op_that_writes_in_place_can_be_changed():
    def f(x):
        h = x * 2
        h += 1
        return F.relu(h, inplace=True).sin()

    run = gs.trace(f, x := torch.randn(5, requires_grad=True))
    assert_close(run[gs.op("add")], x * 2 + 1)
    new = run.rerun({gs.op("add"): lambda h: -h}, verify=True)
    assert_close(torch.autograd.grad(new.output.sum(), x), torch.autograd.grad((-x * 2 - 1).relu().sin().sum(), x))


ENCODER = mlp(4, 4)


def _helper(x):
    return ENCODER(x)


def test_modules_are_named_by_their_variables():
    layers, x = {"head": mlp(4, 4)}, torch.randn(2, 4)

    def f(x, given, bound):
        return bound(given(layers["head"](_helper(x))))

    given, bound = mlp(4, 4), mlp(4, 4)
    run = gs.trace(functools.partial(f, bound=bound), (x, given))
    for path, module in {"ENCODER.0": ENCODER, "layers.head": layers["head"], "given": given, "bound.0": bound}.items():
        assert_close(run[path], run[module], 0)
    assert_close(gs.trace(ENCODER.forward, x)["0"], ENCODER(x))


def test_hugging_face_outputs_take_names_and_positions():
    case = build("gpt2_padded")
    run = gs.trace(case.model.eval(), case.args, case.kwargs)
    assert run["output.logits"] is run["output[0]"] is run["output['logits']"] is run.output.logits
    assert torch.equal(run["transformer.last_hidden_state"], run["transformer.ln_f"])
    assert run["transformer.h.0.attn[0]"].shape == (2, 5, 8)


def test_an_input_is_what_the_users_pre_hooks_pass_on():
    net, x = mlp(4, 4), torch.randn(2, 4)
    net[0].register_forward_pre_hook(lambda _, args: args[0] * 2)
    run = gs.trace(net, x)
    assert_close(run[gs.input_of("0")], x * 2)
    assert_close(run.rerun({gs.input_of("0"): x}, verify=True).output, net(x / 2))


def test_mark_does_nothing_outside_a_trace():
    x = torch.ones(1)
    assert gs.mark(x, "p") is x
    assert_close(torch.compile(lambda x: gs.mark(x, "p") + 1, fullgraph=True, backend="eager")(x), x + 1)


class Named(nn.Module):
    def __init__(self):
        super().__init__()
        self.emb, self.block, self.fc = nn.Linear(3, 3), nn.Linear(3, 3), nn.Linear(3, 3)

    def forward(self, emb):
        h = gs.mark(self.block(self.emb(emb)).tanh(), "block.out")
        return self.fc(self.fc(h).tanh()).tanh()


def _readers(model, x):
    return (
        lambda site: gs.trace(model, x)[site],
        lambda site: gs.grad(model, x, wrt=site),
        lambda site: gs.rewrite(model, gs.extract(site))(x),
        lambda site: gs.rewrite(model, gs.insert_after(site, torch.sin))(x),
    )


@pytest.mark.parametrize(
    "site",
    ["block.out", "block*.out", "fc#-1", "fc#-2", gs.input_of("fc#1"), "%tanh_1", gs.op("tanh", call=1), 0],
    ids=str,
)
def test_every_function_reads_a_site_alike(site):
    model, x = Named(), torch.randn(2, 3, requires_grad=True)
    read, slope, extract, edit = _readers(model, x)
    run = gs.trace(model, x)
    assert_close(extract(site), read(site))
    assert_close(slope(site), torch.autograd.grad(run.output.sum(), run[site], retain_graph=True), 1e-6)
    if "#-" in str(site):
        with pytest.raises(gs.GraphSurgeonError, match="Count from #0"):
            edit(site)
    else:
        assert_close(edit(site), run.rerun({site: torch.sin}).output)


@pytest.mark.parametrize(
    ("site", "message"),
    [
        ("emb", "ambiguous"),
        (True, "not a site"),
        (None, "not a site"),
        ("fc#2", "`fc#2`"),
        ("block.outt", "block.outt"),
    ],
)
def test_every_function_refuses_a_site_alike(site, message):
    for reader in _readers(Named(), torch.randn(2, 3)):
        with pytest.raises(gs.GraphSurgeonError, match=message):
            reader(site)


def test_a_change_that_no_output_depends_on_warns():
    net = mlp(3, 3)
    run = gs.trace(lambda x: (net(x), x * 2)[1], torch.ones(3))
    with pytest.warns(UserWarning, match="No output depends on `net`"):
        run.rerun({"net": torch.zeros(3)})


def test_the_error_for_a_list_of_modules_is_short(traced):
    model, _, _, run = traced
    with pytest.raises(gs.GraphSurgeonError) as error:
        run[list(model.h)]
    assert (
        str(error.value)
        == "`[<Block>, <Block>]` matches 2 values, and one is needed here: `h.0`, `h.1`. Name one of them."
    )


def test_one_call_of_an_op_in_each_call_of_a_module():
    class Twice(nn.Module):
        def forward(self, x):
            return x.sin().sin()

    model, x = nn.Sequential(Twice(), Twice()), torch.randn(3)
    run = gs.trace(model, x)
    second = gs.op("sin", within="1", call=1)
    assert_close(run[gs.op("sin", within="1", call=0)], x.sin().sin().sin())
    assert_close(run.rerun({second: x}, verify=True).output, x)
    new = run.rerun({gs.op("sin", within=Twice, call=0): torch.exp}, verify=True)
    assert_close(new.output, x.sin().exp().sin().sin().exp().sin())
    assert new.report.fallback is None
    assert_close(run.sweep([{gs.op("sin", call=2): x}], of=second), [x.sin()], 1e-6)
    with pytest.raises(gs.GraphSurgeonError, match="calls 0 to 1"):
        run.rerun({gs.op("sin", within="1", call=2): x})
