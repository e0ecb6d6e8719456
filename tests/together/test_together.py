"""The features on one another, and under unusual modes and inputs."""

import copy
import functools
import gc
import subprocess
import sys
import warnings
import weakref

import pytest
import torch
from torch import nn

import graphsurgeon as gs
from tests import zoo
from tests.gradients.test_per_sample import assert_like_a_loop
from tests.oracle import assert_close, assert_same_at_every_order, costly_kernels_run_by


class LoRA(nn.Module):
    def __init__(self, base):
        super().__init__()
        self.base, self.down, self.up = (
            base,
            nn.Linear(base.in_features, 2).double(),
            nn.Linear(2, base.out_features).double(),
        )

    def forward(self, x):
        return self.base(x) + self.up(self.down(x))


class Scorer(nn.Module):
    def __init__(self, shims=False):
        super().__init__()
        self.encoder, self.head, self.shims = zoo.mlp(4, 4, 4), zoo.mlp(4, 4, 6), shims
        self.double()

    def forward(self, context, query):
        h = self.encoder(context) * self.encoder(context).sin() + query
        if self.shims:
            h = gs.with_backward(gs.graft(h.round(), h), torch.neg)
        return self.head(h)[:, 1]


def _inputs(count=3):
    return tuple(torch.randn(count, 4, dtype=torch.float64, requires_grad=True) for _ in range(2))


def _stacked(model, context):
    lora = gs.rewrite(model, gs.wrap("head.0", LoRA))
    twin = copy.copy(model)
    twin._modules = {**model._modules, "head": nn.Sequential(_lora_in(lora, model.head[0]), *model.head[1:])}
    return {"rewrite": lora, "optimize": gs.optimize(lora), "partial": gs.partial(gs.optimize(lora), context)}, twin


def _lora_in(module, base):
    (found,) = (each for each in module.modules() if isinstance(each, LoRA))
    twin = LoRA(base)
    twin.down, twin.up = found.down, found.up
    return twin


@pytest.mark.parametrize("shims", [False, True])
@pytest.mark.parametrize("kind", ["rewrite", "optimize", "partial"])
def test_stacked_rewrites_can_be_traced_drawn_and_profiled(kind, shims):
    (context, query), other = _inputs(), _inputs()[0]
    modules, twin = _stacked(Scorer(shims), context)
    module, bound = modules[kind], () if kind == "partial" else (context,)
    leaves = [context, query, other, *twin.parameters()]
    for _ in range(2):
        assert_same_at_every_order(module(*bound, query), leaves, twin(context, query), leaves)
    run = gs.trace(module, (*bound, query))
    assert_same_at_every_order(run.rerun({"query": other}).output, leaves, twin(context, other), leaves)
    assert_close(run.sweep([{"query": other}]), twin(context, other))
    assert_close(gs.grad(module, (*bound, query), wrt="query"), torch.autograd.grad(twin(context, query).sum(), query))
    gs.assert_batch_independent(run, "query")
    assert gs.profile(run).total["flops"] > 0
    assert all("<svg" in gs.draw(thing).pipe("svg", encoding="utf-8") for thing in (run, module, run.output))


@pytest.mark.parametrize("kind", ["rewrite", "optimize"])
def test_per_sample_gradients_of_a_lora_model(kind):
    args = tuple(each.detach() for each in _inputs())
    module = _stacked(Scorer().requires_grad_(False), args[0])[0][kind]
    for _ in range(3):
        assert_like_a_loop(module, args)


@pytest.mark.parametrize("hooked", [False, True])
def test_the_site_of_a_wrapped_module_is_its_wrappers_call(hooked):
    model, (context, query) = Scorer(), _inputs()
    if hooked:
        model.head[0].register_forward_hook(lambda module, args, output: 2 * output)
    modules, twin = _stacked(model, context)
    lora, args, leaves = modules["rewrite"], (context, query), [context, query, *twin.parameters()]
    for site in ("head.0", gs.input_of("head.0")):
        edit = gs.insert_after(site, torch.sin)
        expected = gs.rewrite(twin, edit)
        for module in (lora, modules["optimize"]):
            run = gs.trace(module, args)
            assert_close(run[site], gs.trace(twin, args)[site])
            assert_close(run.sweep([{site: torch.sin}])[0], expected(*args))
            assert_same_at_every_order(run.rerun({site: torch.sin}).output, leaves, expected(*args), leaves)
        assert_same_at_every_order(gs.rewrite(lora, edit)(*args), leaves, expected(*args), leaves)
        assert_close(gs.grad(lora, args, wrt=site), gs.grad(twin, args, wrt=site))
    assert list(gs.rewrite(model, gs.wrap("head.0", LoRA), gs.extract("head.0"))(*args)) == ["head.0"]
    with pytest.raises(gs.GraphSurgeonError, match="no site"):
        gs.trace(lora, args)["gs_edits.0.head_0.base"]


def test_a_wrapper_around_a_wrapper_runs_once():
    def plus_one(base):
        return lambda x: 2 * base(x) + 1

    model, x = nn.Sequential(nn.Linear(2, 2)), torch.randn(3, 2)
    twice = gs.rewrite(gs.rewrite(model, gs.wrap("0", plus_one)), gs.wrap("0", plus_one))
    assert_close(twice(x), 4 * model(x) + 3)
    assert_close(gs.trace(twice, x).rerun({"0": torch.sin}).output, (4 * model(x) + 3).sin())


@pytest.mark.parametrize("kind", ["rewrite", "optimize"])
def test_functional_call_on_a_wrapped_model_puts_the_weights_back(kind):
    model, args = Scorer(), _inputs()
    modules, twin = _stacked(model, args[0])
    outer, weights = nn.ModuleDict({"inner": modules[kind]}), list(twin.parameters())
    outer.forward = lambda *args: outer.inner(*args)
    found, expected = (
        torch.func.functional_call(each, {name: 2 * p for name, p in each.named_parameters()}, args)
        for each in (outer, twin)
    )
    assert_close(found, expected)
    assert all(now is then for now, then in zip(twin.parameters(), weights, strict=True))


RETURNS = {
    "one value twice": lambda m, c, x: (m(c), m(c), m(c) * x),
    "a value and a repeat's user": lambda m, c, x: (h := m(c), h.sin(), m(c).sin(), m(c).sin() * x),
    "a repeat and the first's user": lambda m, c, x: (m(c).sin(), h := m(c), h.sin() * x),
    "views": lambda m, c, x: (row := m(c)[0], row.exp(), other := m(c)[1], other * x[0], m(c)[0]),
}


@pytest.mark.parametrize("case", RETURNS)
@pytest.mark.parametrize("kind", ["optimize", "partial"])
def test_outputs_depend_on_one_another_as_in_eager(kind, case):
    def gradients(outputs):
        return torch.autograd.grad(sum((i + 1) * each.sum() for i, each in enumerate(outputs)), outputs)

    layer, (context, x) = nn.Linear(4, 4).double(), _inputs()
    fn = functools.partial(RETURNS[case], layer)
    module, bound = (gs.optimize(fn), [context]) if kind == "optimize" else (gs.partial(fn, context), [])
    for _ in range(2):
        assert_close(gradients(module(*bound, x)), gradients(fn(context, x)))
    assert any("linear" in change for change in module.gs_report.changed)
    assert costly_kernels_run_by(lambda: module(*bound, x)) == (1 if kind == "optimize" else 0)


def test_partial_under_inference_mode_leaves_a_buffer_that_can_be_trained_with():
    norm = nn.BatchNorm1d(2).eval()
    bound = gs.partial(lambda c, x: gs.update_buffer(norm, "running_mean", c.mean(0)) or x + 1, torch.ones(3, 2))
    with torch.inference_mode():
        bound(torch.ones(2))
    assert not norm.running_mean.is_inference()
    assert norm.running_mean.tolist() == [1, 1]


def test_rewirable_inside_a_trace_and_a_rewrite():
    def fn(d):
        p, rewire = gs.rewirable(d.detach().sin().requires_grad_(), wrt=[d])
        result = p.exp()
        rewire(torch.sin)
        return result

    d = torch.randn(3, dtype=torch.float64, requires_grad=True)
    for call in (lambda: gs.trace(fn, d + 1).rerun({"d": d}).output, lambda: gs.optimize(fn)(d)):
        with pytest.warns(gs.FallbackWarning, match="rewirable"):
            assert_same_at_every_order(call(), [d], d.sin().exp(), [d])


class Tagged(torch.Tensor):
    pass


class Doubling(torch.Tensor):
    @classmethod
    def __torch_function__(cls, func, types, args=(), kwargs=None):
        result = super().__torch_function__(func, types, args, kwargs or {})
        return result * 2 if func is torch.tanh else result


FEATURES = {
    "rerun": lambda model, x, y: gs.trace(model, x).rerun({0: y}).output,
    "partial rerun": lambda model, x, y: gs.trace(model, x).rerun({0: y}, partial=True).output,
    "sweep": lambda model, x, y: gs.trace(model, x).sweep([{0: y}])[0],
    "optimize": lambda model, x, y: [*map(gs.optimize(lambda x: (model(x) + model(x)) / 2), (x, y))][1],
    "fx": lambda model, x, y: gs.trace(model, x).graph.fx(y),
    "partial": lambda model, x, y: gs.partial(model, y)(),
    "rewrite": lambda model, x, y: [*map(gs.rewrite(model, gs.insert_after("1", torch.clone)), (x, y))][1],
    "split": lambda model, x, y: (halves := gs.split(model, x, at="1"))[1](halves[0](y)),
    "looking": lambda model, x, y: (
        gs.profile(run := gs.trace(model, y)),
        gs.draw(run),
        gs.dependencies(run, ...)[0],
        run.output,
    )[-1],
    "grad": lambda model, x, y: (gs.grad(model, y), model(y))[-1],
    "per-sample": lambda model, x, y: (
        g := gs.per_sample_grads(lambda y: model(y)[:, 0], y),
        g.matrix(),
        g.norms(),
        g.losses[:, None],
    )[-1],
}
SETTINGS = {
    "inference mode": (torch.inference_mode, torch.clone),
    "autocast": (lambda: torch.autocast("cpu", torch.bfloat16), torch.clone),
    "float64": (torch.enable_grad, torch.Tensor.double),
    "an empty batch": (torch.enable_grad, lambda x: x[:0]),
    "a subclass": (torch.enable_grad, lambda x: x.as_subclass(Tagged)),
    "a subclass that redefines an op": (torch.enable_grad, lambda x: x.as_subclass(Doubling)),
    "a default device": (lambda: torch.device("cpu"), torch.clone),
}


@pytest.mark.parametrize("setting", SETTINGS)
@pytest.mark.parametrize("feature", FEATURES)
def test_each_feature_is_exact_or_says_why_not(feature, setting):
    mode, convert = SETTINGS[setting]
    model = zoo.mlp(4, 4, 1).to(convert(torch.ones(1)).dtype)
    with (
        mode(),
        warnings.catch_warnings(action="ignore" if "subclass" in setting else "error", category=gs.FallbackWarning),
    ):
        x, y = convert(torch.randn(3, 4)), convert(torch.randn(3, 4))
        try:
            found = FEATURES[feature](model, x, y)
        except gs.GraphSurgeonError:
            assert "subclass" in setting or (feature, setting) == ("per-sample", "an empty batch")
        else:
            assert_close(
                found.as_subclass(torch.Tensor),
                model(y).as_subclass(torch.Tensor),
                2e-2 if setting == "autocast" else 1e-6,
            )


@pytest.mark.parametrize("feature", FEATURES)
def test_ctrl_c_leaves_everything_as_it_was(feature):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(), nn.Linear(4, 1))
    model[2].register_forward_hook(interrupt)
    x = torch.randn(3, 4)

    def everything():
        flags = (
            torch.is_grad_enabled(),
            gc.isenabled(),
            torch._C._len_torch_dispatch_stack(),
            torch._C._len_torch_function_stack(),
        )
        hooks = [(len(each._forward_hooks), len(each._forward_pre_hooks)) for each in model.modules()]
        return flags, hooks, nn.Module._call_impl, torch.get_rng_state().tolist(), [b.tolist() for b in model.buffers()]

    before = everything()
    with pytest.raises(KeyboardInterrupt):
        FEATURES[feature](model, x, x)
    assert everything() == before


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("feature", ["rerun", "optimize", "rewrite", "grad"])
def test_ctrl_c_while_a_mode_or_patch_is_switched(feature):
    model, (x, y) = nn.Sequential(nn.Linear(4, 1), nn.Tanh()), torch.randn(2, 3, 4, requires_grad=True)
    switches = {"__enter__", "__exit__", "_pop_mode", "_push_mode", "hold", "set"}
    seen, interrupts = set(), []

    def interrupt_somewhere_new(frame, event, _):
        place = frame.f_code, frame.f_back.f_code, frame.f_back.f_lineno, event
        # An interrupt in one of PyTorch's own switches, such as that of the grad mode, leaks in eager code too.
        is_torchs = frame.f_code.co_filename.endswith(("grad_mode.py", "decorators.py"))
        if event in ("call", "return") and frame.f_code.co_name in switches and not is_torchs and place not in seen:
            seen.add(place)
            raise KeyboardInterrupt

    def state():
        stacks = torch._C._len_torch_dispatch_stack(), torch._C._len_torch_function_stack()
        return stacks, nn.Module._call_impl, torch.manual_seed, gc.isenabled()

    before = state()
    FEATURES[feature](model, x, y)
    while True:
        try:
            sys.setprofile(interrupt_somewhere_new)
            found = FEATURES[feature](model, x, y)
            break
        except KeyboardInterrupt as interrupt:
            interrupts.append(interrupt)  # A notebook keeps the traceback, and the frames in it.
        finally:
            sys.setprofile(None)
        assert state() == before
    assert len(interrupts) > 10
    interrupts.clear()
    gc.collect()
    assert state() == before
    assert_close(found, model(y))


@pytest.mark.parametrize("feature", [name for name in FEATURES if name not in ("grad", "per-sample")])
@torch.no_grad()
def test_a_view_from_no_grad_whose_base_was_written(feature):
    """Asking such a view for `is_leaf` or `grad_fn` raises."""

    def written(base):
        view = base.t()
        base.add_(1)
        return view

    class Last(nn.Module):
        def forward(self, h):
            with torch.enable_grad():
                base = h.detach() * scale
            return written(base)

    scale = torch.ones((), requires_grad=True)
    model = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), Last())
    x, y = (written(torch.randn(4, 3, requires_grad=True)) for _ in range(2))
    assert_close(FEATURES[feature](model, x, y).clone(), model(y).clone(), 1e-6)


def test_elements_of_a_subclass_are_followed():
    run = gs.trace(zoo.mlp(2, 2, 2), torch.ones(2, 2).as_subclass(Tagged))
    assert [gs.dependencies(run, 0)[site].any(1).tolist() for site in (0, "1")] == [[True, False]] * 2


def test_a_run_that_was_swept_and_asked_frees_at_once():
    gc.disable()
    try:
        run = gs.trace(zoo.mlp(4, 4, 1), x := torch.randn(3, 4))
        run.sweep([{0: x + 1}])
        gs.dependencies(run, 0)[0]
        held = run._parts()[0]
        seen = [
            weakref.ref(run["0"].untyped_storage()),
            weakref.ref(held.lowered.values[held.tape.result.outputs[0]].held),
        ]
        del run, held
        assert [each() for each in seen] == [None, None]
    finally:
        gc.enable()


def test_nothing_recurses_on_a_long_call():
    def fn(x):
        for _ in range(1500):
            x = x.sin().mul_(1.1)
        return x

    x = torch.randn(2, 2, requires_grad=True)
    run = gs.trace(fn, x)
    assert_close(
        [run.rerun({0: x + 1}).output, *run.sweep([{0: x + 1}]), gs.optimize(fn)(x + 1)], [fn(x + 1)] * 3, 1e-5
    )
    assert gs.dependencies(run, (0, 1))[0].index_list == [(0, 1)]
    assert gs.draw(run).source and gs.draw(run.output).source


def test_a_call_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setenv("GRAPHSURGEON_MAX_OPS", "2")
    model, x = zoo.mlp(2, 2, 2), torch.ones(2)
    with pytest.raises(gs.GraphSurgeonError, match=r"over 2 ops.*GRAPHSURGEON_MAX_OPS"):
        gs.trace(model, x)
    with pytest.warns(gs.FallbackWarning, match="over 2 ops"):
        assert_close(gs.optimize(model)(x), model(x))
    monkeypatch.setenv("GRAPHSURGEON_MAX_OPS", "3")
    assert len(gs.trace(model, x).report.computed) == 3


def test_importing_loads_no_other_library():
    code = "import sys, torch; old = set(sys.modules); import graphsurgeon; print(*set(sys.modules) - old)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"networkx", "graphviz", "pygraphviz", "rich", "sympy", "torch._dynamo"} & set(loaded)
