"""Remove a quarter of a pretrained language model's MLP channels, and save it so that plain transformers loads it.

    pip install transformers
    python examples/prune_pretrained.py

The text is the Python Software Foundation's language reference, which ships with Python. Fine-tune the result to win
back what it loses.
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import graphsurgeon as gs

TOKENS = 64


@torch.no_grad()
def perplexity(model, rows):
    return float(torch.stack([model(ids, labels=ids).loss for ids in rows.split(4)]).mean().exp())


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--layers", default="*.c_fc", help='the wide layer of each MLP; "*.gate_proj" in a Llama')
    parser.add_argument("--output", default="pruned", help="the folder to write")
    options = parser.parse_args()

    torch.manual_seed(0)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = AutoModelForCausalLM.from_pretrained(options.model).to(device).eval()
    tokenizer = AutoTokenizer.from_pretrained(options.model)
    paragraphs = dict.fromkeys(" ".join(each.split()) for text in topics.values() for each in text.split("\n\n"))
    rows = [ids[:TOKENS] for ids in tokenizer(list(paragraphs), truncation=True).input_ids if len(ids) >= TOKENS]
    rows = torch.tensor(rows)[torch.randperm(len(rows))].to(device)
    batches, held_out = [{"input_ids": ids, "labels": ids} for ids in rows[:16].split(2)], rows[16:48]

    before = perplexity(model, held_out)
    gs.prune(model, rows[:1, :8], channels={options.layers: 0.25}, importance="taylor", batches=batches)
    print(model.gs_report)

    model.save_pretrained(options.output)
    tokenizer.save_pretrained(options.output)
    loaded = AutoModelForCausalLM.from_pretrained(options.output).to(device)
    print(f"Perplexity: {before:.1f} before, {perplexity(model, held_out):.1f} after")
    print(f"Loaded from {options.output}: {perplexity(loaded, held_out):.1f}")


if __name__ == "__main__":
    main()
