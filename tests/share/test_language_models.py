"""Unchanged language models of transformers under `share`."""

import copy
import sys

import pytest
import torch
import torch.distributed as dist
from torch.utils.flop_counter import FlopCounterMode

import graphsurgeon as gs
from tests.oracle import assert_close, kernels_run_by
from tests.share.language_models import NAMES, language_model
from tests.share.twins import answers, assert_alike, distinct_prefixes, outcome, padded, shared_like_eager

pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
IDS = answers(2, 4, 24, 8)
# A custom Function, attention sinks, a convolution along the sequence, and a recurrence.
LOSE_SHARING = ("bloom", "gpt_oss", "lfm2", "mamba")


def logits_of(model):
    return lambda ids, mask=None, **options: model(ids, attention_mask=mask, **options).logits


def saved(report):
    return 1 - report.flops / report.plain_flops


def flops_of(action):
    with FlopCounterMode(display=False) as counter:
        action()
    return counter.get_total_flops()


@pytest.mark.parametrize(
    "name", [n if n in ("llama", "gpt2", "mixtral") else pytest.param(n, marks=pytest.mark.search) for n in NAMES]
)
def test_a_padded_batch_is_exact_and_saves_what_its_tokens_allow(name):
    model, (ids, mask) = language_model(name), padded(IDS)
    report = shared_like_eager(logits_of(model), ids, mask, parameters=list(model.parameters()))
    assert name in LOSE_SHARING or saved(report) >= 0.8 * (1 - distinct_prefixes(ids) / ids.numel())


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_nested_prefixes_in_any_order_are_computed_once_in_forward_and_backward(side, attention):
    model, nested = language_model("llama", attn_implementation=attention), IDS.clone()
    nested[4:, :10], nested[1, :28] = nested[0, :10], nested[0, :28]
    nested = nested[torch.tensor([5, 0, 3, 6, 1, 7, 2, 4])]
    ids, mask = padded(nested, side)
    options = {"position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    report = shared_like_eager(logits_of(model), ids, mask, parameters=list(model.parameters()), **options)
    assert report.plain_rows == ids.numel() and report.rows <= distinct_prefixes(padded(nested)[0])
    steps = [lambda m=m: logits_of(m)(ids, mask, **options).sum().backward() for m in (gs.share(model), model)]
    assert flops_of(steps[0]) < 1.15 * flops_of(steps[1]) * report.rows / report.plain_rows


def test_second_derivatives():
    model = language_model("llama", attn_implementation="eager").double()
    assert shared_like_eager(logits_of(model), *padded(IDS), parameters=list(model.parameters()), order=2).rows < 128


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_packed_sequences_share_their_prefixes(attention):
    model, ids = language_model("llama", attn_implementation=attention), IDS[:4].reshape(1, -1)
    options = {"position_ids": torch.arange(32).repeat(1, 4), "use_cache": False}
    report = shared_like_eager(logits_of(model), ids, parameters=list(model.parameters()), **options)
    assert report.rows == 24 + 4 * 8


def test_a_sliding_window_forgets_what_differed():
    model, ids = language_model("mistral", sliding_window=4), IDS[:1].repeat(4, 1)
    ids[:, 5] = torch.arange(3, 7)
    assert shared_like_eager(logits_of(model), ids, parameters=list(model.parameters())).rows <= 32 + 3 * 7


@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
def test_experts_keep_their_sharing(experts):
    model = language_model("mixtral", experts_implementation=experts)
    assert saved(shared_like_eager(logits_of(model), IDS, parameters=list(model.parameters()))) > 0.5


def test_the_loss_the_hidden_states_and_the_weights_of_attention():
    model, (ids, mask) = language_model("llama", attn_implementation="eager"), padded(IDS)
    options = {"labels": ids.masked_fill(mask == 0, -100), "output_hidden_states": True, "output_attentions": True}
    report = shared_like_eager(model, ids, attention_mask=mask, use_cache=False, **options)
    assert not report.ends and saved(report) > 0.4


@pytest.mark.parametrize("side", ["left", "right"])
def test_padding_is_skipped_and_comes_back_as_zeros(side):
    model, (ids, mask) = language_model("llama"), padded(answers(8, 1, 8, 8), side, most=7)
    shared, parameters = gs.share(model, padding_mask="attention_mask"), list(model.parameters())
    found = outcome(lambda: shared(ids, attention_mask=mask).logits, parameters)
    assert_alike(found, outcome(lambda: logits_of(model)(ids, mask) * mask[..., None], parameters), 1e-4)
    assert shared.gs_report.rows <= mask.sum() and saved(shared.gs_report) > 0.2


def test_padding_that_the_loss_reads_is_computed_after_all():
    model, (ids, mask) = language_model("llama"), padded(IDS, "left")
    shared, parameters = gs.share(model, padding_mask="attention_mask"), list(model.parameters())
    for labels, note in ((ids.masked_fill(mask.cumsum(1) < 2, -100), ""), (ids, "after all"), (ids, "is computed")):
        losses = [lambda m=m, y=labels: m(ids, attention_mask=mask, labels=y).loss for m in (shared, model)]
        assert_alike(*(outcome(loss, parameters) for loss in losses), 1e-4)
        assert note in "".join(shared.gs_report.refused) and bool(note) == bool(shared.gs_report.refused)


def test_generate_shares_the_prompt_and_then_steps_aside():
    model = language_model("llama")
    shared, options = gs.share(model), {"do_sample": True, "num_return_sequences": 6, "max_new_tokens": 4}
    results, counts = [], []
    for each in (shared, model):
        torch.manual_seed(0)
        counts.append(flops_of(lambda each=each: results.append(each.generate(IDS[::4], **options))))
    assert torch.equal(*results) and counts[0] < counts[1] / 3
    assert shared.gs_report.served_by == "original"


def test_with_nothing_to_share_the_kernels_are_eagers():
    model, ids = language_model("llama"), torch.randint(64, (4, 32), generator=torch.Generator().manual_seed(0))
    shared = gs.share(model)
    ours, eagers = (kernels_run_by(lambda m=m: m(ids)) for m in (shared, model))
    assert not eagers - ours and (ours - eagers).total() < 8
    assert torch.equal(shared(ids).logits, model(ids).logits) and shared.gs_report.served_by == "original"


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_under_autocast(attention):
    model = language_model("llama", attn_implementation=attention)
    call = torch.autocast("cpu", torch.bfloat16)(logits_of(model))
    assert saved(shared_like_eager(call, *padded(IDS), parameters=list(model.parameters()), tolerance=0.08)) > 0.5


def _with_lora(model, **options):
    peft = pytest.importorskip("peft")
    return peft.get_peft_model(
        model, peft.LoraConfig(init_lora_weights=False, task_type="CAUSAL_LM", **options)
    ).train()


@pytest.mark.parametrize("lora", [False, True])
def test_gradient_checkpointing_runs_again_on_the_same_rows(lora):
    model, (ids, mask) = language_model("llama").train(), padded(IDS)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    model = _with_lora(model) if lora else model
    options = {"position_ids": torch.arange(32).repeat(8, 1), "output_hidden_states": True, "use_cache": False}
    assert not shared_like_eager(model, ids, attention_mask=mask, **options).ends
    steps = [lambda m=m: m(ids, attention_mask=mask).logits.sum().backward() for m in (gs.share(model), model)]
    assert flops_of(steps[0]) < 0.5 * flops_of(steps[1])


def test_the_report_says_what_to_change():
    model = _with_lora(language_model("llama"), lora_dropout=0.1)
    end = shared_like_eager(model, IDS, use_cache=False).ends[0]
    assert (end.op, end.source.file.endswith("layer.py")) == ("dropout", True) and "to 0" in end.reason
    model = language_model("llama").train()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    results = []
    for each in (shared := gs.share(model), model):
        model.zero_grad()
        each(IDS, labels=IDS).loss.backward()
        results.append([parameter.grad for parameter in model.parameters()])
    assert_alike(*results, 1e-4)
    assert "use_reentrant=False" in shared.gs_report.ends[0].reason


@pytest.mark.parametrize("is_outside", [True, False])
def test_with_a_memory_budget(is_outside):
    model = language_model("llama", num_hidden_layers=4)

    def loss(ids):
        return model(ids, labels=ids, use_cache=False).loss

    inner = gs.share(loss) if is_outside else gs.checkpoint(loss, budget=0.8)
    outer = gs.checkpoint(inner, budget=0.8) if is_outside else gs.share(inner)
    for ids in (IDS, IDS, answers(2, 4, 20, 12)):
        assert_alike(*(outcome(fn, list(model.parameters()), ids) for fn in (outer, loss)), 1e-4)
        assert {inner.gs_report.served_by, outer.gs_report.served_by} == {"rows", "plan"}


def test_no_layer_after_the_second_reads_from_the_device(monkeypatch):
    (ids, mask), reads, counts = padded(IDS, "left"), [], []
    for name in ("cpu", "tolist", "item", "__bool__", "__float__"):
        method = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda *args, method=method: reads.append(1) or method(*args))
    for layers in (2, 5):
        shared = gs.share(language_model("llama", num_hidden_layers=layers))
        reads.clear()
        shared(ids, attention_mask=mask, position_ids=(mask.cumsum(1) - 1).clamp(min=0)).logits.sum().backward()
        counts.append(len(reads))
    assert 0 < counts[0] == counts[1] < 16 and shared.gs_report.rows < 128


def _train_in_parallel(rank, store):
    from torch.distributed.fsdp import fully_shard

    def sharded(model):
        mesh = dist.init_device_mesh("cpu", (2,))
        for layer in model.model.layers:
            fully_shard(layer, mesh=mesh)
        return fully_shard(model, mesh=mesh)

    def trained(model):
        optimizer, losses = torch.optim.SGD(model.parameters(), 0.1), []
        for step in range(3):
            optimizer.zero_grad()
            ids = answers(1, 4, 12 + step + rank, seed=rank)
            losses.append(model(ids, labels=ids).loss)
            losses[-1].backward()
            optimizer.step()
        return losses

    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    model = language_model("llama").train()
    for parallel in (torch.nn.parallel.DistributedDataParallel, sharded):
        shared = gs.share(copy.deepcopy(model))
        assert_close(trained(parallel(shared)), trained(parallel(copy.deepcopy(model))), 1e-4)
        assert saved(shared.gs_report) > 0.5, shared.gs_report
    shared = gs.share(sharded(copy.deepcopy(model)))
    assert_close(trained(shared), trained(sharded(model)), 1e-4)
    assert saved(shared.gs_report) > 0.5, shared.gs_report
    dist.destroy_process_group()


def test_ddp_and_fsdp_train_on_two_processes(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
    torch.multiprocessing.spawn(_train_in_parallel, (tmp_path / "store",), nprocs=2)
