"""Attention whose output is gated, with its weights in the order of Qwen's checkpoints."""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor

from .._distributed import group_rank, group_size


@functools.cache
def gated_attention() -> type:
    """Made on first use, since importing rlcore must not import Megatron."""
    from megatron.core.tensor_parallel.mappings import (
        all_gather_last_dim_from_tensor_parallel_region,
    )
    from megatron.core.transformer.attention import SelfAttention

    class GatedAttention(SelfAttention):
        """Megatron's `attention_output_gate`, but each gate lies right after its query.

        Megatron puts a key head's gates after all of its queries. With more ranks than key heads,
        a rank's rows would then be no single stretch of the stored tensor.
        """

        gates_follow_queries = True

        def get_query_key_value_tensors(
            self, hidden: Tensor, *_: Any, **__: Any
        ) -> tuple[Tensor, Tensor, Tensor, Tensor]:
            config, group = self.config, self.pg_collection.tp
            size, heads = config.kv_channels, config.num_attention_heads // config.num_query_groups
            mixed = self.linear_qkv(hidden)[0]
            sharing = max(1, group_size(group) // config.num_query_groups)  # ranks to a key head
            key_head, share = divmod(group_rank(group), sharing)
            if sharing > 1:
                mixed = all_gather_last_dim_from_tensor_parallel_region(mixed, group)
                mixed = mixed.chunk(config.num_query_groups, 2)[key_head]

            widths = [2 * heads * size, size, size]
            pairs, key, value = mixed.unflatten(2, (-1, sum(widths))).split(widths, 3)
            if sharing > 1:
                pairs = pairs.chunk(sharing, 3)[share]
            query, gate = pairs.unflatten(3, (-1, 2, size)).unbind(4)
            query, key = self.q_layernorm(query.flatten(2, 3)), self.k_layernorm(key)
            return query, key, value, gate.flatten(2, 3)

    return GatedAttention
