"""The models and layouts that the CUDA branch is tested on, and what counts as accurate in bfloat16."""

import functools
import os
import statistics
from dataclasses import dataclass, field

import pytest
import torch

import rlcore
from tests import tiny as t
from tests import trees

BATCH = t.make_batch([13, 5, 21, 2, 9, 1, 16])
TREE = trees.random_tree(7, rows=14)
LOSS = rlcore.LossPostProcessor(t.example_loss, entropy=True)
# The settings that are on by default under Transformer Engine, and a function that only each one calls.
FUSIONS = {
    "apply_rope_fusion": "transformer_engine_torch.fused_rope_forward",
    "bias_activation_fusion": "megatron.core.fusions.fused_bias_swiglu.WeightedSwiGLUFunction.apply",
    "moe_grouped_gemm": "transformer_engine.pytorch.module.grouped_linear.general_grouped_gemm",
    "moe_permute_fusion": "transformer_engine.pytorch.triton.permutation.permute_with_mask_map",
}


@dataclass(frozen=True)
class Case:
    family: str
    ranks: int = 1
    layout: dict = field(default_factory=dict)

    def enter(self, folder, function, *args):
        if "RLCORE_TEST_TE" in os.environ:
            from tests.te import stand_in

            stand_in.install()
        rlcore.init_distributed(**self.layout)
        load = functools.partial(rlcore.load_pretrained, folder, dtype=torch.bfloat16, sequence_parallel=True)
        return function(load, *args)


CASES = {
    "dense": Case("qwen2"),
    "dense-tp2-sp": Case("qwen3", 2, {"tp": 2}),
    "dense-pp2": Case("llama", 2, {"pp": 2}),
    "moe": Case("qwen3_moe"),
    "moe-tp2-sp": Case("qwen3_moe", 2, {"tp": 2}),
    "moe-pp2": Case("qwen3_moe", 2, {"pp": 2}),
    "moe-ep2": Case("qwen3_moe", 2, {"ep": 2}),
    "moe-tp2-sp-ep2": Case("qwen3_moe", 2, {"tp": 2, "ep": 2}),
}


def cases(*names):
    """Runs a test with each of these as its `case`."""
    return pytest.mark.parametrize("case", [CASES[name] for name in names], ids=names)


every_case = cases(*CASES)


def save_checkpoint(source, folder):
    """Saves the model in bfloat16, so that the float64 reference has the very same weights."""
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16).requires_grad_(False)
    if experts := getattr(model.config, "num_local_experts", 0) or getattr(model.config, "num_experts", 0):
        _route_by_token(model.model, experts)
    model.save_pretrained(folder)


def _route_by_token(decoder, experts):
    """Rounding makes a random router pick another expert now and then, and that error would drown all others.

    So the routers read only the first few channels, in which each token's embedding ranks the experts by a wide
    margin, and which no layer writes to.
    """
    embeddings = decoder.embed_tokens.weight
    draws = torch.rand(len(embeddings), experts, generator=torch.Generator().manual_seed(0))
    embeddings[:, :experts] = draws.argsort() / experts - 0.4
    if getattr(decoder.config, "n_group", 1) > 1:  # two groups' sums could tie, so the best expert has to decide
        embeddings[:, :experts] += draws.argsort() == experts - 1
    for name, bias in decoder.named_buffers():
        if name.endswith("e_score_correction_bias"):
            bias *= 0.02
    for index, layer in enumerate(decoder.layers):
        layer.post_attention_layernorm.weight[:experts] = 1
        for name, weight in layer.named_parameters():
            if name == "mlp.experts.down_proj" and decoder.config.model_type != "gpt_oss":
                weight[:, :experts] = 0
            elif name.startswith("mlp.experts.down_proj"):
                weight[..., :experts] = 0
            elif "o_proj" in name or "out_proj" in name or "down_proj" in name:
                weight[:experts] = 0
            elif name in ("mlp.gate.weight", "mlp.router.weight"):
                weight.copy_(torch.eye(*weight.shape).roll(index, 0))


def own_batch(batch=BATCH):
    """This data-parallel rank's rows."""
    return t.take(batch, t.own_rows(len(batch["input_ids"])))


def on_host(named_tensors):
    return {name: tensor.to("cpu", copy=True) for name, tensor in dict(named_tensors).items()}


def trainable(model, **settings):
    """The model in DDP, and its distributed optimizer."""
    model = rlcore.wrap_ddp(model, t.ddp_config(distributed=True))
    return model, t.make_optimizer(model, **settings)


def train(model, optimizer):
    return t.train_step(model, optimizer, own_batch(), max_tokens=48)


def references(folder, batch=BATCH):
    """What transformers makes of the batch in float64, and in bfloat16."""
    return t.expected(folder, batch), t.expected(folder, batch, model=t.transformers_model(folder, torch.bfloat16))


def assert_as_accurate(actual, exact, rounded):
    """Each tensor is about as close to transformers' float64 result (`exact`) as its bfloat16 one (`rounded`) is.

    The two errors are separate draws of rounding noise, so their ratio scatters around 1. On the stand-in it reaches
    2. A small tensor can be nearly right by luck, so transformers' error counts as at least its median one.
    """
    assert actual.keys() == exact.keys()

    def errors(tensors):
        return {name: float((tensors[name] - x).norm() / x.norm()) for name, x in exact.items()}

    ours, theirs = errors(actual), errors(rounded)
    median = statistics.median(theirs.values())
    ratios = {name: ours[name] / max(theirs[name], median) for name in exact}
    too_far = {name: ratio for name, ratio in ratios.items() if not ratio < 3}
    assert not too_far, f"errors, as multiples of transformers' own: {too_far}"
