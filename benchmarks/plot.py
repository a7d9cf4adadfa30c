"""Draws docs/performance.png from benchmarks/results.json: python -m benchmarks.plot"""

from matplotlib.figure import Figure

from . import results

# suite, the end of the case's name, title
PANELS = [
    ("logits", "1024 x 151936, TP1, forward + backward", "From logits"),
    ("head", "support of 50 ids", "From hidden states, given 50 kept ids"),
    ("head", "top_k=50", "From hidden states, top_k=50"),
    ("head", "all rows live", "From hidden states, all rows live"),
    ("head", "zero gradient", "From hidden states, half masked"),
]


def color(contender: str) -> str:
    if contender.startswith("rlcore"):
        return "tab:blue"
    return "0.3" if contender.startswith("floor") else "0.7"


def draw(suites: results.Suites) -> Figure:
    panels = {}
    for suite, ending, title in PANELS:
        rows = suites[suite]["rows"]
        case = next(row["case"] for row in rows if row["case"].endswith(ending))
        panels[title] = sorted((row for row in rows if row["case"] == case), key=lambda row: -row["ms"])
    heights = [len(rows) for rows in panels.values()]
    figure = Figure(figsize=(8, 9), layout="constrained")
    for axes, (title, rows) in zip(figure.subplots(len(panels), height_ratios=heights), panels.items()):
        names = [row["contender"] for row in rows]
        bars = axes.barh(names, [row["ms"] for row in rows], color=list(map(color, names)))
        axes.bar_label(bars, [f"{row['ms']:,.{0 if row['ms'] >= 100 else 1}f}" for row in rows], padding=3)
        axes.set(title=title, xmargin=0.12)
    figure.supxlabel("forward + backward, ms")
    return figure


if __name__ == "__main__":
    draw(results.load()).savefig("docs/performance.png", dpi=90)
