"""Chart the headline speedups: `python -m benchmarks --json | python -m benchmarks.chart docs/savings.svg`."""

import json
import sys

import matplotlib.pyplot as plt

# By a row's work and measure: what the chart calls it.
HEADLINES = {
    ("share: 8 answers, 224 + 32", "speedup over eager"): "gs.share: a Llama, 8 answers to a prompt",
    ("share: 16 answers, 1024 + 32", "speedup over eager"): "gs.share: 16 answers to a long prompt",
    (
        "share: DPOTrainer, width 128, 2 steps of 8 pairs, 200 + 20",
        "speedup over eager",
    ): "gs.share: TRL's DPOTrainer",
    ("compile: Navier-Stokes, 2048 points", "speedup of gs.compile"): "gs.compile: a Navier-Stokes step",
    ("Poisson, 30 dimensions", "speedup of gs.compile"): "gs.compile: Poisson in 30 dimensions",
    ("DeepXDE: kovasznay, 1000 steps", "speedup of gs.compile"): "gs.compile: Kovasznay flow in DeepXDE",
    ("compile: signed distance, 4096 points", "speedup of gs.compile"): "gs.compile: a signed distance step",
    (
        "sweep: distilgpt2, 6 blocks x 16 positions",
        "speedup over batched hooks",
    ): "sweep: activation patching, over batched hooks",
    ("ray field, 4096 rays, forward", "speedup of rerun"): "rerun: a ray field's second point",
}


def main(path: str) -> None:
    results = json.load(sys.stdin)
    found = {(row["work"], row["measure"]): row for row in results["rows"] if row["value"]}
    rows = {title: found[key] for key, title in HEADLINES.items() if key in found}
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "graphsurgeon", "font.size": 9})
    figure, axes = plt.subplots(figsize=(8, 0.5 + 0.38 * len(rows)), layout="constrained")
    bars = axes.barh(list(rows), [row["value"] - 1 for row in rows.values()], 0.6, left=1, color="#4292C6")
    axes.bar_label(bars, [f"{row['value']:.1f}x" for row in rows.values()], padding=3)
    axes.set_xscale("log")
    axes.set_xticks([1, 2, 3, 5, 10, 20, 50], ["1x", "2x", "3x", "5x", "10x", "20x", "50x"])
    axes.set(
        xlim=(1, 1.4 * max(row["value"] for row in rows.values())),
        xlabel=f"Speedup ({', '.join(results['machine'].values())})",
    )
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, metadata={"Date": None} if path.endswith(".svg") else None)


if __name__ == "__main__":
    main(sys.argv[1])
