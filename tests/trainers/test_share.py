"""`share` inside TRL's trainers and lm-eval, with their default settings, beside the model as it is."""

import pytest
import torch

import graphsurgeon as gs
from tests.trainers.tiny import llama, logged, text, tokenizer, train

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")
with_and_without_lora = pytest.mark.parametrize("lora", [False, True])


def _pairs():
    generator = torch.Generator().manual_seed(0)
    lengths = [(30 + number, 3 + number % 3, 5 - number % 4) for number in range(16)]
    return [
        dict(zip(("prompt", "chosen", "rejected"), [text(generator, n) for n in row], strict=True)) for row in lengths
    ]


def _compare(name, rows, folder, lora, make=llama, keys=("loss", "grad_norm"), settings=(), **options):
    """The share of the FLOPs that is left in each call that had gradients."""
    shared, left, histories = gs.share(make(folder)), [], []
    forward = type(shared._gs_engine).__call__

    def noted(engine, args, kwargs):
        result = forward(engine, args, kwargs)
        left.extend([engine.report.flops / engine.report.plain_flops] if torch.is_grad_enabled() else [])
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(type(shared._gs_engine), "__call__", noted)
        for model in (shared, make(folder)):
            more = {"peft_config": pytest.importorskip("peft").LoraConfig()} if lora else {}
            histories.append(logged(train(name, model, rows, folder, settings, **options, **more), *keys))
    torch.testing.assert_close(*histories, rtol=0.03, atol=0.01)  # The trainers work in bf16.
    assert len(left) == 3
    return max(left)


@with_and_without_lora
def test_dpo(tmp_path, lora):
    assert _compare("DPO", _pairs(), tmp_path, lora, keys=("loss", "grad_norm", "logps/chosen")) < 0.75


def test_reward_model(tmp_path):
    def make(folder):
        return llama(folder, "AutoModelForSequenceClassification", num_labels=1)

    assert _compare("Reward", _pairs(), tmp_path, False, make) < 0.7


@with_and_without_lora
def test_grpo(tmp_path, lora):
    def reward(completions, **_):
        return [float(len(completion) % 5) for completion in completions]

    rows, settings = [{"prompt": row["prompt"]} for row in _pairs()], {"max_completion_length": 4}
    keys = ("grad_norm", "reward", "entropy")
    assert _compare("GRPO", rows, tmp_path, lora, keys=keys, settings=settings, reward_funcs=reward) < 0.5


def test_lm_eval_gives_the_same_scores(tmp_path):
    harness, instance = (pytest.importorskip(f"lm_eval.{name}") for name in ("models.huggingface", "api.instance"))
    shared = gs.share(model := llama(tmp_path))
    choices = [(row["prompt"], row[key] + " w1") for row in _pairs()[:4] for key in ("chosen", "rejected")]
    requests = [instance.Instance("loglikelihood", {}, choice, 0) for choice in choices]
    scores = [
        harness.HFLM(each, tokenizer=tokenizer(), batch_size=8).loglikelihood(requests) for each in (shared, model)
    ]
    torch.testing.assert_close(*(torch.tensor(each) for each in scores))
    assert shared.gs_report.flops < 0.65 * shared.gs_report.plain_flops
