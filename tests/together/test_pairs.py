"""Surgery, compiled steps and budgets under one another, and under everything that takes a model.

Each subject has a twin that was written by hand, and runs in eager PyTorch.
"""

import copy
import pickle
import sys
import warnings

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import graphsurgeon as gs
from tests.oracle import assert_close, assert_same_at_every_order, kernels_run_by, loss_of

LENGTH = 32
CONTEXT = torch.linspace(-1, 1, 3, dtype=torch.float64)


class Block(nn.Module):
    def __init__(self, width, act):
        super().__init__()
        self.conv, self.norm = nn.Conv1d(width, width, 3, padding=1), nn.BatchNorm1d(width)
        self.drop, self.act = nn.Dropout(0.2), act
        nn.init.uniform_(self.norm.running_var, 0.5, 2)

    def forward(self, h):
        return h + self.drop(self.act(self.norm(self.conv(h))))


class Net(nn.Module):
    """It has a repeat to merge, work to bind, activations to drop, and a banded Jacobian."""

    def __init__(self, width=6, act=torch.tanh):
        super().__init__()
        self.stem, self.encoder, self.head = nn.Conv1d(2, width, 1), nn.Linear(3, width), nn.Conv1d(width, 1, 1)
        self.blocks = nn.Sequential(Block(width, act), Block(width, act))

    def forward(self, x, context=CONTEXT):
        h = self.blocks(self.stem(x) * self.stem(x).sigmoid() + self.encoder(context)[:, None])
        for _ in range(6):
            h = h.sin()
        return self.head(h).flatten(1)


def batch():
    return torch.randn(3, 2, LENGTH, dtype=torch.float64)


# Each of these changes a model, and gives one with the layers that it should then have.


def pruned(model):
    gs.prune(model, batch(), channels={"stem": [1, 4]})
    return Net(4)


def folded(model):
    gs.fold_batch_norm(model.eval(), batch())
    twin = Net()
    for block in twin.blocks:
        block.norm = nn.Identity()
    return twin


def modules_edited(model):
    gs.apply(model, gs.remove("blocks.0.norm"), gs.insert_after("blocks.1.drop", nn.Conv1d(6, 6, 1).double()))
    twin = Net()
    twin.blocks[0].norm, twin.blocks[1].drop = nn.Identity(), nn.Sequential(nn.Dropout(0.2), nn.Conv1d(6, 6, 1))
    return twin


def ops_edited(model):
    gs.apply(
        model,
        gs.replace(gs.op("tanh", within="blocks.1"), nn.Conv1d(6, 6, 1).double()),
        gs.replace(gs.op("tanh", call=0), F.softplus),
    )
    twin = Net(act=F.softplus)
    twin.blocks[1].act = nn.Conv1d(6, 6, 1)
    return twin


def edited_folded_and_pruned(model):
    gs.apply(model, gs.replace(gs.op("tanh", within=Block), F.silu))
    folded(model)
    pruned(model)
    twin = Net(4, F.silu)
    for block in twin.blocks:
        block.norm = nn.Identity()
    return twin


SURGERIES = {
    "untouched": lambda model: Net(),
    "pruned": pruned,
    "folded": folded,
    "modules edited": modules_edited,
    "ops edited": ops_edited,
    "all three": edited_folded_and_pruned,
}


class Halves(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.front, self.back = gs.split(model, batch(), at="blocks.0")

    def forward(self, x):
        return self.back(self.front(x))


WRAPPERS = {
    "compile": gs.compile,
    "checkpoint": lambda model: gs.checkpoint(model, budget=0.82),
    "optimize": gs.optimize,
    "partial": lambda model: gs.partial(model, context=CONTEXT),
    "rewrite": lambda model: gs.rewrite(model, gs.insert_after("blocks.0", torch.cos)),
    "split": Halves,
}


class Subject:
    """`name` reads from the outside in, as in "compile of rewrite of pruned"."""

    def __init__(self, name, training=False):
        *self.wrappers, surgery = name.split(" of ")
        self.model = Net().double()
        self.twin = SURGERIES[surgery](self.model).double().train(training)
        self.twin.load_state_dict(dict(zip(self.twin.state_dict(), self.model.state_dict().values(), strict=True)))
        self.module = self.model.train(training)
        for wrapper in reversed(self.wrappers):
            self.module = WRAPPERS[wrapper](self.module)
        if "rewrite" in self.wrappers:
            self.twin.blocks[0].register_forward_hook(lambda _, __, h: h.cos())

    def assert_same(self, found, expected, *inputs, order=2):
        leaves = ([*inputs, *each.parameters()] for each in (self.model, self.twin))
        assert_same_at_every_order(found, next(leaves), expected, next(leaves), order)

    def assert_trains_alike(self, around=lambda module: module, seed=1):
        found = _trained(around(self.module), self.model, seed)
        assert_close(found, _trained(around(self.twin), self.twin, seed))

    def saved(self):
        """How many fewer convolutions a step runs than the twin's, and how many more forward kernels."""
        ours, eager = (kernels_run_by(lambda m=m: m(batch()).sum().backward()) for m in (self.module, self.twin))
        again = sum((ours - eager)[name] for name in ("sin", "convolution", "native_batch_norm"))
        return eager["convolution"] - ours["convolution"], again


def _trained(module, model, seed):
    torch.manual_seed(seed)
    optimizer, seen = torch.optim.SGD(model.parameters(), 0.01), []
    for _ in range(3):
        optimizer.zero_grad()
        loss_of(output := module(batch())).backward()
        optimizer.step()
        seen += [output, [weight.grad for weight in model.parameters()], torch.get_rng_state()]
    return seen, list(model.buffers())


CHANGED = [name for name in SURGERIES if name != "untouched"]
STACKS = [
    *(f"{wrapper} of {surgery}" for wrapper in ("compile", "checkpoint") for surgery in CHANGED),
    *(f"{wrapper} of {surgery}" for wrapper in list(WRAPPERS)[2:] for surgery in ("ops edited", "all three")),
    "compile of compile of untouched",
    "compile of optimize of pruned",
    "compile of partial of folded",
    "optimize of compile of pruned",
    "partial of compile of ops edited",
    "rewrite of checkpoint of ops edited",
    "rewrite of compile of pruned",
    "split of compile of modules edited",
]


@pytest.mark.parametrize("name", STACKS)
def test_training(name):
    subject = Subject(name, training=True)
    subject.assert_trains_alike()
    merged, recomputed = subject.saved()
    assert recomputed > 0 if "checkpoint" in subject.wrappers else recomputed == 0
    if subject.wrappers[0] in ("compile", "optimize"):
        assert merged == 1
    if subject.wrappers[0] == "partial":
        assert any("linear" in line for line in subject.module.gs_report.changed)


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("checkpoint of compile of pruned", "gs.compile calls the original.*saved tensors"),
        ("checkpoint of checkpoint of ops edited", "gs.checkpoint calls the original.*saved-tensor hooks"),
    ],
)
def test_of_two_that_exclude_each_other_the_budget_holds(name, reason):
    subject = Subject(name, training=True)
    with pytest.warns(gs.FallbackWarning, match=reason):
        subject.assert_trains_alike()
    assert subject.saved()[1] > 0


@pytest.mark.parametrize("wrapper", ["compile", "checkpoint"])
@pytest.mark.parametrize("surgery", CHANGED[:3])
def test_surgery_asks_for_the_model_itself(wrapper, surgery):
    with pytest.raises(gs.GraphSurgeonError, match=r"got a rewritten module\. Pass the model"):
        SURGERIES[surgery](WRAPPERS[wrapper](Net().double()))


@pytest.mark.parametrize("wrapper", ["compile", "checkpoint"])
@pytest.mark.parametrize("surgery", CHANGED[:4])
def test_surgery_under_a_wrapper_that_has_run(wrapper, surgery):
    subject = Subject(f"{wrapper} of untouched")
    subject.module(batch()).sum().backward()
    subject.twin = SURGERIES[surgery](subject.model).double().eval()
    subject.twin.load_state_dict(dict(zip(subject.twin.state_dict(), subject.model.state_dict().values(), strict=True)))
    subject.assert_trains_alike()
    assert subject.module.gs_report.changed
    assert set(subject.module.parameters()) == set(subject.model.parameters())


def _train_in_parallel(rank, store):
    warnings.simplefilter("error", gs.FallbackWarning)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    for name in ("checkpoint of ops edited", "checkpoint of modules edited", "compile of all three"):
        torch.manual_seed(0)
        subject = Subject(name, training=True)
        subject.assert_trains_alike(nn.parallel.DistributedDataParallel, seed=rank)
        assert subject.module.gs_report.changed
    dist.destroy_process_group()


def test_two_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.multiprocessing.spawn(_train_in_parallel, (tmp_path / "store",), nprocs=2)


SUBJECTS = [*CHANGED[:4], "compile of pruned", "checkpoint of ops edited", "optimize of all three"]
every_subject = pytest.mark.parametrize("name", SUBJECTS)


@every_subject
def test_second_derivatives_and_copies(name):
    subject, x = Subject(name), batch().requires_grad_()
    subject.assert_same(subject.module(x), subject.twin(x), x)
    copies = copy.deepcopy(subject.module), pickle.loads(pickle.dumps(subject.module))
    subject.model.head.reset_parameters()
    assert_close([each(x) for each in copies], [subject.twin(x)] * 2)


@every_subject
def test_reruns_and_sweeps_of_inputs_layers_and_weights(name):
    subject, x = Subject(name), batch()
    twin, other, weight = subject.twin, x.clone(), "blocks.1.conv.weight"
    other[0, 0, 3] = 1
    expected = [twin(other), torch.func.functional_call(twin, {weight: -twin.get_parameter(weight)}, x)]
    with twin.blocks[1].conv.register_forward_hook(lambda _, __, h: -h):
        expected.append(twin(x))
    run, changes = gs.trace(subject.module, x), [{0: other}, {weight: torch.neg}, {"blocks.1.conv": torch.neg}]
    assert_close(list(run.sweep(changes)), expected)
    for change, wanted in zip(changes, expected, strict=True):
        rerun = run.rerun(change)
        subject.assert_same(rerun.output, wanted, order=1)
        assert "linear" in rerun.report.reused
    assert_close(gs.grad(subject.module, x, wrt="blocks.0"), gs.grad(twin, x, wrt="blocks.0"))


@every_subject
def test_extracting_and_following_elements(name):
    subject, x = Subject(name), batch().requires_grad_()
    seen = []
    with subject.twin.blocks.register_forward_hook(lambda _, __, h: seen.append(h)):
        (slopes,) = torch.autograd.grad(subject.twin(x)[1, 9], x)
    assert_close(gs.rewrite(subject.module, gs.extract("blocks"))(x)["blocks"], seen[0])
    run = gs.trace(subject.module, x)
    assert gs.dependencies(run, (1, 9))[0].index_list == [tuple(each) for each in slopes.nonzero().tolist()]
    gs.assert_batch_independent(run)


@pytest.mark.parametrize("name", [name for name in SUBJECTS if "compile" not in name])
def test_per_sample_gradients(name):
    subject, x = Subject(name), batch()
    losses = subject.twin(x).square().sum(1)
    rows = [torch.autograd.grad(loss, list(subject.twin.parameters()), retain_graph=True) for loss in losses]
    expected = torch.stack([torch.cat([grad.flatten() for grad in row]) for row in rows])
    module = subject.module
    whole, again, part = (gs.per_sample_grads(lambda x: module(x).square().sum(1), each) for each in (x, x, x.flip(0)))
    assert_close([whole.matrix(), again.gram()], [expected, expected @ expected.T])
    assert_close(part.gram(whole), expected.flip(0) @ expected.T)


@pytest.mark.parametrize("name", [name for name in SUBJECTS if "checkpoint" not in name])
def test_sparse_derivatives(name):
    _check_sparse_derivatives(Subject(name))


def test_no_budget_holds_inside_a_sparse_derivative():
    subject = Subject("checkpoint of ops edited")
    with pytest.warns(gs.FallbackWarning, match="inside gs.jacobian"):
        _check_sparse_derivatives(subject)
    assert subject.saved()[1] > 0


def _check_sparse_derivatives(subject):
    jacobian, hessian = gs.jacobian(subject.module), gs.hessian(lambda x: subject.module(x).square().sum())
    for differentiable in (False, True):
        x = batch()
        dense = torch.autograd.functional.jacobian(subject.twin, x, create_graph=differentiable, vectorize=True)
        with torch.set_grad_enabled(differentiable):
            subject.assert_same(jacobian(x).to_dense(), dense.reshape(-1, x.numel()), order=1)
    dense = torch.autograd.functional.hessian(lambda x: subject.twin(x).square().sum(), x, vectorize=True)
    assert_close(hessian(x).to_dense(), dense.reshape(-1, x.numel()))
    assert (jacobian.colors, hessian.colors <= 18) == (5, True)


@every_subject
def test_debugging(name):
    subject, x = Subject(name), batch()
    module, model = subject.module, subject.model
    assert gs.compare(gs.trace(module, x), gs.trace(subject.twin, x)).first is None
    assert gs.why_no_grad(module, x, wrt=model.stem.weight).kind is None
    nn.init.zeros_(model.head.weight)
    assert gs.compare(gs.trace(module, x), gs.trace(subject.twin, x)).first.site == "head"
    assert gs.why_no_grad(module, x, wrt=model.stem.weight).kind == "zero"
    for weight in model.head.parameters():
        nn.init.constant_(weight, 1.7e308)
    assert "within='head'" in str(gs.find_nonfinite(gs.trace(module, x)))


@every_subject
def test_pictures_and_profiles(name, tmp_path):
    subject, x = Subject(name, training=True), batch()
    run, output = gs.trace(subject.module, x), subject.module(x)
    before = [torch.get_rng_state(), *map(torch.clone, subject.model.buffers())]
    for thing, options in ((run, {}), (output, {"params": subject.module})):
        gs.draw(thing, tmp_path / "page.html", **options)
        assert "head" in (tmp_path / "page.html").read_text(encoding="utf-8").partition('"application/json"')[2]
    assert "head" in gs.draw(run).pipe("svg", encoding="utf-8")
    profile = gs.profile(run, repeats=1)
    assert_close([torch.get_rng_state(), *subject.model.buffers()], before, 0)
    assert profile.total["flops"] == gs.profile(gs.trace(subject.twin, x), repeats=1).total["flops"]
    assert any("gs.optimize" in finding["call"] or "gs.compile" in finding["call"] for finding in profile.findings)


@pytest.mark.parametrize("name", SUBJECTS[4:])
def test_pictures_of_what_a_wrapper_did(name, tmp_path):
    module = Subject(name).module
    module(batch()).sum().backward()
    picture = gs.draw(module).pipe("svg", encoding="utf-8")
    if name.startswith("checkpoint"):
        assert "budget" in picture
        gs.draw(module, tmp_path / "page.html")
        assert "budget" in (tmp_path / "page.html").read_text(encoding="utf-8")
    else:
        gs.draw(module, tmp_path / "page.html")
        assert "after" in picture
        assert '"after' in (tmp_path / "page.html").read_text(encoding="utf-8")


def test_a_loss_that_holds_a_jacobian():
    subject, x = Subject("all three"), batch()
    jacobian = gs.jacobian(subject.model)

    def penalty(x):
        return jacobian(x).values().square().sum()

    expected = torch.autograd.functional.jacobian(subject.twin, x, create_graph=True, vectorize=True).square().sum()
    compiled = gs.compile(penalty)
    for _ in range(3):
        subject.assert_same(compiled(x), expected, order=1)
    subject.assert_same(gs.checkpoint(penalty, budget=1.0)(x), expected, order=1)
