"""The picture of a shared batch, and the profile's forecast of it."""

import base64
import re

import numpy as np
import pytest
import torch
from torch import nn

import graphsurgeon as gs
from graphsurgeon._show.measure import repeated_rows
from graphsurgeon._train.share.share_report import ShareReport
from tests.oracle import assert_close
from tests.zoo import mlp, random_state


def _drawn(index, **options):
    """The text of each box, and the number of arrows."""
    index = np.array(index)
    source = gs.draw(ShareReport(_index=index, _tokens=np.atleast_2d(index + 100)), **options).source
    boxes = [" | ".join(re.findall(r">([^<>]+)</", line)) for line in source.splitlines() if "[label=" in line]
    return boxes, source.count("->")


def _language_model(name="Llama", **options):
    hf = pytest.importorskip("transformers")
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    model = hf.AutoModelForCausalLM.from_config(getattr(hf, f"{name}Config")(vocab_size=99, **sizes, **options))
    return model, torch.cat([torch.arange(12).expand(3, 12), torch.arange(20, 32).view(3, 4)], 1)


def test_a_models_batch_is_a_tree():
    model, ids = _language_model()
    shared = gs.share(model)
    shared(ids)
    source = gs.draw(shared).source
    assert source == gs.draw(shared.gs_report).source and source.count("->") == 3
    assert all(text in source for text in ("48 rows to 24", "12 tokens", "3 rows: 0-2", "[0 1 2 ... 11]"))


def test_padding_on_either_side_is_no_part_of_a_prefix():
    assert _drawn([[-1, 0, 1, 2], [0, 1, 3, -1]]) == (
        [
            "2 tokens | 2 rows: 0-1 | [100 101]",
            "1 token | row 0 | [102]",
            "1 token | row 1 | [103]",
            "Left padding, skipped | row 0 | 1 token",
            "Padding, skipped | row 1 | 1 token",
        ],
        2,
    )


def test_a_packed_row_is_cut_where_a_prefix_comes_again():
    boxes = ["2 tokens | 3 times | [100 101]", "1 token | [102]", "2 tokens | [103 104]", "1 token | [105]"]
    assert _drawn([0, 1, 2, 0, 1, 3, 4, 0, 1, 5]) == (boxes, 3)


def test_branches_join_after_a_window():
    boxes, arrows = _drawn([[0, 1, 2, 3], [0, 4, 2, 3]])
    assert (len(boxes), arrows) == (4, 4) and "2 tokens | 2 rows: 0-1 | [102 103]" in boxes


def test_a_large_batch_is_summed_up():
    index = [[0, 1 + row // 8, 200 + row] for row in range(1000)]
    boxes, _ = _drawn(index)
    assert len(boxes) < 40 and "117 more branches | 936 rows: 64-999 | 1,053 distinct tokens" in boxes
    assert len(_drawn(index, max_nodes=1)[0]) == 2


def test_duplicate_samples_and_the_end_of_sharing_stay_text_in_a_page(tmp_path):
    scope = {"net": nn.Linear(4, 4), "torch": torch}
    exec(compile("fn = lambda x: torch.dropout(net(x), 0.5, True)", "<b>&\\N.py", "exec"), scope)
    shared = gs.share(scope["fn"])
    shared(torch.randn(2, 4)[[0, 1, 0, 0]])
    gs.draw(shared, tmp_path / "rows.html")
    page = (tmp_path / "rows.html").read_text()
    assert page.startswith("<!DOCTYPE html>") and "<b>" not in page
    page += base64.b64decode(re.search('base64,([^"]*)', page)[1]).decode()
    assert [
        text for text in ("1 sample", "3 rows: 0, 2", "sharing ends at", "&lt;b&gt;&amp;") if text not in page
    ] == []


def test_with_nothing_to_draw_it_says_why():
    shared = gs.share(nn.Linear(4, 4))
    with pytest.raises(gs.GraphSurgeonError, match="Call it"):
        gs.draw(shared)
    shared(torch.randn(3, 4))
    assert "no rows repeat" in gs.draw(shared).source


def _forecasts(fn, *args):
    return [found for found in gs.profile(gs.trace(fn, args), repeats=1).findings if found["kind"] == "rows"]


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_the_forecast_is_what_sharing_saves(attention):
    model, ids = _language_model(attn_implementation=attention)
    (finding,) = _forecasts(model, ids)
    shared = eval(finding["call"], {"gs": gs, "fn": model})
    shared(ids)
    assert finding["flops"] == shared.gs_report.plain_flops - shared.gs_report.flops > 0
    assert "48 rows to 24" in finding["description"]


@pytest.mark.parametrize(("name", "options"), [("GPT2", {}), ("Llama", {"attention_dropout": 0.1})])
def test_the_forecast_says_what_dropout_costs(name, options):
    model, ids = _language_model(name, **options)
    (finding,) = _forecasts(model.train(), ids)
    assert re.search(r"ends at `\w+` \(\w+\.py:\d+\)\. Without dropout: 48 rows to 24", finding["description"])


def test_the_forecast_holds_where_a_size_comes_from_dropout():
    net = nn.Linear(4, 4)

    def fn(x):
        kept = (y := torch.dropout(net(x), 0.5, True))[y != 0]
        return kept.view(len(kept), 1)

    assert [finding["share"] for finding in _forecasts(fn, torch.randn(2, 4).repeat(4, 1))] == [0.75]


def test_the_forecast_leaves_no_mark():
    model, generator, calls = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()), torch.Generator(), []

    def fn(x):
        calls.append(x)
        return model(x.mul_(2)) + torch.rand(4, generator=generator)

    run = gs.trace(fn, x := torch.randn(2, 4).repeat(4, 1))
    state = [each.clone() for each in (x, *model.buffers())], random_state(), generator.get_state()
    (finding,) = gs.profile(run).findings
    assert finding["share"] == 0.75 and len(calls) == 1
    assert_close([[x, *model.buffers()], random_state(), generator.get_state()], state, 0)
    assert run.rerun({}).report.computed == []


def test_nothing_runs_for_the_forecast_where_nothing_repeats(monkeypatch):
    monkeypatch.delattr(repeated_rows, "share")
    assert _forecasts(mlp(4, 8, 2), torch.randn(6, 4)) == []
    assert _forecasts(_language_model()[0], torch.arange(48).view(3, 16)) == []
