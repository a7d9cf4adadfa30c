"""Planning microbatches on the host, for TP2 with sequence parallelism and CP2."""

import functools

import numpy as np
import torch

import rlcore
from rlcore.batching import Alignment, CostModel, MicrobatchLayout, Planner, StepPlanner, TreeOptions, Work, read_batch
from rlcore.batching._cutting import round_up

from .measure import Contender, Row, compare

ALIGNMENT, BUDGET = Alignment.of(cp=2, local_multiple=2), 16384
# About those of Qwen3-8B on a GPU.
COSTS = CostModel(microbatch=512, pair=6.4e-5, carried=0.2)
TRAINING = TreeOptions(COSTS, training=True, why_not_carried=None, attention_is_optional=False)


def plan(lengths: np.ndarray, replicas: int) -> list[np.ndarray]:
    """Every replica's microbatches, at the count that they would agree on."""
    plans = [Planner(Work(lengths[rank::replicas]), ALIGNMENT, max_tokens=BUDGET) for rank in range(replicas)]
    count = max(each.fewest for each in plans)
    return [members * replicas + rank for rank, each in enumerate(plans) for members in each.cut(count)]


def packs() -> list[Row]:
    lengths = np.random.default_rng(0).lognormal(6.5, 1.0, 100_000).clip(16, BUDGET).astype(np.int64)
    needed, rows = round_up(lengths, ALIGNMENT.sequence), []
    for replicas in (1, 8):
        contender = Contender(lambda replicas=replicas: plan(lengths, replicas))
        (row,) = compare(f"100,000 rows over {replicas} replicas", {"rlcore": contender}, 5, on_host=True)
        sizes = round_up(np.array([max(1, needed[members].sum()) for members in contender.run()]), ALIGNMENT.total)
        shares = {"wasted_percent": 1 - needed.sum() / sizes.sum(), "budget_filled_percent": sizes.mean() / BUDGET}
        rows.append(row | {name: 100 * float(share) for name, share in shares.items()})
    return rows


def samples(rows: int) -> dict[str, torch.Tensor]:
    """Shuffled rows of 4,096 tokens: a system prompt of 256, a question of 2,816, and one of its 16 answers."""
    ids = torch.randint(100_000, (rows, 4096))
    ids[:, :256] = ids[0, :256].clone()
    for group in torch.randperm(rows).view(-1, 16):
        ids[group, :3072] = ids[group[0], :3072].clone()
    return {"input_ids": ids, "token_mask": (torch.arange(4096) >= 3072).expand(rows, -1)}


def plan_trees(batch: dict[str, torch.Tensor], *, lay_out: bool) -> int:
    """Returns the computed tokens, if it lays the microbatches out."""
    rows = read_batch(batch)
    cutting = {"micro_batch_size": None, "max_tokens": BUDGET, "rows_per_group": 1, "cuts": None}
    planner = StepPlanner(Work.shared(rows), ALIGNMENT, TRAINING, **cutting)
    options = {"packed": True, "alignment": ALIGNMENT, "cp_group": None, "device": torch.device("cpu")}
    computed = 0
    for work, members, carry in planner.cut(planner.fewest):
        if lay_out:
            layout = MicrobatchLayout(rows, work, members, carry=carry, **options)
            layout.runs()
            computed += layout.microbatch(()).input_ids.numel()
    return computed


def trees() -> list[Row]:
    torch.manual_seed(0)
    results = []
    for count in (10_000, 100_000):
        batch = samples(count)
        contenders = {
            "read, find the trees and cut": Contender(functools.partial(plan_trees, batch, lay_out=False)),
            "balance_rows for 8": Contender(functools.partial(rlcore.balance_rows, batch, 8)),
        }
        if count == 10_000:
            contenders["and lay out every microbatch"] = Contender(functools.partial(plan_trees, batch, lay_out=True))
        rows = compare(f"{count:,} rows of 4,096 tokens", contenders, 3, warm=False, on_host=True)
        if count == 10_000:
            rows[-1]["repeated_percent"] = 100 * (plan_trees(batch, lay_out=True) / rlcore.distinct_tokens(batch) - 1)
        results += rows
    return results
