"""All that reaches inside Megatron: patches, private attributes and version differences. Private to rlcore.

Each patch is a function marked `@patch` or `@patch_before`, with its reason in its docstring. Megatron itself is
imported by the first call that needs it.
"""

from ._building import (
    define_router_gemm,
    in_16_bits,
    mark_sharded_parameters,
    reduce_experts_over_tp,
    scale_rotated_columns,
    set_bias,
    set_rotary_frequencies,
    skip_collectives_of_whole_experts,
)
from ._core_attention import CausalAttention, rotate_at_positions, runs_params, take_over_attention
from ._cpu import in_cpu_mode, on_cuda, run_megatron_on_cpu
from ._ddp import (
    accumulating,
    backward_calls,
    check_reducible,
    ddp_setting,
    gather_parameters,
    gradient_buffers,
    gradient_factor,
    holds_reduced_gradients,
    note_new_weights,
    snapshot_gradients,
    torch_optimizers,
)
from ._decoding import cache_entries_per_token, check_decodable, few_rows_products, replace_attention
from ._exactness import why_attention_takes_no_runs, why_code_is_unknown, why_tokens_are_random, why_tokens_interact
from ._forward import LastStageOutput, run_chunk, scoring
from ._frozen import freeze_tied_copies_alike, trainable_settings
from ._half_loaded import set_half_loaded
from ._head import DeferredHead, can_defer_head, keep_autograd_weight_gradient
from ._lora import LoraSize, adapters, adapters_are_off, attach_adapter, check_adapters_can_train
from ._masters import check_master_weights
from ._moe import (
    reshape_expert_bias_mask,
    routers,
    set_auxiliary_loss_scale,
    set_z_loss_coefficient,
    skip_fillers_in_expert_bias,
    take_auxiliary_losses,
    unscale_auxiliary_losses,
)
from ._offloaded import parameter_gather_groups, refuse_while_offloaded
from ._optimizer import (
    Slot,
    adam_steps,
    loss_scalers,
    optimizer_kind,
    optimizer_links,
    optimizer_slots,
    set_adam_steps,
    step_if_finite,
)
from ._projections import fused_linears
from ._quiet import ignore_warnings_about_megatron, import_megatron, quiet_fallbacks
from ._random import branch_random_states, random_states, set_random_states
from ._routes import Steering, check_steerable, moe_layer_numbers, steer_routers, why_not_steerable
from ._schedule import microbatch_count, run_schedule
from ._settings import check_model_fields, check_settings, experts_span_batches
from ._shards import Shard, overwriting_weights, shards_of_range, weight_shards
from ._transformer_engine import fusion_settings, mark_grouped_experts, parameters_by_expert, uses_transformer_engine
from ._view import ModelView, chunks_of, unwrap, view_or_raise
