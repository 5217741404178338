"""Draws docs/latency.png from the output of `groot_thor bench --json`: python benchmarks/chart.py RESULT.json"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

PUBLISHED_MS = {"NVIDIA eager (published)": 101.5, "NVIDIA TensorRT bf16 (published)": 22.9}


def colour(name):
    if name in PUBLISHED_MS:
        return "#b8b8b8"
    return "#1b7f4b" if name.startswith("cuda") else "#6f93b8"


def main():
    medians = dict(PUBLISHED_MS)
    for result in json.loads(Path(sys.argv[1]).read_text())["results"]:
        if result["images"] == ["256x256"] * 2 and result["denoising_steps"] == 4:
            medians[f"{result['backend']} {result['precision']}"] = result["latency"]["median"]
    names = sorted(medians, key=medians.get)

    figure, axes = plt.subplots(figsize=(7.5, 3.1), layout="constrained")
    bars = axes.barh(names, [medians[name] for name in names], color=[colour(name) for name in names])
    axes.bar_label(bars, fmt=" %.3g")
    axes.set(xlabel="milliseconds a call, median", title="GR00T N1.7 on an H100: two 256x256 cameras, four steps")
    axes.margins(x=0.1)
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(Path(__file__).parents[1] / "docs/latency.png", dpi=110)


if __name__ == "__main__":
    main()
