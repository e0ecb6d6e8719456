"""Reruns that compute only the rows that a change reaches."""

import torch

import graphsurgeon as gs
from tests import zoo
from tests.oracle import assert_close, costly_kernels_run_by
from tests.sweeps import nudged


@torch.no_grad()
def test_a_rerun_of_the_last_token_computes_one_row():
    model, ids = zoo._language_model("gpt2").double().eval(), torch.randint(1, 20, (1, 16))
    other, third = (nudged((0, position))(ids.clone()) for position in (-1, 3))
    run = gs.trace(model, ids, {"output_hidden_states": True})
    new = run.rerun({0: other}, partial=True)
    assert new.report.flops == run.report.flops / 16 and new.report.flops_saved == 15 * new.report.flops
    assert_close(new.output, model(other, output_hidden_states=True))
    assert costly_kernels_run_by(lambda: new["transformer.h.0.mlp"]) == 0
    assert_close(new["transformer.h.0"], new.output.hidden_states[1])
    assert_close(new.rerun({"lm_head": lambda logits: logits * 2}).output.logits, new.output.logits * 2)
    assert_close(new.rerun({0: third}, partial=True).output, model(third, output_hidden_states=True))


def test_a_rerun_is_partial_by_itself_where_nodes_are_heavy():
    model, x = zoo.mlp(512, 512, 512), torch.randn(256, 512)
    other = nudged(7)(x.clone())
    assert gs.trace(model, x).rerun({0: other}).report.flops_saved == 0  # Gradients are being recorded.
    with torch.no_grad():
        run = gs.trace(model, x)
        new = run.rerun({0: other})
        assert new.report.flops == run.report.flops / 256 and run.rerun({0: x + 1}).report.flops_saved == 0
    assert_close(new.output, model(other), 1e-5)


def test_a_function_is_called_once_whichever_way_the_rerun_goes():
    calls = []

    def doubled(h):
        calls.append(torch.is_grad_enabled())
        return h * 2

    with torch.no_grad():
        model, x = zoo.mlp(512, 512, 512, 512), torch.randn(256, 512)
        run = gs.trace(model, x)
    for partial in (None, True):
        new = run.rerun({"1": doubled}, partial=partial)
        assert_close(new.output, model[2:](model[:2](x) * 2), 1e-5)
    assert calls == [False, False]
    assert_close(new.rerun({0: -x}).output, model[2:](model[:2](-x) * 2), 1e-5)
