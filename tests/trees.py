"""Batches whose rows share prefixes, and a count of their positions that knows nothing of rlcore's trees."""

import random

import torch

from tests import tiny as t


def batch_of(rows, masks=None, seed=0):
    """From lists of ids. By default, about 70% of the tokens are scored, each row's at random."""
    batch = t.make_batch([len(row) for row in rows], seed, width=max(1, *map(len, rows)))
    for index, row in enumerate(rows):
        batch["input_ids"][index, : len(row)] = torch.tensor(row, dtype=torch.int64)
        if masks is not None:
            batch["token_mask"][index, : len(row)] = torch.tensor(masks[index], dtype=torch.bool)
    advantages = torch.randn(batch["advantages"].shape, generator=torch.Generator().manual_seed(seed))
    return batch | {"advantages": advantages.masked_fill(~t.scored(batch), torch.nan)}


def random_tree(seed, rows=10, longest=24):
    """Has twins, rows inside others, branches at the first and the last token, and rows with nothing to score."""
    draw = random.Random(seed)

    def tokens(count):
        return [draw.randrange(t.VOCAB) for _ in range(count)]

    def other_than(token):
        return [(token + draw.randrange(1, t.VOCAB)) % t.VOCAB]

    made = [tokens(draw.randint(longest // 2, longest))]
    while len(made) < rows:
        parent = draw.choice([row for row in made if len(row) > 1])
        cut = draw.randrange(1, len(parent))
        relatives = [
            parent,
            parent[:cut],
            parent + tokens(draw.randint(1, 6)),
            parent[:cut] + tokens(draw.randint(1, 8)),
            parent[:cut] + tokens(draw.randint(1, 8)),
            other_than(parent[0]) + parent[1:],
            parent[:1] + other_than(parent[1]) + parent[2:],
            parent[:-1] + other_than(parent[-1]),
            tokens(draw.randint(0, 8)),
        ]
        made.append(draw.choice(relatives)[:longest])
    draw.shuffle(made)
    batch = batch_of(made, seed=seed)
    return batch | {"sample_mask": torch.tensor([draw.random() < 0.9 for _ in made])}


def groups(prompts, samples, prompt_length, own_length, system_length=0, seed=0):
    """As in GRPO: only the samples' own tokens are scored. Rows differ as soon as they may."""
    generator = torch.Generator().manual_seed(seed)

    def tokens(count, first):
        return [first, *torch.randint(t.VOCAB, (count - 1,), generator=generator).tolist()]

    system = [7] * system_length
    starts = [system + tokens(prompt_length, index) for index in range(prompts)]
    rows = [start + tokens(own_length, index) for start in starts for index in range(samples)]
    mask = [False] * (system_length + prompt_length) + [True] * own_length
    return batch_of(rows, [mask] * len(rows), seed)


def positions_of(batch, rows=None):
    """For each row, the prefixes that end in the target of one of its computed positions."""
    found = []
    for ids, scored in zip(batch["input_ids"].tolist(), t.scored(batch).tolist()):
        last = max((column for column, flag in enumerate(scored) if flag), default=0)
        found.append([tuple(ids[: column + 1]) for column in range(1, last + 1)])
    return found if rows is None else [found[row] for row in rows]


def count_distinct(batch, rows=None):
    return len({position for row in positions_of(batch, rows) for position in row})


def turns(episodes, count, prompt_length, turn_length, seed=0):
    """A row for each turn of each episode on one prompt. A row scores its last turn."""
    whole = groups(1, episodes, prompt_length, count * turn_length, seed=seed)["input_ids"].tolist()
    rows = [row[: prompt_length + turn * turn_length] for row in whole for turn in range(1, count + 1)]
    return batch_of(rows, [[False] * (len(row) - turn_length) + [True] * turn_length for row in rows], seed)


def bushy_tree(seed, rows=12):
    """Long common prefixes at several depths, with scored tokens in them, and short ends."""
    draw = random.Random(seed)

    def tokens(fewest, most):
        return [draw.randrange(t.VOCAB) for _ in range(draw.randint(fewest, most))]

    stems = [tokens(12, 24)]
    for _ in range(3):
        stems.append(draw.choice([[], *stems, *stems])[:30] + tokens(6, 16))
    made = [stem[: len(stem) - draw.choice([0, 0, 0, 3])] + tokens(0, 6) for stem in draw.choices(stems, k=rows)]
    return batch_of(made, seed=seed) | {"sample_mask": torch.tensor([draw.random() < 0.9 for _ in made])}


def longest(batch):
    return int(batch["input_lengths"].max())
