"""How far router replay cuts the gap between the sampler's logprobs and the trainer's, on a random bfloat16 MoE."""

import tempfile
from typing import Any

import torch
from torch import Tensor

import rlcore

from .measure import Row

LAYERS, EXPERTS, K, HIDDEN, VOCAB = 12, 64, 8, 128, 1024
PROMPTS, SAMPLES, PROMPT_LENGTH, NEW_TOKENS = 8, 4, 32, 48


def random_model() -> list[Any]:
    """Qwen3-MoE. Its weights keep the variance of their input, so that routers have opinions and experts matter."""
    from transformers import Qwen3MoeConfig, Qwen3MoeForCausalLM

    config = Qwen3MoeConfig(
        vocab_size=VOCAB,
        hidden_size=HIDDEN,
        num_hidden_layers=LAYERS,
        num_attention_heads=4,
        num_key_value_heads=2,
        num_experts=EXPERTS,
        num_experts_per_tok=K,
        moe_intermediate_size=64,
        norm_topk_prob=True,
    )
    torch.manual_seed(0)
    model = Qwen3MoeForCausalLM(config)
    for name, weight in model.named_parameters():
        if weight.ndim > 1:
            weight.data.normal_(0, 1 if "embed" in name else weight.shape[-1] ** -0.5)
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        return rlcore.load_pretrained(folder, dtype=torch.bfloat16)


def run() -> list[Row]:
    model = random_model()
    prompts = torch.randint(VOCAB, (PROMPTS, PROMPT_LENGTH), generator=torch.Generator().manual_seed(0))
    engine = rlcore.MegatronGeneration(model, max_new_tokens=NEW_TOKENS, record=["routed_experts"])
    rollouts = engine.generate(prompts.tolist(), SAMPLES)
    ids = torch.tensor([[*rollout.prompt_ids, *rollout.token_ids] for rollout in rollouts])
    sampler_logprobs = torch.stack([torch.as_tensor(rollout.logprobs) for rollout in rollouts])
    sampler_routes = torch.stack([torch.as_tensor(rollout.routed_experts) for rollout in rollouts])
    generated = (torch.arange(ids.shape[1]) >= PROMPT_LENGTH).expand_as(ids)
    batch = {"input_ids": ids, "token_mask": generated, "routed_experts": sampler_routes}

    def gap(contender: str, routes: str | None) -> Row:
        result = rlcore.megatron_forward_backward(
            model, batch, rlcore.LogprobsPostProcessor(), max_tokens=1024, routes=routes, record_routes=True
        )
        log_ratio: Tensor = result["logprobs"][:, PROMPT_LENGTH:].double() - sampler_logprobs
        differs = (result["routed_experts"][:, :-1].sort().values != sampler_routes.sort().values).any(3).double()
        return {
            "case": f"random Qwen3-MoE in bfloat16: {LAYERS} layers, top {K} of {EXPERTS}, {log_ratio.numel()} tokens",
            "contender": contender,
            "mean_gap_millinats": 1e3 * log_ratio.abs().mean().item(),
            "max_gap_millinats": 1e3 * log_ratio.abs().max().item(),
            "k3_kl_micronats": 1e6 * (log_ratio.expm1() - log_ratio).mean().item(),
            "tokens_rerouted_percent": 100 * differs.amax(2).mean().item(),  # in any layer
            "routes_changed_percent": 100 * differs.mean().item(),
        }

    return [gap("without replay", None), gap("with replay", "routed_experts")]
