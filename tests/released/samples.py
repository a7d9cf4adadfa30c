"""What the fixtures hold, made with public names alone."""

import os
import types
from pathlib import Path

import torch

import rlcore
from tests.launch import run_example

STORED = Path(__file__).parent / "0.1.0"
VOCAB = 8
HIDDEN = 8
SAVED_STEPS, ALL_STEPS = 3, 6


def make_engine(model):
    sampling = rlcore.Sampling(0.9, top_k=7, top_p=0.95)
    return rlcore.MegatronGeneration(
        model, sampling=sampling, max_new_tokens=12, stop_token_ids=[0], seed=6, max_batch=3
    )


def make_rollout(request_id, versions, finish_reason="stop"):
    token_ids = list(range(1, 1 + len(versions)))
    logprobs = -0.37 * torch.tensor(token_ids)
    return rlcore.Rollout(request_id, [3, request_id], token_ids, logprobs, versions, finish_reason)


def rollout_fields(rollout):
    return {
        "request_id": rollout.request_id,
        "prompt_ids": rollout.prompt_ids,
        "token_ids": rollout.token_ids,
        "logprobs": rollout.logprobs.tolist(),
        "versions": rollout.versions,
        "finish_reason": rollout.finish_reason,
    }


def make_buffer():
    """Has evicted one group, and holds three that arrived out of order."""
    buffer = rlcore.ReplayBuffer(max_age=2)
    buffer.add([make_rollout(0, [0, 1])])
    buffer.ready(3)
    buffer.add([make_rollout(1, [3]), make_rollout(2, [3, 3, 3], "length")])
    buffer.add([make_rollout(3, [2, 3]), make_rollout(4, [1, 2, 3])])
    buffer.add([make_rollout(5, [2])])
    return buffer


def grid(*shape):
    """Exact in float32, so the same on every processor."""
    return (torch.arange(torch.Size(shape).numel()) * 5 % 13).view(shape) / -8


def make_value_head():
    config = types.SimpleNamespace(hidden_size=HIDDEN, sequence_parallel=False, params_dtype=torch.float32)
    head = rlcore.ValueHead(config)
    head.load_state_dict({"weight": grid(1, HIDDEN), "bias": torch.ones(1)})
    return head


def make_objects():
    """An instance of each public class that can be pickled, by the class's name, mostly with no default left."""
    ids = torch.tensor([[1, 4, 2, 7]])
    mask = ids > 1
    sampling = rlcore.Sampling(0.7, top_k=7, top_p=0.99)
    head = {"sampling": sampling, "chunk_size": 3, "cache_bytes": 1024}
    policy_loss = rlcore.ClippedPolicyLoss(
        clip_low=0.1,
        clip_high=0.3,
        dual_clip=3.0,
        ratio="sequence",
        average="sequence",
        importance_cap=2.0,
        kl_coef=0.05,
        kl_estimator="k2",
        entropy_coef=0.01,
    )
    objects = [
        make_rollout(7, [0, 1, 1], "length"),
        make_buffer(),
        make_value_head(),
        sampling,
        policy_loss,
        rlcore.ClippedValueLoss(0.4),
        rlcore.DPOLoss(0.3, label_smoothing=0.1),
        rlcore.DistillationLoss("reverse", renormalize=True),
        rlcore.NLLLoss(),
        rlcore.Min(-1.5),
        rlcore.Max(torch.tensor(2.5)),
        rlcore.Totals(11, 3),
        rlcore.Scores(mask, *(scale * grid(1, 4) for scale in (1, 2, -1)), grid(1, 4, 2), 3 * grid(1, 4)),
        rlcore.TokenScores(grid(4), 2 * grid(4), -grid(4)),
        rlcore.TopK(grid(1, 4), 2 * grid(1, 4), ids),
        rlcore.VocabShard(vocab_size=VOCAB - 1, start=0),
        rlcore.Microbatch(ids, ids.roll(-1), mask, torch.arange(4)[None], fields={"weights": grid(1, 4)}),
        rlcore.ModelOutput(grid(1, 4, VOCAB), rlcore.VocabShard()),
        rlcore.LogprobsPostProcessor(entropy=True, logits_dtype=torch.float32, **head),
        rlcore.TopkLogitsPostProcessor(2, fused_head=False, **head),
        rlcore.LossPostProcessor(policy_loss, candidates="topk_indices", **head),
        rlcore.ValuesPostProcessor(),
        rlcore.ValueLossPostProcessor(rlcore.ClippedValueLoss(0.4)),
    ]
    return {type(value).__name__: value for value in objects}


def run_grpo(folder, steps):
    """`folder` holds "model" and gets "run". The paths are relative because a checkpoint records them."""
    os.chdir(folder)
    files = ["--model", "model", "--prompts", "model/prompts.jsonl", "--output", "run"]
    learning = ["--async", "--max-age", 2, "--lr", 1e-2]
    sizes = ["--groups", 2, "--samples", 4, "--max-new-tokens", 24, "--held-out", 4]
    run_example("grpo.py", *files, *sizes, *learning, "--steps", steps)
