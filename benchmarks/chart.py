"""Draws docs/latency.png from the output of `groot_thor bench --json`: python benchmarks/chart.py RESULT.json"""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

PUBLISHED = {"NVIDIA eager (published)": 101.5, "NVIDIA TensorRT bf16 (published)": 22.9}

report = json.loads(Path(sys.argv[1]).read_text())
results = [one for one in report["results"] if one["images"] == ["256x256"] * 2 and one["denoising_steps"] == 4]
medians = PUBLISHED | {f"{one['backend']} {one['precision']}": one["latency"]["median"] for one in results}
names = sorted(medians, key=medians.get)
colours = ["#b8b8b8" if name in PUBLISHED else "#1b7f4b" if name.startswith("cuda") else "#6f93b8" for name in names]

figure, axes = plt.subplots(figsize=(7.5, 2.8), layout="constrained")
axes.bar_label(axes.barh(names, [medians[name] for name in names], color=colours), fmt=" %.1f")
axes.set(xlabel="milliseconds a call, median", title="GR00T N1.7 on an H100: two 256x256 cameras, four steps")
axes.margins(x=0.1)
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(Path(__file__).parents[1] / "docs/latency.png", dpi=110)
