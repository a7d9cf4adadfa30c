"""What the fixtures hold, made with public names alone."""

import dataclasses
import json
import os
import types
from pathlib import Path

import numpy
import torch

import rlcore
from tests.launch import run_example

FOLDERS = {release: Path(__file__).parent / release for release in ("0.1.0", "0.2.0")}
STORED = FOLDERS["0.1.0"]  # its model serves later releases too
MODELS = FOLDERS["0.2.0"] / "models"
VOCAB = 8
HIDDEN = 8
SAVED_STEPS, ALL_STEPS = 3, 6


def read_json(release, name):
    return json.loads((FOLDERS[release] / f"{name}.json").read_text())


def make_engine(release):
    """That of 0.2.0 has experts, and records all that it can."""
    sampling = rlcore.Sampling(0.9, top_k=7, top_p=0.95)
    options = {"sampling": sampling, "max_new_tokens": 12, "stop_token_ids": [0], "seed": 6, "max_batch": 3}
    if release == "0.1.0":
        return rlcore.MegatronGeneration(rlcore.load_pretrained(STORED / "model"), **options)
    model = rlcore.load_pretrained(MODELS / "qwen3_moe")
    return rlcore.MegatronGeneration(model, **options, record=["kept_ids", "routed_experts"])


def stop_at_five_tokens(token_ids):
    return len(token_ids) == 5


def continue_engine(engine):
    continued = {"version": engine.version, "unfinished": engine.unfinished}
    continued["drained"] = list(map(rollout_fields, engine.drain()))
    continued["next"] = list(map(rollout_fields, engine.generate([[6]], n=2)))
    return continued


def draw(count):
    return {"prompt_ids": [2 + count % 6, 3], "metadata": {"count": count, "weights": numpy.arange(2) + count}}


def make_collector(engine):
    return rlcore.RolloutCollector(engine, draw, groups=2, samples=2, max_age=2)


def continue_collector(collector, engine):
    continued = {"unclaimed": list(map(rollout_fields, collector.unclaimed))}
    for version in (1, 3):
        engine.wake(version)
        continued[f"batch {version}"] = list(map(rollout_fields, collector.take(version)))
        collector.pause()
    return continued | {"aborted": collector.aborted, "evicted": collector.buffer.evicted}


class PlainEngine:
    """Finishes one request in each step. A stored pickle names this class, and `draw`."""

    def __init__(self):
        self.waiting, self.next_id, self.version = [], 0, 0

    def submit(self, prompts, n=1):
        ids = list(range(self.next_id, self.next_id + n * len(prompts)))
        self.waiting, self.next_id = self.waiting + ids, self.next_id + len(ids)
        return ids

    def step(self):
        return [make_rollout(self.waiting.pop(0), [self.version])]

    def wake(self, version):
        self.version = version

    generate = drain = sleep = print


@dataclasses.dataclass(frozen=True, eq=False)
class RatedRollout(rlcore.Rollout):
    """A stored state names this class."""

    rating: float


def make_rollout(request_id, versions, finish_reason="stop"):
    token_ids = list(range(1, 1 + len(versions)))
    logprobs = -0.37 * torch.tensor(token_ids)
    return rlcore.Rollout(request_id, [3, request_id], token_ids, logprobs, versions, finish_reason)


def rollout_fields(rollout):
    """As JSON gives them back. A field that 0.1.0 lacks is there only if it is set."""
    later = {name: getattr(rollout, name, None) for name in ("kept_ids", "routed_experts", "metadata", "rating")}
    later = json.loads(json.dumps(later, default=lambda array: [str(array.dtype), array.tolist()]))
    return {
        "request_id": rollout.request_id,
        "prompt_ids": rollout.prompt_ids,
        "token_ids": rollout.token_ids,
        "logprobs": rollout.logprobs.tolist(),
        "versions": rollout.versions,
        "finish_reason": rollout.finish_reason,
    } | {name: value for name, value in later.items() if value is not None}


def recorded_fields():
    """For a rollout of three tokens."""
    return {
        "kept_ids": torch.tensor([[1, 4], [2, -1], [0, 3]], dtype=torch.int32),
        "routed_experts": (torch.arange(8) % 3).to(torch.int16).view(4, 1, 2),
        "metadata": {"task": "sum", "answer": [4, 2]},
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


def make_objects(release):
    """An instance of each public class that can be pickled, by the class's name, mostly with no default left."""
    objects = objects_of_0_1_0()
    return objects if release == "0.1.0" else objects | objects_of_0_2_0(objects)


def objects_of_0_1_0():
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


def objects_of_0_2_0(earlier):
    """The new classes, and those with new fields."""

    def changed(name, **fields):
        return dataclasses.replace(earlier[name], **fields)

    rollout = changed("Rollout", **recorded_fields())
    ranges = {"truncate": (0.1, 2.0), "mask": (0.01, 9.0), "mask_sequences": (0.2, 5.0)}
    correction = rlcore.SamplerCorrection(level="sequence", **ranges)
    added = {"correction": correction, "fixed_length": 5.0, "unbiased_kl": True, "kl_clamp": 4.0}
    shared = {"kl_coef": 0.05, "kl_estimator": "k2", "entropy_coef": 0.01, **added}
    policy_loss = changed("ClippedPolicyLoss", importance_cap=None, **added)
    reward_loss = rlcore.BradleyTerryLoss(margin="margins", center_coef=0.1)
    scoring = {"softcap": 3.0, "support": "kept_ids", "untruncated": True}
    collector = make_collector(PlainEngine())
    collector.take(0)
    objects = [
        rollout,
        collector,
        correction,
        policy_loss,
        reward_loss,
        rlcore.SAPOLoss(tau_positive=0.9, tau_negative=1.2, on_policy=True, **shared),
        rlcore.DPPOLoss(tv_low=0.1, tv_high=0.3, ratio_cap=3.0, average="sequence", **shared),
        rlcore.ReinforceLoss(**shared),
        changed("DPOLoss", length_average=True, sft_coef=0.2, sft_length_average=False),
        changed("DistillationLoss", direction="mixed", forward_weight=0.25, teacher_vocab_size=VOCAB + 2),
        changed("Scores", support="kept_ids", sequence_scores=grid(1)),
        changed("LogprobsPostProcessor", **scoring),
        changed("LossPostProcessor", loss_fn=policy_loss, **scoring),
        changed("TopkLogitsPostProcessor", softcap=3.0),
        rlcore.SequenceScorePostProcessor(),
        rlcore.SequenceLossPostProcessor(reward_loss),
        rlcore.Checkpoint(3, {"drawn": 5}, [{"drawn": 5}, {"drawn": 6}]),
        rlcore.StoredTensor("mlp.experts.{}.up_proj.weight", 0, "mlp.experts.gate_up_proj", torch.Tensor.t),
        rlcore.Family(types.SimpleNamespace(hidden_size=HIDDEN, num_attention_heads=2)),
    ]
    return {type(value).__name__: value for value in objects}


def logprobs(model):
    """Of one row, which every replica scores."""
    batch = {"input_ids": torch.tensor([[1, 4, 2, 7, 3, 3, 6, 5]])}
    return rlcore.megatron_forward_backward(model, batch, rlcore.LogprobsPostProcessor())["logprobs"][0].tolist()


def grpo_archive(release, megatron):
    """0.1.0 stored in Megatron's own format, which changes: 0.21 has other names for the optimizer's tensors."""
    return FOLDERS[release] / (f"grpo-megatron-{megatron}.zip" if release == "0.1.0" else "grpo.zip")


def run_grpo(folder, steps):
    """`folder` holds "model" and gets "run". The paths are relative because a checkpoint records them."""
    os.chdir(folder)
    files = ["--model", "model", "--prompts", "model/prompts.jsonl", "--output", "run"]
    learning = ["--async", "--max-age", 2, "--lr", 1e-2]
    sizes = ["--groups", 2, "--samples", 4, "--max-new-tokens", 24, "--held-out", 4]
    run_example("grpo.py", *files, *sizes, *learning, "--steps", steps)
