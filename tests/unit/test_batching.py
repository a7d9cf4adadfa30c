import random
import types

import numpy as np
import pytest
import torch

from rlcore.batching import Alignment, MicrobatchLayout, Planner, Work, read_batch


def test_the_token_budget_holds():
    assert Planner(Work(np.array([6, 6, 6])), Alignment(), max_tokens=10).fewest == 3
    with pytest.raises(ValueError, match=r"row 1 needs 11 tokens.*max_tokens=10"):
        Planner(Work(np.array([6, 11])), Alignment(), max_tokens=10)
    with pytest.raises(ValueError, match="rows 0 to 1 together need 12"):
        Planner(Work(np.array([6, 6])), Alignment(), max_tokens=10, rows_per_group=2)
    with pytest.raises(ValueError, match="micro_batch_size has 3 rows"):
        Planner(Work(np.array([6, 6])), Alignment(), micro_batch_size=3, rows_per_group=2)


def test_packs_are_balanced():
    lengths = np.array([5, 4, 3, 3, 2, 1])
    assert [lengths[members].sum() for members in Planner(Work(lengths), Alignment(), max_tokens=16).cut(2)] == [9, 9]


def test_plans_keep_every_row_once_and_groups_whole():
    for seed in range(300):
        draw = random.Random(seed)
        group, alignment = draw.choice([1, 2]), Alignment.of(draw.choice([1, 2, 3]), draw.choice([1, 2, 4]))
        lengths = np.array([draw.randint(1, 30) for _ in range(group * draw.randint(0, 25))], np.int64)
        budget = draw.randint(36 * group, 100)
        plan = Planner(Work(lengths), alignment, max_tokens=budget, rows_per_group=group)
        count = plan.fewest + draw.choice([0, 0, 1, 20])
        packs = plan.cut(count)
        assert len(packs) == count and sorted(row for pack in packs for row in pack) == list(range(len(lengths)))
        assert sum(len(pack) > 0 for pack in packs) == min(count, len(lengths) // group)  # no needless filler
        for pack in packs:
            size = (lengths[pack] + -lengths[pack] % alignment.sequence).sum()
            assert size + -size % alignment.total <= budget and all(row ^ (group - 1) in pack for row in pack)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("rank", "wanted"), [(0, [11, 12, 17, None]), (1, [13, 14, 15, 16])])
def test_labels_at_context_parallel_edges(packed, rank, wanted):
    group = types.SimpleNamespace(size=lambda: 2, rank=lambda: rank)
    rows = read_batch({"input_ids": torch.arange(10, 18).repeat(2, 1)})
    options = {"packed": packed, "alignment": Alignment.of(2, 1), "cp_group": group, "device": torch.device("cpu")}
    microbatch = MicrobatchLayout(rows, Work.whole(rows), np.arange(2), **options).microbatch(())
    labels = [
        int(target) if scored else None
        for target, scored in zip(microbatch.targets.flatten(), microbatch.mask.flatten())
    ]
    assert labels == 2 * wanted
