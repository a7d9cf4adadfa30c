"""Draws docs/performance.png from the results of `make bench`: python -m benchmarks.plot"""

import json
from pathlib import Path

from matplotlib.figure import Figure

PANELS = [
    ("logits", "1024 x 151936, TP1, forward + backward", "From logits"),
    ("head", "all rows live", "From hidden states, all rows live"),
    ("head", "zero gradient", "From hidden states, an RL-like batch"),
]


def color(contender: str) -> str:
    if contender.startswith("rlcore"):
        return "tab:blue"
    return "0.3" if contender.startswith("floor") else "0.7"


figure = Figure(figsize=(8, 7), layout="constrained")
for axes, (suite, ending, title) in zip(figure.subplots(len(PANELS)), PANELS):
    rows = json.loads(Path(f"benchmarks/results/{suite}.json").read_text())["rows"]
    case = next(row["case"] for row in rows if row["case"].endswith(ending))
    rows = [row for row in reversed(rows) if row["case"] == case]
    names = [row["contender"] for row in rows]
    bars = axes.barh(names, [row["ms"] for row in rows], color=list(map(color, names)))
    axes.bar_label(bars, fmt="{:,.0f}", padding=3)
    axes.set(title=title, xlabel="forward + backward, ms", xmargin=0.12)
figure.savefig("docs/performance.png", dpi=90)
