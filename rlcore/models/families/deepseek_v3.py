"""DeepSeek-V3: latent attention, and sigmoid-routed experts."""

from __future__ import annotations

import dataclasses
import functools
import math
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from ..._megatron.build import uses_transformer_engine
from ..._megatron.step import CausalAttention
from .._family import StoredTensor, TensorNames, refuse
from .._layers import Norm, ReplicatedLinear
from ._sigmoid_moe import SigmoidMoe


class DeepseekV3(SigmoidMoe):
    model_type = "deepseek_v3"
    class_name = "DeepseekV3"
    tensors: ClassVar[TensorNames] = {
        **SigmoidMoe.tensors,
        **{
            f"self_attention.{name}.{kind}": [StoredTensor(f"self_attn.{name}.{kind}")]
            for name in ("q_a_proj", "q_a_layernorm", "kv_a_proj_with_mqa", "kv_a_layernorm")
            for kind in ("weight", "bias")
        },
        **{
            f"self_attention.{name}.weight": [StoredTensor(f"self_attn.{name}.weight", 0)]
            for name in ("q_proj", "q_b_proj", "kv_b_proj")
        },
    }

    @property
    def head_size(self) -> int:
        return self.config.qk_nope_head_dim + self.config.qk_rope_head_dim

    @property
    def output_bias(self) -> bool:
        return self.config.attention_bias

    def settings(self) -> dict[str, Any]:
        config, rope = self.config, self.config.rope_parameters
        refuse(
            {
                "num_key_value_heads unlike num_attention_heads": config.num_key_value_heads
                != config.num_attention_heads
            }
        )
        scale = self.head_size**-0.5
        if rope["rope_type"] != "default" and rope.get("mscale_all_dim") and rope["factor"] > 1:
            scale *= (1 + 0.1 * rope["mscale_all_dim"] * math.log(rope["factor"])) ** 2
        return super().settings() | {
            "kv_channels": config.v_head_dim,  # which sizes the output projection
            "softmax_scale": scale,
            "rotary_interleaved": bool(config.rope_interleave),
        }

    def edit_layer(self, layer: Any, megatron_config: Any) -> None:
        super().edit_layer(layer, megatron_config)
        spec = layer.self_attention
        layer.self_attention = dataclasses.replace(
            spec,
            module=_latent_attention(),
            params=spec.params | {"sizes": self.config},
            submodules=dataclasses.replace(
                spec.submodules, linear_qkv=nn.Identity, core_attention=CausalAttention
            ),
        )
        # Transformer Engine would have fused this norm with `linear_qkv`. Checkpoints name it alike
        # either way.
        layer.input_layernorm = Norm
        layer.sharded_state_dict_keys_map["input_layernorm."] = (
            "self_attention.linear_qkv.layer_norm_"
        )


class _LatentNorm(Norm):
    def __init__(self, config: Any, size: int) -> None:
        super().__init__(config, size, eps=1e-6)  # as in transformers, whatever rms_norm_eps says


def _up_projection(inputs: int, outputs: int, config: Any, group: Any) -> nn.Module:
    if uses_transformer_engine(config.params_dtype):
        from megatron.core.extensions.transformer_engine import TEColumnParallelLinear as Linear
    else:
        from megatron.core.tensor_parallel import ColumnParallelLinear as Linear

    options = {"gather_output": False, "bias": False, "skip_bias_add": False, "is_expert": False}
    return Linear(
        inputs, outputs, config=config, init_method=config.init_method, tp_group=group, **options
    )


@functools.cache
def _latent_attention() -> type:
    """Made on first use, since importing rlcore must not import Megatron."""
    from megatron.core import tensor_parallel
    from megatron.core.transformer.attention import SelfAttention

    class LatentAttention(SelfAttention):
        """Megatron's ordinary attention, with queries, keys and values that come from low-rank
        latents.

        Megatron's `MLASelfAttention` makes its rotary table inside each layer, where a prefix
        tree's positions do not reach. Here a head's rotated columns come first, so that they are
        the model's partial rotary embedding.
        """

        def __init__(self, *args: Any, sizes: Any, **kwargs: Any) -> None:
            super().__init__(*args, **kwargs)
            config, group = self.config, self.pg_collection.tp
            hidden, heads = config.hidden_size, config.num_attention_heads
            self._plain = sizes.qk_nope_head_dim
            self._rotated = sizes.qk_rope_head_dim
            self._latent = sizes.kv_lora_rank
            self.key_hidden_size = self._plain + self._rotated

            # Each rank computes the latents of its own tokens whole, and its own heads from them.
            if sizes.q_lora_rank is None:
                self.q_proj = _up_projection(hidden, heads * self.key_hidden_size, config, group)
            else:
                self.q_a_proj = ReplicatedLinear(
                    config, hidden, sizes.q_lora_rank, sizes.attention_bias
                )
                self.q_a_layernorm = _LatentNorm(config, sizes.q_lora_rank)
                self.q_b_proj = _up_projection(
                    sizes.q_lora_rank, heads * self.key_hidden_size, config, group
                )
            self.kv_a_proj_with_mqa = ReplicatedLinear(
                config, hidden, self._latent + self._rotated, sizes.attention_bias
            )
            self.kv_a_layernorm = _LatentNorm(config, self._latent)
            self.kv_b_proj = _up_projection(
                self._latent, heads * (self._plain + self.val_hidden_size), config, group
            )

        def get_query_key_value_tensors(
            self, hidden: Tensor, *_: Any, **__: Any
        ) -> tuple[Tensor, Tensor, Tensor]:
            heads, group = self.num_attention_heads_per_partition, self.pg_collection.tp
            if hasattr(self, "q_proj"):
                query = self.q_proj(hidden)[0]
            else:
                query = self.q_b_proj(self.q_a_layernorm(self.q_a_proj(hidden)))[0]
            query = query.unflatten(2, (heads, -1)).roll(self._rotated, 3)

            latent, rotated = self.kv_a_proj_with_mqa(hidden).split(
                [self._latent, self._rotated], 2
            )
            both = self.kv_b_proj(self.kv_a_layernorm(latent))[0].unflatten(2, (heads, -1))
            plain, value = both.split([self._plain, self.val_hidden_size], 3)

            # All heads share the key's rotated columns, so the ranks sum their gradient.
            if self.config.sequence_parallel:
                rotated = tensor_parallel.gather_from_sequence_parallel_region(rotated, group=group)
            else:
                rotated = tensor_parallel.copy_to_tensor_model_parallel_region(rotated, group=group)
            return (
                query,
                torch.cat([rotated[:, :, None].expand(-1, -1, heads, -1), plain], 3),
                value,
            )

    return LatentAttention
