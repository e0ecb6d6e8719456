"""`checkpoint` inside the trainers with their default settings, which turn on gradient checkpointing."""

import pytest
import torch

import graphsurgeon as gs
from graphsurgeon._train.memory.survey import Survey
from tests.memory.test_plans import counted
from tests.trainers.tiny import llama, logged, text, train

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def _history(name, model, folder, lora):
    generator = torch.Generator().manual_seed(0)
    rows = [
        {"text": text(generator, 200 + 3 * n)}
        if name == "SFT"
        else {"prompt": text(generator, 100 + 3 * n), "chosen": text(generator, 9), "rejected": text(generator, n + 1)}
        for n in range(12)
    ]
    options = {"peft_config": pytest.importorskip("peft").LoraConfig()} if lora else {}
    settings = {"learning_rate": 0.01, "per_device_train_batch_size": 4}
    return logged(train(name, model, rows, folder, settings, **options), "loss", "grad_norm")


@pytest.mark.parametrize(("name", "lora", "shares"), [("SFT", True, False), ("DPO", False, False), ("DPO", True, True)])
def test_it_takes_over_from_the_trainers_checkpointing(name, lora, shares, tmp_path, monkeypatch):
    # The loss reserves room for so many words, which would dwarf the tiny model.
    monkeypatch.setattr(pytest.importorskip("trl.trainer.utils"), "_CHUNKED_LOGPROB_CHUNK_SIZE", 64, raising=False)
    surveys, wrap = counted(monkeypatch, Survey, "finish"), gs.share if shares else lambda model: model
    small = gs.checkpoint(wrap(llama(tmp_path)), budget=0.85)
    found, expected = (_history(name, model, tmp_path, lora) for model in (small, wrap(llama(tmp_path))))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert small.gs_report.recomputed and not small.gs_report.refused and len(surveys) == 1


def test_a_budget_that_cannot_be_met(tmp_path):
    with pytest.raises(gs.GraphSurgeonError, match="cannot stay within"):
        _history("SFT", gs.checkpoint(llama(tmp_path), budget="1kB"), tmp_path, False)
