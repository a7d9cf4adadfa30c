"""Packing 100,000 rows with log-normal lengths, for TP2 with sequence parallelism and CP2."""

import numpy as np

from rlcore.batching import Alignment, Planner, round_up

from .measure import Contender, Row, compare

ALIGNMENT, BUDGET = Alignment.of(cp=2, local_multiple=2), 16384


def plan(lengths: np.ndarray, replicas: int) -> list[np.ndarray]:
    """Every replica's microbatches, at the count that they would agree on."""
    plans = [Planner(lengths[rank::replicas], ALIGNMENT, max_tokens=BUDGET) for rank in range(replicas)]
    count = max(each.fewest for each in plans)
    return [members * replicas + rank for rank, each in enumerate(plans) for members in each.cut(count)]


def run() -> list[Row]:
    lengths = np.random.default_rng(0).lognormal(6.5, 1.0, 100_000).clip(16, BUDGET).astype(np.int64)
    needed, rows = ALIGNMENT.padded_lengths(lengths), []
    for replicas in (1, 8):
        contender = Contender(lambda replicas=replicas: plan(lengths, replicas))
        (row,) = compare(f"100,000 rows over {replicas} replicas", {"rlcore": contender}, 5, on_host=True)
        sizes = round_up(np.array([max(1, needed[members].sum()) for members in contender.run()]), ALIGNMENT.total)
        shares = {"wasted_percent": 1 - needed.sum() / sizes.sum(), "budget_filled_percent": sizes.mean() / BUDGET}
        rows.append(row | {name: 100 * float(share) for name, share in shares.items()})
    return rows
