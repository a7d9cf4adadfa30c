"""Small random models, batches for them, and what transformers makes of both in one process."""

import contextlib
import copy
import functools
from unittest import mock

import torch
import torch.distributed as dist

import rlcore

VOCAB = 101  # odd, so that tensor parallelism pads it
YARN = {"rope_type": "yarn", "rope_theta": 100.0, "factor": 4.0, "original_max_position_embeddings": 64}
WINDOW = {"use_sliding_window": True, "sliding_window": 5}
QWEN3_EXPERTS = {
    "head_dim": 8,
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "norm_topk_prob": True,
    "mlp_only_layers": [0, 1],
}
SIGMOID_EXPERTS = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "moe_intermediate_size": 16,
    "n_shared_experts": 2,
    "routed_scaling_factor": 1.5,
    "first_k_dense_replace": 2,
    "num_nextn_predict_layers": 0,
}
GROUPS = {"n_routed_experts": 8, "n_group": 2}
LATENTS = {"num_key_value_heads": 4, "kv_lora_rank": 12, "qk_nope_head_dim": 10, "qk_rope_head_dim": 6, "v_head_dim": 8}
DELTA_NET = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "linear_attention", "linear_attention", "full_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 10,
    "linear_value_head_dim": 8,
    # Such small heads often give nearly 0, where a norm magnifies float32's rounding, in transformers too.
    "rms_norm_eps": 1e-3,
}
GATED_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 24,
}
# Each family under its own name, and its options under others.
MODELS = {
    "llama": {
        "tie_word_embeddings": True,
        "rope_parameters": {
            "rope_type": "llama3",
            "rope_theta": 500.0,
            "factor": 4.0,
            "low_freq_factor": 1.5,
            "high_freq_factor": 3.0,
            "original_max_position_embeddings": 32,
        },
    },
    "qwen2": {},
    "qwen3": {"head_dim": 16, "tie_word_embeddings": True},
    "qwen3_moe": QWEN3_EXPERTS,
    "mistral": {"sliding_window": 5},
    "glm4_moe": {
        **SIGMOID_EXPERTS,
        **GROUPS,
        "head_dim": 16,
        "attention_bias": True,
        "use_qk_norm": True,
        "rope_parameters": YARN | {"partial_rotary_factor": 0.5},
    },
    "deepseek_v3": {
        **SIGMOID_EXPERTS,
        **GROUPS,
        **LATENTS,
        "q_lora_rank": 20,
        "attention_bias": True,
        "rms_norm_eps": 1e-2,
        "rope_parameters": YARN | {"mscale": 1.5, "mscale_all_dim": 0.8},
    },
    "gpt_oss": {
        "head_dim": 8,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "intermediate_size": 24,
        "sliding_window": 5,
        "swiglu_limit": 1.0,
        "rope_parameters": YARN | {"truncate": False},
    },
    "qwen3_5_text": {**DELTA_NET, "tie_word_embeddings": True},
    "qwen3_5_moe_text": {**DELTA_NET, **GATED_EXPERTS, "num_key_value_heads": 1},
    "qwen3_next": {
        **DELTA_NET,
        **GATED_EXPERTS,
        "layer_types": ["full_attention", "linear_attention"] * 2,
        "linear_num_value_heads": 4,
        "linear_conv_kernel_dim": 3,
        "attention_bias": True,
        "norm_topk_prob": False,
        "mlp_only_layers": [0, 1],
        "rope_parameters": YARN | {"partial_rotary_factor": 0.5},
    },
    "llama-biases": {"model_type": "llama", "attention_bias": True, "mlp_bias": True},
    "llama-mlp-bias": {"model_type": "llama", "mlp_bias": True},
    "qwen2-window": {"model_type": "qwen2", **WINDOW, "max_window_layers": 1},
    "qwen3-yarn": {"model_type": "qwen3", "head_dim": 16, "attention_bias": True, "rope_parameters": YARN},
    "qwen3-one-key-head": {"model_type": "qwen3", "head_dim": 8, "num_key_value_heads": 1, "attention_bias": True},
    "qwen3_moe-window": {"model_type": "qwen3_moe", **QWEN3_EXPERTS, **WINDOW, "attention_bias": True},
    "glm4_moe-plain": {"model_type": "glm4_moe", **SIGMOID_EXPERTS},
    "deepseek_v3-lite": {
        "model_type": "deepseek_v3",
        **SIGMOID_EXPERTS,
        **LATENTS,
        "q_lora_rank": None,
        "rope_interleave": False,
    },
}


def has_experts(name):
    return "num_experts_per_tok" in MODELS[name]


def save_tiny(path, family, **settings):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": 4,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "vocab_size": VOCAB,
        "max_position_embeddings": 256,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    fields = copy.deepcopy({"model_type": family} | sizes | MODELS.get(family, {}) | settings)
    config = AutoConfig.for_model(**fields)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        is_scale = "norm" in name and parameter.any()  # a zero-centred norm holds its scale less 1
        parameter.data.normal_(1.0 if is_scale else 0.0, 0.15)
        if name.endswith("A_log"):  # so that a state lasts for many tokens, and a wrong one shows
            parameter.data.sub_(3)
        if name.endswith("conv1d.weight"):  # it sums four inputs, not 32
            parameter.data.mul_(3)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.normal_(0.0, 0.15)
    model.save_pretrained(path, max_shard_size="60KB" if family == "qwen2" else "1GB")


@functools.cache
def transformers_model(folder, dtype=torch.float64):
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, experts_implementation="eager")
    if model.config.model_type == "gpt_oss":
        for layer in model.model.layers:  # transformers 5.17 clamps at 7, whatever the config says
            layer.mlp.experts.limit = model.config.swiglu_limit
    return model.eval()


def make_batch(lengths, seed=0, width=None):
    generator = torch.Generator().manual_seed(seed)
    shape = (len(lengths), width or max(lengths))
    real = torch.arange(shape[1]) < torch.tensor(lengths)[:, None]
    mask = torch.rand(shape, generator=generator) < 0.7
    return {
        "input_ids": torch.randint(VOCAB, shape, generator=generator).masked_fill(~real, -1),
        "input_lengths": torch.tensor(lengths),
        "token_mask": mask,
        "advantages": torch.randn(shape, generator=generator).masked_fill(~(real & mask), torch.nan),
    }


def scored(batch):
    columns = torch.arange(batch["input_ids"].shape[1])
    mask = batch["token_mask"] & (columns > 0) & (columns < batch["input_lengths"][:, None])
    return mask & batch["sample_mask"][:, None].bool() if "sample_mask" in batch else mask


def aligned_logits(model, batch):
    """[B, S, V], where entry t predicts token t."""
    return model(batch["input_ids"].clamp(min=0).long()).logits.double().roll(1, 1)


def example_loss(scores, batch, totals):
    """Has a token term, an entropy term, and one that is not linear in a sequence's tokens."""
    advantages = batch["advantages"].masked_fill(~scores.mask, 0)
    loss = (-(scores.logprobs * advantages).sum() - 0.1 * scores.entropy.sum()) / totals.tokens
    loss = loss + 1e-3 * scores.logprobs.sum(1).square().sum() / totals.sequences
    return loss, {"tokens": scores.mask.sum(), "lowest": rlcore.Min(scores.logprobs.min())}


def hugging_face_gradients(model):
    """By the names in the checkpoint, where experts are separate tensors, except in gpt-oss."""
    found = {}
    for name, parameter in model.named_parameters():
        gradient = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad.clone()
        prefix, _, last = name.rpartition(".")
        parts = {"gate_up_proj": ("gate", "up"), "down_proj": ("down",)}.get(last)
        if parts is None or model.config.model_type == "gpt_oss":
            found[name] = gradient
            continue
        for expert, whole in enumerate(gradient):
            for part, piece in zip(parts, whole.chunk(len(parts))):
                found[f"{prefix}.{expert}.{part}_proj.weight"] = piece
    return found


def expected(folder, batch, loss_fn=example_loss, sampling=None, k=3, model=None):
    from tests.reference import distribution

    model, mask = model or transformers_model(folder), scored(batch)
    model.zero_grad()
    logits, all_logprobs, _, entropy = distribution(aligned_logits(model, batch), sampling)
    targets = batch["input_ids"].clamp(min=0)[..., None]
    logprobs = all_logprobs.gather(2, targets)[..., 0].masked_fill(~mask, 0)
    scores = rlcore.Scores(mask, logprobs, logprobs, entropy * mask)
    totals = rlcore.Totals(tokens=max(1, int(mask.sum())), sequences=max(1, int(mask.any(1).sum())))
    loss, metrics = loss_fn(scores, batch, totals)
    loss.backward()
    top = logits.topk(k)
    tokens = {
        "logprobs": logprobs,
        "entropy": scores.entropy,
        "topk_logits": top.values,
        "topk_indices": top.indices,
        "topk_logprobs": all_logprobs.gather(2, top.indices),
    }

    def masked(x):
        return x.detach().masked_fill(~(mask if x.ndim == 2 else mask[..., None]), 0)

    return {
        "tokens": {name: masked(x) for name, x in tokens.items()},
        "metrics": {name: metric_value(x) for name, x in (metrics | {"loss": loss}).items()},
        "gradients": hugging_face_gradients(model),
    }


def metric_value(metric):
    """A number, a tensor, a `Min` or a `Max` as a float."""
    return float(torch.as_tensor(getattr(metric, "value", metric)).detach())


def own_rows(count, split=None):
    """This data-parallel rank's rows: `split[rank]`, or every dp-th."""
    from megatron.core import parallel_state

    rank, size = parallel_state.get_data_parallel_rank(), parallel_state.get_data_parallel_world_size()
    return torch.tensor(split[rank] if split else range(rank, count, size), dtype=torch.int64)


def take(batch, rows):
    return {name: value[rows] for name, value in batch.items()}


def zigzag(sequence, rank, dim=0):
    """What one of two context-parallel ranks holds of a sequence."""
    chunks = sequence.chunk(4, dim)
    return torch.cat([chunks[rank], chunks[3 - rank]], dim)


def whole_gradients(model):
    """`main_grad` under Hugging Face names: the export of a model whose parameters are its gradients."""
    for chunk in model:
        if not chunk.ddp_config.use_distributed_optimizer:
            continue
        for buffer in [*chunk.buffers, *chunk.expert_parallel_buffers]:
            group = buffer.data_parallel_group
            for bucket in buffer.buckets:
                shards = list(bucket.grad_data.chunk(group.size()))
                dist.all_gather(shards, shards[group.rank()].clone(), group)
    with contextlib.ExitStack() as stack:
        for module in (module for chunk in model for module in chunk.modules()):
            gradients = {name: None if x is None else x.main_grad for name, x in module._parameters.items()}
            stack.enter_context(mock.patch.dict(module._parameters, gradients))
        return {name: x for name, x in rlcore.export_weights(model) if not name.endswith("e_score_correction_bias")}


def assert_matches(actual, wanted, tolerance=1e-4):
    assert actual.keys() == wanted.keys()
    for name, value in wanted.items():
        got, value = (torch.as_tensor(x).detach().double().cpu() for x in (actual[name], value))
        torch.testing.assert_close(got, value, atol=tolerance, rtol=0, msg=lambda text, name=name: f"{name}: {text}")


def zero_gradients(model):
    for chunk in model:
        chunk.zero_grad_buffer()


def ddp_config(distributed=False, overlap=False):
    from megatron.core.distributed import DistributedDataParallelConfig

    return DistributedDataParallelConfig(
        grad_reduce_in_fp32=True,
        use_distributed_optimizer=distributed,
        overlap_grad_reduce=overlap,
        overlap_param_gather=overlap and distributed,
        bucket_size=5000,
    )


def make_optimizer(model, lr=1e-2, **settings):
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    config, ddp = model[0].config, model[0].ddp_config
    settings |= {
        "bf16": config.bf16,
        "params_dtype": config.params_dtype,
        "weight_decay": 0.0,
        "use_distributed_optimizer": ddp.use_distributed_optimizer,
        "overlap_param_gather": ddp.overlap_param_gather,
    }
    return get_megatron_optimizer(OptimizerConfig(lr=lr, **settings), model)


def train_step(model, optimizer, batch, **options):
    zero_gradients(model)
    optimizer.zero_grad()
    processor = rlcore.LossPostProcessor(example_loss, entropy=True)
    metrics = rlcore.megatron_forward_backward(model, batch, processor, **options)
    _, grad_norm, _ = optimizer.step()
    return metrics | {"grad_norm": grad_norm}
