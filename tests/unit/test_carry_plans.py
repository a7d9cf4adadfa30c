"""Plans with carried prefixes, replayed on the host: each row gets its own tokens, from pieces that are still held."""

import random

import numpy as np
import pytest
import torch

from rlcore._recurrence import strands_of
from rlcore.batching import (
    Alignment,
    CostModel,
    MicrobatchLayout,
    StepPlanner,
    TreeOptions,
    Work,
    most_carried,
    read_batch,
)
from tests import trees

CHEAP = CostModel(microbatch=0, pair=0, carried=0)


def plan(batch, max_tokens, costs=CHEAP, *, training=True, group=1, multiple=1, optional=False, extra=0, refusal=None):
    rows, alignment = read_batch(batch), Alignment.of(1, multiple)
    options = TreeOptions(costs, training, refusal, optional)
    sizes = {"micro_batch_size": None, "max_tokens": max_tokens, "rows_per_group": group, "cuts": None}
    planner = StepPlanner(Work.shared(rows), alignment, options, **sizes)
    microbatches = planner.cut(planner.fewest + extra)
    assert len(microbatches) == planner.fewest + extra
    placing = {"packed": True, "alignment": alignment, "cp_group": None, "device": torch.device("cpu")}
    layouts = [MicrobatchLayout(rows, work, members, carry=carry, **placing) for work, members, carry in microbatches]
    return microbatches, layouts


def computed(*args, **options):
    return sum(layout.token_count for layout in plan(*args, **options)[1])


def assert_strands_give(contexts, layout):
    """A recurrent layer goes on from the place that an attention layer sees last."""
    carried, exits = layout._placement.carried, layout.exits
    strands = strands_of(layout._placement.segments, carried, exits, torch.device("cpu"))
    last_places = carried + strands.first_places + strands.lengths - 1
    previous = carried + np.arange(layout.size) - 1
    previous[strands.first_places] = np.array([-1, *exits.carried, *last_places])[strands.starts]
    assert previous.tolist() == [context[-2] if len(context) > 1 else -1 for context in contexts]
    assert last_places[strands.kept].tolist() == list(exits.own)


def replay(batch, layouts, training):
    """Each place stands for the tokens that it sees, and has a flag for whether it is scored."""
    held, owed, ended = {}, set(), []
    wanted, scored = trees.positions_of(batch), trees.t.scored(batch)
    for layout in layouts:
        carry, microbatch = layout.carry, layout.microbatch(())
        reads = carry.reads if carry else ()
        line = [place for piece in reads for place in held[piece]]
        ids = [seen[-2] for seen, _ in line] + microbatch.input_ids[0].tolist()
        contexts = [
            segment.context[: len(segment.context) - later]
            for segment in layout._placement.segments
            for later in reversed(range(segment.length))
        ]
        columns = (microbatch.targets, microbatch.mask, microbatch.position_ids, ~torch.as_tensor(layout.padding))
        for context, target, flag, position, is_real in zip(contexts, *(x[0].tolist() for x in columns), strict=True):
            assert not is_real or position == len(context) - 1
            line.append(((*(ids[place] for place in context), target), flag))
        for row, path in zip(layout.members.tolist(), layout._placement.paths):
            assert [line[place][0] for place in path] == wanted[row]
            assert all(line[place][1] for place, flag in zip(path, scored[row, 1:]) if flag)
            ended.append(row)
        assert_strands_give(contexts, layout)
        if carry is None:
            continue
        assert not training or owed.issuperset(reads)  # no second pass comes before a reader
        if carry.keeps:
            start = sum(piece.length for piece in reads)
            assert carry.piece not in held and not (training and len(layout.members))
            held[carry.piece] = line[start : start + carry.piece.length]
            owed.add(carry.piece)
        else:
            owed.discard(carry.piece)
        for piece in carry.last_reads:
            del held[piece]
    assert not held and not (training and owed)
    assert sorted(ended) == list(range(len(wanted)))


@pytest.mark.parametrize("seed", range(8))
def test_each_row_gets_its_own_tokens_at_any_budget(seed):
    draw, carrying = random.Random(seed), 0
    for case in range(100 * seed, 100 * seed + 40):
        batch = draw.choice([trees.random_tree, trees.bushy_tree])(case, rows=12)
        multiple, training = draw.choice([1, 1, 2, 4]), draw.random() < 0.6
        budget = draw.randint(4, 2 * trees.longest(batch))
        costs = CostModel(draw.choice([0, 4, 32]), draw.choice([0, 0.05]), draw.choice([0, 0.2, 0.9, 2.5]), 0.1)
        options = {"group": draw.choice([1, 1, 2, 3]), "optional": draw.random() < 0.3, "extra": draw.randrange(3)}
        microbatches, layouts = plan(batch, budget, costs, training=training, multiple=multiple, **options)
        replay(batch, layouts, training)
        assert all(layout.size <= budget and layout.size % multiple == 0 for layout in layouts)
        groups = [members.reshape(-1, options["group"]) for _, members, _ in microbatches]
        assert all((np.diff(rows) == 1).all() and not (rows[:, 0] % options["group"]).any() for rows in groups)
        carrying += most_carried(microbatches, training=training) > 0
    assert carrying > 15


def test_carrying_never_computes_more_than_repeating():
    fewer = 0
    for seed in range(60):
        batch = trees.bushy_tree(seed)
        budget = trees.longest(batch) + seed % 20
        carried, repeated = computed(batch, budget), computed(batch, budget, refusal="a test")
        assert carried <= repeated
        fewer += carried < repeated
    assert fewer > 20


@pytest.mark.parametrize("weight", [0.1, 0.85])
def test_a_long_prompt_is_computed_twice_in_training_and_once_in_scoring(weight):
    batch, costs = trees.groups(1, 16, 1024, 128), CostModel(512, 0, weight)
    assert computed(batch, 1152, costs) == 2 * 1023 + 16 * 128
    assert computed(batch, 1152, costs, training=False) == 1023 + 16 * 128


def test_trees_go_one_after_another():
    for training in (True, False):
        microbatches, _ = plan(trees.groups(5, 8, 101, 20), 120, training=training)
        assert most_carried(microbatches, training=training) == 100


@pytest.mark.parametrize("weight", [0.2, 0.9])
def test_carried_positions_count_against_the_budget(weight):
    microbatches, layouts = plan(trees.groups(1, 40, 401, 20), 420, CHEAP._replace(carried=weight, owed=0.1))
    assert most_carried(microbatches, training=True) == 400
    for layout in layouts:
        read, own = sum(piece.length for piece in layout.carry.reads), layout.carry.piece
        assert layout.size + weight * read + (0 if own is None else 0.1 * own.length) <= 420


def test_keys_that_outweigh_the_activations_are_carried_only_with_room_to_spare():
    batch, heavy = trees.groups(1, 40, 401, 20), CHEAP._replace(carried=1.5)
    assert computed(batch, 420, heavy) == 40 * 420
    assert computed(batch, 680, heavy) == 2 * 400 + 40 * 20


@pytest.mark.parametrize(
    ("batch", "budget"),
    [
        (trees.groups(2, 8, 100, 20), 260),  # each tree fits
        (trees.groups(1, 8, 5, 400), 404),  # the prompt is not worth its two passes
        (trees.groups(8, 1, 100, 20), 120),  # nothing is shared
    ],
)
def test_nothing_is_carried_where_it_would_not_pay(batch, budget):
    assert all(carry is None for _, _, carry in plan(batch, budget, CHEAP._replace(microbatch=32))[0])


def test_a_row_just_over_the_budget_repeats_little():
    assert computed(trees.groups(1, 1, 1, 1010), 1000) == 1010 + 10


@pytest.mark.slow
def test_thousands_of_nested_prefixes_need_no_recursion():
    rows = read_batch(trees.turns(1, 1200, 1, 3))
    sizes = {"micro_batch_size": None, "max_tokens": 2, "rows_per_group": 1, "cuts": None}
    planner = StepPlanner(Work.shared(rows), Alignment(), TreeOptions(CHEAP, False, None, False), **sizes)
    assert sorted(row for _, members, _ in planner.carried for row in members) == list(range(1200))


QWEN3_8B = CostModel(microbatch=512, pair=6.4e-5, carried=0.4)


@pytest.mark.parametrize(
    ("prompt", "answer", "shares"), [(512, 15000, False), (256, 4096, False), (4096, 4096, True), (8192, 256, True)]
)
def test_transformer_engines_attention_is_taken_over_where_that_pays(prompt, answer, shares):
    for rows in (1, 8):
        microbatches, _ = plan(trees.groups(1, 8, prompt, answer), rows * (prompt + answer), QWEN3_8B, optional=True)
        assert {work.forest is not None for work, _, _ in microbatches} == {shares}


def test_each_microbatch_gets_the_attention_that_suits_it():
    parts = trees.groups(1, 4, 4000, 1000), trees.groups(1, 4, 1, 4999, seed=1)
    batch = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    microbatches, _ = plan(batch, 8000, QWEN3_8B, optional=True)
    by_kind = sorted((work.forest is not None, members.tolist()) for work, members, _ in microbatches)
    assert by_kind == [(False, [4]), (False, [5]), (False, [6]), (False, [7]), (True, [0, 1, 2, 3])]
