"""What building a model needs."""

from ._gpt import (
    attach_adapter,
    in_16_bits,
    mark_sharded_parameters,
    reduce_experts_over_tp,
    remove_norm,
    scale_rotated_columns,
    set_bias,
    set_rotary_frequencies,
    skip_collectives_of_whole_experts,
    with_options,
)
from ._transformer_engine import (
    fusion_settings,
    mark_grouped_experts,
    parameters_by_expert,
    uses_transformer_engine,
)
