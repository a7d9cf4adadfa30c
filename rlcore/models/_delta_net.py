"""A gated delta net: linear attention, in the place of a layer's `self_attention`."""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu, softplus

from .._distributed import group_size
from .._megatron.step import Recurrence

_CUT_BY_TP = ("filters", "A_log", "dt_bias")


class DeltaNetSizes(NamedTuple):
    key_heads: int
    values_per_key: int
    key_size: int
    value_size: int
    width: int  # of the convolution

    @property
    def rows(self) -> dict[str, int]:
        """What `in_proj` has for each key head, in order.

        z gates the output, b gives beta, and a the decay.
        """
        values = self.values_per_key * self.value_size
        sizes = (self.key_size, self.key_size, values, values, *[self.values_per_key] * 2)
        return dict(zip("qkvzba", sizes))

    @property
    def channels(self) -> int:
        """Of the convolution, for each key head."""
        return sum(self.rows[part] for part in "qkv")


class GatedDeltaNet(nn.Module):
    """Its weights lie key head by key head, so tensor parallelism cuts them all alike.

    Its own are zero until they are loaded. `column` and `row` make Megatron's or Transformer
    Engine's parallel linear layers.
    """

    def __init__(
        self,
        config: Any,
        sizes: DeltaNetSizes,
        column: Any,
        row: Any,
        *,
        attn_mask_type: Any,
        pg_collection: Any,
        **_: Any,
    ) -> None:
        super().__init__()
        self.config, self.sizes, self.attn_mask_type = config, sizes, attn_mask_type
        self._tp_group = pg_collection.tp
        tp, cp = group_size(pg_collection.tp), group_size(pg_collection.cp)
        if sizes.key_heads % (tp * cp):
            raise ValueError(
                f"the {sizes.key_heads} key heads of the model's linear attention "
                f"are not divisible by tp x cp = {tp * cp}"
            )
        self.key_heads = sizes.key_heads // tp  # this rank's

        shared = {"config": config, "bias": False, "is_expert": False, "tp_group": self._tp_group}
        self.in_proj = column(
            config.hidden_size,
            sizes.key_heads * sum(sizes.rows.values()),
            init_method=config.init_method,
            gather_output=False,
            skip_bias_add=False,
            **shared,
        )
        self.core_recurrence = Recurrence(sizes.key_size, pg_collection.cp)
        self.out_proj = row(
            sizes.key_heads * sizes.rows["v"],
            config.hidden_size,
            init_method=config.output_layer_init_method,
            input_is_parallel=True,
            skip_bias_add=True,
            **shared,
        )

        def zeros(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.zeros(shape, dtype=config.params_dtype))

        self.filters = zeros(self.key_heads * sizes.channels, 1, sizes.width)
        self.A_log = zeros(self.key_heads * sizes.values_per_key)
        self.dt_bias = zeros(self.key_heads * sizes.values_per_key)
        self.norm_weight = zeros(sizes.value_size)
        for name in _CUT_BY_TP:
            vars(getattr(self, name)).update(
                tensor_model_parallel=True, partition_dim=0, partition_stride=1
            )

    def forward(
        self, hidden: Tensor, *, packed_seq_params: Any = None, **options: Any
    ) -> tuple[Tensor, Tensor | None]:
        from megatron.core.tensor_parallel import copy_to_tensor_model_parallel_region

        for name in ("attention_mask", "attention_bias", "inference_context"):
            if options.get(name) is not None:
                raise ValueError(f"rlcore's linear attention takes no {name}")
        sizes, rows = self.sizes, self.sizes.rows
        projected = self.in_proj(hidden)[0].unflatten(2, (self.key_heads, -1))
        inputs, z, b, a = projected.split([sizes.channels, rows["z"], rows["b"], rows["a"]], 3)

        decay = -self.A_log.float().exp() * softplus(a.flatten(2).float() + self.dt_bias)
        beta = b.flatten(2).float().sigmoid()
        filters = self.filters.view(self.key_heads, sizes.channels, sizes.width)
        output = self.core_recurrence(inputs, decay, beta, filters, packed_seq_params)

        # All heads share the norm's weight, so the ranks sum its gradient.
        weight = copy_to_tensor_model_parallel_region(self.norm_weight, self._tp_group)
        eps = self.config.layernorm_epsilon
        normed = rms_norm(output, weight.shape, weight.to(output.dtype), eps)
        return self.out_proj((normed.reshape(z.shape) * silu(z)).flatten(2))

    def sharded_state_dict(
        self, prefix: str = "", sharded_offsets: Any = (), metadata: Any = None
    ) -> dict[str, Any]:
        from megatron.core.transformer import utils

        metadata = utils.ensure_metadata_has_dp_cp_group(metadata)
        sharded = utils.make_sharded_tensors_for_checkpoint(
            dict(self.named_parameters(recurse=False)),
            prefix,
            dict.fromkeys(_CUT_BY_TP, 0),
            sharded_offsets,
            tp_group=self._tp_group,
            dp_cp_group=metadata["dp_cp_group"],
        )
        for name, child in self.named_children():
            sharded |= utils.sharded_state_dict_default(
                child, f"{prefix}{name}.", sharded_offsets, metadata, tp_group=self._tp_group
            )
        return sharded
