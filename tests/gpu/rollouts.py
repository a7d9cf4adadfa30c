"""Rollouts of a case's model, and the batch that scores them."""

import torch

import rlcore

PROMPTS = [[5], [9, 2, 100, 41, 7, 7, 3], [60, 61, 62], list(range(30))]
SAMPLES, NEW_TOKENS = 3, 6


def generated(load):
    engine = rlcore.MegatronGeneration(load(), max_new_tokens=NEW_TOKENS, stop_token_ids=[], seed=3)
    rollouts = engine.generate(PROMPTS, n=SAMPLES)
    rows = [torch.tensor(rollout.prompt_ids + rollout.token_ids) for rollout in rollouts]
    return rows, torch.cat([rollout.logprobs.cpu() for rollout in rollouts])


def batch_of(rows):
    """With the generated tokens to score."""
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True)
    lengths = torch.tensor([len(row) for row in rows])
    from_end = lengths[:, None] - torch.arange(ids.shape[1])
    mask = (from_end > 0) & (from_end <= NEW_TOKENS)
    return {"input_ids": ids, "input_lengths": lengths, "token_mask": mask, "advantages": torch.zeros(ids.shape)}
