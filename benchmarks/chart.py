"""Chart the headline speedups: `python -m benchmarks --json | python -m benchmarks.chart docs/savings.svg`."""

import json
import sys

import matplotlib.pyplot as plt

# By a row's work and measure: what the chart calls it.
HEADLINES = {
    ("compile: Navier-Stokes, 2048 points", "speedup of fuse=True"): "A Navier-Stokes step by gs.compile, fused",
    ("compile: Navier-Stokes, 2048 points", "speedup of gs.compile"): "The same, not fused",
    ("compile: ray field, 2048 points", "speedup of gs.compile"): "A ray field's step by gs.compile",
    ("compile: signed distance, 4096 points", "speedup of gs.compile"): "A signed distance step by gs.compile",
    (
        "sweep: distilgpt2, 6 blocks x 16 positions",
        "speedup over a loop with hooks",
    ): "Activation patching, over a loop with hooks",
    ("sweep: distilgpt2, 6 blocks x 16 positions", "speedup over batched hooks"): "The same, over batched hooks",
    ("sweep: resnet18, 7 x 7 occlusion map", "speedup over batches"): "An occlusion map, over batches",
    (
        "per-sample gradients, GRU cell loop",
        "speedup over Opacus, ew",
    ): "Per-sample gradients of a GRU loop, over Opacus",
    ("TCAV on resnet18", "speedup over Captum"): "TCAV, over Captum",
    ("partial: t5-small, against encoder_outputs=", "speedup"): "t5-small by gs.partial, over encoder_outputs=",
    ("ray field, 4096 rays, forward", "speedup of rerun"): "4096 rays by rerun, forward",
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
    axes.set_xticks([1, 2, 5, 10, 20, 50], ["1x", "2x", "5x", "10x", "20x", "50x"])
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
