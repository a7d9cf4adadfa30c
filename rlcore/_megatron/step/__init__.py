"""What a pass through Megatron's schedule needs, and the optimizer's step."""

from ._attention import (
    CausalAttention,
    check_attention_settings,
    forward_code,
    is_self_attention,
    runs_params,
    take_over_attention,
)
from ._cpu_offload import (
    is_hybrid,
    make_offloading_optimizer,
    offload_needs_precision_aware,
    placement_of,
    steppers_of,
)
from ._ddp import (
    accumulating,
    check_reduced,
    check_reducible,
    ddp_setting,
    gather_parameters,
    gradient_buffers,
    gradient_factor,
    holds_reduced_gradients,
    parameter_gather_groups,
    snapshot_gradients,
    whole_parameters,
)
from ._decoding import DecodingModel, cache_entries_per_token, check_decodable
from ._forward import LastStageOutput, run_chunk, scoring
from ._frozen import freeze_tied_copies_alike, trainable_settings
from ._head import DeferredHead, can_defer_head, keep_autograd_weight_gradient
from ._hybrid import check_not_hybrid, has_part, is_hybrid_model, is_mlp_layer
from ._mixers import recurrent_mixers
from ._moe import (
    Steering,
    check_steerable,
    moe_layer_numbers,
    reshape_expert_bias_mask,
    routers,
    set_auxiliary_loss_scale,
    set_z_loss_coefficient,
    skip_fillers_in_expert_bias,
    steer_routers,
    take_auxiliary_losses,
    unscale_auxiliary_losses,
    why_not_steerable,
)
from ._optimizer import (
    is_megatrons_scheduler,
    loss_scalers,
    optimizer_kind,
    optimizer_links,
    step_if_finite,
    torch_optimizers,
)
from ._recurrence import Recurrence, is_recurrent
from ._rotary import rotate_at_positions, take_own_angles
from ._schedule import microbatch_count, run_schedule, without_backward
from ._settings import check_model_fields, check_settings, experts_span_batches
