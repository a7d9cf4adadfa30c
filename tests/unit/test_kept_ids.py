"""Kept sets before a model sees them: padding a sampler's lists, and which rows they part."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from rlcore import distinct_tokens, pad_kept_ids
from rlcore.batching import Work, read_batch
from tests import trees

SETS = [[[4, 2, 9], [7]], [], [[1], [], [3, 0]]]
NONE = [-1, -1, -1]
PADDED = [[NONE, NONE, [4, 2, 9], [7, -1, -1]], [NONE] * 4, [NONE, [1, -1, -1], NONE, [3, 0, -1]]]
FORMS = {
    "lists": lambda row: row,
    "none": lambda row: [ids or None for ids in row] or None,
    "arrays": lambda row: [np.array(ids, np.uint16) for ids in row],
    "tensors": lambda row: [torch.tensor(ids) for ids in row],
    "mixed": lambda row: [form(ids) for form, ids in zip([tuple, np.array, torch.tensor], row)],
    "padded": lambda row: torch.tensor([(ids + NONE)[:3] for ids in row]),
    "vllm": lambda row: SimpleNamespace(token_ids=row),
    "vllm-flat": lambda row: SimpleNamespace(
        token_ids=[token for ids in row for token in ids], offsets=np.cumsum([0, *map(len, row)])
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_field(form):
    padded = pad_kept_ids([FORMS[form](row) for row in SETS], torch.tensor([2, 3, 1]))
    assert padded.dtype == torch.int32 and padded.tolist() == PADDED


def test_shapes():
    assert pad_kept_ids(SETS, 2, width=9).shape == (3, 9, 3)
    assert pad_kept_ids([], [], width=4).shape == (0, 4, 1)
    assert pad_kept_ids([None], np.int64(2)).tolist() == [[[-1], [-1]]]
    assert pad_kept_ids(np.array(PADDED), 0).tolist() == PADDED


@pytest.mark.parametrize(
    ("kept", "lengths", "kind", "pattern"),
    [
        (None, 1, TypeError, "one entry per row"),
        (SETS[0], 1, TypeError, r"kept_ids\[0\]\[0\] must be a list of ids, not int.*three levels"),
        ([{"token_ids": []}], 1, TypeError, r"kept_ids\[0\] must hold one list"),
        ([[[1], [-0.5]]], 1, TypeError, r"kept_ids\[0\]\[1\] must hold integers"),
        ([torch.ones(2, 2, dtype=torch.bfloat16)], 1, TypeError, "must hold integers"),
        ([[[[1], [2, 3]]]], 1, TypeError, "flat list"),
        ([[[1], [], [-100]]], 1, ValueError, r"kept_ids\[0\]\[2\] has -100"),
        ([[[2**31]]], 1, ValueError, "neither a token id"),
        ([SimpleNamespace(token_ids=[1, 2], offsets=[0, 1])], 1, ValueError, "offsets must rise"),
        (SETS, [1, 2], ValueError, "prompt_lengths has 2 rows, but kept_ids has 3"),
        (SETS, [1, -2, 1], ValueError, r"prompt_lengths\[1\] must be at least 0"),
        (SETS, 1.0, TypeError, "prompt_lengths must be an integer"),
        (SETS, [1, 1, 3], ValueError, "row 2 has a prompt of 3 and 3 kept sets"),
    ],
)
def test_misuse_names_its_cause(kept, lengths, kind, pattern):
    with pytest.raises(kind, match=pattern):
        pad_kept_ids(kept, lengths, width=5)


def shared(batch):
    return Work.shared(read_batch(batch), target_fields=["kept"])


def test_a_conflict_parts_only_its_own_rows():
    episode, twin = [1, 2, 3, 4, 5, 6], [9, 8, 7, 6]
    masks = [[0, 0, 1, 1], [0, 0, 0, 0, 1, 1], [0, 1, 1, 1], [0, 1, 1, 1]]
    batch = trees.batch_of([episode[:4], episode, twin, twin], masks)
    batch["kept"] = batch["input_ids"].masked_fill(~batch["token_mask"], -1)[..., None]
    assert shared(batch).count(range(4)) == distinct_tokens(batch) == 8
    batch["kept"][3, 2] = 50
    assert shared(batch).count(range(4)) == 10


def test_rows_never_share_a_position_that_they_score_with_different_sets():
    for seed in range(30):
        batch, draw = trees.random_tree(seed), random.Random(seed)
        shape = batch["input_ids"].shape
        batch["kept"] = torch.tensor(draw.choices([0, 1, 2], [8, 1, 1], k=shape.numel())).view(*shape, 1)
        work, scored, kept = shared(batch), read_batch(batch).host_mask, batch["kept"][..., 0].numpy()
        for first in range(10):
            for second in range(first):
                end = sum(work.tree([first, second]).shared) + 1
                assert not (scored[first] & scored[second] & (kept[first] != kept[second]))[:end].any()
