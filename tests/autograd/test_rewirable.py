"""`gs.rewirable`, against the same program written with the new history from the start."""

import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import graphsurgeon as gs
from tests.oracle import assert_close, assert_same_at_every_order, costly_kernels_run_by
from tests.zoo import StraightThrough, mlp


@pytest.fixture(autouse=True)
def _float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def rewired(head, fn, wrt):
    """`head(fn(*wrt))`, where the head first runs on a value with a wrong history."""
    wrong = fn(*wrt).detach() + 3 * (wrt[0].sum() - wrt[0].sum().detach())
    p, rewire = gs.rewirable(wrong, wrt=wrt)
    y = head(p)
    rewire(fn)
    return y


def leaf_case():
    d = torch.randn(3, 4, requires_grad=True)
    return [d], lambda: [d], lambda d: (d * d.roll(1, 0)).sin()


def non_leaf_case():
    raw = torch.randn(3, 4, requires_grad=True)
    return [raw], lambda: [nn.functional.normalize(raw)], torch.exp


def upstream_case():
    d = torch.randn(3, 4, requires_grad=True)
    return [d], lambda: [d, d.tanh(), d], lambda d, h, again: d * h.square() + again


def passed_weight_case():
    d, weight = torch.randn(3, 4, requires_grad=True), torch.randn(4, 4, requires_grad=True)
    return [d, weight], lambda: [d, weight, torch.ones(4)], lambda d, weight, fixed: (d @ weight).tanh() * fixed


def module_case():
    d, encoder = torch.randn(3, 4, requires_grad=True), mlp(4, 4, 4)
    return [d, *encoder.parameters()], lambda: [d, *encoder.parameters()], lambda d, *_: encoder(d)


def custom_function_case():
    d = torch.randn(3, 4, requires_grad=True)
    return [d], lambda: [d], lambda d: StraightThrough.apply(3 * d)


@pytest.mark.parametrize(
    "case", [leaf_case, non_leaf_case, upstream_case, passed_weight_case, module_case, custom_function_case]
)
def test_exact_at_every_order_and_under_a_plain_backward(case):
    (leaves, wrt, fn), head = case(), mlp(4, 8, 2)
    leaves += head.parameters()
    assert_same_at_every_order(rewired(head, fn, wrt()), leaves, head(fn(*wrt())), leaves, order=3)

    def step(y):
        (slope,) = torch.autograd.grad(y.sum(), leaves[0], create_graph=True)
        (y.square().sum() + slope.norm()).backward()
        grads = [leaf.grad for leaf in leaves]
        for leaf in leaves:
            leaf.grad = None
        return grads

    assert_close(step(rewired(head, fn, wrt())), step(head(fn(*wrt()))))


def test_gradcheck():
    def f(a, b):
        return rewired(torch.sin, lambda a, b: a * b.exp(), [a, b])

    inputs = tuple(torch.randn(3, requires_grad=True) for _ in range(2))
    assert torch.autograd.gradcheck(f, inputs)
    assert torch.autograd.gradgradcheck(f, inputs)


def test_before_rewiring_the_gradient_goes_to_the_tensor():
    x = torch.tensor(2.0, requires_grad=True)
    p, rewire = gs.rewirable(x + x, wrt=x)
    assert p.grad_fn.name() == "RewirableBackward"
    slopes = [torch.autograd.grad(p, x, retain_graph=True)]
    for fn in (lambda x: x * x, lambda x: x + 2):
        rewire(fn)
        slopes.append(torch.autograd.grad(p, x, retain_graph=True))
    assert [slope.item() for (slope,) in slopes] == [2, 4, 1]


def test_hooks_fire_once():
    raw, encoder, fired = torch.randn(3, 4, requires_grad=True), nn.Linear(4, 4), []
    d = raw * 2
    for name, tensor in (("raw", raw), ("d", d), ("weight", encoder.weight)):
        tensor.register_hook(lambda _, name=name: fired.append(name))
    rewired(torch.sin, lambda d, *_: encoder(d), [d, *encoder.parameters()]).sum().backward()
    assert sorted(fired) == ["d", "raw", "weight"]


def test_the_function_runs_once_so_later_rebinding_is_harmless():
    d, losses = torch.tensor(1.0, requires_grad=True), []
    for scale in (2.0, 3.0):
        p, rewire = gs.rewirable(torch.tensor(scale), wrt=[d])
        losses.append(p.square())
        rewire(lambda d: d * scale)  # noqa: B023
    assert torch.autograd.grad(sum(losses), d)[0] == 2 * 4 + 2 * 9


def test_the_result_takes_writes_in_place():
    d = torch.randn(4, requires_grad=True)
    assert_same_at_every_order(rewired(lambda p: p.mul_(2).relu_(), torch.sin, [d]), [d], (d.sin() * 2).relu(), [d])


def test_under_autocast(device):
    d, encoder, head = (
        torch.randn(3, 4).float().to(device).requires_grad_(),
        *(mlp(4, 4).float().to(device) for _ in "ab"),
    )
    with torch.autocast(device, torch.bfloat16):
        expected = head(encoder(d))
        p, rewire = gs.rewirable(encoder(d).detach(), wrt=[d, *encoder.parameters()])
        found = head(p)
    rewire(lambda d, *_: encoder(d))
    leaves = [d, *encoder.parameters()]
    assert_same_at_every_order(found, leaves, expected, leaves, tolerance=0.05)


def test_without_grad_only_the_value_is_checked():
    d, layer = torch.randn(4, requires_grad=True), nn.Linear(4, 4)
    with torch.no_grad():
        assert_close(rewired(torch.sin, layer, [d]), layer(d).sin())


def test_inside_a_trace_it_works_and_reruns_fall_back():
    head = mlp(4, 2)
    d, other = torch.randn(4, requires_grad=True), torch.randn(4, requires_grad=True)
    run = gs.trace(lambda d: rewired(head, torch.exp, [d]), d)
    assert_same_at_every_order(run.output, [d], head(d.exp()), [d])
    with pytest.warns(gs.FallbackWarning, match="gs.rewirable"):
        assert_same_at_every_order(run.rerun({"d": other}).output, [other], head(other.exp()), [other])


def test_under_torch_compile():
    d = torch.randn(4, requires_grad=True)
    compiled = torch.compile(lambda d: rewired(torch.sin, torch.exp, [d]), backend="aot_eager")
    assert_same_at_every_order(compiled(d), [d], d.exp().sin(), [d], order=1)


def test_a_shim_in_the_old_history_makes_up_no_gradient():
    d = torch.randn(4, requires_grad=True)
    p, rewire = gs.rewirable(gs.with_backward(d, lambda grad: grad / grad.norm()), wrt=[d])
    rewire(lambda d: d * 1)
    assert_close(torch.autograd.grad(p.sum(), d), torch.ones(4))


def test_a_reentrant_checkpoint_is_refused():
    d, made = torch.randn(4, requires_grad=True), []
    checkpoint(lambda d: made.extend(gs.rewirable(d, wrt=[d])) or made[0], d, use_reentrant=True)
    with pytest.raises(gs.GraphSurgeonError, match="reentrant"):
        made[1](lambda d: d)


def test_the_network_runs_once():
    head, d = mlp(4, 8, 2), torch.randn(3, 4, requires_grad=True)
    counts = [
        costly_kernels_run_by(lambda f=f: f().sum().backward())
        for f in (lambda: rewired(head, torch.exp, [d]), lambda: head(d.exp()))
    ]
    assert counts[0] == counts[1]


def test_errors_say_what_to_detach_or_list():
    d, layer = torch.zeros(4, requires_grad=True), nn.Linear(4, 4)
    p, rewire = gs.rewirable(d * 2, wrt=[d])
    y, earlier = p.sin(), d.sin()
    for fn, message in [
        (lambda d: d + y, "cycle. Detach"),
        (lambda d: p, "cycle"),
        (lambda d: d * layer.bias, r"`Linear.bias`, which is trainable and not in `wrt`"),
        (lambda d: d + earlier, r"reaches `wrt\[0\]` through a tensor made outside"),
        (lambda d: d + 0.5, "largest difference is 0.5"),
        (lambda d: d[:2], "shape"),
        (lambda d: None, "returned a NoneType"),
        (d * 3, "takes a function"),
    ]:
        with pytest.raises(gs.GraphSurgeonError, match=rf"test_rewirable.py:\d+.*{message}"):
            rewire(fn)
    assert_close(torch.autograd.grad(y.sum(), d, retain_graph=True), torch.full((4,), 2.0))
    rewire(lambda d: d + 0.5, atol=0.6)
    d.detach().add_(1)
    with pytest.raises(gs.GraphSurgeonError, match="was written"):
        rewire(lambda d: d - 1)


@pytest.mark.parametrize("backward", [False, True])
def test_nothing_leaks_even_if_the_function_closes_over_the_result(backward):
    d = torch.randn(4, requires_grad=True)

    def step():
        p, rewire = gs.rewirable(d * 2, wrt=[d])
        y = p.exp()
        rewire(lambda d: d * y.detach() - (d * y - p).detach())
        (slope,) = torch.autograd.grad(y.sum(), d, create_graph=True)
        if backward:
            slope.sum().backward()
        return [weakref.ref(item) for item in (p, y, slope, p.grad_fn.switch)]

    gc.disable()
    try:
        assert [ref() for ref in step()] == [None] * 4
    finally:
        gc.enable()


def test_rewirable_inside_a_trace_and_a_rewrite():
    def fn(d):
        p, rewire = gs.rewirable(d.detach().sin().requires_grad_(), wrt=[d])
        result = p.exp()
        rewire(torch.sin)
        return result

    d = torch.randn(3, dtype=torch.float64, requires_grad=True)
    with pytest.warns(gs.FallbackWarning, match="rewirable"):
        assert_same_at_every_order(gs.trace(fn, d + 1).rerun({"d": d}).output, [d], d.sin().exp(), [d])
    for rewritten in [gs.optimize(fn)] * 3 + [gs.compile(fn)] * 3:
        assert_same_at_every_order(rewritten(d), [d], d.sin().exp(), [d])
