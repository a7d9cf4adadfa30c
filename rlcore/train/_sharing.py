"""Decides how much work a call can leave out without changing its answer.

Each `_why` function gives the reason why a saving would not be exact, or None.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from torch import nn

from .._megatron import ModelView, wrappers
from .._megatron.step import CausalAttention, check_attention_settings, is_self_attention
from ..batching import Rows, Work
from ._traits import ProcessorTraits

_KNOWN_CODE = ("megatron.", "transformer_engine.", "torch.", "rlcore.")
_POSITIONS = ("rope", "yarn", "learned_absolute", "none")
_REPLACEABLE_ATTENTIONS = ("DotProductAttention", "TEDotProductAttention")
# These read or change what is inside Transformer Engine's attention, or need Megatron's own packs.
_TIED_TO_THE_KERNEL = (
    "qk_clip",
    "log_max_attention_logit",
    "fp8_dot_product_attention",
    "fp8_multi_head_attention",
)
_AUXILIARY_LOSSES = ("aux_loss", "seq_aux_loss", "global_aux_loss")


class Savings(NamedTuple):
    """What one rank's part of the model allows."""

    runs: bool = False  # its attention can be told the runs of a pack
    trimming: bool = False  # tokens after a row's last scored one can be dropped
    sharing: bool = False


def allowed_savings(
    view: ModelView,
    rows: Rows,
    traits: ProcessorTraits,
    model_fields: Sequence[str],
    *,
    share_prefixes: bool | None,
    packed: bool,
    training: bool,
) -> Savings:
    if share_prefixes is not None and not isinstance(share_prefixes, bool):
        raise TypeError(f"share_prefixes must be None, True or False, not {share_prefixes!r}")
    if not packed:
        if share_prefixes:
            raise ValueError(
                "share_prefixes=True needs max_tokens, since only packs share prefixes"
            )
        return Savings()

    # With True, the caller vouches for a forward of their own.
    needs_plain_packs = _why_fields_need_rows(rows, model_fields)
    if not share_prefixes:
        needs_plain_packs = needs_plain_packs or _why_code_is_unknown(view)
    no_runs = needs_plain_packs or _why_attention_takes_no_runs(
        view, take_over=bool(share_prefixes)
    )
    no_trimming = needs_plain_packs or _why_tokens_interact(view, training=training)
    if not traits.share_prefixes:
        no_trimming = no_trimming or f"{traits.name} does not declare share_prefixes = True"
    no_sharing = no_runs or no_trimming or _why_tokens_are_random(view, training=training)
    if share_prefixes and no_sharing:
        raise ValueError(f"share_prefixes=True cannot be exact: {no_sharing}")
    return Savings(
        runs=not no_runs,
        trimming=not no_trimming,
        sharing=not no_sharing and share_prefixes is not False,
    )


def choose_work(
    rows: Rows, replica: Iterable[Savings], traits: ProcessorTraits, model_fields: Sequence[str]
) -> Work:
    """The least that all ranks of a replica allow."""
    allowed = Savings(*map(all, zip(*replica)))
    if allowed.sharing:
        return Work.shared(rows, model_fields, traits.target_fields)
    return Work.trimmed(rows) if allowed.trimming else Work.whole(rows)


def _why_fields_need_rows(rows: Rows, model_fields: Sequence[str]) -> str | None:
    for name in model_fields:
        if len(rows) and not rows.is_per_token(name):
            return f"model_fields names {name!r}, which differs by row and not by token"
    return None


def _why_code_is_unknown(view: ModelView) -> str | None:
    """A class on the way from the chunk to the attention may read a pack's `cu_seqlens`, and mix
    tokens by them.
    """
    outer = [module for chunk in view.chunks for module in wrappers(chunk)]
    decoders = [core.decoder for core in view.cores if hasattr(core, "decoder")]
    attentions = [
        layer.self_attention for layer in view.layers() if hasattr(layer, "self_attention")
    ]
    kernels = [
        attention.core_attention for attention in attentions if hasattr(attention, "core_attention")
    ]
    for module in (*outer, *decoders, *view.layers(), *attentions, *kernels):
        if not type(module).forward.__module__.startswith(_KNOWN_CODE):
            return f"{type(module).__name__} has a forward of its own"
    return None


def _why_tokens_interact(view: ModelView, *, training: bool) -> str | None:
    """Whether a token matters to more than the later tokens of its row.

    If so, none can be dropped or shared.
    """
    for core in view.cores:
        if not hasattr(getattr(core, "decoder", None), "layers"):
            return f"{type(core).__name__} has no decoder layers that rlcore knows"
    for layer in view.layers():
        mask_type = getattr(getattr(layer, "self_attention", None), "attn_mask_type", None)
        if "causal" not in getattr(mask_type, "name", ""):
            return f"a {type(layer).__name__} has no causal self-attention"
    return _why_experts_count_tokens(view, training) if view.config.num_moe_experts else None


def _why_experts_count_tokens(view: ModelView, training: bool) -> str | None:
    config = view.config
    if config.moe_expert_capacity_factor is not None:
        return "under moe_expert_capacity_factor, tokens compete for experts"
    if not (training and any(module.training for module in view.modules())):
        return None
    kinds = _as_list(config.moe_router_load_balancing_type)
    coefficients = _as_list(config.moe_aux_loss_coeff)
    if unusual := set(kinds) - {*_AUXILIARY_LOSSES, "none"}:
        return f"moe_router_load_balancing_type={min(unusual)!r} routes a token by the others"
    if any(coefficients) and set(kinds) != {"none"}:
        return "the MoE auxiliary loss (moe_aux_loss_coeff) counts every token of every row"
    if config.moe_z_loss_coeff:
        return "the MoE auxiliary z-loss (moe_z_loss_coeff) counts every token of every row"
    if config.moe_router_enable_expert_bias and config.moe_router_bias_update_rate:
        return "the expert bias (moe_router_enable_expert_bias) counts every token of every row"
    return None


def _why_tokens_are_random(view: ModelView, *, training: bool) -> str | None:
    """Rows that shared a token would share its random numbers too."""
    config = view.config
    for name in ("moe_input_jitter_eps", "moe_router_force_load_balancing"):
        if config.num_moe_experts and getattr(config, name, None):
            return f"{name} draws random numbers for each token"
    in_training = [module for module in view.modules() if module.training] if training else []
    for name in ("hidden_dropout", "attention_dropout"):
        if in_training and getattr(config, name):
            return f"{name} is on, and each row has dropout of its own"
    if any(isinstance(module, nn.Dropout) and module.p for module in in_training):
        return "the model has a Dropout layer or lora_dropout, and each row has dropout of its own"
    return None


def _why_attention_takes_no_runs(view: ModelView, *, take_over: bool) -> str | None:
    """With `take_over`, Megatron's and Transformer Engine's attention would be replaced by
    rlcore's.
    """
    try:
        check_attention_settings(view.config)
    except ValueError as error:
        return str(error)
    for core in view.cores:
        positions = getattr(core, "position_embedding_type", None)
        if positions not in _POSITIONS:
            return f"rlcore cannot place tokens under position_embedding_type={positions!r}"
    for layer in view.layers():
        attention = getattr(layer, "self_attention", layer)
        kernel = getattr(attention, "core_attention", attention)
        if not is_self_attention(attention):
            return f"rlcore does not know the attention layer {type(attention).__name__}"
        if isinstance(kernel, CausalAttention):
            continue
        if not take_over or type(kernel).__name__ not in _REPLACEABLE_ATTENTIONS:
            return f"the model's attention is {type(kernel).__name__}"
        if setting := next(
            (name for name in _TIED_TO_THE_KERNEL if getattr(view.config, name, None)), None
        ):
            return f"{setting} needs the model's own attention"
    return None


def _as_list(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]
