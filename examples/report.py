"""The metrics file and the reward plot of a run."""

import json
import tempfile
import uuid
from pathlib import Path

import torch.distributed as dist

# metric, label, line style
CURVES = [("reward", "training, sampled", "-"), ("held_out_reward", "held out, greedy", "o--")]


def keep_users_files(folder: Path) -> None:
    """Moves a metrics file or a plot that no run of this script wrote out of the way."""
    metrics = folder / "metrics.jsonl"
    if dist.get_rank() != 0 or (metrics.is_file() and metrics.read_bytes().startswith(b'{"format": 1, "step":')):
        return
    if files := [file for file in (metrics, folder / "reward.png") if file.exists()]:
        aside = Path(tempfile.mkdtemp(prefix="replaced-by-rlcore-", dir=folder))
        for file in files:
            file.rename(aside / file.name)
            print(f"moved {file} to {aside}, since this script did not write it", flush=True)


def write_metrics(folder: Path, history: list[dict[str, float]]) -> None:
    if dist.get_rank() == 0:
        folder.mkdir(parents=True, exist_ok=True)
        partial = folder / f".metrics-{uuid.uuid4().hex}.partial"  # another job may be writing too
        partial.write_text("".join(json.dumps({"format": 1} | row) + "\n" for row in history))
        partial.replace(folder / "metrics.jsonl")


def plot_rewards(folder: Path, history: list[dict[str, float]]) -> None:
    if dist.get_rank() == 0:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(6, 3.5), layout="constrained")
        axes = figure.add_subplot(xlabel="optimizer steps", ylabel="mean reward", ylim=(0, 1.05))
        for key, label, style in CURVES:
            points = [(row["step"], row[key]) for row in history if key in row]
            axes.plot(*zip(*points), style, label=label)
        axes.legend()
        figure.savefig(folder / "reward.png", dpi=120)
