"""Train a language model on preference pairs with TRL. `gs.share` computes each pair's prompt once.

    pip install trl
    python examples/preference_training.py            # add --eager to compare

The model learns to prefer the number that a list of prices really gives.
"""

import argparse
import random
import tempfile

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM
from trl import DPOConfig, DPOTrainer

import graphsurgeon as gs

GOODS = "apple bread candle drum egg flute grape hammer kite lamp map nail onion pen rope soap".split()


def pair(rng):
    prices = dict(zip(rng.sample(GOODS, len(GOODS)), rng.sample(range(10, 99), len(GOODS)), strict=True))
    asked, other = rng.sample(GOODS, 2)
    prompt = " ".join(f"The {good} costs {price} coins." for good, price in prices.items()) + f" The {asked} costs"
    return {"prompt": prompt, "chosen": f" {prices[asked]} coins.", "rejected": f" {prices[other]} coins."}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--eager", action="store_true", help="train without gs.share")
    options = parser.parse_args()

    model, reference = (AutoModelForCausalLM.from_pretrained(options.model) for _ in range(2))
    if not options.eager:
        model, reference = gs.share(model), gs.share(reference)

    rng, has_gpu = random.Random(0), torch.cuda.is_available()
    pairs = Dataset.from_list([pair(rng) for _ in range(4 * options.steps)])
    with tempfile.TemporaryDirectory() as folder:
        config = DPOConfig(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=4,
            learning_rate=1e-5,
            use_cpu=not has_gpu,
            bf16=has_gpu and torch.cuda.is_bf16_supported(),
            save_strategy="no",
            report_to=[],
        )
        result = DPOTrainer(model, reference, args=config, train_dataset=pairs).train()

    print(f"Mean loss {result.training_loss:.4f}, in {result.metrics['train_runtime']:.1f} s")
    if not options.eager:
        print(model.gs_report)


if __name__ == "__main__":
    main()
