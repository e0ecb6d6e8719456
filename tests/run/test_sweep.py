"""Sweeps and partial reruns, against hooks in eager PyTorch and against whole reruns."""

import gc
import warnings
import weakref

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from torch import nn

import graphsurgeon as gs
from graphsurgeon._graphs.kernels.audit import Audit
from graphsurgeon._graphs.kernels.cost import count_flops
from graphsurgeon._train.memory.weighing import peak_of
from tests import programs, zoo
from tests.oracle import assert_close, costly_kernels_run_by
from tests.searches import share_of
from tests.sweeps import assert_like_reruns, nudged


def flops_run_by(action):
    with Audit() as audit:
        action()
    return count_flops(audit.costs)


SITES = {
    "gpt2": ("transformer.h.0", "transformer.h.0.attn.c_proj", "transformer.h.1.mlp"),
    "llama": ("model.layers.0", "model.layers.0.self_attn.o_proj", "model.layers.1.mlp"),
    "bert": ("encoder.layer.0.output", "encoder.layer.0.attention.output.dense", "encoder.layer.1.intermediate"),
    "t5": (
        "decoder.block.0.layer.2",
        "encoder.block.0.layer.0.SelfAttention.o",
        "decoder.block.1.layer.2.DenseReluDense",
    ),
    "vit": ("encoder.layers.0", "encoder.layers.0.mlp.3", "encoder.layers.1.mlp"),
}


def _transformer(family, attention):
    if family == "vit":
        case = zoo.build("vit")
        return case.model.eval(), lambda x: case.model(x)[0, :2], case.args[0].detach()
    model = zoo._language_model(family).double().eval()
    model.set_attn_implementation(attention if family != "t5" else "eager")
    mask = torch.tensor([[1] * 5, [1] * 4 + [0]])

    def fn(ids):
        scores = model(ids, attention_mask=mask, **({"decoder_input_ids": ids} if family == "t5" else {}))[0]
        return scores[:, -2, 3] - scores[:, -2, 5]

    return model, fn, torch.randint(1, 20, (2, 5))


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("family", SITES)
@torch.no_grad()
def test_patching_a_transformer_equals_hooks(family, attention):
    model, fn, x = _transformer(family, attention)
    block, projection, mlp = (
        model.get_submodule(path.replace("layers.", "layers.encoder_layer_" if family == "vit" else "layers."))
        for path in SITES[family]
    )
    run, changes, expected = gs.trace(fn, x), [], []
    for position in range(5):
        row, head = nudged((position % 2, position)), nudged((slice(None), position, slice(4)))
        for module, change, is_input in (
            (block, row, False),
            (projection, head, True),
            (mlp, row, False),
            (mlp, row, True),
        ):
            changes.append({gs.input_of(module) if is_input else module: change})
            if is_input:
                hook = module.register_forward_pre_hook(lambda _, args, f=change: (f(args[0].clone()), *args[1:]))
            else:
                hook = module.register_forward_hook(lambda _, __, output, f=change: f(output.clone()))
            with hook:
                expected.append(fn(x))
        changes.append({0: nudged((0, position % 3))(x.clone())})
        expected.append(fn(changes[-1][0]))
    swept = []
    spent = flops_run_by(lambda: swept.append(run.sweep(changes)))
    assert_close(swept[0], expected, 1e-6)
    assert not swept[0].reruns and spent < 0.3 * len(changes) * run.report.flops + run.report.flops
    assert swept[0].flops + swept[0].flops_saved == len(changes) * run.report.flops
    assert swept[0].flops == flops_run_by(lambda: run.sweep(changes))
    assert_close(run.sweep(iter(changes), memory_limit=1), expected, 1e-6)


@torch.no_grad()
def test_an_occlusion_map():
    model, image = pytest.importorskip("torchvision").models.resnet18().eval(), torch.randn(1, 3, 96, 96)
    images = [nudged((..., slice(y, y + 8), slice(x, x + 8)))(image.clone()) for y in (0, 40) for x in (3, 88)]
    run = gs.trace(model, image)
    swept = run.sweep([{0: each} for each in images], metric=lambda logits: logits[0, :9])
    assert_close(torch.stack(swept), model(torch.cat(images))[:, :9], 1e-4)
    assert not swept.reruns and swept.flops < 0.7 * len(images) * run.report.flops
    assert_like_reruns(
        run, [{site: nudged((0, 3))} for site in ("layer1.0", "layer2.0.conv1", "layer3.1.relu#0")], 1e-4
    )


def test_only_what_changed_and_is_needed(device):
    trunk, head = nn.Linear(8, 8).to(device), nn.Linear(8, 100).to(device)
    x = torch.randn(5, 8, device=device)
    run = gs.trace(lambda x: head(trunk(x).tanh())[1:, [3, 7]], x)
    assert assert_like_reruns(run, [{0: nudged(2)}], 1e-5).flops == 2 * 8 * (8 + 2)
    assert costly_kernels_run_by(lambda: run.sweep([{0: x.clone()}, {0: nudged(0)}, {}])) == 0
    assert not run.sweep([{0: nudged(2)}])[0].requires_grad
    assert run.sweep([{0: nudged(2)}], differentiable=True)[0].requires_grad


@zoo.every_case
def test_the_zoo(name):
    case = zoo.build(name)
    with case.mode():
        run = gs.trace(case.fn, case.args, case.kwargs)
    ndim, before = case.args[0].ndim, [buffer.clone() for buffer in case.model.buffers()]
    changes = [{0: nudged(index)} for index in ((0,) * ndim, (-1,), (slice(None), -1))]
    with warnings.catch_warnings(action="ignore", category=gs.FallbackWarning):
        assert_like_reruns(run, changes, max(case.tolerance, 1e-6))
    assert_close(list(case.model.buffers()), before)


_indices = st.sampled_from([(0, 1), (2,), (slice(None), 0), (slice(1), slice(1, 3)), (), (slice(0),)])
_changes = st.lists(st.lists(st.tuples(st.integers(0, 30), _indices), max_size=2), min_size=1, max_size=4)


def _eager(steps, change):
    """The value at each site, with hooks for `change`. Where eager PyTorch raises, the example is discarded."""
    twin, seen = programs.Setup.of(steps), {}
    for site, new in change.items():
        twin.program.hooks[site] = [new if callable(new) else lambda _, new=new: new.clone()]
    hooked = twin.program._hooked

    def noting(site, value):
        value = hooked(site, value)
        seen[site] = value.clone()
        return value

    twin.program._hooked = noting
    try:
        seen["output"] = twin.call()
    except RuntimeError:
        assume(False)
    return seen


def _traced_beside_eager(steps, edits, as_values=False):
    """A run, the changes that `edits` stand for, and eager's values under each of those."""
    setup, unchanged = programs.Setup.of(steps), _eager(steps, {})
    sites = setup.program.sites
    changes = [{sites[i % len(sites)]: nudged(index) for i, index in each} for each in edits]
    if as_values:
        changes = [{site: f(unchanged[site].clone()) for site, f in each.items()} for each in changes]
    seen = [_eager(steps, change) for change in changes]
    torch.manual_seed(0)
    return gs.trace(setup.program, (setup.x.detach(), setup.y)), changes, seen


@pytest.mark.search
@settings(max_examples=share_of(300))
@given(programs.steps, _changes, st.booleans())
def test_generated_programs_with_partial_changes(steps, edits, as_values):
    steps = [step for step in steps if step[0] != "inner_grad"]
    with torch.no_grad(), warnings.catch_warnings(action="ignore", category=gs.FallbackWarning):
        run, changes, seen = _traced_beside_eager(steps, edits, as_values)
        expected = [each["output"] for each in seen]
        assert_close([run.rerun(change, partial=False).output for change in changes], expected)
        assert_close(run.sweep(changes), expected)
        new = run.rerun(changes[0], partial=True)
        assert_close(new.output, expected[0])
        assert_close(new.rerun(changes[-1]).output, run.rerun(changes[0], partial=False).rerun(changes[-1]).output)


def test_what_cannot_be_batched_gets_a_rerun():
    mask = torch.tensor([1.0, 0, 0])
    run = gs.trace(lambda x: (x * mask).sum() if x.max() < 5 else -x.sum(), torch.ones(3))
    values = torch.tensor([[2.0, 1, 1], [1, 1, 9], [1, -torch.inf, 1]])
    with pytest.warns(gs.FallbackWarning, match="test_sweep.py"):
        swept = run.sweep({"x": value} for value in values)
    assert_close(torch.stack(swept), torch.tensor([2, -11, torch.nan]))
    assert swept.reruns == [1, 2]


def test_a_generator_may_refill_its_tensor_and_functions_draw_in_order(capsys):
    run, buffer = gs.trace(lambda x: gs.mark(x.exp(), "h").sum(), torch.zeros(2)), torch.zeros(2)
    assert run.sweep(({"h": buffer.fill_(i)} for i in range(3)), metric=float, progress=True) == [0, 2, 4]
    assert "Sweeping" in capsys.readouterr().err
    changes = [{site: torch.randn_like} for site in ("h", "x", "h")]
    torch.manual_seed(1)
    expected = [run.rerun(change).output for change in changes]
    torch.manual_seed(1)
    assert_close(run.sweep(changes), expected, 1e-6)


def test_memory_follows_the_limit():
    run = gs.trace(zoo.mlp(256, 256, 1), torch.zeros(64, 256))

    def sweep(limit):
        return lambda: run.sweep(({0: torch.full((64, 256), i + 1.0)} for i in range(100)), memory_limit=limit)

    small, large = gs.benchmark(sweep(2**21), sweep(2**28), seconds=0).peak_bytes
    assert small < 1.5 * 2**21 < large / 3


@torch.no_grad()
def test_reading_two_logits_does_not_copy_the_weight(device):
    head, x = nn.Linear(512, 4096).to(device), torch.randn(1, 512, device=device)
    run = gs.trace(lambda x: (logits := head(x))[0, 7] - logits[0, 2000], x)
    changes = [{0: x + shift} for shift in (1, 2, 3)]
    assert peak_of(lambda: run.sweep(changes), x.device) < head.weight.nbytes / 4  # Only the first sweep picks.
    assert_close(run.sweep(changes), [run.rerun(change).output for change in changes], 1e-4)


def test_a_change_that_fails_names_its_place():
    run, ids = gs.trace(nn.Embedding(3, 2), torch.tensor([0, 1])), torch.tensor([2, 1])
    for changes, options, message in (
        ([{0: ids}, {"inptu": ids}], {}, "Change 1 of the sweep failed: There is no site"),
        ([{0: ids}, {0: ids}, {0: ids + 5}], {}, "Change 2 of the sweep failed: IndexError"),
        ([{0: lambda _: 1 / 0}], {}, "Change 0 of the sweep failed: ZeroDivisionError"),
        ([{0: ids}], {"metric": float}, "The metric of change 0"),
        ({0: ids}, {}, r"Write run.sweep\(\["),
    ):
        with pytest.raises(gs.GraphSurgeonError, match=message):
            run.sweep(changes, **options)


def test_an_expert_that_gets_no_tokens():
    experts, x = nn.ModuleList(nn.Linear(3, 3) for _ in range(2)), torch.rand(4, 3) + 1

    def mixture(x):
        total = torch.zeros_like(x)
        for chosen, expert in zip((x[:, 0] > 0, x[:, 0] <= 0), experts, strict=True):
            (rows,) = torch.where(chosen)
            total = total.index_add(0, rows, expert(x[rows]))
        return total

    with warnings.catch_warnings(action="ignore", category=gs.FallbackWarning):
        assert_close(gs.trace(mixture, x).sweep([{0: x * 2}, {0: -x}]), [mixture(x * 2), mixture(-x)], 1e-6)


@pytest.mark.parametrize("limit", ["1GB", " 1.5 gib ", "512MB", 1e9, "1000"])
def test_a_memory_limit_as_people_write_it(limit):
    assert gs.trace(torch.sum, torch.zeros(2)).sweep([{0: torch.ones(2)}], memory_limit=limit) == [2]


@pytest.mark.parametrize("options", [{}, {"differentiable": True}, {"memory_limit": 1}], ids=str)
def test_nothing_past_the_site_is_computed(options):
    model, x = zoo.mlp(8, 8, 8, 8), torch.randn(5, 8)
    run = gs.trace(lambda x: model(x) if model(x).sum() < 1e3 else None, x)
    inputs = [nudged(1)(x.clone()), x * 1e6]
    changes = [{0: each, "model.4#0": lambda _: 1 / 0} for each in inputs]
    swept = run.sweep(changes, of="model.2#0", **options)
    assert_close(swept, [model[:3](each) for each in inputs], 1e-5)
    assert swept.flops == (10 if "differentiable" in options else 6) * 2 * 2 * 8 * 8
    assert swept.flops == flops_run_by(lambda: run.sweep(changes, of="model.2#0", **options))


@pytest.mark.filterwarnings("ignore::graphsurgeon.FallbackWarning")
def test_a_site_past_a_branch():
    def fn(x):
        h = gs.mark((x.exp(), x + 1), "pair")[0]
        h = gs.mark(h * 2, "low") if h.sum() < 9 else h * 3
        return gs.mark(h + 1, "h").mul_(5)

    run, x = gs.trace(fn, torch.zeros(2)), torch.tensor([[1.0, 0], [3, 3]])
    changes = [{0: row} for row in x]
    assert_close(run.sweep(changes, of="h"), [x[0].exp() * 2 + 1, x[1].exp() * 3 + 1], 1e-6)
    assert_close(swept := run.sweep(changes, of="pair"), [(row.exp(), row + 1) for row in x], 1e-6)
    assert not swept.reruns
    with pytest.raises(gs.GraphSurgeonError, match=r"Change 1 .* a branch without `low`"):
        run.sweep(changes, of="low")


@pytest.mark.search
@settings(max_examples=share_of(300))
@given(programs.steps, _changes, st.integers(0, 30), st.booleans())
def test_generated_programs_read_at_a_site(steps, edits, read, differentiable):
    steps = [step for step in steps if step[0] != "inner_grad"]
    sites = programs.Program(steps).sites
    of = sites[read % len(sites)]
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        run, changes, seen = _traced_beside_eager(steps, edits)
        expected = [each[of] for each in seen]
        assert_close([run.rerun(change, partial=False)[of] for change in changes], expected)
        assert_close(run.sweep(changes, of=of, differentiable=differentiable), expected)


@torch.no_grad()
def test_functions_at_two_layers_are_batched():
    model, x = zoo.mlp(8, 8, 8, 8), torch.randn(5, 8)
    run = gs.trace(model, x)
    swept = run.sweep({"2": lambda h: h.index_fill(0, torch.tensor(i), i), "0": nudged(4)} for i in range(3))  # noqa: B023
    hidden = model[1:3](nudged(4)(model[0](x)))
    assert_close(swept, [model[3:](hidden.index_fill(0, torch.tensor(i), i)) for i in range(3)], 1e-6)
    assert not swept.reruns and swept.flops == 3 * (1 + 2) * 2 * 8 * 8


def test_a_function_reaches_the_calls_that_a_change_adds():
    def fn(x):
        while x.sum() < 4:
            x = gs.mark(x + 1, "step")
        return x

    with pytest.warns(gs.FallbackWarning):
        assert gs.trace(fn, torch.tensor(3.0)).sweep([{"step": lambda h: h - 0.75}]) == [4]
    with pytest.warns(gs.FallbackWarning):
        assert gs.trace(fn, torch.tensor(2.5)).sweep([{"step": lambda h: h - 0.5}]) == [4]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@torch.no_grad()
def test_bfloat16_is_as_near_to_float32_as_hooks_are(attention):
    model, ids = zoo._language_model("gpt2").eval().bfloat16(), torch.randint(1, 20, (2, 8))
    model.set_attn_implementation(attention)
    block, changes = model.transformer.h[0], [nudged((slice(None), position)) for position in range(8)]

    def hooked(change):
        with block.register_forward_hook(lambda _, __, output: change(output.clone())):
            return model(ids).logits

    swept = gs.trace(lambda ids: model(ids).logits, ids).sweep([{block: change} for change in changes])
    hooks = torch.stack(list(map(hooked, changes)))
    model.float()
    exact = torch.stack(list(map(hooked, changes)))
    assert not swept.reruns and (torch.stack(swept) - exact).norm() < 1.1 * (hooks - exact).norm()


def test_a_run_that_was_swept_and_asked_frees_at_once():
    gc.disable()
    try:
        run = gs.trace(zoo.mlp(4, 4, 1), x := torch.randn(3, 4))
        run.sweep([{0: x + 1}])
        gs.dependencies(run, 0)[0]
        held = run._outcome().held
        seen = [
            weakref.ref(run["0"].untyped_storage()),
            weakref.ref(held.lowered.values[held.tape.result.outputs[0]].held),
        ]
        del run, held
        assert [each() for each in seen] == [None, None]
    finally:
        gc.enable()
