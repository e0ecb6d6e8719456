"""A tiny language model, its tokenizer, and TRL's trainers with their default settings."""

import pytest
import torch

WORDS = [f"w{number}" for number in range(61)]


def tokenizer():
    hf, tokenizers = pytest.importorskip("transformers"), pytest.importorskip("tokenizers")
    vocabulary = {word: number for number, word in enumerate(["<pad>", "<eos>", "<unk>", *WORDS])}
    plain = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    plain.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=plain, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>")


def text(generator, length):
    return "".join(f" {WORDS[i]}" for i in torch.randint(len(WORDS), (length,), generator=generator))


def llama(folder, kind="AutoModelForCausalLM", **options):
    """From a folder, where the trainers look for a reference model."""
    hf = pytest.importorskip("transformers")
    if not (folder / "base").exists():
        sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2}
        tokens = {"pad_token_id": 0, "eos_token_id": 1, "bos_token_id": None}
        config = hf.LlamaConfig(vocab_size=64, num_hidden_layers=2, initializer_range=0.2, **sizes, **tokens)
        torch.manual_seed(0)
        hf.LlamaForCausalLM(config).save_pretrained(folder / "base")
        tokenizer().save_pretrained(folder / "base")
    torch.manual_seed(0)
    return getattr(hf, kind).from_pretrained(folder / "base", **options)


def train(name, model, rows, folder, settings=(), **options):
    """The log of each of three steps."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    quiet = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}
    arguments = getattr(trl, f"{name}Config")(str(folder / "out"), **{"max_steps": 3, **quiet, **dict(settings)})
    torch.manual_seed(0)
    try:
        trainer = getattr(trl, f"{name}Trainer")(
            model, args=arguments, train_dataset=datasets.Dataset.from_list(rows), **options
        )
        trainer.train()
    finally:
        pytest.importorskip("accelerate.state").AcceleratorState._reset_state(reset_partial_state=True)
    return trainer.state.log_history[:-1]


def logged(history, *keys):
    return torch.tensor([[step[key] for key in keys] for step in history])
