"""Which calls only verl's own method gives verl's result for.

Each `_why` function gives the reason, or None.
"""

from __future__ import annotations

from verl.trainer.ppo.core_algos import POLICY_LOSS_REGISTRY
from verl.utils.model import extract_multi_modal_inputs

from ...train import why_experts_count_tokens
from ._call import VerlCall

# Each is a sum over rows. "geo_mean", "clip_cov" and "kl_cov" look at the microbatch as a whole.
_SUMS_OVER_ROWS = (
    "vanilla",
    "gspo",
    "sapo",
    "gpg",
    "cispo",
    "dro",
    "dppo_tv",
    "dppo_kl",
    "bypass_mode",
)
_NEED_LOGITS = ("calculate_sum_pi_squared", "distillation_use_topk", "distillation_only")
_DEPENDS_ON_CUTS = "depends on how microbatches are cut"


def why_verl_must_run(call: VerlCall) -> str | None:
    return _why_model(call) or _why_batch(call) or _why_loss(call)


def _why_model(call: VerlCall) -> str | None:
    settings, model = call.engine.engine_config, call.engine.model_config
    features = {
        "dynamic_context_parallel": settings.dynamic_context_parallel,
        "use_megatron_fsdp": settings.use_megatron_fsdp,
        "quantization-aware training": getattr(settings.qat, "enable", False),
        "multi-token prediction": model.mtp.enable,
        "a model that takes images": hasattr(model.hf_config, "vision_config"),
        "experimental_attention_variant": getattr(
            call.view.config, "experimental_attention_variant", None
        ),
    }
    for name, is_used in features.items():
        if is_used:
            return f"rlcore does not support {name}"
    if call.view.config.num_moe_experts:
        return why_experts_count_tokens(call.view, call.training)
    return None


def _why_batch(call: VerlCall) -> str | None:
    for name in _NEED_LOGITS:
        if call.option(name) and not call.has_value_head:
            return f"{name} needs the logits"
    if extract_multi_modal_inputs(call.data.get("multi_modal_inputs", [])):
        return "the batch has images or other media"
    if call.option("pad_mode", "no_padding") != "no_padding" or not call.is_jagged("input_ids"):
        return "the batch is padded"
    if call.replays_routes and not call.is_jagged("routed_experts"):
        return "router replay is on, and the batch has no jagged 'routed_experts'"
    return None


def _why_loss(call: VerlCall) -> str | None:
    if call.loss_function is None:
        return "it has no loss" if call.training else None
    if call.loss_name == "sft_loss":
        masks = call.data["loss_mask"]
        # verl would score such a token from the end of the row before it.
        if masks.values()[masks.offsets()[:-1]].any():
            return f"a loss_mask that includes a row's first token {_DEPENDS_ON_CUTS}"
        return None
    if call.loss_name not in ("ppo_loss", "value_loss") or call.loss_config is None:
        function = getattr(call.loss_function, "func", call.loss_function)
        name = getattr(function, "__name__", type(function).__name__)
        return f"rlcore cannot tell whether the loss {name} {_DEPENDS_ON_CUTS}"
    return (_why_policy_loss(call) if call.loss_name == "ppo_loss" else None) or _why_mean(call)


def _why_policy_loss(call: VerlCall) -> str | None:
    mode = call.policy_loss_mode
    if getattr(POLICY_LOSS_REGISTRY.get(mode), "__module__", "") != "verl.trainer.ppo.core_algos":
        return f"rlcore cannot tell whether loss_mode={mode!r} {_DEPENDS_ON_CUTS}"
    if mode not in _SUMS_OVER_ROWS:
        return f"loss_mode={mode!r} {_DEPENDS_ON_CUTS}"
    correction = call.loss_config.policy_loss.get("rollout_correction", None) or {}
    if mode == "bypass_mode" and correction.get("rollout_is_batch_normalize", False):
        return f"rollout_is_batch_normalize {_DEPENDS_ON_CUTS}"
    return None


def _why_mean(call: VerlCall) -> str | None:
    config = call.loss_config
    mode = config.loss_agg_mode
    is_sapo = call.loss_name == "ppo_loss" and call.policy_loss_mode == "sapo"
    if (mode.startswith("seq-") or is_sapo) and call.option("global_batch_size") is None:
        return f"without global_batch_size, a mean over sequences {_DEPENDS_ON_CUTS}"
    # verl then divides by the length of the microbatch's longest response.
    has_no_horizon = config.loss_scale_factor is None and call.is_jagged("response_mask")
    if mode == "seq-mean-token-sum-norm" and has_no_horizon:
        return f"without loss_scale_factor, loss_agg_mode={mode!r} {_DEPENDS_ON_CUTS}"
    return None
