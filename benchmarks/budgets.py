"""Peak memory against extra work: `gs.checkpoint` beside PyTorch's checkpoints and its compiler's memory budget."""

import copy
import functools
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import graphsurgeon as gs
from benchmarks.losses import Workload, mlp, slope
from benchmarks.timing import Row, Settings, Work, first_line
from graphsurgeon._base.clock import Clock
from graphsurgeon._show.measure.benchmark import _peak_bytes

Built = tuple[nn.Module, Callable[..., torch.Tensor], tuple[Any, ...], Callable[[Any], list[nn.Module]]]


def gpt2(settings: Settings) -> Built:
    from transformers import GPT2Config, GPT2LMHeadModel

    layers, width, shape = settings.size((2, 16, (2, 16)), (12, 128, (4, 256)), (12, 768, (8, 1024)))
    config = GPT2Config(vocab_size=512, n_layer=layers, n_embd=width, n_head=4, use_cache=False)
    ids = torch.randint(512, shape)
    return GPT2LMHeadModel(config), lambda net, ids: net(ids, labels=ids).loss, (ids,), lambda net: net.transformer.h


def resnet50(settings: Settings) -> Built:
    from torchvision.models import resnet

    def blocks(net: nn.Module) -> list[nn.Module]:
        return [module for module in net.modules() if isinstance(module, resnet.Bottleneck)]

    images = torch.randn(settings.size((2, 3, 32, 32), (8, 3, 96, 96), (64, 3, 224, 224)))
    return resnet.resnet50(), lambda net, x: net(x).logsumexp(-1).mean(), (images,), blocks


def eikonal(settings: Settings) -> Built:
    layers = mlp(3, 128, 8, 1, nn.Softplus)
    net = nn.Sequential(*(layers[i : i + 2] for i in range(0, len(layers), 2)))
    points = torch.randn(settings.size(64, 4096, 200_000), 3, requires_grad=True)
    return net, lambda net, x: (slope(net(x), x).norm(dim=-1) - 1).square().mean(), (points,), list


def _step(loss: Callable[..., Any], net: nn.Module, inputs: tuple[Any, ...]) -> Work:
    for leaf in (*net.parameters(), *(tensor for tensor in inputs if tensor.requires_grad)):
        leaf.grad = torch.zeros_like(leaf)
    return lambda: loss(*inputs).backward()


def _rows(title: str, name: str, plain: Work, other: Work, settings: Settings) -> Iterator[Row]:
    start = time.perf_counter()
    other()
    yield Row(title, f"{name}: first step, seconds", time.perf_counter() - start)
    result = gs.benchmark(plain, other, seconds=settings.seconds / 4, check=False, device=settings.device)
    yield Row(title, f"{name}: peak, % of plain", 100 * result.peak_bytes[1] / result.peak_bytes[0])
    yield Row(title, f"{name}: extra FLOPs, %", 100 * (result.flops[1] / result.flops[0] - 1))
    yield Row(title, f"{name}: time, over plain", 1 / result.speedup, *sorted(1 / each for each in result.interval))


def _by_blocks(net: nn.Module, blocks: Callable[[Any], list[nn.Module]], **options: Any) -> nn.Module:
    net = copy.deepcopy(net)
    for block in blocks(net):
        block.forward = functools.partial(checkpoint, block.forward, use_reentrant=False, **options)
    return net


def _compare(build: Callable[[Settings], Built], budgets: tuple[float, ...], settings: Settings) -> Iterator[Row]:
    with torch.device(settings.device):
        net, loss, inputs, blocks = build(settings)
    work, title = Workload(net, functools.partial(loss, net), inputs), f"checkpoint: {build.__name__}"
    plain, by_blocks = _step(work.loss, net, inputs), _by_blocks(net, blocks)
    rows = list(
        _rows(title, "each block", plain, _step(functools.partial(loss, by_blocks), by_blocks, inputs), settings)
    )
    yield from rows
    for budget in (*budgets, min(1, round(rows[1].value / 100, 3))):
        with warnings.catch_warnings(action="ignore", category=gs.FallbackWarning):
            ours = gs.checkpoint(work.loss, budget=budget, strict=False)
            yield from _rows(title, f"budget={budget}", plain, _step(ours, net, inputs), settings)
    products = [getattr(torch.ops.aten, name).default for name in ("mm", "addmm", "bmm", "convolution")]
    selective = _by_blocks(net, blocks, context_fn=functools.partial(create_selective_checkpoint_contexts, products))
    peers = {
        "selective": (functools.partial(loss, selective), selective),
        "activation_memory_budget": (torch.compile(work.loss, backend="aot_eager_decomp_partition"), net),
    }
    for name, (other, owner) in peers.items() if settings.peers else ():
        try:
            with torch._functorch.config.patch(activation_memory_budget=budgets[0] / 2):
                yield from _rows(title, name, plain, _step(other, owner, inputs), settings)
        except Exception as error:
            yield Row(title, name, None, note=first_line(error))


def overhead(settings: Settings) -> Iterator[Row]:
    """On tensors so small that the kernels themselves take no time."""
    for layers in settings.size((20,), (250, 5000)):
        net = mlp(16, 16, layers, 1, nn.Tanh).to(settings.device)
        inputs = (torch.randn(256, 16, device=settings.device),)
        small = gs.checkpoint(lambda x, net=net: net(x).sum(), budget=0.5)
        plain, ours = _step(lambda x, net=net: net(x).sum(), net, inputs), _step(small, net, inputs)
        start, title = time.perf_counter(), f"checkpoint: {2 * layers} kernels"
        ours()
        yield Row(title, "first step, seconds", time.perf_counter() - start)
        if layers <= 250:
            slow, fast = gs.benchmark(ours, plain, seconds=settings.seconds / 4, check=False).seconds
            yield Row(title, "extra microseconds a kernel, recomputation included", (slow - fast) / layers / 2 * 1e6)


def _lora_llama(settings: Settings, width: int) -> nn.Module:
    import peft
    from transformers import LlamaConfig, LlamaForCausalLM

    layers = settings.size(2, 6, 12)
    sizes = {"hidden_size": width, "intermediate_size": 3 * width, "num_attention_heads": 4}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=512, num_hidden_layers=layers, use_cache=False, **sizes))
    return peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM")).to(settings.device).train()


def _epochs(models: list[nn.Module], batches: list[torch.Tensor], settings: Settings) -> list[float]:
    """The seconds that Hugging Face's Trainer takes on each. They take turns step by step, each in its own thread."""
    from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

    clock = time.process_time if settings.is_cpu and torch.get_num_threads() == 1 else time.perf_counter
    turns, seconds, done = [threading.Semaphore(i == 0) for i in range(len(models))], [0.0] * len(models), set()

    def take(i: int) -> None:
        turns[i].acquire()
        seconds[i] -= clock()

    def give(i: int) -> None:
        Clock(torch.device(settings.device)).wait()
        seconds[i] += clock()
        turns[next((j for j in (*range(i + 1, len(models)), *range(i)) if j not in done), i)].release()

    def train(i: int, trainer: Any) -> float:
        class Turns(TrainerCallback):
            def on_step_end(self, *_: Any, **__: Any) -> None:
                give(i)
                take(i)

        trainer.remove_callback(PrinterCallback)
        trainer.add_callback(Turns)
        take(i)
        try:
            return trainer.train().training_loss
        finally:
            done.add(i)
            give(i)

    def collate(rows: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        return {"input_ids": rows[0], "labels": rows[0]}

    quiet = {"report_to": [], "disable_tqdm": True, "save_strategy": "no", "dataloader_pin_memory": False}
    options = {"num_train_epochs": 1, "per_device_train_batch_size": 1, "use_cpu": settings.is_cpu, **quiet}
    options |= {"remove_unused_columns": False, "gradient_checkpointing": True}
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(models)) as threads:
        trainers = [Trainer(model, TrainingArguments(folder, **options), collate, batches) for model in models]
        losses = list(threads.map(train, range(len(models)), trainers))
    torch.testing.assert_close(min(losses), max(losses), rtol=1e-4, atol=0)
    return seconds


def lengths(settings: Settings) -> Iterator[Row]:
    for width in settings.size((16,), (128,) if settings.quick else (128, 320), (1024,)):
        yield from _lengths(settings, width)


def _lengths(settings: Settings, width: int) -> Iterator[Row]:
    """Each batch has a length of its own. The budget is the peak of Hugging Face's checkpointing on the longest."""
    title, llama = f"checkpoint: thirty lengths, width {width}", functools.partial(_lora_llama, settings, width)
    sizes = settings.size(range(16, 25, 4), range(64, 304, 8), range(256, 1216, 32))
    batches = [torch.randint(512, (4, length)) for length in sizes]

    def peak(model: nn.Module, ids: torch.Tensor) -> int:
        model.zero_grad()
        ids = ids.to(settings.device)
        return _peak_bytes(lambda: model(input_ids=ids, labels=ids).loss.backward(), Clock(ids.device)) or 2**30

    _epochs([theirs := llama()], batches[:2], settings)
    budget = peak(theirs, batches[-1])
    yield Row(title, "Hugging Face's peak, % of plain", 100 * budget / peak(llama(), batches[-1]))
    ours = gs.checkpoint(llama(), budget=budget, strict=not settings.small)
    mark, seconds = _epochs([llama(), ours], batches, settings)
    yield Row(title, "time with planning, over Hugging Face's", seconds / mark, seconds=(seconds, mark))
    yield Row(title, "highest peak, % of the budget", max(100 * peak(ours, ids) / budget for ids in batches[::-4]))


def language(settings: Settings) -> Iterator[Row]:
    return _compare(gpt2, (0.23, 0.12), settings)


def vision(settings: Settings) -> Iterator[Row]:
    return _compare(resnet50, (0.48, 0.31), settings)


def physics(settings: Settings) -> Iterator[Row]:
    return _compare(eikonal, (0.63,), settings)


PARTS = (language, lengths, physics, overhead, vision)
