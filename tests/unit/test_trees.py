"""Finding prefix trees, cutting them, and laying them out."""

import random
import types

import numpy as np
import pytest
import torch

from rlcore import balance_rows, distinct_tokens
from rlcore.batching import Alignment, MicrobatchLayout, Planner, Work, read_batch
from tests import tiny as t
from tests import trees


def plan(batch, max_tokens, extra=0, alignment=None, lockstep=False, **options):
    planner = Planner(Work.shared(read_batch(batch)), alignment or Alignment(), max_tokens=max_tokens, **options)
    return planner.cut(planner.fewest + extra, lockstep=lockstep)


def sizes(batch, packs):
    return [distinct_tokens(t.take(batch, torch.as_tensor(rows))) for rows in packs]


def assert_partition(packs, rows, group):
    assert sorted(int(row) for pack in packs for row in pack) == list(range(rows))
    assert all(row ^ (group - 1) in pack for pack in packs for row in pack.tolist())


def test_distinct_tokens_counts_each_prefix_and_target_once():
    for seed in range(100):
        batch = trees.random_tree(seed)
        assert distinct_tokens(batch) == trees.count_distinct(batch)
    assert distinct_tokens(trees.groups(1, 8, 256, 48)) == 255 + 8 * 48
    assert distinct_tokens({"input_ids": []}) == 0


def test_distinct_tokens_looks_past_left_padding():
    batch = {"input_ids": [[0, 0, 5, 6, 7], [5, 6, 7, 8, 9]], "attention_mask": [[0, 0, 1, 1, 1], [1] * 5]}
    assert distinct_tokens(batch) == 4


def test_plans_keep_every_row_once_within_the_budget():
    for seed in range(200):
        draw = random.Random(seed)
        group, alignment = draw.choice([1, 2]), Alignment.of(draw.choice([1, 2, 3]), draw.choice([1, 2]))
        batch, budget = trees.random_tree(seed, 2 * draw.randint(1, 30)), draw.randint(24 * group, 90)
        packs = plan(batch, budget, draw.choice([0, 0, 1, 5]), alignment, seed % 2, rows_per_group=group)
        assert_partition(packs, len(batch["input_ids"]), group)
        assert all(size + -size % alignment.total <= budget for size in sizes(batch, packs))


def test_a_trunk_with_many_branches_fills_its_packs():
    """Each row leaves the trunk at another depth, so far more pieces arise than are packed again."""
    rows = [[1] * depth + [2] * 30 for depth in range(1, 101) for _ in range(2)]
    batch = trees.batch_of([[*row[:-29], 3 + index % 2, *row[-28:]] for index, row in enumerate(rows)])
    packs = plan(batch, 250)
    assert_partition(packs, 200, 1)
    assert len(packs) > 16 and max(sizes(batch, packs)) <= 250 and sum(sizes(batch, packs)) > 0.8 * 250 * len(packs)


def test_trees_that_fit_are_not_cut():
    batch = trees.groups(12, 4, 20, 5)
    assert sizes(batch, plan(batch, 130)) == [3 * (19 + 4 * 5)] * 4


def test_a_large_tree_repeats_only_its_prompt_in_level_packs():
    batch = trees.groups(1, 12, 41, 10)
    assert sizes(batch, plan(batch, 95)) == [40 + 4 * 10] * 3


def test_a_system_prompt_is_repeated_before_a_question_is():
    batch = trees.groups(8, 4, 21, 5, system_length=10)
    assert sizes(batch, plan(batch, 100)) == [9 + 2 * (21 + 4 * 5)] * 4


def test_spare_microbatches_get_work_but_no_twins():
    batch = trees.groups(2, 4, 11, 10)
    assert sizes(batch, plan(batch, 100, extra=3)) == [10 + 2 * 10] * 4
    twins = trees.batch_of([[1, 2, 3, 4]] * 3 + [[1, 2, 3]], [[1] * 4] * 3 + [[1] * 3])
    assert sizes(twins, plan(twins, 100, extra=1)) == [3, 0]


def test_in_lockstep_a_tree_that_fits_is_cut_where_that_pays():
    batch = trees.groups(3, 8, 11, 10)
    assert sizes(batch, plan(batch, 180)) == [180, 90]
    assert sizes(batch, plan(batch, 180, lockstep=True)) == [140, 140]
    long_prompts = trees.groups(3, 2, 81, 5)
    assert sizes(long_prompts, plan(long_prompts, 180, lockstep=True)) == [180, 90]


def test_a_budget_counts_computed_tokens():
    pair = trees.groups(1, 2, 21, 5)
    assert len(plan(pair, 30, rows_per_group=2)) == 1
    with pytest.raises(ValueError, match="rows 0 to 1 together need 30 tokens"):
        plan(pair, 29, rows_per_group=2)
    with pytest.raises(ValueError, match="rows 0 to 1 together need 30 tokens"):
        plan(pair, 29, cuts=[2])


def test_balance_rows_keeps_every_row_once_and_is_level():
    for seed in range(60):
        draw = random.Random(seed)
        batch, parts, group = trees.random_tree(seed, 2 * draw.randint(1, 40)), draw.randint(1, 5), draw.choice([1, 2])
        shares = balance_rows(batch, parts, rows_per_group=group)
        assert len(shares) == parts and all(share.dtype == torch.int64 for share in shares)
        assert_partition(shares, len(batch["input_ids"]), group)
        if group == 1:  # a cut repeats at most a row, and a part is uneven by at most another
            assert max(sizes(batch, shares)) <= 1.02 * (distinct_tokens(batch) / parts + 2 * 23)


def test_balance_rows_keeps_relatives_together_in_any_order():
    batch = t.take(trees.groups(8, 4, 20, 5), torch.randperm(32, generator=torch.Generator().manual_seed(0)))
    assert sizes(batch, balance_rows(batch, 4)) == [2 * (19 + 4 * 5)] * 4


def test_balance_rows_cuts_one_tree_of_three_for_two_replicas():
    batch = trees.groups(3, 8, 11, 10)
    assert sizes(batch, balance_rows(batch, 2)) == [90 + 50] * 2


def test_balance_rows_takes_empty_batches_and_refuses_broken_groups():
    assert [len(share) for share in balance_rows({"input_ids": []}, 2)] == [0, 0]
    with pytest.raises(ValueError, match="3 rows"):
        balance_rows(trees.groups(1, 3, 2, 2), 2, rows_per_group=2)


@pytest.mark.parametrize("cp", [2, 3, 4])
def test_context_parallel_ranks_are_level_in_tokens_and_in_attention(cp):
    short_rows = [[1, 1, first] + [4] * 9 for first in range(3, 30)]
    rows = read_batch(trees.batch_of([[1] * 3001, [1] * 2 + [2] * 1500, *short_rows]))
    tokens, pairs = [], []
    for rank in range(cp):
        group = types.SimpleNamespace(size=lambda: cp, rank=lambda rank=rank: rank)
        options = {"packed": True, "alignment": Alignment.of(cp, 1), "cp_group": group, "device": torch.device("cpu")}
        positions = MicrobatchLayout(rows, Work.shared(rows), np.arange(29), **options).microbatch(()).position_ids
        tokens.append(positions.numel())
        pairs.append(int((positions + 1).sum()))
    assert len(set(tokens)) == 1 and max(pairs) < 1.01 * min(pairs)
