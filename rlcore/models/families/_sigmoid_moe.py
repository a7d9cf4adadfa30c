"""The experts of DeepSeek-V3, which GLM-4.5 has too, and their multi-token prediction layers."""

from __future__ import annotations

import re
import warnings
from typing import Any, ClassVar

from .._family import Family, StoredTensor, TensorNames, expert_settings, mlp_tensors, refuse

_PREDICTION_LAYERS = "num_nextn_predict_layers"


class SigmoidMoe(Family):
    """A sigmoid router with a bias on its choice, groups of experts, and shared experts."""

    tensors: ClassVar[TensorNames] = {
        **Family.tensors,
        **mlp_tensors("mlp.shared_experts", "mlp.shared_experts"),
        "mlp.router.expert_bias": [StoredTensor("mlp.gate.e_score_correction_bias")],
    }

    def settings(self) -> dict[str, Any]:
        config = self.config
        if config.first_k_dense_replace >= config.num_hidden_layers:
            return super().settings()
        k, has_groups = config.num_experts_per_tok, config.topk_group < config.n_group
        refuse(
            {
                # Megatron's sigmoid router normalizes the weights exactly if there are several.
                f"norm_topk_prob={config.norm_topk_prob} with num_experts_per_tok={k}": (
                    bool(config.norm_topk_prob) != (k > 1)
                ),
                # transformers ranks a group by its two best experts, and Megatron by this many.
                "num_experts_per_tok // topk_group other than 2, "
                f"here {k} // {config.topk_group},": (has_groups and k // config.topk_group != 2),
            }
        )
        experts = expert_settings(
            config,
            experts=config.n_routed_experts,
            columns=config.moe_intermediate_size,
            is_sparse=lambda layer: layer >= config.first_k_dense_replace,
        )
        router = {
            "moe_router_score_function": "sigmoid",
            "moe_router_topk_scaling_factor": config.routed_scaling_factor,
            "moe_router_num_groups": config.n_group if has_groups else None,
            "moe_router_group_topk": config.topk_group if has_groups else None,
            "moe_router_enable_expert_bias": True,
            # As in transformers, training leaves the bias alone.
            "moe_router_bias_update_rate": 0.0,
            "moe_shared_expert_intermediate_size": config.moe_intermediate_size
            * config.n_shared_experts
            or None,
        }
        return super().settings() | experts | router

    def why_left_out(self, name: str) -> str | None:
        layer = re.match(r"model\.layers\.(\d+)\.", name)
        if layer and 0 <= int(layer[1]) - self.config.num_hidden_layers < getattr(
            self.config, _PREDICTION_LAYERS, 0
        ):
            return (
                f"the multi-token prediction layer {layer[0][:-1]} is left out; "
                "only speculative decoding uses it"
            )
        return None

    def saved_config(self, fields: dict[str, Any]) -> dict[str, Any]:
        fields = dict(fields)
        # transformers reads both names.
        if fields.pop("num_mtp_layers", 0) or fields.get(_PREDICTION_LAYERS):
            warnings.warn(
                "the saved model has no multi-token prediction layer, "
                f"and its config says {_PREDICTION_LAYERS}=0; "
                "the original checkpoint has that layer, untrained by this run",
                stacklevel=1,
            )
        return fields | {_PREDICTION_LAYERS: 0}
