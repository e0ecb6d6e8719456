"""`gs.share` on a Llama beside eager and a differentiable KV cache, and inside TRL's DPOTrainer and lm-eval."""

import functools
import inspect
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

import graphsurgeon as gs
from benchmarks.models import gpt2
from benchmarks.timing import Row, Settings, assert_agree, once, ratio
from graphsurgeon._graphs.autograd.live_graph import newly_held_bytes

_SLOW_TOKENS = 8192  # On a CPU, eager takes so long on more that each side is timed once.
_WORDS = """river stone cloud garden window paper silver forest candle bridge winter market yellow mountain letter
engine island doctor orange castle mirror summer pencil valley rabbit ticket butter planet ladder harbor""".split()


def _llama(settings: Settings, sizes: tuple[int, int, int, int] | None = None) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    width, layers, heads, words = sizes or settings.size((32, 2, 4, 100), (512, 4, 8, 8000), (2048, 8, 16, 32_000))
    config = LlamaConfig(
        vocab_size=words,
        hidden_size=width,
        intermediate_size=4 * width,
        num_hidden_layers=layers,
        num_attention_heads=heads,
        pad_token_id=0,
        eos_token_id=1,
        bos_token_id=None,
    )
    torch.manual_seed(0)
    with torch.device(settings.device):
        return LlamaForCausalLM(config).to(torch.float32 if settings.is_cpu else torch.bfloat16)


def _cache_name(model: Any) -> str:
    """Transformers has renamed it within version 5."""
    return "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"


def _tolerance(settings: Settings) -> float:
    return 1e-3 if settings.is_cpu else 0.1


@dataclass
class _Batch:
    """Several answers to each prompt, and the ways to take a training step on the answers' tokens."""

    model: Any
    prompts: int
    answers: int  # To each prompt.
    prompt: int  # Its length, like the next.
    answer: int

    def __post_init__(self) -> None:
        tokens = functools.partial(torch.randint, 2, self.model.config.vocab_size, device=self.model.device)
        prompts = tokens((self.prompts, self.prompt)).repeat_interleave(self.answers, 0)
        self.ids = torch.cat([prompts, tokens((len(prompts), self.answer))], 1)
        self._shared = gs.share(self.model)

    def __str__(self) -> str:
        kinds = {1: f"nothing shared, {self.prompts} rows", 2: f"{self.prompts} pairs"}
        return f"share: {kinds.get(self.answers, f'{self.answers} answers')}, {self.prompt} + {self.answer}"

    def logits(self, model: Any, rows: slice = slice(None)) -> Tensor:
        return model(self.ids[rows], use_cache=False, logits_to_keep=self.answer + 1).logits[:, :-1]

    def eager(self) -> Tensor:
        return self.logits(self.model)

    def shared(self) -> Tensor:
        return self.logits(self._shared)

    def by_hand(self) -> Tensor:
        first = self.model(self.ids[:: self.answers, : self.prompt], use_cache=True, logits_to_keep=1)
        cache = first[name := _cache_name(self.model)]
        cache.batch_repeat_interleave(self.answers)
        rest = self.model(self.ids[:, self.prompt : -1], **{name: cache})
        return torch.cat([first.logits.repeat_interleave(self.answers, 0), rest.logits], 1)

    def loss(self, way: Callable[[], Tensor]) -> Tensor:
        return F.cross_entropy(way().flatten(0, 1).float(), self.ids[:, self.prompt :].flatten())

    def step(self, way: Callable[[], Tensor]) -> Callable[[], tuple[Tensor, ...]]:
        return lambda: torch.autograd.grad(self.loss(way), list(self.model.parameters()))

    def saved_bytes(self, way: Callable[[], Tensor]) -> int:
        counted, sizes = set[int](), []

        def pack(tensor: Tensor) -> Tensor:
            sizes.append(newly_held_bytes(tensor, counted))
            kept.append(tensor.detach())  # A freed storage's id may be used again.
            return kept[-1]

        kept: list[Tensor] = []
        with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
            self.loss(way)
        return sum(sizes)

    def needed_flops(self) -> float:
        """Of the forward pass on the distinct tokens, each of which attends to those before it."""
        config, answers = self.model.config, self.answers * self.answer
        width, layers = config.hidden_size, config.num_hidden_layers
        pairs = self.prompt**2 / 2 + answers * (self.prompt + self.answer / 2)
        blocks = (self.prompt + answers) * width * (4 * width + 3 * config.intermediate_size) + 2 * pairs * width
        return 2 * self.prompts * (layers * blocks + answers * width * config.vocab_size)


def _batch(model: Any, settings: Settings, prompts: int, answers: int, prompt: int, answer: int) -> _Batch:
    shrink = settings.size(16, 1)
    return _Batch(model, prompts * settings.size(1, 1, 2), answers, prompt // shrink, answer // shrink)


def steps(settings: Settings) -> Iterator[Row]:
    model, tolerance = _llama(settings), _tolerance(settings)
    for sizes in ((1, 8, 224, 32), (4, 2, 192, 64), (1, 16, 1024, 32), (4, 1, 224, 32)):
        batch = _batch(model, settings, *sizes)
        others = {"eager": batch.eager} | ({"a KV cache by hand": batch.by_hand} if batch.answers > 1 else {})
        is_slow = settings.is_cpu and batch.ids.numel() > _SLOW_TOKENS
        for name, way in others.items():
            race = str(batch), f"speedup over {name}", batch.step(way), batch.step(batch.shared)
            yield once(*race, tolerance) if is_slow and name == "eager" else ratio(*race, settings, tolerance)
        plain = batch.saved_bytes(others.pop("eager"))
        for name, way in {"gs.share": batch.shared, **others}.items():
            saved = batch.saved_bytes(way)
            note = f"{saved / 1e6:.0f} MB / {plain / 1e6:.0f} MB"
            yield Row(str(batch), f"saved for backward by {name}, over eager", saved / plain, note=note)


def generation(settings: Settings) -> Iterator[Row]:
    """The prompt is in the cache already, so there is nothing to share."""
    model = _llama(settings).eval()
    batch, count = _batch(model, settings, 1, 8, 224, 32), settings.size(2, 16)
    ids = batch.ids[:, : batch.prompt + 1]
    with torch.no_grad():
        cache = model(ids[:, :-1], use_cache=True, logits_to_keep=1)[_cache_name(model)]

    def generate(module: Any) -> tuple[Tensor, ...]:
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        options = {"return_dict_in_generate": True, "output_logits": True, _cache_name(model): cache}
        result = module.generate(ids, attention_mask=torch.ones_like(ids), **lengths, **options)
        cache.crop(-count)
        return result.logits

    ways = (functools.partial(generate, each) for each in (model, gs.share(model)))
    yield ratio(f"share: generate, {count} steps after the prompt", "speedup over eager", *ways, settings)


def growth(settings: Settings) -> Iterator[Row]:
    """Eager would take minutes and too much memory on these, so it checks the logits of one row."""
    model = _llama(settings)
    for answers, prompt, answer in ((8, 224, 32), (16, 1024, 32)):
        short, long = (_batch(model, settings, 1, answers, k * prompt, k * answer) for k in (1, 10))
        with torch.no_grad():
            assert_agree(long.shared()[-1:], long.logits(model, slice(-1, None)), _tolerance(settings))
        short.step(short.shared)()
        row = once(
            str(long), "time, over a tenth of the tokens", long.step(long.shared), short.step(short.shared), None
        )
        yield row
        if row.value is not None:
            needed = long.needed_flops() / short.needed_flops()
            note = f"they need {needed:.1f} times the FLOPs"
            yield Row(str(long), "growth of time, over that of the needed FLOPs", row.value / needed, note=note)


def _tokenizer(words: list[str]) -> Any:
    import tokenizers
    from transformers import PreTrainedTokenizerFast

    vocabulary = {word: number for number, word in enumerate(["<pad>", "<eos>", "<unk>", *words])}
    plain = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<unk>"))
    plain.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=plain, pad_token="<pad>", eos_token="<eos>", unk_token="<unk>")


def _text(length: int) -> str:
    return "".join(f" {_WORDS[i]}" for i in torch.randint(len(_WORDS), (length,)))


def dpo(settings: Settings) -> Iterator[Row]:
    """All of `train()`, with the reference model's forward and the optimizer."""
    import datasets
    import trl
    from transformers import AutoModelForCausalLM, PrinterCallback

    prompt, answer, count = settings.size((20, 2, 2), (200, 20, 2), (200, 20, 10))
    rows = [{"prompt": _text(prompt), "chosen": _text(answer), "rejected": _text(answer)} for _ in range(8 * count)]
    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "logging_steps": 1}

    def trainer(folder: str, is_shared: bool, count: int) -> Callable[[], tuple[Tensor, ...]]:
        def load() -> Any:
            model = AutoModelForCausalLM.from_pretrained(folder)
            return gs.share(model) if is_shared else model

        config = trl.DPOConfig(f"{folder}/out", max_steps=count, use_cpu=settings.is_cpu, **quiet)
        made = trl.DPOTrainer(load(), load(), args=config, train_dataset=datasets.Dataset.from_list(rows))
        made.remove_callback(PrinterCallback)

        def train() -> tuple[Tensor, ...]:
            made.train()
            log = made.state.log_history[:-1]  # The loss starts at log 2 for any model, so the others are checked too.
            return torch.tensor([[step[key] for step in log] for key in ("loss", "grad_norm", "logps/chosen")]).unbind()

        return train

    with tempfile.TemporaryDirectory() as folder:
        sizes = settings.size((32, 2, 4, 100), (128, 2, 4, 256), (1024, 8, 16, 32_000))
        _llama(settings, sizes).save_pretrained(folder)
        _tokenizer(_WORDS).save_pretrained(folder)
        for is_shared in (False, True):
            trainer(folder, is_shared, 1)()
        work = f"share: DPOTrainer, width {sizes[0]}, {count} steps of 8 pairs, {prompt} + {answer}"
        yield once(work, "speedup over eager", trainer(folder, False, count), trainer(folder, True, count), 0.03)


def multiple_choice(settings: Settings) -> Iterator[Row]:
    """Four answers of several tokens each. lm-eval itself shares the prompt only among answers of one token."""
    import datasets
    import lm_eval
    from lm_eval.api.task import ConfigurableTask
    from lm_eval.models.huggingface import HFLM
    from transformers import AutoTokenizer

    def question() -> dict[str, Any]:
        choices, label = [_text(4).strip() for _ in range(4)], int(torch.randint(4, ()))
        hint = " ".join(choices[label].split()[:2])
        return {"question": f"The list is{_text(12)}. What starts with {hint}?", "choices": choices, "label": label}

    count, model = settings.size(4, 16, 128), gpt2(settings)
    splits = {"train": [question() for _ in range(32)], "test": [question() for _ in range(count)]}
    config = {
        "task": "word_lists",
        "custom_dataset": lambda **_: {name: datasets.Dataset.from_list(rows) for name, rows in splits.items()},
        "output_type": "multiple_choice",
        "training_split": "train",
        "fewshot_split": "train",
        "test_split": "test",
        "num_fewshot": 5,
        "doc_to_text": "Question: {{question}}\nAnswer:",
        "doc_to_choice": "choices",
        "doc_to_target": "label",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }
    is_random = settings.offline or settings.small
    tokenizer = _tokenizer(_WORDS) if is_random else AutoTokenizer.from_pretrained("distilbert/distilgpt2")

    def scores(module: Any, limit: int | None = None) -> tuple[Tensor, Tensor]:
        task = ConfigurableTask(config=config)
        task.set_fewshot_seed(0)
        harness = HFLM(pretrained=module, tokenizer=tokenizer, batch_size=settings.size(16, 16, 64))
        result = lm_eval.evaluate(harness, {"word_lists": task}, limit=limit, bootstrap_iters=0)
        likelihoods = [[answer[0] for answer in sample["filtered_resps"]] for sample in result["samples"]["word_lists"]]
        return torch.tensor(likelihoods), torch.tensor(result["results"]["word_lists"]["acc,none"])

    ways = [functools.partial(scores, each) for each in (model, gs.share(model))]
    for way in ways:
        way(limit=1)
    yield once(f"share: lm-eval, distilgpt2, {count} questions, five examples", "speedup over eager", *ways)


PARTS = [steps, generation, dpo, multiple_choice, growth]
